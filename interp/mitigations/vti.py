"""VTI (arXiv 2410.15778): rotate the decoder's and the tower's MLP outputs by fixed directions."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.hook_sites import HookSite
from interp.core.tokens import Role
from interp.interventions.activation import Shape, validate_width
from interp.interventions.base import Intervention
from interp.interventions.field_types import validate_direction
from interp.interventions.rotate import Rotate
from interp.utils.fields import FiniteFloat, convert_with

STEP_PER_ALPHA = 0.1
"""The authors' layer multiplies `alpha` by this constant."""


def _validate_directions(name: str, directions: Any) -> Tensor:
    tensor, axis_count = torch.as_tensor(directions), 2 if name == "text_directions" else 3
    if tensor.ndim != axis_count:
        raise ValueError(f"{name} needs {axis_count} axes, got {list(tensor.shape)}. Use fit_vti.")
    return validate_direction(name, tensor.flatten()).view(tensor.shape)


_Directions = Annotated[Tensor, convert_with(_validate_directions)]


@dataclass(frozen=True)
class VTI(Intervention):
    """Rotate every MLP output, at every position, by a step of `0.1 * alpha`. See `fit_vti`.

    Args:
        text_directions: A direction for each decoder block, as [layer, d_model].
        vision_directions: One for each vision block and patch, as [layer, patch, width], or None.
        alpha: The strength.
        vision_alpha: The strength in the vision tower. By default, `alpha`.

    Raises:
        ValueError: A value is not finite, or the directions have another number of axes.
    """

    text_directions: _Directions
    vision_directions: _Directions | None = None
    alpha: FiniteFloat = 0.9
    vision_alpha: FiniteFloat | None = None
    strength_name = "alpha"

    def get_edits(self) -> tuple[Intervention, ...]:
        edits = [
            Rotate(direction, STEP_PER_ALPHA * self.alpha, hook="mlp_out", layer=layer)
            for layer, direction in enumerate(self.text_directions)
        ]
        step = STEP_PER_ALPHA * (self.alpha if self.vision_alpha is None else self.vision_alpha)
        if step and self.vision_directions is not None:
            edits += [
                RotatePatches(directions, step, hook="vision.mlp_out", layer=layer)
                for layer, directions in enumerate(self.vision_directions)
            ]
        return tuple(edits)

    def affects_roles(self, roles: Collection[Role]) -> bool:
        return True

    def replace_directions(self, get_direction: Callable[[str, Tensor], Tensor]) -> Self:
        directions = {
            name: torch.stack([get_direction(name, x.flatten()).view(x.shape) for x in layers])
            for name in ("text_directions", "vision_directions")
            if (layers := getattr(self, name)) is not None
        }
        return replace(self, **directions)  # type: ignore[arg-type]


@dataclass(frozen=True)
class RotatePatches(Rotate):
    """`Rotate` with a direction per patch. In the tower, `apply` gets an image in order."""

    direction: Float[Tensor, "patch width"]

    def apply(self, activation: Float[Tensor, "token width"]) -> Float[Tensor, "token width"]:
        if len(activation) % len(self.direction):
            raise ValueError(
                f"vision_directions has {len(self.direction)} patches, but an image has "
                f"{len(activation)}. Fit VTI with this model and these processor settings."
            )
        return super().apply(activation.view(-1, *self.direction.shape)).flatten(0, 1)

    def get_input_shape(self, site_shape: Shape) -> Shape:
        return site_shape

    def validate(self, site: HookSite) -> None:
        validate_width(self.direction[0], site)
