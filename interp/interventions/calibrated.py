"""Interventions whose parameters are measured on each example before it runs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from jaxtyping import Float
from torch import Tensor

from interp.backbones.base import Backbone
from interp.backbones.prompts import Prompt
from interp.core.tokens import Role
from interp.interventions.base import Intervention, Interventions
from interp.utils.fields import NonNegativeInt


@dataclass
class CalibrationBatch(ABC):
    """Runs the unedited model for `CalibratedIntervention.calibrate`.

    Attributes:
        backbone: The model's adapter.
        prompts: The prompt of each example, with its images encoded.
        cache: Shared with the other interventions of the run, such as those of a sweep, for results
            that do not depend on the swept setting. Include the prompt in each key.
    """

    backbone: Backbone
    prompts: Sequence[Prompt]
    cache: dict[Hashable, Any]

    @abstractmethod
    def capture_last(
        self,
        names: Sequence[str],
        prompts: Sequence[Prompt],
        interventions: Sequence[Interventions] | None = None,
    ) -> Float[Tensor, "prompt name ..."]:
        """Capture activations at the last position of each prompt.

        Args:
            names: The full names of decoder hook points of one shape.
            prompts: Any prompts, such as each `prompt.without_images`.
            interventions: The interventions to apply to each prompt. By default, none.

        Returns:
            The activations, in float32 on the CPU.
        """

    @abstractmethod
    def iter_captures(
        self, names: Sequence[str], prompts: Sequence[Prompt], roles: str | Sequence[str]
    ) -> Iterator[dict[str, Float[Tensor, "pos ..."]]]:
        """Capture activations at many positions, holding only a few prompts' at a time.

        Args:
            names: The full names of decoder hook points.
            prompts: Any prompts.
            roles: The roles of the positions to keep.

        Yields:
            Each prompt's activations by name, on the model's device.
        """

    @abstractmethod
    def generate(self, max_new_tokens: int) -> list[str]:
        """Answer each of `prompts` greedily.

        Args:
            max_new_tokens: The maximum length of an answer.

        Returns:
            The texts.

        Raises:
            ValueError: The run is a forward pass, which cannot generate.
        """


@dataclass(frozen=True)
class CalibratedIntervention(Intervention):
    """The base class of interventions that read the model's activations to choose their edits.

    A subclass is a frozen dataclass that defines `calibrate`. Its fields identify it in stored
    results, so `calibrate` runs only for the examples that are not stored.

    Args:
        control_seed: If set, the calibrated edits move to random directions or units, as a control.

    Attributes:
        needs_image: Whether every prompt must have an image.
    """

    control_seed: NonNegativeInt | None = field(default=None, kw_only=True)
    needs_image: ClassVar[bool] = False

    def calibrate(self, batch: CalibrationBatch) -> Sequence[Interventions]:
        """Build each example's edits. They must not depend on the other examples.

        Args:
            batch: The examples, and methods to run the model on them.

        Returns:
            The interventions for each of `batch.prompts`.
        """
        raise NotImplementedError

    def validate(self, backbone: Backbone) -> None:
        """Raise if the settings do not fit the model. This runs before any image is loaded.

        Args:
            backbone: The model's adapter.
        """

    def affects_roles(self, roles: Collection[Role]) -> bool:
        return Role.IMAGE in roles or not self.needs_image
