"""The detectors that need no training. Every score is higher for a likelier hallucination.

Departures from the authors' code: a mention is located by its offsets, so none is dropped; every
mention is scored, not only the first of each object; and GLSim's global term pairs the layers as
its paper does, which the released code transposes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.backbones.base import Backbone
from interp.core.hook_sites import EMBED, get_site_name
from interp.core.tokens import Role
from interp.detectors.replay import Replay
from interp.engine.logprobs import MAX_LOGIT_ROWS
from interp.interventions.layers import DepthRange, resolve_layers
from interp.mitigations.internal_confidence import compute_internal_confidence

ATTENTION_LAYERS = DepthRange(5 / 32, 19 / 32)
"""Blocks 5 to 18 of 32, as in Devils in Middle Layers (arXiv 2411.16724)."""
GLSIM_LAYER = DepthRange(30 / 32, 31 / 32)
"""The mention's state is the output of block 30 of 32, as in GLSim (arXiv 2508.19972)."""
GLSIM_POSITION_COUNT = 32
GLSIM_GLOBAL_WEIGHT = 0.6
Scores = Float[Tensor, "mention"]


class MentionSpan(NamedTuple):
    """An object mention within a text."""

    category: str
    word: str
    token_indices: range
    """The indices of its tokens among the generated ones, including any continuation."""
    question: str
    """The yes/no question about `category`."""


@dataclass(frozen=True, eq=False)
class ReplayedMentions:
    """The mentions of one generation, with the activations of its replay."""

    backbone: Backbone
    replay: Replay
    spans: Sequence[MentionSpan]

    def get_states(self, layer: int) -> Float[Tensor, "mention d_model"]:
        """Return a block's output at the predicting positions."""
        return self._get_residual(layer)[self._get_predicting_positions()]

    def get_image_attention(self) -> Float[Tensor, "mention layer head"]:
        """Return each head's attention on the image, from the predicting positions."""
        names, positions = get_attention_names(self.backbone), self._get_predicting_positions()
        return torch.stack([self.replay.activations[x][:, positions, 0].T for x in names], dim=1)

    def score_position(self) -> Scores:
        return torch.tensor([span.token_indices[0] for span in self.spans])

    def score_entropy(self) -> Scores:
        return self.replay.entropies

    def score_yes_no(self) -> Scores:
        return -torch.tensor([self.replay.margins[span.question] for span in self.spans])

    def score_visual_attention(self) -> Scores:
        return -self.get_image_attention().mean(2).sum(1)

    def score_internal_confidence(self) -> Scores:
        names, positions = get_residual_names(self.backbone), self._get_image_positions()
        states = [self.replay.activations[name][positions] for name in names]
        words = self._get_token_ids()
        return -torch.tensor(compute_internal_confidence(self.backbone, states, words))

    def score_glsim(self) -> Scores:
        backbone, prompt_length = self.backbone, self.replay.sequence.prompt_length
        positions = [*self._get_image_positions(), prompt_length - 1]
        normed = backbone.final_norm(
            self._get_residual(len(backbone.decoder.layers) - 1)[positions]
        )
        first_ids = [ids[0] for ids in self._get_token_ids()]
        log_probs = torch.cat(
            [
                backbone.apply_lm_head(chunk).log_softmax(-1)[:, first_ids]
                for chunk in normed[:-1].split(MAX_LOGIT_ROWS)
            ]
        )
        top_indices = log_probs.T.topk(min(GLSIM_POSITION_COUNT, len(log_probs))).indices
        states = self.get_states(_get_glsim_layer(backbone)).to(normed.device)
        similarities = F.normalize(states.float(), dim=-1) @ F.normalize(normed.float(), dim=-1).T
        local = similarities.gather(1, top_indices.to(normed.device)).mean(1)
        return -(GLSIM_GLOBAL_WEIGHT * similarities[:, -1] + (1 - GLSIM_GLOBAL_WEIGHT) * local)

    def _get_residual(self, layer: int) -> Float[Tensor, "pos d_model"]:
        return self.replay.activations[get_site_name("resid_post", layer)]

    def _get_predicting_positions(self) -> list[int]:
        offset = self.replay.sequence.prompt_length - 1
        return [offset + span.token_indices[0] for span in self.spans]

    def _get_image_positions(self) -> list[int]:
        return [x for x, role in enumerate(self.replay.sequence.roles) if role is Role.IMAGE]

    def _get_token_ids(self) -> list[list[int]]:
        token_ids = self.replay.sequence.token_ids[self.replay.sequence.prompt_length :]
        return [[token_ids[index] for index in span.token_indices] for span in self.spans]


def get_attention_names(backbone: Backbone) -> list[str]:
    """Return the patterns that the visual attention ratio reads."""
    layers = resolve_layers(ATTENTION_LAYERS, len(backbone.decoder.layers))
    return [get_site_name("pattern", layer) for layer in layers]


def get_residual_names(backbone: Backbone) -> list[str]:
    """Return the embeddings' site, then that of each block's output."""
    return [EMBED, *(get_site_name("resid_post", x) for x in range(len(backbone.decoder.layers)))]


def _get_glsim_layer(backbone: Backbone) -> int:
    return resolve_layers(GLSIM_LAYER, len(backbone.decoder.layers))[0]


class Detector(NamedTuple):
    """A score, and the sites that it reads beside the last block's output."""

    compute_scores: Callable[[ReplayedMentions], Scores]
    get_site_names: Callable[[Backbone], list[str]] = lambda backbone: []


DETECTORS = {
    "position": Detector(ReplayedMentions.score_position),
    "entropy": Detector(ReplayedMentions.score_entropy),
    "internal_confidence": Detector(ReplayedMentions.score_internal_confidence, get_residual_names),
    "visual_attention": Detector(ReplayedMentions.score_visual_attention, get_attention_names),
    "glsim": Detector(
        ReplayedMentions.score_glsim,
        lambda backbone: [get_site_name("resid_post", _get_glsim_layer(backbone))],
    ),
    "yes_no": Detector(ReplayedMentions.score_yes_no),
}
