"""Batched generation.

`scheduler` decides which sequences run, `prefix_tree` what they share, and `block_manager` where
their keys and values are; none of them holds a tensor. `model_runner` runs the forward passes, and
`engine` is the loop that joins them.
"""
