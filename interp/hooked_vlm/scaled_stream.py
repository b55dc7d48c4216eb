"""Residual decompositions for a model whose blocks each scale the whole stream, as in Gemma 4."""

from collections.abc import Callable
from copy import copy
from functools import wraps
from typing import Any, Self

from transformer_lens import ActivationCache

from interp.core.hook_sites import EMBED, get_block_site_names


def _wrap_with_rescaling(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call_rescaled(self: Any, layer: int | None = None, *args: Any, **kwargs: Any) -> Any:
        return method(self._rescale_terms(layer), layer, *args, **kwargs)

    return call_rescaled


class ScaledStreamCache(ActivationCache):
    """Multiplies each term of a decomposition by the `layer_scalar` of every block it passes."""

    _term_scales: tuple[float, ...] = ()
    """In a rescaled copy, the factor on each block's terms."""

    decompose_resid = _wrap_with_rescaling(ActivationCache.decompose_resid)
    stack_head_results = _wrap_with_rescaling(ActivationCache.stack_head_results)
    stack_neuron_results = _wrap_with_rescaling(ActivationCache.stack_neuron_results)

    def _rescale_terms(self, layer: int | None) -> Self:
        """Return a cache in which the earlier blocks' outputs sum to the input of `layer`."""
        backbone = self.model.backbone
        if self._term_scales or not any(x.has_layer_scalar for x in backbone.block_paths):
            return self
        stop = self._decomposition_layer(layer)
        scales = tuple(backbone.compute_stream_scale(start, stop) for start in range(stop + 1))
        factors = {EMBED: scales[0]}
        for block, scale in enumerate(scales[:-1]):
            names = get_block_site_names(block)
            factors |= {names[x]: scale for x in ("resid_pre", "attn_out", "resid_mid", "mlp_out")}
            # The terms of heads and neurons are divided by these.
            factors |= {names[x]: 1 / scale for x in ("ln1_post.scale", "ln2_post.scale")}
            factors[names["resid_post"]] = scales[block + 1]
        rescaled = copy(self)
        rescaled._term_scales = scales
        rescaled.cache_dict = {
            name: value * factors[name] if name in factors else value
            for name, value in self.items()
        }
        return rescaled
