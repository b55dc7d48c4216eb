"""Each published mitigation scores tokens as its formula does on plain transformers."""

import dataclasses
from contextlib import ExitStack
from functools import partial

import pytest
import reference_mitigations as formulas
import torch
from reference import get_token_ids
from tiny_models import build_direction, build_tiny_smolvlm
from torch.testing import assert_close

import interp
from interp.cli.conditions import parse_condition
from interp.engine import engine

PROMPTS = ["Describe the image.", "What is it?"]
OPTIONS = {"max_new_tokens": 3}
TEXT_DIRECTIONS = torch.stack([build_direction(seed) for seed in range(4)])
VISION_DIRECTIONS = build_direction(4, 2 * 256 * 16).view(2, 256, 16)
METHODS = [
    interp.PAI(),
    interp.Devils(),
    interp.VISTA(),
    interp.VHR(),
    interp.ProjectAway(objects=["dog"]),
    interp.VTI(TEXT_DIRECTIONS, VISION_DIRECTIONS),
    interp.DeCo(),
    interp.FirstLogitBoosting(),
]


class RecordingSampler(interp.Sampler):
    """Greedy decoding that keeps each prompt's scores."""

    def __init__(self):
        self.scores = {}

    def sample(self, scores, sequences):
        for row, sequence in zip(scores, sequences, strict=True):
            self.scores.setdefault(sequence.prompt.token_ids, []).append(row.clone())
        return scores.argmax(-1)


def generate(model, images, method, sampler=None, **options):
    sampler, prompts = sampler or interp.Greedy(), PROMPTS[: len(images)]
    if isinstance(method, interp.Decoding):
        method, sampler = None, dataclasses.replace(method, base=sampler)
    return model.generate(images, prompts, method, decoding=sampler, **OPTIONS | options)


def assert_matches_formula(model, images, method, formula):
    sampler = RecordingSampler()
    for generation in generate(model, images[:2], method, sampler):
        reference = formulas.ReferenceModel(model, generation.image, generation.prompt)
        expected = [formula(reference, generation.token_ids[:x]) for x in range(3)]
        assert_close(sampler.scores[generation.prompt_ids], expected, atol=1e-3, rtol=1e-3)


# The tiny models have 4 layers, to which the default ranges are scaled.
@pytest.mark.parametrize(
    ("method", "formula"),
    [
        (interp.PAI(), partial(formulas.score_pai, layers=range(4))),
        (
            interp.PAI(0.2, 2, layer=[1, 2], edit_prefill=False),
            partial(formulas.score_pai, layers=[1, 2], alpha=0.2, gamma=2, first_query_offset=0),
        ),
        (interp.Devils(), partial(formulas.score_devils, layers=[1])),
        (interp.Devils(2, [0, 3]), partial(formulas.score_devils, layers=[0, 3], alpha=2)),
        (interp.DeCo(), partial(formulas.score_deco, layers=[2, 3])),
        (
            interp.DeCo(9, range(3), top_p=0.3),
            partial(formulas.score_deco, layers=range(3), alpha=9, top_p=0.3),
        ),
        (interp.FirstLogitBoosting(), formulas.score_first_logit_boosting),
        (interp.VISTA(normalize=False), partial(formulas.score_vista, logit_layers=[3])),
        (
            interp.VISTA(logit_layers=[1, 2], normalize=True),
            partial(formulas.score_vista, logit_layers=[1, 2], normalize=True),
        ),
        (interp.VHR(), partial(formulas.score_vhr, layers=[1, 2, 3])),
        (
            interp.VHR(3, [0, 2], None, False),
            partial(formulas.score_vhr, layers=[0, 2], alpha=3, filter_outliers=False),
        ),
        (
            interp.ProjectAway(objects=["dog", "hot dog"]),
            partial(formulas.score_project_away, words=["dog", "hot dog"]),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_scores_equal_the_formula(smolvlm, images, method, formula):
    assert_matches_formula(smolvlm, images, method, formula)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (interp.PAI().layer, range(2, 32)),
        (interp.Devils().layer, range(5, 19)),
        (interp.VISTA().logit_layers, range(25, 31)),
        (interp.VHR().layer, range(18, 32)),
        (interp.DeCo().layers, range(19, 28)),
    ],
)
def test_default_layers_are_the_published_ones_at_32_blocks(layers, expected):
    assert interp.resolve_layers(layers, 32) == list(expected)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_padded_overlapped_steps_equal_eager_steps(smolvlm, images, method, monkeypatch):
    expected = generate(smolvlm, images[:2], method)
    monkeypatch.setattr(engine, "CPU_DEFAULTS", engine.GPU_DEFAULTS)
    actual = generate(smolvlm, images[:2], method, compile=True)
    assert get_token_ids(actual) == get_token_ids(expected)


@pytest.mark.slow
def test_mixed_methods_equal_separate_runs_on_every_family(family, images):
    edits = [[method] for method in METHODS[:5]]
    mixed = family.generate([images[0]] * len(edits), "Hi", edits, **OPTIONS)
    separate = [family.generate(images[0], "Hi", x, **OPTIONS)[0] for x in edits]
    assert get_token_ids(mixed) == get_token_ids(separate)


@pytest.mark.slow
def test_compare_stores_every_method(smolvlm, images, monkeypatch):
    conditions = {type(method).__name__: method for method in METHODS}
    first = interp.compare(smolvlm, images[:2], conditions, **OPTIONS)
    request_counts, start = [], engine.Engine._start
    monkeypatch.setattr(
        engine.Engine, "_start", lambda x: request_counts.append(len(x._requests)) or start(x)
    )
    second = interp.compare(smolvlm, images[:2], conditions, **OPTIONS)
    assert second.captions.equals(first.captions)
    assert sum(request_counts) == 1 + len(METHODS)  # One verified sample of each.


@pytest.mark.parametrize("method", [interp.PAI(), interp.VISTA()], ids=["PAI", "VISTA"])
def test_a_strength_sweep_equals_separate_runs(smolvlm, images, method):
    result = interp.sweep_strengths(smolvlm, images[:1], method, [0.1, 3], **OPTIONS)
    expected = [
        smolvlm.generate(images[0], interventions=method.replace_strength(x), **OPTIONS)[0].text
        for x in (0.1, 3)
    ]
    assert result.captions["caption"].tolist()[1:] == expected
    assert expected[0] != expected[1]


def test_methods_survive_saving_and_loading(tmp_path):
    edits = [x if isinstance(x, interp.Intervention) else interp.Rescore(x) for x in METHODS]
    path = interp.save_interventions(edits, tmp_path / "methods.safetensors")
    assert interp.load_interventions(path) == edits


def test_a_generation_records_the_decoding_that_reproduces_it(smolvlm, images):
    [first] = generate(smolvlm, images[:1], interp.PAI(), interp.Sample(3))
    assert (first.interventions, first.decoding) == ((interp.PAI(),), interp.Sample(3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"interventions": interp.PAI(), "decoding": interp.Beam()}, r"PAI\(gamma=1\)"),
        ({"interventions": [interp.PAI(), interp.VISTA()]}, "Turn one of them off"),
        ({"interventions": interp.VISTA(layer=4)}, "from 0 to 3"),
        ({"interventions": interp.VISTA(logit_layers=4)}, "from 0 to 3"),
        ({"interventions": interp.VHR(early_layer=4)}, "from 0 to 3"),
        ({"decoding": interp.DeCo(layers=4)}, "from 0 to 3"),
    ],
)
def test_invalid_settings_raise_before_processing(
    smolvlm, images, forbid_preprocessing, arguments, message
):
    with pytest.raises(ValueError, match=message):
        smolvlm.generate(images, **arguments)


@pytest.mark.parametrize("method", METHODS[:6], ids=lambda method: type(method).__name__)
def test_a_method_that_reads_the_image_rejects_a_text_prompt(smolvlm, method):
    with pytest.raises(ValueError, match="image"):
        smolvlm.generate(None, "Hi", method)


def test_pai_without_guidance_combines_with_beam_search(smolvlm, images):
    greedy, beam = (
        generate(smolvlm, images[:1], interp.PAI(3, gamma=1), decoding)
        for decoding in (interp.Greedy(), interp.Beam(1))
    )
    assert get_token_ids(beam) == get_token_ids(greedy)


@pytest.mark.parametrize(
    "method",
    [interp.PAI(gamma=1), interp.Devils(), interp.VISTA(logit_weight=0), interp.VHR()],
    ids=lambda method: type(method).__name__,
)
def test_a_forward_pass_reproduces_the_logits_of_generation(smolvlm, images, method):
    sampler = RecordingSampler()
    [generation] = generate(smolvlm, images[:1], method, sampler)
    expected = torch.stack(sampler.scores[generation.prompt_ids])
    assert_close(smolvlm(generation)[0, -4:-1], expected, atol=1e-3, rtol=1e-3)


def test_vti_scores_equal_the_formula(smolvlm, images):
    method, sampler = (
        interp.VTI(TEXT_DIRECTIONS, VISION_DIRECTIONS, vision_alpha=5),
        RecordingSampler(),
    )
    [generation] = generate(smolvlm, images[:1], method, sampler)
    blocks = smolvlm.hf_model.model.vision_model.encoder.layers
    with ExitStack() as stack:
        for register, hook in formulas.build_rotation_hooks(blocks, VISION_DIRECTIONS, 0.5):
            stack.enter_context(register(hook))
        reference = formulas.ReferenceModel(smolvlm, generation.image, generation.prompt)
    hooks = reference.build_rotation_hooks(TEXT_DIRECTIONS, 0.09, adaptive=False)
    expected = [
        reference.run(reference.embeddings, generation.token_ids[:x], hooks)[0] for x in range(3)
    ]
    assert_close(sampler.scores[generation.prompt_ids], expected, atol=1e-3, rtol=1e-3)


def test_vti_text_directions_equal_the_formula(smolvlm, images):
    answers = ["A man.", "A cat sits.", "Tea"], ["A man and a dog.", "A cat on a bed.", "Two cups"]
    vti = interp.fit_vti(smolvlm, images[:3], *answers, "Hi", mask_count=0)
    expected = formulas.compute_vti_text_directions(smolvlm, images[:3], *answers, "Hi")
    assert_close(vti.text_directions, expected, atol=1e-3, rtol=1e-3)


def test_vti_vision_directions_are_the_mean_change_from_masking(smolvlm, images):
    tower, inputs = smolvlm.hf_model.model.vision_model, []
    with tower.embeddings.patch_embedding.register_forward_pre_hook(
        lambda _, x: inputs.append(x[0])
    ):
        vti = interp.fit_vti(smolvlm, images[:1], ["A man."], ["A dog."], mask_count=2)
    pixels = torch.cat(inputs[:3])  # Two masked copies, then the image.
    is_mean = pixels[:2].isclose(pixels[2].mean((1, 2), keepdim=True)).all(1)
    assert is_mean.unfold(1, 8, 8).unfold(2, 8, 8).all((3, 4)).sum((1, 2)).tolist() == [253, 253]
    states = torch.stack(tower(pixels, output_hidden_states=True).hidden_states[1:]).detach()
    assert_close(vti.vision_directions, states[:, :2].mean(1) - states[:, 2], atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_vti_fits_every_family_or_names_the_remedy(family, images):
    fit = partial(interp.fit_vti, family, images[:2], ["A man.", "A cat."], ["A dog.", "A cup."])
    try:
        vti = fit(mask_count=1)
    except ValueError as error:
        assert "mask_count=0" in str(error)
        vti = fit(mask_count=0)
    assert not family(images[2], "Hi", interventions=vti).equal(family(images[2], "Hi"))


@pytest.mark.slow
def test_project_away_erases_the_mentions_with_low_confidence(smolvlm, images, monkeypatch):
    words, weight = ["dog", "cat", "bus", "hot dog"], smolvlm.hf_model.lm_head.weight
    boosted_weight = weight.detach().clone()
    # At each position, one of these two opposite rows has a large logit.
    boosted_weight[smolvlm.tokenizer.encode(" cat bus")] = (
        torch.tensor([[30], [-30]]) * weight[500].detach()
    )
    monkeypatch.setattr(weight, "data", boosted_weight)
    monkeypatch.setattr(
        "interp.hooked_vlm.calibration._PrefillBatch.generate",
        lambda batch, limit: [f"I see a {', a '.join(words)}."] * len(batch.prompts),
    )

    def score_tokens(reference, token_ids):
        erased = [x for x in words if formulas.compute_confidence(reference, x) < 0.1]
        assert 2 <= len(erased) < len(words)
        return formulas.score_project_away(reference, token_ids, erased)

    assert_matches_formula(smolvlm, images, interp.ProjectAway(), score_tokens)


def test_first_logit_boosting_rejects_a_continuation(smolvlm, images):
    with pytest.raises(ValueError, match="continuation"):
        generate(smolvlm, images[:1], interp.FirstLogitBoosting(), continuation=[500])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pai(alpha=0.2) + Sample", interp.Method(interp.PAI(0.2), interp.Sample())),
        ("first-logit-boosting", interp.Method(decoding=interp.FirstLogitBoosting())),
        ("devils + vhr + deco", interp.Method([interp.Devils(), interp.VHR()], interp.DeCo())),
        ("vista + projectaway", interp.Method([interp.VISTA(), interp.ProjectAway()])),
    ],
)
def test_the_command_line_builds_the_methods(text, expected):
    assert parse_condition(text) == expected


def test_vista_leaves_other_roles_unedited(smolvlm, images):
    [plain], [edited] = (
        generate(smolvlm, images[:1], method, record=3)
        for method in (None, interp.VISTA(roles="prompt"))
    )
    assert_close(edited.at(3, "image"), plain.at(3, "image"))
    assert not torch.allclose(edited.at(3, "prompt"), plain.at(3, "prompt"), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_scores_in_bfloat16_do_not_depend_on_the_batch(images, method):
    hf_model, processor = build_tiny_smolvlm()
    model, scores = interp.HookedVLM(hf_model.bfloat16(), processor), []
    for batch in (images[:1], images[:2]):
        sampler = RecordingSampler()
        scores.append(sampler.scores[generate(model, batch, method, sampler)[0].prompt_ids])
    assert_close(*scores, atol=0, rtol=0)


def test_vhr_excludes_a_head_that_is_active_without_the_image(llava, images, monkeypatch):
    weight = llava.hf_model.get_decoder().layers[2].self_attn.v_proj.weight
    boosted_weight = weight.detach().clone()
    boosted_weight[: llava.cfg.d_head] *= 10
    monkeypatch.setattr(weight, "data", boosted_weight)
    reference, sampler = formulas.ReferenceModel(llava, images[0], PROMPTS[0]), RecordingSampler()
    [generation] = generate(llava, images[:1], interp.VHR(), sampler, max_new_tokens=1)
    filtered, unfiltered = (
        formulas.score_vhr(reference, [], [1, 2, 3], filter_outliers=x) for x in (True, False)
    )
    assert not torch.allclose(filtered, unfiltered, atol=0.01)
    assert_close(sampler.scores[generation.prompt_ids], [filtered], atol=1e-3, rtol=1e-3)
