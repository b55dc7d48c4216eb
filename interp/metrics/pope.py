"""POPE (Li et al., arXiv 2305.10355): yes-or-no questions about objects, with yes as positive.

The authors' rule reads an answer as no if the text before its first period contains the word "no"
or "not", and as yes otherwise. Their script splits on single spaces and is case-sensitive, so it
reads "NO" and "**No**" as yes. This module normalizes the answer first, and scores an empty
answer as incorrect.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from interp.metrics.answers import strip_reasoning
from interp.metrics.base import BaseMetric, Fractions, define_percentage, read_metadata

POPE_SCORES = {
    "accuracy": define_percentage("Accuracy", "Questions that are answered correctly."),
    "precision": define_percentage("Precision", 'Answers of "yes" that are correct.'),
    "recall": define_percentage("Recall", 'Present objects for which the answer is "yes".'),
    "f1": define_percentage("F1", "The harmonic mean of precision and recall."),
    "yes_ratio": define_percentage("Yes ratio", 'Answers that are "yes".', None),
}
RATE_NAMES = tuple(POPE_SCORES)

_LABELS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}
# A special token such as </s> or <|im_end|>, or an HTML tag.
_MARKUP = re.compile(r"<(?!yes>|no>)[^<>\s]+>")
# Compounds are one word, as in the authors' script: "no-parking" and "yes/no" are not negations.
_WORD = re.compile(r"[^\W_]+(?:[-/][^\W_]+)*")
_NEGATIONS = frozenset({"no", "not"})


class PopeMetric(BaseMetric):
    """POPE's accuracy, precision, recall, F1 and yes ratio, as percentages, on any yes-or-no task.

    Args:
        key: The metadata key of the correct answer: yes or no, true or false, or 1 or 0.
    """

    name = "pope"
    scores = POPE_SCORES

    def __init__(self, key: str = "label") -> None:
        self.key = key

    def read_reference(self, example: Any) -> bool:
        return read_label(example, self.key)

    def compute_fractions(self, generation: Any, example: Any) -> Fractions:
        return score_answer(self.read_reference(example), generation.text)


def read_label(example: Any, key: str) -> bool:
    """Return whether `example.metadata[key]` is yes, or raise ValueError if it is not a label."""
    if (label := convert_label(value := read_metadata(example, key))) is None:
        raise ValueError(f"metadata[{key!r}] must be yes or no, got {value!r:.80}")
    return label


def convert_label(value: object) -> bool | None:
    """Return True for yes, true or 1, False for no, false or 0, and otherwise None."""
    return _LABELS.get(str(value).strip().lower().removesuffix(".0"))


@lru_cache(maxsize=1 << 14)
def score_answer(present: bool, answer: str) -> tuple[tuple[float, float], ...]:
    """Return one answer's numerator and denominator for each of `POPE_SCORES`."""
    return tuple(_compute_rate_fractions(_count_outcomes([present], [answer])).values())


def parse_answer(answer: str, *, normalize: bool = True) -> bool | None:
    """Return True for yes, False for no, and None if the normalized first sentence is empty."""
    if not normalize:
        return {"No", *_NEGATIONS}.isdisjoint(answer.split(".")[0].replace(",", "").split(" "))
    words = _tokenize_first_sentence(answer)
    return _NEGATIONS.isdisjoint(words) if words else None


def is_unparsed(answer: str) -> bool:
    """Return whether the first sentence of `answer` contains none of "yes", "no" and "not"."""
    return {"yes", *_NEGATIONS}.isdisjoint(_tokenize_first_sentence(answer))


def pope(
    labels: Sequence[bool], answers: Sequence[str], *, normalize: bool = True
) -> dict[str, float]:
    """Score answers against whether each object is present.

    An empty answer is a false negative if the object is present and a false positive otherwise.
    It does not count towards `yes_ratio`.

    Args:
        labels: For each question, whether the object is present.
        answers: For each question, the model's output.
        normalize: False parses answers exactly as the authors' script does.

    Returns:
        `accuracy`, `precision`, `recall`, `f1` and `yes_ratio` as percentages (NaN if undefined),
        and the counts `unparsed`, `tp`, `fp`, `tn`, `fn` and `n`.

    Raises:
        ValueError: A label is not a bool, or the sequences are empty or differ in length.
    """
    if invalid_labels := [label for label in labels if label not in (True, False)]:
        raise ValueError(
            f"labels must be True or False, for present or not; got {invalid_labels[0]!r}."
        )
    if not len(labels) or len(labels) != len(answers):
        raise ValueError(
            f"Got {len(answers)} answers for {len(labels)} labels. Pass one answer per label."
        )
    counts = _count_outcomes(labels, answers, normalize)
    return {
        **{
            name: numerator / denominator if denominator else math.nan
            for name, (numerator, denominator) in _compute_rate_fractions(counts).items()
        },
        "unparsed": sum(map(is_unparsed, answers)),
        **{name: counts[name] for name in ("tp", "fp", "tn", "fn")},
        "n": len(labels),
    }


def _count_outcomes(
    labels: Sequence[bool], answers: Sequence[str], normalize: bool = True
) -> Counter[str]:
    """Return the counts "tp", "fp", "tn" and "fn", and that of "yes" answers."""
    counts: Counter[str] = Counter()
    for label, answer in zip(labels, answers, strict=True):
        prediction = parse_answer(answer, normalize=normalize)
        correct, incorrect = ("tp", "fn") if label else ("tn", "fp")
        counts[correct if prediction == label else incorrect] += 1
        counts["yes"] += bool(prediction)
    return counts


def _compute_rate_fractions(counts: Counter[str]) -> dict[str, tuple[float, float]]:
    tp, fp, tn, fn = (counts[name] for name in ("tp", "fp", "tn", "fn"))
    return {
        "accuracy": (100 * (tp + tn), tp + fp + tn + fn),
        "precision": (100 * tp, tp + fp),
        "recall": (100 * tp, tp + fn),
        "f1": (200 * tp, 2 * tp + fp + fn),
        "yes_ratio": (100 * counts["yes"], tp + fp + tn + fn),
    }


def _tokenize_first_sentence(answer: str) -> list[str]:
    """Return the lower-case words before the first period, without reasoning and markup."""
    text = _MARKUP.sub(" ", strip_reasoning(unicodedata.normalize("NFKC", answer).lower()))
    return _WORD.findall(text.partition(".")[0])
