"""Export a result's tables to a directory, without deleting or overwriting a user's file."""

import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from interp.data.captions import write_captions
from interp.data.json_files import read_object
from interp.data.tables import read_rows, write_rows
from interp.experiments.image_records import get_image_names
from interp.utils.storage import PathLike, hash_values, write_atomically

if TYPE_CHECKING:
    from interp.experiments.pope_result import PopeResult
    from interp.experiments.result import Result

_MANIFEST = ".interp-export.json"


def export_caption_result(result: "Result", directory: PathLike) -> Path:
    """Implement `Result.export` for a result whose paths are redacted."""

    def write_files(staging: Path) -> None:
        captions, example_count = result.captions, len(result.examples)
        if not result.labelled:
            names = get_image_names(result.photos)
            captions = captions.assign(image=names * len(result.generations))
        write_rows(result.table.to_dict("records"), staging / "table.csv")
        write_rows(captions.to_dict("records"), staging / "captions.csv")
        records = captions.filter(["image_id", "image", "prompt", "caption"]).to_dict("records")
        for index, name in enumerate(result.generations):
            write_captions(
                records[index * example_count : (index + 1) * example_count],
                staging / _get_caption_file_name(index, name),
            )

    return _replace_export(directory, write_files)


def export_pope_result(result: "PopeResult", directory: PathLike) -> Path:
    """Implement `PopeResult.export` for a result whose paths are redacted."""

    def write_files(staging: Path) -> None:
        write_rows(result.table.to_dict("records"), staging / "table.csv")
        write_rows(result.answers.to_dict("records"), staging / "answers.csv")

    return _replace_export(directory, write_files)


def _replace_export(directory: PathLike, write_files: Callable[[Path], None]) -> Path:
    """Move the files that `write_files` creates into `directory`, and delete the previous export's.

    A manifest in `directory` lists each exported file with a digest of its content. A file that is
    not listed, or has been edited since, belongs to the user.

    Raises:
        FileExistsError: An exported file would overwrite a user's file. Nothing has been changed.
    """
    root = Path(directory).expanduser()
    root.mkdir(parents=True, exist_ok=True)
    previous_files = _find_exported_files(root)
    with tempfile.TemporaryDirectory(prefix=".interp-export-", dir=root) as temporary_directory:
        staging = Path(temporary_directory)
        write_files(staging)
        new_files = {path.name: _hash_file(path) for path in sorted(staging.iterdir())}
        for name, content_hash in new_files.items():
            target = root / name
            if (
                name not in previous_files
                and target.exists()
                and _hash_file(target) != content_hash
            ):
                raise FileExistsError(
                    f"Exporting would overwrite {target}, which no export wrote or which was "
                    "edited afterwards. Move that file, or export to another directory."
                )
        # Both exports are listed until the move is complete, in case it is interrupted.
        _write_manifest(root, [*previous_files.items(), *new_files.items()])
        for name in previous_files:
            (root / name).unlink()
        for name in new_files:
            (staging / name).replace(root / name)
    _write_manifest(root, list(new_files.items()))
    return root


def _get_caption_file_name(index: int, condition: object) -> str:
    """Return the name of the JSON Lines file for the condition in row `index` of the table."""
    stem = re.sub(r"[^\w.-]+", "_", str(condition))[:60]
    return f"{index:02}-{stem}.jsonl"


def _find_exported_files(root: Path) -> dict[str, str]:
    """Return the name and digest of each unmodified file that an export wrote in `root`."""
    if (root / _MANIFEST).exists():
        entries = {tuple(entry) for entry in read_object(root / _MANIFEST).get("files", [])}
        names = {name for name, _ in entries}
    else:
        entries, names = None, _list_files_without_manifest(root)
    hashes = {x.name: _hash_file(x) for x in root.iterdir() if x.name in names and x.is_file()}
    return dict(entry for entry in hashes.items() if entries is None or entry in entries)


def _list_files_without_manifest(root: Path) -> set[str]:
    """Derive the file names of an export by interp 0.1.0, which had no manifest, from its table."""
    try:
        rows = read_rows(root / "table.csv", ["condition"])
    except (OSError, ValueError):
        return set()
    if {"condition", "subset", "auroc", "edition"} <= set(rows[0]):
        return {"table.csv", "answers.csv"}
    if {"condition", "baseline_cut_chair_s", "flag"} <= set(rows[0]):
        names = {_get_caption_file_name(index, row["condition"]) for index, row in enumerate(rows)}
        return {"table.csv", "captions.csv", *names}
    return set()


def _hash_file(path: Path) -> str:
    return hash_values(path.read_bytes())


def _write_manifest(root: Path, entries: list[tuple[str, str]]) -> None:
    write_atomically(root / _MANIFEST, json.dumps({"files": entries}).encode())
