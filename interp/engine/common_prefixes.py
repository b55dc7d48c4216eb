"""Find the leading positions at which prompts have the same inputs."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate

import numpy as np

from interp.backbones.prompts import Prompt
from interp.core.tokens import Role, get_common_prefix_length
from interp.engine.sequence import EngineSequence
from interp.utils.grouping import group_by

MIN_SHARED_LENGTH = 32
"""A shorter range is not worth an extra decoder call, or a copy of its KV block."""


def get_shared_length(prompts: Sequence[Prompt]) -> int:
    """Return the number of leading positions that have the same tokens, roles and images."""
    # Each prompt keeps its last position, whose logits it needs.
    length = get_common_prefix_length([prompt.token_ids[:-1] for prompt in prompts])
    length = get_common_prefix_length([prompt.roles[:length] for prompt in prompts])
    image_count = get_common_prefix_length([prompt.images for prompt in prompts])
    if image_count < len(prompts[0].images):
        length = min(length, get_image_start(prompts[0], image_count))
    return min(prompt.clip_prefix_length(length) for prompt in prompts)


def get_image_start(prompt: Prompt, image_index: int) -> int:
    """Return the first image position from image `image_index` on, or else the prompt's length."""
    feature_count = sum(len(image.boxes) for image in prompt.images[:image_index])
    positions = np.flatnonzero(prompt.get_role_codes(0, len(prompt)) == Role.IMAGE.code)
    return int(positions[feature_count]) if feature_count < len(positions) else len(prompt)


def get_range_key(prompt: Prompt, start: int) -> Hashable:
    """Return `MIN_SHARED_LENGTH` token ids from `start`, and the images that begin by their end."""
    stop = start + MIN_SHARED_LENGTH
    feature_count = prompt.roles[:stop].count(Role.IMAGE)
    offsets = accumulate((len(image.boxes) for image in prompt.images), initial=0)
    images = (
        x for x, offset in zip(prompt.images, offsets, strict=False) if offset < feature_count
    )
    return prompt.token_ids[start:stop], *images


def group_by_next_tokens(
    sequences: Iterable[EngineSequence], start: int
) -> list[list[EngineSequence]]:
    """Group the sequences whose prompts have the same `get_range_key`."""
    prompt_groups = group_by(sequences, lambda sequence: sequence.prompt)
    groups = group_by(prompt_groups, lambda group: get_range_key(group[0].prompt, start))
    return [[sequence for part in parts for sequence in part] for parts in groups]
