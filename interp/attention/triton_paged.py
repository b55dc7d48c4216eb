"""The KV cache's operations as Triton kernels."""

from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from triton import cdiv, next_power_of_2

from interp.attention import triton_kernels
from interp.attention.metadata import KV_BLOCK_SIZE, AttentionMetadata
from interp.attention.paged import KVCache, PagedAttention
from interp.core.attention_rule import MAX_KERNEL_HEAD_BYTES
from interp.utils.kernel_checks import verify_once

COPY_BLOCK_SIZE = 2048
SPLIT_COUNT = 8
"""A generated token's KV blocks are dealt to this many programs, so that a small batch fills the
device. It is a constant because it determines the order of the sums."""
SMALL_TILE_SIZE, LARGE_TILE_SIZE = 16, 64
"""The large tile is for 16-bit prompts. Float32 products do not use the tensor cores."""
MIN_PROGRAM_COUNT = 2048
"""A tile takes fewer tokens while the grid would otherwise be smaller than this."""


class TritonKVCache(KVCache):
    """A `KVCache` for CUDA devices."""

    def copy_blocks(
        self, sources: Int[Tensor, "kv_block"], targets: Int[Tensor, "kv_block"]
    ) -> None:
        size = self.keys[0].numel()
        triton_kernels.copy_kv_blocks[len(sources), cdiv(size, COPY_BLOCK_SIZE)](
            self.keys, self.values, sources, targets, size, COPY_BLOCK_SIZE
        )

    def write(
        self,
        layer: int,
        keys: Float[Tensor, "token kv_head d_head"],
        values: Float[Tensor, "token kv_head d_head"],
        metadata: AttentionMetadata,
    ) -> None:
        assert metadata.block_tables is not None
        keys, values = _ensure_contiguous_rows(keys), _ensure_contiguous_rows(values)
        token_count, kv_head_count, d_head = keys.shape
        width, block_tables = kv_head_count * d_head, metadata.block_tables[:, layer]
        triton_kernels.write_kv[token_count, cdiv(width, COPY_BLOCK_SIZE)](
            *(self.keys, self.values, keys, values),
            *(block_tables, metadata.span_indices, metadata.positions),
            *(block_tables.stride(0), keys.stride(0), values.stride(0)),
            *(width, d_head, KV_BLOCK_SIZE, COPY_BLOCK_SIZE),
        )

    def compute_output(self, attention: PagedAttention) -> Float[Tensor, "token head d_head"]:
        head_bytes = self.keys.shape[-1] * self.keys.itemsize
        if attention.sinks is not None or head_bytes > MAX_KERNEL_HEAD_BYTES:
            return super().compute_output(attention)
        queries, metadata = _ensure_contiguous_rows(attention.queries), attention.metadata
        assert metadata.block_tables is not None
        (token_count, head_count, d_head), kv_head_count = queries.shape, self.keys.shape[1]
        group_size, d_padded = head_count // kv_head_count, max(16, next_power_of_2(d_head))
        lane_count, split_count = next_power_of_2(group_size), 1
        is_large = queries.itemsize == 2 and not metadata.is_generated
        tile_size = max(lane_count, LARGE_TILE_SIZE if is_large else SMALL_TILE_SIZE)
        tokens_per_tile, outputs = tile_size // lane_count, queries.new_empty(queries.shape)
        split_outputs, log_sums = outputs, None
        if metadata.is_generated:
            split_count = SPLIT_COUNT
            program_count = token_count * kv_head_count * split_count
            tokens_per_tile = min(tokens_per_tile, cdiv(program_count, MIN_PROGRAM_COUNT))
            log_sums = queries.new_empty(token_count * head_count, split_count, dtype=torch.float32)
            split_outputs = log_sums.new_empty(*log_sums.shape, d_head)
        rules, key_flags = attention.score_edits or (None, None)
        block_tables = metadata.block_tables[:, attention.layer]
        has_mean_gain = rules is not None and rules.shape[-1] > 3
        mean_magnitudes = self._compute_mean_magnitudes(attention) if has_mean_gain else None
        triton_kernels.attend_paged[cdiv(token_count, tokens_per_tile), kv_head_count, split_count](
            *(queries, self.keys, self.values, split_outputs, log_sums),
            *(block_tables, metadata.span_indices, metadata.positions),
            *(*(attention.key_range or (None, None)), rules, key_flags, mean_magnitudes),
            *(attention.scale, token_count, tokens_per_tile, queries.stride(0)),
            *(block_tables.stride(0), 0 if key_flags is None else key_flags.stride(0)),
            attention.softcap,
            *(0 if rules is None else rules.shape[2], split_count, kv_head_count, group_size),
            *(lane_count, tile_size, d_head, d_padded, KV_BLOCK_SIZE),
            enable_fp_fusion=False,
        )
        if metadata.is_generated:
            triton_kernels.merge_splits[token_count * head_count,](
                split_outputs, log_sums, outputs, split_count, d_head, d_padded, num_warps=1
            )
        variant = "attend_paged", queries.dtype, queries.shape[1:], split_count, rules is None
        mask_variant = attention.key_range is None, attention.softcap, has_mean_gain
        verify_once((*variant, *mask_variant), outputs, partial(super().compute_output, attention))
        return outputs

    def _compute_mean_magnitudes(self, attention: PagedAttention) -> Float[Tensor, "token key"]:
        """`attend_paged` sees one KV head per program, so a mean over heads needs a first pass."""
        queries, metadata = _ensure_contiguous_rows(attention.queries), attention.metadata
        assert metadata.block_tables is not None and attention.score_edits
        (token_count, head_count, d_head), kv_head_count = queries.shape, self.keys.shape[1]
        (rules, key_flags), tables = (
            attention.score_edits,
            metadata.block_tables[:, attention.layer],
        )
        last_keys = attention.key_range.last if attention.key_range else metadata.positions
        magnitudes = queries.new_empty(token_count, key_flags.stride(0), dtype=torch.float32)
        rule_count = head_count * rules.shape[2]
        triton_kernels.compute_mean_magnitudes[token_count, key_flags.shape[1] // KV_BLOCK_SIZE](
            *(queries, self.keys, magnitudes, tables, metadata.span_indices, last_keys),
            *(rules, key_flags, attention.scale, queries.stride(0), tables.stride(0)),
            *(key_flags.stride(0), attention.softcap, rule_count, next_power_of_2(rule_count)),
            *(kv_head_count, head_count // kv_head_count, d_head, next_power_of_2(d_head)),
            KV_BLOCK_SIZE,
            enable_fp_fusion=False,
        )
        return magnitudes


def _ensure_contiguous_rows(heads: Float[Tensor, "token head d_head"]) -> Tensor:
    """The kernels take any stride between tokens, such as that of a fused QKV product."""
    return heads if heads.stride()[1:] == (heads.shape[2], 1) else heads.contiguous()
