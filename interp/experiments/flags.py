"""Flag the conditions whose better score would not be an improvement."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from interp.metrics.chair import Chair
from interp.metrics.chair_metric import ChairEvaluation
from interp.metrics.degeneracy import DEFECT_FLAGS
from interp.metrics.evaluation import Evaluation

FLAG_DESCRIPTIONS = {
    "control": "The same edit on directions or units that nothing selected.",
    "loops": "More texts repeat themselves.",
    "empty captions": "More texts are empty.",
    "refusals": "More texts are refusals.",
    "unreadable text": "More texts are symbols or in another script.",
    "loses recall": "It names under 90% as many of the objects as the baseline.",
    "only shorter": "Shorter texts alone would explain the gain.",
    "skips examples": "The gain is not significant if skipped examples count as failures.",
}

_MAX_BASELINE_DEGENERATE_RATE = 20
_MAX_DEGENERATE_RATE = 50
_MAX_DEGENERATE_RATE_INCREASE = 5
_MIN_RECALL_RATIO = 0.9
_NORMAL_CRITICAL_VALUE = 1.96
_MAX_SHORT_ANSWER_LENGTH = 12


def has_short_answers(baseline: Chair) -> bool:
    """Return whether the baseline's median text is too short for the guards on captions."""
    return bool(np.median([x.length for x in baseline.captions]) <= _MAX_SHORT_ANSWER_LENGTH)


def is_significant_gain(row: Mapping[str, float], column: str, higher_is_better: bool) -> bool:
    """Return whether the interval of the change in `column` lies wholly on the better side of 0."""
    if higher_is_better:
        return row[f"{column}_change_low"] > 0
    return row[f"{column}_change_high"] < 0


def compute_text_flags(texts: Sequence[Chair]) -> list[list[str]]:
    """Return each condition's flags for degenerate text, where there is no metric."""
    return _flag_defects(texts, [False] * len(texts))


def compute_flags(
    evaluation: Evaluation, column: str, higher_is_better: bool, texts: Sequence[Chair] | None
) -> list[list[str]]:
    """Return the reasons that each condition cannot be the best by one score.

    Args:
        evaluation: The values of the score's metric.
        column: The score.
        higher_is_better: Its direction.
        texts: Each condition's texts, or None if nothing was generated.
    """
    if isinstance(evaluation, ChairEvaluation):
        return _flag_chair(evaluation)

    def find_explained_gains(mask: np.ndarray) -> list[bool]:
        """A gain is explained if `mask` grew, and it is lost with the worst value in `mask`."""
        is_suspect = [
            bool(count > mask[0].sum()) and is_significant_gain(row, column, higher_is_better)
            for count, row in zip(mask.sum(1), evaluation.rows, strict=True)
        ]
        if not any(is_suspect):
            return is_suspect
        imputed = evaluation.impute_worst(column, mask & ~mask.all(0), higher_is_better)
        return [
            suspect and not is_significant_gain(row, column, higher_is_better)
            for suspect, row in zip(is_suspect, imputed.rows, strict=True)
        ]

    flags = [["skips examples"] * x for x in find_explained_gains(evaluation.find_skipped(column))]
    if texts is None or evaluation.guard_text is False:
        return flags
    if not evaluation.guard_text and has_short_answers(texts[0]):
        is_blank = np.array([[not x.text.strip() for x in row.captions] for row in texts])
        pairs = zip(find_explained_gains(is_blank), flags, strict=True)
        return [[DEFECT_FLAGS["empty"]] * is_explained + others for is_explained, others in pairs]
    is_degenerate = np.array([[bool(x.defects) for x in row.captions] for row in texts])
    defect_flags = _flag_defects(texts, find_explained_gains(is_degenerate))
    flags = [first + second for first, second in zip(defect_flags, flags, strict=True)]
    if not higher_is_better:  # A count of faults falls in proportion to the length.
        baseline_value, baseline_length = evaluation.rows[0][column], texts[0].estimates["length"]
        for row_flags, row, scored in zip(flags, evaluation.rows, texts, strict=True):
            length_ratio = scored.estimates["length"] / (baseline_length or np.nan)
            if 0 <= baseline_value * length_ratio <= row[column] < baseline_value:
                row_flags.append("only shorter")
    return flags


def _flag_chair(evaluation: ChairEvaluation) -> list[list[str]]:
    chair_s, _, recall, failure_rate, *_ = evaluation.scores
    rows, chairs = evaluation.rows, evaluation.chairs
    defects_explain_gain = [x[f"{chair_s}_change"] < 0 <= x[f"{failure_rate}_change"] for x in rows]
    flags = _flag_defects(chairs, defects_explain_gain)
    for row_flags, row, scored in zip(flags, rows, chairs, strict=True):
        if row[recall] < _MIN_RECALL_RATIO * rows[0][recall]:
            # On few images a loss of 10% is often noise. It still excludes a possible winner.
            loss = chairs[0].estimate_score("recall") - scored.estimate_score("recall")
            is_noise = loss.value <= _NORMAL_CRITICAL_VALUE * loss.standard_error
            if not is_noise or is_significant_gain(row, failure_rate, higher_is_better=False):
                row_flags.append("loses recall")
        if row[f"baseline_cut_{chair_s}"] <= row[chair_s] < rows[0][chair_s]:
            row_flags.append("only shorter")
    return flags


def _flag_defects(texts: Sequence[Chair], defects_explain_gain: Sequence[bool]) -> list[list[str]]:
    """Return each condition's flags for degenerate texts."""
    columns = [f"{name}_rate" for name in (*DEFECT_FLAGS, "degenerate")]
    rates = np.array([[row[name] for name in columns] for row in (x.estimates for x in texts)])
    increases = np.round(rates - rates[0], 9)
    is_increased = (increases.max(1) > _MAX_DEGENERATE_RATE_INCREASE) | defects_explain_gain
    is_frequent = rates[:, -1] > _MAX_DEGENERATE_RATE
    is_frequent[0] = rates[0, -1] > _MAX_BASELINE_DEGENERATE_RATE
    is_flagged = np.where(is_frequent[:, None], rates > 0, is_increased[:, None] & (increases > 0))
    return [list(compress(DEFECT_FLAGS.values(), row)) for row in is_flagged]
