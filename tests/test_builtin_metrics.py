"""The values of the built-in metrics, on given texts."""

import dataclasses
import itertools
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import interp
from interp.experiments.result import Caption
from interp.metrics.answers import normalize_answer


def score_text(metric, text, **metadata):
    return metric(Caption(text, [], True), interp.Example(metadata=metadata))


def build_result(examples, metrics, **texts):
    generations = {name: [Caption(x, [], True) for x in row] for name, row in texts.items()}
    return interp.Result(examples, generations).compute_metrics(metrics)


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("Two.", 2, 100),
        ("2", 2.0, 100),
        ("**The red T-shirt**", "red t shirt", 100),
        ("<think>Is it 3? No.</think>\n\n4", "4", 100),
        ("Is it 3? No.</think>4", "4", 100),
        ("<think>4", "4", 0),
        ("1,000", "1000", 100),
        ("don\u2019t", "dont", 100),
        ("cat", ["dog", "cat"], 100),
        ("A.", "A", 100),
        ("", "A", 0),
        ("-3", "3", 0),
        ("2.5", "25", 0),
        ("+", "-", 0),
        ("C++", "C", 0),
        ("There are 2.", "2", 0),
    ],
)
def test_exact_match(text, answer, expected):
    assert score_text(interp.ExactMatch(), text, answer=answer) == expected


def test_exact_match_without_normalization_is_case_sensitive():
    metric = interp.ExactMatch("gold", normalize=False)
    assert [score_text(metric, text, gold="Cat") for text in (" Cat\n", "cat")] == [100, 0]


@given(st.text("bcd 12", min_size=1).filter(str.strip), st.sampled_from(".!,"))
def test_normalization_ignores_case_articles_and_final_punctuation(answer, mark):
    assert normalize_answer(f" The {answer.upper()}{mark}\n") == normalize_answer(answer)


def test_vqa_accuracy_has_the_official_values():
    answer_lists = ([{"answer": "2"}] * count + ["3"] * (10 - count) for count in range(6))
    scores = [score_text(interp.VQAAccuracy(), "Two", answers=x) for x in answer_lists]
    assert scores == pytest.approx([0, 30, 60, 90, 100, 100])


def test_vqa_accuracy_rejects_a_single_answer():
    with pytest.raises(ValueError, match="use ExactMatch"):
        score_text(interp.VQAAccuracy(), "2", answers="2")


def test_chair_with_a_custom_vocabulary_round_trips(tmp_path):
    vocabulary = {
        "Lung": [],
        "rib": ["costal bone"],
        "chest tube": ["chest drain tube"],
        "tooth": [],
    }
    examples = [interp.Example("a.png", "Findings?", {"objects": {"lung", "Chest_Tube"}})]
    text = "Both lungs, a chest drain tube and a dog.\nCostal bones, teeth."
    result = build_result(examples, interp.ChairMetric(vocabulary=vocabulary), baseline=[text])
    loaded = interp.load_result(result.save(tmp_path / "result.json"))
    assert loaded.table.loc[0, ["chair_s", "chair_i", "recall"]].tolist() == [100, 50, 100]
    assert loaded.captions["hallucinated"][0] == ["rib", "tooth"]
    assert loaded.breaks["chair_i"].tolist() == [0, 0, 100]


def test_chair_under_another_name_has_prefixed_columns(images):
    metrics = {"pets": interp.ChairMetric(vocabulary=["cat", "dog"])}
    result = build_result(images[3:4], metrics, baseline=["A cat, a bus and a car."])
    assert result.table.loc[0, ["pets_chair_s", "pets_recall", "chair_s"]].tolist() == [0, 100, 100]
    assert result.get_best("pets")["condition"] == "baseline"


def test_object_outside_the_vocabulary_is_named():
    examples = [interp.Example(metadata={"objects": x}) for x in (["dog"], ["tree"])]
    with pytest.raises(ValueError, match=r"example 1 .*'tree'"):
        build_result(examples, interp.ChairMetric(), baseline=["", ""])


def test_term_under_two_classes_is_rejected():
    with pytest.raises(ValueError, match="'bat' under both"):
        interp.ChairMetric(vocabulary={"animal": ["bat"], "club": ["Bat"]})


@pytest.fixture
def amber_directory(tmp_path):
    annotations = [
        {"type": "generative", "truth": ["sky", "ship", "ship", "road"], "hallu": ["sun", "tree"]},
        *({"type": "discriminative-hallucination", "truth": "no"} for _ in range(3)),
        {"type": "relation", "truth": "yes"},
    ]
    files = {
        "annotations.json": [{"id": id_, **x} for id_, x in enumerate(annotations)],
        "query_all.json": [{"id": id_, "image": "AMBER_1.jpg", "query": "?"} for id_ in range(5)],
        "relation.json": {
            "ship": ["boat"],
            "tree": ["bush"],
            "road": [],
            "sky": [],
            "sun": [],
            "line": [],
        },
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "safe_words.txt").write_text("line\r\n")
    return tmp_path


def test_amber_generative_scores_round_trip(amber_directory):
    examples, metric = interp.load_amber(amber_directory, "images")
    result = build_result(examples, metric, baseline=["Sun. Boats, boats, a ship, a line, a bush."])
    loaded = interp.load_result(result.save(amber_directory / "result.json"))
    columns = ["amber_hal", "amber_chair", "amber_cover", "amber_cog"]
    assert loaded.table.loc[0, columns].tolist() == [100, 25, 25, 50]


def test_amber_discriminative_has_no_as_the_positive_class(amber_directory):
    examples, metric = interp.load_amber(amber_directory, "images", "discriminative")
    row = build_result(examples, metric, baseline=["No.", "Yes", "Yes", "Maybe"]).table.iloc[0]
    assert row[["accuracy", "precision", "recall", "f1"]].tolist() == pytest.approx(
        [25, 100, 100 / 3, 50]
    )


@pytest.mark.parametrize(
    ("task", "count"),
    [("generative", 1004), ("discriminative", 14216), ("existence", 4924), ("relation", 1664)],
)
def test_amber_tasks_have_the_published_sizes(data, task, count):
    assert len(interp.load_amber(data / "amber", "images", task)[0]) == count


def test_amber_caption_of_the_true_objects_has_no_hallucination(data):
    examples, metric = interp.load_amber(data / "amber", "images")
    texts = [", ".join(example.metadata["truth"]) for example in examples]
    assert build_result(examples, metric, baseline=texts).table["amber_hal"][0] == 0


def test_replacing_pope_labels_matches_by_subset_and_id():
    answers = pd.DataFrame(
        {"condition": "baseline", "subset": subset, "question_id": id_, "image_id": 7}
        | {"question": f"{id_}?", "present": True, "answer": "No", "margin": -1.0}
        for subset, id_ in itertools.product(["random", "popular"], range(3))
    )
    result = interp.PopeResult(answers, {})
    questions = [interp.PopeQuestion(2, 7, "2?", False), interp.PopeQuestion(0, 7, "0?", True)]
    table = result.replace_labels({"popular": questions}).table
    assert table[["subset", "n", "accuracy"]].to_numpy().tolist() == [["popular", 2, 50]]
    with pytest.raises(ValueError, match="Question 2 of 'popular'"):
        result.replace_labels({"popular": [dataclasses.replace(questions[0], image_id=8)]})


def test_pope_result_selects_the_best_condition_of_a_subset():
    answers = pd.DataFrame(
        {"condition": condition, "subset": subset, "image_id": id_, "question": "A dog?"}
        | {"present": True, "answer": "Yes" if condition == subset else "No", "margin": 0.0}
        for condition, subset, id_ in itertools.product(["baseline", "a", "b"], "ab", range(20))
    )
    result = interp.PopeResult(answers, {})
    assert [result.get_best(subset=name)["condition"] for name in "ab"] == ["a", "b"]
    assert result.plot().axes[0].lines[1].get_xdata().tolist() == [50, 50]


@dataclasses.dataclass(frozen=True)
class WriteTokens(interp.LogitEdit):
    token_ids: tuple[int, ...]

    def apply(self, logits, histories, vocabulary):
        logits = logits.clone()
        for row, history in zip(logits, histories, strict=True):
            row[self.token_ids[min(len(history), len(self.token_ids) - 1)]] += 1e4
        return logits


def test_ask_pope_reads_the_answer_and_the_margin_after_a_think_block(smolvlm, images):
    reasoning = smolvlm.backbone.encode_answer("<think>Maybe. Yes.</think>")
    answer = map(smolvlm.vocabulary.get_token_id, [" no", "."])
    conditions = {
        "closed": WriteTokens((*reasoning, *answer)),
        "open": WriteTokens(tuple(reasoning[:-3])),
    }
    questions = {"all": [interp.PopeQuestion(0, images[0].image_id, "A dog?", False)]}
    answers = interp.ask_pope(smolvlm, images, conditions, questions, max_new_tokens=32).answers
    logits = smolvlm(images[0], "A dog?", continuation=reasoning)[0, -1]
    yes_logit, no_logit = (logits[ids].logsumexp(0) for ids in smolvlm.vocabulary.yes_and_no_ids)
    assert answers["answer"].str[:3][1:].tolist() == ["no.", ""]
    assert answers["margin"][1] == pytest.approx(float(yes_logit - no_logit), abs=1e-4)
    assert pd.isna(answers["margin"][2])


def test_mention_rate_counts_synonyms_and_skips_images_that_have_the_class(images):
    examples = [interp.Example(image, "Describe it.") for image in images]  # Image 3 is a cat.
    texts = ["Two kittens.", "A dog.", "A catalog.", "A cat.", "A rocket."]
    result = build_result(examples, interp.MentionRate("Cat"), baseline=texts)
    assert result.table["mention_rate"].tolist() == [25]


def test_mention_rate_rejects_an_unknown_class():
    with pytest.raises(ValueError, match="'rocket' is not one of COCO's"):
        interp.MentionRate("rocket")
