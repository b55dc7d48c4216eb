"""Find the submodules of a language model, and reject one that the layer loop cannot run."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

_SOFTMAX_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_UNSUPPORTED_SETTINGS = {
    "is_encoder_decoder": "has an encoder-decoder language model",
    "cross_attention_layers": "reads images through cross-attention",
    "cross_layer_interval": "reads images through cross-attention",
    "add_cross_attention": "reads images through cross-attention",
    "hidden_size_per_layer_input": "feeds token embeddings into every block",
    "num_kv_shared_layers": "shares keys and values between blocks",
    "enable_moe_block": "runs experts beside a dense MLP",
    "index_topk": "uses sparse attention",
}


class UnsupportedModelError(ValueError):
    """The model's architecture is one that interp cannot run as transformers does."""

    def __init__(self, config: Any, reason: str) -> None:
        super().__init__(
            f"This {config.model_type!r} model is not supported: it {reason}. Use an image-text "
            "model whose decoder has softmax self-attention in every block, such as SmolVLM, "
            "LLaVA, Qwen3-VL, Gemma 3 or InternVL3."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args  # The default would call the constructor with the message.


class Projection(NamedTuple):
    """A linear layer of a block, or the part of a fused one that computes one activation."""

    path: str
    channels: slice | None = None
    """The activation's output channels within each group. None if the layer is not fused."""
    group_count: int = 1
    """The number of equal groups of output channels: 1, or one for each head."""
    consumer: str | None = None
    """If two activations share the output, the module that receives only this one."""
    has_latent_input: bool = False
    """Whether it reads a low-rank latent, and not the normalized residual stream."""

    def select_channels(self, outputs: Float[Tensor, "... d_out"]) -> Tensor:
        """Return a view of the activation's channels, as [..., group, channel]."""
        return outputs.unflatten(-1, (self.group_count, -1))[..., self.channels or slice(None)]


class HeadSizes(NamedTuple):
    """The dimensions of one block's attention."""

    kv_head_count: int
    d_key: int
    d_value: int


class BlockPaths(NamedTuple):
    """The paths of a decoder block's submodules. None, or (), for one that it lacks."""

    qkv: dict[str, Projection]
    """The projection for each of the hooks "q", "k" and "v". Latent attention has no "k"."""
    head_sizes: HeadSizes
    attn_out: str
    mlp: str
    mlp_in: tuple[Projection, ...]
    """The projection that the activation function reads, then any that its output gates."""
    mlp_out: str | None
    """A mixture of experts has none."""
    ln1: str | None
    ln1_post: str | None
    """The norm of the attention's output, before that is added to the residual stream."""
    ln2: str | None
    ln2_post: str | None
    resid_mid: str | None
    """The module that receives the stream after the attention. A parallel block has none."""
    residual_multiplier: float
    """The factor on the attention's and the MLP's output, before they are added to the stream."""
    has_layer_scalar: bool
    """Whether the block multiplies its whole output, the stream included, by `layer_scalar`."""

    @property
    def norms(self) -> dict[str, str]:
        """The path of each norm, by its name in TransformerLens."""
        names = "ln1", "ln1_post", "ln2", "ln2_post"
        return {name: path for name in names if (path := getattr(self, name))}

    @property
    def hooks(self) -> set[str]:
        """The short names of the block's hook sites."""
        return {
            *("resid_pre", *self.qkv, "attn_scores", "pattern", "z", "result", "attn_out"),
            *(f"{norm}.{site}" for norm in self.norms for site in ("scale", "normalized")),
            *["resid_mid"] * bool(self.resid_mid),
            *("mlp.in", *("mlp.pre", "mlp.pre_linear")[: len(self.mlp_in)]),
            *["mlp.post"] * bool(self.mlp_out),
            *("mlp_out", "resid_post"),
        }


def validate_decoder_config(config: Any) -> None:
    """Raise `UnsupportedModelError` for what a transformers config alone rules out."""
    text_config = config.get_text_config()
    for name, reason in _UNSUPPORTED_SETTINGS.items():
        if value := vars(text_config).get(name) or getattr(config, name, None):
            raise UnsupportedModelError(config, f"{reason} ({name}={value})")
    if layer_types := set(getattr(text_config, "layer_types", None) or ()) - _SOFTMAX_LAYER_TYPES:
        raise UnsupportedModelError(
            config,
            f"has recurrent, convolutional or sparse blocks (layer_types {sorted(layer_types)})",
        )


def find_decoder(hf_model: Any) -> Any:
    """Return the module that holds the token embeddings, the blocks and the final norm."""
    decoder = hf_model.get_decoder()
    if hasattr(decoder, "lm_head"):  # Llama 4 returns its whole language model.
        decoder = getattr(decoder, "model", decoder)
    if not (hasattr(decoder, "layers") and hasattr(decoder, "rotary_emb")):
        raise UnsupportedModelError(
            hf_model.config,
            f"has a {type(decoder).__name__} decoder without `layers` and a shared `rotary_emb`",
        )
    return decoder


def find_final_norm(decoder: Any, config: Any) -> Any:
    """Return the norm that follows the last block."""
    if path := find_path(decoder, "norm", "final_layernorm"):
        return decoder.get_submodule(path)
    raise UnsupportedModelError(config, f"has no final norm in its {type(decoder).__name__}")


def find_block_paths(block: Any, config: Any) -> BlockPaths:
    """Identify a decoder block's submodules by the names that transformers gives them.

    The same name can have two roles: `post_attention_layernorm` normalizes the MLP's input in
    Llama, and the attention's output in Gemma. The load check confirms that the sites add up.
    """

    def find(*paths: str) -> str | None:
        return find_path(block, *paths)

    qkv = _find_qkv_projections(block)
    attn_out, mlp = find("self_attn.o_proj", "self_attn.dense"), find("mlp", "feed_forward")
    if not (qkv and attn_out and mlp):
        children = getattr(block, "self_attn", block).named_children()
        raise UnsupportedModelError(
            config,
            f"has a {type(block).__name__} without an MLP or without self-attention's query, key, "
            f"value and output projections (found {', '.join(dict(children))})",
        )
    ln1_post, ln2 = find("post_self_attn_layernorm"), find("post_attention_layernorm")
    if find("post_feedforward_layernorm"):
        ln1_post, ln2 = ln2, find("pre_feedforward_layernorm")
    ln2_post = find("post_feedforward_layernorm", "post_mlp_layernorm")
    return BlockPaths(
        qkv=qkv,
        head_sizes=_get_head_sizes(block, qkv),
        attn_out=attn_out,
        mlp=mlp,
        mlp_in=_find_mlp_projections(block, mlp),
        mlp_out=find(*(f"{mlp}.{x}" for x in ("down_proj", "dense_4h_to_h", "fc2"))),
        ln1=find("input_layernorm"),
        ln1_post=ln1_post,
        ln2=ln2,
        ln2_post=ln2_post,
        resid_mid=ln2 or (ln1_post and mlp),
        residual_multiplier=1.0 if ln1_post else getattr(block, "residual_multiplier", 1.0),
        has_layer_scalar=bool(ln1_post and ln2_post) and hasattr(block, "layer_scalar"),
    )


def _find_qkv_projections(block: Any) -> dict[str, Projection]:
    attention: Any = getattr(block, "self_attn", None)
    if path := find_path(block, "self_attn.kv_b_proj"):
        widths = [attention.qk_nope_head_dim, attention.v_head_dim]
        _, values = _split_projection(path, widths, attention.config.num_attention_heads)
        latent_path = find_path(block, "self_attn.q_b_proj")
        return {
            "q": Projection(latent_path or "self_attn.q_proj", has_latent_input=bool(latent_path)),
            "v": values._replace(has_latent_input=True),
        }
    if (d_head := getattr(attention, "head_dim", None)) is None:
        return {}
    if all(find_path(block, f"self_attn.{x}_proj") for x in "qkv"):
        return {x: Projection(f"self_attn.{x}_proj") for x in "qkv"}
    if all(find_path(block, f"self_attn.{x}") for x in ("q_proj", "k_proj", "k_norm", "v_norm")):
        shared = {x: Projection("self_attn.k_proj", consumer=f"self_attn.{x}_norm") for x in "kv"}
        return {"q": Projection("self_attn.q_proj"), **shared}
    if not (path := find_path(block, "self_attn.qkv_proj", "self_attn.query_key_value")):
        return {}
    head_count = attention.config.num_attention_heads
    if path.endswith("query_key_value"):  # [head, 3, d_head]
        parts = _split_projection(path, [d_head] * 3, head_count)
    else:
        kv_width = (block.get_submodule(path).out_features - head_count * d_head) // 2
        parts = _split_projection(path, [head_count * d_head, kv_width, kv_width])
    return dict(zip("qkv", parts, strict=True))


def _get_head_sizes(block: Any, qkv: dict[str, Projection]) -> HeadSizes:
    attention, values = block.self_attn, qkv["v"]
    if values.has_latent_input:
        d_key = attention.qk_nope_head_dim + attention.qk_rope_head_dim
        return HeadSizes(values.group_count, d_key, attention.v_head_dim)
    channels = torch.empty(block.get_submodule(values.path).out_features, device="meta")
    d_head = attention.head_dim
    return HeadSizes(values.select_channels(channels).numel() // d_head, d_head, d_head)


def _find_mlp_projections(block: Any, mlp: str) -> tuple[Projection, ...]:
    if path := find_path(block, f"{mlp}.gate_up_proj"):
        return _split_projection(path, [block.get_submodule(path).out_features // 2] * 2)
    for names in (("gate_proj", "up_proj"), ("dense_h_to_4h",), ("fc1",), ("up_proj",)):
        if all(find_path(block, f"{mlp}.{name}") for name in names):
            return tuple(Projection(f"{mlp}.{name}") for name in names)
    return ()


def _split_projection(path: str, widths: list[int], group_count: int = 1) -> tuple[Projection, ...]:
    bounds = pairwise(accumulate(widths, initial=0))
    return tuple(Projection(path, slice(start, stop), group_count) for start, stop in bounds)


def find_path(module: nn.Module, *paths: str) -> str | None:
    """Return the first of `paths` that is a submodule of `module`."""
    for path in paths:
        try:
            module.get_submodule(path)
        except AttributeError:
            continue
        return path
    return None
