"""Multiply an activation by a number."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from interp.interventions.activation import ActivationEdit
from interp.utils.fields import FiniteFloat


@dataclass(frozen=True)
class Scale(ActivationEdit):
    """Multiply the activation. `Scale(0, hook="z", layer=12, units=[3])` ablates a head.

    Args:
        factor: The multiplier. The other arguments are those of `ActivationEdit`.

    Raises:
        ValueError: `factor` is not finite.
    """

    factor: FiniteFloat
    strength_name = "factor"
    batched_fields = ("factor",)

    def apply(self, activation: Float[Tensor, "token ..."]) -> Float[Tensor, "token ..."]:
        return activation * self.factor
