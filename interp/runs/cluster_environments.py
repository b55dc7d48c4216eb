"""Ask a Ray cluster's nodes for their code and hardware, which may differ from the driver's."""

from typing import Any

import ray
import torch
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from interp.runs.environment import describe_environment


def list_worker_environments(dtype: torch.dtype) -> list[dict[str, Any]]:
    """Describe each node that can host a worker. This reserves no CPU or GPU, so it never waits."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    gpu_nodes = [node for node in nodes if node["Resources"].get("GPU")]
    task = ray.remote(num_cpus=0, max_calls=1)(_describe_node)
    references = [
        task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(bool(gpu_nodes), dtype)
        for node in gpu_nodes or [node for node in nodes if "CPU" in node["Resources"]]
    ]
    try:
        return ray.get(references)
    except RayError as error:
        raise OSError(
            f"A Ray node could not report its environment. Each node needs this version of "
            f"interp. The error was: {error}"
        ) from None


def _describe_node(uses_gpus: bool, dtype: torch.dtype) -> dict[str, Any]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return describe_environment(gpus if uses_gpus else [torch.device("cpu")], dtype)
