"""A metric's values for every condition and example, and the table columns that summarize them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from interp.metrics.base import Score
from interp.metrics.intervals import (
    Estimate,
    compute_changes,
    compute_mean_interval,
    compute_rate_interval,
    estimate_ratio,
)

SCORE_SUFFIXES = ("", "_low", "_high", "_change", "_change_low", "_change_high")
"""The columns of each score."""
Rows = list[dict[str, float]]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The values of one metric. The first condition is the baseline.

    Attributes:
        scores: The scores by table column.
        fractions: Each score's numerator and denominator. A skipped example's numerator is NaN.
        image_ids: The image of each example. Intervals are clustered by it.
        guard_text: As in `Metric`.
    """

    scores: Mapping[str, Score]
    fractions: Float[np.ndarray, "condition example score 2"]
    image_ids: Int[np.ndarray, "example"]
    guard_text: bool | None = False

    @cached_property
    def rows(self) -> Rows:
        """For each condition, each score with its interval, and its change from the baseline."""
        return merge_rows(*map(self._summarize_score, self.scores))

    def get_values(self, column: str) -> Float[np.ndarray, "condition example"]:
        """Return a score of each generation. It is NaN where skipped or undefined."""
        numerators, denominators = np.moveaxis(self._get_fractions(column), -1, 0)
        return numerators / np.where(denominators, denominators, np.nan)

    def find_skipped(self, column: str) -> Bool[np.ndarray, "condition example"]:
        """Return which generations a score skips."""
        return np.isnan(self._get_fractions(column)[..., 0])

    def select_examples(self, indices: Sequence[int]) -> Self:
        """Return the values of the examples at `indices`."""
        return replace(
            self, fractions=self.fractions[:, indices], image_ids=self.image_ids[list(indices)]
        )

    def impute_worst(
        self, column: str, mask: Bool[np.ndarray, "condition example"], higher_is_better: bool
    ) -> "Evaluation":
        """Return one score, with its worst observed or possible value wherever `mask` is set."""
        candidates = self._get_bounds(column) or self.get_values(column)
        fractions = self._get_fractions(column).copy()
        fractions[mask] = (np.nanmin if higher_is_better else np.nanmax)(candidates), 1
        return Evaluation({column: self.scores[column]}, fractions[:, :, None], self.image_ids)

    def _get_fractions(self, column: str) -> Float[np.ndarray, "condition example 2"]:
        return self.fractions[:, :, list(self.scores).index(column)]

    def _get_bounds(self, column: str) -> tuple[float, float] | None:
        """Return the score's bounds. One that declares none has them if its values are binary."""
        if bounds := self.scores[column].bounds:
            return bounds
        values = self.get_values(column)
        values = values[~np.isnan(values)]
        return next((x for x in ((0, 1), (0, 100)) if np.isin(values, x).all()), None)

    def _summarize_score(self, column: str) -> Rows:
        image_indices = np.unique(self.image_ids, return_inverse=True)[1]
        fractions, skipped = self._get_fractions(column), self.find_skipped(column)

        def estimate_score(index: int, excluded: np.ndarray) -> Estimate:
            included_fractions = np.where(excluded[:, None], 0, fractions[index])
            return estimate_fractions(included_fractions, image_indices)

        estimates = [estimate_score(index, mask) for index, mask in enumerate(skipped)]
        # A change is paired, so it covers only the examples that both conditions score.
        differences = [
            estimates[index] - estimates[0]
            if np.array_equal(mask, skipped[0])
            else estimate_score(index, mask | skipped[0]) - estimate_score(0, mask | skipped[0])
            for index, mask in enumerate(skipped)
        ][1:]
        if bounds := self._get_bounds(column):
            rows = summarize_rates(column, estimates, differences, bounds)
        else:
            rows = _summarize_means(column, estimates, differences, self.get_values(column))
        if skipped.any():
            rows = merge_rows(rows, [{f"{column}_n": int((~mask).sum())} for mask in skipped])
        return rows


def estimate_fractions(
    fractions: Float[np.ndarray, "example 2"],
    image_indices: Int[np.ndarray, "example"],
    image_count: int = 0,
) -> Estimate:
    """Pool the examples' fractions. The estimate's arrays have at least `image_count` images."""
    return estimate_ratio(*(np.bincount(image_indices, x, image_count) for x in fractions.T))


def summarize_rates(
    column: str,
    estimates: Sequence[Estimate],
    differences: Sequence[Estimate],
    bounds: tuple[float, float] = (0, 100),
) -> Rows:
    """Return the table columns of a bounded score.

    Args:
        column: The score's column.
        estimates: Its estimate under each condition, with the baseline first.
        differences: Its paired difference from the baseline under each other condition.
        bounds: Its lowest and highest possible value.
    """
    intervals = [compute_rate_interval(estimate, bounds) for estimate in estimates]
    changes = compute_changes(column, [None, *differences], bounds[1] - bounds[0])
    return merge_rows(_build_interval_rows(column, estimates, intervals), changes)


def compute_mean_changes(name: str, samples: ArrayLike, image_ids: ArrayLike) -> Rows:
    """Return the change columns of a mean, given its value for each condition and example."""
    values = np.array(samples, float)
    fractions = np.stack([values, np.ones_like(values)], axis=-1)[:, :, None]
    rows = Evaluation({name: Score(name, "")}, fractions, np.asarray(image_ids)).rows
    return [{name + suffix: row[name + suffix] for suffix in SCORE_SUFFIXES[3:]} for row in rows]


def merge_rows(*tables: Rows) -> Rows:
    """Join tables that have the same rows and different columns."""
    return [
        {column: value for row in rows for column, value in row.items()}
        for rows in zip(*tables, strict=True)
    ]


def _summarize_means(
    column: str,
    estimates: Sequence[Estimate],
    differences: Sequence[Estimate],
    values: Float[np.ndarray, "condition example"],
) -> Rows:
    """Return the table columns of a score whose range is known only from its `values`."""
    lows, highs = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    default_range = np.fmax.reduce(highs) - np.fmin.reduce(lows) or 1
    intervals = [
        compute_mean_interval(estimate, value_range or default_range)
        for estimate, value_range in zip(estimates, highs - lows, strict=True)
    ]
    pair_ranges = np.fmax(highs, highs[0]) - np.fmin(lows, lows[0])
    ranges = [value_range or default_range for value_range in pair_ranges]
    changes = compute_changes(column, [None, *differences], ranges, bounded=False)
    return merge_rows(_build_interval_rows(column, estimates, intervals), changes)


def _build_interval_rows(
    column: str, estimates: Sequence[Estimate], intervals: Sequence[tuple[float, float]]
) -> Rows:
    return [
        {column: estimate.value, f"{column}_low": low, f"{column}_high": high}
        for estimate, (low, high) in zip(estimates, intervals, strict=True)
    ]
