"""Edit only the positions where a probe or a latent fires."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.hook_sites import HookSite
from interp.core.sae_encoding import encode_flat, iter_sae_chunks, validate_sae_input
from interp.interventions.activation import BaseEdit, Shape, validate_width
from interp.interventions.base import Intervention, Wrapper, call_apply, normalize_interventions
from interp.interventions.field_types import Direction
from interp.interventions.token_selector import TokenSelector
from interp.utils.fields import FiniteFloat
from interp.utils.validation import validate_integer


@dataclass(frozen=True)
class Gated(Wrapper, BaseEdit):
    """Apply `intervention` only where a gate reads more than `threshold`.

    The gate reads the position that would be edited, at the same site, before the edit.

    Args:
        intervention: An edit of activations, such as `Steer`, `SSL` or `Scale`.
        probe: The gate is the dot product with this vector.
        sae: The gate is the activation of a latent of this SAE.
        latent: The index of that latent.
        threshold: The value that the gate must exceed.

    Raises:
        TypeError: `intervention` does not edit activations.
        ValueError: Not exactly one gate is given.
    """

    intervention: Any
    _: KW_ONLY
    probe: Direction | None = None
    sae: Any = None
    latent: int | None = None
    threshold: FiniteFloat = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        edits = normalize_interventions([self.intervention])[0].get_edits()
        if not all(isinstance(edit, BaseEdit) for edit in edits):
            raise TypeError(f"Only an edit of activations can be gated, not {self.intervention!r}.")
        if any(getattr(edit, "uses_mean", False) for edit in edits):
            raise ValueError("Replace('mean') cannot be gated. Pass the mean as a tensor.")
        if (self.probe is None) == (self.sae is None) or (
            self.sae is None and self.latent is not None
        ):
            raise ValueError("Give Gated either probe=, or both sae= and latent=.")
        if self.sae is not None:
            latent = validate_integer("latent", self.latent, high=self.sae.cfg.d_sae - 1)
            self._set_fields(latent=latent)

    @property
    def hook(self) -> str:  # type: ignore[override]
        return self.intervention.hook

    @property
    def layer(self) -> Any:
        return self.intervention.layer

    @property
    def units(self) -> Any:
        return self.intervention.units

    @property
    def selector(self) -> TokenSelector:
        return self.intervention.selector

    @property
    def strength_name(self) -> str | None:
        return self.intervention.strength_name

    @property
    def has_layer(self) -> bool:
        return self.intervention.has_layer

    def get_parameters(self, site_shape: Shape) -> dict[str, Float[Tensor, "row ..."]]:
        return self.intervention.get_parameters(site_shape)

    def get_batch_key(self) -> Any:
        probe = None if self.probe is None else self.probe.numpy().tobytes()
        gate = probe, id(self.sae), self.latent, self.threshold
        return type(self), gate, self.intervention.get_batch_key()

    def bind_parameters(self, parameters: Mapping[str, Float[Tensor, "token ..."]]) -> Self:
        return super().bind_parameters(
            {"intervention": self.intervention.bind_parameters(parameters)}
        )

    def normalize_address(self) -> None:
        if isinstance(self.intervention, BaseEdit):  # Any other is normalized in `get_edits`.
            self.intervention.normalize_address()

    def get_edits(self) -> tuple[Intervention, ...]:
        return tuple(replace(self, intervention=edit) for edit in self.intervention.get_edits())

    def affects_roles(self, roles: Any) -> bool:
        return self.intervention.affects_roles(roles)

    def transform(self, function: Callable[[Intervention], Intervention]) -> Self:
        return replace(self, intervention=function(self.intervention))

    def get_source_name(self) -> str | None:
        return self.intervention.get_source_name()

    def validate_source(self, site: HookSite) -> None:
        self.intervention.validate_source(site)

    def get_input_shape(self, site_shape: Shape) -> Shape:
        return self.intervention.get_input_shape(site_shape)

    def apply(self, activation: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        width = self.sae.cfg.d_in if self.probe is None else len(self.probe)
        vectors = activation.reshape(-1, width)
        if self.probe is None:
            chunks = iter_sae_chunks(self.sae, vectors)
            gate = torch.cat([encode_flat(self.sae, x)[:, self.latent].clone() for x in chunks])
        else:
            gate = (vectors * self.probe).sum(-1)
        edited = call_apply(self.intervention, activation.clone()).reshape(-1, width)
        is_open = gate.to(activation)[:, None] > self.threshold
        return torch.where(is_open, edited, vectors).view(activation.shape)

    def validate(self, site: HookSite) -> None:
        self.intervention.validate(site)
        if self.probe is None:
            validate_sae_input(self.sae, site)
        else:
            validate_width(self.probe, site)
