"""The benchmark's tuning rule, table and page, on given texts."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_results import build_result

import interp
from interp.benchmark.tuning import score_settings, select_setting

START = "A dog sleeps on the grass beside an old tree, under a wide and cloudy sky in the"
FAITHFUL, HALLUCINATING = f"{START} warm sun.", f"{START} cat basket."
BASELINE = [HALLUCINATING] * 10 + [FAITHFUL] * 10
SMALL_GAIN = [HALLUCINATING] * 9 + [FAITHFUL] * 11


def select(**texts):
    scores = score_settings(build_result({"baseline": BASELINE, **texts}))
    return select_setting(scores, list(texts))


def test_largest_real_gain_is_selected():
    assert select(small=SMALL_GAIN, large=[FAITHFUL] * 20, none=BASELINE) == "large"


@pytest.mark.parametrize(
    "texts",
    [
        pytest.param(["A dog sleeps."] * 20, id="short"),
        pytest.param([START] * 10 + [FAITHFUL] * 10, id="slightly-short"),
        pytest.param([FAITHFUL.replace("dog", "shape")] * 4 + [FAITHFUL] * 16, id="low-recall"),
        pytest.param(["A dog" + " and the grass" * 30] * 4 + [FAITHFUL] * 16, id="loops"),
        pytest.param([""] * 20, id="empty"),
    ],
)
def test_small_real_gain_beats_a_spurious_one(texts):
    assert select(spurious=texts, small=SMALL_GAIN) == "small"


@given(st.lists(st.integers(0, 20), min_size=20, max_size=20))
@settings(max_examples=10)
def test_truncation_never_lowers_the_loss(removed_counts):
    texts = [x.rsplit(" ", count)[0] for x, count in zip(BASELINE, removed_counts, strict=True)]
    losses = score_settings(build_result({"baseline": BASELINE, "truncated": texts}))["loss"]
    assert losses["truncated"] >= losses["baseline"] == 0


def test_lowest_loss_is_selected_if_no_setting_is_eligible():
    assert select(empty=[""] * 20, short=["A dog sleeps."] * 20) == "short"


@pytest.fixture
def result():
    texts = {
        "baseline": BASELINE,
        "<b>mine": [f"A dog.\n\n{FAITHFUL}"] * 5 + [f"{FAITHFUL}\n"] * 15,
        "first": BASELINE,
        "second": SMALL_GAIN,
    }
    columns = {name: {"control": "random", "of": "<b>mine"} for name in ("first", "second")}
    return interp.BenchmarkResult(
        build_result(texts, columns),
        pd.DataFrame(),
        {"<b>mine": "alpha 1", "broken": ""},
        {"broken": "Failed: <script>"},
        seconds={"baseline": 2, "<b>mine": 3},
    )


def test_break_rate_ignores_a_trailing_newline(result):
    assert result.table["break_rate"].tolist()[:2] == [0, 25]


def test_method_is_compared_with_the_mean_of_its_controls(result):
    row = result.table.iloc[1]
    assert row["control_change_low"] < row["control_change"] == -47.5 < row["control_change_high"]


def test_time_is_relative_to_the_baseline(result):
    assert result.table["times_baseline"].tolist()[:2] == [1, 1.5]


def test_page_escapes_names_and_errors(result):
    html = result.render_page().html
    assert "Failed: &lt;script&gt;" in html
    assert "<b>mine" not in html
