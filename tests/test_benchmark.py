"""`Benchmark` on tiny models: splits, resuming, failures and custom methods."""

import dataclasses
import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import interp
from interp.benchmark import vti_fitting
from interp.benchmark.builtin_methods import CONTROLLED_METHODS, DECODING_BASELINES, DEFAULT_METHODS
from interp.benchmark.isolation import run_isolated
from interp.metrics.objects import CLASSES

OPTIONS = {"max_new_tokens": 4, "progress": False}
CAPTIONS_ONLY = {"pope_image_count": 0, "timing_image_count": 0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Clip(interp.ActivationEdit):
    limit: float

    def apply(self, activation):
        if self.limit < 0:
            raise RuntimeError("negative limit in /home/someone/methods/clip.py")
        return activation.clamp(-self.limit, self.limit)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory, generator = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for index in range(6):
        pixels = generator.integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((64, 64)).save(directory / f"{index}.png")
    classes = frozenset({"dog", "car", "bed"})
    return interp.Coco(interp.CocoSample(x, directory / f"{x}.png", classes) for x in range(6))


@pytest.fixture
def steer_grid(smolvlm):
    direction = torch.linspace(-1, 1, smolvlm.cfg.d_model)
    return interp.MethodGrid(interp.Steer(direction, 1), {"strength": [0.1, 2]})


@pytest.fixture
def create_benchmark(samples):
    def create(methods=(), custom_methods=None, **arguments):
        arguments = OPTIONS | CAPTIONS_ONLY | arguments
        return interp.Benchmark(
            samples[:2], samples[2:4], methods, custom_methods=custom_methods, **arguments
        )

    return create


@pytest.fixture
def fixed_caption_pairs(monkeypatch):
    """The tiny model's short captions may name no object."""
    monkeypatch.setattr(vti_fitting, "build_caption_pair", lambda *_: ("A dog.", "A cat."))


@pytest.mark.slow
def test_every_builtin_method_gets_a_complete_row(smolvlm, create_benchmark, fixed_caption_pairs):
    ssl = interp.SSL(*torch.eye(smolvlm.cfg.d_model)[:2], 1)
    benchmark = create_benchmark(
        ["default", "decoding"], ssl=ssl, pope_image_count=1, timing_image_count=1, max_new_tokens=2
    )
    table = benchmark.run(smolvlm).table
    methods = table[table["control"] == ""].set_index("condition")
    assert list(methods.index) == ["baseline", *DEFAULT_METHODS, *DECODING_BASELINES, "SSL"]
    assert not methods["note"].str.contains("ailed").any(), methods["note"].tolist()
    assert methods[["chair_s", "break_rate", "pope_accuracy", "seconds"]].notna().all(axis=None)
    assert set(table["of"]) == {"", *CONTROLLED_METHODS}


def test_test_images_get_only_the_selected_setting_and_its_control(
    smolvlm, samples, create_benchmark, steer_grid, monkeypatch
):
    from interp.experiments.methods import generate_with_result_cache

    requests = []

    def record_requests(key_builder, new_requests, options):
        requests.append([(x.image, x.condition) for x in new_requests])
        return generate_with_result_cache(key_builder, new_requests, options)

    monkeypatch.setattr("interp.experiments.methods.generate_with_result_cache", record_requests)
    result = create_benchmark(custom_methods={"mine": steer_grid}).run(smolvlm)
    tuning_requests, test_requests = requests  # One shared run for each stage.
    assert {image for image, _ in tuning_requests} == set(samples[:2])
    assert {image for image, _ in test_requests} == set(samples[2:4])
    assert list(result.captions.generations) == ["baseline", "mine", "mine, random"]
    [selected] = result.tuning[result.tuning["selected"]]["setting"]
    expected = steer_grid.build_settings()[selected].interventions
    assert result.captions.generations["mine"][0].interventions == expected


def test_text_count_equals_the_generated_texts(
    smolvlm, create_benchmark, steer_grid, count_computed
):
    benchmark = create_benchmark(custom_methods={"mine": steer_grid}, pope_image_count=1)
    benchmark.run(smolvlm)
    assert count_computed() == sum(benchmark.count_texts().values())


def test_resumed_run_generates_nothing_and_keeps_its_timings(
    smolvlm, create_benchmark, steer_grid, count_computed, fixed_caption_pairs, monkeypatch
):
    benchmark = create_benchmark("VTI", {"mine": steer_grid}, timing_image_count=1)
    first = benchmark.run(smolvlm)
    count_computed()
    monkeypatch.setattr(vti_fitting, "fit_vti", None)
    second = benchmark.run(smolvlm)
    assert count_computed() == 0
    pd.testing.assert_frame_equal(first.table, second.table)


def test_timing_generates_texts_that_are_already_stored(smolvlm, create_benchmark, count_computed):
    create_benchmark("SkipNewline").run(smolvlm)
    count_computed()
    create_benchmark("SkipNewline", timing_image_count=2).run(smolvlm)
    assert count_computed() == 2 * (1 + 2)  # Each row has a warm-up and two images.


@pytest.mark.parametrize("change", [{"max_new_tokens": 3}, {"batch_size": 1}, "corrupt"])
def test_stale_or_corrupt_timing_is_measured_again(
    smolvlm, create_benchmark, monkeypatch, tmp_path, change
):
    clock = itertools.count(1)
    monkeypatch.setattr("interp.benchmark.timing.time_method", lambda *_: (next(clock), 0))
    arguments = {"custom_methods": {"mine": interp.SkipNewline()}, "timing_image_count": 1}
    assert create_benchmark(**arguments).run(smolvlm).seconds == {"baseline": 1, "mine": 2}
    if change == "corrupt":
        for path in (tmp_path / "cache/benchmark").iterdir():
            path.write_text("{")
    else:
        arguments |= change
    assert create_benchmark(**arguments).run(smolvlm).seconds == {"baseline": 3, "mine": 4}


def test_failed_methods_get_a_reason_and_the_others_their_scores(smolvlm, create_benchmark):
    custom_methods = {
        "unsupported": interp.Scale(0.5, layer=99),
        "raises": interp.MethodGrid(Clip(layer=1, limit=1), {"limit": [-1, -2]}),
        "partly": interp.MethodGrid(Clip(layer=1, limit=1), {"limit": [-1, 0.5]}),
    }
    result = create_benchmark("SkipNewline", custom_methods).run(smolvlm)
    table = result.table.set_index("condition")
    assert table["chair_s"].dropna().index.tolist() == ["baseline", "SkipNewline", "partly"]
    assert "99" in table["note"]["unsupported"]
    assert table["note"]["raises"] == "Failed: RuntimeError: negative limit in clip.py"
    assert table["setting"]["partly"] == "limit 0.5"
    assert "negative limit" in result.render_page().html


def test_page_is_written_if_every_method_fails(smolvlm, create_benchmark):
    benchmark = create_benchmark((), {"mine": interp.Scale(0.5, layer=99)}, pope_image_count=1)
    assert "Could not be run: mine." in benchmark.run(smolvlm).render_page().html


def test_error_of_the_baseline_is_raised():
    def run(methods):
        raise OSError("unreadable image")

    with pytest.raises(OSError, match="unreadable image"):
        run_isolated(run, {"first": interp.Method(), "second": interp.Method()})


def test_method_with_a_prompt_is_not_asked_pope(smolvlm, create_benchmark):
    methods = {"mine": interp.Method(prompt="Describe it.")}
    table = create_benchmark((), methods, pope_image_count=1).run(smolvlm).table
    assert table["pope_accuracy"].isna().tolist() == [False, True]
    assert "No POPE" in table["note"][1]


def test_vti_is_fitted_on_the_training_images(
    smolvlm, samples, create_benchmark, fixed_caption_pairs, monkeypatch
):
    def raise_image_ids(model, images, *_, **__):
        raise ValueError([image.image_id for image in images])

    monkeypatch.setattr(vti_fitting, "fit_vti", raise_image_ids)
    result = create_benchmark("VTI", training_images=samples[4:]).run(smolvlm)
    assert result.notes["VTI"] == "Failed: ValueError: [4, 5]"


def test_caption_pair_differs_in_the_last_present_class():
    image = interp.CocoSample(0, "0.jpg", frozenset({"dog", "bed"}))
    other = interp.CocoSample(1, "1.jpg", frozenset({"bed", "book"}))
    caption = "A bed is made. A cat sits there. A dog lies on the bed."
    assert vti_fitting.build_caption_pair(caption, image, [image, other]) == (
        "A bed is made. A dog lies on the bed.",
        "A book is made. A dog lies on the book.",
    )


@pytest.mark.parametrize(("caption", "classes"), [("A cat.", {"dog"}), ("A cat.", CLASSES)])
def test_caption_pair_needs_a_present_and_an_absent_class(caption, classes):
    image = interp.CocoSample(0, "0.jpg", frozenset(classes))
    assert vti_fitting.build_caption_pair(caption, image, [image]) is None


def test_grid_replaces_fields_of_interventions_and_decoding():
    method = interp.Method([interp.PAI(gamma=1)], interp.Beam())
    assert interp.MethodGrid(method, {"strength": [0.1], "width": [2]}).build_settings() == {
        "strength 0.1, width 2": interp.Method([interp.PAI(0.1, 1)], interp.Beam(width=2))
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": ["PIA"]}, "Choose from: default, decoding, PAI"),
        ({"methods": ["SSL"]}, "SSL needs ssl="),
        ({"methods": []}, "no method"),
        ({"methods": {"mine": interp.PAI()}}, "custom_methods"),
        ({"custom_methods": {"PAI": interp.PAI()}}, "both a built-in and a custom"),
        ({"custom_methods": {"baseline": interp.PAI()}}, "reserved"),
        ({"custom_methods": {"VHR, random": interp.PAI()}}, "reserved"),
        ({"custom_methods": {"x": interp.MethodGrid(interp.PAI(), {"a": [1]})}}, "not a field"),
        ({"custom_methods": {"x": interp.MethodGrid(interp.PAI, {"beta": [0, 2]})}}, "beta"),
        ({"custom_methods": {"x": []}}, "unmodified model"),
        ({"controls": -1}, "controls"),
        ({"ssl": "ssl.safetensors"}, "interp.SSL"),
        ({"training_images": ["image.jpg"]}, "needs labels"),
        ({"max_tokens": 3}, "no option"),
    ],
)
def test_invalid_argument_is_rejected_without_a_model(create_benchmark, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_benchmark(**{"methods": "PAI"} | arguments)


def test_copy_of_a_test_image_is_rejected(samples, create_benchmark, tmp_path):
    Image.open(samples[3].path).save(tmp_path / "copy.bmp")
    copy = dataclasses.replace(samples[3], image_id=9, path=tmp_path / "copy.bmp")
    with pytest.raises(ValueError, match="such as image 3, are also tuning or training"):
        create_benchmark("PAI", training_images=[copy])
