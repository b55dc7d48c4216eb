"""The study's tables, from given captions."""

import pandas as pd
import pytest
from study_tables import (
    build_break_table,
    build_mention_subset_table,
    build_position_table,
    format_markdown,
)
from synthetic_results import build_result


def score_texts(texts):
    return build_result({"baseline": texts}).chair["baseline"]


@pytest.mark.parametrize("text", ["A dog and a cat.", "Fog.", ""])
def test_captions_without_a_line_break_give_empty_segments(text):
    assert build_break_table(score_texts([text] * 3))["n"].tolist() == [0, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ["A dog and a cat.", "Fog.\nRain.", ""])
def test_an_undefined_risk_difference_is_omitted(text):
    table = pd.DataFrame(build_position_table(score_texts([text] * 3)))
    assert "matched" not in format_markdown(table)


def test_the_risk_difference_compares_mentions_after_and_before_the_break():
    rows = build_position_table(score_texts(["A dog.\nA cat.", "A dog.\nA dog."] * 5))
    assert rows[-1]["After"].startswith("+50.0 (")


def test_the_break_table_scores_each_segment():
    table = build_break_table(score_texts(["A dog.\nA cat.", "A dog.\nA dog.", "A cat."]))
    assert table[["n", "chair_s"]].to_numpy().tolist() == [[2, 0], [2, 50]]


def test_negated_and_ambiguous_mentions_are_not_unambiguous_hallucinations():
    texts = ["A dog in an orange hat.", "A dog. No cat is here.", "A dog and a cat.", "A dog."]
    result = build_result({"baseline": texts, "edit": ["A dog."] * 4})
    rows = [x for x in build_mention_subset_table(result, "edit") if x["Score"] == "chair_s"]
    assert {x["Mentions"]: x["Baseline"] for x in rows} == {"all": 75, "unambiguous": 25}
