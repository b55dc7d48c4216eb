"""Metrics for generated text, and their confidence intervals. No module imports torch."""
