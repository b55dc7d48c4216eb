"""LLaVA-OneVision."""

from typing import Any

from PIL import Image

from interp.backbones.base import Backbone


class LlavaOnevision(Backbone):
    """Its processor lays an image out differently if the prompt has several."""

    def _inputs(self, image: Image.Image, is_single_image: bool) -> Any:
        if is_single_image:
            return super()._inputs(image, is_single_image)
        # The processor uses its multi-image path only for several images, so pass two copies.
        pair_inputs = self.processor(
            images=[[image, image]],
            text=[self.image_token * 2],
            add_special_tokens=False,
            return_tensors="pt",
        )
        first_inputs = {
            name: pair_inputs[name][:1]
            for name in ("pixel_values", "image_sizes", "batch_num_images")
        }
        return {"input_ids": pair_inputs["input_ids"].chunk(2, dim=1)[0], **first_inputs}
