"""`sweep_grid`, and the plots of its results."""

import itertools

import numpy as np
import pytest
from reference import get_token_ids
from synthetic_results import build_result, build_texts
from tiny_models import build_direction, build_ssl

import interp


def build_steer(layer, strength=1.0):
    return interp.Steer(build_direction(1), layer=layer, strength=strength)


def build_grid_result(axes, labelled=True):
    """The second condition corrects all 20 captions, the last loops, and the rest do nothing."""
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    columns = {str(point): point for point in points}
    texts = {name: build_texts([True] * 20) for name in ["baseline", *columns]}
    texts[str(points[1])] = build_texts([False] * 20)
    texts[str(points[-1])] = ["A dog " * 30] * 20
    return build_result(texts, columns, images=None if labelled else [None] * 20)


def get_heatmaps(figure):
    return [subplot for subplot in figure.axes if subplot.images]


def get_marked_cells(subplot, label):
    lines = [line for line in subplot.lines if line.get_label() == label]
    return [point for line in lines for point in line.get_xydata().tolist()]


def test_each_point_equals_a_separate_run_of_its_condition(smolvlm, images):
    def build_condition(width, layer):
        return interp.Method(build_ssl(layer), interp.Beam(width))

    axes = {"layer": np.array([2, 0]), "width": iter([2, 3, 2])}
    result = interp.sweep_grid(smolvlm, images[:1], build_condition, axes=axes, max_new_tokens=5)
    assert result.table[["layer", "width"]][1:].to_numpy().tolist() == [
        [2, 2],
        [2, 3],
        [0, 2],
        [0, 3],
    ]
    for row in result.table[1:].itertuples():
        expected = smolvlm.generate(
            images[:1],
            interventions=build_ssl(row.layer),
            decoding=interp.Beam(row.width),
            max_new_tokens=5,
        )
        assert get_token_ids(result.generations[row.condition]) == get_token_ids(expected)


def test_axes_of_any_type_are_saved_and_loaded(smolvlm, images, tmp_path):
    def build_condition(vector, decoding, scaled, prompt):
        return interp.Method(interp.Steer(vector, layer=1, norm_scaled=scaled), decoding, prompt)

    axes = {
        "vector": {"second": build_direction(2), "first": build_direction(1)},
        "decoding": [interp.Greedy()],
        "scaled": [True, False],
        "prompt": [None, "Is it $x^$?"],
    }
    result = interp.sweep_grid(smolvlm, images[:1], build_condition, axes, max_new_tokens=1)
    loaded = interp.load_result(result.save(tmp_path / "grid.json"))
    assert loaded.axes == axes | {"vector": ["second", "first"], "decoding": ["Greedy()"]}
    assert loaded.table.equals(result.table)
    assert "Sweep of vector by decoding by scaled by prompt" in interp.report(loaded).html


@pytest.mark.parametrize(
    ("build_condition", "axes", "error", "message"),
    [
        (build_steer, {}, ValueError, "axes is empty"),
        (build_steer, [0, 1], TypeError, "must map names"),
        (build_steer, {"layer": []}, ValueError, r"axes\['layer'\] is empty"),
        (build_steer, {"layer": 1}, TypeError, r"such as \[1\]"),
        (build_steer, {"layer": "12"}, TypeError, "collection of values"),
        (build_steer, {"layer": [1, "1"]}, ValueError, "have the label"),
        (build_steer, {"layer": [0], "strength": [np.nan]}, ValueError, "finite"),
        (build_steer, {"layer": [build_direction(1)]}, TypeError, "mapping from labels"),
        (build_steer, {"depth": [0]}, TypeError, "lambda depth"),
        (build_steer, {"layer": [0, 9]}, ValueError, "layer 9"),
        (lambda length: build_ssl(), {"length": [1]}, ValueError, "'length' is a column"),
        (build_ssl(), {"layer": [0]}, TypeError, "must be a function"),
        (lambda layer: None, {"layer": [0]}, TypeError, "returned None"),
        (lambda layer: layer or build_ssl(), {"layer": [0, 3]}, TypeError, "condition for layer 3"),
        (lambda layer: interp.DoLa([layer]), {"layer": [0, 9]}, ValueError, "from 0 to 3"),
        (lambda name: interp.Hook(name, print), {"name": ["typo"]}, ValueError, "typo"),
    ],
)
def test_invalid_grid_is_rejected_before_generation(
    smolvlm, images, forbid_preprocessing, build_condition, axes, error, message
):
    with pytest.raises(error, match=message):
        interp.sweep_grid(smolvlm, images, build_condition, axes)


def test_sweep_layers_rejects_edits_at_different_layers(smolvlm, images, forbid_preprocessing):
    with pytest.raises(ValueError, match=r"different layers \(\[0, 2\]\)"):
        interp.sweep_layers(smolvlm, images, [build_steer(0), build_steer(2)])


@pytest.fixture(scope="module")
def chair_heatmap():
    return get_heatmaps(build_grid_result({"layer": [8, 4], "head": [0, 1, 2]}).plot())[0]


def test_heatmap_shows_each_change_in_its_cell(chair_heatmap):
    assert chair_heatmap.images[0].get_array().tolist() == [[0, -100, 0], [0, 0, -100]]
    assert [label.get_text() for label in chair_heatmap.get_yticklabels()] == ["8", "4"]
    assert (chair_heatmap.get_xlabel(), chair_heatmap.get_ylabel()) == ("head", "layer")


def test_heatmap_marks_significant_and_flagged_cells(chair_heatmap):
    assert get_marked_cells(chair_heatmap, "significant") == [[1, 0]]
    assert get_marked_cells(chair_heatmap, "flagged") == [[2, 1]]


def test_heatmap_of_unlabelled_images_shows_changed_captions():
    figure = build_grid_result({"layer": [0, 1], "head": [0, 1]}, labelled=False).plot()
    heatmaps = get_heatmaps(figure)
    assert heatmaps[0].images[0].get_array().tolist() == [[0, 100], [0, 100]]
    assert not any("CHAIR" in subplot.get_title() for subplot in heatmaps)


def test_tick_labels_of_a_32_by_32_heatmap_do_not_overlap():
    figure = build_grid_result({"layer": range(32), "head": range(32)}).plot()
    figure.draw_without_rendering()
    subplot = get_heatmaps(figure)[0]
    for labels in (subplot.get_xticklabels(), subplot.get_yticklabels()):
        boxes = [label.get_window_extent() for label in labels]
        assert len(boxes) >= 8
        assert not any(first.overlaps(second) for first, second in itertools.pairwise(boxes))


def test_the_shortest_of_three_axes_gives_rows_of_heatmaps():
    result = build_grid_result({"gain": [0.5, 2.0], "layer": range(3), "head": range(4)})
    heatmaps = [x for x in get_heatmaps(result.plot()) if "CHAIR" in x.get_title()]
    assert [subplot.get_title().splitlines()[0] for subplot in heatmaps] == ["gain 0.5", "gain 2"]
    assert [subplot.images[0].get_array().argmin() for subplot in heatmaps] == [1, 11]


def test_controls_get_their_own_heatmaps(smolvlm, images):
    axes = {"layer": [0, 1], "strength": [1, 2]}
    result = interp.sweep_grid(
        smolvlm, images[:1], build_steer, axes, controls=True, max_new_tokens=1
    )
    titles = [subplot.get_title() for subplot in get_heatmaps(result.plot())]
    assert [title.startswith("control random") for title in titles] == [False] * 4 + [True] * 4


def test_one_categorical_axis_is_plotted_in_the_given_order():
    subplot = build_grid_result({"role": ["prompt", "image", "generated"]}).plot().axes[0]
    assert [x.get_text() for x in subplot.get_xticklabels()] == ["prompt", "image", "generated"]
    assert subplot.lines[1].get_ydata().tolist() == [100, 0, 0]


def test_report_of_a_large_grid_limits_the_captions():
    html = interp.report(build_grid_result({"layer": range(8), "head": range(8)})).html
    assert html.count("<h4>") == 20 * 13
