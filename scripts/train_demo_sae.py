"""Train one of the bundled SAEs on COCO images, then mine and save its two latents.

The SAE is trained on the first group of `coco.split(300, 100)`. The latents are mined on 50 of
those images and on the second group, and confirmed on the next 70 of the first group. Activations
are cached, so an interrupted run resumes.
"""

import argparse
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

import interp
from interp.demo import assets
from interp.latents.scores import encode_mentions
from interp.metrics.auroc import estimate_auroc, summarize_auroc
from interp.utils.storage import write_atomically

GENERAL_RECIPE = {"d_sae": 2048, "k": 32, "epochs": 16}
GENERAL_TRAINING_IMAGE_COUNT = 270
GROUNDING_RECIPE = {
    "d_sae": 1024,
    "k": 32,
    "epochs": 8,
    "learning_rate": 2e-3,
    "loss_direction_weight": 50,
}
MENTION_REPEAT_COUNT = 8
ROLES = ("image", "generated")
POSITIONS = ("predict", "hold")
LABELS = ("hallucinated", "faithful")
OPTIONS = {"max_new_tokens": 256}
MINING_SLICE, CONFIRMATION_SLICE = slice(50), slice(50, 120)
EVALUATION_IMAGE_COUNT = 10
PROBED_LAYERS = sorted({*range(0, 32, 4), assets.GROUNDING_LAYER})


def fit_general_sae(_model, store):
    captions = store[:GENERAL_TRAINING_IMAGE_COUNT]
    activations = torch.cat([caption.at(assets.LAYER, ROLES) for caption in captions])
    return interp.fit_sae(activations, assets.LAYER, hook_name="resid_post", **GENERAL_RECIPE)


def fit_grounding_sae(model, store):
    """Weight the loss by how the activations at object words change with the image.

    Object words are found in the text. Neither their labels nor the annotations are used.
    """
    layer, captions = assets.GROUNDING_LAYER, list(store)
    paired = captions[MINING_SLICE]
    images = [caption.image for caption in paired[1:] + paired[:1]]
    swapped = model.capture(
        [replace(caption, image=image) for caption, image in zip(paired, images, strict=True)],
        layer,
    )
    all_rows, paired_rows, swapped_rows = (
        interp.collect_mentions(model, generations, layer, position="hold").activations
        for generations in (captions, paired, swapped)
    )
    activations = [caption.at(layer, ROLES) for caption in captions]
    return interp.fit_sae(
        torch.cat(activations + [all_rows, swapped_rows] * MENTION_REPEAT_COUNT),
        layer,
        hook_name="resid_post",
        loss_directions=swapped_rows - paired_rows,
        **GROUNDING_RECIPE,
    )


# For each layer: the SAE's directory, the number of images to caption, and the training function.
SAE_SETTINGS = {
    assets.LAYER: (assets.SAE_FOLDER, 300, fit_general_sae),
    assets.GROUNDING_LAYER: (assets.GROUNDING_SAE_DIRECTORY, 120, fit_grounding_sae),
}


def mine_with_one_split(model, sae, store, position):
    """Return the two latents of the paper's procedure, which scripts/study.py uses."""
    mentions = interp.collect_mentions(model, store, store.layer, position=position)
    scores = interp.score_latents(sae, mentions)
    validation = interp.validate_latents(sae, mentions, scores)
    print(position, mentions, scores, validation, sep="\n")
    return [scores.hallucinated, scores.faithful]


def evaluate_latents(sae, mentions, latents):
    """Return the AUROC of a hallucinated and a faithful latent, of both, and of the position."""
    _, values = encode_mentions(sae, mentions, list(range(len(mentions))), latents)
    signed = values * [1, -1] / values.std(0)
    predictors = dict(zip(latents, signed.T, strict=True))
    predictors |= {"pair": signed.sum(1), "position": np.array(mentions.positions)}
    labels, image_ids = mentions.hallucinated.numpy(), mentions.image_ids.numpy()
    classes = pd.factorize(pd.Series(mentions.categories))[0]
    rows = [
        summarize_auroc(estimate_auroc(labels, scores, image_ids))
        | summarize_auroc(estimate_auroc(labels, scores, image_ids, classes), "within_class")
        for scores in predictors.values()
    ]
    return pd.DataFrame(rows, list(predictors))


def cross_validate_rankings(sae, mentions_by_position, effects):
    options_by_ranking = {"balanced frequency": {}, "frequency": {"balance": False}}
    if effects is not None:
        options_by_ranking["causal effect"] = {"effects": effects}
    tables = {
        ranking: interp.cross_validate_latents(sae, mentions_by_position, **options)
        for ranking, options in options_by_ranking.items()
    }
    return pd.concat(tables, names=["ranking", "position"])


def build_mining_record(table, sae_report):
    """Select the ranking and position with the highest AUROC of the two latents together."""
    table = table.drop("search", level="position")
    ranking, position = table["pair_auroc"].idxmax()
    row = table.loc[ranking, position]
    return {
        **{label: int(row[label]) for label in LABELS},
        "position": position,
        "ranking": ranking,
        "held_out_auroc": {int(row[label]): row[f"{label}_auroc"] for label in LABELS},
        "cross_validation": row.filter(regex="auroc|agreement").to_dict(),
        "held_out": sae_report,
    }


def collect_mining_mentions(model, sae, store, tuning_captions, position):
    """Return the mentions at the SAE's layer, and print the two methods for comparison."""
    training, tuning = (
        interp.capture_mentions(model, captions, PROBED_LAYERS, position=position)
        for captions in (store[MINING_SLICE], tuning_captions)
    )
    latents = mine_with_one_split(model, sae, store, position)
    print(evaluate_latents(sae, tuning[store.layer], latents).round(2))
    mentions = {x: interp.Mentions.concatenate([training[x], tuning[x]]) for x in PROBED_LAYERS}
    print(interp.probe_layers(mentions).round(2), flush=True)
    return mentions[store.layer]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a COCO directory")
    parser.add_argument("--truth", help="a JSON map of image id to classes")
    parser.add_argument("--layer", type=int, choices=SAE_SETTINGS, default=assets.LAYER)
    parser.add_argument("--keep", action="store_true", help="only measure the bundled SAE")
    parser.add_argument("--effects", action="store_true", help="also rank by causal effect")
    args = parser.parse_args()
    directory, image_count, fit_bundled_sae = SAE_SETTINGS[args.layer]
    images, tuning_images, _ = interp.load_coco(args.data, truth=args.truth).split(300, 100)
    model = assets.load_model("float32")
    store = interp.store_activations(model, images[:image_count], args.layer, **OPTIONS)
    if not args.keep:
        sae = fit_bundled_sae(model, store)
        sae.cfg.metadata.model_name = assets.MODEL
        sae.to(torch.float16).save_model(directory)
    sae = interp.load_sae(directory)  # Evaluate the saved float16 weights.
    tuning_captions = interp.store_activations(model, tuning_images, args.layer, **OPTIONS)
    report = interp.evaluate_sae(model, sae, tuning_captions[:EVALUATION_IMAGE_COUNT], ROLES)
    print(report.round(1), flush=True)

    mentions = {
        position: collect_mining_mentions(model, sae, store, tuning_captions, position)
        for position in POSITIONS
    }
    effects = interp.attribute_mentions(model, store[MINING_SLICE], sae) if args.effects else None
    table = cross_validate_rankings(sae, mentions, effects)
    print(table.round(2).to_string())
    record = build_mining_record(table, report.loc["all"].to_dict())
    if not args.keep:
        write_atomically(directory / "mining.json", f"{json.dumps(record, indent=2)}\n".encode())
    confirmation = interp.collect_mentions(
        model, store[CONFIRMATION_SLICE], args.layer, position=record["position"]
    )
    print(confirmation)
    print(evaluate_latents(sae, confirmation, [record[label] for label in LABELS]).round(2))


if __name__ == "__main__":
    main()
