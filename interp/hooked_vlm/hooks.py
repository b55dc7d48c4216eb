"""TransformerLens's hook API, with validation of hook names."""

import difflib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

from torch import Tensor, nn
from transformer_lens import HookedRootModule

from interp.backbones.base import Backbone
from interp.core.hook_sites import is_vision_sublayer_site
from interp.hooked_vlm.points import Block, HookPointGroup, Norm, VisionBlock, VLMHookPoint
from interp.hooked_vlm.verified_feature_cache import VerifiedFeatureCache
from interp.interventions.base import Interventions
from interp.interventions.condition import Condition

NameFilter = str | Callable[[str], bool]
HookList = Iterable[tuple[NameFilter, Callable[..., Tensor | None]]]
MODEL_LOCK = threading.RLock()
"""Held during a forward pass or an engine step. These attach torch hooks to the transformers model
and select its attention function, so calls from several threads are serialized."""


class HookRoot(HookedRootModule):
    """Owns a model's hook points. `hook_dict` lists them by name."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        self.feature_cache = VerifiedFeatureCache(backbone)
        self.vision_blocks = nn.ModuleList(map(VisionBlock, backbone.get_vision_blocks()))
        if backbone.projector:
            projector = backbone.hf_model.get_submodule(backbone.projector)
            self.projector = HookPointGroup(projector, "in", "out")
        self.hook_embed = VLMHookPoint()
        self.blocks: Any = nn.ModuleList(
            Block(block, backbone.block_paths[layer], layer in backbone.behavior.deepstack_layers)
            for layer, block in enumerate(backbone.decoder.layers)
        )
        self.ln_final = Norm(backbone.final_norm)
        self.setup()

    @contextmanager
    def hooks(
        self,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
    ) -> Iterator[Self]:
        """Attach hooks to every call within the context, including `generate`.

        Args:
            fwd_hooks: `(name, function)` pairs. A name may be a predicate on names, and a function
                takes `(activation, hook)`.
            bwd_hooks: The same, for gradients.
            reset_hooks_end: Remove the hooks when the context exits.
            clear_contexts: Also clear each hook point's `ctx` then.

        Yields:
            The model.

        Raises:
            ValueError: A name matches no hook point.
        """
        fwd_hooks, bwd_hooks = (
            [(self._resolve_filter(name), function) for name, function in hooks]
            for hooks in (fwd_hooks, bwd_hooks)
        )
        with super().hooks(fwd_hooks, bwd_hooks, reset_hooks_end, clear_contexts):
            yield self

    def add_hook(
        self,
        name: NameFilter,
        hook: Callable[..., Tensor | None],
        dir: Literal["fwd", "bwd"] = "fwd",
        is_permanent: bool = False,
        level: int | None = None,
        prepend: bool = False,
    ) -> None:
        """Attach a hook until `reset_hooks` is called.

        Args:
            name: A hook point's name, or a predicate on names.
            hook: A function that takes `(activation, hook)`.
            dir: Whether it receives activations or gradients.
            is_permanent: Keep it through `reset_hooks`, unless that has `including_permanent=True`.
            level: The nesting level of the `hooks` context that removes it.
            prepend: Run it before the hook point's other hooks.

        Raises:
            ValueError: `name` matches no hook point.
        """
        super().add_hook(self._resolve_filter(name), hook, dir, is_permanent, level, prepend)

    def hook_names(self, names: NameFilter | Iterable[str] | None = None) -> list[str]:
        """Resolve a filter to hook point names.

        Args:
            names: A name, a list of names, or a predicate on names. None selects all. A predicate
                selects the vision tower's attention and MLP points only if it tests for "vision",
                so that one written for the decoder does not also reach the tower.

        Returns:
            The matching names.

        Raises:
            ValueError: A name is unknown, or nothing matches.
        """
        if names is None:
            selected_names = list(self.hook_dict)
        elif callable(names):
            selected_names = [
                name
                for name in filter(names, self.hook_dict)
                if not (is_vision_sublayer_site(name) and names(name.replace("vision", "text")))
            ]
        else:
            selected_names = [names] if isinstance(names, str) else list(names)
        if not selected_names:
            raise ValueError("The filter matches no hook point. model.hook_names() lists them.")
        for name in selected_names:
            if name not in self.hook_dict:
                [closest_name] = difflib.get_close_matches(str(name), self.hook_dict, 1, cutoff=0)
                blocks = self.vision_blocks if str(name).startswith("vision") else self.blocks
                raise ValueError(
                    f"There is no hook point {name!r}. The nearest is {closest_name!r}; "
                    f"block indices range from 0 to {len(blocks) - 1}, and "
                    "model.hook_names() lists every point."
                )
        return selected_names

    def condition(self, interventions: Interventions) -> Condition:
        """Validate interventions against this model, and resolve them to its hook sites.

        Args:
            interventions: None, one intervention or several.

        Returns:
            The resolved condition.

        Raises:
            TypeError: An item is not an intervention.
            ValueError: A layer, hook name or width is invalid for this model.
        """
        return Condition(interventions, self.backbone, self.hook_names)

    def has_hooks(self) -> bool:
        """Return whether any hook point has a forward or backward hook.

        Returns:
            True if at least one hook is attached.
        """
        return any(point.fwd_hooks or point.bwd_hooks for point in self.hook_points())

    def _resolve_filter(self, name: NameFilter) -> NameFilter:
        """Validate `name`, and return a filter by which TransformerLens selects the same points."""
        names = set(self.hook_names(name))
        return names.__contains__ if callable(name) else name
