"""Record what transformers' own forward pass gives to each decoder block."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from interp.backbones.base import Backbone
from interp.utils.attributes import override_attribute

Call = dict[str, Any]
"""A module's arguments by name. The first is also under "inputs"."""
_IMPLEMENTATION_NAME = "interp_tracing"


@contextmanager
def record_calls(modules: Iterable[nn.Module]) -> Iterator[list[Call]]:
    """Yield a list that receives the arguments of each call of `modules`, in order."""
    calls: list[Call] = []

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = list(inspect.signature(type(module).forward).parameters)[1:]
        call = {**dict(zip(names, args, strict=False)), **kwargs}
        calls.append({**call, "inputs": call.get(names[0])})

    with ExitStack() as stack:
        for module in modules:
            handle = module.register_forward_pre_hook(record, prepend=True, with_kwargs=True)
            stack.enter_context(handle)
        yield calls


@contextmanager
def skip_modules(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Make each module return its first argument, so that a pass costs next to nothing."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(override_attribute(module, "forward", _return_first_argument))
        yield


@contextmanager
def prepare_reference_pass(backbone: Backbone) -> Iterator[list[float | None]]:
    """Set the transformers model up for tracing, and restore its state on exit.

    It builds explicit masks, and its language model head returns `build_probe_logits`.

    Yields:
        A list that receives the soft cap of each call of the attention function.
    """
    softcaps: list[float | None] = []
    # transformers' SDPA function ignores a soft cap, and the logits must equal the plain model's.
    applies_softcap = backbone.config._attn_implementation != "sdpa"
    AttentionInterface.register(_IMPLEMENTATION_NAME, partial(_attend, softcaps, applies_softcap))
    AttentionMaskInterface.register(_IMPLEMENTATION_NAME, eager_mask)
    hf_model = backbone.hf_model
    overrides = [
        (backbone.config, "_attn_implementation", _IMPLEMENTATION_NAME),
        (hf_model.get_output_embeddings(), "forward", partial(build_probe_logits, backbone)),
        *((x, "rope_deltas", None) for x in hf_model.modules() if "rope_deltas" in vars(x)),
    ]
    with ExitStack() as stack:
        for override in overrides:
            stack.enter_context(override_attribute(*override))
        yield softcaps


def build_probe_logits(
    backbone: Backbone, normed: Float[Tensor, "row pos d_model"]
) -> Float[Tensor, "row 1 vocab"]:
    """Return logits large enough to show any cap or scale that the model then applies."""
    logits = torch.linspace(-100, 100, backbone.config.vocab_size, device=normed.device)
    return logits.to(normed.dtype).repeat(len(normed), 1, 1)


def _return_first_argument(*args: Any, **kwargs: Any) -> Any:
    return (*args, *kwargs.values())[0]


def _attend(
    softcaps: list[float | None],
    applies_softcap: bool,
    module: Any,
    *tensors: Tensor,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Call the model's eager attention in float32: Qwen2's scores are too large for 16 bits."""
    if not applies_softcap:
        kwargs.pop("softcap", None)
    softcaps.append(kwargs.get("softcap"))
    classes = (cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers."))
    source_module: Any = inspect.getmodule(next(classes))
    outputs, _ = source_module.eager_attention_forward(
        module, *(x.float() for x in tensors), **kwargs
    )
    return outputs.to(tensors[0].dtype), None
