"""Triton kernels for the matrix products, norm and rotary embedding of a decoder block.

Each output element is reduced by one program in a fixed order, so a token's result does not depend
on the batch. Intermediate values are rounded wherever transformers' modules round them, so fusing
two operations changes no bit.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as its own types.

import triton
import triton.language as tl


@triton.jit
def _get_tile_indices(row_count, column_tile_count, BLOCK_ROWS: tl.constexpr):
    """Order the tiles in groups of 8 row tiles, so that concurrent programs share the L2 cache."""
    program_index, group_size = tl.program_id(0), 8 * column_tile_count
    first_row_tile = program_index // group_size * 8
    row_tile_count = tl.minimum(tl.cdiv(row_count, BLOCK_ROWS) - first_row_tile, 8)
    index_in_group = program_index % group_size
    return first_row_tile + index_in_group % row_tile_count, index_in_group // row_tile_count


@triton.jit
def _load_tile(pointers, offsets, remaining, IS_ALIGNED: tl.constexpr):
    return tl.load(pointers) if IS_ALIGNED else tl.load(pointers, offsets < remaining, 0.0)


@triton.jit(do_not_specialize=["row_count"])
def multiply_matrices(
    inputs,
    weight_0,
    weight_1,
    weight_2,
    bias,
    residual,
    outputs,
    row_count,
    d_in,
    width_0,
    width_1,
    width_2,
    IS_GATED: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
):
    """Compute `inputs @ cat(weights).T + bias + residual` without concatenating the weights.

    With IS_GATED, compute `silu(inputs @ weight_0.T) * (inputs @ weight_1.T)`; `width_1` is then 0.
    IS_ALIGNED states that BLOCK_INNER divides `d_in`.
    """
    tiles_0 = tl.cdiv(width_0, BLOCK_COLUMNS)
    tiles_1 = tiles_0 + tl.cdiv(width_1, BLOCK_COLUMNS)
    row_tile, column_tile = _get_tile_indices(
        row_count, tiles_1 + tl.cdiv(width_2, BLOCK_COLUMNS), BLOCK_ROWS
    )
    weight, width, first_column = weight_0, width_0, width_0 * 0
    if column_tile >= tiles_1:
        weight, width, first_column = weight_2, width_2, width_0 + width_1
        column_tile -= tiles_1
    elif column_tile >= tiles_0:
        weight, width, first_column = weight_1, width_1, width_0
        column_tile -= tiles_0
    rows = row_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = column_tile * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    inner = tl.arange(0, BLOCK_INNER)
    # Indices past the edge are clamped, which keeps masks out of the loop.
    input_pointers = inputs + tl.minimum(rows, row_count - 1).to(tl.int64)[:, None] * d_in
    input_pointers += inner[None, :]
    weight_offsets = tl.minimum(columns, width - 1).to(tl.int64)[None, :] * d_in + inner[:, None]
    weight_pointers, up_pointers = weight + weight_offsets, weight_1 + weight_offsets
    product = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    up_product = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for start in range(0, d_in, BLOCK_INNER):
        input_tile = _load_tile(input_pointers, inner[None, :], d_in - start, IS_ALIGNED)
        weight_tile = _load_tile(weight_pointers, inner[:, None], d_in - start, IS_ALIGNED)
        product = tl.dot(input_tile, weight_tile, product)
        if IS_GATED:
            up_tile = _load_tile(up_pointers, inner[:, None], d_in - start, IS_ALIGNED)
            up_product = tl.dot(input_tile, up_tile, up_product)
            up_pointers += BLOCK_INNER
        input_pointers += BLOCK_INNER
        weight_pointers += BLOCK_INNER

    dtype = outputs.dtype.element_ty
    if bias is not None:
        product += tl.load(bias + first_column + columns, columns < width).to(tl.float32)[None, :]
    if IS_GATED:
        gate = product.to(dtype).to(tl.float32)
        gate = (gate / (1 + tl.exp(-gate))).to(dtype).to(tl.float32)
        product = gate * up_product.to(dtype).to(tl.float32)
    offsets = rows.to(tl.int64)[:, None] * (width_0 + width_1 + width_2)
    offsets += (first_column + columns)[None, :]
    mask = (rows < row_count)[:, None] & (columns < width)[None, :]
    if residual is not None:
        product = product.to(dtype).to(tl.float32)
        product += tl.load(residual + offsets, mask).to(tl.float32)
    tl.store(outputs + offsets, product.to(dtype), mask)


@triton.jit
def normalize_rms(inputs, gain, outputs, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Apply RMSNorm to one row per program."""
    dtype = outputs.dtype.element_ty
    columns = tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(inputs + offsets, mask, 0.0).to(tl.float32)
    normalized = (row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon)).to(dtype).to(tl.float32)
    scaled = normalized * tl.load(gain + columns, mask).to(tl.float32)
    tl.store(outputs + offsets, scaled.to(dtype), mask)


@triton.jit
def apply_rotary(
    inputs,
    cos,
    sin,
    outputs,
    input_stride,
    HEAD_COUNT: tl.constexpr,
    D_HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Compute `inputs * cos + rotate_half(inputs) * sin` for one token and a block of channels."""
    dtype = outputs.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, dims = channels < HEAD_COUNT * D_HEAD, channels % D_HEAD
    is_first_half = dims < D_HEAD // 2
    row = inputs + token * input_stride
    values = tl.load(row + channels, mask).to(tl.float32)
    partners = tl.load(row + channels + tl.where(is_first_half, D_HEAD // 2, -(D_HEAD // 2)), mask)
    partners = partners.to(tl.float32) * tl.where(is_first_half, -1.0, 1.0)
    cos_term = (values * tl.load(cos + token * D_HEAD + dims).to(tl.float32)).to(dtype)
    sin_term = (partners * tl.load(sin + token * D_HEAD + dims).to(tl.float32)).to(dtype)
    rotated = cos_term.to(tl.float32) + sin_term.to(tl.float32)
    tl.store(outputs + token * (HEAD_COUNT * D_HEAD) + channels, rotated.to(dtype), mask)
