"""Attribute outputs to inputs and model components. Rendering is in `interp.views`."""
