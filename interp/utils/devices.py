"""What a device supports, and uploads that do not wait for it."""

import os
import shutil
import sys
import warnings
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

MIN_COMPUTE_CAPABILITY = (8, 0)


def upload(values: Any, device: torch.device) -> Tensor:
    """`values` as a tensor on `device`. A plain `.to` would wait for a GPU to finish its work."""
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. From a CUDA device it is valid after the next synchronization."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def get_accumulation_dtype(tensor: Tensor) -> torch.dtype:
    """Return a dtype in which the order of a sum cannot change its value in `tensor`'s dtype.

    Only 16-bit results are batch invariant, so float32 stays as it is. MPS has no float64.
    """
    return torch.float64 if tensor.itemsize == 2 and not tensor.is_mps else torch.float32


@cache
def has_triton(device: torch.device) -> bool:
    """Whether the Triton kernels run on `device`. It comes with torch's CUDA builds for Linux.

    The kernels are written for NVIDIA's tensor cores from `MIN_COMPUTE_CAPABILITY` on, and Triton
    builds their launchers with a C compiler.
    """
    if device.type != "cuda" or torch.version.hip or find_spec("triton") is None:
        return False
    if torch.cuda.get_device_capability(device) < MIN_COMPUTE_CAPABILITY:
        return False
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        warnings.warn(
            "Triton needs a C compiler, so generation uses torch's slower operations. Install gcc "
            "or clang, or set CC.",
            stacklevel=1,
        )
        return False
    return True


@cache
def get_shared_memory_size(device: torch.device) -> int:
    """Return the most bytes of shared memory for one program. Triton's interpreter has no limit."""
    if device.type != "cuda":
        return sys.maxsize
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin


def has_native_bfloat16() -> bool:
    """Whether oneDNN has bfloat16 instructions on this CPU. Without them it is emulated, slowly."""
    return (
        torch.cpu._is_avx512_bf16_supported()
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # ONEDNN_MAX_CPU_ISA may forbid them.
    )
