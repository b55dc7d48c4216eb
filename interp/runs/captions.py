"""The caption store: one SQLite file that several processes may share."""

import json
import sqlite3
import uuid
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

FILE_NAME = "captions.sqlite"
_FORMAT = 1
_LOCK_TIMEOUT_SECONDS = 120
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS runs (run TEXT PRIMARY KEY, about TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS texts (
    run TEXT NOT NULL, request TEXT NOT NULL, record BLOB NOT NULL, PRIMARY KEY (run, request)
);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""
_SELECT_RECORDS = "SELECT request, CAST(record AS BLOB) FROM texts WHERE run = ?"


class CorruptDatabaseError(OSError):
    """SQLite cannot read the file."""


class CaptionStore:
    """Records by the keys of their run and request. Each call is one transaction.

    The journal is SQLite's default, since write-ahead logging fails on network disks. A record
    that fails zlib's checksum is treated as missing.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / FILE_NAME

    def get_records(self, run_key: str, request_keys: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Return the intact records of these requests."""
        query = f"{_SELECT_RECORDS} AND request IN (SELECT value FROM json_each(?))"
        with self._connect() as database:
            return dict(
                _decode_rows(database.execute(query, (run_key, json.dumps([*request_keys]))))
            )

    def put_records(
        self, run_key: str, about: Mapping[str, Any], records: Mapping[str, Any]
    ) -> None:
        """Add or replace `records`. `about` describes the run, for listings."""
        rows = [
            (run_key, request_key, zlib.compress(json.dumps(record).encode()))
            for request_key, record in records.items()
        ]
        with self._connect() as database:
            database.execute(
                "INSERT OR REPLACE INTO runs VALUES (?, ?)", (run_key, json.dumps(about))
            )
            database.executemany("INSERT OR REPLACE INTO texts VALUES (?, ?, ?)", rows)

    def list_runs(self) -> list[tuple[str, bytes, int]]:
        """Return each run's key, its description as JSON, and its number of records."""
        query = (
            "SELECT run, CAST(about AS BLOB), "
            "(SELECT count(*) FROM texts WHERE texts.run = runs.run) FROM runs"
        )
        with self._connect() as database:
            return database.execute(query).fetchall()

    def iter_records(self, run_key: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the key and content of each intact record of a run, in the order of writing."""
        with self._connect() as database:
            yield from _decode_rows(
                database.execute(f"{_SELECT_RECORDS} ORDER BY rowid", (run_key,))
            )

    def clear(self) -> None:
        """Empty the file in place, which is safe while another process uses it."""
        try:
            with self._connect() as database:
                database.executescript(
                    "BEGIN; DELETE FROM texts; DELETE FROM runs; COMMIT; VACUUM;"
                )
        except CorruptDatabaseError:
            self.path.unlink()

    def quarantine(self) -> None:
        """Rename a corrupt file, so that the next call starts an empty one."""
        backup_path = self.path.with_name(f"{FILE_NAME}.corrupt-{uuid.uuid4().hex[:8]}")
        with suppress(FileNotFoundError):  # Another process has renamed it.
            self.path.rename(backup_path)
            warnings.warn(
                f"{self.path} is corrupt, so its texts will be recomputed. It was renamed to "
                f"{backup_path.name}.",
                stacklevel=1,
            )

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            connection = sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS)
            with closing(connection) as database, database:
                [version] = database.execute("PRAGMA user_version").fetchone()
                if version > _FORMAT:
                    raise ValueError(f"{self.path} has format {version}. Upgrade interp to use it.")
                if not version:
                    database.executescript(_SCHEMA)
                yield database
        except (sqlite3.DatabaseError, UnicodeDecodeError, OSError) as error:
            # A corrupt schema gives SQLITE_ERROR, or a message that is not UTF-8.
            is_corrupt = isinstance(error, UnicodeDecodeError) or getattr(
                error, "sqlite_errorname", ""
            ).startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR"))
            if is_corrupt:
                raise CorruptDatabaseError(
                    f"{self.path} is corrupt: {error}. The next stored run will replace it."
                ) from None
            raise OSError(
                f"Cannot use {self.path}: {error}. Free some space, or pass a writable cache_dir."
            ) from None


def _decode_rows(rows: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, dict[str, Any]]]:
    for request_key, compressed_record in rows:
        try:
            record = json.loads(zlib.decompress(compressed_record))
        except (zlib.error, TypeError, ValueError):
            continue
        # A corrupt index can point to the record of another request.
        if record.setdefault("request", request_key) == request_key:
            yield request_key, record
