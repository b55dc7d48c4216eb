"""The total effect of heads, MLPs and SAE latents on a generated token.

Attribution patching (Nanda, 2023) estimates the effect of an ablation as the change in the
activation times the metric's gradient. As in Marks et al. (arXiv 2403.19647), an SAE's latents and
its error are independent nodes, so the forward pass is unchanged, and integrated gradients move
one site at a time. Unlike there, the integral uses the midpoint rule.

A norm's output does not change with the scale of its input, so the gradient misses a component that
makes up most of the residual stream, such as the first MLP. Holding the norms' scales constant, as
Ali et al. do (arXiv 2202.07304), restores its effect.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch

from interp.attribution.alignment import align_positions, select_aligned
from interp.attribution.component_effects import ComponentEffects, build_component_table
from interp.attribution.component_groups import (
    Baseline,
    Components,
    ModuleComponents,
    SAEComponents,
    build_offset,
)
from interp.attribution.component_sites import ComponentSite, resolve_sites
from interp.attribution.token_replay import Activations, TokenMetric, TokenReplay
from interp.backbones.prompts import Prompt
from interp.core.tokens import NON_SYSTEM_ROLES, Role, normalize_roles
from interp.data.images import ImageInput, split_images
from interp.engine.requests import Generation
from interp.hooked_vlm.model import HookedVLM
from interp.latents.words import find_mention_tokens
from interp.metrics.objects import Mention
from interp.utils.validation import validate_integer

_METHODS = ("gradient", "frozen_norms", "integrated_gradients")


def attribute_components(
    model: HookedVLM,
    generation: Generation,
    token_index: int | None = None,
    *,
    mention: str | Mention | None = None,
    foil: str | int | None = None,
    components: Any = ("head", "mlp"),
    baseline: str | ImageInput = "zero",
    roles: str | Iterable[str] | None = None,
    method: str = "gradient",
    steps: int = 10,
    sort_by: Literal["magnitude", "support"] = "magnitude",
    verify_top: int = 10,
) -> ComponentEffects:
    """Estimate how ablating each head, MLP or SAE latent changes one generated token.

    The generation is replayed under its own interventions, except its `LogitEdit`s. Ablation covers
    every position up to the one that predicts the token.

    Args:
        model: The model that produced `generation`.
        generation: One item of the result of `generate`.
        token_index: The token's index in `generation.token_ids`. It may be negative.
        mention: Instead of `token_index`, a phrase of the text, a COCO class that it mentions, or a
            `Mention`. The first token of its first occurrence is explained.
        foil: An alternative token, as text or id. The metric is the token's logit minus the foil's,
            or without a foil the token's log-probability.
        components: Any of "head", "mlp", and SAEs or transcoders of the decoder's hook points.
        baseline: What ablation sets a component to: "zero"; "mean", over this input's image and
            prompt positions; or another image, for the values under that image and the same text.
        roles: The roles of the positions to ablate. By default all, but an SAE skips the system
            positions, as `Ablate` does: they hold outliers that it was not trained on.
        method: "gradient" takes one backward pass in all. So does "frozen_norms", which treats each
            norm's scale as a constant: it is better for early MLPs, and worse for early heads.
            "integrated_gradients" takes `steps` passes for each layer's heads, MLP and SAE.
        steps: The number of path points for integrated gradients.
        sort_by: The table's order. "magnitude" starts with the largest estimates of either sign,
            and "support" with the most negative, which are those that most support the token.
        verify_top: How many of the table's first rows to verify by exact ablation.

    Returns:
        The effects, with `table`, `get_position_effects` and `get_intervention`.

    Raises:
        TypeError: `generation` is not a `Generation` with at least one token.
        ValueError: Not exactly one of `token_index` and `mention` is given, the text has no such
            token or mention, `foil` is the token itself, or another argument is invalid.
    """
    estimator = Estimator.build(model, components, baseline, roles, method, steps)
    validate_integer("verify_top", verify_top)
    if sort_by not in ("magnitude", "support"):
        raise ValueError(f"sort_by must be 'magnitude' or 'support', got {sort_by!r}.")
    token_index = _resolve_token_index(model, validate_generation(generation), token_index, mention)
    foil_id = None if foil is None else model.to_single_token(foil)
    if foil_id == generation.token_ids[token_index]:
        raise ValueError(f"foil={foil!r} is the token at token_index={token_index}. Pass another.")
    replays = estimator.build_replays(model, generation)
    effects = estimator.estimate(generation, replays, token_index, foil_id)
    if sort_by == "support":
        table = effects.table.sort_values("estimated_effect", kind="stable", ignore_index=True)
        effects = replace(effects, table=table)
    if labels := effects.table.index[:verify_top].tolist():
        replay = replays[0].truncate(len(generation.token_ids) - token_index)
        effects.table.loc[labels, "exact_effect"] = replay.compute_exact_effects(
            TokenMetric(generation.token_ids[token_index], foil_id),
            list(map(effects.get_intervention, labels)),
        )
    return effects


@dataclass(frozen=True, eq=False)
class Estimator:
    """The validated arguments of `attribute_components` that do not depend on the token."""

    sites: Sequence[ComponentSite]
    baseline_kind: str
    paired_image: ImageInput
    roles: tuple[Role, ...] | None
    method: str
    steps: int

    @classmethod
    def build(
        cls, model: HookedVLM, components: Any, baseline: Any, roles: Any, method: str, steps: int
    ) -> "Estimator":
        if method not in _METHODS:
            raise ValueError(f"method must be one of {', '.join(_METHODS)}; got {method!r}.")
        if any(name.endswith("hook_sae_error") for name in model.hook_dict):
            raise ValueError(
                "model.saes(use_error_term=True) stops gradients at the SAE's error, so estimates "
                "would omit that path. Call this outside the context, with the SAE in components."
            )
        is_named = isinstance(baseline, str) and baseline in ("zero", "mean")
        if baseline is None or (isinstance(baseline, str) and baseline.isalpha() and not is_named):
            raise ValueError(f"baseline must be 'zero', 'mean' or an image; got {baseline!r}.")
        return cls(
            resolve_sites(model, components),
            baseline if is_named else "paired",
            None if is_named else baseline,
            None if roles is None else normalize_roles(roles),
            method,
            validate_integer("steps", steps, low=1),
        )

    def build_replays(self, model: HookedVLM, generation: Generation) -> list[TokenReplay]:
        """Return the generation's replay, then any with the paired image."""
        generations = [generation]
        if self.paired_image is not None:
            counts = [len(split_images(x)) for x in (self.paired_image, generation.image)]
            if counts[0] != counts[1]:
                raise ValueError(
                    f"baseline has {counts[0]} images, but the generation has {counts[1]}. Pass a "
                    "tuple with one for each, or use 'zero' or 'mean'."
                )
            generations.append(replace(generation, image=self.paired_image))
        return [TokenReplay.from_generation(model, x) for x in generations]

    @torch.inference_mode(False)
    def estimate(
        self,
        generation: Generation,
        replays: Sequence[TokenReplay],
        token_index: int,
        foil_id: int | None = None,
    ) -> ComponentEffects:
        """Return the effects on one token of `generation`, with none verified."""
        replay, *paired = (x.truncate(len(generation.token_ids) - token_index) for x in replays)
        metric, sequence = TokenMetric(generation.token_ids[token_index], foil_id), replay.prefix
        if self.roles and set(self.roles).isdisjoint(sequence.roles):
            raise ValueError(
                f"No {' or '.join(self.roles)} position precedes token {token_index}. Change roles."
            )
        names = {name for site in self.sites for name in (site.name, site.input_name)}
        value, activations, gradients = replay.compute_gradients(
            metric, names, freeze_norms=self.method == "frozen_norms"
        )
        paired_activations = _capture_aligned(paired[0], replay, activations) if paired else None
        groups: list[Components] = []
        position_effects = []
        for site in self.sites:
            group_class = ModuleComponents if site.sae is None else SAEComponents
            baseline = self._build_baseline(site, sequence)
            groups.append(group_class(site, baseline, activations, paired_activations))
            activation, gradient = activations[site.name], gradients[site.name]
            if self.method == "integrated_gradients":
                change = groups[-1].compute_site_change(activation)
                fractions = [(step + 0.5) / self.steps for step in range(self.steps)]
                edits = [build_offset(site, fraction * change) for fraction in fractions]
                gradient = replay.compute_mean_gradient(metric, site.name, edits)
            position_effects.append(groups[-1].compute_effects(activation, gradient).cpu())
        table = build_component_table(groups)
        estimates = torch.cat([x.sum(0) for x in position_effects]).double().numpy()
        table.insert(3, "estimated_effect", estimates)
        table.insert(4, "exact_effect", np.nan)
        table = table.sort_values("estimated_effect", key=lambda x: -x.abs(), kind="stable")
        vocabulary = replay.model.vocabulary
        return ComponentEffects(
            table.reset_index(drop=True),
            generation,
            token_index,
            vocabulary.decode_tokens([metric.token_id])[0],
            None if foil_id is None else vocabulary.decode_tokens([foil_id])[0],
            value,
            sequence,
            vocabulary.decode_incrementally(sequence.token_ids),
            groups,
            position_effects,
        )

    def _build_baseline(self, site: ComponentSite, sequence: Prompt) -> Baseline:
        default_roles = tuple(Role) if site.sae is None else NON_SYSTEM_ROLES
        return Baseline(self.baseline_kind, self.roles or default_roles, sequence)


def validate_generation(generation: object) -> Generation:
    """Return `generation`, or raise TypeError if it has no token to explain."""
    if not isinstance(generation, Generation) or not generation.token_ids:
        raise TypeError(
            "generation must be one item of generate's result, with at least one generated token; "
            f"got a {type(generation).__name__}."
        )
    return generation


def find_mention_starts(token_texts: Sequence[str]) -> list[tuple[Mention, int]]:
    """Return each object mention, with the index of the token that commits the text to it."""
    text, end_offsets = "".join(token_texts).lower(), list(accumulate(map(len, token_texts)))
    starts = []
    for mention, tokens in find_mention_tokens(token_texts):
        # CHAIR matches only "table" of "dining table".
        offset = text.rfind(mention.category, 0, mention.end)
        is_overlapping = 0 <= offset < mention.start < offset + len(mention.category)
        starts.append((mention, bisect_right(end_offsets, offset) if is_overlapping else tokens[0]))
    return starts


def _resolve_token_index(
    model: HookedVLM, generation: Generation, token_index: int | None, mention: str | Mention | None
) -> int:
    count = len(generation.token_ids)
    if (token_index is None) == (mention is None):
        raise ValueError(
            f"Pass either token_index or mention, got token_index={token_index} and "
            f"mention={mention!r}."
        )
    if mention is None:
        return validate_integer("token_index", token_index, -count, count - 1) % count
    token_texts = model.vocabulary.decode_incrementally(generation.token_ids)
    starts = find_mention_starts(token_texts)
    if isinstance(mention, Mention):  # Its offsets may be those of the text without whitespace.
        key = mention.category, mention.position
        indices = [index for x, index in starts if (x.category, x.position) == key]
    else:
        pattern = rf"(?<!\w){re.escape(mention.strip())}(?!\w)"
        match = mention.strip() and re.search(pattern, "".join(token_texts), re.IGNORECASE)
        end_offsets = list(accumulate(map(len, token_texts)))
        indices = [bisect_right(end_offsets, match.start())] if match else []
        indices += [index for x, index in starts if x.category == mention.strip().lower()]
    if not indices:
        raise ValueError(
            f"The text does not contain mention={mention!r}. The objects that it mentions are "
            f"{sorted({x.category for x, _ in starts})}."
        )
    return min(indices)


def _capture_aligned(paired: TokenReplay, replay: TokenReplay, values: Activations) -> Activations:
    """Return the activations of `paired` at the positions of `replay`, whose own are `values`."""
    alignment = align_positions(paired.prefix, replay.prefix)
    paired_values = paired.capture_activations(values)
    return {name: select_aligned(alignment, paired_values[name], x) for name, x in values.items()}
