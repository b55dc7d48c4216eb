"""Move tensors out of memory, into a temporary file that is deleted when the process exits."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from interp.utils.devices import upload
from interp.utils.tensor_files import view_as_bytes


class _Entry(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class SpillFile:
    """Tensors by key. The file is created by the first write, and deleted with this object."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def write_tensor(self, key: Hashable, tensor: Tensor) -> None:
        """Store `tensor`, unless the write fails or the file would take half of the free disk."""
        if key in self._entries:
            return
        with suppress(OSError):
            offset = self._file.seek(0, os.SEEK_END)
            if offset + 2 * tensor.nbytes <= shutil.disk_usage(tempfile.gettempdir()).free:
                view_as_bytes(tensor).cpu().numpy().tofile(self._file)
                self._entries[key] = _Entry(offset, tensor.shape, tensor.dtype, tensor.device)

    def read_tensor(self, key: Hashable) -> Tensor:
        """Return the tensor that was stored under `key`, on its original device."""
        offset, shape, dtype, device = self._entries[key]
        self._file.seek(offset)
        content = np.fromfile(self._file, np.uint8, shape.numel() * dtype.itemsize)
        return upload(content, device).view(dtype).view(shape)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file
