"""The scores of several conditions on POPE."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from interp.data.coco import CocoSample
from interp.data.pope import PopeQuestion
from interp.experiments.export import export_pope_result
from interp.experiments.redaction import redact_names, redact_paths
from interp.experiments.result import BASELINE
from interp.experiments.selection import resolve_score, select_best
from interp.metrics.auroc import linearize_auroc
from interp.metrics.base import define_percentage
from interp.metrics.evaluation import estimate_fractions, summarize_rates
from interp.metrics.intervals import Estimate, average_estimates
from interp.metrics.pope import POPE_SCORES, pope, score_answer
from interp.plots.results import plot_table
from interp.utils.storage import PathLike, hash_values

SCORES = POPE_SCORES | {
    "auroc": define_percentage("AUROC", "How well the log-odds of yes to no separate the labels.")
}
_COUNTS = ("unparsed", "tp", "fp", "tn", "fn", "n")
_SUMMARY_INTERVALS = ("accuracy_low", "accuracy_high", "f1_low", "f1_high")


@dataclass(frozen=True, eq=False)
class PopeResult:
    """The answers and scores that `ask_pope` returns."""

    answers: pd.DataFrame
    """A row per condition and question. `margin` is the first token's log-odds of yes to no."""
    settings: dict[str, Any]
    """The model, options, conditions and library versions."""
    images: Sequence[CocoSample] = ()
    """The images, for reports."""

    def __post_init__(self) -> None:
        if BASELINE not in self.answers["condition"].unique():
            raise ValueError(f"answers has no rows of the condition {BASELINE!r}. Include them.")

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per condition and subset, and with several subsets a "mean" of their rates.

        Each rate has a 95% interval, clustered by image, and a paired change from the baseline
        whose interval is simultaneous over the conditions.
        """
        return _build_table(self.answers)

    def get_best(self, score: str = "accuracy", *, subset: str | None = None) -> pd.Series:
        """Find the condition that improves a score the most, as `Result.get_best` does.

        Args:
            score: "accuracy", "precision", "recall", "f1" or "auroc".
            subset: The subset. By default, the mean of all.

        Returns:
            That condition's row of `table`, or the baseline's if none is significantly better.

        Raises:
            ValueError: There is no such score or subset.
        """
        return select_best(self.select_subset(subset), score, resolve_score(SCORES, score, None))

    def select_subset(self, subset: str | None = None) -> pd.DataFrame:
        """Select one subset's rows of `table`.

        Args:
            subset: The subset. By default, the mean of all.

        Returns:
            A row per condition, with an empty `flag`.

        Raises:
            ValueError: There is no such subset.
        """
        subsets = self.table["subset"].unique().tolist()
        if subset not in (None, *subsets):
            raise ValueError(f"subset={subset!r} is not available. Use one of: {subsets}.")
        rows = self.table[self.table["subset"] == (subset or subsets[-1])]
        return rows.reset_index(drop=True).assign(flag="")

    def plot(self, subset: str | None = None) -> Figure:
        """Plot each rate with its interval.

        Args:
            subset: The subset. By default, the mean of all.

        Returns:
            The figure.

        Raises:
            ValueError: There is no such subset.
        """
        return plot_table(self.select_subset(subset), {}, POPE_SCORES)

    def replace_labels(self, questions: Mapping[str, Sequence[PopeQuestion]]) -> "PopeResult":
        """Score the same answers against corrected labels, such as RePOPE's, without generating.

        Args:
            questions: The questions by subset, from `read_subsets`. They are matched to the answers
                by subset and `question_id`.

        Returns:
            A result with these labels, and without the questions that `questions` omits.

        Raises:
            ValueError: No question matches, or one has another image or text than was asked.
        """
        by_id = {(name, x.question_id): x for name, subset in questions.items() for x in subset}
        keys = list(zip(self.answers["subset"], self.answers["question_id"], strict=True))
        answers = self.answers[[key in by_id for key in keys]]
        matches = [by_id[key] for key in keys if key in by_id]
        if not matches:
            raise ValueError(
                f"questions has none of the result's questions. Its subsets are {list(questions)}."
            )
        for question, row in zip(matches, answers.itertuples(), strict=True):
            if (question.image_id, question.text) != (row.image_id, row.question):
                raise ValueError(
                    f"Question {row.question_id} of {row.subset!r} was {row.question!r} on image "
                    f"{row.image_id}, but is {question.text!r} on image {question.image_id} in "
                    "questions. Pass these questions to ask_pope instead."
                )
        answers = answers.assign(present=[question.present for question in matches])
        return replace(self, answers=answers.reset_index(drop=True))

    def save(self, path: PathLike) -> Path:
        """Write one JSON file, with no absolute paths, that `load_result` opens without a model.

        Args:
            path: The output file.

        Returns:
            The path of the file.

        Raises:
            ValueError: The extension of `path` denotes another format.
        """
        from interp.experiments.saved import save_pope_result  # It imports this module.

        return save_pope_result(self.redact_paths(), path)

    def export(self, folder: PathLike) -> Path:
        """Write table.csv and answers.csv, and delete the files of an earlier export.

        Args:
            folder: The output directory.

        Returns:
            The output directory.

        Raises:
            FileExistsError: A file that no export wrote, or that was edited, would be overwritten.
        """
        return export_pope_result(self.redact_paths(), folder)

    def redact_paths(self) -> "PopeResult":
        """Reduce absolute paths in the names and settings to file names.

        Returns:
            A redacted copy of this result.
        """
        answers = self.answers.copy()
        for column in ("condition", "subset"):
            answers[column] = answers[column].map(redact_names(answers[column].unique()))
        return replace(self, answers=answers, settings=redact_paths(self.settings))

    def __repr__(self) -> str:
        return self._get_summary().to_string(index=False)

    def _repr_html_(self) -> str:
        return self._get_summary().to_html(border=0, index=False)

    def _get_summary(self) -> pd.DataFrame:
        columns = [
            name
            for name in self.table
            if name in _SUMMARY_INTERVALS or not name.endswith(("_low", "_high", "_change"))
        ]
        return self.table[columns].round(1)


def _build_table(answers: pd.DataFrame) -> pd.DataFrame:
    image_indices, image_ids = pd.factorize(answers["image_id"])
    rows: dict[tuple[Any, Any], dict[str, Any]] = {}
    estimates: dict[tuple[Any, Any], dict[str, Estimate]] = {}
    indexed_answers = answers.assign(image_index=image_indices)
    for condition, condition_answers in indexed_answers.groupby("condition", sort=False):
        keys = []
        for subset, group in condition_answers.groupby("subset", sort=False):
            keys.append(key := (condition, subset))
            labels, texts = group["present"].tolist(), group["answer"].tolist()
            counts = pope(labels, texts)
            edition = hash_values(group["image_id"].tolist(), group["question"].tolist(), labels)[
                :8
            ]
            rows[key] = {name: counts[name] for name in _COUNTS} | {"edition": edition}
            estimates[key] = _estimate_scores(group, len(image_ids))
        if len(keys) > 1:
            totals = {name: sum(rows[key][name] for key in keys) for name in _COUNTS}
            rows[condition, "mean"] = totals | {"edition": ""}
            estimates[condition, "mean"] = {
                name: average_estimates([estimates[key][name] for key in keys])
                for name in estimates[keys[0]]
            }
    rates: dict[tuple[Any, Any], dict[str, float]] = {key: {} for key in rows}
    for subset in [subset for condition, subset in rows if condition == BASELINE]:
        keys = sorted((key for key in rows if key[1] == subset), key=lambda key: key[0] != BASELINE)
        for name in SCORES:
            baseline, *others = (estimates[key][name] for key in keys)
            score_rows = summarize_rates(name, [baseline, *others], [x - baseline for x in others])
            for key, row in zip(keys, score_rows, strict=True):
                rates[key] |= row
    return pd.DataFrame(
        {"condition": key[0], "subset": key[1]} | rates[key] | row for key, row in rows.items()
    )


def _estimate_scores(answers: pd.DataFrame, image_count: int) -> dict[str, Estimate]:
    """Return each of `SCORES` for the answers of one condition and subset."""
    present, image_indices = answers["present"].to_numpy(bool), answers["image_index"].to_numpy()
    fractions = np.array(list(map(score_answer, present.tolist(), answers["answer"])), float)
    estimates = {
        name: estimate_fractions(fractions[:, index], image_indices, image_count)
        for index, name in enumerate(POPE_SCORES)
    }
    auroc, influence = linearize_auroc(present, answers["margin"].to_numpy(float))
    image_influence = np.bincount(image_indices, influence, image_count)
    return estimates | {
        "auroc": Estimate(auroc, image_influence, estimates["accuracy"].trial_counts)
    }
