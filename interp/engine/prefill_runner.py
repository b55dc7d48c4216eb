"""Run one prompt under many conditions, for its last logits."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.attention.metadata import KV_BLOCK_SIZE
from interp.backbones.base import Backbone
from interp.backbones.prompts import Prompt
from interp.engine.captures import Capture, join_captures
from interp.engine.model_runner import ModelRunner
from interp.engine.sequence import EngineSequence
from interp.forward.decoder import build_inference_decoder
from interp.forward.observer import SiteObserver
from interp.forward.plan import InterventionPlan
from interp.forward.vision import ImageEncoder
from interp.interventions.condition import Condition


class PrefillRunner:
    """The engine's prefill, with its sharing and its arithmetic, for prompts that are prepared."""

    def __init__(self, backbone: Backbone, hook_points: Mapping[str, Any]) -> None:
        self._backbone, self._hook_points = backbone, hook_points
        self._decoder = build_inference_decoder(backbone)

    @torch.no_grad()
    def encode(self, prompts: Sequence[Prompt], condition: Condition) -> list[Prompt]:
        """Return copies of `prompts` whose images are encoded under `condition`."""
        copies = [prompt.copy_for(condition) for prompt in prompts]
        plan = InterventionPlan([condition], self._backbone.device)
        encoder = ImageEncoder(self._backbone, plan, SiteObserver(self._hook_points))
        encoder.encode(image for prompt in copies for image in prompt.images)
        return copies

    @torch.no_grad()
    def run(
        self, prompt: Prompt, conditions: Sequence[Condition], capture_names: Sequence[str] = ()
    ) -> tuple[Float[Tensor, "condition vocab"], list[dict[str, Tensor]]]:
        """Return each condition's last logits, and its activations at `capture_names`."""
        plan, device = InterventionPlan(conditions, self._backbone.device), self._backbone.device
        observer = SiteObserver(self._hook_points, capture_names)
        runner = ModelRunner(self._decoder, plan, observer, [Capture(capture_names)])
        sequences = [
            EngineSequence(index, prompt=prompt, condition=condition, identity="")
            for index, condition in enumerate(conditions)
        ]
        with torch.cuda.device(device if device.type == "cuda" else -1):
            runner.allocate(
                len(sequences) * self._decoder.layer_count * (len(prompt) // KV_BLOCK_SIZE + 1)
            )
            logits = runner.run_prefill(sequences).logits
        assert logits is not None
        return logits, [join_captures(sequence, 0) for sequence in sequences]
