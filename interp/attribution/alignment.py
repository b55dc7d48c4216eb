"""Match the positions of two sequences that may differ in length."""

from collections import defaultdict

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backbones.prompts import Prompt
from interp.core.tokens import get_common_prefix_length


def align_positions(source: Prompt, target: Prompt) -> dict[int, int]:
    """Map each position of `target` that has a counterpart to that position of `source`.

    Positions match only within a role, and within an image. Text matches from the start while the
    tokens are equal, and from the end after that. If two images differ in their number of patches,
    a patch matches the one whose box is nearest, relative to the image's size.
    """
    alignment: dict[int, int] = {}
    source_groups = _group_positions(source)
    for key, target_positions in _group_positions(target).items():
        if not (source_positions := source_groups.get(key)):
            continue
        pairs = (source, source_positions), (target, target_positions)
        if key[-1] and len(source_positions) != len(target_positions):
            source_boxes, target_boxes = (_get_relative_boxes(*pair) for pair in pairs)
            nearest = torch.cdist(target_boxes, source_boxes, p=1).argmin(1).tolist()
            alignment.update(
                zip(target_positions, (source_positions[x] for x in nearest), strict=True)
            )
            continue
        count = get_common_prefix_length(
            [[x.token_ids[i] for i in indices] for x, indices in pairs]
        )
        alignment.update(zip(target_positions[:count], source_positions[:count], strict=True))
        alignment.update(
            zip(target_positions[count:][::-1], source_positions[count:][::-1], strict=False)
        )
    return dict(sorted(alignment.items()))


def select_aligned(
    alignment: dict[int, int],
    source: Float[Tensor, "source_pos ..."],
    target: Float[Tensor, "target_pos ..."],
) -> Float[Tensor, "target_pos ..."]:
    """Return `target` with the activation of `source` at each aligned position."""
    aligned = target.clone()
    aligned[list(alignment)] = source[list(alignment.values())].to(target)
    return aligned


def _group_positions(sequence: Prompt) -> dict[tuple[object, ...], list[int]]:
    """Group the positions by role, image index and whether they have a box."""
    groups: dict[tuple[object, ...], list[int]] = defaultdict(list)
    columns = sequence.roles, sequence.image_numbers, map(bool, sequence.boxes)
    for position, key in enumerate(zip(*columns, strict=True)):
        groups[key].append(position)
    return dict(groups)


def _get_relative_boxes(sequence: Prompt, positions: list[int]) -> Float[Tensor, "patch 4"]:
    boxes, image_index = sequence.boxes, sequence.image_numbers[positions[0]]
    assert image_index is not None
    size = torch.tensor(sequence.images[image_index].size).repeat(2)
    return torch.tensor([boxes[position] for position in positions]) / size
