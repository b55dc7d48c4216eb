"""An intervention that changes how tokens are scored."""

from dataclasses import dataclass
from typing import Any

from interp.interventions.base import Intervention


@dataclass(frozen=True)
class Rescore(Intervention):
    """Score the tokens of a request with `decoding`, and select among them with the run's sampler.

    A method that both edits activations and rescores tokens returns this from `get_edits`. It acts
    only where tokens are generated, so the logits of a forward pass do not include it.

    Args:
        decoding: A `RescoringDecoding`. The run's decoding method replaces its `base`.

    Raises:
        TypeError: `decoding` is not a `RescoringDecoding`.
    """

    decoding: Any

    def __post_init__(self) -> None:
        if not hasattr(self.decoding, "rescore"):
            raise TypeError(
                f"decoding must be a RescoringDecoding, such as DeCo(), got {self.decoding!r}."
            )
