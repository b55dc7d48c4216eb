"""The explorer's state and computation, without a browser."""

import math
import shutil
import threading

import pytest
import torch
from tiny_models import build_random_sae

import interp
from interp.explorer.rendering import REGIONS
from interp.views.tasks import TaskRunner

HOOK_NAME = "blocks.1.hook_resid_post"
MAX_NEW_TOKENS = 8


@pytest.fixture(scope="module")
def sae():
    return build_random_sae()


@pytest.fixture
def create_explorer(smolvlm, sae):
    explorers = []

    def create(examples, sae=sae, **options):
        explorers.append(
            interp.Explorer(smolvlm, examples, sae, max_new_tokens=MAX_NEW_TOKENS, **options)
        )
        explorers[-1].wait_until_idle()
        return explorers[-1]

    yield create
    for explorer in explorers:
        explorer.close()
        explorer.wait_until_idle()


@pytest.fixture
def explorer(create_explorer, images):
    return create_explorer(images[:2])


def send_action(explorer, action, *arguments, wait=True):
    """Send the message that the browser sends."""
    explorer._handle_message(None, {"action": action, "arguments": arguments}, None)
    if wait:
        explorer.wait_until_idle()


def get_html(explorer, *regions):
    return "".join(getattr(explorer, f"_{name}_html") for name in regions or REGIONS)


@pytest.mark.slow
def test_copied_python_reproduces_every_panel(explorer):
    for action in [
        ("select_example", 1),
        ("select_word", 3),
        ("search_text", "dog'\"\n"),
        ("select_latent", 5),
        ("select_shading", "word"),
        ("toggle_latent", 5),
        ("toggle_head", 0, 1),
        ("steer_latent", 7, 0.9),
        ("start_sweep", 2),
    ]:
        send_action(explorer, *action)
    panels, variables = explorer.session.panels, {"explorer": explorer}
    assert {task.status for task in panels.tasks.values()} == {"done"}
    exec(explorer.to_python(), variables)
    assert variables["edit"] == explorer.interventions
    assert variables["edited"].token_ids == panels.tasks["edit"].result.token_ids
    assert (
        variables["edited"].token_ids != explorer.generation.token_ids[panels.state.token_index :]
    )
    assert variables["result"].table.equals(explorer.result.table)
    assert variables["attribution"].scores["gradient"][0, 8] == pytest.approx(
        panels.shaded.shading.values[8], rel=1e-3
    )
    for name in ("head_effects", "latent_effects"):
        expected = sorted(variables[name].table["exact_effect"].dropna())
        assert [row["exact_effect"] for row in getattr(panels, name).rows] == expected
    probabilities = [math.exp(output.logprobs[-1]) for output in variables["scored"]]
    assert probabilities == pytest.approx(panels.tasks["probability"].result)
    assert variables["index"].table.equals(explorer.index.table)
    assert variables["promoting"]["latent"].tolist() == [
        row["latent"] for row in panels.search_results[1].rows
    ]


def select_word(explorer, example_index, word):
    send_action(explorer, "select_example", example_index)
    texts = [token.text for token in explorer.session.panels.card.tokens]
    send_action(explorer, "select_word", texts.index(word))


def test_a_word_lists_the_latents_that_most_support_it(explorer, smolvlm, sae):
    select_word(explorer, 1, " cup")
    token_index = explorer.session.state.token_index
    effects = interp.attribute_components(smolvlm, explorer.generation, token_index, components=sae)
    expected = effects.table.nsmallest(6, "estimated_effect").query("component == 'latent'")
    assert set(explorer.session.panels.latent_effects.latents) == set(expected["index"])


def test_a_listed_latent_names_the_token_of_its_peak_activation(explorer, smolvlm, sae):
    select_word(explorer, 1, " cup")
    token_index = explorer.session.state.token_index
    effects = interp.attribute_components(smolvlm, explorer.generation, token_index, components=sae)
    for row in explorer.session.panels.latent_effects.rows:
        if row["component"] == "latent":
            positions = effects.get_position_effects(row).query("role != 'system'")
            peak = positions.loc[positions["activation"].idxmax()]
            assert row["top_tokens"][0] == ("[image]" if peak["role"] == "image" else peak["text"])


def test_ablating_several_latents_keeps_the_earlier_ones(explorer, sae):
    send_action(explorer, "toggle_latent", 5)
    send_action(explorer, "ablate_latents", [7, 5, 3])
    assert explorer.interventions == [interp.Ablate(sae, [3, 5, 7])]
    assert str(explorer.session.state.edit) == "ablate latents 3, 5, 7"


def test_an_edit_displays_the_change_in_the_probability_of_the_word(explorer):
    select_word(explorer, 1, " cup")
    effects = explorer.session.panels.head_effects
    row = effects.rows[0]
    send_action(explorer, "toggle_head", row["layer"], row["index"])
    before, after = (100 * effects.probability * math.exp(x) for x in (0, row["exact_effect"]))
    assert f"{before:.3g}% to {after:.3g}%" in get_html(explorer, "continuation")


@pytest.mark.slow
def test_sweep_counts_the_selected_hallucination(explorer):
    select_word(explorer, 1, " cup")
    send_action(explorer, "toggle_head", 0, 0)
    send_action(explorer, "start_sweep", 2)
    send_action(explorer, "select_example", 0)
    assert "baseline&#39;s “cup” rate of 100.0%" in get_html(explorer, "sweep")
    variables = {"explorer": explorer}
    exec(explorer.to_python(), variables)
    assert variables["result"].table.equals(explorer.result.table)


def test_given_metrics_are_not_replaced_by_a_mention_rate(create_explorer, images):
    explorer = create_explorer(images[1:2], metrics=interp.ChairMetric())
    select_word(explorer, 0, " cup")
    assert explorer.session.panels.target_category is None


def test_copied_python_uses_the_callers_variable_names(smolvlm, images):
    variables = {"interp": interp, "vlm": smolvlm, "images": images}
    exec("widget = interp.Explorer(vlm, images[:1], max_new_tokens=1)", variables)
    variables["widget"].wait_until_idle()
    assert "vlm.generate([widget.examples[0]]" in variables["widget"].to_python()


def test_box_search_ranks_the_latents_of_that_region(explorer, smolvlm, sae, images):
    send_action(explorer, "search_region", 0, 0, 150.2, 100)
    index = interp.index_latents(smolvlm, sae, images[:1], max_new_tokens=1)
    expected = index.search_region(images[0], (0, 0, 150, 100), 6)["latent"].tolist()
    assert [row["latent"] for row in explorer.session.panels.search_results[0].rows] == expected


def test_only_the_displayed_images_are_opened(create_explorer, images, tmp_path):
    explorer = create_explorer([images[0], *(tmp_path / f"{index}.jpg" for index in range(999))])
    assert explorer.generation is not None
    assert get_html(explorer, "gallery").count("unreadable") == 5
    send_action(explorer, "select_example", 999)
    assert "FileNotFoundError" in get_html(explorer, "example")


def test_revisiting_a_word_runs_no_forward_pass(explorer, smolvlm):
    send_action(explorer, "select_word", 0)
    expected = get_html(explorer)
    send_action(explorer, "select_example", 1)
    send_action(explorer, "select_example", 0, wait=False)
    send_action(explorer, "select_word", 0, wait=False)
    assert get_html(explorer) == expected


def test_text_streams_and_can_be_cancelled(explorer, smolvlm):
    is_paused, is_resumed, call_count = threading.Event(), threading.Event(), 0

    def pause_second_step(activation, hook):
        nonlocal call_count
        call_count += 1
        if call_count == 2:
            is_paused.set()
            is_resumed.wait(60)

    with smolvlm.hooks([(HOOK_NAME, pause_second_step)]):
        send_action(explorer, "steer_latent", 3, wait=False)
        assert is_paused.wait(60)
        explorer.session.refresh()
        assert len(explorer.session.panels.comparison["columns"][1]["tokens"]) == 1
        send_action(explorer, "cancel_task", "edit", wait=False)
        is_resumed.set()
        explorer.wait_until_idle()
    assert call_count == 2
    assert "cancelled" in get_html(explorer, "continuation")
    assert "Edited" not in get_html(explorer, "continuation")


@pytest.mark.parametrize("error", [RuntimeError("<b>faulty"), torch.OutOfMemoryError("<b>faulty")])
def test_an_error_replaces_the_previous_text_until_a_retry(explorer, smolvlm, error):
    def raise_error(activation, hook):
        raise error

    send_action(explorer, "steer_latent", 3)
    with smolvlm.hooks([(HOOK_NAME, raise_error)]):
        send_action(explorer, "steer_latent", 3, 0.5)
    assert f"{type(error).__name__}: &lt;b&gt;faulty" in get_html(explorer, "continuation")
    assert "Edited" not in get_html(explorer, "continuation")
    send_action(explorer, "retry_task", "edit")
    assert "Edited" in get_html(explorer, "continuation")


def test_a_moved_image_is_reported(create_explorer, images, tmp_path):
    path = shutil.copy(images[0].path, tmp_path / "image.jpg")
    explorer = create_explorer([path])
    path.unlink()
    send_action(explorer, "select_word", 0)
    assert get_html(explorer, "example", "word").count("FileNotFoundError") == 3


@pytest.mark.slow
def test_changing_the_edit_removes_its_sweep(explorer):
    send_action(explorer, "toggle_head", 0, 0)
    send_action(explorer, "start_sweep", 1)
    assert "ablate head 0.0" in get_html(explorer, "sweep")
    send_action(explorer, "toggle_head", 0, 1)
    assert explorer.result is None
    assert "ablate head 0.0" not in get_html(explorer, "sweep")


def test_labels_are_stored_in_the_index_and_escaped(explorer):
    send_action(explorer, "select_latent", 3)
    send_action(explorer, "set_label", 3, "<s>cups")
    assert explorer.index.get_label(3).label == "<s>cups"
    assert "&lt;s&gt;cups" in get_html(explorer, "latent")
    assert "<s>" not in get_html(explorer)


def test_search_lists_latents_by_their_labels(explorer, monkeypatch):
    def search_exact_labels(index, query, n):
        return index.labels.query("label == @query").assign(similarity=1.0)

    monkeypatch.setattr(interp.LatentIndex, "search_labels", search_exact_labels)
    send_action(explorer, "search_text", "cups")
    for latent in (3, 4):
        send_action(explorer, "set_label", latent, "cups")
    assert [row["latent"] for row in explorer.session.panels.search_results[0].rows] == [3, 4]


@pytest.mark.slow
def test_the_model_labels_the_selected_latent(explorer):
    send_action(explorer, "select_latent", 0)
    latent = int(explorer.index.table["peak"].idxmax())
    send_action(explorer, "select_latent", latent)
    send_action(explorer, "label_latent")
    assert explorer.index.get_label(latent).source == "model-labelled"
    assert "model-labelled" in get_html(explorer, "latent")


@pytest.mark.parametrize("score", [-1, 1])
def test_unlabelled_objects_are_marked_if_the_model_denies_them(
    create_explorer, images, monkeypatch, score
):
    def detect_with_fixed_score(*arguments, **options):
        table = interp.detect_hallucinations(*arguments, **options)
        return table.assign(yes_no=score * (table["category"] == "cup"))

    monkeypatch.setattr("interp.explorer.analysis.detect_hallucinations", detect_with_fixed_score)
    tokens = create_explorer([images[1].path]).session.panels.layout.tokens
    assert {x.text for x in tokens} >= {" cup", " car"}
    assert {x.text for x in tokens if x.annotation == "suspected"} == (
        {" cup"} if score > 0 else set()
    )


def test_an_invalid_action_is_reported_and_changes_nothing(explorer):
    state = explorer.session.state
    send_action(explorer, "search_text", "64")
    assert "from 0 to 63" in explorer._error
    assert explorer.session.state == state


@pytest.mark.slow
@pytest.mark.parametrize(
    "hook_name",
    ["blocks.1.attn.hook_z", "blocks.0.hook_mlp_out", "vision_blocks.0.hook_resid_post"],
)
def test_an_sae_of_another_hook_point_is_steered_there(create_explorer, smolvlm, images, hook_name):
    width = torch.Size(smolvlm.backbone.hook_sites[hook_name].shape).numel()
    explorer = create_explorer(images[:1], build_random_sae(hook_name, width))
    for action in [("select_word", 0), ("select_latent", 2), ("steer_latent", 2)]:
        send_action(explorer, *action)
    assert {task.error for task in explorer.session.panels.tasks.values()} == {""}
    [edit] = smolvlm.condition(explorer.interventions).site_edits
    assert edit.site.name == hook_name


def test_text_only_examples_need_no_sae(create_explorer):
    explorer = create_explorer([interp.Example(None, "Name a color.")], sae=None)
    send_action(explorer, "select_word", 0)
    assert len(explorer.session.panels.head_effects.rows) == 6
    assert not explorer._error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"examples": []}, "examples is empty"), ({"sae": build_random_sae(width=8)}, "width 8")],
)
def test_invalid_arguments_are_rejected(smolvlm, images, arguments, message):
    with pytest.raises(ValueError, match=message):
        interp.Explorer(smolvlm, **{"examples": images, **arguments})


def test_a_task_that_is_no_longer_needed_never_starts():
    runner, is_released, calls = TaskRunner(lambda: None), threading.Event(), []
    runner.ensure_task("first", "Waiting", lambda: is_released.wait(60))
    runner.ensure_task("second", "Appending", lambda: calls.append("second"))
    runner.retain_tasks(["first"])
    is_released.set()
    runner.wait_until_idle()
    assert calls == []
    assert runner.get_task("first").result is True
