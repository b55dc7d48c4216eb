"""The validated types of the fields that several interventions have."""

from collections.abc import Iterable
from typing import Annotated, Any

import torch
from jaxtyping import Float
from pydantic import PlainValidator
from torch import Tensor, nn

from interp.core.tokens import normalize_roles
from interp.utils.fields import convert_with
from interp.utils.validation import ensure_iterable, validate_integers


def sort_indices(name: str, indices: Any) -> tuple[int, ...]:
    """Return one index or several as a sorted tuple without duplicates."""
    return tuple(sorted(validate_integers(name, indices)))


def normalize_indices(name: str, indices: Any) -> int | tuple[int, ...] | None:
    """Return None or one index as it is, and several as a sorted tuple."""
    if indices is None:
        return None
    sorted_indices = sort_indices(name, indices)
    return sorted_indices if ensure_iterable(indices) is indices else sorted_indices[0]


def validate_direction(name: str, direction: Any) -> Float[Tensor, "width"]:
    """Return a private float32 copy of a vector, which later changes to the source do not reach."""
    if isinstance(direction, nn.Module):
        raise TypeError(f"{name} must be a vector, such as sae.W_dec[latent], not the SAE itself.")
    vector = torch.as_tensor(direction).detach().to("cpu", torch.float32, copy=True).contiguous()
    if vector.ndim != 1:
        raise ValueError(
            f"{name} must be [d_model], got {list(vector.shape)}; pick one row of W_dec."
        )
    if not vector.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity. Check how it was computed.")
    return vector


Indices = Annotated[int | Iterable[int], convert_with(sort_indices)]
Direction = Annotated[Float[Tensor, "width"], convert_with(validate_direction)]
Roles = Annotated[Any, PlainValidator(normalize_roles)]
