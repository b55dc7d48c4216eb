"""The JSON format of a saved result."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from interp.data.coco import Coco
from interp.data.examples import Example
from interp.data.images import ImageInput
from interp.data.json_files import read_object
from interp.experiments.example_records import (
    deserialize_evaluation,
    serialize_evaluation,
    serialize_examples,
)
from interp.experiments.image_records import deserialize_images, serialize_images
from interp.experiments.pope_result import PopeResult
from interp.experiments.result import Caption, Result
from interp.utils.storage import PathLike, validate_file_extension, write_atomically

FORMAT = 1


def save_caption_result(result: Result, path: PathLike) -> Path:
    """Implement `Result.save` for a result whose paths are redacted."""
    captions = {
        name: list(map(_serialize_caption, outputs)) for name, outputs in result.generations.items()
    }
    content = {
        "settings": result.settings,
        "photos": serialize_images(result.photos),
        "columns": result.columns,
        "captions": captions,
        "examples": serialize_examples(result.examples, result.image_ids),
        "metrics": {name: serialize_evaluation(x) for name, x in result.evaluations.items()},
        "generated": result.generated,
    }
    return _write_result("captions", content, path)


def save_pope_result(result: PopeResult, path: PathLike) -> Path:
    """Implement `PopeResult.save` for a result whose paths are redacted."""
    content = {
        "settings": result.settings,
        "photos": serialize_images(result.images),
        "answers": result.answers.to_dict("records"),
    }
    return _write_result("pope", content, path)


def load_result(path: PathLike, *, image_directory: PathLike | None = None) -> Result | PopeResult:
    """Read what a result's `save` wrote. It needs no model, images, annotations or metrics.

    Args:
        path: The JSON file.
        image_directory: The directory of the image files, which only views and reports open. By
            default it is the directory that the cache recorded when the result was saved, or
            else the directory of `path`.

    Returns:
        The result. Its generations have only their `text`, `token_ids`, `ended`, `continuation`
        and `logprobs`.

    Raises:
        ValueError: The file is not a saved result, has a newer format or is malformed.
    """
    saved = read_object(path)
    if "interp_result" not in saved:
        raise ValueError(f"{path} is not a saved result. To score captions, use interp chair.")
    if saved.get("format") != FORMAT:
        raise ValueError(f"{path} has format {saved.get('format')}. Upgrade interp to read it.")
    try:
        images: Sequence[ImageInput] = ()
        if saved["interp_result"] != "pope" or saved.get("photos"):
            images = deserialize_images(
                saved["photos"],
                Path(path).expanduser().parent,
                None if image_directory is None else Path(image_directory).expanduser(),
            )
        if saved["interp_result"] == "pope":
            return PopeResult(pd.DataFrame(saved["answers"]), saved["settings"], Coco(images))  # type: ignore[arg-type]
        captions = {
            name: [Caption(**record) for record in records]
            for name, records in saved["captions"].items()
        }
        if not all(isinstance(x.text, str) for outputs in captions.values() for x in outputs):
            raise TypeError("a caption's text is not a string")
        return _build_result(saved, images, captions)
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError(f"{path} has been changed since it was saved: {error!r}.") from None


def _write_result(kind: str, content: dict[str, Any], path: PathLike) -> Path:
    document = {"interp_result": kind, "format": FORMAT, **content}
    return write_atomically(validate_file_extension(path, ".json"), json.dumps(document).encode())


def _serialize_caption(generation: Any) -> dict[str, Any]:
    """Return the fields of `Caption`, without the optional ones that are empty."""
    fields = {name: getattr(generation, name) for name in Caption._fields}
    return {name: x for name, x in fields.items() if x or name not in Caption._field_defaults}


def _build_result(
    saved: Mapping[str, Any],
    images: Sequence[ImageInput],
    captions: Mapping[str, Sequence[Caption]],
) -> Result:
    if "examples" not in saved:  # interp 0.1.0 had one prompt, and no metric but CHAIR.
        return Result(images, captions, saved["columns"], saved["settings"])
    records = saved["examples"]
    if len(records) != len(images):
        raise IndexError("the numbers of examples and images differ")
    examples = [
        Example(image, record["prompt"] or None, record["metadata"])
        for image, record in zip(images, records, strict=True)
    ]
    image_ids = np.array([record["image"] for record in records])
    evaluations = {
        name: deserialize_evaluation(name, record, captions, examples, image_ids)
        for name, record in saved["metrics"].items()
    }
    return Result(
        examples,
        captions,
        saved["columns"],
        saved["settings"],
        evaluations=evaluations,
        image_ids=image_ids,
        generated=saved["generated"],
    )
