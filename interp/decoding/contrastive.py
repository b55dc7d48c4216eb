"""Base classes for methods that score tokens against a negative distribution."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

import torch
from jaxtyping import Float, Int
from pydantic import Field, InstanceOf
from torch import Tensor

from interp.backbones.base import Backbone
from interp.backbones.prompt_builder import TokenizedPrompt
from interp.backbones.prompts import ProcessedImage, Prompt
from interp.decoding.base import DecodingStep, Sampler, Scores, SequenceState, TokenDecoding
from interp.decoding.greedy import Greedy
from interp.utils.storage import hash_values

BaseSampler = Annotated[InstanceOf[Sampler], Field(description="Greedy(), Sample() or a Sampler")]


@dataclass(frozen=True)
class RescoringDecoding(TokenDecoding):
    """The base class of methods that replace the logits with other scores.

    Logit edits apply to those scores. If they leave no plausible token, as when a newline is banned
    or forced, that step uses the edited original logits.

    Args:
        base: Selects a token from the scores: `Greedy()`, `Sample()` or any `Sampler`.

    Raises:
        TypeError: `base` is not a `Sampler`.
    """

    base: BaseSampler = field(default=Greedy(), kw_only=True)

    @abstractmethod
    def rescore(self, step: DecodingStep, sequences: Sequence[SequenceState]) -> Scores:
        """Compute the scores from which `base` selects.

        Args:
            step: The model's outputs, one row per sequence.
            sequences: The running sequences.

        Returns:
            One row of scores per request.
        """

    def select_tokens(
        self, step: DecodingStep, sequences: Sequence[SequenceState]
    ) -> Int[Tensor, "batch"]:
        count = self.sequences_per_request
        scores = step.apply_logit_edits(
            self.rescore(step, sequences), sequences[::count], fallback=step.logits[::count]
        )
        return self.base.sample(scores, sequences[::count])[:, None].expand(-1, count).flatten()


@dataclass(frozen=True)
class ContrastiveDecoding(RescoringDecoding):
    """The base class of methods that also run each text after a negative version of its images.

    A subclass is a frozen dataclass that defines `compute_scores`. It may override `perturb_pixels`
    to change the negative image, or `build_negative_inputs` to replace it with other inputs.

    Args:
        base: Selects a token from the scores: `Greedy()`, `Sample()` or any `Sampler`.

    Raises:
        TypeError: `base` is not a `Sampler`.
    """

    needs_image = True

    @property
    def sequences_per_request(self) -> int:
        return 2

    @abstractmethod
    def compute_scores(self, logits: Scores, negative_logits: Scores) -> Scores:
        """Combine the two sets of logits.

        Args:
            logits: The logits for the original images, one row per request.
            negative_logits: The logits for the negative inputs.

        Returns:
            The scores from which `base` selects.
        """

    def perturb_pixels(
        self, pixel_values: Float[Tensor, "..."], generator: torch.Generator
    ) -> Float[Tensor, "..."]:
        """Build the negative image. The default is all zeros, which is the mean color.

        Args:
            pixel_values: A copy of the image's normalized pixels.
            generator: Seeded by the image, and by the method's `seed` field if it has one.

        Returns:
            The negative image's normalized pixels.
        """
        return torch.zeros_like(pixel_values)

    def build_negative_inputs(
        self, backbone: Backbone, images: tuple[ProcessedImage, ...], description: str
    ) -> tuple[ProcessedImage, ...]:
        """Build the inputs that replace the images in the negative sequence.

        Args:
            backbone: The model's adapter.
            images: The processed images of one prompt.
            description: The model's answer to `description_request`, or "".

        Returns:
            One replacement per image.
        """
        negatives = []
        for image in images:
            key = hash_values(image.digest, getattr(self, "seed", 0))
            generator = torch.Generator().manual_seed(int(key[:15], 16))
            pixels = self.perturb_pixels(image.inputs["pixel_values"].clone(), generator)
            negatives.append(
                replace(image, digest=key, inputs={**image.inputs, "pixel_values": pixels})
            )
        return tuple(negatives)

    def build_prompts(
        self,
        backbone: Backbone,
        images: tuple[ProcessedImage, ...],
        questions: Sequence[TokenizedPrompt],
        description: str,
    ) -> list[list[Prompt]]:
        image_variants = images, self.build_negative_inputs(backbone, images, description)
        return [
            [backbone.prompt(variant, question) for variant in image_variants]
            for question in questions
        ]

    def rescore(self, step: DecodingStep, sequences: Sequence[SequenceState]) -> Scores:
        return self.compute_scores(step.logits[::2], step.logits[1::2])


def mask_implausible(
    scores: Scores, logits: Scores, ratio: float | Float[Tensor, "batch 1"]
) -> Scores:
    """Set to -inf the scores of tokens with less than `ratio` of the top token's probability.

    Args:
        scores: The contrastive scores.
        logits: The logits that decide which tokens are plausible.
        ratio: From 0 to 1, for all rows or for each.

    Returns:
        The masked scores.
    """
    threshold = logits.amax(-1, keepdim=True) + torch.as_tensor(ratio).log()
    return scores.masked_fill(logits < threshold, -torch.inf)
