"""The file format of a latent index."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from typing import Any

from interp.core.hook_sites import get_record_key
from interp.core.sae_encoding import get_sae_input_key
from interp.data.images import get_image_keys
from interp.latents.examples import Examples
from interp.latents.latent_label import LatentLabel
from interp.utils.storage import (
    PathLike,
    find_image_directory,
    hash_values,
    register_image_directory,
)
from interp.utils.tensor_files import (
    InvalidFileError,
    compute_tensor_checksum,
    read_tensor_file,
    write_tensor_file,
)

_HEADER_KEY = "interp_index"
_FORMAT_1_CHUNK_SIZE = 1 << 22
_ENCODER_SETTINGS = (
    "k",
    "apply_b_dec_to_input",
    "normalize_activations",
    "rescale_acts_by_decoder_norm",
)


def write_index_file(
    path: PathLike,
    examples: Examples,
    sae: Any,
    images: Sequence[Any],
    labels: Mapping[int, LatentLabel],
) -> Path:
    """Write `examples` and `labels`, the checksum of `sae` and the paths of the image files."""
    directory = Path(path).expanduser().resolve().parent
    image_paths = [
        next((key for key in get_image_keys(image) if isinstance(key, Path)), None)
        for image in images
    ]
    register_directory = cache(lambda parent: register_image_directory(parent.absolute()))
    header = {
        "sae": _compute_sae_checksum(sae),
        "hook_name": sae.cfg.metadata.hook_name,
        "images": [image and _encode_path(image, directory) for image in image_paths],
        "directory_ids": [image and register_directory(image.parent) for image in image_paths],
        "labels": {latent: asdict(label) for latent, label in labels.items()},
    }
    return write_tensor_file(path, _HEADER_KEY, header, examples._asdict())


def read_index_file(
    path: PathLike, sae: Any, image_directory: PathLike | None
) -> tuple[Examples, list[Path | None], dict[int, LatentLabel]]:
    """Return the examples, image paths and labels, after checking that the file indexes `sae`."""
    if image_directory is not None and not Path(image_directory).expanduser().is_dir():
        raise NotADirectoryError(f"image_directory={image_directory} is not a directory.")
    try:
        header, tensors = read_tensor_file(path, _HEADER_KEY)
        examples = Examples(*(tensors[name].clone() for name in Examples._fields))
    except (InvalidFileError, KeyError) as error:
        raise ValueError(
            f"{path} is corrupt, or was not written by LatentIndex.save: {error}."
        ) from None
    compute_checksum = _compute_format_1_digest if header["format"] == 1 else _compute_sae_checksum
    if header["sae"] != compute_checksum(sae):
        raise ValueError(
            f"{path} indexes another SAE. Pass that SAE as sae, or rerun index_latents."
        )
    if (name := header.get("hook_name")) and get_record_key(name) != get_sae_input_key(sae):
        raise ValueError(
            f"{path} indexes the SAE at {name}, but sae.cfg.metadata.hook_name is now "
            f"{sae.cfg.metadata.hook_name}. Restore it, or rerun index_latents."
        )
    directory = Path(path).expanduser().resolve().parent
    find_directory = cache(find_image_directory)

    def resolve_path(name: str, directory_id: str | None) -> Path:
        file_name = PurePosixPath(name).name
        if image_directory is not None:
            return Path(image_directory).expanduser() / file_name
        saved_path = Path(name).expanduser() if name.startswith("~/") else directory / name
        if not saved_path.exists() and directory_id and (parent := find_directory(directory_id)):
            return parent / file_name
        return Path(os.path.normpath(saved_path))

    entries = zip_longest(header["images"], header.get("directory_ids", ()))
    images = [name and resolve_path(name, directory_id) for name, directory_id in entries]
    labels = {int(latent): LatentLabel(**row) for latent, row in header.get("labels", {}).items()}
    return examples, images, labels


def _encode_path(image_path: Path, directory: Path) -> str:
    """Return a path relative to `directory` or to `~`, so that it contains no user name."""
    home, absolute_path = Path.home().resolve(), image_path.parent.resolve() / image_path.name
    if absolute_path.is_relative_to(home) and not directory.is_relative_to(home):
        return f"~/{absolute_path.relative_to(home).as_posix()}"
    relative_path = Path(os.path.relpath(absolute_path, directory))
    return image_path.name if home.name in relative_path.parts[:-1] else relative_path.as_posix()


def _compute_sae_checksum(sae: Any) -> str:
    """Hash the weights and encoder settings, but no library version, which may be upgraded."""
    weights = sorted(sae.state_dict().items())
    settings = [getattr(sae.cfg, name, None) for name in _ENCODER_SETTINGS]
    return hash_values(
        sae.cfg.architecture(),
        settings,
        [(name, compute_tensor_checksum(weight)) for name, weight in weights],
    )


def _compute_format_1_digest(sae: Any) -> str:
    config = {**sae.cfg.to_dict(), "device": None, "metadata": None}
    chunk_digests = (
        hash_values(tuple(chunk.shape), chunk.cpu().double().numpy().tobytes())
        for _, weight in sorted(sae.state_dict().items())
        for chunk in weight.reshape(-1).split(_FORMAT_1_CHUNK_SIZE)
    )
    return hash_values(sorted(config.items()), *chunk_digests)
