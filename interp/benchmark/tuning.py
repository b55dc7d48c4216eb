"""The rule that selects each method's setting from its captions of the tuning images."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from interp.experiments.result import BASELINE, Result
from interp.metrics.degeneracy import DEFECT_FLAGS

MIN_RECALL_RATIO = 0.95
MIN_LENGTH_RATIO = 0.9
TUNING_RULE = (
    f"A setting is eligible if it keeps {MIN_RECALL_RATIO:.0%} of the baseline's recall and "
    f"{MIN_LENGTH_RATIO:.0%} of its length, and is not flagged for degenerate text. The eligible "
    "setting with the lowest loss is selected, and ties go to the higher recall. The loss is the "
    "change in failure rate, which counts degenerate captions, under the less favorable of two "
    "comparisons: with each image's two captions truncated to the shorter, or with the baseline "
    "credited for the hallucinations that truncating it to the setting's recall removes. If no "
    "setting is eligible, the one with the lowest loss is scored, with a note."
)
SCORE_COLUMNS = ["chair_s", "failure_rate", "recall", "length", "degenerate_rate"]


def score_settings(result: Result) -> pd.DataFrame:
    """Return each condition's scores, `loss` and reasons to be `ineligible`, indexed by name."""
    table = result.table.set_index("condition")
    baseline = table.loc[BASELINE]
    reasons = [
        [flag for flag in row["flag"].split(", ") if flag in DEFECT_FLAGS.values()]
        + ["lower recall"] * bool(row["recall"] < MIN_RECALL_RATIO * baseline["recall"])
        + ["shorter"] * bool(row["length"] < MIN_LENGTH_RATIO * baseline["length"])
        for _, row in table.iterrows()
    ]
    return table[SCORE_COLUMNS].assign(
        loss=_compute_losses(result), ineligible=list(map(", ".join, reasons))
    )


def select_setting(scores: pd.DataFrame, names: Sequence[str]) -> str:
    """Apply `TUNING_RULE` to the rows `names` of the result of `score_settings`."""

    def get_rank(name: str) -> tuple[bool, float, float, float]:
        row = scores.loc[name]
        return bool(row["ineligible"]), round(row["loss"], 9), -row["recall"], -row["length"]

    return min(names, key=get_rank)


def _compute_losses(result: Result) -> np.ndarray:
    """The baseline's loss is 0, and no truncation of its captions has a lower one."""
    table, baseline = result.table, result.chair[BASELINE]
    equal_length_changes = [
        scored.truncate_to(baseline).estimates["failure_rate"]
        - baseline.truncate_to(scored).estimates["failure_rate"]
        for scored in result.chair.values()
    ]
    curve = pd.DataFrame(baseline.compute_truncation_curve())
    truncated_chair_s = np.interp(table["recall"], curve["recall"], curve["chair_s"])
    truncation_gains = baseline.estimates["chair_s"] - truncated_chair_s
    return np.fmax(equal_length_changes, table["failure_rate_change"].to_numpy() + truncation_gains)
