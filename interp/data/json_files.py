"""Read JSON and JSON Lines, and the image ids in them."""

import json
import re
from pathlib import Path
from typing import Any

from interp.utils.storage import PathLike

_WHITESPACE = re.compile(r"\s*")
_IMAGE_ID = re.compile(r"(?:.*[/\\])?(?:COCO_[a-z]+\d{4}_)?(\d+)(?:\.0|\.jpe?g|\.png)?", re.I)


def read_text(path: PathLike) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not UTF-8 text. Save it as UTF-8, or as .xlsx if it is a spreadsheet."
        ) from None


def read_values(path: PathLike) -> list[Any]:
    """Return every top-level value of a file: one for JSON, and one per line for JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys)
    text, position, values = read_text(path).rstrip(), 0, []
    try:
        while position < len(text):
            value, position = decoder.raw_decode(text, _WHITESPACE.match(text, position).end())  # type: ignore[union-attr]
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON or JSON Lines: {error}.") from None
    if not values:
        raise ValueError(f"{path} is empty.")
    return values


def read_object(path: PathLike) -> dict[str, Any]:
    """Return the file's JSON object, or raise ValueError if it has any other content."""
    values = read_values(path)
    if len(values) > 1 or not isinstance(values[0], dict):
        raise ValueError(f'{path} must contain one JSON object, as in {{"key": ...}}.')
    return values[0]


def parse_image_id(value: object, location: str) -> int:
    """Parse a COCO image id from a number, a string or a file name."""
    match = _IMAGE_ID.fullmatch(str(value).strip())
    if not match:
        raise ValueError(
            f"{location}: {value!r} is not an image id. Use a number or a COCO file name."
        )
    return int(match[1])


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        key = next(key for key, _ in pairs if values.pop(key, values) is values)
        raise ValueError(f"the key {key!r} appears twice in one object; keep one")
    return values
