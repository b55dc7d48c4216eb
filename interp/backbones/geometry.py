"""Where each family's image features lie in the original image.

A model that is not listed here runs all the same, with no boxes.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.image_processing_utils import select_best_resolution
from transformers.models.llava_next.modeling_llava_next import unpad_image

from interp.backbones.prompts import Box, grid

Boxes = list[Box | None]


class ImageGeometry(NamedTuple):
    """What interp knows about a family beyond what transformers states."""

    name: str
    compute_boxes: Callable[[Any, Any, int, int, Any], Boxes] | None = None
    """Takes the model's config, the processor, the width, the height and the processor's output."""
    batches_images: bool = True
    """Whether the vision tower keeps the images of a batch apart on its first axis."""


def get_image_geometry(config: Any) -> ImageGeometry:
    """Return the geometry for a transformers config."""
    if config.model_type == "llava" and config.vision_config.model_type == "pixtral":
        return _GEOMETRIES["mistral3"]._replace(name="Pixtral")
    unknown = ImageGeometry(config.model_type, batches_images=False)
    return _GEOMETRIES.get(config.model_type, unknown)


def _get_grid_size(config: Any) -> int:
    return config.vision_config.image_size // config.vision_config.patch_size


def _split_tiles(tiles: Boxes, rows: int, columns: int) -> Boxes:
    return [box for tile in tiles if tile for box in grid(tile, rows, columns)]


def _compute_llava(config: Any, processor: Any, width: int, height: int, inputs: Any) -> Boxes:
    """CLIP encodes a center crop, so the pixels outside it have no position."""
    vision, pixels = config.vision_config, processor.image_processor
    if (shape := tuple(inputs["pixel_values"].shape[-2:])) != (vision.image_size,) * 2:
        raise ValueError(
            f"The vision tower needs {vision.image_size} x {vision.image_size} pixels, but the "
            f"processor gives {shape}. Check processor_kwargs."
        )
    visible_width, visible_height = float(width), float(height)
    if getattr(pixels, "do_pad", False):
        visible_width = visible_height = max(width, height)
    if shortest_edge := pixels.size.get("shortest_edge"):
        side = min(visible_width, visible_height) * vision.image_size / shortest_edge
        visible_width = visible_height = side
    x, y, size = (width - visible_width) / 2, (height - visible_height) / 2, _get_grid_size(config)
    strategy = getattr(config, "vision_feature_select_strategy", "default")
    has_class_token = vision.model_type == "clip_vision_model" and strategy == "full"
    return [*[None] * has_class_token, *grid((x, y, width - x, height - y), size, size)]


def _compute_llava_next(config: Any, processor: Any, width: int, height: int, inputs: Any) -> Boxes:
    """A resized thumbnail, then a high-resolution grid with a separator after each row."""
    tile_size, grid_size = config.vision_config.image_size, _get_grid_size(config)
    resolution = select_best_resolution((height, width), config.image_grid_pinpoints)
    cells = torch.empty(0, *(size // tile_size * grid_size for size in resolution))
    rows, columns = unpad_image(cells, (height, width)).shape[1:]
    # The image is centered by padding, and the cells left after unpadding may include some.
    cell_size = max(height / resolution[0], width / resolution[1]) * tile_size / grid_size
    x, y = (width - columns * cell_size) / 2, (height - rows * cell_size) / 2
    if aspect_ratio := getattr(config, "vision_aspect_ratio", None):  # OneVision limits the grid.
        max_tile_count = int(aspect_ratio.removeprefix("anyres_max_"))
        if (ratio := math.sqrt(rows * columns / (max_tile_count * grid_size**2))) > 1.1:
            rows, columns = int(rows // ratio), int(columns // ratio)
    tile_boxes = grid((x, y, width - x, height - y), rows, columns) if rows and columns else []
    boxes = grid((0, 0, width, height), grid_size, grid_size)
    for row in range(rows):
        boxes += [*tile_boxes[row * columns : (row + 1) * columns], None]
    return boxes


def _compute_onevision(config: Any, processor: Any, width: int, height: int, inputs: Any) -> Boxes:
    """As LLaVA-NeXT, except that each of several images is padded to one square."""
    if inputs["batch_num_images"][0] == 1:
        return _compute_llava_next(config, processor, width, height, inputs)
    x, y, size = min(0, width - height) / 2, min(0, height - width) / 2, _get_grid_size(config)
    return [*grid((x, y, width - x, height - y), size, size), None]


def _compute_smolvlm(config: Any, processor: Any, width: int, height: int, inputs: Any) -> Boxes:
    """The image resized to a square. With image splitting, a grid of tiles precedes it."""
    text, image_box = processor.tokenizer.decode(inputs["input_ids"][0]), (0, 0, width, height)
    labels = re.findall(r"<row_(\d+)_col_(\d+)>", text)
    tiles = grid(image_box, *map(int, labels[-1])) if labels else []
    cell_size = config.vision_config.patch_size * config.scale_factor
    rows, columns = (size // cell_size for size in inputs["pixel_values"].shape[-2:])
    return _split_tiles([*tiles, image_box], rows, columns)


def _compute_qwen(config: Any, processor: Any, width: int, height: int, inputs: Any) -> Boxes:
    """One grid near the image's own resolution."""
    shape = inputs["image_grid_thw"][0, 1:] // config.vision_config.spatial_merge_size
    return grid((0, 0, width, height), *shape.tolist())


def _compute_pixtral(config: Any, processor: Any, width: int, height: int, inputs: Any) -> Boxes:
    """One grid near the image's own resolution."""
    cell_size = config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)
    return grid((0, 0, width, height), *(inputs["image_sizes"][0] // cell_size).tolist())


def _compute_gemma(config: Any, processor: Any, width: int, height: int, inputs: Any) -> Boxes:
    """The image resized to a square. With pan and scan, crops along its longer side follow."""
    size = math.isqrt(getattr(config, "mm_tokens_per_image", _get_grid_size(config) ** 2))
    image_box, crop_count = (0, 0, width, height), len(inputs["pixel_values"]) - 1
    crop_shape = (1, crop_count) if width >= height else (crop_count, 1)
    crops = grid(image_box, *crop_shape) if crop_count else []
    return _split_tiles([image_box, *crops], size, size)


def _compute_internvl(config: Any, processor: Any, width: int, height: int, inputs: Any) -> Boxes:
    """The grid of tiles nearest to the aspect ratio, then a thumbnail if there are several."""
    image_box, tile_count = (0, 0, width, height), len(inputs["pixel_values"]) - 1
    shapes = [(x, tile_count // x) for x in range(1, tile_count + 1) if tile_count % x == 0]
    shape = min(shapes, key=lambda x: abs(x[1] / x[0] - width / height), default=None)
    vision = config.vision_config
    size = int(vision.image_size[0] // vision.patch_size[0] * config.downsample_ratio)
    return _split_tiles([*(grid(image_box, *shape) if shape else ()), image_box], size, size)


_GEOMETRIES = {
    "gemma3": ImageGeometry("Gemma 3", _compute_gemma),
    "glm4v": ImageGeometry("GLM-4V", _compute_qwen),
    "idefics3": ImageGeometry("SmolVLM", _compute_smolvlm),
    "internvl": ImageGeometry("InternVL3", _compute_internvl),
    "llava": ImageGeometry("LLaVA-1.5", _compute_llava),
    "llava_next": ImageGeometry("LLaVA-NeXT", _compute_llava_next),
    "llava_onevision": ImageGeometry("LLaVA-OneVision", _compute_onevision),
    "mistral3": ImageGeometry("Mistral 3", _compute_pixtral, batches_images=False),
    "paligemma": ImageGeometry("PaliGemma", _compute_gemma),
    "qwen2_vl": ImageGeometry("Qwen2-VL", _compute_qwen),
    "qwen2_5_vl": ImageGeometry("Qwen2.5-VL", _compute_qwen),
    "qwen3_vl": ImageGeometry("Qwen3-VL", _compute_qwen),
    "qwen3_vl_moe": ImageGeometry("Qwen3-VL-MoE", _compute_qwen),
    "smolvlm": ImageGeometry("SmolVLM2", _compute_smolvlm),
    # The subclasses of `Backbone` for these compute their own boxes.
    "fuyu": ImageGeometry("Fuyu"),
    "instructblip": ImageGeometry("InstructBLIP"),
    "minigpt_v2": ImageGeometry("MiniGPT-v2"),
}
