"""The cells of a report's table, and the explanation of each column and flag."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from interp.experiments.flags import FLAG_DESCRIPTIONS
from interp.experiments.result import BASELINE
from interp.experiments.score_format import ScoreFormat
from interp.metrics.base import Score

_MAX_SHORT_TABLE_ROWS = 12
_DIRECTIONS = {True: " Higher is better.", False: " Lower is better.", None: ""}
_CHANGE_DESCRIPTION = (
    "The difference from the baseline on the same examples. Its interval is corrected for the "
    "number of conditions, and the change is bold if the interval excludes 0."
)


def build_table_section(
    table: pd.DataFrame, scores: Mapping[str, Score], conditions: Sequence[str]
) -> dict[str, Any]:
    """Return the template's values for the table.

    Args:
        table: The result's table.
        scores: The scores to show. The first also has its change from the baseline.
        conditions: The conditions by relevance, which is the order of a long table's rows.
    """
    if is_long := len(table) > _MAX_SHORT_TABLE_ROWS:
        ranks = {name: rank for rank, name in enumerate([BASELINE, *conditions])}
        table = table.sort_values("condition", key=lambda names: names.map(ranks), kind="stable")
    records: list[dict[Any, Any]] = table.to_dict("records")
    columns: list[dict[str, Any]] = []

    def add_column(label: str, unit: str, description: str, cells: list[dict[str, Any]]) -> None:
        columns.append({"label": label, "unit": unit, "description": description, "cells": cells})

    if "subset" in table and "edition" in table:
        columns.append(build_text_column("Subset", "POPE's set of questions.", table["subset"]))
    for index, (column, score) in enumerate(scores.items()):
        formatter = ScoreFormat(table, column, score)
        description = score.description + _DIRECTIONS[score.higher_is_better]
        cells = [_build_score_cell(row, formatter, is_change=False) for row in records]
        add_column(score.label, score.unit, description, cells)
        is_tested = column == next(iter(scores.values())).tested_by
        if (index == 0 or is_tested) and f"{column}_change" in table:
            cells = [_build_score_cell(row, formatter, is_change=True) for row in records]
            add_column(f"{score.label} change", score.change_unit, _CHANGE_DESCRIPTION, cells)
        if f"{column}_n" in table:
            label, description = f"{score.label} examples", "The examples that are not skipped."
            columns.append(build_text_column(label, description, table[f"{column}_n"]))
    flags = {flag for text in table["flag"] for flag in text.split(", ")}
    if any(flags):
        description = "Why the condition cannot be reported as the best."
        columns.append(build_text_column("Flag", description, table["flag"]))
    return {
        "columns": columns,
        "is_long": is_long,
        "conditions": table["condition"].tolist(),
        "flags": {flag: text for flag, text in FLAG_DESCRIPTIONS.items() if flag in flags},
    }


def build_text_column(label: str, description: str, values: Iterable[Any]) -> dict[str, Any]:
    """Return the template's values for a column with no intervals."""
    cells = [{"text": value, "value": None, "limits": "", "is_bold": False} for value in values]
    return {"label": label, "unit": "", "description": description, "cells": cells}


def _build_score_cell(
    row: Mapping[str, Any], formatter: ScoreFormat, is_change: bool
) -> dict[str, Any]:
    name = formatter.column + "_change" * is_change
    low, high = row.get(f"{name}_low", math.nan), row.get(f"{name}_high", math.nan)
    return {
        "text": formatter.format_number(row[name], signed=is_change),
        "value": f"{row[name]:.9g}",
        "limits": formatter.format_limits(row, is_change=is_change) if low < high else "",
        "is_bold": is_change and (low > 0 or high < 0),
    }
