"""The area under the ROC curve, linearized for intervals that are clustered by image."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from scipy import special

from interp.metrics.intervals import Estimate, compute_rate_interval


def linearize_auroc(present: np.ndarray, margins: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the AUROC and each question's contribution to its error, by DeLong's method."""
    influence = np.zeros(len(present))
    if present.all() or not present.any() or np.isnan(margins).any():
        return np.nan, influence
    positives, negatives = margins[present], margins[~present]
    positive_placements = _compute_percentile_ranks(positives, negatives)
    negative_placements = 100 - _compute_percentile_ranks(negatives, positives)
    auroc = float(positive_placements.mean())
    influence[present] = (positive_placements - auroc) / len(positives)
    influence[~present] = (negative_placements - auroc) / len(negatives)
    return auroc, influence


def estimate_auroc(
    labels: np.ndarray,
    scores: np.ndarray,
    image_keys: Sequence[Hashable] | np.ndarray,
    strata: np.ndarray | None = None,
) -> Estimate:
    """Estimate the AUROC from 0 to 1. With `strata`, only pairs within one stratum are compared.

    `trial_counts` marks the images that have the label which occurs in fewer images.
    """
    image_indices, unique_keys = pd.factorize(np.asarray(image_keys))
    strata = np.zeros(len(labels)) if strata is None else strata
    influence, weighted_sum, total_weight = np.zeros(len(labels)), 0.0, 0
    for is_member in (strata == stratum for stratum in np.unique(strata)):
        if weight := int(labels[is_member].sum() * (~labels[is_member]).sum()):
            auroc, contributions = linearize_auroc(labels[is_member], scores[is_member])
            influence[is_member] = weight * contributions
            weighted_sum, total_weight = weighted_sum + weight * auroc, total_weight + weight
    scale = 100 * total_weight or np.nan
    has_label = [np.bincount(image_indices, x, len(unique_keys)) > 0 for x in (labels, ~labels)]
    return Estimate(
        weighted_sum / scale,
        np.bincount(image_indices, influence, len(unique_keys)) / scale,
        min(has_label, key=np.sum).astype(float),
    )


def compute_auroc_interval(estimate: Estimate) -> tuple[float, float]:
    """Compute the 95% interval of a result of `estimate_auroc`: a t interval on the logit scale.

    Without any variance, as under perfect separation, it is that of a rate over the images.
    """
    value, degrees = estimate.value, estimate.trial_counts.sum() - 1
    if not (0 < value < 1 and degrees and estimate.standard_error > 0):
        return compute_rate_interval(estimate, (0, 1))
    margin = special.stdtrit(degrees, 0.975) * estimate.standard_error / (value * (1 - value))
    low, high = special.expit(special.logit(value) + np.array([-margin, margin]))
    return float(low), float(high)


def summarize_auroc(estimate: Estimate, name: str = "auroc") -> dict[str, float]:
    """Return `<name>`, `<name>_low` and `<name>_high` for a result of `estimate_auroc`."""
    low, high = compute_auroc_interval(estimate)
    return {name: estimate.value, f"{name}_low": low, f"{name}_high": high}


def _compute_percentile_ranks(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the percentage of `reference` below each value, counting a tie as half."""
    reference = np.sort(reference)
    ranks = reference.searchsorted(values, "left") + reference.searchsorted(values, "right")
    return 50 * ranks / len(reference)
