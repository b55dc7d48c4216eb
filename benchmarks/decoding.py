"""Time each decoding method against greedy, and SSL against no steering.

EOS tokens are disabled, so that every method generates the same number of tokens.
"""

import argparse
import tempfile

import models
import torch
from floor import time_call
from images import copy_images

import interp
from interp.demo import assets

has_gpu = torch.cuda.is_available()
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--processor", default="llava-hf/llava-1.5-7b-hf", help="for LLaVA's shape")
parser.add_argument("--images", type=int, default=64 if has_gpu else 6)
parser.add_argument("--tokens", type=int, default=110)
args = parser.parse_args()

model = (
    models.build_random_llava("llava-1.5", args.processor, None)
    if has_gpu
    else models.load_smolvlm(None)
)
model.vocabulary.eos_token_ids = frozenset()
ssl = interp.SSL(*torch.randn(2, model.cfg.d_model), layer=model.cfg.n_layers - 2, gamma=0.2)
methods = [
    interp.DoLa(),
    interp.VCD(),
    interp.CODE(description_tokens=args.tokens),
    interp.Beam(),
    interp.OPERA(),
]


def time_generation(images, **options):
    options = {"max_new_tokens": args.tokens, "progress": False, **options}
    return time_call(lambda: model.generate(images, **options))[0]


with tempfile.TemporaryDirectory() as directory:
    images = copy_images(assets.photos(), args.images, directory)
    time_generation(images[:2], interventions=ssl, max_new_tokens=4)  # Warm-up.
    timings = [
        (time_generation(images), time_generation(images, interventions=ssl)) for _ in range(3)
    ]
    greedy_seconds, steered_seconds = map(min, zip(*timings, strict=True))
    overhead = steered_seconds / greedy_seconds - 1
    print(
        f"Greedy: {greedy_seconds:.2f} s. With SSL: {overhead:+.1%}, each the best of 3", flush=True
    )
    for method in methods:
        ratio = time_generation(images, decoding=method) / greedy_seconds
        print(f"{type(method).__name__}: {ratio:.2f} times greedy's", flush=True)
