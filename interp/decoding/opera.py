"""OPERA (arXiv 2311.17911): beam search with an over-trust penalty and rollback.

It penalizes attention that concentrates on one earlier token, and rolls back to just after that
token if the concentration persists. Each beam's candidates are sequences, so the forward pass that
scores one also computes its next logits. A beam stores one sum of log attention weights for each
generated position.

Differences from the authors' code: those sums are in float64, whereas theirs are float16 products
that overflow; logit edits apply before candidate selection, so a banned token is never a candidate
and a forced token always is; and a beam without candidates is dropped, not filled with -999.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from interp.backbones.base import Backbone
from interp.core.tokens import Role
from interp.decoding.base import (
    Decoding,
    DecodingStep,
    RequiredOutputs,
    SequenceState,
    StoppingCriteria,
)
from interp.decoding.beam import BeamSearchState, Candidate, rank_candidates
from interp.utils.fields import FiniteFloat, PositiveFloat, PositiveInt

IMAGE_REWARD_TOKEN_COUNT = 10
"""The number of initial tokens that are rewarded for image attention and never rolled back."""
MAX_ROLLBACK_DISTANCE = 512
MAX_PENALTY = 1e30


class BeamCheckpoint(NamedTuple):
    """The search state just before a token was selected."""

    search: BeamSearchState
    column_scores: Float[np.ndarray, "beam generated"]
    peaks: list[int]
    """For each beam index, the most frequent position of its candidates' maximum column score."""


@dataclass
class _OperaState:
    search: BeamSearchState
    column_scores: Float[np.ndarray, "beam generated"]
    is_image: Float[np.ndarray, "prompt_pos"]
    phase: str = "beams"
    """The content of the sequences: new "beams", their "candidates", or "rolled back" beams."""
    logits: Any = None
    """The candidates' logits, with shape [beam, candidate]."""
    checkpoints: list[BeamCheckpoint] = field(default_factory=list)
    selected: dict[int, list[Candidate]] = field(default_factory=dict)
    rejected: dict[int, list[Candidate]] = field(default_factory=lambda: defaultdict(list))
    retry_counts: Counter[int] = field(default_factory=Counter)


@dataclass(frozen=True)
class OPERA(Decoding):
    """Beam search with OPERA's over-trust penalty and rollback.

    The authors' faster setting is `candidates=1, threshold=25`.

    Args:
        width: The number of beams.
        candidates: The number of tokens scored per beam at each step.
        scale: The multiplier of attention weights before the product over each column.
        penalty_weight: The multiplier of the penalty.
        threshold: Roll back when every beam's attention has peaked at one position more than this
            many times.
        length_penalty: As in `Beam`.

    Raises:
        ValueError: A count is below 1, `scale` is not positive, or a float is not finite.
    """

    width: PositiveInt = 5
    candidates: PositiveInt = 5
    scale: PositiveFloat = 50.0
    penalty_weight: FiniteFloat = 1.0
    threshold: PositiveInt = 15
    length_penalty: FiniteFloat = 1.0
    removes_tokens = True

    @property
    def sequences_per_request(self) -> int:
        return self.width * self.candidates

    def get_required_outputs(self, backbone: Backbone) -> RequiredOutputs:
        return RequiredOutputs(attention=True)

    def advance(self, step: DecodingStep, sequences: Sequence[SequenceState]) -> Sequence[int]:
        assert step.attention is not None
        attention = step.attention.cpu().double().numpy()
        logits, ids = (
            x.cpu().numpy()
            for x in step.apply_logit_edits(step.logits, sequences).topk(self.candidates)
        )
        parent_indices: list[int] = []
        for start in range(0, len(sequences), self.sequences_per_request):
            rows = slice(start, start + self.sequences_per_request)
            request_sequences = sequences[rows]
            first_sequence = request_sequences[0]
            state = first_sequence.state = first_sequence.state or self._create_state(
                first_sequence
            )
            if state.phase == "rolled back":
                parent_indices += [
                    start + row
                    for row in self._resume_after_rollback(state, step, request_sequences, start)
                ]
                continue
            beam_indices = self._select_beams(
                state, attention[rows], request_sequences, step.stopping
            )
            if beam_indices is None or state.search.result:
                state.search.update_sequences(request_sequences)
                for sequence in request_sequences:
                    sequence.restart = beam_indices is None
                parent_indices += range(rows.start, rows.stop)
                continue
            state.phase, state.logits = "candidates", logits[rows][beam_indices].astype(float)
            for index, (sequence, token) in enumerate(
                zip(request_sequences, ids[rows][beam_indices].ravel().tolist(), strict=True)
            ):
                sequence.tokens = [*state.search.beam_tokens[index // self.candidates], token]
                parent_indices.append(start + beam_indices[index // self.candidates])
        return parent_indices

    def _create_state(self, sequence: SequenceState) -> _OperaState:
        roles = sequence.prompt.append_tokens(sequence.continuation).roles
        is_image = np.array([role is Role.IMAGE for role in roles], float)
        return _OperaState(BeamSearchState.create(self.width), np.zeros((self.width, 0)), is_image)

    def _select_beams(
        self,
        state: _OperaState,
        attention: Float[np.ndarray, "sequence key"],
        sequences: Sequence[SequenceState],
        stopping: StoppingCriteria,
    ) -> list[int] | None:
        """Return the indices of the sequences that are now the beams, or None after a rollback."""
        prompt_length, generated_count = len(state.is_image), len(sequences[0].tokens)
        pattern = attention / attention.sum(-1, keepdims=True)
        column_scores = np.log(
            self.scale * pattern[:, prompt_length : prompt_length + generated_count].clip(1e-300)
        )
        if state.phase == "beams":
            column_scores[: self.width, :-1] += state.column_scores
            state.column_scores = column_scores[: self.width]
            return list(range(self.width))
        column_scores[:, :-1] += state.column_scores.repeat(self.candidates, 0)
        peaks = [
            _compute_mode(row) for row in column_scores.argmax(-1).reshape(self.width, -1).tolist()
        ]
        state.checkpoints.append(BeamCheckpoint(state.search, state.column_scores, peaks))
        if self._try_rollback(state):
            return None
        if generated_count > IMAGE_REWARD_TOKEN_COUNT:
            penalty = np.exp(
                (column_scores.max(-1) + math.log(1e-7)).clip(max=math.log(MAX_PENALTY))
            )
        else:
            penalty = -pattern[:, :prompt_length] @ state.is_image
        scores = state.logits - self.penalty_weight * penalty.reshape(self.width, -1)
        scores -= scores.max(-1, keepdims=True)
        scores += np.array(state.search.beam_scores)[:, None] - np.log(
            np.exp(scores).sum(-1, keepdims=True)
        )
        beam_scores = scores.ravel().tolist()
        candidates = [
            (beam_scores[row], row // self.candidates, sequence.tokens[-1])
            for row, sequence in enumerate(sequences)
        ]
        running_beams = [
            (-math.inf, *candidate[1:]) if candidate[2] in stopping.eos_token_ids else candidate
            for candidate in candidates
        ]
        rows = sorted(range(len(sequences)), key=lambda row: -running_beams[row][0])[: self.width]
        top_candidates = sorted(candidates, key=lambda candidate: -candidate[0])[: self.width]
        self._advance_search(state, top_candidates, [running_beams[row] for row in rows], stopping)
        state.column_scores = column_scores[rows]
        return rows

    def _try_rollback(self, state: _OperaState) -> bool:
        current_step, peak = len(state.checkpoints) - 1, _compute_mode(state.checkpoints[-1].peaks)
        histories = zip(*(checkpoint.peaks for checkpoint in state.checkpoints), strict=True)
        if peak < IMAGE_REWARD_TOKEN_COUNT or any(
            history.count(peak) <= self.threshold for history in histories
        ):
            return False
        target_step = next(
            (index for index in (peak + 1, peak) if state.retry_counts[index] < self.candidates),
            None,
        )
        if target_step is None or not 0 < current_step - target_step < MAX_ROLLBACK_DISTANCE:
            return False
        state.retry_counts[target_step] += 1
        state.rejected[target_step] += state.selected[target_step]
        state.rejected.pop(target_step + 1, None)
        del state.checkpoints[target_step + 1 :]
        state.search, state.column_scores, _ = state.checkpoints[target_step]
        state.phase = "rolled back"
        return True

    def _resume_after_rollback(
        self, state: _OperaState, step: DecodingStep, sequences: Sequence[SequenceState], start: int
    ) -> list[int]:
        """Run a standard beam step without the rejected tokens, and return the parent indices."""
        logits = step.logits[start : start + self.width].clone()
        _, beams, tokens = map(list, zip(*state.rejected[len(state.checkpoints) - 1], strict=True))
        logits[beams, tokens] = logits.amin(-1)[beams]
        log_probs = step.apply_logit_edits(logits.log_softmax(-1), sequences[: self.width])
        [(top_candidates, running_beams)] = rank_candidates(
            [state.search], log_probs, step.stopping
        )
        self._advance_search(state, top_candidates, running_beams, step.stopping)
        parent_indices = [beam for _, beam, _ in running_beams]
        state.phase, state.column_scores = "beams", state.column_scores[parent_indices]
        state.search.update_sequences(sequences)
        return parent_indices * self.candidates

    def _advance_search(
        self,
        state: _OperaState,
        top_candidates: list[Candidate],
        running_beams: list[Candidate],
        stopping: StoppingCriteria,
    ) -> None:
        state.selected[len(state.checkpoints) - 1] = running_beams
        state.search = state.search.advance(
            top_candidates, running_beams, stopping, self.length_penalty
        )


def _compute_mode(values: Iterable[int]) -> int:
    """Return the most frequent value. Ties go to the smallest."""
    counts = Counter(values)
    return min(counts, key=lambda value: (-counts[value], value))
