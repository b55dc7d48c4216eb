"""Continuous batching: which sequences run next.

The sequences of one image are admitted together, so that they can share. KV blocks are allocated as
sequences grow, since most end well before their limit. When none is left, the newest sequences are
preempted and later prefilled again with the tokens that they had, so no text is lost.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from itertools import batched, chain
from typing import NamedTuple

from interp.engine.block_manager import BlockManager
from interp.engine.sequence import EngineSequence
from interp.utils.grouping import group_by

MAX_PREFILL_TOKENS = 32_768
"""Bounds the residual stream that a prefill holds between its passes."""
Sequences = list[EngineSequence]


class SchedulerConfig(NamedTuple):
    """The limits of one run."""

    max_sequences: int
    sequences_per_request: int = 1
    """Each run of this many sequences belongs to one request, and is never split."""
    max_joint_tokens: int = 0
    """Several images share a prefill while it stays within this many tokens."""
    reserved_fraction: float = 0.0
    """The share of the KV blocks that stays free, unless a request runs alone."""


class _PrefillChunk(NamedTuple):
    """The first sequences of the first waiting group, and what their prefill takes."""

    sequence_count: int
    block_count: int
    token_count: int


class Scheduler:
    """Takes groups of sequences from `source` only as there is room to run them.

    Args:
        source: Yields the sequences of one image at a time.
        config: The limits.
        compute_cost: Returns the KV blocks and the tokens that a prefill of some sequences takes.
    """

    block_manager: BlockManager

    def __init__(
        self,
        source: Iterator[Sequences],
        config: SchedulerConfig,
        compute_cost: Callable[[Sequences], tuple[int, int]],
    ) -> None:
        self.running: Sequences = []
        self._source, self._config, self._compute_cost = source, config, compute_cost
        self._width = config.sequences_per_request
        self._max_sequences = self._admission_threshold = max(config.max_sequences, self._width)
        self._waiting: deque[Sequences] = deque()
        self._next_chunk: _PrefillChunk | None = None

    def reset(self, block_manager: BlockManager) -> None:
        """Move to an empty `block_manager`. Running sequences are prefilled again."""
        sequences, self.running = self.running, []
        self.block_manager = block_manager
        self.requeue(sequences)

    def reduce_batch_size(self) -> bool:
        """Halve the batch after a failed step, and return False if it has only one request."""
        if len(self.running) <= self._width:
            return False
        self._max_sequences = max(len(self.running) // 2, self._width)
        return True

    def fill_queue(self) -> bool:
        """Take the next group from the source if none is waiting, and return whether one is."""
        if not self._waiting:
            self._waiting.extend(self._group_by_images(next(self._source, [])))
        return bool(self._waiting)

    def schedule_prefill(self) -> Sequences:
        """Return the sequences to prefill next, now counted as running; none if they must wait."""
        admitted: Sequences = []
        free_count, token_count = self.block_manager.free_count, 0
        while len(self.running) <= self._admission_threshold and self.fill_queue():
            chunk = self._next_chunk = self._next_chunk or self._find_chunk(self._waiting[0])
            total_count = len(self.running) + chunk.sequence_count
            fits = total_count <= self._max_sequences and self._fits(chunk, total_count, free_count)
            if self.running and not fits:
                # Waiting for a few sequences to finish makes the next prefill large and efficient.
                self._admission_threshold = len(self.running) * 15 // 16
                break
            if admitted and token_count + chunk.token_count > self._config.max_joint_tokens:
                break
            group = self._waiting.popleft()
            if remainder := group[chunk.sequence_count :]:
                self._waiting.appendleft(remainder)
            self._next_chunk, self._admission_threshold = None, self._max_sequences
            self.running += group[: chunk.sequence_count]
            admitted += group[: chunk.sequence_count]
            free_count, token_count = (
                free_count - chunk.block_count,
                token_count + chunk.token_count,
            )
        return admitted

    def can_decode(self) -> bool:
        """Whether every running sequence can take one more position."""
        manager = self.block_manager
        free_count = manager.free_count - self._reserved_count
        return free_count >= manager.layer_count * len(self.running) or free_count >= sum(
            manager.count_required_blocks(sequence.block_table, 1) for sequence in self.running
        )

    def preempt_sequences(self) -> None:
        """Requeue requests, newest first, until the rest `can_decode`."""
        preempted: Sequences = []
        while len(self.running) > self._width and not self.can_decode():
            preempted[:0] = newest = self.running[-self._width :]
            self.remove(newest)
        if preempted:
            self.requeue(preempted)

    def requeue(self, sequences: Sequences) -> None:
        """Put sequences that are no longer running at the front of the queue."""
        for sequence in sequences:
            sequence.captures.clear()
            sequence.restart = False
        self._waiting.extendleft(reversed(self._group_by_images(sequences)))
        self._next_chunk = None

    def remove(self, sequences: Sequences) -> None:
        """Stop running `sequences`, and free their KV blocks."""
        for sequence in sequences:
            self.running.remove(sequence)
            self.block_manager.free_table(sequence.block_table)

    @property
    def _reserved_count(self) -> int:
        return int(self._config.reserved_fraction * self.block_manager.block_count)

    def _group_by_images(self, sequences: Sequences) -> list[Sequences]:
        groups = group_by(batched(sequences, self._width), lambda request: request[0].prompt.images)
        return [list(chain.from_iterable(requests)) for requests in groups]

    def _find_chunk(self, group: Sequences) -> _PrefillChunk:
        """Return the longest prefix of `group` that fits an idle engine, or else one request."""

        def build_chunk(count: int) -> _PrefillChunk:
            return _PrefillChunk(count, *self._compute_cost(group[:count]))

        def is_too_large(chunk: _PrefillChunk) -> bool:
            fits = self._fits(chunk, chunk.sequence_count, self.block_manager.block_count)
            return chunk.token_count > MAX_PREFILL_TOKENS or not fits

        counts = range(self._width, min(len(group), self._max_sequences) + 1, self._width)
        if not is_too_large(chunk := build_chunk(counts[-1])):
            return chunk
        index = bisect_left(counts[1:], True, key=lambda count: is_too_large(build_chunk(count)))
        return build_chunk(counts[index])

    def _fits(self, chunk: _PrefillChunk, sequence_count: int, free_count: int) -> bool:
        # A spare block per sequence and layer prevents a preemption right after admission.
        spare_count = sequence_count * self.block_manager.layer_count + self._reserved_count
        return chunk.block_count + spare_count <= free_count
