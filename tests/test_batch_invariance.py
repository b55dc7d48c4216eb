"""In 16 bits, a sequence's results depend on nothing but its own inputs and its condition."""

import dataclasses
from copy import deepcopy
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import get_token_ids
from tiny_models import (
    N_LAYERS,
    TEXT_CONFIG,
    build_direction,
    build_random_sae,
    build_tiny_smolvlm,
    get_kv_bytes,
)

import interp
from interp.core.hook_sites import EDITABLE_HOOKS, has_layers
from interp.engine.model_runner import ModelRunner

pytestmark = pytest.mark.slow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 256
"""Wide enough for the order of a sum to change its rounded value."""
QUESTIONS = ["Describe it.", "Is there a dog in the image?", "Is there a cat?", "Why? " * 40]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mix(interp.ActivationEdit):
    matrix: torch.Tensor

    def apply(self, activation):
        return activation + (activation @ self.matrix) / activation.std(-1, keepdim=True)


EDITS = [
    interp.SSL(build_direction(1, WIDTH), build_direction(2, WIDTH), layer=1),
    interp.Steer(build_direction(3, WIDTH), 0, 0.3, roles="prompt"),
    interp.Scale(0, hook="z", layer=2, units=[1]),
    interp.Scale(2, hook="mlp.post", layer=[0, 1], tokens=interp.TokenSelector(positions=[-1, 3])),
    interp.Scale(1.5, hook="vision.resid_post", layer=0),
    interp.AttentionEdit(keys="image", layer=[1, 2], gain=0.5),
    interp.Knockout(layer=3, heads=0),
    interp.Clamp(build_random_sae(width=WIDTH), [3, 5], 2.0),
    Mix(matrix=build_direction(4, WIDTH * WIDTH).view(WIDTH, WIDTH) / WIDTH, layer=2),
    interp.Hook("blocks.1.attn.hook_pattern", lambda x, hook: x.flip(1)),
    interp.SkipNewline(),
]


@cache
def build_model(dtype, is_fused=True):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TEXT_CONFIG, "hidden_size", WIDTH)
        patch.setitem(TEXT_CONFIG, "intermediate_size", 3 * WIDTH)
        patch.setitem(TEXT_CONFIG, "hidden_act", "silu" if is_fused else "relu")
        hf_model, processor = build_tiny_smolvlm()
    hf_model.generation_config.eos_token_id = list(range(2000, 30000, 170))
    return interp.HookedVLM(hf_model.to(DEVICE, dtype), processor)


def assert_identical(actual, expected):
    assert get_token_ids(actual) == get_token_ids(expected)
    for first, second in zip(actual, expected, strict=True):
        assert first.first_logits == second.first_logits
        torch.testing.assert_close(first.activations, second.activations, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "is_fused"), [(torch.bfloat16, True), (torch.float16, True), (torch.bfloat16, False)]
)
@settings(max_examples=4)
@given(
    requests=st.lists(
        st.tuples(
            st.integers(0, 1),
            st.sampled_from(QUESTIONS),
            st.lists(st.sampled_from(EDITS), max_size=2).map(tuple),
        ),
        min_size=6,
        max_size=9,
        unique=True,
    ),
    decoding=st.sampled_from([interp.Sample(seed=3), interp.Greedy()]),
    batch_size=st.sampled_from([None, 3]),
)
def test_any_mix_of_requests_equals_each_request_alone(
    images, dtype, is_fused, requests, decoding, batch_size
):
    model, (indices, questions, edits) = build_model(dtype, is_fused), zip(*requests, strict=True)
    inputs = [images[index] for index in indices], questions, edits
    options = {"max_new_tokens": 5, "decoding": decoding, "record": 3, "first_logits": range(9)}
    together = model.generate(*inputs, batch_size=batch_size, **options)
    alone = [model.generate(*request, **options)[0] for request in zip(*inputs, strict=True)]
    assert_identical(together, alone)


def test_preemption_changes_no_bit(images, monkeypatch):
    model, resumed_lengths, run_prefill = build_model(torch.bfloat16), [], ModelRunner.run_prefill

    def record_prefill(runner, sequences):
        resumed_lengths.extend(len(sequence.tokens) for sequence in sequences)
        return run_prefill(runner, sequences)

    monkeypatch.setattr(model.vocabulary, "eos_token_ids", frozenset())
    monkeypatch.setattr(ModelRunner, "run_prefill", record_prefill)
    options = {"interventions": EDITS[:1] + EDITS[5:10], "max_new_tokens": 125, "record": 3}
    expected = model.generate(images[:2], **options)
    actual = model.generate(images[:2], kv_bytes=get_kv_bytes(model, 7 * N_LAYERS), **options)
    assert max(resumed_lengths) > 0
    assert_identical(actual, expected)


@pytest.mark.parametrize("is_fused", [True, False])
def test_an_identity_edit_or_hook_at_any_site_changes_no_bit(images, is_fused):
    model = build_model(torch.bfloat16, is_fused)
    names = [name for name in model.hook_names() if not any(f".{x}." in name for x in (1, 2, 3))]
    edits = [
        *(interp.Hook(name, lambda x, hook: x * 1) for name in names),
        *(
            interp.Scale(1, hook=x, layer=0 if has_layers(x) else None)
            for x in EDITABLE_HOOKS
            if x != "deepstack"
        ),
        interp.Steer(build_direction(0, WIDTH), 1, strength=0, norm_scaled=True),
        interp.AttentionEdit(keys="image"),
    ]
    options = {"max_new_tokens": 6, "record": 3, "first_logits": range(9)}
    outputs = model.generate([images[0]] * len(edits), "Hi", [[x] for x in edits], **options)
    assert_identical(outputs, model.generate(images[0], "Hi", **options) * len(edits))


def test_identity_hooks_change_no_bit_of_a_forward_pass(images):
    model = build_model(torch.bfloat16)
    hooks = [(name, lambda x, hook: x * 1) for name in model.hook_names()]
    assert model.run_with_hooks(images[0], fwd_hooks=hooks).equal(model(images[0]))


@pytest.mark.parametrize("decoding", [interp.Beam(3), interp.VCD(), interp.DoLa((0, 2))], ids=str)
def test_other_decoding_methods_do_not_depend_on_the_batch(images, decoding):
    model, options = build_model(torch.bfloat16), {"decoding": decoding, "max_new_tokens": 6}
    together = model.generate(images[:3], first_logits=range(9), **options)
    alone = [model.generate(x, first_logits=range(9), **options)[0] for x in images[:3]]
    assert_identical(together, alone)


def test_every_family_is_invariant(family, images):
    model = interp.HookedVLM(deepcopy(family.hf_model).to(DEVICE, torch.bfloat16), family.processor)
    inputs = [images[0], images[0], images[1]], QUESTIONS[:3]
    options = {"max_new_tokens": 4, "record": 3, "first_logits": range(9)}
    alone = [model.generate(*request, **options)[0] for request in zip(*inputs, strict=True)]
    assert_identical(model.generate(*inputs, **options), alone)
