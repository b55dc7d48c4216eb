"""Metrics that compare a generation with a reference answer."""

import math
import numbers
import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from interp.metrics.base import (
    BaseMetric,
    Fractions,
    Score,
    define_percentage,
    is_missing,
    read_metadata,
)

REASONING_START, REASONING_END = "<think>", "</think>"

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
_DIGITS_BY_WORD = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
_DIGITS_BY_WORD["none"] = "0"
_ARTICLES = frozenset({"a", "an", "the"})
_IGNORED_MARKS = re.compile(r"['\u2019]|(?<=\d),(?=\d{3}\b)|(?<=\b[^\W\d])\.(?=[^\W\d]\b)")
_SEPARATORS = re.compile(
    r"""[^\w\s.%$:+#\u0300-\u0dff-] | _     # Combining marks, up to Sinhala, are part of a word.
    | \.(?!\d) | :(?!\d)                  # These stay in a decimal number or a time,
    | (?<=\w)- | -(?!\d)                  # and this as a sign.
    """,
    re.VERBOSE,
)
_FULL_CREDIT_COUNT = 3


def strip_reasoning(text: str) -> str:
    """Return the text after a <think> block. The prompt may have opened the block."""
    return text.rpartition(REASONING_END)[2].partition(REASONING_START)[0]


@lru_cache(maxsize=1 << 14)
def normalize_answer(text: str) -> str:
    """Drop reasoning, case, punctuation and articles, and write "zero" to "ten" as digits."""
    text = unicodedata.normalize("NFKC", strip_reasoning(text)).casefold()
    words = _SEPARATORS.sub(" ", _IGNORED_MARKS.sub("", text)).split()
    # An answer such as the choice "A" or the operator "+" would otherwise be empty.
    words = [word for word in words if word not in _ARTICLES] or words or text.split()
    return " ".join(_DIGITS_BY_WORD.get(word, word) for word in words)


class AnswerMetric(BaseMetric):
    """A metric whose reference is one answer, or a list of them, in the example's metadata."""

    def __init__(self, key: str = "answer") -> None:
        self.key = key

    def read_reference(self, example: Any) -> list[str]:
        value = read_metadata(example, self.key)
        is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        if not (answers := list(map(self._format_answer, value if is_list else [value]))):
            raise ValueError(f"metadata[{self.key!r}] is an empty list")
        return answers

    def _format_answer(self, value: Any) -> str:
        if isinstance(value, Mapping):  # The records of VQA's annotation files.
            value = value.get("answer", value)
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if is_missing(value) or not isinstance(value, str | numbers.Real):
            raise ValueError(f"metadata[{self.key!r}] must have text or numbers, got {value!r:.80}")
        # pandas converts integers to floats in a column that has a missing value.
        return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


class ExactMatch(AnswerMetric):
    """The percentage of generations that equal a reference answer.

    Args:
        key: The metadata key of the answer, or of a list of accepted answers.
        normalize: Whether to ignore a <think> block, letter case, punctuation and articles, and to
            read "zero" to "ten" as digits. Otherwise only surrounding whitespace is ignored.
    """

    name = "exact_match"

    def __init__(self, key: str = "answer", *, normalize: bool = True) -> None:
        super().__init__(key)
        self.normalize = normalize
        description = "Answers that equal a reference answer"
        description += ", ignoring case, punctuation and articles." if normalize else "."
        self.scores = {self.name: define_percentage("Exact match", description)}

    def compute_fractions(self, generation: Any, example: Any) -> Fractions:
        normalize = normalize_answer if self.normalize else str.strip
        is_match = normalize(generation.text) in map(normalize, self.read_reference(example))
        return [(100 * is_match, 1)]


class VQAAccuracy(AnswerMetric):
    """VQA's accuracy (Antol et al., arXiv 1505.00468), as a percentage.

    An answer gets a third of the credit for each annotator who gave it, up to full credit, averaged
    over the ways to leave one annotator out. The formula is the official one. The normalization is
    `ExactMatch`'s, which approximates the official script's on punctuation and contractions.

    Args:
        key: The metadata key of the annotators' answers, as strings or as records with an "answer".
    """

    name = "vqa_accuracy"

    def __init__(self, key: str = "answers") -> None:
        super().__init__(key)
        description = "Agreement with the annotators: full credit if three others gave the answer."
        self.scores = {self.name: define_percentage("VQA accuracy", description)}

    def read_reference(self, example: Any) -> list[str]:
        if len(answers := super().read_reference(example)) <= _FULL_CREDIT_COUNT:
            raise ValueError(
                f"metadata[{self.key!r}] needs the answers of at least {_FULL_CREDIT_COUNT + 1} "
                "annotators. For fewer, use ExactMatch"
            )
        return answers

    def compute_fractions(self, generation: Any, example: Any) -> Fractions:
        answer = normalize_answer(generation.text)
        matches = [normalize_answer(other) == answer for other in self.read_reference(example)]
        match_count = sum(matches)
        credits = [min(1, (match_count - left_out) / _FULL_CREDIT_COUNT) for left_out in matches]
        return [(100 * sum(credits) / len(credits), 1)]


class AnswerLogProb(AnswerMetric):
    """The log-probability of the reference answer as the model's reply, in nats.

    It is the sum over the answer's tokens, without an end token. It takes one forward pass per
    example and condition, and if it is the only metric, nothing is generated.

    Args:
        key: The metadata key of the answer, spelled as the model would write it.
    """

    name = "answer_logprob"

    def __init__(self, key: str = "answer") -> None:
        super().__init__(key)
        description = "The log-probability of the reference answer, summed over its tokens."
        self.scores = {self.name: Score("Answer log-probability", description, unit="nats")}

    def read_reference(self, example: Any) -> list[str]:
        if len(answers := super().read_reference(example)) > 1:
            raise ValueError(f"metadata[{self.key!r}] must be one answer, not a list of several")
        return answers

    def compute_fractions(self, generation: Any, example: Any) -> Fractions:
        if not math.isfinite(total := sum(generation.logprobs)):
            raise ValueError(
                f"the answer's log-probability is {total}, so a mean is undefined. Remove the edit "
                "that excludes its tokens"
            )
        return [(total, 1)]
