"""First Logit Boosting (CVPR 2026): add the first token's logits to those of later tokens.

The authors' code changes only sampling; here `base` selects, and is greedy by default.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from interp.decoding.base import DecodingStep, Scores, SequenceState
from interp.decoding.contrastive import RescoringDecoding, mask_implausible
from interp.utils.devices import upload
from interp.utils.fields import FiniteFloat, PositiveFloat, Ratio


@dataclass(frozen=True)
class FirstLogitBoosting(RescoringDecoding):
    """Score token `t`, from 0, by `logits + gamma * (1 - exp(-rate * t)) * first_logits`.

    Args:
        gamma: The final weight of the first logits. With 0, only the mask remains.
        rate: How fast the weight approaches `gamma`. The authors call it lambda.
        beta: Tokens with less than this fraction of the top token's probability are masked.
        base: Selects a token from the scores: `Greedy()`, `Sample()` or any `Sampler`.

    Raises:
        ValueError: `gamma` is not finite, `rate` is not positive, or `beta` is outside [0, 1].
    """

    gamma: FiniteFloat = 0.3
    rate: PositiveFloat = 0.05
    beta: Ratio = 0.1
    supports_continuation = False

    def rescore(self, step: DecodingStep, sequences: Sequence[SequenceState]) -> Scores:
        """Add each sequence's first-step logits to its current logits, with a rising weight.

        Args:
            step: The model's outputs at this step.
            sequences: The state of each row of the batch.

        Returns:
            The scores, with implausible tokens masked.
        """
        for index, sequence in enumerate(sequences):
            if sequence.state is None:
                # An edit may have masked a token, and 0 times -inf would be NaN.
                sequence.state = step.logits[index].nan_to_num(neginf=0)
        first_logits = torch.stack([sequence.state for sequence in sequences])
        weights = [[-self.gamma * math.expm1(-self.rate * len(x.tokens))] for x in sequences]
        scores = step.logits + upload(weights, step.logits.device).float() * first_logits
        return mask_implausible(scores, step.logits, self.beta)
