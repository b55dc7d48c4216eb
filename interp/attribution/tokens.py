"""Attribute generated tokens to image patches, text positions and SAE latents."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.attribution.components import validate_generation
from interp.attribution.methods import GRADIENT_METHODS, METHODS, Replay, get_integration_tolerance
from interp.backbones.prompts import Box, Prompt
from interp.core.sae_encoding import (
    get_latent_directions,
    iter_active_latents,
    validate_sae_dimensions,
    validate_sae_layer,
)
from interp.engine.requests import Generation
from interp.forward.observer import SiteObserver
from interp.hooked_vlm.forward_pass import ForwardPass
from interp.hooked_vlm.model import HookedVLM
from interp.latents.logit_directions import get_centered_logit_directions
from interp.latents.words import find_word_starts
from interp.utils.validation import validate_integer, validate_integers

_TOP_LATENT_COUNT = 5


@dataclass(frozen=True, eq=False)
class Attribution:
    """The result of `attribute`."""

    generation: Generation = field(repr=False)
    """The generation whose tokens are attributed."""
    sequence: Prompt
    """The prompt and the generated tokens."""
    pieces: list[str] = field(repr=False)
    """The text of each position."""
    tokens: list[int]
    """The indices of the attributed generated tokens."""
    scores: dict[str, Float[Tensor, "token pos"]] = field(repr=False)
    """The scores of each method, by its name."""
    logits: Float[Tensor, "token"] = field(repr=False)
    """The logit of each attributed token."""
    baseline_logits: Float[Tensor, "token"] = field(repr=False)
    """The logits with image embeddings replaced by their mean, and text embeddings by theirs."""
    latents: pd.DataFrame | None = field(repr=False)
    """With an SAE, the latents with the largest direct effect on each token's centered logit."""
    integration_errors: dict[int, float] = field(default_factory=dict)
    """For each token whose integrated gradients did not converge within `steps`: their sum minus
    the difference of `logits` and `baseline_logits`, in logits."""

    def table(self, token: int) -> pd.DataFrame:
        """Return the scores of one attributed token.

        Args:
            token: The token's index among the generated tokens.

        Returns:
            One row per preceding position, with its `role`, `text`, `box` and a column per method.

        Raises:
            ValueError: `token` is not in `tokens`.
        """
        row_index, sequence = self._get_row_index(token), self.sequence
        columns = {
            "role": list(map(str, sequence.roles)),
            "text": self.pieces,
            "box": sequence.boxes,
        }
        table = pd.DataFrame(
            {**columns, **{name: scores[row_index].numpy() for name, scores in self.scores.items()}}
        )
        return table[: len(sequence) - len(self.generation.token_ids) + token].rename_axis(
            "position"
        )

    def peak(self, token: int, method: str | None = None) -> Box | None:
        """Return the box of the image patch with the highest score for a token.

        Args:
            token: The token's index among the generated tokens.
            method: The method whose scores are used. By default, the first.

        Returns:
            `(left, top, right, bottom)` in pixels, or None if no position has a patch.

        Raises:
            ValueError: `token` is not in `tokens`.
        """
        scores = self.scores[method or next(iter(self.scores))][self._get_row_index(token)].tolist()
        patches = [
            (score, box) for score, box in zip(scores, self.sequence.boxes, strict=True) if box
        ]
        return max(patches)[1] if patches else None

    def _get_row_index(self, token: int) -> int:
        if token not in self.tokens:
            raise ValueError(
                f"Token {token} was not attributed. Pass tokens=[{token}] to attribute."
            )
        return self.tokens.index(token)


@torch.no_grad()
def attribute(
    model: HookedVLM,
    generation: Generation,
    methods: str | Iterable[str] = "gradient",
    *,
    tokens: int | Iterable[int] | None = None,
    sae: Any = None,
    steps: int = 65,
) -> Attribution:
    """Attribute generated tokens' logits, under the generation's residual edits and hooks.

    Args:
        model: The model that produced `generation`.
        generation: One item of the result of `generate`.
        methods: One or more of "relative_attention", "attention", "gradient" (times input),
            "integrated_gradients" and "occlusion".
        tokens: Indices among the generated tokens. By default all, or the first token of each word
            if `methods` has a gradient method, which needs a backward pass per token.
        sae: An SAE whose latents are ranked by their direct effect on each token's logit.
        steps: The maximum number of path points for integrated gradients.

    Returns:
        The score of every position, for each method and token.

    Raises:
        TypeError: `generation` is not a `Generation` with at least one generated token.
        ValueError: A method is unknown, `tokens` or `steps` is out of range, or `sae` does not
            match the model.
    """
    method_names = [methods] if isinstance(methods, str) else list(dict.fromkeys(methods))
    if not method_names or set(method_names) - set(METHODS):
        raise ValueError(f"methods must be one or more of {', '.join(METHODS)}; got {methods!r}.")
    validate_generation(generation)
    if sae is not None:
        validate_sae_dimensions(
            sae,
            model.cfg.d_model,
            validate_integer(
                "the SAE's layer", validate_sae_layer(sae), high=model.cfg.n_layers - 1
            ),
        )
    token_indices = _select_tokens(
        model, generation, tokens, words_only=not GRADIENT_METHODS.isdisjoint(method_names)
    )
    validate_integer("steps", steps, low=3)
    prompts, conditions = [model.prepare(generation)], [model.condition(generation.interventions)]
    forward_pass = ForwardPass(model, prompts, conditions, SiteObserver(model.hook_dict))
    sequence = forward_pass.spans[0].prompt
    embeds = model.backbone.embed(sequence)
    prompt_length = len(sequence) - len(generation.token_ids)
    replay = Replay(model, sequence, forward_pass, embeds, prompt_length, steps)
    logits, baseline_logits = replay.compute_logits(
        torch.stack([embeds, replay.compute_baseline()]), token_indices
    ).cpu()
    scores = {name: METHODS[name](replay, token_indices) for name in method_names}
    integration_errors = {}
    if "integrated_gradients" in scores:
        sums, differences = scores["integrated_gradients"].sum(1), logits - baseline_logits
        integration_errors = {
            index: error
            for index, error, difference in zip(
                token_indices, (sums - differences).tolist(), differences.tolist(), strict=True
            )
            if abs(error) > get_integration_tolerance(difference)
        }
    if integration_errors:
        warnings.warn(
            f"Integrated gradients did not converge within steps={steps} for tokens "
            f"{list(integration_errors)}: their sum is off by up to "
            f"{max(map(abs, integration_errors.values())):.2g} logits. Increase steps, or load "
            "the model in float32.",
            stacklevel=3,
        )
    return Attribution(
        generation,
        sequence,
        model.vocabulary.decode_incrementally(sequence.token_ids),
        token_indices,
        scores,
        logits,
        baseline_logits,
        None if sae is None else _attribute_latents(replay, sae, token_indices),
        integration_errors,
    )


def _select_tokens(
    model: HookedVLM, generation: Generation, token_indices: Any, words_only: bool
) -> list[int]:
    token_count = len(generation.token_ids)
    if token_indices is None:
        texts = model.vocabulary.decode_incrementally(generation.token_ids)
        word_starts = {
            start
            for start, text in zip(find_word_starts(texts), texts, strict=True)
            if any(map(str.isalnum, text))
        }
        token_indices = word_starts if words_only and word_starts else range(token_count)
    return sorted(validate_integers("token", token_indices, high=token_count - 1))


def _attribute_latents(replay: Replay, sae: Any, token_indices: list[int]) -> pd.DataFrame:
    model = replay.model
    layer = validate_sae_layer(sae)
    hook_names = [f"blocks.{layer}.hook_resid_post", "ln_final.hook_scale"]
    _, cache = model.run_with_cache(
        replay.sequence,
        interventions=replay.forward_pass.spans[0].condition.interventions,
        names_filter=hook_names,
        logits_to_keep=1,
    )
    states, scales = (
        cache[name][0, [replay.prompt_length + index - 1 for index in token_indices]]
        for name in hook_names
    )
    token_ids = torch.tensor(
        [replay.sequence.token_ids[replay.prompt_length + index] for index in token_indices]
    )
    logit_directions = get_centered_logit_directions(model, token_ids).to(scales) / scales
    logit_directions = logit_directions.to(sae.W_dec.device, torch.float32)
    logit_directions = logit_directions * model.backbone.compute_stream_scale(layer + 1)
    records: list[tuple[int, int, float, float]] = []
    for rows, latents, values in iter_active_latents(sae, states):
        for row in rows.unique().tolist():
            active_latents, active_values = latents[rows == row], values[rows == row]
            directions = get_latent_directions(sae, active_latents)
            effects, top_indices = (
                active_values * (directions @ logit_directions[row]).cpu()
            ).topk(min(_TOP_LATENT_COUNT, len(active_latents)))
            records += zip(
                [token_indices[row]] * len(top_indices),
                active_latents[top_indices].tolist(),
                active_values[top_indices].tolist(),
                effects.tolist(),
                strict=True,
            )
    return pd.DataFrame(records, columns=["token", "latent", "value", "logit"])
