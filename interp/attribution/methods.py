"""Methods that attribute a generated token's logit to the preceding positions.

Each takes a `Replay` and the indices of generated tokens, and returns `[token, pos]` scores.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backbones.prompts import Prompt
from interp.core.hook_sites import get_site_name
from interp.core.tokens import Role
from interp.forward.observer import SiteObserver
from interp.hooked_vlm.forward_pass import ForwardPass
from interp.hooked_vlm.model import HookedVLM

Scores = Float[Tensor, "token pos"]
_MAX_BATCH_TOKENS = {"cpu": 1024}
_INTEGRATION_TOLERANCE = 0.02
_GRADIENT_CHUNK_SIZE = 6
"""Tokens per forward pass. Each backward pass covers the full chunk, so larger ones cost more."""


@dataclass(frozen=True)
class Replay:
    """A generation that can be run again from modified input embeddings."""

    model: HookedVLM
    sequence: Prompt
    forward_pass: ForwardPass
    embeds: Float[Tensor, "pos d_model"]
    prompt_length: int
    max_steps: int

    def get_role_mask(self, *roles: Role) -> Tensor:
        return torch.tensor(
            [role in roles for role in self.sequence.roles], device=self.embeds.device
        )

    def compute_baseline(self) -> Float[Tensor, "pos d_model"]:
        """Replace image embeddings with their mean, and prompt and generated ones with theirs.

        A zero baseline is unsuitable, because the first norm is invariant to scaling.
        """
        baseline = self.embeds.clone()
        for mask in (
            self.get_role_mask(Role.IMAGE),
            self.get_role_mask(Role.PROMPT, Role.GENERATED),
        ):
            baseline[mask] = baseline[mask].float().mean(0).to(baseline)
        return baseline

    def compute_logits(
        self, embeds: Float[Tensor, "row pos d_model"], token_indices: Sequence[int]
    ) -> Float[Tensor, "row token"]:
        """Return each token's logit at the position that predicts it, omitting later positions."""
        states = self.forward_pass.compute_final_states(
            embeds[:, : self.prompt_length + max(token_indices)]
        )
        token_ids = [self.sequence.token_ids[self.prompt_length + index] for index in token_indices]
        predicting_states = states[:, [self.prompt_length + index - 1 for index in token_indices]]
        unembeddings = self.model.W_U.T[token_ids].to(predicting_states.device)
        logits = (predicting_states.float() * unembeddings.float()).sum(-1)
        return logits * self.model.backbone.behavior.logit_scale

    def iter_gradients(
        self, embeds: Float[Tensor, "row pos d_model"], token_indices: Sequence[int]
    ) -> Iterator[tuple[Float[Tensor, "row"], Float[Tensor, "row pos d_model"]]]:
        """Yield each token's logit per batch row and its gradient, from one forward pass."""
        with torch.enable_grad():
            embeds = embeds.detach().requires_grad_()
            logits = [
                (token_logits.detach(), token_logits.sum())
                for token_logits in self.compute_logits(embeds, token_indices).T
            ]
        for token_logits, logit_sum in logits:
            yield token_logits, torch.autograd.grad(logit_sum, embeds, retain_graph=True)[0].float()


def compute_attention(replay: Replay, token_indices: Sequence[int]) -> Scores:
    """Return the attention of each token's predicting position, averaged over heads and layers."""
    query_positions = [replay.prompt_length + index - 1 for index in token_indices]
    hook_names = [get_site_name("pattern", layer) for layer in range(replay.model.cfg.n_layers)]
    observer = SiteObserver(
        replay.model.hook_dict,
        hook_names,
        lambda _, pattern: pattern[0, :, query_positions].float().mean(0).cpu(),
    )
    replay.forward_pass.compute_final_states(replay.embeds[None], observer)
    return torch.stack([pattern for [pattern] in observer.pop_captures().values()]).mean(0)


def compute_relative_attention(replay: Replay, token_indices: Sequence[int]) -> Scores:
    """Return `compute_attention` minus each prompt position's mean over the generated tokens.

    This removes attention sinks: patches that receive attention regardless of the token.
    """
    scores = compute_attention(replay, range(len(replay.embeds) - replay.prompt_length))
    scores[:, : replay.prompt_length] -= scores[:, : replay.prompt_length].mean(0)
    return scores[list(token_indices)]


def compute_gradient_times_input(replay: Replay, token_indices: Sequence[int]) -> Scores:
    """Return the gradient times the difference between the input and the baseline."""
    delta = (replay.embeds - replay.compute_baseline()).float()
    scores = [
        (grad[0] * delta).sum(-1)
        for start in range(0, len(token_indices), _GRADIENT_CHUNK_SIZE)
        for _, grad in replay.iter_gradients(
            replay.embeds[None], token_indices[start : start + _GRADIENT_CHUNK_SIZE]
        )
    ]
    return torch.stack(scores).cpu()


def compute_integrated_gradients(replay: Replay, token_indices: Sequence[int]) -> Scores:
    """Return integrated gradients, which sum to the logit minus its value on the baseline."""
    return torch.stack([_integrate_gradients(replay, index) for index in token_indices]).cpu()


def compute_occlusion(replay: Replay, token_indices: Sequence[int]) -> Scores:
    """Return the logit decrease when one image position is set to the baseline. Text scores 0."""
    scores = torch.zeros(len(token_indices), len(replay.embeds))
    baseline = replay.compute_baseline()
    reference_logits = replay.compute_logits(replay.embeds[None], token_indices)
    batch_size = _MAX_BATCH_TOKENS.get(baseline.device.type, 8192) // (
        replay.prompt_length + max(token_indices)
    )
    for positions in replay.get_role_mask(Role.IMAGE).nonzero()[:, 0].split(max(1, batch_size)):
        if len(positions):
            embeds = replay.embeds.repeat(len(positions), 1, 1)
            embeds[range(len(positions)), positions] = baseline[positions]
            scores[:, positions.cpu()] = (
                reference_logits - replay.compute_logits(embeds, token_indices)
            ).T.cpu()
    return scores


def get_integration_tolerance(logit_difference: float) -> float:
    """Return the error in logits that integrated gradients may have."""
    return _INTEGRATION_TOLERANCE * max(1, abs(logit_difference))


def _integrate_gradients(replay: Replay, token_index: int) -> Float[Tensor, "pos"]:
    """Integrate from the baseline to the input with adaptive Simpson quadrature.

    The logit at each node gives the exact error of each interval. The interval with the largest
    error is bisected until the total error is within tolerance or `max_steps` nodes are used.
    """
    baseline = replay.compute_baseline().float()
    delta, logits, derivatives = replay.embeds.float() - baseline, {}, {}

    def evaluate_points(*alphas: float) -> None:
        points = torch.stack([baseline + alpha * delta for alpha in alphas]).to(replay.embeds)
        [outputs] = replay.iter_gradients(points, [token_index])
        for alpha, logit, grad in zip(alphas, *outputs, strict=True):
            logits[alpha], derivatives[alpha] = float(logit), (grad * delta).sum(-1)

    def integrate_interval(low: float, high: float) -> Tensor:
        return (
            (derivatives[low] + 4 * derivatives[(low + high) / 2] + derivatives[high])
            * (high - low)
            / 6
        )

    def build_heap_entry(low: float, high: float) -> tuple[float, float, float]:
        error = float(integrate_interval(low, high).sum()) - (logits[high] - logits[low])
        return -abs(error), low, high

    evaluate_points(0, 0.5, 1)
    intervals = [build_heap_entry(0, 1)]
    tolerance = get_integration_tolerance(logits[1] - logits[0])
    while len(logits) + 2 <= replay.max_steps and (
        len(logits) < 9 or -sum(entry[0] for entry in intervals) > tolerance
    ):
        _, low, high = heapq.heappop(intervals)
        middle = (low + high) / 2
        evaluate_points((low + middle) / 2, (middle + high) / 2)
        heapq.heappush(intervals, build_heap_entry(low, middle))
        heapq.heappush(intervals, build_heap_entry(middle, high))
    return torch.stack([integrate_interval(low, high) for _, low, high in intervals]).sum(0)


METHODS = {
    "relative_attention": compute_relative_attention,
    "attention": compute_attention,
    "gradient": compute_gradient_times_input,
    "integrated_gradients": compute_integrated_gradients,
    "occlusion": compute_occlusion,
}
GRADIENT_METHODS = {"gradient", "integrated_gradients"}
"""The methods that need at least one backward pass per token."""
