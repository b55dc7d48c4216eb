"""The result cache: which changes reuse stored captions, and which recompute them."""

import copy
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass, fields
from functools import wraps
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

import pytest
import torch
from reference import get_token_ids
from tiny_models import (
    build_direction,
    build_random_sae,
    build_ssl,
    build_tiny_smolvlm,
    quantize_layer,
)

import interp
from interp.data.images import load_image
from interp.forward.context import ForwardContext
from interp.runs.keys import CacheKeyBuilder
from interp.utils.user_code import hash_source

SHORT_RUN_OPTIONS = {"max_new_tokens": 6}


def get_token_ids_by_condition(result):
    return {name: get_token_ids(outputs) for name, outputs in result.generations.items()}


def run_sweep(model, images, layers, **options):
    return interp.sweep_layers(model, images, build_ssl(), layers, **SHORT_RUN_OPTIONS, **options)


def test_a_rerun_returns_the_stored_generations(smolvlm, images, count_computed):
    expected = run_sweep(smolvlm, images[:3], [0, 1]).generations["layer 1"]
    assert count_computed() == 9
    actual = run_sweep(smolvlm, images[:3], [0, 1], batch_size=2).generations["layer 1"]
    assert count_computed() == 0
    for stored, computed in zip(actual, expected, strict=True):
        assert all(getattr(stored, x.name) == getattr(computed, x.name) for x in fields(computed))


def test_an_extended_sweep_computes_only_the_missing_requests(smolvlm, images, count_computed):
    run_sweep(smolvlm, images[:3], [0, 1])
    count_computed()
    extended = run_sweep(smolvlm, images[:4], [0, 1, 2])
    assert count_computed() == 3 + 4
    uncached = run_sweep(smolvlm, images[:4], [0, 1, 2], store=False)
    assert count_computed() == 16
    assert get_token_ids_by_condition(extended) == get_token_ids_by_condition(uncached)


def test_unstored_runs_write_no_file(smolvlm, images, tmp_path):
    smolvlm.generate(images[0], **SHORT_RUN_OPTIONS)
    interp.compare(smolvlm, images[:1], {}, store=False, **SHORT_RUN_OPTIONS)
    assert not list(tmp_path.iterdir())


def test_a_stored_run_writes_only_to_cache_dir(smolvlm, images, tmp_path):
    interp.compare(smolvlm, images[:1], {}, cache_dir=tmp_path / "custom", **SHORT_RUN_OPTIONS)
    assert [path.name for path in tmp_path.rglob("*")] == ["custom", "captions.sqlite"]


def test_repeated_requests_sample_the_same_tokens_after_a_resume(smolvlm, images):
    options, repeated_images = {**SHORT_RUN_OPTIONS, "decoding": interp.Sample()}, [images[0]] * 2
    interp.compare(smolvlm, repeated_images[:1], {}, **options)
    resumed = get_token_ids_by_condition(interp.compare(smolvlm, repeated_images, {}, **options))[
        "baseline"
    ]
    assert resumed == get_token_ids(smolvlm.generate(repeated_images, **options))
    assert resumed[0] != resumed[1]


CHANGES = {
    "weight": lambda state: state["model"].hf_model.lm_head.weight.data[5].add_(1),
    "dtype": lambda state: state["model"].hf_model.bfloat16(),
    "attribute": lambda state: setattr(
        state["model"].backbone.decoder.layers[0].self_attn, "scaling", 2.0
    ),
    "processor": lambda state: setattr(
        state["model"].processor.image_processor, "image_mean", [0, 0, 0]
    ),
    "template": lambda state: setattr(state["model"].backbone, "template", "<image>{prompt}"),
    "image": lambda state: shutil.copy(state["other_image"], state["images"]),
    "prompt": lambda state: state.update(prompt="Hi"),
    "direction": lambda state: state["edits"][0].direction.mul_(2),
    "sae": lambda state: state["edits"][1].sae.W_dec.data.mul_(2),
    "seed": lambda state: state.update(decoding=interp.Sample(seed=1)),
    "length": lambda state: state.update(max_new_tokens=5),
    "stops": lambda state: state.update(stop_ids=[30]),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_every_input_that_affects_a_caption_changes_its_key(
    smolvlm, images, tmp_path, count_computed, change
):
    state = {
        "model": interp.HookedVLM(copy.deepcopy(smolvlm.hf_model), copy.copy(smolvlm.processor)),
        "images": shutil.copy(images[0].path, tmp_path / "image.jpg"),
        "other_image": images[1].path,
        "edits": [interp.Steer(build_direction(0), 1), interp.Clamp(build_random_sae(), 3, 2.0)],
        "decoding": interp.Sample(),
        **SHORT_RUN_OPTIONS,
    }
    state["model"].processor.image_processor = copy.deepcopy(smolvlm.processor.image_processor)

    def run_comparison():
        arguments = {name: x for name, x in state.items() if name not in ("other_image", "edits")}
        interp.compare(**arguments, conditions={"edited": state["edits"]})
        return count_computed()

    assert (run_comparison(), run_comparison()) == (2, 0)
    CHANGES[change](state)
    assert run_comparison() == (1 if change in ("direction", "sae") else 2)


@pytest.mark.slow
def test_an_identical_model_hits_the_cache(images, count_computed):
    for expected in (1, 0):
        interp.compare(interp.HookedVLM(*build_tiny_smolvlm()), images[:1], {}, **SHORT_RUN_OPTIONS)
        assert count_computed() == expected


def test_every_family_hits_the_cache_on_a_rerun(family, images, count_computed):
    for expected in (1, 0):
        interp.compare(family, images[:1], {}, max_new_tokens=2)
        assert count_computed() == expected


def test_a_condition_with_a_python_hook_bypasses_the_cache(smolvlm, images, count_computed):
    conditions = {"hook": interp.Hook("blocks.0.hook_resid_post", lambda x, hook: -x)}
    for expected in (2, 1):
        with pytest.warns(UserWarning, match="1 of 2 texts will not be stored"):
            interp.compare(smolvlm, images[:1], conditions, **SHORT_RUN_OPTIONS)
        assert count_computed() == expected


def test_a_model_with_hooks_bypasses_the_cache(smolvlm, images, count_computed):
    interp.compare(smolvlm, images[:1], {}, **SHORT_RUN_OPTIONS)
    count_computed()
    block = smolvlm.backbone.decoder.layers[0]
    for attach_hook in (
        lambda: smolvlm.hooks([("blocks.0.hook_resid_post", lambda x, hook: -x)]),
        lambda: block.register_forward_hook(lambda *args: -args[2]),
        lambda: torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
    ):
        with attach_hook(), pytest.warns(UserWarning, match="has hooks"):
            interp.compare(smolvlm, images[:1], {}, **SHORT_RUN_OPTIONS)
        assert count_computed() == 1


def test_a_quantized_model_runs_and_is_not_stored(images, count_computed):
    model = interp.HookedVLM(*build_tiny_smolvlm())
    quantize_layer(model.backbone.decoder.layers[0].mlp.down_proj)
    for _ in range(2):
        with pytest.warns(UserWarning, match="quantised"):
            interp.compare(model, images[:1], {}, **SHORT_RUN_OPTIONS)
        assert count_computed() == 1


def test_an_interrupt_stores_finished_results_and_restores_the_model(
    smolvlm, images, count_computed, monkeypatch
):
    options = {**SHORT_RUN_OPTIONS, "batch_size": 2}
    expected = interp.compare(smolvlm, images, {"ssl": build_ssl()}, store=False, **options)
    calls, attend = iter(range(10**6)), ForwardContext.attend

    def attend_or_interrupt(*args, **kwargs):
        if next(calls) == 61:
            raise KeyboardInterrupt
        return attend(*args, **kwargs)

    monkeypatch.setattr(ForwardContext, "attend", attend_or_interrupt)
    total_count = count_computed()
    with pytest.raises(KeyboardInterrupt):
        interp.compare(smolvlm, images, {"ssl": build_ssl()}, **options)
    assert 0 < (finished_count := count_computed()) < total_count
    assert smolvlm.backbone.config._attn_implementation == "sdpa"
    assert get_token_ids_by_condition(
        interp.compare(smolvlm, images, {"ssl": build_ssl()}, **options)
    ) == get_token_ids_by_condition(expected)
    assert count_computed() == total_count - finished_count


@pytest.mark.slow
def test_the_store_survives_sigkill_a_full_disk_and_concurrent_writers(tmp_path):
    script = Path(__file__).with_name("fault_injection.py")
    process = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_a_newer_store_format_raises_before_processing(
    smolvlm, images, tmp_path, forbid_preprocessing
):
    with closing(sqlite3.connect(tmp_path / "captions.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(ValueError, match="Upgrade interp"):
        interp.compare(smolvlm, images, {}, cache_dir=tmp_path)


def test_a_patch_with_functools_wraps_bypasses_the_cache(smolvlm, images, monkeypatch):
    baseline = interp.compare(smolvlm, images[:1], {}, **SHORT_RUN_OPTIONS)
    mlp = type(smolvlm.backbone.decoder.layers[0].mlp)
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", wraps(forward)(lambda self, x: -forward(self, x)))
    with pytest.warns(UserWarning, match="will not be stored"):
        patched = interp.compare(smolvlm, images[:1], {}, **SHORT_RUN_OPTIONS)
    assert not patched.captions.equals(baseline.captions)


@dataclass(frozen=True)
class Multiply(interp.ResidualEdit):
    layer: int = 1
    roles: tuple = ("image",)

    def apply(self, resid):
        return GAIN * resid


class LeastLikely(interp.Greedy):
    def sample(self, scores, sequences):
        return (GAIN * scores).argmin(-1)


GAIN = 2


@pytest.mark.parametrize("condition", [Multiply(), LeastLikely()], ids=["edit", "decoding"])
def test_a_users_class_resumes_until_a_global_that_it_reads_changes(
    smolvlm, images, count_computed, monkeypatch, condition
):
    for gain, expected in ((2, 2), (2, 0), (-2, 1)):
        monkeypatch.setitem(globals(), "GAIN", gain)
        interp.compare(smolvlm, images[:1], {"custom": condition}, **SHORT_RUN_OPTIONS)
        assert count_computed() == expected


def test_a_users_edit_may_read_the_model(smolvlm, images, count_computed):
    class AddUnembedding(Multiply):
        def apply(self, resid):
            return resid + smolvlm.W_U[:, 5]

    for expected in (2, 0):
        interp.compare(smolvlm, images[:1], {"custom": AddUnembedding()}, **SHORT_RUN_OPTIONS)
        assert count_computed() == expected


def test_a_users_edit_that_reads_the_clock_is_not_stored(smolvlm, images, count_computed):
    class AddTime(Multiply):
        def apply(self, resid):
            return resid + time.time() % 1

    for expected in (2, 1):
        with pytest.warns(UserWarning, match=r"1 of 2 texts will not be stored.*time\.time"):
            interp.compare(smolvlm, images[:1], {"custom": AddTime()}, **SHORT_RUN_OPTIONS)
        assert count_computed() == expected


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("interp.runs.environment.SOURCE_DIGEST", "edited"),
        ("tokenizers.__version__", "0.0.1"),
        ("interp.runs.environment._describe_hardware", lambda *_: "another GPU"),
    ],
)
def test_another_source_library_or_device_recomputes(
    smolvlm, images, count_computed, monkeypatch, target, value
):
    interp.compare(smolvlm, images[:1], {}, **SHORT_RUN_OPTIONS)
    monkeypatch.setattr(target, value)
    interp.compare(smolvlm, images[:1], {}, **SHORT_RUN_OPTIONS)
    assert count_computed() == 2


def test_the_source_digest_covers_new_packages_and_ignores_views(tmp_path):
    digests = [hash_source(tmp_path)]
    for name in ("views/page.py", "attention/paged.py"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("pass")
        digests.append(hash_source(tmp_path))
    assert digests[0] == digests[1] != digests[2]


def test_a_changed_default_changes_the_run_key(smolvlm, monkeypatch):
    builder = CacheKeyBuilder(smolvlm)
    original = builder.build_run_key(interp.RunOptions(), [])
    for cls in (interp.Options, interp.RunOptions):
        defaults = tuple(256 if value == 512 else value for value in cls.__init__.__defaults__)
        monkeypatch.setattr(cls.__init__, "__defaults__", defaults)
    assert builder.build_run_key(interp.RunOptions(), []) != original


def test_files_with_equal_pixels_sample_as_in_generate(smolvlm, images, tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.bmp"]
    for path in paths:
        load_image(images[0]).save(path)
    options = {**SHORT_RUN_OPTIONS, "decoding": interp.Sample()}
    actual = get_token_ids_by_condition(interp.compare(smolvlm, paths, {}, **options))["baseline"]
    assert actual == get_token_ids(smolvlm.generate(paths, **options))
    assert actual[0] != actual[1]


def test_a_wrapper_from_the_kernels_package_is_not_a_patch(
    smolvlm, images, count_computed, monkeypatch
):
    attention_class = type(smolvlm.backbone.decoder.layers[0].self_attn)
    namespace = {"__name__": "kernels.layer", "forward": attention_class.forward}
    wrapper = eval("lambda *args, **kwargs: forward(*args, **kwargs)", namespace)
    spec = ModuleSpec("kernels", None, origin="site-packages/kernels/__init__.py")
    monkeypatch.setitem(sys.modules, "kernels", module_from_spec(spec))
    interp.compare(smolvlm, images[:1], {}, **SHORT_RUN_OPTIONS)
    monkeypatch.setattr(attention_class, "forward", wraps(attention_class.forward)(wrapper))
    interp.compare(smolvlm, images[:1], {}, **SHORT_RUN_OPTIONS)
    assert count_computed() == 1
