"""State what a result's table shows, in sentences with intervals."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from interp.experiments.flags import is_significant_gain
from interp.experiments.score_format import ScoreFormat
from interp.experiments.selection import select_best
from interp.metrics.base import Score
from interp.metrics.text_scores import TEXT_SCORES
from interp.plots.style import is_control

SELECTION_NOTE = "It was selected on these examples, so confirm it on others."

_GAIN_COLUMN = "<gain>"
"""A temporary column, named so that it does not replace a metric's."""


@dataclass(frozen=True)
class Finding:
    """The conclusion of a report.

    Attributes:
        headline: The main sentence.
        notes: Further sentences.
        conditions: All conditions but the baseline, from the most to the least relevant.
    """

    headline: str
    notes: list[str]
    conditions: list[str]


def describe_finding(table: pd.DataFrame, column: str, scores: Mapping[str, Score]) -> Finding:
    """Lead with the best condition, or else the most harmful, or else the absence of an effect.

    Args:
        table: A row per condition, with the baseline first and the flags for `column`.
        column: The score that the finding is about.
        scores: The definitions of that score and of the others in the report.
    """
    score, baseline, rows = scores[column], table.iloc[0], table.iloc[1:]
    is_higher, formatter = bool(score.higher_is_better), ScoreFormat(table, column, score)
    rows = rows.assign(**{_GAIN_COLUMN: rows[f"{column}_change"] * (1 if is_higher else -1)})
    conditions = rows.sort_values(_GAIN_COLUMN, key=abs, ascending=False, kind="stable")[
        "condition"
    ]
    if np.isnan(baseline[column]):
        return Finding(f"The baseline's {formatter.noun} is undefined.", [], conditions.tolist())
    level = f"{formatter.format_level(baseline)} (95% interval {formatter.format_limits(baseline)})"
    ranking = rows[~is_control(rows) & rows[_GAIN_COLUMN].notna()]
    ranking = ranking.sort_values(_GAIN_COLUMN, ascending=False, kind="stable")
    if ranking.empty:
        return Finding(f"The baseline's {formatter.noun} is {level}.", [], conditions.tolist())
    harmful, first = ranking[is_significant_gain(ranking, column, not is_higher)], ranking.iloc[0]
    has_winner = (lead := select_best(table, column, score)).name != baseline.name
    if has_winner or len(harmful):
        lead = lead if has_winner else harmful.iloc[-1]
        headline = _describe_change(lead, baseline, formatter)
        notes = _describe_context(table, lead, formatter, scores)
        if len(ranking) > 1:
            notes.append(SELECTION_NOTE)
    else:
        lead, notes = first, []
        subject = "unflagged condition" if ranking["flag"].any() else "condition"
        headline = (
            f"No {subject} significantly improves on the baseline's {formatter.noun} of {level}."
        )
    if len(harmful) and len(ranking) > 1:
        notes.append(f"Significantly worse: {len(harmful):,} of {len(ranking):,} conditions.")
    if not has_winner and first["condition"] not in harmful["condition"].tolist():
        change = _describe_change(first, baseline, formatter)
        reason = f"is flagged ({first['flag']})" if first["flag"] else "is not a significant gain"
        notes.append(f"The best point estimate {reason}: {change}")
        if harmful.empty:
            notes += _describe_controls(table, first, formatter)
    notes += _describe_method(table, formatter)
    controls = table["condition"][table["of"] == lead["condition"]] if "of" in table else []
    return Finding(
        headline, notes, list(dict.fromkeys([lead["condition"], *controls, *conditions]))
    )


def describe_text_changes(table: pd.DataFrame) -> Finding:
    """Lead with the condition that changes the most texts, for a result with no metric."""
    notes = ["There is no metric, so no condition is judged better or worse."]
    baseline, formatter = table.iloc[0], ScoreFormat(table, "length", TEXT_SCORES["length"])
    ranking = table.iloc[1:].sort_values("changed_rate", ascending=False, kind="stable")
    headline = f"The baseline's texts have a mean length of {formatter.format_level(baseline)}."
    if len(ranking):
        lead = ranking.iloc[0]
        headline = (
            f"“{lead['condition']}” changes {lead['changed_rate']:.1f}% of the texts, and their "
            f"mean length by {formatter.format_change(lead)}."
        )
        if len(ranking) > 1:
            notes.insert(0, "No other condition changes more texts.")
    return Finding(headline, notes, ranking["condition"].tolist())


def _describe_change(row: pd.Series, baseline: pd.Series, formatter: ScoreFormat) -> str:
    before, after = formatter.format_level(baseline), formatter.format_level(row)
    verb = "raises" if row[formatter.column] > baseline[formatter.column] else "lowers"
    effect = f"{verb} {formatter.noun} from {before} to {after}"
    if before == after:
        effect = f"leaves {formatter.noun} at {after}"
    return f"“{row['condition']}” {effect}, a change of {formatter.format_change(row)}."


def _describe_method(table: pd.DataFrame, formatter: ScoreFormat) -> list[str]:
    notes = [f"The baseline is flagged: {flag}."] if (flag := table["flag"].iloc[0]) else []
    if f"{formatter.column}_n" in table:
        notes.append("The metric skips some examples. A change covers those that both sides score.")
    note = (
        f"{'Higher' if formatter.score.higher_is_better else 'Lower'} {formatter.noun} is better."
    )
    if len(table) > 2:
        note += f" The intervals of changes are corrected for {len(table) - 1:,} comparisons."
    return [*notes, note]


def _describe_context(
    table: pd.DataFrame, lead: pd.Series, formatter: ScoreFormat, scores: Mapping[str, Score]
) -> list[str]:
    """Return the other scores of the condition `lead`, and the changes under its controls."""
    changes = []
    for column, score in scores.items():
        if column not in (formatter.column, "changed_rate") and not np.isnan(lead[column]):
            other = ScoreFormat(table, column, score)
            change = (
                f"{score.label} {other.format_level(table.iloc[0])} → {other.format_level(lead)}"
            )
            if column == formatter.score.tested_by:
                change += f", a change of {other.format_change(lead)}"
            changes.append(change)
    notes = [f"{'; '.join(changes)}."] if changes else []
    return notes + _describe_controls(table, lead, formatter)


def _describe_controls(table: pd.DataFrame, lead: pd.Series, formatter: ScoreFormat) -> list[str]:
    if "of" not in table:
        return []
    return [
        f"Its control ({row['control']}) has a change of {formatter.format_change(row)}."
        for _, row in table[table["of"] == lead["condition"]].iterrows()
    ]
