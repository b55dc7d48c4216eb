"""Stored work under runtime patches, corruption and an unwritable cache directory."""

import json
import sqlite3
import sys
from contextlib import closing

import pytest
import torch
from reference import get_token_ids
from tiny_models import build_direction, build_tiny_smolvlm

import interp
from interp.data import annotations
from interp.hooked_vlm.request_runner import iter_request_steps
from interp.runs import verification

OPTIONS = {"max_new_tokens": 12}


def run_comparison(model, images, **options):
    conditions = {"steer": interp.Steer(build_direction(0), 1, 20, roles=("image", "generated"))}
    result = interp.compare(model, images, conditions, **OPTIONS, **options)
    return {name: get_token_ids(outputs) for name, outputs in result.generations.items()}


def negate_result(monkeypatch, owner, name):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: -function(*args, **kwargs))


def patch_connector(model, monkeypatch):
    negate_result(monkeypatch, model.hf_model.model.connector, "pixel_shuffle")


def patch_rotary_embedding(model, monkeypatch):
    module = sys.modules[type(model.backbone.decoder).__module__]
    monkeypatch.setattr(module, "apply_rotary_pos_emb", lambda query, key, *_, **__: (query, -key))


def patch_steer(model, monkeypatch):
    negate_result(monkeypatch, interp.Steer, "apply")


def patch_torch(model, monkeypatch):
    """No key covers this patch, so only verification can detect it."""
    negate_result(monkeypatch, torch.nn.functional, "layer_norm")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*stored texts will be recomputed")
@pytest.mark.parametrize(
    "apply_patch", [patch_connector, patch_rotary_embedding, patch_steer, patch_torch]
)
def test_a_runtime_patch_neither_reads_nor_leaves_stale_texts(images, apply_patch):
    model = interp.HookedVLM(*build_tiny_smolvlm())
    original = run_comparison(model, images[:1])
    with pytest.MonkeyPatch.context() as monkeypatch:
        apply_patch(model, monkeypatch)
        expected = run_comparison(model, images[:1], store=False)
        assert run_comparison(model, images[:1]) == expected != original
    assert run_comparison(model, images[:1]) == original


def test_texts_stored_under_a_patch_are_verified_separately(smolvlm, images):
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_torch(smolvlm, monkeypatch)
        run_comparison(smolvlm, images[:1])
    run_comparison(smolvlm, images[1:2])
    with pytest.warns(UserWarning, match="^2 stored texts will be recomputed"):
        actual = run_comparison(smolvlm, images[:2])
    assert actual == run_comparison(smolvlm, images[:2], store=False)


def test_a_repeated_call_regenerates_one_short_text_per_intervention_class(
    smolvlm, images, monkeypatch
):
    for image in images[:3]:
        run_comparison(smolvlm, [image])
    run_comparison(smolvlm, images)
    token_limits, steps = [], iter_request_steps

    def record_steps(model, requests, options):
        token_limits.extend(options.max_new_tokens for _ in requests)
        return steps(model, requests, options)

    monkeypatch.setattr("interp.runs.execution.iter_request_steps", record_steps)
    run_comparison(smolvlm, images)
    assert token_limits == [verification.VERIFIED_TOKEN_COUNT] * 2


@pytest.mark.filterwarnings("error:.*stored texts will be recomputed")
@pytest.mark.parametrize("decoding", [interp.Sample(), interp.Beam(2), interp.VCD()])
def test_verification_accepts_unchanged_results(smolvlm, images, decoding):
    expected = run_comparison(smolvlm, images[:2], decoding=decoding, first_logits=[5, 6])
    assert run_comparison(smolvlm, images[:2], decoding=decoding, first_logits=[5, 6]) == expected


@pytest.mark.filterwarnings("error:.*stored texts will be recomputed")
def test_a_runtime_patch_recomputes_stored_activations(smolvlm, images, monkeypatch):
    for _ in range(2):
        [original] = interp.store_activations(smolvlm, images[0], 0, **OPTIONS)
    patch_torch(smolvlm, monkeypatch)
    with pytest.warns(UserWarning, match="will be recomputed"):
        [actual] = interp.store_activations(smolvlm, images[0], 0, **OPTIONS)
    assert not torch.allclose(actual.at(0, "image"), original.at(0, "image"))


def test_a_record_with_a_flipped_bit_is_recomputed_and_replaced(smolvlm, images, tmp_path):
    expected = run_comparison(smolvlm, images[:2], cache_dir=tmp_path)
    path, query = tmp_path / "captions.sqlite", "SELECT record FROM texts"
    with closing(sqlite3.connect(path)) as database:
        [record] = database.execute(query).fetchone()
    content = bytearray(path.read_bytes())
    content[content.index(record) + len(record) // 2] ^= 4
    path.write_bytes(content)
    assert run_comparison(smolvlm, images[:2], cache_dir=tmp_path) == expected
    with closing(sqlite3.connect(path)) as database:
        assert {row[0] for row in database.execute(query)} >= {record}


@pytest.mark.parametrize("offset", [0, 4096], ids=["header", "pages"])
def test_a_corrupt_database_is_renamed_and_rebuilt(smolvlm, images, tmp_path, offset):
    expected = run_comparison(smolvlm, images[:1], cache_dir=tmp_path)
    content = (path := tmp_path / "captions.sqlite").read_bytes()
    path.write_bytes(content[:offset].ljust(len(content), b"x"))
    with pytest.warns(UserWarning, match="is corrupt"):
        assert run_comparison(smolvlm, images[:1], cache_dir=tmp_path) == expected
    assert len(list(tmp_path.glob("captions.sqlite*"))) == 2


@pytest.mark.parametrize(
    "corrupt",
    [lambda x: x[:-4096] + bytes(4096), lambda x: x[:100], lambda x: x.replace(b"false", b" true")],
    ids=["zeros", "truncated", "header"],
)
def test_a_corrupt_activation_file_is_recomputed(smolvlm, images, corrupt):
    store = interp.store_activations(smolvlm, images[:2], 1, max_new_tokens=1)
    expected, path = store[0].activations[1].clone(), store.get_path(0)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ValueError, match="corrupt"):
        store[0]
    actual = interp.store_activations(smolvlm, images[:2], 1, max_new_tokens=1)[0].activations[1]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("corrupt", [lambda x: x[:40], lambda x: x.replace(b"dog", b"dof")])
def test_a_corrupt_annotation_cache_is_recomputed(tmp_path, monkeypatch, corrupt):
    instances = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "category_id": 18}],
        "categories": [{"id": 18, "name": "dog"}],
    }
    (tmp_path / "instances_val.json").write_text(json.dumps(instances))
    monkeypatch.setattr(annotations, "_MIN_CACHED_FILE_BYTES", 0)
    expected = annotations.read_image_annotations(tmp_path, "val")
    [path] = tmp_path.glob("cache/annotations/*")
    path.write_bytes(corrupt(path.read_bytes()))
    assert annotations.read_image_annotations(tmp_path, "val") == expected


@pytest.fixture
def unwritable_directory(tmp_path):
    """A path below a file, since permissions do not restrict the root user."""
    (tmp_path / "file").touch()
    return tmp_path / "file/cache"


def test_a_comparison_finishes_in_memory_without_a_writable_cache(
    smolvlm, images, unwritable_directory
):
    with pytest.warns(UserWarning, match="continues in memory"):
        actual = run_comparison(smolvlm, images[:1], cache_dir=unwritable_directory)
    assert actual == run_comparison(smolvlm, images[:1], store=False)


def test_activations_stay_in_memory_without_a_writable_cache(smolvlm, images, unwritable_directory):
    with pytest.warns(UserWarning, match="continues in memory"):
        store = interp.store_activations(
            smolvlm, images[:2], 1, cache_dir=unwritable_directory, **OPTIONS
        )
    assert get_token_ids(store) == get_token_ids(smolvlm.generate(images[:2], **OPTIONS))
    assert store.directory.is_dir()


def test_activations_that_fit_nowhere_stop_the_run(
    smolvlm, images, unwritable_directory, monkeypatch
):
    monkeypatch.setattr("interp.latents.store._MAX_MEMORY_FRACTION", 0)
    with pytest.raises(OSError, match="do not fit in memory"):
        interp.store_activations(smolvlm, images[:2], 1, cache_dir=unwritable_directory, **OPTIONS)
