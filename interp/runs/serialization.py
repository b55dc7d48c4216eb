"""Serialize objects that hold tensors for a Ray worker, whichever device each process has."""

import io
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch
from ray.cloudpickle import CloudPickler
from torch import Tensor, nn
from transformers.utils import output_capturing

_CAPTURE_GLOBALS = {
    name: value
    for name, value in vars(output_capturing).items()
    if type(value).__module__ == output_capturing.__name__
}
"""The hooks that `output_hidden_states=True` leaves on a model refer to one of these singletons,
which holds a ContextVar and cannot be pickled. They are serialized by name."""


class SerializedObject(NamedTuple):
    """A pickle, and its tensors as separate arrays, which Ray shares between a node's workers."""

    pickle_bytes: bytes
    arrays: list[np.ndarray]


def serialize_object(value: object) -> SerializedObject:
    """Pickle `value`, with each distinct tensor copied to a byte array in CPU memory."""
    arrays: list[np.ndarray] = []
    # The reference to each tensor prevents the reuse of its id.
    tensors_by_id: dict[int, tuple[Tensor, int]] = {}
    global_names = {id(singleton): name for name, singleton in _CAPTURE_GLOBALS.items()}

    class TensorPickler(CloudPickler):
        def persistent_id(self, item: object) -> object:
            if not isinstance(item, Tensor):
                return global_names.get(id(item))
            if id(item) not in tensors_by_id:
                tensors_by_id[id(item)] = item, len(arrays)
                arrays.append(item.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
            index = tensors_by_id[id(item)][1]
            return index, item.dtype, tuple(item.shape), isinstance(item, nn.Parameter), item.is_cpu

    TensorPickler(file := io.BytesIO()).dump(value)
    return SerializedObject(file.getvalue(), arrays)


def deserialize_object(serialized: SerializedObject, device: str) -> Any:
    """Rebuild the object. Parameters, and tensors that were on a GPU, are put on `device`."""
    tensors: dict[int, Tensor] = {}

    class TensorUnpickler(pickle.Unpickler):
        def persistent_load(self, persistent_id: Any) -> Any:
            if isinstance(persistent_id, str):
                return _CAPTURE_GLOBALS[persistent_id]
            index, dtype, shape, is_parameter, was_on_cpu = persistent_id
            if index not in tensors:
                tensor = torch.empty(shape, dtype=dtype)
                tensor.view(-1).view(torch.uint8).numpy()[:] = serialized.arrays[index]
                if is_parameter or not was_on_cpu:
                    tensor = tensor.to(device)
                tensors[index] = nn.Parameter(tensor, False) if is_parameter else tensor
            return tensors[index]

    return TensorUnpickler(io.BytesIO(serialized.pickle_bytes)).load()
