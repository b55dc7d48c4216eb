"""Load COCO images with their ground-truth object classes."""

import random
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import overload

from interp.data.annotations import parse_class_names, read_image_annotations
from interp.data.json_files import parse_image_id, read_object
from interp.metrics.objects import find_mentions, normalize_classes
from interp.utils.storage import PathLike
from interp.utils.validation import validate_integer


@dataclass(frozen=True)
class CocoSample:
    """One labelled image. Every function that takes an image accepts it.

    Raises:
        ValueError: An item of `categories` is not a COCO class.
    """

    image_id: int
    """The id in the annotations."""
    path: Path
    """The image file."""
    categories: frozenset[str]
    """The classes of the image's instance annotations."""
    references: tuple[str, ...] = field(default=(), repr=False)
    """Captions written by COCO's annotators."""
    listed_at: int = field(default=0, repr=False, compare=False)
    """The image's index in the `images` list of the captions file."""

    def __post_init__(self) -> None:
        categories = normalize_classes(self.categories, f"categories of image {self.image_id}")
        object.__setattr__(self, "categories", categories)

    @cached_property
    def objects(self) -> frozenset[str]:
        """CHAIR's ground truth: `categories`, and the classes that `references` mention."""
        mentioned_classes = (
            mention.category for text in self.references for mention in find_mentions(text)
        )
        return self.categories.union(mentioned_classes)


class Coco(Sequence[CocoSample]):
    """A sequence of labelled images. Its slices, samples and splits are also `Coco` objects.

    Args:
        samples: The images, in order.
    """

    def __init__(self, samples: Iterable[CocoSample]) -> None:
        self._samples = tuple(samples)

    def __len__(self) -> int:
        return len(self._samples)

    @overload
    def __getitem__(self, index: int) -> CocoSample: ...
    @overload
    def __getitem__(self, index: slice) -> "Coco": ...
    def __getitem__(self, index: int | slice) -> "CocoSample | Coco":
        return Coco(self._samples[index]) if isinstance(index, slice) else self._samples[index]

    def __repr__(self) -> str:
        return f"Coco({len(self)} images)"

    @property
    def truth(self) -> Mapping[int, frozenset[str]]:
        """The ground-truth classes by image id, as `chair` takes them."""
        return _LazyGroundTruth(self)

    def sample(self, n: int, seed: int = 0, *, in_file_order: bool = False) -> "Coco":
        """Draw a random sample without replacement.

        Args:
            n: The sample size.
            seed: The random seed.
            in_file_order: Whether the population is in the order of the captions file, as in SSL's
                code. By default it is sorted by image id.

        Returns:
            The sampled images.

        Raises:
            ValueError: `n` is negative or exceeds the number of images.
        """
        n = validate_integer("the sample size", n, high=len(self))
        population = sorted(
            self._sort_by_id(), key=lambda sample: in_file_order and sample.listed_at
        )
        return Coco(random.Random(seed).sample(population, n))

    def split(self, *sizes: int, seed: int = 0) -> tuple["Coco", ...]:
        """Shuffle the images, and partition them into disjoint groups.

        Args:
            *sizes: The size of each group except the last.
            seed: The random seed.

        Returns:
            One group per size, and a final group with the remaining images.

        Raises:
            ValueError: A size is negative, or their sum exceeds the number of images.
        """
        boundaries = [0, *accumulate(validate_integer("a group's size", size) for size in sizes)]
        validate_integer("the groups' total size", boundaries[-1], high=len(self))
        shuffled = self._sort_by_id()
        random.Random(seed).shuffle(shuffled)
        return tuple(
            Coco(shuffled[start:stop]) for start, stop in pairwise([*boundaries, len(self)])
        )

    def _sort_by_id(self) -> list[CocoSample]:
        return sorted(self._samples, key=lambda sample: sample.image_id)


class _LazyGroundTruth(Mapping[int, frozenset[str]]):
    """Parses an image's reference captions only when its id is looked up."""

    def __init__(self, samples: Iterable[CocoSample]) -> None:
        self._samples = {sample.image_id: sample for sample in samples}

    def __getitem__(self, image_id: int) -> frozenset[str]:
        return self._samples[image_id].objects

    def __iter__(self) -> Iterator[int]:
        return iter(self._samples)

    def __len__(self) -> int:
        return len(self._samples)


def load_coco(path: PathLike, split: str | None = None, *, truth: PathLike | None = None) -> Coco:
    """Load a COCO dataset.

    Args:
        path: The directory that contains `annotations/instances_<split>.json`. The images are in
            `<split>/`, `images/<split>/`, `images/` or the directory itself.
        split: The split's name. By default the only split, or else the only validation split.
        truth: A JSON file that maps image ids to classes, and replaces the annotations' ground
            truth.

    Returns:
        The images, sorted by id.

    Raises:
        FileNotFoundError: `path` has no instances file.
        ValueError: `split` is unknown or ambiguous, a file is malformed, or `truth` lacks an image.
    """
    root = Path(path).expanduser().absolute()
    split = _select_split(root, split)
    image_directory = next(
        directory
        for directory in (root / split, root / "images" / split, root / "images", root)
        if directory.is_dir()
    )
    samples = [
        CocoSample(
            image_id, image_directory / name, frozenset(categories), tuple(references), listed_at
        )
        for image_id, name, categories, references, listed_at in read_image_annotations(
            root / "annotations", split
        )
    ]
    if truth is not None:
        ground_truth = load_truth(truth)
        if missing := [
            sample.image_id for sample in samples if sample.image_id not in ground_truth
        ]:
            raise ValueError(f"{truth} lacks {len(missing)} of the images, such as {missing[0]}.")
        return Coco(
            replace(sample, categories=ground_truth[sample.image_id], references=())
            for sample in samples
        )
    if uncaptioned_count := sum(not sample.references for sample in samples):
        warnings.warn(
            f"{uncaptioned_count} of {len(samples)} images have no reference captions in "
            f"captions_{split}.json, so their ground truth has only the instance annotations and "
            "CHAIR may be slightly overestimated. Add the captions, or pass truth, a JSON map of "
            "image id to classes.",
            stacklevel=2,
        )
    return Coco(samples)


def load_truth(path: PathLike, split: str | None = None) -> Mapping[int, frozenset[str]]:
    """Load the ground truth for `chair`.

    Args:
        path: A COCO directory, or a JSON file that maps image ids to classes.
        split: As in `load_coco`. Valid only for a directory.

    Returns:
        The classes by image id.

    Raises:
        FileNotFoundError: `path` does not exist, or is a directory with no instances file.
        ValueError: `split` is invalid, the file is malformed, an id is repeated or a class is
            unknown.
    """
    if Path(path).expanduser().is_dir():
        return load_coco(path, split).truth
    if split is not None:
        raise ValueError(
            f"split={split!r} applies only to a COCO directory, and {path} is not a directory."
        )
    entries = read_object(path)
    if "annotations" in entries:
        raise ValueError(
            f"{path} is an annotation file. Pass the directory that contains annotations/."
        )
    truth = {}
    for key, names in entries.items():
        image_id = parse_image_id(key, str(path))
        if image_id in truth:
            raise ValueError(f"{path} lists image {image_id} twice. Keep one entry.")
        truth[image_id] = parse_class_names(names, f"{path}, image {key}")
    return truth


def _select_split(root: Path, split: str | None) -> str:
    files = sorted(root.glob("annotations/instances_*.json"))
    splits = [file.stem.removeprefix("instances_") for file in files]
    if not splits:
        raise FileNotFoundError(
            f"{root} has no annotations/instances_<split>.json. "
            "Pass the directory into which COCO's annotations were extracted."
        )
    if split is None:
        choices = [name for name in splits if name.startswith("val")] or splits
    else:
        choices = [name for name in splits if name == split]
    if len(choices) != 1:
        raise ValueError(f"Choose a split of {root} from: {', '.join(splits)}.")
    return choices[0]
