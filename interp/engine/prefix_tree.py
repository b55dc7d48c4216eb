"""Work out what the sequences of a prefill have in common.

The keys and values at a layer and position depend only on the tokens up to that position, and on
the edits that touch those tokens at earlier stages. Sequences that agree on these share them. The
scheduler reads its costs from the same tree that the model runner executes.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from interp.engine.block_manager import BlockManager, BlockTable
from interp.engine.common_prefixes import MIN_SHARED_LENGTH, get_shared_length, group_by_next_tokens
from interp.engine.sequence import EngineSequence
from interp.forward.span import Span
from interp.utils.grouping import group_by


class Branch(NamedTuple):
    """Sequences whose computation of the positions `start` to `stop` has so far been the same."""

    sequences: list[EngineSequence]
    start: int
    stop: int
    parent: int
    """The index, in the previous level, of the branch whose block table this one continues."""

    @property
    def span(self) -> Span:
        return self.sequences[0].get_span(self.start, self.stop)


class Level(NamedTuple):
    """One call of the decoder. A level whose stages start at 0 begins a new range of positions."""

    branches: list[Branch]
    stages: range
    is_generated: bool

    @property
    def first_layer(self) -> int:
        """The first block that this level, or a later one on the same positions, runs."""
        return (self.stages.start + 1) // 2


class PrefixTreeBuilder:
    """Builds the levels of a prefill.

    Args:
        stages: The decoder stages to run.
        compute_signature: Describes the edits that touch a span, by stage.
        get_hook_stage: Returns the first stage with a Python hook for a sequence, or None. A hook
            may depend on the request and expects the whole prompt, so nothing is shared from there.
    """

    def __init__(
        self,
        stages: range,
        compute_signature: Callable[[Span], dict[int, Hashable]],
        get_hook_stage: Callable[[EngineSequence], int | None],
    ) -> None:
        self._stages = stages
        self._compute_signature = compute_signature
        self._get_hook_stage = get_hook_stage

    def build(self, sequences: Sequence[EngineSequence]) -> list[Level]:
        """Return the levels that compute `sequences` from position 0."""
        return self.build_from([Branch(group, 0, 0, 0) for group in self.partition(sequences)])

    def partition(self, sequences: Sequence[EngineSequence]) -> list[list[EngineSequence]]:
        """Separate the sequences with hooks from those with other prompts."""
        shareable, groups = [], []
        for group in group_by(sequences, lambda sequence: sequence.prompt.images):
            for part in self._separate_hooked(group):
                if any(map(self.has_hook, part)):
                    groups.append(part)
                else:
                    shareable += part
        return [shareable, *groups] if shareable else groups

    def build_from(self, roots: list[Branch]) -> list[Level]:
        """Return the levels after `roots`, which are empty and start where their tables end.

        Their ranges are: long prefixes that different images share, the prefix of each image's
        prompts, longer prefixes that some of them share, the rest, and generated tokens.
        """
        levels = self.split(roots)
        self._add_long_prefixes(levels, lambda sequence: sequence.prompt.images)
        branches = [
            Branch(group, branch.stop, max(branch.stop, _get_prefix_length(group)), index)
            for index, branch in enumerate(levels[-1].branches)
            for group in group_by(branch.sequences, lambda sequence: sequence.prompt.images)
        ]
        if any(branch.stop > branch.start for branch in branches):
            levels += self.split(branches)
        self._add_long_prefixes(levels, lambda sequence: sequence.prompt)
        levels += self.split(
            [
                Branch(group, branch.stop, len(group[0].prompt), index)
                for index, branch in enumerate(levels[-1].branches)
                for group in group_by(branch.sequences, lambda sequence: sequence.prompt)
            ]
        )
        if any(sequence.generated_ids for root in roots for sequence in root.sequences):
            branches = [
                Branch(group, branch.stop, group[0].length, index)
                for index, branch in enumerate(levels[-1].branches)
                for group in group_by(branch.sequences, lambda x: tuple(x.generated_ids))
            ]
            levels += self.split(branches, is_generated=True)
        return levels

    def split(self, branches: list[Branch], is_generated: bool = False) -> list[Level]:
        """Return the levels for one range of positions, forking wherever the edits differ."""
        signatures = {
            sequence: self._describe(sequence, branch)
            for branch in branches
            if len(branch.sequences) > 1 and branch.stop > branch.start
            for sequence in branch.sequences
        }

        def fork(branch: Branch, stage: int, parent: int) -> Iterator[Branch]:
            groups = [branch.sequences]
            if len(branch.sequences) > 1 and branch.stop > branch.start:
                groups = group_by(branch.sequences, lambda x: signatures[x].get(stage))
            return (Branch(group, branch.start, branch.stop, parent) for group in groups)

        forks = {0: [child for branch in branches for child in fork(branch, 0, branch.parent)]}
        branches = forks[0]
        for stage in sorted(set(self._stages[1:]) & set().union(*signatures.values())):
            children = [
                child for index, x in enumerate(branches) for child in fork(x, stage, index)
            ]
            if len(children) > len(branches):
                branches = forks[stage] = children
        return [
            Level(forks[start], range(start, stop), is_generated)
            for start, stop in pairwise([*forks, self._stages.stop])
        ]

    def can_share_prefix(self, first: EngineSequence, second: EngineSequence, length: int) -> bool:
        """Whether two sequences of one condition, equal in `length` tokens, compute those alike."""
        return (
            first.prompt.images == second.prompt.images
            and self.has_equal_edits([first, second], 0, length)
            and not self.has_hook(first)
        )

    def has_equal_edits(self, sequences: Sequence[EngineSequence], start: int, stop: int) -> bool:
        """Whether the same edits touch each sequence's positions from `start` up to `stop`."""
        signatures = (self._compute_signature(x.get_span(start, stop)) for x in sequences)
        first_signature = next(signatures)
        return all(signature == first_signature for signature in signatures)

    def has_hook(self, sequence: EngineSequence) -> bool:
        """Whether a Python hook runs in the sequence's decoder."""
        return self._get_hook_stage(sequence) is not None

    def _add_long_prefixes(
        self, levels: list[Level], get_key: Callable[[EngineSequence], Hashable]
    ) -> None:
        """Append levels for as long as sequences with different keys share a long range.

        A range with different edits is left alone. Its fork would separate the conditions, which
        could then not share the early layers of the positions after it.
        """
        while True:
            branches = []
            for index, parent in enumerate(levels[-1].branches):
                start, remaining = parent.stop, dict.fromkeys(parent.sequences)
                has_several_keys = len(set(map(get_key, remaining))) > 1
                for group in group_by_next_tokens(remaining, start) if has_several_keys else ():
                    stop = _get_prefix_length(group) if len(set(map(get_key, group))) > 1 else 0
                    is_long = stop >= start + MIN_SHARED_LENGTH
                    if is_long and self.has_equal_edits(group, start, stop):
                        branches.append(Branch(group, start, stop, index))
                        for sequence in group:
                            del remaining[sequence]
                if remaining:
                    branches.append(Branch(list(remaining), start, start, index))
            if all(branch.stop == branch.start for branch in branches):
                return
            levels.append(Level(branches, self._stages, is_generated=False))

    def _separate_hooked(self, sequences: list[EngineSequence]) -> list[list[EngineSequence]]:
        """Keep sequences with hooks out of a prefix that is shared between different prompts."""
        if len({sequence.prompt for sequence in sequences}) == 1:
            return [sequences]
        return group_by(sequences, lambda x: self._get_hook_stage(x) is None or x.prompt)

    def _describe(self, sequence: EngineSequence, branch: Branch) -> dict[int, Hashable]:
        signature = self._compute_signature(sequence.get_span(branch.start, branch.stop))
        if (stage := self._get_hook_stage(sequence)) is not None:
            signature[stage] = signature.get(stage), sequence.request_index
        return signature


def _get_prefix_length(sequences: Sequence[EngineSequence]) -> int:
    """Return how many positions different prompts share, or 0 if there is only one prompt."""
    prompts = list(dict.fromkeys(sequence.prompt for sequence in sequences))
    return 0 if len(prompts) == 1 else get_shared_length(prompts)


def fork_tables(
    level: Level, parent_tables: Sequence[BlockTable], block_manager: BlockManager
) -> list[BlockTable]:
    """Return a table for each branch, with its positions writable. First children inherit."""
    tables, new_tables, token_counts, parents = [], [], [], set()
    for branch in level.branches:
        table, is_fork = parent_tables[branch.parent], branch.parent in parents
        tables.append(block_manager.fork_table(table) if is_fork else table)
        parents.add(branch.parent)
        if branch.stop > branch.start and (is_fork or not level.stages.start):
            new_tables.append(tables[-1])
            token_counts.append(branch.stop - branch.start)
    block_manager.allocate_slots(new_tables, token_counts, level.first_layer)
    return tables


def compute_prefill_cost(levels: Sequence[Level], block_manager: BlockManager) -> tuple[int, int]:
    """Return upper bounds on the KV blocks used up to the first step, and on a level's tokens."""
    layer_count, block_count = block_manager.layer_count, 0
    for level in levels:
        parents: set[int] = set()
        for branch in level.branches:
            if level.stages.start == 0 or branch.parent in parents:
                width = block_manager.count_blocks(branch.start, branch.stop)
                block_count += (layer_count - level.first_layer) * width
            parents.add(branch.parent)
    # Sequences that end in one branch each copy its last block when they first write to it.
    block_count += layer_count * sum(len(branch.sequences) - 1 for branch in levels[-1].branches)
    return block_count, max(sum(x.stop - x.start for x in level.branches) for level in levels)
