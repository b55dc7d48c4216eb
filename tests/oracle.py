"""Expected results for edits, from transformers with torch hooks.

The oracle reads the prompt and the generated tokens in one pass, with no KV cache. A generation is
correct if its states equal that pass's, and each of its tokens is the argmax of that pass's logits.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from reference import build_hf_inputs, select_hf_model
from tiny_models import N_LAYERS
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

PROMPT = "Is a dog or a cat on the car?"
LAST_LAYER = N_LAYERS - 1
ALL_LAYERS = range(N_LAYERS)
HEAD_WIDTH = 8
_VISION_BLOCKS = ("encoder.layers", "encoder.layer", "transformer.layers", "visual.blocks")
_PROJECTORS = ("connector", "multi_modal_projector", "merger", "language_projection", "llama_proj")

assert_close = partial(torch.testing.assert_close, atol=3e-4, rtol=3e-4)


class Layout(NamedTuple):
    """One sequence. A mask function takes it and returns a boolean per position."""

    token_ids: torch.Tensor
    roles: tuple
    prompt_length: int


def select_all(layout):
    return torch.ones(len(layout.roles), dtype=torch.bool)


def select_roles(*roles):
    return lambda layout: torch.tensor([role in roles for role in layout.roles])


def select_positions(*positions):
    """A negative position counts from the end of the prompt."""

    def compute_mask(layout):
        indices = [x if x >= 0 else layout.prompt_length + x for x in positions]
        return torch.isin(torch.arange(len(layout.roles)), torch.tensor(indices))

    return compute_mask


@dataclass
class SiteEdit:
    """Keep `function(activation)` at the positions in `mask` and the indices in `units`."""

    hook: str
    layers: object
    function: Callable
    mask: Callable = select_all
    units: list | None = None


@dataclass
class ScoreEdit:
    layers: object
    queries: Callable = select_all
    keys: Callable = select_all
    heads: object = slice(None)
    bias: float = 0.0
    gain: float = 0.0


class OracleOutput(NamedTuple):
    logits: torch.Tensor
    """From the last position of the prompt on."""
    states: torch.Tensor
    """The last block's output at every position."""


@torch.no_grad()
def run_oracle(model, image, prompt, token_ids=(), edits=()):
    """Return the outputs of transformers for `prompt` followed by `token_ids`, under `edits`."""
    hf_model, inputs = select_hf_model(model, dict(build_hf_inputs(model, image, prompt)))
    prompt_length = inputs["input_ids"].shape[1]
    new_ids = torch.tensor([list(token_ids)], dtype=torch.long)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], new_ids], dim=1)
    suffix_type = int(model.cfg.family == "PaliGemma")
    for name, value in (
        ("attention_mask", 1),
        ("mm_token_type_ids", 0),
        ("token_type_ids", suffix_type),
    ):
        if name in inputs:
            inputs[name] = F.pad(inputs[name], (0, len(token_ids)), value=value)
    needs_roles = any(isinstance(x, ScoreEdit) or x.mask is not select_all for x in edits)
    roles = model.prepare(image, prompt).roles if needs_roles else (None,) * prompt_length
    layout = Layout(
        inputs["input_ids"][0], (*roles, *["generated"] * len(token_ids)), prompt_length
    )
    decoder, states = model.backbone.decoder, []
    with ExitStack() as stack:
        site_edits = [x for x in edits if isinstance(x, SiteEdit)]
        # Both resid_post and the next resid_pre are hooks on a block's input, in that order.
        for edit in sorted(site_edits, key=lambda x: x.hook == "resid_pre"):
            for layer in [None] if edit.layers is None else edit.layers:
                _register_edit(stack, model.hf_model, edit, layer, layout)
        if score_edits := [x for x in edits if isinstance(x, ScoreEdit)]:
            AttentionInterface.register("oracle", partial(_attend, score_edits, layout))
            AttentionMaskInterface.register("oracle", eager_mask)
            stack.enter_context(
                mock.patch.object(decoder.config, "_attn_implementation_internal", "oracle")
            )
        stack.enter_context(
            decoder.layers[-1].register_forward_hook(lambda _, args, x: states.append(x[0]))
        )
        stack.enter_context(
            model.hf_model.get_output_embeddings().register_forward_pre_hook(
                lambda _, args: args[0][:, prompt_length - 1 :]
            )
        )
        logits = hf_model(**inputs).logits[0]
    for edit in edits:
        if isinstance(edit, SiteEdit) and edit.hook == "logits":
            logits = _apply_edit(edit, edit.mask(layout)[prompt_length - 1 :], logits)
    return OracleOutput(logits, states[0])


def capture_site(model, image, prompt, hook, layer):
    """Return a site's unedited activation, as [pos, ...]."""
    captured = []

    def capture(activation):
        captured.append(activation.clone())
        return activation

    run_oracle(model, image, prompt, edits=[SiteEdit(hook, [layer], capture)])
    return captured[0]


def generate_cases(model, image, cases, prompt=PROMPT, max_new_tokens=4):
    """Generate in one batch. `cases` maps a name to its interventions and its oracle edits."""
    generations = model.generate(
        [image] * len(cases),
        prompt,
        [interventions for interventions, _ in cases.values()],
        max_new_tokens=max_new_tokens,
        record=LAST_LAYER,
    )
    return dict(zip(cases, generations, strict=True))


def assert_generation_matches(model, generation, edits):
    """Check the tokens and the states, and that `edits` are large enough to be detected."""
    arguments = model, generation.image, generation.prompt, generation.token_ids
    expected = run_oracle(*arguments, edits)
    assert_close(generation.activations[LAST_LAYER], expected.states)
    assert generation.token_ids == expected.logits[:-1].argmax(-1).tolist()
    if edits:
        assert (run_oracle(*arguments).logits - expected.logits).abs().max() > 2e-3
    return expected


@torch.no_grad()
def assert_replay_matches(model, generation, expected):
    """Check a forward pass over `generation` against the oracle's output for it."""
    name = f"blocks.{LAST_LAYER}.hook_resid_post"
    logits, cache = model.run_with_cache(generation, names_filter=name)
    assert_close(cache[name][0], expected.states)
    assert_close(logits[0, -len(expected.logits) :], expected.logits)


def _apply_edit(edit, mask, activation):
    """`activation` is [pos, ...]. `mask` is None in the vision tower, where all is selected."""
    is_selected = torch.zeros_like(activation, dtype=torch.bool)
    is_selected[:, slice(None) if edit.units is None else edit.units] = True
    if mask is not None:
        is_selected[~mask] = False
    return torch.where(is_selected, edit.function(activation.clone()), activation)


def _register_edit(stack, hf_model, edit, layer, layout):
    def transform(x):
        shape = (-1, attention.head_dim) if edit.hook in ("q", "k", "v", "z") else (-1,)
        return _apply_edit(edit, edit.mask(layout), x[0].reshape(x.shape[1], *shape)).view(x.shape)

    def transform_image(x):
        return _apply_edit(edit, None, x.flatten(0, -2)).view(x.shape)

    def transform_vision_sublayer(part, x):
        x = x.clone()
        shape = (-1, HEAD_WIDTH) if edit.hook[7:] in ("q", "k", "v", "z") else (-1,)
        patches = x[..., part].flatten(0, -2).unflatten(1, shape)
        x[..., part] = _apply_edit(edit, None, patches).view(*x.shape[:-1], -1)
        return x

    def transform_fused_qkv(x):
        projections = list(x.unflatten(-1, (-1, 3, HEAD_WIDTH)).unbind(-2))
        projections["qkv".index(edit.hook)] = transform(projections["qkv".index(edit.hook)])
        return torch.stack(projections, dim=-2).flatten(-3)

    def transform_norm(norm, args, output):
        bias, gain = getattr(norm, "bias", 0), norm.weight + ("Gemma" in type(norm).__name__)
        return transform((output - bias) / gain) * gain + bias

    def hook_input(module, function):
        stack.enter_context(module.register_forward_pre_hook(lambda _, args: function(args[0])))

    def hook_output(module, function, **options):
        def hook(_, args, x):
            return (function(x[0]), *x[1:]) if isinstance(x, tuple) else function(x)

        stack.enter_context(module.register_forward_hook(hook, **options))

    decoder = hf_model.get_decoder()
    block = decoder.layers[layer or 0]
    attention, is_persimmon = block.self_attn, hasattr(decoder, "final_layernorm")
    has_post_norms = hasattr(block, "post_feedforward_layernorm")
    attention_output = block.post_attention_layernorm if has_post_norms else attention
    match edit.hook:
        case "vision.resid_post":
            blocks = _find_module(hf_model, _VISION_BLOCKS)
            # LLaVA reads `hidden_states`, which transformers collects with a forward hook.
            hook_output(blocks[layer], transform_image, prepend=True)
        case hook if hook.startswith("vision."):
            block = _find_module(hf_model, _VISION_BLOCKS)[layer]
            module, is_input, part = locate_vision_site(block, hook.removeprefix("vision."))
            function = partial(transform_vision_sublayer, part)
            (hook_input if is_input else hook_output)(module, function)
        case "projector.out":
            projector = _find_module(hf_model, (*_PROJECTORS, "vision_embed_tokens"))
            hook_output(projector, transform_image)
        case "embed" | "resid_pre":
            hook_input(block, transform)
        case "q" | "k" | "v" if is_persimmon:
            hook_output(attention.query_key_value, transform_fused_qkv)
        case "q" | "k" | "v":
            hook_output(getattr(attention, f"{edit.hook}_proj"), transform)
        case "z":
            hook_input(attention.dense if is_persimmon else attention.o_proj, transform)
        case "attn_out":
            hook_output(attention_output, transform)
        case "resid_mid":
            inputs = []
            hook_input(block.input_layernorm, inputs.append)
            hook_output(attention_output, lambda x: transform(inputs[0] + x) - inputs[0])
        case "mlp.in":
            hook_input(block.mlp, transform)
        case "mlp.pre":
            hook_output(block.mlp.dense_h_to_4h if is_persimmon else block.mlp.gate_proj, transform)
        case "mlp.post":
            hook_input(block.mlp.dense_4h_to_h if is_persimmon else block.mlp.down_proj, transform)
        case "mlp_out":
            hook_output(
                block.post_feedforward_layernorm if has_post_norms else block.mlp, transform
            )
        case "resid_post" if layer < LAST_LAYER:  # After any DeepStack addition.
            hook_input(decoder.layers[layer + 1], transform)
        case "resid_post":
            hook_output(block, transform)
        case "ln1.normalized":
            stack.enter_context(block.input_layernorm.register_forward_hook(transform_norm))
        case "ln2.normalized":
            norm = getattr(block, "pre_feedforward_layernorm", block.post_attention_layernorm)
            stack.enter_context(norm.register_forward_hook(transform_norm))
        case "ln_final.normalized":
            norm = decoder.final_layernorm if is_persimmon else decoder.norm
            stack.enter_context(norm.register_forward_hook(transform_norm))
        case _:
            assert edit.hook == "logits", f"The oracle has no site {edit.hook!r}."


def locate_vision_site(block, hook):
    """Return the module of a site, whether the site is its input, and the site's channels."""
    attention = _find_module(block, ("attn", "attention"))
    if hook in ("q", "k", "v") and hasattr(attention, "qkv"):
        width, index = attention.qkv.in_features, "qkv".index(hook)
        return attention.qkv, False, slice(index * width, (index + 1) * width)
    suffixes = {
        "z": (".out_proj", ".o_proj", ".proj", ".projection", ".projection_layer"),
        "attn_out": ("attn", "attention"),
        "mlp.pre": ("fc1", "gate_proj"),
        "mlp.post": ("fc2", "down_proj"),
        "mlp_out": ("mlp", "feed_forward"),
    }.get(hook, f"{hook}_proj")
    return _find_module(block, suffixes), hook in ("z", "mlp.post"), slice(None)


def _find_module(hf_model, suffixes):
    return next(module for name, module in hf_model.named_modules() if name.endswith(suffixes))


def _attend(edits, layout, module, query, key, value, attention_mask, scaling, **kwargs):
    """Eager attention. Finite edits apply in order, and a position always sees itself."""
    group_size, length = query.shape[1] // key.shape[1], query.shape[2]
    key, value = (x.repeat_interleave(group_size, dim=1) for x in (key, value))
    scores = query @ key.mT * scaling
    if softcap := kwargs.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    is_masked = (attention_mask != 0).expand_as(scores).clone()
    for edit in edits:
        if module.layer_idx in edit.layers:
            is_selected = torch.zeros_like(is_masked)
            is_selected[:, edit.heads] = edit.queries(layout)[:, None] & edit.keys(layout)
            if edit.bias == -math.inf:
                is_masked |= is_selected & ~torch.eye(length, dtype=torch.bool)
            else:
                scores = scores + is_selected * (edit.bias + edit.gain * scores.abs())
    pattern = scores.masked_fill(is_masked, -math.inf).softmax(-1)
    return (pattern @ value).transpose(1, 2), None
