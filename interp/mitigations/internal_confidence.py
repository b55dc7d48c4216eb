"""Internal confidence (arXiv 2410.02762): a token's highest logit lens probability in an image.

A state's probabilities are a softmax over its `TOP_TOKEN_COUNT` largest logits. The same softmax
over any subset of the vocabulary is an upper bound, so the whole vocabulary is computed only for
the states whose bound exceeds the highest probability so far.
"""

from collections.abc import Sequence
from itertools import chain

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.backbones.base import Backbone
from interp.utils.user_code import is_plain_linear

TOP_TOKEN_COUNT = 50
MAX_CANDIDATE_STATES = 4096
"""The number of states whose bounds are in memory at once."""
EXACT_CHUNK_SIZE = 64
"""The number of states whose logits are computed before the bounds are updated."""
BOUND_TOKEN_COUNT = 16
"""The number of each computed state's top tokens that are added to the subset."""


@torch.no_grad()
def compute_internal_confidence(
    backbone: Backbone,
    states: Sequence[Float[Tensor, "pos d_model"]],
    words: Sequence[Sequence[int]],
) -> list[float]:
    """Return the confidence of each word, which is the highest of its tokens.

    Args:
        backbone: The model.
        states: The embeddings and each block's output, at the image positions. As in the authors'
            code, only the last gets the final norm.
        words: The token ids of each word.
    """
    head, unique_ids = backbone.hf_model.get_output_embeddings(), sorted(set(chain(*words)))
    normed = backbone.final_norm(states[-1])
    candidates = torch.cat([x.to(backbone.device) for x in chain([normed], states[-2::-1])])
    candidates *= backbone.behavior.logit_scale  # A scaled head has no bias.
    targets = torch.tensor(unique_ids, dtype=torch.long, device=backbone.device)
    confidence = torch.zeros(len(targets), device=backbone.device)
    for chunk in candidates.split(MAX_CANDIDATE_STATES):
        bounds = _ProbabilityBounds(head, chunk, targets)
        pending = torch.arange(len(chunk), device=backbone.device)
        while len(pending):
            selected, pending = pending[:EXACT_CHUNK_SIZE], pending[EXACT_CHUNK_SIZE:]
            logits, top_ids = head(chunk[selected]).to(backbone.device).topk(TOP_TOKEN_COUNT)
            probs = logits.float().softmax(-1)[..., None] * (top_ids[..., None] == targets)
            confidence = confidence.maximum(probs.amax((0, 1)))
            if is_plain_linear(head):
                pending = bounds.select_states(pending, top_ids[:, :BOUND_TOKEN_COUNT], confidence)
    confidence_by_id = dict(zip(unique_ids, confidence.tolist(), strict=True))
    return [max(confidence_by_id[id_] for id_ in word) for word in words]


class _ProbabilityBounds:
    """Upper bounds on the probabilities of `targets`, from a growing subset of the vocabulary."""

    def __init__(
        self, head: nn.Linear, states: Float[Tensor, "state d_model"], targets: Int[Tensor, "token"]
    ) -> None:
        self._head, self._states, self._targets = head, states, targets
        self._subset = targets[:0]
        self._top_logits = torch.full(
            (len(states), TOP_TOKEN_COUNT), -torch.inf, device=states.device
        )

    def select_states(
        self,
        indices: Int[Tensor, "state"],
        token_ids: Int[Tensor, "..."],
        confidence: Float[Tensor, "token"],
    ) -> Int[Tensor, "selected"]:
        """Add `token_ids` to the subset. Return the `indices` that may exceed `confidence`."""
        new_ids = torch.cat([self._targets, token_ids.flatten()]).unique()
        new_ids = new_ids[~torch.isin(new_ids, self._subset)]
        self._subset = torch.cat([self._subset, new_ids])
        logits = self._compute_logits(indices, torch.cat([self._targets, new_ids]))
        target_logits, new_logits = logits.split([len(self._targets), len(new_ids)], dim=1)
        top_logits = torch.cat([self._top_logits[indices], new_logits], 1).topk(TOP_TOKEN_COUNT)[0]
        self._top_logits[indices] = top_logits
        bounds = (target_logits - top_logits.logsumexp(1, keepdim=True)).exp()
        bounds = bounds * (target_logits >= top_logits[:, -1:])
        gains, order = (bounds - confidence).amax(1).sort(descending=True)
        return indices[order[gains > 0]]

    def _compute_logits(
        self, indices: Int[Tensor, "state"], token_ids: Int[Tensor, "token"]
    ) -> Float[Tensor, "state token"]:
        weight, bias = self._head.weight, self._head.bias
        token_ids = token_ids.to(weight.device)
        states = self._states[indices].to(weight.device)
        logits = F.linear(states, weight[token_ids], None if bias is None else bias[token_ids])
        return logits.to(self._states.device, torch.float32)
