"""The box of each patch of the vision tower, in the order of its activations."""

from typing import Any

import numpy as np
import torch
from transformers.image_processing_utils import select_best_resolution
from transformers.vision_utils import get_vision_window_index

from interp.backbones.prompts import Box, ProcessedImage, grid

_CLASS_TOKEN_NAMES = ("class_embedding", "cls_token")


def compute_patch_boxes(hf_model: Any, image: ProcessedImage) -> list[Box | None]:
    """Return the boxes of an image that is not yet encoded, tile by tile.

    A class token has None. The list is empty if the processor's output has an unknown layout.
    """
    config = getattr(hf_model.config, "vision_config", None)
    if (
        config is None
        or not hasattr(config, "patch_size")
        or not (image.source or any(image.boxes))
    ):
        return []
    image = image.source or image
    if "image_grid_thw" in image.inputs and hasattr(config, "spatial_merge_size"):
        return _compute_packed_boxes(config, image)
    pixels = image.inputs.get("pixel_values")
    if pixels is None or pixels.ndim < 4:
        return []
    rows, columns = (np.array(pixels.shape[-2:]) // config.patch_size).tolist()
    has_class_token = any(x.endswith(_CLASS_TOKEN_NAMES) for x, _ in hf_model.named_parameters())
    return [
        box
        for tile in _compute_tile_boxes(hf_model.config, image, count_tiles(image))
        for box in [None] * has_class_token + grid(tile, rows, columns)
    ]


def count_tiles(image: ProcessedImage) -> int:
    """Return how many sequences of patches the tower encodes for an image that is not encoded."""
    pixels = (image.source or image).inputs.get("pixel_values")
    return 1 if pixels is None else pixels.shape[:-3].numel()


def select_site_boxes(
    image: ProcessedImage, patch_boxes: list[Box | None], row_count: int, is_packed: bool
) -> list[Box | None]:
    """Return the box of each row at a site of the tower or the projector, or None where unknown.

    Args:
        image: The image.
        patch_boxes: The result of `compute_patch_boxes`.
        row_count: The number of rows that the image has at the site.
        is_packed: Whether the projector merges consecutive patches, in the tower's order.
    """
    for boxes in (patch_boxes, [box for box in patch_boxes if box]):
        if len(boxes) == row_count:
            return list(boxes)
    if len(image.boxes) != row_count:
        return [None] * row_count
    if not is_packed:
        return list(image.boxes)
    groups = np.array(patch_boxes).reshape(row_count, -1, 4)
    return list(map(tuple, np.hstack([groups[..., :2].min(1), groups[..., 2:].max(1)]).tolist()))


def _compute_tile_boxes(config: Any, image: ProcessedImage, tile_count: int) -> list[Any]:
    width, height = image.size
    if tile_count > 1 and hasattr(config, "image_grid_pinpoints"):
        # A thumbnail, then the tiles of the image after it is centered by padding.
        resolution = select_best_resolution((height, width), config.image_grid_pinpoints)
        scale = max(height / resolution[0], width / resolution[1])
        x, y = (width - resolution[1] * scale) / 2, (height - resolution[0] * scale) / 2
        rows, columns = (size // config.vision_config.image_size for size in resolution)
        return [(0, 0, width, height), *grid((x, y, width - x, height - y), rows, columns)]
    if not (boxes := [box for box in image.boxes if box]):
        return [(0, 0, width, height)]  # A Q-Former's queries read the whole image.
    if len(boxes) % tile_count:
        return []
    tiles = np.array(boxes).reshape(tile_count, -1, 4)
    return np.hstack([tiles[..., :2].min(1), tiles[..., 2:].max(1)]).tolist()


def _compute_packed_boxes(config: Any, image: ProcessedImage) -> list[Box | None]:
    """The patches of a feature are consecutive, and a tower with windows reorders the features."""
    merge_size, order = config.spatial_merge_size, torch.arange(len(image.boxes))
    if hasattr(config, "window_size"):
        order, _ = get_vision_window_index(
            image.inputs["image_grid_thw"], merge_size, config.window_size, config.patch_size
        )
    boxes = (image.boxes[index] for index in order.tolist())
    return [patch for box in boxes if box for patch in grid(box, merge_size, merge_size)]
