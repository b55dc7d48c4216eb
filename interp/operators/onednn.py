"""oneDNN's matrix product. It reorders a weight on every call, unless the weight is packed."""

import torch
from jaxtyping import Float
from torch import Tensor

PACKING_ROW_COUNT = 64
"""oneDNN picks the layout for this many rows, and it serves any number."""


def pack_weight(weight: Float[Tensor, "d_out d_in"]) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), PACKING_ROW_COUNT)


def multiply(
    inputs: Float[Tensor, "... d_in"], weight: Tensor, bias: Float[Tensor, "d_out"] | None
) -> Float[Tensor, "... d_out"]:
    """Return `F.linear(inputs, weight, bias)`. `weight` may be packed."""
    product = torch.ops.mkldnn._linear_pointwise.default
    return product(inputs.contiguous(), weight, bias, "none", [], "")
