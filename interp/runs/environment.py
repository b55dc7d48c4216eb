"""The code and hardware that determine a text, apart from the model and the request."""

import platform
from collections.abc import Collection
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy
import PIL
import tokenizers
import torch
import transformers

from interp.utils.user_code import SOURCE_DIGEST

_IMPORTED_LIBRARIES = (numpy, PIL, tokenizers, torch, transformers)
_LAZY_LIBRARIES = ("sae_lens", "torchvision", "transformer_lens", "triton")
_CPU_FEATURE_MARKERS = ("amx", "bf16", "fp16")


def describe_environment(devices: Collection[torch.device], dtype: torch.dtype) -> dict[str, Any]:
    """Return this process's code versions, and its hardware for a model on `devices`."""
    return {
        "source": SOURCE_DIGEST,
        "versions": {
            **{library.__name__: str(library.__version__) for library in _IMPORTED_LIBRARIES},
            **{name: _get_installed_version(name) for name in _LAZY_LIBRARIES},
        },
        "hardware": sorted({_describe_hardware(device, dtype) for device in devices}),
        "autocast": sorted(
            {
                str(torch.get_autocast_dtype(device.type))
                for device in devices
                if device.type != "meta" and torch.is_autocast_enabled(device.type)
            }
        ),
        "matmul_precision": [
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        ],
    }


def _describe_hardware(device: torch.device, dtype: torch.dtype) -> str:
    """In float32, devices of one type agree except at ties. In 16 bits, their kernels differ."""
    if dtype.itemsize > 2:
        return device.type
    if device.type == "cuda":
        return f"cuda {torch.cuda.get_device_name(device)}"
    features = sorted(
        name
        for name, is_supported in torch.cpu.get_capabilities().items()
        if is_supported is True and any(marker in name for marker in _CPU_FEATURE_MARKERS)
    )
    instruction_set = torch.backends.cpu.get_cpu_capability()
    return " ".join([device.type, platform.machine(), instruction_set, *features])


@cache
def _get_installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None
