"""95% confidence intervals for scores that are pooled over images.

Observations of one image are correlated, so every variance is computed from per-image totals.

- A rate has a Clopper-Pearson interval at its effective sample size, as proposed by Korn and
  Graubard for clustered surveys. It has a positive width at a count of zero.
- A paired change has a t interval on the per-image changes plus two pseudo-observations, one of
  each sign. For a binary score this is Bonett and Price's adjustment.
- The changes of several conditions from one baseline have simultaneous intervals: the critical
  value is the 95th percentile of the maximum absolute statistic, given their correlation.
- A score without bounds may be heavy-tailed. Its pseudo-observations are as large as the largest
  observation, and the limit on the side of its longer tail gets a Cornish-Fisher correction.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import special

_ALPHA = 0.05
_MAX_STATISTIC_DRAWS = 4000
_DESIGN_EFFECT_PRIOR_EVENTS = 2
_SKEWNESS_FACTOR = 3
"""The samples that miss a long tail also underestimate its skewness, so that is scaled up."""


@dataclass(frozen=True, eq=False)
class Estimate:
    """A score, linearized over images so that it can be paired with another on the same images."""

    value: float
    """NaN if the score is undefined."""
    influence: Float[np.ndarray, "image"]
    """Each image's contribution to the error of `value`. The contributions sum to 0."""
    trial_counts: Float[np.ndarray, "image"]
    """The number of observations of each image, such as its object mentions or questions."""

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Return the paired difference from a score on the same images."""
        trial_counts = (self.trial_counts + other.trial_counts) / 2
        return Estimate(self.value - other.value, self.influence - other.influence, trial_counts)

    @property
    def standard_error(self) -> float:
        """The cluster-robust standard error. NaN for fewer than two images."""
        image_count = len(self.influence)
        correction = image_count / (image_count - 1) if image_count > 1 else np.nan
        return float(np.sqrt(correction * (self.influence @ self.influence)))

    @property
    def effective_image_count(self) -> float:
        """Kish's effective number of images, given their unequal `trial_counts`."""
        return float(self.trial_counts.sum() ** 2 / (self.trial_counts @ self.trial_counts))


def estimate_ratio(
    numerators: Float[np.ndarray, "image"], denominators: Float[np.ndarray, "image"]
) -> Estimate:
    """Estimate `sum(numerators) / sum(denominators)`, which is NaN for a zero denominator."""
    total = denominators.sum() or np.nan
    value = numerators.sum() / total
    return Estimate(float(value), (numerators - value * denominators) / total, denominators)


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Estimate the unweighted mean of several scores whose arrays index the same images."""
    return Estimate(
        float(np.mean([estimate.value for estimate in estimates])),
        np.mean([estimate.influence for estimate in estimates], axis=0),
        np.sum([estimate.trial_counts for estimate in estimates], axis=0),
    )


def compute_rate_interval(
    estimate: Estimate, bounds: tuple[float, float] = (0, 100)
) -> tuple[float, float]:
    """Compute the 95% interval of a score within `bounds`. It is NaN if `estimate.value` is."""
    if np.isnan(estimate.value):
        return np.nan, np.nan
    offset, scale = bounds[0], bounds[1] - bounds[0]
    rate = min(max((estimate.value - offset) / scale, 0), 1)
    trial_count = estimate.trial_counts.sum()
    # With few events the data cannot show their correlation within an image, so the design effect
    # is shrunk towards its value under perfect correlation.
    max_design_effect = trial_count / estimate.effective_image_count
    cluster_variance = (trial_count / scale) ** 2 * (estimate.influence @ estimate.influence)
    design_effect = (cluster_variance + _DESIGN_EFFECT_PRIOR_EVENTS * max_design_effect) / (
        trial_count * rate * (1 - rate) + _DESIGN_EFFECT_PRIOR_EVENTS
    )
    sample_size = trial_count / max(design_effect, 1)
    successes, failures = sample_size * rate, sample_size * (1 - rate)
    low = special.betaincinv(successes, failures + 1, _ALPHA / 2) if successes else 0
    high = special.betaincinv(successes + 1, failures, 1 - _ALPHA / 2) if failures else 1
    return float(offset + scale * low), float(offset + scale * high)


def compute_mean_interval(estimate: Estimate, value_range: float) -> tuple[float, float]:
    """Compute the 95% interval of a score without bounds. It is NaN if `estimate.value` is.

    Args:
        estimate: The score.
        value_range: The largest minus the smallest observation.
    """
    if np.isnan(estimate.value):
        return np.nan, np.nan
    centered = Estimate(0, estimate.influence, estimate.trial_counts)
    [low], [high] = _compute_limits([centered], np.array([value_range]), bounded=False)
    return float(estimate.value + low), float(estimate.value + high)


def compute_changes(
    name: str,
    differences: Sequence[Estimate | None],
    value_range: float | Sequence[float] = 100,
    *,
    bounded: bool = True,
) -> list[dict[str, float]]:
    """Compute simultaneous 95% intervals for paired differences on the same images.

    Args:
        name: The score's name, which prefixes the keys of the result.
        differences: For each condition, its estimate minus the baseline's. None stands for the
            baseline itself, whose change is exactly 0.
        value_range: The largest minus the smallest value of one observation, for all conditions
            or for each. It sets the interval's width where few images change.
        bounded: Whether `value_range` is a strict bound, to which the intervals are clipped.

    Returns:
        For each difference, `<name>_change`, `<name>_change_low` and `<name>_change_high`. With
        probability 95%, all of the intervals contain their true changes.
    """
    changes = np.array([0.0 if x is None else x.value for x in differences])
    lows, highs = changes.copy(), changes.copy()
    defined = {index: x for index, x in enumerate(differences) if x and not np.isnan(x.value)}
    if indices := list(defined):
        ranges = np.broadcast_to(value_range, changes.shape)[indices]
        low_limits, high_limits = _compute_limits(list(defined.values()), ranges, bounded)
        max_changes = ranges if bounded else np.inf
        lows[indices] = np.clip(low_limits, -max_changes, changes[indices])
        highs[indices] = np.clip(high_limits, changes[indices], max_changes)
    keys = [f"{name}_change{suffix}" for suffix in ("", "_low", "_high")]
    return [dict(zip(keys, row, strict=True)) for row in np.c_[changes, lows, highs].tolist()]


def _compute_limits(
    estimates: Sequence[Estimate], value_ranges: Float[np.ndarray, "condition"], bounded: bool
) -> tuple[Float[np.ndarray, "condition"], Float[np.ndarray, "condition"]]:
    """Return the lower and upper limits of simultaneous t intervals with pseudo-observations."""
    is_observed = np.stack([x.trial_counts > 0 for x in estimates], axis=1)
    image_counts = is_observed.sum(0)
    deviations = image_counts * np.stack([x.influence for x in estimates], axis=1)
    values = is_observed * (deviations + [x.value for x in estimates])
    max_values = value_ranges * image_counts / [x.effective_image_count for x in estimates]
    # The pseudo-observations have the root-mean-square size of the nonzero values, with one more
    # of size `max_values` as a prior. `nonzero_counts` is exact for a binary score.
    square_sums = (values**2).sum(0)
    nonzero_counts = np.abs(values).sum(0) ** 2 / np.where(square_sums, square_sums, 1)
    pseudo_values = np.sqrt((square_sums + max_values**2) / (nonzero_counts + 1))
    if not bounded:
        pseudo_values = np.maximum(pseudo_values, np.abs(values).max(0))
    counts = image_counts + 2
    centers = values.sum(0) / counts
    residuals = np.vstack(
        [is_observed * (values - centers), pseudo_values - centers, -pseudo_values - centers]
    )
    norms = np.linalg.norm(residuals, axis=0)
    errors = norms / np.sqrt(counts * (counts - 1))
    critical_values = special.stdtrit(counts - 1, 1 - _compute_tail_probability(residuals / norms))
    shifts = np.zeros(len(estimates))
    if not bounded:
        cubed_norms = np.linalg.norm(deviations, axis=0) ** 3
        # The skewness of the mean. Deviations that are only rounding errors have none.
        skewness = (deviations**3).sum(0) / np.maximum(cubed_norms, (1e-9 * norms) ** 3)
        shifts = _SKEWNESS_FACTOR * skewness * (2 * critical_values**2 + 1) / 6
    return (
        centers - errors * (critical_values - np.minimum(shifts, 0)),
        centers + errors * (critical_values + np.maximum(shifts, 0)),
    )


def _compute_tail_probability(unit_residuals: Float[np.ndarray, "image condition"]) -> float:
    """Return the probability per tail and condition that gives a family-wise error of `_ALPHA`."""
    condition_count = unit_residuals.shape[1]
    if condition_count == 1:
        return _ALPHA / 2
    # `factor.T @ factor` is the correlation matrix, and `factor` has at most as many rows as there
    # are conditions, so the cost of the draws is bounded for any number of images.
    factor = np.linalg.qr(unit_residuals, mode="r")
    factor *= np.copysign(1, np.diag(factor))[:, None]
    draws = np.random.default_rng(0).standard_normal((_MAX_STATISTIC_DRAWS, len(factor)))
    max_statistic = np.quantile(np.abs(draws @ factor).max(1), 1 - _ALPHA)
    return float(np.clip(special.ndtr(-max_statistic), _ALPHA / 2 / condition_count, _ALPHA / 2))
