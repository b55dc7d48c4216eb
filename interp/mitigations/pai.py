"""PAI (arXiv 2407.21771): amplify attention to the image, and contrast with a text-only prompt.

With guidance on, the authors' code leaves the prompt's last position unedited. Here it is edited,
unless `edit_prefill=False`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from interp.backbones.base import Backbone
from interp.backbones.prompt_builder import TokenizedPrompt
from interp.backbones.prompts import ProcessedImage, Prompt
from interp.decoding.base import Scores
from interp.decoding.contrastive import ContrastiveDecoding, mask_implausible
from interp.interventions.attention import AttentionEdit
from interp.interventions.base import Intervention
from interp.interventions.layers import DepthRange, Layers
from interp.interventions.rescore import Rescore
from interp.interventions.token_selector import PREDICTING_POSITIONS
from interp.utils.fields import FiniteFloat, Ratio


@dataclass(frozen=True)
class PAI(Intervention):
    """Add `alpha * abs(score)` to each attention score from a predicting position to the image.

    Tokens are then scored by `gamma * log p - (gamma - 1) * log q`, where `q` is the distribution
    for the same text without the image positions.

    Args:
        alpha: The strength of the attention edit.
        gamma: The strength of the guidance. 1 turns it off, with its second sequence and its mask.
        layer: The edited layers. The default is blocks 2 to 31 of 32.
        beta: Guidance masks the tokens with less than this fraction of the top probability.
        edit_prefill: Whether to edit the position that predicts the first token.

    Raises:
        ValueError: `alpha` or `gamma` is not finite, or `beta` is outside [0, 1].
    """

    alpha: FiniteFloat = 0.5
    gamma: FiniteFloat = 1.1
    layer: Layers = DepthRange(2 / 32, 1)
    beta: Ratio = 0.1
    edit_prefill: bool = True
    strength_name = "alpha"

    def get_edits(self) -> tuple[Intervention, ...]:
        attention_edits = (
            AttentionEdit(queries=queries, keys="image", layer=self.layer, gain=self.alpha)
            for queries in PREDICTING_POSITIONS[not self.edit_prefill :]
        )
        guidance = [] if self.gamma == 1 else [Rescore(ImageGuidance(self.gamma, self.beta))]
        return *attention_edits, *guidance


@dataclass(frozen=True)
class ImageGuidance(ContrastiveDecoding):
    """PAI's guidance. Its negative sequence has no image keys, so the attention edit skips it."""

    gamma: float
    beta: float

    def build_prompts(
        self,
        backbone: Backbone,
        images: tuple[ProcessedImage, ...],
        questions: Sequence[TokenizedPrompt],
        description: str,
    ) -> list[list[Prompt]]:
        prompts = (backbone.prompt(images, question) for question in questions)
        return [[prompt, prompt.without_images] for prompt in prompts]

    def compute_scores(self, logits: Scores, negative_logits: Scores) -> Scores:
        log_probs, negative_log_probs = logits.log_softmax(-1), negative_logits.log_softmax(-1)
        scores = self.gamma * log_probs - (self.gamma - 1) * negative_log_probs
        return mask_implausible(scores, logits, self.beta)
