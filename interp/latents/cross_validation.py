"""Cross-validate the selection of latents by image, so that every mention is held out once.

Folds may select different latents, whose values have different scales. So the AUROC compares only
mentions of one fold, and pools the folds by their numbers of pairs.
"""

import random
from collections.abc import Hashable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from interp.core.sae_encoding import validate_sae_dimensions
from interp.latents.causal_scores import compute_causal_scores, select_latent_effects
from interp.latents.mentions import Mentions
from interp.latents.scores import encode_mentions, group_mentions_by_image, select_top_latents
from interp.metrics.folds import assign_folds, summarize_fold_auroc

SEARCH_ROW = "search"
_PREDICTORS = ("hallucinated", "faithful", "pair")


class _Selection(NamedTuple):
    """What one candidate selects from one training set."""

    candidate: Hashable
    latents: tuple[int, int]
    score_range: float
    """The highest minus the lowest score, by which candidates are compared."""
    predictions: Float[np.ndarray, "mention predictor"]


def cross_validate_latents(
    sae: Any,
    mentions: Mentions | Mapping[Hashable, Mentions],
    *,
    effects: pd.DataFrame | None = None,
    balance: bool = True,
    folds: int = 5,
    seed: int = 0,
) -> pd.DataFrame:
    """Select the top two latents as `score_latents` does, and estimate their AUROC on new images.

    The selection is repeated without each fold, and is scored on all of that fold's mentions.

    Args:
        sae: An SAE, or a mapping with one for each key of `mentions`.
        mentions: Labelled activations. For a search, a mapping from each candidate's name, such as
            its layer, to its activations at the same mentions, as from `capture_mentions`.
        effects: As in `score_latents`. It may hold the SAEs of several hook points.
        balance: As in `score_latents`. It applies only to ranking by firing rate.
        folds: The number of folds.
        seed: The seed of the folds and of the subsampling.

    Returns:
        A row per candidate. `hallucinated` and `faithful` are the latents that all images select,
        and `<name>_agreement` is the fraction of folds that select the same. `hallucinated_auroc`,
        `faithful_auroc` and `pair_auroc`, for the difference of their standardized values, have 95%
        intervals that are clustered by image. With several candidates, the row "search" also
        selects the `candidate` within each fold, by the difference of its two latents' scores.

    Raises:
        ValueError: The candidates have different mentions, an SAE is missing or does not match its
            mentions, or too few images have one of the labels.
    """
    candidates = mentions if isinstance(mentions, Mapping) else {mentions.layer: mentions}
    saes = sae if isinstance(sae, Mapping) else dict.fromkeys(candidates, sae)
    if set(saes) != set(candidates) or SEARCH_ROW in saes:
        raise ValueError(
            f"sae and mentions must have the same keys, other than {SEARCH_ROW!r}; got "
            f"{list(saes)} and {list(candidates)}."
        )
    first = validate_same_mentions(candidates)
    for name, item in candidates.items():
        validate_sae_dimensions(saes[name], item.activations.shape[1], item.layer)
    labels, image_ids = first.hallucinated.numpy(), first.image_ids.numpy()
    mention_folds = assign_folds(labels, image_ids, folds, seed)
    ranked = np.array([*chain(*group_mentions_by_image(first, balance, random.Random(seed)))], int)
    selections = {
        name: _select_in_folds(name, saes[name], item, effects, mention_folds, ranked)
        for name, item in candidates.items()
    }
    if len(selections) > 1:
        selections[SEARCH_ROW] = [
            max(options, key=lambda selection: selection.score_range)
            for options in zip(*selections.values(), strict=True)
        ]
    rows = [_summarize_selections(x, first, mention_folds) for x in selections.values()]
    table = pd.DataFrame(rows, pd.Index(list(selections), tupleize_cols=False))
    return table.astype({"candidate": object})  # A row of only numbers would turn ids into floats.


def validate_same_mentions(candidates: Mapping[Any, Mentions]) -> Mentions:
    """Return the first candidate, or raise unless all have the same images and labels."""
    if not isinstance(candidates, Mapping) or not candidates:
        raise ValueError("mentions must be a non-empty mapping from names to Mentions.")
    (first_name, first), *others = candidates.items()
    for name, other in others:
        if not (
            torch.equal(other.image_ids, first.image_ids)
            and torch.equal(other.hallucinated, first.hallucinated)
        ):
            raise ValueError(
                f"mentions[{name!r}] is {other}, but mentions[{first_name!r}] is {first}. Collect "
                "every candidate from the same texts, in the same order."
            )
    return first


def _select_in_folds(
    name: Hashable,
    sae: Any,
    mentions: Mentions,
    effects: pd.DataFrame | None,
    folds: Int[np.ndarray, "mention"],
    ranked: Int[np.ndarray, "ranked"],
) -> list[_Selection]:
    """Return the selection without each fold, and then that from all mentions."""
    held_out_masks = [folds == fold for fold in [*range(folds.max() + 1), -1]]
    if effects is None:
        scores = _compute_frequency_scores(sae, mentions, folds, ranked)
    else:
        effects, image_ids = select_latent_effects(sae, effects), mentions.image_ids.numpy()
        scores = [
            compute_causal_scores(sae, effects[~effects["image_id"].isin(image_ids[mask])])
            for mask in held_out_masks
        ]
    pairs = list(map(select_top_latents, scores))
    _, values = encode_mentions(sae, mentions, list(range(len(mentions))), [*chain(*pairs)])
    selections = []
    for score, pair, mask, pair_values in zip(
        scores, pairs, held_out_masks, np.split(values, len(pairs), axis=1), strict=True
    ):
        deviations = pair_values[~mask].std(0)
        signed = pair_values * [1, -1] / np.where(deviations, deviations, 1)
        predictions = np.column_stack([signed, signed.sum(1)])
        selections.append(_Selection(name, pair, float(np.ptp(score)), predictions))
    return selections


def _compute_frequency_scores(
    sae: Any,
    mentions: Mentions,
    folds: Int[np.ndarray, "mention"],
    ranked: Int[np.ndarray, "ranked"],
) -> list[Float[np.ndarray, "d_sae"]]:
    """Encode each fold once. A training set's counts are those of all folds minus its own."""
    rate_sums, totals = [], []
    for fold in [*range(folds.max() + 1), -1]:
        indices = ranked[folds[ranked] == fold].tolist()
        labels = mentions.hallucinated[indices].numpy()
        totals.append(np.array([[labels.sum()], [(~labels).sum()]]))
        rate_sums.append(np.nan_to_num(encode_mentions(sae, mentions, indices, [])[0]) * totals[-1])
    training_totals = np.sum(totals, 0) - totals
    rates = (np.sum(rate_sums, 0) - rate_sums) / np.where(training_totals, training_totals, np.nan)
    return list(rates[:, 0] - rates[:, 1])


def _summarize_selections(
    selections: list[_Selection], mentions: Mentions, folds: Int[np.ndarray, "mention"]
) -> dict[str, Any]:
    *fold_selections, final = selections
    predictions = np.stack([x.predictions for x in fold_selections])[folds, np.arange(len(folds))]
    labels, image_ids = mentions.hallucinated.numpy(), mentions.image_ids.numpy()
    row = {"candidate": final.candidate, **dict(zip(_PREDICTORS, final.latents, strict=False))}
    for name, values in zip(_PREDICTORS, predictions.T, strict=True):
        row |= summarize_fold_auroc(labels, values, image_ids, folds, f"{name}_auroc")
    for index, name in enumerate(_PREDICTORS[:2]):
        choices = [(x.candidate, x.latents[index]) for x in selections]
        row[f"{name}_agreement"] = choices[:-1].count(choices[-1]) / len(fold_selections)
    return row
