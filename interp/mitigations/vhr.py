"""VHR (arXiv 2412.13949): amplify the attention heads that the image changes most.

The authors select heads during the prompt's only pass. Here a separate pass selects them, so that
generation runs in batches and without Python hooks. The selection is the same.
"""

from dataclasses import dataclass
from functools import partial

from jaxtyping import Float
from torch import Tensor

from interp.backbones.base import Backbone
from interp.core.hook_sites import get_site_name
from interp.interventions.base import Hook, Interventions
from interp.interventions.calibrated import CalibratedIntervention, CalibrationBatch
from interp.interventions.layers import DepthRange, Layers, resolve_layers
from interp.interventions.scale import Scale
from interp.utils.fields import FiniteFloat, NonNegativeInt


@dataclass(frozen=True)
class VHR(CalibratedIntervention):
    """Scale the half of each layer's heads whose output differs most without the image.

    The heads are selected for each example, at the last position of its prompt.

    Args:
        alpha: The multiplier of those heads' outputs. 1 changes nothing.
        layer: The edited layers. The default is blocks 18 to 31 of 32.
        early_layer: One more edited layer, or None.
        filter_outliers: Exclude heads that differ much because they are active without the image.

    Raises:
        ValueError: `alpha` is not finite.
    """

    alpha: FiniteFloat = 2.0
    layer: Layers = DepthRange(18 / 32, 1)
    early_layer: NonNegativeInt | None = 1
    filter_outliers: bool = True
    strength_name = "alpha"
    needs_image = True

    def validate(self, backbone: Backbone) -> None:
        self._list_layers(backbone)

    def calibrate(self, batch: CalibrationBatch) -> list[Interventions]:
        layers = self._list_layers(batch.backbone)
        names = [get_site_name("z", layer) for layer in layers]
        text_outputs = batch.capture_last(names, [x.without_images for x in batch.prompts])
        edits: list[list[Scale]] = [[] for _ in batch.prompts]
        hooks = [
            [
                Hook(name, partial(self._scale_heads, example_edits, layer, text_output))
                for name, layer, text_output in zip(names, layers, example_outputs, strict=True)
            ]
            for example_edits, example_outputs in zip(edits, text_outputs, strict=True)
        ]
        batch.capture_last(names[:1], batch.prompts, hooks)
        return list(edits)

    def _list_layers(self, backbone: Backbone) -> list[int]:
        layer_count = len(backbone.decoder.layers)
        early = [] if self.early_layer is None else resolve_layers(self.early_layer, layer_count)
        return sorted({*early, *resolve_layers(self.layer, layer_count)})

    def _scale_heads(
        self,
        edits: list[Scale],
        layer: int,
        text_output: Float[Tensor, "head d_head"],
        outputs: Float[Tensor, "1 pos head d_head"],
        hook: object,
    ) -> None:
        """Select and scale one layer's heads, since later layers are measured with this edit."""
        divergences = (outputs[0, -1].float().cpu() - text_output).square().sum(-1)
        if self.filter_outliers and divergences.std() > 1:
            is_outlier = _is_high(divergences) & _is_high(text_output.square().sum(-1))
            divergences[is_outlier] = 0
        if heads := (divergences > divergences.median()).nonzero().flatten().tolist():
            outputs[:, :, heads] = (outputs[:, :, heads].float() * self.alpha).to(outputs.dtype)
            edits.append(Scale(self.alpha, hook="z", layer=layer, units=heads))


def _is_high(values: Float[Tensor, "head"]) -> Tensor:
    return values > values.mean() + values.std()
