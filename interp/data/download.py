"""Download COCO and POPE, with resumption and SHA-256 verification."""

import hashlib
import shutil
import zipfile
from contextlib import nullcontext
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.request import Request, urlopen

from filelock import FileLock
from tqdm import tqdm

from interp.data.coco import load_coco
from interp.utils.storage import PathLike


class RemoteFile(NamedTuple):
    path: str
    size: int
    sha256: str


COCO_URL = "http://images.cocodataset.org"
POPE_URL = "https://raw.githubusercontent.com/RUCAIBox/POPE/main/output/coco"
# COCO's sizes and digests are those that TensorFlow Datasets records.
COCO_FILES = {
    "val2014": (
        RemoteFile(
            "annotations/annotations_trainval2014.zip",
            252872794,
            "031296bbc80c45a1d1f76bf9a90ead27e94e99ec629208449507a4917a3bf009",
        ),
        RemoteFile(
            "zips/val2014.zip",
            6645013297,
            "fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0",
        ),
    ),
    "val2017": (
        RemoteFile(
            "annotations/annotations_trainval2017.zip",
            252907541,
            "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
        ),
        RemoteFile(
            "zips/val2017.zip",
            815585330,
            "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05",
        ),
    ),
}
POPE_FILES = (
    RemoteFile(
        "coco_pope_random.json",
        368166,
        "ac25245170b975a5bdf9080b23fd431dfe6be458bc038259c1f4f09a6bef7994",
    ),
    RemoteFile(
        "coco_pope_popular.json",
        370190,
        "72c1a8ad45d0c13514f5f22598261df41d3b533854d29682e924db50ed8aa753",
    ),
    RemoteFile(
        "coco_pope_adversarial.json",
        370401,
        "420b3407db1fa9f1187a805dca41cb7b97fd91504e6c2179706188c107fb8ef8",
    ),
)
CHUNK_SIZE = 1 << 20


def download_coco(folder: PathLike, split: str = "val2014", *, url: str = COCO_URL) -> Path:
    """Download whichever of a split's annotations and images `load_coco` does not find.

    Args:
        folder: The dataset's directory. Existing files are kept.
        split: "val2014" (6.9 GB, used by the papers) or "val2017" (1.1 GB).
        url: COCO's server, or a mirror.

    Returns:
        The dataset's directory.

    Raises:
        OSError: A download fails, or disk space is insufficient. Another call resumes it.
        ValueError: `split` is unknown, or an existing archive has the wrong checksum.
    """
    if split not in COCO_FILES:
        raise ValueError(f"split must be one of {', '.join(COCO_FILES)}; got {split!r}.")
    root = Path(folder).expanduser()
    for remote, is_present in zip(COCO_FILES[split], (_has_annotations, _has_images), strict=True):
        if is_present(root, split):  # Before the lock, as the directory may be read-only.
            continue
        with FileLock(root / ".download.lock"):
            if is_present(root, split):
                continue
            archive = root / Path(remote.path).name
            keep_archive = archive.exists()
            _fetch_file(f"{url.rstrip('/')}/{remote.path}", remote, archive, 2 * remote.size)
            _extract_archive(archive, split)
            if not keep_archive:
                archive.unlink()
    return root


def download_pope(folder: PathLike, *, url: str = POPE_URL) -> Path:
    """Download POPE's three question files for val2014.

    Args:
        folder: The output directory. Existing files are verified and kept.
        url: POPE's repository, or a mirror.

    Returns:
        The output directory.

    Raises:
        OSError: A download fails, or disk space is insufficient. Another call resumes it.
        ValueError: An existing file has the wrong checksum.
    """
    root = Path(folder).expanduser()
    is_complete = all((root / remote.path).exists() for remote in POPE_FILES)
    with nullcontext() if is_complete else FileLock(root / ".download.lock"):
        for remote in POPE_FILES:
            _fetch_file(f"{url.rstrip('/')}/{remote.path}", remote, root / remote.path, remote.size)
    return root


def _has_annotations(root: Path, split: str) -> bool:
    kinds = ("instances", "captions")
    return all((root / "annotations" / f"{kind}_{split}.json").is_file() for kind in kinds)


def _has_images(root: Path, split: str) -> bool:
    return all(sample.path.is_file() for sample in load_coco(root, split))


def _fetch_file(url: str, remote: RemoteFile, target: Path, required_bytes: int) -> None:
    if target.exists():
        if not _matches_checksum(target, remote):
            raise ValueError(f"{target} is not the published file. Move it, and retry.")
        return
    partial_path = target.with_name(f"{target.name}.partial")
    partial_path.touch()
    offset = partial_path.stat().st_size
    if required_bytes - offset > (free_bytes := shutil.disk_usage(target.parent).free):
        raise OSError(
            f"{target.name} needs {(required_bytes - offset) / 1e9:.1f} GB, and {target.parent} "
            f"has {free_bytes / 1e9:.1f} GB free. Free some space, or choose another directory."
        )
    try:
        if offset < remote.size:
            _append_remaining_bytes(url, partial_path, offset, remote.size)
    except (OSError, HTTPException) as error:
        raise OSError(f"Cannot download {url}: {error}. Run this again to resume.") from None
    if partial_path.stat().st_size < remote.size:
        raise OSError(f"The download of {url} stopped early. Run this again to resume.")
    if not _matches_checksum(partial_path, remote):
        partial_path.unlink()
        raise OSError(f"{url} has the wrong SHA-256 checksum. Retry, or pass a mirror as url.")
    partial_path.rename(target)


def _append_remaining_bytes(url: str, partial_path: Path, offset: int, size: int) -> None:
    with urlopen(Request(url, headers={"Range": f"bytes={offset}-"}), timeout=60) as response:
        offset = offset if response.status == 206 else 0  # A server may ignore the range.
        progress_bar = tqdm(
            desc=partial_path.stem, total=size, initial=offset, unit="B", unit_scale=True, delay=2
        )
        with progress_bar, partial_path.open("ab" if offset else "wb") as file:
            while file.tell() <= size and (block := response.read1(CHUNK_SIZE)):
                progress_bar.update(file.write(block))


def _matches_checksum(path: Path, remote: RemoteFile) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == remote.sha256


def _extract_archive(archive: Path, split: str) -> None:
    """Extract the missing files of `split`, each one atomically."""
    root, staging_directory = archive.parent, archive.parent / ".unpacking"
    with zipfile.ZipFile(archive) as zip_file:
        names = [x.filename for x in zip_file.infolist() if split in x.filename and not x.is_dir()]
        for name in tqdm(names, desc=f"Unpacking {archive.name}", delay=2):
            if not (root / name).exists():
                (root / name).parent.mkdir(exist_ok=True)
                Path(zip_file.extract(name, staging_directory)).rename(root / name)
    shutil.rmtree(staging_directory, ignore_errors=True)
