"""The engine on a GPU, against the engine on the CPU. These skip without one."""

import copy
import dataclasses

import pytest
import torch
from reference import get_token_ids
from tiny_models import build_direction, build_random_sae, build_ssl, get_kv_bytes
from torch.testing import assert_close

import interp
from interp.engine.cuda_graphs import CUDAGraphRunner
from interp.engine.engine import Engine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
QUESTIONS = ["Hi", "Is there a dog?", "Is there a cup on the table?"]


def copy_to_gpu(model):
    torch.backends.cudnn.allow_tf32 = False  # For the patch embedding, a convolution.
    return interp.HookedVLM(copy.deepcopy(model.hf_model).cuda(), model.processor)


@pytest.fixture(scope="module")
def gpu_model(smolvlm):
    return copy_to_gpu(smolvlm)


def build_mixed_requests(images):
    edits = [
        [],
        [build_ssl(0)],
        [build_ssl(2), interp.Steer(build_direction(0), 2)],
        [interp.SkipNewline()],
    ]
    edits += [
        [interp.Scale(0, hook="z", layer=1, units=[2]), interp.Knockout(layer=2)],
        [interp.Clamp(build_random_sae(), 3, 2.0), interp.AttentionEdit(keys="image", gain=0.5)],
    ]
    requests = [
        (image, question, condition)
        for image in (*images[:3], images[3:])
        for question in QUESTIONS
        for condition in edits
    ]
    return list(zip(*requests, strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {"record": 3},
        {"record": 3, "compile": False},
        {"first_logits": [5]},
        {"record": 3, "batch_size": 7, "decoding": interp.Sample()},
        {"decoding": interp.Beam(3), "max_new_tokens": 8},
        {"decoding": interp.DoLa((0, 2)), "max_new_tokens": 8},
        {"decoding": interp.VCD(), "max_new_tokens": 8},
        {"decoding": interp.CODE(description_tokens=5), "max_new_tokens": 8},
        {"decoding": interp.OPERA(2, 2, scale=1000), "max_new_tokens": 14},
        {"decoding": interp.Recheck(), "max_new_tokens": 14},
    ],
    ids=[
        "graphs",
        "eager",
        "overlapped",
        "sampled",
        "beams",
        "dola",
        "vcd",
        "code",
        "opera",
        "recheck",
    ],
)
def test_float32_tokens_and_activations_match_the_cpu(smolvlm, gpu_model, images, options):
    options = {"max_new_tokens": 40, **options}
    actual = gpu_model.generate(*build_mixed_requests(images), **options)
    expected = smolvlm.generate(*build_mixed_requests(images), **{**options, "compile": False})
    assert get_token_ids(actual) == get_token_ids(expected)
    assert_close(
        [x.activations for x in actual], [x.activations for x in expected], atol=2e-3, rtol=2e-3
    )


def test_a_small_kv_cache_does_not_change_the_tokens(gpu_model, images):
    options = {"max_new_tokens": 70, "interventions": build_ssl()}
    prompt_length = max(len(gpu_model.prepare(image)) for image in images)
    kv_bytes = get_kv_bytes(gpu_model, gpu_model.cfg.n_layers * (prompt_length // 32 + 5))
    actual = gpu_model.generate(images, kv_bytes=kv_bytes, **options)
    assert get_token_ids(actual) == get_token_ids(gpu_model.generate(images, **options))


def test_an_identity_hook_does_not_change_the_tokens(gpu_model, images):
    options = {"max_new_tokens": 70, "interventions": build_ssl()}
    with gpu_model.hooks([("blocks.1.hook_mlp_out", lambda x, hook: x + 0)]):
        actual = gpu_model.generate(images, **options)
    assert get_token_ids(actual) == get_token_ids(gpu_model.generate(images, **options))


def test_repeated_runs_do_not_increase_reserved_memory(gpu_model, images):
    reserved = []
    for _ in range(3):
        gpu_model.generate(images, max_new_tokens=8)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[2] <= reserved[1]


def test_capture_and_the_forward_pass_match_the_cpu(smolvlm, gpu_model, images):
    outputs = smolvlm.generate(images[:2], interventions=build_ssl(), max_new_tokens=6, record=2)
    for output, captured in zip(outputs, gpu_model.capture(outputs, 2), strict=True):
        assert_close(captured.activations, output.activations, atol=2e-3, rtol=2e-3)
        assert_close(gpu_model(output).cpu(), smolvlm(output), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("compiled", [False, True])
def test_activations_of_every_family_match_the_cpu(family, images, compiled):
    requests = [images[0], images[0], images[2]], QUESTIONS, [[], [build_ssl()], [build_ssl(0)]]
    actual = copy_to_gpu(family).generate(*requests, max_new_tokens=8, record=3, compile=compiled)
    for output, expected in zip(actual, family.capture(actual, 3), strict=True):
        assert_close(output.activations, expected.activations, atol=5e-3, rtol=5e-3)


def test_patching_caching_and_the_logit_lens_match_the_cpu(smolvlm, gpu_model, images):
    sae, results = build_random_sae(), []
    edits = [
        interp.Knockout(layer=2),
        interp.Clamp(sae, 3, 2.0),
        interp.Gated(build_ssl(), probe=build_direction(3)),
    ]
    for model in (smolvlm, gpu_model):
        source, target = (model.prepare(image) for image in images[:2])
        grid = interp.patch_activations(model, source, target, (5, 6), point="z", by="head")
        _, [cache] = model.generate_with_cache(
            images[0], interventions=edits, max_new_tokens=5, device="cpu"
        )
        with model.saes(sae, use_error_term=True):
            lens = interp.logit_lens(model, images[0])
        results.append(
            (grid.table.to_numpy(), cache.at("generated")["resid_post", 3], lens.top_probs)
        )
    assert_close(*results, atol=2e-3, rtol=2e-3)


def test_a_model_with_offloaded_weights_matches_the_cpu(llava, images, tmp_path):
    llava.hf_model.save_pretrained(tmp_path)
    llava.processor.save_pretrained(tmp_path)
    max_memory = {0: int(0.9 * llava.hf_model.get_memory_footprint()), "cpu": "1GB"}
    offloaded_model = interp.HookedVLM.from_pretrained(
        tmp_path, dtype="float32", device_map="auto", max_memory=max_memory
    )
    assert any(weight.is_meta for weight in offloaded_model.parameters())
    assert offloaded_model.cfg.device.type == "cuda"
    actual, expected = (
        model.generate(images, interventions=build_ssl(), max_new_tokens=8)
        for model in (offloaded_model, llava)
    )
    assert get_token_ids(actual) == get_token_ids(expected)


def test_a_decode_step_replays_a_graph_and_does_not_synchronize(smolvlm, images, monkeypatch):
    model = interp.HookedVLM(copy.deepcopy(smolvlm.hf_model).cuda().bfloat16(), smolvlm.processor)
    monkeypatch.setattr(model.vocabulary, "eos_token_ids", frozenset())
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(x) or replay(x))
    requests = model.requests(*(column[:6] for column in build_mixed_requests(images)))
    options = interp.Options(decoding=interp.Sample())
    engine = Engine(model.backbone, model.hook_dict, dict(enumerate(requests)), options)
    for _ in range(4):
        engine.step()
    replays.clear()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):
            engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        engine.close()
    assert len(replays) == 5


def test_an_edit_that_synchronizes_runs_without_graphs(smolvlm, gpu_model, images, monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Negate(interp.ActivationEdit):
        def apply(self, activation):
            return -activation if activation.isfinite().all() else activation

    monkeypatch.setattr(CUDAGraphRunner, "run", None)
    with pytest.warns(UserWarning, match="Negate.apply waits"):
        actual = gpu_model.generate(images[0], "Hi", Negate(layer=1), max_new_tokens=8)
    expected = smolvlm.generate(images[0], "Hi", Negate(layer=1), max_new_tokens=8)
    assert get_token_ids(actual) == get_token_ids(expected)
