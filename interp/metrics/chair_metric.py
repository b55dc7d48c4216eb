"""CHAIR as a metric, with COCO's classes or a custom object vocabulary."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from interp.metrics.base import BaseMetric, Fractions, define_percentage, read_metadata
from interp.metrics.chair import LABELLED_SCORES, SCORE_NAMES, Chair, ScoredCaption, score_caption
from interp.metrics.evaluation import Evaluation, Rows, merge_rows
from interp.metrics.objects import CLASSES, COCO_VOCABULARY, ObjectVocabulary, normalize_term

CHAIR_SCORES = {
    "chair_s": replace(
        define_percentage("CHAIR_S", "Captions that name an absent object.", False),
        tested_by="failure_rate",
    ),
    "chair_i": define_percentage("CHAIR_I", "Object mentions that are of absent objects.", False),
    "recall": define_percentage("Recall", "Objects in the images that are named."),
    "failure_rate": define_percentage(
        "Failure rate",
        "Captions that name an absent object, are degenerate, or name no object at all.",
        False,
    ),
}
_SCORE_INDICES = list(map(SCORE_NAMES.index, LABELLED_SCORES))


class ChairMetric(BaseMetric):
    """CHAIR_S, CHAIR_I, recall and the failure rate, as percentages.

    Args:
        key: The metadata key of the classes that are in the image. By default, the ground truth of
            an image from `load_coco`, or for any other image the key "objects".
        vocabulary: The classes to detect, as names or as a mapping from names to synonyms. Plurals
            and letter case need no entry. By default, COCO's 80 classes.

    Raises:
        TypeError: `vocabulary` is a string.
        ValueError: `vocabulary` is empty, or has a term under two classes.
    """

    name = "chair"
    scores = CHAIR_SCORES
    guard_text = True

    def __init__(
        self,
        key: str | None = None,
        *,
        vocabulary: Mapping[str, Iterable[str]] | Iterable[str] | None = None,
    ) -> None:
        self.key = key
        self._synonyms: dict[str, list[str]] | None = None
        self._vocabulary, self._class_by_term = COCO_VOCABULARY, {name: name for name in CLASSES}
        if vocabulary is not None:
            self._synonyms = _normalize_vocabulary(vocabulary)
            self._class_by_term = _index_terms(self._synonyms)
            self._vocabulary = ObjectVocabulary(self._class_by_term)

    def read_reference(self, example: Any) -> Any:
        if self.key is None and hasattr(example.image, "objects"):
            if self._synonyms is None:
                return example.image.objects
            # A custom vocabulary may cover only some of COCO's classes.
            return frozenset(filter(None, map(self._class_by_term.get, example.image.objects)))
        key = self.key or "objects"
        names = read_metadata(example, key)
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise ValueError(f"metadata[{key!r}] must be a list of class names, got {names!r:.80}")
        terms = set(map(normalize_term, names))
        if unknown_terms := sorted(terms - self._class_by_term.keys()):
            raise ValueError(
                f"metadata[{key!r}] has {unknown_terms[0]!r}, which is not in the vocabulary. Pass "
                "it in ChairMetric(vocabulary=...)"
            )
        return frozenset(map(self._class_by_term.__getitem__, terms))

    def compute_fractions(self, generation: Any, example: Any) -> Fractions:
        caption = self.score_caption(0, generation.text, self.read_reference(example))
        return self.get_caption_fractions(caption)

    def score_caption(self, image_id: int, text: str, reference: Any) -> ScoredCaption:
        """Find the mentions and defects of one caption.

        Args:
            image_id: The id of its image.
            text: The caption.
            reference: The result of `read_reference`.

        Returns:
            The scored caption.
        """
        return score_caption(image_id, text, reference, self._vocabulary)

    def get_caption_fractions(self, caption: Any) -> Fractions:
        """Look up a caption's contributions to the scores.

        Args:
            caption: The result of `score_caption`.

        Returns:
            A numerator and a denominator for each of `scores`.
        """
        return caption.fractions[_SCORE_INDICES]

    def get_arguments(self) -> dict[str, Any]:
        """Describe the metric for a saved result.

        Returns:
            The constructor's arguments, as JSON data.
        """
        return {"key": self.key, "vocabulary": self._synonyms}


@dataclass(frozen=True, eq=False)
class ChairEvaluation(Evaluation):
    """The values of a `ChairMetric`. Its first four scores are those of `CHAIR_SCORES`, in order.

    Attributes:
        metric: The metric.
        captions: Each condition's scored caption for each example.
    """

    metric: ChairMetric = field(kw_only=True)
    captions: Sequence[Sequence[ScoredCaption]] = field(kw_only=True)

    @cached_property
    def chairs(self) -> list[Chair]:
        """Each condition's captions as a `Chair`."""
        return list(map(Chair, self.captions))

    @cached_property
    def rows(self) -> Rows:
        """Also has the baseline's CHAIR_S with each caption cut to the condition's length."""
        positions = np.array(
            [x.hallucinated[0].position if x.hallucinated else np.inf for x in self.captions[0]]
        )
        column = f"baseline_cut_{next(iter(self.scores))}"
        truncated_rows = [
            {column: 100 * int((positions < [x.length for x in captions]).sum()) / len(captions)}
            for captions in self.captions
        ]
        return merge_rows(super().rows, truncated_rows)

    def select_examples(self, indices: Sequence[int]) -> Self:
        captions = [[condition[index] for index in indices] for condition in self.captions]
        return replace(super().select_examples(indices), captions=captions)


def _normalize_vocabulary(
    vocabulary: Mapping[str, Iterable[str]] | Iterable[str],
) -> dict[str, list[str]]:
    if isinstance(vocabulary, str):
        raise TypeError(
            'vocabulary must be class names or a mapping such as {"tree": ["oak"]}, got '
            f"{vocabulary!r:.80}."
        )
    synonyms = vocabulary if isinstance(vocabulary, Mapping) else dict.fromkeys(vocabulary, ())
    if not synonyms:
        raise ValueError("vocabulary is empty. Pass at least one class.")
    return {
        str(name): [terms] if isinstance(terms, str) else list(map(str, terms or ()))
        for name, terms in synonyms.items()
    }


def _index_terms(synonyms: Mapping[str, list[str]]) -> dict[str, str]:
    """Return the class of each normalized term."""
    class_by_term: dict[str, str] = {}
    for name, terms in synonyms.items():
        for term in map(normalize_term, [name, *terms]):
            if class_by_term.setdefault(term, name) != name:
                raise ValueError(
                    f"vocabulary has {term!r} under both {class_by_term[term]!r} and {name!r}. "
                    "Keep it under one class."
                )
    return class_by_term
