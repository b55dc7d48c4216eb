"""InstructBLIP on Vicuna."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from interp.backbones.base import Backbone
from interp.backbones.chat import Messages, PromptText
from interp.backbones.prompt_builder import TokenizedPrompt
from interp.backbones.prompts import Box, ProcessedImage, Prompt


class InstructBlip(Backbone):
    """Image features are Q-Former queries, which have no box and precede BOS.

    The Q-Former reads the question, so questions share only the vision tower's output.
    """

    default_template = "<image>{prompt}"
    vision_blocks = "vision_model.encoder.layers"
    projector = "language_projection"

    def boxes(self, width: int, height: int, inputs: Any) -> list[Box | None]:
        return [None] * self.hf_model.config.num_query_tokens

    def tokenize(self, question: PromptText | Messages, image_count: int) -> TokenizedPrompt:
        tokenized = super().tokenize(question, image_count)
        length = self._tokenize_instruction(tokenized).shape[1]
        max_length = self.hf_model.config.qformer_config.max_position_embeddings
        if image_count and length > max_length:
            raise ValueError(
                f"The prompt has {length} tokens, but the Q-Former accepts at most {max_length}. "
                "Shorten it."
            )
        return tokenized

    def prompt(self, images: tuple[ProcessedImage, ...], question: TokenizedPrompt) -> Prompt:
        inputs = {"qformer_input_ids": self._tokenize_instruction(question)}
        conditioned_images = tuple(
            replace(image, inputs=inputs, features=None, source=image) if image.boxes else image
            for image in images
        )
        return super().prompt(conditioned_images, question)

    def _tokenize_instruction(self, question: TokenizedPrompt) -> Tensor:
        text = question.text.replace(self.image_token, "")
        return torch.tensor([self.processor.qformer_tokenizer.encode(text, verbose=False)]).long()

    def _inputs(self, image: Image.Image, is_single_image: bool) -> Any:
        ids = torch.full((1, self.hf_model.config.num_query_tokens), self.image_token_id)
        return {"input_ids": ids, **self.processor.image_processor([image], return_tensors="pt")}

    def _features(self, inputs: Any, images: Sequence[ProcessedImage]) -> Float[Tensor, "... d"]:
        model = self.hf_model
        if "pixel_values" in inputs:
            return model.vision_model(inputs["pixel_values"]).last_hidden_state
        sources: list[Any] = [image.source for image in images]
        ids, queries = inputs["qformer_input_ids"], model.query_tokens.expand(len(images), -1, -1)
        states = model.qformer(
            input_ids=ids,
            attention_mask=ids.new_ones(len(ids), queries.shape[1] + ids.shape[1]),
            query_embeds=queries,
            encoder_hidden_states=torch.stack([source.features for source in sources]),
        )[0]
        return model.language_projection(states[:, : queries.shape[1]])

    def _end_ids(self) -> list[int]:
        # The published config's EOS token is <s>, which the model generates only after </s>.
        return [*super()._end_ids(), self.processor.tokenizer.eos_token_id]

    def _token_ids(self, text: str) -> list[int]:
        ids = self.processor.tokenizer.encode(text.replace(self.image_token, ""), verbose=False)
        return [self.image_token_id] * text.count(self.image_token) + ids
