"""Format a score's values, changes and intervals with one precision."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from interp.metrics.base import Score

_SIGNIFICANT_DIGITS = 3
_MAX_DECIMALS = 12


class ScoreFormat:
    """The display of one score of a result's table.

    Args:
        table: The table, whose values set the precision.
        column: The score's column.
        score: The score's definition.
    """

    def __init__(self, table: pd.DataFrame, column: str, score: Score) -> None:
        self.column, self.score, self.decimals = column, score, 1
        if score.unit not in ("%", "words"):
            peak = table[column].abs().max()
            magnitude = math.ceil(math.log10(peak)) if peak > 0 else 0
            self.decimals = min(max(_SIGNIFICANT_DIGITS - magnitude, 1), _MAX_DECIMALS)

    @property
    def noun(self) -> str:
        """The score's label within a sentence."""
        label = self.score.label
        return label.lower() if label[1:].islower() and label != self.column else label

    def format_number(self, value: float, *, signed: bool = False) -> str:
        """Return `value` without its unit."""
        if math.isnan(value):
            return "n/a"
        sign = "+" if signed and round(value, self.decimals) else ""
        return f"{value:{sign}z.{self.decimals}f}".replace("-", "\u2212")

    def format_level(self, row: Mapping[str, Any] | pd.Series) -> str:
        """Return the score of `row` with its unit."""
        unit = self.score.unit
        return self.format_number(row[self.column]) + (unit if unit in ("", "%") else f" {unit}")

    def format_limits(self, row: Mapping[str, Any] | pd.Series, *, is_change: bool = False) -> str:
        """Return the interval of the score of `row`, or of its change, as in "1.0 to 2.5"."""
        name = self.column + "_change" * is_change
        limits = row[f"{name}_low"], row[f"{name}_high"]
        return " to ".join(self.format_number(limit, signed=is_change) for limit in limits)

    def format_change(self, row: Mapping[str, Any] | pd.Series) -> str:
        """Return the change of `row` from the baseline, with its unit and its interval."""
        change = self.format_number(row[f"{self.column}_change"], signed=True)
        limits = self.format_limits(row, is_change=True)
        return f"{change} {self.score.change_unit}".strip() + f" (95% interval {limits})"
