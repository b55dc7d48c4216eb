"""What happens at the hook sites of one pass."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.attention.metadata import ScoreEdits, SpanGroup
from interp.attention.paged import KVCache
from interp.attention.reference import LayerAttention
from interp.backbones.norms import get_norm_epsilon, get_norm_formula, get_norm_gain
from interp.backbones.weights import get_parameter
from interp.core.attention_rule import AttentionRule
from interp.core.hook_sites import get_block_site_names
from interp.forward.batch import ForwardBatch
from interp.forward.observer import HookView, SiteObserver
from interp.forward.plan import InterventionPlan
from interp.utils.devices import get_accumulation_dtype


class ForwardContext:
    """Applies the edits, hooks and captures for `batch`, and computes its attention.

    Args:
        batch: The packed tokens.
        plan: The edits.
        observer: The hooks and captures.
        kv_cache: The cache that `batch` has block tables for, if any.
        enter_invariant_mode: Returns the context in which edits run.
    """

    def __init__(
        self,
        batch: ForwardBatch,
        plan: InterventionPlan,
        observer: SiteObserver,
        kv_cache: KVCache | None = None,
        enter_invariant_mode: Callable[[], AbstractContextManager] = nullcontext,
    ) -> None:
        self.batch = batch
        self._observer, self._kv_cache = observer, kv_cache
        self._enter_invariant_mode = enter_invariant_mode
        self._device = batch.position_ids.device
        self._edits_by_site: dict[str, list[tuple[Any, Tensor]]] = defaultdict(list)
        self._readers_by_site: dict[str, list[tuple[Any, Tensor]]] = defaultdict(list)
        self._sources: dict[Any, Tensor] = {}
        for index in sorted(batch.edit_indices, key=lambda index: plan.groups[index].order):
            group = plan.groups[index]
            self._edits_by_site[group.site.name].append((group, batch.edit_indices[index]))
            if group.source:
                self._readers_by_site[group.source.name].append((group, batch.edit_indices[index]))
        self._hook_names = observer.get_hook_names({span.condition for span in batch.spans})
        self._observed_names = self._hook_names | observer.capture_names
        self.active_names = self._observed_names | {*self._edits_by_site, *self._readers_by_site}
        """The sites at which anything happens. A block may fuse operations across the others."""

    def visit(
        self, name: str, activation: Float[Tensor, "token ..."]
    ) -> Float[Tensor, "token ..."]:
        """Return the activation at site `name` after its edits and hooks."""
        if name not in self.active_names:
            return activation
        device, activation = activation.device, activation.to(self._device)
        for group, (tokens, rows) in self._edits_by_site.get(name, ()):
            with self._enter_invariant_mode():
                source = self._sources.pop(group) if group.source else None
                edited = group.compute(activation.index_select(0, tokens), rows, source)
            activation = activation.index_copy(0, tokens, edited)
        if name in self._observed_names:
            groups = self.batch.attention.groups
            observed = [self._observe(name, group.unpack(activation), group) for group in groups]
            if name in self._hook_names:
                activation = torch.cat([part.flatten(0, 1) for part in observed])
        for group, (tokens, _) in self._readers_by_site.get(name, ()):
            self._sources[group] = activation.index_select(0, tokens)
        return activation.to(device)

    def visit_norm(
        self,
        names: tuple[str, str],
        norm: Any,
        inputs: Float[Tensor, "token d_model"],
        outputs: Float[Tensor, "token d_model"],
    ) -> Float[Tensor, "token d_model"]:
        """Return a norm's `outputs` after the sites `names`: its scale and its normalized input."""
        if self.active_names.isdisjoint(names):
            return outputs
        is_centered = get_norm_formula(norm).is_centered
        inputs = inputs.to(outputs.device, get_accumulation_dtype(inputs))
        inputs = inputs - inputs.mean(-1, keepdim=True) if is_centered else inputs
        epsilon = get_norm_epsilon(norm)
        scale = (inputs.square().mean(-1, keepdim=True) + epsilon).sqrt().float()
        normalized = (inputs / self.visit(names[0], scale)).to(outputs.dtype)
        gain, unchanged = get_norm_gain(norm), (inputs / scale).to(outputs.dtype)
        return add_effect(outputs, self.visit(names[1], normalized) * gain, unchanged * gain)

    def visit_head_results(
        self,
        name: str,
        projection: nn.Module,
        heads: Float[Tensor, "token head d_head"],
        outputs: Float[Tensor, "token d_model"],
        multiplier: float = 1.0,
    ) -> Float[Tensor, "token d_model"]:
        """Return the output projection's `outputs` after the site `name`: each head's term.

        The terms include `multiplier`, which the block applies to `outputs` later.
        """
        if name not in self.active_names:
            return outputs
        dtype = get_accumulation_dtype(heads)
        weight = get_parameter(projection, "weight").to(outputs.device, dtype)
        weight = weight.T.unflatten(0, heads.shape[1:])
        results = torch.einsum("thd,hdm->thm", heads.to(weight) * multiplier, weight).to(
            outputs.dtype
        )
        changed = self.visit(name, results)
        if name not in self._hook_names:
            return outputs
        return add_effect(
            outputs, *(x.sum(1, dtype=dtype) / multiplier for x in (changed, results))
        )

    def attend(
        self,
        layer: int,
        queries: Float[Tensor, "token head d_head"],
        keys: Float[Tensor, "token kv_head d_head"],
        values: Float[Tensor, "token kv_head d_head"],
        scale: float,
        rule: AttentionRule,
        sinks: Float[Tensor, "head"] | None = None,
    ) -> Float[Tensor, "token head d_head"]:
        """Return the heads' outputs, after any edits and hooks on the scores or the pattern."""
        names = get_block_site_names(layer)
        score_edits = None
        if edits := self._edits_by_site.get(names["attn_scores"]):
            assert self.batch.key_flags is not None
            width = 3 + any(group.has_mean_gain for group, _ in edits)
            rules = [group.get_attention_rules(rows)[..., :width] for group, (_, rows) in edits]
            score_edits = ScoreEdits(torch.stack(rules, dim=2), self.batch.key_flags)
        heads = [tensor.to(self._device, values.dtype) for tensor in (queries, keys, values)]
        build: Callable[..., LayerAttention] = LayerAttention
        if self._kv_cache:
            heads = self._kv_cache.pad_heads(*heads)
            build = partial(self._kv_cache.build_attention, layer)
        attention = build(*heads, scale, self.batch.attention, score_edits, rule, sinks)
        outputs, site_names = attention.compute_output(), (names["attn_scores"], names["pattern"])
        if not self._observed_names.isdisjoint(site_names):
            parts = [
                self._observe_pattern(attention, site_names, group, group.unpack(outputs))
                for group in self.batch.attention.groups
            ]
            outputs = torch.cat([part.flatten(0, 1) for part in parts])
        if outputs.shape[2] != values.shape[2]:
            outputs = outputs[..., : values.shape[2]]
        return outputs.to(queries.device)

    def _observe(self, name: str, activation: Tensor, group: SpanGroup) -> Tensor:
        spans = self.batch.spans[group.spans]
        view = HookView(spans, group.key_count, self._device)
        conditions = [span.condition for span in spans] if name in self._hook_names else []
        return self._observer.observe(name, activation, conditions, view)

    def _observe_pattern(
        self,
        attention: LayerAttention,
        names: tuple[str, str],
        group: SpanGroup,
        outputs: Float[Tensor, "span pos head d_head"],
    ) -> Float[Tensor, "span pos head d_head"]:
        """Materialize the group's scores and pattern, and add the hooks' effect to `outputs`."""
        conditions = {span.condition for span in self.batch.spans[group.spans]}
        is_hooked = not self._observer.get_hook_names(conditions).isdisjoint(names)
        if not is_hooked and self._observer.capture_names.isdisjoint(names):
            return outputs
        scores = attention.compute_scores(group).to(outputs.dtype)
        hooked_scores = self._observe(names[0], scores, group)
        pattern = _compute_pattern(hooked_scores, attention)
        if is_hooked and pattern[..., 0].isnan().any():  # A softmax spreads NaN along its row.
            raise FloatingPointError(
                f"The pattern from {names[0]} holds NaN. Leave each position at least one key, and "
                "check for overflow in 16 bits."
            )
        unchanged = pattern if hooked_scores is scores else _compute_pattern(scores, attention)
        pattern = self._observe(names[1], pattern, group)
        if not is_hooked:
            return outputs
        return add_effect(
            outputs, *(attention.apply_pattern(x, group) for x in (pattern, unchanged))
        )


def _compute_pattern(
    scores: Float[Tensor, "span head pos key"], attention: LayerAttention
) -> Tensor:
    return attention.compute_pattern(scores).to(scores.dtype)


def add_effect(outputs: Tensor, changed: Tensor, unchanged: Tensor) -> Tensor:
    """Return `outputs` plus a hook's effect on a second computation of them.

    A fused operation hides its intermediate values, so they are recomputed, with other rounding.
    Adding only the difference keeps that rounding out of the result: a hook that changes nothing
    changes no bit. Gradients flow through `changed`.
    """
    dtype = torch.promote_types(changed.dtype, torch.float32)
    effect = changed.to(dtype) - unchanged.detach().to(dtype)
    return (outputs.detach() + effect).to(outputs.dtype)
