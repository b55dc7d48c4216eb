"""`continuation=`: generating after a given start of the answer."""

import numpy as np
import pytest
import torch
from reference import get_token_ids
from tiny_models import build_direction, build_ssl, get_kv_bytes

import interp

PROMPT = "What is here?"
TOKEN_COUNT = 10


def find_long_generation(model, images, interventions=None, **options):
    outputs = model.generate(images, PROMPT, interventions, max_new_tokens=TOKEN_COUNT, **options)
    return next(output for output in outputs if not output.ended)


def continue_from(model, generation, count, **options):
    return model.generate(
        [generation.image],
        generation.prompt,
        generation.interventions,
        continuation=generation.token_ids[:count],
        decoding=generation.decoding,
        max_new_tokens=TOKEN_COUNT - count,
        **options,
    )[0]


@pytest.mark.parametrize(
    "decoding",
    [
        interp.Greedy(),
        interp.Sample(),
        interp.VCD(),
        interp.DoLa(),
        interp.DeCo(),
        interp.CODE(0.7, 4),
    ],
    ids=lambda decoding: type(decoding).__name__,
)
def test_continuing_a_text_gives_its_rest(smolvlm, images, decoding):
    generation = find_long_generation(smolvlm, images[:3], decoding=decoding)
    assert continue_from(smolvlm, generation, 4).token_ids == generation.token_ids[4:]


def test_continuing_a_text_gives_its_rest_under_edits(smolvlm, images):
    last_position = interp.TokenSelector(positions=[-1])
    edits = [
        build_ssl(),
        interp.Steer(build_direction(3), layer=2, tokens=last_position),
        interp.Knockout(keys="image", layer=3),
    ]
    generation = find_long_generation(smolvlm, images, edits)
    assert continue_from(smolvlm, generation, 3).token_ids == generation.token_ids[3:]


@pytest.mark.slow
@pytest.mark.parametrize("method", [interp.PAI(), interp.VISTA()], ids=["PAI", "VISTA"])
def test_continuing_a_text_gives_its_rest_under_a_mitigation(smolvlm, images, method):
    generation = find_long_generation(smolvlm, images[:3], method)
    assert continue_from(smolvlm, generation, 3).token_ids == generation.token_ids[3:]


def test_a_method_that_needs_the_first_step_is_rejected(smolvlm, images, forbid_preprocessing):
    with pytest.raises(ValueError, match="continuation= skips"):
        smolvlm.generate(images[:1], continuation="A", decoding=interp.FirstLogitBoosting())


def test_logit_edits_see_the_continuation(smolvlm, images):
    [output] = smolvlm.generate(
        images[:1], PROMPT, interp.ParagraphBreak(1), continuation="A dog.", max_new_tokens=2
    )
    assert output.token_ids[0] == smolvlm.vocabulary.break_ids[0]


def test_each_input_takes_its_own_continuation(smolvlm, images):
    generation = find_long_generation(smolvlm, images, decoding=interp.Sample())
    counts = [0, 2, 5]
    outputs = smolvlm.generate(
        [generation.image] * 3,
        PROMPT,
        continuation=[generation.token_ids[:count] for count in counts],
        decoding=interp.Sample(),
        max_new_tokens=4,
    )
    assert get_token_ids(outputs) == [generation.token_ids[x : x + 4] for x in counts]


@pytest.mark.slow
def test_preempted_sequences_keep_their_continuations(smolvlm):
    prompts = [f"Question {index}: " + "why " * 45 for index in range(4)]
    options = {"continuation": "A dog and", "max_new_tokens": 30, "logprobs": True}
    expected = smolvlm.generate(None, prompts, **options)
    actual = smolvlm.generate(None, prompts, kv_bytes=get_kv_bytes(smolvlm, 16), **options)
    assert get_token_ids(actual) == get_token_ids(expected)
    assert [len(x.logprobs) for x in actual] == [len(x.token_ids) for x in actual]


def test_continuation_has_the_generated_role_and_is_not_in_token_ids(smolvlm, images):
    generation = find_long_generation(smolvlm, images, record=1)
    output = continue_from(smolvlm, generation, 4, record=1)
    assert output.continuation == tuple(generation.token_ids[:4])
    assert output.roles == generation.roles
    assert smolvlm.prepare(output).token_ids == smolvlm.prepare(generation).token_ids
    torch.testing.assert_close(output.holding(1), generation.holding(1)[4:], atol=1e-3, rtol=1e-3)


def test_capture_and_caches_cover_the_continuation(smolvlm, images):
    [output], [cache] = smolvlm.generate_with_cache(
        images[:1], PROMPT, continuation="A dog", max_new_tokens=2
    )
    [captured] = smolvlm.capture(output, 1)
    expected = smolvlm.run_with_cache(output)[1]["resid_post", 1]
    assert captured.continuation == output.continuation
    torch.testing.assert_close(cache["resid_post", 1], expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(captured.activations[1], expected[0], atol=1e-3, rtol=1e-3)


def test_a_text_that_has_ended_gets_no_more_tokens(smolvlm, images):
    eos_token_id = min(smolvlm.vocabulary.eos_token_ids)
    ended, running = smolvlm.generate(
        images[:2], continuation=[[5, eos_token_id], [5]], decoding=interp.VCD(), max_new_tokens=1
    )
    assert (ended.token_ids, ended.ended, len(running.token_ids)) == ([], True, 1)


@pytest.mark.parametrize(
    "decoding", [interp.Beam(1), interp.OPERA(1, 1), interp.Recheck(threshold=-1e6)], ids=repr
)
def test_a_search_without_choices_continues_like_greedy(smolvlm, images, decoding):
    options = {"continuation": "A cat and", "max_new_tokens": 4}
    actual = smolvlm.generate(images[:2], decoding=decoding, **options)
    assert get_token_ids(actual) == get_token_ids(smolvlm.generate(images[:2], **options))


def test_beam_search_continues_like_transformers_without_length_penalty(smolvlm):
    sequence = smolvlm.prepare(None, PROMPT, "A dog")
    expected = smolvlm.hf_model.generate(
        torch.tensor([sequence.token_ids]), num_beams=3, max_new_tokens=4, length_penalty=0.0
    )
    [output] = smolvlm.generate(
        None, PROMPT, continuation="A dog", decoding=interp.Beam(3, 0.0), max_new_tokens=4
    )
    assert [*output.prompt_ids, *output.token_ids] == expected[0].tolist()


@pytest.mark.parametrize("text", ["A dog.", " A dog."])
def test_text_is_tokenized_as_an_assistant_message(smolvlm, text):
    messages = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": "A dog."}]
    expected = smolvlm.processor.apply_chat_template(
        messages, continue_final_message=True, tokenize=True, return_dict=True
    )["input_ids"][0]
    assert list(smolvlm.prepare(None, PROMPT, text).token_ids) == list(expected)


def test_text_gets_one_leading_space_with_a_sentencepiece_tokenizer(llava):
    expected = llava.tokenizer.encode("A dog", add_special_tokens=False)
    for text in ("A dog", " A dog"):
        sequence = llava.prepare(None, PROMPT, text)
        assert list(sequence.token_ids[sequence.prompt_length :]) == expected


@pytest.mark.parametrize("convert", [list, tuple, iter, np.array, torch.tensor])
def test_token_ids_of_any_type_apply_to_all_inputs(smolvlm, convert):
    requests = smolvlm.requests(None, ["a", "b"], continuation=convert([5, 6]))
    assert [request.continuation for request in requests] == [(5, 6), (5, 6)]


def test_forward_takes_a_continuation_for_each_input(smolvlm, images):
    inputs = [interp.Example(images[0], "Hi"), None]
    logits = smolvlm(inputs, PROMPT, continuation=["A dog", [5, 6, 7]])
    expected = [
        smolvlm(images[0], "Hi", continuation="A dog"),
        smolvlm(None, PROMPT, continuation=[5, 6, 7]),
    ]
    torch.testing.assert_close(
        logits[:, -1], torch.cat([x[:, -1] for x in expected]), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("continuation", "error", "message"),
    [
        (5, TypeError, "text or a list of token ids"),
        (["a", "b", "c"], ValueError, "3 continuations for 2 inputs"),
        ([[5], [10**6]], ValueError, "Example 1.*token id"),
        ([[5], [0.5]], TypeError, "Example 1.*token id"),
        ([[5], [5] * 3000], ValueError, "Example 1.*context"),
        ("a" * 10**6, ValueError, "continuation of 1,000,000 characters"),
    ],
    ids=["integer", "count", "range", "float", "too many ids", "too much text"],
)
def test_invalid_continuation_is_named_before_any_work(
    smolvlm, images, forbid_preprocessing, continuation, error, message
):
    with pytest.raises(error, match=message):
        smolvlm.generate(images[:2], continuation=continuation)


def test_a_continuation_too_long_for_its_image_is_named_before_any_prefill(
    smolvlm, images, monkeypatch
):
    monkeypatch.delattr("interp.engine.model_runner.ModelRunner.run_prefill")
    continuations = [[5]] * 4 + [[5] * (smolvlm.cfg.n_ctx - 50)]
    with pytest.raises(ValueError, match=r"Example 4.*context"):
        smolvlm.generate(images, continuation=continuations, max_new_tokens=1, batch_size=1)
