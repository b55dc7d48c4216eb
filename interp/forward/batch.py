"""The inputs of one pass over packed tokens: built on the host, then uploaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from interp.attention.metadata import KV_BLOCK_SIZE, AttentionMetadata
from interp.core.attention_rule import KeyRange
from interp.forward.plan import InterventionPlan, RowsByGroup, build_key_flags
from interp.forward.span import Span
from interp.utils.devices import upload


@dataclass(frozen=True, eq=False)
class ForwardBatch:
    """Prefill, decode steps and plain forward passes all use this type."""

    spans: Sequence[Span]
    position_ids: Int[Tensor, "axis token"]
    attention: AttentionMetadata
    edit_indices: Mapping[int, Int[Tensor, "2 entry"]]
    """For each edit group, the tokens that it selects and their rows in its tables."""
    key_flags: Int[Tensor, "span key"] | None


@dataclass(frozen=True)
class BatchPadding:
    """Fixed sizes for a decode step, so that a CUDA graph can replay it with other contents."""

    token_count: int
    tokens_per_group: int


class HostBatch:
    """The arrays of a `ForwardBatch`.

    Args:
        spans: The spans, in packed order.
        plan: The run's edits.
        rows: The edits' rows for these spans, from `plan`.
        block_tables: Each span's KV blocks, or None for a pass with no KV cache.
        is_generated: Whether the spans hold generated tokens alone.
        padding: The sizes for a CUDA graph. `block_tables` must then be padded already.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        plan: InterventionPlan,
        rows: RowsByGroup,
        block_tables: Int[np.ndarray, "span layer kv_block"] | None = None,
        is_generated: bool = False,
        padding: BatchPadding | None = None,
    ) -> None:
        self._spans, self._is_generated = spans, is_generated
        self._stops = [span.stop for span in spans]
        self._lengths = [span.length for span in spans]
        tokens = _build_token_array(spans, self._lengths, is_generated)
        key_count = -(-max(self._stops) // KV_BLOCK_SIZE) * KV_BLOCK_SIZE
        if padding:
            assert block_tables is not None
            key_count, no_rows = block_tables.shape[2] * KV_BLOCK_SIZE, np.zeros(0, np.int64)
            self._lengths, self._stops = (
                [1] * padding.token_count,
                [key_count] * padding.token_count,
            )
            tokens = _pad(tokens, padding.token_count)
            tokens[0] = np.arange(padding.token_count)
            rows = {index: rows.get(index, no_rows) for index in plan.generated_group_indices}
        entries = {
            index: _pad(np.stack([np.arange(len(group_rows)), group_rows]), tokens.shape[1])
            if plan.groups[index].is_attention
            else _list_edited_tokens(group_rows, padding)
            for index, group_rows in rows.items()
        }
        self._entry_counts = {index: entry.shape[1] for index, entry in entries.items()}
        self.arrays: dict[str, np.ndarray] = {"tokens": tokens}
        if entries:
            self.arrays["edit_indices"] = np.concatenate(list(entries.values()), axis=1)
        if block_tables is not None:
            self.arrays["block_tables"] = block_tables
        # The batch for the last position's logits alone has no attention.
        has_attention = block_tables is not None or not any(span.start for span in spans)
        if has_attention and not is_generated and any(x.prompt.bidirectional_ranges for x in spans):
            self.arrays["bidirectional"] = np.hstack([*map(_build_bidirectional_bounds, spans)])
        if any(plan.groups[index].is_attention for index in rows):
            self.arrays["key_flags"] = build_key_flags(spans, (len(self._lengths), key_count))

    def upload(self, device: torch.device) -> dict[str, Tensor]:
        return {name: upload(array, device) for name, array in self.arrays.items()}

    def build(self, tensors: Mapping[str, Tensor]) -> ForwardBatch:
        """Return the batch whose tensors are views of `tensors`, the uploaded arrays."""
        tokens, entry_counts = tensors["tokens"], self._entry_counts
        attention = AttentionMetadata(
            positions=tokens[1],
            span_indices=tokens[0],
            block_tables=tensors.get("block_tables"),
            span_lengths=self._lengths,
            span_stops=self._stops,
            is_generated=self._is_generated,
            bidirectional=KeyRange(*tensors["bidirectional"])
            if "bidirectional" in tensors
            else None,
        )
        entries = tensors["edit_indices"].split([*entry_counts.values()], 1) if entry_counts else ()
        edit_indices = dict(zip(entry_counts, entries, strict=True))
        return ForwardBatch(
            self._spans, tokens[2:], attention, edit_indices, tensors.get("key_flags")
        )


def _build_token_array(
    spans: Sequence[Span], lengths: list[int], is_generated: bool
) -> Int[np.ndarray, "field token"]:
    """Return each token's span index, its position, and its rotary position id on each axis."""
    span_indices = np.repeat(np.arange(len(spans)), lengths)
    offsets = np.array([span.stop for span in spans]) - np.cumsum(lengths)
    positions = np.arange(len(span_indices)) + offsets[span_indices]
    if is_generated:
        rope_deltas = np.array([span.prompt.rope_delta for span in spans])
        position_ids = (positions + rope_deltas[span_indices])[None]
    else:
        parts = [span.prompt.get_position_ids(span.start, span.stop) for span in spans]
        position_ids = np.concatenate(parts, axis=1)
    return np.vstack([span_indices, positions, position_ids])


def _build_bidirectional_bounds(span: Span) -> Int[np.ndarray, "2 pos"]:
    """Return the first and last position of each token's bidirectional range, or its own."""
    if any(span.prompt.clip_prefix_length(x) != x for x in (span.start, span.stop)):
        raise ValueError(
            f"Positions {span.start} to {span.stop} cannot run alone: this model attends in both "
            f"directions within {span.prompt.bidirectional_ranges}."
        )
    bounds = np.tile(np.arange(span.start, span.stop), (2, 1))
    for positions in span.prompt.bidirectional_ranges:
        if span.start <= positions.start < span.stop:
            columns = slice(positions.start - span.start, positions.stop - span.start)
            bounds[:, columns] = [[positions[0]], [positions[-1]]]
    return bounds


def _list_edited_tokens(
    rows: Int[np.ndarray, "token"], padding: BatchPadding | None
) -> Int[np.ndarray, "2 entry"]:
    """Padding repeats the first entry, or else applies row 0 to token 0. Both change nothing."""
    indices = np.flatnonzero(rows)
    entries = np.stack([indices, rows[indices]])
    if padding is None:
        return entries
    padded = _pad(entries, padding.tokens_per_group)
    if len(indices):
        padded[:, len(indices) :] = entries[:, :1]
    return padded


def _pad(array: Int[np.ndarray, "field _"], width: int) -> Int[np.ndarray, "field width"]:
    padded = np.zeros((len(array), width), np.int64)
    padded[:, : array.shape[1]] = array
    return padded
