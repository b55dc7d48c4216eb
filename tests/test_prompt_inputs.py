"""Chat messages, continuations and text-only prompts work wherever a prompt is taken."""

from dataclasses import replace

import pytest
import torch
from reference import get_token_ids
from tiny_models import build_random_sae, build_ssl

import interp
from interp.runs.cluster import split_into_shards
from interp.runs.records import deserialize_generation
from interp.runs.serialization import deserialize_object, serialize_object
from interp.runs.worker import Worker, build_jobs

OPTIONS = {"max_new_tokens": 3, "logprobs": True}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "What is here?"},
]


@pytest.fixture(scope="module")
def examples(images):
    """A few-shot conversation and a text-only one, each with a continuation."""
    few_shot_chat = [
        {"role": "user", "content": [{"type": "image", "image": images[0]}]},
        {"role": "assistant", "content": "A cup."},
        {"role": "user", "content": [{"type": "text", "text": "And"}, {"type": "image"}]},
    ]
    return [
        interp.Example(images[1].path, few_shot_chat, continuation="A dog"),
        interp.Example(None, CHAT, continuation=[5, 6]),
    ]


@pytest.fixture(scope="module")
def generations(smolvlm, examples):
    return smolvlm.generate(examples, **OPTIONS)


@pytest.fixture(params=[0, 1], ids=["few-shot", "text-only"])
def generation(request, generations):
    return generations[request.param]


def assert_same_outputs(actual, expected):
    assert get_token_ids(actual) == get_token_ids(expected)
    assert [tuple(x.continuation) for x in actual] == [x.continuation for x in expected]
    torch.testing.assert_close(
        [x.logprobs for x in actual], [x.logprobs for x in expected], atol=1e-3, rtol=0
    )


def test_stream_gives_the_outputs_of_generate(smolvlm, examples, generations):
    outputs = dict(smolvlm.stream(smolvlm.requests(examples), interp.Options(**OPTIONS)))
    assert_same_outputs([outputs[0], outputs[1]], generations)


def test_stored_results_keep_continuations_and_logprobs(
    smolvlm, examples, generations, count_computed
):
    for expected_count in (2, 0):
        result = interp.compare(smolvlm, examples, {}, **OPTIONS)
        assert count_computed() == expected_count
        assert_same_outputs(result.generations["baseline"], generations)


def test_saved_results_keep_continuations_and_logprobs(smolvlm, examples, generations, tmp_path):
    interp.compare(smolvlm, examples, {}, **OPTIONS).save(tmp_path / "result.json")
    loaded = interp.load_result(tmp_path / "result.json")
    assert_same_outputs(loaded.generations["baseline"], generations)


@pytest.mark.parametrize(
    "change",
    [
        {"continuation": "A cat"},
        {"prompt": [{"role": "system", "content": "Be kind."}, *CHAT[1:]]},
        {"logprobs": False},
    ],
    ids=["continuation", "system prompt", "logprobs"],
)
def test_cache_keys_cover_the_input(smolvlm, count_computed, change):
    arguments = {"prompt": CHAT, "continuation": "A dog", **OPTIONS}
    interp.compare(smolvlm, None, {}, **arguments)
    interp.compare(smolvlm, None, {}, **arguments | change)
    assert count_computed() == 2


def test_a_sweep_gives_the_outputs_of_generate(smolvlm, images):
    arguments = {"continuation": "A dog", **OPTIONS}
    result = interp.sweep_layers(
        smolvlm, images[:1], build_ssl(), [1], CHAT, controls=False, **arguments
    )
    expected = smolvlm.generate([images[0]] * 2, CHAT, [[], [build_ssl()]], **arguments)
    assert_same_outputs([outputs[0] for outputs in result.generations.values()], expected)


@pytest.mark.slow
def test_a_ray_worker_gives_the_outputs_of_generate(smolvlm, examples, generations):
    requests, options = smolvlm.requests(examples), interp.RunOptions(**OPTIONS)
    worker, outputs = Worker(torch.get_num_threads(), "cpu"), {}
    worker.load_model(serialize_object((smolvlm.hf_model, smolvlm.processor, None, [()], options)))
    jobs = build_jobs(dict(enumerate(requests)), {requests[0].condition: 0})
    while output := worker.run_until_output(jobs):
        for index, record, _ in deserialize_object(output, "cpu"):
            outputs[index] = deserialize_generation(record, requests[index], options, {})
        jobs = None
    assert_same_outputs([outputs[0], outputs[1]], generations)


def test_text_only_requests_are_spread_over_ray_workers(smolvlm):
    requests = smolvlm.requests(None, ["a", "b", "a", "b"])
    assert sorted(map(sorted, split_into_shards(requests, worker_count=2))) == [[0, 2], [1, 3]]


def test_logit_lens_predicts_the_first_new_token(smolvlm, generation):
    lens = interp.logit_lens(
        smolvlm, generation.image, generation.prompt, continuation=generation.continuation, layers=3
    )
    assert lens.table["top"].iloc[-1] == smolvlm.vocabulary.decode_tokens(generation.token_ids)[0]


def test_patching_the_last_layer_restores_the_source(smolvlm):
    source, target = (smolvlm.prepare(None, CHAT, x) for x in ("A dog", "A cat"))
    patching = interp.patch_activations(
        smolvlm, source, target, (" cup", " car"), point="resid_post", by="role", layers=[3]
    )
    logits = smolvlm(source)[0, -1, [smolvlm.to_single_token(x) for x in (" cup", " car")]]
    assert patching.table.loc[3, "generated"] == pytest.approx(
        (logits[0] - logits[1]).item(), abs=1e-3
    )


def test_attribution_covers_the_continuation(smolvlm, generation):
    attribution = interp.attribute(smolvlm, generation, tokens=[1])
    assert len(attribution.table(1)) == len(generation.prompt_ids) + 1


def test_component_effects_match_an_ablation(smolvlm, generation):
    effects = interp.attribute_components(
        smolvlm, generation, token_index=0, components=["mlp"], baseline="zero", verify_top=1
    )
    row = effects.table.dropna(subset="exact_effect").iloc[0]
    ablation = interp.Scale(0.0, hook="mlp_out", layer=int(row["layer"]))
    [ablated] = smolvlm.score_continuations(generation, interventions=ablation)
    expected = ablated.logprobs[0] - generation.logprobs[0]
    assert row["exact_effect"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_views_show_the_continuation(smolvlm, examples):
    sae, example = build_random_sae(), replace(examples[0], continuation="zebra")
    [generation] = smolvlm.generate(example, **OPTIONS)
    pages = [
        interp.view_tokens(smolvlm, generation, sae, 3).html,
        interp.view_values(smolvlm, generation, {"logprob": generation.logprobs}).html,
        interp.view_heads(smolvlm, example, 1).html,
        interp.view_conditions(smolvlm, {"baseline": generation}).html,
        interp.view_attribution(interp.attribute(smolvlm, generation, tokens=[0])).html,
        interp.SteeringPanel(smolvlm, example, sae, max_new_tokens=1).output.value,
    ]
    assert [" zebra" in page for page in pages] == [True] * len(pages)
