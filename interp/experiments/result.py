"""The scores of several conditions on the same examples."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from interp.data.captions import get_image_fields
from interp.data.coco import Coco, CocoSample
from interp.data.examples import Example
from interp.data.images import ImageInput, split_images
from interp.experiments.example_records import (
    format_prompt,
)
from interp.experiments.export import export_caption_result
from interp.experiments.image_records import (
    assign_image_ids,
    find_example_indices,
)
from interp.experiments.redaction import redact_columns, redact_names, redact_paths
from interp.experiments.result_table import (
    CONTROL_COLUMNS,
    build_coordinate_table,
    build_equal_length_table,
)
from interp.experiments.score_table import ScoreTable
from interp.experiments.scoring import evaluate_metrics, validate_column_names, validate_references
from interp.experiments.selection import select_best
from interp.metrics.answers import AnswerLogProb
from interp.metrics.base import Metric, Metrics, normalize_metrics
from interp.metrics.chair import Chair
from interp.metrics.chair_metric import ChairEvaluation, ChairMetric
from interp.metrics.evaluation import Evaluation
from interp.plots.heatmaps import plot_heatmaps
from interp.plots.results import plot_table
from interp.plots.tradeoff import plot_tradeoff
from interp.utils.storage import PathLike

BASELINE = "baseline"


class Caption(NamedTuple):
    """The fields of a generation that a saved result stores."""

    text: str
    token_ids: list[int]
    ended: bool
    continuation: Sequence[int] = ()
    logprobs: list[float] | None = None


class Result:
    """The texts and scores that `compare` and the sweeps return.

    Args:
        photos: The images, or examples. Without labels or metrics, CHAIR and recall are NaN.
        generations: Each condition's generation for each image, with "baseline" first.
        columns: Additional table columns for each condition: its value on each axis of a sweep,
            and for a control its `control` and `of`.
        settings: The model, options, conditions and library versions.
        evaluations: Each metric's values. By default, CHAIR's if the images have labels.
        image_ids: A number for each example, equal for those that share an image. By default it is
            derived from the images.
        generated: False if `generations` are reference answers that the model only scored.

    Attributes:
        examples: The examples. `photos` has their images.
        columns: The additional table columns of every condition.
    """

    def __init__(
        self,
        photos: Sequence[ImageInput | Example],
        generations: Mapping[str, Sequence[Any]],
        columns: Mapping[str, Mapping[str, Any]] | None = None,
        settings: Mapping[str, Any] | None = None,
        *,
        evaluations: Mapping[str, Evaluation] | None = None,
        image_ids: Sequence[int] | np.ndarray | None = None,
        generated: bool = True,
    ) -> None:
        self.settings = dict(settings or {})
        self.examples = [
            item if isinstance(item, Example) else Example(item, None, {"index": index})
            for index, item in enumerate(photos)
        ]
        images = [example.image for example in self.examples]
        self.labelled = all(isinstance(image, CocoSample) for image in images)
        self.photos: Sequence[ImageInput] = Coco(images) if self.labelled else images  # type: ignore[arg-type]
        self.generations = {BASELINE: generations[BASELINE], **generations}
        self.generated = generated
        self.image_ids = np.asarray(assign_image_ids(images) if image_ids is None else image_ids)
        self.columns = {name: (columns or {}).get(name, {}) for name in self.generations}
        if evaluations is None:
            evaluations = evaluate_metrics({"chair": ChairMetric()} if self.labelled else {}, self)
        self.evaluations = dict(evaluations)

    @cached_property
    def axes(self) -> dict[str, list[Any]]:
        """The values of each axis of a sweep, in the order given. Empty for `compare`."""
        rows = list(self.columns.values())[1:]
        names = [
            name
            for name in (rows[0] if rows else ())
            if name not in CONTROL_COLUMNS and all(name in row for row in rows)
        ]
        return {name: list(dict.fromkeys(row[name] for row in rows)) for name in names}

    @cached_property
    def score_table(self) -> ScoreTable:
        """The definitions of the scores, and the table under each one's flags."""
        rows = [{"condition": name, **row} for name, row in self.columns.items()]
        generations = list(self.generations.values()) if self.generated else None
        return ScoreTable(
            build_coordinate_table(rows), self.evaluations, generations, self.image_ids
        )

    @cached_property
    def chair(self) -> dict[str, Chair]:
        """Each condition's CHAIR scores, and those of each of its captions."""
        return dict(zip(self.generations, self._chair_evaluation.chairs, strict=True))

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per condition: its scores, intervals, change from the baseline, and any flag.

        The `_change_low` and `_change_high` intervals of a score are simultaneous over the rows.
        `flag` is for the first score.
        """
        return self.score_table.build_table()

    @cached_property
    def equal_length(self) -> pd.DataFrame:
        """Each condition beside the baseline, with each image's two captions cut to the shorter."""
        conditions = {name: scored for name, scored in self.chair.items() if name != BASELINE}
        return build_equal_length_table(conditions, self.chair[BASELINE])

    @cached_property
    def breaks(self) -> pd.DataFrame:
        """Each condition's scores before and after its captions' first line break."""
        return pd.DataFrame(
            {"condition": name, "part": segment, **segment_scores.scores}
            for name, scored in self.chair.items()
            for segment, segment_scores in scored.split_at_line_break().items()
        )

    @cached_property
    def captions(self) -> pd.DataFrame:
        """A row per condition and example: the text, its scores and its defects."""
        fields = [get_image_fields(x if self.labelled else split_images(x)) for x in self.photos]
        if len(set(prompts := [format_prompt(x.prompt) for x in self.examples])) > 1:
            fields = [x | {"prompt": prompt} for x, prompt in zip(fields, prompts, strict=True)]
        table = pd.DataFrame(
            {"condition": name, **example_fields, "caption": output.text}
            for name, outputs in self.generations.items()
            for example_fields, output in zip(fields, outputs, strict=True)
        )
        return pd.concat([table, self.score_table.build_text_table(table.columns)], axis=1)

    @property
    def best(self) -> pd.Series:
        """The result of `get_best` for the first metric."""
        return self.get_best()

    def get_best(
        self, score: str | None = None, *, higher_is_better: bool | None = None
    ) -> pd.Series:
        """Find the condition that improves a score the most, if any does so significantly.

        A condition qualifies if it is not a control, has no flag, and the interval of its change,
        corrected for the number of conditions, excludes 0. For CHAIR_S that is the interval of
        `failure_rate`, which also counts degenerate captions.

        Args:
            score: The name of a metric or of one of its scores. By default, the first metric.
            higher_is_better: The direction. By default the score's own, and True for a function.

        Returns:
            That condition's row of `table`, or else the baseline's. Its `passed_over` gives the
            reason against each condition with a better point estimate.

        Raises:
            ValueError: The result has no such score.
        """
        column, definition = self.score_table.resolve_score(score, higher_is_better)
        table = self.score_table.build_table(column, higher_is_better)
        return select_best(table, column, definition)

    def rank_by_point_estimate(
        self, score: str | None = None, *, ascending: bool | None = None
    ) -> pd.DataFrame:
        """Sort the conditions by a score, with no significance test, to choose a setting to test.

        The first row's score is biased by selection, so evaluate it on other images.

        Args:
            score: A numeric column of `table`. By default the first metric's, which for CHAIR is
                `failure_rate`.
            ascending: Whether the lowest value is first. By default a metric's best value is.

        Returns:
            The rows of `table` except the baseline's, with flagged rows and controls last.

        Raises:
            ValueError: `score` is not a numeric column, or needs labels that the images lack.
        """
        return self.score_table.rank_conditions(score, ascending)

    def compute_metrics(self, metrics: Metrics) -> "Result":
        """Score the texts with more metrics, without generating them again.

        Args:
            metrics: As in `compare`. A metric replaces an earlier one of the same name.

        Returns:
            A result with these metrics first, and then the earlier ones.

        Raises:
            MetricError: A metric fails on a generation.
            ValueError: An example lacks a metric's ground truth, or a metric needs the model.
        """
        named_metrics = normalize_metrics(metrics)
        if not self.generated or any(isinstance(x, AnswerLogProb) for x in named_metrics.values()):
            raise ValueError(
                "compute_metrics scores generated texts, and AnswerLogProb generates none and "
                "needs the model. Pass all the metrics to compare."
            )
        earlier = {name: x for name, x in self.evaluations.items() if name not in named_metrics}
        used_names = [*self.axes, *(column for x in earlier.values() for column in x.scores)]
        validate_column_names(named_metrics, used_names)
        validate_references(named_metrics, self.examples)
        return self._replace(evaluations=evaluate_metrics(named_metrics, self) | earlier)

    def measure(self, **measures: Callable[[str], float]) -> pd.DataFrame:
        """Compute custom scores, as in `result.measure(red=lambda text: text.count("red"))`.

        Args:
            **measures: For each score name, a function from a text to a number, or NaN to skip it.

        Returns:
            One row per condition, with each score's mean and its change from the baseline with a
            simultaneous paired 95% interval, and the condition's length, loop rate and flag.

        Raises:
            MetricError: A function raises an exception or returns infinity.
        """

        def wrap_measure(function: Callable[[str], float]) -> Metric:
            return Metric(lambda generation, _: function(generation.text))

        metrics = {name: wrap_measure(function) for name, function in measures.items()}
        tables = [pd.DataFrame(x.rows) for x in evaluate_metrics(metrics, self).values()]
        summary = self.table.filter(
            [x for x in ("length", "loop_rate", "flag") if x not in measures]
        )
        return pd.concat([self.score_table.coordinates, *tables, summary], axis=1)

    def on(self, photos: Iterable[ImageInput | Example]) -> "Result":
        """Restrict the result to a subset of its examples.

        Args:
            photos: Items of `self.examples`, or items of `self.photos` for all of their examples.

        Returns:
            A result with only those examples, in the given order.

        Raises:
            ValueError: `photos` is empty, or has an item that is not in the result.
        """
        indices = find_example_indices(self.examples, photos)
        return self._replace(
            photos=[self.examples[index] for index in indices],
            generations={
                name: [x[index] for index in indices] for name, x in self.generations.items()
            },
            evaluations={name: x.select_examples(indices) for name, x in self.evaluations.items()},
            image_ids=self.image_ids[indices],
        )

    def plot(
        self,
        score: str | None = None,
        *,
        higher_is_better: bool | None = None,
        heatmap: bool = True,
    ) -> Figure:
        """Plot the metrics, beside the scores that show whether the texts degenerated.

        Args:
            score: The score to draw first, as in `get_best`.
            higher_is_better: As in `get_best`.
            heatmap: Whether a sweep of two or more axes is drawn as heatmaps of the changes from
                the baseline. Otherwise each score is drawn with its interval along the first axis.

        Returns:
            The figure, which fits a width of 600 pixels.

        Raises:
            ValueError: The result has no such score.
        """
        table = self.score_table.build_table(score, higher_is_better)
        heatmap = heatmap and len(self.axes) > 1
        scores = self.score_table.select_scores(score, higher_is_better, brief=heatmap)
        return (plot_heatmaps if heatmap else plot_table)(table, self.axes, scores)

    def plot_tradeoff(self) -> Figure:
        """Plot CHAIR_S against recall. An improvement lies below the truncated baseline's curve.

        Returns:
            The figure.

        Raises:
            ValueError: The images have no labels.
        """
        evaluation = self._chair_evaluation
        table = self._replace(evaluations={"chair": evaluation}).table
        curve = pd.DataFrame(evaluation.chairs[0].compute_truncation_curve())
        return plot_tradeoff(table, curve, evaluation.scores)

    def save(self, path: PathLike) -> Path:
        """Write one JSON file, with no absolute paths, that `load_result` opens without a model.

        It has the texts, the metrics' values, and the examples' prompts and metadata.

        Args:
            path: The output file.

        Returns:
            The path of the file.

        Raises:
            ValueError: The extension of `path` denotes another format.
        """
        from interp.experiments.saved import save_caption_result  # It imports this module.

        return save_caption_result(self.redact_paths(), path)

    def export(self, folder: PathLike) -> Path:
        """Write table.csv, captions.csv and each condition's JSON Lines for other CHAIR scripts.

        Args:
            folder: The output directory. The files of an earlier export to it are deleted.

        Returns:
            The output directory.

        Raises:
            FileExistsError: A file that no export wrote, or that was edited, would be overwritten.
        """
        return export_caption_result(self.redact_paths(), folder)

    def redact_paths(self) -> "Result":
        """Reduce absolute paths in the names and settings to file names.

        Returns:
            A redacted copy of this result.
        """
        names = redact_names(self.generations)
        return self._replace(
            generations={names[name]: outputs for name, outputs in self.generations.items()},
            columns=redact_columns(self.columns, names),
            settings=redact_paths(self.settings),
        )

    def __repr__(self) -> str:
        return self.score_table.build_summary(self.table).to_string()

    def _repr_html_(self) -> str:
        return self.score_table.build_summary(self.table).to_html(border=0)

    @cached_property
    def _chair_evaluation(self) -> ChairEvaluation:
        for evaluation in self.evaluations.values():
            if isinstance(evaluation, ChairEvaluation):
                return evaluation
        if not (self.labelled and self.generated):
            raise ValueError(
                "CHAIR needs captions and ground-truth labels, which this result lacks. Use images "
                "from load_coco, or pass ChairMetric in metrics."
            )
        return self._replace(evaluations=None)._chair_evaluation

    def _replace(self, **changes: Any) -> "Result":
        arguments: dict[str, Any] = {
            "photos": self.examples,
            "generations": self.generations,
            "columns": self.columns,
            "settings": self.settings,
            "evaluations": self.evaluations,
            "image_ids": self.image_ids,
            "generated": self.generated,
        }
        return Result(**arguments | changes)
