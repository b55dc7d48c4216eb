"""ProjectAway (arXiv 2410.02762): erase objects from the image positions, and answer again.

The authors' notebook takes the objects from the ground truth. Here, as in their paper, they are the
mentioned COCO objects for which the logit lens finds little evidence in the image.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from jaxtyping import Float
from pydantic import Field, StringConstraints
from torch import Tensor

from interp.backbones.base import Backbone
from interp.backbones.prompts import Prompt
from interp.core.hook_sites import EMBED, get_site_name
from interp.core.tokens import Role
from interp.interventions.activation import ActivationEdit
from interp.interventions.base import Interventions
from interp.interventions.calibrated import CalibratedIntervention, CalibrationBatch
from interp.interventions.field_types import Direction
from interp.interventions.layers import Layers, resolve_layers
from interp.metrics.objects import find_mentions
from interp.mitigations.internal_confidence import compute_internal_confidence
from interp.utils.fields import FiniteFloat, NonNegativeInt, PositiveInt, Ratio

_Words = Annotated[
    tuple[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)], ...],
    Field(min_length=1, description='a list of words, such as ["dog"]'),
]


@dataclass(frozen=True)
class ProjectAway(CalibratedIntervention):
    """Subtract, at the image positions, the component along each doubtful object's vector.

    The unedited model answers first. An object that it mentions is doubtful if no layer and image
    position gives any of its tokens a logit lens probability of at least `threshold`.

    Args:
        alpha: The multiple of a positive component that is subtracted. Above 1 it is reversed.
        layer: The block whose output is edited.
        text_layer: An object's vector is this block's output for the word alone.
        threshold: The internal confidence below which an object is erased.
        objects: The words to erase, in order. If given, there is no first answer.
        description_tokens: The maximum length of the first answer.

    Raises:
        ValueError: `alpha` is not finite, `threshold` is outside [0, 1], or `objects` is empty.
    """

    alpha: FiniteFloat = 1.5
    layer: Layers = 2
    text_layer: NonNegativeInt = 0
    threshold: Ratio = 0.1
    objects: _Words | None = None
    description_tokens: PositiveInt = 512
    strength_name = "alpha"
    needs_image = True

    def validate(self, backbone: Backbone) -> None:
        for layers in (self.layer, self.text_layer):
            resolve_layers(layers, len(backbone.decoder.layers))

    def calibrate(self, batch: CalibrationBatch) -> list[Interventions]:
        word_lists = (
            [self.objects] * len(batch.prompts) if self.objects else self._find_words(batch)
        )
        if not (words := sorted({word for word_list in word_lists for word in word_list})):
            return [()] * len(batch.prompts)
        prompts = [_build_word_prompt(batch.backbone, word) for word in words]
        vectors = batch.capture_last([get_site_name("resid_post", self.text_layer)], prompts)
        edits = {
            word: SubtractComponent(vector, self.alpha, layer=self.layer, tokens="image")
            for word, [vector] in zip(words, vectors, strict=True)
        }
        return [[edits[word] for word in word_list] for word_list in word_lists]

    def _find_words(self, batch: CalibrationBatch) -> list[tuple[str, ...]]:
        """Return each example's doubtful objects, in the order of their first mention."""
        backbone, confidences = batch.backbone, batch.cache.setdefault(ProjectAway, {})
        texts = batch.generate(self.description_tokens)
        words_by_prompt = {
            prompt: dict.fromkeys(text[x.start : x.end].lower() for x in find_mentions(text))
            for prompt, text in zip(batch.prompts, texts, strict=True)
        }
        missing = [
            prompt
            for prompt, words in words_by_prompt.items()
            if any((prompt, word) not in confidences for word in words)
        ]
        layers = range(len(backbone.decoder.layers))
        names = [EMBED, *(get_site_name("resid_post", layer) for layer in layers)]
        for prompt, states in zip(
            missing, batch.iter_captures(names, missing, "image"), strict=True
        ):
            words = words_by_prompt[prompt]
            values = compute_internal_confidence(
                backbone, [states[x] for x in names], [_encode_word(backbone, x) for x in words]
            )
            confidences.update(((prompt, x), y) for x, y in zip(words, values, strict=True))
        return [
            tuple(word for word in words if confidences[prompt, word] < self.threshold)
            for prompt, words in words_by_prompt.items()
        ]


@dataclass(frozen=True)
class SubtractComponent(ActivationEdit):
    """Subtract `strength` times the component along `direction`, where that is positive."""

    direction: Direction
    strength: float
    batched_fields = ("direction", "strength")

    def apply(self, activation: Float[Tensor, "token width"]) -> Float[Tensor, "token width"]:
        unit = torch.nn.functional.normalize(self.direction, dim=-1)
        component = (activation * unit).sum(-1, keepdim=True).clamp(min=0)
        return activation - self.strength * component * unit


def _encode_word(backbone: Backbone, word: str) -> list[int]:
    """Return the tokens that `word` has within a sentence."""
    return backbone.processor.tokenizer.encode(f"a {word}", add_special_tokens=False)[1:]


def _build_word_prompt(backbone: Backbone, word: str) -> Prompt:
    bos_token_id = backbone.processor.tokenizer.bos_token_id
    token_ids = (*([] if bos_token_id is None else [bos_token_id]), *_encode_word(backbone, word))
    return Prompt(token_ids, (Role.PROMPT,) * len(token_ids), images=())
