"""Compare the patches on which a latent fires with COCO's instance masks."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from interp.data.images import get_image_keys
from interp.data.json_files import read_object
from interp.latents.labelling.held_out import HeldOutExample
from interp.metrics.objects import find_mentions
from interp.utils.storage import PathLike


class InstanceMasks:
    """The segmentations of a COCO instances file, by image file name and class.

    Raises:
        ValueError: The file has no instance segmentations.
    """

    def __init__(self, path: PathLike) -> None:
        content = read_object(Path(path).expanduser())
        self._segmentations: dict[str, dict[str, list[Any]]] = defaultdict(
            lambda: defaultdict(list)
        )
        try:
            classes = {x["id"]: x["name"] for x in content["categories"]}
            names = {x["id"]: Path(x["file_name"]).name for x in content["images"]}
            self._sizes = {names[x["id"]]: (x["height"], x["width"]) for x in content["images"]}
            for x in content["annotations"]:
                by_class = self._segmentations[names[x["image_id"]]]
                by_class[classes[x["category_id"]]].append(x["segmentation"])
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"{path} is not a COCO instances file with masks ({error!r}). Pass a file such as "
                "annotations/instances_val2017.json."
            ) from None

    def has_image(self, image: Any) -> bool:
        """Whether the annotations list the image's file name."""
        return _get_file_name(image) in self._sizes

    def compute_ious(
        self, label: str, examples: Sequence[HeldOutExample]
    ) -> tuple[float | None, float | None]:
        """Return the mean IoU over `examples` with the label's classes, and with the other classes.

        Both are None if `label` names no COCO class, or no example has annotations and boxes.
        """
        classes = {mention.category for mention in find_mentions(label)}
        ious, control_ious = [], []
        for example in examples:
            if not (classes and example.active_boxes and self.has_image(example.image)):
                continue
            name = _get_file_name(example.image)
            boxes = np.array(example.active_boxes, dtype=float)
            boxes[:, 2:] -= boxes[:, :2]
            active_mask = coco_mask.merge(coco_mask.frPyObjects(boxes, *self._sizes[name]))
            ious.append(self._compute_iou(active_mask, name, classes))
            if other_classes := sorted(self._segmentations[name].keys() - classes):
                control_ious.append(
                    np.mean([self._compute_iou(active_mask, name, {x}) for x in other_classes])
                )
        iou, control_iou = (float(np.mean(x)) if x else None for x in (ious, control_ious))
        return iou, control_iou

    def _compute_iou(self, active_mask: Any, name: str, classes: set[str]) -> float:
        masks = [
            mask
            for category in classes & self._segmentations[name].keys()
            for segmentation in self._segmentations[name][category]
            for mask in _encode_segmentation(segmentation, *self._sizes[name])
        ]
        if not masks:
            return 0.0
        return float(coco_mask.iou([active_mask], [coco_mask.merge(masks)], [False])[0, 0])


def _encode_segmentation(segmentation: Any, height: int, width: int) -> list[Any]:
    """Return run-length encodings for polygons, or for an encoding that may be uncompressed."""
    if isinstance(segmentation, list):
        # pycocotools would read a list of 4 numbers as a box.
        polygons = [polygon for polygon in segmentation if len(polygon) >= 6]
        return coco_mask.frPyObjects(polygons, height, width) if polygons else []
    is_compressed = isinstance(segmentation["counts"], str)
    return [segmentation if is_compressed else coco_mask.frPyObjects(segmentation, height, width)]


def _get_file_name(image: Any) -> str:
    return next((key.name for key in get_image_keys(image) if isinstance(key, Path)), "")
