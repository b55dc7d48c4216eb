"""Tokenized prompts with their roles, images and boxes."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from interp.core.tokens import ROLE_CODES, Role

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels of the original image."""


@dataclass(eq=False)
class ProcessedImage:
    """An image that is processed and encoded once for all prompts that contain it."""

    digest: str
    token_ids: tuple[int, ...]
    """The expansion of the image placeholder: one token per feature, plus any separators."""
    roles: list[Role]
    boxes: list[Box | None]
    """The box of each feature, or None for a feature without a spatial location."""
    inputs: Any
    """The processor's output. It is released once `features` is computed."""
    features: Float[Tensor, "feature width"] | None = None
    """With DeepStack, the additions after the leading blocks follow on the last axis."""
    source: "ProcessedImage | None" = None
    """If features depend on the question: the image whose encoding they are computed from."""
    index: int = 0
    """Its index among the images of its prompt."""
    condition: Any = None
    """The condition whose vision edits and hooks apply when it is encoded."""
    tower_cache: dict[tuple[str, int], Tensor] | None = None
    """Unedited outputs of vision blocks, shared by copies that differ only in `condition`."""
    size: tuple[int, int] = (0, 0)
    """The width and height of the original image."""
    margins: tuple[str, str] = ("", "")
    """The text that the processor puts before and after `token_ids`."""
    layout: Int[np.ndarray, "axis pos"] | None = None
    """With a multimodal rotary embedding, the position ids of `token_ids`, from 0."""

    def copy_for(self, condition: Any) -> "ProcessedImage":
        """Return a copy to encode under `condition`, so that this one keeps its pixels."""
        return replace(
            self, condition=condition, source=self.source and self.source.copy_for(condition)
        )


@dataclass(frozen=True, eq=False)
class Prompt:
    """The model's input sequence. `HookedVLM.prepare` builds one.

    Args:
        token_ids: The id at each position, with image placeholders expanded.
        roles: The role of each position.
        images: The processed images, in order.
        layout: The rotary position ids of the leading positions, if they are not 0, 1, 2 and so on.
        message_indices: For each position before the generated ones, the index of the chat message
            whose content it is, or None for the template's tokens.
        bidirectional_ranges: The ranges of positions that also attend to their later positions.
    """

    token_ids: tuple[int, ...]
    roles: tuple[Role, ...]
    images: tuple[ProcessedImage, ...]
    layout: Int[np.ndarray, "axis pos"] | None = None
    message_indices: tuple[int | None, ...] = ()
    bidirectional_ranges: tuple[range, ...] = ()

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def boxes(self) -> list[Box | None]:
        """Each position's box in its original image; None for text, separators and queries."""
        return self._scatter_to_positions([box for image in self.images for box in image.boxes])

    @property
    def image_numbers(self) -> list[int | None]:
        """The index of each position's image; None for text."""
        return self._scatter_to_positions(
            [index for index, image in enumerate(self.images) for _ in image.boxes]
        )

    @cached_property
    def rope_delta(self) -> int:
        """The offset from a position after `layout` to its rotary position id."""
        return 0 if self.layout is None else int(self.layout.max()) + 1 - self.layout.shape[1]

    def get_position_ids(self, start: int, stop: int) -> Int[np.ndarray, "axis pos"]:
        """Compute rotary position ids.

        Args:
            start: The first position.
            stop: The position after the last. It may lie past the end of the prompt.

        Returns:
            The ids of those positions, on each axis.
        """
        position_ids = np.arange(start + self.rope_delta, stop + self.rope_delta)[None]
        if self.layout is None:
            return position_ids
        layout_ids, position_ids = (
            self.layout[:, start:stop],
            position_ids.repeat(len(self.layout), 0),
        )
        position_ids[:, : layout_ids.shape[1]] = layout_ids
        return position_ids

    @cached_property
    def prompt_length(self) -> int:
        """The number of positions before the first generated one."""
        return len(self) - self.roles.count(Role.GENERATED)

    @cached_property
    def without_images(self) -> "Prompt":
        """This prompt with its image positions deleted. Any markers around them remain."""
        positions = [index for index, role in enumerate(self.roles) if role is not Role.IMAGE]
        layout = self.layout
        return Prompt(
            tuple(self.token_ids[position] for position in positions),
            tuple(self.roles[position] for position in positions),
            images=(),
            layout=None if layout is None else np.tile(np.arange(len(positions)), (len(layout), 1)),
            message_indices=tuple(
                index
                for index, role in zip(self.message_indices, self.roles, strict=False)
                if role is not Role.IMAGE
            ),
            bidirectional_ranges=tuple(
                range(bisect_left(positions, x.start), bisect_left(positions, x.stop))
                for x in self.bidirectional_ranges
                if set(self.roles[x.start : x.stop]) != {Role.IMAGE}
            ),
        )

    def clip_prefix_length(self, length: int) -> int:
        """Find a position at which the prompt can be split.

        Args:
            length: The longest prefix to consider.

        Returns:
            The length of the longest prefix that attends to no later position.
        """
        ranges = self.bidirectional_ranges
        return next((x.start for x in ranges if x.start < length < x.stop), length)

    def get_role_codes(self, start: int, stop: int) -> Int[np.ndarray, "pos"]:
        """Encode roles as integers.

        Args:
            start: The first position.
            stop: The position after the last. Positions past the end count as generated.

        Returns:
            Each position's `Role.code`.
        """
        codes = self._role_codes[start:stop]
        return np.concatenate([codes, np.full(stop - start - len(codes), Role.GENERATED.code)])

    @cached_property
    def _role_codes(self) -> Int[np.ndarray, "pos"]:
        return np.array(list(map(ROLE_CODES.__getitem__, self.roles)))

    def __repr__(self) -> str:
        counts = (f"{self.roles.count(role)} {role}" for role in Role if role in self.roles)
        return f"Prompt({', '.join(counts)} positions)"

    def append_tokens(self, token_ids: Sequence[int]) -> "Prompt":
        """Continue the prompt.

        Args:
            token_ids: The tokens to append, with the role `generated`.

        Returns:
            The longer prompt.
        """
        roles = self.roles + (Role.GENERATED,) * len(token_ids)
        return replace(self, token_ids=self.token_ids + tuple(token_ids), roles=roles)

    def copy_for(self, condition: Any) -> "Prompt":
        """Copy the prompt, so that each run encodes the images anew.

        Args:
            condition: The condition whose vision edits apply to the copy's images.

        Returns:
            The copy.
        """
        return replace(self, images=tuple(image.copy_for(condition) for image in self.images))

    def _scatter_to_positions(self, feature_values: list[Any]) -> list[Any]:
        values = iter(feature_values)
        return [next(values) if role is Role.IMAGE else None for role in self.roles]


def grid(box: Box, rows: int, columns: int) -> list[Box | None]:
    """Split `box` into `rows` x `columns` cells, in row-major order."""
    left, top, right, bottom = box
    width, height = (right - left) / columns, (bottom - top) / rows
    return [
        (left + x * width, top + y * height, left + (x + 1) * width, top + (y + 1) * height)
        for y in range(rows)
        for x in range(columns)
    ]
