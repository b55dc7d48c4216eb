"""Choose the operators and the KV cache for a device."""

import torch

from interp.attention.cpu_paged import CPUKVCache
from interp.attention.paged import KVCache
from interp.operators.base import Operators
from interp.operators.cpu import CPUOperators
from interp.utils.devices import has_triton


def build_operators(
    device: torch.device, dtype: torch.dtype, weight_bytes: int
) -> Operators | None:
    """Return the fastest operators, or None under autocast, which only torch's modules follow."""
    if torch.is_autocast_enabled(device.type):
        return None
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        return CPUOperators(dtype, weight_bytes)
    if has_triton(device) and dtype.itemsize == 2:
        from interp.operators.triton_operators import TritonOperators

        return TritonOperators(dtype)
    return Operators(dtype)


def get_kv_cache_class(device: torch.device) -> type[KVCache]:
    """Return the fastest attention backend for `device`."""
    if has_triton(device):
        from interp.attention.triton_paged import TritonKVCache

        return TritonKVCache
    return CPUKVCache if device.type == "cpu" else KVCache
