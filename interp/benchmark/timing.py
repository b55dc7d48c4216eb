"""Time a method without the result cache, and store the measurement itself."""

import json
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from interp.benchmark.storage import get_entry_path, suppress_write_errors
from interp.data.examples import Example
from interp.data.json_files import read_object
from interp.experiments.methods import Method, time_method
from interp.hooked_vlm.model import HookedVLM
from interp.runs.options import RunOptions
from interp.utils.storage import write_atomically


def describe_hardware(model: HookedVLM) -> str:
    """Return the device that the timings apply to."""
    if model.cfg.device.type == "cuda":
        return torch.cuda.get_device_name(model.cfg.device)
    return f"{platform.machine()} {model.cfg.device.type}, threads: {torch.get_num_threads()}"


def load_or_measure_seconds(
    model: HookedVLM, examples: Sequence[Example], method: Method, options: RunOptions
) -> float:
    """Return the wall-clock seconds per example of `method`, run alone in this process.

    A stored measurement is reused only on the same host, device and engine options.
    """
    engine_options = options.batch_size, options.kv_bytes, options.compile
    machine = platform.node(), describe_hardware(model), engine_options
    path = get_entry_path("timing-{}.json", model, examples, method, options, machine)
    if path:
        with suppress(OSError, ValueError, KeyError, TypeError):  # It is missing or corrupt.
            return float(read_object(path)["seconds"])
    # With Ray, the time would be that of starting the workers.
    seconds = time_method(model, examples, method, replace(options, ray=False))[0] / len(examples)
    if path:
        with suppress_write_errors():
            write_atomically(path, json.dumps({"seconds": seconds}).encode())
    return seconds
