"""Loading examples from data sources, and converting a call's arguments to examples."""

import json
import pickle
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest
from PIL import Image

import interp
from interp import Example, load_examples
from interp.data.arguments import normalize_examples
from interp.data.images import get_image_keys, load_image

COLORS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
ROWS = [
    {"picture": f"{index}.png", "ask": f"Question {index}?", "answer": f"a{index}"}
    for index in range(3)
]
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    for row, color in zip(ROWS, COLORS, strict=True):
        Image.new("RGB", (8, 8), color).save(row["picture"])


def write_json_lines(rows, path="rows.jsonl"):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_csv():
    pd.DataFrame(ROWS).rename(columns=str.title).to_csv("rows.csv", sep=";", encoding="utf-8-sig")
    return "rows.csv"


def build_dataset(contents=None):
    contents = contents or [Path(row["picture"]).read_bytes() for row in ROWS]
    rows = [
        {**ROWS[index % 3], "picture": {"bytes": content, "path": None}}
        for index, content in enumerate(contents)
    ]
    return datasets.Dataset.from_list(rows).cast_column("picture", datasets.Image())


def save_dataset():
    build_dataset().save_to_disk("saved")
    return "saved"


def write_parquet():
    build_dataset().to_parquet("rows.parquet")
    return "rows.parquet"


def get_colors(examples):
    return [load_image(example.image).getpixel((0, 0)) for example in examples]


SOURCES = {
    "dicts": lambda: ROWS,
    "dataframe": lambda: pd.DataFrame(ROWS, index=[7, 7, 2]),
    "dataframe of bytes": lambda: pd.read_parquet(write_parquet()),
    "json lines": lambda: write_json_lines(ROWS),
    "json list": lambda: write_json_lines([ROWS], "rows.json"),
    "csv": write_csv,
    "parquet": write_parquet,
    "directory with metadata": lambda: Path(write_json_lines(ROWS, "metadata.jsonl")).parent,
    "dataset": build_dataset,
    "formatted dataset": lambda: build_dataset().with_format("numpy"),
    "dataset of paths": lambda: datasets.Dataset.from_list(ROWS).cast_column(
        "picture", datasets.Image()
    ),
    "streaming dataset": lambda: build_dataset().to_iterable_dataset(),
    "saved dataset": save_dataset,
}


@pytest.mark.parametrize("build_source", SOURCES.values(), ids=SOURCES)
def test_every_source_gives_the_same_examples(build_source):
    examples = normalize_examples(load_examples(build_source(), "picture", "ask"))
    assert get_colors(examples) == COLORS
    assert [example.prompt for example in examples] == [row["ask"] for row in ROWS]
    assert [example.metadata for example in examples] == [{"answer": x["answer"]} for x in ROWS]


def test_image_directory_gives_examples_without_prompts():
    examples = load_examples(".")
    assert get_colors(examples) == COLORS
    assert {example.prompt for example in examples} == {None}


def test_dataset_selection_keeps_images_with_their_rows():
    examples = load_examples(build_dataset().select([2, 0]), "picture", "ask")
    assert get_colors(examples) == [COLORS[2], COLORS[0]]
    assert [example.metadata["answer"] for example in examples] == ["a2", "a0"]


def test_dataset_transform_applies_to_images():
    def blacken(batch):
        return {**batch, "picture": [Image.new("RGB", (2, 2)) for _ in batch["picture"]]}

    examples = load_examples(build_dataset().with_transform(blacken), "picture", "ask")
    assert get_colors(examples) == [(0, 0, 0)] * 3


def test_dataset_with_only_a_list_of_images_gives_a_tuple():
    features = datasets.Features(images=datasets.List(datasets.Image()))
    dataset = datasets.Dataset.from_dict({"images": [["0.png", "2.png"]]}, features)
    assert load_examples(dataset)[0].image == (Path.cwd() / "0.png", Path.cwd() / "2.png")


@pytest.mark.parametrize("indices", [range(3), range(1, 3), [2, 0]])
def test_dataset_images_are_views_of_the_memory_map(indices):
    dataset = datasets.load_from_disk(save_dataset())
    data_buffer = dataset.data["picture"].chunk(0).field("bytes").buffers()[2]
    examples = load_examples(dataset.select(indices), "picture")
    assert get_colors(examples) == [COLORS[index] for index in indices]
    for example in examples:
        assert 0 <= example.image._content.address - data_buffer.address < data_buffer.size


def test_dataset_lists_of_embedded_images_keep_their_rows():
    contents = [Path(row["picture"]).read_bytes() for row in ROWS]
    features = datasets.Features(images=datasets.List(datasets.Image()))
    cells = [contents[:1], None, [], contents[1:]]
    dataset = datasets.Dataset.from_dict({"images": cells}, features)
    images = [x.image for x in load_examples(dataset, allow_missing_images=True)]
    assert images[1:3] == [None, None]
    assert [(x.location, Path(x).read_bytes()) for x in images[3]] == [
        ("row 3, column 'images'", content) for content in contents[1:]
    ]


def test_dataset_row_without_an_image_is_named():
    features = datasets.Features(image=datasets.Image())
    dataset = datasets.Dataset.from_dict({"image": [Path("0.png").read_bytes(), None]}, features)
    with pytest.raises(ValueError, match="no image in row 1 "):
        load_examples(dataset)


def test_space_after_a_csv_delimiter_is_not_part_of_the_prompt():
    Path("rows.csv").write_text("image, question\n0.png, Why?")
    assert load_examples("rows.csv") == [Example(Path.cwd() / "0.png", "Why?")]


def test_only_used_dataset_images_are_extracted():
    normalize_examples(load_examples(build_dataset(), "picture", "ask")[:1])
    assert [path.read_bytes() for path in Path("cache/images").iterdir()] == [
        Path("0.png").read_bytes()
    ]


def test_equal_dataset_images_have_one_key():
    contents = [Path(name).read_bytes() for name in ("0.png", "1.png", "0.png")]
    keys = [get_image_keys(x.image) for x in load_examples(build_dataset(contents), "picture")]
    assert keys[0] == keys[2] != keys[1]


def test_dataset_images_load_after_the_cache_is_deleted():
    examples = normalize_examples(load_examples(build_dataset(), "picture"))
    shutil.rmtree("cache")
    assert get_colors(examples) == COLORS


def test_dataset_examples_can_be_pickled():
    examples = load_examples(build_dataset(), "picture")
    assert get_colors(pickle.loads(pickle.dumps(examples))) == COLORS


def test_relative_paths_start_at_the_file():
    Path("tables").mkdir()
    path = write_json_lines([{"image": "../1.png"}], "tables/rows.jsonl")
    assert get_colors(load_examples(path)) == [COLORS[1]]


def test_image_directory_overrides_the_base_of_relative_paths():
    Path("tables").mkdir()
    path = write_json_lines([{"image": "1.png"}], "tables/rows.jsonl")
    assert get_colors(load_examples(path, image_directory=".")) == [COLORS[1]]


def test_chat_messages_survive_parquet_and_pandas():
    pd.DataFrame({"messages": [MESSAGES]}).to_parquet("chat.parquet")
    assert load_examples(pd.read_parquet("chat.parquet"), None) == [Example(prompt=MESSAGES)]


@pytest.mark.parametrize("cell", [None, float("nan"), pd.NA, "", []])
def test_empty_image_cell_is_named(cell):
    with pytest.raises(ValueError, match=r"'image' has no image in row 1 "):
        load_examples([{"image": "0.png"}, {"image": cell}])


def test_empty_image_cell_can_be_allowed():
    rows = [{"image": None, "prompt": "Hi"}]
    assert load_examples(rows, allow_missing_images=True) == [Example(prompt="Hi")]


@pytest.mark.parametrize("cell", [None, float("nan"), pd.NA, " ", 3, [], [{"text": "Hi"}]])
def test_invalid_prompt_cell_is_named(cell):
    with pytest.raises(ValueError, match=r"'question' has no prompt in rows 0, 2 "):
        load_examples([{"question": cell}, {"question": "Hi"}, {"question": cell}], None)


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        (ROWS, {}, r"no column 'image' or .*image_column.*'picture'"),
        (ROWS, {"image_column": "picture", "prompt_column": "q"}, r"no column 'q'.*'ask'"),
        ([{"image": "0.png", "prompt": "a", "question": "b"}], {}, "several of .*prompt_column"),
        ([], {}, "no rows"),
        (["0.png"], {}, "no named columns in row 0"),
        (datasets.DatasetDict(test=None), {}, r"splits \['test'\]"),
    ],
)
def test_invalid_source_is_rejected(source, arguments, message):
    with pytest.raises(ValueError, match=message):
        load_examples(source, **arguments)


def test_corrupt_dataset_image_is_named_by_its_row():
    content = Path("0.png").read_bytes()
    examples = load_examples(build_dataset([content, content, content[:45]]), "picture")
    with pytest.raises(ValueError, match=r"Example 1 .*image in row 2, column 'picture'"):
        normalize_examples(examples[1:])


def test_every_unreadable_image_is_named():
    Path("empty.png").touch()
    with pytest.raises(FileNotFoundError, match=r"Example 1 .*absent.png.*empty.png \(example 2"):
        normalize_examples(["0.png", Example("absent.png"), ("1.png", "empty.png")])


def test_file_is_validated_again_after_a_change():
    normalize_examples("0.png")
    Path("0.png").write_bytes(b"corrupt")
    with pytest.raises(ValueError, match="Cannot read"):
        normalize_examples("0.png")


def test_images_get_the_prompt_and_their_index():
    assert normalize_examples(["0.png", ("1.png", "2.png")], "Hi") == [
        Example("0.png", "Hi", {"index": 0}),
        Example(("1.png", "2.png"), "Hi", {"index": 1}),
    ]


def test_prompt_applies_only_to_examples_without_one():
    examples = normalize_examples([Example("0.png", "Mine"), Example(metadata={"a": 1})], MESSAGES)
    assert examples == [Example("0.png", "Mine"), Example(None, MESSAGES, {"a": 1})]


def test_default_prompt_asks_for_a_caption():
    assert normalize_examples(Example("0.png")) == [Example("0.png", interp.CAPTION_PROMPT)]


def test_prompts_without_images_give_text_only_examples():
    assert [(x.image, x.prompt) for x in normalize_examples(None, ["A", "B"])] == [
        (None, "A"),
        (None, "B"),
    ]


def test_table_is_loaded_by_its_usual_columns():
    table = pd.DataFrame({"image": ["0.png"], "question": ["Hi"]})
    assert normalize_examples(table) == [Example(Path.cwd() / "0.png", "Hi")]


def test_prompt_that_would_be_ignored_is_rejected():
    with pytest.raises(ValueError, match="would be ignored"):
        normalize_examples([Example("0.png", "Mine")], "Other")


@pytest.mark.parametrize("prompt", ["", float("nan")])
def test_example_with_an_empty_prompt_is_named(prompt):
    with pytest.raises(ValueError, match="in example 1 "):
        normalize_examples([Example("0.png", "Hi"), Example("1.png", prompt)])


def test_blank_prompt_is_valid_for_a_whole_call():
    assert normalize_examples("0.png", "")[0].prompt == ""


def test_objects_column_labels_each_image():
    content = Path("0.png").read_bytes()
    rows = [
        {"image": "1.png", "classes": ""},
        {"image": content, "classes": ["dog", "Dining Table"]},
        {"image": content, "classes": "dog, dining table"},
    ]
    samples = [example.image for example in load_examples(rows, objects_column="classes")]
    assert [(sample.image_id, sample.objects) for sample in samples] == [
        (0, set()),
        *[(1, {"dog", "dining table"})] * 2,
    ]


def test_unknown_class_in_objects_column_is_named():
    with pytest.raises(ValueError, match="row 0, column 'classes': 'sofa'"):
        load_examples([{"image": "0.png", "classes": ["sofa"]}], objects_column="classes")


@pytest.mark.parametrize("mode", ["L", "CMYK", "F"])
def test_streamed_metadata_image_keeps_its_pixels(mode):
    mask = Image.new(mode, (2, 2), 7)
    dataset = datasets.IterableDataset.from_generator(lambda: [{"prompt": "Hi", "mask": mask}])
    [example] = load_examples(dataset, None)
    with Image.open(example.metadata["mask"]) as image:
        assert (image.mode, image.tobytes()) == (mode, mask.tobytes())


def test_unwritable_cache_is_named_with_its_remedy():
    Path("cache").touch()
    with pytest.raises(OSError, match=r"row 0.*INTERP_CACHE"):
        normalize_examples(load_examples(build_dataset(), "picture"))
