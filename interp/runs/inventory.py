"""List, export and clear a cache directory. Only names that interp itself writes are matched."""

import json
import re
import shutil
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from interp.runs.captions import FILE_NAME, CaptionStore
from interp.utils.storage import write_atomically

EXPORTABLE_KINDS = ("captions", "activations")
RECOMPUTABLE_KINDS = (*EXPORTABLE_KINDS, "annotations", "benchmark")
KINDS = (*RECOMPUTABLE_KINDS, "judge", "images", "results")
_KEY = "[0-9a-f]{32}"
_EXPERIMENT = (
    "ssl-(chair|pope|judge|strength|fixed-alpha|reverse|layers|grid|time|latents)"
    "|skip-(greedy|sampled|beam|equal-length|breaks|attack|prompts|penalty)"
)
"""The names that `reproduce` accepts. Importing them would load torch."""
_NAME_PATTERNS = {
    "captions": rf"{re.escape(FILE_NAME)}(\.corrupt-[0-9a-f]{{8}})?",
    "activations": rf"{_KEY}|scratch-[a-z0-9_]{{8}}",
    "annotations": rf"\d-{_KEY}(-{_KEY})?\.json",
    "benchmark": rf"timing-{_KEY}\.json|vti-{_KEY}\.safetensors",
    "judge": r"[0-9a-f]{64}\.json",
    "images": rf"{_KEY}(\.[a-z0-9]+)?",
    "results": r"(captions(-\d+)?\.jsonl|(compare|sweep)(-\d+)?\.json|ssl(-\d+)?\.safetensors"
    r"|benchmark(-\d+)?\.(html|csv|json)"
    rf"|({_EXPERIMENT})(-\d+)?\.(csv|json|pdf))",
}
_ACTIVATION_FILE_PATTERN = (
    rf"about\.json|({_KEY}|\d+)\.safetensors|training-{_KEY}(\.lock)?|\.{_KEY}\.partial"
)


def list_entries(directory: Path, kind: str) -> list[dict[str, Any]]:
    """Return a row for each stored run or file, with the number of items that it contains."""
    entries: list[tuple[str, int, str]]
    if kind in EXPORTABLE_KINDS:
        entries = [
            (run_key, count, _summarize_run(about))
            for run_key, about, count in _list_runs(directory, kind)
        ]
    elif kind == "results":
        entries = [("", 1, path.name) for path in _list_paths(directory, kind)]
    else:
        count = len(_list_paths(directory, kind))
        entries = [("", count, "")] if count else []
    return [
        {"kind": kind, "run": run_key, "items": count, "what": summary}
        for run_key, count, summary in entries
    ]


def measure_size(directory: Path, kind: str) -> int:
    """Return the total size in bytes."""
    files = (file for path in _list_paths(directory, kind) for file in (path, *path.rglob("*")))
    return sum(file.stat().st_size for file in files if file.is_file())


def clear_entries(directory: Path, kind: str) -> None:
    """Delete what interp wrote, and leave every other file."""
    run_directories = _list_activation_directories(directory) if kind == "activations" else []
    for path in _list_paths(directory, kind):
        if path.name == FILE_NAME:
            CaptionStore(directory).clear()
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    for run_directory in run_directories:
        with suppress(OSError):  # It contains a user's file.
            run_directory.rmdir()


def export_runs(
    directory: Path, kinds: Collection[str], run_prefix: str, output_directory: Path
) -> list[dict[str, Any]]:
    """Write each run whose key starts with `run_prefix` to `output_directory/KIND/RUN`.

    Returns:
        A row for each run, with the number of items written.

    Raises:
        ValueError: No run matches.
        FileExistsError: The directory of a run exists already.
    """
    runs = [
        (kind, run_key, about, count, output_directory / kind / run_key)
        for kind in kinds
        for run_key, about, count in _list_runs(directory, kind)
        if re.fullmatch(_KEY, run_key) and run_key.startswith(run_prefix)
    ]
    if not runs:
        selection = f"run {run_prefix!r}" if run_prefix else " or ".join(kinds)
        raise ValueError(f"{directory} has no {selection} to export. See `interp cache list`.")
    if existing_targets := [target for *_, target in runs if target.exists()]:
        raise FileExistsError(f"{existing_targets[0]} exists. Pass another directory as --out.")
    rows = []
    for kind, run_key, about, stored_count, target in runs:
        write_atomically(target / "about.json", about)
        export = _export_captions if kind == "captions" else _export_activations
        count = export(directory, run_key, target)
        if count < stored_count:
            warnings.warn(
                f"{stored_count - count} records of run {run_key} are corrupt, and were omitted.",
                stacklevel=1,
            )
        rows.append({"kind": kind, "items": count, "path": str(target)})
    return rows


def _export_captions(directory: Path, run_key: str, target: Path) -> int:
    count = 0
    with (target / "texts.jsonl").open("w", encoding="utf-8") as file:
        for _, record in CaptionStore(directory).iter_records(run_key):
            file.write(f"{json.dumps(record)}\n")
            count += 1
    return count


def _export_activations(directory: Path, run_key: str, target: Path) -> int:
    files = _list_activation_files(directory / "activations" / run_key)
    for file in files:
        shutil.copyfile(file, target / file.name)
    return len(files)


def _list_runs(directory: Path, kind: str) -> list[tuple[str, bytes, int]]:
    """Return each run's key, its description as JSON, and its number of items."""
    if kind == "captions":
        return CaptionStore(directory).list_runs() if (directory / FILE_NAME).exists() else []
    return [
        (
            path.name,
            about_path.read_bytes() if (about_path := path / "about.json").exists() else b"{}",
            len(_list_activation_files(path)),
        )
        for path in _list_activation_directories(directory)
    ]


def _list_paths(directory: Path, kind: str) -> list[Path]:
    if kind == "activations":
        return [
            path
            for run_directory in _list_activation_directories(directory)
            for path in _iter_matches(run_directory, _ACTIVATION_FILE_PATTERN)
        ]
    parent = directory if kind == "captions" else directory / kind
    return [path for path in _iter_matches(parent, _NAME_PATTERNS[kind]) if path.is_file()]


def _list_activation_directories(directory: Path) -> list[Path]:
    """A temporary store has no `about.json`, so it is recognized by all of its file names."""
    return [
        path
        for path in _iter_matches(directory / "activations", _NAME_PATTERNS["activations"])
        if path.is_dir()
        and (path / "about.json").exists() != path.name.startswith("scratch-")
        and (
            not path.name.startswith("scratch-")
            or all(re.fullmatch(_ACTIVATION_FILE_PATTERN, file.name) for file in path.iterdir())
        )
    ]


def _list_activation_files(run_directory: Path) -> list[Path]:
    paths = _iter_matches(run_directory, _ACTIVATION_FILE_PATTERN)
    return [path for path in paths if path.suffix == ".safetensors"]


def _iter_matches(directory: Path, pattern: str) -> Iterator[Path]:
    return (path for path in sorted(directory.glob("*")) if re.fullmatch(pattern, path.name))


def _summarize_run(about_json: bytes) -> str:
    try:
        about = json.loads(about_json)
    except ValueError:
        return "corrupt description"
    values = [str(about[name]) for name in ("model", "dtype", "decoding") if name in about]
    settings = [
        f"{name}={about[name]}" for name in ("max_new_tokens", "record", "updated") if name in about
    ]
    return ", ".join(values + settings) or "temporary"
