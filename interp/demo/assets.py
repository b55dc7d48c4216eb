"""Bundled demo data: five images, and two small SAEs, each with two mined latents."""

from pathlib import Path
from typing import Any

from interp.data.coco import Coco, CocoSample
from interp.data.json_files import read_object
from interp.hooked_vlm.model import HookedVLM

MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
LAYER = 24
"""The index of the block whose output the SAE in `SAE_FOLDER` encodes."""
SAE_FOLDER = Path(__file__).parent / "sae"
GROUNDING_LAYER = 18
"""The index of the block whose output the grounding SAE encodes."""
GROUNDING_SAE_DIRECTORY = Path(__file__).parent / "sae_grounding"
"""An SAE whose two mined latents detect whether an object word is in the image."""
_IMAGE_DIRECTORY = Path(__file__).parent / "photos"


def load_model(dtype: str | None = None) -> HookedVLM:
    """Load the model that the bundled SAEs were trained on, with image splitting disabled.

    Args:
        dtype: The dtype of the weights, as in `HookedVLM.from_pretrained`.

    Returns:
        The model.
    """
    processor_kwargs = {"do_image_splitting": False}
    return HookedVLM.from_pretrained(MODEL, dtype=dtype, processor_kwargs=processor_kwargs)


def mining_record(sae_directory: Path | None = None) -> dict[str, Any]:
    """Read the mining results of a bundled SAE.

    Args:
        sae_directory: `GROUNDING_SAE_DIRECTORY`, or by default `SAE_FOLDER`.

    Returns:
        The `hallucinated` and `faithful` latent ids, the `position` at which they were mined, and
        their cross-validated metrics.
    """
    return read_object((sae_directory or SAE_FOLDER) / "mining.json")


def photos() -> Coco:
    """List the bundled public-domain images.

    Returns:
        A dataset of five images. Their object lists are model-labelled.
    """
    return Coco(
        CocoSample(image_id, _IMAGE_DIRECTORY / name, frozenset(entry["objects"]))
        for image_id, (name, entry) in enumerate(_read_labels().items())
    )


def get_image_credits() -> list[str]:
    return [entry["credit"] for entry in _read_labels().values()]


def _read_labels() -> dict[str, Any]:
    return read_object(_IMAGE_DIRECTORY / "labels.json")["photos"]
