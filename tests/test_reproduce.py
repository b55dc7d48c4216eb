"""Run every experiment of both papers on a small random model."""

import copy
import json
import shutil
from importlib.resources import files
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import D_MODEL, SMOLVLM_ID, build_random_sae, build_ssl

import interp
from interp.cli.main import main
from interp.papers.reproduce import EXPERIMENTS
from interp.papers.settings import PUBLISHED_SAE
from interp.sae.rows import read_rows

COMMIT = "0" * 40
PUBLISHED = pd.read_csv(files("interp.papers") / "published.csv", comment="#")


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_experiment_has_a_row_for_each_published_value(smolvlm, coco, data, name, tmp_path):
    arguments = (
        {"sae": build_random_sae(), "limit": 2}
        if name == "ssl-latents"
        else {"ssl": build_ssl(), "limit": 2}
    )
    if name == "ssl-judge":
        arguments |= {
            "questions": data / "llava_bench",
            "judge": lambda *_: "Accuracy: 5 5 Detailedness: 4 4",
        }
    max_new_tokens = 60 if name in ("ssl-latents", "skip-breaks") else 3
    images = coco if name == "ssl-latents" else coco[:12]
    reproduction = interp.reproduce(
        name, smolvlm, images, max_new_tokens=max_new_tokens, **arguments
    )
    published = PUBLISHED[PUBLISHED["experiment"] == name]
    assert set(published["row"]) <= set(reproduction.table.iloc[:, 0])
    assert set(published["score"]) <= set(reproduction.table)
    assert len(reproduction.table) > 1
    assert "published" not in repr(reproduction)
    if figure := reproduction.plot():
        figure.savefig(tmp_path / "figure.png", dpi=20)


@pytest.fixture(scope="module")
def paper_reproduction(llava, coco):
    model = rename_model(llava, "llava-hf/llava-1.5-7b-hf")
    return interp.reproduce("skip-greedy", model, coco, limit=1, max_new_tokens=2, record=0)


def test_a_paper_model_gets_its_published_values(paper_reproduction):
    assert paper_reproduction.table["published_chair_s"].tolist() == [51.74, 38.62, 39.40, 39.38]


def test_a_paper_model_generates_with_the_papers_prompt_and_template(llava, paper_reproduction):
    generation = paper_reproduction.result.generations["MiHI"][0]
    assert generation.prompt == interp.ONE_PARAGRAPH["P1"]
    for template, is_paper_template in (
        ("USER: <image>\n{prompt}\nASSISTANT:", True),
        (None, False),
    ):
        model = interp.HookedVLM(llava.hf_model, llava.processor, template)
        [captured] = model.capture(generation, 0)
        is_equal = torch.allclose(captured.activations[0], generation.activations[0], atol=1e-3)
        assert is_equal == is_paper_template


def test_preset_reads_the_two_published_decoder_rows(tmp_path):
    rows = torch.randn(50_000, D_MODEL)
    (tmp_path / "model.layers.24").mkdir()
    save_file({"W_dec": rows, "A": torch.ones(3)}, tmp_path / "model.layers.24/sae.safetensors")
    preset = interp.ssl_preset("llava-hf/llava-1.5-7b-hf", tmp_path)
    assert preset == interp.SSL(rows[36992], rows[47230], 30, 0.8, visual_span="released")


def test_preset_rejects_a_model_without_published_settings(tmp_path):
    with pytest.raises(ValueError, match="no published setting"):
        interp.ssl_preset("fuyu-8b", tmp_path)


def test_rows_read_from_the_hub_match_the_loaded_weights(pretrained_model):
    rows = read_rows(SMOLVLM_ID, "model.safetensors", "lm_head.weight", [5, 40_000])
    assert torch.equal(rows, pretrained_model.W_U.T[[5, 40_000]])


@pytest.fixture
def command_arguments(smolvlm, data, tmp_path):
    smolvlm.hf_model.save_pretrained(tmp_path / "model")
    smolvlm.processor.save_pretrained(tmp_path / "model")
    paths = ["--model", tmp_path / "model", "--data", data / "coco", "--cache-dir", tmp_path]
    return ["reproduce", "ssl-reverse", *map(str, paths), "--limit=1", "--max-new-tokens=2"]


def test_command_requires_directions_for_another_model(command_arguments, capsys):
    assert main(command_arguments) == 1
    assert "no published directions" in capsys.readouterr().err


@pytest.mark.slow
def test_command_saves_its_table_without_overwriting(command_arguments, tmp_path, capsys):
    interp.save_interventions(build_ssl(), tmp_path / "ssl")
    for _ in range(2):
        assert main([*command_arguments, "--ssl", str(tmp_path / "ssl"), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)[2]["condition"] == "Reverse-SSL"
    assert len(list((tmp_path / "results").glob("ssl-reverse*"))) == 4


def test_command_without_a_name_lists_the_experiments(capsys):
    assert main(["reproduce"]) == 0
    assert "skip-attack" in capsys.readouterr().out


def rename_model(model, name_or_path):
    hf_model = copy.deepcopy(model.hf_model)
    hf_model.name_or_path = name_or_path
    return interp.HookedVLM(hf_model, model.processor)


@pytest.fixture(scope="module")
def published_sae_directory(tmp_path_factory):
    """A random SAE with the published one's layout and configuration, in a hub cache."""
    repository = tmp_path_factory.mktemp("hub") / f"models--{PUBLISHED_SAE.replace('/', '--')}"
    (directory := repository / "snapshots" / COMMIT / "model.layers.24").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    config = {"d_in": D_MODEL, "num_latents": 131_072, "k": 256, "expansion_factor": 32}
    (directory / "cfg.json").write_text(json.dumps(config))
    decoder = torch.randn(131_072, D_MODEL, generator=torch.Generator().manual_seed(0))
    decoder /= decoder.norm(dim=-1, keepdim=True)
    weights = {"W_dec": decoder, "encoder.weight": decoder.clone(), "b_dec": torch.zeros(D_MODEL)}
    save_file({**weights, "encoder.bias": torch.zeros(131_072)}, directory / "sae.safetensors")
    return directory.parent


@pytest.fixture
def reverse_experiment_calls(monkeypatch):
    """Replace the generation of `ssl-reverse`, and record its images and its SSL."""
    calls = []

    def record_call(model, images, conditions, *_, **__):
        calls.append((images, conditions["SSL"]))
        scores = dict.fromkeys(PUBLISHED["score"], 0.0)
        return pd.DataFrame({"condition": ["baseline", *conditions], **scores})

    monkeypatch.setattr("interp.papers.ssl.compare_over_seeds", record_call)
    return calls


@pytest.mark.parametrize(
    "checkpoint",
    [
        "llava-hf/llava-1.5-7b-hf",
        "/models/LLaVA-1.5-7b-hf/",
        "/models/llava-hf--llava-1.5-7b-hf",
        f"/hub/models--llava-hf--llava-1.5-7b-hf/snapshots/{COMMIT}",
    ],
)
def test_every_path_to_a_paper_model_gets_its_template(llava, images, monkeypatch, checkpoint):
    def get_template_table(context):
        return pd.DataFrame({"condition": [context.model.backbone.template], **scores})

    scores = dict.fromkeys(PUBLISHED["score"], 0.0)
    monkeypatch.setitem(EXPERIMENTS, "skip-greedy", get_template_table)
    table = interp.reproduce("skip-greedy", rename_model(llava, checkpoint), images).table
    assert table["condition"].tolist() == ["USER: <image>\n{prompt}\nASSISTANT:"]


@pytest.mark.parametrize(
    "source", ["hub_cache", "hub_id", "directory", "layer_directory", "renamed", "loaded", "preset"]
)
def test_local_copy_of_the_published_sae_gives_the_published_intervention(
    llava, images, published_sae_directory, reverse_experiment_calls, monkeypatch, tmp_path, source
):
    directory = published_sae_directory
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(directory.parents[2]))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    arguments = {
        "hub_cache": lambda: {},
        "hub_id": lambda: {"sae": PUBLISHED_SAE},
        "directory": lambda: {"sae": directory},
        "layer_directory": lambda: {"sae": str(directory / "model.layers.24")},
        "renamed": lambda: {"sae": shutil.copytree(directory, tmp_path / "sae")},
        "loaded": lambda: {"sae": interp.load_sae(directory)},
        "preset": lambda: {"ssl": interp.ssl_preset("llava-1.5-7b", directory)},
    }[source]()
    model = rename_model(llava, "llava-hf/llava-1.5-7b-hf")
    table = interp.reproduce("ssl-reverse", model, interp.Coco(images), **arguments).table
    [(experiment_images, intervention)] = reverse_experiment_calls
    decoder = load_file(directory / "model.layers.24/sae.safetensors")["W_dec"]
    assert intervention == interp.SSL(
        decoder[36992], decoder[47230], 30, 0.8, visual_span="released"
    )
    assert len(experiment_images) == len(images)
    assert table["published_chair_s"].notna().tolist() == [True, True, False]


@pytest.mark.parametrize("source", ["sae", "ssl"])
def test_other_latents_get_no_published_value_in_steered_rows(
    llava, images, reverse_experiment_calls, monkeypatch, source
):
    mining_result = SimpleNamespace(layer=1), SimpleNamespace(hallucinated=3, faithful=4)
    monkeypatch.setattr("interp.papers.context.ExperimentContext.mining_result", mining_result)
    arguments = {source: build_random_sae() if source == "sae" else build_ssl()}
    model = rename_model(llava, "llava-hf/llava-1.5-7b-hf")
    table = interp.reproduce("ssl-reverse", model, interp.Coco(images), **arguments).table
    assert table["published_chair_s"].notna().tolist() == [True, False, False]
