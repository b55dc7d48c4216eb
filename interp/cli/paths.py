"""Choose and validate a command's output path before any work starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from interp.utils.storage import PathLike, get_cache_directory


@contextmanager
def reserve_output_path(
    out: str | None, cache_dir: PathLike | None, default_name: str
) -> Iterator[Path]:
    """Yield `out`, or else a path in the cache that no earlier or concurrent command uses."""
    if out:
        path = Path(out).expanduser()
        if path.is_dir():
            raise ValueError(
                f"--out {path} is a directory. Pass a file name, such as {default_name}."
            )
        create_writable_directory(path.parent)
        yield path
        return
    first_path = get_cache_directory(cache_dir) / "results" / default_name
    create_writable_directory(first_path.parent)
    for number in count(1):
        path = first_path.with_stem(f"{first_path.stem}-{number}") if number > 1 else first_path
        marker = path.with_name(f".{path.name}.reserved")
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            continue
        try:
            if not path.exists():
                yield path
                return
        finally:
            marker.unlink(missing_ok=True)


def create_writable_directory(directory: Path) -> None:
    """Create `directory` if it is missing, and raise PermissionError unless it is writable."""
    with suppress(OSError):  # The check below reports it.
        directory.mkdir(parents=True, exist_ok=True)
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise PermissionError(f"Cannot write to {directory}. Pass a writable location as --out.")
