"""Metrics in `compare` and the sweeps, on small random models."""

import dataclasses
import math

import pandas as pd
import pytest
import torch
from tiny_models import build_ssl

import interp

OPTIONS = {"max_new_tokens": 3}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForceToken(interp.ActivationEdit):
    token_id: int

    def apply(self, activation):
        return activation + 1e4 * (torch.arange(activation.shape[-1]) == self.token_id)


def force_text(model, text):
    return ForceToken(hook="logits", token_id=model.vocabulary.get_token_id(text))


def build_examples(images, answers="12345"):
    return [
        interp.Example(image, f"How many of kind {index}?", {"answer": answer})
        for index, (image, answer) in enumerate(zip(images, answers, strict=False))
    ]


def starts_with_answer(generation, example):
    return generation.text.startswith(example.metadata["answer"])


def test_function_receives_each_generation_with_its_example(smolvlm, images):
    def has_same_prompt(generation, example):
        return generation.prompt == example.prompt and generation.image is example.image

    metrics = {"matches": has_same_prompt, "answer": lambda _, x: int(x.metadata["answer"])}
    result = interp.compare(
        smolvlm, build_examples(images), {"ssl": build_ssl()}, metrics=metrics, **OPTIONS
    )
    assert result.table[["matches", "answer"]].to_numpy().tolist() == [[1, 3]] * 2
    assert result.captions["answer"].tolist() == [1, 2, 3, 4, 5] * 2
    assert "chair_s" not in result.table


def test_per_example_condition_that_gives_each_answer_is_best(smolvlm, images):
    copies = [interp.CocoSample(id_, images[0].path, frozenset()) for id_ in range(8)]
    oracle = interp.PerExample(lambda example: force_text(smolvlm, example.metadata["answer"]))
    result = interp.compare(
        smolvlm,
        build_examples(copies, "xyzxyzxy"),
        {"oracle": oracle},
        metrics={"accuracy": starts_with_answer},
        **OPTIONS,
    )
    assert result.table["accuracy"].tolist() == [0, 1]
    assert result.get_best("accuracy")["condition"] == "oracle"


def test_labelled_images_with_one_prompt_keep_chair_after_the_metrics(smolvlm, images):
    metrics = {"constant": lambda generation, example: 3}
    result = interp.sweep_layers(smolvlm, images[:2], build_ssl(), [1], metrics=metrics, **OPTIONS)
    assert list(result.score_table.scores)[:2] == ["constant", "chair_s"]
    assert result.table["constant"].tolist() == [3, 3]


@pytest.mark.parametrize(
    "metric",
    [
        interp.ExactMatch(),
        interp.AnswerLogProb(),
        lambda _, example: int(example.metadata["answer"]),
        lambda generation, example: generation.text == example.metadata["answer"],
    ],
)
@pytest.mark.parametrize("metadata", [{}, {"answer": None}, {"answer": math.nan}])
def test_examples_without_an_answer_are_named_before_generation(
    smolvlm, images, forbid_preprocessing, metric, metadata
):
    examples = build_examples(images)
    for index in (1, 3):
        examples[index] = dataclasses.replace(examples[index], metadata=metadata)
    with pytest.raises(ValueError, match=r"'accuracy' cannot score examples 1, 3 .*'answer'"):
        interp.compare(smolvlm, examples, {}, metrics={"accuracy": metric})


@pytest.mark.parametrize(
    ("metrics", "error", "message"),
    [
        ({"a": lambda generation: 1}, TypeError, "two arguments"),
        ({"a": interp.ExactMatch}, TypeError, r"Pass ExactMatch\(\)"),
        ("accuracy", TypeError, "two arguments"),
        ([lambda generation, example: 1], TypeError, "needs a name"),
        ([interp.ExactMatch(), interp.ExactMatch("b")], ValueError, "same name"),
        ({"flag": starts_with_answer}, ValueError, "column 'flag'"),
        ({"layer": starts_with_answer}, ValueError, "column 'layer'"),
        ({"a": starts_with_answer, "a_low": starts_with_answer}, ValueError, "column 'a_low'"),
    ],
)
def test_invalid_metrics_are_rejected_before_generation(
    smolvlm, images, forbid_preprocessing, metrics, error, message
):
    with pytest.raises(error, match=message):
        interp.sweep_layers(smolvlm, build_examples(images), build_ssl(), [0], metrics=metrics)


def test_function_may_skip_examples_without_an_answer(smolvlm, images, tmp_path):
    examples = [
        *build_examples(images[:2], ["4", None]),
        interp.Example(None, "Why?", {"answer": 2}),
    ]
    metrics = {"answer": lambda _, example: float(example.metadata["answer"] or "nan")}
    result = interp.compare(smolvlm, examples, {}, metrics=metrics, **OPTIONS)
    loaded = interp.load_result(result.save(tmp_path / "result.json"))
    assert loaded.table.loc[0, ["answer", "answer_n"]].tolist() == [3, 2]


def test_condition_cannot_replace_the_examples_questions(smolvlm, images, forbid_preprocessing):
    conditions = {"other": interp.Method(prompt="Why?")}
    with pytest.raises(ValueError, match="'other' has its own prompt"):
        interp.compare(smolvlm, build_examples(images), conditions, metrics=starts_with_answer)


def test_late_error_names_the_example_and_keeps_the_texts(smolvlm, images):
    metrics = {"ratio": lambda _, example: 1 / (int(example.metadata["answer"]) - 3)}
    with pytest.raises(interp.MetricError, match=r"'ratio' failed on example 2 .*Zero") as caught:
        interp.compare(smolvlm, build_examples(images), {}, metrics=metrics, store=False, **OPTIONS)
    result = caught.value.result.compute_metrics({"tokens": lambda x, _: len(x.token_ids)})
    assert result.table["tokens"].tolist() == [3]


def test_answer_logprob_equals_a_forward_pass_and_generates_nothing(smolvlm, images, monkeypatch):
    monkeypatch.setattr("interp.experiments.metric_runs.run_methods", None)
    examples = build_examples(images[:2], ["a red dog", 12])
    result = interp.compare(smolvlm, examples, {"ssl": build_ssl()}, metrics=interp.AnswerLogProb())
    expected = []
    for edits in ([], [build_ssl()]):
        for example in examples:
            token_ids = smolvlm.backbone.encode_answer(str(example.metadata["answer"]))
            logits = smolvlm(
                example.image, example.prompt, continuation=token_ids, interventions=edits
            )
            logprobs = logits[0, -len(token_ids) - 1 : -1].log_softmax(-1)
            expected.append(logprobs[range(len(token_ids)), token_ids].sum().item())
    assert result.captions["answer_logprob"].tolist() == pytest.approx(expected, abs=1e-3)
    assert "length" not in result.table


def test_answer_logprob_beside_a_text_metric_round_trips(smolvlm, images, tmp_path):
    metrics = [interp.ExactMatch(), interp.AnswerLogProb()]
    result = interp.compare(smolvlm, build_examples(images[:2]), {}, metrics=metrics, **OPTIONS)
    loaded = interp.load_result(result.save(tmp_path / "result.json"))
    assert result.table["answer_logprob"][0] < 0 < result.table["length"][0]
    pd.testing.assert_frame_equal(loaded.table, result.table)


def test_answer_logprob_rejects_a_decoding_method(smolvlm, images, forbid_preprocessing):
    with pytest.raises(ValueError, match="'vcd' has a decoding method"):
        interp.compare(
            smolvlm, build_examples(images), {"vcd": interp.VCD()}, metrics=interp.AnswerLogProb()
        )


def test_pope_metric_equals_ask_pope(smolvlm, images):
    questions = [
        interp.PopeQuestion(index, images[index // 2].image_id, f"Is there {index}?", index % 3 > 0)
        for index in range(6)
    ]
    examples = [
        interp.Example(images[x.question_id // 2], x.text, {"label": x.present}) for x in questions
    ]
    conditions = {"no": force_text(smolvlm, " no")}
    expected = interp.ask_pope(smolvlm, images, conditions, {"all": questions}, **OPTIONS).table
    table = interp.compare(
        smolvlm, examples, conditions, metrics=interp.PopeMetric(), **OPTIONS
    ).table
    columns = table.filter(regex="accuracy|precision|recall|f1|yes_ratio").columns
    assert len(columns) == 30
    pd.testing.assert_frame_equal(table[columns], expected[columns])


def test_saving_per_example_interventions_names_the_remedy(tmp_path):
    with pytest.raises(TypeError, match=r"PerExample.*generation\.interventions"):
        interp.save_interventions(interp.PerExample(lambda _: []), tmp_path / "a.safetensors")
