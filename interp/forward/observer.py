"""Call Python hooks at a site, and capture its activation."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp.core.hook_sites import is_decoder_site
from interp.forward.span import Span
from interp.interventions.base import Hook
from interp.interventions.condition import Condition


class HookView(NamedTuple):
    """What a hook can learn about the rows of the activation that it is given."""

    spans: Sequence[Span]
    key_count: int
    device: torch.device


class SiteObserver:
    """Runs `Hook` interventions, then the model's own hooks, and then captures the result.

    Args:
        points: The model's hook points by name. Those that have hooks now are the ones called.
        capture_names: The sites whose activations are appended to `captures`.
        transform_capture: Takes a site's name and its activation, and returns what is kept.
    """

    def __init__(
        self,
        points: Mapping[str, Any],
        capture_names: Collection[str] = (),
        transform_capture: Callable[[str, Tensor], Tensor] = lambda name, activation: activation,
    ) -> None:
        self._points = dict(points)
        self._transform_capture = transform_capture
        self.model_hook_names = {
            name for name, point in points.items() if point.fwd_hooks or point.bwd_hooks
        }
        self.gradient_names = {name for name, point in points.items() if point.bwd_hooks}
        """The sites that need a gradient, even if no weight does."""
        self.capture_names = set(capture_names)
        self.captures: dict[str, list[Tensor]] = defaultdict(list)

    def get_hook_names(self, conditions: Iterable[Condition]) -> set[str]:
        """Return the sites at which Python code runs under any of `conditions`."""
        return self.model_hook_names.union(*(condition.hooks for condition in conditions))

    def get_decoder_hook_names(self, conditions: Iterable[Condition]) -> list[str]:
        return list(filter(is_decoder_site, self.get_hook_names(conditions)))

    def pop_captures(self) -> dict[str, list[Tensor]]:
        """Return and forget what was captured: a tensor per call of `observe`."""
        captures, self.captures = self.captures, defaultdict(list)
        return dict(captures)

    def observe(
        self, name: str, activation: Tensor, conditions: Sequence[Condition], view: HookView | None
    ) -> Tensor:
        """Return the hooks' result for `activation`, whose rows run under `conditions`."""
        if name in self.gradient_names and torch.is_grad_enabled() and not activation.requires_grad:
            activation = activation.detach().requires_grad_()
        for hook, rows in _group_rows_by_hook(name, conditions):
            if len(rows) == len(conditions):
                activation = self._call_hook(name, hook, activation.clone(), view)
            else:
                assert view is not None
                row_view = view._replace(spans=[view.spans[row] for row in rows])
                index = torch.tensor(rows, device=activation.device)
                edited = self._call_hook(name, hook, activation[index], row_view)
                activation = activation.index_copy(0, index, edited)
        if name in self.model_hook_names:
            activation = self._call_hook(name, None, activation.clone(), view)
        if name in self.capture_names:
            self.captures[name].append(self._transform_capture(name, activation.detach()))
        return activation

    def _call_hook(
        self, name: str, hook: Hook | None, activation: Tensor, view: HookView | None
    ) -> Tensor:
        """Call `hook`, or else the hooks on the point. They may change `activation` in place."""
        point = self._points[name]
        point.view, point.observer = view, self
        try:
            result = point(activation) if hook is None else hook.function(activation, hook=point)
        finally:
            # A backward hook reads the view after the pass has ended.
            point.view, point.observer = view if point.bwd_hooks else None, None
        if result is not None and not (isinstance(result, Tensor) and _fits(result, activation)):
            raise TypeError(
                f"The hook at {name} must return None or a tensor of shape "
                f"{list(activation.shape)}, got {getattr(result, 'shape', type(result).__name__)}."
            )
        return activation if result is None else result.to(activation).expand_as(activation)


def _fits(result: Tensor, activation: Tensor) -> bool:
    sizes = zip(reversed(result.shape), reversed(activation.shape), strict=False)
    return result.ndim <= activation.ndim and all(size in (1, expected) for size, expected in sizes)


def _group_rows_by_hook(name: str, conditions: Sequence[Condition]) -> list[tuple[Hook, list[int]]]:
    """Return every row's first hook at the site, then every row's second, and so on."""
    rows_by_hook: dict[tuple[int, Hook], list[int]] = defaultdict(list)
    for row, condition in enumerate(conditions):
        for order, hook in enumerate(condition.hooks.get(name, ())):
            rows_by_hook[order, hook].append(row)
    ordered = sorted(rows_by_hook.items(), key=lambda pair: pair[0][0])
    return [(hook, rows) for (_, hook), rows in ordered]
