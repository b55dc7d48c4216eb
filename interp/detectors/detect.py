"""Score every object mention with every detector."""

import warnings
from collections.abc import Iterable

import numpy as np
import pandas as pd

from interp.detectors.features import (
    QUESTION,
    build_settings,
    compute_features,
    has_labels,
    validate_generations,
)
from interp.detectors.methods import DETECTORS
from interp.detectors.probe import HallucinationProbe, fit_probe
from interp.engine.requests import Generation
from interp.hooked_vlm.model import HookedVLM
from interp.metrics.folds import TooFewImagesError

DETECTOR_NAMES = (*DETECTORS, "probe")


def detect_hallucinations(
    model: HookedVLM,
    generations: Generation | Iterable[Generation],
    *,
    detectors: str | Iterable[str] | None = None,
    probe: HallucinationProbe | None = None,
    question: str = QUESTION,
    progress: bool = True,
) -> pd.DataFrame:
    """Score each mention of a COCO object. A higher score means a likelier hallucination.

    Each generation is prefilled once, under its own interventions. The yes/no questions continue
    from its image positions.

    Args:
        model: The model that produced `generations`.
        generations: Results of `generate`, or of `score_continuations` for given texts.
        detectors: Any of "position", "entropy", "internal_confidence", "visual_attention",
            "glsim", "yes_no" and "probe". The default is all, but "probe" only if there are labels
            or `probe` is given.
        probe: The result of `fit_probe` or `load_probe`. By default one is fitted to the labelled
            mentions. Either way, an image is scored by weights that were fitted without it.
        question: The yes/no question. `{}` becomes the class with its article, as in "a dog".
        progress: Show a progress bar after two seconds.

    Returns:
        A row per mention, in order, with a column per detector. `generation_index` and
        `token_index` locate the mention's first token. `category` is its COCO class, `word` its
        text, and `is_first` whether it is the text's first of that class. `image_digest`
        identifies the image by content, and `image_id` is its COCO id. If any image has labels,
        there is also `hallucinated`, which is missing for the images that have none.

    Raises:
        TypeError: An item is not a `Generation`, or `probe` is not a probe.
        ValueError: A generation has no image, a detector is unknown, `question` does not contain
            `{}` exactly once, or `probe` was fitted for another model or question.
    """
    items = validate_generations(generations)
    if probe is not None:
        if not isinstance(probe, HallucinationProbe):
            raise TypeError(f"probe must come from fit_probe or load_probe, got {probe!r}.")
        probe.validate_settings(build_settings(model, question), model.cfg.d_model)
    names = _resolve_detectors(detectors, can_probe=probe is not None or has_labels(items))
    required = [name for name in DETECTORS if "probe" in names or name in names]
    features = compute_features(model, items, required, question, progress)
    table = features.table.drop(columns=[name for name in required if name not in names])
    if "probe" in names:
        scores = np.full(len(table), np.nan)
        try:
            scores = (probe or fit_probe(features)).predict(features)
        except TooFewImagesError as error:
            warnings.warn(f"The probe column is NaN. {error}", stacklevel=2)
        table.insert(len(table.columns) - ("hallucinated" in table), "probe", scores)
    return table


def _resolve_detectors(detectors: str | Iterable[str] | None, can_probe: bool) -> list[str]:
    if detectors is None:
        return list(DETECTOR_NAMES if can_probe else DETECTORS)
    names = [detectors] if isinstance(detectors, str) else list(detectors)
    if not names or not set(names) <= set(DETECTOR_NAMES):
        raise ValueError(f"detectors must be among {', '.join(DETECTOR_NAMES)}; got {names}.")
    if "probe" in names and not can_probe:
        raise ValueError(
            'detectors includes "probe", but no image has labels to fit one. Pass probe=, or use '
            "images from load_coco."
        )
    return names
