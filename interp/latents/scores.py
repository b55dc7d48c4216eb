"""Rank latents as in SSL (arXiv 2505.16146, which released no code for this step).

Mentions are balanced within each image, and 10% of the images are held out. A latent's score is its
firing rate on hallucinated mentions minus that on faithful mentions, in the training set. The paper
does not specify its split; splitting by image prevents leakage between the two sets.
"""

import random
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from sklearn.metrics import roc_auc_score

from interp.core.sae_encoding import iter_active_latents, validate_sae_dimensions
from interp.latents.causal_scores import compute_causal_scores, select_latent_effects
from interp.latents.mentions import Mentions

SCORE_DECIMALS = 9
"""Rounding keeps floating-point error from breaking ties."""


@dataclass(frozen=True, eq=False)
class LatentScores:
    """The score of every latent, and the top latent for each label."""

    table: pd.DataFrame
    """One row per latent, by descending score. Rates are percentages."""
    hallucinated: int
    """The latent with the highest score."""
    faithful: int
    """The latent with the lowest score."""
    held_out_auroc: dict[int, float]
    """The AUROC of each of the two latents for its label, on the held-out set. Chance is 0.5."""
    train: list[int]
    """The indices of the mentions that were used for ranking."""
    held_out: list[int]
    """The indices of the held-out mentions."""

    @property
    def n_train(self) -> int:
        """The number of mentions that were used for ranking."""
        return len(self.train)

    @property
    def n_held_out(self) -> int:
        """The number of held-out mentions."""
        return len(self.held_out)

    def __repr__(self) -> str:
        descriptions = (
            f"{kind}={latent} (held-out AUROC {self.held_out_auroc[latent]:.2f})"
            for kind, latent in (("hallucinated", self.hallucinated), ("faithful", self.faithful))
        )
        counts = f"n_train={self.n_train}, n_held_out={self.n_held_out}"
        return f"LatentScores({', '.join(descriptions)}, {counts})"


def score_latents(
    sae: Any,
    mentions: Mentions,
    *,
    effects: pd.DataFrame | None = None,
    balance: bool = True,
    seed: int = 0,
) -> LatentScores:
    """Rank latents by their firing rate on hallucinated minus faithful mentions, or by effect.

    Args:
        sae: An SAE trained on the layer of `mentions`.
        mentions: Labelled activations, as from `collect_mentions`.
        effects: The result of `attribute_mentions` with `sae`. If given, a latent's score is how
            much more it raises the log-probability of hallucinated mentions than of faithful ones.
            Those of the held-out images are not used for it.
        balance: Whether to subsample each image to equal counts of both labels. False keeps every
            mention, including those of images with only one label.
        seed: The seed of the subsampling and of the held-out split.

    Returns:
        The scores, the top latent for each label, and their held-out AUROC.

    Raises:
        ValueError: `sae` does not match `mentions` or `effects`, the training set lacks one of the
            labels, or every score is 0.
    """
    validate_sae_dimensions(sae, mentions.activations.shape[1], mentions.layer)
    train, held_out = _split_mentions(mentions, balance, random.Random(seed))
    (hallucinated_rate, faithful_rate), _ = encode_mentions(sae, mentions, train, [])
    score = hallucinated_rate - faithful_rate
    if effects is not None:
        effects = select_latent_effects(sae, effects)
        is_held_out = effects["image_id"].isin(mentions.image_ids[held_out].tolist())
        score = compute_causal_scores(sae, effects[~is_held_out])
    score = score.round(SCORE_DECIMALS)
    hallucinated, faithful = select_top_latents(score)
    held_out_rates, values = encode_mentions(sae, mentions, held_out, [hallucinated, faithful])
    held_out_score = np.subtract(*held_out_rates)
    if effects is not None:
        held_out_score = compute_causal_scores(sae, effects[is_held_out])
    table = pd.DataFrame(
        {
            "latent": np.arange(len(score)),
            "score": score,
            "hallucinated_rate": hallucinated_rate,
            "faithful_rate": faithful_rate,
            "held_out_score": held_out_score,
        }
    ).sort_values("score", ascending=False, kind="stable", ignore_index=True)
    labels = mentions.hallucinated[held_out].numpy()
    auroc = {
        hallucinated: _compute_auroc(labels, values[:, 0]),
        faithful: 1 - _compute_auroc(labels, values[:, 1]),
    }
    return LatentScores(table, hallucinated, faithful, auroc, train, held_out)


def select_top_latents(score: Float[np.ndarray, "d_sae"]) -> tuple[int, int]:
    """Return the latents with the highest and the lowest score. The lower id wins a tie."""
    if np.isnan(score).any():
        raise ValueError(
            "The images for ranking do not have both hallucinated and faithful mentions. Use more "
            "images, in mentions and in any effects, or pass balance=False."
        )
    if not (score := score.round(SCORE_DECIMALS)).any():
        raise ValueError("Every latent has score 0. Collect more mentions.")
    return int(score.argmax()), int(score.argmin())


def group_mentions_by_image(
    mentions: Mentions, balance: bool, rng: random.Random
) -> list[list[int]]:
    """Return the indices of each image's mentions. With `balance`, equally many of each label."""
    labels = mentions.hallucinated.tolist()
    indices_by_image: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, image_id in enumerate(mentions.image_ids.tolist()):
        indices_by_image[image_id][labels[index]].append(index)
    image_groups = []
    for _, (faithful, hallucinated) in sorted(indices_by_image.items()):
        count = min(len(faithful), len(hallucinated))
        if balance:
            selected_indices = rng.sample(faithful, count) + rng.sample(hallucinated, count)
        else:
            selected_indices = faithful + hallucinated
        if selected_indices:
            image_groups.append(selected_indices)
    return image_groups


def _split_mentions(
    mentions: Mentions, balance: bool, rng: random.Random
) -> tuple[list[int], list[int]]:
    """Return the indices of the training mentions and of the held-out mentions."""
    image_groups = group_mentions_by_image(mentions, balance, rng)
    rng.shuffle(image_groups)
    held_out_count = len(image_groups) // 10
    train, held_out = (
        [index for group in groups for index in group]
        for groups in (image_groups[held_out_count:], image_groups[:held_out_count])
    )
    if len(mentions.hallucinated[train].unique()) < 2:
        raise ValueError(
            f"Ranking needs images with both hallucinated and faithful mentions, and "
            f"{mentions} has none. Collect from more images{', or pass balance=False' * balance}."
        )
    return train, held_out


def encode_mentions(
    sae: Any, mentions: Mentions, indices: list[int], latents: list[int]
) -> tuple[Float[np.ndarray, "2 d_sae"], Float[np.ndarray, "mention latent"]]:
    """Encode the mentions at `indices`, and return firing rates and the values of `latents`.

    The rates are percentages: row 0 is over hallucinated mentions, and row 1 over faithful ones.
    """
    labels, d_sae = mentions.hallucinated[indices], sae.cfg.d_sae
    counts = torch.zeros(2 * d_sae, dtype=torch.long)
    values = torch.zeros(len(indices), len(latents))
    for token_indices, active_latents, active_values in iter_active_latents(
        sae, mentions.activations, indices
    ):
        counts.index_add_(
            0, ~labels[token_indices] * d_sae + active_latents, torch.ones_like(active_latents)
        )
        match_indices, columns = (active_latents[:, None] == torch.tensor(latents)).nonzero().T
        values[token_indices[match_indices], columns] = active_values[match_indices]
    totals = torch.stack([labels, ~labels]).sum(1, keepdim=True)
    return (100 * counts.view(2, -1).double() / totals).numpy(), values.double().numpy()


def _compute_auroc(
    labels: Bool[np.ndarray, "mention"], values: Float[np.ndarray, "mention"]
) -> float:
    return float(roc_auc_score(labels, values)) if len(set(labels)) == 2 else np.nan
