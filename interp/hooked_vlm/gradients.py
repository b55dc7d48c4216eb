"""Gradients with respect to the activations at hook sites."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.backbones.prompts import Prompt
from interp.core.tokens import Role
from interp.forward.observer import HookView, SiteObserver
from interp.interventions.condition import Condition


class GradientObserver(SiteObserver):
    """A `SiteObserver` that can differentiate with respect to what it captures.

    It does not need the weights to require gradients, and computes none for them.
    """

    def __init__(
        self,
        points: Mapping[str, Any],
        capture_names: Collection[str],
        transform_capture: Callable[[str, Tensor], Tensor] = lambda name, activation: activation,
    ) -> None:
        super().__init__(points, capture_names, transform_capture)
        self.gradient_names = self.gradient_names | self.capture_names
        self._nodes: list[tuple[str, Tensor]] = []

    def get_hook_names(self, conditions: Iterable[Condition]) -> set[str]:
        """Include the captured sites, so that the pass continues from what `observe` returns."""
        return super().get_hook_names(conditions) | self.capture_names

    def observe(
        self, name: str, activation: Tensor, conditions: Sequence[Condition], view: HookView | None
    ) -> Tensor:
        activation = super().observe(name, activation, conditions, view)
        if name in self.capture_names:
            if not activation.requires_grad:
                activation = activation.detach().requires_grad_()
            self._nodes.append((name, activation))
        return activation

    def pop_gradients(self, metric: Float[Tensor, ""]) -> dict[str, list[Tensor]]:
        """Run the backward pass, and return the gradient of `metric` for each capture."""
        nodes, self._nodes, gradients = self._nodes, [], defaultdict(list)
        values = torch.autograd.grad(metric, [node for _, node in nodes], materialize_grads=True)
        for (name, _), value in zip(nodes, values, strict=True):
            gradients[name].append(self._transform_capture(name, value.detach()))
        return dict(gradients)


def compute_next_token_loss(
    sequences: Sequence[Prompt], logits: Float[Tensor, "batch pos vocab"]
) -> Float[Tensor, ""]:
    """Return the mean cross-entropy of the generated tokens, or else of the prompt tokens."""
    has_generated = any(Role.GENERATED in sequence.roles for sequence in sequences)
    scored_role = Role.GENERATED if has_generated else Role.PROMPT
    labels = torch.full(logits.shape[:2], -100)
    for row, sequence in zip(labels, sequences, strict=True):
        is_scored = torch.tensor([role is scored_role for role in sequence.roles])
        row[-len(sequence) : -1] = torch.tensor(sequence.token_ids).where(is_scored, -100)[1:]
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten().to(logits.device))
