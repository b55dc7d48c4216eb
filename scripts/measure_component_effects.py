"""Measure `attribute_components` on SmolVLM-500M's hallucinations, with the demo's SAE.

The tokens are the first mention of each absent class in greedy captions of 50 training and 100
tuning images of `coco.split(300, 100)`, earliest first, since those cost least. Each result is
cached, so an interrupted run resumes.

- accuracy: the cost of the estimates, and their correlation with exact ablation over the top 50.
  It uses the training images, because `method="frozen_norms"` was selected on a tuning image.
- removal: whether the object is still mentioned when the text is continued from just before the
  token, with the five latents that most support it ablated, or five random ones that are active at
  the position that predicts it.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats

import interp
from interp.attribution.components import find_mention_starts
from interp.attribution.token_replay import TokenMetric, TokenReplay
from interp.demo import assets
from interp.utils.storage import get_cache_directory, hash_files, hash_values, write_atomically

METHODS = ("gradient", "frozen_norms")
TOP_COUNT, LATENT_COUNT, RANDOM_DRAW_COUNT, NEW_TOKEN_COUNT = 50, 5, 3, 6


def load_captions(model, images, path):
    """Return each image's token ids from `path`, which is written first if it does not exist."""
    if not path.exists():
        generations = model.generate(images, max_new_tokens=256)
        lines = [
            json.dumps({"image_id": x.image.image_id, "token_ids": x.token_ids})
            for x in generations
        ]
        write_atomically(path, "\n".join(lines).encode())
    records = map(json.loads, path.read_text().splitlines())
    return {record["image_id"]: record["token_ids"] for record in records}


def list_hallucinations(model, images, captions):
    """Return the token index, the class and the generation of each, by token index."""
    [template], hallucinations = model.generate(None, max_new_tokens=1), []
    for image in (x for x in images if x.image_id in captions):
        generation = replace(template, image=image, token_ids=captions[image.image_id])
        starts = find_mention_starts(model.vocabulary.decode_incrementally(generation.token_ids))
        first_indices = {mention.category: index for mention, index in reversed(starts)}
        hallucinations += [
            (index, category, generation)
            for category, index in first_indices.items()
            if category not in image.objects
        ]
    return sorted(hallucinations, key=lambda item: item[:2])


def measure_cpu_time(function):
    start = time.process_time()
    return function(), time.process_time() - start


def measure_accuracy(model, sae, token_index, category, generation):
    replay = TokenReplay.from_generation(model, generation)  # The timings exclude the encoder.
    prefix = replace(generation, token_ids=generation.token_ids[:token_index])
    with torch.no_grad():
        record = {"forward_seconds": measure_cpu_time(lambda: model(prefix))[1]}
    tables, edits = {}, {}
    for method in METHODS:
        options = {"components": ["head", "mlp", sae], "method": method, "verify_top": 0}
        effects, record[f"{method}_seconds"] = measure_cpu_time(
            lambda x=options: interp.attribute_components(model, generation, token_index, **x)
        )
        tables[method] = table = effects.table.head(TOP_COUNT)
        edits |= {get_key(row): effects.get_intervention(row) for row in table.itertuples()}
    replay = replay.truncate(len(generation.token_ids) - token_index)
    metric = TokenMetric(generation.token_ids[token_index])
    exact = dict(zip(edits, replay.compute_exact_effects(metric, [*edits.values()]), strict=True))
    for method, table in tables.items():
        record[method] = [
            [*get_key(row), row.estimated_effect, exact[get_key(row)]] for row in table.itertuples()
        ]
    return record


def get_key(row):
    return row.component, row.layer, row.index


def measure_removal(model, sae, token_index, category, generation):
    effects = interp.attribute_components(
        model, generation, token_index, components=sae, verify_top=0
    )
    latents = effects.table.query("component == 'latent'")
    prefix = generation.token_ids[:token_index]
    is_active = [effects.get_position_effects(x)["activation"].iloc[-1] > 0 for x in latents.index]
    random_state = np.random.default_rng([generation.image.image_id, token_index])
    selections = [
        latents.nsmallest(LATENT_COUNT, "estimated_effect"),
        *(
            latents[is_active].sample(LATENT_COUNT, random_state=random_state)
            for _ in range(RANDOM_DRAW_COUNT)
        ),
    ]
    conditions = [[], *map(effects.get_intervention, selections)]
    outputs = model.generate(
        [generation.image] * len(conditions),
        interventions=conditions,
        continuation=prefix,
        max_new_tokens=NEW_TOKEN_COUNT,
    )
    return {
        "is_mentioned": [
            category in {x.category for x in interp.find_mentions(output.text)}
            for output in outputs
        ],
        "texts": [output.text for output in outputs],
    }


def format_mean(values):
    """Return the mean with its 95% t interval."""
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return f"{np.mean(values):.2f} [{low:.2f}, {high:.2f}]"


def summarize_accuracy(records):
    columns = ["component", "layer", "index", "estimate", "exact"]
    for method in METHODS:
        tables = [pd.DataFrame(record[method], columns=columns) for record in records]
        costs = [x[f"{method}_seconds"] / x["forward_seconds"] for x in records]
        print(f"{method}\n  cost in forward passes: {format_mean(costs)}")
        for name, query, correlation in (
            ("Pearson", "layer >= 0", "pearson"),
            ("Spearman", "layer >= 0", "spearman"),
            ("Pearson, heads", "component == 'head'", "pearson"),
            ("Pearson, MLPs", "component == 'mlp'", "pearson"),
            ("Pearson, latents", "component == 'latent'", "pearson"),
            ("Pearson, from layer 4", "layer >= 4", "pearson"),
        ):
            rows = [table.query(query) for table in tables]
            values = [x["estimate"].corr(x["exact"], correlation) for x in rows]
            print(f"  {name}: {format_mean(values)}")


def summarize_removal(records):
    """Intervals are from a bootstrap over images."""
    records = [record for record in records if record["is_mentioned"][0]]
    is_removed = ~np.array([record["is_mentioned"] for record in records])
    rates = pd.DataFrame({"top": is_removed[:, 1], "random": is_removed[:, 2:].mean(1), "count": 1})
    totals = rates.groupby([record["image_id"] for record in records]).sum().to_numpy(float)
    draws = np.random.default_rng(0).integers(len(totals), size=(10_000, len(totals)))
    top, random, count = np.vstack([totals.sum(0), totals[draws].sum(1)]).T
    print(f"{len(records)} mentions in {len(totals)} images recur with no ablation.")
    with np.errstate(divide="ignore", invalid="ignore"):
        for name, values in {
            "top": top / count,
            "random": random / count,
            "ratio": top / random,
        }.items():
            low, high = np.nanquantile(values[1:], [0.025, 0.975], method="nearest")
            print(f"  {name}: {values[0]:.2f} [{low:.2f}, {high:.2f}]")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurement", choices=["accuracy", "removal"])
    parser.add_argument("data", help="a COCO directory with one split")
    parser.add_argument("captions", type=Path, help="a JSON Lines file; generated if missing")
    parser.add_argument("--truth", help="the ground truth, as for load_coco")
    parser.add_argument("--count", type=int, default=8, help="the number of tokens")
    args = parser.parse_args()

    training, tuning, _ = interp.load_coco(args.data, truth=args.truth).split(300, 100)
    model, sae = assets.load_model("float32"), interp.load_sae(assets.SAE_FOLDER)
    captions = load_captions(model, [*training[:50], *tuning], args.captions)
    images, measure, summarize = {
        "accuracy": (training, measure_accuracy, summarize_accuracy),
        "removal": ([*training, *tuning], measure_removal, summarize_removal),
    }[args.measurement]
    sae_digest = hash_files(sorted(assets.SAE_FOLDER.iterdir()))
    directory, records = get_cache_directory() / "component_effects" / args.measurement, []
    for token_index, category, generation in list_hallucinations(model, images, captions)[
        : args.count
    ]:
        image_id, token_ids = generation.image.image_id, generation.token_ids[: token_index + 1]
        path = directory / f"{hash_values(sae_digest, image_id, token_ids)[:16]}.json"
        if not path.exists():
            record = measure(model, sae, token_index, category, generation)
            write_atomically(path, json.dumps({"image_id": image_id, **record}).encode())
        records.append(json.loads(path.read_text()))
    print(f"{len(records)} tokens")
    summarize(records)


if __name__ == "__main__":
    main()
