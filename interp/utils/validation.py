"""Argument validation, with errors that name the parameter, its value and the valid range."""

import math
import numbers
from collections.abc import Iterable
from typing import Any


def validate_integer(name: str, value: Any, low: int = 0, high: int | None = None) -> int:
    """Return `value` as an int from `low` to `high` inclusive. Array scalars are accepted."""
    if "bool" in str(getattr(value, "dtype", type(value))) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    number = value.__index__()
    if number < low or (high is not None and number > high):
        valid_range = f"{low} or more" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} {number} is out of range: it must be {valid_range}.")
    return number


def validate_finite_float(name: str, value: Any) -> float:
    """Return `value` as a float that is neither infinite nor NaN."""
    if not isinstance(value, numbers.Real) and getattr(value, "ndim", None) != 0:
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}.")
    return float(value)


def ensure_iterable(values: Any) -> Iterable[Any]:
    """Return an iterable unchanged, and a scalar as a one-item list."""
    is_iterable = isinstance(values, Iterable) and getattr(values, "ndim", None) != 0
    return values if is_iterable else [values]


def validate_integers(name: str, values: Any, high: int | None = None) -> list[int]:
    """Return one integer or several as a list, in order and without duplicates."""
    integers = [validate_integer(name, value, high=high) for value in ensure_iterable(values)]
    if not integers:
        raise ValueError(f"No {name} was given. Pass at least one.")
    return list(dict.fromkeys(integers))


def validate_layers(layers: Any, n_layers: int) -> list[int]:
    """Return one layer index or several as a list. None selects all layers."""
    return validate_integers("layer", range(n_layers) if layers is None else layers, n_layers - 1)
