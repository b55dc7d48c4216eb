"""Encode images, with the edits, hooks and captures of the vision tower and the projector."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from interp.backbones.base import Backbone
from interp.backbones.prompts import ProcessedImage
from interp.backbones.vision_modules import find_vision_modules
from interp.core.hook_sites import VISION_BLOCK_HOOKS, get_site_name, has_head_axis, is_decoder_site
from interp.forward.feature_cache import FeatureCache
from interp.forward.observer import SiteObserver
from interp.forward.plan import InterventionPlan
from interp.forward.transformers_block import register_input_hook, register_output_hook
from interp.forward.vision_block import attach_vision_sites
from interp.operators.cpu_vision import build_cpu_forwards


class ImageEncoder:
    """Computes each image's features under its own `condition`, unless `cache` has them."""

    def __init__(
        self,
        backbone: Backbone,
        plan: InterventionPlan,
        observer: SiteObserver,
        cache: FeatureCache | None = None,
    ) -> None:
        self._backbone, self._plan, self._observer = backbone, plan, observer
        self._cache = cache
        self._blocks = list(backbone.get_vision_blocks())

    @property
    def can_reuse_features(self) -> bool:
        """Whether no capture, and no hook outside the conditions, needs the encoder to run."""
        observer = self._observer
        return all(map(is_decoder_site, observer.model_hook_names | observer.capture_names))

    def encode(self, images: Iterable[ProcessedImage]) -> None:
        """Set the features of the images that have none."""
        if self._cache and self.can_reuse_features:
            self._cache.encode(images, self._run_encoder)
        else:
            self._run_encoder(images)

    def _run_encoder(self, images: Iterable[ProcessedImage]) -> None:
        self._backbone.encode(images, self._attach_sites)

    @contextmanager
    def _attach_sites(self, batch: list[ProcessedImage]) -> Iterator[None]:
        conditions = {image.condition for image in batch}
        names = self._observer.get_hook_names(conditions) | self._observer.capture_names
        names |= {item.site.name for condition in conditions for item in condition.site_edits}
        with ExitStack() as stack:
            for hook, register in (
                ("projector.in", register_input_hook),
                ("projector.out", register_output_hook),
            ):
                if get_site_name(hook) in names:
                    visit = partial(self._visit, batch, None, hook)
                    projector = self._backbone.hf_model.get_submodule(self._backbone.projector)
                    stack.enter_context(register(projector, visit))
            is_unedited = all(image.tower_cache is not None for image in batch)
            for layer, block in enumerate(self._blocks):
                hooks = {x for x in VISION_BLOCK_HOOKS if get_site_name(x, layer) in names}
                sublayer_hooks = hooks - {"vision.resid_post"}
                # Before the sites' torch hooks, which must not affect the choice of kernels.
                forwards: dict[nn.Module, Callable[..., Any]] = {}
                if self._backbone.device.type == "cpu" and not torch.is_grad_enabled():
                    forwards = build_cpu_forwards(block)
                if is_unedited and not sublayer_hooks:
                    forward = forwards.get(block, block.forward)
                    forwards[block] = partial(_run_cached, forward, layer, batch)
                is_unedited = is_unedited and not hooks
                stack.enter_context(_replace_forwards(forwards))
                visit = partial(self._visit, batch, layer)
                if "vision.resid_post" in hooks:
                    visit_output = partial(visit, "vision.resid_post")
                    stack.enter_context(register_output_hook(block, visit_output))
                if sublayer_hooks and (modules := find_vision_modules(block)):
                    for context in attach_vision_sites(modules, sublayer_hooks, visit, len(batch)):
                        stack.enter_context(context)
            yield

    def _visit(
        self, batch: list[ProcessedImage], layer: int | None, hook: str, activation: Tensor
    ) -> Tensor:
        """Edits and hooks see one image at a time. Copies that pad the batch are skipped."""
        name = get_site_name(hook, layer)
        parts = list(activation.to(self._backbone.device).chunk(len(batch)))
        for index, image in enumerate(dict.fromkeys(batch)):
            for item, group_index, rows in self._plan.get_edits(image.condition, name):
                if image.index in (item.selector.image_index or [image.index]):
                    tokens = parts[index].flatten(0, -2 - has_head_axis(name))
                    token_rows = torch.full((len(tokens),), rows[0], device=tokens.device)
                    edited = self._plan.groups[group_index].compute(tokens, token_rows)
                    parts[index] = edited.view(parts[index].shape)
            parts[index] = self._observer.observe(name, parts[index], [image.condition], None)
        return torch.cat(parts).to(activation.device)


def _run_cached(
    forward: Callable[..., Any], layer: int, batch: list[ProcessedImage], *args: Any, **kwargs: Any
) -> Any:
    """Run a block below the first edit once for all the conditions that show the same images."""
    entries: list[tuple[Any, tuple[str, int]]] = [(x.tower_cache, (x.digest, layer)) for x in batch]
    if all(key in cache for cache, key in entries):
        return torch.cat([cache[key] for cache, key in entries])
    outputs = forward(*args, **kwargs)
    if isinstance(outputs, Tensor):
        for (cache, key), part in zip(entries, outputs.chunk(len(batch)), strict=True):
            cache[key] = part.clone()
    return outputs


@contextmanager
def _replace_forwards(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """A module whose `forward` is already replaced, as by a device_map, is left as it is."""
    attributes = [vars(module) for module in forwards if "forward" not in vars(module)]
    try:
        for module, forward in forwards.items():
            vars(module).setdefault("forward", forward)
        yield
    finally:
        for module_attributes in attributes:
            module_attributes.pop("forward", None)
