"""Name latents with a model, and score the labels on held-out images."""
