"""Input files for the benchmarks."""

import shutil
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import interp


def copy_images(images, count, directory):
    """Write `count` files that repeat `images`. The engine shares no work between two paths."""
    return interp.Coco(
        replace(
            image, image_id=index, path=shutil.copy(image.path, Path(directory, f"{index}.jpg"))
        )
        for index, image in enumerate(islice(cycle(images), count))
    )
