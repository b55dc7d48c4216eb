"""Compare each attribution method with a reference implementation that uses hooks."""

import pytest
import torch
from tiny_models import N_LAYERS, build_random_sae, build_ssl
from torch.testing import assert_close

import interp

TOLERANCES = {"atol": 2e-3, "rtol": 2e-3}


@pytest.fixture(scope="module")
def generation(smolvlm, images):
    return smolvlm.generate(images[0], "Hi", build_ssl(), max_new_tokens=9)[0]


def compute_logit(model, generation, token, edit):
    logits = model.run_with_hooks(generation, fwd_hooks=[("hook_embed", edit)])
    return logits[0, token - len(generation.token_ids) - 1, generation.token_ids[token]]


def replace_with_baseline(x, hook):
    x = x.clone()
    for roles in ("image", ["prompt", "generated"]):
        x[hook.at(roles)] = x[hook.at(roles)].mean(0)
    return x


@pytest.fixture(scope="module")
def attention_attribution(smolvlm, generation):
    return interp.attribute(smolvlm, generation, ["attention", "relative_attention"])


@pytest.fixture(scope="module")
def mean_pattern(smolvlm, generation):
    """The attention of the positions that predict the 9 tokens, averaged over layers and heads."""
    cache = smolvlm.run_with_cache(generation)[1]
    return torch.cat([cache["pattern", layer][0] for layer in range(N_LAYERS)]).mean(0)[-10:-1]


def test_attention_is_the_mean_pattern(attention_attribution, mean_pattern):
    assert_close(attention_attribution.scores["attention"], mean_pattern, **TOLERANCES)


def test_relative_attention_is_centered_over_tokens(attention_attribution, mean_pattern):
    scores = attention_attribution.scores["relative_attention"]
    expected = mean_pattern - mean_pattern.mean(0)
    assert_close(scores[:, :-9], expected[:, :-9], atol=1e-5, rtol=1e-3)


def test_positions_after_the_token_are_excluded(attention_attribution, generation):
    assert not attention_attribution.scores["relative_attention"][3, -6:].any()
    assert len(attention_attribution.table(3)) == len(generation.roles) - 6


def test_the_peak_is_the_box_with_the_highest_score(attention_attribution):
    table = attention_attribution.table(3)
    assert attention_attribution.peak(3) == table["box"][table.dropna()["attention"].idxmax()]


def test_gradient_scores_equal_gradient_times_input_difference(smolvlm, generation):
    attribution = interp.attribute(smolvlm, generation, "gradient", tokens=[2, 6])
    captured = {}

    def capture_embeddings(x, hook):
        captured.update(x=x, delta=(x - replace_with_baseline(x, hook)).detach())

    for token, scores in zip(attribution.tokens, attribution.scores["gradient"], strict=True):
        logit = compute_logit(smolvlm, generation, token, capture_embeddings)
        [gradient] = torch.autograd.grad(logit, captured["x"])
        assert_close(scores, (gradient * captured["delta"]).sum(-1)[0], **TOLERANCES)


def test_occlusion_scores_equal_the_logit_change_of_a_hooked_pass(smolvlm, generation):
    scores = interp.attribute(smolvlm, generation, "occlusion", tokens=[2, 6]).scores["occlusion"]
    logit = compute_logit(smolvlm, generation, 6, lambda x, hook: x)
    for position in (10, 50):
        mask = (torch.arange(len(generation.roles)) == position)[:, None]

        def occlude_position(x, hook, mask=mask):
            return torch.where(mask, replace_with_baseline(x, hook), x)

        expected = logit - compute_logit(smolvlm, generation, 6, occlude_position)
        assert_close(scores[1, position], expected.detach(), atol=1e-4, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "qwen", "instructblip"])
def test_integrated_gradients_sum_to_the_logit_difference(get_tiny_model, images, name):
    model = get_tiny_model(name)
    [generation] = model.generate(images[0], "Hi", build_ssl(), max_new_tokens=3)
    attribution = interp.attribute(
        model, generation, "integrated_gradients", tokens=range(len(generation.token_ids))
    )
    with torch.no_grad():
        logit_differences = [
            compute_logit(model, generation, index, lambda x, hook: x)
            - compute_logit(model, generation, index, replace_with_baseline)
            for index in attribution.tokens
        ]
    assert_close(
        attribution.logits - attribution.baseline_logits,
        torch.stack(logit_differences),
        **TOLERANCES,
    )
    assert_close(
        attribution.scores["integrated_gradients"].sum(-1),
        torch.stack(logit_differences),
        atol=0.02,
        rtol=0.02,
    )


@torch.no_grad()
def test_latents_are_ranked_by_their_direct_effect(smolvlm, generation):
    sae = build_random_sae()
    table = interp.attribute(smolvlm, generation, tokens=4, sae=sae).latents
    cache = smolvlm.run_with_cache(generation)[1]
    values = sae.encode(cache["resid_post", 1][0, -6])
    normalized = values[:, None] * sae.W_dec / cache["ln_final.hook_scale"][0, -6]
    logits = (normalized * smolvlm.backbone.final_norm.weight) @ smolvlm.W_U
    effects = logits[:, generation.token_ids[4]] - logits.mean(-1)
    assert table["latent"].tolist() == effects.topk(5).indices.tolist()
    assert table["logit"].tolist() == pytest.approx(effects.topk(5).values.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "shap"}, "one or more of"),
        ({"tokens": 9}, "from 0 to 8"),
        ({"sae": build_random_sae(width=8)}, "width 8"),
    ],
)
def test_invalid_arguments_raise_before_any_forward_pass(
    smolvlm, generation, forbid_preprocessing, options, message
):
    with pytest.raises(ValueError, match=message):
        interp.attribute(smolvlm, generation, **options)
