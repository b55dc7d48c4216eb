"""Distribute a run over the GPUs of a machine or a Ray cluster, or else over its nodes.

The model, the images and the results are all sent through Ray, so no file system is shared.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

try:
    import ray
except ModuleNotFoundError as error:
    raise ImportError(
        "ray= needs Ray. Install it with: pip install 'ray[client]'"
        if sys.version_info < (3, 15)
        else f"ray= needs Ray, which has no build for Python 3.{sys.version_info.minor}. Use "
        "Python 3.14 with `pip install 'ray[client]'`, or omit ray= to run in this process."
    ) from error
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError

from interp.data.images import get_image_keys
from interp.engine.requests import Generation, Request
from interp.hooked_vlm.model import HookedVLM
from interp.hooked_vlm.progress import Steps
from interp.hooked_vlm.request_runner import iter_request_steps, validate_requests
from interp.runs.options import RunOptions
from interp.runs.records import deserialize_generation
from interp.runs.serialization import deserialize_object, serialize_object
from interp.runs.worker import Worker, WorkerRestartedError, build_jobs, get_gpu_uuid
from interp.utils.user_code import has_torch_hooks, is_dense

MAX_SHARD_IMAGES = 512
MAX_SHARD_REQUESTS = 4096
MAX_WORKER_RESTARTS = 5
QUEUED_CALL_COUNT = 8
"""Calls queued on a busy worker, so that it does not wait for the driver between results."""
_WORKER_FAILURES = (RayActorError, ObjectLostError, OutOfMemoryError, WorkerRestartedError)


def run_distributed(model: HookedVLM, requests: Sequence[Request], options: RunOptions) -> Steps:
    """Run `requests` on Ray workers. A dead worker is restarted, and its requests rerun."""
    _validate_serializable(model)
    validate_requests(model, requests, options)
    with connect_to_ray(options.ray), closing(WorkerPool(model, requests, options)) as pool:
        pool.start_workers()
        while pool.pending_indices:
            yield pool.collect_outputs(), 0


def _validate_serializable(model: HookedVLM) -> None:
    hf_model = model.hf_model
    if (
        model.has_hooks()
        or has_torch_hooks(hf_model)
        or any(hasattr(module, "_hf_hook") for module in hf_model.modules())
        or not all(map(is_dense, hf_model.parameters()))
    ):
        raise ValueError(
            "A model with hooks, quantized weights or a device_map cannot be sent to Ray's "
            "workers. Load it unquantized on one device, and pass hooks as Hook interventions."
        )


def split_into_shards(requests: Sequence[Request], worker_count: int) -> deque[list[int]]:
    """Split the request indices into shards of similar size, never separating an image's.

    Requests without images are grouped by prompt.
    """
    indices_by_image = defaultdict(list)
    for index, request in enumerate(requests):
        indices_by_image[get_image_keys(request.image) or request.question].append(index)
    groups = list(indices_by_image.values())
    min_shard_count = max(len(groups) / MAX_SHARD_IMAGES, len(requests) / MAX_SHARD_REQUESTS)
    shard_count = min((1 + int(min_shard_count / worker_count)) * worker_count, len(groups))
    return deque(list(chain(*groups[start::shard_count])) for start in range(shard_count))


@contextmanager
def connect_to_ray(address: bool | str) -> Iterator[None]:
    """Connect for the duration of the block, unless Ray is connected already."""
    if ray.is_initialized():
        yield
        return
    if address is True:
        ray.init("local", include_dashboard=False, logging_level="warning")
    else:
        ray.init(str(address), logging_level="warning")
    try:
        yield
    finally:
        ray.shutdown()


def _list_worker_resources() -> list[dict[str, int]]:
    """One worker per GPU; in a cluster without GPUs, one per node."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    resources = [
        {"num_cpus": int(node.get("CPU", 0) // node["GPU"]), "num_gpus": 1}
        for node in nodes
        for _ in range(int(node.get("GPU", 0)))
    ] or [{"num_cpus": int(node["CPU"]), "num_gpus": 0} for node in nodes if "CPU" in node]
    if not resources:
        raise ValueError("The Ray cluster has no GPU and no CPU resources. Add a node.")
    return resources


@dataclass(eq=False)
class WorkerState:
    """The driver's view of one worker."""

    actor: Any
    calls: deque[Any]
    """Object references of its unread calls, oldest first."""
    is_identified: bool = False
    """Whether it has reported its GPU, and so has started."""
    runs_in_driver: bool = False
    shard: list[int] = field(default_factory=list)
    driver_steps: Steps | None = None
    """The steps of `shard`, if `runs_in_driver`."""


class WorkerPool:
    """Schedules shards of `requests` on the workers.

    A GPU holds one copy of the model. The worker that Ray assigns to the GPU of the driver's model
    only reserves that GPU: it loads nothing, and the driver runs its shards.
    """

    def __init__(self, model: HookedVLM, requests: Sequence[Request], options: RunOptions) -> None:
        self.pending_indices = set(range(len(requests)))
        self._model = model
        self._requests = requests
        self._options = options
        conditions = dict.fromkeys(request.condition for request in requests)
        self._condition_indices = {condition: index for index, condition in enumerate(conditions)}
        self._driver_gpu_uuid = get_gpu_uuid(model.backbone.device)
        self._workers: list[WorkerState] = []
        self._shards: deque[list[int]] = deque()

    def start_workers(self) -> None:
        """Start the actors. Each gets a shard only once it has loaded, which may be never."""
        for resources in _list_worker_resources():
            actor_class = ray.remote(max_restarts=MAX_WORKER_RESTARTS, **resources)(Worker)
            device = "cuda" if resources["num_gpus"] else "cpu"
            actor = actor_class.remote(max(1, resources["num_cpus"]), device)
            self._workers.append(WorkerState(actor, deque([actor.get_gpu_uuid.remote()])))
        self._shards = split_into_shards(self._requests, len(self._workers))

    def close(self) -> None:
        """Kill the actors, and free the memory of a shard that is running in the driver."""
        for worker in self._workers:
            ray.kill(worker.actor)
            if worker.driver_steps:
                worker.driver_steps.close()

    def collect_outputs(self) -> list[tuple[int, Generation]]:
        """Assign shards to idle workers, and return the generations that have finished."""
        for worker in self._workers:
            if self._shards and not (worker.calls or worker.shard):
                self._assign_shard(worker, self._shards.popleft())
        oldest_calls = [worker.calls[0] for worker in self._workers if worker.calls]
        if oldest_calls and not any(worker.driver_steps for worker in self._workers):
            ray.wait(oldest_calls, timeout=1)
        outputs = []
        for worker in self._workers:
            advance = self._step_driver if worker.driver_steps else self._poll_worker
            outputs += advance(worker)
        return outputs

    @cached_property
    def _setup_reference(self) -> Any:
        """The arguments of `Worker.load_model` in Ray's object store, serialized on first use."""
        model, options = self._model, replace(self._options, progress=False)
        interventions = [condition.interventions for condition in self._condition_indices]
        setup = model.hf_model, model.processor, model.backbone.template, interventions, options
        return ray.put(serialize_object(setup))

    def _assign_shard(self, worker: WorkerState, shard: list[int]) -> None:
        worker.shard = shard
        requests = {index: self._requests[index] for index in shard}
        if worker.runs_in_driver:
            worker.driver_steps = iter_request_steps(
                self._model, list(requests.values()), self._options
            )
            return
        run = worker.actor.run_until_output
        worker.calls.append(run.remote(build_jobs(requests, self._condition_indices)))
        worker.calls.extend(run.remote() for _ in range(QUEUED_CALL_COUNT - 1))

    def _step_driver(self, worker: WorkerState) -> list[tuple[int, Generation]]:
        assert worker.driver_steps is not None
        step = next(worker.driver_steps, None)
        if step is None:
            worker.shard, worker.driver_steps = [], None
            return []
        outputs = [(worker.shard[index], generation) for index, generation in step[0]]
        self.pending_indices.difference_update(index for index, _ in outputs)
        return outputs

    def _poll_worker(self, worker: WorkerState) -> list[tuple[int, Generation]]:
        """Read the worker's completed calls in order."""
        outputs: list[tuple[int, Generation]] = []
        for _ in range(QUEUED_CALL_COUNT):
            if not (worker.calls and ray.wait([worker.calls[0]], timeout=0)[0]):
                break
            try:
                result = ray.get(worker.calls.popleft())
            except _WORKER_FAILURES as error:
                self._recover_worker(worker, error)
                break
            except RayTaskError as error:
                raise error.cause from None
            if not worker.is_identified:
                self._initialize_worker(worker, gpu_uuid=result)
            elif result is None:  # The model is loaded, or the shard is complete.
                worker.shard = []
                worker.calls.clear()
            else:
                worker.calls.append(worker.actor.run_until_output.remote())
                outputs += self._read_outputs(result)
        return outputs

    def _initialize_worker(self, worker: WorkerState, gpu_uuid: str | None) -> None:
        worker.is_identified = True
        worker.runs_in_driver = gpu_uuid is not None and gpu_uuid == self._driver_gpu_uuid
        if not worker.runs_in_driver:
            worker.calls.append(worker.actor.load_model.remote(self._setup_reference))

    def _read_outputs(self, result: Any) -> list[tuple[int, Generation]]:
        outputs = [
            (
                index,
                deserialize_generation(record, self._requests[index], self._options, activations),
            )
            for index, record, activations in deserialize_object(result, "cpu")
        ]
        self.pending_indices.difference_update(index for index, _ in outputs)
        return outputs

    def _recover_worker(self, worker: WorkerState, error: Exception) -> None:
        """Requeue the worker's unfinished requests, and wait for Ray to restart it.

        The shard is not retried on the same actor, since its node may never return.
        """
        if not worker.is_identified:
            raise OSError(
                f"A Ray worker could not start, or died more than {MAX_WORKER_RESTARTS} times. "
                "Each node needs memory for the model, and this version of interp. The last error "
                f"was: {error}"
            ) from None
        if unfinished_indices := [i for i in worker.shard if i in self.pending_indices]:
            self._shards.appendleft(unfinished_indices)
        worker.shard, worker.is_identified = [], False
        worker.calls = deque([worker.actor.get_gpu_uuid.remote()])
