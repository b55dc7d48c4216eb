"""Load, train and evaluate sparse autoencoders, as sae_lens objects."""
