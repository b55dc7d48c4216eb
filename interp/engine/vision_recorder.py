"""Record the activations of the vision tower and the projector while images are encoded."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backbones.base import Backbone, get_input_shapes
from interp.backbones.patch_boxes import compute_patch_boxes, select_site_boxes
from interp.backbones.prompts import Box, ProcessedImage
from interp.core.hook_sites import has_head_axis
from interp.forward.observer import SiteObserver
from interp.forward.plan import InterventionPlan
from interp.forward.vision import ImageEncoder
from interp.utils.grouping import group_by


class PatchActivations(NamedTuple):
    """One site's activations, with the box of each row."""

    states: Float[Tensor, "patch width"]
    boxes: list[Box | None]


class RecordingImageEncoder(ImageEncoder):
    """Keeps the activations that `observer` captures, for as long as their image is referenced."""

    def __init__(self, backbone: Backbone, plan: InterventionPlan, observer: SiteObserver) -> None:
        super().__init__(backbone, plan, observer)
        self._records: WeakKeyDictionary[ProcessedImage, dict[str, PatchActivations]]
        self._records = WeakKeyDictionary()

    def encode(self, images: Iterable[ProcessedImage]) -> None:
        pending = [image for image in dict.fromkeys(images) if image.features is None]
        # The boxes are computed from the pixels, which encoding releases.
        patch_boxes = {
            image.source or image: compute_patch_boxes(self._backbone.hf_model, image)
            for image in pending
            if (image.source or image).features is None
        }
        # Images of one shape are encoded in order, so their captures are in that order too.
        for stage_images in (patch_boxes, [image for image in pending if image.source]):
            for group in group_by(stage_images, get_input_shapes):
                self._encode_group(group, [patch_boxes.get(image, []) for image in group])

    def get_activations(self, images: Sequence[ProcessedImage], name: str) -> PatchActivations:
        """Return the rows of all `images` at the site `name`, image by image."""
        records = [
            self._records.get(image, {}).get(name)
            or self._records.get(image.source or image, {}).get(name)
            for image in images
        ]
        if not records or None in records:
            raise ValueError(
                f"{name} cannot be recorded, because a request has no image, or reuses the "
                "features of a calibrated intervention, or the model skips that block. Use "
                "run_with_cache, or another hook point."
            )
        return PatchActivations(
            torch.cat([record.states for record in records if record]),
            [box for record in records if record for box in record.boxes],
        )

    def _encode_group(
        self, images: list[ProcessedImage], patch_boxes: list[list[Box | None]]
    ) -> None:
        is_packed = "image_grid_thw" in images[0].inputs and all(patch_boxes)
        try:
            super().encode(images)
        finally:  # After an out-of-memory error, the leading images are not encoded again.
            for name, captures in self._observer.pop_captures().items():
                for image, boxes, capture in zip(images, patch_boxes, captures, strict=False):
                    states = capture.flatten(0, -2 - has_head_axis(name)).flatten(1).cpu().clone()
                    site_boxes = select_site_boxes(image, boxes, len(states), is_packed)
                    self._records.setdefault(image, {})[name] = PatchActivations(states, site_boxes)
