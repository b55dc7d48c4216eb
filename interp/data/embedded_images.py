"""Refer to images that are stored inside a dataset, and extract them to files on first use."""

import io
import os
from collections.abc import Buffer
from functools import cached_property
from pathlib import Path

from PIL import Image
from xxhash import xxh3_128_hexdigest

from interp.utils.storage import get_cache_directory, write_atomically

IMAGE_CACHE_NAME = "images"


class EmbeddedImage(os.PathLike[str]):
    """An encoded image in a dataset, which works as the path of a file in the cache directory.

    The file is named by the digest of `content`, so rows with equal images share computation, and
    a saved result finds its images without the dataset.

    Args:
        content: The bytes of an image file. A Hugging Face dataset's are memory-mapped.
        location: The row and column, for error messages.
    """

    def __init__(self, content: Buffer, location: str) -> None:
        self._content = content
        self.location = location

    def __repr__(self) -> str:
        return f"EmbeddedImage({self.location})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EmbeddedImage) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __fspath__(self) -> str:
        if not self._path.exists():
            try:
                write_atomically(self._path, bytes(self._content))
            except OSError as error:
                raise OSError(
                    f"Cannot extract the image in {self.location}: {error}. Free some space, or "
                    "set INTERP_CACHE to a writable directory."
                ) from None
        return str(self._path)

    @cached_property
    def _digest(self) -> str:
        return xxh3_128_hexdigest(self._content)

    @cached_property
    def _path(self) -> Path:
        try:
            with Image.open(io.BytesIO(self._content)) as image:
                suffix = f".{image.format}".lower()
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            suffix = ""  # Loading the file reports the error.
        return get_cache_directory().absolute() / IMAGE_CACHE_NAME / f"{self._digest}{suffix}"
