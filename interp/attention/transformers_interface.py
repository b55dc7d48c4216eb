"""Route transformers' attention modules to a function that is passed to the block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jaxtyping import Float
from torch import Tensor
from transformers import AttentionInterface

from interp.utils.attributes import override_attribute

IMPLEMENTATION_NAME = "interp"


@contextmanager
def use_attention_argument(config: Any) -> Iterator[None]:
    """Within the context, a block with this config calls its `attend=` keyword argument.

    That takes the packed queries, keys and values as [token, head, d_head], the score scale, and
    `sinks=`.
    """
    AttentionInterface.register(IMPLEMENTATION_NAME, _call_attend)
    with override_attribute(config, "_attn_implementation", IMPLEMENTATION_NAME):
        yield


def _call_attend(
    module: Any,
    queries: Float[Tensor, "batch head pos d_head"],
    keys: Float[Tensor, "batch kv_head pos d_head"],
    values: Float[Tensor, "batch kv_head pos d_head"],
    attention_mask: None,
    *,
    scaling: float,
    attend: Callable[..., Tensor],
    s_aux: Float[Tensor, "head"] | None = None,
    **_: object,
) -> tuple[Float[Tensor, "batch pos head d_head"], None]:
    packed = (heads.transpose(1, 2).flatten(0, 1) for heads in (queries, keys, values))
    return attend(*packed, scaling, sinks=s_aux).unflatten(0, (len(queries), -1)), None
