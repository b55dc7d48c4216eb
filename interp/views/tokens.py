"""Heatmaps of latent activations, or custom values, over a generation's tokens and patches."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.hook_sites import RecordKey, get_recorded_name
from interp.core.sae_encoding import (
    compute_latent_values,
    validate_sae,
    validate_sae_dimensions,
    validate_sae_model,
)
from interp.core.tokens import get_position_shift
from interp.engine.requests import Generation
from interp.hooked_vlm.model import HookedVLM
from interp.utils.validation import validate_integer, validate_integers
from interp.views.heatmap import NO_QUERY, Series, build_shading, pad_values, render_heatmap
from interp.views.page import View
from interp.views.sequence import SequenceLayout, build_generation_layout, validate_generation

_MAX_SERIES_COUNT = 64


def view_tokens(
    model: HookedVLM,
    generation: Generation,
    sae: Any,
    latent: int | Iterable[int] | pd.DataFrame,
    *,
    layer: int | None = None,
    position: str = "hold",
) -> View:
    """Color a generation's tokens and image patches by the activations of SAE latents.

    Unless the generation recorded the SAE's layer at every position, the model runs on it again
    with its interventions. For a COCO image, object words are marked as hallucinated or faithful.

    Args:
        model: The model that produced `generation`.
        generation: The generation to display.
        sae: The SAE.
        latent: One latent id, or up to 64, each of which gets a button. A table, as from a search
            of an index, supplies its `latent` column.
        layer: The block whose `hook_resid_post` the SAE encodes. Defaults to the hook point in the
            SAE's metadata.
        position: "hold" displays the activation at each generated token. "predict" displays the
            activation at the preceding position, which predicted the token.

    Returns:
        The view.

    Raises:
        TypeError: If `generation` is not a `Generation`.
        ValueError: If `latent` or `position` is invalid, the SAE does not match the model, or
            neither `layer` nor the SAE's metadata specifies a hook point.
    """
    validate_generation(generation)
    key = _resolve_sae_input(model, sae, layer)
    latents = validate_latent_ids(latent, sae, _MAX_SERIES_COUNT)
    get_position_shift(position)
    layout = build_generation_layout(model, generation)
    capture = record_activations(model, generation, key)
    layout, series = build_latent_series(layout, capture, key, sae, latents, position)
    title = f"Latent{'s' * (len(latents) > 1)} {', '.join(map(str, latents))}"
    return render_heatmap(title, layout, series)


def view_values(
    model: HookedVLM, generation: Generation, values: Any | Mapping[str, Any], title: str = "Values"
) -> View:
    """Color a generation's tokens and image patches by custom values.

    Args:
        model: The model that produced `generation`.
        generation: The generation to display.
        values: One number per position or per generated token, as a list, array, tensor or pandas
            column. A mapping or a table has up to 64 such series, each of which gets a button.
        title: The title of the view.

    Returns:
        The view.

    Raises:
        TypeError: If `generation` is not a `Generation`, or a value is not a number.
        ValueError: If a series has the wrong shape, or the number of series is out of range.
    """
    validate_generation(generation)
    values_by_name = dict(values) if isinstance(values, Mapping | pd.DataFrame) else {title: values}
    validate_integer("the number of series", len(values_by_name), low=1, high=_MAX_SERIES_COUNT)
    layout, series = build_generation_layout(model, generation), []
    length = layout.prompt_length + len(generation.token_ids)
    for name, series_values in values_by_name.items():
        tensor = _convert_to_tensor(name, series_values)
        if tensor.shape not in ((length,), (len(generation.token_ids),)):
            raise ValueError(
                f"Series {name!r} has shape {list(tensor.shape)}. Expected {length} values "
                f"(one per position) or {len(generation.token_ids)} (one per generated token)."
            )
        shading = build_shading(layout, pad_values(tensor, length - len(tensor)), shares_scale=True)
        subject = "position" if len(tensor) == length else "generated token"
        description = f"{name}, as given for each {subject}."
        series.append(Series(str(name), description, {NO_QUERY: shading}))
    return render_heatmap(title, layout, series)


def validate_latent_ids(latents: Any, sae: Any, max_count: int) -> list[int]:
    """Return the ids of one latent or several, or those of a table with a row per latent."""
    if isinstance(latents, pd.DataFrame):
        if "latent" not in (*latents.columns, latents.index.name):
            raise ValueError(
                f"A table of latents needs a 'latent' column, got {list(latents.columns)}."
            )
        latents = latents.get("latent", latents.index).tolist()
        if not latents:
            raise ValueError("The table has no latents, as after a search with no match.")
    latent_ids = validate_integers("latent", latents, high=sae.cfg.d_sae - 1)
    validate_integer("the number of latents", len(latent_ids), high=max_count)
    return latent_ids


def record_activations(model: HookedVLM, generation: Generation, key: RecordKey) -> Generation:
    """Return `generation` with the activations at `key`, running it again only if it has none."""
    if key in generation.patch_boxes or len(generation.activations.get(key, ())) == len(
        generation.roles
    ):
        return generation
    return model.capture(generation, key, progress=False)[0]


@torch.no_grad()
def build_latent_series(
    layout: SequenceLayout,
    capture: Generation,
    key: RecordKey,
    sae: Any,
    latents: Sequence[int],
    position: str,
) -> tuple[SequenceLayout, list[Series]]:
    """Return each latent's activations, and the layout that has their patches."""
    values = compute_latent_values(sae, capture.activations[key], list(latents)).cpu()
    start, subject = 0, "each patch and token"
    if (boxes := capture.patch_boxes.get(str(key))) is not None:
        if len(layout.images) != 1:
            raise ValueError(
                f"An SAE of {key} can be displayed on one image, but the generation has "
                f"{len(layout.images)}. Pass model.capture(image, {key!r})[0] for each."
            )
        start, subject = len(capture.roles), "each patch"
        layout = layout.replace_patches(dict(enumerate(boxes, start)))
    elif shift := get_position_shift(position):
        length = layout.prompt_length
        values = torch.cat([values[:length], values.roll(shift, 0)[length:]])
        subject += ". A generated token shows the position before it, which predicted it"
    return layout, [
        Series(
            f"Latent {latent}",
            f"Activation of latent {latent} ({get_recorded_name(key)}) at {subject}.",
            {NO_QUERY: build_shading(layout, pad_values(column, start))},
        )
        for latent, column in zip(latents, values.T, strict=True)
    ]


def _resolve_sae_input(model: HookedVLM, sae: Any, layer: int | None) -> RecordKey:
    if layer is not None:
        validate_sae_dimensions(sae, model.cfg.d_model, layer)
        return layer
    if not validate_sae(sae).cfg.metadata.hook_name:
        raise ValueError(
            "sae.cfg.metadata.hook_name is not set, so the SAE's layer is unknown. Pass layer=."
        )
    return validate_sae_model(sae, model)


def _convert_to_tensor(name: object, values: Any) -> Float[Tensor, "..."]:
    if isinstance(values, Tensor):
        return values.detach().float().cpu()
    try:
        if isinstance(values, pd.Series):
            values = values.to_numpy(np.float32, na_value=np.nan)
        elif isinstance(values, Iterable) and not isinstance(values, np.ndarray):
            values = [x.tolist() if isinstance(x, Tensor) else x for x in values]
        return torch.from_numpy(np.array(values, np.float32, order="C"))
    except (TypeError, ValueError) as error:
        raise TypeError(f"Series {name!r} must hold only numbers: {error}") from None
