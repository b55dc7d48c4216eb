"""Coverage of the intervals, exactly or by seeded simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score
from synthetic_results import FAITHFUL, build_images, build_result, build_texts

import interp
from interp.metrics.evaluation import compute_mean_changes
from interp.metrics.intervals import (
    compute_changes,
    compute_rate_interval,
    estimate_ratio,
)

TRIAL_COUNT = 400
MIN_SIMULATED_COVERAGE = 0.93  # About two standard errors of the simulation below 0.95.


def estimate_rate(events):
    return estimate_ratio(100.0 * events, np.ones(len(events)))


def contains_change(row, expected):
    return row["score_change_low"] <= expected <= row["score_change_high"]


def test_no_hallucination_in_20_captions_gives_an_interval_up_to_17():
    row = build_result({"baseline": [FAITHFUL] * 20}).table.iloc[0]
    assert [row["chair_s_low"], row["chair_s_high"]] == pytest.approx([0, 16.84], abs=0.01)


@pytest.mark.parametrize("image_count", [1, 5, 20, 100])
def test_binomial_coverage_is_at_least_95_percent_at_every_rate(image_count):
    counts, rates = np.arange(image_count + 1), np.linspace(0.005, 0.995, 199)[:, None]
    lows, highs = np.transpose(
        [compute_rate_interval(estimate_rate(np.arange(image_count) < count)) for count in counts]
    )
    is_covered = (lows <= 100 * rates) & (100 * rates <= highs)
    assert (stats.binom.pmf(counts, image_count, rates) * is_covered).sum(1).min() >= 0.95


@pytest.mark.parametrize(
    ("image_count", "rate"), [(20, 0.035), (100, 0.035), (20, 0.3), (500, 0.3)]
)
def test_pooled_rate_interval_covers_events_that_cluster_by_image(image_count, rate):
    rng, covered = np.random.default_rng(0), []
    for _ in range(TRIAL_COUNT):
        mention_counts = rng.poisson(8, image_count)
        events = rng.binomial(mention_counts, rng.beta(rate, 1 - rate, image_count))
        low, high = compute_rate_interval(estimate_ratio(100 * events, mention_counts))
        covered.append(low <= 100 * rate <= high)
    assert np.mean(covered) >= MIN_SIMULATED_COVERAGE


@pytest.mark.parametrize("image_count", [5, 20, 100])
@pytest.mark.parametrize(("fixed_rate", "added_rate"), [(0.035, 0), (0.2, 0.1), (0.5, 0)])
def test_paired_interval_covers_the_true_change(image_count, fixed_rate, added_rate):
    draws = np.random.default_rng(0).random((TRIAL_COUNT, image_count))
    differences = [estimate_rate(x > 1 - added_rate) - estimate_rate(x < fixed_rate) for x in draws]
    rows = [compute_changes("score", [difference])[0] for difference in differences]
    expected = 100 * (added_rate - fixed_rate)
    assert np.mean([contains_change(row, expected) for row in rows]) >= MIN_SIMULATED_COVERAGE


def test_paired_interval_has_the_normal_width_in_a_large_sample():
    indices = np.arange(2000)
    difference = estimate_rate(indices < 200) - estimate_rate(indices >= 1700)
    [row] = compute_changes("score", [difference])
    margin = 196 * np.sqrt((0.25 - 0.05**2) / 2000)
    assert list(row.values()) == pytest.approx([-5, -5 - margin, -5 + margin], abs=0.02)


@pytest.mark.parametrize(
    ("distribution", "image_count"),
    [(stats.bernoulli(0.035), 20), (stats.norm(1), 8), (stats.lognorm(1), 100)],
)
def test_interval_of_a_custom_measure_covers_the_true_change(distribution, image_count):
    samples = distribution.rvs((TRIAL_COUNT, image_count), random_state=0)
    rows = [compute_mean_changes("score", [0 * x, x], range(image_count))[1] for x in samples]
    expected = distribution.mean()
    assert np.mean([contains_change(row, expected) for row in rows]) >= MIN_SIMULATED_COVERAGE


def test_repeating_the_images_does_not_narrow_a_measure_interval():
    texts = {"baseline": build_texts([1, 1, 0, 0]), "other": build_texts([0, 1, 0, 0])}
    repeated_texts = {name: 5 * values for name, values in texts.items()}
    repeated = build_result(repeated_texts, images=interp.Coco(list(build_images(4)) * 5))
    expected, actual = (
        result.measure(cat=lambda text: "cat" in text) for result in (build_result(texts), repeated)
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_simultaneous_intervals_widen_with_distinct_conditions_but_not_with_copies():
    baseline, *conditions = map(estimate_rate, np.random.default_rng(0).random((33, 200)) < 0.35)
    differences = [condition - baseline for condition in conditions]
    single, copies, distinct = (
        np.ptp(list(compute_changes("score", family)[0].values()))
        for family in (differences[:1], differences[:1] * 32, differences)
    )
    assert copies == pytest.approx(single, rel=0.03)
    assert distinct / single == pytest.approx(3.05 / 1.96, rel=0.04)  # Dunnett's critical value.


@pytest.mark.parametrize("pool_size", [500, 694])
def test_deviation_over_seeds_is_the_standard_error_for_any_pool_size(monkeypatch, pool_size):
    def compare(model, images, conditions):
        texts = build_texts(image.image_id % 100 < 37 for image in images)
        return build_result({"baseline": texts}, images=interp.Coco(images))

    monkeypatch.setattr("interp.experiments.compare.compare", compare)
    table = interp.compare_over_seeds(None, build_images(pool_size), {}, n=500)
    assert table["chair_s_std"][0] == pytest.approx(2.16, abs=0.02)


def simulate_answers(rng, image_count, accuracy, condition="baseline", subset="random"):
    """Return six answers per image, which are all correct or all incorrect."""
    present = np.tile([True, False], 3 * image_count)
    says_yes = present == np.repeat(rng.random(image_count) < accuracy, 6)
    return pd.DataFrame(
        {
            "condition": condition,
            "subset": subset,
            "image_id": np.repeat(np.arange(image_count), 6),
            "question": "Is there a dog?",
            "present": present,
            "answer": np.where(says_yes, "Yes", "No"),
            "margin": 2.0 * says_yes - 1,
        }
    )


def test_pope_intervals_count_images_rather_than_questions():
    answers = simulate_answers(np.random.default_rng(0), 50, 0.8)
    table = interp.PopeResult(pd.concat([answers, answers.assign(subset="popular")]), {}).table
    expected = stats.binomtest(round(table["accuracy"][0] / 2), 50).proportion_ci()
    assert table["subset"].tolist() == ["random", "popular", "mean"]
    for name in ("accuracy", "precision", "recall", "f1", "auroc"):
        actual = table[[f"{name}_low", f"{name}_high"]].to_numpy() / 100
        np.testing.assert_allclose(actual, [expected] * 3)


def test_pope_changes_are_paired_by_image():
    baseline = simulate_answers(np.random.default_rng(0), 100, 0.5)
    improved = baseline.assign(condition="improved")
    is_corrected = improved["image_id"] < 16
    improved.loc[is_corrected, "answer"] = np.where(improved["present"][is_corrected], "Yes", "No")
    table = interp.PopeResult(pd.concat([baseline, improved[::-1]]), {}).table
    assert table["accuracy_low"][1] < table["accuracy"][0]
    assert 0 < table["accuracy_change_low"][1] < table["accuracy_change"][1]


def test_pope_table_has_the_reference_point_estimates():
    rng = np.random.default_rng(0)
    answers = simulate_answers(rng, 30, 0.7)
    answers["margin"] += rng.integers(-2, 3, len(answers))
    answers.loc[:4, "answer"] = ""
    expected = interp.pope(answers["present"].tolist(), answers["answer"].tolist())
    expected["auroc"] = 100 * roc_auc_score(answers["present"], answers["margin"])
    row = interp.PopeResult(answers, {}).table.iloc[0]
    assert row[list(expected)].to_dict() == pytest.approx(expected)
