"""Interventions that depend on the example."""

from collections.abc import Callable
from dataclasses import dataclass

from interp.data.examples import Example
from interp.interventions.base import Intervention, Interventions, Wrapper, normalize_interventions


@dataclass(frozen=True)
class PerExample(Wrapper):
    """Build the interventions separately for each example.

    `function` is called once per example before generation starts. The interventions that it
    returns are what is run, stored and recorded in each `Generation`.

    Args:
        function: Takes an `Example`, and returns an intervention, a list of them, or None.

    Raises:
        TypeError: `function` is not callable.
    """

    function: Callable[[Example], Interventions]
    layer = None
    has_layer = True
    strength_name = "strength"

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"function must take an example, got {self.function!r}.")

    def expand(self, example: Example) -> tuple[Intervention, ...]:
        """Return the interventions for `example`.

        Args:
            example: The input that `function` receives.

        Returns:
            The interventions, with any nested `PerExample` expanded.
        """
        return expand_interventions(self.function(example), example)

    def transform(self, function: Callable[[Intervention], Intervention]) -> "PerExample":
        return PerExample(lambda example: tuple(map(function, self.expand(example))))


def expand_interventions(
    interventions: Interventions, example: Example
) -> tuple[Intervention, ...]:
    """Return `interventions`, with each `PerExample` replaced by its result for `example`."""
    return tuple(
        expanded
        for item in normalize_interventions(interventions)
        for expanded in (item.expand(example) if isinstance(item, PerExample) else (item,))
    )
