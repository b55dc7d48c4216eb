"""The HTML of the views and of `SteeringPanel`, parsed without a browser."""

import dataclasses
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import torch
from tiny_models import build_random_sae, build_ssl

import interp
from interp.latents.words import find_word_starts

HTML_PAYLOAD = '<s> </script><img src=x onerror="alert(1)"> &amp;'
FULL_SHADE = "background-color:rgba(255,140,0,0.700)"


class PageParser(HTMLParser):
    """Collects all tags, and the text tokens with their attributes."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.tokens, self._current_token = [], [], None
        self.feed(html)
        self.tokens.sort(key=lambda token: int(token["data-pos"]))

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.append((tag, attrs))
        if "data-pos" in attrs and ": " in attrs["title"] and attrs["class"] != "image":
            self._current_token = attrs | {
                "text": "",
                "value": float(attrs["title"].split(": ")[1]),
            }
            self.tokens.append(self._current_token)

    def handle_data(self, data):
        if self._current_token:
            self._current_token["text"] += data

    def handle_endtag(self, tag):
        self._current_token = None


@pytest.fixture(scope="module")
def generation(smolvlm, images):
    [original] = smolvlm.generate(images[0], HTML_PAYLOAD, build_ssl(), max_new_tokens=1)
    token_ids = smolvlm.tokenizer.encode(" A hot dog by a cup <image>\n")
    return dataclasses.replace(original, token_ids=token_ids)


@pytest.fixture(scope="module")
def page(smolvlm, generation, tmp_path_factory):
    view = interp.view_tokens(smolvlm, generation, build_random_sae(), 3)
    return PageParser(view.save(tmp_path_factory.mktemp("view") / "v.html").read_text("utf-8"))


def test_view_escapes_html(page):
    text = "".join(token["text"] for token in page.tokens)
    assert HTML_PAYLOAD in text
    assert "cup <image>" in text
    assert [tag for tag, _ in page.tags if tag in ("script", "s")] == ["script"]


def test_view_has_no_external_resources(page):
    assert "link" not in {tag for tag, _ in page.tags}
    assert [attrs["src"][:11] for _, attrs in page.tags if "src" in attrs] == ["data:image/"]


@pytest.mark.parametrize(("position", "shift"), [("hold", 0), ("predict", 1)])
def test_values_are_latent_activations_under_the_generations_interventions(
    smolvlm, generation, position, shift
):
    sae, token_count = build_random_sae(), len(generation.token_ids)
    _, cache = smolvlm.run_with_cache(generation)
    latents = sae.encode(cache["resid_post", 1][0]).roll(shift, 0)[-token_count:]
    latent = int(latents.sum(0).argmax())
    tokens = PageParser(
        interp.view_tokens(smolvlm, generation, sae, latent, position=position).html
    ).tokens[-token_count:]
    assert [token["value"] for token in tokens] == pytest.approx(
        latents[:, latent].tolist(), rel=1e-3
    )


@pytest.mark.parametrize("position", ["hold", "predict"])
def test_mentions_and_line_breaks_are_annotated(smolvlm, generation, position):
    view = interp.view_tokens(smolvlm, generation, build_random_sae(), 3, position=position)
    annotated_tokens = [
        (token["text"], token["class"].split()[1])
        for token in PageParser(view.html).tokens[-len(generation.token_ids) :]
        if len(token["class"].split()) > 1
    ]
    assert annotated_tokens == [
        (" hot", "hallucinated"),
        (" dog", "hallucinated"),
        (" cup", "faithful"),
        ("↵\n", "break"),
    ]


@pytest.mark.parametrize(
    ("text", "expected"), [(" An Orange suit", "ambiguous"), (" Two oranges", "hallucinated")]
)
def test_a_color_is_not_marked_as_a_hallucination(smolvlm, generation, text, expected):
    token_ids = smolvlm.tokenizer.encode(text, add_special_tokens=False)
    conditions = {"baseline": dataclasses.replace(generation, token_ids=token_ids)}
    html = interp.view_conditions(smolvlm, conditions).html
    assert set(re.findall(r'<span class="(\w+)" title=', html)) == {expected}
    assert ("can be a color" in html) == (expected == "ambiguous")


def test_recorded_activations_give_the_same_values_without_a_forward_pass(
    smolvlm, generation, monkeypatch
):
    def get_values(viewed_generation):
        html = interp.view_tokens(smolvlm, viewed_generation, build_random_sae(), 3).html
        return [token["value"] for token in PageParser(html).tokens]

    recomputed_values, [recorded] = get_values(generation), smolvlm.capture(generation, 1)
    assert any(recomputed_values)
    assert get_values(smolvlm.capture(generation, 1, "generated")[0]) == recomputed_values
    monkeypatch.setattr(smolvlm, "capture", None)
    assert get_values(recorded) == pytest.approx(recomputed_values, rel=1e-2)


def test_bos_token_is_excluded_from_the_color_scale(smolvlm, generation):
    sae = build_random_sae()

    def render_with_bos_scale(scale):
        def set_bos_activation(activations, hook):
            activations[:, 0] = scale * sae.W_enc[:, 3]

        with smolvlm.hooks([("blocks.1.hook_resid_post", set_bos_activation)]):
            page = PageParser(interp.view_tokens(smolvlm, generation, sae, 3).html)
        return page.tokens[0]["value"], [
            attrs["style"] for _, attrs in page.tags if attrs.get("data-pos", "0") != "0"
        ]

    bos_value, outlier_styles = render_with_bos_scale(1e6)
    _, reference_styles = render_with_bos_scale(0)
    assert bos_value > 1e4
    assert outlier_styles == reference_styles
    assert any(style.startswith(FULL_SHADE) for style in outlier_styles)


def test_view_supports_a_capture_without_generated_tokens(smolvlm, images):
    [captured] = smolvlm.capture(images[0], 1, prompt="Hi")
    tokens = PageParser(interp.view_tokens(smolvlm, captured, build_random_sae(), 3).html).tokens
    roles = [token["class"].split()[0] for token in tokens]
    assert roles == [role for role in captured.roles if role != "image"]


def test_invalid_latent_or_sae_is_rejected(smolvlm, generation):
    for sae, latent, message in [
        (build_random_sae(), 64, "from 0 to 63"),
        (build_random_sae(width=8), 0, "width 8"),
        (build_random_sae(hook_name=None), 0, "Pass layer="),
    ]:
        with pytest.raises(ValueError, match=message):
            interp.view_tokens(smolvlm, generation, sae, torch.tensor(latent))


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: pd.Series(values, index=values + 10),
        lambda values: pd.Series(values, dtype="Int64"),
        lambda values: pd.DataFrame({"column": values}),
        lambda values: values[::-1].copy()[::-1],
        lambda values: list(torch.tensor(values).float().requires_grad_()),
        iter,
    ],
)
def test_view_values_accepts_columns_and_reversed_arrays(smolvlm, generation, convert):
    values = np.arange(len(generation.token_ids))
    tokens = PageParser(interp.view_values(smolvlm, generation, convert(values)).html).tokens
    assert [token["value"] for token in tokens] == values.tolist()


def test_view_values_rejects_text(smolvlm, generation):
    with pytest.raises(TypeError, match="'Values' must hold only numbers"):
        interp.view_values(smolvlm, generation, ["a"] * len(generation.token_ids))


def test_view_tokens_accepts_a_search_table(smolvlm, generation):
    table = pd.DataFrame({"latent": [7, 2], "logit": [0.5, 0.1]})
    sae = build_random_sae()
    assert interp.view_tokens(smolvlm, generation, sae, table).title == "Latents 7, 2"
    with pytest.raises(ValueError, match="needs a 'latent' column"):
        interp.view_tokens(smolvlm, generation, sae, table[["logit"]])


def test_view_tokens_shades_the_patches_of_a_vision_sae(smolvlm, generation):
    name = "vision_blocks.0.hook_resid_post"
    [capture] = smolvlm.capture(generation, name)
    sae = build_random_sae(name, capture.activations[name].shape[1])
    latents = sae.encode(capture.activations[name])
    latent = int(latents.sum(0).argmax())
    page = PageParser(interp.view_tokens(smolvlm, generation, sae, latent).html)
    titles = [attrs["title"] for _, attrs in page.tags if attrs.get("class") == "image"]
    values = [float(title.split(": ")[1]) for title in titles]
    assert values == pytest.approx(latents[:, latent].tolist(), rel=1e-3)


@pytest.mark.parametrize("name", ["smolvlm", "tiled"])
def test_only_messages_and_generated_text_are_outside_the_collapsed_template(
    get_tiny_model, images, name
):
    model = get_tiny_model(name)
    [output] = model.capture(images[0], 0, prompt="Hi there", continuation="A cup")
    html = interp.view_values(model, output, range(len(output.roles))).html
    tokens = PageParser(html.split("<details")[0]).tokens
    assert "".join(token["text"] for token in tokens).split() == ["Hi", "there", "A", "cup"]


def test_words_span_their_tokens():
    texts = [" A", " cer", "amic", " m", "ug", ",", "", "é", "\n", "猫", "犬"]
    assert find_word_starts(texts) == [0, 1, 1, 3, 3, 5, 6, 6, 8, 9, 10]


def test_every_token_of_every_word_selects_an_attribution(smolvlm, generation):
    token_ids = smolvlm.tokenizer.encode(" A ceramic mug, a stoneware mug")
    assert len(token_ids) > 7
    attribution = interp.attribute(smolvlm, dataclasses.replace(generation, token_ids=token_ids))
    page = PageParser(interp.view_attribution(attribution).html)
    cells = [attrs for _, attrs in page.tags if attrs.get("class", "").startswith("generated")]
    unselectable_ids = [
        x for x, attrs in zip(token_ids, cells, strict=True) if "data-query" not in attrs
    ]
    assert smolvlm.tokenizer.decode(unselectable_ids) == ","
    assert len({attrs.get("data-query") for attrs in cells} - {None}) == 6


def test_unconverged_integrated_gradients_are_reported(smolvlm, generation):
    with pytest.warns(UserWarning, match="did not converge within steps=3"):
        attribution = interp.attribute(
            smolvlm, generation, "integrated_gradients", tokens=1, steps=3
        )
    difference = attribution.logits - attribution.baseline_logits
    error = float(attribution.scores["integrated_gradients"].sum() - difference)
    assert attribution.integration_errors == {1: pytest.approx(error)}
    assert f"off by {error:+.2g} logits" in interp.view_attribution(attribution).html


@pytest.mark.parametrize(
    ("position", "phrase"), [("predict", "on the token before"), ("hold", "on")]
)
def test_mention_rates_name_the_position_that_was_read(smolvlm, images, position, phrase):
    sae, store = (
        build_random_sae(),
        interp.store_activations(smolvlm, images[:2], 1, max_new_tokens=4),
    )
    mentions = interp.collect_mentions(
        smolvlm, store, 1, position=position, label=lambda _, texts: [False] * len(texts)
    )
    rate = 100 * (sae.encode(mentions.activations)[:, 3] > 0).double().mean()
    html = interp.view_latents(interp.index_latents(smolvlm, sae, store), 3, mentions).html
    assert f"Fires {phrase} {rate:.3g}% of faithful words" in html


def test_latent_page_marks_a_moved_image(smolvlm, images, tmp_path):
    path = shutil.copy(images[0].path, tmp_path / "moved.jpg")
    index = interp.index_latents(smolvlm, build_random_sae(), [path, images[1]], max_new_tokens=1)
    path.unlink()
    html = interp.view_latents(index, index.table["image_rate"].idxmax()).html
    assert html.count("image file not found") == 1


@pytest.fixture
def panel(smolvlm, images, tmp_path):
    path = shutil.copy(images[0].path, tmp_path / "image.jpg")
    panel = interp.SteeringPanel(smolvlm, path, build_random_sae(), 3, max_new_tokens=8)
    panel.layer.value, panel.strength.value = 2, -0.8
    panel.button.click()
    return panel


def test_panel_applies_its_control_values(smolvlm, images, panel):
    assert panel.steer == interp.Steer(build_random_sae().W_dec[3], 2, -0.8, norm_scaled=True)
    [generation] = smolvlm.generate(images[0], interventions=panel.steer, max_new_tokens=8)
    assert panel.generation.token_ids == generation.token_ids
    assert "strength -0.80" in panel.output.value


def test_panel_removes_the_caption_when_a_control_changes(panel):
    panel.strength.value = 0.4
    assert "strength" not in panel.output.value


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("<b>faulty"), "RuntimeError: &lt;b&gt;faulty"),
        (torch.OutOfMemoryError("no memory"), "The device is out of memory"),
        (KeyboardInterrupt(), "Interrupted"),
    ],
)
def test_panel_replaces_the_caption_with_an_error(smolvlm, panel, error, message):
    def raise_error(activation, hook):
        raise error

    with smolvlm.hooks([("blocks.1.hook_resid_post", raise_error)]):
        panel.button.click()
    assert message in panel.output.value
    assert "strength -0.80" not in panel.output.value


def test_panel_reports_a_moved_image(panel):
    panel.generation.image.unlink()
    panel.button.click()
    assert "FileNotFoundError" in panel.output.value
