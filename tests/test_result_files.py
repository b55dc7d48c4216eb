"""Saved results, exports and reports contain no directories, and exports keep users' files."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from synthetic_results import FAITHFUL, build_result

import interp
from interp.experiments.redaction import redact_paths


def build_named_result(*names):
    return build_result({name: [FAITHFUL] for name in ("baseline", *names)})


def build_pope_result(condition="baseline", settings=None):
    answer = {"condition": condition, "subset": "random", "image_id": 0, "question": "A dog?"}
    answer |= {"present": True, "answer": "Yes", "margin": 1.0}
    answers = pd.DataFrame([answer | {"condition": "baseline"}, answer]).drop_duplicates()
    return interp.PopeResult(answers, settings or {})


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("has_manifest", [True, False])
def test_export_replaces_an_earlier_export_and_keeps_other_files(tmp_path, has_manifest):
    directory = build_named_result("a", "=b").export(tmp_path / "reused")
    if not has_manifest:
        (directory / ".interp-export.json").unlink()
    user_files = {"notes.txt": b"notes", "07-mine.jsonl": b"{}"}
    for name, content in user_files.items():
        (directory / name).write_bytes(content)
    result = build_named_result("c")
    expected = read_files(result.export(tmp_path / "new")) | user_files
    assert read_files(result.export(directory)) == expected


def test_pope_export_replaces_a_caption_export(tmp_path):
    directory = build_pope_result().export(build_named_result("a").export(tmp_path / "out"))
    assert set(read_files(directory)) == {".interp-export.json", "answers.csv", "table.csv"}


def test_export_keeps_an_exported_file_that_was_edited(tmp_path):
    directory = build_named_result("a").export(tmp_path / "out")
    (directory / "01-a.jsonl").write_text("edited")
    build_named_result("b").export(directory)
    assert (directory / "01-a.jsonl").read_text() == "edited"


def test_export_does_not_overwrite_a_users_file(tmp_path):
    (tmp_path / "table.csv").write_bytes(b"condition,score\nmine,1\n")
    with pytest.raises(FileExistsError, match=r"table\.csv"):
        build_named_result().export(tmp_path)
    assert read_files(tmp_path) == {"table.csv": b"condition,score\nmine,1\n"}


@pytest.mark.parametrize("kind", ["labelled", "unlabelled", "pope"])
def test_files_and_reports_contain_no_directory(tmp_path, kind):
    home = tmp_path / "alice"
    condition = f"{home}/ssl.safetensors"
    settings = {"model": f"{home}/my models/llava", "conditions": {condition: {}}}
    image = home / "images/1.jpg"
    result = build_pope_result(condition, settings)
    if kind != "pope":
        images = [(image, str(home / "2.jpg"))]
        if kind == "labelled":
            images = interp.Coco([interp.CocoSample(1, image, frozenset({"dog"}))])
        texts = {name: [FAITHFUL] for name in ("baseline", condition)}
        result = build_result(texts, {condition: {"file": condition}}, images, settings)
    directory = result.export(tmp_path / "out")
    interp.report(result).save(directory / "report.html")
    loaded = interp.load_result(result.save(directory / "result.json"))
    assert not [name for name, content in read_files(directory).items() if b"/alice" in content]
    assert not [name for name in read_files(directory) if "alice" in name]
    assert loaded.settings == {"model": "llava", "conditions": {"ssl.safetensors": {}}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/a b/.cache/hub/models--org--name/snapshots/0123", "org/name"),
        ("C:\\Users\\alice\\llava", "llava"),
        ("../../alice/llava/", "llava"),
        ("Edit(path=PosixPath('/home/a b/x.pt'))", "Edit(path=PosixPath('x.pt'))"),
        ("/home/alice/a.pt + /home/alice/b.pt, random", "a.pt + b.pt, random"),
        ("org/name", "org/name"),
        ("/no_think", "/no_think"),
        ("https://example.org/a/b", "https://example.org/a/b"),
        ("SSL / random, 1/2", "SSL / random, 1/2"),
    ],
)
def test_paths_are_reduced_to_names(text, expected):
    assert redact_paths(text) == expected


def test_prompts_are_not_redacted():
    assert redact_paths({"prompt": "Is /usr/bin shown?"}) == {"prompt": "Is /usr/bin shown?"}


def test_conditions_with_the_same_file_name_stay_distinct(tmp_path):
    names = ["/a/ssl.pt", "/b/ssl.pt", "ssl.pt"]
    texts = {name: [FAITHFUL] for name in ("baseline", *names)}
    result = build_result(texts, {name: {"file": name} for name in names})
    loaded = interp.load_result(result.save(tmp_path / "result.json"))
    assert list(loaded.generations) == ["baseline", "ssl.pt (2)", "ssl.pt (3)", "ssl.pt"]
    assert loaded.axes == {"file": list(loaded.generations)[1:]}


def test_loaded_result_finds_its_images(tmp_path):
    names = ["cats/1.jpg", "dogs/1.jpg"]
    images = [tmp_path / "data" / name for name in names]
    path = build_result({"baseline": ["", ""]}, images=images).save(tmp_path / "out/result.json")
    assert interp.load_result(path).photos == images
    assert interp.load_result(path, image_directory="new").photos == [Path("new", x) for x in names]
    shutil.rmtree(tmp_path / "cache")
    assert interp.load_result(path).photos == [tmp_path / "out" / name for name in names]


def test_result_is_saved_when_the_cache_directory_is_unusable(tmp_path):
    (tmp_path / "cache").touch()
    path = build_named_result().save(tmp_path / "result.json")
    assert interp.load_result(path).photos[0].path == tmp_path / "0.jpg"


def test_format_1_result_keeps_its_paths_until_it_is_saved_again(tmp_path):
    caption = {"text": FAITHFUL, "token_ids": [1], "ended": True}
    content = {
        "interp_result": "captions",
        "format": 1,
        "settings": {"model": "/home/alice/llava"},
        "photos": [{"image_id": 7, "path": "/home/alice/7.jpg", "objects": ["dog"]}],
        "columns": {"layer 4": {"layer": 4}},
        "captions": {"baseline": [caption], "layer 4": [caption]},
    }
    (tmp_path / "old.json").write_text(json.dumps(content))
    result = interp.load_result(tmp_path / "old.json")
    assert result.photos[0].path == Path("/home/alice/7.jpg")
    assert (result.settings, result.axes) == (content["settings"], {"layer": [4]})
    assert "alice" not in result.save(tmp_path / "new.json").read_text()


def test_format_1_result_with_an_unknown_class_opens(tmp_path):
    content = json.loads(build_named_result().save(tmp_path / "old.json").read_text())
    content["photos"] = [{"image_id": 0, "path": "0.jpg", "objects": ["dog", "tree"]}]
    (tmp_path / "old.json").write_text(json.dumps(content))
    with pytest.warns(UserWarning, match="'tree' is not a COCO class"):
        assert interp.load_result(tmp_path / "old.json").table["recall"].tolist() == [100]
