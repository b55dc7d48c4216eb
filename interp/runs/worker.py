"""One Ray worker: a copy of the model that runs shards of requests."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import ray
import torch
from PIL import Image

from interp.backbones.chat import PromptText
from interp.data.images import get_image_keys, load_image, split_images
from interp.engine.requests import Request
from interp.hooked_vlm.model import HookedVLM
from interp.hooked_vlm.request_runner import iter_request_steps
from interp.runs.records import serialize_generation
from interp.runs.serialization import SerializedObject, deserialize_object, serialize_object


class Job(NamedTuple):
    """A request that refers to neither the driver's file system nor its model."""

    request_index: int
    images: tuple[bytes | Image.Image, ...]
    question: PromptText
    condition_index: int
    repeat: int | None
    example_index: int | None
    tokens: Sequence[int] | None
    continuation: tuple[int, ...]


def build_jobs(requests: dict[int, Request], condition_indices: dict[Any, int]) -> list[Job]:
    """Convert `requests`. Jobs with the same image share one object, which is sent once."""
    contents: dict[object, Any] = {}
    jobs = []
    for index, request in requests.items():
        keys = get_image_keys(request.image)
        for key, image in zip(keys, split_images(request.image), strict=True):
            if key not in contents:
                contents[key] = key.read_bytes() if isinstance(key, Path) else load_image(image)
        images = tuple(contents[key] for key in keys)
        condition_index = condition_indices[request.condition]
        jobs.append(
            Job(
                index,
                images,
                request.question,
                condition_index,
                request.repeat,
                request.example_index,
                request.tokens,
                request.continuation,
            )
        )
    return jobs


def get_gpu_uuid(device: torch.device) -> str | None:
    """Identify a GPU across processes, whose device indices differ. None for other devices."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


class WorkerRestartedError(Exception):
    """Ray restarted the actor since the driver's last call, so it has no model and no shard."""


class Worker:
    """A Ray actor. No method is a generator, because Ray Client (`ray://`) cannot stream."""

    def __init__(self, thread_count: int, device: str) -> None:
        torch.set_num_threads(thread_count)
        self._device = device
        self._outputs: Iterator[SerializedObject] | None = None

    @ray.method(max_task_retries=-1)  # Waits for a restart, and fails after the last one.
    def get_gpu_uuid(self) -> str | None:
        """Return the UUID of the GPU that Ray assigned to this worker, if any."""
        return get_gpu_uuid(torch.device(self._device))

    def load_model(self, setup: SerializedObject) -> None:
        """Deserialize the model, the conditions and the options onto the worker's device."""
        if self._outputs is not None:  # The driver lost its connection, but this process survived.
            return
        hf_model, processor, template, interventions, self._options = deserialize_object(
            setup, self._device
        )
        self._model = HookedVLM(hf_model.to(self._device), processor, template)
        self._conditions = [self._model.condition(edits) for edits in interventions]
        self._outputs = iter(())

    def run_until_output(self, jobs: list[Job] | None = None) -> SerializedObject | None:
        """Start the shard `jobs`, or continue the current one, until at least one job finishes.

        Returns:
            A serialized list of (request index, record, activations); None after the last job.

        Raises:
            WorkerRestartedError: `load_model` has not run in this process.
        """
        if self._outputs is None:
            raise WorkerRestartedError
        if jobs is not None:
            self._outputs = self._iter_outputs(jobs)
        return next(self._outputs, None)

    def _iter_outputs(self, jobs: list[Job]) -> Iterator[SerializedObject]:
        # The engine decodes an image file only when it schedules it, which bounds memory use.
        with TemporaryDirectory() as directory:
            contents = {id(x): x for job in jobs for x in job.images if isinstance(x, bytes)}
            paths = {key: Path(directory, str(key)) for key in contents}
            for key, content in contents.items():
                paths[key].write_bytes(content)
            requests = [
                Request(
                    tuple(paths[id(x)] if isinstance(x, bytes) else x for x in job.images),
                    job.question,
                    self._conditions[job.condition_index],
                    tokens=job.tokens,
                    continuation=job.continuation,
                    repeat=job.repeat,
                    example_index=job.example_index,
                )
                for job in jobs
            ]
            for finished, _ in iter_request_steps(self._model, requests, self._options):
                if finished:
                    yield serialize_object(
                        [
                            (
                                jobs[index].request_index,
                                serialize_generation(output),
                                output.activations,
                            )
                            for index, output in finished
                        ]
                    )
