"""VISTA (arXiv 2502.03628): steer along the image's own effect, and mix in earlier layers' logits.

This follows the authors' code, which rotates each MLP output; the paper adds the vector to the
residual stream. Their PCA of a single sample, which adds 1 to one coordinate, is omitted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from interp.backbones.base import Backbone
from interp.core.hook_sites import get_site_name
from interp.core.tokens import Role
from interp.decoding.base import DecodingStep, RequiredOutputs, Scores, SequenceState
from interp.decoding.contrastive import RescoringDecoding
from interp.interventions.base import Intervention, Interventions
from interp.interventions.calibrated import CalibratedIntervention, CalibrationBatch
from interp.interventions.field_types import Roles
from interp.interventions.layers import DepthRange, Layers, resolve_layers
from interp.interventions.rescore import Rescore
from interp.interventions.rotate import Rotate
from interp.utils.fields import FiniteFloat, Ratio


@dataclass(frozen=True)
class VISTA(CalibratedIntervention):
    """Rotate each MLP output towards the change that the image makes to that block's output.

    The change is measured for each example, at the last position of its prompt. The defaults are
    the authors' for LLaVA-1.5, and give SmolVLM meaningless text. There, pass `normalize=True` and
    `roles=("image", "prompt", "generated")`.

    Args:
        strength: The step of `Rotate`. The authors use 0.17 for captions and 0.01 for POPE.
        logit_weight: The share of the logits that comes from `logit_layers`. 0 turns this off.
        layer: The edited layers. By default, all.
        logit_layers: The blocks whose mean output is unembedded. The default is 25 to 30 of 32.
        normalize: Apply the final norm to those outputs. The authors do not.
        roles: The roles of the edited positions. The authors edit all.

    Raises:
        ValueError: `strength` is not finite, or `logit_weight` is outside [0, 1].
    """

    strength: FiniteFloat = 0.17
    logit_weight: Ratio = 0.3
    layer: Layers = None
    logit_layers: Layers = DepthRange(25 / 32, 31 / 32)
    normalize: bool = False
    roles: Roles = tuple(Role)
    needs_image = True

    def get_edits(self) -> tuple[Intervention, ...]:
        mixing = LogitMixing(self.logit_weight, self.logit_layers, self.normalize)
        return (self, Rescore(mixing)) if self.logit_weight else (self,)

    def validate(self, backbone: Backbone) -> None:
        resolve_layers(self.layer, len(backbone.decoder.layers))

    def calibrate(self, batch: CalibrationBatch) -> list[Interventions]:
        layer_count = len(batch.backbone.decoder.layers)
        # All layers, so that a sweep over `layer` shares these two passes.
        names = [get_site_name("resid_post", layer) for layer in range(layer_count)]
        with_image = batch.capture_last(names, batch.prompts)
        without_image = batch.capture_last(names, [x.without_images for x in batch.prompts])
        return [
            [
                Rotate(
                    directions[layer],
                    self.strength,
                    adaptive=True,
                    hook="mlp_out",
                    layer=layer,
                    tokens=self.roles,
                )
                for layer in resolve_layers(self.layer, layer_count)
            ]
            for directions in with_image - without_image
        ]


@dataclass(frozen=True)
class LogitMixing(RescoringDecoding):
    """VISTA's mix of the final logits with the mean logits of `layers`."""

    weight: float
    layers: Layers
    normalize: bool

    def get_required_outputs(self, backbone: Backbone) -> RequiredOutputs:
        return RequiredOutputs(tuple(resolve_layers(self.layers, len(backbone.decoder.layers))))

    def rescore(self, step: DecodingStep, sequences: Sequence[SequenceState]) -> Scores:
        states = [step.final_norm(x) if self.normalize else x for x in step.hidden_states.values()]
        # The unembedding is linear, so one product serves all the layers.
        mean_state = sum((state.float() for state in states[1:]), states[0].float()) / len(states)
        early_logits = step.lm_head(mean_state.to(states[0].dtype))
        return (1 - self.weight) * step.logits + self.weight * early_logits
