"""Which keys a layer's queries see, and how its scores are capped."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jaxtyping import Int
    from torch import Tensor


class KeyRange(NamedTuple):
    """The first and the last key position that each token attends to."""

    first: "Int[Tensor, '... token']"
    last: "Int[Tensor, '... token']"


class AttentionRule(NamedTuple):
    """One decoder layer's departures from causal softmax attention. The default has none."""

    window: int | None = None
    """A query sees no key this many positions or more before it."""
    is_chunked: bool = False
    """The window does not slide: it starts at the previous multiple of `window`."""
    is_bidirectional: bool = False
    """A query inside one of its prompt's `bidirectional_ranges` sees all of that range."""
    window_limits_ranges: bool = False
    """The window also hides the early keys of such a range."""
    softcap: float | None = None
    """Scores become `softcap * tanh(score / softcap)`, before any edit."""

    def compute_key_range(
        self, positions: "Int[Tensor, 'token']", bidirectional: KeyRange | None
    ) -> KeyRange:
        """Return the visible keys of the queries at `positions`.

        Args:
            positions: Each token's position in its sequence.
            bidirectional: Each token's bidirectional range, or its position if it is in none.
        """
        if self.window is None:
            first = positions.new_zeros(positions.shape)
        elif self.is_chunked:
            first = positions - positions % self.window
        else:
            first = (positions - (self.window - 1)).clamp(min=0)
        if bidirectional is None or not self.is_bidirectional:
            return KeyRange(first, positions)
        first = first if self.window_limits_ranges else first.minimum(bidirectional.first)
        return KeyRange(first, bidirectional.last)


CAUSAL = AttentionRule()
MAX_KERNEL_HEAD_BYTES = 512
"""Heads with larger vectors do not use the GPU kernel, whose tiles must fit in shared memory."""


def apply_softcap(values: "Tensor", softcap: float | None) -> "Tensor":
    """Return `softcap * tanh(values / softcap)`, or `values` if there is no cap."""
    return values if softcap is None else (values / softcap).tanh() * softcap
