"""Select the positions of a sequence that an edit applies to."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from jaxtyping import Bool
from pydantic import BeforeValidator, Field, StrictStr, ValidateAs

from interp.backbones.prompts import Box, Prompt
from interp.core.tokens import Role, Vocabulary
from interp.interventions.field_types import Roles, sort_indices
from interp.utils.fields import Integer, NonNegativeInt, ValidatedFields, convert_with
from interp.utils.validation import ensure_iterable, validate_finite_float, validate_integer


def _validate_box(name: str, box: Any) -> tuple[float, ...]:
    edges = tuple(validate_finite_float(name, edge) for edge in box)
    if len(edges) != 4 or edges[0] >= edges[2] or edges[1] >= edges[3]:
        raise ValueError(
            f"box must be (left, top, right, bottom) with a positive area, got {box!r}. "
            "For COCO's (x, y, width, height), pass (x, y, x + width, y + height)."
        )
    return edges


_ONE_OR_MORE = BeforeValidator(lambda x: [x] if isinstance(x, str) else list(ensure_iterable(x)))
_Positions = Annotated[
    Any,
    ValidateAs(Annotated[list[Integer], Field(min_length=1)], lambda x: tuple(dict.fromkeys(x))),
    _ONE_OR_MORE,
    Field(description="one or more integers"),
]
_Tokens = Annotated[
    Any,
    ValidateAs(Annotated[list[NonNegativeInt | StrictStr], Field(min_length=1)], tuple),
    _ONE_OR_MORE,
    Field(description="one or more token ids or texts"),
]


@dataclass(frozen=True, kw_only=True, repr=False)
class TokenSelector(ValidatedFields):
    """Selects the positions that meet every given criterion. The default selects all.

    Args:
        roles: One or more of "system", "image", "prompt" and "generated".
        positions: Indices from the start of the sequence. A negative index counts from the end of
            the prompt, so -1 is the position that predicts the first generated token.
        token_ids: The positions whose input is one of these tokens, given as ids or as text.
        after: The positions after the first occurrence, within `roles`, of one of these tokens.
        image_index: The positions of these images of the prompt, counted from 0.
        box: The image positions that overlap (left, top, right, bottom), in the image's pixels.
        messages: The text and images of these chat messages, without the template's tokens. A
            negative index counts from the last message. A text prompt is one message.

    Raises:
        TypeError: A criterion has the wrong type.
        ValueError: A criterion is empty or out of range, or the criteria exclude each other.
    """

    roles: Roles = tuple(Role)
    positions: _Positions | None = None
    token_ids: _Tokens | None = None
    after: _Tokens | None = None
    image_index: Annotated[Any, convert_with(sort_indices)] | None = None
    box: Annotated[Box, convert_with(_validate_box)] | None = None
    messages: _Positions | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.box or self.image_index:
            if Role.IMAGE not in self.roles:
                raise ValueError(f"box and image_index need the image role, got {self.roles!r}.")
            self._set_fields(roles=(Role.IMAGE,))
        if self.messages:
            if self.roles == (Role.GENERATED,):
                raise ValueError(
                    "messages selects no position with the role 'generated'. Omit one."
                )
            self._set_fields(roles=tuple(x for x in self.roles if x is not Role.GENERATED))

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["roles"] = None if len(self.roles) == len(Role) else tuple(map(str, self.roles))
        arguments = (f"{name}={value!r}" for name, value in values.items() if value is not None)
        return f"{type(self).__name__}({', '.join(arguments)})"

    @property
    def reads_token_ids(self) -> bool:
        """Whether the selection depends on the tokens, and not only on the sequence's layout."""
        return self.token_ids is not None or self.after is not None

    @property
    def reads_layout(self) -> bool:
        """Whether the selection depends on the sequence's length, images or messages."""
        return bool(self.positions or self.image_index or self.box or self.messages)

    @property
    def selects_any_generated(self) -> bool:
        """Whether a generated position can be selected."""
        return Role.GENERATED in self.roles and (self.positions is None or max(self.positions) > 0)

    @property
    def selects_all_generated(self) -> bool:
        """Whether every generated position is selected."""
        return Role.GENERATED in self.roles and self.positions is None and not self.reads_token_ids

    def can_select(self, roles: Collection[Role]) -> bool:
        """Whether it can select anything in a sequence that has only `roles`.

        Args:
            roles: The roles that occur in the sequence.

        Returns:
            True if `roles` includes one of the selector's roles.
        """
        return any(role in roles for role in self.roles)

    def resolve_tokens(self, vocabulary: Vocabulary, vocab_size: int) -> Self:
        """Return the selector with its tokens as ids that are checked against the model.

        Args:
            vocabulary: Converts text to token ids.
            vocab_size: The number of valid token ids.

        Returns:
            A selector whose `token_ids` and `after` contain only ids.

        Raises:
            ValueError: An id is out of range, or a string is not a single token.
        """
        token_ids = {
            name: [
                vocabulary.get_token_id(token)
                if isinstance(token, str)
                else validate_integer(name, token, high=vocab_size - 1)
                for token in tokens
            ]
            for name in ("token_ids", "after")
            if (tokens := getattr(self, name))
        }
        return replace(self, **token_ids) if token_ids else self  # type: ignore[arg-type]

    def select(
        self, prompt: Prompt, generated_ids: Sequence[int], start: int, stop: int
    ) -> Bool[np.ndarray, "pos"]:
        """Return the mask over positions `start` to `stop` of `prompt` and the ids that follow.

        Args:
            prompt: The tokenized prompt.
            generated_ids: The tokens that follow the prompt.
            start: The first position.
            stop: One past the last position.

        Returns:
            True at each selected position.
        """
        mask = self._role_mask[prompt.get_role_codes(start, stop)]
        if self.positions is not None:
            positions = set(self._resolve_positions(prompt))
            mask &= np.array([position in positions for position in range(start, stop)], bool)
        if self.messages is not None and mask.any():
            mask &= self._select_messages(prompt, start, stop)
        if self.reads_token_ids:
            token_ids = (*prompt.token_ids, *generated_ids)[:stop]
            if self.token_ids is not None:
                mask &= np.array([token in self.token_ids for token in token_ids[start:]], bool)
            if self.after is not None:
                mask[: max(0, self._find_marker(prompt, token_ids) + 1 - start)] = False
        if self.box is not None or self.image_index is not None:
            indices = np.flatnonzero(mask)
            image_indices, boxes = prompt.image_numbers, prompt.boxes
            mask[indices] = [
                self._selects_patch(image_indices[x], boxes[x]) for x in indices + start
            ]
        return mask

    def list_positions(self, prompt: Prompt, stop: int) -> list[int]:
        """Return the selected positions, in the order of `positions` or else up to `stop`.

        The selector must not depend on token ids.

        Args:
            prompt: The tokenized prompt.
            stop: One past the last position, if the selector has no `positions`.

        Returns:
            Indices from the start of the sequence.
        """
        positions = range(stop) if self.positions is None else self._resolve_positions(prompt)
        mask = self.select(prompt, (), 0, max(0, *positions) + 1)
        return [position for position in positions if position >= 0 and mask[position]]

    def _resolve_positions(self, prompt: Prompt) -> list[int]:
        positions = self.positions or ()
        return [*dict.fromkeys(x if x >= 0 else prompt.prompt_length + x for x in positions)]

    @cached_property
    def _role_mask(self) -> Bool[np.ndarray, "role"]:
        return np.array([role in self.roles for role in Role])

    def _select_messages(self, prompt: Prompt, start: int, stop: int) -> Bool[np.ndarray, "pos"]:
        message_count = 1 + max(filter(None, prompt.message_indices), default=0)
        selected = {x if x >= 0 else message_count + x for x in self.messages or ()}
        mask = [index in selected for index in prompt.message_indices[start:stop]]
        return np.array(mask + [False] * (stop - start - len(mask)), bool)

    def _find_marker(self, prompt: Prompt, token_ids: Sequence[int]) -> int:
        """Return the position of the first `after` token within `roles`, or the sequence length."""
        has_role = self._role_mask[prompt.get_role_codes(0, len(token_ids))]
        candidates, markers = np.flatnonzero(has_role).tolist(), self.after or ()
        return next((x for x in candidates if token_ids[x] in markers), len(token_ids))

    def _selects_patch(self, image_index: int | None, box: Box | None) -> bool:
        if self.image_index is not None and image_index not in self.image_index:
            return False
        if self.box is None or box is None:
            return self.box is None
        left, top, right, bottom = self.box
        return box[0] < right and box[2] > left and box[1] < bottom and box[3] > top


def normalize_selector(tokens: TokenSelector | str | Iterable[str]) -> TokenSelector:
    """Return a selector as it is, and one or more roles as the selector of those roles."""
    return tokens if isinstance(tokens, TokenSelector) else TokenSelector(roles=tokens)


PREDICTING_POSITIONS = TokenSelector(positions=-1), TokenSelector(roles=Role.GENERATED)
"""Together, the positions whose logits select a generated token."""
