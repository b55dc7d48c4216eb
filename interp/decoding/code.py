"""CODE (arXiv 2406.01920): contrast the image with the model's own description of it.

The unedited model generates the description once for all questions and conditions. Its positions
have the prompt role, so an edit of image positions does not affect the negative sequence.
"""

from dataclasses import dataclass

import torch

from interp.backbones.base import Backbone
from interp.backbones.prompts import ProcessedImage
from interp.core.tokens import Role
from interp.decoding.base import Scores
from interp.decoding.contrastive import ContrastiveDecoding, mask_implausible
from interp.utils.fields import PositiveFloat, PositiveInt
from interp.utils.storage import hash_values

DESCRIPTION_PROMPT = (
    "Provide a detailed description of the image, covering all visible elements and their "
    "interactions, so as to thoroughly answer any potential questions about the image."
)


@dataclass(frozen=True)
class CODE(ContrastiveDecoding):
    """Contrast the logits for the image with those for the model's description of it.

    The lower the divergence between the two distributions, the stronger the contrast and the more
    tokens count as plausible.

    Args:
        k: The exponent in the divergence, which the authors call `cd_alpha`.
        description_tokens: The maximum length of the description.
        base: Selects a token from the scores: `Greedy()`, `Sample()` or any `Sampler`.

    Raises:
        ValueError: `k` or `description_tokens` is not positive.
    """

    k: PositiveFloat = 0.7
    description_tokens: PositiveInt = 512

    @property
    def description_request(self) -> tuple[str, int]:
        return DESCRIPTION_PROMPT, self.description_tokens

    def build_negative_inputs(
        self, backbone: Backbone, images: tuple[ProcessedImage, ...], description: str
    ) -> tuple[ProcessedImage, ...]:
        tokenizer = backbone.processor.tokenizer
        bos_ids = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        text = description.replace(backbone.image_token, "")
        description_ids = (
            *bos_ids,
            *tokenizer.encode(text, add_special_tokens=False, verbose=False),
        )
        return tuple(
            ProcessedImage(
                hash_values(ids), ids, [Role.PROMPT] * len(ids), [], None, torch.empty(0)
            )
            for ids in (description_ids, *[()] * (len(images) - 1))
        )

    def compute_scores(self, logits: Scores, negative_logits: Scores) -> Scores:
        p, q = logits.softmax(-1), negative_logits.softmax(-1)
        divergence = ((p + q) / 2 * ((p - q).abs() ** self.k + 1).log2()).sum(-1, keepdim=True)
        alpha = 1 - divergence
        scores = (1 + alpha) * logits - alpha * negative_logits
        return mask_implausible(scores, logits, divergence.clamp(max=1))
