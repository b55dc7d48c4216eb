"""A method and the settings to tune it over."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import product
from typing import Any

from interp.decoding.base import Decoding
from interp.experiments.axes import format_coordinates, label_axes
from interp.experiments.methods import Method, normalize_conditions
from interp.interventions.base import Intervention, Interventions

AnyCondition = Interventions | Decoding | Method
UNTUNED_LABEL = "not tuned"


class MethodGrid:
    """A method and its tuning grid, which make one row of a `Benchmark`.

    Args:
        condition: Interventions, a decoding method or a `Method`, whose fields the axes replace.
            Or a function from one keyword argument per axis to one of those.
        axes: The values of each axis, as in `sweep_grid`. As a field name, "strength" stands for
            each intervention's own strength, such as PAI's `alpha`. With no axes nothing is tuned.

    Raises:
        TypeError: `axes` is malformed.
        ValueError: An axis is empty.
    """

    def __init__(
        self,
        condition: AnyCondition | Callable[..., AnyCondition],
        axes: Mapping[str, Iterable[Any]] | None = None,
    ) -> None:
        self._axes = {} if axes in (None, {}) else label_axes(axes)  # type: ignore[arg-type]
        self._build_condition: Callable[..., AnyCondition] = (
            condition if callable(condition) else partial(_replace_fields, _to_method(condition))
        )

    def __len__(self) -> int:
        return math.prod(map(len, self._axes.values()))

    def build_settings(self) -> dict[str, Method]:
        """Build the condition at each point of the grid.

        Returns:
            The conditions by label, such as "alpha 0.2, layer 8".

        Raises:
            TypeError: The function returns something other than a condition.
            ValueError: An axis is not a field of the condition, or a value is invalid for it.
        """
        settings = {}
        for labels in product(*self._axes.values()):
            coordinates = dict(zip(self._axes, labels, strict=True))
            arguments = {axis: self._axes[axis][label] for axis, label in coordinates.items()}
            name = format_coordinates(coordinates) or UNTUNED_LABEL
            settings[name] = _to_method(self._build_condition(**arguments))
        if all(method == Method() for method in settings.values()):
            raise ValueError(
                "Every setting of the grid is the unmodified model. Pass or return interventions, "
                "a decoding method or a Method."
            )
        return settings


def _to_method(condition: AnyCondition) -> Method:
    return normalize_conditions({"": condition})[""]


def _replace_fields(method: Method, /, **values: Any) -> Method:
    """Set each field in every component of `method` that has it."""
    for name, value in values.items():
        components: tuple[Any, ...] = (*method.interventions, method.decoding)
        if not any(_get_setter(component, name) for component in components):
            raise ValueError(
                f"The axis {name!r} is not a field of {[x for x in components if x]!r:.300}. "
                "Rename it, or pass a function that builds the condition."
            )
        *interventions, decoding = (
            setter(value) if (setter := _get_setter(component, name)) else component
            for component in components
        )
        method = Method(tuple(interventions), decoding, method.prompt)
    return method


def _get_setter(component: Any, name: str) -> Callable[[Any], Any] | None:
    """Return a function that copies `component` with another value of the field, if it has it."""
    if isinstance(component, Intervention):
        if name == "strength" and component.strength_name:
            return component.replace_strength
        if name == "layer" and component.has_layer:
            return component.replace_layer
    if dataclasses.is_dataclass(component) and name in (
        field.name for field in dataclasses.fields(component)
    ):
        return lambda value: dataclasses.replace(component, **{name: value})  # type: ignore[type-var]
    return None
