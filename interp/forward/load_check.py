"""The load check: read a model's behavior from transformers, and confirm that interp matches it.

Two passes keep it cheap. A few text tokens run through the real blocks, as a prefill and two decode
steps. A prompt with two images runs with every block skipped, which shows the tokens, embeddings,
rotary tables and masks that the blocks receive. Both use a window of a few positions, so that they
reach what otherwise only a long sequence would.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice, product
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache

from interp.attention.paged import KVCache
from interp.backbones.base import Backbone
from interp.backbones.chat import Conversation
from interp.backbones.decoders import UnsupportedModelError
from interp.backbones.deepstack import get_deepstack_additions
from interp.backbones.norms import get_norm_formula
from interp.backbones.prompt_builder import PLACEHOLDER
from interp.backbones.prompts import Prompt
from interp.core.attention_rule import AttentionRule, KeyRange
from interp.core.hook_sites import get_block_site_names
from interp.core.tokens import Role
from interp.forward.batch import HostBatch
from interp.forward.context import ForwardContext
from interp.forward.decoder import Decoder
from interp.forward.observer import SiteObserver
from interp.forward.plan import InterventionPlan
from interp.forward.span import Span
from interp.forward.tracing import (
    Call,
    build_probe_logits,
    prepare_reference_pass,
    record_calls,
    skip_modules,
)
from interp.interventions.condition import Condition
from interp.utils.attributes import override_attribute

_STEPS = (range(7), range(7, 8), range(8, 9))
"""A prefill of 7 tokens, and two decode steps."""
_IMAGE_SIZES = ((160, 40), (36, 150))
"""Narrow images are split into few tiles."""
_PROBE_WINDOWS = {"sliding_window": 3, "attention_chunk_size": 4}
_PROVIDED_ARGUMENTS = {"hidden_states", "attention_mask", "position_embeddings", "position_ids"}


class _Trace(NamedTuple):
    """A pass through the transformers model with the blocks skipped."""

    decoder_call: Call
    calls: list[Call]
    """Those of each block, of the final norm and of the language model head."""
    logits: Float[Tensor, "vocab"]


class _Mismatch(Exception):
    """Its message continues the sentence "it ...", about the model."""


@torch.no_grad()
def calibrate_backbone(backbone: Backbone) -> None:
    """Set `backbone.behavior`, and compare the layer loop with the transformers model.

    Raises:
        UnsupportedModelError: They differ, or one of them fails.
        ValueError: The processor does not match the model.
    """
    if backbone.device.type == "meta":  # It has no values, so it cannot run either.
        return
    try:
        for path in backbone.block_paths[0].norms.values():
            get_norm_formula(backbone.decoder.layers[0].get_submodule(path))
        with _shorten_windows(backbone.config):
            streams = _trace_text(backbone)
            _check_block_inputs(backbone)
            _check_blocks(backbone, streams)
    except _Mismatch as mismatch:
        raise UnsupportedModelError(backbone.hf_model.config, str(mismatch)) from None
    except (AttributeError, LookupError, RuntimeError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        reason = f"fails the comparison with transformers ({type(error).__name__}: {error})"
        raise UnsupportedModelError(backbone.hf_model.config, reason) from error
    windows = {size: getattr(backbone.config, x, None) for x, size in _PROBE_WINDOWS.items()}
    rules = (
        x._replace(window=windows.get(x.window or 0)) for x in backbone.behavior.attention_rules
    )
    backbone.behavior = backbone.behavior._replace(attention_rules=tuple(rules))


@contextmanager
def _shorten_windows(config: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, size in _PROBE_WINDOWS.items():
            if getattr(config, name, None):
                stack.enter_context(override_attribute(config, name, size))
        yield


def _trace_text(backbone: Backbone) -> list[Float[Tensor, "pos d_model"]]:
    """Run `_STEPS` in transformers, and infer each block's window and soft cap.

    Returns:
        The input of each block, and of the final norm.
    """
    token_ids = torch.tensor([_build_text_prompt(backbone).token_ids], device=backbone.device)
    blocks, cache = backbone.decoder.layers, DynamicCache()
    modules = [*blocks, backbone.final_norm]
    with prepare_reference_pass(backbone) as softcaps, record_calls(modules) as calls:
        for step in _STEPS:
            backbone.text_model(input_ids=token_ids[:, step], past_key_values=cache, use_cache=True)
    if len(softcaps) != len(_STEPS) * len(blocks):
        raise _Mismatch("does not attend through transformers' AttentionInterface in every block")
    rules = []
    for call, softcap in zip(calls[: len(blocks)], softcaps, strict=False):
        candidates = [
            AttentionRule(window, window == _PROBE_WINDOWS["attention_chunk_size"], softcap=softcap)
            for window in (None, *_PROBE_WINDOWS.values())
        ]
        if not (rule := _match_rule(candidates, _read_key_range(call["attention_mask"]), None)):
            raise _Mismatch("has an attention mask that is not causal, windowed or chunked")
        rules.append(rule)
    backbone.behavior = backbone.behavior._replace(attention_rules=tuple(rules))
    return [
        torch.cat([call["inputs"][0] for call in calls[index :: len(modules)]]).to(backbone.device)
        for index in range(len(modules))
    ]


def _check_block_inputs(backbone: Backbone) -> None:
    """Infer the behavior from the pass with images, and compare all that the blocks receive."""
    prompt, inputs = _build_probe_inputs(backbone)
    with ExitStack() as stack:
        stack.enter_context(skip_modules(backbone.decoder.layers))
        vision_blocks = backbone.get_vision_blocks()
        try:
            with skip_modules(vision_blocks):
                trace = _trace_transformers(backbone, inputs)
            stack.enter_context(skip_modules(vision_blocks))
        except (IndexError, RuntimeError, TypeError):  # They return tuples, then.
            trace = _trace_transformers(backbone, inputs)
        prompt = _infer_behavior(backbone, prompt, trace)
        decoder, context = Decoder(backbone), _build_context(backbone, prompt, range(len(prompt)))
        with record_calls([*backbone.decoder.layers, backbone.final_norm]) as calls:
            normed = decoder.run(decoder.embed(context.batch.spans), context, decoder.stages)
    *block_calls, _, head_call = trace.calls
    for layer, (call, expected) in enumerate(zip(calls, block_calls, strict=False)):
        block = backbone.decoder.layers[layer]
        for name in inspect.signature(type(block).forward).parameters.keys() - _PROVIDED_ARGUMENTS:
            value = expected.get(name)
            if isinstance(value, Tensor) or (isinstance(value, Mapping) and value):
                raise _Mismatch(f"passes {name} to its blocks")
        for name in ("inputs", "position_embeddings"):
            _assert_close(call[name], expected.get(name), f"the {name} of block {layer}")
    _assert_close(normed[-1], head_call["inputs"][0, -1], "the input of the language model head")


def _build_probe_inputs(backbone: Backbone) -> tuple[Prompt, dict[str, Any]]:
    """Return one prompt as interp builds it, and as the processor does."""
    if not backbone.tokenizes_as_processor:
        prompt = _build_text_prompt(backbone)
        return prompt, {"input_ids": torch.tensor([prompt.token_ids], device=backbone.device)}
    generator = np.random.default_rng(0)
    images = [
        Image.fromarray(generator.integers(256, size=(height, width, 3), dtype=np.uint8))
        for width, height in _IMAGE_SIZES
    ]
    try:
        return _process_probe(backbone, images, ("Look.", None, None, "What is this?"))
    except UnsupportedModelError:
        raise
    except ValueError:  # The chat template may take only one image, or one text.
        with override_attribute(backbone, "template", PLACEHOLDER + "{prompt}"):
            return _process_probe(backbone, images[:1], (None, "What is this?"))


def _process_probe(
    backbone: Backbone, images: Sequence[Image.Image], parts: tuple[str | None, ...]
) -> tuple[Prompt, dict[str, Any]]:
    conversation = Conversation((("user", parts),))
    processed_images, question = (
        backbone.process(images),
        backbone.tokenize(conversation, len(images)),
    )
    inputs = backbone.run_processor(images, backbone.fill_template(conversation))
    for needs_whole_prompt in (False, True):
        backbone.behavior = backbone.behavior._replace(needs_whole_prompt=needs_whole_prompt)
        prompt = backbone.prompt(processed_images, question)
        if inputs["input_ids"][0].tolist() == list(prompt.token_ids):
            break
    else:
        raise _Mismatch("has a processor whose tokens for a prompt differ from interp's")
    inputs = inputs.to(backbone.device, backbone.dtype)
    return prompt, {name: value for name, value in inputs.items() if name != "labels"}


def _build_text_prompt(backbone: Backbone) -> Prompt:
    tokenizer, length = backbone.processor.tokenizer, _STEPS[-1].stop
    token_count = min(backbone.config.vocab_size, len(tokenizer))
    special_ids = {*tokenizer.added_tokens_decoder, backbone.feature_token_id}
    candidates = (x for x in range(token_count // 2, token_count) if x not in special_ids)
    token_ids = tuple(islice(cycle([*islice(candidates, length), 0]), length))
    return Prompt(token_ids, (Role.PROMPT,) * length, ())


def _trace_transformers(backbone: Backbone, inputs: dict[str, Any]) -> _Trace:
    hf_model = backbone.hf_model if backbone.tokenizes_as_processor else backbone.text_model
    modules = [*backbone.decoder.layers, backbone.final_norm, hf_model.get_output_embeddings()]
    with (
        prepare_reference_pass(backbone),
        record_calls([backbone.decoder]) as decoder_calls,
        record_calls(modules) as calls,
        record_calls(backbone.get_vision_blocks()[:1]) as vision_calls,
    ):
        try:
            logits = hf_model(**inputs, use_cache=False).logits
        except ValueError as error:
            raise RuntimeError(f"transformers rejects its processor's output: {error}") from error
    if len(calls) != len(modules):
        raise _Mismatch("does not call each block, the final norm and the head once")
    if len(vision_calls) > 1:  # An edit could not tell which image it is given.
        backbone.vision_blocks = None
    return _Trace(decoder_calls[0], calls, logits[0, -1])


def _infer_behavior(backbone: Backbone, prompt: Prompt, trace: _Trace) -> Prompt:
    """Set `backbone.behavior`, and return `prompt` with the ranges that this implies."""
    layer_count, position_ids = len(backbone.block_paths), trace.decoder_call.get("position_ids")
    backbone.behavior = backbone.behavior._replace(
        deepstack_layers=tuple(
            x for x in get_deepstack_additions(trace.decoder_call) if 0 <= x < layer_count
        ),
        position_axis_count=0 if prompt.layout is None else len(prompt.layout),
        first_position_id=0 if position_ids is None else int(position_ids.flatten()[0]),
    )
    _infer_logit_scaling(backbone, trace)
    masks = [call["attention_mask"] for call in trace.calls[:layer_count]]
    key_ranges = {key: _read_key_range(mask) for key, mask in {id(x): x for x in masks}.items()}
    flag_choices = [(False, False), (True, False), (True, True)]
    candidates = [
        [rule._replace(is_bidirectional=x, window_limits_ranges=y) for x, y in flag_choices]
        for rule in backbone.behavior.attention_rules
    ]
    for scope in (None, "images", "prompt"):
        backbone.behavior = backbone.behavior._replace(bidirectional_scope=scope)
        prompt = backbone.add_bidirectional_ranges(prompt)
        bounds = _build_context(backbone, prompt, range(len(prompt))).batch.attention.bidirectional
        matches = (
            _match_rule(x, key_ranges[id(y)], bounds)
            for x, y in zip(candidates, masks, strict=True)
        )
        if len(rules := tuple(filter(None, matches))) == layer_count:
            backbone.behavior = backbone.behavior._replace(attention_rules=rules)
            return prompt
    raise _Mismatch("attends in both directions, but not within each image or the whole prompt")


def _match_rule(
    candidates: Sequence[AttentionRule], expected: KeyRange, bidirectional: KeyRange | None
) -> AttentionRule | None:
    """Return the first of `candidates` that gives the `expected` keys."""
    positions = torch.arange(len(expected.first))
    bidirectional = bidirectional and KeyRange(*(bound.cpu() for bound in bidirectional))
    for rule in candidates:
        if all(map(torch.equal, rule.compute_key_range(positions, bidirectional), expected)):
            return rule
    return None


def _read_key_range(mask: Float[Tensor, "1 1 pos key"]) -> KeyRange:
    is_visible = (mask[0, 0] == 0).cpu().numpy()
    first, last = is_visible.argmax(1), is_visible.shape[1] - 1 - is_visible[:, ::-1].argmax(1)
    if (is_visible.sum(1) != last - first + 1).any():
        raise _Mismatch("has an attention mask with gaps")
    return KeyRange(torch.from_numpy(first), torch.from_numpy(last))


def _infer_logit_scaling(backbone: Backbone, trace: _Trace) -> None:
    """Set the logits' factor and cap. A model may ignore those of its text config."""
    logits = build_probe_logits(backbone, trace.calls[-1]["inputs"])[0, 0].to(trace.logits.device)
    scales = 1.0, 1 / (getattr(backbone.config, "logits_scaling", None) or 1.0)
    softcaps = None, getattr(backbone.config, "final_logit_softcapping", None)
    for scale, softcap in product(scales, softcaps):
        backbone.behavior = backbone.behavior._replace(logit_scale=scale, logit_softcap=softcap)
        if _is_close(backbone.scale_logits(logits), trace.logits, backbone.dtype).all():
            return
    raise _Mismatch("scales or masks the output of its language model head")


def _check_blocks(backbone: Backbone, streams: Sequence[Float[Tensor, "pos d_model"]]) -> None:
    """Compare each block's output on a prefill and two decode steps.

    Each block starts from its input in `streams`, so rounding does not build up over the layers.
    """
    outputs, sums = _run_blocks(backbone, streams)
    expected = torch.stack(list(streams[1:]))
    _assert_most_close(outputs, expected, "gives other outputs than in transformers")
    _assert_most_close(sums, expected, "does not add its attention's and MLP's outputs unchanged")


def _run_blocks(
    backbone: Backbone, streams: Sequence[Tensor]
) -> tuple[Float[Tensor, "layer pos d_model"], Float[Tensor, "layer pos d_model"]]:
    """Return each block's output, and the same computed from its input and its sublayers."""
    decoder, layers = Decoder(backbone), range(len(backbone.block_paths))
    kv_cache = KVCache(len(layers), *backbone.kv_cache_shape, backbone.dtype, backbone.device)
    hooks = "resid_pre", "attn_out", "mlp_out", "resid_post"
    names = [[get_block_site_names(layer)[hook] for hook in hooks] for layer in layers]
    observer = SiteObserver({}, [name for block_names in names for name in block_names])
    prompt = _build_text_prompt(backbone)
    for step in _STEPS:
        context = _build_context(backbone, prompt, step, observer, kv_cache)
        for layer in layers:
            decoder.run(streams[layer][step], context, range(2 * layer, 2 * layer + 2))
    captures = observer.pop_captures()
    terms = torch.stack([torch.cat([torch.cat(captures[x], 1) for x in row]) for row in names])
    has_user_hooks = [
        bool(x._forward_hooks or x._forward_pre_hooks) for x in backbone.decoder.layers
    ]
    is_exempt = torch.tensor(has_user_hooks, device=terms.device)[:, None, None]
    scales = terms.new_tensor([backbone.compute_stream_scale(x, x + 1) for x in layers])
    sums = terms[:, :-1].sum(1) * scales[:, None, None]
    return terms[:, -1], torch.where(is_exempt, terms[:, -1], sums)


def _build_context(
    backbone: Backbone,
    prompt: Prompt,
    positions: range,
    observer: SiteObserver | None = None,
    kv_cache: KVCache | None = None,
) -> ForwardContext:
    """With `kv_cache`, each layer has the one KV block of its own index."""
    condition = Condition(None, backbone, list)
    plan = InterventionPlan([condition], backbone.device)
    tables = np.arange(len(backbone.block_paths), dtype=np.int32)[None, :, None]
    span = Span(prompt, (), positions.start, positions.stop, condition, 0)
    batch = HostBatch([span], plan, {}, tables if kv_cache else None, positions.start > 0)
    forward_batch = batch.build(batch.upload(backbone.device))
    return ForwardContext(forward_batch, plan, observer or SiteObserver({}), kv_cache)


def _is_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> Tensor:
    """Compare vectors by their relative error. One that overflows in transformers passes."""
    actual, expected = (
        x.reshape(-1, x.shape[-1]).to("cpu", torch.complex64 if x.is_complex() else torch.float32)
        for x in (actual, expected)
    )
    tolerance = max(2e-3, 8 * torch.finfo(dtype).eps)
    is_close = (actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)
    return is_close | ~expected.isfinite().all(-1)


def _assert_close(actual: Any, expected: Any, description: str) -> None:
    """Each is a tensor, a tuple of tensors or None."""
    for pair in zip(tree_leaves(actual), tree_leaves(expected), strict=False):
        tensors = [x for x in pair if x is not None]
        if len(tensors) == 1 or (tensors and not _is_close(*pair, tensors[0].dtype).all()):
            raise _Mismatch(f"computes {description} in a way that interp does not reproduce")


def _assert_most_close(
    actual: Float[Tensor, "layer pos d_model"],
    expected: Float[Tensor, "layer pos d_model"],
    fault: str,
) -> None:
    """Isolated differences pass, since rounding can send a token to another expert."""
    is_different = ~_is_close(actual, expected, expected.dtype).view(expected.shape[:2])
    if any((is_different.float().mean(axis) > 0.5).any() for axis in (0, 1)):
        layer = int(is_different.sum(1).argmax())
        raise _Mismatch(f"has a block {layer} that {fault}, in a prefill and two decode steps")
