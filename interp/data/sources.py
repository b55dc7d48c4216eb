"""Read the rows of a dataset, DataFrame, file or directory, without decoding its images."""

import io
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import count, repeat
from pathlib import Path
from typing import Any, Literal

import PIL.Image
from PIL import ImageOps

from interp.data import tables
from interp.data.embedded_images import EmbeddedImage
from interp.data.images import list_photos
from interp.data.json_files import read_values

Row = Mapping[str, Any]
_FILE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", *tables.SUFFIXES)
_METADATA_FILES = ("metadata.jsonl", "metadata.csv")
"""The table of an image directory, as in Hugging Face's `imagefolder` format."""
_BATCH_SIZE = 1000


def is_table(source: object) -> bool:
    """Return whether `source` has named columns, and so is not a collection of images."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return path.suffix.lower() in _FILE_SUFFIXES or _is_saved_dataset(path)
    return _is_instance(source, "pandas", "DataFrame") or _is_instance(
        source, "datasets", "Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict"
    )


def read_source(source: Any, column_names: Collection[str]) -> Iterable[Row]:
    """Return the rows of `source`. `column_names` identify the header row of a CSV or XLSX file."""
    if isinstance(source, str | os.PathLike):
        return _read_path(Path(source).expanduser(), column_names)
    if _is_instance(source, "pandas", "DataFrame"):
        if source.columns.has_duplicates:
            raise ValueError(f"The DataFrame repeats a column name: {list(source)}. Rename one.")
        return source.to_dict("records")
    if _is_instance(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise ValueError(f"The dataset has the splits {list(source)}. Select one (--split).")
    if _is_instance(source, "datasets", "Dataset") and not _transforms_images(source):
        return _iter_arrow_rows(source)
    if _is_instance(source, "datasets", "Dataset", "IterableDataset"):
        return ({name: _write_images(value) for name, value in row.items()} for row in source)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise TypeError(
            "source must be a Hugging Face dataset, a DataFrame, a list of dicts, a file or a "
            f"directory, got {type(source).__name__}."
        )
    return source


def _is_instance(value: object, module_name: str, *class_names: str) -> bool:
    """Test for a library's classes without importing it."""
    module = sys.modules.get(module_name)
    return bool(module) and isinstance(value, tuple(getattr(module, x) for x in class_names))


def _read_path(path: Path, column_names: Collection[str]) -> Iterable[Row]:
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. For a dataset on the Hugging Face Hub, pass the result of "
            "datasets.load_dataset."
        )
    if path.is_dir():
        return _read_directory(path, column_names)
    if path.suffix.lower() == ".parquet":
        from datasets import Dataset

        return read_source(Dataset.from_parquet(str(path)), column_names)
    if path.suffix.lower() in tables.SUFFIXES:
        rows = tables.read_rows(path, set(map(tables.normalize_field_name, column_names)))
        return [{name: cell.lstrip(" ") for name, cell in row.items() if name} for row in rows]
    return [row for x in read_values(path) for row in (x if isinstance(x, list) else [x])]


def _is_saved_dataset(path: Path) -> bool:
    """Return whether `path` is a directory that `save_to_disk` wrote."""
    has_split = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return has_split or (path / "dataset_dict.json").is_file()


def _read_directory(directory: Path, column_names: Collection[str]) -> Iterable[Row]:
    if _is_saved_dataset(directory):
        from datasets import load_from_disk

        return read_source(load_from_disk(str(directory)), column_names)
    for name in _METADATA_FILES:
        if (directory / name).is_file():
            return _read_path(directory / name, column_names)
    return [{"image": path.name} for path in list_photos(directory)]


def _transforms_images(dataset: Any) -> bool:
    """Return whether the dataset's rows may differ from the images that it stores."""
    features = [getattr(feature, "feature", feature) for feature in dataset.features.values()]
    modes = {getattr(feature, "mode", None) for feature in features}
    return dataset.format["type"] == "custom" or not modes <= {None, "RGB"}


def _iter_arrow_rows(dataset: Any) -> Iterator[Row]:
    """Yield rows whose images are undecoded views of the dataset's Arrow buffers."""
    from datasets import Image

    image_columns = [
        name
        for name, feature in dataset.features.items()
        if isinstance(getattr(feature, "feature", feature), Image)
    ]
    other_columns = dataset.with_format(None).remove_columns(image_columns)
    arrow_columns = dataset.with_format("arrow").select_columns(image_columns)
    for start in range(0, len(dataset), _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        columns = other_columns[rows] if other_columns.column_names else {}
        for name in image_columns:
            chunks, row_indices = arrow_columns[rows][name].chunks, count(start)
            columns[name] = [
                x for chunk in chunks for x in _iter_arrow_images(chunk, name, row_indices)
            ]
        yield from (dict(zip(columns, x, strict=True)) for x in zip(*columns.values(), strict=True))


def _iter_arrow_images(array: Any, column: str, row_indices: Iterator[int]) -> Iterator[Any]:
    """Yield each cell of an array of `datasets.Image` values, or of lists of them."""
    import pyarrow as pa

    if not isinstance(array, pa.StructArray):
        for cell, row_index in zip(array, row_indices, strict=False):
            images = _iter_arrow_images(cell.values, column, repeat(row_index))
            yield list(images) if cell.is_valid else None
        return
    fields = dict(zip(array.type.names, array.flatten(), strict=True))
    contents = fields["bytes"]
    # Indexing the array would copy the bytes, whereas slicing its data buffer does not.
    _, offset_buffer, data_buffer = contents.buffers()
    offset_format: Literal["q", "i"] = "q" if pa.types.is_large_binary(contents.type) else "i"
    offsets = memoryview(offset_buffer or b"").cast(offset_format)[contents.offset :]
    cells = zip(contents.is_valid().to_pylist(), fields["path"].to_pylist(), strict=True)
    for index, (has_content, path) in enumerate(cells):
        location = f"row {next(row_indices)}, column {column!r}"
        if has_content:
            yield EmbeddedImage(data_buffer[offsets[index] : offsets[index + 1]], location)
        else:
            yield path


def _write_images(value: Any) -> Any:
    """Replace decoded images with lossless files in the cache, since a stream is read only once."""
    if isinstance(value, list):
        return list(map(_write_images, value))
    if not isinstance(value, PIL.Image.Image):
        return value
    file_format = "TIFF" if value.mode in ("CMYK", "YCbCr", "I", "F") else "PNG"
    ImageOps.exif_transpose(value).save(buffer := io.BytesIO(), file_format, compress_level=1)
    return Path(EmbeddedImage(buffer.getvalue(), "a streamed row"))
