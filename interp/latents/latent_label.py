"""The label of a latent, with its origin and its scores."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Literal

import pandas as pd


@dataclass(frozen=True)
class LatentLabel:
    """A label from `label_latents` or `LatentIndex.set_label`. A missing score is None."""

    label: str
    """The text."""
    source: Literal["model-labelled", "edited"] = "edited"
    """Whether a model wrote the text, or `set_label` set it."""
    labeller: str | None = None
    """The name of the model that wrote or scored the text."""
    detection_auroc: float | None = None
    """How well the label separates held-out examples on which the latent fires from others."""
    control_auroc: float | None = None
    """The same on the same examples, for the labels of other latents."""
    mask_iou: float | None = None
    """The IoU of the latent's active patches with the masks of the label's COCO classes."""
    control_iou: float | None = None
    """The same on the same images, for the other COCO classes in them."""
    positive_count: int = 0
    """The number of held-out examples on which the latent fires."""
    negative_count: int = 0
    """The number of held-out examples on which it does not."""

    def __str__(self) -> str:
        score = "" if self.detection_auroc is None else f", AUROC {self.detection_auroc:.2f}"
        return f"{self.label} ({self.source}{score})"


def build_label_table(labels: Mapping[int, LatentLabel]) -> pd.DataFrame:
    """Return a row per latent, with the column `latent` and the fields of `LatentLabel`."""
    columns = ["latent", *(field.name for field in fields(LatentLabel))]
    rows = [{"latent": latent, **asdict(label)} for latent, label in labels.items()]
    score_types = {name: float for name in columns if name.endswith(("_auroc", "_iou"))}
    return pd.DataFrame(rows, columns=columns).astype({"latent": int, **score_types})
