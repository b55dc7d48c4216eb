"""Devils in Middle Layers (arXiv 2411.16724): shift every head towards the heads' common focus."""

from dataclasses import dataclass

from interp.interventions.attention import AttentionEdit
from interp.interventions.base import Intervention
from interp.interventions.layers import DepthRange, Layers
from interp.interventions.token_selector import PREDICTING_POSITIONS
from interp.utils.fields import FiniteFloat


@dataclass(frozen=True)
class Devils(Intervention):
    """Raise each attention score from a predicting position to the image.

    The increase is `alpha` times the mean, over all heads, of the magnitude of that key's score.

    Args:
        alpha: The strength.
        layer: The edited layers. The default is blocks 5 to 18 of 32.

    Raises:
        ValueError: `alpha` is not finite.
    """

    alpha: FiniteFloat = 0.5
    layer: Layers = DepthRange(5 / 32, 19 / 32)
    strength_name = "alpha"

    def get_edits(self) -> tuple[Intervention, ...]:
        return tuple(
            AttentionEdit(queries=queries, keys="image", layer=self.layer, mean_gain=self.alpha)
            for queries in PREDICTING_POSITIONS
        )
