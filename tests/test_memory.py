"""Memory limits, and the size and lifetime of the KV cache and of preprocessed images."""

import gc
import resource
import weakref

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from reference import get_token_ids
from tiny_models import build_ssl

import interp
from interp.attention.paged import KVCache
from interp.backbones.base import Backbone
from interp.hooked_vlm.request_runner import validate_requests
from interp.utils import memory


def test_a_cgroup_limit_bounds_the_available_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUP_LIMIT_FILES", (tmp_path / "limit",))
    (tmp_path / "limit").write_text("max\n")
    assert memory.get_available_memory(torch.device("cpu")) > 2e8
    (tmp_path / "limit").write_text(f"{psutil.Process().memory_info().rss + 200_000_000}\n")
    assert 0 < memory.get_available_memory(torch.device("cpu")) < 2e8


@pytest.mark.slow
def test_a_sweep_retains_only_the_images_and_kv_cache_in_use(
    smolvlm, images, tmp_path, monkeypatch
):
    live_images, live_caches, live_image_counts = weakref.WeakSet(), weakref.WeakSet(), []
    process, initialize_cache = Backbone.process, KVCache.__init__

    def track_images(self, image_input):
        live_images.update(processed := process(self, image_input))
        live_image_counts.append(len(live_images))
        return processed

    def track_cache(self, *args, **kwargs):
        initialize_cache(self, *args, **kwargs)
        live_caches.add(self)

    monkeypatch.setattr(Backbone, "process", track_images)
    monkeypatch.setattr(KVCache, "__init__", track_cache)
    samples = [interp.CocoSample(id_, tmp_path / f"{id_}.jpg", frozenset()) for id_ in range(40)]
    for sample in samples:
        sample.path.write_bytes(images[0].path.read_bytes())
    gc.disable()  # Reference counting alone must free them.
    try:
        interp.sweep_layers(smolvlm, samples, build_ssl(), [0, 1], max_new_tokens=3, batch_size=6)
        assert (len(live_image_counts), len(live_images), len(live_caches)) == (40, 0, 0)
    finally:
        gc.enable()
    assert max(live_image_counts) < 12


@pytest.fixture
def block_counts(monkeypatch):
    """The size of each KV cache that gets allocated."""
    counts, initialize_cache = [], KVCache.__init__

    def record_block_count(self, block_count, *args):
        counts.append(block_count)
        initialize_cache(self, block_count, *args)

    monkeypatch.setattr(KVCache, "__init__", record_block_count)
    return counts


def test_an_address_space_limit_bounds_the_available_memory():
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + 400_000_000
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))
    try:
        available = memory.get_available_memory(torch.device("cpu"))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))
    assert 0 < available < 4e8


def test_the_kv_cache_is_sized_for_the_request_and_not_the_context(smolvlm, images, block_counts):
    smolvlm.generate(images[0], max_new_tokens=4)
    assert (
        block_counts[0] < smolvlm.cfg.n_layers * 8 < smolvlm.cfg.n_layers * smolvlm.cfg.n_ctx / 64
    )


def test_validation_allocates_no_kv_cache(smolvlm, images, block_counts):
    validate_requests(smolvlm, smolvlm.requests(images), interp.Options())
    assert block_counts == []


def test_the_kv_cache_grows_for_a_larger_image_and_changes_no_token(get_tiny_model, block_counts):
    model = get_tiny_model("fuyu")
    rng = np.random.default_rng(0)
    images = [
        Image.fromarray(rng.integers(256, size=(x, x, 3), dtype="uint8")) for x in (40, 60, 600)
    ]
    outputs = model.generate(images, "Hi", max_new_tokens=6)
    assert len(block_counts) > 1
    assert get_token_ids(outputs) == [
        model.generate(x, "Hi", max_new_tokens=6)[0].token_ids for x in images
    ]
