"""Validate the two top latents on held-out mentions, with SSL's probes and statistical tests."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from matplotlib.figure import Figure
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from interp.latents.controls import compute_null_scores, compute_stratified_scores
from interp.latents.mentions import Mentions
from interp.latents.scores import LatentScores, encode_mentions
from interp.plots.latents import plot_validation
from interp.utils.validation import validate_integer

Labels = Bool[np.ndarray, "mention"]


@dataclass(frozen=True, eq=False)
class Validation:
    """The probe accuracies and statistical tests that `validate_latents` returns."""

    table: pd.DataFrame
    """One row per probe, with its accuracy and confusion matrix (hallucinated is positive).

    A single-latent row also has the t-test, Cohen's d and Spearman's rho of the latent's value
    against the label, and its score overall and stratified by object class and by position. For
    the two top latents, `shuffle_p` is the permutation p-value against the best of all latents.
    """
    values: pd.DataFrame
    """The values of the two top latents at each held-out mention, with its label."""
    null: pd.DataFrame
    """The maximum and minimum score over all latents, for each label permutation."""

    def plot(self) -> Figure:
        """Plot the value densities, the scores against the null, and the confusion matrices.

        Returns:
            The figure.
        """
        return plot_validation(self.table, self.values, self.null)

    def _repr_html_(self) -> str:
        return self.table.to_html(border=0, index=False, float_format="{:.3g}".format, na_rep="")

    def __repr__(self) -> str:
        return self.table.to_string(index=False, float_format="{:.3g}".format, na_rep="")


def validate_latents(
    sae: Any, mentions: Mentions, scores: LatentScores, *, shuffles: int = 199, seed: int = 0
) -> Validation:
    """Evaluate the two latents that `score_latents` selected, on the held-out mentions.

    Logistic probes are fitted on the training mentions. Their features are each latent, both
    latents, one and two random latents, and as a reference the full residual stream.

    Args:
        sae: The SAE that was passed to `score_latents`.
        mentions: The mentions that were passed to `score_latents`.
        scores: The result of `score_latents`.
        shuffles: The number of label permutations, from 1 to 999.
        seed: The seed of the permutations and of the random latents.

    Returns:
        The probes' metrics and the statistical tests.

    Raises:
        ValueError: `scores` indexes beyond `mentions`, the held-out set lacks one of the labels, or
            `shuffles` is out of range.
    """
    labels, train, test = mentions.hallucinated.numpy(), scores.train, scores.held_out
    if max(train + test) >= len(mentions):
        raise ValueError(
            f"scores was computed from other mentions: it has index {max(train + test)}, but "
            f"mentions has length {len(mentions)}. Pass the mentions that score_latents received."
        )
    if len(set(labels[test])) < 2:
        raise ValueError(
            f"The {len(test)} held-out mentions are not of both kinds, hallucinated and faithful. "
            "Collect from more images: 10% of those with both labels are held out."
        )
    random_latents = np.random.default_rng(seed).choice(sae.cfg.d_sae, 2, replace=False).tolist()
    latents = [scores.hallucinated, scores.faithful, *random_latents]
    _, values = encode_mentions(sae, mentions, list(range(len(mentions))), latents)
    probes = {
        "hallucinated": [0],
        "faithful": [1],
        "both": [0, 1],
        "one random": [2],
        "two random": [2, 3],
    }
    rows: list[dict[str, Any]] = [
        {
            "probe": name,
            "latents": [latents[column] for column in columns],
            **_evaluate_probe(values[:, columns], labels, train, test),
            **(
                _compute_statistics(values[test, columns[0]], labels[test])
                if len(columns) == 1
                else {}
            ),
        }
        for name, columns in probes.items()
    ]
    null_scores = compute_null_scores(
        sae, mentions, train, validate_integer("shuffles", shuffles, low=1, high=999), seed
    )
    scores_by_latent = scores.table.set_index("latent")["score"]
    for row, columns in zip(rows, probes.values(), strict=True):
        if len(columns) == 1:
            row |= {
                "score": scores_by_latent[latents[columns[0]]],
                **compute_stratified_scores(values[:, columns[0]] > 0, mentions),
            }
    for row in rows[:2]:
        # The tolerance counts ties despite floating-point error.
        is_as_extreme = null_scores[row["probe"]].abs() >= abs(row["score"]) - 1e-3
        row["shuffle_p"] = (1 + is_as_extreme.sum()) / (1 + shuffles)
    residual_metrics = _evaluate_probe(mentions.activations.double().numpy(), labels, train, test)
    table = pd.DataFrame([*rows, {"probe": "residual stream", "latents": [], **residual_metrics}])
    held_out_values = {"hallucinated_latent": values[test, 0], "faithful_latent": values[test, 1]}
    return Validation(
        table, pd.DataFrame({**held_out_values, "hallucinated": labels[test]}), null_scores
    )


def _evaluate_probe(
    features: Float[np.ndarray, "mention feature"],
    labels: Labels,
    train: list[int],
    test: list[int],
) -> dict[str, float]:
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    probe.fit(features[train], labels[train])
    tn, fp, fn, tp = confusion_matrix(labels[test], probe.predict(features[test])).ravel()
    auroc = roc_auc_score(labels[test], probe.decision_function(features[test]))
    return {
        "accuracy": 100 * (tp + tn) / len(test),
        "auroc": auroc,
        "tp": tp,
        "fp": fp,
        "tn": tn,
        "fn": fn,
    }


def _compute_statistics(values: Float[np.ndarray, "mention"], labels: Labels) -> dict[str, float]:
    positives, negatives = values[labels], values[~labels]
    with warnings.catch_warnings(action="ignore"):  # NaN is correct for a constant latent.
        t, t_p = stats.ttest_ind(positives, negatives)
        rho, rho_p = stats.spearmanr(values, labels)
    cohens_d = t * np.sqrt(1 / len(positives) + 1 / len(negatives))
    return {"t": t, "t_p": t_p, "cohens_d": cohens_d, "spearman": rho, "spearman_p": rho_p}
