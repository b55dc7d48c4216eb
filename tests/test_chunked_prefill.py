"""A prefill runs in passes of bounded size, with the results and the sharing of a single pass."""

from copy import deepcopy

import pytest
import torch
from conftest import build_family_parameters
from reference import get_token_ids
from tiny_models import build_ssl

import interp
from interp.engine import prefill_passes
from interp.forward.decoder import Decoder

PROMPT = "Describe the image. " * 20
CONDITIONS = [[], [build_ssl(layer=2)], [interp.AttentionEdit(keys="image", layer=1, gain=0.5)]]
OPTIONS = {"max_new_tokens": 2, "logprobs": True, "record": 3}


def limit_passes(monkeypatch):
    monkeypatch.setattr(prefill_passes, "MAX_SPAN_LENGTH", 64)
    monkeypatch.setattr(prefill_passes, "MAX_PASS_TOKENS", 100)


def generate_conditions(model, images, **options):
    return model.generate([images[0]] * len(CONDITIONS), PROMPT, CONDITIONS, **OPTIONS, **options)


@pytest.mark.parametrize("name", build_family_parameters(["smolvlm", "gemma3", "qwen3"]))
def test_passes_equal_a_single_pass(get_tiny_model, name, images, monkeypatch):
    model, continuation = get_tiny_model(name), list(range(300, 400))
    expected = generate_conditions(model, images, continuation=continuation)
    limit_passes(monkeypatch)
    actual = generate_conditions(model, images, continuation=continuation)
    assert get_token_ids(actual) == get_token_ids(expected)
    torch.testing.assert_close(
        *([(x.logprobs, x.activations) for x in outputs] for outputs in (actual, expected)),
        atol=1e-3,
        rtol=1e-3,
    )


def test_passes_are_bounded_and_repeat_no_work(smolvlm, images, monkeypatch):
    passes, run = [], Decoder.run

    def record_pass(self, hidden, context, stages, *arguments):
        passes.append((len(hidden), max(context.batch.attention.span_lengths), len(stages)))
        return run(self, hidden, context, stages, *arguments)

    monkeypatch.setattr(Decoder, "run", record_pass)
    generate_conditions(smolvlm, images)
    expected_work = sum(token_count * stage_count for token_count, _, stage_count in passes)
    assert max(passes)[0] > 100
    passes.clear()
    limit_passes(monkeypatch)
    generate_conditions(smolvlm, images)
    assert all(token_count <= 100 and length <= 64 for token_count, length, _ in passes)
    assert sum(token_count * stage_count for token_count, _, stage_count in passes) == expected_work


def test_scored_answers_span_passes(smolvlm, images, monkeypatch):
    arguments = {"inputs": images[:1], "prompt": PROMPT, "continuation": list(range(300, 450))}
    [expected] = smolvlm.score_continuations(**arguments)
    limit_passes(monkeypatch)
    [actual] = smolvlm.score_continuations(**arguments)
    torch.testing.assert_close(actual.logprobs, expected.logprobs, atol=1e-3, rtol=0)


def test_a_hook_receives_the_whole_prompt(smolvlm, images, monkeypatch):
    limit_passes(monkeypatch)
    lengths = []
    hook = interp.Hook("blocks.1.hook_resid_post", lambda x, hook: lengths.append(x.shape[1]))
    [output] = smolvlm.generate(images[:1], PROMPT, hook, max_new_tokens=1)
    assert lengths == [len(output.prompt_ids)]


@pytest.mark.slow
def test_passes_change_no_bit_in_bfloat16(smolvlm, images, monkeypatch):
    model = interp.HookedVLM(deepcopy(smolvlm.hf_model).bfloat16(), smolvlm.processor)
    expected = generate_conditions(model, images)
    limit_passes(monkeypatch)
    assert [x.logprobs for x in generate_conditions(model, images)] == [
        x.logprobs for x in expected
    ]
