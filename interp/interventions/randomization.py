"""Move edits to random directions or units, as controls."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backbones.base import Backbone
from interp.backbones.prompts import Prompt
from interp.core.hook_sites import get_site_name
from interp.interventions.base import Intervention
from interp.interventions.calibrated import CalibratedIntervention
from interp.utils.storage import hash_values

Vector = Float[Tensor, "width"]


def randomize_edits(
    backbone: Backbone, seed: int, edits: Sequence[Intervention], prompt: Prompt | None = None
) -> tuple[Intervention, ...]:
    """Return each edit on random directions, or if it has none, on units that no edit selects.

    A random direction is seeded by the one that it replaces, so it is the same at every layer and
    strength. Directions that were measured on `prompt` vary by rounding between runs, so those are
    seeded by `prompt` and by their order instead.
    """
    direction_indices: dict[bytes, int] = {}
    selected_units: dict[tuple[object, int], set[int]] = defaultdict(set)

    def sample_direction(name: str, original: Vector) -> Vector:
        content = original.float().cpu().numpy().tobytes()
        key: tuple[object, ...] = (content,)
        if prompt is not None:
            index = direction_indices.setdefault(content, len(direction_indices))
            key = [image.digest for image in prompt.images], prompt.token_ids, index
        generator = torch.Generator().manual_seed(int(hash_values(seed, *key)[:15], 16))
        return match_norm(original, torch.randn(len(original), generator=generator))

    def get_unit_count(layer: object, hook: str) -> int:
        """Return the fewest units in any edited block. Gemma 4's blocks differ in KV heads."""
        indices = (layer,) if isinstance(layer, int) else layer
        if not isinstance(indices, tuple):
            indices = tuple(range(backbone.config.num_hidden_layers))
        sites = (backbone.hook_sites.get(get_site_name(hook, index)) for index in indices)
        first_site = backbone.hook_sites[get_site_name(hook, 0)]  # Validation rejects a bad layer.
        return min((site or first_site).shape[0] for site in sites)

    def collect_units(layer: object, units: Sequence[int], unit_count: int) -> Sequence[int]:
        selected_units[layer, unit_count].update(units)
        return units

    def sample_units(layer: object, units: Sequence[int], unit_count: int) -> Sequence[int]:
        mapping = _map_to_other_units(seed, sorted(selected_units[layer, unit_count]), unit_count)
        return [mapping[unit] for unit in units]

    layers = [getattr(edit, "layer", None) for edit in edits]
    for edit, layer in zip(edits, layers, strict=True):
        edit.replace_units(partial(collect_units, layer), partial(get_unit_count, layer))
    redirected = [
        replace(edit, control_seed=seed)
        if isinstance(edit, CalibratedIntervention)
        else edit.replace_directions(sample_direction)
        for edit in edits
    ]
    return tuple(
        replacement
        if replacement != original
        else original.replace_units(partial(sample_units, layer), partial(get_unit_count, layer))
        for original, replacement, layer in zip(edits, redirected, layers, strict=True)
    )


def _map_to_other_units(seed: int, units: list[int], unit_count: int) -> dict[int, int]:
    """The draw is seeded by `units`, so it is the same at every layer and strength."""
    others = sorted(set(range(unit_count)) - set(units))
    if len(others) < len(units):
        raise ValueError(
            f"A control for {len(units)} of {unit_count} units needs as many others, but there are "
            f"{len(others)}. Select at most half of them, or pass controls=False."
        )
    sampled = random.Random(hash_values(seed, units)).sample(others, len(units))
    return dict(zip(units, sampled, strict=True))


def match_norm(original: Vector, replacement: Vector) -> Vector:
    """Return `replacement` with the norm, dtype and device of `original`."""
    replacement = replacement.to(original)
    return replacement * (original.norm() / replacement.norm())
