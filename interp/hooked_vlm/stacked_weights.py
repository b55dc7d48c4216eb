"""A stack of the layers' weights that is copied only when it is used as a whole."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_METADATA_READERS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
}


class StackedWeights(Tensor):
    """A `[layer, ...]` tensor. Indexing or iterating it by layer copies nothing.

    transformers keeps each layer's weight in its own allocation, so any other use stacks them.

    Args:
        get_weight: Returns one layer's weight.
        layer_count: The length of the first axis.
    """

    def __new__(cls, get_weight: Callable[[int], Tensor], layer_count: int) -> Self:
        first = get_weight(0)
        shape = (layer_count, *first.shape)
        return Tensor._make_wrapper_subclass(cls, shape, dtype=first.dtype, device=first.device)

    def __init__(self, get_weight: Callable[[int], Tensor], layer_count: int) -> None:
        self._get_weight = get_weight

    def __getitem__(self, key: Any) -> Tensor:
        layer, *other_keys = key if isinstance(key, tuple) and key else (key,)
        if type(layer) is int and "_stacked" not in vars(self):
            return self._get_weight(range(len(self))[layer])[tuple(other_keys)]
        return self._stacked[key]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[layer] for layer in range(len(self)))

    @cached_property
    def _stacked(self) -> Tensor:
        return torch.stack([weight.to(self.device) for weight in self])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA_READERS:
            return super().__torch_function__(func, types, args, kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weights: weights._stacked, (args, kwargs or {}))
        return func(*args, **kwargs)
