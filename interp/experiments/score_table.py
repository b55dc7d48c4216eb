"""Combine the metrics of a result, its text statistics and its flags in one table."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from interp.experiments.flags import compute_flags, compute_text_flags, has_short_answers
from interp.experiments.result_table import build_text_rows, score_texts
from interp.experiments.score_format import ScoreFormat
from interp.experiments.selection import resolve_score
from interp.metrics.base import Score
from interp.metrics.chair import Chair
from interp.metrics.chair_metric import CHAIR_SCORES, ChairEvaluation
from interp.metrics.evaluation import SCORE_SUFFIXES, Evaluation, merge_rows
from interp.metrics.text_scores import TEXT_SCORES


class ScoreTable:
    """The scores of a result. Flags depend on the score that conditions are selected by.

    Args:
        coordinates: Each condition's name, axis values and control columns.
        evaluations: Each metric's values.
        generations: Each condition's generations, or None if nothing was generated.
        image_ids: The image of each example.

    Attributes:
        scores: The definition of each metric's scores, by column. The first is the default.
    """

    def __init__(
        self,
        coordinates: pd.DataFrame,
        evaluations: Mapping[str, Evaluation],
        generations: Sequence[Sequence[Any]] | None,
        image_ids: np.ndarray,
    ) -> None:
        self.coordinates = coordinates
        self.scores = {name: x for item in evaluations.values() for name, x in item.scores.items()}
        self._evaluations = evaluations
        self._generations = generations
        self._image_ids = image_ids
        self._chair_evaluation = next(
            (x for x in evaluations.values() if isinstance(x, ChairEvaluation)), None
        )

    @cached_property
    def texts(self) -> list[Chair] | None:
        """Each condition's texts with their lengths and defects, if any were generated."""
        if self._chair_evaluation:
            return self._chair_evaluation.chairs
        return score_texts(self._generations, self._image_ids) if self._generations else None

    def resolve_score(
        self, name: str | None = None, higher_is_better: bool | None = None
    ) -> tuple[str, Score]:
        """Return the column and the definition of a score, or of a metric's first score."""
        if not self.scores:
            raise ValueError(
                "This result has no metric. Pass metrics=, or for CHAIR use images from load_coco."
            )
        if name is None:
            name = next(iter(self.scores))
        elif name in self._evaluations and name not in self.scores:
            name = next(iter(self._evaluations[name].scores))
        return name, resolve_score(self.scores, name, higher_is_better)

    def get_evaluation(self, column: str) -> Evaluation:
        """Return the values of the metric that has the score `column`."""
        return next(x for x in self._evaluations.values() if column in x.scores)

    def build_table(
        self, name: str | None = None, higher_is_better: bool | None = None
    ) -> pd.DataFrame:
        """Return a row per condition, with the flags that apply to the score `name`."""
        if name is None and not self.scores:
            flags = compute_text_flags(self.texts or [])
        else:
            column, score = self.resolve_score(name, higher_is_better)
            is_higher = bool(score.higher_is_better)
            flags = compute_flags(self.get_evaluation(column), column, is_higher, self.texts)
        controls = self.coordinates.get("control", [""] * len(flags))
        flag_texts = [
            ", ".join(["control"] * bool(control) + row_flags)
            for control, row_flags in zip(controls, flags, strict=True)
        ]
        return self._unflagged_table.assign(flag=flag_texts)

    def build_text_table(self, used_names: Collection[str]) -> pd.DataFrame:
        """Return a row per condition and example, with the text's defects and its scores."""
        table = pd.DataFrame(
            {
                "hallucinated": [x.category for x in caption.hallucinated]
                if self._chair_evaluation
                else None,
                "looping": caption.looping,
                "empty": caption.empty,
                "defects": sorted(caption.defects),
            }
            for scored in self.texts or ()
            for caption in scored.captions
        )
        for evaluation in self._evaluations.values():
            if not isinstance(evaluation, ChairEvaluation):
                column = next(iter(evaluation.scores))
                name = f"{column}_score" if column in (*used_names, *table) else column
                table[name] = evaluation.get_values(column).ravel()
        return table

    def rank_conditions(self, column: str | None, ascending: bool | None) -> pd.DataFrame:
        """Implement `Result.rank_by_point_estimate`."""
        columns = self._unflagged_table.select_dtypes("number").dropna(axis=1, how="all").columns
        if column is None or (column in CHAIR_SCORES and not self.scores):
            column, score = self.resolve_score(column)
            column = score.tested_by or column
        elif column not in columns:
            raise ValueError(
                f"score={column!r} is not available. Use one of: {', '.join(columns)}."
            )
        if ascending is None:
            ascending = not (column in self.scores and self.scores[column].higher_is_better)
        table = (
            self.build_table(column, not ascending) if column in self.scores else self.build_table()
        )
        ranking = table[1:].sort_values(column, ascending=ascending, kind="stable")
        return ranking.sort_values("flag", key=lambda flags: flags != "", kind="stable")

    def select_scores(
        self, name: str | None = None, higher_is_better: bool | None = None, *, brief: bool = False
    ) -> dict[str, Score]:
        """Return the scores to display, starting with `name`, and then those of the texts.

        With `brief`, a metric has only its first score, and CHAIR also its recall. Short answers
        have CHAIR only if it is first.
        """
        first = dict([self.resolve_score(name, higher_is_better)] if name or self.scores else [])
        columns = list(first)
        is_answer = bool(first and self.texts and has_short_answers(self.texts[0]))
        has_chair = False
        for evaluation in self._evaluations.values():
            names = list(evaluation.scores)
            if not isinstance(evaluation, ChairEvaluation):
                columns += names[:1] if brief else names
            elif columns[0] in names or not is_answer:
                has_chair = True
                del names[3]  # The failure rate.
                columns += names[0:3:2] if brief else names
        if self.texts and not has_chair:
            columns.append("changed_rate")
        if self.texts and (has_chair or not is_answer):
            columns += ["length", "degenerate_rate"]
        definitions = TEXT_SCORES | self.scores | first
        return {column: definitions[column] for column in columns}

    def build_summary(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the main columns of `table`, rounded for display."""
        scores = self.select_scores()
        columns = [x if x != "degenerate_rate" else "loop_rate" for x in scores]
        if self.scores:
            first = columns[0]
            is_chair = isinstance(self.get_evaluation(first), ChairEvaluation)
            suffixes = SCORE_SUFFIXES[1:3] if is_chair else SCORE_SUFFIXES[1:]
            columns[1:1] = [first + suffix for suffix in suffixes]
        definitions = TEXT_SCORES | scores
        digits = {
            column + suffix: ScoreFormat(table, column, definitions[column]).decimals
            for column in definitions.keys() & columns
            for suffix in SCORE_SUFFIXES
        }
        summary = table.set_index("condition")[[*dict.fromkeys(columns), "flag"]]
        return summary.round(digits).rename_axis(None)

    @cached_property
    def _unflagged_table(self) -> pd.DataFrame:
        tables = [evaluation.rows for evaluation in self._evaluations.values()]
        if not tables:
            columns = [name + suffix for name in CHAIR_SCORES for suffix in SCORE_SUFFIXES]
            row = dict.fromkeys([*columns, "baseline_cut_chair_s"], np.nan)
            tables = [[row] * len(self.coordinates)]
        # A metric that is named like a text statistic replaces it.
        rows = merge_rows(*tables, *([build_text_rows(self.texts)] if self.texts else []), *tables)
        scores = pd.DataFrame(rows).assign(n=len(self._image_ids))
        return pd.concat([self.coordinates, scores], axis=1)
