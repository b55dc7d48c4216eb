"""How many KV blocks a run needs, and how many it may have."""

import math
from collections.abc import Sequence

from interp.attention.metadata import KV_BLOCK_SIZE
from interp.backbones.base import Backbone
from interp.utils.memory import get_available_memory


def get_block_bytes(backbone: Backbone) -> int:
    """Return the size of one KV block: keys and values of one layer."""
    return 2 * math.prod(backbone.kv_cache_shape) * KV_BLOCK_SIZE * backbone.dtype.itemsize


class KVCapacity:
    """Tracks the longest sequence seen so far, since an image's length is known only once loaded.

    Args:
        backbone: The model.
        kv_bytes: The most memory for the KV cache, or None for a share of what is free.
    """

    def __init__(self, backbone: Backbone, kv_bytes: int | None) -> None:
        self._context_length, self._block_bytes = backbone.n_ctx, get_block_bytes(backbone)
        self._layer_count = backbone.config.num_hidden_layers
        self._device, self._kv_bytes = backbone.device, kv_bytes
        self._max_length = self._planned_length = 0
        self.refresh()

    def refresh(self) -> None:
        """Measure the free memory again."""
        available_bytes = self._kv_bytes or get_available_memory(self._device)
        self._max_block_count = available_bytes // self._block_bytes

    def register_request(
        self, prompt_lengths: Sequence[int], sequence_count: int, new_token_count: int
    ) -> None:
        """Note a request whose `sequence_count` sequences have these distinct prompts.

        Raises:
            ValueError: It exceeds the model's context.
            MemoryError: It does not fit the KV cache, even alone.
        """
        if (length := max(prompt_lengths) + new_token_count) > self._context_length:
            raise ValueError(
                f"A prompt of {max(prompt_lengths)} positions and {new_token_count} new tokens "
                f"exceed this model's context of {self._context_length}. Shorten it, or lower "
                "max_new_tokens."
            )
        self._max_length = max(self._max_length, length)
        # Each further sequence has its own new tokens, and its own copy of one shared block.
        further_count = sequence_count - len(prompt_lengths)
        lengths = [
            x + new_token_count + KV_BLOCK_SIZE * bool(further_count) for x in prompt_lengths
        ]
        lengths += [new_token_count + 1 + KV_BLOCK_SIZE] * further_count
        block_count = self._layer_count * sum(-(-x // KV_BLOCK_SIZE) for x in lengths)
        if block_count > self._max_block_count:
            megabytes = self._block_bytes / 1e6
            raise MemoryError(
                f"One text needs {block_count * megabytes:.1f} MB of KV memory, and "
                f"{self._max_block_count * megabytes:.1f} MB is available. "
                "Lower max_new_tokens, raise kv_bytes, or free some memory."
            )

    def count_blocks(self, sequence_count: int) -> int:
        """Return the blocks for `sequence_count` sequences. It grows by at least half at a time."""
        if self._max_length > self._planned_length:
            self._planned_length = max(self._max_length, self._planned_length * 3 // 2)
        blocks_per_layer = self._planned_length // KV_BLOCK_SIZE + 4  # With the scheduler's spares.
        return min(self._max_block_count, sequence_count * self._layer_count * blocks_per_layer)
