"""MiniGPT-v2."""

from typing import Any

from interp.backbones.base import Backbone
from interp.backbones.minigpt_model import PATCHES_PER_POSITION
from interp.backbones.prompts import Box, grid


class MiniGPT(Backbone):
    """Resizes the image to a square. Each position covers four consecutive patches."""

    default_template = "<s>[INST] <Img><image></Img> {prompt} [/INST]"
    vision_blocks = "vision_model.encoder.layers"
    projector = "llama_proj"

    def boxes(self, width: int, height: int, inputs: Any) -> list[Box | None]:
        grid_size = (
            inputs["pixel_values"].shape[-1] // self.hf_model.config.vision_config.patch_size
        )
        return grid((0, 0, width, height), grid_size, grid_size // PATCHES_PER_POSITION)

    def _token_ids(self, text: str) -> list[int]:
        # As in the authors' code: segments are tokenized separately, and BOS appears twice.
        encode = self.processor.tokenizer.encode
        first_segment, *other_segments = text.split(self.image_token)
        ids = encode(first_segment, verbose=False)
        for segment in other_segments:
            ids += [self.image_token_id, *encode(segment, add_special_tokens=False, verbose=False)]
        return ids
