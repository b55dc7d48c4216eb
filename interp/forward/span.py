"""A run of consecutive positions of one sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from interp.backbones.prompts import Prompt
from interp.core.tokens import Role
from interp.interventions.condition import Condition
from interp.interventions.token_selector import TokenSelector


class Span(NamedTuple):
    """Positions `start` to `stop` of `prompt` followed by `generated_ids`."""

    prompt: Prompt
    generated_ids: Sequence[int]
    start: int
    stop: int
    condition: Condition
    request_index: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def token_ids(self) -> tuple[int, ...]:
        return (*self.prompt.token_ids, *self.generated_ids)[self.start : self.stop]

    @property
    def roles(self) -> tuple[Role, ...]:
        roles = self.prompt.roles[self.start : self.stop]
        return roles + (Role.GENERATED,) * (self.length - len(roles))

    def select(self, selector: TokenSelector) -> Bool[np.ndarray, "pos"]:
        """Return the mask of the span's positions that `selector` selects."""
        return selector.select(self.prompt, self.generated_ids, self.start, self.stop)

    def select_keys(self, selector: TokenSelector) -> Bool[np.ndarray, "key"]:
        """Return that mask for every position up to the end of the span."""
        return selector.select(self.prompt, self.generated_ids, 0, self.stop)
