"""Read selected rows of an SAE's decoder without loading or downloading the full file."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import HfFileSystem
from jaxtyping import Float
from torch import Tensor

from interp.utils.storage import PathLike
from interp.utils.validation import validate_integer

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def read_rows(
    source: PathLike, file: str, tensor: str, rows: Sequence[int]
) -> Float[Tensor, "row width"]:
    """Read `rows` of the matrix `tensor` from a safetensors file, in float32.

    `file` is relative to `source`, which is a directory or a hub repository. The safetensors
    library slices only local files, so the rows are read by byte offset.
    """
    directory = Path(source).expanduser()
    remote_path = f"{source}/{file}"
    with (
        (directory / file).open("rb")
        if directory.is_dir()
        else HfFileSystem().open(remote_path, cache_type="none") as stream
    ):
        header_length = int.from_bytes(stream.read(8), "little")
        entry = json.loads(stream.read(min(header_length, 1 << 24)))[tensor]
        (row_count, width), dtype, vectors = entry["shape"], _DTYPES[entry["dtype"]], []
        for row in rows:
            offset = validate_integer("latent", row, high=row_count - 1) * width * dtype.itemsize
            stream.seek(8 + header_length + entry["data_offsets"][0] + offset)
            vectors.append(
                torch.frombuffer(bytearray(stream.read(width * dtype.itemsize)), dtype=dtype)
            )
    return torch.stack(vectors).float()
