"""Select the best row of a result's table, with a correction for the number of rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from interp.experiments.flags import is_significant_gain
from interp.metrics.base import Score


def resolve_score(scores: Mapping[str, Score], column: str, higher_is_better: bool | None) -> Score:
    """Return `scores[column]`, with the direction `higher_is_better` unless that is None.

    Raises:
        ValueError: `column` is not in `scores`, or it has no direction and none is given.
    """
    if column not in scores:
        raise ValueError(f"score={column!r} is not available. Use one of: {', '.join(scores)}.")
    score = scores[column]
    if higher_is_better not in (None, score.higher_is_better):
        return replace(score, higher_is_better=higher_is_better, tested_by=None)
    if score.higher_is_better is None:
        raise ValueError(f"score={column!r} has no direction. Pass higher_is_better=True or False.")
    return score


def select_best(table: pd.DataFrame, column: str, score: Score) -> pd.Series:
    """Return the unflagged row with the largest significant gain, or else the baseline's, row 0.

    The row's `passed_over` gives the reason against each row with a better point estimate.
    """
    is_higher, tested_column = bool(score.higher_is_better), score.tested_by or column
    gains, tested_gains = (
        table[f"{name}_change"] * (1 if is_higher else -1) for name in (column, tested_column)
    )
    is_significant = is_significant_gain(table, tested_column, is_higher)  # type: ignore[arg-type]
    is_unflagged = table["flag"] == ""
    # The score of a flagged baseline may be good only because its texts are degenerate.
    is_eligible = is_significant & is_unflagged & ((gains >= 0) | (not is_unflagged.iloc[0]))
    ranking = pd.concat([tested_gains, gains], axis=1, keys=[0, 1])[is_eligible].round(9)
    ranking = ranking.sort_values([0, 1], ascending=False, kind="stable")
    best_index = (table if ranking.empty else ranking).index[0]
    reasons = table["flag"].where(
        ~is_unflagged,
        np.where(is_significant, f"worse {tested_column.replace('_', ' ')}", "not significant"),
    )
    descriptions = table["condition"].astype(str) + ": " + reasons
    row = table.loc[best_index].copy()
    row["passed_over"] = "; ".join(descriptions[gains > gains[best_index]])
    return row
