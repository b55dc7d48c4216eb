"""Check each variant of a Triton kernel against plain torch, the first time that it runs."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

MAX_RELATIVE_ERROR = 0.02
"""Several times the rounding error of bfloat16, and far below that of a wrong index."""
_verified_variants: set[Hashable] = set()


def needs_verification(variant: Hashable, output: Tensor) -> bool:
    """Whether `variant` is unchecked. A check reads the device, which a CUDA graph cannot do."""
    if variant in _verified_variants:
        return False
    return not (output.is_cuda and torch.cuda.is_current_stream_capturing())


def verify_once(variant: Hashable, output: Tensor, compute_expected: Callable[[], Tensor]) -> None:
    """Compare a kernel's `output` with the reference, once per process for each `variant`.

    Raises:
        RuntimeError: They differ by more than rounding.
    """
    if not needs_verification(variant, output):
        return
    try:
        expected = compute_expected().float()
        error = float((output.float() - expected).norm() / expected.norm().clamp(min=1e-30))
    except torch.OutOfMemoryError:  # A later, smaller call is checked instead.
        return
    if not expected.isfinite().all():  # The inputs have overflowed, which the engine reports.
        return
    if not error <= MAX_RELATIVE_ERROR:
        raise RuntimeError(
            f"The Triton kernel {variant} differs from torch by a relative error of {error:.3g}. "
            "Install the version of triton that your torch requires, or uninstall triton to use "
            "torch's own operations."
        )
    _verified_variants.add(variant)
