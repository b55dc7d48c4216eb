"""Run requests in this process or on Ray workers, according to `RunOptions.ray`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

from interp.engine.requests import Generation, Request
from interp.hooked_vlm.model import HookedVLM
from interp.hooked_vlm.progress import Steps, track_progress
from interp.hooked_vlm.request_runner import iter_request_steps
from interp.runs.environment import describe_environment
from interp.runs.options import RunOptions


def iter_steps(model: HookedVLM, requests: Sequence[Request], options: RunOptions) -> Steps:
    """Return `iter_request_steps` with a progress bar."""
    if options.ray and requests:
        from interp.runs.cluster import run_distributed  # Ray is optional.

        return track_progress(
            run_distributed(model, requests, options), len(requests), options.progress
        )
    return track_progress(
        iter_request_steps(model, requests, options), len(requests), options.progress
    )


def iter_generations(
    model: HookedVLM, requests: Sequence[Request], options: RunOptions
) -> Iterator[tuple[int, Generation]]:
    """Yield each request's index and generation as it finishes."""
    with closing(iter_steps(model, requests, options)) as steps:
        for finished, _ in steps:
            yield from finished


def keep_connected(options: RunOptions) -> AbstractContextManager[None]:
    """Use one Ray connection for the keys, the verification and the run of a stored call."""
    if not (options.ray and options.store):
        return nullcontext()
    from interp.runs.cluster import connect_to_ray

    return connect_to_ray(options.ray)


def list_environments(model: HookedVLM, options: RunOptions) -> list[dict[str, Any]]:
    """Describe each distinct environment in which a request of this call may run."""
    devices = {parameter.device for parameter in model.hf_model.parameters()}
    local_environment = describe_environment(devices, model.cfg.dtype)
    if not options.ray:
        return [local_environment]
    from interp.runs.cluster_environments import list_worker_environments

    environments = list_worker_environments(model.cfg.dtype)
    if model.cfg.device.type == "cuda":  # The driver runs the shards of its own GPU.
        environments.append(local_environment)
    return [environment for _, environment in sorted({repr(x): x for x in environments}.items())]
