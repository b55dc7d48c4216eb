"""Greedy decoding."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxtyping import Int
from torch import Tensor

from interp.decoding.base import Sampler, Scores, SequenceState


@dataclass(frozen=True)
class Greedy(Sampler):
    """Select the most likely token at each step."""

    def sample(self, scores: Scores, sequences: Sequence[SequenceState]) -> Int[Tensor, "batch"]:
        return scores.max(dim=-1).indices
