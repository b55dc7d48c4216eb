"""`attribute_components` against transformers with hand-written hooks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from oracle import PROMPT, SiteEdit, capture_site, run_oracle, select_all, select_roles
from PIL import Image
from sae_lens import SkipTranscoder, SkipTranscoderConfig
from scipy import stats
from tiny_models import D_MODEL, build_direction, build_random_sae

import interp
from interp.metrics.intervals import estimate_ratio

TEXT, TOKEN_INDEX = " A dog and a cat by the dining table.", 4


def build_generation(model, image, text=TEXT, interventions=None):
    [generation] = model.generate(image, PROMPT, interventions, max_new_tokens=1)
    return replace(generation, token_ids=model.to_tokens(text, prepend_bos=False)[0].tolist())


@pytest.fixture(scope="module")
def generation(smolvlm, images):
    return build_generation(smolvlm, images[0])


@pytest.fixture(scope="module")
def sae():
    return build_random_sae()


def run_prefix(model, generation, edits=(), image=None):
    token_ids = generation.token_ids[:TOKEN_INDEX]
    return run_oracle(model, image or generation.image, PROMPT, token_ids, edits).logits[-1]


def compute_effect(model, generation, edits, foil=None, base_edits=()):
    """Return the change in transformers' metric under `edits`."""
    runs = [run_prefix(model, generation, [*base_edits, *x]) for x in (edits, [])]
    logits, token_id = torch.stack(runs).double(), generation.token_ids[TOKEN_INDEX]
    reference = logits[:, model.to_single_token(foil)] if foil else logits.logsumexp(-1)
    return float((logits[:, token_id] - reference).diff().neg())


def build_reference_ablation(model, generation, row, sae, baseline, fraction=1.0):
    """Return the oracle's edit that moves the row's component `fraction` of the way to baseline."""
    hook = {"head": "z", "mlp": "mlp_out"}.get(row["component"], "resid_post")

    def select_component(x):
        if row["component"] == "head":
            return x * (torch.arange(x.shape[1]) == row["index"])[:, None]
        if row["component"] == "latent":
            return sae.encode(x)[:, row["index"], None] * sae.W_dec[row["index"]]
        return x if row["component"] == "mlp" else x - sae(x)

    def compute_baseline(x):
        if baseline == "zero":
            return 0
        if baseline == "mean":
            roles = model.prepare(generation.image, PROMPT).roles
            return select_component(x)[[i for i, r in enumerate(roles) if r != "system"]].mean(0)
        return select_component(paired[0])

    paired = []
    if not isinstance(baseline, str):
        capture = SiteEdit(hook, [row["layer"]], lambda x: paired.append(x.clone()) or x)
        run_prefix(model, generation, [capture], baseline)
    return SiteEdit(
        hook,
        [row["layer"]],
        lambda x: x + fraction * (compute_baseline(x) - select_component(x)),
        select_roles("image", "prompt", "generated") if hook == "resid_post" else select_all,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("baseline", "foil"), [("zero", None), ("mean", " dog"), ("image", None)])
def test_effects_equal_transformers_ablations_and_their_derivatives(
    smolvlm, generation, images, sae, baseline, foil
):
    baseline = images[1] if baseline == "image" else baseline
    options = {"components": ["head", "mlp", sae], "baseline": baseline, "foil": foil}
    table = interp.attribute_components(
        smolvlm, generation, TOKEN_INDEX, verify_top=99, **options
    ).table
    rows = table.drop_duplicates("component")
    assert set(rows["component"]) == {"head", "mlp", "latent", "sae_error"}
    for _, row in rows.iterrows():
        edits = [
            build_reference_ablation(smolvlm, generation, row, sae, baseline, fraction)
            for fraction in (1, 0.01, -0.01)
        ]
        exact, forward, backward = (compute_effect(smolvlm, generation, [x], foil) for x in edits)
        assert row["exact_effect"] == pytest.approx(exact, abs=1e-3)
        assert row["estimated_effect"] == pytest.approx((forward - backward) / 0.02, 0.02, 2e-3)


def test_only_the_largest_estimates_are_verified(smolvlm, generation):
    table = interp.attribute_components(smolvlm, generation, TOKEN_INDEX, verify_top=3).table
    assert table["component"].value_counts().to_dict() == {"head": 16, "mlp": 4}
    assert table["estimated_effect"].abs().is_monotonic_decreasing
    assert table["exact_effect"].notna().tolist() == [True] * 3 + [False] * 17


def test_sorting_by_support_verifies_the_most_negative_estimates(smolvlm, generation):
    arguments = smolvlm, generation, TOKEN_INDEX
    table = interp.attribute_components(*arguments, sort_by="support", verify_top=3).table
    reference = interp.attribute_components(*arguments, verify_top=99).table
    expected = reference.nsmallest(3, "estimated_effect")["exact_effect"]
    assert table["exact_effect"].dropna().tolist() == pytest.approx(expected.tolist(), abs=1e-5)
    with pytest.raises(ValueError, match="sort_by must be"):
        interp.attribute_components(*arguments, sort_by="effect")


def test_integrated_gradients_converge_to_the_effect_of_a_whole_site(smolvlm, generation):
    table = interp.attribute_components(
        smolvlm, generation, TOKEN_INDEX, components="mlp", method="integrated_gradients", steps=24
    ).table
    np.testing.assert_allclose(table["estimated_effect"], table["exact_effect"], 0.02, 0.02)


def test_frozen_norms_give_the_gradient_of_transformers_with_constant_scales(
    smolvlm, generation, monkeypatch
):
    options = {"components": "mlp", "method": "frozen_norms", "verify_top": 0}
    table = interp.attribute_components(smolvlm, generation, TOKEN_INDEX, **options).table

    def normalize(norm, x):
        return (
            norm.weight * x * (x.square().mean(-1, True) + norm.variance_epsilon).rsqrt().detach()
        )

    monkeypatch.setattr(type(smolvlm.backbone.final_norm), "forward", normalize)
    factor = torch.ones((), requires_grad=True)
    edits = [SiteEdit("mlp_out", [0], lambda x: x * factor)]
    token_ids = generation.token_ids[:TOKEN_INDEX]
    logits = run_oracle.__wrapped__(smolvlm, generation.image, PROMPT, token_ids, edits).logits
    [slope] = torch.autograd.grad(
        logits[-1].log_softmax(-1)[generation.token_ids[TOKEN_INDEX]], factor
    )
    assert table.set_index("layer")["estimated_effect"][0] == pytest.approx(-float(slope), abs=1e-3)


def test_effects_are_measured_under_the_generations_interventions(smolvlm, images):
    vector = 3 * build_direction(0)
    edits = [interp.Steer(vector, 2, hook="mlp_out", roles="prompt"), interp.SkipNewline()]
    generation = build_generation(smolvlm, images[0], interventions=edits)
    table = interp.attribute_components(smolvlm, generation, TOKEN_INDEX, components="mlp").table
    base_edits = [SiteEdit("mlp_out", [2], lambda x: x + vector, select_roles("prompt"))]
    for row in table.itertuples():
        edit = SiteEdit("mlp_out", [row.layer], torch.zeros_like)
        expected = compute_effect(smolvlm, generation, [edit], base_edits=base_edits)
        assert row.exact_effect == pytest.approx(expected, abs=1e-3)


def test_the_first_token_is_explained_under_an_edit_of_generated_positions(smolvlm, images):
    generation = build_generation(smolvlm, images[0], " A", [interp.Scale(2, tokens="generated")])
    effects = interp.attribute_components(smolvlm, generation, 0, verify_top=1)
    expected = run_oracle(smolvlm, images[0], PROMPT).logits[0].log_softmax(-1)
    assert effects.metric == pytest.approx(float(expected[generation.token_ids[0]]), abs=1e-3)


def test_several_saes_give_the_rows_of_each_alone(smolvlm, generation, sae):
    saes = [sae, build_random_sae("blocks.2.attn.hook_z"), build_random_sae(d_sae=48)]
    options = {"token_index": TOKEN_INDEX, "verify_top": 999}
    table = interp.attribute_components(smolvlm, generation, components=saes, **options).table
    for index, item in enumerate(saes):
        expected = interp.attribute_components(
            smolvlm, generation, components=item, **options
        ).table
        columns = ["index", "estimated_effect", "exact_effect"]
        np.testing.assert_allclose(
            table[table["sae"] == index][columns], expected[columns], 0, 1e-3
        )


@torch.no_grad()
@pytest.mark.parametrize("layer", [1, 2])
def test_a_transcoder_latent_is_ablated_at_its_output(smolvlm, generation, layer):
    torch.manual_seed(0)
    sizes = {"d_in": D_MODEL, "d_sae": 8, "d_out": D_MODEL}
    transcoder = SkipTranscoder(SkipTranscoderConfig(**sizes, apply_b_dec_to_input=False))
    transcoder.cfg.metadata.hook_name = "blocks.1.mlp.hook_in"
    transcoder.cfg.metadata.hook_name_out = f"blocks.{layer}.hook_mlp_out"
    effects = interp.attribute_components(smolvlm, generation, TOKEN_INDEX, components=transcoder)
    row, inputs = effects.table.query("component == 'latent'").iloc[0], []
    edits = [
        SiteEdit("mlp.in", [1], lambda x: inputs.append(transcoder.encode(x)) or x),
        SiteEdit(
            "mlp_out",
            [layer],
            lambda x: x - inputs[0][:, row["index"], None] * transcoder.W_dec[row["index"]],
            select_roles("image", "prompt", "generated"),
        ),
    ]
    assert row["exact_effect"] == pytest.approx(
        compute_effect(smolvlm, generation, edits), abs=1e-3
    )


@torch.no_grad()
def test_position_effects_point_to_patches(smolvlm, generation, sae):
    options = {"components": sae, "roles": "image", "verify_top": 0}
    effects = interp.attribute_components(smolvlm, generation, TOKEN_INDEX, **options)
    row = effects.table.query("component == 'latent'").iloc[0]
    positions = effects.get_position_effects(row)
    assert positions["estimated_effect"].sum() == pytest.approx(row["estimated_effect"], abs=1e-5)
    peak = positions["estimated_effect"].abs().idxmax()
    assert positions.loc[peak, "box"] == smolvlm.prepare(generation).boxes[peak] is not None
    latents = sae.encode(capture_site(smolvlm, generation.image, PROMPT, "resid_post", 1))
    np.testing.assert_allclose(
        positions["activation"][: len(latents)], latents[:, row["index"]], atol=1e-3
    )
    assert not positions.query("role != 'image' or activation == 0")["estimated_effect"].any()


def test_rows_become_their_interventions(smolvlm, generation, sae):
    options = {"components": ["head", sae], "verify_top": 0}
    effects = interp.attribute_components(smolvlm, generation, TOKEN_INDEX, **options)
    latents = effects.table.query("component == 'latent'").head(3).reset_index(drop=True)
    expected = interp.Ablate(sae, latents["index"].tolist())
    assert effects.get_intervention(latents) == [expected]
    head = next(effects.table.query("component == 'head'").itertuples())
    expected = interp.Scale(0, hook="z", layer=head.layer, units=[head.index])
    for row in (head, head.Index, effects.table.loc[head.Index], [head.Index]):
        assert effects.get_intervention(row) == [expected]


def test_a_paired_image_may_have_another_number_of_patches(get_tiny_model):
    model = get_tiny_model("qwen")
    generation = build_generation(model, Image.new("RGB", (112, 112), "red"))
    baseline = Image.new("RGB", (224, 112), "blue")
    effects = interp.attribute_components(model, generation, 2, baseline=baseline, verify_top=1)
    with torch.no_grad():
        logits = model(effects.sequence, interventions=effects.get_intervention(0))[0, -1]
    expected = float(logits.log_softmax(-1)[generation.token_ids[2]]) - effects.metric
    assert abs(expected) > 0.01
    assert effects.table["exact_effect"][0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("mention", "token"),
    [("cat", " cat"), ("Dining table", " dining"), (interp.find_mentions(TEXT)[-1], " dining")],
)
def test_a_mention_selects_its_first_token(smolvlm, generation, mention, token):
    with torch.inference_mode():
        effects = interp.attribute_components(smolvlm, generation, mention=mention, verify_top=0)
    assert effects.token == token


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token_index": None}, "either token_index or mention"),
        ({"token_index": 99}, "token_index 99 is out of range"),
        ({"token_index": None, "mention": "do"}, r"mentions are \['cat', 'dining table', 'dog'\]"),
        ({"foil": " cat"}, "is the token at token_index"),
        ({"components": ["heads"]}, "components may hold"),
        ({"components": build_random_sae("projector.hook_out")}, "hook point of the decoder"),
        ({"baseline": "zeros"}, "baseline must be"),
        ({"method": "exact"}, "method must be"),
    ],
)
def test_invalid_arguments_raise(smolvlm, generation, forbid_preprocessing, options, message):
    with pytest.raises(ValueError, match=message):
        interp.attribute_components(smolvlm, generation, **{"token_index": TOKEN_INDEX, **options})


def test_an_attached_error_term_is_refused(smolvlm, generation, sae):
    with smolvlm.saes(sae, use_error_term=True), pytest.raises(ValueError, match="stops gradients"):
        interp.attribute_components(smolvlm, generation, TOKEN_INDEX)


def test_aggregation_clusters_first_mentions_by_image(smolvlm, images, sae):
    samples = [interp.CocoSample(x.image_id, x.path, frozenset(["dog"])) for x in images[:3]]
    texts = [" A cat and a dog and a cat", " A dog by a cup", " A cat by a car", " The dog"]
    sample_indices = [0, 1, 2, 0]
    generations = [
        build_generation(smolvlm, samples[i], x) for i, x in zip(sample_indices, texts, strict=True)
    ]
    result = interp.aggregate_component_effects(smolvlm, generations, components=["mlp", sae])
    assert result.attrs == {"image_count": 3, "hallucinated_count": 4, "faithful_count": 3}
    row, totals = result.iloc[0], np.zeros((2, 2, 3))
    for index, generation, text in zip(sample_indices, generations, texts, strict=True):
        for word in {"cat", "dog", "cup", "car"}.intersection(text.split()):
            table = interp.attribute_components(
                smolvlm, generation, mention=word, components=["mlp", sae], verify_top=0
            ).table
            keys = ["component", "layer", "index"]
            effect = table[(table[keys] == row[keys]).all(axis=1)]["estimated_effect"].sum()
            totals[int(word == "dog"), :, index] += effect, 1
    hallucinated = estimate_ratio(*totals[0])
    assert row["hallucinated_high"] == pytest.approx(
        hallucinated.value + stats.t.ppf(0.975, 2) * hallucinated.standard_error, abs=1e-4
    )
    difference = hallucinated.value - estimate_ratio(*totals[1]).value
    assert row["difference"] == pytest.approx(difference, abs=1e-4)
    assert row["difference_low"] < difference == pytest.approx(result["difference"].min(), abs=1e-4)


def test_aggregation_takes_a_label_function(smolvlm, generation):
    result = interp.aggregate_component_effects(
        smolvlm, [generation], label=lambda _, texts: [x == " cat" or None for x in texts]
    )
    table = interp.attribute_components(smolvlm, generation, TOKEN_INDEX, verify_top=0).table
    np.testing.assert_allclose(result["hallucinated"], sorted(table["estimated_effect"]), atol=1e-5)
    assert result[["faithful", "hallucinated_low"]].isna().all(axis=None)


@torch.no_grad()
def test_a_heads_estimate_and_exact_effect_agree_with_a_forward_pass(family, images):
    generation = build_generation(family, images[0])
    effects = interp.attribute_components(family, generation, TOKEN_INDEX, verify_top=20)
    row = effects.table.query("component == 'head'").iloc[0]
    [ablation] = effects.get_intervention(row)
    edits = [[replace(ablation, factor=factor)] for factor in (0, 0.99, 1.01)]
    logits = family([effects.sequence] * 3, interventions=edits, logits_to_keep=1)[:, 0]
    ablated, lower, higher = logits.double().log_softmax(-1)[:, generation.token_ids[TOKEN_INDEX]]
    assert row["exact_effect"] == pytest.approx(float(ablated) - effects.metric, abs=1e-3)
    assert row["estimated_effect"] == pytest.approx(float(lower - higher) / 0.02, 0.03, 3e-3)
