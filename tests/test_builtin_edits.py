"""The built-in edits at other sites and over layer ranges, against the oracle."""

from contextlib import suppress

import pytest
import torch
from oracle import (
    ALL_LAYERS,
    LAST_LAYER,
    PROMPT,
    SiteEdit,
    assert_close,
    assert_generation_matches,
    assert_replay_matches,
    capture_site,
    generate_cases,
    run_oracle,
    select_positions,
    select_roles,
)
from reference import get_token_ids
from tiny_models import build_direction, build_random_sae

import interp
from interp import SSL, Ablate, Clamp, Gated, ProjectOut, Replace, Scale, Steer, TokenSelector

IMAGE, GENERATED = select_roles("image"), select_roles("generated")
NON_SYSTEM_ROLES = select_roles("image", "prompt", "generated")
VECTOR, PROBE, HEAD_VECTOR = build_direction(3), build_direction(4), build_direction(5, 8)
OPTIONS = {"max_new_tokens": 4, "record": LAST_LAYER}


def sample_tensor(*shape):
    return build_direction(len(shape), torch.Size(shape).numel()).view(shape)


def build_writer(index, value):
    def write_value(activation):
        activation[index] = value
        return activation

    return write_value


def build_projection(vector):
    return lambda x: x - (x @ vector)[..., None] * vector / (vector @ vector)


def build_norm_scaled_steer(vector, strength):
    return lambda x: x + strength * x.norm(dim=-1, keepdim=True) * vector / vector.norm()


def build_gate(compute_gate, function):
    return lambda x: torch.where(
        compute_gate(x.flatten(1)).view(-1, *[1] * (x.ndim - 1)) > 0, function(x), x
    )


def encode_topk(sae, vectors):
    """TopK, written out, since sae_lens reshapes the input of an SAE of `hook_z`."""
    values, indices = ((vectors - sae.b_dec) @ sae.W_enc + sae.b_enc).topk(sae.cfg.k)
    return torch.zeros(len(vectors), sae.cfg.d_sae).scatter(1, indices, values.relu())


def build_clamp(sae, latents, value):
    return lambda x: (
        x
        + ((value - encode_topk(sae, x.flatten(1))[:, latents]) @ sae.W_dec[latents]).view(x.shape)
    )


def build_sae(hook_name, width=32):
    """Encoder and decoder directions overlap, so joint and sequential edits differ."""
    sae = build_random_sae(hook_name, width)
    sae.W_dec.data.normal_(std=0.3)
    sae.W_enc.data.copy_(sae.W_dec.data.T)
    sae.b_dec.data.normal_(std=0.1)
    if hook_name.endswith("hook_z"):
        sae.cfg.reshape_activations = "hook_z"
        sae.turn_on_forward_pass_hook_z_reshaping()
    return sae


def build_replace_cases(model, image):
    rows, head_rows, heads = sample_tensor(3, 32), sample_tensor(3, 2, 8), sample_tensor(2, 8)
    length = len(model.prepare(image, PROMPT))
    positions = [4, length - 1, length + 1]
    three_tokens, one_token = TokenSelector(positions=positions), TokenSelector(positions=[-1])
    is_included = [x in ("image", "prompt") for x in model.prepare(image, PROMPT).roles]
    z_mean = capture_site(model, image, PROMPT, "z", 2)[is_included].mean(0)
    means = [capture_site(model, image, PROMPT, "mlp_out", x)[is_included].mean(0) for x in (1, 2)]
    return {
        "number": (
            Replace(0.5, hook="mlp.post", layer=1, units=[0, 7, 79]),
            [SiteEdit("mlp.post", [1], lambda x: torch.full_like(x, 0.5), units=[0, 7, 79])],
        ),
        "vector": (
            Replace(VECTOR, hook="mlp_out", layer=1, tokens=one_token),
            [SiteEdit("mlp_out", [1], VECTOR.expand_as, select_positions(-1))],
        ),
        "vector with units": (
            Replace(VECTOR, hook="mlp_out", layer=1, units=[3, 9]),
            [SiteEdit("mlp_out", [1], VECTOR.expand_as, units=[3, 9])],
        ),
        "vector for unsorted units": (
            Replace(torch.tensor([4.0, -4.0]), layer=1, units=[9, 3]),
            [SiteEdit("resid_post", [1], build_writer((..., [9, 3]), torch.tensor([4.0, -4.0])))],
        ),
        "one vector for two heads": (
            Replace(HEAD_VECTOR, hook="z", layer=1, units=[0, 2]),
            [SiteEdit("z", [1], HEAD_VECTOR.expand_as, units=[0, 2])],
        ),
        "one vector per head": (
            Replace(heads, hook="z", layer=1, units=[3, 1]),
            [SiteEdit("z", [1], build_writer((slice(None), [3, 1]), heads))],
        ),
        "per position": (
            Replace(rows, hook="resid_mid", layer=1, tokens=three_tokens),
            [SiteEdit("resid_mid", [1], build_writer(positions, rows))],
        ),
        "per position with a batch axis": (
            Replace(-rows[None], hook="resid_mid", layer=1, tokens=three_tokens),
            [SiteEdit("resid_mid", [1], build_writer(positions, -rows))],
        ),
        "per position and head": (
            Replace(head_rows, hook="z", layer=1, tokens=three_tokens, units=[0, 3]),
            [
                SiteEdit(
                    "z", [1], build_writer((torch.tensor(positions)[:, None], [0, 3]), head_rows)
                )
            ],
        ),
        "mean of one head": (
            Replace("mean", hook="z", layer=2, units=[1]),
            [SiteEdit("z", [2], z_mean.expand_as, units=[1])],
        ),
        "means of two layers": (
            Replace("mean", hook="mlp_out", layer=[1, 2], tokens="generated"),
            [SiteEdit("mlp_out", [x], means[x - 1].expand_as, GENERATED) for x in (1, 2)],
        ),
    }


def build_direction_cases(model, image):
    return {
        "steer range": (
            Steer(VECTOR, range(1, 3), 0.5, hook="mlp_out"),
            [SiteEdit("mlp_out", [1, 2], lambda x: x + 0.5 * VECTOR, GENERATED)],
        ),
        "steer with another strength": (
            Steer(PROBE, 1, -1.0, "image", hook="mlp_out"),
            [SiteEdit("mlp_out", [1], lambda x: x - PROBE, IMAGE)],
        ),
        "steer all heads": (
            Steer(VECTOR, 1, hook="z"),
            [SiteEdit("z", [1], lambda x: x + VECTOR.view(4, 8), GENERATED)],
        ),
        "steer one head by its norm": (
            Steer(HEAD_VECTOR, 1, 2.0, norm_scaled=True, hook="z", units=[2]),
            [SiteEdit("z", [1], build_norm_scaled_steer(HEAD_VECTOR, 2.0), GENERATED, [2])],
        ),
        "steer the projector": (
            Steer(VECTOR, roles="image", hook="projector.out"),
            [SiteEdit("projector.out", None, lambda x: x + VECTOR)],
        ),
        "ssl": (
            SSL(VECTOR, PROBE, range(2), 0.4, hook="attn_out"),
            [
                SiteEdit("attn_out", [0, 1], build_norm_scaled_steer(PROBE, 0.4), IMAGE),
                SiteEdit("attn_out", [0, 1], build_norm_scaled_steer(VECTOR, -0.4), GENERATED),
            ],
        ),
        "project out of all layers": (
            ProjectOut(VECTOR, range(4), hook="mlp_out"),
            [SiteEdit("mlp_out", ALL_LAYERS, build_projection(VECTOR), NON_SYSTEM_ROLES)],
        ),
        "project out of one head": (
            ProjectOut(HEAD_VECTOR, [0, 2], hook="v", units=[1]),
            [SiteEdit("v", [0, 2], build_projection(HEAD_VECTOR), NON_SYSTEM_ROLES, [1])],
        ),
        "scale then steer": (
            [Scale(2.0, layer=1), Steer(VECTOR, 1, roles="image")],
            [
                SiteEdit("resid_post", [1], lambda x: 2 * x),
                SiteEdit("resid_post", [1], lambda x: x + VECTOR, IMAGE),
            ],
        ),
        "steer then scale": (
            [Steer(VECTOR, 1, roles="image"), Scale(2.0, layer=1)],
            [
                SiteEdit("resid_post", [1], lambda x: x + VECTOR, IMAGE),
                SiteEdit("resid_post", [1], lambda x: 2 * x),
            ],
        ),
    }


def build_gated_cases(model, image):
    sae = build_sae("blocks.1.hook_mlp_out")

    def gate_by_probe(function):
        return build_gate(lambda x: x @ PROBE, function)

    return {
        "gated steer": (
            Gated(Steer(VECTOR, range(3), roles="image", hook="mlp_out"), probe=PROBE),
            [SiteEdit("mlp_out", range(3), gate_by_probe(lambda x: x + VECTOR), IMAGE)],
        ),
        "gated head": (
            Gated(Scale(0.0, hook="z", layer=[1, 2], units=[1]), probe=PROBE),
            [SiteEdit("z", [1, 2], gate_by_probe(torch.zeros_like), units=[1])],
        ),
        "gated by a latent": (
            Gated(Scale(-1.0, hook="mlp_out", layer=1), sae=sae, latent=5),
            [SiteEdit("mlp_out", [1], build_gate(lambda x: encode_topk(sae, x)[:, 5], torch.neg))],
        ),
        "gated ablation": (
            Gated(Ablate(sae, range(8)), probe=PROBE),
            [
                SiteEdit(
                    "mlp_out",
                    [1],
                    gate_by_probe(build_clamp(sae, list(range(8)), 0)),
                    NON_SYSTEM_ROLES,
                )
            ],
        ),
    }


def build_latent_cases(model, image):
    cases = {}
    for hook, name, width in [
        ("resid_post", "blocks.1.hook_resid_post", 32),
        ("resid_pre", "blocks.1.hook_resid_pre", 32),
        ("mlp_out", "blocks.1.hook_mlp_out", 32),
        ("z", "blocks.1.attn.hook_z", 32),
        ("mlp.post", "blocks.1.mlp.hook_post", 80),
    ]:
        sae = build_sae(name, width)
        latents = list(range(12))
        cases[f"ablate {hook}"] = (
            Ablate(sae, latents),
            [SiteEdit(hook, [1], build_clamp(sae, latents, 0), NON_SYSTEM_ROLES)],
        )
        for latents, value in (([20, 7], 3.0), ([1, 40], -2.0)):
            cases[f"clamp {hook} {latents}"] = (
                Clamp(sae, latents, value, roles="generated"),
                [SiteEdit(hook, [1], build_clamp(sae, latents, value), GENERATED)],
            )
    return cases


@pytest.fixture(
    scope="module",
    params=[build_replace_cases, build_direction_cases, build_gated_cases, build_latent_cases],
)
def cases(request, smolvlm, images):
    return {
        name: (interventions if isinstance(interventions, list) else [interventions], edits)
        for name, (interventions, edits) in request.param(smolvlm, images[0]).items()
    }


@pytest.fixture(scope="module")
def generations(smolvlm, images, cases):
    return generate_cases(smolvlm, images[0], cases)


def test_each_edit_matches_the_oracle(smolvlm, cases, generations, subtests):
    for name, generation in generations.items():
        with subtests.test(name):
            expected = assert_generation_matches(smolvlm, generation, cases[name][1])
            assert_replay_matches(smolvlm, generation, expected)


def test_loaded_edits_are_equal_and_give_the_same_states(
    smolvlm, images, cases, generations, tmp_path
):
    loaded_cases = {}
    for index, (name, (interventions, edits)) in enumerate(cases.items()):
        path = interp.save_interventions(interventions, tmp_path / f"{index}.safetensors")
        loaded_cases[name] = interp.load_interventions(path), edits
        assert loaded_cases[name][0] == interventions, name
    for name, generation in generate_cases(smolvlm, images[0], loaded_cases).items():
        assert_close(generation.activations, generations[name].activations, msg=name)


def test_running_an_sae_of_hook_z_leaves_its_digest_unchanged(smolvlm, images):
    """sae_lens sets `d_head` and replaces `reshape_fn_in` on the first call of `encode`."""
    edit = Ablate(build_sae("blocks.1.attn.hook_z"), 3)
    digest = edit.digest
    smolvlm.generate(images[:1], PROMPT, edit, max_new_tokens=1)
    assert edit.digest == digest


def test_selectors_and_attention_edits_are_saved_and_loaded(tmp_path):
    selector = TokenSelector(roles="prompt", positions=[-1, 3], token_ids=[" a", 7], after=" dog")
    interventions = [
        Scale(0.0, hook="logits", units=[5, 2], tokens=selector),
        interp.AttentionEdit(keys=TokenSelector(box=(0, 0, 5.5, 9), image_index=0), gain=0.5),
        interp.AttentionEdit(queries=selector, layer=range(2), heads=1, bias=-torch.inf),
        interp.Knockout(selector, "image", layer=1, heads=[0, 2]),
        Replace(-torch.inf, hook="logits", units=[3]),
    ]
    path = interp.save_interventions(interventions, tmp_path / "edits.safetensors")
    assert interp.load_interventions(path) == interventions


def test_a_gated_replace_takes_a_value_for_its_units_only(smolvlm, images):
    heads = sample_tensor(2, 8)
    edit = Gated(Replace(heads, hook="z", layer=1, units=[1, 3]), probe=PROBE)
    [generation] = smolvlm.generate(images[:1], PROMPT, edit, **OPTIONS)
    write_value = build_writer((slice(None), [1, 3]), heads)
    function = build_gate(lambda x: x @ PROBE, lambda x: write_value(x.clone()))
    assert_generation_matches(smolvlm, generation, [SiteEdit("z", [1], function)])


@torch.no_grad()
def test_replace_rows_follow_the_order_of_positions(smolvlm, images):
    """An order that cannot be kept may be rejected instead."""
    rows, name = sample_tensor(2, 32), "blocks.1.hook_resid_post"
    with suppress(ValueError):
        edit = Replace(rows, layer=1, tokens=TokenSelector(positions=[-1, -3]))
        _, cache = smolvlm.run_with_cache(images[0], interventions=edit, names_filter=name)
        assert_close(cache[name][0, [-1, -3]], rows)


def test_replacing_logits_by_negative_infinity_suppresses_tokens(smolvlm, images):
    [baseline] = smolvlm.generate(images[:1], PROMPT, max_new_tokens=4)
    edit = Replace(-torch.inf, hook="logits", units=baseline.token_ids)
    [generation] = smolvlm.generate(images[:1], PROMPT, edit, **OPTIONS)
    suppression = SiteEdit("logits", None, build_writer((..., baseline.token_ids), -torch.inf))
    assert_generation_matches(smolvlm, generation, [suppression])


def test_each_example_gets_its_own_mean(smolvlm, images):
    batch_images, prompts = [images[0], images[1], images[0]], [PROMPT, PROMPT, "Hi"]
    edit = Replace("mean", hook="attn_out", layer=1)
    for generation in smolvlm.generate(batch_images, prompts, edit, **OPTIONS):
        inputs = generation.image, generation.prompt
        is_included = [x in ("image", "prompt") for x in smolvlm.prepare(*inputs).roles]
        mean = capture_site(smolvlm, *inputs, "attn_out", 1)[is_included].mean(0)
        assert_generation_matches(smolvlm, generation, [SiteEdit("attn_out", [1], mean.expand_as)])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Replace(torch.ones(31), layer=1), "shape"),
        (Replace(torch.ones(3), layer=1, units=[1, 2]), "shape"),
        (Replace(torch.ones(5, 32), layer=1, tokens="image"), "selects 64"),
        (Replace(torch.ones(2, 3, 32), layer=1), "shape"),
        (Replace("mean", hook="logits"), "decoder"),
        (Steer(VECTOR, 1, hook="mlp.post"), "width"),
        (SSL(VECTOR, PROBE, 1, hook="k"), "width"),
        (Gated(Scale(0.0, hook="mlp.post", layer=1), probe=PROBE), "width"),
    ],
    ids=repr,
)
def test_a_value_that_does_not_fit_its_site_is_rejected(smolvlm, images, edit, message):
    with pytest.raises(ValueError, match=message):
        smolvlm.generate(images[:1], PROMPT, edit, max_new_tokens=2)


def test_an_sae_is_rejected_at_another_site(smolvlm, images):
    edit = Ablate(build_random_sae("blocks.1.hook_mlp_out"), 3, layer=1, hook="resid_post")
    with pytest.raises(ValueError, match="trained on"):
        smolvlm.generate(images[:1], PROMPT, edit)


def build_example_edit(example):
    """Example 0 is unedited."""
    index = example.metadata["index"]
    return Steer(build_direction(index), 1, roles="image") if index else None


def build_example_oracle(index, layer=1, strength=1.0):
    edit = SiteEdit("resid_post", [layer], lambda x: x + strength * build_direction(index), IMAGE)
    return [edit] if index else []


PER_EXAMPLE = interp.PerExample(build_example_edit)


def test_per_example_edits_in_generate(smolvlm, images):
    batch_images = [images[0], images[0], images[1]]
    for index, generation in enumerate(
        smolvlm.generate(batch_images, PROMPT, PER_EXAMPLE, **OPTIONS)
    ):
        expected = assert_generation_matches(smolvlm, generation, build_example_oracle(index))
        assert_replay_matches(smolvlm, generation, expected)


@torch.no_grad()
def test_per_example_edits_in_a_forward_batch(smolvlm, images):
    for index, logits in enumerate(smolvlm(list(images[:3]), PROMPT, interventions=PER_EXAMPLE)):
        expected = run_oracle(smolvlm, images[index], PROMPT, edits=build_example_oracle(index))
        assert_close(logits[-1:], expected.logits)


def test_per_example_receives_each_image_and_prompt(smolvlm, images):
    examples = []
    smolvlm.generate(images[:2], ["A", "B"], interp.PerExample(examples.append), max_new_tokens=1)
    assert [(x.image, x.prompt) for x in examples] == [(images[0], "A"), (images[1], "B")]


def test_per_example_edits_in_compare_are_the_same_when_read_from_the_store(smolvlm, images):
    first, second = (
        interp.compare(smolvlm, images[:3], {"custom": PER_EXAMPLE}, PROMPT, **OPTIONS).generations
        for _ in range(2)
    )
    assert get_token_ids(second["custom"]) == get_token_ids(first["custom"])
    for index, generation in enumerate(second["custom"]):
        assert_generation_matches(smolvlm, generation, build_example_oracle(index))


def test_sweeps_set_the_layer_and_strength_of_per_example_edits(smolvlm, images):
    result = interp.sweep_layers(
        smolvlm, images[:2], PER_EXAMPLE, [0, 2], PROMPT, strengths=[-2.0], **OPTIONS
    )
    for row in result.table.iloc[1:].itertuples():
        edits = build_example_oracle(1, int(row.layer), row.strength)
        assert_generation_matches(smolvlm, result.generations[row.condition][1], edits)
    assert len(result.table) == 3


def test_saving_a_per_example_edit_raises_and_writes_no_file(tmp_path):
    with pytest.raises(TypeError, match="cannot be saved"):
        interp.save_interventions(PER_EXAMPLE, tmp_path / "edit.safetensors")
    assert not (tmp_path / "edit.safetensors").exists()


@pytest.mark.parametrize("edit_class", [interp.Steer, interp.ProjectOut])
def test_a_direction_without_a_layer_is_rejected(edit_class):
    with pytest.raises(TypeError, match="needs a layer"):
        edit_class(torch.ones(4))
    assert edit_class(torch.ones(4), hook="projector.out").layer is None
