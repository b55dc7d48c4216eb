"""Make arbitrary torch code batch invariant, such as a user's edit or a transformers block."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from interp.operators.base import Operators

aten = torch.ops.aten
_REDUCTIONS = (aten.sum, aten.mean, aten.linalg_vector_norm, aten.var, aten.std, aten.logsumexp)


class BatchInvariantMode(TorchDispatchMode):
    """While entered, a row's result in a matrix product or a reduction ignores the other rows.

    Products go through `operators`. CUDA orders a reduction by the number of rows, so there it is
    computed in float64, where the order does not survive rounding.
    """

    def __init__(self, operators: Operators) -> None:
        super().__init__()
        self._operators = operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if all(type_ in (torch.Tensor, torch.nn.Parameter) for type_ in types):
            match func, args:
                case aten.mm.default, (inputs, matrix) if _is_float_product(inputs):
                    return self._operators.multiply(inputs, matrix.T)
                case aten.mv.default, (inputs, vector) if _is_float_product(inputs):
                    return self._operators.multiply(inputs, vector[None])[:, 0]
                case aten.addmm.default, (bias, inputs, matrix) if (
                    _is_float_product(inputs) and bias.shape == matrix.shape[1:] and not kwargs
                ):
                    return self._operators.multiply(inputs, matrix.T, bias)
                case _, (inputs, *rest) if (
                    func.overloadpacket in _REDUCTIONS
                    and inputs.is_cuda
                    and inputs.is_floating_point()
                    and kwargs.get("dtype") is None
                    and "out" not in kwargs
                ):
                    return func(inputs.double(), *rest, **kwargs).to(inputs.dtype)
        return func(*args, **kwargs)


def _is_float_product(inputs: torch.Tensor) -> bool:
    return inputs.is_floating_point() and inputs.numel() > 0
