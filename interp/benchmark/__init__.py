"""Tune methods against hallucination on one set of images, and score them on another."""
