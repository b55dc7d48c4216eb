"""The operators of a decoder block as Triton kernels, for 16-bit models."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from triton import cdiv, next_power_of_2

from interp.operators import triton_kernels
from interp.operators.base import Operators, Product, concatenate_biases
from interp.utils.devices import get_shared_memory_size
from interp.utils.kernel_checks import needs_verification, verify_once


class TileConfig(NamedTuple):
    """How a matrix product is tiled. It affects the speed, and not the order of the sums."""

    rows: int
    columns: int
    inner: int
    warp_count: int
    stage_count: int


MIN_WIDE_OUTPUT = 8192
TILE_CONFIGS = (
    # The most rows, the config for a narrow output, and the config for a wide one.
    (16, TileConfig(16, 32, 256, 4, 5), TileConfig(16, 32, 256, 4, 5)),
    (64, TileConfig(64, 32, 256, 4, 4), TileConfig(64, 64, 128, 4, 3)),
    (256, TileConfig(64, 64, 128, 4, 6), TileConfig(128, 128, 64, 4, 3)),
    (512, TileConfig(128, 128, 64, 8, 5), TileConfig(128, 128, 64, 4, 3)),
)
LARGE_TILE_CONFIG = TileConfig(128, 256, 64, 8, 3)
ROTARY_BLOCK_SIZE = 1024
VERIFIED_ROW_COUNT = 512
_rejected_configs: set[TileConfig] = set()


class TritonOperators(Operators):
    """Products with no split along the inner axis, so their sums have one order."""

    def multiply(
        self,
        inputs: Float[Tensor, "token d_in"],
        weight: Float[Tensor, "d_out d_in"],
        bias: Float[Tensor, "d_out"] | None = None,
    ) -> Float[Tensor, "token d_out"]:
        if weight.itemsize != 2 or not inputs.is_cuda:
            return super().multiply(inputs, weight, bias)
        with torch.cuda.device(
            inputs.device
        ):  # Under a device_map, it need not be the current one.
            return _multiply(inputs, weights=[weight.contiguous()], bias=bias)

    def build_product(self, *layers: Any) -> Product:
        return partial(_multiply, weights=_get_weights(layers), bias=concatenate_biases(layers))

    def build_gated_product(self, gate: Any, up: Any) -> Product:
        if gate.bias is not None:
            return super().build_gated_product(gate, up)
        return partial(_multiply, weights=_get_weights([gate, up]), is_gated=True)

    def build_lm_head(self, layer: Any) -> Product:
        return partial(self.build_product(layer), dtype=torch.float32)

    def normalize(self, inputs: Float[Tensor, "token d_model"], norm: Any) -> Tensor:
        outputs, width = inputs.new_empty(inputs.shape), inputs.shape[1]
        triton_kernels.normalize_rms[len(inputs),](
            *(inputs.contiguous(), norm.weight, outputs, norm.variance_epsilon),
            *(width, next_power_of_2(width)),
            num_warps=8,
            enable_fp_fusion=False,
        )
        variant = "normalize_rms", inputs.dtype, width
        verify_once(variant, outputs, partial(super().normalize, inputs, norm))
        return outputs

    def build_rotary(
        self, cos: Float[Tensor, "token d_head"], sin: Float[Tensor, "token d_head"]
    ) -> Callable[[Float[Tensor, "token head d_head"]], Float[Tensor, "token head d_head"]]:
        cos, sin = cos.contiguous(), sin.contiguous()

        def apply_rotary(heads: Tensor) -> Tensor:
            outputs, (token_count, head_count, d_head) = heads.new_empty(heads.shape), heads.shape
            triton_kernels.apply_rotary[token_count, cdiv(head_count * d_head, ROTARY_BLOCK_SIZE)](
                *(heads, cos, sin, outputs, heads.stride(0), head_count, d_head, ROTARY_BLOCK_SIZE),
                enable_fp_fusion=False,
            )
            variant = "apply_rotary", heads.dtype, head_count, d_head
            verify_once(variant, outputs, lambda: Operators.build_rotary(self, cos, sin)(heads))
            return outputs

        return apply_rotary


def _get_weights(layers: Sequence[Any]) -> list[Tensor]:
    return [layer.weight.contiguous() for layer in layers]


def _multiply(
    inputs: Float[Tensor, "token d_in"],
    residual: Float[Tensor, "token d_out"] | None = None,
    *,
    weights: Sequence[Float[Tensor, "_ d_in"]],
    bias: Float[Tensor, "d_out"] | None = None,
    is_gated: bool = False,
    dtype: torch.dtype | None = None,
) -> Float[Tensor, "token d_out"]:
    """Return the product. A tile config is used only if it rounds as `LARGE_TILE_CONFIG` does."""
    inputs, residual = inputs.contiguous(), None if residual is None else residual.contiguous()
    launch = partial(_launch_product, inputs, weights, bias, residual, is_gated, dtype)
    config = _select_tile_config(len(inputs), sum(weight.shape[0] for weight in weights))
    config = LARGE_TILE_CONFIG if config in _rejected_configs else config
    outputs, options = launch(config), (bias is None, residual is None, is_gated, dtype)
    variant = "multiply_matrices", config, inputs.dtype, inputs.shape[1], *options
    if needs_verification(variant, outputs):
        reference = outputs if config == LARGE_TILE_CONFIG else launch(LARGE_TILE_CONFIG)
        rows = slice(-VERIFIED_ROW_COUNT, None)
        if not torch.equal(outputs[rows].nan_to_num(), reference[rows].nan_to_num()):
            _rejected_configs.add(config)
        operands = inputs[rows], weights, bias, None if residual is None else residual[rows]
        verify_once(variant, reference[rows], partial(_multiply_in_torch, *operands, is_gated))
        return reference
    return outputs


def _launch_product(
    inputs: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    residual: Tensor | None,
    is_gated: bool,
    dtype: torch.dtype | None,
    config: TileConfig,
) -> Tensor:
    (row_count, d_in), columns = inputs.shape, config.columns // (1 + is_gated)
    widths = [*(weight.shape[0] for weight in weights[: 1 if is_gated else 3]), 0, 0][:3]
    outputs = inputs.new_empty(row_count, sum(widths), dtype=dtype)
    program_count = cdiv(row_count, config.rows) * sum(cdiv(width, columns) for width in widths)
    triton_kernels.multiply_matrices[program_count,](
        *(inputs, *[*weights, weights[0], weights[0]][:3], bias, residual, outputs),
        *(row_count, d_in, *widths, is_gated, d_in % config.inner == 0),
        *(config.rows, columns, config.inner),
        num_warps=config.warp_count,
        num_stages=_count_stages(config, inputs.device),
        enable_fp_fusion=False,
    )
    return outputs


def _multiply_in_torch(
    inputs: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    residual: Tensor | None,
    is_gated: bool,
) -> Tensor:
    products = [F.linear(inputs, weight) for weight in weights]
    outputs = F.silu(products[0]) * products[1] if is_gated else torch.cat(products, dim=1)
    return sum((term for term in (bias, residual) if term is not None), outputs)


def _select_tile_config(row_count: int, d_out: int) -> TileConfig:
    for max_rows, narrow_config, wide_config in TILE_CONFIGS:
        if row_count <= max_rows:
            return wide_config if d_out >= MIN_WIDE_OUTPUT else narrow_config
    return LARGE_TILE_CONFIG


def _count_stages(config: TileConfig, device: torch.device) -> int:
    """Return as many of the config's pipeline stages as fit in the device's shared memory."""
    stage_bytes = 2 * (config.rows + config.columns) * config.inner
    return max(1, min(config.stage_count, get_shared_memory_size(device) // stage_bytes))
