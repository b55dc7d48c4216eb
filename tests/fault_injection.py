"""Run a sweep under SIGKILL, a full disk and concurrent writers, in forks that skip the imports."""

import os
import random
import resource
import signal
import sqlite3
import sys
import time
import traceback
import warnings
from contextlib import closing
from pathlib import Path

import torch
from tiny_models import build_ssl, build_tiny_smolvlm

import interp
from interp.demo.assets import photos
from interp.runs import resume

torch.set_num_threads(1)
resume.WRITE_INTERVAL_SECONDS = 0  # More of the kills then occur during a write.
model, root, rng = interp.HookedVLM(*build_tiny_smolvlm()), Path(sys.argv[1]), random.Random(0)


def run_sweep(directory_name, strengths=(0.3, 0.6, 0.9)):
    options = {
        "max_new_tokens": 8,
        "batch_size": 4,
        "progress": False,
        "cache_dir": root / directory_name,
    }
    return interp.sweep_layers(
        model, photos(), build_ssl(), [0, 1, 2], strengths=strengths, **options
    )


def run_in_fork(function):
    if child_pid := os.fork():
        return child_pid
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def count_stored_records(directory_name):
    with closing(
        sqlite3.connect(root / directory_name / "captions.sqlite", timeout=60)
    ) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return database.execute("SELECT count(*) FROM texts").fetchone()[0]


def assert_matches_expected(result):
    assert result.captions.equals(expected.captions)
    assert result.table.equals(expected.table)


def run_with_full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (32_768, 32_768))
    with warnings.catch_warnings(record=True) as caught_warnings:
        assert_matches_expected(run_sweep("full"))
    assert any("cannot be resumed" in str(warning.message) for warning in caught_warnings)


expected = run_sweep("expected")
record_count, start_time = count_stored_records("expected"), time.monotonic()
run_sweep("timed")
sweep_seconds = time.monotonic() - start_time

# Kill each run at a random time after its first new write, so that every kill interrupts work.
counts = [0]
resume.CaptionStore(root / "killed").list_runs()  # Creates the tables.
strengths_to_interrupt = [step / 10 for step in range(1, 13)]
for _ in range(10):
    child_pid = run_in_fork(lambda: run_sweep("killed", strengths_to_interrupt))
    while count_stored_records("killed") == counts[-1]:
        assert os.waitpid(child_pid, os.WNOHANG) == (0, 0), (
            "the run ended before it could be killed"
        )
        time.sleep(0.005)
    time.sleep(rng.uniform(0, sweep_seconds / record_count))
    os.kill(child_pid, signal.SIGKILL)
    assert os.waitpid(child_pid, 0)[1] == signal.SIGKILL
    counts.append(count_stored_records("killed"))
assert run_sweep("killed", strengths_to_interrupt).table.equals(
    run_sweep("expected", strengths_to_interrupt).table
)
assert_matches_expected(run_sweep("killed"))

assert os.waitpid(run_in_fork(run_with_full_disk), 0)[1] == 0
assert 0 < count_stored_records("full") < record_count
assert_matches_expected(run_sweep("full"))

writer_pids = [run_in_fork(lambda: assert_matches_expected(run_sweep("shared"))) for _ in range(2)]
assert [os.waitpid(pid, 0)[1] for pid in writer_pids] == [0, 0]
assert count_stored_records("shared") == record_count
assert_matches_expected(run_sweep("shared"))
