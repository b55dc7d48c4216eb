"""Edits that read an activation through an SAE.

They hold the SAE itself, not a copy, since one can take gigabytes. With a transcoder, `hook` and
`layer` name the site that it writes.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.hook_sites import HookSite
from interp.core.sae_encoding import (
    decode_flat,
    encode_flat,
    get_latent_directions,
    get_sae_site,
    is_transcoder,
    iter_sae_chunks,
    validate_fixed_directions,
    validate_sae_input,
    validate_sae_output,
)
from interp.core.tokens import NON_SYSTEM_ROLES, Role
from interp.interventions.activation import ResidualEdit, Shape
from interp.interventions.base import UnitSampler
from interp.interventions.field_types import normalize_indices
from interp.interventions.token_selector import TokenSelector
from interp.utils.fields import FiniteFloat
from interp.utils.validation import validate_integer


@dataclass(frozen=True)
class _SAEEdit(ResidualEdit):
    sae: Any
    _: KW_ONLY
    hook: str = None  # type: ignore[assignment]
    tokens: TokenSelector | None = None

    def __post_init__(self) -> None:
        trained_site = get_sae_site(self.sae)
        if trained_site is None and self.layer is None and self.hook is None:
            raise ValueError("The SAE does not record where it was trained. Pass layer= and hook=.")
        hook, layer = trained_site or ("resid_post", None)
        if self.hook is None:
            self._set_fields(hook=hook)
        if self.layer is None and self.hook == hook:
            self._set_fields(layer=layer)
        super().__post_init__()

    def get_input_shape(self, site_shape: Shape) -> Shape:
        return (math.prod(site_shape),)

    def validate(self, site: HookSite) -> None:
        validate_sae_output(self.sae, site)

    def get_source_name(self) -> str | None:
        return self.sae.cfg.metadata.hook_name if is_transcoder(self.sae) else None

    def validate_source(self, site: HookSite) -> None:
        validate_sae_input(self.sae, site)

    def _split_inputs(self, activation: Tensor) -> list[Float[Tensor, "chunk d_in"]]:
        """Return what the SAE encodes: `activation`, or for a transcoder the bound `source`."""
        inputs = vars(self)["source"] if is_transcoder(self.sae) else activation
        return list(iter_sae_chunks(self.sae, inputs))


class _LatentEdit(_SAEEdit):
    """An edit of the latents in the field `latent`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_fixed_directions(self.sae)
        if self.get_settings()["latent"] is None:
            raise TypeError("latent must be an index or a list of indices, got None.")
        self._set_fields(latent=normalize_indices("latent", self.get_settings()["latent"]))
        validate_integer("latent", max(self._get_latents()), high=self.sae.cfg.d_sae - 1)

    def replace_units(
        self, sample_units: UnitSampler, get_unit_count: Callable[[str], int]
    ) -> Self:
        return replace(self, latent=sample_units(self._get_latents(), self.sae.cfg.d_sae))  # type: ignore[call-arg]

    def _get_latents(self) -> tuple[int, ...]:
        latent = self.get_settings()["latent"]
        return latent if isinstance(latent, tuple) else (latent,)


@dataclass(frozen=True)
class Splice(_SAEEdit):
    """Replace the activation by the SAE's reconstruction of it, with no error term.

    To hook its latents or keep the error, use `model.saes`.

    Args:
        sae: An SAE of any hook site, or a transcoder.
        layer: The layer. By default, the one that the SAE was trained on.
        hook: The hook point. By default, the one that the SAE was trained on.
        roles: The roles of the positions to edit.
        tokens: A `TokenSelector`, which replaces `roles`.

    Raises:
        ValueError: The site is neither given nor recorded in the SAE.
    """

    layer: int = None  # type: ignore[assignment]
    roles: tuple[Role, ...] = NON_SYSTEM_ROLES

    def apply(self, activation: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        sae = self.sae
        chunks = [decode_flat(sae, encode_flat(sae, x), x) for x in self._split_inputs(activation)]
        return torch.cat(chunks).to(activation).view(activation.shape)


@dataclass(frozen=True)
class Clamp(_LatentEdit):
    """Set latents to `value`, keeping the other latents and the SAE's error as they are.

    Args:
        sae: An SAE of any hook site, or a transcoder.
        latent: One index, or several, which are all read from the same unedited activation.
        value: Their new value.
        layer: The layer. By default, the one that the SAE was trained on.
        hook: The hook point. By default, the one that the SAE was trained on.
        roles: The roles of the positions to edit.
        tokens: A `TokenSelector`, which replaces `roles`.

    Raises:
        ValueError: A latent is out of range, or the SAE rescales each input.
    """

    latent: int | Iterable[int]
    value: FiniteFloat
    layer: int = None  # type: ignore[assignment]
    roles: tuple[Role, ...] = NON_SYSTEM_ROLES
    strength_name = "value"
    batched_fields = ("latent", "value")

    def get_parameters(self, site_shape: Shape) -> dict[str, Float[Tensor, "row ..."]]:
        return {"latent": torch.tensor([self._get_latents()]), "value": torch.tensor([self.value])}

    def apply(self, activation: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        sae, chunks = self.sae, self._split_inputs(activation)
        chunk_sizes = list(map(len, chunks))
        latents = torch.atleast_2d(torch.as_tensor(self.latent, device=sae.W_dec.device))
        latents = latents.expand(sum(chunk_sizes), -1)
        pairs = zip(chunks, latents.split(chunk_sizes), strict=True)
        current = torch.cat([encode_flat(sae, chunk).gather(1, index) for chunk, index in pairs])
        changes, edited = self.value - current.to(activation), activation.flatten(0, -2)
        for change, index in zip(changes.T, latents.T, strict=True):
            edited = edited + change[:, None] * get_latent_directions(sae, index).to(activation)
        return edited.view(activation.shape)


@dataclass(frozen=True)
class Ablate(_LatentEdit):
    """Subtract what one or several latents add, wherever they fire: `Clamp` at zero.

    Args:
        sae: An SAE of any hook site, or a transcoder.
        latent: One index, or several, which are ablated jointly.
        layer: The layer. By default, the one that the SAE was trained on.
        hook: The hook point. By default, the one that the SAE was trained on.
        roles: The roles of the positions to edit.
        tokens: A `TokenSelector`, which replaces `roles`.

    Raises:
        ValueError: A latent is out of range, or the SAE rescales each input.
    """

    latent: int | Iterable[int]
    layer: int = None  # type: ignore[assignment]
    roles: tuple[Role, ...] = NON_SYSTEM_ROLES

    def get_edits(self) -> tuple[Clamp]:
        return (Clamp(**self.get_settings(), value=0.0),)
