"""Edits at every hook site and of attention scores, in every family, against the oracle."""

import math
import warnings
from contextlib import suppress

import pytest
import torch
from oracle import (
    ALL_LAYERS,
    PROMPT,
    ScoreEdit,
    SiteEdit,
    assert_close,
    assert_generation_matches,
    assert_replay_matches,
    generate_cases,
    run_oracle,
    select_positions,
    select_roles,
)
from PIL import Image

from interp import AttentionEdit, Knockout, Scale, TokenSelector
from interp.core.hook_sites import EDITABLE_HOOKS, has_layers

IMAGE, GENERATED = select_roles("image"), select_roles("generated")
TEXT = select_roles("prompt", "generated")


def build_site_cases(model):
    cases = {}
    for hook in (hook for hook in EDITABLE_HOOKS if hook != "deepstack"):
        if hook.startswith("vision.") and model.cfg.family == "Fuyu":
            continue
        if hook in ("mlp.pre", "mlp.post") and model.backbone.has_experts:
            continue
        layer = (0 if hook.startswith("vision") else 1) if has_layers(hook) else None
        units = {
            "k": [model.cfg.n_key_value_heads - 1],
            "v": [model.cfg.n_key_value_heads - 1],
            "q": [1, 2],
            "z": [0, 3],
            **{f"vision.{name}": [1] for name in "qkvz"},
            "logits": list(range(0, 30000, 2)),
        }.get(hook, [1, 2, 5, 9, 14])
        cases[hook] = (
            [Scale(-1.5, hook=hook, layer=layer, units=units)],
            [SiteEdit(hook, [layer], lambda x: -1.5 * x, units=units)],
        )
    return cases


ATTENTION_CASES = {
    "bias": (
        [AttentionEdit(queries="generated", keys="image", layer=1, bias=-3.0)],
        [ScoreEdit([1], GENERATED, IMAGE, bias=-3.0)],
    ),
    "gain": (
        [AttentionEdit(keys="image", layer=range(1, 3), gain=0.5)],
        [ScoreEdit([1, 2], keys=IMAGE, gain=0.5)],
    ),
    "heads": (
        [AttentionEdit(keys="prompt", heads=[1, 2], bias=2.0, gain=-0.5)],
        [ScoreEdit(ALL_LAYERS, keys=select_roles("prompt"), heads=[1, 2], bias=2.0, gain=-0.5)],
    ),
    "two overlapping edits": (
        [
            AttentionEdit(keys=["image", "prompt"], layer=2, heads=[0, 1], bias=-2.0),
            AttentionEdit(keys="image", layer=2, heads=[1, 3], gain=1.0),
        ],
        [
            ScoreEdit([2], keys=select_roles("image", "prompt"), heads=[0, 1], bias=-2.0),
            ScoreEdit([2], keys=IMAGE, heads=[1, 3], gain=1.0),
        ],
    ),
    "knockout": ([Knockout()], [ScoreEdit(ALL_LAYERS, TEXT, IMAGE, bias=-math.inf)]),
    "knockout of every key": (
        [Knockout(TokenSelector(), TokenSelector(), layer=1, heads=2)],
        [ScoreEdit([1], heads=[2], bias=-math.inf)],
    ),
    "gain after knockout": (
        [Knockout(layer=1, heads=0), AttentionEdit(keys="image", layer=1, gain=0.5)],
        [ScoreEdit([1], TEXT, IMAGE, [0], -math.inf), ScoreEdit([1], keys=IMAGE, gain=0.5)],
    ),
    "positions": (
        [
            AttentionEdit(
                queries=TokenSelector(positions=[-1]), keys=TokenSelector(positions=[0, -3]), bias=4
            )
        ],
        [ScoreEdit(ALL_LAYERS, select_positions(-1), select_positions(0, -3), bias=4.0)],
    ),
}


@pytest.fixture(scope="module")
def image(images):
    """Small, so that the families with dynamic resolution have few positions."""
    return Image.open(images[0].path).convert("RGB").resize((120, 90))


def test_each_site_matches_the_oracle_in_one_batch(family, image, subtests):
    cases = {"baseline": ([], []), **build_site_cases(family)}
    for name, generation in generate_cases(family, image, cases).items():
        with subtests.test(name):
            assert_generation_matches(family, generation, cases[name][1])


@torch.no_grad()
def test_a_forward_batch_with_edits_at_all_sites_matches_the_oracle(family, image):
    cases, continuation = list(build_site_cases(family).values()), [300, 4000, 77]
    rows = [cases[0::2], cases[1::2]]
    logits = family(
        [image] * 2,
        PROMPT,
        continuation=continuation,
        interventions=[[edit for (edit,), _ in row] for row in rows],
    )
    for actual, row in zip(logits, rows, strict=True):
        expected = run_oracle(family, image, PROMPT, continuation, [edit for _, (edit,) in row])
        assert_close(actual[-4:], expected.logits)


def test_attention_edits_match_eager_attention(smolvlm, image, subtests):
    for name, generation in generate_cases(smolvlm, image, ATTENTION_CASES).items():
        with subtests.test(name):
            expected = assert_generation_matches(smolvlm, generation, ATTENTION_CASES[name][1])
            assert_replay_matches(smolvlm, generation, expected)


def test_combined_attention_edits_match_eager_attention_in_each_family(family, image):
    cases = [ATTENTION_CASES[x] for x in ("two overlapping edits", "gain after knockout")]
    interventions, edits = ([x for case in cases for x in case[index]] for index in (0, 1))
    generation = generate_cases(family, image, {"all": (interventions, edits)})["all"]
    assert_replay_matches(family, generation, assert_generation_matches(family, generation, edits))


def test_a_vision_edit_changes_only_the_image_that_it_selects(
    get_tiny_model, images, image, subtests
):
    edit = Scale(-1.0, hook="projector.out", tokens=TokenSelector(image_index=1))
    for name in ("tiled", "qwen", "onevision"):
        with subtests.test(name):
            model, batch_images = get_tiny_model(name), (image, images[1])
            _, cache = model.run_with_cache(
                [batch_images] * 2, PROMPT, interventions=[[], [edit]], names_filter="hook_embed"
            )
            before, after = cache["hook_embed"]
            is_second = torch.tensor(
                [x == 1 for x in model.prepare(batch_images, PROMPT).image_numbers]
            )
            is_changed = (before != after).any(-1)
            assert is_changed.any()
            assert is_second[is_changed].all()
            assert_close(after[is_changed], -before[is_changed])


def test_a_vision_edit_does_not_reach_a_later_unedited_call(smolvlm, image):
    for interventions in ([Scale(0.0, hook="vision.resid_post", layer=0)], []):
        generation = generate_cases(smolvlm, image, {"only": (interventions, [])})["only"]
    assert_generation_matches(smolvlm, generation, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hook": "pattern"}, "AttentionEdit"),
        ({"hook": "z", "layer": 4}, "layer"),
        ({"hook": "z", "units": [4]}, "unit"),
        ({"hook": "k", "units": [2]}, "unit"),
        ({"hook": "logits", "layer": 1}, "layer"),
        ({"hook": "logits", "units": [49280]}, "unit"),
        ({"hook": "vision.resid_post", "layer": 2}, "layer"),
        ({"hook": "projector.out", "tokens": "generated"}, "whole images"),
        ({"units": []}, "unit"),
        ({"layer": range(0)}, "layer"),
    ],
)
def test_an_invalid_site_is_rejected_before_generation(
    smolvlm, image, forbid_preprocessing, arguments, message
):
    with pytest.raises(ValueError, match=message):
        smolvlm.generate([image], interventions=Scale(0.0, **arguments))


def test_a_vision_block_edit_is_rejected_without_a_vision_tower(get_tiny_model, image):
    with pytest.raises(ValueError, match=r"projector\.out"):
        get_tiny_model("fuyu").generate([image], interventions=Scale(0.0, hook="vision.resid_post"))


@pytest.mark.parametrize(
    "get_indices",
    [
        lambda mask: Scale(0.0, units=mask).units,
        lambda mask: AttentionEdit(heads=mask).heads,
        lambda mask: TokenSelector(positions=mask).positions,
    ],
    ids=["units", "heads", "positions"],
)
def test_a_boolean_mask_is_not_read_as_indices(get_indices):
    """It may select its true entries, or be rejected."""
    with suppress(TypeError):
        assert get_indices(torch.tensor([False, False, True, True])) == (2, 3)


@pytest.mark.parametrize(
    "edit",
    [
        Scale(0.0, hook="vision.resid_post", layer=1),
        Scale(0.0, hook="logits", tokens="image"),
        Knockout(queries="image", keys="prompt"),
    ],
    ids=["block above vision_feature_layer", "logits of image positions", "keys after queries"],
)
def test_an_edit_that_cannot_reach_the_output_is_reported(llava, image, edit):
    with warnings.catch_warnings(action="error"), pytest.raises((ValueError, UserWarning)):
        llava.generate([image], PROMPT, edit, max_new_tokens=1)
