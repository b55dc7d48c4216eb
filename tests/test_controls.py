"""`controls=` for edits of heads, neurons and latents."""

from dataclasses import replace

import pytest
import torch
from oracle import LAST_LAYER, PROMPT, SiteEdit, assert_generation_matches
from tiny_models import build_direction, build_random_sae

import interp
from interp import Ablate, AttentionEdit, Clamp, Gated, Knockout, Replace, Scale

OPTIONS = {"max_new_tokens": 2, "store": False}


def get_control_edit(result, name, image_index=0):
    [edit] = result.generations[f"{name}, random"][image_index].interventions
    return edit


def test_a_control_differs_only_in_its_units(smolvlm, images, subtests):
    sae = build_random_sae("blocks.1.hook_mlp_out")
    cases = {
        "heads": (Scale(0.0, hook="z", layer=1, units=[0, 3], tokens="image"), "units", 4),
        "key heads": (Scale(0.0, hook="k", layer=1, units=[0]), "units", 2),
        "neurons": (Scale(2.0, hook="mlp.post", layer=range(2), units=range(40)), "units", 80),
        "mean": (Replace("mean", hook="z", layer=2, units=[1]), "units", 4),
        "attention": (AttentionEdit(keys="image", heads=[1, 2], gain=0.5), "heads", 4),
        "knockout": (Knockout(layer=1, heads=2), "heads", 4),
        "ablate": (Ablate(sae, [3, 9, 20]), "latent", 64),
        "clamp": (Clamp(sae, [5], 2.0), "latent", 64),
    }
    conditions = {name: case[0] for name, case in cases.items()}
    result = interp.compare(smolvlm, images[:1], conditions, controls=True, **OPTIONS)
    for name, (edit, field, unit_count) in cases.items():
        with subtests.test(name):
            control = get_control_edit(result, name)
            units, control_units = getattr(edit, field), getattr(control, field)
            assert len(set(control_units)) == len(units)
            assert set(control_units) <= set(range(unit_count)) - set(units)
            assert replace(control, **{field: units}) == edit


def test_a_head_control_matches_the_oracle(smolvlm, images):
    conditions = {"head": Scale(0.0, hook="z", layer=1, units=[2])}
    result = interp.compare(
        smolvlm, images[:1], conditions, PROMPT, controls=True, record=LAST_LAYER, **OPTIONS
    )
    edit = SiteEdit("z", [1], torch.zeros_like, units=list(get_control_edit(result, "head").units))
    assert_generation_matches(smolvlm, result.generations["head, random"][0], [edit])


def test_several_controls_differ_and_are_reproducible(smolvlm, images):
    def sample_control_units():
        conditions = {"neurons": Scale(0.0, hook="mlp.post", layer=1, units=[1, 2, 3])}
        result = interp.compare(smolvlm, images[:1], conditions, controls=3, **OPTIONS)
        return [result.generations[f"neurons, random {x}"][0].interventions for x in (1, 2, 3)]

    controls = sample_control_units()
    assert len(set(controls)) == 3
    assert sample_control_units() == controls


def test_a_control_keeps_its_units_over_a_strength_sweep(smolvlm, images):
    edit = Scale(0.0, hook="mlp.post", layer=1, units=[1, 2])
    result = interp.sweep_strengths(smolvlm, images[:1], edit, [0, 2], controls=True, **OPTIONS)
    names = result.table.loc[result.table["control"] == "random", "of"]
    first, second = (get_control_edit(result, name) for name in names)
    assert (first.factor, second.factor) == (0, 2)
    assert first.units == second.units != edit.units


def test_wrapped_edits_get_controls(smolvlm, images):
    def build_edit(example):
        return Scale(0.0, hook="z", layer=1, units=[example.metadata["index"]])

    conditions = {
        "gated": Gated(Scale(0.0, hook="z", layer=1, units=[0]), probe=build_direction(0)),
        "per example": interp.PerExample(build_edit),
    }
    result = interp.compare(smolvlm, images[:2], conditions, controls=True, **OPTIONS)
    assert get_control_edit(result, "gated").units != (0,)
    for index in range(2):
        assert get_control_edit(result, "per example", index).units != (index,)


def test_a_control_avoids_the_units_of_every_edit_in_its_condition(smolvlm, images):
    """A circuit is often a list with one edit per head."""
    conditions = {"circuit": [Scale(0.0, hook="z", layer=1, units=[head]) for head in (0, 1)]}
    result = interp.compare(smolvlm, images[:1], conditions, controls=4, **OPTIONS)
    for index in range(1, 5):
        control = result.generations[f"circuit, random {index}"][0].interventions
        assert sorted(edit.units[0] for edit in control) == [2, 3]


def test_a_control_with_too_few_other_units_is_rejected(smolvlm, images, forbid_preprocessing):
    conditions = {"heads": Scale(0.0, hook="z", layer=1, units=[0, 1, 2])}
    with pytest.raises(ValueError, match="3 of 4"):
        interp.compare(smolvlm, images[:1], conditions, controls=True)


def test_controls_are_rejected_for_an_edit_with_no_units(smolvlm, images, forbid_preprocessing):
    with pytest.raises(ValueError, match="No condition has"):
        interp.compare(smolvlm, images[:1], {"all": Scale(0.5, layer=1)}, controls=True)


def test_controls_are_rejected_for_a_per_example_edit_with_no_units(smolvlm, images):
    """The "random" row would otherwise repeat the condition itself."""
    conditions = {"all": interp.PerExample(lambda example: Scale(0.5, layer=1))}
    with pytest.raises(ValueError, match="control"):
        interp.compare(smolvlm, images[:1], conditions, controls=True, **OPTIONS)
