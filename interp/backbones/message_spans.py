"""Locate each message's text in the output of a chat template.

The template is also applied to a copy of the conversation whose texts are numbered markers. That
output, the skeleton, separates the template's own text from the messages'.
"""

import re
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from interp.backbones.chat import Conversation

MARKER = "\ue000{}\ue001"
"""Private-use characters, which no template contains or changes."""
_MARKER_PATTERN = re.compile(MARKER.format(r"(\d+)"))


class TextSpan(NamedTuple):
    """The characters from `start` up to `stop`, which hold a text part of a message."""

    message_index: int
    start: int
    stop: int


def replace_texts_with_markers(conversation: Conversation) -> Conversation:
    """Return the conversation with its i-th text part replaced by marker i."""
    indices = count()
    return Conversation(
        tuple(
            (role, tuple(None if x is None else MARKER.format(next(indices)) for x in parts))
            for role, parts in conversation.turns
        )
    )


def iter_text_spans(conversation: Conversation, skeleton: str, text: str) -> Iterator[TextSpan]:
    """Yield the spans of the conversation's text parts in `text`, in order of position.

    Raises:
        ValueError: The template omits a part.
    """
    parts = [
        (index, part)
        for index, (_, turn_parts) in enumerate(conversation.turns)
        for part in turn_parts
        if part is not None
    ]
    pieces = _MARKER_PATTERN.split(skeleton)
    part_indices = list(map(int, pieces[1::2]))
    if missing_indices := set(range(len(parts))).difference(part_indices):
        index, part = parts[min(missing_indices)]
        raise ValueError(
            f"This model's chat template omits the text {part!r:.100} of message {index}, whose "
            f"role is {conversation.turns[index][0]!r}. Move it into the user's text."
        )
    offset = 0
    for literal, part_index in zip(pieces[::2], part_indices, strict=False):
        index, part = parts[part_index]
        offset += len(literal) if text.startswith(literal, offset) else 0
        # A template may strip a text, or rewrite it, as by removing an assistant's reasoning.
        part = part if text.startswith(part, offset) else part.strip()
        if (start := text.find(part, offset)) >= 0:
            offset = start + len(part)
            yield TextSpan(index, start, offset)
