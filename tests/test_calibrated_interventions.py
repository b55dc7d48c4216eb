"""A user's `CalibratedIntervention` builds edits for each example."""

import dataclasses

import pytest
import torch
from reference import get_token_ids
from torch.testing import assert_close

import interp
from interp.hooked_vlm import calibration

NAME = "blocks.1.hook_resid_post"
OPTIONS = {"max_new_tokens": 3}


@dataclasses.dataclass(frozen=True)
class AddLastState(interp.CalibratedIntervention):
    strength: float = 2.0

    def calibrate(self, batch):
        states = batch.capture_last([NAME], batch.prompts)[:, 0]
        return [interp.Steer(state, 1, self.strength) for state in states]


def build_expected_edit(model, image, prompt):
    return interp.Steer(
        model.run_with_cache(image, prompt, names_filter=NAME)[1][NAME][0, -1], 1, 2
    )


@pytest.mark.parametrize("chunk_size", [1, 100])
def test_each_example_gets_its_own_edit(smolvlm, images, chunk_size, monkeypatch):
    monkeypatch.setattr(calibration, "MAX_CHUNK_REQUESTS", chunk_size)
    inputs = [images[0], images[1], images[0]], ["Hi", "Hi", "What is it?"]
    edits = [[build_expected_edit(smolvlm, *example)] for example in zip(*inputs, strict=True)]
    actual, expected = (
        smolvlm.generate(*inputs, x, record=2, **OPTIONS) for x in (AddLastState(), edits)
    )
    assert_close(
        [x.activations for x in actual], [x.activations for x in expected], atol=1e-3, rtol=1e-3
    )


def test_a_sweep_encodes_each_image_and_calibrates_each_prompt_once(smolvlm, images, monkeypatch):
    prompt_counts, compute_last = [], calibration._PrefillBatch._compute_last
    monkeypatch.setattr(
        calibration._PrefillBatch,
        "_compute_last",
        lambda *x: prompt_counts.append(len(x[2])) or compute_last(*x),
    )
    encoded, edits = [], [[AddLastState(x)] for x in (1, 2, 3) for _ in range(2)]
    with smolvlm.hf_model.model.connector.register_forward_hook(lambda *x: encoded.append(1)):
        smolvlm.generate(list(images[:2]) * 3, "Hi", edits, **OPTIONS)
    assert (len(encoded), prompt_counts) == (2, [2])


@pytest.mark.parametrize(
    "arguments",
    [
        {"interventions": [interp.Scale(0.1, hook="projector.out")]},
        {"interventions": [], "decoding": interp.VCD(noise_step=999)},
    ],
    ids=["vision edit", "negative image"],
)
def test_calibration_features_do_not_replace_edited_ones(smolvlm, images, arguments):
    expected = smolvlm.generate(images[0], **arguments, max_new_tokens=8)
    arguments = arguments | {"interventions": [*arguments["interventions"], AddLastState(0)]}
    actual = smolvlm.generate(images[0], **arguments, max_new_tokens=8)
    assert get_token_ids(actual) == get_token_ids(expected)


def test_a_control_moves_the_calibrated_edit_to_a_random_direction(smolvlm, images):
    [plain], [edited], [control] = (
        smolvlm.generate(images[0], "Hi", x, record=1, max_new_tokens=1)
        for x in (None, AddLastState(), AddLastState(control_seed=0))
    )
    shift, random_shift = (x.holding(1)[0] - plain.holding(1)[0] for x in (edited, control))
    assert_close(random_shift.norm(), shift.norm())
    assert torch.cosine_similarity(random_shift, shift, dim=0).abs() < 0.6


@dataclasses.dataclass(frozen=True)
class AddScaledOnes(interp.CalibratedIntervention):
    scale: float = 1.0

    def calibrate(self, batch):
        direction = torch.full([batch.backbone.config.hidden_size], self.scale)
        return [interp.Steer(direction, 1, 2) for _ in batch.prompts]


def test_a_control_direction_depends_on_the_example_and_not_on_rounding(smolvlm, images):
    def compute_shift(image, scale):
        [plain], [control] = (
            smolvlm.generate(image, "Hi", x, record=1, max_new_tokens=1)
            for x in (None, AddScaledOnes(scale, control_seed=0))
        )
        return control.holding(1)[0] - plain.holding(1)[0]

    shift = compute_shift(images[0], 1)
    assert torch.cosine_similarity(compute_shift(images[0], 1 + 1e-6), shift, dim=0) > 0.999
    assert torch.cosine_similarity(compute_shift(images[1], 1), shift, dim=0).abs() < 0.6


def test_compare_builds_a_control_for_a_calibrated_intervention(smolvlm, images):
    result = interp.compare(smolvlm, images[:1], {"add": AddLastState()}, controls=True, **OPTIONS)
    [control] = smolvlm.generate(images[0], interventions=AddLastState(control_seed=0), **OPTIONS)
    assert result.captions["caption"].tolist()[2] == control.text


@dataclasses.dataclass(frozen=True)
class RecordAnswers(interp.CalibratedIntervention):
    answers = None

    def calibrate(self, batch):
        RecordAnswers.answers = batch.generate(4)
        return [None] * len(batch.prompts)


def test_generate_returns_the_unedited_greedy_answers(smolvlm, images):
    edits = [RecordAnswers(), interp.Scale(0, layer=1)]
    smolvlm.generate(images[:2], "Hi", edits, decoding=interp.Sample(), max_new_tokens=1)
    assert RecordAnswers.answers == [
        x.text for x in smolvlm.generate(images[:2], "Hi", max_new_tokens=4)
    ]


def test_a_forward_pass_rejects_a_calibration_that_generates(smolvlm, images):
    with pytest.raises(ValueError, match="Use generate or capture"):
        smolvlm(images[0], interventions=RecordAnswers())


@pytest.mark.parametrize(
    ("members", "message"),
    [({}, "needs calibrate"), ({"calibrate": lambda self, batch: []}, "each of its 1 prompts")],
)
def test_an_invalid_calibrate_method_raises(smolvlm, images, members, message):
    with pytest.raises(TypeError, match=message):
        smolvlm.generate(images[0], "Hi", type("X", (interp.CalibratedIntervention,), members)())


@pytest.mark.parametrize(
    ("start", "stop", "layer_count", "expected"),
    [(0.5, 1, 4, [2, 3]), (0.99, 1, 4, [3]), (0, 0.01, 4, [0]), (2 / 32, 0.1, 80, [5, 6, 7])],
)
def test_a_depth_range_scales_to_at_least_one_layer(start, stop, layer_count, expected):
    assert interp.resolve_layers(interp.DepthRange(start, stop), layer_count) == expected
