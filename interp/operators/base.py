"""The operators of a decoder block in plain torch. Each device's subclass replaces some."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

ROW_TILE_SIZE = 64
Product = Callable[..., Float[Tensor, "token d_out"]]
"""Takes [token, d_in] inputs, and optionally a `residual` to add to the rounded product."""


def apply_in_row_tiles(
    function: Callable[[Tensor], Tensor], inputs: Float[Tensor, "row d_in"], tile_size: int
) -> Float[Tensor, "row d_out"]:
    """Call `function` on exactly `tile_size` rows at a time.

    A library picks its kernel, and so the order of its sums, by the shape of the operands.
    """
    padded = F.pad(inputs, (0, 0, 0, -len(inputs) % tile_size))
    return torch.cat([function(tile) for tile in padded.split(tile_size)])[: len(inputs)]


def concatenate_tensors(tensors: list[Tensor], dim: int) -> Tensor:
    """`torch.cat` that does not copy a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def concatenate_biases(layers: Sequence[Any]) -> Float[Tensor, "d_out"] | None:
    return None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])


def add_residual(outputs: Float[Tensor, "token d_out"], residual: Tensor | None) -> Tensor:
    """Add any `residual` to `outputs` in place."""
    return outputs if residual is None else outputs.add_(residual)


def combine_gated_products(multiply_gate: Product, multiply_up: Product) -> Product:
    """Return the `Product` for `silu(multiply_gate(inputs)) * multiply_up(inputs)`."""

    def multiply(inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        outputs = F.silu(multiply_gate(inputs), inplace=True).mul_(multiply_up(inputs))
        return add_residual(outputs, residual)

    return multiply


class Operators:
    """Products, norms and rotary embeddings for one run, without gradients.

    Args:
        dtype: The model's dtype. With 16 bits, a token's result is independent of the batch.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.is_invariant = dtype.itemsize == 2

    def multiply(
        self,
        inputs: Float[Tensor, "token d_in"],
        weight: Float[Tensor, "d_out d_in"],
        bias: Float[Tensor, "d_out"] | None = None,
    ) -> Float[Tensor, "token d_out"]:
        """Return `F.linear(inputs, weight, bias)`."""
        if not self.is_invariant:
            return F.linear(inputs, weight, bias)
        return apply_in_row_tiles(
            partial(F.linear, weight=weight, bias=bias), inputs, ROW_TILE_SIZE
        )

    def build_product(self, *layers: Any) -> Product:
        """Return the product that gives the linear layers' outputs side by side."""

        def multiply(inputs: Tensor, residual: Tensor | None = None) -> Tensor:
            outputs = torch.cat([self.multiply(inputs, x.weight, x.bias) for x in layers], dim=1)
            return add_residual(outputs, residual)

        return multiply

    def build_gated_product(self, gate: Any, up: Any) -> Product:
        """Return the function `silu(gate(inputs)) * up(inputs)`."""
        return combine_gated_products(self.build_product(gate), self.build_product(up))

    def build_lm_head(self, layer: Any) -> Product:
        """Return the linear layer's product, with float32 outputs."""
        weight, bias = layer.weight.float(), None if layer.bias is None else layer.bias.float()
        return lambda inputs: self.multiply(inputs.float(), weight, bias)

    def normalize(self, inputs: Float[Tensor, "token d_model"], norm: Any) -> Tensor:
        """Return the output of a Llama-style RMSNorm module."""
        normalized = F.rms_norm(inputs.float(), inputs.shape[1:], eps=norm.variance_epsilon)
        return normalized.to(inputs.dtype).mul_(norm.weight)

    def build_rotary(
        self, cos: Float[Tensor, "token d_head"], sin: Float[Tensor, "token d_head"]
    ) -> Callable[[Float[Tensor, "token head d_head"]], Float[Tensor, "token head d_head"]]:
        """Return the function that applies one batch's rotary embedding."""
        first_half, second_half = sin[:, None].chunk(2, dim=-1)
        cos, signed_sin = cos[:, None], torch.cat([-first_half, second_half], dim=-1)
        return lambda heads: (heads * cos).add_(heads.roll(cos.shape[-1] // 2, -1).mul_(signed_sin))
