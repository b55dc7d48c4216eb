"""Confound checks for a top-ranked latent: a permutation test and stratified scores."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool

from interp.core.sae_encoding import iter_active_latents
from interp.latents.mentions import Mentions

_POSITION_BIN_COUNT = 10


def compute_null_scores(
    sae: Any, mentions: Mentions, indices: list[int], shuffle_count: int, seed: int
) -> pd.DataFrame:
    """Return the extreme scores over all latents, for each within-image label permutation.

    Mentions of one category in one caption have the same label and similar activations, so they are
    permuted as one cluster. Permuting them independently would underestimate the variance of the
    null distribution. If `mentions.categories` is None, each of an image's two label groups is one
    cluster.
    """
    labels, rng = mentions.hallucinated[indices].numpy(), np.random.default_rng(seed)
    clusters_by_image: dict[int, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for label_index, mention_index in enumerate(indices):
        cluster_key = (
            mentions.categories and mentions.categories[mention_index],
            labels[label_index],
        )
        clusters_by_image[int(mentions.image_ids[mention_index])][cluster_key].append(label_index)
    shuffled_labels = np.empty((len(labels), shuffle_count), bool)
    for clusters in clusters_by_image.values():
        cluster_labels = np.tile(
            labels[[member_indices[0] for member_indices in clusters.values()], None], shuffle_count
        )
        for member_indices, permuted_labels in zip(
            clusters.values(), rng.permuted(cluster_labels, axis=0), strict=True
        ):
            shuffled_labels[member_indices] = permuted_labels
    is_hallucinated = torch.from_numpy(shuffled_labels)
    positive_weights = 100 / is_hallucinated.sum(0)
    negative_weights = -100 / (~is_hallucinated).sum(0)
    scores = torch.zeros(sae.cfg.d_sae, shuffle_count)
    for token_indices, latents, _ in iter_active_latents(sae, mentions.activations, indices):
        for token_chunk, latent_chunk in zip(
            token_indices.split(1 << 14), latents.split(1 << 14), strict=True
        ):
            scores.index_add_(
                0,
                latent_chunk,
                torch.where(is_hallucinated[token_chunk], positive_weights, negative_weights),
            )
    return pd.DataFrame(
        {"hallucinated": scores.amax(0).numpy(), "faithful": scores.amin(0).numpy()}
    )


def compute_stratified_scores(
    is_active: Bool[np.ndarray, "mention"], mentions: Mentions
) -> dict[str, float]:
    """Return a latent's score over all mentions, and stratified by category and by position."""
    labels, positions = mentions.hallucinated.numpy(), mentions.positions
    strata = {
        "score_all": [0] * len(labels),
        "score_within_class": mentions.categories,
        "score_within_position": positions
        and pd.qcut(positions, _POSITION_BIN_COUNT, labels=False, duplicates="drop"),
    }
    return {
        name: np.nan
        if stratum_ids is None
        else _compute_pooled_difference(is_active, labels, stratum_ids)
        for name, stratum_ids in strata.items()
    }


def _compute_pooled_difference(
    is_active: np.ndarray, labels: np.ndarray, strata: Sequence[object]
) -> float:
    """Return the difference in firing rates, pooled over `strata` with Mantel-Haenszel weights."""
    weighted_sum = total_weight = 0.0
    for _, stratum in pd.DataFrame({"is_active": is_active, "label": labels}).groupby(
        np.asarray(strata), dropna=False
    ):
        positives = stratum["is_active"][stratum["label"]]
        negatives = stratum["is_active"][~stratum["label"]]
        if stratum_weight := len(positives) * len(negatives) / len(stratum):
            weighted_sum = weighted_sum + stratum_weight * (positives.mean() - negatives.mean())
            total_weight = total_weight + stratum_weight
    return 100 * weighted_sum / total_weight if total_weight else np.nan
