"""`HookedVLM`, the model class of the public API."""
