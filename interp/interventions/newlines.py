r"""Ban or force paragraph breaks, after Skip \n (arXiv 2402.01345).

The authors' code bans one id, which does nothing where a tokenizer has several tokens with a
newline in them. `SkipNewline` bans them all. No code was released for the attack.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated

import torch
from jaxtyping import Float
from pydantic import Field
from torch import Tensor

from interp.core.tokens import Vocabulary
from interp.interventions.logits import LogitEdit
from interp.utils.devices import upload
from interp.utils.fields import Number, PositiveInt


@dataclass(frozen=True)
class SkipNewline(LogitEdit):
    """MiHO: subtract a penalty from the logit of every token that contains a newline.

    Args:
        penalty: The amount to subtract. The default, infinity, bans these tokens.

    Raises:
        ValueError: `penalty` is NaN or negative infinity.
    """

    penalty: Annotated[Number, Field(gt=-math.inf, description="a finite number or math.inf")] = (
        math.inf
    )
    strength_name = "penalty"

    def apply(
        self,
        logits: Float[Tensor, "row vocab"],
        histories: Sequence[Sequence[int]],
        vocabulary: Vocabulary,
    ) -> Float[Tensor, "row vocab"]:
        newline_ids = upload(vocabulary.newline_ids, logits.device).long()
        return logits - logits.new_zeros(logits.shape[-1]).index_fill(0, newline_ids, self.penalty)


@dataclass(frozen=True)
class ParagraphBreak(LogitEdit):
    """Attack-k: force one paragraph break immediately after a generated period.

    Args:
        after: The ordinal of that period, counting from 1.

    Raises:
        ValueError: `after` is below 1.
    """

    after: PositiveInt

    def apply(
        self,
        logits: Float[Tensor, "row vocab"],
        histories: Sequence[Sequence[int]],
        vocabulary: Vocabulary,
    ) -> Float[Tensor, "row vocab"]:
        ids = torch.arange(logits.shape[-1], device=logits.device)
        forced_ids = upload(
            [[self._get_forced_token_id(history, vocabulary)] for history in histories], ids.device
        )
        if vocabulary.fused_period_ids:
            logits = self._move_logits_to_fused_tokens(logits, histories, vocabulary)
        return logits.masked_fill((forced_ids >= 0) & (ids != forced_ids), -math.inf)

    def validate(self, vocabulary: Vocabulary, others: Sequence[LogitEdit]) -> None:
        if any(isinstance(other, SkipNewline) for other in others):
            raise ValueError(
                "ParagraphBreak forces the newlines that SkipNewline bans. "
                "Put them in separate conditions."
            )
        vocabulary.break_ids  # noqa: B018 (raises if the tokenizer has no such tokens)

    def _move_logits_to_fused_tokens(
        self, logits: Tensor, histories: Sequence[Sequence[int]], vocabulary: Vocabulary
    ) -> Tensor:
        """If the break follows the next period, move each period's logit to its fused token."""
        period_counts = [
            sum(id_ in vocabulary.period_token_ids for id_ in history) for history in histories
        ]
        is_break_due = upload(period_counts, logits.device)[:, None] == self.after - 1
        period_ids, fused_ids = upload(list(vocabulary.fused_period_ids.items()), logits.device).T
        fused_logits = logits.scatter_reduce(
            1, fused_ids.expand(len(logits), -1), logits[:, period_ids], "amax"
        )
        return torch.where(is_break_due, fused_logits.index_fill(1, period_ids, -math.inf), logits)

    def _get_forced_token_id(self, history: Sequence[int], vocabulary: Vocabulary) -> int:
        """Return the forced next token id, or -1. It is stateless, so rollback is safe."""
        period_indices = (
            index for index, id_ in enumerate(history) if id_ in vocabulary.period_token_ids
        )
        period_index = next(islice(period_indices, self.after - 1, None), None)
        if period_index is None or "\n\n" in vocabulary.texts[history[period_index]]:
            return -1
        break_offset = len(history) - period_index - 1
        return (
            vocabulary.break_ids[break_offset] if break_offset < len(vocabulary.break_ids) else -1
        )
