"""Control conditions: the same edit on directions or units that nothing selected."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from interp.data.examples import Example
from interp.experiments.methods import Method
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.base import Hook, Intervention
from interp.interventions.logits import LogitEdit
from interp.interventions.per_example import PerExample, expand_interventions
from interp.interventions.randomization import match_norm, randomize_edits
from interp.latents.mentions import Mentions

Controls = bool | int | Mentions
"""True or a count for random controls; mentions for one of those and their difference of means."""
Direction = Float[Tensor, "width"]
Edits = tuple[Intervention, ...]
BuildControl = Callable[[Edits], Edits]
_ERROR_HINT = "A control needs an edit with a direction, or with units, heads or latents."


class NoControlError(ValueError):
    """Controls were requested, but no condition has a direction or a unit."""


def iter_control_methods(
    model: HookedVLM, methods: Mapping[str, Method], controls: Controls
) -> Iterator[tuple[str, Method, dict[str, Any]]]:
    """Yield the name, the method and the table columns of each control."""
    builders, has_control, uncontrolled_names = _get_builders(model, controls), False, []
    for name, method in methods.items():
        variants = {
            kind: replace(method, interventions=_build_control(build, method.interventions))
            for kind, build in builders.items()
        }
        variants = {kind: variant for kind, variant in variants.items() if variant != method}
        for kind, variant in variants.items():
            has_control = True
            yield f"{name}, {kind}", variant, {"control": kind, "of": name}
        if not variants and not all(isinstance(x, LogitEdit | Hook) for x in method.interventions):
            uncontrolled_names.append(name)
    if builders and not has_control:
        raise NoControlError(
            f"No condition has a direction or a unit to control for. {_ERROR_HINT}"
        )
    if builders and uncontrolled_names:
        warnings.warn(f"There is no control for {uncontrolled_names}. {_ERROR_HINT}", stacklevel=1)


def _get_builders(model: HookedVLM, controls: Controls) -> dict[str, BuildControl]:
    if not isinstance(controls, Mentions):
        if not isinstance(controls, int) or controls < 0:
            raise TypeError(f"controls must be True, a count or Mentions, got {controls!r}.")
        return {
            f"random {seed + 1}" if controls > 1 else "random": partial(
                randomize_edits, model.backbone, seed
            )
            for seed in range(controls)
        }
    states, is_hallucinated = controls.activations.float(), controls.hallucinated
    if is_hallucinated.all() or not is_hallucinated.any():
        raise ValueError(f"A difference of means needs both kinds of mention, and got {controls}.")
    difference = states[is_hallucinated].mean(0) - states[~is_hallucinated].mean(0)
    get_direction = partial(_orient_difference, difference)
    return {
        **_get_builders(model, True),
        "mean difference": lambda edits: tuple(x.replace_directions(get_direction) for x in edits),
    }


def _build_control(build: BuildControl, edits: Edits) -> Edits:
    if not any(isinstance(edit, PerExample) for edit in edits):
        return build(edits)

    def build_for_example(example: Example) -> Edits:
        expanded = expand_interventions(edits, example)
        if (control := build(expanded)) == expanded and expanded:
            raise ValueError(
                f"{list(expanded)} has no direction or unit to control for. {_ERROR_HINT}"
            )
        return control

    return (PerExample(build_for_example),)


def _orient_difference(difference: Direction, name: str, original: Direction) -> Direction:
    if len(difference) != len(original):
        raise ValueError(
            f"The mentions have width {len(difference)} and the direction {len(original)}. "
            "Collect them from this model."
        )
    is_reversed = name == "faithful" or (
        name == "direction" and float(original.to(difference) @ difference) < 0
    )
    return match_norm(original, -difference if is_reversed else difference)
