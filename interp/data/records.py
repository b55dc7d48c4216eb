"""Read a JSON, JSON Lines, CSV, TSV or XLSX file as flat records with normalized field names."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from interp.data import tables
from interp.data.json_files import parse_image_id, read_values
from interp.utils.storage import PathLike

IMAGE_FIELDS = ("image_id", "image_source", "image", "file_name", "filename", "image_path")
PROMPT_FIELDS = ("query", "question", "prompt", "input")
OUTPUT_FIELDS = (
    *("caption", "text", "answer", "ans", "response", "output", "prediction", "pred"),
    *("filtered_resps", "raw_pred", "pred_ans", "generation", "completion"),
    *(
        f"{prefix}_{noun}"
        for prefix in ("model", "generated", "pred", "predicted")
        for noun in ("caption", "text", "answer", "response", "output")
    ),
)
_COLUMN_NAMES = ("question_id", "label", *IMAGE_FIELDS, *PROMPT_FIELDS, *OUTPUT_FIELDS)
_CONTAINER_KEYS = frozenset(
    {"sentences", "annotations", "details", "imgtoeval", "logs", "results", "predictions", "data"}
)
_LMMS_EVAL_FIELDS = ("question_id", "question", "category", "image_id", "image_source", "file_name")


@dataclass(frozen=True)
class Record:
    """One record. Each accessor takes a field's aliases, and reads the first that is present."""

    fields: dict[str, Any]
    location: str
    """The file and the record number, for error messages."""

    def has_field(self, *names: str) -> bool:
        return any(name in self.fields for name in names)

    def get_field_name(self, *names: str) -> str:
        for name in names:
            if name in self.fields:
                return name
        raise ValueError(
            f"{self.location}: no {' or '.join(names)} field among {', '.join(self.fields)[:200]}."
        )

    def get_value(self, *names: str) -> Any:
        return self.fields[self.get_field_name(*names)]

    def get_text(self, *names: str) -> str:
        name = self.get_field_name(*names)
        if not isinstance(value := self.fields[name], str):
            raise ValueError(f"{self.location}: {name} must be a string, got {value!r:.200}.")
        return value

    def get_integer(self, name: str) -> int:
        digits = str(self.get_value(name)).strip().removesuffix(".0")
        if not digits.isdecimal():
            raise ValueError(f"{self.location}: {name} must be an integer, got {digits!r}.")
        return int(digits)

    def get_image_id(self, *names: str) -> int:
        return parse_image_id(self.get_value(*names or IMAGE_FIELDS), self.location)


def read_records(path: PathLike, column_names: Collection[str] = ()) -> list[Record]:
    """Read a table's rows, or a file's JSON objects.

    JSON objects may be one per line, in a list, or in a list or map under a key such as
    `sentences`. `column_names` are names besides the usual ones that identify a table's header.

    Raises:
        ValueError: The file is malformed or has no records.
    """
    if Path(path).suffix.lower() in tables.SUFFIXES:
        objects = tables.read_rows(path, {*_COLUMN_NAMES, *column_names})
    else:
        objects = [item for value in read_values(path) for item in _unwrap_container(value, path)]
    if not objects:
        raise ValueError(f"{path} has no records.")
    records = []
    for record_number, item in enumerate(objects, 1):
        location = f"{path}, record {record_number}"
        if not isinstance(item, dict):
            raise ValueError(f"{location}: expected a JSON object, got {item!r:.200}.")
        fields = {tables.normalize_field_name(key): value for key, value in item.items()}
        if len(fields) < len(item):
            raise ValueError(f"{location}: two of {list(item)} name the same field. Remove one.")
        if "filtered_resps" in fields:
            fields = _flatten_lmms_eval_sample(fields)
        records.append(Record(fields, location))
    return records


def _unwrap_container(value: Any, path: PathLike) -> list[Any]:
    """Return the records in a top-level JSON value, which may itself be one record."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if any(isinstance(value.get(name), str) for name in OUTPUT_FIELDS):
        return [value]
    containers = {
        key: list(items.values()) if isinstance(items, dict) else items
        for key, items in value.items()
        if key.lower() in _CONTAINER_KEYS and isinstance(items, list | dict)
    }
    keys = [key for key, items in containers.items() if any(isinstance(x, dict) for x in items)]
    if len(keys) > 1:
        raise ValueError(f"{path} has records under each of {keys}. Save one list per file.")
    return containers[keys[0]] if keys else [value]


def _flatten_lmms_eval_sample(fields: dict[str, Any]) -> dict[str, Any]:
    """Move a sample's identifiers to the top level, and unwrap its single response.

    They are in `doc`. Versions of lmms-eval that omit `doc` have an id in each metric's object.
    """
    nested_fields = {
        name: nested[name]
        for nested in fields.values()
        if isinstance(nested, dict)
        for name in _LMMS_EVAL_FIELDS
        if name in nested
    }
    response = fields["filtered_resps"]
    while isinstance(response, list) and len(response) == 1:
        [response] = response
    return {**nested_fields, **fields, "filtered_resps": response}
