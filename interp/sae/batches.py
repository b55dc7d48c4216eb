"""Shuffled training batches from activations that may exceed memory."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, count, groupby
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

_BUFFER_BYTES = 32 << 20
_BLOCK_LENGTH = 16
RowReader = Callable[[int, Sequence[slice]], Sequence[Float[Tensor, "token d_model"]]]


class _Block(NamedTuple):
    """Consecutive tokens of a shard. `start` and `stop` are offsets from its end."""

    shard_index: int
    start: int
    stop: int


class BatchLoader:
    """Loads blocks of tokens in a new order each epoch, and shuffles within a fixed-size buffer.

    Args:
        load_shard: Returns a whole shard. Each is loaded once, for the statistics.
        shard_count: The number of shards.
        batch_size: The number of tokens per batch.
        read_rows: Takes a shard's index and slices that count from its end, and returns those
            rows. With it, a block has `_BLOCK_LENGTH` tokens, so that even a small buffer mixes
            hundreds of shards. Without it, a block is a shard.
    """

    def __init__(
        self,
        load_shard: Callable[[int], Float[Tensor, "token d_model"]],
        shard_count: int,
        batch_size: int,
        read_rows: RowReader | None = None,
    ) -> None:
        self._load_shard, self._read_rows = load_shard, read_rows
        self._shard_lengths = []
        sums = square_sums = torch.zeros((), dtype=torch.float64)
        for shard in map(load_shard, range(shard_count)):
            self._shard_lengths.append(len(shard))
            self._buffer_capacity = _BUFFER_BYTES // (shard.shape[1] * shard.dtype.itemsize)
            for chunk in shard.split(4096):
                sums = sums + chunk.double().sum(0)
                square_sums = square_sums + chunk.double().square().sum(0)
        self.token_count = sum(self._shard_lengths)
        if self.token_count < 2:
            raise ValueError(
                f"Training needs at least 2 activations, got {self.token_count}. Pass more images "
                "or roles."
            )
        self._block_length = _BLOCK_LENGTH if read_rows else max(self._shard_lengths)
        self.batch_size = min(batch_size, self.token_count)
        self.mean = (sums / self.token_count).float()
        self.std = float(
            (square_sums / self.token_count - (sums / self.token_count) ** 2).mean().sqrt()
        )
        if not 1e-6 * float(self.mean.abs().max()) < self.std < math.inf:
            raise ValueError(
                f"The activations are all equal, or not finite (standard deviation {self.std}). "
                "Collect them again."
            )

    def iter_batches(self, seed: int, skip: int) -> Iterator[Float[Tensor, "batch d_model"]]:
        """Yield batches indefinitely. The first `skip` batches are omitted without being loaded."""
        for buffer_index, (blocks, token_count) in enumerate(self._iter_buffers(seed)):
            if skip >= token_count // self.batch_size:
                skip -= token_count // self.batch_size
                continue
            buffer = self._load_blocks(blocks)
            permutation = torch.randperm(
                token_count,
                generator=torch.Generator().manual_seed(hash((seed, buffer_index)) % 2**63),
            )
            for token_indices in permutation.split(self.batch_size)[
                skip : token_count // self.batch_size
            ]:
                yield buffer[token_indices].float()
            skip, buffer = 0, torch.empty(0)

    def _load_blocks(self, blocks: list[_Block]) -> Float[Tensor, "token d_model"]:
        if self._read_rows is None:
            parts = [self._load_shard(block.shard_index) for block in blocks]
        else:
            parts = []
            for index, group in groupby(sorted(blocks), lambda block: block.shard_index):
                parts += self._read_rows(index, [slice(x.start, x.stop or None) for x in group])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _iter_buffers(self, seed: int) -> Iterator[tuple[list[_Block], int]]:
        """Yield the blocks of each buffer, and their number of tokens."""
        generator = torch.Generator().manual_seed(seed)
        capacity = min(max(self._buffer_capacity, self.batch_size), self.token_count)
        block_counts = (-(-length // self._block_length) for length in self._shard_lengths)
        first_blocks = list(accumulate(block_counts, initial=0))
        blocks: list[_Block] = []
        token_count = 0
        for _ in count():
            for block_index in torch.randperm(first_blocks[-1], generator=generator).numpy():
                index = bisect_right(first_blocks, block_index) - 1
                stop = (first_blocks[index] - int(block_index)) * self._block_length
                start = max(stop - self._block_length, -self._shard_lengths[index])
                blocks.append(_Block(index, start, stop))
                token_count += stop - start
                if token_count >= capacity:
                    yield blocks, token_count
                    blocks, token_count = [], 0
