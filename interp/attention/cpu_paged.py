"""Attention for generated tokens on the CPU, read directly from the KV blocks.

Both products of attention are weighted sums of stored vectors. A block's scores sum the rows of its
transposed keys, weighted by the query; the output sums the values, weighted by the pattern.
`embedding_bag` computes such sums at memory speed, without a copy and in a fixed order. Sequences
that share a block are adjacent, so all but the first find it in the processor's cache.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp.attention.metadata import (
    KV_BLOCK_SIZE,
    AttentionMetadata,
    apply_score_edits,
)
from interp.attention.paged import KVCache, PagedAttention
from interp.attention.reference import apply_softmax
from interp.core.attention_rule import apply_softcap

TOKEN_CHUNK_SIZE = 256
_SUM_MODE = 0


class CPUKVCache(KVCache):
    """Keys are stored as [kv_block, kv_head, d_head, pos]; `keys` is a transposed view of that."""

    _metadata: AttentionMetadata | None = None

    def compute_output(self, attention: PagedAttention) -> Float[Tensor, "token head d_head"]:
        metadata, queries = attention.metadata, attention.queries
        if not metadata.is_generated:
            return super().compute_output(attention)
        if metadata is not self._metadata:
            self._metadata = metadata
            self._chunks_by_mask: dict[int, list[_TokenChunk]] = {}
        mask_id = id(attention.key_range)  # The metadata keeps one object per rule.
        if mask_id not in self._chunks_by_mask:
            self._chunks_by_mask[mask_id] = [
                _TokenChunk(attention, slice(start, start + TOKEN_CHUNK_SIZE))
                for start in range(0, len(queries), TOKEN_CHUNK_SIZE)
            ]
        outputs = [chunk.attend(attention) for chunk in self._chunks_by_mask[mask_id]]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _allocate_keys(self) -> Float[Tensor, "kv_block kv_head pos d_head"]:
        return self.values.new_empty(self.values.mT.shape).mT


class _TokenChunk:
    """The indices that one step uses in all layers with one mask. Only visible blocks are read.

    With few tokens the number of operations sets the time, so all that the layers have in common
    is computed once. A tile is one KV head of one block.
    """

    def __init__(self, attention: PagedAttention, tokens: slice) -> None:
        kv_cache, metadata = attention.kv_cache, attention.metadata
        head_count = attention.queries.shape[1]
        assert metadata.block_tables is not None
        self._tokens, kv_head_count = tokens, kv_cache.values.shape[1]
        self._positions, self._spans = (
            metadata.positions[tokens, None],
            metadata.span_indices[tokens],
        )
        key_count = (int(self._positions.max()) // KV_BLOCK_SIZE + 1) * KV_BLOCK_SIZE
        is_visible = attention.compute_visibility(tokens, key_count)[:, None]
        self._mask = torch.where(is_visible, 0.0, -torch.inf)[:, None]
        is_used = is_visible.unflatten(-1, (-1, KV_BLOCK_SIZE)).any(-1).expand(-1, head_count, -1)
        token, head, column = is_used.nonzero().T
        kv_blocks = metadata.block_tables.transpose(0, 1)[:, self._spans[token], column]
        kv_head = (head // (head_count // kv_head_count)).int()
        self._tiles = (kv_blocks * kv_head_count + kv_head)[..., None].unbind()
        self._query_rows = token * head_count + head
        self._pattern_rows = None if is_used.all() else self._query_rows * is_used.shape[2] + column
        self._keys = _TileSums(kv_cache.keys.mT, is_used.flatten())
        self._values = _TileSums(kv_cache.values, is_used.sum(-1).flatten())

    def attend(self, attention: PagedAttention) -> Float[Tensor, "token head d_head"]:
        queries, tiles = attention.queries[self._tokens], self._tiles[attention.layer]
        weights = queries.reshape(-1, queries.shape[-1]).index_select(0, self._query_rows)
        scores = self._keys.compute(tiles, weights).view(len(queries), 1, queries.shape[1], -1)
        scores = apply_softcap(scores.float().mul_(attention.scale), attention.softcap)
        if edits := attention.score_edits:
            rules, key_flags = edits.rules[self._tokens, None], edits.key_flags[self._spans]
            scores = apply_score_edits(scores, self._positions, rules, key_flags)
        sinks = None if attention.sinks is None else attention.sinks[:, None]
        pattern = apply_softmax(scores.add_(self._mask), sinks)
        if self._pattern_rows is not None:
            pattern = pattern.view(-1, KV_BLOCK_SIZE).index_select(0, self._pattern_rows)
        return self._values.compute(tiles, pattern.to(queries.dtype)).view(queries.shape)


class _TileSums:
    """Weighted sums of the vectors in `cache`. Sum i covers the next `tile_counts[i]` tiles."""

    def __init__(
        self, cache: Float[Tensor, "kv_block kv_head vector width"], tile_counts: Int[Tensor, "sum"]
    ) -> None:
        self._vectors = cache.flatten(0, 2)
        self._tile_size = cache.shape[2]
        self._vector_indices = torch.arange(self._tile_size, dtype=torch.int32)
        self._offsets = F.pad(tile_counts.cumsum(0) * self._tile_size, (1, 0)).int()

    def compute(
        self, tiles: Int[Tensor, "tile 1"], weights: Float[Tensor, "..."]
    ) -> Float[Tensor, "sum width"]:
        """`weights` has one number for each vector of each tile."""
        indices = self._vector_indices.add(tiles, alpha=self._tile_size).view(-1)
        # `F.embedding_bag` spends as long validating its arguments as one sequence's sums take.
        return torch.embedding_bag(
            self._vectors, indices, self._offsets, False, _SUM_MODE, False, weights.view(-1), True
        )[0]
