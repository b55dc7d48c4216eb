"""Beam search, equivalent to that of transformers with `early_stopping=False`.

Logit edits apply to log-probabilities, which are not renormalized.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.decoding.base import Decoding, DecodingStep, SequenceState, StoppingCriteria
from interp.utils.fields import FiniteFloat, PositiveInt

Candidate = tuple[float, int, int]
"""A cumulative log-probability, the index of the parent beam, and the token id."""


@dataclass(frozen=True)
class BeamSearchState:
    """The beams of one request between two steps."""

    beam_tokens: list[list[int]]
    beam_scores: list[float]
    """Each beam's cumulative log-probability."""
    finished: list[tuple[float, list[int]]]
    result: list[int] | None = None

    @classmethod
    def create(cls, width: int) -> "BeamSearchState":
        # All beams are identical at first, so only beam 0 may supply candidates.
        return cls([[]] * width, [0.0] + [-math.inf] * (width - 1), [])

    def advance(
        self,
        top_candidates: list[Candidate],
        running_beams: list[Candidate],
        stopping: StoppingCriteria,
        length_penalty: float,
    ) -> "BeamSearchState":
        """Return the next state, given the top candidates with and without EOS tokens."""
        width, length = len(self.beam_tokens), len(self.beam_tokens[0]) + 1
        divisor, is_last_step = length**length_penalty, length == stopping.max_new_tokens
        newly_finished = [
            (score / divisor, [*self.beam_tokens[beam_index], token])
            for score, beam_index, token in top_candidates
            if is_last_step or token in stopping.eos_token_ids
        ]
        finished = sorted(self.finished + newly_finished, key=lambda pair: -pair[0])[:width]
        beam_scores = [score for score, _, _ in running_beams]
        cannot_improve = len(finished) == width and beam_scores[0] / divisor <= finished[-1][0]
        is_done = cannot_improve or is_last_step or beam_scores[0] == -math.inf
        beam_tokens = [
            [*self.beam_tokens[beam_index], token] for _, beam_index, token in running_beams
        ]
        return BeamSearchState(
            beam_tokens, beam_scores, finished, finished[0][1] if is_done else None
        )

    def update_sequences(self, sequences: Sequence[SequenceState]) -> None:
        """Copy the beams to `sequences`, or the result if the search has finished."""
        for index, sequence in enumerate(sequences):
            sequence.tokens = self.result or self.beam_tokens[index % len(self.beam_tokens)]
            sequence.done = self.result is not None


def rank_candidates(
    searches: Sequence[BeamSearchState],
    log_probs: Float[Tensor, "row vocab"],
    stopping: StoppingCriteria,
) -> list[tuple[list[Candidate], list[Candidate]]]:
    """Return each search's `top_candidates` and `running_beams`, for `advance`."""
    beam_scores = log_probs.new_tensor([search.beam_scores for search in searches])
    beam_scores = log_probs.reshape(*beam_scores.shape, -1) + beam_scores[..., None]
    top_candidates = _select_top_candidates(beam_scores)
    beam_scores[..., list(stopping.eos_token_ids)] = -math.inf
    return list(zip(top_candidates, _select_top_candidates(beam_scores), strict=True))


def _select_top_candidates(
    beam_scores: Float[Tensor, "search beam vocab"],
) -> list[list[Candidate]]:
    _, width, vocab_size = beam_scores.shape
    values, indices = torch.topk(beam_scores.flatten(1), width)
    return [
        [(value, *divmod(index, vocab_size)) for value, index in zip(*search, strict=True)]
        for search in zip(values.tolist(), indices.tolist(), strict=True)
    ]


@dataclass(frozen=True)
class Beam(Decoding):
    """Beam search: keep the most likely sequences at each step, and return the best finished one.

    Args:
        width: The number of beams.
        length_penalty: Finished sequences are ranked by `log_probability / length**length_penalty`.

    Raises:
        ValueError: `width` is below 1, or `length_penalty` is not finite.
    """

    width: PositiveInt = 5
    length_penalty: FiniteFloat = 1.0
    removes_tokens = True

    @property
    def sequences_per_request(self) -> int:
        return self.width

    def advance(self, step: DecodingStep, sequences: Sequence[SequenceState]) -> Sequence[int]:
        searches = [
            sequence.state or BeamSearchState.create(self.width)
            for sequence in sequences[:: self.width]
        ]
        ranked = rank_candidates(
            searches, step.apply_logit_edits(step.logits.log_softmax(-1), sequences), step.stopping
        )
        parent_indices: list[int] = []
        for search, (top_candidates, running_beams) in zip(searches, ranked, strict=True):
            beams = sequences[len(parent_indices) : len(parent_indices) + self.width]
            beams[0].state = search.advance(
                top_candidates, running_beams, step.stopping, self.length_penalty
            )
            beams[0].state.update_sequences(beams)
            parent_indices += [len(parent_indices) + beam for _, beam, _ in running_beams]
        return parent_indices
