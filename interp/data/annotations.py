"""Parse CHAIR's ground truth from COCO's annotation files, and cache it for large files."""

import contextlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from interp.data.json_files import parse_image_id, read_object
from interp.metrics.objects import normalize_classes
from interp.utils.storage import get_cache_directory, hash_values, write_atomically

_FORMAT = 2
_MIN_CACHED_FILE_BYTES = 20_000_000


class ImageAnnotation(NamedTuple):
    image_id: int
    file_name: str
    categories: list[str]
    references: list[str]
    file_index: int


def read_image_annotations(directory: Path, split: str) -> list[ImageAnnotation]:
    """Return the annotations of each image of `split`, sorted by image id."""
    files = [directory / f"instances_{split}.json", *directory.glob(f"captions_{split}.json")]
    if sum(file.stat().st_size for file in files) < _MIN_CACHED_FILE_BYTES:
        return _parse_annotations(*files)
    # This module's source is part of the key, because it determines the entries.
    checksums = [xxh3_128_hexdigest(file.read_bytes()) for file in (Path(__file__), *files)]
    cache_path = (
        get_cache_directory() / "annotations" / f"{_FORMAT}-{hash_values(*checksums)[:32]}.json"
    )
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Missing or corrupt.
        content = json.loads(cache_path.read_bytes())
        if content["checksum"] == _compute_checksum(content["entries"]):
            return list(map(ImageAnnotation._make, content["entries"]))
    entries = _parse_annotations(*files)
    content = {"checksum": _compute_checksum(entries), "entries": entries}
    with contextlib.suppress(OSError):  # The cache only saves time.
        write_atomically(cache_path, json.dumps(content).encode())
    return entries


def _compute_checksum(entries: list[Any]) -> str:
    return xxh3_128_hexdigest(json.dumps(entries).encode())


def parse_class_names(names: object, location: str) -> frozenset[str]:
    """Validate that `names` is a list, and return it as normalized COCO class names."""
    if not isinstance(names, list):
        raise ValueError(f"{location}: expected a list of class names, got {names!r}.")
    return normalize_classes(names, location)


def _parse_annotations(
    instances_file: Path, captions_file: Path | None = None
) -> list[ImageAnnotation]:
    location = str(instances_file)
    try:
        instances = read_object(instances_file)
        class_names = {
            category["id"]: min(parse_class_names([category["name"]], location))
            for category in instances["categories"]
        }
        category_ids = _group_by_image(instances, "category_id", location)
        file_names = {
            parse_image_id(image["id"], location): image["file_name"]
            for image in instances["images"]
        }
        captions = (
            read_object(captions_file) if captions_file else {"images": [], "annotations": []}
        )
        references = _group_by_image(captions, "caption", str(captions_file))
        file_indices = {
            parse_image_id(image["id"], location): index
            for index, image in enumerate(captions["images"])
        }
        return [
            ImageAnnotation(
                image_id,
                name,
                sorted({class_names[category] for category in category_ids[image_id]}),
                references[image_id],
                file_indices.get(image_id, 0),
            )
            for image_id, name in sorted(file_names.items())
        ]
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{instances_file} or its captions file is not in COCO's format: {error!r}."
        ) from None


def _group_by_image(content: dict[str, Any], field: str, location: str) -> dict[int, list[Any]]:
    image_ids = {image["id"]: parse_image_id(image["id"], location) for image in content["images"]}
    values = defaultdict(list)
    for annotation in content["annotations"]:
        if annotation["image_id"] not in image_ids:
            raise ValueError(
                f"{location} annotates image {annotation['image_id']!r}, which is not in its "
                "images list."
            )
        values[image_ids[annotation["image_id"]]].append(annotation[field])
    return values
