"""Compare runs on a two-node Ray cluster on loopback with local runs.

Each worker process imports torch, so tests share runs, and use stub workers where they can.
"""

import os
import signal
import socket
from importlib.util import find_spec
from types import SimpleNamespace

import psutil
import pytest
from reference import get_token_ids
from tiny_models import build_random_sae, build_ssl
from torch.testing import assert_close

import interp
from interp.data.images import load_image
from interp.runs import environment, execution, resume
from interp.runs.options import RunOptions

ray = pytest.importorskip("ray")
cluster = pytest.importorskip("interp.runs.cluster")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def address(client_port):
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 200_000_000}
    head = {**node, "include_dashboard": False}
    if find_spec("grpc"):
        head["ray_client_server_port"] = client_port
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    with pytest.MonkeyPatch.context() as monkeypatch:
        # Ray Client's proxy forks a server, which gRPC's fork handlers sometimes kill.
        monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
        ray_cluster = Cluster(initialize_head=True, head_node_args=head)
    ray_cluster.add_node(**node)
    yield ray_cluster.address
    ray_cluster.shutdown()


def use_one_worker(monkeypatch):
    monkeypatch.setattr(cluster, "_list_worker_resources", lambda: [{"num_cpus": 1, "num_gpus": 0}])


@pytest.fixture(scope="module")
def interrupted_sweep(smolvlm, images, address, tmp_path_factory):
    """A stored sweep whose only worker is killed after its first result."""
    killed_processes, environments = [], []
    serialize_generation, list_environments = resume.serialize_generation, resume.list_environments

    def kill_worker_once(generation):
        for process in [] if killed_processes else psutil.Process().children(recursive=True):
            if process.name().startswith("ray::Worker"):
                process.send_signal(signal.SIGKILL)
                killed_processes.append(process)
        return serialize_generation(generation)

    def record_environments(*arguments):
        environments.append(list_environments(*arguments))
        return environments[-1]

    def run_sweep(**options):
        edits = [build_ssl(), interp.Clamp(build_random_sae(), 3, 2.0)]
        options |= {"max_new_tokens": 8, "batch_size": 2, "decoding": interp.Sample()}
        return interp.sweep_strengths(smolvlm, images, edits, [0.3, 0.6, 0.9], **options)

    expected = run_sweep(store=False)
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_one_worker(monkeypatch)
        monkeypatch.setattr(cluster, "QUEUED_CALL_COUNT", 2)
        monkeypatch.setattr(resume, "serialize_generation", kill_worker_once)
        monkeypatch.setattr(resume, "list_environments", record_environments)
        monkeypatch.setattr(environment, "SOURCE_DIGEST", "only in the driver")
        actual = run_sweep(ray=address, cache_dir=tmp_path_factory.mktemp("cache"))
    return SimpleNamespace(
        expected=expected,
        actual=actual,
        killed_processes=killed_processes,
        environments=environments,
    )


def test_sweep_with_a_restarted_worker_equals_a_local_sweep(interrupted_sweep):
    actual, expected = interrupted_sweep.actual, interrupted_sweep.expected
    assert len(interrupted_sweep.killed_processes) == 1
    assert actual.table.equals(expected.table)
    for name, generations in expected.generations.items():
        assert get_token_ids(actual.generations[name]) == get_token_ids(generations)


def test_results_are_keyed_by_the_environment_of_the_workers(interrupted_sweep, smolvlm):
    assert interrupted_sweep.environments[0] == execution.list_environments(smolvlm, RunOptions())


def test_run_disconnects_from_ray(interrupted_sweep):
    assert not ray.is_initialized()


def test_activations_through_ray_client_equal_local_ones(
    smolvlm, images, address, client_port, monkeypatch
):
    pytest.importorskip("grpc", reason="Ray Client needs ray[client]")
    use_one_worker(monkeypatch)
    monkeypatch.setattr(cluster, "MAX_SHARD_IMAGES", 3)
    [embedded] = interp.load_examples([{"image": images[4].path.read_bytes()}])
    inputs = [images[0], (images[1], images[2]), load_image(images[3]), None, embedded.image]
    options = {"ray": f"ray://127.0.0.1:{client_port}", "store": False, "batch_size": 1}
    store = interp.store_activations(smolvlm, inputs, 1, max_new_tokens=4, **options)
    expected = smolvlm.generate(inputs, record=1, record_roles=store.roles, max_new_tokens=4)
    assert [(x.token_ids, x.boxes) for x in store] == [(x.token_ids, x.boxes) for x in expected]
    assert_close(
        [x.activations for x in store], [x.activations for x in expected], atol=1e-4, rtol=1e-4
    )


def test_driver_runs_the_shards_of_the_worker_on_its_gpu(smolvlm, images, address, monkeypatch):
    class WorkerWithoutModel:
        def __init__(self, thread_count, device):
            pass

        def get_gpu_uuid(self):
            return "driver"

    monkeypatch.setattr(cluster, "Worker", WorkerWithoutModel)
    monkeypatch.setattr(cluster, "get_gpu_uuid", lambda device: "driver")
    monkeypatch.setattr(cluster, "MAX_SHARD_IMAGES", 1)
    store = interp.store_activations(smolvlm, images, 1, ray=address, store=False, max_new_tokens=4)
    assert get_token_ids(store) == get_token_ids(smolvlm.generate(images, max_new_tokens=4))


def test_worker_that_keeps_dying_fails_the_run(smolvlm, images, address, monkeypatch, tmp_path):
    class CrashingWorker:
        def __init__(self, thread_count, device):
            (tmp_path / f"started-{os.getpid()}").touch()

        @ray.method(max_task_retries=-1)
        def get_gpu_uuid(self):
            os._exit(1)

    use_one_worker(monkeypatch)
    monkeypatch.setattr(cluster, "Worker", CrashingWorker)
    monkeypatch.setattr(cluster, "MAX_WORKER_RESTARTS", 1)
    with pytest.raises(OSError, match="died more than 1 times"):
        interp.compare(smolvlm, images[:1], {}, ray=address, store=False)
    assert len(list(tmp_path.glob("started-*"))) == 2
