"""The result of `attribute_components`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from interp.attribution.component_groups import Components
from interp.backbones.prompts import Prompt
from interp.engine.requests import Generation
from interp.interventions.base import Intervention
from interp.utils.grouping import group_by

KEY_COLUMNS = ["component", "layer", "index", "hook_name", "sae"]
"""The columns that identify a component."""
_DISPLAYED_ROW_COUNT = 20


@dataclass(frozen=True, eq=False)
class ComponentEffects:
    """The effect of ablating each component on one generated token.

    An effect is the metric with the component ablated, minus the metric. So a component that
    supports the token has a negative effect.

    Attributes:
        table: A row per component, in the order of `sort_by`. `component` is "head", "mlp",
            "latent" or "sae_error"; `index` is the head or the latent, and else 0; `exact_effect`
            is NaN unless the row was verified; `sae` counts the SAEs of `components` from 0. A
            latent that ablation leaves unchanged has no row.
        generation: The generation that holds the token.
        token_index: The token's index in `generation.token_ids`.
        token: The token's text.
        foil: The foil's text, or None.
        metric: The token's logit minus the foil's, or else its log-probability, with no ablation.
        sequence: The positions up to the one that predicts the token.
        position_texts: The text of each of those positions.
    """

    table: pd.DataFrame = field(repr=False)
    generation: Generation = field(repr=False)
    token_index: int
    token: str
    foil: str | None
    metric: float
    sequence: Prompt = field(repr=False)
    position_texts: list[str] = field(repr=False)
    _groups: Sequence[Components] = field(repr=False)
    _position_effects: Sequence[Float[Tensor, "pos component"]] = field(repr=False)

    def get_position_effects(self, row: Any) -> pd.DataFrame:
        """Break one component's estimated effect down by position.

        Args:
            row: A row of `table`, or its label.

        Returns:
            A row per position, with its `role`, `text`, `image_index`, `box`, `activation` and
            `estimated_effect`. The activation is a latent's value, and else the component's norm.

        Raises:
            ValueError: `row` is not one row of `table`.
        """
        if len(locations := self._locate_rows(row)) != 1:
            raise ValueError(f"row must be one row of the table, got {len(locations)} rows.")
        group_index, column = locations[0]
        columns = {
            "role": list(map(str, self.sequence.roles)),
            "text": self.position_texts,
            "image_index": pd.array(self.sequence.image_numbers, "Int64"),
            "box": self.sequence.boxes,
            "activation": self._groups[group_index].get_activation(column).cpu().numpy(),
            "estimated_effect": self._position_effects[group_index][:, column].numpy(),
        }
        return pd.DataFrame(columns).rename_axis("position")

    def get_intervention(self, rows: Any) -> list[Intervention]:
        """Build the edits that ablate one component, or several jointly.

        With the zero baseline these are `Scale`, `Ablate` and `Splice`, which apply to any input.
        An edit that has a value for each position, as for a paired image, fits only this input.

        Args:
            rows: A row of `table`, a label, a list of either, or a selection of the table.

        Returns:
            The edits, for `interventions=` or a condition of `compare`. They do not include the
            generation's own interventions.

        Raises:
            ValueError: `rows` is empty, or is not from `table`.
        """
        if not (locations := self._locate_rows(rows)):
            raise ValueError("rows is empty. Select at least one row of the table.")
        return [
            edit
            for group in group_by(dict.fromkeys(locations), lambda location: location[0])
            for edit in self._groups[group[0][0]].build_ablation([column for _, column in group])
        ]

    def _repr_html_(self) -> str:
        return self.table.head(_DISPLAYED_ROW_COUNT).round(3).to_html(border=0)

    @cached_property
    def _locations(self) -> dict[tuple[Any, ...], tuple[int, int]]:
        """Map each component's key to its group and its column."""
        return {
            (*key, group.site.name, group.site.sae_index): (group_index, column)
            for group_index, group in enumerate(self._groups)
            for column, key in enumerate(group.keys)
        }

    def _locate_rows(self, rows: Any) -> list[tuple[int, int]]:
        """Rows are matched by their values, so a sorted or reindexed table is as good."""
        if isinstance(rows, pd.DataFrame):
            rows = rows.to_dict("records")
        elif hasattr(rows, "_asdict"):
            rows = [rows._asdict()]
        elif hasattr(rows, "keys") or not isinstance(rows, Iterable):
            rows = [rows]
        return list(map(self._locate_row, rows))

    def _locate_row(self, row: Any) -> tuple[int, int]:
        try:
            values = row._asdict() if hasattr(row, "_asdict") else row
            values = values if hasattr(values, "keys") else self.table.loc[row]
            sae_index = None if pd.isna(values["sae"]) else values["sae"]
            key = values["component"], values["index"], values["hook_name"], sae_index
            return self._locations[key]
        except KeyError:
            raise ValueError(
                f"{row!r} is not a row of this table or the label of one. A row needs the columns "
                f"{', '.join(KEY_COLUMNS)}."
            ) from None


def build_component_table(groups: Sequence[Components]) -> pd.DataFrame:
    """Return the `KEY_COLUMNS` of every component of `groups`, in order."""
    records = [
        (kind, group.site.layer, index, group.site.name, group.site.sae_index)
        for group in groups
        for kind, index in group.keys
    ]
    table = pd.DataFrame(records, columns=KEY_COLUMNS)
    return table.astype({"sae": "Int64", "layer": "Int64" if table.layer.hasnans else int})
