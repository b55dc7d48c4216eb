"""A logistic probe on the other detectors' scores and the residual stream.

It reads only the first mention of each class in a text, and gives later ones the same score. Those
have the same label, but the model can copy them from its text, which hides the evidence.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int

from interp.detectors.features import MentionFeatures
from interp.detectors.methods import DETECTORS
from interp.latents.linear_probe import apply_linear_probe, fit_linear_probe
from interp.metrics.folds import assign_folds
from interp.utils.storage import PathLike
from interp.utils.tensor_files import load_saved_file, write_tensor_file

SCORE_SCALE = 0.5
"""The prior standard deviation of the weight of each standardized score."""
ACTIVATION_SCALE = 1.0
"""The prior norm of the weights of the standardized activation."""
_HEADER_KEY = "interp_probe"


@dataclass(frozen=True, eq=False)
class HallucinationProbe:
    """A fitted probe. It scores an image that it was fitted on with weights that never saw it.

    Attributes:
        weights: A row for each fold, fitted without that fold, then one that is fitted on all
            images. The last column is the intercept.
        fold_by_image: The fold of each training image, by its `image_digest`.
        settings: Those of the features that it was fitted on.
    """

    weights: Float[np.ndarray, "fold feature"] = field(repr=False)
    fold_by_image: dict[str, int] = field(repr=False)
    settings: dict[str, str]

    def predict(self, features: MentionFeatures) -> Float[np.ndarray, "mention"]:
        """Compute the log-odds that each mention is hallucinated.

        Args:
            features: The result of `collect_mention_features`.

        Returns:
            A score for each row of `features.table`.

        Raises:
            ValueError: `features` comes from another model or question.
        """
        self.validate_settings(features.settings, features.activations.shape[1])
        folds = np.array([self.fold_by_image.get(x, -1) for x in features.table["image_digest"]])
        inputs, scores = _build_inputs(features), np.empty(len(features))
        for fold in np.unique(folds):
            scores[folds == fold] = apply_linear_probe(self.weights[fold], inputs[folds == fold])
        return scores

    def validate_settings(self, settings: dict[str, str], d_model: int) -> None:
        """Check that features with these settings fit the probe.

        Args:
            settings: As in `MentionFeatures`.
            d_model: The width of the activations.

        Raises:
            ValueError: They differ from those of the probe's training data.
        """
        expected = self.settings | {"d_model": self.weights.shape[1] - len(DETECTORS) - 1}
        for name, value in (settings | {"d_model": d_model}).items():
            if value != expected[name]:
                raise ValueError(
                    f"The probe was fitted with {name}={expected[name]!r}, got {value!r}. Use "
                    f"that {name}, or fit another probe."
                )

    def save(self, path: PathLike) -> Path:
        """Write the probe as a safetensors file, for `load_probe`.

        Args:
            path: The file to write.

        Returns:
            The file's path.
        """
        header = {"fold_by_image": self.fold_by_image, "settings": self.settings}
        return write_tensor_file(path, _HEADER_KEY, header, {"weights": torch.tensor(self.weights)})


def fit_probe(features: MentionFeatures, *, folds: int = 5, seed: int = 0) -> HallucinationProbe:
    """Fit a hallucination probe to the labelled mentions.

    Args:
        features: The result of `collect_mention_features`, for images with labels.
        folds: The number of cross-validation folds, for the scores of the training images.
        seed: The seed of the assignment of images to folds.

    Returns:
        The probe, for `detect_hallucinations(probe=...)`.

    Raises:
        TypeError: `features` is not a `MentionFeatures`.
        ValueError: No image has labels, or fewer than two images have one of the two labels.
    """
    if not isinstance(features, MentionFeatures):
        raise TypeError(
            f"features must come from collect_mention_features, got a {type(features).__name__}."
        )
    if "hallucinated" not in features.table:
        raise ValueError("features has no labels. Generate for images from load_coco.")
    is_first = _find_first_mentions(features) == np.arange(len(features))
    is_included = is_first & features.table["hallucinated"].notna().to_numpy()
    table, inputs = features.table[is_included], _build_inputs(features)[is_included]
    labels, digests = table["hallucinated"].to_numpy(bool), table["image_digest"].tolist()
    mention_folds = assign_folds(labels, digests, folds, seed)
    d_model = features.activations.shape[1]
    scales = np.repeat([SCORE_SCALE, ACTIVATION_SCALE / d_model**0.5], [len(DETECTORS), d_model])
    weights = [
        fit_linear_probe(inputs[mention_folds != fold], labels[mention_folds != fold], scales)
        for fold in [*range(mention_folds.max() + 1), -1]
    ]
    fold_by_image = dict(zip(digests, mention_folds.tolist(), strict=True))
    return HallucinationProbe(np.stack(weights), fold_by_image, features.settings)


def load_probe(path: PathLike) -> HallucinationProbe:
    """Read a file that `HallucinationProbe.save` wrote.

    Args:
        path: The file.

    Returns:
        The probe.

    Raises:
        ValueError: The file is corrupt, or is of another kind.
    """
    header, tensors = load_saved_file(path, _HEADER_KEY, "HallucinationProbe.save")
    weights = tensors["weights"].numpy()
    return HallucinationProbe(weights, header["fold_by_image"], header["settings"])


def _build_inputs(features: MentionFeatures) -> Float[np.ndarray, "mention feature"]:
    scores = features.table[list(DETECTORS)].to_numpy(np.float32)
    return np.hstack([scores, features.activations.numpy()])[_find_first_mentions(features)]


def _find_first_mentions(features: MentionFeatures) -> Int[np.ndarray, "mention"]:
    """Return, for each row, the index of the first row with the same text and class."""
    groups = features.table.groupby(["generation_index", "category"]).ngroup().to_numpy()
    return np.unique(groups, return_index=True)[1][groups]
