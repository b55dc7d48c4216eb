"""Edits of the next token's logits that depend on the tokens generated so far."""

from collections import defaultdict
from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor

from interp.core.tokens import Vocabulary
from interp.interventions.base import Intervention, call_apply
from interp.utils.devices import upload


class LogitEdit(Intervention):
    """Rewrites the logits of each token that is about to be generated.

    A subclass is a frozen dataclass whose fields hold all that it depends on.
    """

    def apply(
        self,
        logits: Float[Tensor, "batch vocab"],
        histories: Sequence[Sequence[int]],
        vocabulary: Vocabulary,
    ) -> Float[Tensor, "batch vocab"]:
        """Return the new logits, given the tokens that each sequence has generated.

        Args:
            logits: The next-token logits of each sequence.
            histories: The generated token ids of each sequence.
            vocabulary: The model's vocabulary.

        Returns:
            A tensor of the same shape.
        """
        raise NotImplementedError

    def validate(self, vocabulary: Vocabulary, others: Sequence["LogitEdit"]) -> None:
        """Raise if this edit cannot work with this tokenizer, or beside the other edits.

        Args:
            vocabulary: The model's vocabulary.
            others: The logit edits of the same condition.

        Raises:
            ValueError: The edit is incompatible with `vocabulary` or `others`.
        """


def apply_logit_edits(
    logits: Float[Tensor, "batch vocab"],
    histories: Sequence[Sequence[int]],
    edits: Sequence[Sequence[LogitEdit]],
    vocabulary: Vocabulary,
) -> Float[Tensor, "batch vocab"]:
    """Apply each sequence's edits in order, calling each distinct edit once per list position."""
    logits = logits.clone()
    for order in range(max(map(len, edits))):
        indices_by_edit = defaultdict(list)
        for index, sequence_edits in enumerate(edits):
            if order < len(sequence_edits):
                indices_by_edit[sequence_edits[order]].append(index)
        for edit, indices in indices_by_edit.items():
            rows = upload(indices, logits.device)
            edited = call_apply(edit, logits[rows], [histories[x] for x in indices], vocabulary)
            logits.index_copy_(0, rows, edited)
    return logits
