"""Sampling that is independent of batch composition."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from jaxtyping import Int
from pydantic import Field
from torch import Tensor

from interp.decoding.base import Sampler, Scores, SequenceState
from interp.utils.devices import upload
from interp.utils.fields import NonNegativeInt, PositiveFloat, PositiveInt, PositiveRatio


@dataclass(frozen=True)
class Sample(Sampler):
    r"""Sample each token. The defaults are those of transformers, which Skip \n uses.

    A sequence's random numbers depend only on `seed`, its image and its prompt, so all conditions
    of a comparison share them. Repeats of an image and prompt within a call get different ones.

    Args:
        seed: The random seed.
        temperature: The divisor of the logits.
        top_k: Keep only this many of the most likely tokens. None keeps all.
        top_p: After `top_k`, keep the fewest tokens whose total probability reaches this.

    Raises:
        ValueError: `seed` is negative, `temperature` or `top_k` is not positive, or `top_p` is
            outside (0, 1].
    """

    seed: NonNegativeInt = 0
    temperature: Annotated[PositiveFloat, Field(description="above 0 (for 0, use Greedy())")] = 1.0
    top_k: PositiveInt | None = 50
    top_p: PositiveRatio = 1.0

    def sample(self, scores: Scores, sequences: Sequence[SequenceState]) -> Int[Tensor, "batch"]:
        vocab_size = scores.shape[-1]
        top_scores, top_ids = scores.topk(min(self.top_k or vocab_size, vocab_size))
        probs = (top_scores.double() / self.temperature).softmax(-1)
        cumulative = (probs * (probs.cumsum(-1) - probs < self.top_p)).cumsum(-1)
        seeds = (
            f"{self.seed} {sequence.identity} {len(sequence.generated_ids)}"
            for sequence in sequences
        )
        uniform = [random.Random(seed).random() for seed in seeds]
        threshold = upload(np.array(uniform), scores.device)[:, None] * cumulative[:, -1:]
        return top_ids.gather(-1, (cumulative < threshold).sum(-1, keepdim=True))[:, 0]
