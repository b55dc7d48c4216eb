"""Read and write files of model-generated captions."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from interp.data import tables
from interp.data.coco import CocoSample
from interp.data.images import ImageInput, split_images
from interp.data.outputs import read_outputs
from interp.data.records import IMAGE_FIELDS, PROMPT_FIELDS
from interp.utils.storage import PathLike, write_atomically

_WRITABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".ndjson", ".txt", "")
_REQUEST_FIELDS = ("id", "seed", "sample", "sample_id", "sample_index", "model_id", *PROMPT_FIELDS)
"""Records that differ in one of these are separate generations, even if their captions match."""


def read_captions(
    path: PathLike, *, field: str | None = None, image_field: str | None = None
) -> list[tuple[int, str]]:
    """Read model captions. A record that a resumed script appended again is returned once.

    Args:
        path: A JSON, JSON Lines, CSV, TSV or XLSX file.
        field: The field that holds the caption. Required only if it is unusual or ambiguous.
        image_field: The field that holds the COCO id or file name. By default `image_id`, `image`
            or a similar field, or else `question_id`, as in SSL's and LLaVA's scripts.

    Returns:
        The `(image_id, caption)` pairs, in file order.

    Raises:
        ValueError: The file is malformed, or the caption field is missing or ambiguous.
    """
    id_fields = [*IMAGE_FIELDS, "question_id"]
    if image_field:
        id_fields = [tables.normalize_field_name(image_field)]
    outputs = read_outputs(path, field, *id_fields)
    if not outputs[0][0].has_field(*id_fields):
        raise ValueError(
            f"{path} has no {id_fields[0]} field among {', '.join(outputs[0][0].fields)[:200]}. "
            "Name the field that holds the COCO id with image_field= (--image-field on the "
            "command line)."
        )
    captions = [(record.get_image_id(*id_fields), text) for record, text in outputs]
    requests = [repr(list(map(record.fields.get, _REQUEST_FIELDS))) for record, _ in outputs]
    unique_captions = [
        caption for caption, _ in dict.fromkeys(zip(captions, requests, strict=True))
    ]
    if not _is_balanced(unique_captions):
        if _is_balanced(captions):
            return captions  # Several samples per image, of which some coincide.
        warnings.warn(
            f"{path} has more distinct captions for some images than for others. All are scored, "
            "so those images have more weight.",
            stacklevel=2,
        )
    if duplicate_count := len(captions) - len(unique_captions):
        warnings.warn(f"{path}: ignored {duplicate_count} duplicate records.", stacklevel=2)
    return unique_captions


def _is_balanced(captions: Iterable[tuple[int, str]]) -> bool:
    """Return whether every image has the same number of captions."""
    return len(set(Counter(image_id for image_id, _ in captions).values())) == 1


def validate_caption_path(path: PathLike) -> str:
    """Return the extension of `path`, or raise ValueError if `write_captions` cannot write it."""
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITABLE_SUFFIXES:
        raise ValueError(
            f"Cannot write captions as {suffix}. End {path} in .jsonl, .json, .csv or .tsv."
        )
    return suffix


def write_captions(records: Iterable[Mapping[str, Any]], path: PathLike) -> Path:
    """Write CSV, TSV, a JSON list or JSON Lines, according to the extension of `path`."""
    suffix = validate_caption_path(path)
    if suffix in tables.SUFFIXES:
        return tables.write_rows(records, path)
    lines = [json.dumps(list(records))] if suffix == ".json" else map(json.dumps, records)
    return write_atomically(path, "".join(f"{line}\n" for line in lines).encode())


def get_image_fields(image_input: ImageInput) -> dict[str, Any]:
    """Return the fields that identify an image in a record: its COCO id, or else its path."""
    if isinstance(image_input, CocoSample):
        return {"image_id": image_input.image_id}
    paths = (getattr(image, "path", image) for image in split_images(image_input))
    return {"image": ", ".join(os.fspath(x) for x in paths if isinstance(x, str | os.PathLike))}
