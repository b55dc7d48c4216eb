"""Validate metrics against the examples before a run, and apply them to its generations."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from interp.data.examples import Example, format_indices
from interp.metrics.base import BaseMetric, Metric, is_missing, name_scores, read_metadata
from interp.metrics.chair_metric import ChairEvaluation, ChairMetric
from interp.metrics.evaluation import SCORE_SUFFIXES, Evaluation

RESERVED_COLUMNS = ("condition", "control", "of", "n", "flag", "passed_over")
_COLUMN_SUFFIXES = (*SCORE_SUFFIXES, "_n")
_MAX_TRIAL_CALLS = 64


class MetricError(ValueError):
    """A metric failed on a generation.

    Attributes:
        result: The result without that metric. It has every text, for `Result.compute_metrics`.
    """

    result: Any = None


def validate_column_names(metrics: Mapping[str, BaseMetric], used_names: Collection[str]) -> None:
    """Raise ValueError if a metric's column is in `used_names` or is another metric's."""
    if conflict := find_column_conflict(metrics, used_names):
        raise ValueError(
            f"The metric {conflict[0]!r} needs the table column {conflict[1]!r}, which is in use. "
            "Give the metric another name."
        )


def find_column_conflict(
    metrics: Mapping[str, BaseMetric], used_names: Collection[str]
) -> tuple[str, str] | None:
    """Return the first metric that needs a column that is in use, and that column."""
    columns = {*used_names, *RESERVED_COLUMNS}
    for name, metric in metrics.items():
        for column in (
            x + suffix for x in name_scores(name, metric) for suffix in _COLUMN_SUFFIXES
        ):
            if column in columns:
                return name, column
            columns.add(column)
    return None


def validate_references(metrics: Mapping[str, BaseMetric], examples: Sequence[Example]) -> None:
    """Raise ValueError that names the examples whose ground truth a built-in metric rejects."""
    for name, metric in metrics.items():
        errors = {}
        for index, example in enumerate(examples):
            try:
                metric.read_reference(example)
            except ValueError as error:
                errors[index] = str(error)
        _raise_example_errors(name, errors)


def validate_functions(
    metrics: Mapping[str, BaseMetric],
    examples: Sequence[Example],
    build_placeholder: Callable[[Example], Any],
) -> None:
    """Raise ValueError that names the examples whose metadata a user's function cannot read.

    Each function is called on a placeholder generation for one example of each metadata layout.
    Other errors may be due to the placeholder, so they are left for the real generations to raise.
    """
    indices_by_layout = defaultdict(list)
    for index, example in enumerate(examples):
        layout = frozenset((key, is_missing(value)) for key, value in example.metadata.items())
        indices_by_layout[layout].append(index)
    for name, metric in metrics.items():
        if not isinstance(metric, Metric):
            continue
        errors: dict[int, str] = {}
        for indices in list(indices_by_layout.values())[:_MAX_TRIAL_CALLS]:
            example = examples[indices[0]]
            if message := _find_metadata_error(metric, build_placeholder(example), example):
                errors |= dict.fromkeys(indices, message)
        _raise_example_errors(name, errors)


def evaluate_metrics(
    metrics: Mapping[str, BaseMetric],
    result: Any,
    references: Mapping[str, Mapping[str, Sequence[Any]]] | None = None,
) -> dict[str, Evaluation]:
    """Apply `evaluate_metric` to the generations of `result`, which a `MetricError` then holds.

    A metric that is named in `references` gets those scored answers in place of the generations.
    """
    outputs = dict.fromkeys(metrics, result.generations) | dict(references or {})
    try:
        return {
            name: evaluate_metric(name, metric, outputs[name], result.examples, result.image_ids)
            for name, metric in metrics.items()
        }
    except MetricError as error:
        error.result = result
        raise


def evaluate_metric(
    name: str,
    metric: BaseMetric,
    generations: Mapping[str, Sequence[Any]],
    examples: Sequence[Example],
    image_ids: np.ndarray,
) -> Evaluation:
    """Score each condition's generation for each example.

    Raises:
        MetricError: The metric raised an exception or returned an invalid value.
    """
    scores = name_scores(name, metric)
    if isinstance(metric, ChairMetric):
        # Conditions of a sweep often leave a caption unchanged, so each text is scored once.
        score_caption, ids = cache(metric.score_caption), image_ids.tolist()
        references = list(map(metric.read_reference, examples))
        captions = [
            list(map(score_caption, ids, (output.text for output in outputs), references))
            for outputs in generations.values()
        ]
        fractions = np.array([list(map(metric.get_caption_fractions, x)) for x in captions], float)
        return ChairEvaluation(
            scores, fractions, image_ids, metric.guard_text, metric=metric, captions=captions
        )
    fractions = np.empty((len(generations), len(examples), len(scores), 2))
    for row, (condition, outputs) in zip(fractions, generations.items(), strict=True):
        for index, (output, example) in enumerate(zip(outputs, examples, strict=True)):
            try:
                row[index] = metric.compute_fractions(output, example)
            except Exception as error:
                raise MetricError(
                    f"The metric {name!r} failed on {format_indices('example', [index])} under "
                    f"the condition {condition!r}, whose text is {output.text!r:.200}: "
                    f"{type(error).__name__}: {error}. No text is lost: correct the metric, and "
                    "call compute_metrics on this exception's `result` attribute, or repeat a call "
                    "that stores its texts."
                ) from error
    return Evaluation(scores, fractions, image_ids, metric.guard_text)


class _TrackedMetadata(dict[str, Any]):
    """Records the keys that are read by subscription."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        super().__init__(metadata)
        self.read_keys: list[str] = []

    def __getitem__(self, key: str) -> Any:
        self.read_keys.append(key)
        return super().__getitem__(key)


def _find_metadata_error(metric: Metric, placeholder: Any, example: Example) -> str | None:
    """Return the fault, if the function fails on a missing value or scores in spite of one."""
    metadata = _TrackedMetadata(example.metadata)
    try:
        if math.isnan(metric(placeholder, replace(example, metadata=metadata))):
            return None
        keys = [x for x in metadata.read_keys if not isinstance(metadata.get(x, ""), str)]
    except Exception:
        keys = metadata.read_keys[-1:]
    try:
        for key in keys:
            read_metadata(example, key)
    except ValueError as error:
        return f"{error} (a function may return NaN for it, or read an optional key with .get)"
    return None


def _raise_example_errors(name: str, errors: Mapping[int, str]) -> None:
    if indices := sorted(errors):
        raise ValueError(
            f"The metric {name!r} cannot score {format_indices('example', indices)}. In example "
            f"{indices[0]}, {errors[indices[0]]}. Correct or remove such examples."
        )
