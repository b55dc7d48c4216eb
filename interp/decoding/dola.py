"""DoLa (arXiv 2309.03883): contrast the last layer with the early one that differs from it most.

As in the authors' code, early states get no final norm, and the divergence is the mean of
KL(m || p) and KL(m || q), which is not quite Jensen-Shannon. Their code selects one layer for the
whole batch; here it is selected per sequence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field

from interp.backbones.base import Backbone
from interp.decoding.base import DecodingStep, RequiredOutputs, Scores, SequenceState
from interp.decoding.contrastive import RescoringDecoding, mask_implausible
from interp.utils.devices import upload
from interp.utils.fields import NonNegativeInt, PositiveFloat, Ratio
from interp.utils.validation import validate_integer

CandidateLayers = Annotated[
    Literal["low", "high"] | Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)],
    Field(description="'low', 'high' or a list of layers"),
]


@dataclass(frozen=True)
class DoLa(RescoringDecoding):
    """Score tokens by the last layer's log-probability minus that of an early layer.

    Args:
        layers: "low", "high", or the candidate layers as counts of blocks already run, so 0 is the
            embeddings.
        beta: Tokens with less than this fraction of the top token's probability are masked.
        repetition_penalty: Applies to tokens already generated. The default is the authors'; with
            1, long outputs often repeat.
        base: Selects a token from the scores: `Greedy()`, `Sample()` or any `Sampler`.

    Raises:
        ValueError: `layers` is empty or an unknown name, `beta` is outside [0, 1], or
            `repetition_penalty` is not positive.
    """

    layers: CandidateLayers = "low"
    beta: Ratio = 0.1
    repetition_penalty: PositiveFloat = 1.2

    def get_required_outputs(self, backbone: Backbone) -> RequiredOutputs:
        layer_count, layers = backbone.config.num_hidden_layers, self.layers
        if layers == "low":
            # Tied embeddings would only predict the input token.
            has_tied_embeddings = (
                backbone.hf_model.get_output_embeddings().weight
                is backbone.decoder.get_input_embeddings().weight
            )
            layers = tuple(range(2 * has_tied_embeddings, min(layer_count // 2, 20), 2)) or (
                min(1, layer_count - 1),
            )
        elif layers == "high":
            layers = tuple(range(max(layer_count // 2, layer_count - 20), layer_count, 2))
        return RequiredOutputs(
            layers=tuple(
                validate_integer("layer", count, high=layer_count - 1) - 1 for count in layers
            )
        )

    def rescore(self, step: DecodingStep, sequences: Sequence[SequenceState]) -> Scores:
        final_log_probs = step.logits.log_softmax(-1)
        negative_log_probs, max_divergence = (
            final_log_probs,
            final_log_probs.new_full((len(final_log_probs), 1), -torch.inf),
        )
        for state in step.hidden_states.values():
            early_log_probs = step.lm_head(state).float().log_softmax(-1)
            log_mixture = torch.logaddexp(final_log_probs, early_log_probs) - math.log(2)
            divergence = (
                log_mixture.exp() * (log_mixture - (final_log_probs + early_log_probs) / 2)
            ).sum(-1, keepdim=True)
            negative_log_probs = torch.where(
                divergence > max_divergence, early_log_probs, negative_log_probs
            )
            max_divergence = torch.maximum(divergence, max_divergence)
        scores = mask_implausible(final_log_probs - negative_log_probs, final_log_probs, self.beta)
        if self.repetition_penalty != 1:
            rows = [row for row, sequence in enumerate(sequences) for _ in sequence.generated_ids]
            tokens = [token for sequence in sequences for token in sequence.generated_ids]
            index = upload([rows, tokens], scores.device).long().unbind()
            repeated_scores = scores[index]
            scores[index] = repeated_scores * self.repetition_penalty ** -repeated_scores.sign()
        return scores
