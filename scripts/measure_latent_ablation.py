"""Measure how ablating the grounding SAE's mined latents changes a hallucinated word's probability.

Each caption of the tuning images contributes its first hallucinated single-token mention. A latent
is ablated at every earlier position except the system's. The control is a random other latent that
is active at the position that predicts the word.
"""

import argparse
import random
from dataclasses import replace
from itertools import islice

import pandas as pd
from scipy import stats

import interp
from interp.demo import assets

RANDOM_LATENT_COUNT = 3


def iter_logprob_changes(model, sae, captions):
    """Yield the change under each ablation, for each caption with a hallucinated mention."""
    record, rng = assets.mining_record(assets.GROUNDING_SAE_DIRECTORY), random.Random(0)
    mined_latents = [record["hallucinated"], record["faithful"]]
    for caption in captions:
        mentions = interp.collect_mentions(model, [caption], assets.GROUNDING_LAYER)
        if not mentions.hallucinated.any():
            continue
        index = mentions.hallucinated.tolist().index(True)
        active_latents = sae.encode(mentions.activations[index]).nonzero()[:, 0].tolist()
        controls = rng.sample(sorted({*active_latents} - {*mined_latents}), RANDOM_LATENT_COUNT)
        conditions = [[], *([interp.Ablate(sae, latent)] for latent in mined_latents + controls)]
        prefix = replace(caption, token_ids=caption.token_ids[: mentions.positions[index] + 1])
        baseline, *outputs = model.score_continuations(
            [prefix] * len(conditions), interventions=conditions, progress=False
        )
        hallucinated, faithful, *others = (x.logprobs[-1] - baseline.logprobs[-1] for x in outputs)
        yield {
            "hallucinated": hallucinated,
            "faithful": faithful,
            "random": sum(others) / len(others),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a COCO directory")
    parser.add_argument("--truth", help="a JSON map of image id to classes")
    parser.add_argument("--mentions", type=int, default=24, help="the number of mentions")
    args = parser.parse_args()
    _, tuning_images, _ = interp.load_coco(args.data, truth=args.truth).split(300, 100)
    model, sae = assets.load_model("float32"), interp.load_sae(assets.GROUNDING_SAE_DIRECTORY)
    captions = interp.store_activations(
        model, tuning_images, assets.GROUNDING_LAYER, max_new_tokens=256
    )
    changes = pd.DataFrame(islice(iter_logprob_changes(model, sae, captions), args.mentions))
    changes["hallucinated - random"] = changes["hallucinated"] - changes["random"]
    low, high = stats.ttest_1samp(changes, 0).confidence_interval()
    summary = {"mean": changes.mean(), "low": low, "high": high, "lowered": (changes < 0).sum()}
    print(f"Change in log-probability of {len(changes)} mentions:")
    print(pd.DataFrame(summary).round(3))


if __name__ == "__main__":
    main()
