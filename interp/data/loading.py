"""Load examples from the named columns of a data source."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from interp.data.annotations import parse_class_names
from interp.data.coco import CocoSample
from interp.data.embedded_images import EmbeddedImage
from interp.data.examples import Example, format_indices, is_valid_prompt
from interp.data.sources import Row, read_source
from interp.data.tables import normalize_field_name
from interp.utils.storage import PathLike

AUTO = "auto"
_USUAL_COLUMNS = {
    "image_column": ("image", "images", "image_path", "file_name", "filename"),
    "prompt_column": ("prompt", "question", "query", "messages"),
}


def load_examples(
    source: Any,
    image_column: str | None = AUTO,
    prompt_column: str | None = AUTO,
    *,
    objects_column: str | None = None,
    image_directory: PathLike | None = None,
    allow_missing_images: bool = False,
) -> list[Example]:
    """Load one example per row. Images are read only when a run uses them.

    Args:
        source: A Hugging Face dataset, a DataFrame or a list of dicts; a JSON Lines, JSON, CSV,
            TSV, XLSX or Parquet file; or a directory of images or of a saved dataset. If an image
            directory has a `metadata.jsonl` or `metadata.csv`, that file gives the rows.
        image_column: The column of images, paths or lists of them; None for text-only examples.
            By default, the first of `image`, `images`, `image_path`, `file_name` and `filename`.
        prompt_column: The column of strings or chat messages; None to use each call's `prompt`.
            By default `prompt`, `question`, `query` or `messages`, if there is such a column.
        objects_column: A column with the COCO classes in each image, as a list or as text with
            commas. Each image is then a `CocoSample`, for CHAIR and `collect_mentions`, whose
            `image_id` is the index of the image's first row.
        image_directory: The base of relative image paths. By default the directory of a `source`
            file, and otherwise the working directory.
        allow_missing_images: Whether a row with an empty image cell is a text-only example.

    Returns:
        The examples, in order. `metadata` holds the row's other columns. The column names of a
        CSV, TSV or XLSX file are in snake case, and its values are strings.

    Raises:
        FileNotFoundError: `source` does not exist.
        TypeError: `source` has an unsupported type.
        ValueError: `source` is malformed or empty, a column is missing or ambiguous, or a row has
            no image or no prompt.
    """
    is_path = isinstance(source, str | os.PathLike)
    source_name = str(source) if is_path else f"The {type(source).__name__}"
    known_columns = [name for names in _USUAL_COLUMNS.values() for name in names]
    rows = list(read_source(source, [*known_columns, image_column or "", prompt_column or ""]))
    if not rows:
        raise ValueError(f"{source_name} has no rows.")
    if indices := [index for index, row in enumerate(rows) if not isinstance(row, Mapping)]:
        raise ValueError(
            f"{source_name} has no named columns in {format_indices('row', indices)}: expected a "
            f"dict or a JSON object, got {rows[indices[0]]!r:.100}."
        )
    columns = list(dict.fromkeys(name for row in rows for name in row))
    image_column = _select_column("image_column", image_column, columns, source_name)
    prompt_column = _select_column("prompt_column", prompt_column, columns, source_name)
    objects_column = _select_column("objects_column", objects_column, columns, source_name)
    if image_directory is None and is_path:
        path = Path(source).expanduser()
        image_directory = path if path.is_dir() else path.parent
    directory = Path(image_directory or "").expanduser().absolute()
    examples = [
        _build_example(row, index, image_column, prompt_column, directory)
        for index, row in enumerate(rows)
    ]
    problems = []
    indices = [index for index, example in enumerate(examples) if example.image is None]
    if image_column is not None and indices and not allow_missing_images:
        problems.append(
            f"Column {image_column!r} has no image in {format_indices('row', indices)}. Remove "
            "such rows, or pass allow_missing_images=True to run them as text-only prompts."
        )
    indices = [index for index, x in enumerate(examples) if not is_valid_prompt(x.prompt)]
    if prompt_column is not None and indices:
        problems.append(
            f"Column {prompt_column!r} has no prompt in {format_indices('row', indices)}: expected "
            f"text or chat messages, got {examples[indices[0]].prompt!r:.100}. Fill in or remove "
            "such rows."
        )
    if problems:
        raise ValueError(f"{source_name} has invalid rows. {' '.join(problems)}")
    return examples if objects_column is None else _add_labels(examples, objects_column)


def _select_column(
    parameter: str, requested_name: str | None, columns: Sequence[str], source_name: str
) -> str | None:
    """Return the column that `requested_name` denotes, ignoring letter case and separators."""
    if requested_name is None or requested_name in columns:
        return requested_name
    is_auto = requested_name == AUTO and parameter in _USUAL_COLUMNS
    names = _USUAL_COLUMNS[parameter] if is_auto else [normalize_field_name(requested_name)]
    matches = [x for name in names for x in columns if normalize_field_name(str(x)) == name]
    # Datasets often have both an image and its file name, which denote the same input.
    if len(matches) == 1 or (matches and is_auto and parameter == "image_column"):
        return matches[0]
    if not matches and is_auto and parameter == "prompt_column":
        return None
    problem = f"several of {matches}" if matches else f"no column {' or '.join(map(repr, names))}"
    raise ValueError(
        f"{source_name} has {problem}. Set {parameter} (--{parameter.replace('_', '-')} on the "
        f"command line) to one of {columns!s:.300}, or to None."
    )


def _build_example(
    row: Row, index: int, image_column: str | None, prompt_column: str | None, directory: Path
) -> Example:
    image, prompt = (x and _convert_arrays(row.get(x)) for x in (image_column, prompt_column))
    return Example(
        _parse_image(image, directory, f"row {index}, column {image_column!r}"),
        prompt,
        {name: value for name, value in row.items() if name not in (image_column, prompt_column)},
    )


def _add_labels(examples: list[Example], objects_column: str) -> list[Example]:
    image_ids: dict[object, int] = {}
    labelled_examples = []
    for index, example in enumerate(examples):
        image: Any = example.image
        if not isinstance(image, os.PathLike):
            raise ValueError(
                f"objects_column needs one image file per row, but row {index} has {image!r:.100}."
            )
        names = _convert_arrays(example.metadata.get(objects_column))
        if isinstance(names, str):
            names = [name.strip() for name in names.split(",") if name.strip()]
        classes = parse_class_names(names, f"row {index}, column {objects_column!r}")
        sample = CocoSample(image_ids.setdefault((image, classes), index), image, classes)  # type: ignore[arg-type]
        labelled_examples.append(replace(example, image=sample))
    return labelled_examples


def _convert_arrays(value: Any) -> Any:
    """Replace the NumPy object arrays in which pandas holds the lists of a Parquet file."""
    if isinstance(value, dict):
        return {key: _convert_arrays(item) for key, item in value.items()}
    is_list = isinstance(value, list) or getattr(value, "dtype", None) == "object"
    return list(map(_convert_arrays, value)) if is_list else value


def _parse_image(cell: Any, directory: Path, location: str) -> Any:
    """Return the image input in `cell`, or None if the cell is empty."""
    match cell:
        case list() | tuple():
            images = tuple(_parse_image(item, directory, location) for item in cell)
            return images[0] if len(images) == 1 else images or None
        case bytes(content) | {"bytes": bytes(content)}:
            return EmbeddedImage(content, location)
        case {"path": path}:
            return _parse_image(path, directory, location)
        case str() | Path():
            path = str(cell).strip()
            return directory / Path(path).expanduser() if path else None
    return None if str(cell) in ("nan", "<NA>") else cell
