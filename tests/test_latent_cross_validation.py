"""Cross-validated mining, the search over layers, and ranking by causal effect."""

import numpy as np
import pandas as pd
import pytest
import torch
from sae_lens import StandardSAE, StandardSAEConfig
from sae_lens.saes.sae import SAEMetadata
from sklearn.metrics import roc_auc_score
from tiny_models import build_random_sae

import interp
from interp.metrics.folds import assign_folds

WIDTH = 400
IMAGE_IDS = np.repeat(np.arange(30), 4)
LABELS = np.tile([True, False, False, True], 30)
TEXT = "A person with a cat, a cup and a dog."


def build_identity_sae(layer=1):
    """Latent `i` is the positive part of input `i`."""
    metadata = SAEMetadata(hook_name=f"blocks.{layer}.hook_resid_post")
    sae = StandardSAE(StandardSAEConfig(d_in=WIDTH, d_sae=WIDTH, metadata=metadata))
    sae.W_enc.data, sae.W_dec.data = torch.eye(WIDTH), torch.eye(WIDTH)
    return sae


def build_mentions(signal, layer=1, labels=LABELS):
    """With a `signal`, latent 7 marks hallucinated mentions and latent 9 faithful ones."""
    activations = np.random.default_rng(layer).normal(size=(len(labels), WIDTH))
    activations[:, [7, 9]] += signal * np.outer(labels - 0.5, [1, -1])
    return interp.Mentions(activations.astype("float32"), labels, IMAGE_IDS, layer=layer)


def build_effects(support_by_image):
    """Each image has two mentions. `support_by_image` maps an id to a latent and its support."""
    rows = [
        (image_id, int(label), label, latent, -support)
        for image_id in range(30)
        for label, (latent, support) in ((True, support_by_image(image_id)), (False, (9, 1.0)))
    ]
    columns = ["image_id", "token_index", "hallucinated", "index", "estimated_effect"]
    return pd.DataFrame(rows, columns=columns).assign(
        generation_index=0, component="latent", sae=0, hook_name="blocks.1.hook_resid_post"
    )


@pytest.fixture(scope="module")
def generations(smolvlm, images):
    return smolvlm.score_continuations(images[:4], continuation=TEXT)


def test_cross_validation_finds_planted_latents():
    row = interp.cross_validate_latents(build_identity_sae(), build_mentions(3)).iloc[0]
    assert (row.hallucinated, row.faithful, row.hallucinated_agreement) == (7, 9, 1)
    assert row.pair_auroc > max(row.hallucinated_auroc, row.faithful_auroc) > 0.9


def test_cross_validation_is_at_chance_on_noise_that_looks_predictive_in_sample():
    aurocs = []
    for seed in range(15):
        mentions = build_mentions(0, layer=seed)
        row = interp.cross_validate_latents(build_identity_sae(seed), mentions).iloc[0]
        values = mentions.activations.relu()
        in_sample = roc_auc_score(LABELS, values[:, row.hallucinated] - values[:, row.faithful])
        aurocs.append((row.pair_auroc, in_sample))
    cross_validated, in_sample = np.mean(aurocs, axis=0)
    assert cross_validated == pytest.approx(0.5, abs=0.04)
    assert in_sample > 0.65


@pytest.mark.slow
def test_intervals_on_noise_rarely_exclude_chance():
    sae = build_identity_sae()
    sae.cfg.metadata.hook_name = None
    table = pd.concat(interp.cross_validate_latents(sae, build_mentions(0, x)) for x in range(100))
    assert ((table.pair_auroc_low > 0.5) | (table.pair_auroc_high < 0.5)).mean() <= 0.05


def test_cross_validated_auroc_matches_a_direct_computation():
    labels = np.tile([True, False, False, False], 30)
    mentions, folds = build_mentions(1, labels=labels), assign_folds(labels, IMAGE_IDS, 3, 0)
    values, aurocs = mentions.activations.relu().numpy(), []
    for is_test in (folds == fold for fold in range(3)):
        rates = [(values[~is_test & (labels == x)] > 0).mean(0) for x in (True, False)]
        latent = np.subtract(*rates).round(9).argmax()
        aurocs.append(roc_auc_score(labels[is_test], values[is_test, latent]))
    table = interp.cross_validate_latents(build_identity_sae(), mentions, balance=False, folds=3)
    assert table.hallucinated_auroc.item() == pytest.approx(np.mean(aurocs))


def test_search_selects_the_layer_with_the_signal():
    mentions = {layer: build_mentions(3 * (layer == 2), layer) for layer in (1, 2, 3)}
    table = interp.cross_validate_latents({x: build_identity_sae(x) for x in mentions}, mentions)
    assert list(table.index) == [1, 2, 3, "search"]
    assert table.loc["search"].tolist() == table.loc[2].tolist()


def test_search_over_noise_scores_below_its_best_candidate():
    mentions = {layer: build_mentions(0, layer) for layer in range(12)}
    table = interp.cross_validate_latents({x: build_identity_sae(x) for x in mentions}, mentions)
    assert table.pair_auroc["search"] < table.pair_auroc.drop("search").max()


def test_layer_probes_separate_only_the_layer_with_the_signal():
    table = interp.probe_layers({1: build_mentions(0), 2: build_mentions(8, layer=2)})
    assert table.auroc_low[1] < 0.5 < 0.7 < table.auroc_low[2]


def test_candidates_with_different_mentions_are_rejected():
    mentions = {"a": build_mentions(0), "b": build_mentions(0, labels=~LABELS)}
    with pytest.raises(ValueError, match="from the same texts"):
        interp.cross_validate_latents(build_identity_sae(), mentions)


def test_an_sae_of_another_layer_is_rejected():
    with pytest.raises(ValueError, match=r"trained on blocks\.1"):
        interp.cross_validate_latents(build_identity_sae(), {2: build_mentions(0, layer=2)})


def test_effects_replace_the_ranking_by_frequency():
    scores = interp.score_latents(
        build_identity_sae(), build_mentions(3), effects=build_effects(lambda _: (20, 0.5))
    )
    assert (scores.hallucinated, scores.faithful) == (20, 9)
    assert scores.table.score.iloc[[0, -1]].tolist() == [0.5, -1]


def test_effects_of_held_out_images_do_not_affect_the_ranking():
    sae, mentions = build_identity_sae(), build_mentions(3)
    held_out_ids = IMAGE_IDS[interp.score_latents(sae, mentions).held_out]
    effects = build_effects(lambda x: (21, 100.0) if x in held_out_ids else (20, 0.5))
    assert interp.score_latents(sae, mentions, effects=effects).hallucinated == 20


def test_a_fold_is_ranked_without_the_effects_of_its_images():
    effects = build_effects(lambda x: (21, 100.0) if x == 0 else (20, 0.5))
    table = interp.cross_validate_latents(build_identity_sae(), build_mentions(3), effects=effects)
    assert (table.hallucinated.item(), table.hallucinated_agreement.item()) == (21, 0.8)


def test_effects_of_another_hook_point_are_rejected():
    with pytest.raises(ValueError, match=r"at blocks\.2\.hook_resid_post"):
        interp.score_latents(
            build_identity_sae(2), build_mentions(3, 2), effects=build_effects(lambda _: (1, 1.0))
        )


def test_causal_scores_match_the_aggregated_effects(smolvlm, generations):
    sae = build_random_sae()
    other_sae = build_random_sae("blocks.2.hook_resid_post")
    effects = interp.attribute_mentions(smolvlm, generations[:2], [other_sae, sae])
    mentions = interp.capture_mentions(smolvlm, generations[:2], 1)[1]
    actual = interp.score_latents(sae, mentions, effects=effects).table.set_index("latent").score
    means = interp.aggregate_component_effects(smolvlm, generations[:2], components=[sae])
    means = means[means.component == "latent"]
    assert actual[means["index"]].tolist() == pytest.approx((-means.difference).tolist(), abs=1e-5)


@pytest.mark.parametrize("position", ["predict", "hold"])
def test_captured_mentions_match_those_collected_during_generation(smolvlm, images, position):
    generations = smolvlm.generate(images[:3], max_new_tokens=12)
    actual = interp.capture_mentions(smolvlm, generations, position=position)
    expected = interp.collect_mentions(smolvlm, images[:3], 2, position=position, max_new_tokens=12)
    assert list(actual) == [0, 1, 2, 3]
    assert actual[2].positions == expected.positions != []
    torch.testing.assert_close(actual[2].activations, expected.activations, atol=1e-4, rtol=1e-4)
