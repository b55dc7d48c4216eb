"""CHAIR, with the scores that show whether short or degenerate text explains a low value."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from interp.metrics.degeneracy import DEFECT_FLAGS, find_defects
from interp.metrics.intervals import (
    Estimate,
    compute_changes,
    compute_rate_interval,
    estimate_ratio,
)
from interp.metrics.objects import COCO_VOCABULARY, Mention, ObjectVocabulary, normalize_classes

LABELLED_SCORES = ("chair_s", "chair_i", "recall", "failure_rate")
"""The scores that need ground truth. Each has an interval."""
SCORE_NAMES = (
    "chair_s",
    "chair_i",
    "recall",
    "length",
    "words",
    *(f"{defect}_rate" for defect in DEFECT_FLAGS),
    "degenerate_rate",
    "failure_rate",
)


@dataclass(frozen=True)
class ScoredCaption:
    """One caption, checked against the objects that are in its image."""

    image_id: int
    text: str
    truth: frozenset[str]
    mentions: tuple[Mention, ...]
    length: int
    defects: frozenset[str]
    """Any of "loop", "empty", "refusal" and "unreadable". A caption with one is degenerate."""
    vocabulary: ObjectVocabulary = field(repr=False, compare=False)

    @cached_property
    def hallucinated(self) -> tuple[Mention, ...]:
        """The mentions of objects that are not in the image."""
        return tuple(mention for mention in self.mentions if mention.category not in self.truth)

    @property
    def looping(self) -> bool:
        """Whether the caption contains a repetition loop."""
        return "loop" in self.defects

    @property
    def empty(self) -> bool:
        """Whether the caption has no letter or digit."""
        return "empty" in self.defects

    @property
    def failed(self) -> bool:
        """Whether the caption hallucinates, is degenerate, or names none of its image's objects.

        The last case covers refusals and languages that `defects` does not recognize.
        """
        return bool(self.hallucinated or self.defects or (self.truth and not self.mentions))

    @cached_property
    def fractions(self) -> np.ndarray:
        """The caption's numerator and denominator for each of `SCORE_NAMES`, as `[score, 2]`."""
        recalled_classes = self.truth.intersection(mention.category for mention in self.mentions)
        return np.array(
            [
                (100 * bool(self.hallucinated), 1),
                (100 * len(self.hallucinated), len(self.mentions)),
                (100 * len(recalled_classes), len(self.truth)),
                (self.length, 1),
                (len(self.text.split()), 1),
                *((100 * (defect in self.defects), 1) for defect in DEFECT_FLAGS),
                (100 * bool(self.defects), 1),
                (100 * self.failed, 1),
            ]
        )

    def truncate_mentions(self, length: int) -> "ScoredCaption":
        """Keep only the mentions whose `position` is below `length`. `text` is unchanged."""
        if length >= self.length:
            return self
        mentions = tuple(mention for mention in self.mentions if mention.position < length)
        return replace(self, mentions=mentions, length=length)

    def score_text(self, text: str) -> "ScoredCaption":
        """Score another text as a caption of the same image."""
        return score_caption(self.image_id, text, self.truth, self.vocabulary)


class Chair:
    """The scores of a set of captions: `scores` for the set, and `captions` for each caption.

    Create one with `chair`.

    Args:
        captions: The scored captions.

    Raises:
        ValueError: `captions` is empty.
    """

    def __init__(self, captions: Sequence[ScoredCaption]) -> None:
        if not captions:
            raise ValueError("There are no captions to score.")
        self.captions = tuple(captions)
        # Captions of one image are not independent, so the intervals use per-image totals.
        self._image_ids, image_indices = np.unique(
            [caption.image_id for caption in captions], return_inverse=True
        )
        self._totals = np.zeros((len(self._image_ids), len(SCORE_NAMES), 2))
        np.add.at(self._totals, image_indices, np.array([x.fractions for x in captions], float))

    @property
    def estimates(self) -> dict[str, float]:
        """The scores without their intervals."""
        numerators, denominators = self._totals.sum(0).T
        with np.errstate(invalid="ignore"):
            return dict(zip(SCORE_NAMES, (numerators / denominators).tolist(), strict=True))

    @cached_property
    def scores(self) -> dict[str, float]:
        """Each score, and 95% intervals as `<score>_low` and `<score>_high`. NaN if undefined."""
        scores = self.estimates
        for name in LABELLED_SCORES:
            interval = compute_rate_interval(self.estimate_score(name))
            scores[f"{name}_low"], scores[f"{name}_high"] = interval
        return {**scores, "n": len(self.captions)}

    def estimate_score(self, name: str) -> Estimate:
        """Return a score with each image's contribution to its error.

        Args:
            name: A key of `estimates`.

        Returns:
            The linearized estimate, for intervals and paired differences.
        """
        return estimate_ratio(*self._totals[:, SCORE_NAMES.index(name)].T)

    def change_from(self, baseline: "Chair") -> dict[str, float]:
        """Compute the score differences from a baseline, with paired 95% intervals.

        Args:
            baseline: The scores of other captions of the same images.

        Returns:
            `<score>_change`, `<score>_change_low` and `<score>_change_high` for `chair_s`,
            `chair_i`, `recall` and `failure_rate`.

        Raises:
            ValueError: `baseline` has different images.
        """
        if not np.array_equal(self._image_ids, baseline._image_ids):
            raise ValueError("A paired comparison needs captions of the same images on both sides.")
        changes: dict[str, float] = {}
        for name in LABELLED_SCORES:
            difference = self.estimate_score(name) - baseline.estimate_score(name)
            changes |= compute_changes(name, [None if self is baseline else difference])[0]
        return changes

    def truncate_to(self, other: "Chair") -> "Chair":
        """Truncate each caption to the length of the same image's caption in `other`.

        Args:
            other: The captions whose lengths are the limits.

        Returns:
            The scores of the truncated captions.

        Raises:
            ValueError: The captions cannot be paired by image.
        """
        limits = other.captions
        if [x.image_id for x in self.captions] != [x.image_id for x in limits]:
            by_image = {caption.image_id: caption for caption in limits}
            if len(by_image) < len(limits) or not np.array_equal(self._image_ids, other._image_ids):
                raise ValueError(
                    "truncate_to needs one caption per image, and the same images on both sides."
                )
            limits = tuple(by_image[caption.image_id] for caption in self.captions)
        pairs = zip(self.captions, limits, strict=True)
        return Chair([caption.truncate_mentions(limit.length) for caption, limit in pairs])

    def compute_truncation_curve(self) -> list[dict[str, float]]:
        """Score the captions truncated to 0%, 10%, ..., 100% of their lengths.

        Returns:
            The `estimates` at each of the 11 fractions.
        """
        return [
            Chair([x.truncate_mentions(x.length * tenths // 10) for x in self.captions]).estimates
            for tenths in range(11)
        ]

    def split_at_line_break(self) -> dict[str, "Chair"]:
        """Score the text before and after each caption's first line break.

        Returns:
            The scores of "before (all captions)", "before" and "after". The last two cover the
            captions that have a line break, and are omitted if none has.
        """
        segments = defaultdict(list)
        for caption in self.captions:
            before, _, after = caption.text.strip().partition("\n")
            first_segment = caption.score_text(before)
            segments["before (all captions)"].append(first_segment)
            if after:
                segments["before"].append(first_segment)
                segments["after"].append(caption.score_text(after))
        return {name: Chair(captions) for name, captions in segments.items()}

    def __repr__(self) -> str:
        return f"Chair({', '.join(f'{name}={value:.4g}' for name, value in self.scores.items())})"


def chair(captions: Iterable[tuple[int, str]], truth: Mapping[int, Collection[str]]) -> Chair:
    """Compute CHAIR, recall, length and degeneracy rates for a set of captions.

    Args:
        captions: `(image_id, caption)` pairs.
        truth: The COCO classes by image id: a dataset's `truth`, or the result of `load_truth`.

    Returns:
        The scores of the set and of each caption.

    Raises:
        ValueError: `captions` is empty, an image is not in `truth`, or a class is unknown.
    """
    captions = list(captions)
    if unknown_ids := [image_id for image_id, _ in captions if image_id not in truth]:
        raise ValueError(
            f"{len(unknown_ids)} of {len(captions)} captions have no ground truth, the first for "
            f"image {unknown_ids[0]!r}. Use the annotations of the captions' split."
        )
    return Chair(
        [
            score_caption(image_id, text, normalize_classes(truth[image_id], f"truth[{image_id}]"))
            for image_id, text in captions
        ]
    )


def score_caption(
    image_id: int, text: str, truth: frozenset[str], vocabulary: ObjectVocabulary = COCO_VOCABULARY
) -> ScoredCaption:
    """Find the mentions and defects of one caption."""
    parsed_text = vocabulary.parse_text(text)
    defects = find_defects(text, parsed_text)
    mentions, length = parsed_text.mentions, parsed_text.length
    return ScoredCaption(image_id, text, truth, mentions, length, defects, vocabulary)
