"""LLaVA-1.5 and BakLLaVA."""

from typing import Any

from PIL import Image
from transformers import LlavaProcessor

from interp.backbones.base import Backbone

_VICUNA_TEMPLATE = "USER: <image>\n{prompt} ASSISTANT:"
_MAX_VICUNA_VOCABULARY_SIZE = 32064


class Llava(Backbone):
    """Tokenizes the image's placeholders once, since that is as slow as preprocessing an image."""

    _placeholder_inputs: dict[str, Any] | None = None

    def _select_default_template(self) -> str:
        # Checkpoints from before transformers 4.43 have no chat template.
        is_vicuna = len(self.processor.tokenizer) <= _MAX_VICUNA_VOCABULARY_SIZE
        return _VICUNA_TEMPLATE if is_vicuna else super()._select_default_template()

    def _inputs(self, image: Image.Image, is_single_image: bool) -> Any:
        if not isinstance(self.processor, LlavaProcessor):  # Pixtral's count varies by image.
            return super()._inputs(image, is_single_image)
        if self._placeholder_inputs is None:
            inputs = super()._inputs(image, is_single_image)
            self._placeholder_inputs = {**inputs, "pixel_values": None}
        pixels = self.processor.image_processor([image], return_tensors="pt")
        return {**self._placeholder_inputs, **pixels}
