"""How often texts name one object class."""

import math
from typing import Any

from interp.metrics.base import BaseMetric, Fractions, define_percentage
from interp.metrics.objects import find_mentions, normalize_classes


class MentionRate(BaseMetric):
    """The percentage of texts that name one COCO class, by CHAIR's rules. Lower is better.

    An image whose labels include the class is skipped, so that with labels every mention that
    counts is a hallucination.

    Args:
        category: One of COCO's 80 classes. Its synonyms and plurals count too.

    Raises:
        ValueError: `category` is not a COCO class.
    """

    name = "mention_rate"
    guard_text = True

    def __init__(self, category: str) -> None:
        [self.category] = normalize_classes([category], "category")
        description = f"Texts that name “{self.category}”, except for images labelled with it."
        self.scores = {
            self.name: define_percentage(f"“{self.category}” rate", description, False),
        }

    def compute_fractions(self, generation: Any, example: Any) -> Fractions:
        if self.category in getattr(example.image, "objects", ()):
            return [(math.nan, 1)]
        is_mentioned = any(x.category == self.category for x in find_mentions(generation.text))
        return [(100 * is_mentioned, 1)]
