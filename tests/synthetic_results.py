"""Results built from given texts, with no model. Every image contains only a dog."""

from pathlib import Path

import interp
from interp.experiments.result import Caption

FAITHFUL = "A dog sleeps on the grass beside a tree."
HALLUCINATING = "A dog sleeps on the grass beside a cat."


def build_images(count):
    return interp.Coco(
        interp.CocoSample(index, Path(f"{index}.jpg"), frozenset({"dog"})) for index in range(count)
    )


def build_texts(hallucinates):
    return [HALLUCINATING if value else FAITHFUL for value in hallucinates]


def build_result(texts, columns=None, images=None, settings=None):
    generations = {
        name: [Caption(text, [], True) for text in condition_texts]
        for name, condition_texts in texts.items()
    }
    images = images or build_images(len(texts["baseline"]))
    return interp.Result(images, generations, columns, settings)


def read_value(generation, example):
    return generation.token_ids[0]


def build_scored_result(values, texts=None, images=None, columns=None, **metric_options):
    """Return a result whose metric "score" has the given values under each condition."""
    count = len(values["baseline"])
    generations = {
        name: [
            Caption(text, [value], True)
            for text, value in zip((texts or {}).get(name, ["2"] * count), row, strict=True)
        ]
        for name, row in values.items()
    }
    result = interp.Result(images or [None] * count, generations, columns)
    return result.compute_metrics({"score": interp.Metric(read_value, **metric_options)})
