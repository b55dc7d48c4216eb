"""Measure how well an SAE reconstructs its hook point, or a transcoder predicts its output."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.core.hook_sites import RecordKey, get_recorded_name, is_decoder_site
from interp.core.sae_encoding import (
    decode_flat,
    encode_flat,
    get_sae_output_name,
    is_transcoder,
    iter_sae_chunks,
    validate_sae_model,
)
from interp.core.tokens import CAPTION_PROMPT, Role, normalize_roles
from interp.data.arguments import ExampleInputs
from interp.data.sources import is_table
from interp.engine.requests import Generation
from interp.hooked_vlm.arguments import Prompts
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.condition import Condition
from interp.interventions.latents import Splice
from interp.interventions.scale import Scale
from interp.interventions.token_selector import TokenSelector
from interp.latents.store import get_token_states, store_activations
from interp.runs.options import DecodingRunKwargs

DEFAULT_ROLES = (Role.IMAGE, Role.GENERATED)


@dataclass
class _ReconstructionStats:
    token_count: int = 0
    active_count: int = 0
    squared_error: float = 0.0
    square_sum: float = 0.0
    sums: Any = 0.0
    is_alive: Any = field(default_factory=lambda: torch.tensor(False))

    def add(self, states: Tensor, latent_values: Tensor, reconstruction: Tensor) -> None:
        self.token_count += len(states)
        self.active_count += int(latent_values.count_nonzero())
        self.squared_error += float((reconstruction - states).double().square().sum())
        self.square_sum += float(states.double().square().sum())
        self.sums = self.sums + states.double().sum(0)
        self.is_alive = self.is_alive | latent_values.any(0).cpu()

    def compute_metrics(self) -> dict[str, float]:
        variance = self.square_sum - float(self.sums.square().sum()) / self.token_count
        return {
            "tokens": self.token_count,
            "explained_variance": 100 * (1 - self.squared_error / variance)
            if variance > 0
            else np.nan,
            "l0": self.active_count / self.token_count,
            "dead": 100 * float((~self.is_alive).double().mean()),
        }


@torch.no_grad()
def evaluate_sae(
    model: HookedVLM,
    sae: Any,
    generations: Iterable[Generation] | ExampleInputs,
    roles: str | Iterable[str] | None = None,
    prompt: Prompts = CAPTION_PROMPT,
    **options: Unpack[DecodingRunKwargs],
) -> pd.DataFrame:
    """Measure an SAE's reconstruction quality and sparsity.

    Args:
        model: The model that produced `generations`.
        sae: An SAE of any hook point, or a transcoder, whose output is compared with its target.
        generations: Generations that recorded the SAE's input, such as an `ActivationStore`; or
            images or examples, for which texts are generated first.
        roles: The roles to evaluate. By default, those that were recorded, or for images and
            examples, the image and generated positions.
        prompt: The prompt of each image or example that has none.
        **options: The fields of `interp.RunOptions`, for images and examples.

    Returns:
        One row per role and one for "all", with the columns `tokens`, `explained_variance`, `l0`
        and `dead` (the percentage of latents that never fire). The "all" row also has
        `loss_recovered`: 100 if splicing in the SAE leaves the loss on the generated tokens
        unchanged, and 0 if the loss equals that of zero ablation. `explained_variance` is also a
        percentage.

    Raises:
        ValueError: `sae` does not match the model, there are no activations to evaluate, or
            `prompt` or `options` is passed with generations.
    """
    layer = validate_sae_model(sae, model)
    Condition(Splice(sae), model.backbone, model.hook_names)  # Fails before any generation.
    requested_roles = None if roles is None else normalize_roles(roles)
    stats_by_role: dict[str, _ReconstructionStats] = {}
    overall_stats, losses = _ReconstructionStats(), np.zeros(3)
    for generation in _iter_recorded_generations(
        model, generations, layer, requested_roles or DEFAULT_ROLES, prompt, options
    ):
        selected_roles = requested_roles or generation.recorded_roles
        targets = _record_targets(model, sae, generation) if is_transcoder(sae) else generation
        target_key = get_sae_output_name(sae) if is_transcoder(sae) else layer
        for role in selected_roles:
            chunks = zip(
                iter_sae_chunks(sae, get_token_states(generation, layer, [role])[1]),
                iter_sae_chunks(sae, get_token_states(targets, target_key, [role])[1]),
                strict=True,
            )
            for inputs, expected in chunks:
                if len(inputs):
                    latents = encode_flat(sae, inputs)
                    outputs = decode_flat(sae, latents, inputs)
                    for stats in (
                        stats_by_role.setdefault(str(role), _ReconstructionStats()),
                        overall_stats,
                    ):
                        stats.add(expected, latents, outputs)
        site_roles = set(generation.roles) if is_decoder_site(str(layer)) else {Role.IMAGE}
        if generation.token_ids and not site_roles.isdisjoint(selected_roles):
            losses += _compute_losses(model, sae, generation, selected_roles)
    if not overall_stats.token_count:
        raise ValueError(
            "generations has no activations at the selected roles. Pass generations made with "
            f"record={layer!r}."
        )
    clean, spliced, zeroed = losses
    rows = {
        name: stats.compute_metrics()
        for name, stats in {**stats_by_role, "all": overall_stats}.items()
    }
    rows["all"]["loss_recovered"] = (
        100 * (zeroed - spliced) / (zeroed - clean) if zeroed > clean else np.nan
    )
    return pd.DataFrame.from_dict(rows, orient="index")


def _iter_recorded_generations(
    model: HookedVLM,
    inputs: Any,
    layer: RecordKey,
    roles: tuple[Role, ...],
    prompt: Prompts,
    options: DecodingRunKwargs,
) -> Iterable[Generation]:
    """Return `inputs` if they are generations, and otherwise generate from them."""
    if isinstance(inputs, Iterable) and not (isinstance(inputs, str) or is_table(inputs)):
        first_items = list(islice(iterator := iter(inputs), 1))
        inputs = chain(first_items, iterator)
        is_generated = all(isinstance(item, Generation) for item in first_items)
        if is_generated and (options or prompt != CAPTION_PROMPT):
            raise ValueError(
                "The texts of generations exist already. Omit prompt and the options; got "
                f"prompt={prompt!r} and options {list(options)}."
            )
        if is_generated:
            return inputs
    hook = get_recorded_name(layer)
    return store_activations(model, inputs, hook=hook, roles=roles, prompt=prompt, **options)


def _record_targets(model: HookedVLM, transcoder: Any, generation: Generation) -> Generation:
    return model.capture(generation, get_sae_output_name(transcoder), progress=False)[0]


def _compute_losses(
    model: HookedVLM, sae: Any, generation: Generation, roles: tuple[Role, ...]
) -> list[float]:
    """Return the summed loss of the generated tokens: unedited, spliced and zero-ablated."""
    tokens = TokenSelector(roles=Role.IMAGE)
    if is_decoder_site(get_sae_output_name(sae)):
        tokens = TokenSelector(roles=roles, positions=range(1, len(generation.roles)))
    splice = Splice(sae, tokens=tokens)
    ablation = Scale(0.0, hook=splice.hook, layer=splice.layer, tokens=tokens)
    conditions = [[*generation.interventions, *edits] for edits in ([], [splice], [ablation])]
    outputs = model.score_continuations([generation] * 3, interventions=conditions, progress=False)
    return [-sum(output.logprobs or ()) for output in outputs]
