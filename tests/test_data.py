"""Read COCO directories, caption files and images."""

import csv
import io
import json
import tempfile
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import interp
from interp.data.captions import write_captions
from interp.data.images import load_image


def write_coco(root, split="val2014", directory="val2014", image_count=6):
    (root / "annotations").mkdir(exist_ok=True)
    (root / directory).mkdir(exist_ok=True, parents=True)
    images = [
        {"id": image_id, "file_name": f"COCO_{split}_{image_id:012}.jpg"}
        for image_id in range(image_count, 0, -1)
    ]
    for image in images:
        Image.new("RGB", (8, 8)).save(root / directory / image["file_name"])
    boxes = [{"id": 1, "image_id": 1, "category_id": 18}]
    captions = [
        {"id": image["id"], "image_id": image["id"], "caption": "Two men."} for image in images
    ]
    instances = {"images": images, "annotations": boxes, "categories": [{"id": 18, "name": "dog"}]}
    (root / f"annotations/instances_{split}.json").write_text(json.dumps(instances))
    (root / f"annotations/captions_{split}.json").write_text(
        json.dumps({"images": images, "annotations": captions})
    )


@pytest.mark.parametrize(
    ("split", "directory"),
    [("val2014", "val2014"), ("val2017", "images/val2017"), ("mine", "images"), ("mine", ".")],
)
def test_load_coco_supports_each_directory_layout(tmp_path, split, directory):
    write_coco(tmp_path, split, directory)
    coco = interp.load_coco(tmp_path)
    assert [image.image_id for image in coco] == [1, 2, 3, 4, 5, 6]
    assert all(image.path.is_file() for image in coco)
    assert (coco.truth[1], coco.truth[2]) == ({"dog", "person"}, {"person"})


@pytest.fixture
def small_coco(tmp_path):
    write_coco(tmp_path)
    return interp.load_coco(tmp_path)


@pytest.mark.parametrize(("split", "image_count"), [(None, 6), ("train2014", 2)])
def test_validation_split_is_the_default(tmp_path, split, image_count):
    write_coco(tmp_path, "train2014", "train2014", image_count=2)
    write_coco(tmp_path)
    assert len(interp.load_coco(tmp_path, split)) == image_count


def test_two_validation_splits_require_a_choice(tmp_path):
    write_coco(tmp_path)
    write_coco(tmp_path, "val2017", "val2017")
    with pytest.raises(ValueError, match="val2014, val2017"):
        interp.load_coco(tmp_path)


def test_directory_without_annotations_is_rejected(tmp_path):
    with pytest.raises(FileNotFoundError, match="annotations/instances"):
        interp.load_coco(tmp_path)


def test_sample_depends_on_the_seed_and_not_on_the_order(small_coco):
    sample = list(small_coco.sample(4, seed=1))
    assert sample == list(small_coco[::-1].sample(4, seed=1))
    assert sample != list(small_coco.sample(4, seed=2))


def test_sample_larger_than_the_dataset_is_rejected(small_coco):
    with pytest.raises(ValueError, match="from 0 to 6"):
        small_coco.sample(7)


def test_split_partitions_the_images(small_coco):
    groups = small_coco.split(3, 1)
    assert [len(group) for group in groups] == [3, 1, 2]
    assert {image for group in groups for image in group} == set(small_coco)


def test_evaluation_split_is_stable(coco):
    assert [image.image_id for image in coco[:3]] == [8277, 419474, 106235]
    assert sum(image.image_id for image in coco) == 60_098_071


@given(
    captions=st.lists(
        st.tuples(st.integers(0, 10**9), st.text()), min_size=1, max_size=5, unique_by=itemgetter(0)
    ),
    format_id=st.sampled_from(
        [int, str, "{:012}.jpg".format, "val2014/COCO_val2014_{:012}.jpg".format]
    ),
    layout=st.sampled_from(["\n", "\r\n\r\n", "list", "sentences"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_read_captions_accepts_each_layout_and_encoding(captions, format_id, layout, encoding):
    records = [{"image_id": format_id(image_id), "caption": text} for image_id, text in captions]
    documents = {"list": records, "sentences": {"sentences": records}}
    if layout in documents:
        text = json.dumps(documents[layout], indent=2)
    else:
        text = layout.join(json.dumps(record, ensure_ascii=False) for record in records) + layout
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "captions").write_bytes(text.encode(encoding))
        assert interp.read_captions(Path(directory, "captions")) == captions


@pytest.mark.parametrize(
    ("read_file", "content", "message"),
    [
        (interp.read_captions, b'{"image_id": 1, "caption": "a"}\n{"image_id": 2', "line 2"),
        (interp.read_captions, b'{"image_id": 1, "reply": "a"}', "record 1: no caption or text"),
        (interp.read_captions, b'{"image_id": 1, "caption": null}', "must be a string"),
        (interp.read_captions, b'{"image_id": "dog2.jpg", "caption": "a"}', "not an image id"),
        (interp.read_captions, "[]".encode("utf-16"), "UTF-8"),
        (interp.read_captions, b" \n", "empty"),
        (interp.load_truth, b'{"1": ["dog"], "1": ["cat"]}', "twice"),
        (interp.load_truth, b'{"1": ["sofa"]}', "80 classes"),
        (interp.load_truth, b'{"1": "dog"}', "list of class names"),
    ],
)
def test_malformed_file_error_names_the_cause(tmp_path, read_file, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_file(tmp_path / "file")


@pytest.mark.parametrize(
    ("image", "name", "expected_color"),
    [
        (Image.new("L", (4, 4), 100), "grey.png", (100, 100, 100)),
        (Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)), "16-bit.png", (100, 100, 100)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "transparent.png", (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "cmyk.tiff", (255, 0, 0)),
    ],
)
def test_images_convert_to_rgb(tmp_path, image, name, expected_color):
    image.save(tmp_path / name)
    assert load_image(tmp_path / name).getpixel((0, 0)) == expected_color


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "rotated.jpg", exif=exif)
    assert load_image(tmp_path / "rotated.jpg").size == (4, 8)


@given(
    captions=st.lists(
        st.tuples(st.integers(0, 10**9), st.text("a ,;\t\"'\n=-é")),
        min_size=1,
        max_size=4,
        unique_by=itemgetter(0),
    ),
    separator=st.sampled_from(",;\t"),
    header=st.sampled_from(
        [("image_id", "caption"), ("Image ID", "Text"), ("question_id", "text")]
    ),
)
def test_csv_captions_round_trip(captions, separator, header):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "captions.csv")
        write_captions([dict(zip(header, pair, strict=True)) for pair in captions], path)
        rows = list(csv.reader(io.StringIO(path.read_text("utf-8-sig"))))
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([[], *rows, []])
        assert interp.read_captions(path) == captions


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image_id,caption\n1,a dog, a cat", "line 2.*quote"),
        ('image_id,caption\n1,"a dog\n2,a cat', "quotes"),
        ("image_id,caption,Caption\n1,a,b", "two columns"),
        ("image_id,caption\n", "no rows"),
    ],
)
def test_malformed_csv_is_rejected(tmp_path, content, message):
    (tmp_path / "file.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        interp.read_captions(tmp_path / "file.csv")


@pytest.fixture
def cached_coco(tmp_path, small_coco, monkeypatch):
    monkeypatch.setattr("interp.data.annotations._MIN_CACHED_FILE_BYTES", 0)
    interp.load_coco(tmp_path)
    return small_coco


def test_cached_annotations_are_not_parsed_again(tmp_path, cached_coco, monkeypatch):
    monkeypatch.delattr("interp.data.annotations._parse_annotations")
    assert list(interp.load_coco(tmp_path)) == list(cached_coco)


def test_annotation_cache_is_invalidated_when_a_file_changes(tmp_path, cached_coco):
    file = tmp_path / "annotations/instances_val2014.json"
    file.write_text(file.read_text().replace("dog", "cat"))
    assert interp.load_coco(tmp_path).truth[1] == {"cat", "person"}


@pytest.mark.parametrize(
    ("mode", "size", "name", "message"),
    [("1", (20_000, 10_000), "large.png", "too large"), ("F", (4, 4), "float.tiff", "8 or 16-bit")],
)
def test_unsupported_image_is_rejected(tmp_path, mode, size, name, message):
    Image.new(mode, size).save(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load_image(tmp_path / name)
