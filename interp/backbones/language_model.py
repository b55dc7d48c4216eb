"""The decoder of a transformers model: its modules, limits, rotary tables and head."""

import math
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp.backbones.behavior import DecoderBehavior
from interp.backbones.decoders import (
    find_block_paths,
    find_decoder,
    find_final_norm,
)
from interp.backbones.norms import get_norm_formula
from interp.backbones.weights import get_parameter
from interp.core.attention_rule import CAUSAL, MAX_KERNEL_HEAD_BYTES, apply_softcap
from interp.utils.user_code import is_plain_linear


class LanguageModel:
    """The decoder side of a `Backbone`.

    Args:
        hf_model: The transformers model.

    Raises:
        UnsupportedModelError: The decoder lacks a module that the layer loop needs.
    """

    def __init__(self, hf_model: Any) -> None:
        self.hf_model = hf_model
        self.decoder = find_decoder(hf_model)
        self.config = self.decoder.config
        self.block_paths = [find_block_paths(x, hf_model.config) for x in self.decoder.layers]
        self.final_norm = find_final_norm(self.decoder, hf_model.config)
        self.embedding_multiplier: float = getattr(self.decoder, "embedding_multiplier", 1)
        self.behavior = DecoderBehavior((CAUSAL,) * len(self.block_paths))

    @property
    def text_model(self) -> Any:
        """The transformers model for a prompt with no image, which InstructBLIP's cannot take."""
        language_model = getattr(self.hf_model, "language_model", None)
        return language_model if hasattr(language_model, "lm_head") else self.hf_model

    @property
    def device(self) -> torch.device:
        """The device for inputs. With a `device_map`, the weights may be on other devices."""
        embeddings = self.decoder.get_input_embeddings()
        execution_device = getattr(getattr(embeddings, "_hf_hook", None), "execution_device", None)
        return (
            embeddings.weight.device if execution_device is None else torch.device(execution_device)
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.final_norm.weight.dtype

    @property
    def n_ctx(self) -> int:
        """The maximum sequence length."""
        limits = [self.config.max_position_embeddings, self.max_row_length]
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # One longer sequence rescales its whole batch.
            limits.append(rope.get("original_max_position_embeddings"))
        return min(filter(None, limits))

    @cached_property
    def max_row_length(self) -> int | None:
        """Llama 4 scales the queries past this index of a row, whatever their position ids."""
        is_scaled = getattr(self.config, "attn_temperature_tuning", False)
        return self.config.floor_scale - 1 if is_scaled else None

    @cached_property
    def has_experts(self) -> bool:
        """Whether any block's MLP is a mixture of experts."""
        return not all(paths.mlp_out for paths in self.block_paths)

    @property
    def supports_cuda_graphs(self) -> bool:
        """False if a step reads the device, to route tokens or to rescale the rotary table.

        Attention with sinks or very wide heads has no kernel, and runs without graphs too.
        """
        has_sinks = any(hasattr(block.self_attn, "sinks") for block in self.decoder.layers)
        if has_sinks or self.kv_cache_shape[1] * self.dtype.itemsize > MAX_KERNEL_HEAD_BYTES:
            return False
        rope_types = getattr(self.decoder.rotary_emb, "rope_type", None)
        rope_types = rope_types.values() if isinstance(rope_types, dict) else [rope_types]
        return not self.has_experts and {"dynamic", "longrope"}.isdisjoint(rope_types)

    @cached_property
    def kv_cache_shape(self) -> tuple[int, int]:
        """The KV head count and the head size to which every block's keys and values fit."""
        sizes = [paths.head_sizes for paths in self.block_paths]
        d_head = max(max(x.d_key, x.d_value) for x in sizes)
        return math.lcm(*(x.kv_head_count for x in sizes)), d_head

    def compute_stream_scale(self, start: int, stop: int | None = None) -> float:
        """Return the factor by which the blocks from `start` to `stop` multiply the stream."""
        return math.prod(
            float(get_parameter(self.decoder.layers[layer], "layer_scalar"))
            for layer in range(len(self.block_paths))[start:stop]
            if self.block_paths[layer].has_layer_scalar
        )

    def embed_tokens(self, token_ids: Int[Tensor, "token"]) -> Float[Tensor, "token d_model"]:
        """Return the first block's input for text tokens."""
        return self.scale_embeddings(self.decoder.get_input_embeddings()(token_ids))

    def scale_embeddings(self, embeds: Float[Tensor, "token width"]) -> Tensor:
        """Apply `embedding_multiplier`, which Granite applies to image features too."""
        return embeds if self.embedding_multiplier == 1 else embeds * self.embedding_multiplier

    def position_ids(self, position_ids: Int[Tensor, "axis row pos"]) -> Int[Tensor, "... row pos"]:
        """Convert rotary position ids to the shape that the decoder accepts."""
        if axis_count := self.behavior.position_axis_count:
            return position_ids.expand(axis_count, -1, -1)
        offset = self.behavior.first_position_id
        return position_ids[0] + offset if offset else position_ids[0]

    def compute_rotaries(
        self, hidden: Tensor, position_ids: Int[Tensor, "axis token"]
    ) -> list[Any]:
        """Return each block's `position_embeddings`. Gemma 3 has one table per layer type."""
        rotary, position_ids = self.decoder.rotary_emb, self.position_ids(position_ids[:, None])
        if not isinstance(getattr(rotary, "rope_type", None), dict):
            return [rotary(hidden, position_ids)] * len(self.block_paths)
        layer_types = self.config.layer_types
        tables = {x: rotary(hidden, position_ids, x) for x in rotary.rope_type}
        return [tables.get(layer_type) for layer_type in layer_types]

    def center_vectors(self, vectors: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """Subtract each vector's mean if the model uses LayerNorm."""
        is_layer_norm = get_norm_formula(self.final_norm).is_centered
        return vectors - vectors.mean(-1, keepdim=True) if is_layer_norm else vectors

    def unembed(self, resid: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """Return the float32 logits for the last block's output."""
        return self.apply_lm_head(self.final_norm(resid))

    def apply_lm_head(self, normed: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """Return float32 logits. In 16 bits they would be rounded to steps of up to 0.125."""
        head = self.hf_model.get_output_embeddings()
        if not is_plain_linear(head):
            return self.scale_logits(head(normed).float())
        bias = None if head.bias is None else head.bias.float()
        logits = F.linear(normed.to(head.weight.device).float(), head.weight.float(), bias)
        return self.scale_logits(logits)

    def scale_logits(self, logits: Float[Tensor, "... vocab"]) -> Float[Tensor, "... vocab"]:
        """Apply the model's factor and soft cap to the output of its language model head."""
        scale = self.behavior.logit_scale
        return apply_softcap(logits if scale == 1 else logits * scale, self.behavior.logit_softcap)
