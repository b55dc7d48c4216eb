"""Add a direction to an activation.

SSL (arXiv 2505.16146) steers image positions along a "faithful" SAE latent and generated positions
against a "hallucination" latent, each by `gamma` times that position's norm.

Differences from the authors' code: positions are selected by role, whereas theirs uses the length
of the forward pass and, on LLaVA, a slice that is off by one; norms are per position in any batch;
and the update is computed in float32.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float
from torch import Tensor

from interp.backbones.prompts import Prompt
from interp.core.hook_sites import HookSite
from interp.core.tokens import Role
from interp.interventions.activation import (
    ResidualEdit,
    Shape,
    get_vector_shape,
    validate_layer_given,
    validate_width,
)
from interp.interventions.base import Intervention
from interp.interventions.field_types import Direction, Roles
from interp.interventions.layers import Layers
from interp.interventions.token_selector import TokenSelector
from interp.utils.fields import FiniteFloat

NORM_EPSILON = 1e-6
RELEASED_SPAN_LENGTH = 576


@dataclass(frozen=True)
class Steer(ResidualEdit):
    """Add `strength * direction`, by default to the residual stream leaving block `layer`.

    Args:
        direction: A vector of the site's width, or of one head's.
        layer: One layer or several.
        strength: The multiplier of `direction`.
        roles: The roles of the positions to edit. `tokens` replaces it.
        norm_scaled: First rescale the direction to the norm of the vector that it is added to, so
            that one strength means the same in every layer.
        hook: The hook point, as in `ActivationEdit`.
        tokens: The positions to edit, as roles or a `TokenSelector`.
        units: The heads, neurons or channels to edit. By default, all.

    Raises:
        ValueError: `direction` is not a finite vector, or `strength` is not finite.
    """

    direction: Direction
    layer: Layers = None
    strength: FiniteFloat = 1.0
    roles: tuple[Role, ...] = (Role.GENERATED,)
    norm_scaled: bool = False
    _: KW_ONLY
    hook: str = "resid_post"
    tokens: TokenSelector | None = None
    units: tuple[int, ...] | None = None
    batched_fields = ("direction", "strength")

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_layer_given(self)

    def apply(self, activation: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        if not self.norm_scaled:
            return activation + self.strength * self.direction
        direction_norm = self.direction.norm(dim=-1, keepdim=True) + NORM_EPSILON
        norm_ratio = activation.norm(dim=-1, keepdim=True) / direction_norm
        return activation + self.strength * norm_ratio * self.direction

    def get_input_shape(self, site_shape: Shape) -> Shape:
        return get_vector_shape(self.direction, site_shape)

    def validate(self, site: HookSite) -> None:
        validate_width(self.direction, site)


@dataclass(frozen=True, kw_only=True, repr=False)
class ReleasedSpan(TokenSelector):
    """The slice that SSL's released code treats as the image. It may include a text position."""

    roles: Roles = (Role.SYSTEM, Role.IMAGE, Role.PROMPT)

    def select(
        self, prompt: Prompt, generated_ids: Sequence[int], start: int, stop: int
    ) -> Bool[np.ndarray, "pos"]:
        image_length = prompt.roles.count(Role.IMAGE)
        image_start = prompt.roles.index(Role.IMAGE) if image_length else 0
        # The slice is off by one, except for InstructBLIP, where the image comes first.
        offsets = np.arange(start, stop) - (image_start + (image_start > 0))
        is_in_span = (offsets >= 0) & (offsets < min(RELEASED_SPAN_LENGTH, image_length))
        return super().select(prompt, generated_ids, start, stop) & is_in_span


@dataclass(frozen=True)
class SSL(Intervention):
    """Steer image positions along `faithful` and generated positions against `hallucinated`.

    Args:
        hallucinated: The direction that is subtracted at generated positions.
        faithful: The direction that is added at image positions.
        layer: One layer or several.
        gamma: The strength. A negative value gives Reverse-SSL.
        norm_scaled: Rescale each direction to the norm of the activation. False is the paper's
            fixed-alpha ablation, which adds `gamma` times the unscaled directions.
        visual_span: "all" steers every image position. "released" matches the authors' code: at
            most 576 positions, offset by one except for InstructBLIP.
        hook: The short name of the site to edit.

    Raises:
        ValueError: The directions are not finite vectors of equal width, `gamma` is not finite, or
            `visual_span` is unknown.
    """

    hallucinated: Direction
    faithful: Direction
    layer: Layers
    gamma: FiniteFloat = 0.6
    norm_scaled: bool = True
    visual_span: Literal["all", "released"] = "all"
    _: KW_ONLY
    hook: str = "resid_post"
    strength_name = "gamma"
    direction_fields = ("hallucinated", "faithful")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.hallucinated) != len(self.faithful):
            raise ValueError(
                f"hallucinated has width {len(self.hallucinated)} and faithful has width "
                f"{len(self.faithful)}. Take both from one SAE."
            )

    def get_edits(self) -> tuple[Steer, Steer]:
        image_tokens = (
            TokenSelector(roles=Role.IMAGE) if self.visual_span == "all" else ReleasedSpan()
        )
        steer = partial(Steer, layer=self.layer, norm_scaled=self.norm_scaled, hook=self.hook)
        return (
            steer(self.faithful, strength=self.gamma, tokens=image_tokens),
            steer(self.hallucinated, strength=-self.gamma),
        )

    def reverse(self) -> "SSL":
        """Return Reverse-SSL: a copy with `gamma` negated, intended to increase hallucination.

        Returns:
            A new intervention with the same directions and layer.
        """
        return replace(self, gamma=-self.gamma)
