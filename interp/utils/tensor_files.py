"""Safetensors files with a JSON header and a checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from jaxtyping import UInt8
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from interp.utils.storage import PathLike, hash_values, write_atomically

FORMAT = 2
"""Format 1 has no checksum."""


class InvalidFileError(ValueError):
    """The file is corrupt, or another program wrote it."""


def view_as_bytes(tensor: Tensor) -> UInt8[Tensor, "byte"]:
    """Return the bytes of a dense tensor's elements, in row-major order."""
    elements = tensor.detach().reshape(-1)
    if elements.stride() != (1,):
        elements = elements.clone(memory_format=torch.contiguous_format)
    return elements.view(torch.uint8)


def compute_tensor_checksum(tensor: Tensor) -> str:
    """Return a checksum of the dtype, shape and elements, which is the same on every device."""
    content = xxh3_128_hexdigest(view_as_bytes(tensor).cpu().numpy().data)
    return f"{tensor.dtype} {list(tensor.shape)} {content}"


def write_tensor_file(
    path: PathLike, header_key: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> Path:
    """Write `tensors` atomically, with `header` as JSON under the metadata key `header_key`."""
    copies = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
    header_text = json.dumps({**header, "format": FORMAT})
    metadata = {header_key: header_text, "checksum": _compute_checksum(header_text, copies)}
    return write_atomically(path, save(copies, metadata))


def load_saved_file(
    path: PathLike, header_key: str, writer_name: str
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Call `read_tensor_file` on a user's file, which the function `writer_name` should have saved.

    Raises:
        ValueError: The file is corrupt, is of another kind, or has a newer format.
    """
    try:
        return read_tensor_file(path, header_key)
    except InvalidFileError as error:
        raise ValueError(
            f"{path} is corrupt, or was not written by {writer_name}: {error}."
        ) from None


def read_tensor_file(path: PathLike, header_key: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read the header and tensors that `write_tensor_file` wrote, in this format or an older one.

    Raises:
        InvalidFileError: The file cannot be parsed, or its checksum does not match.
        ValueError: The file has a newer format.
    """
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        header = json.loads(metadata[header_key])
        version = int(header["format"])
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InvalidFileError(repr(error)) from None
    has_checksum = "checksum" in metadata or version == FORMAT
    if has_checksum and metadata.get("checksum") != _compute_checksum(
        metadata[header_key], tensors
    ):
        raise InvalidFileError("the checksum does not match the content")
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}. Upgrade interp to read it.")
    return header, tensors


def _compute_checksum(header_text: str, tensors: Mapping[str, Tensor]) -> str:
    checksums = [(name, compute_tensor_checksum(tensors[name])) for name in sorted(tensors)]
    return hash_values(header_text, checksums)
