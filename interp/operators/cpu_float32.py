"""Matrix products of a float32 model on the CPU.

A product of few rows takes as long as reading its weight. Most checkpoints are stored in 16 bits,
so that the float32 weight, times a power of two, is exactly a float16 matrix. FBGEMM multiplies by
such a matrix in float32 arithmetic, and reads half the bytes. Any other weight goes to oneDNN.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.operators import onednn
from interp.operators.base import Product, add_residual, concatenate_biases, concatenate_tensors
from interp.utils.tensor_files import compute_tensor_checksum

MAX_PACKED_ROWS = 160
"""Above this, a product is as fast on the unpacked weight."""
MIN_PACKED_CALLS = 32
"""A weight is packed only after this many products, so that a short run does not pay for it."""
_retained_products: WeakKeyDictionary[Any, tuple[list[str], Product | None]] = WeakKeyDictionary()
"""By its first layer, a float16 product and the checksums of the tensors that it was built from."""


class Float32Product:
    """The `Product` of linear layers, whose weights are packed once they have had enough use.

    Args:
        layers: The linear layers.
        retains_copy: Keep a float16 copy for later runs, for as long as the layers exist.
    """

    def __init__(self, layers: Sequence[Any], retains_copy: bool) -> None:
        self._retains_copy = retains_copy
        self._layers, self._bias = layers, concatenate_biases(layers)
        self._small_call_count = 0

    def __call__(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        is_small = inputs.shape[0] <= MAX_PACKED_ROWS
        self._small_call_count += is_small
        if is_small and self._small_call_count > MIN_PACKED_CALLS:
            return self._multiply_packed(inputs, residual)
        return add_residual(self._multiply_unpacked(inputs), residual)

    @cached_property
    def _multiply_packed(self) -> Product:
        if product := self._get_or_build_float16_product():
            return product
        weight, bias = onednn.pack_weight(self._concatenate_weights()), self._bias
        return lambda inputs, residual: add_residual(
            onednn.multiply(inputs, weight, bias), residual
        )

    @cached_property
    def _weight_parts(self) -> list[Float[Tensor, "part d_in d_part"]]:
        """Transposed views of each layer's weight, with one part per thread."""
        part_count = math.gcd(torch.get_num_threads(), *(len(x.weight) for x in self._layers))
        return [layer.weight.unflatten(0, (part_count, -1)).mT for layer in self._layers]

    def _concatenate_weights(self) -> Float[Tensor, "d_out d_in"]:
        return concatenate_tensors([layer.weight for layer in self._layers], 0)

    def _get_or_build_float16_product(self) -> Product | None:
        tensors = [x for layer in self._layers for x in (layer.weight, layer.bias) if x is not None]
        checksums = list(map(compute_tensor_checksum, tensors))
        retained_checksums, product = _retained_products.pop(self._layers[0], ([], None))
        if retained_checksums != checksums:
            product = build_float16_product(self._concatenate_weights(), self._bias)
        if self._retains_copy:
            _retained_products[self._layers[0]] = checksums, product
        return product

    def _multiply_unpacked(self, inputs: Float[Tensor, "token d_in"]) -> Tensor:
        if len(inputs) > 1:
            return concatenate_tensors(
                [F.linear(inputs, x.weight, x.bias) for x in self._layers], 1
            )
        # `F.linear` uses one thread for one row, and one core cannot read memory at full speed.
        rows = inputs.expand(len(self._weight_parts[0]), -1, -1)
        parts = [torch.bmm(rows, weight).view(1, -1) for weight in self._weight_parts]
        outputs = concatenate_tensors(parts, 1)
        return outputs if self._bias is None else outputs.add_(self._bias)


def build_float16_product(
    weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None
) -> Product | None:
    """Return FBGEMM's product, or None without FBGEMM or if float16 would change any weight."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return None
    magnitude = max(abs(float(bound)) for bound in weight.aminmax())
    if not 1e-30 < magnitude < 1e30:
        return None
    # The largest entry goes to the top of float16's range, so that small ones keep their bits.
    scale = 2.0 ** (15 - math.frexp(magnitude)[1])
    scaled = weight * scale
    if not scaled.half().float().equal(scaled):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(scaled, None)
    product, factor = torch.ops.quantized.linear_dynamic_fp16.default.op, torch.tensor(1 / scale)

    def multiply(inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        # Looking for `__torch_function__` on `packed` raises a C++ exception, which is slow.
        with torch._C.DisableTorchFunction():
            outputs = product(inputs, packed)
        if bias is not None:
            return add_residual(torch.addcmul(bias, outputs, factor), residual)
        return (
            outputs.mul_(factor) if residual is None else torch.addcmul(residual, outputs, factor)
        )

    return multiply
