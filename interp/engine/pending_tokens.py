"""Tokens that the device has been told to select, and that the host has not read yet."""

from collections.abc import Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from interp.decoding.base import DecodingStep, Scores, append_tokens
from interp.engine.sequence import EngineSequence
from interp.utils.devices import download, upload


class PendingTokens:
    """Starts the copy of one step's tokens to the host. Meanwhile they can feed the next step.

    With `log_probs`, each token's log-probability is copied too.
    """

    def __init__(
        self,
        step: DecodingStep,
        sequences: Sequence[EngineSequence],
        token_ids: Int[Tensor, "batch"],
        log_probs: Scores | None = None,
    ) -> None:
        if not isinstance(token_ids, Tensor) or token_ids.shape != (len(sequences),):
            raise TypeError(
                f"A decoding method must return a tensor of {len(sequences)} token ids, one per "
                f"row, got {getattr(token_ids, 'shape', type(token_ids).__name__)}."
            )
        self.indices = {sequence: index for index, sequence in enumerate(sequences)}
        self._stopping, self._token_ids = step.stopping, token_ids.to(step.logits.device).long()
        self._host_token_ids = download(self._token_ids)
        self._host_logprobs = (
            None if log_probs is None else download(log_probs.gather(1, self._token_ids[:, None]))
        )
        self._finite_checks = [(download(flags), rows) for flags, rows in step.finite_checks]
        self._event = torch.cuda.current_stream().record_event() if step.logits.is_cuda else None

    def gather_inputs(self, sequences: Sequence[EngineSequence]) -> Int[Tensor, "batch"]:
        """Return the last token of each sequence, whether or not it is among the pending ones."""
        pairs = [
            (self.indices[x], -1) if x in self.indices else (0, x.tokens[-1]) for x in sequences
        ]
        indices, known_ids = upload(pairs, self._token_ids.device).T
        return torch.where(known_ids < 0, self._token_ids[indices], known_ids)

    def resolve(self) -> list[EngineSequence]:
        """Wait for the tokens, append them, and return the sequences that received one."""
        if self._event:
            self._event.synchronize()
        validate_finite(self._finite_checks)
        sequences = [sequence for sequence in self.indices if not sequence.done]
        if self._host_logprobs is not None:
            logprobs = self._host_logprobs.tolist()
            for sequence in sequences:
                sequence.logprobs += logprobs[self.indices[sequence]]
        append_tokens(self._host_token_ids.tolist(), list(self.indices), self._stopping)
        return sequences


def validate_finite(checks: Sequence[tuple[Tensor, Sequence]]) -> None:
    """Raise if a running sequence had no best token. `checks` is `DecodingStep.finite_checks`."""
    for flags, sequences in checks:
        for is_finite, sequence in zip(flags.tolist(), sequences, strict=True):
            if not is_finite:
                raise FloatingPointError(
                    "The logits are NaN or infinite under the interventions "
                    f"{list(sequence.condition.interventions)}. "
                    "Steer less strongly, or load the model in bfloat16 or float32."
                )
