"""`interp benchmark`."""

import json
import shlex

import pytest
import tiny_models
import torch
from test_docs import write_coco

import interp
from interp.cli.main import main

SIZES = "--training-images 2 --tuning-images 2 --test-images 2 --max-new-tokens 3"
METHOD_FILE = """
import dataclasses
import interp

@dataclasses.dataclass(frozen=True, kw_only=True)
class Clip(interp.ActivationEdit):
    limit: float

    def apply(self, activation):
        return activation.clamp(-self.limit, self.limit)

clip = interp.MethodGrid(Clip(layer=1, limit=1), {"limit": [0.1, 1]})
"""


@pytest.fixture(scope="module")
def coco_directory(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("coco"), "val2017")


@pytest.fixture
def run_command(coco_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        interp.HookedVLM, "from_pretrained", lambda *_, **__: pytest.fail("the model was loaded")
    )
    (tmp_path / "mine.py").write_text(METHOD_FILE)
    return lambda flags, data=coco_directory: main(
        ["benchmark", "tiny", str(data), *shlex.split(f"{SIZES} {flags}")]
    )


@pytest.mark.slow
def test_custom_methods_are_scored_and_resume(
    run_command, smolvlm, monkeypatch, tmp_path, capsys, count_computed
):
    monkeypatch.setattr(interp.HookedVLM, "from_pretrained", lambda *_, **__: smolvlm)
    interp.save_interventions(interp.Steer(torch.ones(smolvlm.cfg.d_model), 1), "steer.safetensors")
    flags = (
        """--methods none --add mine.py:clip --add 'steer.safetensors @ {"layer": [0, 2]}' """
        "--pope-images 1 --timing-images 1 --out page.html --json"
    )
    assert run_command(flags) == 0
    rows = json.loads(capsys.readouterr().out)
    names = ["baseline", "clip", "steer.safetensors", "steer.safetensors, random"]
    assert [row["condition"] for row in rows] == names
    assert "clip: limit 0.1" in (tmp_path / "page.html").read_text()
    assert list(interp.load_result("page.json").generations) == names
    count_computed()
    assert run_command(flags) == 0
    assert count_computed() == 0


def test_dry_run_prints_the_text_counts(run_command, capsys):
    assert run_command("--methods pai,VHR --pope-images 0 --dry-run") == 0
    assert capsys.readouterr().out == (
        "Up to 28 texts, less those that are stored: tuning 14, scoring 6, controls 2, timing 6.\n"
    )


def test_sae_and_latents_add_ssl(run_command, tmp_path, capsys):
    tiny_models.build_random_sae("blocks.1.hook_resid_post").save_model(tmp_path / "sae")
    assert run_command("--methods none --sae sae --latents 0 1 --dry-run --json") == 0
    assert json.loads(capsys.readouterr().out)["tuning"] == (6 + 1) * 2


def test_table_with_labels_is_a_data_source(run_command, coco_directory, tmp_path, capsys):
    rows = [{"image": f"{coco_directory}/{x}.png", "classes": ["dog"]} for x in range(5)]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    flags = "--objects-column classes --methods Beam --pope-images 0 --dry-run --json"
    assert run_command(flags, "data.json") == 0
    assert json.loads(capsys.readouterr().out)["scoring"] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--methods PIA", "Choose from"),
        ("--out page.csv", "must end in .html"),
        ("--tuning-images 0", "--tuning-images 0 is out of range"),
        ("--tuning-images 18", "leaves no test image"),
        ("--sae sae", "both --sae and --latents"),
        ("--add mine.py:other", "does not define 'other'"),
        ("--add missing.py:clip", "missing.py"),
        ("--add 'Beam @ {width: [1]}'", "not valid JSON"),
        ("""--add 'Beam @ {"width": [0, 1]}'""", "width"),
        ("--add Beam --add Beam", "same name"),
    ],
)
def test_invalid_argument_is_rejected_before_the_model_loads(run_command, capsys, flags, message):
    assert run_command(flags) == 1
    assert message in capsys.readouterr().err


def test_images_without_labels_are_rejected(run_command, coco_directory, capsys):
    assert run_command("", coco_directory / "0.png") == 1
    assert "has no labels" in capsys.readouterr().err
