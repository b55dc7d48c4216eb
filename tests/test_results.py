"""Test saving and exporting results, and results of unlabelled images."""

import csv
import json
import shutil

import pytest
from tiny_models import build_ssl

import interp
from interp.experiments.result import Caption

FAST_OPTIONS = {"max_new_tokens": 8}


@pytest.fixture(scope="module")
def sweep(smolvlm, images):
    return interp.sweep_layers(
        smolvlm, images, build_ssl(), [0, 2], controls=True, store=False, **FAST_OPTIONS
    )


@pytest.fixture(scope="module")
def loaded_sweep(sweep, tmp_path_factory):
    return interp.load_result(sweep.save(tmp_path_factory.mktemp("result") / "sweep.json"))


def test_a_result_round_trips_through_a_file(smolvlm, sweep, loaded_sweep):
    assert loaded_sweep.table.equals(sweep.table)
    assert loaded_sweep.captions.equals(sweep.captions)
    assert loaded_sweep.settings == sweep.settings
    actual, expected = (interp.view_conditions(smolvlm, x, 1) for x in (loaded_sweep, sweep))
    assert actual == expected


def test_settings_record_digests_options_and_versions(loaded_sweep):
    assert loaded_sweep.settings["conditions"]["layer 2"]["digests"] == [build_ssl(2).digest]
    assert loaded_sweep.settings["max_new_tokens"] == 8
    assert loaded_sweep.settings["versions"]["torch"]


def test_a_loaded_result_can_be_saved_again(sweep, loaded_sweep, tmp_path):
    assert interp.load_result(loaded_sweep.save(tmp_path / "copy.json")).table.equals(sweep.table)


def test_custom_measure_matches_the_tables_paired_interval(images):
    texts = {"baseline": ["A zebra."] * 4 + ["Sky."], "b": ["Sky.", "A zebra."] + ["Sky."] * 3}
    captions = {
        name: [Caption(text, [], True) for text in condition_texts]
        for name, condition_texts in texts.items()
    }
    result = interp.Result(images, captions, {"b": {"layer": 3}})
    table = result.measure(chair_s=lambda text: 100 * ("zebra" in text))
    assert table["chair_s"].tolist() == [80, 20]
    assert {"layer", "chair_s_change_low", "loop_rate"} < set(table)
    assert table.equals(result.table[list(table)])


@pytest.fixture(scope="module")
def pope_result(smolvlm, coco):
    return interp.ask_pope(smolvlm, coco[:4], max_new_tokens=2, store=False)


def test_a_pope_result_round_trips_through_a_file(pope_result, tmp_path):
    loaded = interp.load_result(pope_result.save(tmp_path / "pope.json"))
    assert loaded.table.equals(pope_result.table)


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_pope_export_has_a_row_per_answer(pope_result, tmp_path):
    rows = read_csv_rows(pope_result.export(tmp_path) / "answers.csv")
    assert len(rows) == len(pope_result.answers)


FORMAT_1_RESULT = {
    "interp_result": "captions",
    "format": 1,
    "settings": {},
    "photos": [{"image_id": 7, "path": "7.jpg", "objects": ["dog"]}],
    "columns": {},
    "captions": {"baseline": [{"text": "A dog, a cat.", "token_ids": [1], "ended": True}]},
}


def test_a_format_1_result_loads(tmp_path):
    (tmp_path / "old").write_text(json.dumps(FORMAT_1_RESULT))
    assert interp.load_result(tmp_path / "old").table["chair_i"].tolist() == [50]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format": 2}, "Upgrade"),
        ({"photos": [{}]}, "has been changed"),
        (
            {"captions": {"baseline": [{"text": None, "token_ids": [], "ended": True}]}},
            "old has been changed",
        ),
    ],
)
def test_a_newer_or_malformed_result_file_is_rejected(tmp_path, overrides, message):
    (tmp_path / "old").write_text(json.dumps(FORMAT_1_RESULT | overrides))
    with pytest.raises(ValueError, match=message):
        interp.load_result(tmp_path / "old")


UNSAFE_TEXT = '=HYPERLINK("x"), a dog\n</p><script>alert(1)</script>'


@pytest.fixture
def unsafe_result(images):
    names = ("baseline", "../@a", "../@A")
    return interp.Result(images[:1], {name: [Caption(UNSAFE_TEXT, [], True)] for name in names})


def test_a_csv_export_escapes_formulas(unsafe_result, tmp_path):
    rows = read_csv_rows(unsafe_result.export(tmp_path / "out") / "captions.csv")
    assert [row["caption"] for row in rows] == ["'" + UNSAFE_TEXT] * 3


def test_an_export_has_one_readable_jsonl_file_per_condition(unsafe_result, images, tmp_path):
    paths = unsafe_result.export(tmp_path / "out").glob("*.jsonl")
    assert list(map(interp.read_captions, paths)) == [[(images[0].image_id, UNSAFE_TEXT)]] * 3


def test_read_captions_rejects_an_export_of_several_conditions(unsafe_result, tmp_path):
    path = unsafe_result.export(tmp_path / "out") / "captions.csv"
    with pytest.raises(ValueError, match="mixes several conditions"):
        interp.read_captions(path)


def test_a_report_escapes_html(unsafe_result):
    html = interp.report(unsafe_result).html
    assert "<script>" not in html
    assert "&lt;script&gt;" in html


@pytest.fixture(scope="module")
def image_directory(images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for name, image in zip(("b.JPG", "a.jpeg", "._a.jpeg"), images, strict=False):
        shutil.copy(image.path, directory / name)
    (directory / "notes.txt").touch()
    return directory


@pytest.fixture(scope="module")
def unlabelled_result(smolvlm, image_directory):
    conditions = {"ssl": build_ssl()}
    return interp.compare(smolvlm, image_directory, conditions, store=False, **FAST_OPTIONS)


def test_a_directory_is_read_as_its_sorted_image_files(unlabelled_result, image_directory):
    expected = [str(image_directory / name) for name in ("a.jpeg", "b.JPG")]
    assert unlabelled_result.captions["image"].tolist() == expected * 2


def test_unlabelled_images_get_lengths_without_chair_scores(unlabelled_result):
    assert unlabelled_result.table.filter(regex="chair|recall").isna().all(axis=None)
    assert unlabelled_result.table["length"].gt(0).all()


def test_an_unlabelled_result_round_trips_through_a_file(unlabelled_result, image_directory):
    loaded = interp.load_result(unlabelled_result.save(image_directory / "result.json"))
    assert loaded.captions.equals(unlabelled_result.captions)


def test_a_report_names_unlabelled_images(unlabelled_result):
    assert "a.jpeg" in interp.report(unlabelled_result).html


def test_best_requires_labelled_images(unlabelled_result):
    with pytest.raises(ValueError, match="load_coco"):
        unlabelled_result.best  # noqa: B018


def test_corrupt_images_are_reported_before_generation(
    smolvlm, images, tmp_path, forbid_preprocessing
):
    content = images[0].path.read_bytes()
    for name, file_content in {
        "a.jpg": content,
        "damaged.jpg": content[:2000],
        "empty.png": b"",
    }.items():
        (tmp_path / name).write_bytes(file_content)
    with pytest.raises(ValueError, match=r"damaged\.jpg.*1 more cannot be read: empty\.png"):
        interp.compare(smolvlm, tmp_path, {})
