"""The engine's state for one sequence."""

from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor

from interp.decoding.base import SequenceState
from interp.engine.block_manager import BlockTable
from interp.forward.span import Span


@dataclass(eq=False)
class EngineSequence(SequenceState):
    """A prompt under a condition, and the tokens generated for it so far."""

    request_index: int
    example_index: int | None = None
    """The index that hooks are told, if it is not `request_index`."""
    block_table: BlockTable = field(init=False)
    """Set while it is running."""
    captures: dict[tuple[int, str], list[Tensor]] = field(default_factory=dict)
    """Consecutive parts of each activation, by the index of the `Capture` and the site's name."""
    first_logits: Float[Tensor, "token_id"] | None = None
    logprobs: list[float] = field(default_factory=list)
    scored_count: int = 0
    """The number of the prompt's last tokens for which its prefill sets `logprobs`."""

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.continuation) + len(self.tokens)

    def get_span(self, start: int, stop: int) -> Span:
        index = self.request_index if self.example_index is None else self.example_index
        return Span(self.prompt, self.generated_ids, start, stop, self.condition, index)
