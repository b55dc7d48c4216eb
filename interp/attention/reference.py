"""The definition of attention, and the backend for passes with no KV cache."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from interp.attention.metadata import (
    KV_BLOCK_SIZE,
    AttentionMetadata,
    ScoreEdits,
    SpanGroup,
    apply_score_edits,
)
from interp.core.attention_rule import CAUSAL, AttentionRule, apply_softcap
from interp.utils.devices import get_accumulation_dtype

MAX_GATHERED_VALUES = 1 << 26
"""Bounds the dense copy of keys or values that one chunk of spans makes."""


def apply_softmax(
    scores: Float[Tensor, "... key"], sinks: Float[Tensor, "... 1"] | None
) -> Float[Tensor, "... key"]:
    """Return the pattern. A sink is the score of one more key, which has no value or column."""
    if sinks is None:
        return scores.softmax(-1)
    # Padding to a KV block keeps each key in its SIMD lane, whatever the batch's key count.
    padded_sinks = F.pad(sinks.to(scores), (0, KV_BLOCK_SIZE - 1), value=-torch.inf)
    scores = torch.cat([padded_sinks.expand(*scores.shape[:-1], -1), scores], dim=-1)
    return scores.softmax(-1)[..., KV_BLOCK_SIZE:].contiguous()


class LayerAttention:
    """One layer's attention for one packed batch, computed with plain torch operations.

    Subclasses read the keys and values from a KV cache, and may replace `compute_output`.
    """

    def __init__(
        self,
        queries: Float[Tensor, "token head d_head"],
        keys: Float[Tensor, "token kv_head d_head"],
        values: Float[Tensor, "token kv_head d_head"],
        scale: float,
        metadata: AttentionMetadata,
        score_edits: ScoreEdits | None,
        rule: AttentionRule = CAUSAL,
        sinks: Float[Tensor, "head"] | None = None,
    ) -> None:
        self.queries, self.keys, self.values, self.scale = queries, keys, values, scale
        self.metadata = metadata
        self.score_edits, self.sinks = score_edits, sinks
        self.softcap, self.key_range = rule.softcap, metadata.get_key_range(rule)

    def compute_output(self) -> Float[Tensor, "token head d_head"]:
        """Return the heads' outputs."""
        groups = self.metadata.groups
        return torch.cat([self._compute_group_output(group).flatten(0, 1) for group in groups])

    def compute_visibility(self, tokens: slice, key_count: int) -> Bool[Tensor, "token key"]:
        """Return the attention mask of the packed `tokens`."""
        keys = torch.arange(key_count, device=self.queries.device)
        if self.key_range is None:
            return keys <= self.metadata.positions[tokens, None]
        first, last = self.key_range
        return (keys >= first[tokens, None]) & (keys <= last[tokens, None])

    def compute_scores(
        self, group: SpanGroup, start: int = 0
    ) -> Float[Tensor, "span head pos key"]:
        """Return the edited and masked scores of each span's queries from `start` on."""
        queries, positions = (
            group.unpack(x)[:, start:] for x in (self.queries, self.metadata.positions)
        )
        dtype, kv_head_count = self.explicit_dtype, self.keys.shape[1]
        grouped_queries = (queries.to(dtype) * self.scale).unflatten(2, (kv_head_count, -1))
        chunks = [
            torch.einsum("sphgd,shkd->sphgk", grouped_queries[rows], keys.to(dtype))
            for rows, keys in self._iter_dense_chunks(group, is_values=False)
        ]
        scores = apply_softcap(torch.cat(chunks).flatten(2, 3), self.softcap)
        if self.score_edits:
            rules = group.unpack(self.score_edits.rules)[:, start:]
            scores = apply_score_edits(
                scores, positions, rules, self.score_edits.key_flags[group.spans]
            )
        is_visible = self._compute_group_mask(group)[:, :, start:]
        return scores.transpose(1, 2).masked_fill(~is_visible, -torch.inf)

    def compute_pattern(
        self, scores: Float[Tensor, "span head pos key"]
    ) -> Float[Tensor, "span head pos key"]:
        """Return the softmax of `scores`, in at least float32."""
        sinks = None if self.sinks is None else self.sinks[:, None, None]
        return apply_softmax(scores.to(self.explicit_dtype), sinks)

    def apply_pattern(
        self, pattern: Float[Tensor, "span head pos key"], group: SpanGroup
    ) -> Float[Tensor, "span pos head d_head"]:
        """Return the values weighted by `pattern`, in at least float32."""
        dtype = self.explicit_dtype
        grouped_pattern = pattern.to(dtype).unflatten(1, (self.keys.shape[1], -1))
        chunks = [
            torch.einsum("shgpk,shkd->sphgd", grouped_pattern[rows], values.to(dtype))
            for rows, values in self._iter_dense_chunks(group, is_values=True)
        ]
        return torch.cat(chunks).flatten(2, 3)

    def get_dense(
        self, group: SpanGroup, rows: slice, is_values: bool
    ) -> Float[Tensor, "span kv_head key d_head"]:
        """Return the keys or the values of the spans `rows` of `group`."""
        return group.unpack(self.values if is_values else self.keys)[rows].transpose(1, 2)

    @property
    def explicit_dtype(self) -> torch.dtype:
        """The padded key count varies with a KV cache's batch, and must not affect rounding."""
        if self.metadata.block_tables is None:
            return torch.float32
        return get_accumulation_dtype(self.queries)

    def _iter_dense_chunks(
        self, group: SpanGroup, is_values: bool
    ) -> Iterator[tuple[slice, Tensor]]:
        chunk_size = max(1, MAX_GATHERED_VALUES // (group.key_count * self.keys[0].numel()))
        for start in range(0, group.span_count, chunk_size):
            rows = slice(start, start + chunk_size)
            yield rows, self.get_dense(group, rows, is_values)

    def _compute_group_mask(self, group: SpanGroup) -> Bool[Tensor, "span 1 pos key"]:
        is_visible = self.compute_visibility(group.tokens, group.key_count)
        return is_visible.unflatten(0, (group.span_count, 1, -1))

    def _compute_group_output(self, group: SpanGroup) -> Float[Tensor, "span pos head d_head"]:
        if self.softcap is not None or self.sinks is not None:  # SDPA supports neither.
            pattern = self.compute_pattern(self.compute_scores(group))
            return self.apply_pattern(pattern, group).to(self.queries.dtype)
        outputs, start = self._compute_fused_output(group), 0
        if self.score_edits is None:
            return outputs
        rules = group.unpack(self.score_edits.rules)
        is_edited = torch.cat([rules[..., :2], rules[..., 3:]], -1).flatten(3).any(-1, keepdim=True)
        if is_edited.is_cpu:  # Skip the queries before the first edited one; a GPU would wait.
            edited_offsets = is_edited.any(dim=(0, 2, 3)).nonzero()
            if not len(edited_offsets):
                return outputs
            start = int(edited_offsets[0])
        edited = self.apply_pattern(self.compute_pattern(self.compute_scores(group, start)), group)
        edited = torch.where(is_edited[:, start:], edited.to(outputs.dtype), outputs[:, start:])
        return torch.cat([outputs[:, :start], edited], dim=1)

    def _compute_fused_output(self, group: SpanGroup) -> Float[Tensor, "span pos head d_head"]:
        queries = group.unpack(self.queries).transpose(1, 2)
        dtype = queries.dtype if self.metadata.block_tables is None else self.explicit_dtype
        mask = None
        if self.key_range or queries.shape[2] != group.key_count:
            mask = self._compute_group_mask(group)
        chunks = [
            F.scaled_dot_product_attention(
                queries[rows].to(dtype),
                keys.to(dtype),
                self.get_dense(group, rows, is_values=True).to(dtype),
                None if mask is None else mask[rows],
                is_causal=mask is None,
                scale=self.scale,
                enable_gqa=queries.shape[1] > keys.shape[1],
            )
            for rows, keys in self._iter_dense_chunks(group, is_values=False)
        ]
        return torch.cat(chunks).transpose(1, 2).to(queries.dtype)
