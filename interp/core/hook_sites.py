"""The names of the hook sites, their order in a forward pass, and their shapes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from interp.utils.validation import validate_integer

Shapes = Mapping[str, tuple[int, ...]]
RecordKey = int | str
"""A recorded activation: a layer, for its `hook_resid_post`, or the full name of a site."""
BLOCK_HOOKS = {
    "resid_pre": "hook_resid_pre",
    "ln1.scale": "ln1.hook_scale",
    "ln1.normalized": "ln1.hook_normalized",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "attn_scores": "attn.hook_attn_scores",
    "pattern": "attn.hook_pattern",
    "z": "attn.hook_z",
    "result": "attn.hook_result",
    "ln1_post.scale": "ln1_post.hook_scale",
    "ln1_post.normalized": "ln1_post.hook_normalized",
    "attn_out": "hook_attn_out",
    "resid_mid": "hook_resid_mid",
    "ln2.scale": "ln2.hook_scale",
    "ln2.normalized": "ln2.hook_normalized",
    "mlp.in": "mlp.hook_in",
    "mlp.pre": "mlp.hook_pre",
    "mlp.pre_linear": "mlp.hook_pre_linear",
    "mlp.post": "mlp.hook_post",
    "ln2_post.scale": "ln2_post.hook_scale",
    "ln2_post.normalized": "ln2_post.hook_normalized",
    "mlp_out": "hook_mlp_out",
    "deepstack": "hook_deepstack",
    "resid_post": "hook_resid_post",
}
"""The short name of each site that a decoder block may have, and its name within the block."""
VISION_BLOCK_HOOKS = {
    f"vision.{hook}": name
    for hook, name in BLOCK_HOOKS.items()
    if hook in ("q", "k", "v", "attn_scores", "pattern", "z", "attn_out")
    or hook in ("mlp.pre", "mlp.post", "mlp_out", "resid_post")
}
"""The same for a block of the vision tower."""
EMBED, LOGITS = "hook_embed", "logits"
FINAL_NORM = ("ln_final.hook_scale", "ln_final.hook_normalized")
_TEMPLATES = {
    **{hook: f"vision_blocks.{{}}.{name}" for hook, name in VISION_BLOCK_HOOKS.items()},
    "projector.in": "projector.hook_in",
    "projector.out": "projector.hook_out",
    "embed": EMBED,
    **{hook: f"blocks.{{}}.{name}" for hook, name in BLOCK_HOOKS.items()},
    "ln_final.scale": FINAL_NORM[0],
    "ln_final.normalized": FINAL_NORM[1],
    LOGITS: LOGITS,
}
_HOOKS_BY_TEMPLATE = {template: hook for hook, template in _TEMPLATES.items()}
_OUTPUT_NORMS = {"attn_out": "ln1_post.scale", "mlp_out": "ln2_post.scale"}
_ATTENTION_MATRICES = ("hook_attn_scores", "hook_pattern")
_HEAD_VECTORS = ("hook_q", "hook_k", "hook_v", "hook_z", "hook_result")
_HOOK_ONLY_SUFFIXES = (
    "_post.hook_normalized",
    "hook_scale",
    "hook_result",
    "hook_pre_linear",
    "projector.hook_in",
)
EDITABLE_HOOKS = tuple(
    hook
    for hook, template in _TEMPLATES.items()
    if not template.endswith((*_ATTENTION_MATRICES, *_HOOK_ONLY_SUFFIXES))
)


@dataclass(frozen=True, eq=False)
class HookSite:
    """A tensor of the forward pass that edits, hooks and captures can address."""

    name: str
    component: Literal["vision", "decoder", "logits"]
    stage: int
    """The index of the vision block, or the decoder stage. Stage 2L is decoder block L, stage
    2L + 1 is its `deepstack` and `resid_post`, and the final norm and the logits follow.
    Two sequences share every stage before the first at which their edits differ."""
    shape: tuple[int, ...]
    """The shape per token, or () if the model's config does not fix it."""
    follows_norm: bool = False
    """Whether a norm lies between the attention or MLP module and this, its output site."""


def get_site_name(hook: str, layer: int | None = None) -> str:
    """Return the full name for a short name, such as "blocks.3.attn.hook_z" for ("z", 3)."""
    return _TEMPLATES[hook].format(layer)


@cache
def get_block_site_names(layer: int) -> dict[str, str]:
    """Map the short names of one decoder block's sites to their full names."""
    return {hook: get_site_name(hook, layer) for hook in BLOCK_HOOKS}


def has_layers(hook: str) -> bool:
    """Whether the site with the short name `hook` exists once per block."""
    return "{}" in _TEMPLATES[hook]


def parse_site_name(name: str) -> tuple[str, int | None]:
    """Return the short name and the layer for a full or a short name.

    Raises:
        ValueError: `name` is not a site that an edit can address.
    """
    match = re.search(r"(?<=blocks\.)\d+", name) if isinstance(name, str) else None
    hook = _HOOKS_BY_TEMPLATE.get(name.replace(match[0], "{}", 1) if match else name, name)
    if hook not in EDITABLE_HOOKS:
        raise ValueError(
            f"hook={name!r} cannot be edited. Choose from: {', '.join(EDITABLE_HOOKS)}. For "
            "attention scores use AttentionEdit, and for any other hook point use Hook."
        )
    return hook, int(match[0]) if match else None


def resolve_hook_name(hook_name: str, layer: int | None) -> str:
    """Return the full name of a hook point, or raise ValueError if it contradicts `layer`."""
    short_name = hook_name.replace("hook_", "")
    if "hook_" in hook_name and short_name not in EDITABLE_HOOKS:
        if layer is not None and f"blocks.{layer}." not in hook_name:
            raise ValueError(f"The hook point {hook_name!r} is not in layer={layer}. Omit layer.")
        return hook_name
    if short_name not in EDITABLE_HOOKS:
        raise ValueError(
            f"The hook point must be a full name, such as 'blocks.5.hook_mlp_out', or one of "
            f"{', '.join(EDITABLE_HOOKS)}; got {hook_name!r}."
        )
    if not has_layers(short_name):
        return get_site_name(short_name)
    if layer is None:
        raise ValueError("Pass layer, or a full name such as 'blocks.5.hook_mlp_out'.")
    return get_site_name(short_name, validate_integer("layer", layer))


def get_record_key(name: str) -> RecordKey:
    """Return the layer if the site `name` is a decoder block's output, and otherwise `name`."""
    match = re.fullmatch(r"blocks\.(\d+)\.hook_resid_(pre|post)", name)
    layer = int(match[1]) - (match[2] == "pre") if match else -1
    return name if layer < 0 else layer


def get_recorded_name(key: RecordKey) -> str:
    """Return the full name of the site that `key` denotes."""
    return key if isinstance(key, str) else get_site_name("resid_post", key)


def resolve_recorded_sites(
    keys: RecordKey | Iterable[RecordKey], sites: Mapping[str, HookSite], layer_count: int
) -> dict[RecordKey, str]:
    """Return the full name of each key's site, or raise if it has no vector per token."""
    names: dict[RecordKey, str] = {}
    for key in keys if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]:
        if not isinstance(key, str):
            key = validate_integer("layer", key, high=layer_count - 1)
        elif key not in sites or key == LOGITS or is_attention_matrix(key):
            raise ValueError(
                f"Cannot record {key!r}. Pass a layer, or a name from model.hook_names() other "
                "than the logits, attention scores and patterns, such as 'blocks.0.hook_mlp_out'."
            )
        names[key] = get_recorded_name(key)
    return names


def is_decoder_site(name: str) -> bool:
    """Whether the site's activation has an axis for the positions of the sequence."""
    return not name.startswith(("vision_blocks.", "projector."))


def is_attention_matrix(name: str) -> bool:
    """Whether the site's activation is [batch, head, pos, key], and not [batch, pos, ...]."""
    return name.removesuffix("_grad").endswith(_ATTENTION_MATRICES)


def has_head_axis(name: str) -> bool:
    """Whether the site's activation ends in [head, width]."""
    return name.removesuffix("_grad").endswith(_HEAD_VECTORS)


def is_vision_sublayer_site(name: str) -> bool:
    """Whether the site is in the attention or the MLP of a vision block."""
    return name.startswith("vision_blocks.") and "hook_resid" not in name


def build_hook_sites(
    block_shapes: Sequence[Shapes], vision_layer_count: int, shapes: Shapes
) -> dict[str, HookSite]:
    """Return every site by its full name, given the shape per token for each short name.

    A decoder block has only the sites that are keys of its item of `block_shapes`. The vision
    blocks and the projector have those that are keys of `shapes`.
    """
    layer_count = len(block_shapes)
    sites = [
        HookSite(get_site_name(hook, layer), "vision", layer, shapes[hook])
        for layer in range(vision_layer_count)
        for hook in VISION_BLOCK_HOOKS
        if hook in shapes
    ]
    sites += [
        HookSite(get_site_name(hook), "vision", vision_layer_count, shapes[hook])
        for hook in ("projector.in", "projector.out")
        if hook in shapes
    ]
    sites.append(HookSite(EMBED, "decoder", 0, shapes["embed"]))
    sites += [
        HookSite(
            name,
            "decoder",
            2 * layer + (hook in ("deepstack", "resid_post")),
            block[hook],
            follows_norm=_OUTPUT_NORMS.get(hook) in block,
        )
        for layer, block in enumerate(block_shapes)
        for hook, name in get_block_site_names(layer).items()
        if hook in block
    ]
    sites += [
        HookSite(name, "decoder", 2 * layer_count, shapes[_HOOKS_BY_TEMPLATE[name]])
        for name in FINAL_NORM
    ]
    sites.append(HookSite(LOGITS, "logits", 2 * layer_count + 1, shapes[LOGITS]))
    return {site.name: site for site in sites}
