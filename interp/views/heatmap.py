"""Values over a sequence's patches and tokens, and the view that switches between several sets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from interp.views.page import View, round_significant
from interp.views.sequence import SequenceLayout

NO_QUERY = -1
"""The key of a series' only shading, if its values do not depend on a selected token."""


@dataclass(frozen=True)
class Shading:
    """Values by position, with their color scales.

    Attributes:
        values: The finite values, by position.
        peaks: The magnitude that gets the full color, for patches and for text.
        note: A remark on these values.
    """

    values: dict[int, float]
    peaks: tuple[float, float]
    note: str = ""

    @property
    def is_signed(self) -> bool:
        return any(value < 0 for value in self.values.values())


@dataclass(frozen=True)
class Series:
    """One quantity, with a shading for each token that can be selected.

    Attributes:
        name: The label of its button.
        description: What a value is, and which token's state it describes.
        shadings: The shadings by the selected token's position, or one under `NO_QUERY`.
        thumbnail_url: An image for its button.
    """

    name: str
    description: str
    shadings: dict[int, Shading] = field(repr=False)
    thumbnail_url: str = field(default="", repr=False)


def build_shading(
    layout: SequenceLayout,
    values: Float[Tensor, "pos"],
    *,
    shares_scale: bool = False,
    top_k: int | None = None,
    note: str = "",
) -> Shading:
    """Scale `values` separately for patches and text, or jointly with `shares_scale`.

    The template's tokens hold outliers, such as the BOS token's, so they do not count towards the
    scale. With `top_k`, only that many of the largest values are kept for patches and for text.
    """
    numbers = values.tolist()
    groups = [
        [x for x in positions if x < len(numbers) and math.isfinite(numbers[x])]
        for positions in (
            layout.patch_positions,
            layout.text_positions,
            [token.position for token in layout.template_tokens],
        )
    ]
    image_peak, text_peak = (
        round_significant(max((abs(numbers[x]) for x in group), default=0)) for group in groups[:2]
    )
    if top_k is not None and max(map(len, groups)) > top_k:
        groups = [sorted(group, key=lambda x: -abs(numbers[x]))[:top_k] for group in groups]
        note = f"{note} Only the {top_k} largest patches and tokens are shaded.".strip()
    if shares_scale:
        image_peak = text_peak = max(image_peak, text_peak)
    rounded = {x: round_significant(numbers[x]) for group in groups for x in group}
    return Shading(rounded, (image_peak, text_peak), note)


def pad_values(values: Float[Tensor, "pos"], start: int) -> Float[Tensor, "start+pos"]:
    """Return `values` from position `start`, with no value at the positions before it."""
    return torch.cat([torch.full([start], torch.nan), values])


def render_heatmap(
    title: str,
    layout: SequenceLayout,
    series: Sequence[Series],
    queries: Mapping[int, int] | None = None,
    initial_query: int = NO_QUERY,
) -> View:
    """Render the first series in the markup, and include the data for a script to switch.

    `queries` maps the position of each clickable token to its key in `Series.shadings`.
    """
    records = [
        {
            "description": item.description,
            "shadings": {
                query: [
                    [x for pair in shading.values.items() for x in pair],
                    shading.peaks,
                    shading.note,
                ]
                for query, shading in item.shadings.items()
            },
        }
        for item in series
    ]
    is_switchable = len(series) > 1 or bool(queries)
    return View.render(
        "heatmap.html",
        title,
        layout=layout,
        series=series,
        queries=queries or {},
        initial_query=initial_query,
        data={"series": records, "query": initial_query} if is_switchable else None,
    )
