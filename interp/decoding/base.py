"""The interface between the engine and a decoding method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from pydantic import Field, InstanceOf
from torch import Tensor

from interp.backbones.base import Backbone
from interp.backbones.prompt_builder import TokenizedPrompt
from interp.backbones.prompts import ProcessedImage, Prompt
from interp.core.tokens import Vocabulary
from interp.interventions.condition import Condition
from interp.interventions.logits import apply_logit_edits
from interp.utils.fields import ValidatedFields

Scores = Float[Tensor, "batch vocab"]
EMBEDDINGS = -1
"""The first block's input, as a key among the blocks' outputs."""


@dataclass(eq=False, kw_only=True)
class SequenceState:
    """The state of one sequence during generation.

    Args:
        prompt: The prompt's tokens, roles and images.
        condition: Its interventions.
        identity: Equal for the same image and prompt. It is the only source of randomness allowed,
            so that an output does not depend on the rest of its batch.
        continuation: The given start of the answer, which a decoding method cannot change.
        tokens: The ids generated so far, after `continuation`.
        done: Whether `tokens` is final.
        restart: Set on all of a request's sequences to recompute them from their current `tokens`.
        state: Any state that the decoding method stores for this sequence.
    """

    prompt: Prompt
    condition: Condition
    identity: str
    continuation: tuple[int, ...] = ()
    tokens: list[int] = field(default_factory=list)
    done: bool = False
    restart: bool = False
    state: Any = None

    @property
    def generated_ids(self) -> Sequence[int]:
        """The ids after the prompt: `continuation`, then `tokens`."""
        return [*self.continuation, *self.tokens] if self.continuation else self.tokens


@dataclass(frozen=True)
class StoppingCriteria:
    """A sequence ends at a token in `eos_token_ids`, or after `max_new_tokens` tokens."""

    eos_token_ids: frozenset[int]
    max_new_tokens: int

    def is_finished(self, tokens: Sequence[int]) -> bool:
        return tokens[-1] in self.eos_token_ids or len(tokens) == self.max_new_tokens


class RequiredOutputs(NamedTuple):
    """What a decoding method reads at each sequence's last position, beside the logits.

    Attributes:
        layers: The blocks whose output is needed. -1 is the embeddings.
        attention: Whether the last block's attention pattern is needed.
    """

    layers: tuple[int, ...] = ()
    attention: bool = False


@dataclass(frozen=True)
class DecodingStep:
    """The model's outputs at the last position of each sequence.

    Attributes:
        logits: In float32, after any edit at `hook="logits"` and before any `LogitEdit`.
        stopping: The stopping criteria.
        vocabulary: The model's `Vocabulary`.
        final_norm: The norm that follows the last block.
        lm_head: The unembedding, without the final norm.
        hidden_states: The outputs of the required layers.
        attention: If required, the last block's pattern at its maximum over the heads.
        query_model: Takes sequences and a question about each one's images, and returns the logits
            of the answers' first tokens. If it runs out of memory, the step is repeated.
        prepared: The result of `Decoding.prepare`.
        finite_checks: Whether each row's maximum score is finite. The engine reads it later.
    """

    logits: Scores
    stopping: StoppingCriteria
    vocabulary: Vocabulary
    final_norm: Callable[[Tensor], Tensor]
    lm_head: Callable[[Tensor], Tensor]
    hidden_states: Mapping[int, Float[Tensor, "batch d_model"]]
    attention: Float[Tensor, "batch key"] | None
    query_model: Callable[[Sequence[Any], Sequence[str]], Scores]
    prepared: Any
    finite_checks: list[tuple[Bool[Tensor, "batch"], Sequence[SequenceState]]] = field(
        default_factory=list
    )

    def apply_logit_edits(
        self, scores: Scores, sequences: Sequence[SequenceState], fallback: Scores | None = None
    ) -> Scores:
        """Apply each sequence's `LogitEdit`s to its row of `scores`.

        Args:
            scores: Logits or other scores, one row per sequence.
            sequences: The sequence of each row.
            fallback: If the edits mask every token of a row, the edited row of `fallback` replaces
                it.

        Returns:
            The edited scores.
        """
        edits = [sequence.condition.logit_edits for sequence in sequences]
        if any(edits):
            arguments = [sequence.generated_ids for sequence in sequences], edits, self.vocabulary
            scores = apply_logit_edits(scores, *arguments)
            if fallback is not None:
                is_empty = scores.amax(-1, keepdim=True).isneginf()
                scores = torch.where(is_empty, apply_logit_edits(fallback, *arguments), scores)
        if scores is not self.logits:
            self.check_finite(scores, sequences)
        return scores

    def check_finite(self, scores: Scores, sequences: Sequence[SequenceState]) -> None:
        """Make the engine raise if a row's maximum is not finite, without a device sync.

        Args:
            scores: One row per sequence.
            sequences: The sequence of each row, for the error message.
        """
        self.finite_checks.append((scores.amax(-1).isfinite(), sequences))


class Decoding(ValidatedFields, ABC):
    """The base class of decoding methods. A subclass is a frozen dataclass.

    Subclass `Sampler` or `ContrastiveDecoding` to choose one token per step. Subclass this class
    directly, and define `advance`, for a search that reorders or removes tokens.

    Attributes:
        removes_tokens: Whether a generated token may later be removed.
        needs_image: Whether every prompt must have an image.
        supports_continuation: Whether it can start after the first token of an answer.
        queries_model: Whether it calls `DecodingStep.query_model`, which needs reserved KV blocks.
    """

    removes_tokens = False
    needs_image = False
    supports_continuation = True
    queries_model = False

    @property
    def sequences_per_request(self) -> int:
        """A request's sequences are adjacent in every batch, and the first holds the result."""
        return 1

    @property
    def description_request(self) -> tuple[str, int] | None:
        """A prompt that the unedited model first answers for each image, and its token limit."""
        return None

    def get_required_outputs(self, backbone: Backbone) -> RequiredOutputs:
        """Declare the outputs that each step must provide.

        Args:
            backbone: The model's adapter.

        Returns:
            The required hidden states and attention.

        Raises:
            ValueError: The method's settings are invalid for this model.
        """
        return RequiredOutputs()

    def prepare(self, backbone: Backbone) -> Any:
        """Compute any per-run data from the unedited model.

        Args:
            backbone: The model's adapter.

        Returns:
            The value of `DecodingStep.prepared`.
        """
        return None

    def build_prompts(
        self,
        backbone: Backbone,
        images: tuple[ProcessedImage, ...],
        questions: Sequence[TokenizedPrompt],
        description: str,
    ) -> list[list[Prompt]]:
        """Build the prompts of the requests that share `images`.

        Args:
            backbone: The model's adapter.
            images: The processed images.
            questions: The tokenized prompt of each request.
            description: The model's answer to `description_request`, or "".

        Returns:
            For each question, the prompt of each of its sequences.
        """
        count = self.sequences_per_request
        return [[backbone.prompt(images, question)] * count for question in questions]

    @abstractmethod
    def advance(self, step: DecodingStep, sequences: Sequence[SequenceState]) -> Sequence[int]:
        """Append a token to every sequence, possibly after removing some, and set `done`.

        Args:
            step: The model's outputs, one row per sequence.
            sequences: The running sequences, which are updated in place.

        Returns:
            For each sequence, the index of the sequence whose history it now continues.
        """


DecodingField = Annotated[InstanceOf[Decoding], Field(description="a Decoding, such as Greedy()")]


class TokenDecoding(Decoding):
    """A method that selects each token on the device and never removes one.

    The engine can then launch the next step before the host has read this step's tokens.
    """

    @abstractmethod
    def select_tokens(
        self, step: DecodingStep, sequences: Sequence[SequenceState]
    ) -> Int[Tensor, "batch"]:
        """Return the next token of each sequence.

        Args:
            step: The model's outputs at this step.
            sequences: The state of each row of the batch.

        Returns:
            One token id per sequence.
        """

    def advance(self, step: DecodingStep, sequences: Sequence[SequenceState]) -> Sequence[int]:
        append_tokens(self.select_tokens(step, sequences).tolist(), sequences, step.stopping)
        return range(len(sequences))


class Sampler(TokenDecoding):
    """The base class of methods that select a token from the scores of one sequence.

    A subclass is a frozen dataclass that defines `sample`. It can also be the `base` of a
    contrastive method.
    """

    @abstractmethod
    def sample(self, scores: Scores, sequences: Sequence[SequenceState]) -> Int[Tensor, "batch"]:
        """Select the next token of each sequence.

        Args:
            scores: The logits after any `LogitEdit`, one row per sequence.
            sequences: The sequence of each row.

        Returns:
            The token ids.
        """

    def select_tokens(
        self, step: DecodingStep, sequences: Sequence[SequenceState]
    ) -> Int[Tensor, "batch"]:
        return self.sample(step.apply_logit_edits(step.logits, sequences), sequences)


def append_tokens(
    token_ids: Sequence[int], sequences: Sequence[SequenceState], stopping: StoppingCriteria
) -> None:
    """Append each token to its sequence, unless that has already ended."""
    for sequence, token_id in zip(sequences, token_ids, strict=True):
        if not sequence.done:
            sequence.tokens.append(token_id)
            sequence.done = stopping.is_finished(sequence.tokens)
