"""Activation patching: run a target input with slices of a source input's activations.

Each cell of the grid is one condition of a prefill, so cells share the layers below their patch.
Cells whose slice is equal in both inputs are not run.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from matplotlib.figure import Figure
from torch import Tensor

from interp.attribution.alignment import align_positions, select_aligned
from interp.backbones.prompts import Prompt
from interp.core.hook_sites import get_site_name, is_attention_matrix
from interp.core.tokens import Role, normalize_roles
from interp.engine.prefill_runner import PrefillRunner
from interp.hooked_vlm.hooks import MODEL_LOCK
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.base import Hook
from interp.plots.grids import plot_grid
from interp.utils.validation import validate_integer, validate_layers

Metric = Callable[[Float[Tensor, "cell vocab"]], Float[Tensor, "cell"]]
_HEAD_HOOK_POINTS = ("q", "k", "v", "z", "pattern")
_HOOK_POINTS = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", *_HEAD_HOOK_POINTS)
_MAX_BATCH_TOKENS = {"cpu": 2048}


@dataclass(frozen=True, eq=False)
class PatchingResult:
    """The metric for each patched slice, and for the unpatched `source` and `target` inputs."""

    table: pd.DataFrame
    """One row per layer, and one column per role, position or head."""
    source: float
    """The metric of the unpatched source input."""
    target: float
    """The metric of the unpatched target input."""
    alignment: dict[int, int] = field(repr=False)
    """The source position of each target position. Other target positions were not patched."""

    @property
    def recovered(self) -> pd.DataFrame:
        """`table` normalized so that 0 is the target's metric and 1 is the source's."""
        return (self.table - self.target) / (self.source - self.target)

    def plot(self) -> Figure:
        """Plot a heatmap of each patch's change in the metric from the target's value.

        Returns:
            The figure.
        """
        return plot_grid(self.table - self.target, "Change in the metric")

    def _repr_html_(self) -> str:
        return self.table.round(3).to_html(border=0, max_cols=40)


@torch.no_grad()
def patch_activations(
    model: HookedVLM,
    source: Prompt,
    target: Prompt,
    metric: Metric | tuple[str | int, str | int],
    *,
    point: str = "resid_pre",
    by: str = "role",
    layers: int | Iterable[int] | None = None,
    roles: str | Iterable[str] = tuple(Role),
    alignment: Mapping[int, int] | None = None,
) -> PatchingResult:
    """Run `target` with one slice of the activations of `source`, for each slice of a grid.

    Args:
        model: The model to run.
        source: The input that supplies the activations, from `model.prepare`.
        target: The input that is patched. It may differ from `source` in length.
        metric: Maps last-position logits, `[cell, vocab]`, to one value per cell. A pair of tokens
            denotes the first token's logit minus the second's.
        point: The hook point: "resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "q",
            "k", "v", "z" or "pattern".
        by: The unit of a slice within a layer: "role", "position" or "head".
        layers: The layers to patch. By default, all.
        roles: The roles of the positions to patch.
        alignment: The source position for each target position to patch. By default, text matches
            within its role: from the start while the tokens are equal, and from the end after that.
            An image patch matches the patch at the nearest relative location.

    Returns:
        The metric for each layer and slice, and for the two unpatched inputs.

    Raises:
        TypeError: `source` or `target` is not from `model.prepare`.
        ValueError: `point`, `by`, `layers`, `roles` or `alignment` is invalid, the
            model has hooks, or `metric` returns the wrong shape.
    """
    _validate_arguments(model, source, target, point, by)
    layers, roles = sorted(validate_layers(layers, model.cfg.n_layers)), normalize_roles(roles)
    alignment = _resolve_alignment(source, target, alignment, point)
    if set(roles).isdisjoint(target.roles[position] for position in alignment):
        raise ValueError(
            f"The inputs have no {' or '.join(roles)} position in common. Change roles."
        )
    metric_function = (
        metric
        if callable(metric)
        else partial(_compute_logit_difference, [*map(model.to_single_token, metric)])
    )
    hook_names = {layer: get_site_name(point, layer) for layer in layers}
    unedited = model.condition(None)
    with MODEL_LOCK:
        runner = PrefillRunner(model.backbone, model.hook_dict)
        source, target = runner.encode([source, target], unedited)
        (source_logits, [source_cache]), (target_logits, [target_cache]) = (
            runner.run(prompt, [unedited], list(hook_names.values())) for prompt in (source, target)
        )
        unpatched_metrics = _evaluate_metric(
            metric_function, torch.cat([source_logits, target_logits])
        )
        first_name = hook_names[layers[0]]
        masks = _build_column_masks(
            target_cache[first_name], is_attention_matrix(first_name), target.roles, roles, by
        )
        conditions = {}
        for layer, name in hook_names.items():
            values = source_cache[name]
            if point != "pattern":
                values = select_aligned(alignment, values, target_cache[name])
            differs = (values != target_cache[name]).to(target_cache[first_name].device)
            for column, mask in masks.items():
                if (differs & mask).any():
                    conditions[layer, column] = model.condition(
                        Hook(name, partial(_apply_patch, mask, values))
                    )
        table = pd.DataFrame(
            unpatched_metrics[1], pd.Index(layers, name="layer"), pd.Index(masks, name=by)
        )
        batch_size = max(1, _MAX_BATCH_TOKENS.get(model.cfg.device.type, 8192) // len(target))
        for batch in batched(conditions, batch_size):
            logits, _ = runner.run(target, [conditions[cell] for cell in batch])
            for cell, value in zip(batch, _evaluate_metric(metric_function, logits), strict=True):
                table.loc[cell] = value
    return PatchingResult(table, unpatched_metrics[0], unpatched_metrics[1], alignment)


def _resolve_alignment(
    source: Prompt, target: Prompt, alignment: Mapping[int, int] | None, point: str
) -> dict[int, int]:
    if point == "pattern" and (source.roles != target.roles or alignment is not None):
        raise ValueError(
            f"point='pattern' needs the same keys in both inputs and no alignment, got {source} "
            f"and {target}. Use point='z', or inputs with the same role at each position."
        )
    if alignment is None:
        return align_positions(source, target)

    def resolve_position(name: str, position: int, length: int) -> int:
        return (
            validate_integer(f"alignment's {name} position", position, -length, length - 1) % length
        )

    return {
        resolve_position("target", key, len(target)): resolve_position("source", value, len(source))
        for key, value in alignment.items()
    }


def _apply_patch(
    mask: Bool[Tensor, "..."], values: Tensor, activation: Tensor, hook: Any
) -> Tensor:
    return torch.where(mask.to(activation.device), values.to(activation), activation)


def _validate_arguments(
    model: HookedVLM, source: Prompt, target: Prompt, point: str, by: str
) -> None:
    if not (isinstance(source, Prompt) and isinstance(target, Prompt)):
        raise TypeError("source and target must each come from model.prepare(image, prompt).")
    if point not in _HOOK_POINTS:
        raise ValueError(f"point must be one of {', '.join(_HOOK_POINTS)}; got {point!r}.")
    if by not in ("role", "position", "head"):
        raise ValueError(f"by must be 'role', 'position' or 'head'; got {by!r}.")
    if by == "head" and point not in _HEAD_HOOK_POINTS:
        raise ValueError(
            f"point={point!r} has no heads. With by='head', use q, k, v, z or pattern."
        )
    if model.has_hooks():
        raise ValueError(
            "The model has hooks, which prevent patched runs from sharing layers. Remove the "
            "hooks first."
        )


def _build_column_masks(
    activation: Tensor,
    is_attention_pattern: bool,
    position_roles: Sequence[Role],
    roles: Sequence[Role],
    by: str,
) -> dict[Any, Tensor]:
    """Return each column's mask for `activation`, of shape [pos, ...] or [head, pos, key]."""

    def build_axis_mask(axis: int, flags: list[bool]) -> Tensor:
        return torch.tensor(flags, device=activation.device).view(
            -1, *[1] * (activation.ndim - 1 - axis)
        )

    pos_axis, head_axis = (1, 0) if is_attention_pattern else (0, 1)
    if by == "head":
        role_mask = build_axis_mask(pos_axis, [role in roles for role in position_roles])
        heads = range(activation.shape[head_axis])
        return {
            head: role_mask & build_axis_mask(head_axis, [index == head for index in heads])
            for head in heads
        }
    labels = list(map(str, position_roles)) if by == "role" else range(len(position_roles))
    columns = dict.fromkeys(
        label for label, role in zip(labels, position_roles, strict=True) if role in roles
    )
    return {
        column: build_axis_mask(pos_axis, [label == column for label in labels])
        for column in columns
    }


def _evaluate_metric(metric: Metric, logits: Float[Tensor, "cell vocab"]) -> list[float]:
    values = torch.as_tensor(metric(logits.float()))
    if values.shape != logits.shape[:1]:
        raise ValueError(
            "metric must return one value per row of its [cell, vocab] input, got shape "
            f"{list(values.shape)} for {list(logits.shape)}. Index it as logits[:, token]."
        )
    return values.tolist()


def _compute_logit_difference(
    token_ids: list[int], logits: Float[Tensor, "cell vocab"]
) -> Float[Tensor, "cell"]:
    first_id, second_id = token_ids
    return logits[:, first_id] - logits[:, second_id]
