"""The engine's inputs and outputs: requests and generations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor

from interp.backbones.chat import PromptText
from interp.backbones.prompts import Box
from interp.core.hook_sites import RecordKey
from interp.core.tokens import Role, normalize_roles
from interp.data.images import ImageInput
from interp.decoding.base import Decoding
from interp.interventions.base import Intervention
from interp.interventions.condition import Condition


@dataclass(frozen=True)
class Request:
    """One generation request."""

    image: ImageInput
    question: PromptText
    condition: Condition
    tokens: Sequence[int] | None = None
    """If set, the output's tokens are these, which are prefilled, and nothing is generated."""
    continuation: tuple[int, ...] = ()
    """The start of the answer, which precedes the output's tokens."""
    image_description: str = ""
    """The model's answer to the decoding method's `description_request`."""
    repeat: int | None = None
    """The number of identical earlier requests, if the engine receives only a subset."""
    example_index: int | None = None
    """The index of its image in a comparison, which has a request per image and condition."""


@dataclass(frozen=True, eq=False)
class Generation:
    """The output of one request, with the inputs needed to replay it.

    Attributes:
        text: The decoded `token_ids`, without special tokens.
        token_ids: The new tokens, after any continuation. As in transformers, they include any
            EOS token.
        ended: Whether it ended at an EOS or stop token, and not at `max_new_tokens`.
        image: The request's image or images.
        prompt: The request's text or chat messages.
        interventions: The interventions that were applied.
        decoding: The decoding method.
        first_logits: The logits of the token ids in `Options.first_logits`.
        prompt_ids: The token ids before `token_ids`: the prompt's, then any continuation's.
        roles: The role of each position of `prompt_ids` and `token_ids`.
        activations: For each item of `record`, the activation at the positions with
            `recorded_roles`, with any heads flattened. The vision tower and the projector have a
            row per patch instead.
        recorded_roles: The roles of the recorded positions.
        boxes: If any layer was recorded, the box of each position of `prompt_ids`.
        logprobs: With `logprobs=True`, the log-probability of each of `token_ids`; otherwise None.
        patch_boxes: For each recorded hook point of the vision tower or the projector, the box of
            each row.
    """

    text: str
    token_ids: list[int] = field(repr=False)
    ended: bool
    image: ImageInput = field(repr=False)
    prompt: PromptText = field(repr=False)
    interventions: tuple[Intervention, ...]
    decoding: Decoding = field(repr=False)
    first_logits: list[float] = field(repr=False)
    prompt_ids: tuple[int, ...] = field(repr=False)
    roles: tuple[Role, ...] = field(repr=False)
    activations: dict[RecordKey, Float[Tensor, "pos width"]] = field(repr=False)
    recorded_roles: tuple[Role, ...] = field(repr=False)
    boxes: list[Box | None] = field(repr=False)
    logprobs: list[float] | None = field(default=None, repr=False)
    patch_boxes: dict[str, list[Box | None]] = field(default_factory=dict, repr=False)

    @property
    def continuation(self) -> tuple[int, ...]:
        """The token ids that were passed as the start of the answer."""
        return self.prompt_ids[len(self.roles) - self.roles.count(Role.GENERATED) :]

    def at(self, layer: RecordKey, roles: str | Iterable[str]) -> Float[Tensor, "pos width"]:
        """Select recorded activations by role.

        Args:
            layer: A recorded layer, or the name of a recorded hook point of the decoder.
            roles: One role or several.

        Returns:
            The activations at the positions that have `roles`.

        Raises:
            ValueError: `layer` or one of these positions was not recorded.
        """
        requested_roles = normalize_roles(roles)
        positions = [index for index, role in enumerate(self.roles) if role in requested_roles]
        return self.get_activations(layer, positions)

    def holding(self, layer: RecordKey) -> Float[Tensor, "token width"]:
        """Select the activation at each generated token's own position.

        Args:
            layer: A recorded layer, or the name of a recorded hook point of the decoder.

        Returns:
            One row for each of `token_ids`.

        Raises:
            ValueError: `layer` or the generated positions were not recorded.
        """
        return self.get_activations(layer, range(len(self.prompt_ids), len(self.roles)))

    def predicting(self, layer: RecordKey) -> Float[Tensor, "token width"]:
        """Select the activation that predicted each generated token, one position before it.

        Args:
            layer: A recorded layer, or the name of a recorded hook point of the decoder.

        Returns:
            One row for each of `token_ids`.

        Raises:
            ValueError: `layer`, the last prompt position or the generated positions were not
                recorded.
        """
        last_position = len(self.roles) - 1
        return self.get_activations(
            layer, range(last_position - len(self.token_ids), last_position)
        )

    def get_activations(
        self, layer: RecordKey, positions: Sequence[int]
    ) -> Float[Tensor, "pos width"]:
        """Select recorded activations by position.

        Args:
            layer: A recorded layer, or the name of a recorded hook point of the decoder.
            positions: Indices from the start of the prompt.

        Returns:
            One row per position.

        Raises:
            ValueError: `layer` or one of `positions` was not recorded.
        """
        if layer not in self.activations:
            raise ValueError(f"Layer {layer} was not recorded. Generate with record={layer!r}.")
        if layer in self.patch_boxes:
            raise ValueError(
                f"{layer} has a row per patch, and none per token. Use a hook point of the "
                f"decoder, or read activations[{layer!r}]."
            )
        recorded_positions = [
            index for index, role in enumerate(self.roles) if role in self.recorded_roles
        ]
        row_indices = {position: index for index, position in enumerate(recorded_positions)}
        if missing_roles := [
            self.roles[position] for position in positions if position not in row_indices
        ]:
            raise ValueError(
                f"No {missing_roles[0]} position was recorded. Add that role to record_roles."
            )
        return self.activations[layer][[row_indices[position] for position in positions]]
