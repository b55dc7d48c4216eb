"""Faster forward functions for a vision encoder on the CPU, for use without gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import GELUTanh

from interp.operators import onednn
from interp.utils.devices import has_native_bfloat16
from interp.utils.user_code import has_torch_hooks, is_plain_linear

PATCH_COUNTS = range(256, 4097)
"""With fewer patches, a call per head costs more than it saves; with more, the scores are large."""


def build_cpu_forwards(block: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """Return a replacement `forward` for each module of a vision block that has a faster one."""
    is_native = next(block.parameters()).dtype == torch.bfloat16 and has_native_bfloat16()
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in block.modules():
        if is_native and is_plain_linear(module) and module.weight.is_contiguous():  # type: ignore[operator]
            forwards[module] = partial(_apply_linear, layer=module)
        elif type(module) is GELUTanh and not has_torch_hooks(block):  # A hook may keep the input.
            # In place: the page faults of a second buffer cost more than the function does.
            forwards[module] = partial(torch.ops.aten.gelu_, approximate="tanh")
    if is_native and not torch.cpu._is_amx_tile_supported():
        forwards[block] = AttentionByHead.wrap(block.forward)
    return forwards


def _apply_linear(inputs: Float[Tensor, "... d_in"], layer: Any) -> Float[Tensor, "... d_out"]:
    """Add the bias within the product, where `F.linear` first copies it into every row."""
    return onednn.multiply(inputs, layer.weight, layer.bias)


class AttentionByHead(TorchFunctionMode):
    """Computes unmasked self-attention one head at a time.

    Without AMX, torch's fused attention is no faster in bfloat16 than in float32. oneDNN's products
    are four times as fast, and one head's scores fit in the processor's cache.
    """

    @classmethod
    def wrap(cls, forward: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            with cls():
                return forward(*args, **kwargs)

        return wrapped

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and _is_unmasked(*args, **kwargs):
            return attend_by_head(*args, kwargs.get("scale"))  # type: ignore[call-arg]
        return func(*args, **kwargs)


def _is_unmasked(*tensors: Any, scale: float | None = None, **options: Any) -> bool:
    has_options = any(torch.is_tensor(option) or option for option in options.values())
    if has_options or len(tensors) != 3 or len({tensor.shape for tensor in tensors}) != 1:
        return False
    return tensors[0].ndim == 4 and tensors[0].shape[2] in PATCH_COUNTS


def attend_by_head(
    queries: Float[Tensor, "image head patch d_head"],
    keys: Float[Tensor, "image head patch d_head"],
    values: Float[Tensor, "image head patch d_head"],
    scale: float | None,
) -> Float[Tensor, "image head patch d_head"]:
    """Scores are rounded to the inputs' dtype, as in transformers' eager attention."""
    patch_count, d_head = queries.shape[2:]
    scale = d_head**-0.5 if scale is None else scale
    outputs, scores = queries.new_empty(queries.shape), queries.new_empty(patch_count, patch_count)
    heads = (tensor.contiguous().flatten(0, 1) for tensor in (queries, keys, values, outputs))
    for query, key, value, output in zip(*heads, strict=True):
        scores.addmm_(query, key.T, beta=0, alpha=scale)
        torch.mm(torch.softmax(scores, -1, out=scores), value, out=output)
    return outputs
