"""Measure the peak memory of a layer sweep over 50 and 500 images, on the CPU.

SmolVLM-256M gets 128-pixel images and generates 8 tokens, so that the run takes minutes.
"""

import resource
import tempfile

import models
import torch
from images import copy_images

import interp
from interp.demo import assets

model = models.load_smolvlm(None, models.SMALL_IMAGES)
ssl = interp.SSL(*torch.randn(2, model.cfg.d_model), layer=0, gamma=0.2)
with tempfile.TemporaryDirectory() as directory:
    images = copy_images(assets.photos(), 500, directory)
    for image_count in (50, 500):
        interp.sweep_layers(
            model, images[:image_count], ssl, [10, 20, 28], max_new_tokens=8, store=False
        )
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # KiB on Linux.
        print(f"{image_count} images: {peak_bytes / 1e9:.2f} GB", flush=True)
