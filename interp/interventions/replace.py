"""Overwrite an activation."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.hook_sites import HookSite
from interp.interventions.activation import ActivationEdit, Shape


@dataclass(frozen=True)
class Replace(ActivationEdit):
    """Set the activation to `value`.

    Args:
        value: A number or a tensor that broadcasts to the site's shape per token; with `units`, its
            first axis may cover those units alone. A tensor with one more leading axis has a row
            for each selected position. "mean" is the site's mean over the example's own image and
            prompt positions, in an unedited pass. The other arguments are those of
            `ActivationEdit`.

    Raises:
        ValueError: `value` is another string, or holds NaN.
    """

    value: Any
    batched_fields = ("value",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.value, str):
            if self.value != "mean":
                raise ValueError(f"value must be a number, a tensor or 'mean', got {self.value!r}.")
            return
        value = torch.as_tensor(self.value).detach().to("cpu", torch.float32, copy=True)
        if value.isnan().any():
            raise ValueError("value holds NaN. Check how it was computed.")
        self._set_fields(value=value.contiguous() if value.ndim else float(value))

    @property
    def uses_mean(self) -> bool:
        """Whether the value is still to be computed from the example."""
        return isinstance(self.value, str)

    def apply(self, activation: Float[Tensor, "token ..."]) -> Float[Tensor, "token ..."]:
        return torch.zeros_like(activation) + self.value

    def validate(self, site: HookSite) -> None:
        if self.uses_mean and site.component != "decoder":
            raise ValueError(f"value='mean' needs a site of the decoder, not {site.name}.")
        try:
            row_count = len(self.get_parameters(site.shape)["value"])
        except RuntimeError:
            raise ValueError(
                f"value has shape {list(self.value.shape)}, but {site.name} has shape "
                f"{list(site.shape)} per token. Give that shape, or one row of it per position."
            ) from None
        if row_count > 1 and (site.component == "vision" or self.selector.reads_token_ids):
            raise ValueError(
                f"value has {row_count} rows, which needs a site of the decoder and positions that "
                f"do not depend on token ids; got {site.name} and {self.selector}."
            )

    def get_parameters(self, site_shape: Shape) -> dict[str, Float[Tensor, "row ..."]]:
        value = torch.as_tensor(0.0 if self.uses_mean else self.value)
        value = value.squeeze(tuple(range(max(0, value.ndim - len(site_shape) - 1))))
        row_count = len(value) if value.ndim > len(site_shape) else 1
        rows = value.new_zeros(row_count, *site_shape)
        units: Any = self.units
        if units and value.ndim >= len(site_shape) and value.shape[-len(site_shape)] == len(units):
            rows[:, list(units)] = value
        else:
            rows.copy_(value)
        return {"value": rows}
