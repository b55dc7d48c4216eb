"""Run a forward pass, and an optional backward pass, into a `VLMActivationCache`."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformer_lens.utilities import Slice, SliceInput

from interp.backbones.patch_boxes import compute_patch_boxes, count_tiles
from interp.backbones.prompts import Prompt
from interp.core.hook_sites import has_head_axis, is_attention_matrix, is_decoder_site
from interp.forward.observer import SiteObserver
from interp.hooked_vlm.cache import VLMActivationCache
from interp.hooked_vlm.forward_pass import ForwardPass, OutputSelection
from interp.hooked_vlm.gradients import GradientObserver, compute_next_token_loss
from interp.hooked_vlm.hooks import MODEL_LOCK
from interp.interventions.condition import Condition
from interp.utils.memory import validate_memory_capacity

Metric = Callable[[Tensor], Tensor]


def run_cached_pass(
    model: Any,
    sequences: Sequence[Prompt],
    conditions: Sequence[Condition],
    names: Collection[str],
    selection: OutputSelection,
    *,
    edited_names: Collection[str],
    device: str | torch.device | None,
    pos_slice: Slice | SliceInput,
    metric: Metric | None,
) -> tuple[Tensor, VLMActivationCache]:
    """Return the output and the cache. With `metric`, the cache also has its gradients."""
    length, positions = max(map(len, sequences)), None
    images = [image for x in sequences for image in x.images if image.features is None]
    has_vision_sites = any(name.startswith("vision_blocks.") for name in names)
    patch_boxes = {
        x: compute_patch_boxes(model.hf_model, x) for x in set(images) if has_vision_sites
    }
    _validate_matrix_memory(
        model,
        names,
        decoder_area=len(sequences) * length**2 if pos_slice is None else 0,
        vision_area=sum(len(patch_boxes.get(x, ())) ** 2 // count_tiles(x) for x in images),
    )
    if pos_slice is not None:
        positions = Slice.unwrap(pos_slice).apply(torch.arange(length)).view(-1).tolist()
    transform = partial(_align_capture, length, positions, device)
    with MODEL_LOCK, torch.set_grad_enabled(metric is not None or torch.is_grad_enabled()):
        observer_class = SiteObserver if metric is None else GradientObserver
        observer = observer_class(model.hook_dict, names, transform)
        output = ForwardPass(model, sequences, conditions, observer).compute_output(selection)
        captures = observer.pop_captures()
        if metric is not None and isinstance(observer, GradientObserver) and captures:
            gradients = observer.pop_gradients(_validate_metric_value(metric(output)))
            captures |= {f"{name}_grad": values for name, values in gradients.items()}
            output = output.detach()
    activations = {name: _concatenate_captures(name, x) for name, x in captures.items()}
    cache = VLMActivationCache(activations, model, sequences, edited_names, positions)
    if patch_boxes and all(patch_boxes.values()):
        cache.vision_boxes = [box for image in images for box in patch_boxes[image]]
    return output, cache


def resolve_metric(
    incl_bwd: bool, metric: Metric | None, sequences: Sequence[Prompt], selection: OutputSelection
) -> Metric | None:
    """Return the function whose gradient is cached, or None for no backward pass."""
    if not incl_bwd:
        if metric is not None:
            raise ValueError("metric is used only by the backward pass. Pass incl_bwd=True.")
        return None
    if metric is None and selection != OutputSelection():
        raise ValueError(
            f"The default metric is the next-token loss, which needs all logits; got {selection}. "
            "Pass metric=, as in lambda output: output[:, -1, 0].sum()."
        )
    return metric or partial(compute_next_token_loss, sequences)


def _validate_matrix_memory(
    model: Any, names: Collection[str], decoder_area: int, vision_area: int
) -> None:
    """Raise if the attention matrices, which have these areas per head, exceed free memory."""
    value_count = sum(
        model.backbone.hook_sites[name].shape[0]
        * (decoder_area if is_decoder_site(name) else vision_area)
        for name in filter(is_attention_matrix, names)
    )
    validate_memory_capacity(
        value_count * model.cfg.dtype.itemsize,
        model.cfg.device,
        "The selected attention scores and patterns",
        'Select fewer hook points, as with names_filter=lambda name: "resid" in name.',
    )


def _validate_metric_value(value: object) -> Tensor:
    if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
        raise ValueError(
            "metric must return one number as a tensor that is computed from its argument, got "
            f"{getattr(value, 'shape', type(value).__name__)}. Sum it over the batch."
        )
    return value.sum()


def _align_capture(
    length: int,
    positions: Sequence[int] | None,
    device: str | torch.device | None,
    name: str,
    activation: Tensor,
) -> Tensor:
    """Pad a captured activation to `length` on the left, select `positions`, and move it."""
    if is_decoder_site(name):
        axis = 1 + is_attention_matrix(name)
        if padding_length := length - activation.shape[axis]:
            padding = [0, 0] * (activation.ndim - 1 - axis) + [padding_length, 0]
            padding[0] += padding_length * is_attention_matrix(name)
            activation = F.pad(
                activation, padding, value=-torch.inf if name.endswith("scores") else 0
            )
        if positions is not None:
            activation = activation.index_select(
                axis, torch.tensor(positions, device=activation.device)
            )
    return activation.to(device)


def _concatenate_captures(name: str, captures: Sequence[Tensor]) -> Tensor:
    """Concatenate one site's captures: on the token axis if their image sizes differ."""
    if len({capture.shape[1:] for capture in captures}) == 1:
        return captures[0] if len(captures) == 1 else torch.cat(list(captures))
    if is_attention_matrix(name):
        raise ValueError(
            f"The images have different patch counts, so {name} has no common shape. Cache it for "
            "one image at a time, or resize the images to one size."
        )
    return torch.cat([x.flatten(0, -2 - has_head_axis(name)) for x in captures])[None]
