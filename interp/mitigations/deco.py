"""DeCo (arXiv 2410.11779): add the logits of the earlier layer that is most sure of a candidate.

The authors' code selects one layer for the whole batch; here it is selected per sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from interp.backbones.base import Backbone
from interp.decoding.base import DecodingStep, RequiredOutputs, Scores, SequenceState
from interp.decoding.contrastive import RescoringDecoding
from interp.interventions.layers import DepthRange, Layers, resolve_layers
from interp.utils.fields import FiniteFloat, PositiveInt, PositiveRatio

MAX_EARLY_LOGITS = 1 << 26
"""Bounds the number of early logits that are held at once."""


@dataclass(frozen=True)
class DeCo(RescoringDecoding):
    """Score the top tokens by `logits + alpha * confidence * early_logits`.

    `confidence` is the highest probability that the logit lens of any of `layers` gives to any
    candidate, and `early_logits` are those of that layer.

    Args:
        alpha: The strength. With 0, only the restriction to the candidates remains.
        layers: The blocks whose output is read. The default is blocks 19 to 27 of 32.
        top_k: The maximum number of candidates.
        top_p: The candidates are the fewest top tokens whose total probability reaches this.
        base: Selects a token from the scores: `Greedy()`, `Sample()` or any `Sampler`.

    Raises:
        ValueError: `alpha` is not finite, `top_k` is below 1, or `top_p` is outside (0, 1].
    """

    alpha: FiniteFloat = 0.6
    layers: Layers = DepthRange(19 / 32, 28 / 32)
    top_k: PositiveInt = 20
    top_p: PositiveRatio = 0.9

    def get_required_outputs(self, backbone: Backbone) -> RequiredOutputs:
        return RequiredOutputs(tuple(resolve_layers(self.layers, len(backbone.decoder.layers))))

    def rescore(self, step: DecodingStep, sequences: Sequence[SequenceState]) -> Scores:
        logits, states = step.logits, torch.stack(list(step.hidden_states.values()), dim=1)
        probs, token_ids = logits.softmax(-1).topk(min(self.top_k, logits.shape[-1]))
        is_excluded = probs.cumsum(-1) - probs >= self.top_p
        corrections = torch.zeros_like(probs)
        rows = torch.arange(len(logits), device=logits.device)
        if logits.is_cpu:  # A single candidate needs no correction. On a GPU this would wait.
            rows = rows[(~is_excluded).sum(-1) > 1]
        chunk_size = max(1, MAX_EARLY_LOGITS // (states.shape[1] * logits.shape[-1]))
        for chunk in rows.split(chunk_size) if len(rows) else ():
            early_logits = step.lm_head(step.final_norm(states[chunk].flatten(0, 1)))
            early_logits = early_logits.float().unflatten(0, (len(chunk), -1))
            index = token_ids[chunk, None].expand(-1, states.shape[1], -1)
            early_probs = early_logits.softmax(-1).gather(-1, index)
            early_probs = early_probs.masked_fill(is_excluded[chunk, None], 0)
            confidence, layer = early_probs.amax(-1, keepdim=True).max(1, keepdim=True)
            anchor_logits = early_logits.gather(-1, index).take_along_dim(layer, 1)
            corrections[chunk] = (self.alpha * confidence * anchor_logits)[:, 0]
        scores = (logits.gather(-1, token_ids) + corrections).masked_fill(is_excluded, -torch.inf)
        return torch.full_like(logits, -torch.inf).scatter(-1, token_ids, scores)
