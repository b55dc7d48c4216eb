"""The hallucination probe, its files, and the evaluation of detectors."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import interp
from interp.detectors.methods import DETECTORS
from interp.latents.linear_probe import apply_linear_probe, fit_linear_probe
from interp.metrics.auroc import compute_auroc_interval, estimate_auroc
from interp.metrics.folds import assign_folds

TEXT = "A person with a cat, a cup and a dog."


def build_features(signal, image_count=60, seed=0):
    """An image's mentions share their label and their activations, which invites memorization."""
    rng = np.random.default_rng(seed)
    image_indices = np.repeat(np.arange(image_count), 4)
    labels = (rng.random(image_count) < 0.4)[image_indices]
    table = pd.DataFrame(rng.normal(size=(len(labels), len(DETECTORS))), columns=list(DETECTORS))
    table = table.assign(
        yes_no=table.yes_no + signal * labels,
        image_digest=[f"{seed} {index}" for index in image_indices],
        generation_index=image_indices,
        category=np.tile(["cat", "dog", "cup", "car"], image_count),
        hallucinated=labels,
    )
    activations = torch.tensor(rng.normal(size=(image_count, 100))).float()[image_indices]
    return interp.MentionFeatures(table, activations, {"model": "test", "question": "{}?"})


@pytest.fixture(scope="module")
def generations(smolvlm, images):
    return smolvlm.score_continuations(images, continuation=TEXT)


@pytest.fixture(scope="module")
def features(smolvlm, generations):
    return interp.collect_mention_features(smolvlm, generations)


def test_linear_probe_matches_scikit_learn_on_standardized_inputs():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(80, 3)) * [1, 100, 0.01] + 5
    labels = inputs[:, 0] + rng.normal(size=80) > 5
    standardized = 0.5 * (inputs - inputs.mean(0)) / inputs.std(0)
    expected = LogisticRegression().fit(standardized, labels).decision_function(standardized)
    actual = apply_linear_probe(fit_linear_probe(inputs, labels, 0.5), inputs)
    assert actual == pytest.approx(expected, abs=0.01)


def test_probe_learns_a_signal_that_transfers_to_new_images():
    probe, new = interp.fit_probe(build_features(3)), build_features(3, seed=1)
    assert roc_auc_score(new.table.hallucinated, probe.predict(new)) > 0.9


def test_scores_on_the_training_images_are_out_of_fold():
    features = build_features(0)
    probe, labels = interp.fit_probe(features), features.table.hallucinated
    assert roc_auc_score(labels, probe.predict(features)) < 0.65
    assert roc_auc_score(labels, replace(probe, fold_by_image={}).predict(features)) > 0.85


def test_a_training_image_is_scored_by_a_probe_fitted_on_the_other_folds():
    features = build_features(1)
    probe = interp.fit_probe(features)
    is_held_out = (features.table.image_digest.map(probe.fold_by_image) == 2).to_numpy()
    others = replace(
        features, table=features.table[~is_held_out], activations=features.activations[~is_held_out]
    )
    expected = interp.fit_probe(others).predict(features)[is_held_out]
    assert probe.predict(features)[is_held_out] == pytest.approx(expected)


def test_a_repeated_mention_has_the_score_of_the_first():
    features = build_features(1)
    probe = interp.fit_probe(features)
    repeated = replace(features, table=features.table.assign(category="cat"))
    assert probe.predict(repeated) == pytest.approx(probe.predict(features)[::4].repeat(4))


def test_probe_activations_match_a_capture(smolvlm, generations, features):
    [captured] = smolvlm.capture(generations[3], 2)
    rows = features.table[features.table.generation_index == 3]
    expected = captured.predicting(2)[rows.token_index.tolist()]
    torch.testing.assert_close(features.activations[rows.index.tolist()], expected)


def test_default_probe_column_equals_that_of_a_saved_probe(
    smolvlm, generations, features, tmp_path
):
    probe = interp.load_probe(interp.fit_probe(features).save(tmp_path / "probe.safetensors"))
    expected = interp.detect_hallucinations(smolvlm, generations)
    unlabelled = [replace(x, image=x.image.path) for x in generations]
    actual = interp.detect_hallucinations(smolvlm, unlabelled, probe=probe, detectors="probe")
    assert actual.probe.tolist() == pytest.approx(expected.probe.tolist())
    assert "yes_no" not in actual
    assert list(interp.evaluate_detectors(expected).index) == [*DETECTORS, "probe"]


def test_features_survive_saving(features, tmp_path):
    loaded = interp.load_mention_features(features.save(tmp_path / "features.safetensors"))
    pd.testing.assert_frame_equal(loaded.table, features.table)
    assert torch.equal(loaded.activations, features.activations)
    assert loaded.settings == features.settings


def test_a_features_file_is_not_a_probe(features, tmp_path):
    with pytest.raises(ValueError, match=r"not written by HallucinationProbe\.save"):
        interp.load_probe(features.save(tmp_path / "features.safetensors"))


def test_a_probe_for_another_question_is_rejected_before_the_pass(
    smolvlm, generations, features, forbid_preprocessing
):
    with pytest.raises(ValueError, match="fitted with question="):
        interp.detect_hallucinations(
            smolvlm, generations, probe=interp.fit_probe(features), question="Do you see {}?"
        )


def test_one_image_gives_every_score_but_the_probe(smolvlm, generations):
    with pytest.warns(UserWarning, match="at least 2 images"):
        scores = interp.detect_hallucinations(smolvlm, generations[0])
    assert scores.probe.isna().all()
    assert scores.yes_no.notna().all()


def test_folds_keep_an_image_together_and_spread_the_rare_label():
    image_ids = np.repeat(np.arange(20), 3)
    labels = np.isin(np.arange(60), [0, 9, 30, 31, 57])
    folds = assign_folds(labels, image_ids, 4, seed=0)
    assert (folds.reshape(20, 3) == folds[::3, None]).all()
    assert set(folds[labels]) == {0, 1, 2, 3}
    assert np.array_equal(assign_folds(labels[::-1], image_ids[::-1], 4, seed=0), folds[::-1])


def test_evaluation_matches_scikit_learn():
    table = build_features(1).table
    row = interp.evaluate_detectors(table).loc["yes_no"]
    by_class = [roc_auc_score(x.hallucinated, x.yes_no) for _, x in table.groupby("category")]
    assert row.auroc == pytest.approx(roc_auc_score(table.hallucinated, table.yes_no))
    assert row.within_class_auroc == pytest.approx(np.mean(by_class))
    assert row.auroc_low < row.auroc < row.auroc_high


def test_repeating_each_mention_does_not_narrow_the_interval():
    table = build_features(1).table
    repeated = interp.evaluate_detectors(pd.concat([table] * 5))
    pd.testing.assert_frame_equal(repeated, interp.evaluate_detectors(table))


def test_auroc_interval_covers_the_truth_with_correlated_mentions():
    rng, truth, image_ids = np.random.default_rng(0), 0.9, np.repeat(np.arange(100), 6)
    covered_count = 0
    for _ in range(300):
        labels = (rng.random(100) < 0.3)[image_ids] & (rng.random(600) < 0.5)
        noise = (rng.normal(size=100)[image_ids] + rng.normal(size=600)) / 2**0.5
        scores = noise + labels * 2**0.5 * special.ndtri(truth)
        low, high = compute_auroc_interval(estimate_auroc(labels, scores, image_ids))
        covered_count += low < truth < high
    assert 0.92 < covered_count / 300 < 0.985


def test_perfect_separation_of_few_images_has_a_wide_interval():
    labels = np.arange(50) < 3
    low, high = compute_auroc_interval(estimate_auroc(labels, labels * 1.0, np.arange(50)))
    assert (low, high) == (pytest.approx(0.025 ** (1 / 3)), 1)


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (lambda table: table.drop(columns="hallucinated"), "no hallucinated column"),
        (lambda table: table[table.hallucinated], "both labels"),
    ],
)
def test_evaluation_needs_both_labels(select, message):
    with pytest.raises(ValueError, match=message):
        interp.evaluate_detectors(select(build_features(1).table))
