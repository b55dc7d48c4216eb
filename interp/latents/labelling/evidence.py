"""Select what a labeller sees of a latent: crops of its top patches, and its top tokens."""

import math
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from interp.backbones.prompts import Box
from interp.data.images import get_image_keys, load_image
from interp.latents.index import LatentIndex

MAX_SHOWN_EXAMPLES = 4
_MIN_RELATIVE_STRENGTH = 0.7
"""The weaker of patches and tokens is shown only if it reaches this fraction of the stronger."""
_CROP_SIZE = 256
_CROP_PATCH_COUNT = 2.5
_MIN_CROP_FRACTION = 0.25
"""A crop spans `_CROP_PATCH_COUNT` patches, and at least this fraction of the image's side."""


class Excerpt(NamedTuple):
    """A token, and its context on one line with the token in square brackets."""

    token: str
    text: str


class Evidence(NamedTuple):
    """One latent's top examples, divided into those that are shown and the rest."""

    is_visual: bool
    """Whether the latent is stronger on patches than on tokens. It is scored on the stronger."""
    patches: list[tuple[Any, Box | None]]
    excerpts: list[Excerpt]
    shown_images: set[tuple[Hashable, ...]]
    other_images: list[Any]


def select_evidence(index: LatentIndex, latent: int) -> Evidence | None:
    """Return at most half of the top examples to show, or None if the latent never fired.

    Raises:
        ValueError: A top patch is of an image that the index cannot open.
    """
    tables = index.patches(latent), index.tokens(latent)
    counts = [min(MAX_SHOWN_EXAMPLES, math.ceil(len(table) / 2)) for table in tables]
    strengths = [table["value"][:MAX_SHOWN_EXAMPLES].sum() for table in tables]
    if not any(strengths):
        return None
    patches, tokens = (
        table[: count if strength >= _MIN_RELATIVE_STRENGTH * max(strengths) else 0]
        for table, count, strength in zip(tables, counts, strengths, strict=True)
    )
    if any(image is None for image in patches["image"]):
        raise ValueError(
            f"Latent {latent} fires on an image that was not a file when the index was saved, so "
            "it has no crops. Label latents before saving, or index image files."
        )
    is_visual = bool(strengths[0] > strengths[1])
    return Evidence(
        is_visual,
        list(zip(patches["image"], patches["box"], strict=True)),
        [build_excerpt(row.before, row.token, row.after) for row in tokens.itertuples()],
        {resolve_image_keys(image) for image in (*patches["image"], *tokens["image"])} - {()},
        tables[not is_visual]["image"][counts[not is_visual] :].tolist(),
    )


def resolve_image_keys(image: Any) -> tuple[Hashable, ...]:
    """Return keys that are equal for a relative, an absolute and a linked path of one file."""
    return tuple(key.resolve() if isinstance(key, Path) else key for key in get_image_keys(image))


def build_excerpt(before: str, token: str, after: str) -> Excerpt:
    """Return the excerpt of `token`. A whitespace token is shown by its escape sequence."""
    visible_token, space = token.strip() or repr(token)[1:-1], " " * token[:1].isspace()
    return Excerpt(visible_token, " ".join(f"{before}{space}[{visible_token}]{after}".split()))


def build_collage(patches: Sequence[tuple[Any, Box | None]]) -> Image.Image:
    """Return a grid of crops, each around one patch. One image suits every model family."""
    column_count = math.ceil(math.sqrt(len(patches)))
    size = column_count * _CROP_SIZE, math.ceil(len(patches) / column_count) * _CROP_SIZE
    collage = Image.new("RGB", size, "white")
    for index, (image, box) in enumerate(patches):
        row, column = divmod(index, column_count)
        crop = _crop_around_patch(load_image(image), box).resize((_CROP_SIZE, _CROP_SIZE))
        collage.paste(crop, (column * _CROP_SIZE, row * _CROP_SIZE))
    return collage


def _crop_around_patch(image: Image.Image, box: Box | None) -> Image.Image:
    if box is None:
        return image
    edges = []
    for low, high, side in zip(box[:2], box[2:], image.size, strict=True):
        length = min(side, max(_CROP_PATCH_COUNT * (high - low), _MIN_CROP_FRACTION * side, 1))
        start = min(max(0, (low + high - length) / 2), side - length)
        edges.append((math.floor(start), math.ceil(start + length)))
    (left, right), (top, bottom) = edges
    return image.crop((left, top, right, bottom))
