"""Replay a generation up to one token, for that token's metric and its gradients."""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import batched

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backbones.prompts import Prompt
from interp.engine.prefill_runner import PrefillRunner
from interp.engine.requests import Generation
from interp.forward.observer import SiteObserver
from interp.hooked_vlm.forward_pass import MAX_CHUNK_TOKENS, ForwardPass, OutputSelection
from interp.hooked_vlm.gradients import GradientObserver
from interp.hooked_vlm.hooks import MODEL_LOCK
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.base import Interventions
from interp.interventions.condition import Condition

MAX_GRADIENT_TOKENS = 1024
"""The most tokens in a batch of several sequences whose autograd graph is kept."""
Activations = dict[str, Float[Tensor, "pos ..."]]


@dataclass(frozen=True)
class TokenMetric:
    """The logit of `token_id` minus that of `foil_id`, or else its log-probability."""

    token_id: int
    foil_id: int | None = None

    def __call__(self, logits: Float[Tensor, "batch vocab"]) -> Float[Tensor, "batch"]:
        reference = logits.logsumexp(-1) if self.foil_id is None else logits[:, self.foil_id]
        return logits[:, self.token_id] - reference


@dataclass(frozen=True, eq=False)
class TokenReplay:
    """The first `length` positions of `sequence`, whose images are encoded, under `condition`."""

    model: HookedVLM
    sequence: Prompt
    condition: Condition
    length: int

    @classmethod
    def from_generation(cls, model: HookedVLM, generation: Generation) -> "TokenReplay":
        """Return the replay of all positions, under all interventions but the `LogitEdit`s."""
        sequence, condition = model.prepare(generation), model.condition(generation.interventions)
        condition.logit_edits = []
        with torch.no_grad():
            [span] = ForwardPass(
                model, [sequence], [condition], SiteObserver(model.hook_dict)
            ).spans
        return cls(model, span.prompt, span.condition, len(sequence))

    def truncate(self, removed_count: int) -> "TokenReplay":
        """Return the replay without the last `removed_count` positions of the sequence."""
        return replace(self, length=len(self.sequence) - removed_count)

    @property
    def prefix(self) -> Prompt:
        """The positions that are run."""
        token_ids, roles = self.sequence.token_ids, self.sequence.roles
        return replace(
            self.sequence, token_ids=token_ids[: self.length], roles=roles[: self.length]
        )

    @torch.no_grad()
    def capture_activations(self, names: Collection[str]) -> Activations:
        """Return the activations at the sites `names`."""
        observer = SiteObserver(self.model.hook_dict, names)
        self._compute_last_logits([self.condition], observer)
        return {name: capture[0] for name, [capture] in observer.pop_captures().items()}

    def compute_gradients(
        self, metric: TokenMetric, names: Collection[str], freeze_norms: bool
    ) -> tuple[float, Activations, Activations]:
        """Return the metric, and the activations and its gradients at the sites `names`."""
        hooks = [(lambda name: name.endswith(".hook_scale"), lambda scale, hook: scale.detach())]
        with MODEL_LOCK, self.model.hooks(hooks if freeze_norms else ()), torch.enable_grad():
            observer = GradientObserver(self.model.hook_dict, names)
            value = metric(self._compute_last_logits([self.condition], observer)).sum()
        gradients = observer.pop_gradients(value)
        activations = {name: x[0] for name, [x] in observer.pop_captures().items()}
        return value.item(), activations, {name: x[0] for name, [x] in gradients.items()}

    def compute_mean_gradient(
        self, metric: TokenMetric, name: str, edits: Sequence[Interventions]
    ) -> Float[Tensor, "pos ..."]:
        """Return the gradient at the site `name`, averaged over one run for each of `edits`."""
        sums = []
        for batch in batched(edits, max(1, MAX_GRADIENT_TOKENS // self.length)):
            observer = GradientObserver(self.model.hook_dict, [name])
            conditions = list(map(self._extend_condition, batch))
            with torch.enable_grad():
                value = metric(self._compute_last_logits(conditions, observer)).sum()
            sums.append(torch.cat(observer.pop_gradients(value)[name]).float().sum(0))
        return torch.stack(sums).sum(0) / len(edits)

    def compute_exact_effects(
        self, metric: TokenMetric, edits: Sequence[Interventions]
    ) -> list[float]:
        """Return the change in the metric under each of `edits`, from the engine's prefill."""
        conditions = [self.condition, *map(self._extend_condition, edits)]
        prefix, values = self.prefix, []
        with MODEL_LOCK:
            runner = PrefillRunner(self.model.backbone, self.model.hook_dict)
            for batch in batched(conditions, max(2, MAX_CHUNK_TOKENS // self.length)):
                values += metric(runner.run(prefix, batch)[0]).tolist()
        return [value - values[0] for value in values[1:]]

    def _compute_last_logits(
        self, conditions: Sequence[Condition], observer: SiteObserver
    ) -> Float[Tensor, "condition vocab"]:
        # The conditions are validated on the whole sequence, where they may select later positions.
        forward_pass = ForwardPass(
            self.model, [self.sequence] * len(conditions), conditions, observer
        )
        forward_pass.spans = [span._replace(stop=self.length) for span in forward_pass.spans]
        return forward_pass.compute_output(OutputSelection(logits_to_keep=1))[:, 0]

    def _extend_condition(self, edits: Interventions) -> Condition:
        """Append `edits` to the replay's condition, which keeps its per-example values."""
        extended, previous = copy(self.condition), self.condition.site_edits
        extended.site_edits = previous + [
            item._replace(order=item.order + sum(x.site is item.site for x in previous))
            for item in self.model.condition(edits).site_edits
        ]
        return extended
