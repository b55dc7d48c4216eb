"""Colors, legends and tick labels shared by all figures."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure

from interp.metrics.base import Score

# The colorblind-safe Okabe-Ito palette.
COLORS = ("#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
ORANGE, GREY = "#D55E00", "#666666"
FLAGGED_LABEL = "flagged: cannot be best"
FIGURE_WIDTH = 5.6
"""In inches. A result's figure then fits 600 pixels without scaling its text down."""
FONT_SIZE = 9

_MAX_TICKS = 16
_MAX_LABEL_LENGTH = 32
_MAX_TICK_LENGTH = 24
_CHARACTERS_PER_TICK = 3


def create_panels(is_wide: Sequence[bool], heights: Sequence[float]) -> tuple[Figure, list[Axes]]:
    """Create subplots in two columns, in reading order. A wide one takes a whole row.

    Args:
        is_wide: For each subplot, whether it is wide.
        heights: The height of each subplot with its labels, in inches.
    """
    cells: list[tuple[int, slice]] = []
    row_heights: list[float] = []
    for wide, height in zip(is_wide, heights, strict=True):
        if not wide and cells and cells[-1][1] == slice(0, 1):
            cells.append((len(row_heights) - 1, slice(1, 2)))
        else:
            cells.append((len(row_heights), slice(0, 2 if wide else 1)))
            row_heights.append(height)
    figure = plt.figure(figsize=(FIGURE_WIDTH, sum(row_heights) + 0.6), layout="constrained")
    grid = figure.add_gridspec(len(row_heights), 2, height_ratios=row_heights)
    subplots = [figure.add_subplot(grid[cell]) for cell in cells]
    for subplot in subplots:
        subplot.tick_params(labelsize=FONT_SIZE)
    return figure, subplots


def format_score_title(score: Score, *, is_change: bool = False) -> str:
    """Return a score's label and unit, such as "Recall (%)" or "Recall change (points)"."""
    unit = score.change_unit if is_change else score.unit
    return format_label(score.label) + " change" * is_change + (f" ({unit})" if unit else "")


def format_series_label(names: Sequence[str], values: Sequence[Any]) -> str:
    """Return the label of the rows that have `values` in the columns `names`."""
    return ", ".join(
        f"{format_label(name)} {format_label(value)}"
        for name, value in zip(names, values, strict=True)
        if not (name == "control" and value == "")
    )


def is_flagged(rows: pd.DataFrame) -> pd.Series:
    """Return whether each row has a flag other than "control"."""
    return ~rows["flag"].isin(["", "control"])


def is_control(rows: pd.DataFrame) -> pd.Series:
    """Return whether each row is a control."""
    return rows["flag"].str.startswith("control")


def get_axis_indices(column: pd.Series, axis_values: Sequence[Any]) -> np.ndarray:
    """Return the index in `axis_values` of each value of `column`. A missing value means None."""
    indices = {value: index for index, value in enumerate(axis_values)}
    return np.array([indices[None if pd.isna(value) else value] for value in column], int)


def finalize_figure(figure: Figure) -> Figure:
    """Hide the top and right spines, add the first subplot's legend, and close the figure."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if handles:
        column_count = 6 if figure.get_figwidth() > 10 else 2
        figure.legend(
            handles,
            labels,
            fontsize=FONT_SIZE,
            loc="outside lower center",
            ncols=column_count,
            frameon=False,
        )
    plt.close(figure)  # Otherwise Jupyter displays both the open figure and the return value.
    return figure


def format_label(value: Any, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Return an axis value as short text, with "$" escaped so that it is not parsed as math."""
    if pd.isna(value):
        return "None"
    text = f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    return text.replace("$", r"\$")


def set_category_ticks(
    axis: Axis, values: Sequence[Any], name: str, max_count: int = _MAX_TICKS
) -> None:
    """Label positions 0, 1, ... of `axis` with at most `max_count` evenly spaced `values`."""
    indices = range(0, len(values), max(1, math.ceil(len(values) / max_count)))
    labels = [format_label(values[index], _MAX_TICK_LENGTH) for index in indices]
    style: dict[str, Any] = {}
    max_length = max(map(len, labels), default=0)
    if isinstance(axis, XAxis) and max_length * len(labels) > _CHARACTERS_PER_TICK * max_count:
        style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(indices, labels, fontsize=FONT_SIZE, **style)
    axis.set_label_text(name, fontsize=FONT_SIZE, parse_math=False)
