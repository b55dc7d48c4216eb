"""Collecting labelled mentions, and scoring and validating the latents that predict them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sae_lens import TopKSAE, TopKSAEConfig
from tiny_models import build_random_sae

import interp
from interp.latents.words import find_mention_tokens


def build_identity_sae(width):
    sae = TopKSAE(TopKSAEConfig(d_in=width, d_sae=width, k=width))
    sae.W_enc.data, sae.W_dec.data = torch.eye(width), torch.eye(width)
    return sae


def build_synthetic_mentions():
    torch.manual_seed(0)
    hallucinated, activations = torch.rand(2000) < 0.3, torch.randn(2000, 16)
    activations[:, 3] += 2 * hallucinated - 1
    activations[:, 7] -= 2 * hallucinated - 1
    return activations, hallucinated, torch.arange(2000) // 10


def test_score_latents_recovers_label_correlated_latents():
    mentions = interp.Mentions(*build_synthetic_mentions())
    scores = interp.score_latents(build_identity_sae(16), mentions)
    assert (scores.hallucinated, scores.faithful) == (3, 7)
    assert scores.table["latent"].iloc[[0, -1]].tolist() == [3, 7]
    assert min(scores.held_out_auroc.values()) > 0.85
    assert 0.05 < scores.n_held_out / scores.n_train < 0.2


def test_scores_are_independent_of_the_chunk_size(monkeypatch):
    mentions = interp.Mentions(*build_synthetic_mentions())
    scores = interp.score_latents(build_identity_sae(16), mentions)
    monkeypatch.setattr("interp.core.sae_encoding._MAX_CHUNK_ELEMENTS", 100)
    assert interp.score_latents(build_identity_sae(16), mentions).table.equals(scores.table)


def test_outlier_activations_do_not_change_the_ranking():
    activations, hallucinated, ids = build_synthetic_mentions()
    activations[hallucinated.nonzero()[:5, 0], 9] = 1e6
    scores = interp.score_latents(
        build_identity_sae(16), interp.Mentions(activations, hallucinated, ids)
    )
    assert (scores.hallucinated, scores.faithful) == (3, 7)


def test_balancing_removes_an_image_level_confound():
    ids = torch.arange(80) // 10
    hallucinated = torch.arange(80) % 10 < torch.where(ids < 4, 9, 1)
    activations = torch.stack([ids < 4, hallucinated, ~hallucinated], dim=1).float()
    mentions = interp.Mentions(activations, hallucinated, ids)
    balanced, pooled = (
        interp.score_latents(build_identity_sae(3), mentions, balance=balance).table.set_index(
            "latent"
        )["score"]
        for balance in (True, False)
    )
    assert balanced.to_dict() == {0: 0, 1: 100, 2: -100}
    assert pooled[0] == pytest.approx(80)


def test_balancing_rejects_mentions_without_both_labels_in_one_image():
    activations, hallucinated, _ = build_synthetic_mentions()
    mentions = interp.Mentions(activations, hallucinated, range(2000))
    with pytest.raises(ValueError, match="balance=False"):
        interp.score_latents(build_identity_sae(16), mentions)


def test_an_sae_of_another_width_is_rejected():
    with pytest.raises(ValueError, match=r"width 8.*width 16"):
        interp.score_latents(build_identity_sae(8), interp.Mentions(*build_synthetic_mentions()))


def test_an_sae_of_another_layer_is_rejected():
    mentions = interp.Mentions(*build_synthetic_mentions(), layer=2)
    with pytest.raises(ValueError, match=r"trained on blocks\.1\."):
        interp.score_latents(build_random_sae(width=16), mentions)


def test_mentions_with_mismatched_lengths_are_rejected():
    activations, hallucinated, image_ids = build_synthetic_mentions()
    with pytest.raises(ValueError, match=r"\[n, d_model\]"):
        interp.Mentions(activations, hallucinated[1:], image_ids)


@given(
    st.text(st.characters(categories=["L", "N", "P", "So"]) | st.sampled_from(" \n"), max_size=30)
)
def test_token_texts_concatenate_to_the_decoded_text(model, text):
    ids = model.tokenizer.encode(text, add_special_tokens=False)
    token_texts = model.vocabulary.decode_incrementally(ids)
    assert len(token_texts) == len(ids)
    assert "".join(token_texts) == model.tokenizer.decode(ids)


def test_mentions_map_to_their_token_spans(model):
    ids = model.tokenizer.encode("🦜 a hot dog by a teddy bear and a cup", add_special_tokens=False)
    spans = find_mention_tokens(model.vocabulary.decode_incrementally(ids))
    assert [model.vocabulary.text(ids[span.start : span.stop]) for _, span in spans] == [
        "hot dog",
        "teddy bear",
        "cup",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("position", "offset"), [("predict", 1), ("hold", 0)])
def test_collected_mentions_match_a_cached_forward_pass(smolvlm, images, position, offset):
    options = {"max_new_tokens": 60, "decoding": interp.Sample(temperature=3)}
    mentions = interp.collect_mentions(smolvlm, images, layer=2, position=position, **options)
    states, labels, ids = [], [], []
    for generation in smolvlm.generate(images, **options):
        expected_states = smolvlm.run_with_cache(generation)[1]["resid_post", 2][0]
        token_texts = smolvlm.vocabulary.decode_incrementally(generation.token_ids)
        for mention, tokens in find_mention_tokens(token_texts):
            if len(tokens) == 1:
                states.append(expected_states[tokens[0] - len(token_texts) - offset])
                labels.append(mention.category not in generation.image.objects)
                ids.append(generation.image.image_id)
    assert len(set(labels)) == 2
    assert (mentions.hallucinated.tolist(), mentions.image_ids.tolist()) == (labels, ids)
    torch.testing.assert_close(mentions.activations, torch.stack(states), atol=1e-3, rtol=1e-3)


def test_validation_statistics_match_their_definitions():
    sae, generator = build_random_sae(), torch.Generator().manual_seed(0)
    labels = torch.arange(800) % 2 == 0
    directions = F.normalize(sae.W_enc.detach().T[[3, 9]], dim=1)
    states = torch.randn(800, 32, generator=generator) + 3 * directions[(~labels).long()]
    mentions = interp.Mentions(states, labels, torch.arange(800) // 4)
    scores = interp.score_latents(sae, mentions)
    validation = interp.validate_latents(sae, mentions, scores)
    table, values = validation.table.set_index("probe"), validation.values
    assert table.loc["both", "latents"] == [3, 9]
    assert table.loc["both", "accuracy"] > 90 > 80 > table.loc["one random", "accuracy"]
    positives, negatives = (
        values["hallucinated_latent"][values["hallucinated"] == label] for label in (True, False)
    )
    pooled_std = ((positives.var() + negatives.var()) / 2) ** 0.5
    assert table.loc["hallucinated", "cohens_d"] == pytest.approx(
        (positives.mean() - negatives.mean()) / pooled_std
    )
    assert table.loc["faithful", "spearman"] < -0.5
    assert table.loc["both", ["tp", "fp", "tn", "fn"]].sum() == scores.n_held_out


@pytest.mark.slow
def test_permutation_test_is_significant_only_for_true_labels():
    activations, labels, ids = build_synthetic_mentions()
    sae, p_values = build_identity_sae(16), []
    for seed in range(-1, 12):
        seed_labels = (
            labels
            if seed < 0
            else labels[torch.randperm(2000, generator=torch.Generator().manual_seed(seed))]
        )
        mentions = interp.Mentions(activations, seed_labels, ids)
        validation = interp.validate_latents(
            sae, mentions, interp.score_latents(sae, mentions), shuffles=99
        )
        p_values += validation.table["shuffle_p"][:2].tolist()
    assert p_values[:2] == [0.01, 0.01]
    assert sum(p <= 0.05 for p in p_values[2:]) <= 3
    assert 0.3 < sum(p_values[2:]) / 24 < 0.7


def test_the_validation_plot_has_ten_subplots():
    sae, mentions = build_identity_sae(16), interp.Mentions(*build_synthetic_mentions())
    validation = interp.validate_latents(
        sae, mentions, interp.score_latents(sae, mentions), shuffles=99
    )
    assert len(validation.plot().axes) == 10


def test_stratified_scores_detect_class_and_position_confounds():
    torch.manual_seed(0)
    is_person, positions = torch.rand(6000) < 0.5, torch.randint(100, (6000,))
    labels = torch.rand(6000) < 0.45 - 0.4 * is_person + 0.5 * (positions >= 50)
    activations = torch.stack([positions >= 50, is_person], dim=1).float()
    categories = ["person" if value else "cup" for value in is_person]
    mentions = interp.Mentions(
        activations, labels, torch.arange(6000) // 20, categories, positions=positions
    )
    table = interp.validate_latents(
        build_identity_sae(2), mentions, interp.score_latents(build_identity_sae(2), mentions)
    ).table
    position_scores, class_scores = (
        table[["score_all", "score_within_class", "score_within_position"]].abs().to_numpy()[:2]
    )
    assert min(*position_scores[:2], *class_scores[::2]) > 30
    assert max(position_scores[2], class_scores[1]) < 3


def test_label_function_selects_and_labels_tokens(smolvlm, images):
    paths = [image.path for image in images]
    mentions = interp.collect_mentions(
        smolvlm, paths, 1, label=interp.after_break, position="hold", max_new_tokens=40
    )
    assert 0 < mentions.hallucinated.sum() < len(mentions)
    for image_id, generation in enumerate(smolvlm.generate(paths, record=1, max_new_tokens=40)):
        for index in (mentions.image_ids == image_id).nonzero()[:, 0]:
            position = mentions.positions[index]
            torch.testing.assert_close(
                mentions.activations[index], generation.holding(1)[position], atol=1e-3, rtol=1e-3
            )
            assert mentions.hallucinated[index] == (
                "\n" in smolvlm.tokenizer.decode(generation.token_ids[:position]).lstrip()
            )


@pytest.mark.slow
@pytest.mark.parametrize("has_categories", [True, False])
def test_permutation_test_clusters_repeated_mentions(has_categories):
    torch.manual_seed(0)
    activations, object_ids = torch.randn(120, 64).repeat_interleave(8, 0), torch.arange(960) // 8
    p_values = []
    clustered = [str(int(object_id) % 2) for object_id in object_ids]
    independent = list(map(str, range(960)))
    for categories in (clustered if has_categories else None, independent):
        mentions = interp.Mentions(activations, object_ids % 2, object_ids // 2, categories)
        scores = interp.score_latents(build_identity_sae(64), mentions)
        p_values.append(
            interp.validate_latents(build_identity_sae(64), mentions, scores)
            .table["shuffle_p"]
            .min()
        )
    assert p_values[0] > 0.05 > p_values[1]
