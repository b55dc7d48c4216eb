"""What an attention backend needs to know about a packed batch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.core.attention_rule import AttentionRule, KeyRange

KV_BLOCK_SIZE = 64


class SpanGroup(NamedTuple):
    """Adjacent spans of one length, whose packed tokens can be viewed as [span, pos, ...]."""

    spans: slice
    tokens: slice
    key_count: int

    @property
    def span_count(self) -> int:
        return self.spans.stop - self.spans.start

    def unpack(self, packed: Float[Tensor, "token ..."]) -> Float[Tensor, "span pos ..."]:
        """Return this group's tokens, with an axis for the spans."""
        return packed[self.tokens].unflatten(0, (self.span_count, -1))


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """The layout of a packed batch. A span is a run of consecutive positions of one sequence."""

    positions: Int[Tensor, "token"]
    span_indices: Int[Tensor, "token"]
    block_tables: Int[Tensor, "span layer kv_block"] | None
    """None in a pass with no KV cache, whose spans all start at position 0."""
    span_lengths: list[int]
    span_stops: list[int]
    """Each span's last position plus 1. A CUDA graph passes an upper bound."""
    is_generated: bool
    """Whether the tokens are generated ones. Backends round prompt and generated tokens
    differently, so the choice follows the token and never the size of the batch."""
    bidirectional: KeyRange | None = None
    """Each token's bidirectional range, or else its position. None if no token is in one."""
    _key_ranges: dict[AttentionRule, KeyRange] = field(default_factory=dict, init=False)

    def get_key_range(self, rule: AttentionRule) -> KeyRange | None:
        """Return the keys that each token sees under `rule`, or None if that is causal here."""
        is_windowed = rule.window is not None and rule.window < max(self.span_stops)
        if not (is_windowed or (rule.is_bidirectional and self.bidirectional)):
            return None
        if rule not in self._key_ranges:
            self._key_ranges[rule] = rule.compute_key_range(self.positions, self.bidirectional)
        return self._key_ranges[rule]

    @cached_property
    def token_offsets(self) -> list[int]:
        """The index of each span's first token, followed by the token count."""
        return [0, *accumulate(self.span_lengths)]

    @cached_property
    def write_slots(self) -> tuple[tuple[Int[Tensor, "token"], ...], Int[Tensor, "token"]]:
        """Each token's KV block in every layer, and its offset in that block."""
        assert self.block_tables is not None
        kv_blocks = self.block_tables[self.span_indices, :, self.positions // KV_BLOCK_SIZE]
        return kv_blocks.long().unbind(1), self.positions % KV_BLOCK_SIZE

    def get_group(self, first_span: int, span_count: int = 1) -> SpanGroup:
        spans = slice(first_span, first_span + span_count)
        tokens = slice(self.token_offsets[spans.start], self.token_offsets[spans.stop])
        return SpanGroup(spans, tokens, max(self.span_stops[spans]))

    def iter_spans(self) -> Iterator[SpanGroup]:
        return map(self.get_group, range(len(self.span_lengths)))

    @cached_property
    def groups(self) -> list[SpanGroup]:
        """One group for a decode step or a uniform forward pass, and otherwise one per span."""
        is_prefill = self.block_tables is not None and not self.is_generated
        if is_prefill or len(set(self.span_lengths)) > 1:
            return list(self.iter_spans())
        return [self.get_group(0, len(self.span_lengths))]


class ScoreEdits(NamedTuple):
    """The `AttentionEdit`s of one layer."""

    rules: Float[Tensor, "token head rule column"]
    """The bias, the gain, a bit index, and the mean gain if the layer has any. A rule applies to
    the keys whose flag has that bit."""
    key_flags: Int[Tensor, "span key"]


def apply_score_edits(
    scores: Float[Tensor, "span pos head key"],
    positions: Int[Tensor, "span pos"],
    rules: Float[Tensor, "span pos head rule column"],
    key_flags: Int[Tensor, "span key"],
) -> Float[Tensor, "span pos head key"]:
    """Apply the fields of `ScoreEdits` to the finite `scores` of the queries at `positions`."""
    flags = key_flags[:, None, None, : scores.shape[-1]]
    is_self = torch.arange(scores.shape[-1], device=scores.device) == positions[..., None, None]
    is_hidden = torch.zeros_like(is_self)
    mean_magnitudes = scores.abs().mean(2, keepdim=True) if rules.shape[-1] > 3 else None
    for rule in rules.unbind(3):
        bias, gain, bit, *mean_gain = rule.split(1, dim=-1)
        is_selected, is_knockout = (flags >> bit.int()) & 1 > 0, bias.isneginf()
        is_hidden = is_hidden | (is_selected & is_knockout & ~is_self)
        edited = scores + bias + gain * scores.abs()
        if mean_gain:
            edited = edited + mean_gain[0] * mean_magnitudes
        scores = torch.where(is_selected & ~is_knockout, edited, scores)
    return scores.masked_fill(is_hidden, -torch.inf)
