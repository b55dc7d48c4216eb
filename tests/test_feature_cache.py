"""Forward passes reuse image features, and never stale ones."""

from unittest import mock

import pytest
import torch
from oracle import PROMPT, assert_close, run_oracle
from tiny_models import build_tiny_smolvlm

import interp
from interp.hooked_vlm.verified_feature_cache import compute_device_checksums


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def mutable_model():
    return interp.HookedVLM(*build_tiny_smolvlm())


def count_encodings(model, *arguments):
    with mock.patch.object(model.backbone, "_features", wraps=model.backbone._features) as encode:
        model(*arguments, logits_to_keep=1)
    return encode.call_count


def test_an_image_is_encoded_once_within_and_across_calls(smolvlm, images):
    smolvlm.feature_cache.clear()
    assert count_encodings(smolvlm, [images[0], images[1], images[0]], ["A", "B", "C"]) == 2
    assert count_encodings(smolvlm, images[1], "D") == 0


def test_a_hooked_encoder_shares_features_only_within_a_call(smolvlm, images):
    with smolvlm.vision_blocks[0].module.register_forward_hook(lambda *_: None):
        assert [count_encodings(smolvlm, [images[0]] * 2) for _ in range(2)] == [1, 1]


def test_features_that_depend_on_the_question_are_not_shared(get_tiny_model, images):
    model = get_tiny_model("instructblip")
    for prompt in (PROMPT, "Hi", PROMPT):
        assert_close(model(images[0], prompt)[0, -1:], run_oracle(model, images[0], prompt).logits)


def test_the_least_recently_used_features_are_evicted(smolvlm, images, monkeypatch):
    smolvlm.feature_cache.clear()
    smolvlm([images[0], images[1]], logits_to_keep=1)
    monkeypatch.setattr(smolvlm.feature_cache, "max_bytes", smolvlm.feature_cache.byte_count)
    assert [count_encodings(smolvlm, images[index]) for index in (0, 2, 0, 1)] == [0, 1, 0, 1]
    assert smolvlm.feature_cache.byte_count == smolvlm.feature_cache.max_bytes


@pytest.mark.parametrize("change", ["weight", "attribute", "hook", "method", "processor"])
def test_a_change_to_the_encoder_takes_effect(mutable_model, images, monkeypatch, change):
    model = mutable_model
    before, block = model(images[0], PROMPT)[0, -1:], model.vision_blocks[0].module
    if change == "weight":
        block.mlp.fc2.weight.data.neg_()  # This leaves the tensor's version as it is.
    elif change == "attribute":
        block.self_attn.scale *= -1
    elif change == "hook":
        monkeypatch.setitem(block.mlp._forward_hooks, -1, lambda module, args, output: -output)
    elif change == "method":
        monkeypatch.setattr(type(block.mlp), "forward", lambda self, inputs: inputs)
    else:
        monkeypatch.setattr(model.processor.image_processor, "do_normalize", False)
    after = model(images[0], PROMPT)[0, -1:]
    assert_close(after, run_oracle(model, images[0], PROMPT).logits)
    assert (after - before).abs().max() > 1e-2


def test_vision_edits_and_hooks_neither_read_nor_fill_the_cache(smolvlm, images):
    smolvlm.feature_cache.clear()
    edit = interp.Scale(-1, hook="projector.out")
    edited = smolvlm(images[0], PROMPT, interventions=edit)
    unedited = smolvlm(images[0], PROMPT)
    assert_close(unedited[0, -1:], run_oracle(smolvlm, images[0], PROMPT).logits)
    assert_close(smolvlm(images[0], PROMPT, interventions=edit), edited)
    hooks = [("projector.hook_out", lambda features, hook: -features)]
    assert_close(smolvlm.run_with_hooks(images[0], PROMPT, fwd_hooks=hooks), edited)


def test_device_checksums_detect_a_permutation_and_a_sign_change():
    weight = torch.randn(6, 7, generator=torch.Generator().manual_seed(0)).bfloat16()
    variants = [weight, weight.clone(), weight.flip(0), -weight]
    checksums = [tuple(compute_device_checksums([torch.ones(3).half(), x])) for x in variants]
    assert checksums[0] == checksums[1]
    assert len(set(checksums)) == 3
