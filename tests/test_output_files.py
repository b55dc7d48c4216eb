"""The readers, on the schemas that other evaluation tools write."""

import csv
import json
import warnings

import openpyxl
import pytest

import interp
from interp.cli.main import main
from interp.data.captions import write_captions

IMAGE = "COCO_val2014_000000000007"
OBJECTS = {
    "adversarial": ["kite", "bench", "horse", "cow"],
    "random": ["kite", "sofa", "horse", "clock"],
    "popular": ["kite", "car", "horse", "chair"],
}
QUESTIONS = {
    subset: [
        interp.PopeQuestion(index, 7, f"Is there a {name} in the image?", index % 2 == 1)
        for index, name in enumerate(names, 1)
    ]
    for subset, names in OBJECTS.items()
}
ANSWERS = {
    "adversarial": ["Yes", "Yes", "No", "Yes"],
    "random": ["Yes", "No", "No", "No"],
    "popular": ["Yes", "Yes", "No", "No"],
}
F1_SCORES = {"adversarial": 40, "random": 200 / 3, "popular": 50, "mean": 470 / 9}
CAPTIONS = [(7, "A horse under a kite."), (8, "A cat.")]


def get_label(question):
    return "yes" if question.present else "no"


def build_hub_row(question, subset):
    identifiers = {"question_id": str(question.question_id), "image_source": IMAGE}
    return {
        **identifiers,
        "question": question.text,
        "answer": get_label(question),
        "category": subset,
    }


# Each takes a question, the model's answer, the subset's name and the subset's index.
SCHEMAS = {
    "llava": lambda question, answer, subset, index: {
        "question_id": question.question_id + 10_000_000 * index,
        "prompt": f"{question.text}\nAnswer briefly.",
        "text": answer,
        "metadata": {},
    },
    "lmms_eval": lambda question, answer, subset, index: {
        "doc_id": 4 * index + question.question_id,
        "doc": build_hub_row(question, subset),
        "target": get_label(question),
        "resps": [[answer]],
        "filtered_resps": [answer],
    },
    "lmms_eval_without_doc": lambda question, answer, subset, index: {
        "doc_id": 4 * index + question.question_id,
        "target": get_label(question),
        "filtered_resps": answer,
        "pope_accuracy": {"question_id": str(question.question_id), "prediction": answer.lower()},
        "input": f"{question.text}\nAnswer briefly.",
    },
    "vlmevalkit": lambda question, answer, subset, index: {
        "index": 4 * index + question.question_id,
        "question": question.text,
        "answer": get_label(question).title(),
        "category": subset,
        "prediction": answer,
    },
    "code": lambda question, answer, subset, index: {
        "image_id": IMAGE,
        "question": question.text,
        "gt_ans": get_label(question),
        "pred_ans": answer.lower(),
        "raw_pred": answer,
        "category": subset,
    },
    "ssl": lambda question, answer, subset, index: {
        "question_id": question.question_id,
        "text": answer,
        "gt": get_label(question),
        "question": question.text,
    },
    "pai": lambda question, answer, subset, index: {
        "query": question.text,
        "label": int(question.present),
        "ans": answer,
        "question": f"USER: <ImageHere> {question.text} ASSISTANT:",
    },
    "questions_with_answers": lambda question, answer, subset, index: {
        "question_id": question.question_id,
        "text": question.text,
        "label": get_label(question),
        "answer": answer,
    },
}
MULTI_SUBSET_SCHEMAS = ["llava", "lmms_eval", "lmms_eval_without_doc", "vlmevalkit", "code"]


def build_records(schema, subsets=("random",)):
    return [
        SCHEMAS[schema](question, answer, subset, list(OBJECTS).index(subset))
        for subset in subsets
        for question, answer in zip(QUESTIONS[subset], ANSWERS[subset], strict=True)
    ]


def get_f1_scores(scores):
    return {subset: subset_scores["f1"] for subset, subset_scores in scores.items()}


@pytest.fixture
def write_records(tmp_path):
    return lambda records, name="output.jsonl": write_captions(records, tmp_path / name)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_answers_are_the_model_output(write_records, schema):
    path = write_records(build_records(schema))
    assert interp.read_answers(path, QUESTIONS["random"]) == ANSWERS["random"]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_restarted_run_gives_the_clean_answers(write_records, schema):
    records = build_records(schema)
    path = write_records(records[:3] + records * 2)
    assert interp.read_answers(path, QUESTIONS["random"]) == ANSWERS["random"]


@pytest.mark.parametrize("schema", [name for name in SCHEMAS if name != "llava"])
def test_labels_in_the_file_are_used_without_questions(write_records, schema):
    [scores] = interp.score_answers(write_records(build_records(schema))).values()
    assert [scores[name] for name in ("tp", "fp", "tn", "fn")] == [1, 0, 2, 1]


def test_file_without_labels_requires_questions(write_records):
    with pytest.raises(ValueError, match="has no label"):
        interp.score_answers(write_records([{"question_id": 1, "answer": "Yes"}]))


def test_concatenated_subsets_with_equal_ids_are_rejected(write_records):
    with pytest.raises(ValueError, match="but another question"):
        interp.score_answers(write_records(build_records("ssl", ["random", "popular"])))


def test_answers_on_one_image_are_not_duplicates(write_records):
    records = [{"image_id": 7, "label": label, "text": "Yes"} for label in ("yes", "no")]
    [scores] = interp.score_answers(write_records(records)).values()
    assert (scores["n"], scores["accuracy"]) == (2, 50)


def test_repeated_run_without_ids_requires_questions(write_records):
    with pytest.raises(ValueError, match="several runs"):
        interp.score_answers(write_records(build_records("pai") * 2))


@pytest.mark.parametrize("schema", SCHEMAS)
def test_deleted_questions_are_reported_as_unscored(write_records, schema):
    questions = {"random": [QUESTIONS["random"][index] for index in (0, 2)]}
    with pytest.warns(UserWarning, match="2 of 4 answers are unscored"):
        scores = interp.score_answers(write_records(build_records(schema)), questions)["random"]
    assert [scores[name] for name in ("tp", "fn", "n", "unscored")] == [1, 1, 2, 2]


@pytest.mark.parametrize("schema", MULTI_SUBSET_SCHEMAS)
def test_combined_file_is_split_into_subsets(write_records, schema):
    path = write_records(build_records(schema, OBJECTS))
    assert get_f1_scores(interp.score_answers(path, QUESTIONS)) == pytest.approx(F1_SCORES)
    assert interp.read_answers(path, QUESTIONS["popular"]) == ANSWERS["popular"]


def test_combined_file_without_prompts_requires_the_subset(write_records):
    records = build_records("llava", OBJECTS)
    path = write_records(
        [{name: record[name] for name in ("question_id", "text")} for record in records]
    )
    with pytest.raises(ValueError, match="Select one with subset="):
        interp.read_answers(path, QUESTIONS["random"])
    assert interp.read_answers(path, QUESTIONS["random"], subset="random") == ANSWERS["random"]


def test_one_subset_is_not_scored_against_three(write_records):
    path = write_records([{"question_id": index, "text": "Yes"} for index in range(1, 5)])
    with pytest.raises(ValueError, match="answers to 1 of the subsets"):
        interp.score_answers(path, QUESTIONS)
    assert list(interp.score_answers(path, QUESTIONS, subset="popular")) == ["popular"]


def test_row_shared_by_subsets_counts_in_each(write_records):
    records = build_records("vlmevalkit", OBJECTS)
    for record in records[0:4:2]:
        record["category"] = "adversarial,random,popular"
    path = write_records(records[:4] + records[5::2], "output.tsv")
    assert get_f1_scores(interp.score_answers(path)) == pytest.approx(F1_SCORES)


def test_settings_and_score_lines_of_code_are_skipped(write_records):
    path = write_records([{"temperature": 0}, *build_records("code"), {"overall": {"f1": 0.6}}])
    assert interp.read_answers(path, QUESTIONS["random"]) == ANSWERS["random"]


@pytest.fixture
def hub_dataset_path(write_records):
    return write_records(
        [build_hub_row(question, subset) for subset in OBJECTS for question in QUESTIONS[subset]]
    )


def test_hub_dataset_is_read_as_subsets(hub_dataset_path):
    assert interp.read_subsets(hub_dataset_path) == QUESTIONS


def test_questions_of_several_subsets_require_a_choice(hub_dataset_path):
    with pytest.raises(ValueError, match="Select one with subset="):
        interp.read_questions(hub_dataset_path)
    assert interp.read_questions(hub_dataset_path, "popular") == QUESTIONS["popular"]


def test_hub_dataset_is_rejected_as_answers(hub_dataset_path):
    with pytest.raises(ValueError, match="ground truth in answer"):
        interp.score_answers(hub_dataset_path, QUESTIONS)


@pytest.mark.parametrize("field", ["text", "response", "reply"])
def test_ambiguous_answer_field_requires_a_choice(write_records, field):
    pairs = zip(QUESTIONS["random"], ANSWERS["random"], strict=True)
    path = write_records(
        [
            {"question_id": question.question_id, "answer": get_label(question), field: x}
            for question, x in pairs
        ]
    )
    with pytest.raises(ValueError, match=f"(answer.* and {field}|{field}.* and answer).*field="):
        interp.read_answers(path, QUESTIONS["random"])
    assert interp.read_answers(path, QUESTIONS["random"], field=field) == ANSWERS["random"]


def test_outputs_that_echo_the_prompt_are_rejected(write_records):
    records = [{**x, "text": f"A chat. {x['question']} No"} for x in build_records("ssl")]
    with pytest.raises(ValueError, match="contains its prompt"):
        interp.read_answers(write_records(records), QUESTIONS["random"])


@pytest.fixture
def pope_arguments(write_records, tmp_path):
    for subset, questions in QUESTIONS.items():
        rows = [{**build_hub_row(question, subset), "category": ""} for question in questions]
        write_records(rows, f"repope/coco_repope_{subset}.json")
    path = write_records(build_records("llava", OBJECTS))
    return ["pope", str(path), "--questions", str(tmp_path / "repope")]


def test_pope_command_scores_a_question_directory(pope_arguments, capsys):
    assert main([*pope_arguments, "--json"]) == 0
    assert get_f1_scores(json.loads(capsys.readouterr().out)) == pytest.approx(F1_SCORES)


def test_question_directory_with_two_editions_is_rejected(pope_arguments, write_records, capsys):
    write_records([], "repope/coco_pope_popular.json")
    assert main(pope_arguments) == 1
    assert "coco_pope_popular.json and coco_repope_popular.json" in capsys.readouterr().err


def write_workbook(path, **rows_by_sheet):
    workbook = openpyxl.Workbook()
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_workbook_is_read_below_its_title(tmp_path):
    records = build_records("vlmevalkit")
    records[3]["prediction"] = None
    rows = [["Run 3"], [], list(records[0]), *(list(record.values()) for record in records)]
    path = write_workbook(tmp_path / "output.xlsx", notes=[["greedy"]], results=rows)
    assert interp.read_answers(path, QUESTIONS["random"]) == ["Yes", "No", "No", ""]


def test_workbook_with_two_tables_is_rejected(tmp_path):
    rows = [("image_id", "caption"), *CAPTIONS]
    with pytest.raises(ValueError, match=r"worksheets \['first', 'second'\]"):
        interp.read_captions(write_workbook(tmp_path / "output.xlsx", first=rows, second=rows))


def test_invalid_workbook_is_named(tmp_path):
    (tmp_path / "output.xlsx").write_text("image_id,caption")
    with pytest.raises(ValueError, match="not a valid XLSX"):
        interp.read_captions(tmp_path / "output.xlsx")


@pytest.mark.parametrize(
    "build_record",
    [
        lambda id_, text: {"image_id": id_, "text": "Describe this image.", "answer": text},
        lambda id_, text: {"question_id": id_, "prompt": "Hi", "text": text, "answer_id": "x"},
        lambda id_, text: {"image_path": f"{id_}.jpg", "answer": "['A dog.']", "prediction": text},
        lambda id_, text: {"image_id": id_, "caption": text, "text": text},
        lambda id_, text: {"doc": {"question_id": f"{id_}.jpg"}, "filtered_resps": [text]},
        lambda id_, text: {"coco_CIDEr": {"image_id": id_, "pred": ""}, "filtered_resps": [text]},
    ],
)
def test_captions_are_the_model_output(write_records, build_record):
    assert (
        interp.read_captions(write_records([build_record(*pair) for pair in CAPTIONS])) == CAPTIONS
    )


@pytest.mark.parametrize("key", ["sentences", "details", "logs", "imgToEval"])
def test_nested_caption_records_are_found(write_records, key):
    records = {id_: {"image_id": id_, "caption": text} for id_, text in CAPTIONS}
    container = records if key == "imgToEval" else list(records.values())
    assert (
        interp.read_captions(write_records([{"overall": {"CIDEr": 1}, key: container}])) == CAPTIONS
    )


@pytest.mark.parametrize("names", [("text", "answer"), ("caption", "generated_caption")])
def test_ambiguous_caption_field_requires_a_choice(write_records, names):
    path = write_records(
        [{"image_id": id_, names[0]: "A dog?", names[1]: text} for id_, text in CAPTIONS]
    )
    with pytest.raises(ValueError, match=f"{names[0]} .* and {names[1]} .*field="):
        interp.read_captions(path)
    assert interp.read_captions(path, field=names[1]) == CAPTIONS


def test_prompt_file_is_rejected_as_captions(write_records):
    with pytest.raises(ValueError, match="prompts in text"):
        interp.read_captions(
            write_records([{"image": "7.jpg", "text": "Please describe the cat."}])
        )


def test_chair_command_takes_custom_field_names(write_records, capsys):
    path = write_records([{"ID": id_, "My Reply": text} for id_, text in CAPTIONS], "output.csv")
    truth = write_records([{"7": ["horse"], "8": ["cat"]}], "truth.jsonl")
    options = ["--field", "My Reply", "--image-field", "ID", "--json"]
    assert main(["chair", str(path), "--truth", str(truth), *options]) == 0
    assert json.loads(capsys.readouterr().out)["chair_s"] == 50


@pytest.mark.parametrize("record_count", [3, 4])
def test_appended_duplicate_captions_count_once(write_records, record_count):
    pairs = (CAPTIONS * 2)[:record_count]
    path = write_records(
        [{"image_id": x, "text": y, "answer_id": i} for i, (x, y) in enumerate(pairs)]
    )
    with pytest.warns(UserWarning, match=f"ignored {record_count - 2} duplicate"):
        assert interp.read_captions(path) == CAPTIONS


@pytest.mark.parametrize(
    "records",
    [
        [{"image_id": x, "caption": y, "seed": seed} for seed in (0, 1) for x, y in CAPTIONS],
        [{"image_id": x, "caption": y} for x, y in [*CAPTIONS, CAPTIONS[0], (8, "A dog.")]],
    ],
)
def test_samples_of_one_image_are_all_kept(write_records, records):
    with warnings.catch_warnings(action="error"):
        assert len(interp.read_captions(write_records(records))) == 4


@pytest.mark.parametrize(
    "preamble", ["sep=;\r\n", "Captions, run 3, greedy\n\n", "Captions;\n;\n", "image_id;caption\n"]
)
def test_rows_above_the_header_are_skipped(tmp_path, preamble):
    rows = "".join(f"{image_id};{text}\n" for image_id, text in CAPTIONS)
    (tmp_path / "output.csv").write_text(f"{preamble}image_id;caption\n{rows}")
    assert interp.read_captions(tmp_path / "output.csv") == CAPTIONS


def test_data_above_the_header_is_rejected(tmp_path):
    (tmp_path / "output.csv").write_text("7,A dog.\nimage_id,caption\n8,A cat.")
    with pytest.raises(ValueError, match="line 1: data precedes the header"):
        interp.read_captions(tmp_path / "output.csv")


def test_long_cell_is_read_back(write_records):
    text, limit = "a cat, " * 30_000, csv.field_size_limit()
    assert interp.read_captions(write_records([{"image_id": 7, "caption": text}], "out.csv")) == [
        (7, text)
    ]
    assert csv.field_size_limit() == limit


def test_tsv_extension_writes_tabs(write_records):
    path = write_records([{"image_id": 7, "caption": "A cat, a dog."}], "out.tsv")
    assert path.read_text("utf-8-sig") == "image_id\tcaption\n7\tA cat, a dog.\n"


def test_caption_command_rejects_an_unwritable_format_before_loading(tmp_path, capsys):
    assert main(["caption", str(tmp_path), "--model", "missing", "--out", "out.xlsx"]) == 1
    assert "Cannot write captions as .xlsx" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["the 'cat' sat", "the \u2019cat\u2019", "'cats', I said", "('cat's')"]
)
def test_quoted_object_is_a_mention(text):
    [mention] = interp.find_mentions(text)
    assert text[mention.start : mention.end].startswith("cat")


def test_unknown_ground_truth_class_is_rejected():
    with pytest.raises(ValueError, match="'sofa' is not one of COCO's 80 classes"):
        interp.chair([(7, "A sofa.")], {7: ["sofa"]})


def test_sample_with_an_unknown_class_is_rejected():
    with pytest.raises(ValueError, match="image 7: 'sofa'"):
        interp.CocoSample(7, None, frozenset({"sofa"}))


def test_ground_truth_class_spelling_is_normalized():
    assert interp.chair([(7, "A table.")], {7: ["Dining_Table"]}).scores["recall"] == 100
