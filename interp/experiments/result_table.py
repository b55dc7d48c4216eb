"""Build the tables of a `Result` that no metric defines."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from interp.metrics.chair import Chair, score_caption
from interp.metrics.evaluation import Rows, compute_mean_changes
from interp.metrics.intervals import Estimate, compute_changes
from interp.metrics.text_scores import TEXT_SCORES

CONTROL_COLUMNS = ("control", "of")


def score_texts(generations: Sequence[Sequence[Any]], image_ids: np.ndarray) -> list[Chair]:
    """Find the lengths and defects of each condition's texts, which have no ground truth."""
    score_text = cache(partial(score_caption, truth=frozenset()))
    conditions = [
        [score_text(id_, x.text) for id_, x in zip(image_ids.tolist(), outputs, strict=True)]
        for outputs in generations
    ]
    if Chair(conditions[0]).estimates["unreadable_rate"] > 50:
        # The experiment is in a non-Latin script, which is valid where CHAIR is not computed.
        conditions = [
            [replace(x, defects=x.defects - {"unreadable"}) for x in captions]
            for captions in conditions
        ]
    return list(map(Chair, conditions))


def build_text_rows(conditions: Sequence[Chair]) -> Rows:
    """Return each condition's `TEXT_SCORES`, and its change in length. The baseline is first."""
    baseline = conditions[0].captions
    lengths = [[caption.length for caption in scored.captions] for scored in conditions]
    length_rows = compute_mean_changes("length", lengths, [x.image_id for x in baseline])
    rows = []
    for scored, length_row in zip(conditions, length_rows, strict=True):
        is_changed = [x.text != y.text for x, y in zip(scored.captions, baseline, strict=True)]
        estimates = scored.estimates | {"changed_rate": 100 * sum(is_changed) / len(baseline)}
        rows.append({name: estimates[name] for name in TEXT_SCORES} | length_row)
    return rows


def build_coordinate_table(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Return the axis and control columns. Integer and boolean axes get nullable dtypes."""
    table = pd.DataFrame(rows)
    for name in table:
        values = [row.get(name) for row in rows]
        value_types = set(map(type, values)) - {type(None)}
        if name in CONTROL_COLUMNS:
            table[name] = table[name].fillna("")
        elif value_types in ({int}, {bool}):
            table[name] = pd.array(values)
    return table


def build_equal_length_table(conditions: Mapping[str, Chair], baseline: Chair) -> pd.DataFrame:
    """Score each condition and the baseline with each image's captions truncated to the shorter."""
    score_names = ("chair_s", "chair_i", "recall")
    rows: list[dict[str, Any]] = []
    differences: dict[str, list[Estimate]] = {name: [] for name in score_names}
    for condition, scored in conditions.items():
        truncated, reference = scored.truncate_to(baseline), baseline.truncate_to(scored)
        estimates, row = truncated.estimates, dict[str, Any](condition=condition)
        for name in score_names:
            row |= {f"baseline_{name}": reference.estimates[name], name: estimates[name]}
            differences[name].append(
                truncated.estimate_score(name) - reference.estimate_score(name)
            )
        rows.append(row | {name: estimates[name] for name in ("length", "loop_rate")})
    for name, score_differences in differences.items():
        for row, changes in zip(rows, compute_changes(name, score_differences), strict=True):
            row |= changes
    return pd.DataFrame(rows)
