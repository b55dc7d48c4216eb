"""Compare the commands that run a model with the equivalent Python functions."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
from tiny_models import build_random_sae, build_ssl

import interp
from interp.cli.main import main
from interp.cli.options import ModelCommand

OPTIONS = {"max_new_tokens": 6}
MODEL_FLAGS = ["--model", "tiny", "--max-new-tokens=6"]


@pytest.fixture
def run_cli(smolvlm, capsys, monkeypatch):
    monkeypatch.setattr(ModelCommand, "load_model", lambda command: smolvlm)

    def run_command(command_line, *extra_arguments, as_json=True):
        argv = [*command_line.split(), *map(str, extra_arguments), *["--json"] * as_json]
        if argv[0] not in ("report", "cache", "chair"):
            argv += MODEL_FLAGS
        exit_status, captured = main(argv), capsys.readouterr()
        assert exit_status == 0, captured.err
        return json.loads(captured.out) if as_json else captured.out

    return run_command


@pytest.fixture(autouse=True)
def rows(images, tmp_path, monkeypatch):
    """Fill the working directory with images, a table of them and an intervention file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    Path("images").mkdir()
    rows = [
        {
            "file": shutil.copy(sample.path, "images"),
            "ask": f"How many of object {index}?",
            "answer": str(index),
            "classes": sorted(sample.objects),
        }
        for index, sample in enumerate(sorted(images, key=lambda sample: sample.path))
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    interp.save_interventions(build_ssl(), "ssl.safetensors")
    return rows


def get_captions(records):
    return [record["caption"] for record in records]


def generate_texts(model, images, *arguments, **options):
    return [x.text for x in model.generate(images, *arguments, **OPTIONS, **options)]


def get_records(result):
    return json.loads(result.table.to_json(orient="records"))


@pytest.mark.slow
def test_model_flags_load_a_checkpoint(smolvlm, rows, capsys):
    smolvlm.hf_model.save_pretrained("tiny")
    smolvlm.processor.save_pretrained("tiny")
    assert main(["caption", rows[0]["file"], *MODEL_FLAGS, "--dtype=float32", "--json"]) == 0
    records = json.loads(capsys.readouterr().out)
    assert get_captions(records) == generate_texts(smolvlm, rows[0]["file"])


def test_caption_applies_its_condition(run_cli, smolvlm, rows):
    records = run_cli("caption images --limit 2 --with", "skip-newline + Beam(2)")
    options = {"interventions": interp.SkipNewline(), "decoding": interp.Beam(2)}
    paths = [row["file"] for row in rows[:2]]
    assert get_captions(records) == generate_texts(smolvlm, paths, **options)


def test_caption_writes_the_format_of_its_extension(run_cli):
    assert "Saved 1 captions" in run_cli("caption images --limit 1 --out c.csv", as_json=False)
    assert Path("c.csv").read_text("utf-8-sig").startswith("image,caption")


@pytest.mark.parametrize("source", ["rows.jsonl", "saved", "hf:repository --split test"])
def test_caption_reads_named_columns(run_cli, smolvlm, rows, source):
    embedded_rows = [{**row, "file": {"bytes": Path(row["file"]).read_bytes()}} for row in rows]
    dataset = datasets.Dataset.from_list(embedded_rows).cast_column("file", datasets.Image())
    dataset.save_to_disk("saved")
    dataset.to_parquet("repository/test.parquet")
    records = run_cli(f"caption {source} --image-column file --prompt-column ask --limit 2")
    paths, prompts = ([row[name] for row in rows[:2]] for name in ("file", "ask"))
    assert [record["prompt"] for record in records] == prompts
    assert get_captions(records) == generate_texts(smolvlm, paths, prompts)


def test_caption_runs_text_only_rows(run_cli, smolvlm, rows):
    records = run_cli("caption rows.jsonl --image-column none --prompt-column ask --limit 1")
    assert get_captions(records) == generate_texts(smolvlm, None, rows[0]["ask"])


def test_prompt_flag_replaces_the_default_prompt_column(run_cli, smolvlm, rows):
    Path("one.jsonl").write_text(json.dumps({"image": rows[0]["file"], "question": "Why?"}))
    records = run_cli("caption one.jsonl --prompt Hello")
    assert get_captions(records) == generate_texts(smolvlm, rows[0]["file"], "Hello")


def test_cache_lists_the_run_of_a_command(run_cli):
    run_cli("caption images --limit 2 --with Beam(2)")
    [entry] = run_cli("cache list captions")
    assert entry["items"] == 2 and "Beam(width=2" in entry["what"]


def test_cache_clear_keeps_results_and_their_images(run_cli, rows):
    Path(interp.load_examples([{"image": Path(rows[0]["file"]).read_bytes()}])[0].image)
    run_cli("caption images --limit 1")
    run_cli("cache clear")
    assert [entry["kind"] for entry in run_cli("cache list")] == ["images", "results"]


@pytest.mark.slow
def test_train_sae_saves_an_sae(run_cli):
    source = "rows.jsonl --image-column file --prompt-column ask"
    assert run_cli(f"train-sae {source} --layer 1 --out sae --d-sae 64 --k 8")[0]["role"]
    assert interp.load_sae("sae").cfg.k == 8


@pytest.mark.slow
def test_mine_saves_the_direction_of_the_top_latent(run_cli, coco):
    rows = [{"image": str(x.path), "classes": sorted(x.objects)} for x in coco[:120]]
    Path("labelled.json").write_text(json.dumps(rows))
    build_random_sae().save_model("sae")
    latents = run_cli("mine labelled.json --objects-column classes --sae sae --out mined")
    [steer] = interp.load_interventions("mined")
    assert steer.hallucinated.equal(build_random_sae().W_dec[latents[0]["latent"]])


@pytest.mark.slow
def test_sweep_equals_sweep_layers(run_cli, smolvlm, data):
    records = run_cli("sweep --limit 3 --layers 0 2", data / "coco", "ssl.safetensors")
    sample = interp.load_coco(data / "coco").sample(3)
    expected = interp.sweep_layers(smolvlm, sample, build_ssl(), [0, 2], store=False, **OPTIONS)
    assert records == get_records(expected)


@pytest.mark.slow
def test_report_prints_and_exports_a_saved_result(run_cli):
    records = run_cli("sweep images ssl.safetensors --limit 2 --strengths 0.25 --out sweep.json")
    assert run_cli("report sweep.json --html page.html --export out") == records
    assert "0.25" in Path("page.html").read_text() and list(Path("out").glob("*.jsonl"))


@pytest.mark.slow
def test_compare_adds_a_control_for_each_direction(run_cli):
    assert len(run_cli("compare images ssl.safetensors DoLa((0,2)) --limit 2 --controls 1")) == 4


@pytest.mark.slow
def test_sweep_scores_a_table_with_metrics(run_cli, smolvlm):
    records = run_cli(
        "sweep rows.jsonl ssl.safetensors --image-column file --prompt-column ask --layers 0 "
        "--limit 2 --metric exact-match --metric AnswerLogProb('answer')"
    )
    examples = interp.load_examples("rows.jsonl", "file", "ask")[:2]
    options = {"metrics": [interp.ExactMatch(), interp.AnswerLogProb()], "store": False, **OPTIONS}
    expected = interp.sweep_layers(smolvlm, examples, build_ssl(), [0], **options)
    assert records == get_records(expected)


@pytest.mark.slow
def test_saved_result_finds_embedded_images_without_the_dataset(run_cli, rows):
    columns = {"image": [Path(row["file"]).read_bytes() for row in rows[:2]]}
    columns["objects"] = [row["classes"] for row in rows[:2]]
    datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).save_to_disk("saved")
    records = run_cli("compare saved ssl.safetensors --objects-column objects --out result.json")
    shutil.rmtree("saved")
    samples = interp.load_result("result.json").photos
    assert [sample.path.read_bytes() for sample in samples] == columns["image"]
    assert run_cli("report result.json --html page.html") == records


@pytest.mark.slow
def test_compare_asks_pope_questions(run_cli, data):
    assert run_cli("compare --limit 6 --pope", data / "coco")[-1]["subset"] == "mean"


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("caption nowhere", "does not exist"),
        ("caption images --out images", "is a directory"),
        ("caption images --max-new-tokens 0", "max_new_tokens"),
        ("caption rows.jsonl", "--image-column"),
        ("caption rows.jsonl --image-column answer", "Example 0"),
        ("caption rows.jsonl --image-column file --split val", "--split does not apply"),
        ("compare rows.jsonl --image-column file --prompt-column classes", "no prompt in rows"),
        ("compare images Beam(size=2)", "size"),
        ("compare images --metric bleu", "no metric 'bleu'"),
        ("compare rows.jsonl --image-column file --metric pope", "no key 'label'"),
        ("mine images --sae sae", "needs labels"),
        ("train-sae images --layer 1 --out images", "not empty"),
    ],
)
def test_user_error_is_printed_on_one_line_before_the_model_loads(capsys, command_line, message):
    assert main([*command_line.split(), "--model", "no/model"]) == 1
    [error] = capsys.readouterr().err.splitlines()
    assert message in error
