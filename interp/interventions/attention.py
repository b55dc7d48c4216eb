"""Edits of attention scores, which run inside the attention kernel."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import torch
from jaxtyping import Float
from pydantic import Field, PlainValidator
from torch import Tensor

from interp.core.tokens import Role, normalize_roles
from interp.interventions.base import Intervention, UnitSampler
from interp.interventions.field_types import Indices
from interp.interventions.layers import Layers
from interp.interventions.token_selector import TokenSelector, normalize_selector
from interp.utils.fields import FiniteFloat, Number
from interp.utils.validation import validate_integers

Selector = Annotated[TokenSelector | str | Iterable[str], PlainValidator(normalize_selector)]
SelectorOrRoles = Annotated[
    TokenSelector | str | Iterable[str],
    PlainValidator(lambda x: x if isinstance(x, TokenSelector) else normalize_roles(x)),
]


class _HeadEdit(Intervention):
    """An intervention on the attention of `heads` from `queries` to `keys`."""

    queries: Any
    keys: Any
    heads: Any

    def replace_units(
        self, sample_units: UnitSampler, get_unit_count: Callable[[str], int]
    ) -> Self:
        if self.heads is None:
            return self
        return replace(self, heads=sample_units(self.heads, get_unit_count("z")))  # type: ignore[call-arg]

    def affects_roles(self, roles: Collection[Role]) -> bool:
        return all(
            normalize_selector(tokens).can_select(roles) for tokens in (self.queries, self.keys)
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        query_roles, key_roles = (normalize_selector(x).roles for x in (self.queries, self.keys))
        if key_roles == (Role.GENERATED,) and Role.GENERATED not in query_roles:
            raise ValueError(
                "Only generated positions attend to generated ones. Swap queries and keys."
            )


@dataclass(frozen=True, kw_only=True)
class AttentionEdit(_HeadEdit):
    """Set each selected attention score to `score + bias + gain * abs(score)`, before the softmax.

    Args:
        queries: The positions that attend, as a `TokenSelector` or roles. By default, all.
        keys: The positions that are attended to, likewise.
        layer: One layer or several. By default, all.
        heads: One query head or several. By default, all.
        bias: Added to the score. `-math.inf` hides the keys, though a position always sees itself.
        gain: The multiple of the score's magnitude that is added.
        mean_gain: Also add this multiple of the mean magnitude of all heads' unedited scores for
            that query and key.

    Raises:
        ValueError: `bias` or a gain is not finite, or no query can attend to the keys.
    """

    queries: Selector = TokenSelector()  # noqa: RUF009 (immutable)
    keys: Selector = TokenSelector()  # noqa: RUF009 (immutable)
    layer: Layers = None
    heads: Indices | None = None
    bias: Annotated[Number, Field(lt=math.inf, description="a finite number or -math.inf")] = 0.0
    gain: FiniteFloat = 0.0
    mean_gain: FiniteFloat = 0.0

    @property
    def strength_name(self) -> str:
        """A sweep over strength varies the first of `gain`, `mean_gain` and `bias` that is set."""
        return next((x for x in ("gain", "mean_gain", "bias") if getattr(self, x)), "gain")

    def build_rule(self, head_count: int, key_bit: int) -> Float[Tensor, "head 4"]:
        """Return the rule of each head, with the columns of `ScoreEdits.rules`.

        Args:
            head_count: The number of query heads.
            key_bit: The bit that marks this edit's keys.

        Returns:
            A row per head, which is zero for heads that are not selected.
        """
        rule = torch.zeros(head_count, 4)
        heads = range(head_count) if self.heads is None else self.heads
        rule[validate_integers("head", heads, head_count - 1)] = torch.tensor(
            [self.bias, self.gain, key_bit, self.mean_gain]
        )
        return rule


@dataclass(frozen=True)
class Knockout(_HeadEdit):
    """Hide the positions `keys` from the positions `queries`. A position always sees itself.

    Args:
        queries: Roles, or a `TokenSelector`.
        keys: Roles, or a `TokenSelector`.
        layer: One layer or several. By default, all.
        heads: One query head or several. By default, all.

    Raises:
        ValueError: No query can attend to the keys.
    """

    queries: SelectorOrRoles = (Role.PROMPT, Role.GENERATED)
    keys: SelectorOrRoles = (Role.IMAGE,)
    layer: Layers = None
    heads: Indices | None = None

    def get_edits(self) -> tuple[AttentionEdit]:
        return (AttentionEdit(**self.get_settings(), bias=-math.inf),)
