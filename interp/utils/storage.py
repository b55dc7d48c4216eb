"""The cache directory, atomic writes and content hashes."""

import hashlib
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

PathLike = str | os.PathLike[str]
_KNOWN_EXTENSIONS = (
    ".html",
    ".json",
    ".jsonl",
    ".csv",
    ".tsv",
    ".xlsx",
    ".png",
    ".jpg",
    ".svg",
    ".pdf",
)


def get_cache_directory(cache_dir: PathLike | None = None) -> Path:
    """Return `cache_dir`, else `$INTERP_CACHE`, else `./cache`."""
    return Path(cache_dir or os.environ.get("INTERP_CACHE") or "cache").expanduser()


def validate_file_extension(path: PathLike, suffix: str) -> PathLike:
    """Return `path`, or raise if its extension denotes a format other than `suffix`."""
    if (extension := Path(path).suffix.lower()) in _KNOWN_EXTENSIONS and extension != suffix:
        raise ValueError(
            f"This writes {suffix} files, but {path} has the extension {extension}. "
            f"Change the extension to {suffix}."
        )
    return path


def write_atomically(path: PathLike, content: bytes) -> Path:
    """Replace `path` in one step, so that a crash leaves either the old file or the new one."""
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
    return target


def hash_values(*values: object) -> str:
    """Return a SHA-256 digest of bytes and of values whose `repr` is equal across processes."""
    hasher = hashlib.sha256()
    for value in values:
        data = value if isinstance(value, bytes) else repr(value).encode()
        hasher.update(len(data).to_bytes(8, "little") + data)
    return hasher.hexdigest()


def hash_files(paths: Iterable[Path]) -> str:
    """Return a digest of the names and contents of these files, in order."""
    return hash_values(*(hash_values(path.name, path.read_bytes()) for path in paths))


def register_image_directory(directory: Path) -> str:
    """Record `directory` in the cache, and return an id for shared files to refer to it by."""
    content = os.fsencode(directory)
    directory_id = hash_values(content)[:16]
    with suppress(OSError):  # A read-only cache directory must not prevent saving the file.
        write_atomically(_get_directory_record(directory_id), content)
    return directory_id


def find_image_directory(directory_id: str) -> Path | None:
    """Return the directory that has this id in the cache, if any."""
    try:
        return Path(os.fsdecode(_get_directory_record(directory_id).read_bytes()))
    except OSError:
        return None


def _get_directory_record(directory_id: str) -> Path:
    return get_cache_directory() / "image_directories" / Path(directory_id).name
