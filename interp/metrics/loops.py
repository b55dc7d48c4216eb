"""Detect repetition loops, which lower CHAIR without improving a caption."""

from collections.abc import Sequence

_NGRAM_SIZE = 4
_SUFFIX_LENGTH = 16
_CONSECUTIVE_REPEAT_COUNT = 8
_MAX_WORD_LENGTH = 50


def is_looping(words: Sequence[str]) -> bool:
    """Return whether a caption's words and punctuation marks contain a repetition loop.

    That is the case if at least half of its 4-grams are duplicates, its last 16 words occur three
    times, a word occurs eight times consecutively, or a word exceeds 50 characters. All numbers
    count as one word, so that an incrementing counter does not hide a loop.
    """
    if max(map(len, words), default=0) > _MAX_WORD_LENGTH:
        return True
    word_pairs = zip(words, words[_CONSECUTIVE_REPEAT_COUNT - 1 :], strict=False)
    candidate_indices = (
        index for index, (word, other) in enumerate(word_pairs) if word == other and word.isalpha()
    )
    if any(
        len(set(words[index : index + _CONSECUTIVE_REPEAT_COUNT])) == 1
        for index in candidate_indices
    ):
        return True
    words = ["0" if word.isdigit() else word for word in words]
    ngrams = list(zip(*(words[offset:] for offset in range(_NGRAM_SIZE)), strict=False))
    if not ngrams:
        return False
    if 2 * len(set(ngrams)) <= len(ngrams):
        return True
    suffix = words[-_SUFFIX_LENGTH:]
    start_indices = (start for start, word in enumerate(words) if word == suffix[0])
    return sum(words[start : start + _SUFFIX_LENGTH] == suffix for start in start_indices) >= 3
