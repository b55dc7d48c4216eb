"""The engine runs of one call encode each image once per vision edit."""

import gc
from types import SimpleNamespace
from weakref import WeakSet

import pytest
import torch
from reference import get_token_ids

import interp
from interp.experiments.methods import normalize_conditions, run_methods
from interp.forward import feature_cache
from interp.utils import spill_file

OPTIONS = {"max_new_tokens": 3, "progress": False, "store": False}
DECODINGS = {"beam": interp.Beam(2), "sample": interp.Sample()}


@pytest.fixture
def tower_calls(smolvlm):
    calls = []
    with smolvlm.hf_model.model.connector.register_forward_hook(lambda *_: calls.append(1)):
        yield calls


def generate_texts(model, images, conditions):
    examples = [interp.Example(image, "Hi") for image in images]
    methods = normalize_conditions(conditions)
    outputs = run_methods(model, examples, methods, interp.RunOptions(**OPTIONS))
    return {name: get_token_ids(outputs[name]) for name in conditions}


@pytest.mark.parametrize(
    ("conditions", "call_count"),
    [
        (DECODINGS, 1),
        ({"pai": interp.PAI(), "deco": interp.DeCo()}, 1),
        ({"code": interp.CODE(description_tokens=2)}, 1),
        ({"mean": interp.Replace("mean", layer=1)}, 1),
        ({"weak": interp.VCD(alpha=0.5), "strong": interp.VCD(alpha=1)}, 2),
    ],
    ids=["decodings", "rescorings", "description", "mean", "noised image"],
)
def test_compare_encodes_each_image_once(smolvlm, images, tower_calls, conditions, call_count):
    interp.compare(smolvlm, images[:2], conditions, **OPTIONS)
    assert len(tower_calls) == 2 * call_count


def test_scoring_and_generation_share_features(smolvlm, images, tower_calls):
    metrics = {"log_prob": interp.AnswerLogProb(), "match": interp.ExactMatch()}
    example = interp.Example(images[0], "Hi", {"answer": "Yes"})
    interp.compare(smolvlm, [example], {}, metrics=metrics, **OPTIONS)
    assert len(tower_calls) == 1


def test_each_vision_edit_has_its_own_features(smolvlm, images, tower_calls):
    conditions = {
        f"{factor} {name}": interp.Method([interp.Scale(factor, hook="projector.out")], decoding)
        for factor in (-1, 3)
        for name, decoding in DECODINGS.items()
    }
    texts = generate_texts(smolvlm, images[:1], conditions)
    assert len(tower_calls) == 3
    for name, method in conditions.items():
        options = {"decoding": method.decoding, "max_new_tokens": 3}
        expected = smolvlm.generate(images[:1], "Hi", method.interventions, **options)
        assert texts[name] == get_token_ids(expected)
    assert texts["-1 sample"] != texts["3 sample"]


def test_features_beyond_the_memory_limit_are_read_from_disk(
    smolvlm, images, tower_calls, monkeypatch
):
    expected = generate_texts(smolvlm, images[:3], DECODINGS)
    monkeypatch.setattr(feature_cache, "MAX_CACHE_BYTES", 1)
    tower_calls.clear()
    with feature_cache.share_image_features(smolvlm.backbone):
        assert generate_texts(smolvlm, images[:3], DECODINGS) == expected
        assert feature_cache.get_shared_cache(smolvlm.backbone).byte_count == 0
    assert len(tower_calls) == 3


def test_images_are_encoded_again_if_the_disk_is_full(smolvlm, images, tower_calls, monkeypatch):
    monkeypatch.setattr(feature_cache, "MAX_CACHE_BYTES", 1)
    monkeypatch.setattr(spill_file.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    generate_texts(smolvlm, images[:1], DECODINGS)
    assert len(tower_calls) == 3


@pytest.mark.parametrize("conditions", [DECODINGS, {"deco": interp.DeCo(), "pai": interp.PAI()}])
def test_the_features_are_freed_without_garbage_collection(
    smolvlm, images, conditions, monkeypatch, request
):
    files = WeakSet()
    monkeypatch.setattr(
        feature_cache, "SpillFile", lambda: files.add(file := spill_file.SpillFile()) or file
    )
    request.addfinalizer(gc.enable)
    gc.disable()
    generate_texts(smolvlm, images[:1], conditions)
    assert not files


def test_a_later_call_encodes_again(smolvlm, images, tower_calls):
    for _ in range(2):
        generate_texts(smolvlm, images[:1], DECODINGS)
    assert len(tower_calls) == 2


def test_a_vision_hook_on_the_model_runs_in_every_engine_run(smolvlm, images, tower_calls):
    with smolvlm.hooks([("projector.hook_out", lambda features, hook: -features)]):
        generate_texts(smolvlm, images[:1], DECODINGS)
    assert len(tower_calls) == 3


def test_a_benchmark_encodes_each_image_once(smolvlm, images, tower_calls):
    classes = frozenset({"dog", "car", "bed"})
    samples = interp.Coco(interp.CocoSample(x, images[x].path, classes) for x in range(3))
    grid = interp.MethodGrid(interp.Sample(), {"temperature": [0.5, 1.0]})
    options = {"pope_image_count": 1, "timing_image_count": 0, **OPTIONS}
    interp.Benchmark(samples[:2], samples[2:], (), custom_methods={"x": grid}, **options).run(
        smolvlm
    )
    assert len(tower_calls) == 3


def test_a_spill_file_returns_the_tensors_that_were_written():
    tensors = {"half": torch.randn(3, 5).bfloat16(), "strided": torch.randn(4, 6)[:, ::2]}
    file = spill_file.SpillFile()
    for key, tensor in tensors.items():
        file.write_tensor(key, tensor)
        torch.testing.assert_close(file.read_tensor("half"), tensors["half"], atol=0, rtol=0)
    torch.testing.assert_close(file.read_tensor("strided"), tensors["strided"], atol=0, rtol=0)
