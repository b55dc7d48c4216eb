"""Split a processor's text for one image into fixed tokens and text that joins its neighbors.

Gemma 3 surrounds an image with line breaks, which the tokenizer merges with those of the template.
The part between the outermost special tokens is the same in any prompt, so it is tokenized once.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from interp.core.tokens import Role, get_common_prefix_length


def split_expansion(
    text: str, token_ids: Sequence[int], special_tokens: Mapping[int, str]
) -> tuple[slice, tuple[str, str]]:
    """Return the slice of `token_ids` that is fixed, and the text before and after it.

    Args:
        text: What the processor replaces the image's placeholder with.
        token_ids: Its tokens, with any that the processor adds to a whole prompt.
        special_tokens: The text of each token that is never merged, by id.
    """
    tokens = {x: special_tokens[x] for x in special_tokens.keys() & token_ids}
    indices = [i for i, x in enumerate(token_ids) if x in tokens and tokens[x] in text]
    if not indices:
        return slice(None), ("", "")
    first, last = (tokens[token_ids[indices[end]]] for end in (0, -1))
    margins = text.partition(first)[0], text.rpartition(last)[2]
    return slice(indices[0], indices[-1] + 1), margins


def align_labels(
    token_ids: Sequence[int], source: Any, placeholder_id: int
) -> tuple[list[Role], list[int | None]]:
    """Return the roles and message indices of `token_ids`, a second tokenization of `source`."""
    indices = list(_iter_source_indices(token_ids, source.token_ids, placeholder_id))
    return (
        [Role.SYSTEM if index is None else source.roles[index] for index in indices],
        [None if index is None else source.message_indices[index] for index in indices],
    )


def _iter_source_indices(
    token_ids: Sequence[int], source_ids: Sequence[int], placeholder_id: int
) -> Iterator[int | None]:
    """Yield the index in `source_ids` of each of `token_ids`, which differ next to placeholders.

    A changed or inserted token gets the first unmatched index of its segment, or else the next
    one, or None in an empty segment.
    """

    def iter_segments(ids: Sequence[int]) -> Iterator[tuple[int, int]]:
        return pairwise([-1, *(i for i, x in enumerate(ids) if x == placeholder_id), len(ids)])

    for (left, right), (source_left, source_right) in zip(
        iter_segments(token_ids), iter_segments(source_ids), strict=True
    ):
        segment, source = token_ids[left + 1 : right], source_ids[source_left + 1 : source_right]
        prefix = get_common_prefix_length([segment, source])
        suffix = get_common_prefix_length([segment[prefix:][::-1], source[prefix:][::-1]])
        for offset in range(len(segment)):
            if offset >= len(segment) - suffix:
                yield source_right - (len(segment) - offset)
            else:
                yield source_left + 1 + min(offset, prefix, len(source) - 1) if source else None
        if right < len(token_ids):
            yield source_right
