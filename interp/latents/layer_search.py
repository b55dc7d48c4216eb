"""Find the layers at which hallucinated and faithful mentions differ, before training an SAE."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Unpack

import numpy as np
import pandas as pd

from interp.core.tokens import Role, get_position_shift
from interp.data.coco import CocoSample
from interp.engine.options import EngineKwargs, Options
from interp.engine.requests import Generation
from interp.hooked_vlm.arguments import build_prefill_requests
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.layers import Layers, resolve_layers
from interp.latents.cross_validation import validate_same_mentions
from interp.latents.linear_probe import apply_linear_probe, fit_linear_probe
from interp.latents.mentions import Mentions
from interp.metrics.folds import assign_folds, summarize_fold_auroc


def capture_mentions(
    model: HookedVLM,
    generations: Iterable[Generation],
    layers: Layers = None,
    *,
    position: str = "predict",
    **options: Unpack[EngineKwargs],
) -> dict[int, Mentions]:
    """Collect the mentions of existing captions at several layers, in one prefill per caption.

    Args:
        model: The model that produced `generations`.
        generations: Captions of images from `load_coco`. Each runs under its own interventions.
        layers: The blocks whose output is read. The default is all.
        position: As in `collect_mentions`.
        **options: `batch_size`, `kv_bytes`, `compile` and `progress`, as in `Options`.

    Returns:
        The mentions at each layer, for `probe_layers` and `cross_validate_latents`.

    Raises:
        TypeError: An item is not a `Generation` of an image from `load_coco`.
        ValueError: `generations` is empty, or `layers` or `position` is invalid.
    """
    get_position_shift(position)
    items, layers = list(generations), resolve_layers(layers, model.cfg.n_layers)
    if not items:
        raise ValueError("generations is empty. Pass the result of model.generate.")
    if not all(isinstance(x, Generation) and isinstance(x.image, CocoSample) for x in items):
        raise TypeError("generations must come from model.generate, for images from load_coco.")
    requests = build_prefill_requests(model, items, None, None, None)
    run_options = Options(record=layers, record_roles=(Role.PROMPT, Role.GENERATED), **options)
    batches = {
        index: [Mentions.from_coco_caption(model, output, layer, position) for layer in layers]
        for index, output in model.stream(requests, run_options)
    }
    return {
        layer: Mentions.concatenate([batches[index][column] for index in sorted(batches)])
        for column, layer in enumerate(layers)
    }


def probe_layers(
    mentions: Mapping[Hashable, Mentions], *, folds: int = 5, seed: int = 0
) -> pd.DataFrame:
    """Cross-validate a logistic probe on the whole activation at each layer.

    Args:
        mentions: The same mentions at each layer, as from `capture_mentions`.
        folds: The number of folds. An image's mentions are all in one.
        seed: The seed of the folds.

    Returns:
        A row per key of `mentions`, with `auroc` and its 95% interval, clustered by image. The
        highest of many rows is optimistic.

    Raises:
        ValueError: The layers have different mentions, or too few images have one of the labels.
    """
    first = validate_same_mentions(mentions)
    labels, image_ids = first.hallucinated.numpy(), first.image_ids.numpy()
    mention_folds, rows = assign_folds(labels, image_ids, folds, seed), []
    for item in mentions.values():
        inputs, scores = item.activations.float().numpy(), np.empty(len(labels))
        for is_held_out in (mention_folds == fold for fold in np.unique(mention_folds)):
            scale = inputs.shape[1] ** -0.5
            weights = fit_linear_probe(inputs[~is_held_out], labels[~is_held_out], scale)
            scores[is_held_out] = apply_linear_probe(weights, inputs[is_held_out])
        rows.append(summarize_fold_auroc(labels, scores, image_ids, mention_folds))
    return pd.DataFrame(rows, pd.Index(list(mentions), name="layer", tupleize_cols=False))
