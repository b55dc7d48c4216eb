"""Which sequence references which KV block.

A KV block holds one layer's keys and values for a run of positions, so two sequences can share a
prefix in some layers and not in others. Blocks are reference counted and copied on write. Forking,
reordering or truncating sequences therefore moves no keys or values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

BlockIds = Int[np.ndarray, "kv_block"]
NULL_BLOCK = 0
"""A block of zeros that is never written. It pads tables, and initializes a new last block."""


@dataclass(eq=False)
class BlockTable:
    """The KV blocks of one sequence."""

    blocks: Int[np.ndarray, "layer kv_block"]
    length: int = 0
    writable_stop: int = 0
    """The positions from `length` up to this one are known to lie in unshared blocks."""


def stack_block_tables(
    tables: Sequence[BlockTable], row_count: int = 0, width: int = 0
) -> Int[np.ndarray, "span layer kv_block"]:
    """Return the tables padded with `NULL_BLOCK`; by default, to the widest table's width."""
    width = width or max(table.blocks.shape[1] for table in tables)
    stacked = np.full(
        (row_count or len(tables), len(tables[0].blocks), width), NULL_BLOCK, np.int32
    )
    for row, table in enumerate(tables):
        stacked[row, :, : table.blocks.shape[1]] = table.blocks
    return stacked


class BlockManager:
    """Allocates blocks 1 to `block_count`. `copy_blocks(sources, targets)` copies contents."""

    def __init__(
        self,
        block_count: int,
        layer_count: int,
        block_size: int,
        copy_blocks: Callable[[BlockIds, BlockIds], None],
    ) -> None:
        self.block_count = block_count
        self.layer_count = layer_count
        self.block_size = block_size
        self._copy_blocks = copy_blocks
        self._reference_counts = np.zeros(block_count + 1, np.int32)
        # A stack, so that memory which has been written is reused before any more is.
        self._free_blocks = list(range(block_count, NULL_BLOCK, -1))

    @property
    def free_count(self) -> int:
        return len(self._free_blocks)

    @property
    def last_used_block(self) -> int:
        return int(self._reference_counts.nonzero()[0].max(initial=NULL_BLOCK))

    def grow(self, block_count: int, copy_blocks: Callable[[BlockIds, BlockIds], None]) -> None:
        """Add blocks up to `block_count`, for a larger cache with the same contents."""
        self._reference_counts = np.pad(self._reference_counts, (0, block_count - self.block_count))
        self._free_blocks[:0] = range(block_count, self.block_count, -1)
        self.block_count, self._copy_blocks = block_count, copy_blocks

    def count_blocks(self, start: int, stop: int) -> int:
        """Return how many blocks of one layer hold the positions from `start` to `stop`."""
        return -(-stop // self.block_size) - start // self.block_size if stop > start else 0

    def create_table(self) -> BlockTable:
        return BlockTable(np.empty((self.layer_count, 0), np.int32))

    def fork_table(self, table: BlockTable) -> BlockTable:
        """Return a table with the same contents, which later writes to either do not change."""
        self._reference_counts[table.blocks] += 1
        table.writable_stop = 0
        return BlockTable(table.blocks.copy(), table.length)

    def fork_prefix(self, table: BlockTable, length: int) -> BlockTable:
        """Return a fork of the first `length` positions of `table`."""
        prefix = self.fork_table(table)
        self.truncate_table(prefix, length)
        return prefix

    def truncate_table(self, table: BlockTable, length: int) -> None:
        """Remove every position from `length` on."""
        width = self.count_blocks(0, length)
        self._release_blocks(table.blocks[:, width:].ravel())
        table.blocks, table.length, table.writable_stop = table.blocks[:, :width], length, 0

    def free_table(self, table: BlockTable) -> None:
        self.truncate_table(table, 0)

    def count_required_blocks(self, table: BlockTable, token_count: int) -> int:
        """Return how many free blocks `allocate_slots([table], [token_count])` would take."""
        stop = table.length + token_count
        if stop <= table.writable_stop:
            return 0
        is_shared = self._reference_counts[table.blocks[:, table.length // self.block_size :]] > 1
        missing_count = self.count_blocks(0, stop) - table.blocks.shape[1]
        return int(is_shared.sum()) + self.layer_count * missing_count

    def allocate_slots(
        self, tables: Sequence[BlockTable], token_counts: Sequence[int], first_layer: int = 0
    ) -> None:
        """Make each table's next positions writable, in `first_layer` and above.

        They must then all be written, since a block that they cover entirely is not initialized.
        """
        copies = [
            self._allocate_table(table, table.length + token_count, first_layer)
            for table, token_count in zip(tables, token_counts, strict=True)
            if table.length + token_count > table.writable_stop
        ]
        if copies and (pairs := np.concatenate(copies, axis=1)).size:
            self._copy_blocks(*pairs)

    def _allocate_table(
        self, table: BlockTable, stop: int, first_layer: int
    ) -> Int[np.ndarray, "2 kv_block"]:
        """Return the source and the target of each block to copy."""
        if missing_count := self.count_blocks(0, stop) - table.blocks.shape[1]:
            padding = np.full((self.layer_count, missing_count), NULL_BLOCK, np.int32)
            table.blocks = np.concatenate([table.blocks, padding], axis=1)
        region = table.blocks[first_layer:, table.length // self.block_size :]
        is_replaced = self._reference_counts[region] != 1
        old_blocks = region[is_replaced]
        if (remaining_count := self.free_count - len(old_blocks)) < 0:
            raise MemoryError(
                f"The KV cache has {self.free_count} free blocks of {len(old_blocks)}."
            )
        new_blocks = np.array(self._free_blocks[remaining_count:][::-1], np.int32)
        del self._free_blocks[remaining_count:]
        self._reference_counts[new_blocks] = 1
        self._release_blocks(old_blocks[old_blocks != NULL_BLOCK])
        region[is_replaced] = new_blocks
        if not first_layer:
            table.writable_stop = table.blocks.shape[1] * self.block_size
        columns = is_replaced.nonzero()[1]
        has_history = (columns == 0) & (table.length % self.block_size > 0)
        return np.array([old_blocks, new_blocks])[:, has_history | (columns == region.shape[1] - 1)]

    def _release_blocks(self, blocks: BlockIds) -> None:
        self._reference_counts[blocks] -= 1
        self._free_blocks.extend(blocks[self._reference_counts[blocks] == 0].tolist())
