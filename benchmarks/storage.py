"""Time the on-disk caches: large annotations, a repeated sweep, and a large result cache."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import models
import torch
from floor import time_call

import interp
from interp.demo import assets
from interp.metrics.objects import CLASSES
from interp.runs.captions import CaptionStore
from interp.runs.records import serialize_generation
from interp.utils.storage import hash_values


def write_annotations(directory, image_count=40_504, object_count=291_875):
    """Write annotations of val2014's size, with polygons and five captions per image."""
    rng, names = random.Random(0), sorted(CLASSES)
    images = [
        {"id": index, "file_name": f"COCO_val2014_{index:012}.jpg"} for index in range(image_count)
    ]
    polygons = [[[round(rng.uniform(0, 640), 2) for _ in range(54)]] for _ in range(100)]
    objects = [
        {
            "segmentation": rng.choice(polygons),
            "area": 2765.15,
            "iscrowd": 0,
            "image_id": rng.randrange(image_count),
            "bbox": [199.84, 200.46, 77.71, 70.88],
            "category_id": rng.randrange(80),
            "id": index,
        }
        for index in range(object_count)
    ]
    captions = [
        {
            "image_id": index // 5,
            "id": index,
            "caption": f"A {rng.choice(names)} in a room with a window.",
        }
        for index in range(5 * image_count)
    ]
    categories = [{"id": index, "name": name} for index, name in enumerate(names)]
    (directory / "annotations").mkdir(parents=True)
    for kind, annotations in {"instances": objects, "captions": captions}.items():
        content = {"images": images, "annotations": annotations, "categories": categories}
        (directory / f"annotations/{kind}_val2014.json").write_text(json.dumps(content))


def time_subprocess(*arguments):
    return time_call(
        lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    )[0]


with tempfile.TemporaryDirectory() as directory_name:
    os.environ["INTERP_CACHE"], root = directory_name, Path(directory_name)
    write_annotations(root / "coco")
    megabytes = sum(file.stat().st_size for file in root.rglob("*.json")) / 1e6
    load_arguments = "-c", f"import interp; interp.load_coco({str(root / 'coco')!r})"
    print(f"{megabytes:.0f} MB of annotations: {time_subprocess(*load_arguments):.1f} s", end="")
    print(
        f", then {time_subprocess(*load_arguments):.2f} s, including interpreter start-up",
        flush=True,
    )

    model, images = models.load_smolvlm(None), assets.photos()
    ssl = interp.SSL(*torch.randn(2, model.cfg.d_model), layer=0, gamma=0.2)

    def run_sweep():
        return interp.sweep_layers(
            model, images, ssl, [8, 16, 24], max_new_tokens=128, progress=False
        )

    first_seconds, result = time_call(run_sweep)
    cached_seconds, _ = time_call(run_sweep)
    print(f"A sweep of 20 captions: {first_seconds:.1f} s, then {cached_seconds:.2f} s", flush=True)

    store, record = CaptionStore(root), serialize_generation(result.generations["baseline"][0])
    for run_index in range(10):
        keys = (hash_values(run_index, index)[:32] for index in range(100_000))
        store.put_records(
            hash_values(run_index)[:32], {"model": "filler"}, dict.fromkeys(keys, record)
        )
    gigabytes = store.path.stat().st_size / 1e9
    print(f"With a million more records, {gigabytes:.1f} GB: {time_call(run_sweep)[0]:.2f} s")
    list_script = "from interp.cli.main import main; main(['cache', 'list'])"
    print(f"interp cache list: {time_subprocess('-c', list_script):.2f} s")
