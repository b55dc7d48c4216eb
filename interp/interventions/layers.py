"""Select layers by index, or by their relative depth."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from interp.interventions.field_types import normalize_indices
from interp.utils.fields import Ratio, ValidatedFields, convert_with
from interp.utils.validation import validate_layers


@dataclass(frozen=True)
class DepthRange(ValidatedFields):
    """A range of layers as fractions of the depth, so that one setting fits every model.

    `DepthRange(2 / 32, 1)` is `range(2, 32)` in a model of 32 blocks. Each end is rounded to the
    nearest index, and the range has at least one layer.

    Args:
        start: The depth of the first layer, from 0 to 1.
        stop: The depth after the last layer.

    Raises:
        ValueError: An end is outside [0, 1], or `stop` is not above `start`.
    """

    start: Ratio
    stop: Ratio

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stop <= self.start:
            raise ValueError(f"stop must be above start={self.start}, got {self.stop}.")


def normalize_layers(name: str, layers: Any) -> Any:
    """Return None, one index or a `DepthRange` as it is, and several indices as a sorted tuple."""
    return layers if isinstance(layers, DepthRange) else normalize_indices(name, layers)


Layers = Annotated[int | Iterable[int] | DepthRange | None, convert_with(normalize_layers)]
"""One layer, several, a `DepthRange`, or None for all."""


def resolve_layers(layers: Layers, layer_count: int) -> list[int]:
    """Convert a `layer` setting to indices.

    Args:
        layers: One index, several, a `DepthRange`, or None for all.
        layer_count: The model's number of blocks.

    Returns:
        The indices.

    Raises:
        ValueError: An index is out of range.
    """
    if not isinstance(layers, DepthRange):
        return validate_layers(layers, layer_count)
    start = min(int(layers.start * layer_count + 0.5), layer_count - 1)
    return list(range(start, max(start + 1, int(layers.stop * layer_count + 0.5))))
