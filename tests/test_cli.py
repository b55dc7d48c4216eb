"""Argument parsing, errors, and the commands that take no --model."""

import json
import subprocess
import sys
from unittest.mock import Mock

import pytest
from tiny_models import build_ssl

import interp
from interp.cli.conditions import parse_condition
from interp.cli.experiments import Sweep
from interp.cli.main import main
from interp.cli.scoring import Chair


@pytest.fixture
def chair_args(tmp_path):
    (tmp_path / "captions.jsonl").write_text('{"image_id": 1, "caption": "A dog and a cat."}')
    (tmp_path / "truth.json").write_text('{"1": []}')
    return ["chair", str(tmp_path / "captions.jsonl"), "--truth", str(tmp_path / "truth.json")]


def test_chair_prints_strict_json(chair_args, capsys):
    assert main([*chair_args, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["chair_s"], scores["length"], scores["recall"]) == (100, 6, None)


def test_chair_prints_a_table(chair_args, capsys):
    assert main(chair_args) == 0
    table = capsys.readouterr().out
    assert all(
        label in table for label in ("chair_i", "recall", "length", "loop_rate", "95% interval")
    )


@pytest.mark.slow
def test_text_commands_do_not_import_torch_transformers_or_pandas(chair_args):
    code = (
        f"import sys; from interp.cli.main import main; assert main({chair_args}) == 0; "
        "assert main(['--help']) == main(['sweep', '-h']) == 0; "
        "sys.exit(' '.join({'torch', 'transformers', 'pandas'} & set(sys.modules)) or 0)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_user_error_is_printed_on_one_line(chair_args, capsys):
    assert main([*chair_args[:-1], "nowhere.json"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("interp: error:")
    assert "nowhere.json" in line


@pytest.mark.parametrize("command_line", ["", "unknown", "chair", "cache list --unknown"])
def test_usage_error_has_exit_status_2(command_line):
    assert main(command_line.split()) == 2


@pytest.mark.parametrize("words", [["cache"], ["cache", "list"], ["report"]])
def test_brackets_in_an_argument_are_not_markup(words, capsys):
    assert main([*words, "[bold]x[/red]"])
    assert "[bold]x[/red]" in capsys.readouterr().err


def test_keyboard_interrupt_has_exit_status_130(chair_args, monkeypatch):
    monkeypatch.setattr(Chair, "run", Mock(side_effect=KeyboardInterrupt))
    assert main(chair_args) == 130


def test_list_flags_take_several_values(monkeypatch):
    commands = []
    monkeypatch.setattr(Sweep, "run", lambda command: commands.append(command))
    command_line = "sweep coco --strengths -0.5 1e-1 .5 --layers 0 2 Beam --model m --limit 3"
    assert main(command_line.split()) == 0
    [command] = commands
    assert (command.strengths, command.layers) == ([-0.5, 0.1, 0.5], [0, 2])
    assert (command.condition, command.limit) == ("Beam", 3)


def test_condition_combines_files_and_calls(tmp_path):
    path = interp.save_interventions(build_ssl(), tmp_path / "steer")
    assert parse_condition(f"{path} + ParagraphBreak(after=2)+sample(seed=+1)") == interp.Method(
        (build_ssl(), interp.ParagraphBreak(2)), interp.Sample(seed=1)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("beem", "no file or method"),
        ("Beam(print(1))", "Cannot parse"),
        ("Beam(2)(3)", "Cannot parse"),
        ("Beam(2", "Cannot parse"),
        ("Beam + VCD", "two decoding methods"),
    ],
)
def test_invalid_condition_is_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        parse_condition(text)
