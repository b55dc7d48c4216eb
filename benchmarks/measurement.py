"""Measure a job in `interp`, and in each baseline at its best settings."""

import copy
import gc
import sys
import traceback
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import models
import torch
from baselines import AuthorsLoop, Batched, Bridge, Compiled
from edit_jobs import EditJob, create_steer_builder
from floor import compute_floor_seconds, measure_peaks, time_call
from jobs import PrefillJob

import interp


@dataclass(frozen=True)
class BaselineSettings:
    """Which baselines are timed. `batch_sizes`, if not empty, replaces a job's candidates."""

    attention_backends: tuple[str, ...] = ("sdpa",)
    batch_sizes: tuple[int, ...] = ()
    static_cache: bool = False
    slow_baselines: bool = False


class Benchmark:
    """Times jobs on `images`. With `baselines=None` it times `interp` alone.

    `interp`'s time is that of the last of `run_count` runs. `errors` lists the baselines that
    raised anything but an out-of-memory error.
    """

    def __init__(self, model, images, has_random_weights, baselines=None, run_count=1):
        self.model, self.images, self.has_random_weights = model, images, has_random_weights
        self.baselines, self.run_count, self.errors = baselines, run_count, []
        directions = torch.randn(2, model.cfg.d_model, generator=torch.Generator().manual_seed(0))
        self.ssl = interp.SSL(*directions, layer=model.cfg.n_layers - 2, gamma=0.2)
        self.is_cuda = model.cfg.device.type == "cuda"
        self.peaks = measure_peaks(model.cfg.device, model.cfg.dtype)
        self._time_baseline = cache(self._time_baseline)
        self._time_steer_grid = cache(self._time_steer_grid)

    def time_first_call(self):
        """Return the seconds that a small call takes, including any one-time compilation."""
        options = {"interventions": self.ssl, "max_new_tokens": 4, "progress": False}
        return time_call(lambda: self.model.generate(self.images[:2], **options))[0]

    @torch.no_grad()
    def compute_logit_errors(self):
        """Return the relative error against float32 transformers of our logits, and of theirs."""
        model, last_layer = self.model, self.model.cfg.n_layers - 1
        output, *_ = model.generate(
            self.images[:2], max_new_tokens=24, record=last_layer, progress=False
        )
        inputs = Batched(model, self.ssl).build_inputs([(output.image, output.prompt)])
        prompt_ids = inputs["input_ids"]
        token_ids = torch.cat([prompt_ids, prompt_ids.new_tensor([output.token_ids])], 1)
        engine_logits = model.backbone.unembed(output.holding(last_layer).to(token_ids.device))
        self._release_memory()
        hf_logits, reference_logits = (
            hf_model(
                input_ids=token_ids, pixel_values=inputs["pixel_values"].to(hf_model.dtype)
            ).logits[0, -len(engine_logits) :]
            for hf_model in (model.hf_model, copy.deepcopy(model.hf_model).float())
        )
        return [
            float((logits - reference_logits).norm() / reference_logits.norm())
            for logits in (engine_logits, hf_logits)
        ]

    def measure_job(self, job):
        """Return the job's figures by column name. Rates are sequences a second."""
        if isinstance(job, EditJob):
            return self._measure_edit_job(job)
        if isinstance(job, PrefillJob):
            return self._measure_prefill_job(job)
        return self._measure_generation_job(job)

    def _measure_generation_job(self, job):
        options = {"progress": False}
        if self._draws_lengths(job):
            options["decoding"] = models.GreedyToDrawnLength(
                min(self.model.vocabulary.eos_token_ids)
            )
        row, outputs = self._time_interp(job, self.ssl, **options)
        row["tokens/text"] = sum(len(output.token_ids) for output in outputs) / len(outputs)
        # Keep the highest peaks so far: a shared machine is at times half as fast.
        self._release_memory()
        peaks = measure_peaks(self.model.cfg.device, self.model.cfg.dtype)
        self.peaks = tuple(map(max, self.peaks, peaks))
        floor_seconds = compute_floor_seconds(self.model, outputs, job.beams, *self.peaks)
        row["share of floor"] = floor_seconds / row["seconds"]
        if self.baselines is None:
            return row

        baseline_job = replace(job, n_images=0, n_layers=0, n_strengths=0)
        if len(outputs) == 1:  # In 16 bits the two texts diverge, and their lengths may differ.
            length = len(outputs[0].token_ids)
            baseline_job = replace(baseline_job, min_new_tokens=length - 1, max_new_tokens=length)
        token_ids = self._add_batched_columns(row, baseline_job)
        batch_size = row["batch size"]
        if not (self.has_random_weights or job.n_layers or job.n_strengths):
            matches = [x.token_ids == ids for x, ids in zip(outputs, token_ids, strict=False)]
            row["same tokens"] = f"{sum(matches)}/{len(matches)}"
        if self.baselines.static_cache:
            row["compiled"] = self._find_best(
                Compiled, baseline_job, [batch_size], [row["attention"]]
            )[0]
        if self.baselines.slow_baselines:
            bridge_size = min(batch_size, 64 if self.is_cuda else 16)
            row["bridge"] = self._time_baseline(Bridge, baseline_job, bridge_size, "eager")[0]
            if self._draws_lengths(job):  # Two drawn lengths would not average to the mean.
                baseline_job = replace(baseline_job, max_new_tokens=models.MEAN_LENGTH)
            loop_size = min(batch_size, 2)
            row["loop"] = self._time_baseline(AuthorsLoop, baseline_job, loop_size, "eager")[0]
        return _add_speedup(row)

    def _measure_prefill_job(self, job):
        row = self._time_interp(job, self.ssl)[0]
        if self.baselines is None:
            return row
        self._add_batched_columns(row, job)
        return _add_speedup(row)

    def _measure_edit_job(self, job):
        steer_seconds = self._time_steer_grid(replace(job, create_builder=create_steer_builder))
        row = self._time_grid(job)
        return row | {"time vs Steer": row["seconds"] / steer_seconds}

    def _time_steer_grid(self, job):
        return self._time_grid(job)["seconds"]

    def _time_grid(self, job):
        row, outputs = self._time_interp(job, job.create_builder(self.model))
        return row | {"tokens/text": sum(len(x.token_ids) for x in outputs) / len(outputs)}

    def _time_interp(self, job, *args, **options):
        """Time the job, after a warm-up on one image that absorbs imports and compilation."""
        small_job = replace(job, n_images=1)
        if not isinstance(job, PrefillJob):
            small_job = replace(small_job, max_new_tokens=min(4, job.max_new_tokens))
        arguments = self.model, self.images, *args
        warm_up_seconds = time_call(partial(small_job.run, *arguments, **options))[0]
        for _ in range(self.run_count):
            self._release_memory()
            seconds, outputs = time_call(partial(job.run, *arguments, **options))
            _log(f"interp, {len(outputs)} sequences: {len(outputs) / seconds:.4g} a second")
        row = {"sequences": len(outputs), "warm-up s": warm_up_seconds, "seconds": seconds}
        row["interp"] = len(outputs) / seconds
        if self.is_cuda:
            row["peak GB"] = torch.cuda.max_memory_reserved() / 1e9
        return row, outputs

    def _add_batched_columns(self, row, job):
        """Add the best rate of `Batched` and its settings to `row`, and return its outputs."""
        batch_sizes = job.batch_sizes
        if self.baselines.batch_sizes and len(batch_sizes) > 1:  # One size is part of the job.
            batch_sizes = self.baselines.batch_sizes
        row["batched"], outputs, row["batch size"], row["attention"] = self._find_best(
            Batched, job, batch_sizes, self.baselines.attention_backends
        )
        return outputs

    def _find_best(self, baseline_class, job, batch_sizes, attention_backends):
        """Return the best rate, with its outputs, batch size and backend.

        If every candidate runs out of memory, the smallest batch size is halved.
        """
        error_count = len(self.errors)
        results = [
            (*self._time_baseline(baseline_class, job, *settings), *settings)
            for settings in product(batch_sizes, attention_backends)
        ]
        best = max(results, key=lambda result: result[0])
        if best[0] or min(batch_sizes) == 1 or len(self.errors) > error_count:
            return best
        return self._find_best(baseline_class, job, [min(batch_sizes) // 2], attention_backends)

    def _time_baseline(self, baseline_class, job, batch_size, attention):
        """Return the rate and outputs of the second of two full runs, or 0 if a run raises."""
        label = f"{baseline_class.__name__}, {attention}, batch size {batch_size}"
        self._release_memory()
        try:
            baseline = baseline_class(self.model, self.ssl, self._draws_lengths(job), attention)
            with baseline.activate():
                run = partial(job.run_baseline, baseline, self.images, batch_size)
                first_seconds, (seconds, outputs) = time_call(run)[0], time_call(run)
        except torch.OutOfMemoryError:
            _log(f"{label}: out of memory")
            return 0.0, []
        except Exception:
            _log(f"{label}: {traceback.format_exc()}")
            self.errors.append(label)
            return 0.0, []
        rate = len(outputs) / seconds
        _log(f"{label}: {rate:.4g} a second (first run {len(outputs) / first_seconds:.4g})")
        return rate, outputs

    def _draws_lengths(self, job):
        """Lengths are drawn only in the large jobs, where both sides' mean lengths agree."""
        return self.has_random_weights and getattr(job, "max_new_tokens", 0) > models.MEAN_LENGTH

    def _release_memory(self):
        gc.collect()  # A baseline's copy of the model may be in a reference cycle.
        if self.is_cuda:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


def _add_speedup(row):
    best_rate = max(row["batched"], row.get("compiled", 0))
    return row | {"speedup": row["interp"] / best_rate} if best_rate else row


def _log(message):
    print(f"  {message}", file=sys.stderr, flush=True)
