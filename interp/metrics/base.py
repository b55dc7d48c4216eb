"""What a metric is: scores that are computed from a generation and its example."""

import inspect
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from interp.utils.validation import validate_finite_float

Fractions = Sequence[tuple[float, float]] | np.ndarray
"""A numerator and a denominator for each score. A NaN numerator skips the example."""


@dataclass(frozen=True)
class Score:
    """The definition of one column of a result's table.

    Attributes:
        label: Its name in plots and reports.
        description: What it measures.
        higher_is_better: The direction of an improvement, or None if it has none.
        bounds: The lowest and the highest possible value, if it has both.
        unit: The unit, such as "%".
        tested_by: Another score whose change decides whether this one's improvement is significant.
    """

    label: str
    description: str
    higher_is_better: bool | None = True
    bounds: tuple[float, float] | None = None
    unit: str = ""
    tested_by: str | None = None

    @property
    def change_unit(self) -> str:
        """The unit of a difference between two values."""
        return "points" if self.unit == "%" else self.unit


def define_percentage(label: str, description: str, higher_is_better: bool | None = True) -> Score:
    """Return a score from 0 to 100."""
    return Score(label, description, higher_is_better, (0, 100), "%")


class BaseMetric(ABC):
    """One or more scores. Each is a sum of numerators over a sum of denominators."""

    name: str
    """The metric's name where `metrics` is not a mapping."""
    scores: Mapping[str, Score]
    """The scores by name. The first is the default of `Result.get_best`."""
    guard_text: bool | None = False

    @abstractmethod
    def compute_fractions(self, generation: Any, example: Any) -> Fractions:
        """Score one generation.

        Args:
            generation: The model's output.
            example: Its input.

        Returns:
            A numerator and a denominator for each of `scores`.

        Raises:
            TypeError: A function returns something other than a number.
            ValueError: The ground truth is malformed, or the value is out of range.
        """

    def read_reference(self, example: Any) -> Any:
        """Read and validate the ground truth of an example.

        Args:
            example: The example.

        Returns:
            What a generation is compared with.

        Raises:
            ValueError: The ground truth is missing or malformed.
        """
        return None

    def __call__(self, generation: Any, example: Any) -> float:
        """Return the first score of one generation."""
        numerator, denominator = self.compute_fractions(generation, example)[0]
        return float(numerator / denominator) if denominator else math.nan


class Metric(BaseMetric):
    """A function as a metric, with its direction and range. A bare function has the defaults.

    Args:
        function: Takes a generation and its `Example`, and returns a number on any scale, or NaN to
            skip the example.
        higher_is_better: The direction that `Result.get_best` and reports treat as an improvement.
        bounds: The lowest and the highest possible value, for intervals that stay within them. By
            default there are none, unless every value is 0 or 1, or 0 or 100.
        guard_text: Whether a condition cannot be best if it loops, refuses or only shortens the
            text. By default this applies if the baseline's texts are longer than short answers.
        description: What the function measures, for reports.

    Raises:
        TypeError: `function` does not take two arguments.
        ValueError: `bounds` is not an increasing pair of finite numbers.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], float],
        *,
        higher_is_better: bool = True,
        bounds: tuple[float, float] | None = None,
        guard_text: bool | None = None,
        description: str = "",
    ) -> None:
        try:
            inspect.signature(function).bind("generation", "example")
        except (TypeError, ValueError):
            raise TypeError(
                "A metric must be a function of two arguments, as in `lambda generation, example: "
                f'generation.text == example.metadata["answer"]`, got {function!r:.80}.'
            ) from None
        if bounds is not None:
            low, high = (validate_finite_float("bounds", bound) for bound in bounds)
            if low >= high:
                raise ValueError(f"bounds must be (lowest, highest), got {bounds}.")
            bounds = low, high
        self.function, self.bounds, self.guard_text = function, bounds, guard_text
        self.name = getattr(function, "__name__", type(function).__name__)
        description = description or "The mean of a custom metric, on its own scale."
        self.scores = {self.name: Score("", description, higher_is_better, bounds)}

    def compute_fractions(self, generation: Any, example: Any) -> Fractions:
        value = self.function(generation, example)
        if not isinstance(value, numbers.Real) and getattr(value, "ndim", None) != 0:
            raise TypeError(
                f"the function returned {value!r:.80}. Return a number, or NaN to skip the example"
            )
        value, (low, high) = float(value), self.bounds or (-math.inf, math.inf)
        if math.isinf(value) or value < low or value > high:
            valid_range = f"within bounds={self.bounds}" if self.bounds else "finite"
            raise ValueError(f"the function returned {value}, which is not {valid_range}")
        return [(value, 1)]


MetricLike = BaseMetric | Callable[[Any, Any], float]
Metrics = Mapping[str, MetricLike] | Iterable[MetricLike] | MetricLike
"""Metrics or functions by name, or one or several under their own names."""


def normalize_metrics(metrics: Metrics) -> dict[str, BaseMetric]:
    """Return each metric by name, with functions wrapped in `Metric`.

    Raises:
        TypeError: An item is not a metric or a function of two arguments, or has no name.
        ValueError: Two metrics have the same name.
    """

    def wrap_function(metric: Any) -> BaseMetric:
        if isinstance(metric, type) and issubclass(metric, BaseMetric):
            raise TypeError(f"metrics has the class {metric.__name__}. Pass {metric.__name__}().")
        return metric if isinstance(metric, BaseMetric) else Metric(metric)

    named: dict[str, BaseMetric]
    if isinstance(metrics, Mapping):
        named = {name: wrap_function(metric) for name, metric in metrics.items()}
    else:
        items = metrics if isinstance(metrics, Iterable) else [metrics]
        wrapped = list(map(wrap_function, [items] if isinstance(items, str) else items))
        named = {metric.name: metric for metric in wrapped}
        if len(named) < len(wrapped):
            raise ValueError('Two metrics have the same name. Pass {"name": metric, ...}.')
    for name in named:
        if not isinstance(name, str) or name in ("", "<lambda>"):
            raise TypeError(f'A metric needs a name, as in {{"accuracy": ...}}, got {name!r}.')
    return named


def name_scores(name: str, metric: BaseMetric) -> dict[str, Score]:
    """Return the scores by table column.

    A single score takes the metric's `name`. Several keep their own names, prefixed with `name` if
    that is not the metric's default.
    """
    if len(metric.scores) == 1:
        [score] = metric.scores.values()
        return {name: replace(score, label=(name == metric.name and score.label) or name)}
    prefix = "" if name == metric.name else f"{name}_"
    return {
        prefix + score_name: replace(
            score,
            label=f"{name} {score.label}" if prefix else score.label,
            tested_by=score.tested_by and prefix + score.tested_by,
        )
        for score_name, score in metric.scores.items()
    }


def read_metadata(example: Any, key: str) -> Any:
    """Return `example.metadata[key]`, or raise ValueError if it is absent, None or NaN."""
    if key not in example.metadata:
        keys = list(example.metadata.keys())  # Iterating over a pandas row gives its values.
        raise ValueError(f"metadata has no key {key!r}, only {keys!r:.200}")
    if is_missing(value := example.metadata[key]):
        raise ValueError(f"metadata[{key!r}] has no value")
    return value


def is_missing(value: Any) -> bool:
    """Return whether `value` is what an empty cell of a table becomes."""
    if isinstance(value, str):
        return not value.strip()
    is_nan = isinstance(value, numbers.Real) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"
