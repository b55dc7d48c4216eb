"""Plot CHAIR_S against recall, beside the curve that truncating the baseline's captions gives."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from interp.metrics.base import Score
from interp.plots.style import (
    COLORS,
    FLAGGED_LABEL,
    FONT_SIZE,
    GREY,
    ORANGE,
    create_panels,
    finalize_figure,
    format_label,
    format_score_title,
    is_control,
    is_flagged,
)

_MAX_NAMED_POINTS = 12
_NAME_OFFSETS = [(x, y) for distance in (4, 16, 28) for y in (distance, -distance) for x in (4, -4)]
"""The positions to try for a name, in points from its marker."""


def plot_tradeoff(
    table: pd.DataFrame,
    truncated_baseline: pd.DataFrame,
    scores: Mapping[str, Score],
    *,
    named_conditions: Collection[str] | None = None,
    intervals: bool = True,
) -> Figure:
    """Draw each condition's CHAIR_S against its recall, and the truncated baseline's curve.

    Args:
        table: A result's table, with the baseline in row 0.
        truncated_baseline: The curve's "recall" and "chair_s".
        scores: The scores of a `ChairMetric`, by column.
        named_conditions: The points to name. By default all, or the best three of a long table.
        intervals: Whether to draw the 95% intervals. Without them, both axes zoom in on the points.
    """
    y_name, _, x_name, *_ = scores
    figure, [subplot] = create_panels([True], [4])
    curve = truncated_baseline["recall"], truncated_baseline["chair_s"]
    subplot.plot(*curve, "--", color=GREY, label="baseline, cut short")
    density = min(1, (_MAX_NAMED_POINTS / len(table)) ** 0.5)
    controls = is_control(table)
    for mask, color, marker, label in (
        (
            ~controls & ~is_flagged(table),
            COLORS[0],
            "o",
            "condition" + ", with 95% intervals" * intervals,
        ),
        (~controls & is_flagged(table), ORANGE, "X", FLAGGED_LABEL),
        (controls, GREY, "+", "control"),
    ):
        if not (rows := table[mask]).empty:
            x, y, alpha = rows[x_name], rows[y_name], 0.3 * density
            if intervals:
                subplot.vlines(x, rows[f"{y_name}_low"], rows[f"{y_name}_high"], color, alpha=alpha)
                subplot.hlines(y, rows[f"{x_name}_low"], rows[f"{x_name}_high"], color, alpha=alpha)
            subplot.plot(x, y, marker, color=color, markersize=3 + 3 * density, label=label)
    if table[x_name].notna().any():  # Zoom in on the conditions, to separate their names.
        low, high = (f"{x_name}_low", f"{x_name}_high") if intervals else (x_name, x_name)
        subplot.set_xlim(table[low].min() - 2, table[high].max() + 1)
        if not intervals:
            subplot.set_ylim(table[y_name].min() - 3, table[y_name].max() + 3)
    subplot.set_xlabel(format_score_title(scores[x_name]), fontsize=FONT_SIZE)
    subplot.set_ylabel(format_score_title(scores[y_name]), fontsize=FONT_SIZE)
    if named_conditions is not None:
        table = table[table["condition"].isin(named_conditions)]
    elif len(table) > _MAX_NAMED_POINTS:
        conditions = table[1:]
        table = pd.concat([table[:1], conditions[conditions["flag"] == ""].nsmallest(3, y_name)])
    finalize_figure(figure).draw_without_rendering()
    _annotate_points(subplot, table, x_name, y_name)
    return figure


def _annotate_points(subplot: Axes, table: pd.DataFrame, x_name: str, y_name: str) -> None:
    """Put each name where it is inside the plot and overlaps no earlier name, or else omit it."""
    bounds = subplot.get_window_extent()
    boxes: list[Bbox] = []
    for point, names in table.groupby([x_name, y_name], sort=False)["condition"]:
        text = format_label(names.iloc[0]) + (f" and {len(names) - 1} more" * (len(names) > 1))
        for x, y in _NAME_OFFSETS:
            annotation = subplot.annotate(
                text,
                point,
                (x, y),
                textcoords="offset points",
                ha="left" if x > 0 else "right",
                va="bottom" if y > 0 else "top",
                fontsize=FONT_SIZE,
                arrowprops={"arrowstyle": "-", "linewidth": 0.5} if abs(y) > abs(x) else None,
                in_layout=False,
            )
            box = annotation.get_window_extent()
            is_inside = np.all(box.min >= bounds.min) and np.all(box.max <= bounds.max)
            if is_inside and not box.count_overlaps(boxes):
                boxes.append(box)
                break
            annotation.remove()
