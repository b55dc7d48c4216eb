"""Time a layer-by-role patching grid on SmolVLM-256M, against one forward pass per cell."""

from functools import partial

import models
import torch
from floor import time_call

import interp
from interp.demo import assets

model = models.load_smolvlm(None)
images, question, answers = assets.photos()[:2], "Is there a cat in the image?", (" Yes", " No")
yes_id, no_id = map(model.to_single_token, answers)


def patch_batched():
    source, target = (model.prepare(image, question) for image in images)
    return interp.patch_activations(model, source, target, answers).table


@torch.no_grad()
def patch_each_cell(grid):
    source, target = (model.prepare(image, question) for image in images)
    model.backbone.encode(target.images)
    _, cache = model.run_with_cache(source, names_filter=lambda name: "resid_pre" in name)
    grid = grid.copy()
    for layer, role in grid.stack().index:

        def patch_role(resid, hook, role=role):
            resid[hook.at(role)] = cache[hook.name][hook.at(role)]

        logits = model.run_with_hooks(
            target, fwd_hooks=[(f"blocks.{layer}.hook_resid_pre", patch_role)]
        )
        grid.loc[layer, role] = float(logits[0, -1, yes_id] - logits[0, -1, no_id])
    return grid


batched_seconds, grid = time_call(patch_batched)
print(f"{grid.size} cells, batched: {batched_seconds:.1f} s")
seconds, reference_grid = time_call(partial(patch_each_cell, grid))
max_error = (reference_grid - grid).abs().to_numpy().max()
ratio = seconds / batched_seconds
print(f"One pass per cell: {seconds:.1f} s ({ratio:.1f}x), max error {max_error:.0e}")
