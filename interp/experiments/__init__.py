"""Run conditions on the same images, and score, compare and save their outputs."""
