"""Fuyu."""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from interp.backbones.base import Backbone
from interp.backbones.prompts import Box, ProcessedImage, grid

_BEGINNING_OF_ANSWER_TOKEN = "<0x04>"


class Fuyu(Backbone):
    """Has no vision tower. Rows of raw patches, each with a newline token, precede BOS."""

    default_template = "<image>{prompt}\n"
    vision_blocks = None
    projector = "model.vision_embed_tokens"

    def boxes(self, width: int, height: int, inputs: Any) -> list[Box | None]:
        _, row_count, column_count, _ = inputs["pixel_values"].shape
        cell_size = self.hf_model.config.patch_size / float(inputs["scale"])
        return grid(
            (0, 0, column_count * cell_size, row_count * cell_size), row_count, column_count
        )

    def _inputs(self, image: Image.Image, is_single_image: bool) -> Any:
        # The processor's own patch extraction fails with the PIL backend.
        padded = self.processor.image_processor([image], return_tensors="pt")
        patch_size = self.hf_model.config.patch_size
        row_count, column_count = (
            -(-int(padded[f"image_unpadded_{x}"]) // patch_size) for x in ("heights", "widths")
        )
        pixels = torch.as_tensor(padded["images"][0][0])[
            :, : row_count * patch_size, : column_count * patch_size
        ]
        row_token_ids = [self.image_token_id] * column_count + [
            self.processor.tokenizer.convert_tokens_to_ids("|NEWLINE|")
        ]
        return {
            "input_ids": torch.tensor([row_token_ids * row_count]),
            "pixel_values": rearrange(
                pixels, "c (row y) (col x) -> 1 row col (y x c)", y=patch_size, x=patch_size
            ),
            "scale": padded["image_scale_factors"],
        }

    def _features(self, inputs: Any, images: Sequence[ProcessedImage]) -> Float[Tensor, "... d"]:
        return self.hf_model.get_submodule(self.projector)(inputs["pixel_values"].flatten(1, 2))

    def _token_ids(self, text: str) -> list[int]:
        tokenizer, prompt_text = self.processor.tokenizer, text.replace(self.image_token, "")
        ids = tokenizer.encode(
            prompt_text + _BEGINNING_OF_ANSWER_TOKEN, add_special_tokens=False, verbose=False
        )
        bos_token_id = tokenizer.convert_tokens_to_ids("<s>")
        return [*[self.image_token_id] * text.count(self.image_token), bos_token_id, *ids]
