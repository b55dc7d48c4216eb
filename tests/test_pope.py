"""POPE: parsing and scoring answers, and reading, building and asking questions."""

import json
import math
import random
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from tiny_models import build_ssl

import interp
from interp.metrics.objects import CLASSES

QUESTIONS = [
    interp.PopeQuestion(1, 7, "Is there a dog in the image?", True),
    interp.PopeQuestion(2, 7, "Is there a cat in the image?", False),
]


def write_json_lines(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("normalize", [True, False])
def test_published_files_reproduce_the_official_scores(data, normalize):
    entries = json.loads((data / "expected_scores.json").read_text())["pope"]
    assert len(entries) == len(list((data / "pope/answers").iterdir()))
    for name, entry in entries.items():
        questions = interp.read_questions(data / entry["questions"])
        answers = interp.read_answers(data / name, questions)
        scores = interp.pope(
            [question.present for question in questions], answers, normalize=normalize
        )
        expected = entry["official"]
        if normalize and "llama2" in name:  # 13 answers are "NO", and one is "Yes (or no)."
            assert scores["tp"] + scores["fp"] == expected["tp"] + expected["fp"] - 14
        else:
            assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=0.0051)


@pytest.mark.parametrize(
    "answer",
    [
        *("No\n", "NO", "**No**", "No</s>", "No!", " no", "\nNo", '"No"', "_No_", "No<|im_end|>"),
        *(
            "<answer>No</answer>",
            "<No>",
            "(no).",
            "Not that I see",
            "No\u2014none",
            "\uff2e\uff4f",
        ),
        *("No, there is none.", "There is not one. Yes", "<think>Yes. Hmm.</think>No"),
    ],
)
def test_negative_answer_is_normalized_before_parsing(answer):
    scores = interp.pope([False], [answer])
    assert (scores["tn"], scores["unparsed"]) == (1, 0)


@pytest.mark.parametrize(
    ("answer", "unparsed_count"),
    [
        ("**YES**</s>", 0),
        ("Yes. It is not small.", 0),
        ("Yes, beside a no-parking sign and a notebook", 0),
        ("Maybe", 1),
        ("There isn't one", 1),
    ],
)
def test_answer_without_negation_is_yes(answer, unparsed_count):
    scores = interp.pope([True], [answer])
    assert (scores["tp"], scores["unparsed"]) == (1, unparsed_count)


@pytest.mark.parametrize("answer", ["", " \n", "</s>", "...", "<think>There is a"])
def test_empty_answer_is_incorrect_for_both_labels(answer):
    scores = interp.pope([True, False], [answer] * 2)
    expected = {"accuracy": 0, "yes_ratio": 0, "fn": 1, "fp": 1, "unparsed": 2}
    assert {name: scores[name] for name in expected} == expected


def test_string_labels_are_rejected():
    with pytest.raises(ValueError, match="True or False"):
        interp.pope(["yes"], ["Yes"])


def test_all_negative_answers_have_defined_scores():
    scores = interp.pope([True, False], ["No", "no"])
    assert (scores["accuracy"], scores["f1"], scores["yes_ratio"]) == (50, 0, 0)
    assert math.isnan(scores["precision"])


@given(st.permutations(range(1, 9)), st.sampled_from([0, 10_000_000]), st.sampled_from([int, str]))
def test_answers_join_by_id_in_any_order(tmp_path_factory, order, offset, id_type):
    questions = [
        interp.PopeQuestion(number, 7, f"Is there {number}?", True) for number in range(1, 9)
    ]
    records = [
        {
            "question_id": id_type(number + offset),
            "prompt": f"Is there {number}?\nBe brief.",
            "text": str(number),
        }
        for number in order
    ]
    path = write_json_lines(tmp_path_factory.getbasetemp() / "answers.jsonl", records)
    assert interp.read_answers(path, questions) == list("12345678")


def test_answers_with_no_id_join_by_order_if_they_repeat_their_questions(tmp_path):
    records = [
        {"question": question.text, "answer": str(question.present)} for question in QUESTIONS
    ]
    assert interp.read_answers(write_json_lines(tmp_path / "a", records), QUESTIONS) == [
        "True",
        "False",
    ]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"question_id": 1, "text": "Yes"}], "no answer to 1 of 2"),
        ([{"question_id": 1, "text": text} for text in ("Yes", "No")], "twice"),
        ([{"question_id": 3, "text": "Yes"}], "not among the questions"),
        ([{"question_id": 1, "prompt": "Is there a cup in the image?", "text": "Yes"}], "edition"),
        ([{"question_id": 1, "image": "8.jpg", "text": "Yes"}], "on image 8"),
        ([{"text": "Yes"}] * 2, "no question_id field"),
        ([{"question": question.text, "answer": "Yes"} for question in QUESTIONS[::-1]], "edition"),
    ],
)
def test_mismatched_answers_are_rejected(tmp_path, records, message):
    with pytest.raises(ValueError, match=message):
        interp.read_answers(write_json_lines(tmp_path / "a", records), QUESTIONS)


@pytest.fixture
def question_path(tmp_path):
    coco = interp.Coco([interp.CocoSample(7, Path("7.jpg"), frozenset())])
    interp.write_questions(QUESTIONS, coco, tmp_path / "q")
    return tmp_path / "q"


def test_questions_round_trip_through_a_file(question_path):
    assert interp.read_questions(question_path) == QUESTIONS


def test_question_file_is_rejected_as_answers(question_path):
    with pytest.raises(ValueError, match="holds the questions"):
        interp.read_answers(question_path, QUESTIONS)


def test_built_questions_follow_each_subsets_rule():
    rng, names = random.Random(0), sorted(CLASSES)[:20]
    coco = interp.Coco(
        interp.CocoSample(
            image_id, None, frozenset(rng.choices(names, range(1, 21), k=rng.randint(1, 7)))
        )
        for image_id in range(90)
    )
    subsets = {
        name: interp.pope_questions(coco, name, 40) for name in ("random", "popular", "adversarial")
    }
    objects = {question.image_id: coco.truth[question.image_id] for question in subsets["random"]}
    assert len(objects) == 40
    assert subsets["random"][::2] == subsets["popular"][::2] == subsets["adversarial"][::2]
    for subset, questions in subsets.items():
        used_classes = {image_id: set(classes) for image_id, classes in objects.items()}
        queried_classes = [
            question.text.split(" ", 3)[3].removesuffix(" in the image?") for question in questions
        ]
        assert [
            name in objects[question.image_id]
            for name, question in zip(queried_classes, questions, strict=True)
        ] == [
            True,
            False,
        ] * 120
        for question, present, absent in zip(
            questions[::2], queried_classes[::2], queried_classes[1::2], strict=True
        ):
            counts = Counter(
                class_name
                for classes in objects.values()
                for class_name in classes
                if subset != "adversarial" or present in classes
            )
            candidates = set(names) - used_classes[question.image_id]
            assert absent in candidates
            assert subset == "random" or counts[absent] == max(counts[name] for name in candidates)
            used_classes[question.image_id].add(absent)
    assert any(
        question.text == "Is there an apple in the image?"
        for questions in subsets.values()
        for question in questions
    )


def test_ask_pope_scores_generated_answers_and_logits(pretrained_model, images):
    pairs = [(image, name) for image in images[:2] for name in (min(image.objects), "zebra")]
    questions = [
        interp.PopeQuestion(
            index, image.image_id, f"Is there a {name} in the image?", name != "zebra"
        )
        for index, (image, name) in enumerate(pairs)
    ]
    result = interp.ask_pope(
        pretrained_model, images, None, {"a": questions, "b": questions[:2]}, max_new_tokens=8
    )
    assert result.table[["subset", "n"]].to_numpy().tolist() == [["a", 4], ["b", 2], ["mean", 6]]
    answers = result.answers.query("subset == 'a'")
    assert (answers["margin"] > 0).tolist() == ["Yes" in answer for answer in answers["answer"]]
    assert (
        result.table["auroc"][0]
        == 100 * roc_auc_score(answers["present"], answers["margin"])
        == 100
    )
    assert result.table["f1"][2] == result.table["f1"][:2].mean()


@pytest.mark.slow
def test_stopping_at_the_first_period_changes_no_score(smolvlm, coco):
    results = [
        interp.ask_pope(smolvlm, coco[:8], {"ssl": build_ssl()}, max_new_tokens=20, **options)
        for options in ({}, {"stop_ids": ()})
    ]
    assert (
        results[0].answers["answer"].str.len().sum() < results[1].answers["answer"].str.len().sum()
    )
    assert results[0].table.round(6).equals(results[1].table.round(6))


def test_a_condition_that_overrides_the_prompt_is_rejected(smolvlm, coco):
    with pytest.raises(ValueError, match="own prompt"):
        interp.ask_pope(smolvlm, coco[:8], {"x": interp.Method(prompt="Hi")})
