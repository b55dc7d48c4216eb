"""Comparisons and sweeps: their conditions, controls, tables and plots."""

import statistics
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from reference import get_token_ids
from tiny_models import build_direction, build_ssl

import interp

SCORES = {"chair_s", "chair_i", "recall", "length", "loop_rate", "chair_s_low", "chair_s_high"}


def test_sweep_matches_separate_runs_of_its_conditions(model, images):
    sweep = interp.sweep_layers(
        model, images[:2], [build_ssl(), interp.SkipNewline()], layers=[2, 0], max_new_tokens=15
    )
    assert set(sweep.table) > SCORES
    assert sweep.table["layer"].tolist() == [pd.NA, 2, 0]
    for name, edits in {
        "baseline": [],
        "layer 0": [build_ssl(0), interp.SkipNewline()],
        "layer 2": [build_ssl(2), interp.SkipNewline()],
    }.items():
        expected = model.generate(images[:2], interventions=edits, max_new_tokens=15)
        assert get_token_ids(sweep.generations[name]) == get_token_ids(expected)
        assert sweep.captions.query("condition == @name")["caption"].tolist() == [
            generation.text for generation in expected
        ]


def test_a_sweep_plot_sorts_the_layers(smolvlm, images):
    sweep = interp.sweep_layers(smolvlm, images[:2], build_ssl(), layers=[2, 0], max_new_tokens=2)
    assert sweep.plot().axes[0].lines[1].get_xdata().tolist() == [0, 2]


def test_conditions_get_the_same_random_draws(smolvlm, images):
    conditions = {"no-op": build_ssl(gamma=0), "ssl": [build_ssl()]}
    result = interp.compare(
        smolvlm, images, conditions, decoding=interp.Sample(), max_new_tokens=15
    )
    baseline, no_op, steered = map(get_token_ids, result.generations.values())
    assert baseline == no_op != steered


def test_condition_names_are_not_parsed_as_html_or_mathtext(smolvlm, images, tmp_path):
    conditions = {"$no-op_{$": build_ssl(gamma=0), "<b>ssl</b>": [build_ssl()]}
    result = interp.compare(smolvlm, images[:2], conditions, max_new_tokens=2)
    assert result.table["condition"].tolist() == ["baseline", *conditions]
    assert "<b>" not in result._repr_html_()
    result.plot().savefig(tmp_path / "plot.png", dpi=20)


def build_dog_result(texts):
    """Build a result from each condition's texts, for images that contain only a dog."""
    images = interp.Coco(
        interp.CocoSample(image_id, None, frozenset({"dog"}))
        for image_id in range(len(texts["baseline"]))
    )
    return interp.Result(
        images, {name: [SimpleNamespace(text=x) for x in texts[name]] for name in texts}
    )


DEGENERATE_TEXTS = {
    "baseline": ["A dog sleeps on the grass beside a cat."] * 10,
    "loop": ["A dog and " * 20] * 10,
    "empty": [""] * 10,
    "vague": ["Something small sleeps on the grass in the warm sun."] * 10,
    "truncated": ["A dog sleeps on the grass."] * 10,
}


def test_degenerate_and_truncated_conditions_are_flagged():
    flags = build_dog_result(DEGENERATE_TEXTS).table.set_index("condition")["flag"]
    assert flags[["loop", "vague", "truncated"]].tolist() == [
        "loops",
        "loses recall",
        "only shorter",
    ]
    assert "empty captions" in flags["empty"]


def test_best_excludes_flagged_conditions():
    texts = DEGENERATE_TEXTS | {"faithful": ["A dog sleeps on the grass beside a tree."] * 10}
    assert build_dog_result(texts).best["condition"] == "faithful"


def test_best_is_the_baseline_if_every_condition_is_flagged():
    best = build_dog_result(DEGENERATE_TEXTS).best
    assert best["condition"] == "baseline"
    assert "truncated: only shorter" in best["passed_over"]


def test_condition_overrides_decoding_and_prompt(smolvlm, images):
    method = interp.Method([build_ssl()], interp.Beam(2), "Why?")
    result = interp.compare(
        smolvlm,
        images[:2],
        {"all": method, "vcd": interp.VCD(), "ssl": build_ssl()},
        max_new_tokens=6,
    )
    options_by_condition = {
        "all": {"prompt": "Why?", "interventions": build_ssl(), "decoding": interp.Beam(2)},
        "vcd": {"decoding": interp.VCD()},
        "ssl": {"interventions": build_ssl()},
    }
    assert list(result.generations) == ["baseline", *options_by_condition]
    for name, options in options_by_condition.items():
        assert get_token_ids(result.generations[name]) == get_token_ids(
            smolvlm.generate(images[:2], max_new_tokens=6, **options)
        )


def test_invalid_later_decoding_raises_before_generation(smolvlm, images, forbid_preprocessing):
    with pytest.raises(ValueError, match="from 0 to 3"):
        interp.compare(smolvlm, images, {"dola": interp.DoLa([9])})


def test_sweep_layers_runs_each_strength_at_each_layer(smolvlm, images):
    edits, options = [build_ssl(), interp.SkipNewline()], {"max_new_tokens": 1}
    sweep = interp.sweep_layers(smolvlm, images[:1], edits, [0, 2], strengths=[0.1, 0.3], **options)
    assert sweep.table[["layer", "strength"]][1:].to_numpy().tolist() == [
        [0, 0.1],
        [0, 0.3],
        [2, 0.1],
        [2, 0.3],
    ]
    assert sweep.generations["layer 2, strength 0.3"][0].interventions == (
        build_ssl(2, 0.3),
        edits[1],
    )
    assert "strength 0.3" in sweep.plot(heatmap=False).axes[0].get_legend_handles_labels()[1]


def test_sweep_strengths_sets_the_penalty_of_a_logit_edit(smolvlm, images):
    sweep = interp.sweep_strengths(smolvlm, images[:1], interp.SkipNewline(), [2], max_new_tokens=1)
    assert sweep.generations["strength 2"][0].interventions == (interp.SkipNewline(2),)


@pytest.fixture(scope="module")
def controlled_sweep(smolvlm, images):
    mentions = interp.Mentions(
        torch.stack([build_direction(8), build_direction(9)]), [True, False], [0, 0]
    )
    return interp.sweep_layers(
        smolvlm, images[:1], build_ssl(), [0, 2], controls=mentions, max_new_tokens=2, store=False
    )


def get_intervention(result, condition):
    return result.generations[condition][0].interventions[0]


def test_each_swept_layer_gets_flagged_control_rows(controlled_sweep):
    table = controlled_sweep.table
    assert table["control"].tolist() == ["", "", "", *["random", "mean difference"] * 2]
    assert table["layer"].tolist()[3:] == [0, 0, 2, 2]
    assert table["flag"][3:].str.startswith("control").all()


def test_a_random_control_has_the_same_directions_at_every_layer(controlled_sweep):
    first, second = (get_intervention(controlled_sweep, f"layer {x}, random") for x in (0, 2))
    assert first.replace_layer(2) == second != build_ssl(2)


def test_a_random_control_has_independent_directions(controlled_sweep):
    control = get_intervention(controlled_sweep, "layer 0, random")
    assert abs(torch.cosine_similarity(control.hallucinated, control.faithful, 0)) < 0.6


@pytest.mark.parametrize("kind", ["random", "mean difference"])
def test_a_control_matches_the_direction_norms(controlled_sweep, kind):
    control = get_intervention(controlled_sweep, f"layer 0, {kind}")
    assert control.hallucinated.norm() == pytest.approx(build_ssl().hallucinated.norm())
    assert control.faithful.norm() == pytest.approx(build_ssl().faithful.norm())


def test_a_mean_difference_control_is_parallel_to_the_difference_of_means(controlled_sweep):
    control = get_intervention(controlled_sweep, "layer 0, mean difference")
    cosines = [
        float(torch.cosine_similarity(vector, build_direction(8) - build_direction(9), 0))
        for vector in (control.hallucinated, control.faithful)
    ]
    assert cosines == pytest.approx([1, -1])


def test_an_integer_sets_the_number_of_controls(smolvlm, images):
    result = interp.compare(smolvlm, images[:1], {"a": build_ssl()}, controls=3, max_new_tokens=1)
    assert len(result.table) == 5


def test_compare_over_seeds_averages_separate_runs(smolvlm, coco):
    options = {"conditions": {"ssl": build_ssl()}, "max_new_tokens": 12}
    table = interp.compare_over_seeds(smolvlm, coco[:9], n=4, seeds=[0, 1, 2], **options)
    runs = [
        interp.compare(smolvlm, coco[:9].sample(4, seed, in_file_order=True), **options)
        for seed in range(3)
    ]
    lengths = [run.table["length"][1] for run in runs]
    assert statistics.stdev(lengths) > 0
    assert table.loc[1, "length"] == pytest.approx(statistics.mean(lengths))


@pytest.fixture
def unequal_length_result():
    return build_dog_result(
        {"baseline": ["A dog and a cat.", "A dog."], "other": ["A dog.", "A dog\n\nand a cup."]}
    )


def test_equal_length_truncates_both_conditions(unequal_length_result):
    assert unequal_length_result.table["chair_s"].tolist() == [50, 50]
    row = unequal_length_result.equal_length.loc[0]
    assert row[["baseline_chair_s", "chair_s", "length"]].tolist() == [0, 0, 3]


def test_breaks_scores_the_text_before_and_after_the_first_break(unequal_length_result):
    table = unequal_length_result.breaks.query("condition == 'other'")
    assert table["chair_s"].tolist() == [0, 0, 100]


def test_tradeoff_plot_draws_the_truncation_curve_of_the_baseline(unequal_length_result):
    curve = unequal_length_result.plot_tradeoff().axes[0].lines[0]
    assert curve.get_ydata()[[0, -1]].tolist() == [0, 50]


def test_tradeoff_plot_labels_do_not_overlap():
    texts = ["A dog, a cat."] * 50 + ["Sky."] * 50
    result = build_dog_result({"baseline": texts, "other": ["A dog.", *texts[1:]]})
    first, second = (label.get_window_extent() for label in result.plot_tradeoff().axes[0].texts)
    assert not first.overlaps(second)
