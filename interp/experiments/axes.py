"""Validate the axes of a sweep, and label their values for tables and condition names."""

import numbers
import os
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from interp.experiments.result import BASELINE, Caption, Result
from interp.experiments.scoring import RESERVED_COLUMNS
from interp.utils.validation import validate_finite_float

Label = bool | int | float | str | None
"""An axis value as it appears in the table and in a saved result."""


def label_axes(axes: Mapping[str, Iterable[Any]]) -> dict[str, dict[Label, Any]]:
    """Return each axis as a mapping from labels to values. A repeated value is kept once.

    Raises:
        TypeError: `axes` is not a mapping from strings to collections of values.
        ValueError: There is no axis, an axis is empty or is named like a column of the table, a
            number is not finite, or two values of an axis have the same label.
    """
    if not isinstance(axes, Mapping) or not all(isinstance(name, str) for name in axes):
        raise TypeError(
            f'axes must map names to values, as in {{"layer": range(8)}}; got {axes!r}.'
        )
    if not axes:
        raise ValueError("axes is empty. Pass at least one axis, or use compare.")
    if reserved_names := [name for name in axes if name in _get_table_columns()]:
        raise ValueError(
            f"The axis name {reserved_names[0]!r} is a column of the table. Rename the axis."
        )
    return {name: _label_axis(name, values) for name, values in axes.items()}


def format_coordinates(coordinates: Mapping[str, Label]) -> str:
    """Return a condition's name, such as "layer 8, strength 0.2"."""
    return ", ".join(f"{name} {_format_label(label)}" for name, label in coordinates.items())


def _label_axis(name: str, values: Any) -> dict[Label, Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"axes[{name!r}] must be a collection of values, such as [{values!r}].")
    if isinstance(values, Mapping):
        pairs = list(values.items())
    else:
        pairs = [(value, value) for value in map(_convert_scalar, values)]
    axis: dict[Label, Any] = {}
    label_texts = set()
    for key, value in pairs:
        label = _get_label(name, _convert_scalar(key))
        if label in axis and _is_same_value(axis[label], value):
            continue
        if label in axis or _format_label(label) in label_texts:
            raise ValueError(
                f"Two values of axes[{name!r}] have the label {label!r}. Pass a mapping from "
                'distinct labels to values, as in {"first": ..., "second": ...}.'
            )
        axis[label] = value
        label_texts.add(_format_label(label))
    if not axis:
        raise ValueError(f"axes[{name!r}] is empty. Pass at least one value.")
    return axis


def _convert_scalar(value: Any) -> Any:
    """Convert a NumPy or torch scalar to a Python one."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _get_label(axis_name: str, value: Any) -> Label:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, numbers.Real):
        return validate_finite_float(f"Each value of axes[{axis_name!r}]", value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "ndim", 0) or " at 0x" in (label := getattr(value, "__name__", repr(value))):
        raise TypeError(
            f"axes[{axis_name!r}] has a {type(value).__name__}, which has no short label. Pass a "
            'mapping from labels to values, as in {"first": ..., "second": ...}.'
        )
    return label


def _is_same_value(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, str | numbers.Real | tuple) and first == second)


def _format_label(label: Label) -> str:
    return f"{label:.12g}" if isinstance(label, float) else str(label)


@cache
def _get_table_columns() -> frozenset[str]:
    table = Result([None], {BASELINE: [Caption("", [], True)]}).table
    return frozenset([*table, *RESERVED_COLUMNS])
