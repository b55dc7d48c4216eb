"""The content of reports, and the size of a result's figures."""

import html
import re

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_results import FAITHFUL, build_result, build_scored_result, build_texts

import interp
from interp.experiments.report_examples import mark_differences
from interp.metrics.objects import find_mentions


def get_finding(result, **options):
    markup = re.search(r'class="finding">(.*?)</div>', interp.report(result, **options).html, re.S)
    return " ".join(html.unescape(re.sub("<.*?>", " ", markup[1])).replace("\u2212", "-").split())


def format_segments(text, reference):
    return "".join(
        f"({x['omitted_count']})" * bool(x["omitted_count"])
        + ("[{}]" if x["is_changed"] else "{}").format(
            x["text"].upper() if x["is_hallucinated"] else x["text"]
        )
        for x in mark_differences(text, reference, find_mentions(text))
    )


def build_layer_sweep():
    texts = {f"layer {layer}": build_texts([layer % 2] * 5) for layer in range(1, 33, 3)}
    columns = {name: {"layer": int(name.split()[1])} for name in texts}
    return build_result({"baseline": [FAITHFUL] * 5, **texts}, columns)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            [1] * 40,
            r"“a” raises score from 0.500 to 1.000, a change of \+0.500 \(95% interval \+0.3",
        ),
        ([0] * 40, r"“a” lowers score from 0.500 to 0.000, a change of -0.500 \(95% interval -0.6"),
        ([1, 1] + [0, 1] * 19, r"No condition significantly .* of 0.500 \(95% interval 0.338 to"),
    ],
)
def test_finding_states_the_effect_with_its_interval(values, expected):
    assert re.match(
        expected, get_finding(build_scored_result({"baseline": [0, 1] * 20, "a": values}))
    )


def test_finding_follows_the_requested_direction():
    result = build_scored_result({"baseline": [0, 1] * 20, "high": [1] * 40, "low": [0] * 40})
    assert get_finding(result, higher_is_better=False).startswith("“low” lowers")


def test_finding_does_not_lead_with_a_flagged_condition():
    result = build_result({"baseline": build_texts([True] * 20), "a": ["A dog " * 30] * 20})
    assert re.match(r"No unflagged condition .* is flagged \(loops\): “a”", get_finding(result))


def test_finding_reports_the_winners_control():
    values = {"baseline": [0] * 20, "a": [1] * 20, "a, random": [1] * 20}
    result = build_scored_result(values, columns={"a, random": {"control": "random", "of": "a"}})
    assert "Its control (random) has a change of +1.000" in get_finding(result)


def test_finding_reports_the_control_of_a_gain_that_is_not_significant():
    values = {"baseline": [0] * 5, "a": [1, 0, 0, 0, 0], "a, random": [0] * 5}
    result = build_scored_result(values, columns={"a, random": {"control": "random", "of": "a"}})
    assert re.search(r"not a significant gain.* Its control \(random\)", get_finding(result))


def test_hallucinations_are_underlined_when_another_metric_is_first():
    result = build_result(
        {"baseline": ["A big dog sleeps on the green grass of a park beside a cat."]}
    )
    view = interp.report(result.compute_metrics(interp.MentionRate("cat")), "mention_rate")
    assert "<u>cat</u>" in view.html


def test_long_score_names_stay_inside_the_figure():
    result = build_result({"baseline": build_texts([1, 0]), "a" * 40: build_texts([0, 0])})
    figure = result.compute_metrics(interp.MentionRate("baseball glove")).plot("mention_rate")
    figure.draw_without_rendering()
    left, right = (subplot.title.get_window_extent() for subplot in figure.axes[:2])
    assert left.x1 < right.x0 < right.x1 <= figure.bbox.x1


def test_report_of_skipped_examples_has_no_finding():
    result = build_scored_result({"baseline": [float("nan")], "a": [float("nan")]})
    assert get_finding(result) == "The baseline's score is undefined."


def test_pope_report_has_the_images_after_loading(images, tmp_path):
    answer = {"condition": "baseline", "subset": "random", "image_id": 3, "question": "A cat?"}
    answers = pd.DataFrame([answer | {"present": True, "answer": "Yes", "margin": 1.0}])
    loaded = interp.load_result(interp.PopeResult(answers, {}, images).save(tmp_path / "pope.json"))
    assert get_finding(loaded).startswith("The baseline's accuracy is 100.0%")
    assert interp.report(loaded).html.count("data:image/jpeg") == 1


def test_examples_can_be_left_out(images):
    result = build_result({"baseline": [FAITHFUL] * 5}, images=images)
    assert interp.report(result).html.count("data:image/jpeg") == 5
    assert not re.search("image/jpeg|grass", interp.report(result, max_examples=0).html)


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        ("A red dog runs.", "A big dog runs.", "A [red] DOG runs."),
        ("It is here.", "It is here. So is more.", "It is here.(4)"),
        ("One the two.", "Three the four.", "[One the two]."),
        ("", "Yes", "(1)"),
    ],
)
def test_differences_and_mentions_are_marked(text, reference, expected):
    assert format_segments(text, reference) == expected


@given(st.text("ab .\n<", max_size=20), st.text("ab .\n<", max_size=20))
def test_marking_preserves_the_text(text, reference):
    assert "".join(segment["text"] for segment in mark_differences(text, reference, ())) == text


def test_figure_fits_600_pixels_and_has_a_tick_at_each_swept_layer():
    figure = build_layer_sweep().plot()
    assert figure.get_figwidth() * figure.dpi <= 600
    assert figure.axes[0].get_xticks().tolist() == list(range(1, 33, 3))


def test_tied_conditions_have_one_name_inside_the_tradeoff_plot():
    [subplot] = build_layer_sweep().plot_tradeoff().axes
    assert [x.get_text() for x in subplot.texts] == ["baseline and 5 more", "layer 1 and 5 more"]
    assert all(subplot.bbox.contains(*x.get_window_extent().max) for x in subplot.texts)


def test_heatmap_scale_does_not_saturate_on_noise():
    columns = {f"{x}{y}": {"layer": x, "head": y} for x in range(2) for y in range(2)}
    values = {"baseline": [0, 1] * 10} | dict.fromkeys(columns, [1, 1] + [0, 1] * 9)
    [image] = build_scored_result(values, columns=columns).plot().axes[0].images
    assert image.get_array().max() < image.norm.vmax / 2


def test_a_report_shows_only_the_answer_and_the_requested_metadata(smolvlm, images):
    metadata = {"answer": "seventeen", "annotator": "worker-4711"}
    examples = [interp.Example(images[0].path, "How many?", metadata)]
    result = interp.compare(smolvlm, examples, {}, max_new_tokens=2)
    default_page = interp.report(result)._repr_html_()
    assert "seventeen" in default_page
    assert "worker-4711" not in default_page
    assert "worker-4711" in interp.report(result, metadata_keys="annotator")._repr_html_()
