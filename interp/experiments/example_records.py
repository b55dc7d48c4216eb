"""Convert a result's examples and metric values to and from JSON data."""

import math
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import asdict
from typing import Any

import numpy as np

from interp.data.examples import Example, is_chat
from interp.experiments.redaction import redact_paths
from interp.experiments.scoring import evaluate_metric
from interp.metrics.amber import AmberGenerative
from interp.metrics.base import Score
from interp.metrics.chair_metric import ChairEvaluation, ChairMetric
from interp.metrics.evaluation import Evaluation

_CHAIR_CLASSES: dict[str, Any] = {"chair": ChairMetric, "amber": AmberGenerative}
_MAX_ITEM_COUNT = 1000


def format_prompt(prompt: Any) -> str:
    """Return a prompt as text, with a line for each chat message."""
    if not is_chat(prompt):
        return "" if prompt is None else str(prompt)

    def get_text(content: Any) -> str:
        return (
            content if isinstance(content, str) else "".join(x.get("text") or "" for x in content)
        )

    return "\n".join(f"{message['role']}: {get_text(message['content'])}" for message in prompt)


def serialize_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text, numbers and short collections of them in `metadata`, without directories."""
    return redact_paths({str(key): _convert_value(value) for key, value in metadata.items()})


def serialize_examples(examples: Sequence[Example], image_ids: np.ndarray) -> list[dict[str, Any]]:
    """Return each example's prompt and metadata, and the id of its image."""
    return [
        {
            "prompt": format_prompt(x.prompt),
            "metadata": serialize_metadata(x.metadata),
            "image": id_,
        }
        for x, id_ in zip(examples, image_ids.tolist(), strict=True)
    ]


def serialize_evaluation(evaluation: Evaluation) -> dict[str, Any]:
    """Return a metric's values, or for CHAIR, which is computed again on load, its arguments."""
    if isinstance(evaluation, ChairEvaluation):
        return {"kind": evaluation.metric.name, "arguments": evaluation.metric.get_arguments()}
    fractions = evaluation.fractions
    numerators, denominators = np.moveaxis(np.where(np.isnan(fractions), None, fractions), -1, 0)  # type: ignore[call-overload]
    return {
        "kind": "values",
        "scores": {column: asdict(score) for column, score in evaluation.scores.items()},
        "guard_text": evaluation.guard_text,
        "numerators": numerators.tolist(),
        "denominators": 1 if (denominators == 1).all() else denominators.tolist(),
    }


def deserialize_evaluation(
    name: str,
    record: Mapping[str, Any],
    generations: Mapping[str, Sequence[Any]],
    examples: Sequence[Example],
    image_ids: np.ndarray,
) -> Evaluation:
    """Rebuild what `serialize_evaluation` described. No code of the user's is needed."""
    if record["kind"] != "values":
        metric = _CHAIR_CLASSES[record["kind"]](**record["arguments"])
        return evaluate_metric(name, metric, generations, examples, image_ids)
    scores = {
        column: Score(**fields | {"bounds": fields["bounds"] and tuple(fields["bounds"])})
        for column, fields in record["scores"].items()
    }
    numerators = np.array(record["numerators"], float)
    if numerators.shape != (len(generations), len(examples), len(scores)):
        raise TypeError(f"the values of {name!r} do not match the texts")
    fractions = np.stack(np.broadcast_arrays(numerators, record["denominators"]), axis=-1)
    return Evaluation(scores, fractions, image_ids, record["guard_text"])


def _convert_value(value: Any) -> Any:
    """Return `value` as JSON data, with None for an image or another object that JSON lacks."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, str | int | float):
        return None if isinstance(value, float) and not math.isfinite(value) else value
    is_collection = isinstance(value, Collection) and not isinstance(value, bytes | bytearray)
    if not is_collection or getattr(value, "ndim", 1) > 1 or len(value) > _MAX_ITEM_COUNT:
        return None
    if isinstance(value, Mapping):
        return {str(key): _convert_value(item) for key, item in value.items()}
    return list(map(_convert_value, sorted(value, key=str) if isinstance(value, Set) else value))
