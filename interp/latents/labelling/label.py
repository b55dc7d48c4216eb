"""Name latents from their top examples, and score each label beside a control."""

import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any, Unpack

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from interp.core.sae_encoding import validate_sae_model
from interp.core.tokens import CAPTION_PROMPT, NON_SYSTEM_ROLES
from interp.data.images import get_image_keys
from interp.engine.requests import Generation, Request
from interp.hooked_vlm.model import HookedVLM
from interp.latents.index import LatentIndex
from interp.latents.labelling.evidence import Evidence, select_evidence
from interp.latents.labelling.held_out import DetectionSet, collect_detection_sets
from interp.latents.labelling.labellers import ModelLabeller, Question, ServerLabeller
from interp.latents.labelling.masks import InstanceMasks
from interp.latents.labelling.prompts import (
    build_detection_question,
    build_naming_question,
    parse_label,
)
from interp.latents.latent_label import LatentLabel, build_label_table
from interp.latents.store import RecordingInputs, prepare_recorded_generations
from interp.runs.options import DecodingRunKwargs, RunOptions
from interp.utils.storage import PathLike
from interp.utils.validation import validate_integer, validate_integers

_RANDOM_IMAGE_COUNT = 32
_HELD_OUT_TOKEN_COUNT = 128
_COLLAGE_CHUNK_SIZE = 256


def label_latents(
    model: HookedVLM,
    index: LatentIndex,
    latents: int | Iterable[int],
    *,
    images: RecordingInputs | None = None,
    labeller: Callable[..., str] | None = None,
    annotations: PathLike | None = None,
    example_count: int = 8,
    control_count: int = 2,
    seed: int = 0,
    **options: Unpack[DecodingRunKwargs],
) -> pd.DataFrame:
    """Have a model name latents from their top crops and tokens, score the labels, and store them.

    The labeller sees up to four top examples of a latent. It then rates whether the label fits
    held-out images, or excerpts of their captions for a latent that is stronger on text. A label
    that `index.set_label` set is scored, and not replaced. An interrupted call resumes.

    Args:
        model: The model that writes and rates the labels, unless `labeller` is given. The
            activations always come from `index.model`.
        index: The index, whose labels are updated.
        latents: One latent or several.
        images: The images to score on, or their generations or `ActivationStore`. By default, the
            images of the latents' other top examples, and 32 random images of the index. An image
            that the labeller saw for a latent never scores that latent.
        labeller: An `OpenAIJudge`, or any function from a PIL image or None and a prompt to text.
        annotations: A COCO instances file, for `mask_iou`.
        example_count: The maximum number of positive, and of negative, examples per latent.
        control_count: The number of other latents' labels that the control rates per latent.
        seed: The seed of the choice of images, negative examples and control labels.
        **options: The fields of `interp.RunOptions`. Those of decoding apply to the captions of
            the held-out images, which by default have at most 128 tokens.

    Returns:
        One row per latent, with `latent`, `label`, `detection_auroc`, `control_auroc` and the other
        fields of `LatentLabel`. AUROCs and IoUs are from 0 to 1, or NaN without the examples that
        they need. A latent that never fired in the index has an empty label, which is not stored.

    Raises:
        TypeError: `index` is not a `LatentIndex`, or `labeller` is not callable.
        ValueError: A latent or a count is out of range, or `annotations` lists none of the images.
        ConnectionError: The server of `labeller` returns no completion.
    """
    if not isinstance(index, LatentIndex) or not (labeller is None or callable(labeller)):
        raise TypeError(
            f"index must be a LatentIndex and labeller a function or None, got "
            f"{type(index).__name__} and {type(labeller).__name__}."
        )
    latents = validate_integers("latent", latents, high=index.sae.cfg.d_sae - 1)
    example_count = validate_integer("example_count", example_count, low=1)
    control_count = validate_integer("control_count", control_count)
    seed, run_options = validate_integer("seed", seed), RunOptions(**options)
    masks = None if annotations is None else InstanceMasks(annotations)
    evidence = {latent: item for latent in latents if (item := select_evidence(index, latent))}
    labels: dict[int, LatentLabel] = {}
    if evidence:
        requests, generations = _prepare_held_out(index, evidence, images, seed, options)
        if masks and not any(masks.has_image(request.image) for request in requests):
            raise ValueError(
                f"annotations={annotations} lists none of the held-out images' file names. Pass "
                "the instances file of their split."
            )
        backend = (
            ServerLabeller(labeller, run_options) if labeller else ModelLabeller(model, run_options)
        )
        labels = _name_latents(backend, index, evidence)
        detection_sets = collect_detection_sets(index, evidence, generations, example_count, seed)
        texts = _select_label_texts(index, labels, evidence, control_count, seed)
        for latent, scores in _score_detection(backend, texts, detection_sets).items():
            positives = detection_sets[latent].positives
            ious = masks.compute_ious(labels[latent].label, positives) if masks else (None, None)
            labels[latent] = replace(
                labels[latent], **scores, mask_iou=ious[0], control_iou=ious[1]
            )
            index.set_label(latent, labels[latent])
    unlabelled = LatentLabel("", "model-labelled")
    return build_label_table(
        {latent: labels.get(latent) or index.get_label(latent) or unlabelled for latent in latents}
    )


def _prepare_held_out(
    index: LatentIndex,
    evidence: Mapping[int, Evidence],
    images: RecordingInputs | None,
    seed: int,
    options: Mapping[str, Any],
) -> tuple[list[Request], Iterator[tuple[int, Generation]]]:
    """Return the requests of the held-out images, and a lazy iterator of their generations."""
    if images is None:
        available = [image for image in index.images if image is not None]
        sample = random.Random(seed).sample(available, min(len(available), _RANDOM_IMAGE_COUNT))
        sample += [image for item in evidence.values() for image in item.other_images]
        images = list({get_image_keys(x): x for x in sample if x is not None}.values())
        if not images:
            raise ValueError("The index has no image files to score on. Pass images=.")
    needs_text = not all(item.is_visual for item in evidence.values())
    token_count = _HELD_OUT_TOKEN_COUNT if needs_text else 1
    key = validate_sae_model(index.sae, index.model)
    return prepare_recorded_generations(
        index.model, images, key, NON_SYSTEM_ROLES, CAPTION_PROMPT, options, True, token_count
    )


def _name_latents(
    backend: ModelLabeller | ServerLabeller, index: LatentIndex, evidence: Mapping[int, Evidence]
) -> dict[int, LatentLabel]:
    """Return the unscored label of each latent: the edited one, or else a new one."""
    texts: dict[int, tuple[str, Any]] = {
        latent: (label.label, label.source)
        for latent in evidence
        if (label := index.get_label(latent)) and label.source == "edited"
    }
    # The collages of a chunk are in memory together.
    for chunk in batched(
        (latent for latent in evidence if latent not in texts), _COLLAGE_CHUNK_SIZE
    ):
        replies = backend.generate_answers([build_naming_question(evidence[x]) for x in chunk])
        for latent, reply in zip(chunk, replies, strict=True):
            texts[latent] = parse_label(reply), "model-labelled"
    return {x: LatentLabel(*texts[x], backend.name) for x in evidence if texts[x][0]}


def _select_label_texts(
    index: LatentIndex,
    labels: Mapping[int, LatentLabel],
    evidence: Mapping[int, Evidence],
    control_count: int,
    seed: int,
) -> dict[int, list[str]]:
    """Return each latent's label, followed by its control labels.

    Those are of other latents: first of this call and of the same kind, then any in the index.
    """
    texts_by_kind = {
        kind: sorted(
            {x.label for latent, x in labels.items() if evidence[latent].is_visual == kind}
        )
        for kind in (True, False)
    }
    stored = index.labels
    all_texts = sorted(
        {*stored["label"][~stored["latent"].isin(labels)], *(x.label for x in labels.values())}
    )
    selected = {}
    for latent, label in labels.items():
        rng, texts = random.Random(f"{seed} {latent}"), {label.label.lower(): label.label}
        for pool in (texts_by_kind[evidence[latent].is_visual], all_texts):
            for text in rng.sample(pool, min(len(pool), 2 * control_count + 1)):
                texts.setdefault(text.lower(), text)
        selected[latent] = list(texts.values())[: 1 + control_count]
    return selected


def _score_detection(
    backend: ModelLabeller | ServerLabeller,
    texts: Mapping[int, Sequence[str]],
    detection_sets: Mapping[int, DetectionSet],
) -> dict[int, dict[str, Any]]:
    """Return the detection fields of each latent's `LatentLabel`, from one batch of questions."""
    questions: dict[Any, Question] = {}
    question_keys: dict[int, list[list[Any]]] = {latent: [] for latent in texts}
    for latent, label_texts in texts.items():
        positives, negatives = detection_sets[latent]
        for text in label_texts if positives and negatives else ():
            row = [build_detection_question(text, x) for x in (*positives, *negatives)]
            keys = [(get_image_keys(question.image), question.text) for question in row]
            questions |= zip(keys, row, strict=True)
            question_keys[latent].append(keys)
    ratings = dict(zip(questions, backend.score_questions([*questions.values()]), strict=True))
    if missing_count := sum(map(math.isnan, ratings.values())):
        warnings.warn(
            f"{missing_count} of {len(ratings)} replies of the labeller state no probability, and "
            "are left out of the AUROCs.",
            stacklevel=3,
        )
    return {
        latent: _compute_detection_fields(
            np.array([[ratings[key] for key in keys] for keys in rows]), detection_sets[latent]
        )
        for latent, rows in question_keys.items()
    }


def _compute_detection_fields(ratings: np.ndarray, examples: DetectionSet) -> dict[str, Any]:
    """`ratings` has a row per label. Only examples with a rating for every label count."""
    is_positive = np.arange(sum(map(len, examples))) < len(examples.positives)
    if len(ratings):
        is_rated = ~np.isnan(ratings).any(0)
        ratings, is_positive = ratings[:, is_rated], is_positive[is_rated]
    has_both = 0 < is_positive.sum() < len(is_positive)
    aurocs = [float(roc_auc_score(is_positive, row)) for row in ratings if has_both]
    return {
        "detection_auroc": aurocs[0] if aurocs else None,
        "control_auroc": float(np.mean(aurocs[1:])) if aurocs[1:] else None,
        "positive_count": int(is_positive.sum()),
        "negative_count": int((~is_positive).sum()),
    }
