"""Identify a result's images in files that are shared, without their directories.

A saved result has each image's file name and a digest of its directory. The cache directory maps
that digest back to the directory, so the result finds its images on the machine that saved it.
"""

import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image
from xxhash import xxh3_128_hexdigest

from interp.data.coco import Coco, CocoSample
from interp.data.examples import Example
from interp.data.images import ImageInput, get_image_keys, split_images
from interp.metrics.objects import normalize_classes
from interp.utils.storage import find_image_directory, register_image_directory


def get_image_names(images: Sequence[ImageInput]) -> list[str]:
    """Return the file names of each prompt's images, joined by commas. A PIL image has none."""
    return [", ".join(name for _, name in files) for files in _split_paths(images)]


def assign_image_ids(images: Sequence[ImageInput]) -> list[int]:
    """Return a number for each prompt, equal for prompts with the same files or the same pixels."""
    if all(isinstance(image, CocoSample) for image in images):
        return [image.image_id for image in images]  # type: ignore[union-attr]
    objects = {id(x): x for image in images for x in split_images(image)}
    keys = {
        key: xxh3_128_hexdigest(x.tobytes()) if isinstance(x, Image.Image) else get_image_keys(x)
        for key, x in objects.items()
    }
    ids: dict[Hashable, int] = {}
    return [
        ids.setdefault(tuple(keys[id(x)] for x in split_images(image)) or index, len(ids))
        for index, image in enumerate(images)
    ]


def find_example_indices(examples: Sequence[Example], items: Iterable[Any]) -> list[int]:
    """Return the index of each `Example` in `items`, and those of all examples of each image."""

    def get_key(item: Any) -> Hashable:
        if isinstance(item, Example):
            return id(item)
        return item if isinstance(item, CocoSample) else get_image_keys(item)

    indices_by_key = defaultdict(list)
    for index, example in enumerate(examples):
        indices_by_key[get_key(example)].append(index)
        indices_by_key[get_key(example.image)].append(index)
    keys = dict.fromkeys(map(get_key, list(items)))
    if not keys or not keys.keys() <= indices_by_key.keys():
        raise ValueError(
            "photos is empty, or has an item that was not captioned. Pass a subset of "
            "result.photos or of result.examples."
        )
    return [index for key in keys for index in indices_by_key[key]]


def serialize_images(images: Sequence[ImageInput]) -> list[dict[str, Any]]:
    """Return a JSON record for each prompt's images, and record their directories in the cache."""
    register_directory, records = cache(register_image_directory), []
    for image, files in zip(images, _split_paths(images), strict=True):
        record: dict[str, Any] = {
            "files": [
                {"name": name, "directory_id": register_directory(directory)}
                for directory, name in files
            ]
        }
        names = ", ".join(name for _, name in files)
        if isinstance(image, CocoSample):
            record |= {"image_id": image.image_id, "path": names, "objects": sorted(image.objects)}
        else:
            record["image"] = names
        records.append(record)
    return records


def deserialize_images(
    records: Sequence[dict[str, Any]], result_directory: Path, image_directory: Path | None
) -> Sequence[ImageInput]:
    """Rebuild the images from their records.

    Args:
        records: The output of `serialize_images`, or earlier records that have only a full path.
        result_directory: The directory of images whose own directory is not in the cache.
        image_directory: If not None, the directory of all images.
    """

    @cache
    def find_directory(directory_id: str) -> Path:
        return find_image_directory(directory_id) or result_directory

    def resolve_paths(record: dict[str, Any], path_field: str) -> list[Path]:
        if "files" in record:
            return [
                (image_directory or find_directory(file["directory_id"])) / file["name"]
                for file in record["files"]
            ]
        paths = [Path(record[path_field])] if record[path_field] else []
        return [image_directory / path.name if image_directory else path for path in paths]

    if all("image_id" in record for record in records):
        return Coco(
            CocoSample(x["image_id"], Path(*resolve_paths(x, "path")), _read_classes(x))
            for x in records
        )
    path_lists = [resolve_paths(record, "image") for record in records]
    return [paths[0] if len(paths) == 1 else tuple(paths) or None for paths in path_lists]


def _read_classes(record: dict[str, Any]) -> frozenset[str]:
    """Return the record's ground truth. interp 0.1.0 also saved classes that CHAIR cannot find."""
    classes: set[str] = set()
    for name in record["objects"]:
        try:
            classes |= normalize_classes([name], "objects")
        except ValueError:
            warnings.warn(f"{name!r} is not a COCO class, so recall ignores it.", stacklevel=1)
    return frozenset(classes)


def _split_paths(images: Sequence[ImageInput]) -> list[list[tuple[Path, str]]]:
    """Return the directory and name of each image file of each prompt."""
    path_lists = [
        [
            Path(path).expanduser().absolute()
            for path in (getattr(image, "path", image) for image in split_images(prompt_images))
            if isinstance(path, str | os.PathLike)
        ]
        for prompt_images in images
    ]
    depth = _get_distinguishing_depth({path for paths in path_lists for path in paths})
    return [[_split_path(path, depth) for path in paths] for paths in path_lists]


def _split_path(path: Path, depth: int) -> tuple[Path, str]:
    index = max(1, len(path.parts) - depth)
    return Path(*path.parts[:index]), "/".join(path.parts[index:])


def _get_distinguishing_depth(paths: Collection[Path]) -> int:
    """Return 2 if files in different directories share a name, as cats/1.jpg and dogs/1.jpg do."""
    has_duplicates = len({path.name for path in paths}) < len(paths)
    return 2 if has_duplicates and Path.home() not in {path.parent for path in paths} else 1
