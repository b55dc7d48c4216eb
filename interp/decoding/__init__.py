"""Decoding methods, one per module."""
