"""List, validate and load image inputs as RGB images."""

import contextlib
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from interp.data.coco import Coco, CocoSample
from interp.data.embedded_images import EmbeddedImage
from interp.utils.storage import PathLike

ImageLike = PathLike | Image.Image | CocoSample
ImageInput = ImageLike | Sequence[ImageLike] | None
"""The images of one prompt: one image, a tuple or list of several, or None."""

_SUFFIXES = ".jpg .jpeg .jfif .png .webp .avif .bmp .gif .tif .tiff .ppm .pgm .jp2 .heic .heif .jxl"
"""The last three need a Pillow plugin. Listing them gives an error instead of a silent skip."""
_FILE_TYPES = (str, os.PathLike, CocoSample)
_MAX_LISTED_IMAGES = 20
_valid_file_versions: set[Hashable] = set()


def list_photos(folder: PathLike) -> list[Path]:
    """List the image files in a directory, excluding hidden files and subdirectories.

    Args:
        folder: The directory.

    Returns:
        The paths, sorted by name.

    Raises:
        FileNotFoundError: `folder` does not exist.
        ValueError: `folder` contains no image files.
    """
    directory, suffixes = Path(folder).expanduser(), _SUFFIXES.split()
    files = (file for file in directory.iterdir() if not file.name.startswith("."))
    if image_paths := sorted(file for file in files if file.suffix.lower() in suffixes):
        return image_paths
    raise ValueError(
        f"{directory} contains no images. Pass the directory of the image files; for COCO, use "
        "load_coco."
    )


def list_inputs(images: Any) -> list[Any]:
    """Return one item per prompt. A directory expands to its image files."""
    if isinstance(images, str | os.PathLike) and _get_path(images).is_dir():
        return list_photos(images)
    is_batch = isinstance(images, Iterable) and not isinstance(images, str)
    return list(images) if is_batch else [images]


def normalize_images(images: ImageLike | Iterable[ImageInput] | None) -> list[ImageInput]:
    """Return one image input per prompt, after validating that every image can be decoded."""
    validate_images(inputs := list_inputs(images))
    return inputs


def validate_images(inputs: Sequence[ImageInput]) -> None:
    """Decode each distinct image, and raise an error that names the inputs for which that fails."""
    first_uses: dict[Hashable, tuple[int, Any]] = {}
    for index, image_input in enumerate(inputs):
        for image in split_images(image_input):
            key = image if isinstance(image, str | Path) else id(image)
            first_uses.setdefault(key, (index, image))
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(_validate_image, image) for _, image in first_uses.values()]
    failures = [
        (index, image, error)
        for (index, image), future in zip(first_uses.values(), futures, strict=True)
        if (error := future.exception())
    ]
    if not failures:
        return
    (index, _, error), *others = failures
    message = f"Example {index} (counted from 0): {error}" if len(inputs) > 1 else str(error)
    if others:
        names = [f"{_get_short_name(x)} (example {i})" for i, x, _ in others[:_MAX_LISTED_IMAGES]]
        message += f" {len(others)} more cannot be read: {', '.join(names)}."
    raise type(error)(message)


def split_images(image_input: ImageInput) -> tuple[Any, ...]:
    """Return the images of one prompt as a tuple."""
    return (
        ()
        if image_input is None
        else tuple(image_input)
        if isinstance(image_input, tuple | list | Coco)
        else (image_input,)
    )


def validate_labelled_images(images: Iterable[CocoSample]) -> Coco:
    """Return `images` as a `Coco`, or raise if it is empty or has an unlabelled image."""
    inputs = normalize_images(images)
    samples = [image for image in inputs if isinstance(image, CocoSample)]
    if len(samples) < len(inputs):
        raise TypeError("Detecting hallucinations needs labels. Pass images from load_coco.")
    if not samples:
        raise ValueError("images is empty. Pass at least one image.")
    return Coco(samples)


def get_image_keys(image_input: ImageInput) -> tuple[Hashable, ...]:
    """Return a key per image: its path, or for a PIL image its `id`, valid while it is alive."""
    return tuple(
        id(x) if isinstance(x, Image.Image) else _get_path(x) for x in split_images(image_input)
    )


@contextlib.contextmanager
def name_image_errors(image_input: ImageInput) -> Iterator[None]:
    """Add the images' files to the message of a `ValueError` that is raised within the context."""
    try:
        yield
    except ValueError as error:
        if names := [
            _describe_file(x) for x in split_images(image_input) if isinstance(x, _FILE_TYPES)
        ]:
            raise ValueError(f"For the image {', '.join(names)}: {error}") from error
        raise


def load_images(image_input: ImageInput) -> list[Image.Image]:
    """Apply `load_image` to each image of one prompt."""
    return [load_image(image) for image in split_images(image_input)]


def load_image(image: ImageLike) -> Image.Image:
    """Return the image in RGB, with its EXIF rotation applied and transparency made white."""
    if isinstance(image, Image.Image):
        _validate_pixel_mode(image)
        return _convert_to_rgb(image)
    with _open_image(image) as image_file:
        return _convert_to_rgb(image_file)


def _get_path(image: object) -> Path:
    if isinstance(image, CocoSample):
        return Path(image.path)
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    raise TypeError(
        f"An image must be a path, a PIL image or a COCO sample, got {type(image).__name__}. "
        "Wrap an array in PIL.Image.fromarray."
    )


def _describe_file(image: object) -> str:
    file = image.path if isinstance(image, CocoSample) else image
    return f"in {file.location}" if isinstance(file, EmbeddedImage) else str(_get_path(file))


def _get_short_name(image: object) -> str:
    return Path(_describe_file(image)).name if isinstance(image, _FILE_TYPES) else "an object"


def _validate_image(image: Any) -> None:
    """Decode the image to detect truncation. JPEG files use their smallest scale, for speed."""
    if isinstance(image, Image.Image):
        with _name_decoding_errors("object"):
            _validate_pixel_mode(image)
            image.load()
        return
    path = _get_path(image)
    status = path.stat() if path.exists() else None
    file_version = status and (path, status.st_size, status.st_ctime_ns)
    if file_version not in _valid_file_versions:
        with _open_image(image) as image_file:
            image_file.draft(None, (1, 1))
            image_file.load()
        _valid_file_versions.add(file_version)


@contextlib.contextmanager
def _open_image(image: object) -> Iterator[Image.Image]:
    path = _get_path(image)
    if not path.exists():
        raise FileNotFoundError(f"The image {path} does not exist. Check the path, or omit it.")
    with _name_decoding_errors(_describe_file(image)), Image.open(path) as image_file:
        _validate_pixel_mode(image_file)
        yield image_file


@contextlib.contextmanager
def _name_decoding_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise ValueError(f"The image {name} is too large. Scale it down. {error}") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's decoders raise all three.
        raise ValueError(
            f"Cannot read the image {name}: {error}. Replace it, or omit it."
        ) from None


def _validate_pixel_mode(image: Image.Image) -> None:
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no fixed range, so the image must be 8 or 16-bit")


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip these to 8 bits, not scale them.
        image = image.convert("I").point(lambda level: level / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
