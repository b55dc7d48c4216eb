import os
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import interp

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.

# Ray reads these when it is first imported, by any test module.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this means loopback only.
os.environ["RAY_AUTH_TOKEN"] = os.urandom(32).hex()

if "PYTEST_XDIST_WORKER" in os.environ:  # OpenMP threads spin when cores are oversubscribed.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

FAMILIES = [
    "smolvlm",
    "tiled",
    "llava",
    "bakllava",
    "llava_next",
    "onevision",
    "qwen",
    "instructblip",
    "fuyu",
    "minigpt",
    "qwen3",
    "gemma3",
]

SLOW_FIXTURES = {"pretrained_model", "browser"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before `-m` deselects tests.
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def build_family_parameters(names):
    """Mark each family but SmolVLM as slow, so that `-m "not slow"` runs each test once."""
    return [pytest.param(x, marks=() if x == "smolvlm" else pytest.mark.slow) for x in names]


@pytest.fixture(scope="session", autouse=True)
def isolate_session_cache_directory(tmp_path_factory):
    """Fixtures of a wider scope run before `isolate_cache_directory`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("INTERP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def isolate_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("INTERP_TEST_DATA"):
        pytest.skip("INTERP_TEST_DATA is not set")
    return Path(os.environ["INTERP_TEST_DATA"])


@pytest.fixture(scope="session")
def coco(data):
    """The training split only: the test split is reserved for the study."""
    truth = data / "chair/gt_objects_wordnet.json"
    return interp.load_coco(data / "coco", truth=truth).split(300, 100)[0]


@pytest.fixture(scope="session")
def images():
    from interp.demo.assets import photos

    return photos()


@pytest.fixture(scope="session")
def smolvlm():
    from tiny_models import build_tiny_smolvlm

    return interp.HookedVLM(*build_tiny_smolvlm())


@pytest.fixture(scope="session")
def llava():
    from tiny_models import build_tiny_llava

    return interp.HookedVLM(*build_tiny_llava())


@pytest.fixture(scope="session", params=build_family_parameters(["smolvlm", "llava"]))
def model(request):
    """One family per tokenizer type, for tests that do not depend on the family."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def get_tiny_model():
    """A function that returns the cached tiny random model of a family, by name."""
    from tiny_families import BUILDERS

    @cache
    def get_model(name):
        return interp.HookedVLM(*BUILDERS[name]())

    return get_model


@pytest.fixture(scope="session", params=build_family_parameters(FAMILIES))
def family(request, get_tiny_model):
    return get_tiny_model(request.param)


@pytest.fixture(scope="session")
def pretrained_model():
    from tiny_models import SMOLVLM_ID

    return interp.HookedVLM.from_pretrained(
        SMOLVLM_ID, device="cpu", dtype="float32", processor_kwargs={"do_image_splitting": False}
    )


@pytest.fixture
def forbid_preprocessing(monkeypatch):
    """Fail the test if any image reaches a processor."""
    monkeypatch.setattr(
        "interp.backbones.base.Backbone._process",
        lambda *_, **__: pytest.fail("an image was preprocessed"),
    )


@pytest.fixture
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def count_computed(monkeypatch):
    """A function that returns how many requests the engine has finished since its last call.

    Stored results are not verified, so only their cache keys determine what is reused.
    """
    from interp.hooked_vlm.request_runner import iter_request_steps

    results = []

    def record_steps(*arguments):
        for step in iter_request_steps(*arguments):
            results.extend(step[0])
            yield step

    monkeypatch.setattr("interp.runs.execution.iter_request_steps", record_steps)
    monkeypatch.setattr("interp.runs.verification.iter_generations", lambda *_: [])

    def pop_count():
        result_count = len(results)
        results.clear()
        return result_count

    return pop_count
