"""Load AMBER's examples, with the metric that scores them."""

from pathlib import Path
from typing import Any

from interp.data.examples import Example
from interp.data.json_files import read_object, read_text, read_values
from interp.metrics.amber import AmberDiscriminative, AmberGenerative
from interp.utils.storage import PathLike

_TYPE_PREFIXES = {
    "generative": ("generative",),
    "discriminative": ("discriminative", "relation"),
    "existence": ("discriminative-hallucination",),
    "attribute": ("discriminative-attribute",),
    "relation": ("discriminative-relation", "relation"),
}


def load_amber(
    directory: PathLike, image_directory: PathLike, task: str = "generative"
) -> tuple[list[Example], AmberGenerative | AmberDiscriminative]:
    """Load one task of AMBER (Wang et al., arXiv 2311.07397), for `compare` and the sweeps.

    Args:
        directory: The `data` directory of AMBER's repository, with `annotations.json`,
            `relation.json`, `safe_words.txt`, and `query_all.json` there or in `query/`.
        image_directory: The directory of `AMBER_1.jpg` to `AMBER_1004.jpg`.
        task: "generative", "discriminative", or a part of the latter: "existence", "attribute" or
            "relation".

    Returns:
        The examples, whose metadata is their annotation, and the metric for them. The generative
        metric is approximate; see `AmberGenerative`.

    Raises:
        FileNotFoundError: A file is missing.
        ValueError: `task` is unknown, or a file is malformed.
    """
    if task not in _TYPE_PREFIXES:
        raise ValueError(f"task={task!r} is unknown. Use one of: {', '.join(_TYPE_PREFIXES)}.")
    root, image_root = Path(directory).expanduser(), Path(image_directory).expanduser()
    annotations = _read_records(root / "annotations.json", {"id", "type", "truth"})
    query_path = root / ("query/query_all.json" if (root / "query").is_dir() else "query_all.json")
    queries = {x["id"]: x for x in _read_records(query_path, {"id", "image", "query"})}
    selected = [x for x in annotations if x["type"].startswith(_TYPE_PREFIXES[task])]
    if missing_ids := [x["id"] for x in selected if x["id"] not in queries]:
        raise ValueError(f"{query_path} lacks the id {missing_ids[0]}. Use AMBER's complete file.")
    examples = [
        Example(image_root / queries[x["id"]]["image"], queries[x["id"]]["query"], x)
        for x in selected
    ]
    if task != "generative":
        return examples, AmberDiscriminative()
    safe_words = read_text(root / "safe_words.txt").split()
    return examples, AmberGenerative(read_object(root / "relation.json"), safe_words)


def _read_records(path: Path, keys: set[str]) -> list[dict[str, Any]]:
    values = read_values(path)
    records = values[0] if isinstance(values[0], list) else values
    if not all(isinstance(record, dict) and record.keys() >= keys for record in records):
        raise ValueError(f"{path} must be a list of records with {sorted(keys)}, as AMBER's is.")
    return records
