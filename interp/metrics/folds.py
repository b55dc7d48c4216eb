"""Cross-validation by image: the folds, and the AUROC of out-of-fold scores."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from interp.metrics.auroc import estimate_auroc, summarize_auroc
from interp.utils.validation import validate_integer

_VARIANCE_FACTOR = 2
"""Each fold trains the others' scores, so their errors are correlated. For a predictor that is
fitted to noise, that up to doubles the variance."""


class TooFewImagesError(ValueError):
    """Some fold's training set would lack one of the labels."""


def assign_folds(
    labels: Bool[np.ndarray, "mention"],
    image_keys: Sequence[Hashable] | np.ndarray,
    fold_count: int,
    seed: int,
) -> Int[np.ndarray, "mention"]:
    """Return each mention's fold. The images with each label are spread evenly over the folds.

    The result does not depend on the order of the mentions. With fewer images than `fold_count`,
    each image is a fold.

    Raises:
        TooFewImagesError: One of the labels occurs in fewer than two images.
        ValueError: `fold_count` is below 2.
    """
    validate_integer("folds", fold_count, low=2)
    image_indices, unique_keys = pd.factorize(np.asarray(image_keys), sort=True)
    has_positive, has_negative = (
        np.bincount(image_indices, x, len(unique_keys)) > 0 for x in (labels, ~labels)
    )
    if min(has_positive.sum(), has_negative.sum()) < 2:
        raise TooFewImagesError(
            "Cross-validation by image needs at least 2 images with a hallucinated mention and 2 "
            f"with a faithful one, got {has_positive.sum()} and {has_negative.sum()}. Use more "
            "images."
        )
    # In this order the images with either label are consecutive.
    permutation = np.random.default_rng(seed).permutation(len(unique_keys))
    order = np.lexsort((permutation, has_positive.astype(int) - has_negative))
    return (np.argsort(order) % fold_count)[image_indices]


def summarize_fold_auroc(
    labels: Bool[np.ndarray, "mention"],
    scores: Float[np.ndarray, "mention"],
    image_keys: Sequence[Hashable] | np.ndarray,
    folds: Int[np.ndarray, "mention"],
    name: str = "auroc",
) -> dict[str, float]:
    """Return `summarize_auroc` for out-of-fold `scores`, which are compared within each fold."""
    estimate = estimate_auroc(labels, scores, image_keys, folds)
    influence = estimate.influence * _VARIANCE_FACTOR**0.5
    return summarize_auroc(replace(estimate, influence=influence), name)
