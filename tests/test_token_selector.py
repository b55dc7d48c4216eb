"""`TokenSelector`, against reference masks."""

import math

import pytest
import torch
from oracle import (
    ALL_LAYERS,
    LAST_LAYER,
    PROMPT,
    ScoreEdit,
    SiteEdit,
    assert_generation_matches,
    assert_replay_matches,
    generate_cases,
    run_oracle,
    select_positions,
    select_roles,
)
from PIL import Image

from interp import AttentionEdit, Beam, Knockout, Scale, TokenSelector

GRID_SIZE = 8
"""The tiny SmolVLM has 8 x 8 positions per image, so each covers 20 x 10 pixels of `image`."""


@pytest.fixture(scope="module")
def image(images):
    return Image.open(images[0].path).convert("RGB").resize((160, 80))


def select_ids(*token_ids):
    return lambda layout: torch.isin(layout.token_ids, torch.tensor(token_ids))


def select_after(marker):
    return lambda layout: marker(layout).cumsum(0) - marker(layout).long() > 0


def select_patches(*indices):
    """`indices` count the image positions of the whole prompt."""

    def compute_mask(layout):
        is_image = select_roles("image")(layout)
        return is_image & torch.isin(is_image.cumsum(0) - 1, torch.tensor(indices))

    return compute_mask


def intersect_masks(first, second):
    return lambda layout: first(layout) & second(layout)


def build_scale_case(selector, mask):
    return (
        [Scale(-2.0, hook="mlp_out", layer=1, tokens=selector)],
        [SiteEdit("mlp_out", [1], lambda x: -2 * x, mask)],
    )


def build_knockout_case(selector, mask):
    return (
        [Knockout(TokenSelector(), selector)],
        [ScoreEdit(ALL_LAYERS, keys=mask, bias=-math.inf)],
    )


def build_query_case(selector, mask):
    return (
        [AttentionEdit(queries=selector, keys="system", bias=5.0)],
        [ScoreEdit(ALL_LAYERS, mask, select_roles("system"), bias=5.0)],
    )


def check_cases(model, image, cases, subtests):
    for name, generation in generate_cases(model, image, cases, max_new_tokens=6).items():
        with subtests.test(name):
            expected = assert_generation_matches(model, generation, cases[name][1])
            assert_replay_matches(model, generation, expected)


@pytest.mark.parametrize("build_case", [build_scale_case, build_knockout_case, build_query_case])
def test_each_criterion_matches_its_mask_in_generation_and_replay(
    smolvlm, image, build_case, subtests
):
    [baseline] = smolvlm.generate([image], PROMPT, max_new_tokens=6)
    length, generated_id = len(baseline.prompt_ids), baseline.token_ids[1]
    article, dog = smolvlm.tokenizer.encode(" a dog", add_special_tokens=False)
    is_generated = select_roles("generated")
    is_marker = intersect_masks(is_generated, select_ids(generated_id))
    selections = {
        "roles": ({"roles": ["system", "generated"]}, select_roles("system", "generated")),
        "positions": ({"positions": [3, -1, length + 1]}, select_positions(3, -1, length + 1)),
        "first generated position": ({"positions": length}, select_positions(length)),
        "roles and positions": (
            {"roles": "generated", "positions": [-1, length + 2]},
            select_positions(length + 2),
        ),
        "ids": ({"token_ids": [article, generated_id]}, select_ids(article, generated_id)),
        "text": ({"token_ids": " dog"}, select_ids(dog)),
        "roles and ids": ({"roles": "generated", "token_ids": generated_id}, is_marker),
        "after": ({"after": " dog"}, select_after(select_ids(dog))),
        "after a generated token": (
            {"roles": "generated", "after": generated_id},
            select_after(is_marker),
        ),
        "after and ids": (
            {"after": article, "token_ids": article},
            intersect_masks(select_ids(article), select_after(select_ids(article))),
        ),
        "box on patch edges": ({"box": (20, 10, 60, 30)}, select_patches(9, 10, 17, 18)),
        "box across patch edges": ({"box": (139, 0, 141, 1)}, select_patches(6, 7)),
    }
    cases = {
        name: build_case(TokenSelector(**arguments), mask)
        for name, (arguments, mask) in selections.items()
    }
    check_cases(smolvlm, image, cases, subtests)


def test_image_index_and_box_select_within_one_of_two_images(smolvlm, image, subtests):
    count = GRID_SIZE**2
    selections = {
        "first": ({"image_index": 0}, select_patches(*range(count))),
        "second": ({"image_index": 1}, select_patches(*range(count, 2 * count))),
        "box in both": ({"box": (0, 0, 20, 10)}, select_patches(0, count)),
        "box in second": ({"box": (0, 0, 20, 10), "image_index": 1}, select_patches(count)),
    }
    cases = {
        name: build_scale_case(TokenSelector(**arguments), mask)
        for name, (arguments, mask) in selections.items()
    }
    check_cases(smolvlm, (image, image), cases, subtests)


@pytest.mark.parametrize("build_case", [build_scale_case, build_knockout_case])
def test_prompts_with_a_common_prefix_each_get_their_own_positions(smolvlm, image, build_case):
    """Position -20 is in the image for the short prompts, and in the common text for the others."""
    prefix = "Is there a dog or a cat or a cup or a car in the picture, and what colour is it"
    prompts = ["Is there", "Is there a dog", prefix, f"{prefix} now?", f"{prefix} now, and why?"]
    interventions, edits = build_case(TokenSelector(positions=[-20, -8]), select_positions(-20, -8))
    generations = smolvlm.generate(
        [image] * len(prompts), prompts, interventions, max_new_tokens=3, record=LAST_LAYER
    )
    for generation in generations:
        assert_generation_matches(smolvlm, generation, edits)


def test_a_generation_that_ends_before_a_selected_position_can_be_replayed(smolvlm, image):
    [baseline] = smolvlm.generate([image], PROMPT, max_new_tokens=1)
    edit = Scale(0.0, layer=1, tokens=TokenSelector(positions=len(baseline.prompt_ids) + 3))
    [generation] = smolvlm.generate(
        [image], PROMPT, edit, max_new_tokens=6, stop_ids=baseline.token_ids, record=LAST_LAYER
    )
    assert_replay_matches(smolvlm, generation, assert_generation_matches(smolvlm, generation, []))


def test_selections_by_token_follow_each_beam(smolvlm, image):
    [baseline] = smolvlm.generate([image], PROMPT, max_new_tokens=1)
    [marker_id], width = baseline.token_ids, 3
    selector = TokenSelector(roles="generated", token_ids=marker_id)
    interventions = [Scale(-1.0, layer=1, tokens=selector)]
    mask = intersect_masks(select_roles("generated"), select_ids(marker_id))
    edits = [SiteEdit("resid_post", [1], torch.neg, mask)]
    [generation] = smolvlm.generate(
        [image], PROMPT, interventions, max_new_tokens=2, decoding=Beam(width)
    )
    scores = {}
    for first_id in run_oracle(smolvlm, image, PROMPT).logits[0].topk(width).indices.tolist():
        first, second = run_oracle(smolvlm, image, PROMPT, [first_id], edits).logits.log_softmax(-1)
        scores[first_id, int(second.argmax())] = first[first_id] + second.max()
    assert tuple(generation.token_ids) == max(scores, key=scores.get)
    [unedited] = smolvlm.generate([image], PROMPT, max_new_tokens=2, decoding=Beam(width))
    assert generation.token_ids != unedited.token_ids


EMPTY_SELECTIONS = [
    {"positions": [5000]},
    {"positions": [-5000]},
    {"roles": "image", "positions": [-1]},
    {"roles": "generated", "positions": [-1]},
    {"image_index": 1},
    {"box": (500, 500, 600, 600)},
    {"positions": [5000], "token_ids": " dog"},
    {"roles": "prompt", "token_ids": " zebra"},
    {"roles": "prompt", "after": " zebra"},
]


@pytest.mark.parametrize("arguments", EMPTY_SELECTIONS, ids=str)
def test_a_selection_that_matches_no_position_is_rejected(smolvlm, image, arguments):
    edit = Scale(0.0, layer=1, tokens=TokenSelector(**arguments))
    with pytest.raises(ValueError, match=r"selects 0|no position"):
        smolvlm.generate([image], PROMPT, edit, max_new_tokens=2)
    with pytest.raises(ValueError, match=r"selects 0|no position"):
        smolvlm(image, PROMPT, interventions=edit)


@pytest.mark.parametrize(
    "edit",
    [
        Scale(0.0, hook="projector.out", tokens=TokenSelector(image_index=1)),
        Knockout(keys=TokenSelector(box=(500, 500, 600, 600))),
    ],
    ids=["vision", "keys"],
)
def test_an_empty_selection_of_images_or_keys_is_rejected(smolvlm, image, edit):
    with pytest.raises(ValueError, match="selects 0"):
        smolvlm.generate([image], PROMPT, edit, max_new_tokens=2)


@pytest.mark.parametrize("arguments", [{"roles": "image"}, {"box": (0, 0, 5, 5)}], ids=str)
def test_an_image_selection_is_rejected_without_an_image(smolvlm, arguments):
    with pytest.raises(ValueError, match="no position"):
        smolvlm.generate([None], PROMPT, Scale(0.0, layer=1, tokens=TokenSelector(**arguments)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"positions": []}, "positions"),
        ({"roles": "images"}, "roles"),
        ({"box": (10, 10, 5, 20)}, "box"),
        ({"roles": "prompt", "image_index": 0}, "image role"),
        ({"token_ids": "a dog and a cat"}, "not one token"),
        ({"after": 49280}, "after"),
    ],
)
def test_an_invalid_criterion_is_rejected(smolvlm, image, forbid_preprocessing, arguments, message):
    with pytest.raises(ValueError, match=message):
        smolvlm.generate([image], PROMPT, Scale(0.0, tokens=TokenSelector(**arguments)))
