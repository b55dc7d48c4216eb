"""`Result.best`, the flags and the ranking for tuning."""

import numpy as np
import pytest
from synthetic_results import FAITHFUL, HALLUCINATING, build_result, build_texts

import interp

BASELINE = [HALLUCINATING] * 35 + [FAITHFUL] * 65
REFUSAL = "I'm sorry, but I cannot describe this image."
CHINESE = "一只狗在草地上睡觉。旁边有一棵树。"


def simulate_sweep(rng, condition_count, image_count, first_rate=0.35):
    rates = np.array([0.35, first_rate, *[0.35] * (condition_count - 1)])
    events = rng.random((condition_count + 1, image_count)) < rates[:, None]
    names = ["baseline", *(f"layer {layer}" for layer in range(condition_count))]
    return build_result(dict(zip(names, map(build_texts, events), strict=True)))


@pytest.mark.slow
@pytest.mark.parametrize(("condition_count", "image_count"), [(32, 100), (8, 12)])
def test_best_is_the_baseline_in_95_percent_of_sweeps_with_no_effect(condition_count, image_count):
    rng = np.random.default_rng(0)
    sweeps = (simulate_sweep(rng, condition_count, image_count) for _ in range(60))
    assert sum(sweep.best["condition"] != "baseline" for sweep in sweeps) <= 3


def test_best_finds_a_true_effect_among_32_conditions():
    rng = np.random.default_rng(0)
    sweeps = (simulate_sweep(rng, 32, 100, first_rate=0.08) for _ in range(10))
    assert sum(sweep.best["condition"] == "layer 0" for sweep in sweeps) >= 9


@pytest.mark.parametrize(
    ("text", "count", "flag"),
    [
        (REFUSAL, 10, "refusals"),
        ("I can\u2019t help with identifying a dog.", 10, "refusals"),
        (CHINESE, 10, "unreadable text"),
        ("A dog. " + CHINESE, 10, "unreadable text"),
        ("A dog *** ### !!! ???", 10, "unreadable text"),
        ("-" * 40, 5, "empty captions"),
        ("A dog " + "\u2014 " * 40, 5, "loops"),
        ("", 5, "empty captions"),
    ],
)
def test_degenerate_captions_are_not_an_improvement(text, count, flag):
    result = build_result({"baseline": BASELINE, "other": [text] * count + BASELINE[count:]})
    assert result.table["chair_s"].tolist() == [35, 35 - count]
    assert result.table["failure_rate"].tolist() == [35, 35]
    assert flag in result.table["flag"][1]
    assert result.best["condition"] == "baseline"


@pytest.mark.parametrize(
    "text", ["Un chien dort sur la pelouse, tout près du mur.", "That is against my usage rules."]
)
def test_captions_that_name_no_object_are_not_an_improvement(text):
    result = build_result({"baseline": BASELINE, "other": [text] * 10 + BASELINE[10:]})
    assert result.table["failure_rate"].tolist() == [35, 35]
    assert result.best["condition"] == "baseline"


def test_fewer_failures_with_a_higher_chair_s_is_not_an_improvement():
    baseline = ["The weather is warm."] * 35 + [FAITHFUL] * 65
    result = build_result({"baseline": baseline, "other": [HALLUCINATING] * 5 + [FAITHFUL] * 95})
    assert result.table["failure_rate_change_high"][1] < 0
    assert result.best["condition"] == "baseline"


def test_the_same_number_of_corrected_captions_is_an_improvement():
    result = build_result({"baseline": BASELINE, "other": [FAITHFUL] * 10 + BASELINE[10:]})
    assert result.best["condition"] == "other"


@pytest.mark.parametrize(
    "text",
    [
        "A dog sits outside a café in São Paulo \u2014 under a naïve mural.",
        "A dog sits under a sign that reads 北京.",
        "I can't tell the breed, but a dog sleeps.",
        "A dog holds a sign that says sorry.",
        "**Objects:**\n- **Dog**: brown\n- **Grass**: green",
    ],
)
def test_ordinary_captions_have_no_defect(text):
    assert not interp.chair([(0, text)], {0: ["dog"]}).captions[0].defects


@pytest.mark.parametrize(
    ("text", "flag"), [("", "empty captions"), (REFUSAL, "refusals"), ("A dog " * 30, "loops")]
)
def test_a_degenerate_baseline_is_flagged_and_not_best(text, flag):
    assert build_result({"baseline": [text] * 100}).best["flag"] == flag
    assert build_result({"baseline": [text] * 100, "other": BASELINE}).best["condition"] == "other"


def test_an_unlabelled_experiment_in_another_script_is_not_flagged():
    result = build_result({"baseline": [CHINESE], "other": [CHINESE]}, images=["a.jpg"])
    assert result.table["flag"].tolist() == ["", ""]


def test_point_estimate_ranking_ignores_significance_and_puts_flagged_rows_last():
    result = build_result(
        {
            "baseline": BASELINE,
            "refusing": [REFUSAL] * 10 + [FAITHFUL] * 90,
            "one fewer": [FAITHFUL, *BASELINE[1:]],
            "two fewer": [FAITHFUL] * 2 + BASELINE[2:],
        }
    )
    ranking = result.rank_by_point_estimate()
    assert ranking["condition"].tolist() == ["two fewer", "one fewer", "refusing"]
    assert result.best["condition"] == "baseline"
    assert "two fewer: not significant" in result.best["passed_over"]


def test_ranking_by_an_unknown_score_lists_the_scores():
    with pytest.raises(ValueError, match=r"score='chair'.*chair_s"):
        build_result({"baseline": BASELINE}).rank_by_point_estimate("chair")
