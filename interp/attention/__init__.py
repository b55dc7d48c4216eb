"""Attention over packed tokens.

`reference` defines the result. `paged` adds the KV cache, and `cpu_paged` and `triton_paged` are
its fast backends. `transformers_interface` routes transformers' attention modules to any of them.
"""
