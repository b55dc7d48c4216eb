"""Measure VTI's directions on demonstration images.

The vision directions are mean differences. The authors add a principal component, but their code
computes it over arbitrary runs of layers and patches, so it is omitted.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.backbones.prompts import ProcessedImage, Prompt
from interp.core.hook_sites import EMBED, get_site_name
from interp.core.tokens import CAPTION_PROMPT
from interp.data.images import ImageInput
from interp.forward.observer import SiteObserver
from interp.forward.plan import InterventionPlan
from interp.forward.vision import ImageEncoder
from interp.hooked_vlm.forward_inputs import Input
from interp.hooked_vlm.hooks import MODEL_LOCK
from interp.hooked_vlm.model import HookedVLM
from interp.mitigations.vti import VTI
from interp.utils.storage import hash_values
from interp.utils.validation import ensure_iterable, validate_integer

MASKED_FRACTION = 0.99
MASK_BATCH_SIZE = 8


@torch.no_grad()
def fit_vti(
    model: HookedVLM,
    images: Sequence[ImageInput],
    faithful: Sequence[str],
    hallucinated: Sequence[str],
    prompt: str = CAPTION_PROMPT,
    *,
    mask_count: int = 50,
    seed: int = 0,
) -> VTI:
    """Measure VTI's directions. The authors use 70 images, none of which is evaluated.

    Args:
        model: The model.
        images: The demonstration images.
        faithful: A correct answer to `prompt` for each image.
        hallucinated: A version of each answer that mentions absent objects.
        prompt: The question that precedes the answers.
        mask_count: The number of masked copies of each image that the vision tower encodes. With 0,
            only the decoder is edited.
        seed: The seed of the masks.

    Returns:
        The intervention, at the authors' strength.

    Raises:
        ValueError: The lists are empty or differ in length, an answer is blank, or `mask_count` is
            positive and the model has no vision tower with a fixed grid of patches.
    """
    mask_count, seed = validate_integer("mask_count", mask_count), validate_integer("seed", seed)
    if not len(images) == len(faithful) == len(hallucinated) > 0:
        raise ValueError(
            f"Got {len(images)} images, {len(faithful)} faithful and {len(hallucinated)} "
            "hallucinated answers. Pass one answer of each kind per image."
        )
    if not all(isinstance(x, str) and x.strip() for x in (*faithful, *hallucinated)):
        raise ValueError("faithful and hallucinated must hold texts that are not blank.")
    text_differences, vision_sum = [], None
    for image, *answers in zip(images, faithful, hallucinated, strict=True):
        prepared = model.prepare(image, prompt)
        if mask_count:
            shift = _compute_vision_shift(model, prepared, mask_count, seed)
            if vision_sum is not None and vision_sum.shape != shift.shape:
                raise _build_grid_error(model)
            vision_sum = shift if vision_sum is None else vision_sum + shift
        text_differences.append(_compute_text_difference(model, prepared, answers))
    differences = torch.stack(text_differences)
    component = _compute_principal_component(differences.flatten(1)).view(differences.shape[1:])
    text_directions = (differences.mean(0) + component)[1:]
    return VTI(text_directions, None if vision_sum is None else vision_sum / len(images))


def _compute_text_difference(
    model: HookedVLM, prompt: Prompt, answers: Sequence[str]
) -> Float[Tensor, "state d_model"]:
    """Return the difference in transformers' `hidden_states`, at the answers' last tokens."""
    names = [EMBED, *(get_site_name("resid_post", layer) for layer in range(model.cfg.n_layers))]
    prompts: list[Input] = [
        prompt.append_tokens(model.tokenizer.encode(answer, add_special_tokens=False))
        for answer in answers
    ]
    _, cache = model.run_with_cache(prompts, names_filter=names, pos_slice=-1)
    states = [cache[name][:, -1] for name in names]
    states[-1] = model.backbone.final_norm(states[-1])
    return torch.stack([state[0].float().cpu() - state[1].float().cpu() for state in states])


def _compute_principal_component(samples: Float[Tensor, "sample width"]) -> Float[Tensor, "width"]:
    """Its sign makes the largest projection positive. It is zero if the samples are all equal."""
    centered = samples - samples.mean(0)
    weights = torch.linalg.eigh(centered @ centered.T).eigenvectors[:, -1]
    return F.normalize(weights @ centered * weights[weights.abs().argmax()].sign(), dim=0)


def _compute_vision_shift(
    model: HookedVLM, prompt: Prompt, mask_count: int, seed: int
) -> Float[Tensor, "layer patch width"]:
    """Return the mean output of each vision block for masked copies, minus that for the images."""
    images = [(image.source or image).copy_for(model.condition(None)) for image in prompt.images]
    pixel_shapes = [image.inputs["pixel_values"].shape for image in images]
    if not (images and model.backbone.get_vision_blocks()) or any(
        len(shape) < 4 or shape[-3] != 3 for shape in pixel_shapes
    ):
        raise _build_grid_error(model)
    patch_size, *_ = ensure_iterable(model.hf_model.config.vision_config.patch_size)
    masked_sum = sum(
        _sum_block_outputs(model, [_mask_patches(x, patch_size, seed, index) for index in indices])
        for x in images
        for indices in batched(range(mask_count), MASK_BATCH_SIZE)
    )
    return (masked_sum / mask_count - _sum_block_outputs(model, images)) / len(images)


def _sum_block_outputs(
    model: HookedVLM, images: Sequence[ProcessedImage]
) -> Float[Tensor, "layer patch width"]:
    """Return the sum over `images` of each block's mean output over an image's tiles."""
    backbone = model.backbone
    names = [get_site_name("vision.resid_post", x) for x in range(backbone.last_vision_layer + 1)]
    observer = SiteObserver({}, names, lambda _, tiles: tiles.float().mean(0))
    plan = InterventionPlan([image.condition for image in images], backbone.device)
    with MODEL_LOCK:
        ImageEncoder(backbone, plan, observer).encode(images)
    return torch.stack([torch.stack(observer.captures[name]).sum(0) for name in names]).cpu()


def _mask_patches(image: ProcessedImage, patch_size: int, seed: int, index: int) -> ProcessedImage:
    """Return a copy in which random patches have their tile's mean color."""
    pixels = image.inputs["pixel_values"]
    grid_shape = pixels.shape[-2] // patch_size, pixels.shape[-1] // patch_size
    generator = torch.Generator().manual_seed(int(hash_values(image.digest, seed, index)[:15], 16))
    ranks = torch.randperm(grid_shape[0] * grid_shape[1], generator=generator)
    is_masked = (ranks < int(MASKED_FRACTION * len(ranks))).view(grid_shape)
    is_masked = is_masked.repeat_interleave(patch_size, 0).repeat_interleave(patch_size, 1)
    is_masked = F.pad(
        is_masked, (0, pixels.shape[-1] % patch_size, 0, pixels.shape[-2] % patch_size)
    )
    masked = torch.where(is_masked, pixels.mean((-2, -1), keepdim=True), pixels)
    return replace(image, inputs={**image.inputs, "pixel_values": masked})


def _build_grid_error(model: HookedVLM) -> ValueError:
    return ValueError(
        f"VTI's vision directions need an image with a fixed grid of patches, which "
        f"{model.cfg.family} does not give for these inputs. Pass mask_count=0."
    )
