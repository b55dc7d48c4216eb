"""Time interp beside transformers, TransformerBridge and the SSL authors' loop.

Every implementation goes from JPEG files to text, in the same dtype, steered by SSL with random
directions at the last block but one. A baseline's cost per text does not depend on the number of
conditions or batches, so it is timed on one full batch: the second of two runs, at its best batch
size and attention backend. Rates are sequences a second. The jobs heads, neurons, attention, custom
and clamp are instead compared with the same grid of Steer edits.
"""

import argparse
import sys
import tempfile
import traceback
from dataclasses import replace

import models
import pandas as pd
import torch
from baselines import ATTENTION_BACKENDS
from edit_jobs import CPU_EDIT_JOBS, GPU_EDIT_JOBS
from images import copy_images
from jobs import CPU_JOBS, CPU_PREFILL_JOBS, GPU_JOBS, GPU_PREFILL_JOBS
from measurement import BaselineSettings, Benchmark

import interp
from interp.demo import assets

MAX_IMAGE_COUNT = 500
ALL_CPU_JOBS = CPU_JOBS | CPU_EDIT_JOBS | CPU_PREFILL_JOBS
ALL_GPU_JOBS = GPU_JOBS | GPU_EDIT_JOBS | GPU_PREFILL_JOBS


def parse_arguments(argv):
    has_gpu, job_names = torch.cuda.is_available(), list(ALL_CPU_JOBS)
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--model",
        choices=["smolvlm", *models.SHAPES],
        default="llava-1.5" if has_gpu else "smolvlm",
    )
    add("--processor", default="llava-hf/llava-1.5-7b-hf", help="for LLaVA's shapes")
    add("--dtype", help="default: the fastest on this machine")
    add("--data", help="a COCO directory (default: the demo's images, repeated)")
    add("--jobs", nargs="+", choices=job_names, default=job_names)
    add("--photos", type=int, default=MAX_IMAGE_COUNT, metavar="N", help="maximum images per job")
    add("--runs", type=int, default=1, metavar="N", help="time the last of N runs of interp")
    add("--memory-cap", type=float, metavar="GB", help="limit GPU memory")
    add = parser.add_argument_group("baselines").add_argument
    add("--no-baselines", action="store_true", help="time interp alone, and do not check logits")
    add("--quick", action="store_true", help="skip TransformerBridge and the authors' loop")
    add(
        "--attention",
        nargs="+",
        choices=ATTENTION_BACKENDS,
        default=["sdpa", "sdpa-no-cudnn"] if has_gpu else ["sdpa"],
        help="the backends to try (default: %(default)s)",
    )
    add(
        "--batch-sizes",
        nargs="+",
        type=int,
        default=[],
        metavar="N",
        help="the batch sizes to try, in the jobs that try several",
    )
    add(
        "--static-cache",
        action="store_true",
        help="also time the best batch size with the static cache and torch.compile",
    )
    args = parser.parse_args(argv)
    if (args.model != "smolvlm" or args.memory_cap) and not has_gpu:
        parser.error("LLaVA's shapes and --memory-cap need a GPU")
    if min(args.photos, args.runs, *args.batch_sizes) < 1:
        parser.error("--photos, --runs and --batch-sizes must be at least 1")
    return args


def load_model(args):
    if args.model == "smolvlm":
        return models.load_smolvlm(args.dtype)
    return models.build_random_llava(args.model, args.processor, args.dtype)


def load_images(data_directory):
    if data_directory is None:
        return assets.photos()
    coco = interp.load_coco(data_directory)
    return coco.split(min(300, len(coco)))[0]


def format_row(row):
    return ", ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in row.items()
    )


def run_jobs(benchmark, jobs):
    """Print each job's row when it is measured, then the table. Return the names that raised."""
    rows, failed_names = {}, []
    for name, job in jobs.items():
        try:
            rows[name] = benchmark.measure_job(job)
        except Exception:  # The remaining jobs are still worth their GPU time.
            traceback.print_exc()
            failed_names.append(name)
        else:
            print(f"{name}: {format_row(rows[name])}", flush=True)
    flops, bandwidth = benchmark.peaks
    print(f"Peaks: {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s")
    table = pd.DataFrame(list(rows.values()), index=list(rows))
    print(table.to_string(float_format="{:.4g}".format, na_rep=""), flush=True)
    return failed_names


def main(argv=None):
    args = parse_arguments(argv)
    if args.memory_cap:
        total_bytes = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(args.memory_cap * 1e9 / total_bytes)
    source_images, model = load_images(args.data), load_model(args)
    print(f"{args.model}, {model.cfg.dtype}, {model.cfg.device}, torch {torch.__version__}")
    all_jobs = ALL_GPU_JOBS if model.cfg.device.type == "cuda" else ALL_CPU_JOBS
    jobs = {
        name: replace(all_jobs[name], n_images=min(all_jobs[name].n_images, args.photos))
        for name in args.jobs
    }
    baselines = BaselineSettings(
        tuple(args.attention), tuple(args.batch_sizes), args.static_cache, not args.quick
    )
    with tempfile.TemporaryDirectory() as directory:
        benchmark = Benchmark(
            model,
            copy_images(source_images, MAX_IMAGE_COUNT, directory),
            has_random_weights=args.model != "smolvlm",
            baselines=None if args.no_baselines else baselines,
            run_count=args.runs,
        )
        print(f"First call: {benchmark.time_first_call():.1f} s", flush=True)
        if not (args.no_baselines or args.memory_cap):
            engine_error, hf_error = benchmark.compute_logit_errors()
            print(f"Relative error in logits: {engine_error:.2e}; transformers' {hf_error:.2e}")
        failed_names = run_jobs(benchmark, jobs) + benchmark.errors
    if failed_names:
        sys.exit(f"Failed: {'; '.join(failed_names)}")


if __name__ == "__main__":
    main()
