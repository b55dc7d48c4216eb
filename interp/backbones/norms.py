"""The formula of a norm module, which differs between families."""

from copy import copy
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backbones.weights import get_parameter


class NormFormula(NamedTuple):
    """The output is `x / sqrt(mean(x ** 2) + epsilon) * (gain_offset + weight)`, plus any bias."""

    is_centered: bool
    """Whether `x` is the input minus its mean, as in LayerNorm."""
    gain_offset: int
    """1 in Gemma, and otherwise 0."""


_formulas_by_class: dict[type, NormFormula] = {}


def get_norm_formula(norm: Any) -> NormFormula:
    """Return the formula that a copy of `norm` with known weights follows, on the CPU."""
    norm = getattr(norm, "original_module", norm)  # PEFT wraps the modules that it trains in full.
    if type(norm) not in _formulas_by_class:

        def compute_first_output(weight: float, inputs: Tensor) -> float:
            probe = copy(norm)
            probe._parameters = dict.fromkeys(norm._parameters)
            probe._parameters["weight"] = torch.full_like(inputs, weight)
            return float(type(norm).forward(probe, inputs[None])[0, 0])

        constant = torch.ones(norm.weight.shape, dtype=torch.float32, device="cpu")
        alternating = constant.clone()
        alternating[1::2] = -1
        _formulas_by_class[type(norm)] = NormFormula(
            is_centered=abs(compute_first_output(1, constant)) < 0.5,
            gain_offset=round(compute_first_output(0, alternating)),
        )
    return _formulas_by_class[type(norm)]


def get_norm_gain(norm: Any) -> Float[Tensor, "d_model"]:
    """Return the vector by which `norm` multiplies its normalized input."""
    weight = get_parameter(norm, "weight")
    return weight + offset if (offset := get_norm_formula(norm).gain_offset) else weight


def get_norm_epsilon(norm: Any) -> float:
    """Return the number that `norm` adds to the variance."""
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
