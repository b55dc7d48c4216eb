"""The hook sites within a vision block, attached as torch hooks."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from copy import copy
from functools import partial
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import AttentionInterface

from interp.backbones.vision_modules import VisionModules
from interp.forward.context import add_effect
from interp.forward.transformers_block import register_input_hook, register_output_hook

Visit = Callable[[str, Tensor], Tensor]
"""Takes a site's short name and its activation, whose first axis divides evenly among images."""
_IMPLEMENTATION_NAME = "interp_vision"


def attach_vision_sites(
    modules: VisionModules, hooks: Collection[str], visit: Visit, image_count: int
) -> Iterator[AbstractContextManager]:
    """Yield a context for each of the sites with the short names `hooks`."""
    head_count = modules.attention.num_heads

    def visit_heads(hook: str, activation: Tensor) -> Tensor:
        if hook not in hooks:
            return activation
        return visit(hook, activation.unflatten(-1, (head_count, -1))).flatten(-2)

    def visit_projection(names: list[str], outputs: Tensor) -> Tensor:
        return torch.cat(list(map(visit_heads, names, outputs.chunk(len(names), -1))), -1)

    qkv_hooks = ["vision.q", "vision.k", "vision.v"]
    for index, projection in enumerate(modules.qkv):
        names = qkv_hooks[index :: len(modules.qkv)]
        if any(name in hooks for name in names):
            yield register_output_hook(projection, partial(visit_projection, names))
    if "vision.attn_scores" in hooks or "vision.pattern" in hooks:
        recorder = _AttentionRecorder(modules.attention, visit, image_count)
        yield recorder
        yield register_input_hook(modules.attention_output, recorder.visit_pattern)
    if "vision.z" in hooks:
        yield register_input_hook(modules.attention_output, partial(visit_heads, "vision.z"))
    for hook, register, module in (
        ("vision.attn_out", register_output_hook, modules.attention),
        ("vision.mlp.pre", register_output_hook, modules.mlp_input),
        ("vision.mlp.post", register_input_hook, modules.mlp_output),
        ("vision.mlp_out", register_output_hook, modules.mlp),
    ):
        if hook in hooks:
            yield register(module, partial(visit, hook))


class _AttentionRecorder:
    """Records the scores and values of an attention module, whose own function still runs.

    A tower that packs images or windows on one axis calls that function once for each.
    """

    def __init__(self, attention: Any, visit: Visit, image_count: int) -> None:
        self._attention, self._config = attention, attention.config
        self._visit, self._image_count = visit, image_count
        self._calls: list[tuple[Tensor, Tensor]] = []

    def __enter__(self) -> Self:
        AttentionInterface.register(_IMPLEMENTATION_NAME, _call_recorder)
        config = copy(self._config)
        config._attn_implementation, config.recorder = _IMPLEMENTATION_NAME, self
        self._attention.config = config
        return self

    def __exit__(self, *_: object) -> None:
        self._attention.config = self._config

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **kwargs: Any
    ) -> Any:
        scale = kwargs.get("scaling") or queries.shape[-1] ** -0.5
        scores = queries.float() @ keys.float().mT * scale
        if attention_mask is not None and attention_mask.is_floating_point():
            scores = scores + attention_mask
        elif attention_mask is not None:  # Flash attention's mask is [batch, key].
            mask = attention_mask[:, None, None] if attention_mask.ndim == 2 else attention_mask
            scores = scores.masked_fill(~mask.bool(), -torch.inf)
        self._calls.append((scores.to(values.dtype), values))
        source_module: Any = inspect.getmodule(self._attention)
        attend = AttentionInterface().get_interface(
            self._config._attn_implementation, source_module.eager_attention_forward
        )
        return attend(self._attention, queries, keys, values, attention_mask, **kwargs)

    def visit_pattern(self, outputs: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        """Return the heads' `outputs` after the sites of the scores and the pattern."""
        scores, values = self._pop_calls()
        pattern = self._visit("vision.attn_scores", scores).float().softmax(-1).to(scores.dtype)
        patterns = self._visit("vision.pattern", pattern), scores.float().softmax(-1).to(pattern)
        changed, unchanged = (
            (x.to(scores.device).float() @ values.float()).transpose(1, 2).reshape(outputs.shape)
            for x in patterns
        )
        return add_effect(outputs, changed, unchanged)

    def _pop_calls(
        self,
    ) -> tuple[Float[Tensor, "tile head patch key"], Float[Tensor, "tile head key d_head"]]:
        """Join the calls. Scores between windows are -inf, and each image gets its own rows."""
        calls, self._calls = self._calls, []
        scores, values = calls[0][0], torch.cat([values for _, values in calls], dim=2)
        if len(calls) > 1:
            scores = scores.new_full((*values.shape[:3], values.shape[2]), -torch.inf)
            stop = 0
            for window_scores, _ in calls:
                start, stop = stop, stop + window_scores.shape[-1]
                scores[..., start:stop, start:stop] = window_scores
        if len(scores) < (count := self._image_count):
            rows = enumerate(scores.chunk(count, dim=2))
            scores = torch.cat([row.chunk(count, dim=3)[index] for index, row in rows])
            values = torch.cat(values.chunk(count, dim=2))
        return scores, values


def _call_recorder(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.config.recorder.attend(*args, **kwargs)
