"""Every benchmark job runs, and its baselines compute the same outputs. No test asserts a time."""

from dataclasses import replace
from functools import partial

import measurement
import models
import pytest
import run
import torch
from baselines import AuthorsLoop, Batched, Bridge, Compiled
from edit_jobs import GPU_EDIT_JOBS, EditJob, create_steer_builder
from images import copy_images
from jobs import QUESTIONS, CaptureJob, ForwardJob, Job
from measurement import BaselineSettings, Benchmark
from reference import get_token_ids
from tiny_models import build_ssl

pytestmark = pytest.mark.slow
TracedOnly = partial(Compiled, compile_options={"backend": "eager", "mode": None})


@pytest.fixture(autouse=True)
def skip_peak_measurement(monkeypatch):
    monkeypatch.setattr(measurement, "measure_peaks", lambda device, dtype: (1e11, 1e10))
    monkeypatch.setattr(Benchmark, "_release_memory", lambda self: None)


def shrink_job(job):
    sizes = {"n_images": 2, "max_new_tokens": 3, "n_layers": 2, "n_strengths": 2, "n_variants": 2}
    changes = {name: min(getattr(job, name), n) for name, n in sizes.items() if hasattr(job, name)}
    if hasattr(job, "questions"):
        changes["questions"] = job.questions[:2]
    if hasattr(job, "batch_sizes"):
        changes["batch_sizes"] = (2,)
    return replace(job, **changes)


def run_baseline(baseline, job, images, batch_size):
    with baseline.activate():
        return job.run_baseline(baseline, images, batch_size)


@pytest.mark.parametrize(
    "create_baseline",
    [Batched, partial(Batched, attention="sdpa-no-cudnn"), AuthorsLoop, Bridge],
    ids=["sdpa", "sdpa-no-cudnn", "loop", "bridge"],
)
def test_baseline_generates_the_engines_tokens(model, images, create_baseline):
    job = Job(2, 10, (), (*QUESTIONS[:2], "Why?"))
    expected = get_token_ids(job.run(model, images, build_ssl()))
    assert run_baseline(create_baseline(model, build_ssl()), job, images, 6) == expected


def test_compiled_baseline_is_steered_and_not_recompiled_in_its_second_run(llava, images):
    job, baseline = Job(2, 6, ()), TracedOnly(llava, build_ssl())
    with baseline.activate():
        job.run_baseline(baseline, images, 2)
        assert hasattr(llava.hf_model, "_compiled_call")
        with torch.compiler.set_stance("fail_on_recompile"):
            outputs = job.run_baseline(baseline, images, 2)
    assert outputs == get_token_ids(job.run(llava, images, build_ssl()))


@pytest.mark.parametrize("job", [ForwardJob(3, (2,)), CaptureJob(3, (2,))])
def test_prefill_baseline_computes_the_engines_tensors(model, images, job):
    expected = torch.stack(list(job.run(model, images, build_ssl(layer=2))))
    outputs = run_baseline(Batched(model, build_ssl(layer=2)), job, images, 3)
    torch.testing.assert_close(outputs, expected, atol=1e-3, rtol=1e-3)


def test_drawn_lengths_end_sequences_on_both_sides(smolvlm, images, monkeypatch, tmp_path):
    monkeypatch.setattr(smolvlm.vocabulary, "eos_token_ids", frozenset({2000}))
    monkeypatch.setattr(smolvlm.hf_model.generation_config, "eos_token_id", 2000)
    job, copied_images = Job(3, 512, ()), copy_images(images[:1], 3, tmp_path)
    outputs = job.run(
        smolvlm, copied_images, build_ssl(), decoding=models.GreedyToDrawnLength(2000)
    )
    for sequences in (
        get_token_ids(outputs),
        run_baseline(Batched(smolvlm, build_ssl(), True), job, copied_images, 3),
    ):
        assert len({len(ids) for ids in sequences}) > 1
        assert all(len(ids) < 256 and ids[-1] == 2000 for ids in sequences)
    benchmark = Benchmark(smolvlm, copied_images, True)
    assert benchmark.measure_job(Job(1, 512, (1,), n_strengths=1))["tokens/text"] < 256


@pytest.mark.parametrize("name", run.ALL_GPU_JOBS)
def test_job_is_measured_end_to_end(llava, images, tmp_path, name):
    job = shrink_job(run.ALL_GPU_JOBS[name])
    benchmark = Benchmark(llava, copy_images(images, 2, tmp_path), True, BaselineSettings())
    row = benchmark.measure_job(job)
    condition_count = 1 + getattr(job, "n_layers", 0) * getattr(job, "n_variants", 1)
    condition_count += getattr(job, "n_strengths", 0)
    example_count = job.n_images * len(getattr(job, "questions", [None]))
    assert row["sequences"] == condition_count * example_count
    assert ("time vs Steer" if isinstance(job, EditJob) else "speedup") in row


@pytest.mark.parametrize(
    "create_builder",
    [create_steer_builder, *(job.create_builder for job in GPU_EDIT_JOBS.values())],
)
def test_edit_changes_logits_only_after_the_image(smolvlm, images, create_builder):
    edit, prompt = create_builder(smolvlm)(layer=1, index=1), smolvlm.prepare(images[0])
    is_changed = (smolvlm(prompt, interventions=edit) - smolvlm(prompt)).abs().amax(-1)[0] > 1e-4
    assert is_changed.nonzero().min() == prompt.roles.index("prompt")


def test_edit_grid_ignores_eos_tokens(smolvlm, images):
    outputs = EditJob(None, 2, 40, 1, 2).run(smolvlm, images, create_steer_builder(smolvlm))
    assert {len(output.token_ids) for output in outputs} == {40}


def test_batch_size_is_halved_until_the_baseline_fits(smolvlm, images, monkeypatch):
    batch_sizes = []

    def generate(self, job, examples):
        batch_sizes.append(len(examples))
        if len(examples) > 2:
            raise torch.OutOfMemoryError
        return [[0]] * len(examples)

    monkeypatch.setattr(Batched, "generate", generate)
    row = Benchmark(smolvlm, images, False, BaselineSettings()).measure_job(Job(2, 2, (4, 5)))
    assert (row["batch size"], batch_sizes) == (2, [4, 5, 2, 2])


@pytest.fixture
def tiny_command(smolvlm, monkeypatch):
    monkeypatch.setattr(run, "load_model", lambda args: smolvlm)
    monkeypatch.setattr(run, "MAX_IMAGE_COUNT", 2)
    for jobs in (run.ALL_CPU_JOBS, run.ALL_GPU_JOBS):
        for name, job in jobs.items():
            monkeypatch.setitem(jobs, name, shrink_job(job))
    return run.main


def test_command_reports_every_baseline(tiny_command, monkeypatch, capsys):
    monkeypatch.setattr(measurement, "Compiled", type("Compiled", (Batched,), {}))
    tiny_command(["--jobs", "captions", "--static-cache", "--attention", "sdpa", "eager"])
    output = capsys.readouterr().out
    assert float(output.split("logits: ")[1].split(";")[0]) < 1e-4
    assert all(f", {name} " in output for name in ("batched", "compiled", "bridge", "loop"))
    assert "same tokens 2/2" in output


def test_no_baselines_runs_neither_transformers_nor_a_model_copy(tiny_command, monkeypatch, capsys):
    monkeypatch.delattr(measurement, "Batched")
    monkeypatch.delattr(measurement, "copy")
    tiny_command(["--jobs", "captions", "forward", "--no-baselines"])
    assert "forward: sequences 2" in capsys.readouterr().out


def test_failed_job_does_not_stop_later_jobs(tiny_command, monkeypatch, capsys):
    monkeypatch.delattr(ForwardJob, "run")
    with pytest.raises(SystemExit, match="Failed: forward"):
        tiny_command(["--jobs", "forward", "capture", "--no-baselines"])
    assert "capture: sequences 2" in capsys.readouterr().out
