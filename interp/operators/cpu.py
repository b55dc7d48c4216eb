"""Matrix products on the CPU, on packed copies of the weights.

A library otherwise reorders a weight on every call, which for a few rows takes as long as the
product. Each run makes or verifies its copies, so it sees any edit that a user made to the weights.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.operators import onednn
from interp.operators.base import (
    Operators,
    Product,
    add_residual,
    apply_in_row_tiles,
    combine_gated_products,
    concatenate_biases,
    concatenate_tensors,
)
from interp.operators.cpu_float32 import Float32Product
from interp.operators.duplicate_rows import share_duplicate_rows
from interp.utils.devices import has_native_bfloat16
from interp.utils.memory import get_available_memory

ROW_TILE_SIZE = 16
MAX_CHUNK_ROWS = 256
MAX_RETAINED_WEIGHT_BYTES = 2 << 30
"""The float16 copies of a float32 decoder up to this size are kept for later runs."""
_matches_tile_by_shape: dict[tuple[object, ...], bool] = {}


@cache
def _get_scalar_tensor(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64)


class CPUOperators(Operators):
    """In 16 bits, a product is defined as oneDNN's on `ROW_TILE_SIZE` rows.

    Any other row count is used only after a probe has shown that it gives the same bits.

    Args:
        dtype: The model's dtype.
        weight_bytes: The size of the weights that may be copied. They are not if memory is short.
    """

    def __init__(self, dtype: torch.dtype, weight_bytes: int) -> None:
        super().__init__(dtype)
        is_native = dtype == torch.bfloat16 and has_native_bfloat16()
        self._compute_dtype = dtype if is_native else torch.float32
        copy_bytes = weight_bytes * self._compute_dtype.itemsize // dtype.itemsize
        self._can_copy = copy_bytes <= get_available_memory(torch.device("cpu")) // 2
        self._retains_copies = self._can_copy and weight_bytes <= MAX_RETAINED_WEIGHT_BYTES
        self._probe_weights: dict[tuple[object, ...], Tensor] = {}

    def multiply(
        self,
        inputs: Float[Tensor, "token d_in"],
        weight: Float[Tensor, "d_out d_in"],
        bias: Float[Tensor, "d_out"] | None = None,
    ) -> Float[Tensor, "token d_out"]:
        if not self.is_invariant or weight.dtype == torch.float32:
            return super().multiply(inputs, weight, bias)
        weight = weight.to(self._compute_dtype).contiguous()
        return self._multiply_invariant(inputs, weight, bias).to(inputs.dtype)

    def build_product(self, *layers: Any) -> Product:
        return share_duplicate_rows(self._build_block_product(*layers))

    def build_gated_product(self, gate: Any, up: Any) -> Product:
        products = map(self._build_block_product, (gate, up))
        return share_duplicate_rows(combine_gated_products(*products))

    def build_lm_head(self, layer: Any) -> Product:
        return share_duplicate_rows(
            self._build_packed_product([layer], torch.float32, torch.float32)
        )

    def normalize(self, inputs: Float[Tensor, "token d_model"], norm: Any) -> Tensor:
        if self.is_invariant:
            return super().normalize(inputs, norm)
        # On the CPU, `F.rms_norm` is several operations, and takes twice as long as these.
        lengths = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        epsilon = _get_scalar_tensor(norm.variance_epsilon)
        variances = torch.addcmul(epsilon, lengths, lengths, value=1 / inputs.shape[-1])
        return (inputs * variances.rsqrt_()).mul_(norm.weight)

    def _build_block_product(self, *layers: Any) -> Product:
        if not self._can_copy:
            return super().build_product(*layers)
        return self._build_packed_product(layers, self._compute_dtype, layers[0].weight.dtype)

    def _build_packed_product(
        self, layers: Sequence[Any], compute_dtype: torch.dtype, output_dtype: torch.dtype
    ) -> Product:
        if not self.is_invariant:
            return Float32Product(layers, self._retains_copies)
        bias = concatenate_biases(layers)

        @cache
        def get_packed_weight() -> Tensor:
            weight = concatenate_tensors([layer.weight for layer in layers], 0)
            return onednn.pack_weight(weight.to(compute_dtype))

        def multiply(inputs: Tensor, residual: Tensor | None = None) -> Tensor:
            outputs = self._multiply_invariant(inputs, get_packed_weight(), bias).to(output_dtype)
            return add_residual(outputs, residual)

        return multiply

    def _multiply_invariant(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return the product in `weight`'s dtype. `weight` may be packed."""
        bias = None if bias is None else bias.to(weight.dtype)
        outputs = []
        for chunk in inputs.to(weight.dtype).contiguous().split(MAX_CHUNK_ROWS):
            row_count = len(chunk)
            tile_size = row_count + -row_count % ROW_TILE_SIZE * (row_count > ROW_TILE_SIZE)
            if not self._matches_tile(weight, tile_size):
                tile_size = ROW_TILE_SIZE
            outputs.append(
                onednn.multiply(chunk, weight, bias)
                if tile_size == row_count
                else apply_in_row_tiles(
                    lambda x: onednn.multiply(x, weight, bias), chunk, tile_size
                )
            )
        return concatenate_tensors(outputs, 0)

    def _matches_tile(self, weight: Tensor, row_count: int) -> bool:
        """Whether a product of `row_count` rows sums in the same order as one of a tile.

        The probe's terms cancel in pairs, so its result is rounding error alone, which any change
        of order alters. The library's choice depends on shapes and not on values.
        """
        weight_key = weight.shape, weight.dtype, weight.is_mkldnn
        key = *weight_key, row_count, torch.get_num_threads()
        if key not in _matches_tile_by_shape:
            (d_out, d_in), generator = weight.shape, torch.Generator().manual_seed(0)
            terms = torch.randn(65, d_in // 2, generator=generator) * 2.0 ** (
                torch.arange(d_in // 2) % 7
            )
            row = F.pad(terms[0].repeat(2), (0, d_in % 2)).to(weight.dtype)
            if weight_key not in self._probe_weights:
                rows = F.pad(torch.cat([terms[1:], -terms[1:]], dim=1), (0, d_in % 2))
                probe = rows.to(weight.dtype)[torch.arange(d_out) % len(rows)]
                self._probe_weights[weight_key] = (
                    onednn.pack_weight(probe) if weight.is_mkldnn else probe
                )
            expected, actual = (
                onednn.multiply(row.repeat(count, 1), self._probe_weights[weight_key], None)
                for count in (ROW_TILE_SIZE, row_count)
            )
            _matches_tile_by_shape[key] = bool((actual == expected[0]).all())
        return _matches_tile_by_shape[key]
