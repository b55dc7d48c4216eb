"""Plot each score of a result's table with its interval, by condition or along a sweep's axis."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interp.metrics.base import Score
from interp.metrics.chair_metric import CHAIR_SCORES
from interp.metrics.text_scores import TEXT_SCORES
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
    format_series_label,
    get_axis_indices,
    is_control,
    is_flagged,
    set_category_ticks,
)

_DEFAULT_SCORES = {
    name: (CHAIR_SCORES | TEXT_SCORES)[name]
    for name in ("chair_s", "chair_i", "recall", "length", "degenerate_rate")
}
_MARKERS = "os^Dv"
_MAX_NAMED_CONDITIONS = 20
_MAX_NARROW_POINTS = 10
_MAX_NARROW_TITLE_LENGTH = 23
_MAX_LEGEND_SERIES = 10


def plot_table(
    table: pd.DataFrame,
    axes: Mapping[str, Sequence[Any]] | None = None,
    scores: Mapping[str, Score] = _DEFAULT_SCORES,
) -> Figure:
    """Draw a panel per score, and one for the first score's paired change from the baseline.

    Without `axes`, a few conditions are listed by name, and many are sorted by the first score.

    Args:
        table: A result's table, with the baseline in row 0.
        axes: The values of each axis of a sweep. Each axis after the first gives a line per value.
        scores: The scores to draw, by column.
    """
    baseline, rows, axes = table.iloc[0], table.iloc[1:], axes or {}
    first_column, first_score = next(iter(scores.items()))
    panels = [(column, score, False) for column, score in scores.items()]
    if f"{first_column}_change" in table:
        panels.insert(1, (f"{first_column}_change", first_score, True))
    is_list = not axes and len(rows) <= _MAX_NAMED_CONDITIONS
    if axes:
        x_name, x_values = next(iter(axes.items()))
    elif is_list:
        x_name, x_values = "condition", rows["condition"].tolist()
    else:
        x_name, x_values = f"rank by {first_score.label}", range(1, len(rows) + 1)
        rows = rows.sort_values(first_column, ascending=not first_score.higher_is_better)
        rows = rows.assign(**{x_name: x_values})
    is_numeric = not is_list and all(type(value) in (int, float) for value in x_values)
    x = rows[x_name].astype(float) if is_numeric else get_axis_indices(rows[x_name], x_values)
    rows = rows.set_axis(pd.Index(x)).sort_index(kind="stable")
    has_many_points = not is_list and len(x_values) > _MAX_NARROW_POINTS
    wide_count = 2 + len(panels) % 2 if has_many_points else 0
    is_wide = [index < wide_count for index in range(len(panels))]
    height = 0.8 + 0.2 * max(len(rows), 2) if is_list else 2.1 if is_numeric else 2.6
    figure, subplots = create_panels(is_wide, [height] * len(panels))
    for subplot, wide, (column, score, is_change) in zip(subplots, is_wide, panels, strict=True):
        _draw_baseline(subplot, baseline, column, is_list, is_change)
        marker_size = float(np.clip((240 if wide else 110) / max(len(x_values), 1), 1.5, 5))
        series = _group_series(rows, list(axes)[1:])
        _draw_series(subplot, series, column, is_list, is_numeric and bool(axes), marker_size)
        title = format_score_title(score, is_change=is_change)
        title = title if wide else textwrap.fill(title, _MAX_NARROW_TITLE_LENGTH)
        subplot.set_title(title, fontsize=FONT_SIZE + 1)
        if not is_change and (score.bounds or score.unit == "words"):
            _extend_to_zero(subplot, is_list)
        if is_list:
            set_category_ticks(subplot.yaxis, x_values, "", _MAX_NAMED_CONDITIONS)
            subplot.set_ylim(max(1, len(x_values)) - 0.5, -0.5)
            subplot.tick_params(labelleft=subplot.get_subplotspec().is_first_col())  # type: ignore[union-attr]
        elif not is_numeric:
            set_category_ticks(subplot.xaxis, x_values, x_name, 20 if wide else 8)
            subplot.set_xlim(-0.5, len(x_values) - 0.5)
        else:
            subplot.set_xlabel(x_name, fontsize=FONT_SIZE, parse_math=False)
            if axes:
                _set_value_ticks(subplot, x_values, 64 if wide else 26)
    return finalize_figure(figure)


def _group_series(
    rows: pd.DataFrame, axis_names: list[str]
) -> list[tuple[str, dict[str, Any], pd.DataFrame]]:
    """Return the label, style and rows of each series. Controls are hollow and dotted."""
    groups = rows.groupby(axis_names, sort=False, dropna=False) if axis_names else [((), rows)]
    series = []
    for index, (key, group) in enumerate(groups):
        label = format_series_label(axis_names, key)
        color: Any = COLORS[index % len(COLORS)]
        style = {"color": color, "marker": _MARKERS[index % len(_MARKERS)], "linestyle": "-"}
        is_listed = len(groups) <= _MAX_LEGEND_SERIES or index in (0, len(groups) - 1)
        if len(groups) > _MAX_LEGEND_SERIES:
            style |= {"color": plt.get_cmap("viridis")(index / len(groups)), "marker": "o"}
        series.append(((label or "condition") * is_listed, style, group[~is_control(group)]))
        control_style = style | {"markerfacecolor": "none", "linestyle": ":"}
        if not axis_names:
            control_style["color"] = GREY
        controls = group[is_control(group)]
        for _, control_rows in controls.groupby(
            controls.get("control", controls["flag"]), sort=False
        ):
            has_label = any(name == "control" for name, _, _ in series)
            series.append(("" if has_label else "control", control_style, control_rows))
    return series


def _draw_baseline(
    subplot: Axes, baseline: pd.Series, column: str, horizontal: bool, is_change: bool
) -> None:
    draw_line = subplot.axvline if horizontal else subplot.axhline
    draw_line(baseline[column], color=GREY, linestyle="--", linewidth=1, label="baseline")
    if f"{column}_low" in baseline and not is_change:
        draw_span = subplot.axvspan if horizontal else subplot.axhspan
        limits = baseline[f"{column}_low"], baseline[f"{column}_high"]
        draw_span(*limits, color=GREY, alpha=0.12, linewidth=0)


def _draw_series(
    subplot: Axes,
    series: Sequence[tuple[str, dict[str, Any], pd.DataFrame]],
    column: str,
    horizontal: bool,
    connect: bool,
    marker_size: float,
) -> None:
    """Draw each series at the positions in the index of its rows."""

    def draw_points(rows: pd.DataFrame, **style: Any) -> None:
        points = (rows[column], rows.index) if horizontal else (rows.index, rows[column])
        style.setdefault("markersize", marker_size)
        subplot.plot(*points, linewidth=1, **style)

    for index, (label, style, rows) in enumerate(series):
        draw_points(rows, label=label, **style | ({} if connect else {"linestyle": ""}))
        if f"{column}_low" in rows:
            limits, label = (rows[f"{column}_low"], rows[f"{column}_high"]), "95% interval"
        elif (deviation := rows.get(f"{column}_std")) is not None:
            limits = rows[column] - deviation, rows[column] + deviation
            label = "standard deviation over samples"
        else:
            continue
        (subplot.hlines if horizontal else subplot.vlines)(
            rows.index,
            *limits,
            color=style["color"],
            alpha=0.15 + 0.07 * marker_size,
            linewidth=0.3 * marker_size,
            label="" if index else label,
        )
    flagged = pd.concat(rows[is_flagged(rows)] for _, _, rows in series)
    if len(flagged):
        style = {"marker": "X", "linestyle": "", "color": ORANGE, "markersize": 1.5 * marker_size}
        draw_points(flagged, label=FLAGGED_LABEL, **style)


def _extend_to_zero(subplot: Axes, horizontal: bool) -> None:
    """Start the scores' axis at zero, so that small changes look small."""
    low, high = subplot.get_xlim() if horizontal else subplot.get_ylim()
    high = 1.04 * high if high > 0.06 else 1  # Below that, the scores are all zero.
    (subplot.set_xlim if horizontal else subplot.set_ylim)(min(low, -0.03 * high), high)


def _set_value_ticks(subplot: Axes, values: Sequence[float], character_count: int) -> None:
    """Put a tick at each swept value, and label as many as fit in `character_count` characters."""
    values = sorted(values)
    label_length = max(len(format_label(value)) for value in values)
    min_distance = (values[-1] - values[0]) * (label_length + 1.5) / character_count
    labelled_values = values[:1]
    for value in values[1:]:
        if value - labelled_values[-1] >= min_distance:
            labelled_values.append(value)
    subplot.set_xticks(labelled_values, list(map(format_label, labelled_values)))
    subplot.set_xticks(values, minor=True)
