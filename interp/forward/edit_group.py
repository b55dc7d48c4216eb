"""Edits at one site that run as a single call, with their parameters in tables."""

from collections.abc import Hashable
from copy import copy, deepcopy
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.interventions.base import Intervention, call_apply
from interp.interventions.condition import SiteEdit


class EditGroup:
    """Each edit has one or more rows in the tables. Row 0 leaves a token unchanged."""

    def __init__(self, first: SiteEdit) -> None:
        self.site, self.order, self.edit = first.site, first.order, first.edit
        self.source = first.source
        self.is_attention = first.key_bit is not None
        self._rows: dict[Hashable, range] = {}
        self._row_count = 1
        self._columns: dict[str, list[Tensor]] = {}

    @staticmethod
    def get_key(item: SiteEdit) -> tuple[Any, ...]:
        """Return a key that is equal for two edits that one call can compute."""
        edit = item.edit
        if item.key_bit is not None:
            return item.site, item.order
        shapes = tuple(rows.shape[1:] for rows in edit.get_parameters(item.site.shape).values())
        return item.site, item.order, edit.get_batch_key(), shapes

    def add(self, item: SiteEdit) -> range:
        """Return the rows of an edit: one, or one for each position that it selects."""
        key = item.edit, item.key_bit
        if key not in self._rows:
            columns = self._build_columns(item)
            row_count = max(map(len, columns.values()))
            for name, rows in columns.items():
                # The first edit also fills row 0, whose parameters only need to be valid.
                column = self._columns.setdefault(name, [rows[:1]])
                column.append(rows.expand(row_count, *rows.shape[1:]))
            self._rows[key] = range(self._row_count, self._row_count + row_count)
            self._row_count += row_count
        return self._rows[key]

    def load(self, device: torch.device, sae_copies: dict[int, nn.Module]) -> None:
        """Build the tables on `device`, after the last call of `add`."""
        tables = {name: torch.cat(column) for name, column in self._columns.items()}
        self._columns.clear()
        self._selections = tables.pop("selection")
        self._selections[0] = 0
        self.has_mean_gain = self.is_attention and bool(self._selections[..., 3].any())
        self._selections = self._selections.to(device)
        self._tables = {
            name: (table[:1] if (table == table[0]).all() else table).to(device)
            for name, table in tables.items()
        }
        self._edit_on_device = _move_to_device(self.edit, device, sae_copies)

    def get_attention_rules(self, rows: Int[Tensor, "token"]) -> Float[Tensor, "token head 4"]:
        return self._selections[rows]

    def compute(
        self,
        activation: Float[Tensor, "token ..."],
        rows: Int[Tensor, "token"],
        source: Float[Tensor, "token ..."] | None = None,
    ) -> Float[Tensor, "token ..."]:
        """Return `activation` with each token edited by its row. All edits run through here.

        `source` is the same tokens' activation at `self.source`, if the edits read one.
        """
        input_shape, parameters = self.edit.get_input_shape(self.site.shape), {}
        for name, table in self._tables.items():
            values = table if len(table) == 1 else table[rows]
            padding = [1] * (len(input_shape) + 1 - table.ndim)
            parameters[name] = values.view(len(values), *padding, *table.shape[1:])
        if source is not None:
            parameters["source"] = source.flatten(1).float()
        edit = self._edit_on_device.bind_parameters(parameters)
        inputs = activation.to(torch.float32, copy=True).reshape(len(rows), *input_shape)
        outputs = call_apply(edit, inputs).to(activation.dtype).reshape(activation.shape)
        return torch.where(self._selections[rows], outputs, activation)

    def _build_columns(self, item: SiteEdit) -> dict[str, Tensor]:
        edit, shape = item.edit, item.site.shape
        if item.key_bit is not None:
            return {"selection": edit.build_rule(shape[0], item.key_bit)[None]}
        unit_mask = torch.full((shape[0],), edit.units is None)
        unit_mask[list(edit.units or ())] = True
        selection = unit_mask.view(1, -1, *[1] * (len(shape) - 1))
        return {"selection": selection, **edit.get_parameters(shape)}


def _move_to_device(value: Any, device: torch.device, sae_copies: dict[int, nn.Module]) -> Any:
    """Return a copy of an edit, or of one of its fields, whose tensors are on `device`."""
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, nn.Module) and next(value.parameters()).device != device:
        if id(value) not in sae_copies:
            sae_copies[id(value)] = deepcopy(value).to(device)
        return sae_copies[id(value)]
    if type(value) is tuple:
        return tuple(_move_to_device(item, device, sae_copies) for item in value)
    if isinstance(value, Intervention):
        moved = copy(value)
        vars(moved).update(
            {k: _move_to_device(v, device, sae_copies) for k, v in vars(moved).items()}
        )
        return moved
    return value
