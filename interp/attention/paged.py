"""The KV cache, with plain torch operations to write, copy and read its blocks on any device."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp.attention.metadata import KV_BLOCK_SIZE, AttentionMetadata, SpanGroup
from interp.attention.reference import LayerAttention


class KVCache:
    """Keys and values in blocks of `KV_BLOCK_SIZE` positions of one layer.

    The memory is not initialized, so on the CPU the system commits only the blocks that get used.
    """

    def __init__(
        self,
        block_count: int,
        kv_head_count: int,
        d_head: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        shape = block_count, kv_head_count, KV_BLOCK_SIZE, d_head
        self.values = torch.empty(shape, dtype=dtype, device=device)
        self.keys = self._allocate_keys()

    def clear_block(self, kv_block: int) -> None:
        self.keys[kv_block] = self.values[kv_block] = 0

    def copy_blocks(
        self, sources: Int[Tensor, "kv_block"], targets: Int[Tensor, "kv_block"]
    ) -> None:
        # In chunks, since a large temporary costs more in page faults than in copying.
        for source, target in zip(sources.split(32), targets.long().split(32), strict=True):
            for cache in (self.keys if self.keys.is_contiguous() else self.keys.mT, self.values):
                cache.index_copy_(0, target, cache.index_select(0, source))

    def write(
        self,
        layer: int,
        keys: Float[Tensor, "token kv_head d_head"],
        values: Float[Tensor, "token kv_head d_head"],
        metadata: AttentionMetadata,
    ) -> None:
        kv_blocks, offsets = metadata.write_slots
        self.keys[kv_blocks[layer], :, offsets] = keys
        self.values[kv_blocks[layer], :, offsets] = values

    def pad_heads(self, queries: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Repeat KV heads and append zero channels, where a layer's are fewer than the cache's."""
        _, kv_head_count, _, d_head = self.values.shape
        if (repeat_count := kv_head_count // keys.shape[1]) > 1:
            keys, values = (x.repeat_interleave(repeat_count, dim=1) for x in (keys, values))
        return [
            x if x.shape[2] == d_head else F.pad(x, (0, d_head - x.shape[2]))
            for x in (queries, keys, values)
        ]

    def build_attention(self, layer: int, *arguments: Any) -> "PagedAttention":
        """Store the new keys and values. `arguments` are those of `LayerAttention`."""
        attention = PagedAttention(self, layer, *arguments)
        self.write(layer, attention.keys, attention.values, attention.metadata)
        return attention

    def compute_output(self, attention: "PagedAttention") -> Float[Tensor, "token head d_head"]:
        """Return the heads' outputs. Each fast backend overrides this."""
        return LayerAttention.compute_output(attention)

    def _allocate_keys(self) -> Float[Tensor, "kv_block kv_head pos d_head"]:
        return torch.empty_like(self.values)


class PagedAttention(LayerAttention):
    """One layer's attention over the keys and values in a `KVCache`."""

    def __init__(self, kv_cache: KVCache, layer: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.kv_cache = kv_cache
        self.layer = layer

    def compute_output(self) -> Float[Tensor, "token head d_head"]:
        return self.kv_cache.compute_output(self)

    def get_dense(
        self, group: SpanGroup, rows: slice, is_values: bool
    ) -> Float[Tensor, "span kv_head key d_head"]:
        if group.tokens.stop - group.tokens.start == group.span_count * group.key_count:
            return super().get_dense(group, rows, is_values)  # No earlier position is cached.
        cache = self.kv_cache.values if is_values else self.kv_cache.keys
        assert self.metadata.block_tables is not None
        kv_blocks = self.metadata.block_tables[group.spans, self.layer][rows]
        kv_blocks = kv_blocks[:, None, : -(-group.key_count // KV_BLOCK_SIZE)]
        head_count = cache.shape[1]
        tiles = kv_blocks * head_count + torch.arange(head_count, device=cache.device)[:, None]
        dense = cache.flatten(0, 1).index_select(0, tiles.flatten())
        return dense.reshape(len(tiles), head_count, -1, cache.shape[-1])[:, :, : group.key_count]
