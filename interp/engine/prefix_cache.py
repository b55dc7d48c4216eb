"""Keep the KV blocks of long prompt prefixes, such as a system prompt, for later prefills."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from interp.engine.block_manager import BlockManager, BlockTable
from interp.engine.common_prefixes import (
    MIN_SHARED_LENGTH,
    get_image_start,
    get_range_key,
    get_shared_length,
    group_by_next_tokens,
)
from interp.engine.prefix_tree import Branch, Level, PrefixTreeBuilder, compute_prefill_cost
from interp.engine.sequence import EngineSequence
from interp.utils.grouping import group_by

MAX_ENTRY_COUNT = 16
_Hits = dict[tuple[Hashable, int], list[EngineSequence]]
"""Sequences by the key and the length of their cached prefix."""


class _Entry(NamedTuple):
    sequence: EngineSequence
    table: BlockTable
    """Its positions before its last image, which are all that another image's prompt can share."""


class PrefixCache:
    """Holds the latest prefix for each distinct start of a prompt. `clear` frees their blocks."""

    def __init__(self, tree_builder: PrefixTreeBuilder, block_manager: BlockManager) -> None:
        self._tree_builder, self._block_manager = tree_builder, block_manager
        self._entries: dict[Hashable, _Entry] = {}

    def build_prefill(
        self, sequences: Sequence[EngineSequence]
    ) -> tuple[list[Level], list[BlockTable]]:
        """Return the levels of a prefill that skips cached prefixes, and its first tables."""
        manager, builder = self._block_manager, self._tree_builder
        hits, misses = self._match_prefixes(sequences) if self._entries else ({}, sequences)
        roots = [Branch(group, 0, 0, 0) for group in builder.partition(misses)]
        for index, ((_, length), group) in enumerate(hits.items(), 1):
            roots.append(Branch(group, length, length, index))
        levels = builder.build_from(roots)
        if self._entries and compute_prefill_cost(levels, manager)[0] > manager.free_count:
            self.clear()
            return self.build_prefill(sequences)
        tables = [manager.fork_prefix(self._entries[key].table, length) for key, length in hits]
        return levels, [manager.create_table(), *tables]

    def add_prefixes(self, sequences: Sequence[EngineSequence]) -> None:
        """Keep the long prefixes of sequences that have just been prefilled."""
        latest = {}
        for sequence, *_ in group_by(sequences, lambda sequence: sequence.prompt):
            prompt = sequence.prompt
            length = min(get_image_start(prompt, len(prompt.images) - 1), prompt.prompt_length)
            if length >= MIN_SHARED_LENGTH and not self._tree_builder.has_hook(sequence):
                latest[get_range_key(prompt, 0)] = sequence, length
        for key, (sequence, length) in list(latest.items())[-MAX_ENTRY_COUNT:]:
            if key in self._entries or len(self._entries) == MAX_ENTRY_COUNT:
                evicted_key = key if key in self._entries else next(iter(self._entries))
                self._block_manager.free_table(self._entries.pop(evicted_key).table)
            table = self._block_manager.fork_prefix(sequence.block_table, length)
            self._entries[key] = _Entry(sequence, table)

    def clear(self) -> None:
        """Remove every prefix."""
        while self._entries:
            self._block_manager.free_table(self._entries.popitem()[1].table)

    def _match_prefixes(
        self, sequences: Sequence[EngineSequence]
    ) -> tuple[_Hits, Sequence[EngineSequence]]:
        """Return the sequences that have a cached prefix, and the others."""
        hits: _Hits = defaultdict(list)
        misses: list[EngineSequence] = []
        # All the conditions of an image match together, so that they still share its early layers.
        for image_group in group_by(sequences, lambda sequence: sequence.prompt.images):
            for group in group_by_next_tokens(image_group, 0):
                key = get_range_key(group[0].prompt, 0)
                if key in self._entries and (
                    length := self._match_entry(self._entries[key], group)
                ):
                    hits[key, length] += group
                else:
                    misses += group
        return hits, misses

    def _match_entry(self, entry: _Entry, sequences: list[EngineSequence]) -> int:
        """Return the number of the entry's positions that all of `sequences` can use."""
        prompts = list(dict.fromkeys(sequence.prompt for sequence in sequences))
        length = min(
            entry.table.length,
            get_shared_length([entry.sequence.prompt, *prompts]),
            *(prompt.prompt_length - 1 for prompt in prompts),  # It predicts a scored answer.
        )
        length = min(x.clip_prefix_length(length) for x in (entry.sequence.prompt, *prompts))
        if length < MIN_SHARED_LENGTH or any(map(self._tree_builder.has_hook, sequences)):
            return 0
        return length * self._tree_builder.has_equal_edits([entry.sequence, *sequences], 0, length)
