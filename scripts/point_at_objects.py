"""Pointing game: measure how often each attribution method's peak is on the named object.

The model writes a short caption for each of the 100 tuning images of `coco.split(300, 100)`. The
first token of the first object with a bounding box is attributed. A hit is a peak patch whose
center is inside any box of that class. Results are cached per image, so an interrupted run resumes.
"""

import argparse
import json
from pathlib import Path

import pandas as pd
from pycocotools.coco import COCO

import interp
from interp.attribution.methods import METHODS
from interp.data.images import load_image
from interp.latents.words import find_mention_tokens
from interp.utils.storage import get_cache_directory, hash_values, write_atomically

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a COCO directory with one split")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
parser.add_argument("--steps", type=int, default=17, help="steps of integrated gradients")
args = parser.parse_args()

images = interp.load_coco(args.data).split(300, 100)[1]
annotations = COCO(next(Path(args.data).glob("annotations/instances_*.json")))
model = interp.HookedVLM.from_pretrained(args.model, processor_kwargs={"do_image_splitting": False})
output_directory = (
    get_cache_directory() / "pointing" / hash_values(args.model, args.methods, args.steps)[:16]
)


def compute_hits(generation):
    boxes_by_class = {}
    for annotation in annotations.imgToAnns[generation.image.image_id]:
        class_name = annotations.cats[annotation["category_id"]]["name"]
        boxes_by_class.setdefault(class_name, []).append(annotation["bbox"])
    mentions = find_mention_tokens(model.vocabulary.decode_incrementally(generation.token_ids))
    category, token = next(
        (
            (mention.category, tokens[0])
            for mention, tokens in mentions
            if mention.category in boxes_by_class
        ),
        (None, None),
    )
    if category is None:
        return {}

    def is_hit(box):
        x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
        return any(
            left <= x <= left + width and top <= y <= top + height
            for left, top, width, height in boxes_by_class[category]
        )

    attribution = interp.attribute(model, generation, args.methods, tokens=token, steps=args.steps)
    patch_hits = [is_hit(box) for box in attribution.sequence.boxes if box]
    return {
        **{method: is_hit(attribution.peak(token, method)) for method in args.methods},
        "centre": is_hit((0, 0, *load_image(generation.image).size)),
        "chance": sum(patch_hits) / len(patch_hits),
    }


pending_images = [
    image for image in images if not (output_directory / f"{image.image_id}.json").exists()
]
for _, generation in model.stream(
    model.requests(pending_images), interp.Options(max_new_tokens=48, batch_size=20)
):
    write_atomically(
        output_directory / f"{generation.image.image_id}.json",
        json.dumps(compute_hits(generation)).encode(),
    )
records = [
    json.loads((output_directory / f"{image.image_id}.json").read_text()) for image in images
]
table = pd.DataFrame(filter(None, records)).astype(float)
off_center = table[table["centre"] == 0]
print(f"{len(table)} captions name an object with a box; {len(off_center)} are off centre.")
print(
    (
        100
        * pd.DataFrame(
            {"hits": table.mean(), "error": table.sem(), "off centre": off_center.mean()}
        )
    ).round(1)
)
