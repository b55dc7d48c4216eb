"""The adapter between interp and a transformers model with its processor."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import batched, groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from PIL import Image
from torch import Tensor, nn
from transformers import BatchFeature

from interp.backbones.decoders import (
    UnsupportedModelError,
)
from interp.backbones.deepstack import get_deepstack_additions
from interp.backbones.expansion import align_labels, split_expansion
from interp.backbones.geometry import get_image_geometry
from interp.backbones.language_model import LanguageModel
from interp.backbones.prompt_builder import PromptBuilder, TokenizedPrompt
from interp.backbones.prompts import Box, ProcessedImage, Prompt
from interp.backbones.vision_modules import (
    find_projector_path,
    find_vision_blocks_path,
    find_vision_modules,
    get_block_width,
)
from interp.core.hook_sites import HookSite, build_hook_sites
from interp.core.tokens import Role, Vocabulary
from interp.utils.devices import upload
from interp.utils.grouping import group_by
from interp.utils.storage import hash_values
from interp.utils.validation import ensure_iterable

MAX_ENCODER_BATCH_SIZE = 8
MAX_ENCODER_VALUES = 3_000_000
"""The most input values in one batch of the vision encoder: 8 images of 336 x 336 pixels fit."""


class Backbone(LanguageModel, PromptBuilder):
    """The adapter for any model that replaces placeholder tokens with image features.

    It finds the model's modules by name. `calibrate_backbone` then completes `behavior`.

    Args:
        hf_model: The transformers model.
        processor: The processor from the same checkpoint.
        template: Replaces the chat template. It contains `<image>` and `{prompt}`, once each.

    Raises:
        ValueError: The model is unsupported, `processor` does not match it, or `template` is
            malformed or missing.
    """

    name: str
    vision_blocks: str | None
    """The path of the vision tower's list of blocks, or None. A subclass may set it."""
    projector: str | None
    """The path of the projector, or None. A subclass may set it."""

    def __init__(self, hf_model: Any, processor: Any, template: str | None) -> None:
        LanguageModel.__init__(self, hf_model)
        self._geometry = get_image_geometry(hf_model.config)
        self.name = getattr(self, "name", self._geometry.name)
        if not hasattr(self, "vision_blocks"):
            self.vision_blocks = find_vision_blocks_path(hf_model, self.decoder)
        if not hasattr(self, "projector"):
            self.projector = find_projector_path(hf_model, self.decoder)
        feature_token_id = getattr(hf_model.config, "image_token_id", None)
        indicator_ids = getattr(hf_model.config, "visual_indicator_token_ids", ())
        PromptBuilder.__init__(self, processor, template, feature_token_id, indicator_ids)
        self.feature_token_id = (
            self.image_token_id if feature_token_id is None else feature_token_id
        )
        """The token at the positions of image features. Gemma 3's placeholder is another one."""
        self._image_position_ids = self.feature_token_id, *indicator_ids
        added_tokens = processor.tokenizer.added_tokens_decoder.items()
        self._special_tokens = {id_: x.content for id_, x in added_tokens if x.content.strip()}
        if self.image_token_id < 0:
            raise self._build_processor_error()
        self.vocabulary = Vocabulary(processor.tokenizer, self._end_ids())

    def boxes(self, width: int, height: int, inputs: Any) -> list[Box | None]:
        """Return each feature's box in a `width` x `height` image, given its processor `inputs`."""
        if compute_boxes := self._geometry.compute_boxes:
            return compute_boxes(self.hf_model.config, self.processor, width, height, inputs)
        return [None] * int(self._find_image_positions(inputs["input_ids"]).sum())

    @property
    def tokenizes_as_processor(self) -> bool:
        """False for a subclass that places the image's tokens itself."""
        return type(self)._token_ids is PromptBuilder._token_ids

    @cached_property
    def hook_sites(self) -> dict[str, HookSite]:
        """Every hook site of the model, by its full name."""
        config, vision_blocks = self.config, self.get_vision_blocks()
        head_count = config.num_attention_heads
        shapes: dict[str, tuple[int, ...]] = defaultdict(lambda: (config.hidden_size,))
        shapes |= {
            **dict.fromkeys(["attn_scores", "pattern"], (head_count,)),
            "result": (head_count, config.hidden_size),
            "logits": (config.vocab_size,),
        }
        if self.projector:
            shapes |= {"projector.in": (), "projector.out": (config.hidden_size,)}
        if vision_blocks:
            shapes["vision.resid_post"] = (get_block_width(vision_blocks[0]),)
            if modules := find_vision_modules(vision_blocks[0]):
                shapes |= modules.get_site_shapes()
        block_shapes = []
        for layer, paths in enumerate(self.block_paths):
            kv_head_count, d_key, d_value = paths.head_sizes
            shapes |= {"q": (head_count, d_key), "k": (kv_head_count, d_key)}
            shapes |= {"z": (head_count, d_value), "v": (kv_head_count, d_value)}
            if paths.mlp_out:
                d_mlp = self.decoder.layers[layer].get_submodule(paths.mlp_out).in_features
                shapes |= dict.fromkeys(["mlp.pre", "mlp.pre_linear", "mlp.post"], (d_mlp,))
            hooks = [*paths.hooks, *["deepstack"] * (layer in self.behavior.deepstack_layers)]
            block_shapes.append({hook: shapes[hook] for hook in hooks})
        return build_hook_sites(block_shapes, len(vision_blocks), shapes)

    @property
    def last_vision_layer(self) -> int:
        """The last vision block whose output the model uses. LLaVA skips the tower's last."""
        block_count = len(self.get_vision_blocks())
        # These index the hidden states, where index 0 is the tower's input.
        config = self.hf_model.config
        indices = ensure_iterable(getattr(config, "vision_feature_layer", -1))
        if layer_map := getattr(config, "deepstack_layer_map", None):
            indices = [config.spatial_vision_layer, *(index for index, _ in layer_map)]
        return max(index % (block_count + 1) for index in indices) - 1

    def get_vision_blocks(self) -> Sequence[nn.Module]:
        """Return the blocks of the vision tower, if there is one."""
        return self.hf_model.get_submodule(self.vision_blocks) if self.vision_blocks else ()

    def process(self, images: Sequence[Image.Image]) -> tuple[ProcessedImage, ...]:
        """Run the processor on the RGB images of one prompt."""
        return tuple(
            replace(self._process(image, is_single_image=len(images) == 1), index=index)
            for index, image in enumerate(images)
        )

    def prompt(self, images: tuple[ProcessedImage, ...], question: TokenizedPrompt) -> Prompt:
        """Expand each image placeholder in `question`, and lay out the positions."""
        prompt = super().prompt(images, question)
        if self.behavior.needs_whole_prompt and all(image.boxes for image in images):
            prompt = self._tokenize_whole_prompt(prompt, question.text)
        prompt = self.add_bidirectional_ranges(prompt)
        layouts = [image.layout for image in images if image.layout is not None]
        if not (layouts or self.behavior.position_axis_count):
            return prompt
        axis_count = len(layouts[0]) if layouts else self.behavior.position_axis_count
        layout, stop = np.tile(np.arange(len(prompt)), (axis_count, 1)), 0
        for image in images:
            if image.layout is not None:
                start = prompt.roles.index(Role.IMAGE, stop) - image.roles.index(Role.IMAGE)
                stop = start + len(image.roles)
                layout[:, start:stop] = layout[0, start] + image.layout
                layout[:, stop:] -= len(image.roles) - (image.layout.max() + 1)
        return replace(prompt, layout=layout)

    def add_bidirectional_ranges(self, prompt: Prompt) -> Prompt:
        """Return `prompt` with the ranges of positions that attend in both directions."""
        if self.behavior.bidirectional_scope is None:
            return prompt
        if self.behavior.bidirectional_scope == "prompt":
            return replace(prompt, bidirectional_ranges=(range(prompt.prompt_length),))
        ranges, stop = [], 0
        for role, run in groupby(prompt.roles):
            start, stop = stop, stop + len(list(run))
            if role is Role.IMAGE:
                ranges.append(range(start, stop))
        return replace(prompt, bidirectional_ranges=tuple(ranges))

    def embed(
        self, prompt: Prompt, start: int = 0, stop: int | None = None
    ) -> Float[Tensor, "pos width"]:
        """Return the first block's input: token embeddings, and features at image positions.

        With DeepStack, the addition after each of its blocks follows on the last axis.
        """
        ids = np.array(prompt.token_ids[start:stop])
        image_positions = [
            position for position, role in enumerate(prompt.roles[start:stop]) if role is Role.IMAGE
        ]
        ids[image_positions] = 0  # A placeholder may have no embedding.
        embeds = self.embed_tokens(upload(ids, self.device))
        if deepstack_count := len(self.behavior.deepstack_layers):
            embeds = F.pad(embeds, (0, deepstack_count * embeds.shape[1]))
        if not image_positions:
            return embeds
        self.encode(prompt.images)
        features = torch.cat([image.features for image in prompt.images])  # type: ignore[misc]
        features = features[prompt.roles[:start].count(Role.IMAGE) :][: len(image_positions)]
        return embeds.index_copy(0, upload(image_positions, embeds.device), features.to(embeds))

    def encode(
        self,
        images: Iterable[ProcessedImage],
        attach_sites: Callable[[list[ProcessedImage]], AbstractContextManager] = nullcontext,
    ) -> None:
        """Compute the features of the images that have none.

        A GPU encodes images of one shape together. The batch size depends on that shape alone, and
        in 16 bits a short batch is padded, so an image's features never depend on the other images.

        Args:
            images: The images, which are updated in place.
            attach_sites: Returns the context in which one batch runs.
        """
        pending = [image for image in dict.fromkeys(images) if image.features is None]
        if sources := [image.source for image in pending if image.source]:
            self.encode(sources, attach_sites)
        for group in group_by(pending, get_input_shapes):
            batch_size = self._get_encoder_batch_size(group[0])
            for chunk in batched(group, batch_size):
                padding = (batch_size - len(chunk)) * (self.dtype.itemsize == 2)
                batch = [*chunk, *[chunk[0]] * padding]
                inputs = {
                    name: torch.cat([upload(image.inputs[name], self.device) for image in batch])
                    for name in batch[0].inputs
                }
                with attach_sites(batch):
                    features = self._features(BatchFeature(inputs).to(self.dtype), batch)
                for image, image_features in zip(
                    chunk, features.flatten(0, -2).chunk(len(batch)), strict=False
                ):
                    image.features, image.inputs = image_features, None

    def _get_encoder_batch_size(self, image: ProcessedImage) -> int:
        if self.device.type == "cpu" or not self._geometry.batches_images:
            return 1
        value_count = sum(tensor.numel() for tensor in image.inputs.values())
        return min(MAX_ENCODER_BATCH_SIZE, max(1, MAX_ENCODER_VALUES // value_count))

    def _tokenize_whole_prompt(self, prompt: Prompt, text: str) -> Prompt:
        """Return `prompt` with the processor's own tokens, which depend only on image sizes."""
        blank_images = [Image.new("RGB", image.size) for image in prompt.images]
        token_ids = self.run_processor(blank_images, text)["input_ids"][0].tolist()
        if token_ids.count(self.feature_token_id) != prompt.roles.count(Role.IMAGE):
            raise UnsupportedModelError(
                self.hf_model.config, "processes an image differently in a prompt than alone"
            )
        roles, message_indices = align_labels(token_ids, prompt, self.feature_token_id)
        return replace(
            prompt,
            token_ids=tuple(token_ids),
            roles=tuple(roles),
            message_indices=tuple(message_indices),
        )

    def _find_image_positions(self, token_ids: Int[Tensor, "... pos"]) -> Bool[Tensor, "... pos"]:
        """Return where the model replaces the token embedding: at features and at indicators."""
        return torch.stack([token_ids == id_ for id_ in self._image_position_ids]).any(0)

    def _build_processor_error(self) -> ValueError:
        return ValueError(
            f"The processor's image token {self.image_token!r} does not match the model's "
            f"image_token_id={self.feature_token_id}. Load both from the same checkpoint."
        )

    def _process(self, image: Image.Image, is_single_image: bool) -> ProcessedImage:
        inputs = self._inputs(image, is_single_image)
        token_ids, fixed, margins = inputs["input_ids"][0].tolist(), slice(None), ("", "")
        is_image = self._find_image_positions(inputs["input_ids"][0]).tolist()
        if not (feature_count := sum(is_image)):
            raise self._build_processor_error()
        if feature_count != len(boxes := self.boxes(*image.size, inputs)):
            raise ValueError(
                f"The processor emits {feature_count} image tokens, but the model produces "
                f"{len(boxes)} features. Load both from one checkpoint, and check processor_kwargs."
            )
        if offsets := inputs.get("text_replacement_offsets"):
            text = offsets[0][0]["replacement"]
            fixed, margins = split_expansion(text, token_ids, self._special_tokens)
        # The decoder's mask and loss play no part in encoding an image.
        names = inputs.keys() - {"labels", "token_type_ids"}
        inputs = {x: inputs[x] for x in sorted(names) if isinstance(inputs[x], Tensor)}
        return ProcessedImage(
            hash_values(image.size, image.tobytes()),
            tuple(token_ids[fixed]),
            [Role.IMAGE if x else Role.SYSTEM for x in is_image[fixed]],
            boxes,
            inputs,
            margins=margins,
            layout=self._compute_layout(inputs, fixed),
            size=image.size,
        )

    def _compute_layout(self, inputs: Any, positions: slice) -> Int[np.ndarray, "axis pos"] | None:
        """Return the multimodal rotary position ids of `positions`, if the model has them."""
        if not (get_rope_index := getattr(self.hf_model.base_model, "get_rope_index", None)):
            return None
        names = inputs.keys() & inspect.signature(get_rope_index).parameters
        layout = get_rope_index(**{name: inputs[name] for name in names})[0][:, 0, positions]
        return (layout - layout.min()).numpy()

    def _inputs(self, image: Image.Image, is_single_image: bool) -> Any:
        """Return the model's inputs, including `input_ids`, for an image without text."""
        return self.processor(
            images=[image],
            text=[self.processor_image_token],
            add_special_tokens=False,
            return_tensors="pt",
            return_text_replacement_offsets=True,
        )

    def _features(self, inputs: Any, images: Sequence[ProcessedImage]) -> Float[Tensor, "... d"]:
        # The API for image features differs between families and transformers releases, so run
        # the model's forward pass and stop it at the decoder's input.
        def stop_forward(module: object, args: object, kwargs: dict[str, Any]) -> None:
            raise _DecoderInterrupt(kwargs)

        token_ids = inputs["input_ids"]
        if axis_count := self.behavior.position_axis_count:  # Or it would set its `rope_deltas`.
            inputs = {**inputs, "position_ids": token_ids.new_zeros(axis_count, *token_ids.shape)}
        with self.decoder.register_forward_pre_hook(stop_forward, with_kwargs=True):
            try:
                self.hf_model(**inputs)
            except _DecoderInterrupt as interrupt:
                [arguments] = interrupt.args
            else:
                raise RuntimeError(f"{type(self.hf_model).__name__} never called its decoder.")
        features = arguments["inputs_embeds"][self._find_image_positions(token_ids)]
        features, additions = self.scale_embeddings(features), get_deepstack_additions(arguments)
        if -1 in additions:
            features = features + additions[-1].to(features)
        if not (layers := self.behavior.deepstack_layers):
            return features
        return torch.cat([features, *(additions[layer].to(features) for layer in layers)], dim=1)

    def _end_ids(self) -> list[int]:
        eos_token_ids = self.text_model.generation_config.eos_token_id
        if eos_token_ids is None:
            eos_token_ids = self.processor.tokenizer.eos_token_id
        # Llama 3 ends its turn with this token, whether or not the checkpoint lists it.
        turn_end_ids = [id_ for id_, text in self._special_tokens.items() if text == "<|eot_id|>"]
        return torch.tensor(eos_token_ids).view(-1).tolist() + turn_end_ids


def get_input_shapes(image: ProcessedImage) -> tuple[object, ...]:
    return image.token_ids, *(tensor.shape for tensor in image.inputs.values())


class _DecoderInterrupt(Exception):
    """Stops a forward pass at the decoder. It holds the decoder's keyword arguments."""
