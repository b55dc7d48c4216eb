"""The manual's examples run as pasted, with a tiny random model and smaller sizes."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tiny_models
from PIL import Image

import interp
from interp.demo import assets

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The Python examples of the released manual, a file per page. Update them only at a release.
RELEASED_PAGES = sorted(ROOT.glob("tests/released_manual/*.txt"))
# Examples that contain one of these need an API key, other weights or a checkpoint's own code.
EXTERNAL_DEPENDENCIES = ("assemble_minigpt_v2", "OpenAIJudge", "class Example")
MAX_NEW_TOKENS = 4
MINING_IMAGE_COUNT = 20


@pytest.fixture(scope="module")
def deep_model(smolvlm):
    """The tiny SmolVLM followed by 28 identity blocks, so that layer indices up to 31 exist."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny_models.TEXT_CONFIG, "num_hidden_layers", 32)
        model = interp.HookedVLM(*tiny_models.build_tiny_smolvlm())
    for weight in model.backbone.decoder.layers[4:].parameters():
        weight.data.zero_()
    model.hf_model.load_state_dict(smolvlm.hf_model.state_dict(), strict=False)
    return model


def write_coco(directory, split):
    """Write a COCO dataset of random images, in place of a download."""
    directory = Path(directory)
    (directory / "annotations").mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(MINING_IMAGE_COUNT)]
    for image in images:
        pixels = generator.integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((320, 320)).save(directory / image["file_name"])
    # The tiny model often generates "dog" and "car", which are faithful, and "cat" and "cup".
    categories = [{"id": id_, "name": name} for id_, name in enumerate(["dog", "car", "bed"])]
    annotations = [
        {"image_id": image["id"], "category_id": category["id"], "caption": "A bed."}
        for image in images
        for category in categories
    ]
    content = json.dumps({"images": images, "categories": categories, "annotations": annotations})
    for kind in ("instances", "captions"):
        (directory / "annotations" / f"{kind}_{split}.json").write_text(content, encoding="utf-8")
    return directory


@pytest.fixture
def shrink_examples(deep_model, tmp_path, monkeypatch):
    """Replace the checkpoint, its SAE and COCO by tiny ones, and cap the generation length."""
    validate_options = interp.Options.__post_init__

    def cap_new_tokens(options):
        limit = 14 if options.record else MAX_NEW_TOKENS  # Mining needs mentions of both labels.
        object.__setattr__(options, "max_new_tokens", min(options.max_new_tokens, limit))
        validate_options(options)

    for name, layer in (("SAE_FOLDER", 24), ("GROUNDING_SAE_DIRECTORY", 18)):
        sae = tiny_models.build_random_sae(f"blocks.{layer}.hook_resid_post", d_sae=2048)
        sae.save_model(tmp_path / name)
        monkeypatch.setattr(assets, name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(interp.Options, "__post_init__", cap_new_tokens)
    monkeypatch.setattr(interp.HookedVLM, "from_pretrained", lambda *_, **__: deep_model)
    monkeypatch.setattr(interp, "download_coco", write_coco)
    monkeypatch.setattr(interp.Coco, "sample", lambda coco, *_, **__: coco[:2])
    monkeypatch.setattr(
        interp.Coco, "split", lambda coco, *sizes, **_: (coco, *[coco[:2]] * len(sizes))
    )


@pytest.fixture
def released_globals(shrink_examples, deep_model, images):
    """The names that the released manual's examples use without defining them."""
    coco = interp.load_coco(write_coco("data/coco", "val2017"))
    result = interp.compare(deep_model, images[:2], {})
    generations = [
        dataclasses.replace(generation, token_ids=(generation.token_ids * 14)[:14])
        for generation in result.generations["baseline"]
    ]
    return {
        **dict.fromkeys(["image", "left", "cat", "photo"], images[0]),
        **dict.fromkeys(["right", "dog"], images[1]),
        "interp": interp,
        "dataclasses": dataclasses,
        "model": deep_model,
        "hf_model": deep_model.hf_model,
        "processor": deep_model.processor,
        "sae": interp.load_sae(assets.SAE_FOLDER),
        "ssl": tiny_models.build_ssl(),
        "images": images[:2],
        "prompt": "Hi",
        "outs": generations,
        "out": generations[0],
        "result": result,
        "coco": coco[:2],
        "train": coco,
    }


def read_examples(page):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    return [code for code in examples if not any(name in code for name in EXTERNAL_DEPENDENCIES)]


def run_examples(page, namespace):
    for number, code in enumerate(read_examples(page), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), namespace)
    if "explorer" in namespace:  # Its threads must not outlive the fixtures.
        namespace["explorer"].wait_until_idle()


@pytest.mark.slow
@pytest.mark.usefixtures("shrink_examples")
@pytest.mark.parametrize("page", list(filter(read_examples, PAGES)), ids=lambda page: page.stem)
def test_examples_run_in_an_empty_namespace(page):
    run_examples(page, {"__name__": "__main__"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", list(filter(read_examples, RELEASED_PAGES)), ids=lambda page: page.stem
)
def test_released_examples_still_run(page, released_globals):
    run_examples(page, released_globals)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("index_file", ["README.md", "docs/site.yml"])
def test_index_lists_every_page(index_file):
    index = (ROOT / index_file).read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if page.name not in index] == []
