"""The checkpoints, prompt templates and SSL settings of the two papers."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from interp.core.sae_encoding import get_sae_layer
from interp.interventions.steer import SSL
from interp.sae.rows import read_rows
from interp.utils.storage import PathLike

PUBLISHED_SAE = "lmms-lab/llama3-llava-next-8b-hf-sae-131k"
_SAE_WEIGHTS_FILE = Path("model.layers.24/sae.safetensors")
_SAE_SIGNATURE = {"d_sae": 131_072, "k": 256, "layer": 24}
_PUBLISHED_LATENT_IDS = (36992, 47230)
"""The hallucination latent and the faithful latent."""

ONE_PARAGRAPH = {
    "P1": "Please describe this image in detail in one paragraph.",
    "P2": "Please describe this image in detail in a single, continuous text.",
    "P3": "Please describe this image in detail, with no separation into paragraphs.",
    "P4": r"Please describe this image in detail without \n.",
    "P5": "Please describe this image in detail without using paragraph breaks.",
}
"""MiHI's prompts, from Skip \\n. P1 is the paper's default."""


@dataclass(frozen=True)
class PaperModel:
    checkpoint: str
    templates: dict[str, str | None]
    """The prompt template of each paper that uses the model. None is the checkpoint's default."""
    layer: int | None = None
    gamma: float = 0.0


_SKIP_LLAVA_TEMPLATE = "USER: <image>\n{prompt}\nASSISTANT:"
MODELS = {
    "llava-next-8b": PaperModel("llava-hf/llama3-llava-next-8b-hf", {"ssl": None}, 15, 0.6),
    "llava-1.5-7b": PaperModel(
        "llava-hf/llava-1.5-7b-hf",
        {"ssl": "USER: <image>\n{prompt} ASSISTANT:", "skip": _SKIP_LLAVA_TEMPLATE},
        30,
        0.8,
    ),
    # The paper's gamma. Its code has 0.1.
    "instructblip-7b": PaperModel(
        "Salesforce/instructblip-vicuna-7b",
        {"ssl": "<image>{prompt}", "skip": "<image>{prompt}\n"},
        7,
        0.2,
    ),
    "llava-1.5-13b": PaperModel("llava-hf/llava-1.5-13b-hf", {"skip": _SKIP_LLAVA_TEMPLATE}),
    "bakllava": PaperModel("llava-hf/bakLlava-v1-hf", {"skip": _SKIP_LLAVA_TEMPLATE}),
    "fuyu-8b": PaperModel("adept/fuyu-8b", {"skip": "<image>{prompt}\n"}),
    "minigpt-v2": PaperModel("minigpt-v2", {"skip": None}),
}


def _is_copy_of(source: PathLike, repository: str) -> bool:
    """Whether a hub id, a directory or a hub cache snapshot has the name of `repository`."""
    expected_name = repository.rpartition("/")[2].lower()
    path = Path(source).expanduser()
    for candidate in (path, path.resolve()):
        if candidate.name == _SAE_WEIGHTS_FILE.parent.name:
            candidate = candidate.parent
        if candidate.parent.name == "snapshots":  # models--<owner>--<name>/snapshots/<commit>
            candidate = candidate.parent.parent
        if candidate.name.rpartition("--")[2].lower() == expected_name:
            return True
    return False


def find_paper_model(checkpoint: str) -> str | None:
    """Return the key in `MODELS` of a hub id, a directory or a hub cache snapshot, if any."""
    matches = (name for name, model in MODELS.items() if _is_copy_of(checkpoint, model.checkpoint))
    return next(matches, None) if checkpoint else None


def is_published_sae(sae: Any) -> bool:
    """Recognize `PUBLISHED_SAE`: a path or hub id by its name, a loaded SAE by its config."""
    if isinstance(sae, str | os.PathLike):
        return _is_copy_of(sae, PUBLISHED_SAE)
    signature = {
        "layer": get_sae_layer(sae),
        "d_sae": sae.cfg.d_sae,
        "k": getattr(sae.cfg, "k", None),
    }
    # The published SAE was trained with sparsify. One trained with sae_lens has other latents.
    return signature == _SAE_SIGNATURE and not sae.cfg.metadata.sae_lens_training_version


def ssl_preset(model: str, sae: Any = PUBLISHED_SAE) -> SSL:
    """Build SSL with the published latents, layer and gamma.

    Args:
        model: "llava-next-8b", "llava-1.5-7b" or "instructblip-7b", or the hub id of one.
        sae: The published SAE, as a hub id, a directory or a loaded SAE. Only 32 KB of its file are
            read, from the local hub cache if the file is there.

    Returns:
        The intervention.

    Raises:
        ValueError: If the paper has no setting for `model`.
        FileNotFoundError: If `sae` is a path that is neither a directory nor a hub id.
    """
    settings = MODELS.get(find_paper_model(model) or model)
    if settings is None or settings.layer is None:
        choices = ", ".join(
            name for name, candidate in MODELS.items() if candidate.layer is not None
        )
        raise ValueError(f"SSL has no published setting for {model!r}. Choose from: {choices}.")
    if isinstance(sae, str | os.PathLike):
        file = _SAE_WEIGHTS_FILE.as_posix()
        directions = read_rows(_locate_sae_repository(sae), file, "W_dec", _PUBLISHED_LATENT_IDS)
    else:
        directions = sae.W_dec.detach()[list(_PUBLISHED_LATENT_IDS)].float().cpu()
    return SSL(directions[0], directions[1], settings.layer, settings.gamma, visual_span="released")


def _locate_sae_repository(source: PathLike) -> PathLike:
    """Return the local directory that contains `_SAE_WEIGHTS_FILE`, or else the hub id `source`."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path.parent if (path / _SAE_WEIGHTS_FILE.name).is_file() else path
    if not isinstance(source, str) or source.count("/") != 1 or source[0] in "./~":
        raise FileNotFoundError(f"sae={source} is neither a directory nor a hub id.")
    cached_file = try_to_load_from_cache(source, _SAE_WEIGHTS_FILE.as_posix())
    return Path(cached_file).parents[1] if isinstance(cached_file, str) else source
