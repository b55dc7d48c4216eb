"""Score each object mention of a generation for how likely it is to be hallucinated."""
