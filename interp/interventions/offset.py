"""Add a tensor to an activation."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from interp.interventions.replace import Replace


@dataclass(frozen=True)
class Offset(Replace):
    """Add `value` to the activation. Unlike a direction in `Steer`, it may differ by position.

    Args:
        value: As in `Replace`. The other arguments are those of `ActivationEdit`.

    Raises:
        ValueError: `value` holds NaN.
    """

    batched_fields = ("value",)

    def apply(self, activation: Float[Tensor, "token ..."]) -> Float[Tensor, "token ..."]:
        return activation + self.value
