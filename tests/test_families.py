"""One suite that every family passes, on a small random model."""

import re
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from box_checks import SIZES_AND_MARKS, assert_changed_boxes_contain_mark
from conftest import build_family_parameters
from PIL import Image
from reference import build_hf_inputs, get_token_ids, run_hf_forward, run_hf_generate
from tiny_families import BUILDERS
from tiny_models import D_MODEL, N_LAYERS, build_direction, build_random_sae, build_ssl
from torch.testing import assert_close

import interp

TOLERANCES = {"atol": 1e-3, "rtol": 1e-3}
QUESTIONS = ["Describe it.", "Is there a dog in the image?", "Is there a cat in the image?"]
LAST_RESID = "blocks.3.hook_resid_post"


@pytest.fixture(scope="module", params=build_family_parameters(BUILDERS))
def family(request, get_tiny_model):
    return get_tiny_model(request.param)


@pytest.fixture(scope="module")
def images(images):
    """Small, so that the families with dynamic resolution have few positions."""
    sizes = [(120, 90), (90, 150), (200, 90), (96, 96)]
    return [
        Image.open(x.path).convert("RGB").resize(y) for x, y in zip(images, sizes, strict=False)
    ]


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def capture_activation(model, *inputs):
    _, cache = model.run_with_cache(*inputs, names_filter=LAST_RESID, logits_to_keep=1)
    return cache[LAST_RESID][0]


def assert_replay_matches(model, generation):
    assert_close(generation.activations[3], capture_activation(model, generation), **TOLERANCES)


@pytest.mark.parametrize(
    ("size", "question"),
    [
        ((640, 480), "Is there a cat?"),
        ((97, 640), " "),
        ((640, 33), "\n two\nlines é "),
        ((50, 50), "Hi"),
        (None, "Hi"),
    ],
)
def test_a_forward_pass_equals_transformers(family, size, question):
    image = size and Image.effect_noise(size, 60).convert("RGB")
    prompt = family.prepare(image, question)
    token_ids = build_hf_inputs(family, image, question)["input_ids"][0].tolist()
    assert list(prompt.token_ids) == token_ids
    image_token_id = family.hf_model.config.image_token_id
    assert [role == "image" for role in prompt.roles] == [x == image_token_id for x in token_ids]
    expected_logits, expected_residuals = run_hf_forward(family, image, question)
    logits, cache = family.run_with_cache(prompt, logits_to_keep=4)
    assert_close(logits, expected_logits[:, -4:], atol=1e-4, rtol=1e-4)
    residuals = [cache["resid_pre", layer] for layer in range(N_LAYERS)]
    assert_close(residuals, expected_residuals, **TOLERANCES)


def test_bos_has_the_system_role(family, images):
    for image in (images[0], None):
        prompt = family.prepare(image, "Hello there")
        pairs = zip(prompt.token_ids, prompt.roles, strict=True)
        assert all(role == "system" for id_, role in pairs if id_ == family.tokenizer.bos_token_id)


def test_the_question_has_the_prompt_role(family, images):
    for image in (images[0], None):
        prompt = family.prepare(image, "Hello there")
        pairs = zip(prompt.token_ids, prompt.roles, strict=True)
        assert "Hello there" in family.vocabulary.text([x for x, role in pairs if role == "prompt"])


@pytest.mark.parametrize(("size", "mark"), SIZES_AND_MARKS)
def test_a_pixel_change_affects_the_position_whose_box_contains_it(family, size, mark):
    if family.cfg.family == "InstructBLIP":
        assert not any(family.prepare(Image.new("RGB", size)).boxes)
    else:
        assert_changed_boxes_contain_mark(family, size, mark)


def test_a_forward_pass_with_two_images_equals_transformers(family, images):
    pair = images[0], images[2]
    if family.cfg.family in ("InstructBLIP", "Fuyu"):  # transformers takes one image for these.
        *single, both = (
            family.run_with_cache(x, "Which?", logits_to_keep=1)[1].at("image")["embed"]
            for x in (*pair, pair)
        )
        assert_close(both, torch.cat(single, 1))
    else:
        expected = run_hf_forward(family, pair, "Which?")[0][:, -4:]
        assert_close(family(pair, "Which?", logits_to_keep=4), expected, **TOLERANCES)


def test_generation_with_two_images_equals_its_replay(family, images):
    pair = images[0], images[2]
    for output in family.generate(
        [pair, pair[::-1], pair[0]], "Which?", max_new_tokens=3, record=3
    ):
        assert_replay_matches(family, output)


def test_a_view_shows_each_of_two_images(family, images):
    [output] = family.generate([(images[0], images[2])], "Which?", max_new_tokens=1)
    html = interp.view_tokens(family, output, build_random_sae(), 0).html
    assert len(set(re.findall(r'<img src="([^"]+)"', html))) == 2


def test_a_steered_batch_equals_transformers(family, images):
    rows = [
        (images[0], QUESTIONS[0], None),
        (images[0], QUESTIONS[0], build_ssl()),
        (images[0], QUESTIONS[1], build_ssl(0)),
        (images[1], QUESTIONS[2], build_ssl(2).reverse()),
        (images[3], QUESTIONS[2], None),
        (None, QUESTIONS[1], build_ssl()),
    ]
    batch_images, questions, steers = zip(*rows, strict=True)
    edits = [[steer] if steer else [] for steer in steers]
    outputs = family.generate(batch_images, questions, edits, max_new_tokens=12)
    assert get_token_ids(outputs) == [
        run_hf_generate(family, image, question, 12, steer) for image, question, steer in rows
    ]
    assert outputs[0].token_ids != outputs[1].token_ids


def test_steered_beams_equal_transformers(family, images):
    steers = [build_ssl(), build_ssl(0)]
    outputs = family.generate(
        [images[0]] * 2,
        QUESTIONS[:2],
        [[x] for x in steers],
        max_new_tokens=5,
        decoding=interp.Beam(2),
    )
    assert get_token_ids(outputs) == [
        run_hf_generate(family, images[0], question, 5, steer, num_beams=2)
        for question, steer in zip(QUESTIONS, steers, strict=False)
    ]


def test_every_intervention_generates_what_a_forward_pass_predicts(family, images):
    sae = build_random_sae(d_sae=16)  # With d_sae == k, rounding cannot change the top k.
    _, cache = family.run_with_cache(images[0], "Hi", logits_to_keep=1)
    state = cache.at("image")["resid_post", 1][0, 0]
    edits = [
        [],
        [build_ssl()],
        [interp.Steer(build_direction(0), 0, roles="prompt")],
        [interp.ProjectOut(build_direction(0), 1)],
        [interp.Splice(sae)],
        [interp.Clamp(sae, 3, 9.0)],
        [interp.Ablate(sae, sae.encode(state).argmax())],
        [interp.Gated(build_ssl(), probe=state)],
        [interp.Knockout()],
        [interp.Hook("blocks.1.attn.hook_v", lambda x, hook: -x)],
        [interp.SkipNewline()],
        [interp.ParagraphBreak(1)],
    ]
    outputs = family.generate([images[0]] * len(edits), "Hi", edits, max_new_tokens=6, record=3)
    for output in outputs:
        logits, cache = family.run_with_cache(
            output, names_filter=LAST_RESID, logits_to_keep=len(output.token_ids) + 1
        )
        assert logits[0, :-1].argmax(-1).tolist() == output.token_ids
        assert_close(output.activations[3], cache[LAST_RESID][0], **TOLERANCES)
    baseline, *edited = (x.activations[3][: len(x.prompt_ids)] for x in outputs[:-2])
    assert not any(torch.allclose(states, baseline, atol=1e-3) for states in edited)


def test_a_sweep_computes_each_image_and_prompt_once(family, images):
    first_vision_module = (family.vision_blocks or [family.projector])[0].module
    encoder_calls, token_counts = [], []
    with (
        first_vision_module.register_forward_hook(lambda _, args, output: encoder_calls.append(1)),
        family.blocks[0].module.register_forward_hook(
            lambda _, args, output: token_counts.append(output.shape[:2].numel())
        ),
    ):
        sweep = interp.sweep_layers(family, images[:2], build_ssl(), [0, 2], max_new_tokens=3)
    assert len(encoder_calls) == 2
    generations = [x for condition in sweep.generations.values() for x in condition]
    decode_token_count = sum(len(generation.token_ids) - 1 for generation in generations)
    prompt_token_count = sum(len(family.prepare(image)) for image in images[:2])
    assert sum(token_counts) <= decode_token_count + prompt_token_count


def test_a_sweep_equals_separate_runs(family, images):
    sweep = interp.sweep_layers(family, images[:2], build_ssl(), [0, 2], max_new_tokens=4)
    edit = replace(build_ssl(), layer=2)
    expected = family.generate(images[:2], interventions=edit, max_new_tokens=4)
    assert get_token_ids(sweep.generations["layer 2"]) == get_token_ids(expected)


def test_questions_that_share_an_image_equal_their_replays(family, images):
    for output in family.generate([images[0]] * 3, QUESTIONS, max_new_tokens=1, record=3):
        assert_replay_matches(family, output)


def test_decompositions_sum_to_the_logit(family, images):
    edits = [build_ssl(), interp.Scale(2, hook="attn_out", layer=0)]
    logits, cache = family.run_with_cache(images[0], "Hi", continuation=[500], interventions=edits)
    token_id = family.to_single_token(" dog")
    positions = [cache.roles.index("image"), -1]
    expected = logits[0, positions, token_id]
    if softcap := family.backbone.behavior.logit_softcap:
        expected = softcap * (expected / softcap).atanh()
    for stack in (
        cache.decompose_resid(pos_slice=positions),
        cache.get_full_resid_decomposition(pos_slice=positions),
        cache.get_full_resid_decomposition(pos_slice=positions, expand_neurons=False),
    ):
        attributed = cache.logit_attrs(stack, " dog", pos_slice=positions).sum(0)[0]
        assert_close(attributed + family.b_U[token_id], expected, **TOLERANCES)


def test_the_logit_lens_of_the_last_layer_equals_the_output(family, images):
    prompt = family.prepare(images[0], "Hi", [500])
    logits = family(prompt, interventions=build_ssl(), logits_to_keep=1)[0, -1]
    lens = interp.logit_lens(
        family, prompt, interventions=build_ssl(), tokens=" dog", roles="generated"
    )
    expected = logits.softmax(-1)[family.to_single_token(" dog")]
    assert_close(lens.probs[-1, -1, 0], expected, atol=1e-6, rtol=1e-2)


def list_first_layer_hook_names(model):
    return [x for x in model.hook_names() if not any(f".{layer}." in x for layer in (1, 2, 3))]


def test_a_hook_at_any_point_changes_the_logits(family, images):
    prompt = family.prepare(images[0], "Hi")
    baseline = family(prompt, logits_to_keep=1)
    for name in list_first_layer_hook_names(family):
        with family.hooks([(name, lambda x, hook: x + x.sin().nan_to_num())]):
            assert not torch.allclose(family(prompt, logits_to_keep=1), baseline, atol=1e-4), name


def test_every_hook_point_receives_a_gradient(family, images):
    names, prompt, gradients = list_first_layer_hook_names(family), family.prepare(images[0]), {}
    hooks = [(x, lambda gradient, hook: gradients.update({hook.name: gradient})) for x in names]
    with torch.enable_grad(), family.hooks(bwd_hooks=hooks):
        family(prompt, logits_to_keep=1)[0, -1, 500].backward()
    family.zero_grad()
    nonzero_names = {name for name, gradient in gradients.items() if gradient.abs().sum() > 0}
    assert nonzero_names | {"projector.hook_in"} == set(names)  # Fuyu's is raw pixels.
    assert gradients["hook_embed"].shape == (1, len(prompt), D_MODEL)


def test_a_saved_checkpoint_loads_with_an_offloaded_block(family, images, tmp_path):
    family.hf_model.save_pretrained(tmp_path)
    family.processor.save_pretrained(tmp_path)
    module_names = {module: name for name, module in family.hf_model.named_modules()}
    offloaded_name = module_names[family.blocks[2].module]
    parent_names = {name: name.rpartition(".")[0] for name in family.hf_model.state_dict()}
    leaves = {
        name if offloaded_name.startswith(parent_name) else parent_name
        for name, parent_name in parent_names.items()
    }
    device_map = {name: "cpu" for name in leaves if not name.startswith(f"{offloaded_name}.")}
    backend = "pil" if "Pil" in type(family.processor.image_processor).__name__ else "torchvision"
    loaded = interp.HookedVLM.from_pretrained(
        tmp_path,
        dtype="float32",
        processor_kwargs={"backend": backend},
        device_map={**device_map, offloaded_name: "disk"},
        offload_folder=tmp_path / "offload",
    )
    assert any(weight.is_meta for weight in loaded.hf_model.parameters())
    [output] = loaded.generate(images[0], "Hi", build_ssl(), max_new_tokens=3, record=3)
    for model in (loaded, family):
        assert_replay_matches(model, output)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_dtypes_stay_as_close_to_float32_as_transformers_does(family, images, dtype):
    half = interp.HookedVLM(deepcopy(family.hf_model).to(dtype), family.processor)
    outputs = half.generate(images[:3], interventions=build_ssl(), max_new_tokens=8, record=3)
    float32_states, transformers_states = (
        torch.cat([capture_activation(model, x)[-len(x.token_ids) :] for x in outputs])
        for model in (family, half)
    )
    # The median, since rounding may send a token to another expert.
    engine_error, transformers_error = (
        (states - float32_states).norm(dim=-1).median()
        for states in (torch.cat([x.holding(3) for x in outputs]), transformers_states)
    )
    assert engine_error < 1.5 * transformers_error
