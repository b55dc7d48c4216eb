"""The label table of docs/labels.md: SmolVLM-500M names latents of the bundled SAE.

The images are the first 60 tuning images of `coco.split(300, 100)`, each with the first 96 tokens
of its greedy caption. The latents are selected by their activations alone.
"""

import argparse

import interp
from interp.demo import assets

IMAGE_COUNT, TOKEN_COUNT, LATENTS_PER_KIND = 60, 96, 6


def select_latents(index, rank_offset=0):
    """Return the latents with the highest 8th example on patches, and then those on tokens."""
    selected = []
    for kind, get_examples in (("image", index.patches), ("generated", index.tokens)):
        rates = index.table[f"{kind}_rate"]
        is_sparse = (rates > 0) & (rates < 2)
        values = {
            latent: get_examples(latent)["value"][7:8].sum() for latent in rates.index[is_sparse]
        }
        ranked = [x for x in sorted(values, key=values.get, reverse=True) if x not in selected]
        selected += ranked[rank_offset:][:LATENTS_PER_KIND]
    return selected


def print_labels(model, index, generations, annotations):
    table = interp.label_latents(
        model,
        index,
        select_latents(index),
        images=generations,
        annotations=annotations,
        example_count=6,
    )
    print(table.drop(columns=["source", "labeller"]).round(2).to_string(index=False))
    print(table[["detection_auroc", "control_auroc"]].agg(["mean", "sem"]).round(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a COCO directory")
    parser.add_argument("annotations", help="its instances file")
    arguments = parser.parse_args()
    images = interp.load_coco(arguments.data).split(300, 100)[1][:IMAGE_COUNT]
    model, sae = assets.load_model("float32"), interp.load_sae(assets.SAE_FOLDER)
    generations = model.generate(images, max_new_tokens=TOKEN_COUNT, record=assets.LAYER)
    index = interp.index_latents(model, sae, generations)
    print_labels(model, index, generations, arguments.annotations)


if __name__ == "__main__":
    main()
