"""Time the public functions and commands on a small input and on one ten times as large.

Linear growth gives a ratio of at most 10. SmolVLM-256M gets 128-pixel images and generates 8
tokens, so that the forward passes do not dominate. Commands run in this process.
"""

import argparse
import contextlib
import ctypes
import gc
import io
import os
import tempfile
from pathlib import Path

from floor import measure_time_and_memory
from scaling_cases import GROUPS


def measure_call(function):
    gc.collect()
    with contextlib.suppress(OSError):  # Otherwise reused heap memory is not counted.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        os.environ["INTERP_CACHE"] = directory
        return measure_time_and_memory(function)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    for group in parser.parse_args().groups:
        build_cases, size = GROUPS[group]
        print(f"\n{f'{size} and {10 * size} {group}':<36}{'seconds':>16}{'ratio':>7}{'MB':>12}")
        with (
            tempfile.TemporaryDirectory() as small_directory,
            tempfile.TemporaryDirectory() as large_directory,
        ):
            small_cases = build_cases(size, Path(small_directory))
            large_cases = build_cases(10 * size, Path(large_directory))
            for name in small_cases:
                small_seconds, small_bytes = measure_call(small_cases[name])
                large_seconds, large_bytes = measure_call(large_cases[name])
                print(
                    f"{name:<36}{small_seconds:8.2f}{large_seconds:8.2f}"
                    f"{large_seconds / small_seconds:7.1f}"
                    f"{small_bytes / 1e6:6.0f}{large_bytes / 1e6:6.0f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
