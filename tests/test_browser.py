"""The views in Chromium, also in JupyterLab. These tests are skipped if it is not on the PATH."""

import dataclasses
import shutil
from contextlib import contextmanager

import pytest
import torch
from jupyter_lab import JupyterLab
from synthetic_results import build_scored_result
from tiny_models import build_random_sae, build_ssl

import interp
from interp.experiments.result import Caption
from interp.explorer.rendering import read_asset

HTML_PAYLOAD = "<s> </script><!-- <img src=x onerror=alert(1)> ' \" &amp;"
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)


@pytest.fixture
def open_views(browser, tmp_path):
    """Return a function that opens views on one page. Fail on any request, error or dialog."""
    page, errors = browser.new_page(offline=True), []
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url),
    )
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog.dismiss() or "dialog"))

    def open_page(*views):
        page.goto(
            interp.View("Views", "".join(view.html for view in views))
            .save(tmp_path / "v.html")
            .as_uri()
        )
        return page

    yield open_page
    page.close()
    assert not errors


@pytest.fixture(scope="module")
def generation(smolvlm, images):
    [original] = smolvlm.generate(images[0], HTML_PAYLOAD, build_ssl(), max_new_tokens=1)
    return dataclasses.replace(
        original, token_ids=smolvlm.tokenizer.encode(f" A dog by a cup {HTML_PAYLOAD}\n\nSo")
    )


def get_hovered_value(page, cell):
    cell.hover()
    return float(page.locator("[data-pos]:hover").get_attribute("title").split(": ")[1])


def test_buttons_switch_series_independently_per_view(open_views, smolvlm, generation):
    values = {
        "up": torch.arange(len(generation.token_ids)),
        HTML_PAYLOAD: -2 * torch.arange(len(generation.token_ids)),
    }
    view = interp.view_values(smolvlm, generation, values)
    page = open_views(view, view)
    first_view, second_view = (page.locator(".interp").nth(view_index) for view_index in range(2))
    second_view.get_by_role("button", name=HTML_PAYLOAD).click()
    hovered_values = [
        get_hovered_value(page, root.locator(".generated").nth(3))
        for root in (first_view, second_view)
    ]
    assert hovered_values == [3, -6]
    colors = [
        root.locator(".generated").last.evaluate("e => getComputedStyle(e).backgroundColor")
        for root in (first_view, second_view)
    ]
    assert colors == ["rgba(255, 140, 0, 0.7)", "rgba(40, 130, 220, 0.7)"]


def test_markup_and_line_breaks_are_displayed_as_text(open_views, smolvlm, generation):
    page = open_views(interp.view_values(smolvlm, generation, range(len(generation.token_ids))))
    assert page.locator(".text").inner_text().count(HTML_PAYLOAD) == 2
    assert page.locator(".text .break").count() == 2


@pytest.mark.parametrize("name", ["llava", "tiled", "llava_next"])
def test_no_patch_covers_another(open_views, get_tiny_model, images, name):
    model = get_tiny_model(name)
    [captured] = model.capture(images[0], 0)
    page = open_views(interp.view_values(model, captured, range(len(captured.roles))))
    topmost_positions = page.locator(".image").evaluate_all(
        """cells => cells.map(cell => {
            const {x, y, width, height} = cell.getBoundingClientRect();
            return Number(document.elementFromPoint(x + width / 2, y + height / 2).dataset.pos);
        })"""
    )
    assert topmost_positions == [position for position, box in enumerate(captured.boxes) if box]


def test_keyboard_selects_a_word_and_reads_its_value(open_views, smolvlm, generation):
    attribution = interp.attribute(smolvlm, generation, "attention")
    page = open_views(interp.view_attribution(attribution))
    for key in ["Tab", "Tab", "ArrowRight", "Enter", "ArrowLeft"]:
        page.keyboard.press(key)
    assert page.locator("[data-query][aria-pressed=true]").inner_text() == " by"
    expected = attribution.table(2)["attention"].iloc[-1]
    assert float(page.locator(".readout").inner_text().split(": ")[1]) == pytest.approx(
        expected, rel=1e-3
    )


def test_clicking_a_token_displays_its_scores(open_views, smolvlm, generation):
    attribution = interp.attribute(
        smolvlm, generation, ["attention", "occlusion"], sae=build_random_sae()
    )
    page = open_views(
        interp.view_attribution(attribution),
        interp.view_tokens(smolvlm, generation, build_random_sae(), [1, 2]),
    )
    view = page.locator(".heatmap").first
    assert view.locator("[data-query][aria-pressed=true]").inner_text() == " dog"
    view.locator(".generated").nth(4).click()
    for method, scores in attribution.scores.items():
        view.get_by_role("button", name=method, exact=True).click()
        displayed_score = get_hovered_value(page, view.locator("[data-pos='20']"))
        assert displayed_score == pytest.approx(float(scores[4, 20]), rel=0.01)
    assert (
        f": {attribution.latents.query('token == 4')['latent'].iloc[0]} ("
        in view.locator(".note").inner_text()
    )


def test_latent_button_displays_its_page(open_views, smolvlm, images):
    sae, store = (
        build_random_sae(),
        interp.store_activations(smolvlm, images, 1, prompt=HTML_PAYLOAD, max_new_tokens=40),
    )
    mentions = interp.collect_mentions(
        smolvlm, store, 1, label=lambda _, token_texts: ["a" in text for text in token_texts]
    )
    scores, index = (
        interp.score_latents(sae, mentions),
        interp.index_latents(smolvlm, sae, store),
    )
    page = open_views(interp.view_latents(index, scores, mentions, n=2))
    page.locator("button").nth(2).click()
    visible_section = page.locator("section:visible")
    assert (
        visible_section.locator(".name b").inner_text()
        == f"Latent {scores.table['latent'].iloc[-1]}"
    )
    assert visible_section.locator("figure").count() == len(
        index.patches(scores.table["latent"].iloc[-1])
    )
    assert "% of hallucinated words" in visible_section.inner_text()


def test_promoted_tokens_wrap_inside_their_column(open_views, smolvlm, images):
    index = interp.index_latents(smolvlm, build_random_sae(), images[:1], max_new_tokens=1)
    page = open_views(interp.view_latents(index, 0))
    tokens = page.locator("[title^='direct effect']")
    tokens.evaluate_all("tokens => tokens.forEach(token => token.textContent = ' precaution')")
    page.set_viewport_size({"width": 600, "height": 800})
    assert tokens.count() > 5
    assert page.evaluate("document.documentElement.scrollWidth") == 600


def test_conditions_split_after_their_common_prefix(open_views, smolvlm, generation):
    diverging_generation = dataclasses.replace(
        generation, token_ids=generation.token_ids[:3] + smolvlm.tokenizer.encode(" the sea")
    )
    page = open_views(
        interp.view_conditions(smolvlm, {"one": generation, HTML_PAYLOAD: diverging_generation})
    )
    assert page.locator(".shared").inner_text() == " A dog by"
    assert page.locator(".columns > div").all_inner_texts()[1] == f"{HTML_PAYLOAD}\n the sea"


def test_lens_escapes_its_tokens(open_views, smolvlm, generation):
    lens = interp.logit_lens(smolvlm, generation, roles="generated", layers=[1, 3])
    page = open_views(interp.view_lens(smolvlm, lens))
    assert page.locator(".lens td").count() == 2 * len(generation.token_ids)


def test_identical_conditions_display_one_text(open_views, smolvlm, generation):
    page = open_views(
        interp.view_conditions(smolvlm, {"one": generation, HTML_PAYLOAD: generation})
    )
    assert page.locator(".conditions b").all_inner_texts() == [
        f"The same under one, {HTML_PAYLOAD}"
    ]


def test_lens_labels_stay_visible_when_scrolled(open_views, smolvlm, generation):
    page = open_views(interp.view_lens(smolvlm, interp.logit_lens(smolvlm, generation)))
    page.set_viewport_size({"width": 300, "height": 800})
    scroller = page.locator(".scroller")
    assert all(scroller.evaluate("e => (e.scrollTo(1e4, 1e4), [e.scrollLeft, e.scrollTop])"))
    assert page.locator("thead th").last.bounding_box()["y"] == pytest.approx(
        scroller.bounding_box()["y"], abs=1
    )
    assert page.locator("tbody th").last.bounding_box()["x"] == pytest.approx(
        scroller.bounding_box()["x"], abs=1
    )


def test_head_button_displays_its_attention(open_views, smolvlm, generation):
    page = open_views(interp.view_heads(smolvlm, generation, 1))
    page.get_by_role("button", name="Head 1").click()
    page.locator(".generated").nth(2).click()
    pattern = smolvlm.run_with_cache(generation)[1]["pattern", 1][0, 1]
    expected = float(pattern[len(generation.prompt_ids) + 2, 8])
    assert get_hovered_value(page, page.locator("[data-pos='8']")) == pytest.approx(
        expected, rel=1e-3
    )


def test_view_of_512_tokens_is_under_one_megabyte(llava, images):
    [generation] = llava.generate(images[1], max_new_tokens=1)
    generation = dataclasses.replace(generation, token_ids=list(range(1000, 1512)))
    attribution = interp.attribute(llava, generation, "attention", sae=build_random_sae())
    for view in (
        interp.view_attribution(attribution),
        interp.view_tokens(llava, generation, build_random_sae(), range(8)),
    ):
        assert len(view.html.encode()) < 1e6


@pytest.fixture
def report_page(open_views, images):
    """A report of 14 conditions at 600 pixels, with markup in every text that a user supplies."""
    examples = [interp.Example(images[0], HTML_PAYLOAD, {HTML_PAYLOAD: HTML_PAYLOAD})]
    names = ["baseline", *(f"{index} {HTML_PAYLOAD}" for index in range(14))]
    generations = {x: [Caption(x, [5 * index % 16], True)] for index, x in enumerate(names)}
    result = interp.Result(examples, generations, settings={HTML_PAYLOAD: HTML_PAYLOAD})
    metrics = {HTML_PAYLOAD: lambda generation, _: generation.token_ids[0]}
    page = open_views(interp.report(result.compute_metrics(metrics)))
    page.set_viewport_size({"width": 600, "height": 800})
    return page


def test_report_fits_600_pixels_and_escapes_text(report_page):
    assert report_page.evaluate("document.documentElement.scrollWidth") == 600
    assert report_page.locator("s, img[onerror]").count() == 0


def test_report_table_sorts_numerically_by_keyboard(report_page):
    report_page.locator("thead button").nth(1).press("Enter")
    cells = report_page.locator("tbody td:nth-child(2)")
    values = cells.evaluate_all("cells => cells.map(cell => Number(cell.dataset.value))")
    assert values == sorted(5 * index % 16 for index in range(15))


def test_report_filters_rows_and_switches_the_compared_condition(report_page):
    report_page.get_by_label("Filter conditions").fill("13 <s>")
    report_page.get_by_label("Beside the baseline").select_option(f"1 {HTML_PAYLOAD}")
    assert report_page.locator("tbody tr:visible").count() == 1
    assert report_page.locator(".output:visible").all_inner_texts() == [
        "baseline",
        f"1 {HTML_PAYLOAD}",
    ]


RENDER_IN_SHADOW_TREE = """async ([source, state]) => {
    const url = `data:text/javascript,${encodeURIComponent(source)}`;
    const host = document.body.appendChild(document.createElement("div"));
    const model = { get: (name) => state[name], on: () => {} };
    (await import(url)).default.render({ model, el: host.attachShadow({ mode: "open" }) });
}"""


def test_explorer_report_sorts_inside_a_shadow_tree_as_in_marimo(open_views):
    report = interp.report(build_scored_result({"baseline": [1, 1], "a": [0, 0]}), max_examples=0)
    state = {"_region_names": ["sweep"], "_sweep_html": report.html, "_live_marker": ""}
    page = open_views()
    page.evaluate(RENDER_IN_SHADOW_TREE, [read_asset("explorer.js"), state])
    page.locator("thead button").nth(1).click()
    assert page.locator("tbody th").all_inner_texts() == ["a", "baseline"]


NOTEBOOK_CELLS = [
    f"""
import pathlib, torch, interp
from interp.demo.assets import photos
from tiny_models import build_random_sae, build_tiny_smolvlm

def raise_if_requested(activation, hook):
    if pathlib.Path("out_of_memory").exists():
        raise torch.OutOfMemoryError("<s>simulated")

model, sae, images = interp.HookedVLM(*build_tiny_smolvlm()), build_random_sae(), photos()
model.add_hook("blocks.3.hook_resid_post", raise_if_requested)
[generation] = model.generate(images[1], {HTML_PAYLOAD + " $x$"!r}, max_new_tokens=4)
interp.view_values(model, generation, range(len(generation.roles)))""",
    "interp.view_heads(model, generation, 1)",
    "interp.SteeringPanel(model, images[1], sae, 3, max_new_tokens=4)",
    "explorer = interp.Explorer(model, images[1:3], sae, max_new_tokens=8)\nexplorer",
]


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    """A notebook whose cells have run. Its tests share one kernel, and the last two end it."""
    with JupyterLab(browser, tmp_path_factory.mktemp("lab")) as lab:
        lab.run_notebook(NOTEBOOK_CELLS)
        lab.page.locator(".explorer [data-query]").first.wait_for()
        yield lab


@pytest.fixture
def explorer(lab):
    return lab.page.locator(".explorer:not(.static)")


@contextmanager
def simulate_out_of_memory(lab):
    (path := lab.directory / "out_of_memory").touch()
    try:
        yield
    finally:
        path.unlink()


def test_panel_replaces_its_caption_with_an_error_in_jupyterlab(lab):
    panel = lab.page.locator(".widget-vbox")
    panel.get_by_role("button", name="Steer").click()
    panel.get_by_text("strength 0.20").wait_for()
    panel.get_by_role("button", name="Steer").wait_for()
    with simulate_out_of_memory(lab):
        panel.get_by_role("button", name="Steer").click()
        assert "OutOfMemoryError: <s>simulated" in panel.get_by_role("alert").inner_text()
    assert "strength 0.20" not in panel.inner_text()


def test_keyboard_leads_from_a_word_to_a_downloaded_report(lab, explorer):
    explorer.locator(".text [tabindex='0']").press("End")
    lab.page.keyboard.press("Enter")
    explorer.get_by_role("button", name="Ablate all").press("Enter")
    explorer.locator(".region-word + .region-edit").get_by_text("ablate latent").first.wait_for()
    explorer.get_by_label("Example count").press("Enter")
    with lab.page.expect_download() as download:
        explorer.get_by_role("button", name="Download report").press("Enter")
    assert "ablate latent" in download.value.path().read_text("utf-8")
    assert explorer.locator(".report[data-ready]").count() == 1


def test_explorer_displays_an_error_and_retries_in_jupyterlab(lab, explorer):
    with simulate_out_of_memory(lab):
        explorer.get_by_role("button", name="Steer latent").first.click()
        assert "OutOfMemoryError: <s>simulated" in explorer.get_by_role("alert").inner_text()
    assert "Edited" not in explorer.inner_text()
    assert explorer.locator(".report").count() == 0
    explorer.get_by_role("button", name="Retry").click()
    explorer.get_by_text("Edited", exact=True).wait_for()


def test_dragging_and_the_keyboard_select_the_same_box(lab, explorer):
    patches = explorer.locator(".image")
    patches.first.scroll_into_view_if_needed()
    first, last = patches.first.bounding_box(), patches.nth(1).bounding_box()
    lab.page.mouse.move(last["x"] + last["width"], last["y"] + last["height"])
    lab.page.mouse.down()
    lab.page.mouse.move(first["x"], first["y"])
    lab.page.mouse.up()
    dragged_box = explorer.locator(".search-box").bounding_box()
    explorer.get_by_label("Search latents").press("Enter")
    explorer.locator(".search-box").wait_for(state="detached")
    patches.first.press("Shift+ArrowRight")
    lab.page.keyboard.press("Enter")
    selected_box = explorer.locator(".search-box").bounding_box()
    for name in ("width", "height"):
        assert selected_box[name] == pytest.approx(dragged_box[name], abs=2)
    explorer.locator(".search-results button").first.wait_for()


def test_downloaded_page_has_the_state_and_fits_600_pixels(lab, explorer, open_views):
    with lab.page.expect_download() as download:
        explorer.get_by_role("button", name="Download page").click()
    page = open_views(interp.View("Explorer", download.value.path().read_text("utf-8")))
    page.set_viewport_size({"width": 600, "height": 800})
    assert page.locator(".heads").inner_text().split()[:4] == [
        "head",
        "exact",
        "estimated",
        "layer",
    ]
    assert page.locator("[data-action]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 600


def test_reloaded_notebook_displays_the_last_states_without_a_kernel(lab):
    lab.page.locator(".static .search-results table").wait_for(state="attached")
    assert lab.page.locator(".interp-snapshot:visible").count() == 0
    page = lab.reopen_without_kernel(is_trusted=True)
    page.locator(".static .heads").wait_for()
    assert page.locator(".interp-snapshot:visible").count() == 2
    assert "widget" not in page.locator(".jp-Notebook").inner_text()


def test_untrusted_notebook_keeps_its_shading(lab):
    page = lab.reopen_without_kernel(is_trusted=False)
    page.locator(".static .heads").wait_for()
    assert page.locator(".interp style, .interp [data-pos]").count() == 0
    assert HTML_PAYLOAD + " $x$" in page.locator(".heatmap .text").first.inner_text()
    assert page.get_by_text("Trust this notebook").is_visible()
    assert page.locator(".heatmap :is(.scripted, .negative-legend):visible").count() == 0
    for view in page.locator(".heatmap, .explorer").all():
        for cells in (view.locator(".image"), view.locator(".generated")):
            assert cells.evaluate_all("cells => cells.some(cell => cell.style.backgroundColor)")
        assert view.locator(".image").first.bounding_box()["width"] > 10
