"""Remove a direction from an activation."""

from dataclasses import KW_ONLY, dataclass

from jaxtyping import Float
from torch import Tensor

from interp.core.hook_sites import HookSite
from interp.core.tokens import NON_SYSTEM_ROLES, Role
from interp.interventions.activation import (
    ResidualEdit,
    Shape,
    get_vector_shape,
    validate_layer_given,
    validate_width,
)
from interp.interventions.field_types import Direction
from interp.interventions.layers import Layers
from interp.interventions.token_selector import TokenSelector


@dataclass(frozen=True)
class ProjectOut(ResidualEdit):
    """Subtract the component along `direction`, by default from the stream leaving block `layer`.

    Args:
        direction: A vector of the site's width, or of one head's.
        layer: One layer or several.
        roles: The roles of the positions to edit. `tokens` replaces it.
        hook: The hook point, as in `ActivationEdit`.
        tokens: The positions to edit, as roles or a `TokenSelector`.
        units: The heads, neurons or channels to edit. By default, all.

    Raises:
        ValueError: `direction` is not a finite, non-zero vector.
    """

    direction: Direction
    layer: Layers = None
    roles: tuple[Role, ...] = NON_SYSTEM_ROLES
    _: KW_ONLY
    hook: str = "resid_post"
    tokens: TokenSelector | None = None
    units: tuple[int, ...] | None = None
    batched_fields = ("direction",)

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_layer_given(self)
        if not self.direction.any():
            raise ValueError("direction is all zeros, so there is nothing to project out.")

    def apply(self, activation: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        unit = self.direction / self.direction.norm(dim=-1, keepdim=True)
        return activation - (activation * unit).sum(-1, keepdim=True) * unit

    def get_input_shape(self, site_shape: Shape) -> Shape:
        return get_vector_shape(self.direction, site_shape)

    def validate(self, site: HookSite) -> None:
        validate_width(self.direction, site)
