"""The logit lens: apply the final norm and unembedding to each block's output."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backbones.chat import Messages, PromptText
from interp.core.tokens import Role
from interp.hooked_vlm.arguments import validate_single_input
from interp.hooked_vlm.continuations import Continuation
from interp.hooked_vlm.forward_inputs import Input
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.base import Interventions
from interp.utils.validation import validate_integer, validate_layers

_POSITION_CHUNK_SIZE = 128


@dataclass(frozen=True, eq=False)
class LogitLens:
    """The top tokens at each layer and position, and the probabilities of selected tokens."""

    layers: list[int]
    """The layer of each index on the first axis."""
    positions: list[int] = field(repr=False)
    """The position of each index on the second axis."""
    top_ids: Int[Tensor, "layer pos k"] = field(repr=False)
    """The most likely tokens, in descending order."""
    top_probs: Float[Tensor, "layer pos k"] = field(repr=False)
    """Their probabilities."""
    probs: Float[Tensor, "layer pos token"] = field(repr=False)
    """The probabilities of the `tokens` argument of `logit_lens`."""
    table: pd.DataFrame = field(repr=False)
    """One row per layer and position, with its role, box, input token and top token."""

    def _repr_html_(self) -> str:
        grid = self.table.pivot(index=["position", "input"], columns="layer", values="top")
        return grid.to_html(border=0, max_rows=60)


@torch.no_grad()
def logit_lens(
    model: HookedVLM,
    image: Input,
    prompt: PromptText | Messages | None = None,
    *,
    continuation: Continuation = None,
    roles: str | Iterable[str] = tuple(Role),
    layers: int | Iterable[int] | None = None,
    top_k: int = 5,
    tokens: str | Iterable[str | int] = (),
    interventions: Interventions = None,
) -> LogitLens:
    """Apply the final norm and unembedding to `hook_resid_post` of each layer.

    Args:
        model: The model to run.
        image: One input, as in `forward`.
        prompt: The prompt, as in `forward`.
        continuation: The start of the answer, as in `forward`.
        roles: The roles of the positions to include.
        layers: The layers to include. By default, all.
        top_k: The number of top tokens per layer and position.
        tokens: Tokens, such as `[" dog"]`, whose probabilities are returned whatever their rank.
        interventions: The interventions to apply during the forward pass.

    Returns:
        The top tokens and probabilities at each layer and position.

    Raises:
        ValueError: A layer or `top_k` is out of range, or an item of `tokens` is not one token.
    """
    validate_single_input(image)
    layers = sorted(validate_layers(layers, model.cfg.n_layers))
    validate_integer("top_k", top_k, low=1, high=model.cfg.d_vocab)
    tracked_token_ids = [
        model.to_single_token(token) for token in ([tokens] if isinstance(tokens, str) else tokens)
    ]
    hook_names = [f"blocks.{layer}.hook_resid_post" for layer in layers]
    cache = model.run_with_cache(
        [image],
        prompt,
        continuation=continuation,
        interventions=interventions,
        names_filter=hook_names,
        logits_to_keep=1,
    )[1]
    cache, chunk_results = cache.at(roles), []
    for chunk in torch.cat([cache[name][0].to(model.cfg.device) for name in hook_names]).split(
        _POSITION_CHUNK_SIZE
    ):
        probs = model.backbone.unembed(chunk).float().softmax(-1)
        chunk_results.append((*probs.topk(top_k), probs[:, tracked_token_ids]))
    top_probs, top_ids, probs = (
        torch.cat(tensors).unflatten(0, (len(layers), -1)).cpu()
        for tensors in zip(*chunk_results, strict=True)
    )
    columns: dict[str, Any] = {
        "position": cache.positions,
        "role": list(map(str, cache.roles)),
        "box": cache.boxes,
        "input": model.vocabulary.decode_tokens(cache.token_ids),
    }
    table = pd.DataFrame(
        {
            "layer": [layer for layer in layers for _ in cache.positions],
            **{name: values * len(layers) for name, values in columns.items()},
            "top": model.vocabulary.decode_tokens(top_ids[..., 0].flatten().tolist()),
            "probability": top_probs[..., 0].flatten().numpy(),
        }
    )
    return LogitLens(layers, cache.positions, top_ids, top_probs, probs, table)
