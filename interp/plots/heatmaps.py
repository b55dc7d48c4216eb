"""Plot a sweep of two or more axes as heatmaps of the changes from the baseline."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D

from interp.metrics.base import Score
from interp.plots.style import (
    FLAGGED_LABEL,
    FONT_SIZE,
    create_panels,
    format_label,
    format_score_title,
    format_series_label,
    get_axis_indices,
    is_flagged,
    set_category_ticks,
)

# By `Score.higher_is_better`. Blue is an improvement where a score has a direction.
_CHANGE_COLORMAPS = {True: "RdBu", False: "RdBu_r", None: "PuOr"}
_MIN_COLOR_LIMITS = {"%": 5, "words": 5}
_MAX_NARROW_COLUMNS = 12
_FLAGGED_STYLE: dict[str, Any] = {"marker": "x", "linestyle": "", "markeredgewidth": 0.9}
_SIGNIFICANT_STYLE: dict[str, Any] = {"marker": "o", "linestyle": "", "markeredgewidth": 0}


def plot_heatmaps(
    table: pd.DataFrame, axes: Mapping[str, Sequence[Any]], scores: Mapping[str, Score]
) -> Figure:
    """Draw a heatmap per score over the two longest axes.

    Args:
        table: A result's table, with the baseline in row 0.
        axes: The values of each axis. Each combination of the remaining axes, and each kind of
            control, gets its own heatmaps on the same color scales.
        scores: The scores to draw, by column.
    """
    baseline, rows = table.iloc[0], table.iloc[1:]
    longest_axes = sorted(axes, key=lambda name: -len(axes[name]))[:2]
    grid_axes = {name: values for name, values in axes.items() if name in longest_axes}
    facet_names = [name for name in (*axes, "control") if name in rows and name not in grid_axes]
    facets = (
        list(rows.groupby(facet_names, sort=False, dropna=False)) if facet_names else [((), rows)]
    )
    y_count, x_count = map(len, grid_axes.values())
    # A facet starts on a new row, so its first heatmap is wide if their number is odd.
    wide_count = len(scores) % 2 or (2 if x_count > _MAX_NARROW_COLUMNS else 0)
    is_wide = [index < wide_count for index in range(len(scores))] * len(facets)
    height = float(np.clip(0.11 * y_count, 1.3, 3.2))
    figure, subplots = create_panels(is_wide, [height + 0.8] * len(is_wide))
    panels = product(facets, scores.items())
    for subplot, wide, ((key, facet), (name, score)) in zip(subplots, is_wide, panels, strict=True):
        is_change = f"{name}_change" in rows
        column = f"{name}_change" if is_change else name
        limits = [_MIN_COLOR_LIMITS.get(score.unit, 0), rows[column].abs().max()]
        if is_change:  # The scale spans a typical interval, so that noise is pale.
            limits.append((rows[f"{column}_high"] - rows[f"{column}_low"]).median() / 2)
        limit = np.nanmax(limits) or 1
        colormap = _CHANGE_COLORMAPS[score.higher_is_better] if is_change else "Greys"
        norm = Normalize(-limit if is_change else 0, limit)
        cell_size = 72 * min((4.6 if wide else 1.8) / x_count, height / y_count)
        marker_size = float(np.clip(0.55 * cell_size, 2, 8))
        image = _draw_heatmap(subplot, facet, column, grid_axes, colormap, norm, marker_size)
        (y_name, y_values), (x_name, x_values) = grid_axes.items()
        set_category_ticks(subplot.yaxis, y_values, y_name, int(6 * height))
        set_category_ticks(subplot.xaxis, x_values, x_name, 16 if wide else 6)
        titles = (
            format_series_label(facet_names, key),
            format_score_title(score, is_change=is_change),
        )
        subplot.set_title("\n".join(filter(None, titles)), fontsize=FONT_SIZE + 1)
        colorbar = figure.colorbar(
            image, cax=subplot.inset_axes((1.03, 0, 0.025 if wide else 0.06, 1))
        )
        colorbar.ax.tick_params(labelsize=FONT_SIZE)
    figure.suptitle(_describe_baseline(baseline, scores), fontsize=FONT_SIZE, wrap=True)
    figure.legend(
        [Line2D([], [], color="black", **style) for style in (_SIGNIFICANT_STYLE, _FLAGGED_STYLE)],
        ["simultaneous 95% interval excludes 0", FLAGGED_LABEL],
        loc="outside lower center",
        ncols=2,
        frameon=False,
        fontsize=FONT_SIZE,
    )
    plt.close(figure)  # A notebook would otherwise show it twice.
    return figure


def _draw_heatmap(
    subplot: Axes,
    rows: pd.DataFrame,
    column: str,
    axes: Mapping[str, Sequence[Any]],
    colormap: str,
    norm: Normalize,
    marker_size: float,
) -> AxesImage:
    y, x = (get_axis_indices(rows[name], values) for name, values in axes.items())
    values = np.full([len(values) for values in axes.values()], np.nan)
    values[y, x] = rows[column]
    image = subplot.imshow(
        values,
        cmap=plt.get_cmap(colormap).with_extremes(bad="#bbbbbb"),
        norm=norm,
        aspect="auto",
        origin="lower",
        interpolation="nearest",
    )
    significant = np.zeros(len(rows), bool)
    if f"{column}_low" in rows:
        significant = ((rows[f"{column}_low"] > 0) | (rows[f"{column}_high"] < 0)).to_numpy()
    # "only shorter" applies to many negligible changes, so it is marked only on significant ones.
    is_shorter = (rows["flag"].str.removeprefix("control, ") == "only shorter").to_numpy()
    flagged = is_flagged(rows).to_numpy() & (significant | ~is_shorter)
    markers = [
        (flagged, _FLAGGED_STYLE, "flagged"),
        (significant & ~flagged, _SIGNIFICANT_STYLE, "significant"),
    ]
    is_dark = image.to_rgba(values)[y, x, :3] @ (0.3, 0.6, 0.1) < 0.5
    for selected, style, label in markers:
        for color, mask in (("white", selected & is_dark), ("black", selected & ~is_dark)):
            if mask.any():
                subplot.plot(
                    x[mask], y[mask], color=color, markersize=marker_size, label=label, **style
                )
    return image


def _describe_baseline(baseline: pd.Series, scores: Mapping[str, Score]) -> str:
    values = [
        f"{format_label(score.label)} {baseline[name]:.3g}{'%' * (score.unit == '%')}"
        for name, score in scores.items()
        if name != "changed_rate"
    ]
    flag = f" (flagged: {baseline['flag']})" if baseline["flag"] else ""
    return f"Baseline, n = {baseline['n']}: {', '.join(values)}{flag}"
