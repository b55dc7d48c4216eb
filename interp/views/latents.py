"""Dashboards of SAE latents, with one page per latent."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from interp.backbones.prompts import Box
from interp.core.sae_encoding import validate_sae_dimensions
from interp.data.images import load_images
from interp.latents.index import LatentIndex
from interp.latents.mentions import Mentions
from interp.latents.scores import LatentScores, encode_mentions
from interp.utils.validation import validate_integer
from interp.views.page import View, encode_image_url
from interp.views.tokens import validate_latent_ids

_MENTION_SUBJECTS = {"predict": "on the token before", "hold": "on", None: "for"}
"""Where a latent fires relative to a word, by `Mentions.read_position`."""
_MAX_PAGE_COUNT = 100
_CROP_SIZE = 112


def view_latents(
    index: LatentIndex,
    latents: int | Iterable[int] | pd.DataFrame | LatentScores,
    mentions: Mentions | None = None,
    *,
    n: int = 5,
) -> View:
    """Render each latent's top patches and tokens, activation histogram and promoted tokens.

    Args:
        index: The result of `index_latents`.
        latents: One or more latent ids, a table from a search of `index`, or the result of
            `score_latents`. Each latent gets a page, up to 100.
        mentions: If given, each page also has the latent's activation histograms on hallucinated
            and faithful words.
        n: For the result of `score_latents`, the number of highest-scoring and of lowest-scoring
            latents to display.

    Returns:
        The view.

    Raises:
        TypeError: If `index` is not a `LatentIndex`.
        ValueError: If a latent id is out of range, there are more than 100 latents, or `mentions`
            does not match the SAE's dimensions.
    """
    if not isinstance(index, LatentIndex):
        raise TypeError(
            "view_latents takes the result of index_latents first, but index is a "
            f"{type(index).__name__}."
        )
    score_labels: dict[int, str] = {}
    if isinstance(latents, LatentScores):
        n, table = validate_integer("n", n, low=1), latents.table
        extreme_rows = [*table[:n].itertuples(), *table[::-1][:n].itertuples()]
        score_labels = {row.latent: f"score {row.score:+.0f}" for row in extreme_rows}
        latents = list(score_labels)
    latent_ids = validate_latent_ids(latents, index.sae, _MAX_PAGE_COUNT)
    densities: list[Any] = [None] * len(latent_ids)
    if mentions is not None:
        validate_sae_dimensions(index.sae, mentions.activations.shape[1], mentions.layer)
        values = encode_mentions(index.sae, mentions, list(range(len(mentions))), latent_ids)[1]
        densities = [
            _compute_densities(column, mentions.hallucinated.numpy()) for column in values.T
        ]
    pages = [
        {
            **build_latent_card(index, latent),
            "score_label": score_labels.get(latent),
            "densities": latent_densities,
        }
        for latent, latent_densities in zip(latent_ids, densities, strict=True)
    ]
    return View.render(
        "latents.html",
        f"Latent {latent_ids[0]}" if len(latent_ids) == 1 else "Latents",
        pages=pages,
        mention_subject=_MENTION_SUBJECTS[None if mentions is None else mentions.read_position],
    )


def build_latent_card(index: LatentIndex, latent: int) -> dict[str, Any]:
    """Return the argument of the `render_latent_card` macro."""
    return {
        "latent": latent,
        "label": index.get_label(latent),
        "rates": {
            column.removesuffix("_rate"): rate
            for column, rate in index.table.loc[latent].drop("peak").items()
        },
        "patches": [
            {"url": _encode_patch_crop(row.image, row.box), "value": row.value}
            for row in index.patches(latent).itertuples()
            if row.box
        ],
        "tokens": index.tokens(latent).to_dict("records"),
        "histogram": index.histogram(latent).to_dict("list"),
        "promoted": index.promoted(latent).to_dict("records") if index.has_logit_effects else [],
        "neighbours": index.neighbours(latent, 5).to_dict("records"),
    }


def _compute_densities(values: np.ndarray, hallucinated: np.ndarray) -> dict[str, Any]:
    """Return a histogram of positive `values` per label, as fractions of its mention count."""
    bin_edges = np.linspace(0, values.max() or 1, 13)
    values_by_label = {"hallucinated": values[hallucinated], "faithful": values[~hallucinated]}
    fractions = {
        label: np.histogram(label_values[label_values > 0], bin_edges)[0]
        / max(1, len(label_values))
        for label, label_values in values_by_label.items()
    }
    return {
        "bin_edges": bin_edges.tolist(),
        "fractions": {label: histogram.tolist() for label, histogram in fractions.items()},
    }


def _encode_patch_crop(image: Any, box: Box) -> str | None:
    """Return a data URL of a square crop around `box`, or None if the image is unreadable."""
    try:
        [loaded_image] = load_images(image)
    except (OSError, ValueError):
        return None
    left, top, right, bottom = box
    half_size = 1.5 * max(right - left, bottom - top)
    x, y = (left + right) / 2 - half_size, (top + bottom) / 2 - half_size
    scale = _CROP_SIZE / 2 / half_size
    crop_box = (x, y, x + 2 * half_size, y + 2 * half_size)
    crop = loaded_image.crop(crop_box).resize((_CROP_SIZE, _CROP_SIZE), Image.Resampling.LANCZOS)
    corners = [(edge - origin) * scale for edge, origin in zip(box, (x, y, x, y), strict=True)]
    ImageDraw.Draw(crop).rectangle(corners, outline="#e68c00", width=2)
    return encode_image_url(crop)
