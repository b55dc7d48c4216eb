"""The layout of a generation's images and tokens, for the `render_sequence` macro."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from interp.backbones.prompts import Box, Prompt
from interp.core.tokens import Role
from interp.data.coco import CocoSample
from interp.data.images import ImageInput, load_images
from interp.engine.requests import Generation
from interp.hooked_vlm.model import HookedVLM
from interp.latents.words import find_mention_tokens
from interp.metrics.objects import COLOR_CLASS, Mention
from interp.views.page import encode_image_url

_EOS_SYMBOL = "∎"


class Token(NamedTuple):
    """A text position. `annotation` is as in `annotate_tokens`."""

    position: int
    text: str
    role: str
    annotation: str = ""


class EncodedImage(NamedTuple):
    url: str
    width: int
    height: int


class PatchGrid(NamedTuple):
    """Patches of one image that do not overlap, as a box for each position."""

    image: EncodedImage
    boxes: dict[int, Box]
    caption: str = ""


@dataclass(frozen=True)
class SequenceLayout:
    """What a view displays of a sequence, apart from its values.

    Attributes:
        grids: One per image, or several if the model reads an image at several resolutions.
        tokens: The text of the messages, and the generated tokens.
        template_tokens: The chat template's tokens, which are collapsed.
        prompt_length: The position of the first token of `Generation.token_ids`.
        is_labelled: Whether the image has ground-truth objects.
    """

    grids: list[PatchGrid]
    tokens: list[Token]
    template_tokens: list[Token]
    prompt_length: int
    is_labelled: bool
    images: list[EncodedImage] = field(repr=False)

    @cached_property
    def patch_positions(self) -> list[int]:
        return [position for grid in self.grids for position in grid.boxes]

    @cached_property
    def text_positions(self) -> list[int]:
        return [token.position for token in self.tokens]

    def replace_patches(self, boxes: Mapping[int, Box | None]) -> Self:
        """Return the layout of a single image with other patches, such as the vision tower's."""
        return replace(self, grids=_build_grids(self.images[0], boxes))


def validate_generation(generation: object) -> None:
    if not isinstance(generation, Generation):
        raise TypeError(
            f"generation must be a Generation, not a {type(generation).__name__}. Pass one item of "
            "generate's result, or of result.generations[name]. A loaded result has no Generation "
            "objects: run the comparison again, which reads them from the cache."
        )


def build_sequence_layout(
    image: ImageInput, sequence: Prompt, token_texts: Sequence[str], generated_count: int
) -> SequenceLayout:
    """Lay out `sequence`, whose last `generated_count` positions are a generation's tokens."""
    answer_start = len(sequence) - sequence.roles.count(Role.GENERATED)
    answer = annotate_tokens(image, token_texts[answer_start:], answer_start)
    image_indices, boxes = sequence.image_numbers, sequence.boxes
    tokens: list[Token] = []
    template_tokens: list[Token] = []
    for position in range(answer_start):
        if image_indices[position] is None:
            is_template = sequence.message_indices[position : position + 1] == (None,)
            # The separators inside an image belong to its message, and have the role `system`.
            is_separator = sequence.roles[position] is Role.SYSTEM and any(
                sequence.token_ids[position] in image.token_ids for image in sequence.images
            )
            token = Token(position, token_texts[position], sequence.roles[position])
            (template_tokens if is_template or is_separator else tokens).append(token)
    images = list(map(encode_image, load_images(image)))
    grids = [
        grid
        for index, encoded in enumerate(images)
        for grid in _build_grids(
            encoded, {x: box for x, box in enumerate(boxes) if image_indices[x] == index}
        )
    ]
    return SequenceLayout(
        grids,
        tokens + answer,
        template_tokens,
        len(sequence) - generated_count,
        isinstance(image, CocoSample),
        images,
    )


def build_generation_layout(model: HookedVLM, generation: Generation) -> SequenceLayout:
    """Lay out the prompt and the tokens of `generation`."""
    sequence = model.prepare(generation)
    token_texts = model.vocabulary.decode_incrementally(sequence.token_ids)
    return build_sequence_layout(generation.image, sequence, token_texts, len(generation.token_ids))


def annotate_tokens(image: ImageInput, token_texts: Sequence[str], start: int = 0) -> list[Token]:
    """Return generated tokens, each with a key of `ANNOTATION_STYLES` or "" as its annotation."""
    annotations = ["break" if "\n" in text else "" for text in token_texts]
    if isinstance(image, CocoSample):
        for mention, token_range in find_mention_tokens(token_texts):
            annotation = "ambiguous" if is_color_name(mention, token_texts) else "hallucinated"
            if mention.category in image.objects:
                annotation = "faithful"
            annotations[token_range.start : token_range.stop] = [annotation] * len(token_range)
    texts = list(token_texts)
    if texts and re.fullmatch(r"<[^\s<>]+>", texts[-1]):
        texts[-1] = _EOS_SYMBOL
    return [
        Token(start + index, text, Role.GENERATED, annotation)
        for index, (text, annotation) in enumerate(zip(texts, annotations, strict=True))
    ]


def is_color_name(mention: Mention, token_texts: Sequence[str]) -> bool:
    """Return whether a mention in the concatenated `token_texts` can be a color."""
    return "".join(token_texts)[mention.start : mention.end].lower() == COLOR_CLASS


def encode_image(image: Image.Image) -> EncodedImage:
    return EncodedImage(encode_image_url(image), image.width, image.height)


def _build_grids(image: EncodedImage, boxes: Mapping[int, Box | None]) -> list[PatchGrid]:
    """Start a new grid at each patch whose center lies in a patch of the current grid."""
    positions = [position for position, box in boxes.items() if box]
    edges = np.array([boxes[position] for position in positions]).reshape(-1, 2, 2)
    starts = [0]
    for index, center in enumerate(edges.mean(1)):
        previous = edges[starts[-1] : index]
        if ((previous[:, 0] <= center) & (center < previous[:, 1])).all(1).any():
            starts.append(index)
    groups = [
        {position: box for position in positions[start:stop] if (box := boxes[position])}
        for start, stop in zip(starts, [*starts[1:], len(positions)], strict=True)
    ]
    if len(groups) == 1:
        return [PatchGrid(image, groups[0])]
    overview = min(groups, key=len)
    return [
        PatchGrid(
            image, group, f"{'Overview' if group is overview else 'Tiles'}: {len(group)} patches"
        )
        for group in groups
    ]
