"""The cache entries of a benchmark other than texts: timings and fitted directions."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from interp.data.examples import Example
from interp.experiments.methods import Method, build_method_requests
from interp.hooked_vlm.model import HookedVLM
from interp.runs.keys import KEY_LENGTH, CacheKeyBuilder
from interp.runs.options import RunOptions
from interp.runs.resume import build_keys
from interp.utils.storage import get_cache_directory, hash_values


def get_entry_path(
    name_template: str,
    model: HookedVLM,
    examples: Sequence[Example],
    method: Method,
    options: RunOptions,
    extra_key: object,
) -> Path | None:
    """Return the file for a value that this process computes, or None if it is not stored.

    The key in its name covers `extra_key`, and all that determines the texts of `method`.
    """
    if not options.store:
        return None
    options = replace(options, ray=False, decoding=method.decoding or options.decoding)
    requests = build_method_requests(model, examples, method)
    with warnings.catch_warnings(action="ignore"):  # The run of the texts has warned already.
        run_key, request_keys = build_keys(CacheKeyBuilder(model), requests, options)
    if not run_key or not all(request_keys):
        return None
    key = hash_values(run_key, request_keys, extra_key)[:KEY_LENGTH]
    return get_cache_directory(options.cache_dir) / "benchmark" / name_template.format(key)


@contextmanager
def suppress_write_errors() -> Iterator[None]:
    """Turn a failed write to the cache into a warning, since the run can continue without it."""
    try:
        yield
    except OSError as error:
        warnings.warn(f"The run continues, but cannot be fully resumed. {error}", stacklevel=1)
