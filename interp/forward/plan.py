"""The edits of all the conditions of a run, and which of them apply to each token."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import nn

from interp.forward.edit_group import EditGroup
from interp.forward.span import Span
from interp.interventions.condition import Condition, SiteEdit
from interp.interventions.token_selector import TokenSelector

RowsByGroup = dict[int, Int[np.ndarray, "token"]]
"""For each group, each token's row in the group's tables. Row 0 leaves the token unchanged."""


class PlannedEdit(NamedTuple):
    item: SiteEdit
    group_index: int
    rows: range


class _GeneratedEdits(NamedTuple):
    """A condition's edits of generated tokens."""

    uniform: Int[np.ndarray, "2 edit"]
    """The group and the row of each edit that applies to all of them."""
    selective: dict[TokenSelector, list[PlannedEdit]]


class InterventionPlan:
    """Groups the edits of `conditions`, and loads their parameters onto `device`."""

    def __init__(self, conditions: Iterable[Condition], device: torch.device) -> None:
        conditions = list(dict.fromkeys(conditions))
        if edits := [edit for condition in conditions for edit in condition.calibrated_edits]:
            raise ValueError(
                f"{edits[0]!r} must be calibrated on each example, which this function does not "
                "do. Use generate, capture or a forward pass."
            )
        self.groups: list[EditGroup] = []
        self._group_indices: dict[Hashable, int] = {}
        self._planned_by_identity: dict[Hashable, PlannedEdit] = {}
        self._edits = {
            condition: list(map(self._plan_edit, condition.site_edits)) for condition in conditions
        }
        sae_copies: dict[int, nn.Module] = {}
        for group in self.groups:
            group.load(device, sae_copies)
        self._generated_edits = {key: _split_generated(edits) for key, edits in self._edits.items()}
        generated = [x for edits in self._edits.values() for x in edits if _edits_generated(x)]
        self.generated_group_indices = sorted({edit.group_index for edit in generated})
        """The groups that a decode step can need."""
        selectors = [edit.item.selector for edit in generated]
        selectors += [keys for condition in self._edits for keys in condition.key_selectors]
        self.reads_token_ids = any(selector.reads_token_ids for selector in selectors)
        """Whether the host must know a generated token to select the edits for it."""

    def get_edits(self, condition: Condition, site_name: str) -> list[PlannedEdit]:
        return [edit for edit in self._edits[condition] if edit.item.site.name == site_name]

    def compute_signature(self, span: Span) -> dict[int, Hashable]:
        """Return the edits of `span` by decoder stage. Equal signatures give equal activations."""
        signature: dict[int, tuple[Hashable, ...]] = defaultdict(tuple)
        key_masks = [span.select_keys(keys).tobytes() for keys in span.condition.key_selectors]
        for item, group_index, rows in self._edits[span.condition]:
            if item.site.component == "decoder" and (mask := span.select(item.selector)).any():
                key_mask = None if item.key_bit is None else key_masks[item.key_bit]
                signature[item.site.stage] += ((group_index, rows, mask.tobytes(), key_mask),)
        return dict(signature)

    def select_rows(self, spans: Sequence[Span], stages: range) -> RowsByGroup:
        """Return the rows of the groups within `stages` that select a token of `spans`."""
        token_count, offset = sum(span.length for span in spans), 0
        selected: RowsByGroup = defaultdict(lambda: np.zeros(token_count, np.int64))
        for span in spans:
            for item, group_index, rows in self._edits[span.condition]:
                is_in_range = item.site.component != "vision" and item.site.stage in stages
                if is_in_range and (mask := span.select(item.selector)).any():
                    indices = offset + np.flatnonzero(mask)
                    selected[group_index][indices] = _assign_rows(span, item, rows)
            offset += span.length
        return dict(selected)

    def select_decode_rows(self, spans: Sequence[Span]) -> RowsByGroup:
        """`select_rows` for spans of one generated token, with no Python loop over their edits."""
        if not self.generated_group_indices:
            return {}
        edits = [self._generated_edits[span.condition] for span in spans]
        entries = [edit.uniform for edit in edits]
        token_indices = [np.repeat(np.arange(len(spans)), [entry.shape[1] for entry in entries])]
        for index, (span, edit) in enumerate(zip(spans, edits, strict=True)):
            for selector, planned in edit.selective.items():
                if span.select(selector)[0]:
                    pairs = [
                        (x.group_index, _assign_rows(span, x.item, x.rows)[0]) for x in planned
                    ]
                    entries.append(np.array(pairs).T)
                    token_indices.append(np.full(len(pairs), index))
        group_indices, rows = np.concatenate(entries, axis=1)
        present, inverse = np.unique(group_indices, return_inverse=True)
        table = np.zeros((len(present), len(spans)), np.int64)
        table[inverse, np.concatenate(token_indices)] = rows
        return dict(zip(present.tolist(), table, strict=True))

    def _plan_edit(self, item: SiteEdit) -> PlannedEdit:
        identity = item.site, item.order, item.edit, item.key_bit
        if identity not in self._planned_by_identity:
            index = self._group_indices.setdefault(EditGroup.get_key(item), len(self.groups))
            if index == len(self.groups):
                self.groups.append(EditGroup(item))
            self._planned_by_identity[identity] = PlannedEdit(
                item, index, self.groups[index].add(item)
            )
        return self._planned_by_identity[identity]


def build_key_flags(spans: Sequence[Span], shape: tuple[int, int]) -> Int[np.ndarray, "span key"]:
    """Set bit i of a key's flag if key selector i of the span's condition selects it."""
    flags = np.zeros(shape, np.int32)
    for span, span_flags in zip(spans, flags, strict=False):
        for bit, selector in enumerate(span.condition.key_selectors):
            span_flags[: span.stop] |= span.select_keys(selector).astype(np.int32) << bit
    return flags


def _assign_rows(span: Span, item: SiteEdit, rows: range) -> Sequence[int]:
    """Return the one row of an edit, or the row of each selected token of `span`."""
    if len(rows) == 1:
        return rows
    positions = item.selector.list_positions(span.prompt, span.stop)
    pairs = sorted((position, index) for index, position in enumerate(positions))
    # A child request's prompt may have more selected positions than the value has rows.
    return [rows[min(index, len(rows) - 1)] for x, index in pairs if span.start <= x < span.stop]


def _edits_generated(edit: PlannedEdit) -> bool:
    return edit.item.site.component != "vision" and edit.item.selector.selects_any_generated


def _split_generated(edits: list[PlannedEdit]) -> _GeneratedEdits:
    uniform, selective = [], defaultdict(list)
    for edit in filter(_edits_generated, edits):
        if edit.item.selector.selects_all_generated and len(edit.rows) == 1:
            uniform.append((edit.group_index, edit.rows[0]))
        else:
            selective[edit.item.selector].append(edit)
    return _GeneratedEdits(np.array(uniform, np.int64).reshape(-1, 2).T, selective)
