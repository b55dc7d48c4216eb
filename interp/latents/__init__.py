"""Collect activations at labelled tokens, and rank, validate and index SAE latents."""
