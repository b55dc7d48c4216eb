"""Score a condition at every point of a grid of parameters."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Any, Unpack

from interp.core.tokens import CAPTION_PROMPT
from interp.decoding.base import Decoding
from interp.experiments.axes import format_coordinates, label_axes
from interp.experiments.compare import run_conditions
from interp.experiments.controls import Controls
from interp.experiments.methods import Method, normalize_conditions
from interp.experiments.result import Result
from interp.hooked_vlm.arguments import Images, Prompts, build_examples
from interp.hooked_vlm.continuations import Continuations
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.base import Intervention, Interventions, normalize_interventions
from interp.metrics.base import Metrics
from interp.runs.options import RunKwargs, RunOptions
from interp.utils.validation import ensure_iterable, validate_finite_float, validate_layers


def sweep_grid(
    model: HookedVLM,
    images: Images,
    build_condition: Callable[..., Interventions | Decoding | Method],
    axes: Mapping[str, Iterable[Any]],
    prompt: Prompts = CAPTION_PROMPT,
    *,
    metrics: Metrics | None = None,
    controls: Controls = False,
    continuation: Continuations = None,
    **options: Unpack[RunKwargs],
) -> Result:
    """Score the baseline and one condition for each combination of the axes' values.

    Every condition is built and validated before generation starts.

    Args:
        model: The model to run.
        images: The images or examples, as in `compare`.
        build_condition: Receives one keyword argument per axis, and returns a condition that
            `compare` accepts: interventions, a decoding method or a `Method`.
        axes: The values of each axis, as in `{"layer": range(30), "head": range(9)}`. An axis may
            be a mapping from labels to values, for values such as tensors.
        prompt: The prompt of every condition that has none of its own.
        metrics: As in `compare`.
        controls: As in `compare`.
        continuation: As in `compare`.
        **options: The fields of `RunOptions`.

    Returns:
        A result whose `table` has a column per axis, and whose `plot()` draws heatmaps for two or
        more axes.

    Raises:
        TypeError: `axes` is malformed, `build_condition` does not accept the axes' names, or it
            returns something other than a condition.
        ValueError: An axis is empty, is named like a column of the table or has ambiguous labels,
            or a condition does not fit the model.
    """
    labelled_axes = label_axes(axes)
    _validate_signature(build_condition, labelled_axes)
    conditions, columns = {}, {}
    for labels in product(*labelled_axes.values()):
        coordinates = dict(zip(labelled_axes, labels, strict=True))
        arguments = {axis: labelled_axes[axis][label] for axis, label in coordinates.items()}
        if (name := format_coordinates(coordinates)) in conditions:
            raise ValueError(f"Two points of the grid are named {name!r}. Change their labels.")
        try:
            conditions[name] = normalize_conditions({name: build_condition(**arguments)})[name]
        except Exception as error:
            error.add_note(f"Raised while building the condition for {name}.")
            raise
        columns[name] = coordinates
    if all(method == Method() for method in conditions.values()):
        raise TypeError(
            "build_condition returned None or no interventions at every point of the grid. "
            "Return interventions, a decoding method or a Method."
        )
    examples, run_options = build_examples(images, prompt, continuation), RunOptions(**options)
    return run_conditions(model, examples, conditions, columns, metrics, controls, run_options)


def sweep_layers(
    model: HookedVLM,
    images: Images,
    interventions: Interventions,
    layers: Iterable[int] | None = None,
    prompt: Prompts = CAPTION_PROMPT,
    *,
    strengths: Iterable[float] | None = None,
    metrics: Metrics | None = None,
    controls: Controls = False,
    continuation: Continuations = None,
    **options: Unpack[RunKwargs],
) -> Result:
    """Score the interventions at each of `layers`.

    Interventions without a layer, such as `SkipNewline`, apply in every condition but the baseline.

    Args:
        model: The model to run.
        images: The images or examples, as in `compare`.
        interventions: The interventions whose layer is replaced.
        layers: The layers. By default, all.
        prompt: As in `compare`.
        strengths: If given, a second axis, as in `sweep_strengths`.
        metrics: As in `compare`.
        controls: As in `compare`.
        continuation: As in `compare`.
        **options: The fields of `RunOptions`.

    Returns:
        A result whose `table` has a `layer` column, and with `strengths` a `strength` column.

    Raises:
        ValueError: No intervention has a layer, two are at different layers, or a layer is out of
            range.
    """
    edits = normalize_interventions(interventions)
    _validate_common_layer(edits)
    axes: dict[str, Any] = {"layer": validate_layers(layers, model.cfg.n_layers)}
    if strengths is not None:
        axes["strength"] = _validate_strengths(edits, strengths)
    builder = _create_condition_builder(edits)
    return sweep_grid(
        model,
        images,
        builder,
        axes,
        prompt,
        metrics=metrics,
        controls=controls,
        continuation=continuation,
        **options,
    )


def sweep_strengths(
    model: HookedVLM,
    images: Images,
    interventions: Interventions,
    strengths: Iterable[float],
    prompt: Prompts = CAPTION_PROMPT,
    *,
    metrics: Metrics | None = None,
    controls: Controls = False,
    continuation: Continuations = None,
    **options: Unpack[RunKwargs],
) -> Result:
    """Score the interventions at each of `strengths`.

    Args:
        model: The model to run.
        images: The images or examples, as in `compare`.
        interventions: The interventions whose strength is replaced.
        strengths: The values of a steer's `strength`, SSL's `gamma` or a clamp's `value`, or with
            none of those, of `SkipNewline`'s `penalty`.
        prompt: As in `compare`.
        metrics: As in `compare`.
        controls: As in `compare`.
        continuation: As in `compare`.
        **options: The fields of `RunOptions`.

    Returns:
        A result whose `table` has a `strength` column.

    Raises:
        ValueError: No intervention has a strength, or `strengths` is empty or not finite.
    """
    edits = normalize_interventions(interventions)
    axes = {"strength": _validate_strengths(edits, strengths)}
    builder = _create_condition_builder(edits)
    return sweep_grid(
        model,
        images,
        builder,
        axes,
        prompt,
        metrics=metrics,
        controls=controls,
        continuation=continuation,
        **options,
    )


def _validate_signature(build_condition: Any, axis_names: Iterable[str]) -> None:
    try:
        inspect.signature(build_condition).bind(**dict.fromkeys(axis_names))
    except TypeError as error:
        raise TypeError(
            "build_condition must be a function with one parameter per axis, as in "
            f"`lambda {', '.join(axis_names)}: ...`: {error}."
        ) from None


def _validate_common_layer(edits: tuple[Intervention, ...]) -> None:
    layers = [getattr(edit, "layer", None) for edit in edits if edit.has_layer]
    if not layers:
        raise ValueError("None of these interventions has a layer to sweep. Use compare instead.")
    if len({tuple(ensure_iterable(layer)) for layer in layers if layer is not None}) > 1:
        raise ValueError(
            f"sweep_layers would move interventions at different layers ({layers}) to one layer. "
            "Build them at the same layer, or use sweep_grid to choose the layer of each."
        )


def _validate_strengths(edits: tuple[Intervention, ...], strengths: Iterable[float]) -> list[float]:
    if not any(edit.strength_name for edit in edits):
        raise ValueError(
            "None of these interventions has a strength to sweep. Use sweep_grid instead, or give "
            "a custom edit a field named strength."
        )
    if not (
        values := [validate_finite_float("strength", value) for value in ensure_iterable(strengths)]
    ):
        raise ValueError("strengths is empty. Give at least one.")
    return values


def _create_condition_builder(edits: tuple[Intervention, ...]) -> Callable[..., Interventions]:
    """Return a `build_condition` that sets the layer, the strength or both of `edits`."""
    # Edits without a layer keep their strength if any edit has both a layer and a strength.
    sweeps_layer_edits = any(edit.strength_name and edit.has_layer for edit in edits)

    def build_condition(layer: int | None = None, strength: float | None = None) -> Interventions:
        condition = [edit if layer is None else edit.replace_layer(layer) for edit in edits]
        return [
            edit.replace_strength(strength)
            if strength is not None and edit.has_layer == sweeps_layer_edits
            else edit
            for edit in condition
        ]

    return build_condition
