"""Divide a level of the prefix tree into decoder passes whose memory is bounded.

A level's spans are split after the tree is built, so conditions share as much as in one pass.
"""

from collections.abc import Callable, Iterator, Sequence

from interp.attention.metadata import KV_BLOCK_SIZE
from interp.engine.block_manager import BlockTable
from interp.engine.prefix_tree import Branch
from interp.engine.sequence import EngineSequence

MAX_PASS_TOKENS = 16_384
"""Bounds the activations inside a block."""
MAX_SPAN_LENGTH = 32 * KV_BLOCK_SIZE
"""Bounds the queries of one attention mask or score matrix. Spans are split between KV blocks,
because the rest of a partly written block is not initialized."""
PrefillPass = list[tuple[Branch, BlockTable]]


def iter_prefill_passes(
    branches: Sequence[Branch],
    tables: Sequence[BlockTable],
    has_hook: Callable[[EngineSequence], bool],
) -> Iterator[PrefillPass]:
    """Yield the positions of `branches` in packed order. A hook gets its branch in one span."""
    prefill_pass: PrefillPass = []
    token_count = 0
    for branch, table in zip(branches, tables, strict=True):
        start = branch.start
        while start < branch.stop:
            stop = _find_span_stop(branch, start, has_hook)
            if prefill_pass and token_count + stop - start > MAX_PASS_TOKENS:
                yield prefill_pass
                prefill_pass, token_count = [], 0
            prefill_pass.append((branch._replace(start=start, stop=stop), table))
            start, token_count = stop, token_count + stop - start
    if prefill_pass:
        yield prefill_pass


def _find_span_stop(branch: Branch, start: int, has_hook: Callable[[EngineSequence], bool]) -> int:
    if branch.stop - start <= MAX_SPAN_LENGTH or any(map(has_hook, branch.sequences)):
        return branch.stop
    stop = start - start % KV_BLOCK_SIZE + MAX_SPAN_LENGTH
    ranges = branch.sequences[0].prompt.bidirectional_ranges
    return next((x.stop for x in ranges if x.start < stop < x.stop), stop)
