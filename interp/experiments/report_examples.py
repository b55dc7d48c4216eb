"""Select a report's examples, and mark how each condition's text differs from the baseline's."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import accumulate, chain, pairwise, zip_longest
from typing import Any

import numpy as np
import pandas as pd

from interp.data.coco import CocoSample
from interp.data.examples import Example
from interp.data.images import load_images
from interp.experiments.example_records import format_prompt, serialize_metadata
from interp.experiments.image_records import get_image_names
from interp.experiments.result import BASELINE, Result
from interp.experiments.score_format import ScoreFormat
from interp.metrics.chair_metric import ChairEvaluation
from interp.metrics.objects import Mention
from interp.views.page import encode_image_url

MAX_CONDITIONS = 12
ANSWER_KEYS = ("answer", "answers", "label")
"""The metadata that a page shows by default. A dataset's other columns may be private."""
_MAX_SIMULTANEOUS_CONDITIONS = 2
_THUMBNAIL_SIZE = 360
_MAX_FIELD_LENGTH = 200
_MIN_COMMON_WORDS = 3
"""A shorter match between two changes is coincidental, and is marked as part of them."""
_WORD = re.compile(r"\s*(?:\w+|\S)|\s+")


def build_example_section(
    result: Result,
    column: str | None,
    conditions: Sequence[str],
    max_count: int,
    metadata_keys: Sequence[str] = ANSWER_KEYS,
) -> dict[str, Any]:
    """Return the template's values for the examples.

    Args:
        result: The result.
        column: The score to show under each text, if the result has it for single texts.
        conditions: The conditions to compare with the baseline, the most relevant first.
        max_count: The maximum number of examples.
        metadata_keys: The metadata to show with each example.
    """
    names = [BASELINE, *conditions[:MAX_CONDITIONS]]
    condition_indices = list(map(list(result.generations).index, names))
    values, mentions, formatter = np.full((len(names), len(result.examples)), np.nan), None, None
    if column in result.score_table.scores:
        evaluation = result.score_table.get_evaluation(column)
        values = evaluation.get_values(column)[condition_indices]
        displayed = map(result.score_table.get_evaluation, _list_metric_scores(result, column))
        if chair := next((x for x in displayed if isinstance(x, ChairEvaluation)), None):
            mentions = [chair.captions[index] for index in condition_indices]
        if not isinstance(evaluation, ChairEvaluation):
            score = evaluation.scores[column]
            formatter = ScoreFormat(pd.DataFrame({column: values.ravel()}), column, score)
    texts = [[output.text for output in result.generations[name]] for name in names]
    image_names, cards = get_image_names(result.photos), []
    for index in _select_examples(texts, values, max_count):
        example = result.examples[index]
        outputs = [
            {
                "segments": mark_differences(
                    texts[row][index],
                    texts[0][index],
                    mentions[row][index].hallucinated if mentions else (),
                ),
                "is_unchanged": row > 0
                and result.generated
                and texts[row][index] == texts[0][index],
                "score": formatter and _format_value(formatter, values[row, index]),
            }
            for row in range(len(names))
        ]
        heading = image_names[index] or f"Example {index}"
        if isinstance(example.image, CocoSample):
            heading = f"Image {example.image.image_id}"
        cards.append(
            {
                "heading": heading,
                "image_urls": _encode_images(example),
                "fields": _describe_example(example, metadata_keys, shows_objects=bool(mentions)),
                "outputs": outputs,
            }
        )
    return {
        "cards": cards,
        "names": names,
        "has_selector": len(names) > _MAX_SIMULTANEOUS_CONDITIONS + 1,
        "has_mentions": bool(mentions),
        "example_count": len(result.examples),
        "condition_count": len(conditions),
        "generated": result.generated,
    }


def mark_differences(
    text: str, reference: str, mentions: Sequence[Mention]
) -> list[dict[str, Any]]:
    """Split `text` where it starts or stops differing from `reference`, and around `mentions`.

    Returns:
        For each segment, its `text`, `is_changed`, `is_hallucinated`, and `omitted_count`, the
        number of words and marks of `reference` that are deleted before it.
    """
    words, reference_words = _WORD.findall(text), _WORD.findall(reference)
    offsets = [0, *accumulate(map(len, words))]
    matcher = SequenceMatcher(
        a=list(map(str.strip, reference_words)), b=list(map(str.strip, words)), autojunk=False
    )
    is_changed, is_hallucinated = np.zeros((2, len(text) + 1), bool)
    omitted_counts, opcodes = {}, matcher.get_opcodes()
    for index, (tag, reference_start, reference_stop, start, stop) in enumerate(opcodes):
        is_coincidence = 0 < index < len(opcodes) - 1 and stop - start < _MIN_COMMON_WORDS
        if tag == "delete":
            omitted_counts[offsets[start]] = reference_stop - reference_start
        elif tag != "equal" or is_coincidence:
            space_count = len(words[start]) - len(words[start].lstrip())
            is_continued = is_changed[offsets[start] - 1]
            is_changed[offsets[start] + (0 if is_continued else space_count) : offsets[stop]] = True
    for mention in mentions:
        is_hallucinated[mention.start : mention.end] = True
    boundaries = np.flatnonzero(np.diff(is_changed) | np.diff(is_hallucinated)) + 1
    starts = sorted({0, *boundaries.tolist(), *omitted_counts})
    return [
        {
            "text": text[start:stop],
            "is_changed": is_changed[start],
            "is_hallucinated": is_hallucinated[start],
            "omitted_count": omitted_counts.get(start, 0),
        }
        for start, stop in pairwise([*starts, len(text)])
    ]


def _list_metric_scores(result: Result, column: str) -> list[str]:
    """List the metrics' scores in a report about `column`. Its direction does not affect them."""
    displayed = result.score_table.select_scores(column, higher_is_better=True)
    return [name for name in displayed if name in result.score_table.scores]


def _select_examples(texts: Sequence[Sequence[str]], values: np.ndarray, count: int) -> list[int]:
    """Put the examples that the first condition changes first, alternating rises and falls."""
    if len(texts) == 1:
        return list(range(len(texts[0])))[:count]
    changes = np.nan_to_num(values[1] - values[0])
    order = np.argsort(-np.abs(changes), kind="stable")
    pairs = zip_longest(order[changes[order] < 0], order[changes[order] > 0])
    indices = [index for index in chain.from_iterable(pairs) if index is not None]
    indices += sorted(order[changes[order] == 0], key=lambda x: texts[1][x] == texts[0][x])
    return list(map(int, indices[:count]))


def _format_value(formatter: ScoreFormat, value: float) -> str:
    text = "no value" if np.isnan(value) else formatter.format_level({formatter.column: value})
    return f"{formatter.score.label}: {text}"


def _encode_images(example: Example) -> list[str] | None:
    """Return a data URL for each image, or None if one has been moved or cannot be read."""
    try:
        return [encode_image_url(image, _THUMBNAIL_SIZE) for image in load_images(example.image)]
    except (OSError, ValueError):
        return None


def _describe_example(example: Example, keys: Sequence[str], shows_objects: bool) -> dict[str, str]:
    """Return the prompt and the metadata under `keys`."""
    prompt, fields = format_prompt(example.prompt), {}
    if shows_objects and isinstance(example.image, CocoSample):
        fields["objects"] = ", ".join(sorted(example.image.objects)) or "none"
    for key, value in serialize_metadata(example.metadata).items():
        if key in keys and value is not None:
            text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
            fields[key] = text[:_MAX_FIELD_LENGTH] + "…" * (len(text) > _MAX_FIELD_LENGTH)
    return ({"prompt": prompt} if prompt else {}) | fields
