"""AMBER (Wang et al., arXiv 2311.07397): hallucination in captions, and yes-or-no questions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from interp.metrics.base import BaseMetric, Fractions, define_percentage, read_metadata
from interp.metrics.chair import ScoredCaption
from interp.metrics.chair_metric import CHAIR_SCORES, ChairMetric
from interp.metrics.objects import Mention
from interp.metrics.pope import is_unparsed, parse_answer, read_label

_APPROXIMATE = " Approximate: no part-of-speech tagger or word vectors."
_SAFE_CATEGORY = ""


@dataclass(frozen=True)
class _AmberCaption(ScoredCaption):
    """A correct mention's `category` is the object that it covers, and a safe word's is empty."""

    metric: "AmberGenerative"
    reference: tuple[tuple[str, ...], tuple[str, ...]]

    @cached_property
    def hallucinated(self) -> tuple[Mention, ...]:
        accepted = self.truth | {_SAFE_CATEGORY}
        return tuple(mention for mention in self.mentions if mention.category not in accepted)

    def score_text(self, text: str) -> ScoredCaption:
        return self.metric.score_caption(self.image_id, text, self.reference)


class AmberGenerative(ChairMetric):
    """An approximation of AMBER's Hal, CHAIR, Cover and Cog, as percentages. See `load_amber`.

    The official script counts only words that a tagger marks as nouns, and also accepts a word
    whose spaCy vector is close to that of an object in the image. This does neither, so it finds
    more hallucinations, and its scores are not comparable with published ones.

    Args:
        alternatives: The words that are accepted for each object, from `relation.json`.
        safe_words: The words that are never hallucinations, from `safe_words.txt`.
    """

    name = "amber"
    scores = {  # noqa: RUF012
        "amber_hal": replace(
            CHAIR_SCORES["chair_s"],
            label="AMBER Hal (approximate)",
            description=CHAIR_SCORES["chair_s"].description + _APPROXIMATE,
            tested_by="amber_failure_rate",
        ),
        "amber_chair": define_percentage(
            "AMBER CHAIR (approximate)", CHAIR_SCORES["chair_i"].description + _APPROXIMATE, False
        ),
        "amber_cover": define_percentage(
            "AMBER Cover (approximate)", CHAIR_SCORES["recall"].description + _APPROXIMATE
        ),
        "amber_failure_rate": CHAIR_SCORES["failure_rate"],
        "amber_cog": define_percentage(
            "AMBER Cog (approximate)",
            "Likely but absent objects that are named." + _APPROXIMATE,
            False,
        ),
    }

    def __init__(
        self, alternatives: Mapping[str, Sequence[str]], safe_words: Iterable[str]
    ) -> None:
        self.alternatives, self.safe_words = dict(alternatives), frozenset(safe_words)
        words = {word for name, others in alternatives.items() for word in (name, *others)}
        super().__init__(vocabulary=sorted(words))

    def read_reference(self, example: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return tuple(read_metadata(example, "truth")), tuple(read_metadata(example, "hallu"))

    def score_caption(self, image_id: int, text: str, reference: Any) -> ScoredCaption:
        objects = reference[0]
        # An object that is listed twice counts twice in Cover, and is covered at most once.
        truth = [
            x if x not in objects[:index] else f"{x} {index}" for index, x in enumerate(objects)
        ]
        caption = super().score_caption(image_id, text, frozenset(truth))
        covered_objects = self._index_objects(objects) | dict.fromkeys(
            self.safe_words, _SAFE_CATEGORY
        )
        mentions = tuple(
            replace(mention, category=covered_objects.get(mention.category, mention.category))
            for mention in caption.mentions
            if text[mention.start] == mention.category[0]  # The script is case-sensitive.
        )
        fields = vars(replace(caption, mentions=mentions))
        return _AmberCaption(**fields, metric=self, reference=reference)

    def get_caption_fractions(self, caption: Any) -> Fractions:
        likely_objects = caption.reference[1]
        object_by_word = self._index_objects(likely_objects)
        named = {object_by_word.get(mention.category) for mention in caption.hallucinated} - {None}
        cog = 100 * len(named), len(likely_objects)
        return np.vstack([super().get_caption_fractions(caption), cog])

    def get_arguments(self) -> dict[str, Any]:
        return {"alternatives": self.alternatives, "safe_words": sorted(self.safe_words)}

    def _index_objects(self, objects: Sequence[str]) -> dict[str, str]:
        """Return the object that each word denotes: the first match, with alternatives first."""
        pairs = [(word, name) for name in objects for word in self.alternatives.get(name, ())]
        return dict(reversed([*pairs, *zip(objects, objects, strict=True)]))


class AmberDiscriminative(BaseMetric):
    """AMBER's accuracy, precision, recall and F1, as percentages, with "no" as the positive class.

    The official script needs each answer to be exactly "Yes" or "No". This reads an answer by
    POPE's rule, and counts one with neither word as wrong.

    Args:
        key: The metadata key of the correct answer.
    """

    name = "amber"
    scores = {  # noqa: RUF012
        "accuracy": define_percentage("Accuracy", "Questions that are answered correctly."),
        "precision": define_percentage("Precision", 'Answers of "no" that are correct.'),
        "recall": define_percentage("Recall", 'Questions labelled "no" that are answered "no".'),
        "f1": define_percentage("F1", "The harmonic mean of precision and recall."),
    }

    def __init__(self, key: str = "truth") -> None:
        self.key = key

    def read_reference(self, example: Any) -> bool:
        return read_label(example, self.key)

    def compute_fractions(self, generation: Any, example: Any) -> Fractions:
        label = self.read_reference(example)
        answer = None if is_unparsed(generation.text) else parse_answer(generation.text)
        says_no, is_no = answer is False, not label
        correct_no = 100 * (says_no and is_no)
        return [
            (100 * (answer == label), 1),
            (correct_no, says_no),
            (correct_no, is_no),
            (2 * correct_no, says_no + is_no),
        ]
