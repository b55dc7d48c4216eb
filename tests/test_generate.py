"""The engine's outputs equal those of transformers, independently of the rest of the batch."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import get_token_ids, run_hf_generate
from tiny_models import N_LAYERS, build_direction, build_ssl, build_tiny_smolvlm, get_kv_bytes
from torch.testing import assert_close

import interp
from interp.attention.cpu_paged import CPUKVCache
from interp.attention.paged import KVCache
from interp.engine.model_runner import ModelRunner
from interp.engine.scheduler import Scheduler

QUESTIONS = [
    "Describe it.",
    "Is there a dog in the image?",
    "Is there a cat in the image?",
    "Why? " * 40,
]


TOLERANCES = {"atol": 1e-3, "rtol": 1e-3}


def assert_activations_close(actual, expected):
    assert_close([x.activations for x in actual], [x.activations for x in expected], **TOLERANCES)


@pytest.mark.slow
def test_a_steered_batch_with_mixed_prompts_equals_the_reference(model, images, monkeypatch):
    # Without the logit bias, sequences end at many different steps.
    head = model.hf_model.lm_head.weight
    monkeypatch.setattr(head, "data", head.detach().index_fill(1, torch.tensor([0]), 0))
    steers = [
        None,
        build_ssl(),
        build_ssl().reverse(),
        build_ssl(layer=2, gamma=0.3, norm_scaled=False),
        build_ssl(layer=0),
    ]
    image_inputs = [images[0], images[1], images[0], None]
    requests = [
        (image_inputs[index % 4], QUESTIONS[index % 3 + index // 8], steers[index % 5])
        for index in range(12)
    ]
    expected = [
        run_hf_generate(model, image, question, 70, steer) for image, question, steer in requests
    ]
    assert len(set(map(len, expected))) > 3
    assert expected[4] != run_hf_generate(model, *requests[4][:2], 70)
    for batch_size in (None, 3):
        outputs = model.generate(
            [image for image, _, _ in requests],
            [question for _, question, _ in requests],
            [[steer] if steer else [] for _, _, steer in requests],
            max_new_tokens=70,
            batch_size=batch_size,
        )
        assert get_token_ids(outputs) == expected, batch_size


STEERS = st.builds(
    interp.Steer,
    st.sampled_from([build_direction(3), build_direction(4)]),
    layer=st.integers(0, N_LAYERS - 2),
    strength=st.sampled_from([-0.5, 0.7]),
    roles=st.sets(st.sampled_from(list(interp.Role)), min_size=1),
    norm_scaled=st.booleans(),
)
CONDITIONS = st.lists(STEERS | st.just(interp.SkipNewline()), max_size=3)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    requests=st.lists(
        st.tuples(st.integers(0, 1), st.sampled_from(QUESTIONS), CONDITIONS),
        min_size=4,
        max_size=9,
        unique_by=lambda request: (*request[:2], *request[2]),
    ),
    decoding=st.sampled_from([interp.Greedy(), interp.Sample(seed=3)]),
    kv_block_count=st.sampled_from([N_LAYERS * 4, N_LAYERS * 12, 10_000]),
)
def test_batched_requests_equal_unbatched_requests(
    smolvlm, images, requests, decoding, kv_block_count
):
    requests = [(images[index], question, edits) for index, question, edits in requests]
    options = {"max_new_tokens": 8, "decoding": decoding, "record": N_LAYERS - 1}
    batched = smolvlm.generate(
        *zip(*requests, strict=True), kv_bytes=get_kv_bytes(smolvlm, kv_block_count), **options
    )
    unbatched = [smolvlm.generate(*request, **options)[0] for request in requests]
    assert get_token_ids(batched) == get_token_ids(unbatched)
    assert_activations_close(batched, unbatched)


@pytest.fixture
def work_counts(smolvlm, request):
    """The tokens that each decoder block processes, and the images that each vision block does."""
    counts = SimpleNamespace(tokens=[0] * N_LAYERS, images=[0, 0])

    def register_counter(module, totals, index, get_count):
        def add_count(module, args, output):
            totals[index] += get_count(args[0])

        request.addfinalizer(module.register_forward_hook(add_count).remove)

    for layer, block in enumerate(smolvlm.backbone.decoder.layers):
        register_counter(block, counts.tokens, layer, lambda x: x.shape[:2].numel())
    for layer, block in enumerate(smolvlm.backbone.get_vision_blocks()):
        register_counter(block.mlp, counts.images, layer, len)
    return counts


def test_conditions_share_the_image_encoding_and_unedited_layers(smolvlm, images, work_counts):
    edits = [
        [],
        [interp.SkipNewline()],
        [interp.Steer(build_direction(0), 0)],
        [build_ssl(1)],
        [build_ssl(2)],
    ]
    smolvlm.generate([images[0]] * 5, "Hi", edits, max_new_tokens=1)
    prompt_length = len(smolvlm.prepare(images[0], "Hi"))
    assert work_counts.images == [1, 1]
    assert work_counts.tokens == [prompt_length * count for count in (1, 1, 2, 3)]


def test_questions_share_the_image_encoding_and_their_common_prefix(smolvlm, images, work_counts):
    smolvlm.generate([images[0]] * 3, QUESTIONS[:3], max_new_tokens=1)
    assert work_counts.images == [1, 1]
    assert work_counts.tokens[3] < 1.5 * len(smolvlm.prepare(images[0], "Hi"))


@pytest.mark.parametrize(
    ("edit", "first_separate_layer", "encoder_calls"),
    [
        (interp.Scale(0, hook="z", layer=2, units=[1]), 2, [1, 1]),
        (interp.Scale(0, hook="mlp.post", layer=[1, 3], units=[7]), 1, [1, 1]),
        (interp.Scale(0, hook="resid_post", layer=1), 2, [1, 1]),
        (interp.Scale(0, hook="z", layer=0, tokens="generated"), N_LAYERS, [1, 1]),
        (interp.Scale(0, hook="logits", units=[5]), N_LAYERS, [1, 1]),
        (interp.Knockout(layer=3), 3, [1, 1]),
        (interp.Hook("blocks.2.hook_mlp_out", lambda x, hook: -x), 2, [1, 1]),
        (interp.Scale(2, hook="vision.resid_post", layer=0), 0, [1, 2]),
        (interp.Scale(2, hook="projector.out"), 0, [1, 1]),
    ],
)
def test_conditions_share_everything_before_their_first_difference(
    smolvlm, images, edit, first_separate_layer, encoder_calls, work_counts
):
    smolvlm.generate([images[0]] * 2, "Hi", [[], [edit]], max_new_tokens=1)
    prompt_length = len(smolvlm.prepare(images[0], "Hi"))
    assert work_counts.tokens == [
        prompt_length * (1 + (layer >= first_separate_layer)) for layer in range(N_LAYERS)
    ]
    assert work_counts.images == encoder_calls


@pytest.mark.slow
def test_threads_that_share_a_model_get_correct_results(smolvlm, images):
    edits = [interp.Hook("blocks.1.hook_mlp_out", lambda x, hook: -x), build_ssl(), None]

    def run_request(index):
        edit = edits[index % 3]
        if index % 4 == 3:
            hooks = [("blocks.0.attn.hook_pattern", lambda x, hook: x.flip(1))]
            logits = smolvlm.run_with_hooks(images[index % 5], fwd_hooks=hooks, interventions=edit)
            return logits.argmax(-1).tolist()
        return get_token_ids(smolvlm.generate(images[index % 5], "Hi", edit, max_new_tokens=10))

    expected = list(map(run_request, range(12)))
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(run_request, range(12))) == expected
    assert smolvlm.backbone.config._attn_implementation == "sdpa"


@pytest.mark.slow
def test_preemption_does_not_change_outputs(smolvlm, images, monkeypatch):
    monkeypatch.setattr(smolvlm.vocabulary, "eos_token_ids", frozenset())
    options = {
        "interventions": build_ssl(),
        "max_new_tokens": 130,
        "record": 2,
        "decoding": interp.Sample(),
    }
    expected = smolvlm.generate(images[:3], **options)
    resumed_lengths, run_prefill = [], ModelRunner.run_prefill

    def record_prefill(self, sequences):
        resumed_lengths.append(len(sequences[0].tokens))
        return run_prefill(self, sequences)

    monkeypatch.setattr(ModelRunner, "run_prefill", record_prefill)
    actual = smolvlm.generate(images[:3], kv_bytes=get_kv_bytes(smolvlm, 6 * N_LAYERS), **options)
    assert any(resumed_lengths)
    assert get_token_ids(actual) == get_token_ids(expected)
    assert_activations_close(actual, expected)


@contextmanager
def limit_batch_size(model, image, max_batch_size):
    """Raise `OutOfMemoryError` in larger batches. Yield the list of attempted batch sizes."""
    batch_sizes, prompt_length = [], len(model.prepare(image, "Hi"))

    def check_batch_size(module, args):
        batch_size, token_count, _ = args[0].shape
        batch_sizes.append(max(batch_size, token_count // prompt_length))
        if batch_sizes[-1] > max_batch_size:
            raise torch.OutOfMemoryError

    with model.backbone.decoder.layers[3].register_forward_pre_hook(check_batch_size):
        yield batch_sizes


def generate_layer_sweep(model, images, decoding):
    return model.generate(
        [images[0]] * 4 + [images[1]] * 4,
        "Hi",
        [[], [build_ssl(0)], [build_ssl(1)], [build_ssl(2)]] * 2,
        decoding=decoding,
        max_new_tokens=12,
        record=[0] if decoding == interp.Sample() else [],
    )


@pytest.mark.slow
@pytest.mark.parametrize("decoding", [interp.Sample(), interp.Beam(2)], ids=["sample", "beam"])
def test_out_of_memory_errors_reduce_the_batch_size_without_changing_outputs(
    smolvlm, images, decoding
):
    expected = generate_layer_sweep(smolvlm, images, decoding)
    for max_batch_size in (5, 2):  # The first fails in a decode step, the second in a prefill.
        with limit_batch_size(smolvlm, images[0], max_batch_size) as batch_sizes:
            actual = generate_layer_sweep(smolvlm, images, decoding)
        assert max(batch_sizes) > max_batch_size
        assert get_token_ids(actual) == get_token_ids(expected)
        assert_activations_close(actual, expected)


@pytest.mark.parametrize("decoding", [interp.Sample(), interp.Beam(2)], ids=["sample", "beam"])
def test_an_out_of_memory_error_at_batch_size_one_is_raised(smolvlm, images, decoding):
    with limit_batch_size(smolvlm, images[0], 0), pytest.raises(torch.OutOfMemoryError):
        generate_layer_sweep(smolvlm, images, decoding)


def test_a_finished_run_frees_every_kv_block(smolvlm, images, monkeypatch):
    managers, reset = [], Scheduler.reset
    monkeypatch.setattr(Scheduler, "reset", lambda self, x: managers.append(x) or reset(self, x))
    smolvlm.generate(
        [images[0]] * 4,
        QUESTIONS,
        [[], [build_ssl(0)], [build_ssl(1)], [build_ssl(1)]],
        max_new_tokens=20,
    )
    assert managers[-1].free_count == managers[-1].block_count


def test_recorded_states_and_tokens_equal_a_teacher_forced_replay(model, images):
    edits = [build_ssl(), interp.SkipNewline(), interp.Steer(build_direction(5), 1, roles="prompt")]
    for output in model.generate(images[:2], interventions=edits, max_new_tokens=12, record=[1, 3]):
        logits, cache = model.run_with_cache(output)
        token_count = len(output.token_ids)
        assert logits[0, -token_count - 1 : -1].argmax(-1).tolist() == output.token_ids
        assert output.roles == model.prepare(output).roles
        for layer in (1, 3):
            replayed = cache["resid_post", layer][0]
            assert_close(output.activations[layer], replayed, **TOLERANCES)
            assert torch.equal(output.holding(layer), output.at(layer, "generated"))
            assert_close(output.predicting(layer), replayed[-token_count - 1 : -1], **TOLERANCES)


def add_direction(resid, hook):
    return resid + build_direction(0)


def test_a_python_hook_equals_the_same_steer_and_edits_only_its_request(model, images):
    hook = interp.Hook("blocks.1.hook_resid_post", add_direction)
    steer = interp.Steer(build_direction(0), 1, roles=list(interp.Role))
    hooked, steered, baseline = model.generate(
        [images[0]] * 3, "Hi", [[hook], [steer], []], max_new_tokens=9
    )
    assert hooked.token_ids == steered.token_ids != baseline.token_ids
    assert baseline.token_ids == run_hf_generate(model, images[0], "Hi", 9)


def test_a_hooks_context_applies_to_generation(model, images):
    steer = interp.Steer(build_direction(0), 1, roles=list(interp.Role))
    expected = model.generate(images[0], "Hi", steer, max_new_tokens=9)
    with model.hooks([("blocks.2.hook_resid_pre", add_direction)]):
        actual = model.generate(images[0], "Hi", max_new_tokens=9)
    assert get_token_ids(actual) == get_token_ids(expected)


def test_a_python_hook_receives_each_prompt_in_one_call(smolvlm, images):
    lengths = []
    hook = interp.Hook("hook_embed", lambda x, hook: lengths.append(x.shape[1]))
    smolvlm.generate([images[0]] * 2, QUESTIONS[:2], hook, max_new_tokens=2)
    assert lengths == [*(len(smolvlm.prepare(images[0], x)) for x in QUESTIONS[:2]), 1]


@pytest.mark.slow
def test_paged_attention_equals_attention_on_gathered_blocks(model, images, monkeypatch):
    edits = [[], [interp.Knockout(heads=1)], [interp.AttentionEdit(keys="image", gain=0.5)], []]
    options = {"prompt": QUESTIONS, "interventions": edits, "max_new_tokens": 60, "record": 3}
    monkeypatch.setattr("interp.attention.cpu_paged.TOKEN_CHUNK_SIZE", 3)
    actual = model.generate(images[:4], **options)
    monkeypatch.setattr("interp.attention.reference.MAX_GATHERED_VALUES", 1)
    monkeypatch.setattr(CPUKVCache, "compute_output", KVCache.compute_output)
    expected = model.generate(images[:4], **options)
    assert_activations_close(actual, expected)


def sample_repeated_request(model, image, seed):
    return get_token_ids(
        model.generate([image] * 2, decoding=interp.Sample(seed), max_new_tokens=9)
    )


def test_the_seed_determines_the_samples(smolvlm, images):
    first, repeated, other = (sample_repeated_request(smolvlm, images[0], x) for x in (0, 0, 1))
    assert first == repeated != other


def test_repeated_requests_get_different_samples(smolvlm, images):
    first, second = sample_repeated_request(smolvlm, images[0], 0)
    assert first != second


def test_a_deleted_model_is_freed_without_garbage_collection(images):
    model = interp.HookedVLM(*build_tiny_smolvlm())
    gc.disable()
    try:
        outputs = model.generate(
            images[:2], interventions=interp.Knockout(), max_new_tokens=3, record=1
        )
        block_reference = weakref.ref(model.blocks[0].module)
        del model
        assert block_reference() is None
    finally:
        gc.enable()
    assert outputs[0].token_ids


def test_an_empty_batch_returns_no_generations(smolvlm):
    assert smolvlm.generate([]) == []
