"""Triton kernels for paged attention. A KV block's keys and values are [head, pos, d_head].

A tensor core multiplies at least 16 queries at a time. `attend_paged` therefore takes the queries
of several adjacent tokens, iterates over the distinct KV blocks among them, and masks the tokens
that do not reference each block. Sequences of one image are adjacent, so a shared block is read
once per tile. A masked block leaves a token's running softmax unchanged, bit for bit, so the result
does not depend on the other tokens of the tile or on what they share.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as its own types.

import triton
import triton.language as tl


@triton.jit(
    do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["block_tables", "positions"]
)
def write_kv(
    key_cache,
    value_cache,
    keys,
    values,
    block_tables,
    span_indices,
    positions,
    table_stride,
    key_stride,
    value_stride,
    WIDTH: tl.constexpr,
    D_HEAD: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Store one token's keys and values per program row."""
    token = tl.program_id(0).to(tl.int64)
    position, span_index = tl.load(positions + token), tl.load(span_indices + token)
    kv_block = tl.load(block_tables + span_index * table_stride + position // KV_BLOCK).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channels < WIDTH
    offsets = kv_block * (WIDTH * KV_BLOCK) + channels % D_HEAD
    offsets += (channels // D_HEAD * KV_BLOCK + position % KV_BLOCK) * D_HEAD
    tl.store(key_cache + offsets, tl.load(keys + token * key_stride + channels, mask), mask)
    tl.store(value_cache + offsets, tl.load(values + token * value_stride + channels, mask), mask)


@triton.jit(do_not_specialize_on_alignment=["sources", "targets"])
def copy_kv_blocks(
    key_cache, value_cache, sources, targets, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    """Copy KV block `sources[i]` to `targets[i]`."""
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(sources + tl.program_id(0)).to(tl.int64) * SIZE + offsets
    target = tl.load(targets + tl.program_id(0)).to(tl.int64) * SIZE + offsets
    tl.store(key_cache + target, tl.load(key_cache + source, offsets < SIZE), offsets < SIZE)
    tl.store(value_cache + target, tl.load(value_cache + source, offsets < SIZE), offsets < SIZE)


@triton.jit(
    do_not_specialize=["token_count", "tokens_per_tile", "table_stride", "flag_stride"],
    do_not_specialize_on_alignment=["block_tables", "positions", "first_keys", "last_keys"],
)
def attend_paged(
    queries,
    key_cache,
    value_cache,
    outputs,
    log_sums,
    block_tables,
    span_indices,
    positions,
    first_keys,
    last_keys,
    score_rules,
    key_flags,
    mean_magnitudes,
    scale,
    token_count,
    tokens_per_tile,
    query_stride,
    table_stride,
    flag_stride,
    SOFTCAP: tl.constexpr,
    RULE_COUNT: tl.constexpr,
    SPLIT_COUNT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
    D_HEAD: tl.constexpr,
    D_PADDED: tl.constexpr,
    KV_BLOCK: tl.constexpr,
):
    """Attend from a tile of queries to every SPLIT_COUNT-th KV block of their sequences.

    A token occupies LANES rows of the tile, of which GROUP hold the query heads of one KV head.
    `score_rules` and `key_flags` are the fields of `ScoreEdits`. `first_keys` and `last_keys` are
    those of `KeyRange`, or None for causal attention. `mean_magnitudes` is the output of
    `compute_mean_magnitudes`, or None if the rules have no mean gain.
    """
    kv_head, split, lane = tl.program_id(1), tl.program_id(2), tl.arange(0, TILE)
    token = (tl.program_id(0) * tokens_per_tile + lane // LANES).to(tl.int64)
    is_active = (token < token_count) & (lane // LANES < tokens_per_tile) & (lane % LANES < GROUP)
    dims, offsets = tl.arange(0, D_PADDED), tl.arange(0, KV_BLOCK)
    dim_mask = dims[None, :] < D_HEAD
    head = kv_head * GROUP + lane % LANES
    query_pointers = queries + (token * query_stride + head * D_HEAD)[:, None] + dims[None, :]
    query = tl.load(query_pointers, is_active[:, None] & dim_mask, 0.0)
    position = tl.load(positions + token, is_active, -1).to(tl.int32)
    span_index = tl.load(span_indices + token, is_active, 0)
    output_row = token * (KV_HEADS * GROUP) + head

    # The running maximum starts finite, so that a masked block gives exp(-inf) and no NaN.
    maximum = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    output = tl.zeros([TILE, D_PADDED], tl.float32)
    column, last_key = split, position
    if first_keys is not None:
        first_key = tl.load(first_keys + token, is_active, 1 << 30).to(tl.int32)
        last_key = tl.load(last_keys + token, is_active, -1).to(tl.int32)
        column += tl.min(first_key) // (KV_BLOCK * SPLIT_COUNT) * SPLIT_COUNT
    last_position = tl.max(last_key)
    while column * KV_BLOCK <= last_position:
        table_pointers = block_tables + span_index * table_stride + column
        is_needed = column * KV_BLOCK <= last_key
        if first_keys is not None:
            is_needed = is_needed & (column >= first_key // KV_BLOCK)
        kv_block = tl.load(table_pointers, is_needed, 0).to(tl.int32)
        last_offset = tl.minimum(last_key - column * KV_BLOCK, KV_BLOCK - 1)
        # One maximum over this code finds both the next block and how much of it is needed.
        pending = tl.where(kv_block > 0, kv_block * KV_BLOCK + last_offset, 0)
        current = tl.max(pending)
        while current > 0:
            is_reader = kv_block == current // KV_BLOCK
            start = ((current // KV_BLOCK).to(tl.int64) * KV_HEADS + kv_head) * (KV_BLOCK * D_HEAD)
            cache_offsets = start + offsets[:, None] * D_HEAD + dims[None, :]
            cache_mask = (offsets[:, None] <= current % KV_BLOCK) & dim_mask
            key = tl.load(key_cache + cache_offsets, cache_mask, 0.0)
            value = tl.load(value_cache + cache_offsets, cache_mask, 0.0)
            pending = tl.where(is_reader, 0, pending)
            current = tl.max(pending)
            scores = (tl.dot(query, tl.trans(key), input_precision="ieee") * scale).to(tl.float32)
            is_visible = is_reader[:, None] & (offsets[None, :] <= last_offset[:, None])
            if first_keys is not None:
                is_visible &= column * KV_BLOCK + offsets[None, :] >= first_key[:, None]
            if SOFTCAP is not None:
                scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
            if RULE_COUNT > 0:
                key_position = column * KV_BLOCK + offsets[None, :]
                flag_pointers = key_flags + span_index[:, None] * flag_stride + key_position
                flags = tl.load(flag_pointers, is_visible, 0)
                for rule in tl.static_range(RULE_COUNT):
                    rule_width = 3 if mean_magnitudes is None else 4
                    rule_pointers = score_rules + (output_row * RULE_COUNT + rule) * rule_width
                    bias = tl.load(rule_pointers, is_active, 0.0)[:, None]
                    gain = tl.load(rule_pointers + 1, is_active, 0.0)[:, None]
                    bit = tl.load(rule_pointers + 2, is_active, 0.0).to(tl.int32)[:, None]
                    is_selected, is_knockout = (flags >> bit) & 1 != 0, bias == float("-inf")
                    is_hidden = is_selected & is_knockout & (key_position != position[:, None])
                    is_visible = is_visible & ~is_hidden
                    edited = scores + bias + gain * tl.abs(scores)
                    if mean_magnitudes is not None:
                        mean_gain = tl.load(rule_pointers + 3, is_active, 0.0)[:, None]
                        pointers = mean_magnitudes + token[:, None] * flag_stride + key_position
                        is_stored = is_visible & is_selected & (mean_gain != 0)
                        edited += mean_gain * tl.load(pointers, is_stored, 0.0)
                    scores = tl.where(is_selected & ~is_knockout, edited, scores)
            scores = tl.where(is_visible, scores, float("-inf"))
            new_maximum = tl.maximum(maximum, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
            total = total * decay + tl.sum(weights, 1)
            output = tl.dot(
                weights.to(value.dtype), value, output * decay[:, None], input_precision="ieee"
            )
            maximum = new_maximum
        column += SPLIT_COUNT
    total, output_row = tl.maximum(total, 1e-30), output_row * SPLIT_COUNT + split
    if SPLIT_COUNT > 1:
        tl.store(log_sums + output_row, maximum + tl.log(total), is_active)
    output_pointers = outputs + output_row[:, None] * D_HEAD + dims[None, :]
    tl.store(output_pointers, output / total[:, None], is_active[:, None] & dim_mask)


@triton.jit(
    do_not_specialize=["table_stride", "flag_stride"],
    do_not_specialize_on_alignment=["block_tables", "last_keys"],
)
def compute_mean_magnitudes(
    queries,
    key_cache,
    mean_magnitudes,
    block_tables,
    span_indices,
    last_keys,
    score_rules,
    key_flags,
    scale,
    query_stride,
    table_stride,
    flag_stride,
    SOFTCAP: tl.constexpr,
    RULE_COUNT: tl.constexpr,
    RULES_PADDED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D_HEAD: tl.constexpr,
    D_PADDED: tl.constexpr,
    KV_BLOCK: tl.constexpr,
):
    """Store the mean over all heads of the scores' magnitudes, for one token and KV block.

    Nothing is read or stored unless the token has a mean gain and the block has a flagged key.
    `RULE_COUNT` counts the rules of all heads.
    """
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rules, offsets = tl.arange(0, RULES_PADDED), tl.arange(0, KV_BLOCK)
    mean_gains = tl.load(
        score_rules + (token * RULE_COUNT + rules) * 4 + 3, rules < RULE_COUNT, 0.0
    )
    span_index, key_position = tl.load(span_indices + token), column * KV_BLOCK + offsets
    is_visible = key_position <= tl.load(last_keys + token)
    flags = tl.load(key_flags + span_index * flag_stride + key_position, is_visible, 0)
    if (tl.max(tl.abs(mean_gains)) > 0) & (tl.max(flags) > 0):
        kv_block = tl.load(block_tables + span_index * table_stride + column).to(tl.int64)
        dims, total = tl.arange(0, D_PADDED), tl.zeros([KV_BLOCK], tl.float32)
        key_offsets = offsets[:, None] * D_HEAD + dims[None, :]
        key_mask = is_visible[:, None] & (dims[None, :] < D_HEAD)
        for kv_head in range(KV_HEADS):
            start = (kv_block * KV_HEADS + kv_head) * (KV_BLOCK * D_HEAD)
            key = tl.load(key_cache + start + key_offsets, key_mask, 0.0).to(tl.float32)
            for lane in tl.static_range(GROUP):
                query_offset = token * query_stride + (kv_head * GROUP + lane) * D_HEAD
                query = tl.load(queries + query_offset + dims, dims < D_HEAD, 0.0).to(tl.float32)
                scores = tl.sum(key * query[None, :], 1) * scale
                if SOFTCAP is not None:
                    scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
                total += tl.abs(scores)
        tl.store(mean_magnitudes + token * flag_stride + key_position, total / (KV_HEADS * GROUP))


@triton.jit
def merge_splits(
    split_outputs,
    log_sums,
    outputs,
    SPLIT_COUNT: tl.constexpr,
    D_HEAD: tl.constexpr,
    D_PADDED: tl.constexpr,
):
    """Combine the splits of one token and head per program, weighted by their softmax sums."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, D_PADDED)
    split_rows, mask = row * SPLIT_COUNT + tl.arange(0, SPLIT_COUNT), dims < D_HEAD
    logs = tl.load(log_sums + split_rows)
    weights = tl.exp(logs - tl.max(logs))
    splits = tl.load(split_outputs + split_rows[:, None] * D_HEAD + dims[None, :], mask[None, :])
    output = tl.sum(splits * weights[:, None], 0) / tl.sum(weights)
    tl.store(outputs + row * D_HEAD + dims, output, mask)
