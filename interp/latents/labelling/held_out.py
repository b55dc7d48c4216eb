"""Select, for each latent, held-out examples on which it fires and on which it does not."""

import heapq
import random
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from interp.backbones.prompts import Box
from interp.core.sae_encoding import compute_latent_values, get_sae_input_key
from interp.core.tokens import Role
from interp.engine.requests import Generation
from interp.latents.examples import TOKENS_AFTER, TOKENS_BEFORE
from interp.latents.index import LatentIndex
from interp.latents.labelling.evidence import Evidence, Excerpt, build_excerpt, resolve_image_keys
from interp.latents.store import get_position_boxes, get_token_states

ACTIVE_FRACTION = 0.25
"""An example is positive if its value exceeds this fraction of the highest held-out value."""


class HeldOutExample(NamedTuple):
    """An image with its peak over patches, or an excerpt with the value at its marked token."""

    value: float
    image: Any
    excerpt: Excerpt | None = None
    active_boxes: tuple[Box, ...] = ()


class DetectionSet(NamedTuple):
    """One latent's held-out examples. An image gives at most one positive and one negative."""

    positives: list[HeldOutExample]
    negatives: list[HeldOutExample]


def collect_detection_sets(
    index: LatentIndex,
    evidence: Mapping[int, Evidence],
    generations: Iterable[tuple[int, Generation]],
    example_count: int,
    seed: int,
) -> dict[int, DetectionSet]:
    """Return each latent's `example_count` highest and lowest examples, in one pass.

    An image or an excerpt that is part of a latent's evidence is excluded for that latent.
    """
    key, latents = get_sae_input_key(index.sae), list(evidence)
    highest: dict[int, list[tuple[float, float, HeldOutExample]]] = {x: [] for x in latents}
    lowest: dict[int, list[tuple[float, float, HeldOutExample]]] = {x: [] for x in latents}
    for generation_index, generation in generations:
        reader = _GenerationReader(index, generation, key, latents)
        image_keys = resolve_image_keys(generation.image)
        for column, (latent, item) in enumerate(evidence.items()):
            if image_keys in item.shown_images:
                continue
            # The seed makes the result independent of the order in which generations finish.
            rng = random.Random(f"{seed} {latent} {generation_index}")
            examples = (
                reader.read_image(column) if item.is_visual else reader.read_excerpts(column, rng)
            )
            for example in (x for x in examples if x.excerpt not in item.excerpts):
                for heap, sign in ((highest[latent], 1), (lowest[latent], -1)):
                    push = heapq.heappush if len(heap) < example_count else heapq.heappushpop
                    push(heap, (sign * example.value, rng.random(), example))
    return {latent: _split_by_threshold(highest[latent], lowest[latent]) for latent in latents}


def _split_by_threshold(highest: list[Any], lowest: list[Any]) -> DetectionSet:
    threshold = ACTIVE_FRACTION * max((x.value for *_, x in highest), default=0)
    return DetectionSet(
        [example for *_, example in sorted(highest, reverse=True) if example.value > threshold],
        [example for *_, example in sorted(lowest, reverse=True) if example.value <= threshold],
    )


class _GenerationReader:
    """The values of `latents` on one generation's patches and text tokens."""

    def __init__(
        self, index: LatentIndex, generation: Generation, key: int | str, latents: list[int]
    ) -> None:
        def compute_values(*roles: Role) -> tuple[list[int], Float[np.ndarray, "latent pos"]]:
            recorded_roles = [role for role in roles if role in generation.recorded_roles]
            positions, states = get_token_states(generation, key, recorded_roles)
            values = compute_latent_values(index.sae, states, latents).detach()
            return positions, values.clamp(min=0).T.cpu().numpy()

        self._image, self._vocabulary = generation.image, index.model.vocabulary
        self._token_ids, self._roles = (
            [*generation.prompt_ids, *generation.token_ids],
            generation.roles,
        )
        patch_positions, self._patch_values = compute_values(Role.IMAGE)
        boxes = get_position_boxes(generation, key)
        self._boxes = [boxes[position] for position in patch_positions]
        self._text_positions, self._text_values = compute_values(Role.PROMPT, Role.GENERATED)

    def read_image(self, column: int) -> list[HeldOutExample]:
        """Return the image, with the boxes of the patches on which the latent fires."""
        if not len(values := self._patch_values[column]):
            return []
        boxes = (self._boxes[row] for row in np.flatnonzero(values))
        return [HeldOutExample(float(values.max()), self._image, None, tuple(filter(None, boxes)))]

    def read_excerpts(self, column: int, rng: random.Random) -> list[HeldOutExample]:
        """Return the excerpts at the highest token, and at a random one of the lowest."""
        if not len(values := self._text_values[column]):
            return []
        rows = [int(rng.choice(np.flatnonzero(values == values.min()).tolist()))]
        rows += [int(values.argmax())] * bool(values.max() > values.min())
        return [
            HeldOutExample(float(values[row]), self._image, self._build_excerpt(row))
            for row in rows
        ]

    def _build_excerpt(self, row: int) -> Excerpt:
        position = self._text_positions[row]
        start, stop = max(0, position - TOKENS_BEFORE), position + 1 + TOKENS_AFTER
        texts = [
            "" if role is Role.IMAGE else self._vocabulary.decode_tokens([token_id])[0]
            for token_id, role in zip(
                self._token_ids[start:stop], self._roles[start:stop], strict=True
            )
        ]
        offset = position - start
        return build_excerpt("".join(texts[:offset]), texts[offset], "".join(texts[offset + 1 :]))
