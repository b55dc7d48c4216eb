"""`logprobs=True`, and scoring given answers."""

import math

import pytest
import torch
from tiny_models import build_ssl

import interp
from interp.engine import engine, logprobs
from interp.runs.execution import iter_steps
from interp.runs.keys import CacheKeyBuilder
from interp.runs.scoring import score_with_result_cache

EDITS = [build_ssl(), interp.Scale(0.5, hook="logits"), interp.SkipNewline(2.0)]


def assert_logprobs_match_forward(model, generations):
    for generation in generations:
        token_ids = torch.tensor(generation.token_ids)
        log_probs = model(generation)[0, -len(token_ids) - 1 : -1].log_softmax(-1)
        expected = log_probs.gather(1, token_ids[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(generation.logprobs), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "decoding",
    [
        interp.Greedy(),
        interp.Sample(temperature=3.0),
        interp.VCD(),
        interp.Beam(2),
        interp.OPERA(2, 2),
        interp.Recheck(),
    ],
    ids=lambda decoding: type(decoding).__name__,
)
def test_logprobs_are_those_of_the_forward_pass(smolvlm, images, decoding):
    outputs = smolvlm.generate(
        images[:2],
        interventions=[[], EDITS],
        continuation=[None, "A dog"],
        decoding=decoding,
        max_new_tokens=5,
        logprobs=True,
    )
    assert_logprobs_match_forward(smolvlm, outputs)


def test_overlapped_steps_give_the_same_logprobs(smolvlm, images, monkeypatch):
    options = {"max_new_tokens": 12, "logprobs": True, "stop_ids": smolvlm.tokenizer.encode(" cat")}
    expected = smolvlm.generate(images, interventions=EDITS, **options)
    monkeypatch.setattr(engine, "CPU_DEFAULTS", engine.GPU_DEFAULTS)
    actual = smolvlm.generate(images, interventions=EDITS, **options)
    assert any(output.ended for output in actual)
    torch.testing.assert_close(
        [x.logprobs for x in actual], [x.logprobs for x in expected], atol=1e-3, rtol=0
    )


def test_logprobs_are_none_unless_requested(smolvlm):
    assert smolvlm.generate(None, "Hi", max_new_tokens=1)[0].logprobs is None


def test_scored_answers_match_the_forward_pass(smolvlm, images, monkeypatch):
    monkeypatch.setattr(logprobs, "MAX_LOGIT_ROWS", 4)
    outputs = smolvlm.score_continuations(
        [images[0]] * 4 + [None],
        "What is it?",
        [[], EDITS, [], EDITS, []],
        continuation=["A dog and a cat.\n", "A dog and a cat.\n", "A dog", "A", "No"],
    )
    assert [output.text for output in outputs][2:] == ["A dog", "A", "No"]
    assert_logprobs_match_forward(smolvlm, outputs)


def test_scoring_a_generation_gives_its_logprobs(smolvlm, images):
    outputs = smolvlm.generate(
        images[:1], "Hi", EDITS, continuation="A", max_new_tokens=5, logprobs=True
    )
    [scored] = smolvlm.score_continuations(outputs)
    assert scored.logprobs == pytest.approx(outputs[0].logprobs, abs=1e-3)


def test_a_banned_token_has_logprob_minus_infinity(smolvlm):
    [output] = smolvlm.score_continuations(None, "Hi", interp.SkipNewline(), continuation="A\n")
    assert math.isfinite(output.logprobs[0]) and output.logprobs[1] == -math.inf


def test_an_empty_answer_is_named_before_any_work(smolvlm, images, forbid_preprocessing):
    with pytest.raises(ValueError, match=r"Example 1.*empty"):
        smolvlm.score_continuations(images[:2], continuation=["A dog", ""])


@pytest.mark.filterwarnings("error:.*stored texts will be recomputed")
def test_stored_scores_are_reused_only_for_the_same_answer(smolvlm, images, monkeypatch):
    def record_requests(model, requests, options):
        computed_counts.append(len(requests))
        return iter_steps(model, requests, options)

    def score(answers):
        options = interp.RunOptions(decoding=interp.Beam(), max_new_tokens=2)
        return score_with_result_cache(CacheKeyBuilder(smolvlm), requests, answers, options)

    computed_counts, long_answer = [], "A dog and a cat and a cup and a car.\nThe end"
    requests = smolvlm.requests(images[:2], "Hi", interp.SkipNewline())
    monkeypatch.setattr("interp.runs.resume.iter_steps", record_requests)
    first, second = score([long_answer, "A"]), score([long_answer, "The"])
    assert computed_counts == [2, 1]
    assert second[0].logprobs == first[0].logprobs
    assert_logprobs_match_forward(smolvlm, second)
