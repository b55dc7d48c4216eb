"""Read, build and write POPE's questions."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from interp.data import tables
from interp.data.coco import Coco, CocoSample
from interp.data.records import Record, read_records
from interp.metrics.objects import CLASSES
from interp.metrics.pope import convert_label
from interp.utils.storage import PathLike, write_atomically
from interp.utils.validation import validate_integer

SUBSETS = ("random", "popular", "adversarial")
LABEL_FIELDS = ("label", "gt", "gt_ans", "gt_answer", "ground_truth", "target", "present")
SUBSET_OPTION = "subset= (--subset on the command line)"
_POSITIVES_PER_IMAGE = 3


@dataclass(frozen=True)
class PopeQuestion:
    """One yes-or-no question about a COCO image."""

    question_id: int
    """The question's id within its subset."""
    image_id: int
    """The COCO id of the image."""
    text: str
    """The question."""
    present: bool
    """Whether the correct answer is yes."""


def read_questions(path: PathLike, subset: str | None = None) -> list[PopeQuestion]:
    """Read one subset's questions, in the schema of POPE, RePOPE or the hub's POPE dataset.

    Args:
        path: A file with `question_id`, `image`, `text` or `question`, and `label` or `answer`.
        subset: The subset to select, if the file's `category` field has several.

    Returns:
        The questions, in file order.

    Raises:
        ValueError: A record is malformed, an id is repeated, or `subset` is missing or unknown.
    """
    subsets = read_question_file(path)
    if subset is None and len(subsets) == 1:
        return next(iter(subsets.values()))
    if subset is None or subset not in subsets:
        raise ValueError(
            f"{path} has the subsets {list(subsets)}, and subset is {subset!r}. "
            f"Select one with {SUBSET_OPTION}."
        )
    return subsets[subset]


def read_subsets(folder: PathLike) -> dict[str, list[PopeQuestion]]:
    """Read the questions of all subsets.

    Args:
        folder: A directory of POPE's or RePOPE's three files, or one file with a `category` field.

    Returns:
        The questions by subset name.

    Raises:
        FileNotFoundError: A subset's file is missing.
        ValueError: A file is malformed, or the directory has both POPE's and RePOPE's files.
    """
    directory = Path(folder).expanduser()
    if not directory.is_dir():
        return read_question_file(directory)
    subsets = {}
    for name in SUBSETS:
        paths = sorted(directory.glob(f"coco_*pope_{name}.json"))
        if len(paths) > 1:
            raise ValueError(
                f"{directory} has both {paths[0].name} and {paths[1].name}. Pass one file, or a "
                "directory that contains only one edition."
            )
        subsets[name] = read_questions(paths[0] if paths else directory / f"coco_pope_{name}.json")
    return subsets


def read_question_file(path: PathLike) -> dict[str, list[PopeQuestion]]:
    """Group a file's questions by the subset in each record, or else by the file name."""
    stem = Path(path).stem
    default_names = [name for name in SUBSETS if stem.endswith(f"pope_{name}")] or [stem]
    subsets: dict[str, dict[int, PopeQuestion]] = defaultdict(dict)
    for record in read_records(path):
        question = PopeQuestion(
            record.get_integer("question_id"),
            record.get_image_id(),
            record.get_text("question", "text"),
            parse_label(record),
        )
        for name in get_subset_names(record) or default_names:
            if subsets[name].setdefault(question.question_id, question) != question:
                raise ValueError(
                    f"{record.location}: question_id {question.question_id} occurs twice. Save "
                    "one subset per file, or name each record's subset in a category field."
                )
    return {name: list(questions.values()) for name, questions in subsets.items()}


def parse_label(record: Record) -> bool:
    """Return whether the record's ground truth is yes, or raise ValueError if it has none."""
    name = record.get_field_name(*LABEL_FIELDS, "answer")
    label = convert_label(record.fields[name])
    if label is None:
        raise ValueError(
            f"{record.location}: {name} must be yes or no, got {record.fields[name]!r:.80}."
        )
    return label


def get_subset_names(record: Record) -> list[str]:
    """Return the record's subsets. VLMEvalKit lists several for a question that they share."""
    if record.fields.get("subset"):
        return [str(record.fields["subset"]).strip().lower()]
    categories = str(record.fields.get("category")).lower().split(",")
    return [name for name in map(str.strip, categories) if name in SUBSETS]


def write_questions(questions: Iterable[PopeQuestion], coco: Coco, path: PathLike) -> None:
    """Write questions in POPE's format.

    Args:
        questions: The questions.
        coco: The dataset that supplies each image's file name.
        path: The output file. It is CSV or TSV for those extensions, and otherwise JSON Lines.

    Raises:
        KeyError: A question's image is not in `coco`.
    """
    file_names = {sample.image_id: Path(sample.path).name for sample in coco}
    records = (
        {
            "question_id": question.question_id,
            "image": file_names[question.image_id],
            "text": question.text,
            "label": "yes" if question.present else "no",
        }
        for question in questions
    )
    if Path(path).suffix.lower() in tables.SUFFIXES:
        tables.write_rows(records, path)
    else:
        write_atomically(path, "".join(f"{json.dumps(record)}\n" for record in records).encode())


def pope_questions(
    coco: Iterable[CocoSample], subset: str = "random", n_images: int | None = 500, seed: int = 0
) -> list[PopeQuestion]:
    """Build POPE's questions: three on present objects and three on absent ones per image.

    For one `seed`, the three subsets have the same images and present objects.

    Args:
        coco: The images. Those with fewer than three classes are skipped.
        subset: How absent objects are selected: at "random", the most "popular", or the
            "adversarial" ones that co-occur most with the present object.
        n_images: The maximum number of images. None selects all.
        seed: The random seed.

    Returns:
        The questions, alternating between present and absent objects.

    Raises:
        ValueError: `subset` is unknown, `n_images` is less than 1, or no image has three classes.
    """
    if subset not in SUBSETS:
        raise ValueError(f"subset must be one of {', '.join(SUBSETS)}; got {subset!r}.")
    samples = Coco(
        sample
        for sample in coco
        if _POSITIVES_PER_IMAGE <= len(sample.objects) <= len(CLASSES) - _POSITIVES_PER_IMAGE
    )
    if not samples:
        raise ValueError("POPE needs images with three or more object classes, and coco has none.")
    image_count = (
        len(samples) if n_images is None else validate_integer("n_images", n_images, low=1)
    )
    samples = samples.sample(min(image_count, len(samples)), seed)
    frequencies = Counter(name for sample in samples for name in sorted(sample.objects))
    cooccurrences: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in samples:
        for name in sample.objects:
            cooccurrences[name].update(sorted(sample.objects))
    questions: list[PopeQuestion] = []
    for sample in samples:
        rng, excluded = random.Random(f"{seed} {sample.image_id}"), set(sample.objects)
        for positive in rng.sample(sorted(excluded), _POSITIVES_PER_IMAGE):
            rankings = {"popular": frequencies, "adversarial": cooccurrences[positive]}
            ranking = rankings.get(subset, Counter()).most_common()
            negative = next((name for name, _ in ranking if name not in excluded), None)
            negative = negative or rng.choice(
                sorted(set(frequencies) - excluded or CLASSES - excluded)
            )
            excluded.add(negative)
            for name in (positive, negative):
                text = f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in the image?"
                questions.append(
                    PopeQuestion(len(questions) + 1, sample.image_id, text, name == positive)
                )
    return questions
