"""The model's configuration, with TransformerLens's field names."""

from dataclasses import dataclass

import torch

from interp.backbones.base import Backbone
from interp.backbones.norms import get_norm_formula


@dataclass(frozen=True)
class HookedVLMConfig:
    """The language model's dimensions, device and dtype."""

    model_name: str
    family: str
    n_layers: int
    d_model: int
    n_heads: int
    n_key_value_heads: int
    d_head: int
    d_mlp: int
    d_vocab: int
    n_ctx: int
    device: torch.device
    dtype: torch.dtype
    normalization_type: str
    attn_only: bool = False

    @classmethod
    def from_backbone(cls, backbone: Backbone) -> "HookedVLMConfig":
        config, model = backbone.config, backbone.hf_model
        return cls(
            model_name=model.name_or_path,
            family=backbone.name,
            n_layers=config.num_hidden_layers,
            d_model=config.hidden_size,
            n_heads=config.num_attention_heads,
            n_key_value_heads=backbone.block_paths[0].head_sizes.kv_head_count,
            d_head=backbone.block_paths[0].head_sizes.d_value,
            d_mlp=getattr(config, "intermediate_size", 0),
            d_vocab=config.vocab_size,
            n_ctx=backbone.n_ctx,
            device=backbone.device,
            dtype=backbone.dtype,
            normalization_type="LN" if get_norm_formula(backbone.final_norm).is_centered else "RMS",
        )
