"""Turn an activation towards a direction, without changing its norm."""

from dataclasses import dataclass

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.core.hook_sites import HookSite
from interp.interventions.activation import (
    ActivationEdit,
    Shape,
    get_vector_shape,
    validate_layer_given,
    validate_width,
)
from interp.interventions.field_types import Direction
from interp.utils.fields import FiniteFloat


@dataclass(frozen=True)
class Rotate(ActivationEdit):
    """Set the activation `x` to `norm(x) * unit(unit(x) + strength * unit(direction))`.

    Args:
        direction: A vector of the site's width, or of one head's.
        strength: The step. For a small value it is at most the angle of rotation, in radians.
        adaptive: Multiply `strength` by `1 + max(0, -cos(x, direction))`, so that activations
            opposed to `direction` turn further. The other arguments are those of `ActivationEdit`.

    Raises:
        TypeError: `layer` is missing.
        ValueError: `direction` is not a finite vector, or `strength` is not finite.
    """

    direction: Direction
    strength: FiniteFloat = 0.1
    adaptive: bool = False
    batched_fields = ("direction", "strength")

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_layer_given(self)

    def apply(self, activation: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        norm, direction = activation.norm(dim=-1, keepdim=True), F.normalize(self.direction, dim=-1)
        step = self.strength * norm
        if self.adaptive:
            projection = (activation * direction).sum(-1, keepdim=True)
            step = step - self.strength * projection.clamp(max=0)
        shifted = activation + step * direction
        # This order of operations leaves every bit unchanged at strength 0.
        return shifted * (norm / shifted.norm(dim=-1, keepdim=True).clamp(min=1e-12))

    def get_input_shape(self, site_shape: Shape) -> Shape:
        return get_vector_shape(self.direction, site_shape)

    def validate(self, site: HookSite) -> None:
        validate_width(self.direction, site)
