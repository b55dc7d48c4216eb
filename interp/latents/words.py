"""Map words and CHAIR's mentions to the indices of tokens, without tokenizing the text again."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from interp.metrics.objects import Mention, find_mentions

# Scripts from U+2E80 upward, such as Chinese, do not separate words, so each token is a word.
_WORD_PATTERN = re.compile(r"[^\W\u2e80-\U0010ffff]+")


def find_word_starts(token_texts: Sequence[str]) -> list[int]:
    """Return, for each token, the index of the first token of its word."""
    starts: list[int] = []
    last_character = ""
    for index, text in enumerate(token_texts):
        pair = last_character + text[:1]
        is_incomplete_character = index > 0 and not token_texts[index - 1]
        is_inside_word = len(pair) == 2 and _WORD_PATTERN.fullmatch(pair)
        starts.append(starts[-1] if is_incomplete_character or is_inside_word else index)
        last_character = text[-1:]
    return starts


def find_mention_tokens(token_texts: Sequence[str]) -> Iterator[tuple[Mention, range]]:
    """Yield each mention in the concatenated `token_texts`, with the indices of its tokens."""
    end_offsets = list(accumulate(map(len, token_texts)))
    for mention in find_mentions("".join(token_texts)):
        yield (
            mention,
            range(
                bisect_right(end_offsets, mention.start), bisect_left(end_offsets, mention.end) + 1
            ),
        )
