"""CHAIR: finding object mentions, scoring captions, and agreement with published scores."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import interp
from interp.metrics.objects import CLASSES

REPEATED_SENTENCE = "A cup is on the table and it is white. "
FLUENT_SENTENCE = (
    "A tabby naps in the sun on a wide oak sill, while rain still drips off the eaves outside. "
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Two buses and a bus.", ["bus", "bus"]),
        ("A baby elephant beside a baby.", ["elephant", "person"]),
        ("The seat of the toilet", ["toilet"]),
        ("A man eats hot dogs near a dog and train tracks.", ["person", "hot dog", "dog"]),
        ("Three men hold wine glasses by the vases.", ["person", "wine glass", "vase"]),
        ("Knives, ponies, mice and the dog's ties", ["knife", "horse", "mouse", "dog", "tie"]),
        ("A cat-like hot, dog", ["dog"]),
    ],
)
def test_find_mentions_returns_the_expected_classes(text, expected):
    assert [mention.category for mention in interp.find_mentions(text)] == expected


def test_spans_decode_to_their_objects():
    text = "İİ: a HOT  dog by a teddy\nbear and a cup"  # İ grows when it is lower-cased.
    spans = [text[mention.start : mention.end] for mention in interp.find_mentions(text)]
    assert spans == ["HOT  dog", "teddy\nbear", "cup"]


@given(st.lists(st.tuples(st.sampled_from(sorted(CLASSES)), st.text("İß😀 \n.,(*", max_size=4))))
def test_every_class_is_found_whatever_surrounds_it(segments):
    text = "".join(f"{name.upper()} {noise}; " for name, noise in segments)
    mentions = interp.find_mentions(text)
    assert [mention.category for mention in mentions] == [name for name, _ in segments]
    assert all(
        mention.category.endswith(text[mention.start : mention.end].lower()) for mention in mentions
    )


def test_typography_does_not_change_length():
    texts = ["The café's dog.", "The cafe\u0301\u2019s dog."]
    assert [
        caption.length for caption in interp.chair(enumerate(texts), {0: [], 1: []}).captions
    ] == [5, 5]


def test_scores_are_pooled_over_the_corpus():
    captions = [(1, "A dog, a dog and a hot dog."), (2, "A cat."), (3, "")]
    scores = interp.chair(captions, {1: ["dog", "cup"], 2: ["cat"], 3: ["car"]}).scores
    expected = {
        "chair_s": 100 / 3,
        "chair_i": 25,
        "recall": 50,
        "length": 4,
        "words": 10 / 3,
        "empty_rate": 100 / 3,
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_a_score_with_an_empty_denominator_is_nan():
    scores = interp.chair([(1, "Fog.")], {1: []}).scores
    assert all(math.isnan(scores[name]) for name in ("chair_i", "recall", "chair_i_low"))


def test_a_caption_of_an_unknown_image_raises():
    with pytest.raises(ValueError, match="image 2"):
        interp.chair([(2, "Fog.")], {1: []})


def test_intervals_match_the_binomial_and_ignore_repeats_of_an_image():
    captions = [(image_id, "A cat." if image_id < 160 else "A dog.") for image_id in range(400)]
    truth = dict.fromkeys(range(400), ("dog",))
    half_width = 196 * np.sqrt(0.4 * 0.6 / 400)
    for repeats in (1, 4):
        scores = interp.chair(captions * repeats, truth).scores
        assert (scores["chair_s_low"], scores["chair_s_high"]) == pytest.approx(
            (40 - half_width, 40 + half_width), abs=0.5
        )


def test_changes_are_paired():
    truth = dict.fromkeys(range(100), ("dog",))
    baseline, condition = (
        interp.chair([(i, "cat" if i < n else "dog") for i in truth], truth) for n in (50, 42)
    )
    change = condition.change_from(baseline)
    assert condition.scores["chair_s_high"] > baseline.scores["chair_s"]
    assert (
        change["chair_s_change_low"]
        < change["chair_s_change"]
        == -8
        < change["chair_s_change_high"]
        < 0
    )


@pytest.mark.parametrize(
    ("text", "looping"),
    [
        (FLUENT_SENTENCE, False),
        (REPEATED_SENTENCE * 4, True),
        ("the " * 12, True),
        (FLUENT_SENTENCE + " white" * 8, True),
        (FLUENT_SENTENCE + " very" * 4 + " " + "-" * 9, False),
        ("ab" * 40, True),
        ("".join(f"{n}. A cup\n" for n in range(12)), True),
        (" ".join(f"word{n}" for n in range(200)) + FLUENT_SENTENCE * 3, True),
        ("Yes.", False),
    ],
)
def test_repetition_loops_are_detected(text, looping):
    assert interp.chair([(1, text)], {1: []}).captions[0].looping == looping


def test_published_llava_captions_score_as_expected(data):
    captions = interp.read_captions(data / "chair/opera/llava-1.5_greedy.jsonl")
    scores = interp.chair(
        captions, interp.load_truth(data / "chair/gt_objects_wordnet.json")
    ).scores
    assert [scores[name] for name in ("chair_s", "chair_i", "recall")] == pytest.approx(
        [45.0, 12.6, 80.2], abs=0.1
    )
    assert scores["loop_rate"] < 1


def test_published_synonyms_map_to_their_classes(data):
    lines = (data / "chair/synonyms.txt").read_text().splitlines()
    rows = [[term.strip() for term in line.split(",")] for line in lines]
    for row in rows:
        for term in row:
            assert {mention.category for mention in interp.find_mentions(term)} == {row[0]}


def test_truth_from_annotations_agrees_with_the_published_scorer(data, coco):
    published = json.loads((data / "chair/gt_objects_wordnet.json").read_text())
    with pytest.warns(UserWarning, match="163 of 694"):
        images = [
            image for image in interp.load_coco(data / "coco").split(300)[0] if image.references
        ]
    assert (
        np.mean([image.objects == set(published[str(image.image_id)]) for image in images]) > 0.93
    )


@pytest.mark.slow
def test_every_published_file_is_within_half_a_point_of_the_reference_scorers(data):
    expected = json.loads((data / "expected_scores.json").read_text())["chair"]
    assert len(expected) == len(list(data.glob("chair/*/*")))
    truths = {
        kind: interp.load_truth(data / f"chair/gt_objects_{kind}.json")
        for kind in ("wordnet", "pattern")
    }
    for name, entry in expected.items():
        kinds = [kind for kind in truths if kind in entry]
        estimates = interp.chair(interp.read_captions(data / name), truths[kinds[0]]).estimates
        for score in ("chair_s", "chair_i"):
            published = [entry[kind][score] for kind in kinds]
            assert min(published) - 0.5 <= estimates[score] <= max(published) + 0.5, name


def test_llavas_captions_hallucinate_more_after_the_break(data):
    captions = interp.read_captions(data / "chair/opera/llava-1.5_greedy.jsonl")
    segments = interp.chair(
        captions, interp.load_truth(data / "chair/gt_objects_wordnet.json")
    ).split_at_line_break()
    assert [len(segment.captions) for segment in segments.values()] == [500, 331, 331]
    assert [segments[name].scores["chair_s"] for name in ("before", "after")] == pytest.approx(
        [20.5, 53.2], abs=0.7
    )
