"""SmolVLM, which transformers runs as Idefics3, and SmolVLM2."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backbones.base import Backbone
from interp.backbones.prompts import ProcessedImage


class SmolVLM(Backbone):
    """Guards against two properties of the Idefics3 encoder."""

    def _features(self, inputs: Any, images: Sequence[ProcessedImage]) -> Float[Tensor, "... d"]:
        # Idefics3 drops all-zero tiles as padding, but an image processed alone has no padding.
        corners = inputs["pixel_values"][..., 0, 0, 0]
        corners.masked_fill_(corners == 0, torch.finfo(corners.dtype).tiny)
        # The patch embedding is not contiguous, which would make every block copy it.
        patch_embedding = self.hf_model.model.vision_model.embeddings
        with patch_embedding.register_forward_hook(lambda _, args, output: output.contiguous()):
            return super()._features(inputs, images)
