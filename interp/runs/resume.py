"""Generate only the texts that are not stored, and store each one as it finishes."""

import time
import warnings
from collections.abc import Iterable, Sequence
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

from interp.engine.requests import Generation, Request
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.hashing import UncacheableError
from interp.runs.captions import CaptionStore, CorruptDatabaseError
from interp.runs.execution import iter_steps, keep_connected, list_environments
from interp.runs.keys import CacheKeyBuilder, assign_repeat_indices
from interp.runs.options import RunOptions
from interp.runs.records import (
    Record,
    describe_request,
    deserialize_generation,
    serialize_generation,
)
from interp.runs.verification import verify_stored_results
from interp.utils.storage import get_cache_directory

WRITE_INTERVAL_SECONDS = 0.25
"""The minimum time between writes, since each one syncs the disk."""
RETRY_INTERVAL_SECONDS = 60


def generate_with_result_cache(
    key_builder: CacheKeyBuilder, requests: Sequence[Request], options: RunOptions
) -> list[Generation]:
    """Return each request's generation, reading from and adding to the caption store.

    A run that records activations bypasses the store.
    """
    model, requests = key_builder.model, assign_repeat_indices(requests)
    outputs: dict[int, Generation] = {}
    with keep_connected(options):
        writer = None
        if options.store and options.record == ():
            run_key, request_keys = build_keys(key_builder, requests, options)
            if run_key:
                writer = _StoredRun(model, requests, options, run_key, request_keys)
                outputs = writer.load_generations()
        missing_indices = [index for index in range(len(requests)) if index not in outputs]
        missing_requests = [requests[index] for index in missing_indices]
        try:
            with closing(iter_steps(model, missing_requests, options)) as steps:
                for finished, _ in steps:
                    new_outputs = {missing_indices[index]: output for index, output in finished}
                    outputs |= new_outputs
                    if writer:
                        writer.add_generations(new_outputs.items())
        finally:
            if writer:
                writer.flush()
    return [outputs[index] for index in range(len(requests))]


def build_keys(
    key_builder: CacheKeyBuilder, requests: Sequence[Request], options: RunOptions
) -> tuple[str | None, Sequence[str | None]]:
    """Return the run's key and each request's. One that cannot be built is None, with a warning."""
    try:
        keys = key_builder.build_request_keys(requests)
        run_key = key_builder.build_run_key(options, list_environments(key_builder.model, options))
    except UncacheableError as error:
        run_key, keys = None, [UncacheableError(str(error))] * len(requests)
    if errors := [key for key in keys if isinstance(key, UncacheableError)]:
        warnings.warn(
            f"{len(errors)} of {len(keys)} texts will not be stored, and cannot be resumed: "
            f"{errors[0]}. Pass store=False to silence this.",
            stacklevel=1,
        )
    return run_key, [key if isinstance(key, str) else None for key in keys]


def describe_run(model: HookedVLM, options: RunOptions) -> dict[str, Any]:
    """Return a run's model and options in readable form."""
    settings = {"decoding": options.decoding, "max_new_tokens": options.max_new_tokens}
    return {
        "model": model.cfg.model_name,
        "dtype": str(model.cfg.dtype).removeprefix("torch."),
        **{
            name: value if isinstance(value, int) else repr(value)
            for name, value in {**settings, **options.get_changed_settings()}.items()
        },
    }


def describe_stored_run(model: HookedVLM, options: RunOptions) -> dict[str, Any]:
    """Add the time, which distinguishes runs whose keys differ only in code or weights."""
    return {
        **describe_run(model, options),
        "updated": datetime.now(UTC).isoformat(timespec="seconds"),
    }


class _StoredRun:
    """The records of one call. If a write fails, they stay in memory and are written later."""

    def __init__(
        self,
        model: HookedVLM,
        requests: Sequence[Request],
        options: RunOptions,
        run_key: str,
        request_keys: Sequence[str | None],
    ) -> None:
        self._model = model
        self._requests = requests
        self._options = options
        self._run_key = run_key
        self._request_keys = request_keys
        self._store = CaptionStore(get_cache_directory(options.cache_dir).absolute())
        self._about = describe_stored_run(model, options)
        self._origin = ""
        self._pending_records: dict[str, Record] = {}
        self._next_write_time = 0.0
        self._has_warned = False

    def load_generations(self) -> dict[int, Generation]:
        """Return the stored generations that pass verification, by request index."""
        records = {}
        try:
            records = self._store.get_records(self._run_key, filter(None, self._request_keys))
        except OSError as error:
            self._handle_error(error)
        generations, origins = {}, {}
        for index, key in enumerate(self._request_keys):
            if key in records:
                record, request = records[key], self._requests[index]
                generations[index] = deserialize_generation(record, request, self._options, {})
                origins[index] = record["origin"]
        valid_indices, self._origin = verify_stored_results(
            self._model, self._requests, self._options, origins, generations.__getitem__
        )
        # With a single origin, these records need only one verification in the next call.
        self.add_generations(
            (index, generations[index]) for index in valid_indices if origins[index] != self._origin
        )
        return {index: generations[index] for index in valid_indices}

    def add_generations(self, generations: Iterable[tuple[int, Generation]]) -> None:
        """Queue generations by request index, and write the queue if a write is due."""
        for index, generation in generations:
            if key := self._request_keys[index]:
                self._pending_records[key] = {
                    "request": key,
                    "origin": self._origin,
                    **describe_request(self._requests[index]),
                    **serialize_generation(generation),
                }
        if time.monotonic() > self._next_write_time:
            self.flush()

    def flush(self) -> None:
        """Write the queued records."""
        if not self._pending_records:
            return
        try:
            self._store.put_records(self._run_key, self._about, self._pending_records)
        except OSError as error:
            self._handle_error(error)
        else:
            self._pending_records = {}
            self._next_write_time = time.monotonic() + WRITE_INTERVAL_SECONDS

    def _handle_error(self, error: OSError) -> None:
        if isinstance(error, CorruptDatabaseError):
            try:
                return self._store.quarantine()
            except OSError as rename_error:
                error = rename_error
        self._next_write_time = time.monotonic() + RETRY_INTERVAL_SECONDS
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The run continues in memory, but cannot be resumed. {error}", stacklevel=1
            )
