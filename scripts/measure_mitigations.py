"""Measure the tables of docs/results.md: the benchmark on SmolVLM-500M, and Recheck on more images.

Each count selects the first images of a group of `coco.split(300, 100)`. All captions are cached,
so an interrupted run resumes, and larger counts reuse the captions of smaller ones.
"""

import argparse
from pathlib import Path

import pandas as pd
import study_tables as tables

import interp
from interp.benchmark.builtin_methods import DEFAULT_METHODS
from interp.demo import assets
from interp.utils.storage import get_cache_directory

OPTIONS = {"max_new_tokens": 256}
RECHECK = {"Recheck": interp.Recheck()}
SMALL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def run_benchmark(args, training_images, tuning_images, test_images):
    """Recheck has no grid, because its defaults were already selected on the tuning images."""
    benchmark = interp.Benchmark(
        tuning_images[: args.tuning_images],
        test_images[: args.benchmark_images],
        [name for name in DEFAULT_METHODS if name not in RECHECK],
        custom_methods=RECHECK,
        training_images=training_images[: args.training_images],
        pope_image_count=args.pope_images,
        timing_image_count=args.timing_images,
        **OPTIONS,
    )
    result = benchmark.run(assets.load_model("float32"))
    result.render_page().save(args.out / "benchmark.html")
    result.captions.save(args.out / "benchmark.json")
    result.table.to_csv(args.out / "benchmark.csv")
    result.captions.plot_tradeoff().savefig(args.out / "benchmark.png", dpi=130)
    yield "Tuning", result.tuning
    yield "Benchmark", tables.build_benchmark_table(result)


def compare_recheck(model, images, path):
    result = interp.compare(model, images, RECHECK, **OPTIONS)
    result.save(path)
    yield "Recheck", tables.build_score_table(result)
    yield "The truncated baseline", tables.build_truncation_table(result.chair["baseline"])
    yield "By mention subset", tables.build_mention_subset_table(result, "Recheck")


def run_recheck(args, training_images, tuning_images, test_images):
    model, images = assets.load_model("float32"), test_images[: args.recheck_images]
    return compare_recheck(model, images, args.out / "recheck.json")


def run_small_model(args, training_images, tuning_images, test_images):
    model = interp.HookedVLM.from_pretrained(
        SMALL_MODEL, dtype="float32", processor_kwargs={"do_image_splitting": False}
    )
    images = test_images[: args.small_model_images]
    return compare_recheck(model, images, args.out / "recheck_256m.json")


SECTIONS = {"benchmark": run_benchmark, "recheck": run_recheck, "small-model": run_small_model}
IMAGE_COUNTS = {
    "training": 10,
    "tuning": 20,
    "benchmark": 32,
    "pope": 0,
    "timing": 4,
    "recheck": 128,
    "small-model": 64,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a COCO directory")
    parser.add_argument("--truth", help="a JSON map of image id to classes")
    parser.add_argument("--parts", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--out", type=Path, default=get_cache_directory() / "results")
    for name, count in IMAGE_COUNTS.items():
        parser.add_argument(f"--{name}-images", type=int, default=count, metavar="N")
    args = parser.parse_args()
    groups = interp.load_coco(args.data, truth=args.truth).split(300, 100)
    for section in args.parts:
        for title, table in SECTIONS[section](args, *groups):
            print(f"\n## {title}\n\n{tables.format_markdown(pd.DataFrame(table))}", flush=True)


if __name__ == "__main__":
    main()
