"""The `cache` command, default output names, and the files that format 1 stored."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import interp
from interp.cli.main import main
from interp.cli.paths import reserve_output_path
from interp.core.hook_sites import HookSite
from interp.papers.reproduce import EXPERIMENTS
from interp.utils.tensor_files import read_tensor_file

FORMAT_1 = Path(__file__).parent / "fixtures/format1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


@pytest.fixture
def cache_directory(tmp_path):
    return shutil.copytree(FORMAT_1 / "cache", tmp_path / "cache")


@pytest.fixture
def run_cache_command(capsys):
    def run_command(*command_arguments):
        assert main(["cache", *map(str, command_arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run_command


def test_format_1_interventions_load():
    interventions = interp.load_interventions(FORMAT_1 / "interventions.safetensors")
    assert [type(edit).__name__ for edit in interventions] == EXPECTED["interventions"]
    assert interventions[4] == interp.Clamp(interp.load_sae(FORMAT_1 / "sae"), 3, 4.0)


def test_a_format_1_index_loads_with_its_sae():
    site = HookSite("blocks.8.hook_resid_post", "decoder", 17, (576,))
    model = SimpleNamespace(backbone=SimpleNamespace(hook_sites={site.name: site}))
    sae = interp.load_sae(FORMAT_1 / "sae")
    index = interp.load_index(FORMAT_1 / "index.safetensors", model, sae)
    assert len(index.table) == 32
    assert index.table["peak"].max() > 0
    assert index.images[0] == FORMAT_1.resolve() / "images/coffee.jpg"


def test_a_format_1_result_loads():
    result = interp.load_result(FORMAT_1 / "sweep.json")
    assert result.captions["caption"].tolist() == EXPECTED["sweep_texts"]
    assert result.table["chair_s"].tolist() == EXPECTED["sweep_chair_s"]


def test_format_1_runs_stay_listed_beside_new_ones(
    smolvlm, images, cache_directory, run_cache_command
):
    interp.compare(smolvlm, images[:1], {}, max_new_tokens=2)
    assert [(row["kind"], row["items"]) for row in run_cache_command("list")] == [
        ("captions", 6),
        ("captions", 1),
        ("activations", 2),
    ]


def test_format_1_runs_are_exported_completely(cache_directory, run_cache_command, tmp_path):
    captions, activations = (
        Path(row["path"]) for row in run_cache_command("export", "--out", tmp_path / "export")
    )
    records = list(map(json.loads, (captions / "texts.jsonl").read_text().splitlines()))
    assert [record["text"] for record in records] == EXPECTED["sweep_texts"]
    assert [len(record["token_ids"]) for record in records] == [12] * 6
    assert json.loads((captions / "about.json").read_text())["max_new_tokens"] == 12
    files = [read_tensor_file(path, "interp") for path in activations.glob("*.safetensors")]
    assert [tensors["states"].shape for _, tensors in files] == [(28, 576)] * 2


def test_an_exported_text_names_its_image_and_interventions(
    smolvlm, images, cache_directory, run_cache_command, tmp_path
):
    interp.compare(smolvlm, images[:1], {"skip": interp.SkipNewline()}, max_new_tokens=2)
    run_key = run_cache_command("list", "captions")[-1]["run"]
    [row] = run_cache_command("export", "--run", run_key[:8], "--out", tmp_path / "export")
    records = list(map(json.loads, Path(row["path"], "texts.jsonl").read_text().splitlines()))
    assert sorted((record["images"], record["interventions"]) for record in records) == [
        ([images[0].path.name], []),
        ([images[0].path.name], ["SkipNewline(penalty=inf)"]),
    ]


def test_export_does_not_overwrite_a_run(cache_directory, capsys):
    assert main(["cache", "export", "--out", str(cache_directory)]) == 1
    assert "exists" in capsys.readouterr().err


def test_clear_deletes_only_what_interp_wrote(cache_directory, run_cache_command):
    [run_directory] = cache_directory.glob("activations/*")
    user_files = {
        cache_directory / name
        for name in (
            "annotations/1-my-labels.json",
            "activations/experiment/about.json",
            "activations/scratch-analysis/notes.txt",
            "judge/rubric.json",
            "results/compare-final.json",
            "results/ssl-notes.csv",
            run_directory / "notes.txt",
        )
    }
    interp_files = [
        cache_directory / name
        for name in (
            f"annotations/1-{'a' * 32}-{'b' * 32}.json",
            "activations/scratch-x_1y2z3w/0.safetensors",
            f"judge/{'c' * 64}.json",
            *(f"results/{name}-2.csv" for name in EXPERIMENTS),
        )
    ]
    for path in (*user_files, *interp_files):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    run_cache_command("clear", "captions", "activations", "annotations", "judge", "results")
    remaining_files = {path for path in cache_directory.rglob("*") if path.is_file()}
    assert remaining_files == {*user_files, cache_directory / "captions.sqlite"}
    assert run_cache_command("list") == []


def test_concurrent_commands_reserve_different_result_files(tmp_path):
    with (
        reserve_output_path(None, tmp_path, "compare.json") as first,
        reserve_output_path(None, tmp_path, "compare.json") as second,
    ):
        assert (first.name, second.name) == ("compare.json", "compare-2.json")
    assert not list((tmp_path / "results").iterdir())
