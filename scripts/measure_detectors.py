"""The detector table of docs/detection.md, on SmolVLM-500M.

The probe is fitted on the first 50 training images of `coco.split(300, 100)`, and every detector is
scored on the 100 tuning images. The features are saved, so a second run needs no model.
"""

import argparse

import interp
from interp.demo import assets
from interp.utils.storage import get_cache_directory

TRAINING_IMAGE_COUNT = 50


def load_features(name, images):
    path = get_cache_directory() / f"detector_features_{name}.safetensors"
    if not path.exists():
        model = assets.load_model("float32")
        generations = model.generate(images, max_new_tokens=256)
        interp.collect_mention_features(model, generations).save(path)
    return interp.load_mention_features(path)


def print_tables(training_features, tuning_features):
    probe = interp.fit_probe(training_features)
    scores = tuning_features.table.assign(probe=probe.predict(tuning_features))
    for title, rows in (("All mentions", scores), ("First mentions", scores[scores.is_first])):
        table = interp.evaluate_detectors(rows)
        print(title, table.attrs, table.round(3).to_string(), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a COCO directory")
    parser.add_argument("--truth", help="a JSON map of image id to classes")
    args = parser.parse_args()
    training_images, tuning_images, _ = interp.load_coco(args.data, truth=args.truth).split(
        300, 100
    )
    print_tables(
        load_features("training", training_images[:TRAINING_IMAGE_COUNT]),
        load_features("tuning", tuning_images),
    )


if __name__ == "__main__":
    main()
