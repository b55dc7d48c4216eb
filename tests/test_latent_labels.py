"""Naming latents, scoring the labels, and storing, editing and searching them."""

import base64
import io
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sae_lens import StandardSAE, StandardSAEConfig
from tiny_models import D_MODEL, build_random_sae

import interp
from interp.latents.labelling.evidence import select_evidence
from interp.latents.labelling.held_out import HeldOutExample
from interp.latents.labelling.labellers import ModelLabeller, Question, parse_probability
from interp.latents.labelling.masks import InstanceMasks
from interp.latents.labelling.prompts import MAX_LABEL_LENGTH, parse_label
from interp.runs.options import RunOptions

COLORS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
RED, GREEN, BLUE, DOG, DEAD = range(5)

pytestmark = pytest.mark.usefixtures("disable_gradients")


def get_color(image):
    return list(COLORS)[int(np.argmax(image.convert("RGB").getpixel((9, 9))))]


def answer_correctly(image, prompt):
    """Name a collage's color or the marked word, and rate a label as 90 if it is that name."""
    name = get_color(image) if image else prompt.split("[")[1].split("]")[0]
    if "probability" in prompt:
        return "90" if f'"{name}"' in prompt else "10"
    return f'"{name}".\nIt is in every example.'


@pytest.fixture(scope="module")
def generations(smolvlm, tmp_path_factory):
    """Four images of each color. Every other caption has the word "dog"."""
    directory, paths = tmp_path_factory.mktemp("colors"), []
    for index, color in enumerate([*COLORS.values()] * 4):
        paths.append(directory / f"{index}.png")
        Image.new("RGB", (64, 64), tuple(max(x, index) for x in color)).save(paths[-1])
    words = "one two three four five six seven eight nine ten red blue".split()  # noqa: SIM905
    captions = [f"A {word} {['dog', 'cat'][i % 2]} sits" for i, word in enumerate(words)]
    return smolvlm.capture(paths, "hook_embed", continuation=captions)


@pytest.fixture
def index(smolvlm, generations):
    """An index of an SAE whose latents detect each color and the token "dog", and a dead one."""
    dog_position = len(generations[0].prompt_ids) + 2
    states = torch.cat([x.activations["hook_embed"] for x in generations]).double()
    targets = torch.zeros(len(generations), len(generations[0].roles), 5).double()
    is_image = torch.tensor([role == "image" for role in generations[0].roles])
    for number in range(len(generations)):
        targets[number, is_image, number % 3] = 1
        targets[number, dog_position, DOG] = number % 2 == 0
    sae = StandardSAE(StandardSAEConfig(d_in=D_MODEL, d_sae=5, apply_b_dec_to_input=False))
    sae.cfg.metadata.hook_name = "hook_embed"
    targets = targets.flatten(0, 1)

    def look_up_targets(vectors):
        return targets[torch.cdist(vectors.double(), states).argmin(1)].float()

    sae.encode = look_up_targets
    return interp.index_latents(smolvlm, sae, generations)


@pytest.fixture
def label(smolvlm, index, generations):
    def label_latents(latents=(RED, GREEN, BLUE, DOG), **options):
        options = {"labeller": answer_correctly, "images": generations, **options}
        return interp.label_latents(smolvlm, index, latents, progress=False, **options)

    return label_latents


def test_correct_labels_detect_their_latents_and_control_labels_do_not(label):
    table = label()
    assert table["label"].tolist() == ["red", "green", "blue", "dog"]
    assert table["detection_auroc"].tolist() == [1.0] * 4
    assert (table["control_auroc"] <= 0.5).all()
    assert set(table["source"]) == {"model-labelled"}


def test_images_that_the_labeller_saw_do_not_score_the_latent(label, index, monkeypatch):
    shown_paths = [path for path, _ in select_evidence(index, RED).patches]
    monkeypatch.chdir(shown_paths[0].parent)
    table = label(RED, images=[f"{number}.png" for number in range(12)])
    assert len(shown_paths) == 2
    assert table[["positive_count", "negative_count"]].to_numpy().tolist() == [[2, 8]]


def test_the_default_images_are_those_of_the_index(label):
    assert label([RED, GREEN], images=None)["detection_auroc"].tolist() == [1.0, 1.0]


def test_a_latent_that_never_fired_gets_no_label(label, index):
    table = label([DEAD, RED])
    assert table["label"].tolist() == ["", "red"]
    assert index.get_label(DEAD) is None


def test_an_edited_label_is_scored_and_not_replaced(label, index):
    index.set_label(RED, "green")
    row = label(RED).iloc[0]
    assert (row["label"], row["source"]) == ("green", "edited")
    assert row["detection_auroc"] < 0.5


def test_editing_a_label_drops_its_scores(label, index):
    label(RED)
    index.set_label(RED, "crimson")
    assert index.get_label(RED) == interp.LatentLabel("crimson", "edited")


def test_labels_are_saved_with_the_index(label, index, tmp_path):
    label([RED, DOG])
    index.set_label(BLUE, "<b>sky</b>")
    loaded = interp.load_index(index.save(tmp_path / "index"), index.model, index.sae)
    assert loaded.labels["latent"].tolist() == [RED, BLUE, DOG]
    assert loaded.labels.equals(index.labels)


def test_replies_without_a_probability_are_left_out_with_a_warning(label):
    def refuse_blue_images(image, prompt):
        is_refused = "probability" in prompt and get_color(image) == "blue"
        return "I cannot say." if is_refused else answer_correctly(image, prompt)

    with pytest.warns(UserWarning, match="state no probability"):
        table = label(RED, labeller=refuse_blue_images, example_count=12)
    assert table[["detection_auroc", "negative_count"]].to_numpy().tolist() == [[1, 4]]


def test_the_loaded_model_resumes_without_running_a_request_again(smolvlm, images, count_computed):
    index = interp.index_latents(smolvlm, build_random_sae(), images, max_new_tokens=4)
    latents = index.table["peak"].nlargest(2).index
    first = interp.label_latents(smolvlm, index, latents, max_new_tokens=4, example_count=2)
    assert first["detection_auroc"].notna().any()
    count_computed()
    second = interp.label_latents(smolvlm, index, latents, max_new_tokens=4, example_count=2)
    assert count_computed() == 0
    assert second.equals(first)


def test_the_loaded_model_rates_by_the_log_odds_of_yes(smolvlm, images):
    questions = [Question(images[0], "A dog?"), Question(None, "A cat?")]
    yes_ids, no_ids = smolvlm.vocabulary.yes_and_no_ids
    logits = [smolvlm(x.image, f"{x.text} Answer yes or no.")[0, -1] for x in questions]
    expected = [float(x[yes_ids].logsumexp(0) - x[no_ids].logsumexp(0)) for x in logits]
    actual = ModelLabeller(smolvlm, RunOptions(store=False)).score_questions(questions)
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_a_server_labels_latents_and_is_not_asked_twice(label, monkeypatch):
    prompts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            *parts, text = body["messages"][0]["content"]
            data = [base64.b64decode(x["image_url"]["url"].split(",")[1]) for x in parts]
            reply = answer_correctly(data and Image.open(io.BytesIO(data[0])), text["text"])
            prompts.append(text["text"])
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

        def log_message(self, *args):
            pass

    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        labeller = interp.OpenAIJudge("mock", f"http://127.0.0.1:{server.server_port}/v1")
        table = label([RED, DOG], labeller=labeller, example_count=2)
        prompts.clear()
        assert label([RED, DOG], labeller=labeller, example_count=2).equals(table)
        server.shutdown()
    assert not prompts
    rows = table[["label", "labeller", "detection_auroc"]].to_numpy().tolist()
    assert rows == [["red", "mock", 1], ["dog", "mock", 1]]


@pytest.fixture
def annotations(tmp_path):
    """In each image, a dog covers the left half, and a crowd of people the right quarter."""
    dog, people = [[0, 0, 32, 0, 32, 64, 0, 64]], {"size": [64, 64], "counts": [48 * 64, 16 * 64]}
    content = {
        "categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "person"}],
        "images": [
            {"id": x, "file_name": f"{x}.png", "width": 64, "height": 64} for x in range(12)
        ],
        "annotations": [
            {"image_id": x, "category_id": category_id, "segmentation": segmentation}
            for x in range(12)
            for category_id, segmentation in ((1, dog), (2, people))
        ],
    }
    (tmp_path / "instances.json").write_text(json.dumps(content))
    return tmp_path / "instances.json"


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a puppy", (0.5, 0.0)), ("cats", (0.0, 0.25)), ("the sky", (None, None))],
)
def test_mask_iou_compares_the_active_patches_with_the_named_class(annotations, text, expected):
    example = HeldOutExample(1.0, "0.png", None, ((0, 0, 32, 16), (0, 16, 32, 32)))
    assert InstanceMasks(annotations).compute_ious(text, [example]) == expected


def test_a_latent_that_fires_on_every_patch_has_the_iou_of_its_class_area(
    label, index, annotations
):
    index.set_label(RED, "dog")
    row = label(RED, annotations=annotations).iloc[0]
    assert (row["mask_iou"], row["control_iou"]) == (0.5, 0.25)


def test_annotations_of_other_images_are_rejected(label, annotations, images, forbid_preprocessing):
    with pytest.raises(ValueError, match="lists none"):
        label(annotations=annotations, images=images)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("85", 85), ("**7.5%**", 7.5), ("90/100", 90), ("Yes.", 100), ("no, it is not", 0)],
)
def test_a_stated_probability_is_parsed(reply, expected):
    assert parse_probability(reply) == expected


@pytest.mark.parametrize("reply", ["", "Nothing", "20 or 30", "-5", "101"])
def test_an_ambiguous_reply_has_no_probability(reply):
    assert math.isnan(parse_probability(reply))


@settings(max_examples=50)
@given(st.text())
def test_any_reply_gives_a_short_label_of_one_line(reply):
    text = parse_label(reply)
    assert len(text) <= MAX_LABEL_LENGTH
    assert "\n" not in text


@pytest.mark.slow
def test_search_finds_labels_by_meaning(index):
    for latent, text in enumerate(["a dog", "railway tracks", "slices of pizza", "the blue sky"]):
        index.set_label(latent, text)
    found = [index.search_labels(query, 1)["latent"][0] for query in ("puppy", "train", "food")]
    assert found == [0, 1, 2]


def test_searching_an_index_without_labels_loads_no_embedder(index):
    assert index.search_labels("dog", embedder="/missing").empty


def test_generations_are_indexed_without_generating_again(smolvlm, images):
    generations = smolvlm.generate(images[:2], max_new_tokens=4)
    actual = interp.index_latents(smolvlm, build_random_sae(), generations)
    expected = interp.index_latents(smolvlm, build_random_sae(), images[:2], max_new_tokens=4)
    np.testing.assert_allclose(actual.table, expected.table, rtol=1e-3)
