"""Intervals, flags and `get_best` for custom metrics, on given values and by seeded simulation."""

import math

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats
from synthetic_results import build_scored_result, read_value

import interp
from interp.experiments.result import Caption
from interp.metrics.base import Score
from interp.metrics.evaluation import Evaluation

CAPTION = "A dog sleeps on the green grass beside a tall tree, and a red ball lies next to it."
MIN_SIMULATED_COVERAGE = 0.93  # About two standard errors of 400 trials below 0.95.


def summarize_values(values, image_ids):
    fractions = np.stack([values, np.ones_like(values)], axis=-1)[:, :, None]
    return Evaluation({"score": Score("", "")}, fractions, image_ids).rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distribution", "image_count", "repeat_count", "skip_rate"),
    [
        (stats.bernoulli(0.05), 20, 1, 0),
        (stats.bernoulli(0.6), 15, 6, 0),
        (stats.norm(-3), 40, 1, 0.8),
        (stats.poisson(0.3), 20, 3, 0.2),
        (stats.lognorm(1), 20, 1, 0),
        (stats.lognorm(1.5), 100, 1, 0),
    ],
)
def test_intervals_cover_the_mean_and_the_change(
    distribution, image_count, repeat_count, skip_rate
):
    rng, image_ids = np.random.default_rng(0), np.arange(image_count).repeat(repeat_count)
    samples = distribution.rvs((400, image_count), random_state=rng)[:, image_ids]
    samples = np.where(rng.random(samples.shape) < skip_rate, np.nan, samples)
    table = pd.DataFrame(summarize_values(np.stack([0 * x, x]), image_ids)[1] for x in samples)
    for name in ("score", "score_change"):
        is_missed = (table[f"{name}_low"] > distribution.mean()) | (
            table[f"{name}_high"] < distribution.mean()
        )
        assert 1 - is_missed.mean() >= MIN_SIMULATED_COVERAGE


@pytest.mark.slow
@pytest.mark.parametrize("distribution", [stats.bernoulli(0.5), stats.lognorm(1)])
def test_no_effect_on_clustered_examples_has_a_winner_in_at_most_5_percent(distribution):
    rng, images = np.random.default_rng(0), [f"{index // 3}.jpg" for index in range(60)]
    winner_count = 0
    for values in distribution.rvs((60, 9, 20), random_state=rng).repeat(3, axis=2):
        result = build_scored_result(
            dict(zip(["baseline", *"abcdefgh"], values, strict=True)), images=images
        )
        winner_count += result.get_best("score")["condition"] != "baseline"
    assert winner_count <= 3


def test_direction_decides_the_best_condition():
    values = {"baseline": [0, 1] * 20, "high": [1] * 40, "low": [0] * 40}
    result = build_scored_result(values)
    assert (
        result.best["condition"] == result.rank_by_point_estimate().iloc[0]["condition"] == "high"
    )
    assert result.get_best("score", higher_is_better=False)["condition"] == "low"
    assert build_scored_result(values, higher_is_better=False).best["condition"] == "low"


def test_control_is_not_best():
    values = {"baseline": [0] * 20, "a": [0, 1] * 10, "a, random": [1] * 20}
    best = build_scored_result(values, columns={"a, random": {"control": "random", "of": "a"}}).best
    assert (best["condition"], best["passed_over"]) == ("a", "a, random: control")


def test_change_is_paired_over_the_examples_that_both_conditions_score():
    table = build_scored_result(
        {"baseline": [math.nan, 2, 4, 100], "other": [50, 3, 5, math.nan]}
    ).table
    assert table["score"].tolist() == pytest.approx([106 / 3, 58 / 3])
    assert (table["score_change"][1], table["score_n"].tolist()) == (1, [3, 3])


def test_metric_that_skips_every_example_has_no_value_and_no_winner():
    result = build_scored_result({"baseline": [math.nan] * 3, "other": [math.nan] * 3})
    assert result.table[["score", "score_low"]].isna().all(axis=None)
    assert result.best["condition"] == "baseline"


def test_gain_from_skipping_wrong_answers_is_flagged():
    baseline = [0, 1] * 50
    skipping = [1] * 50 + [math.nan] * 50
    result = build_scored_result(
        {"baseline": baseline, "skipping": skipping, "b": [1] * 99 + [math.nan]}
    )
    assert result.table["flag"].tolist() == ["", "skips examples", ""]


@pytest.mark.parametrize("text", ["3 " * 20, "unanswerable", "三", "<"])
def test_guards_on_captions_do_not_apply_to_short_answers(text):
    result = build_scored_result({"baseline": [0] * 20, "other": [1] * 20}, {"other": [text] * 20})
    assert result.best["condition"] == "other"


def test_gain_from_blank_short_answers_is_flagged():
    result = build_scored_result({"baseline": [0] * 20, "other": [1] * 20}, {"other": [""] * 20})
    assert result.best["passed_over"] == "other: empty captions"


@pytest.mark.parametrize(
    ("text", "flag"), [("A dog " * 20, "loops"), ("", "empty captions"), ("A dog.", "only shorter")]
)
def test_guards_on_captions_apply_to_a_custom_metric(text, flag):
    values = {"baseline": [2] * 20, "other": [1] * 20}
    texts = {"baseline": [CAPTION] * 20, "other": [text] * 20}
    best = build_scored_result(values, texts, higher_is_better=False).best
    assert best["condition"] == "baseline"
    assert flag in best["passed_over"]
    unguarded = build_scored_result(values, texts, higher_is_better=False, guard_text=False)
    assert unguarded.best["condition"] == "other"


def test_examples_with_equal_pixels_are_one_cluster():
    images = [Image.new("RGB", (2, 2), (index % 4, 0, 0)) for index in range(40)]
    table = build_scored_result({"baseline": [1, 1, 1, 0] * 10}, images=images).table
    expected = build_scored_result({"baseline": [1, 1, 1, 0]}).table
    assert table["score_low"][0] == pytest.approx(expected["score_low"][0])


def test_recall_loss_on_one_of_five_images_is_not_flagged():
    images = [interp.CocoSample(id_, None, frozenset({"dog"})) for id_ in range(5)]
    texts = {
        "baseline": ["A dog."] * 5,
        "one": ["A dog."] * 4 + ["A tree."],
        "all": ["A tree."] * 5,
    }
    generations = {name: [Caption(x, [], True) for x in row] for name, row in texts.items()}
    assert interp.Result(images, generations).table["flag"].tolist() == ["", "", "loses recall"]


@pytest.mark.parametrize(("value", "message"), [(None, "None"), (math.inf, "inf"), (2, "bounds")])
def test_invalid_value_is_an_error(value, message):
    with pytest.raises(interp.MetricError, match=f"example 1 .*'baseline'.*{message}"):
        build_scored_result({"baseline": [0, value]}, bounds=(0, 1))


def test_values_direction_and_clusters_survive_saving(tmp_path):
    images = [Image.new("RGB", (2, 2), (index // 2, 0, 0)) for index in range(6)]
    examples = [
        interp.Example(x, "Why?", {"image": x, "file": "/home/alice/1.jpg"}) for x in images
    ]
    values = {"baseline": [1.5, math.nan, 3, 4, 5, 6], "other": [0] * 6}
    result = build_scored_result(values, images=examples, higher_is_better=False)
    loaded = interp.load_result(result.save(tmp_path / "result.json"))
    pd.testing.assert_frame_equal(loaded.table, result.table)
    assert loaded.score_table.scores == result.score_table.scores
    assert loaded.examples[0].metadata == {"image": None, "file": "1.jpg"}


def test_subset_keeps_the_metric_values():
    result = build_scored_result({"baseline": [1, 2, 6]}, images=["a.jpg", "b.jpg", "a.jpg"])
    assert result.on(["a.jpg"]).table["score"][0] == 3.5
    assert result.on(result.examples[1:]).table["score"][0] == 4


def test_metric_replaces_the_text_statistic_of_its_name():
    result = build_scored_result({"baseline": [7]}).compute_metrics({"length": read_value})
    assert result.table["length"].tolist() == [7]
