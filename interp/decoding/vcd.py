"""VCD (arXiv 2311.16922): contrast the image with a noised copy of it.

The authors always sample; here `base` selects, and is greedy by default. The noise is drawn from
`seed` and the image, so it is the same for every question and condition.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from jaxtyping import Float
from pydantic import Field
from torch import Tensor

from interp.decoding.base import Scores
from interp.decoding.contrastive import ContrastiveDecoding, mask_implausible
from interp.utils.fields import FiniteFloat, Integer, NonNegativeInt, Ratio


@dataclass(frozen=True)
class VCD(ContrastiveDecoding):
    """Score tokens by `(1 + alpha) * logits - alpha * noised_logits`.

    Args:
        alpha: The strength of the contrast.
        beta: Tokens with less than this fraction of the top token's probability are masked.
        noise_step: The diffusion step, from 0 to 999, which sets the amount of noise.
        seed: The seed of the noise.
        base: Selects a token from the scores: `Greedy()`, `Sample()` or any `Sampler`.

    Raises:
        ValueError: `alpha` is not finite, or `beta`, `noise_step` or `seed` is out of range.
    """

    alpha: FiniteFloat = 1.0
    beta: Ratio = 0.1
    noise_step: Annotated[Integer, Field(ge=0, le=999, description="an integer from 0 to 999")] = (
        500
    )
    seed: NonNegativeInt = 0

    @property
    def weights(self) -> tuple[float, float]:
        """The multipliers of the normalized pixels and of the noise."""
        noise_schedule = (
            1e-5 + (5e-3 - 1e-5) * torch.linspace(-6, 6, 1000, dtype=torch.float64).sigmoid()
        )
        signal_variance = float((1 - noise_schedule[: self.noise_step + 1]).prod())
        return signal_variance**0.5, (1 - signal_variance) ** 0.5

    def perturb_pixels(
        self, pixel_values: Float[Tensor, "..."], generator: torch.Generator
    ) -> Float[Tensor, "..."]:
        signal_weight, noise_weight = self.weights
        noise = torch.randn(pixel_values.shape, generator=generator)
        return signal_weight * pixel_values + noise_weight * noise

    def compute_scores(self, logits: Scores, negative_logits: Scores) -> Scores:
        scores = (1 + self.alpha) * logits - self.alpha * negative_logits
        return mask_implausible(scores, logits, self.beta)
