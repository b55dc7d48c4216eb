"""The components at one hook site: how ablation changes them, and the edits that do so."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.attribution.component_sites import ComponentSite
from interp.attribution.token_replay import Activations
from interp.backbones.prompts import Prompt
from interp.core.sae_encoding import (
    decode_flat,
    encode_flat,
    get_latent_directions,
    iter_sae_chunks,
)
from interp.core.tokens import Role
from interp.interventions.base import Intervention
from interp.interventions.latents import Ablate, Clamp, Splice
from interp.interventions.offset import Offset
from interp.interventions.replace import Replace
from interp.interventions.scale import Scale
from interp.interventions.token_selector import TokenSelector

_MEAN_ROLES = (Role.IMAGE, Role.PROMPT)


@dataclass(frozen=True, eq=False)
class Baseline:
    """The values that ablation sets at the positions of `sequence` that have `roles`."""

    kind: str
    """One of "zero", "mean" and "paired"."""
    roles: tuple[Role, ...]
    sequence: Prompt

    def get_role_mask(self, roles: Iterable[Role]) -> Bool[Tensor, "pos"]:
        mask = TokenSelector(roles=roles).select(self.sequence, (), 0, len(self.sequence))
        return torch.from_numpy(mask)

    def compute_value(
        self, values: Float[Tensor, "pos ..."], paired_values: Float[Tensor, "pos ..."] | None
    ) -> Float[Tensor, "#pos ..."]:
        """Return what replaces `values`. The mean is that of `Replace("mean")`."""
        if paired_values is not None:
            return paired_values
        if self.kind == "mean":
            return values[self.get_role_mask(_MEAN_ROLES)].mean(0, keepdim=True)
        return torch.zeros_like(values[:1])

    def compute_change(
        self, values: Float[Tensor, "pos ..."], replacement: Float[Tensor, "#pos ..."]
    ) -> Float[Tensor, "pos ..."]:
        """Return `replacement - values`, with 0 at the positions that are not ablated."""
        change = replacement - values
        if self.roles != tuple(Role):
            change[~self.get_role_mask(self.roles)] = 0
        return change


class ModuleComponents:
    """The heads of one layer, or its MLP. It does not keep the activation, which is large."""

    def __init__(
        self,
        site: ComponentSite,
        baseline: Baseline,
        activations: Activations,
        paired_activations: Activations | None,
    ) -> None:
        self.site, self._baseline, self._is_head = site, baseline, site.hook == "z"
        values = self._split(activations[site.name])
        paired = self._split(paired_activations[site.name]) if paired_activations else None
        self._replacement = baseline.compute_value(values, paired)
        self._norms = values.norm(dim=-1)
        self.keys = [("head" if self._is_head else "mlp", x) for x in range(values.shape[1])]
        """The kind and the index of each component."""

    def compute_site_change(self, activation: Float[Tensor, "pos ..."]) -> Float[Tensor, "pos ..."]:
        """Return the change in `activation` when all of the components are ablated."""
        change = self._baseline.compute_change(self._split(activation), self._replacement)
        return change.view(activation.shape)

    def compute_effects(
        self, activation: Float[Tensor, "pos ..."], gradient: Float[Tensor, "pos ..."]
    ) -> Float[Tensor, "pos component"]:
        """Return each component's change times `gradient`."""
        return self._split(self.compute_site_change(activation) * gradient).sum(-1)

    def get_activation(self, column: int) -> Float[Tensor, "pos"]:
        """Return the norm of one component's output."""
        return self._norms[:, column]

    def build_ablation(self, columns: Sequence[int]) -> list[Intervention]:
        """Return the edits that ablate the components at `columns` of `keys`."""
        baseline, units = self._baseline, sorted(columns) if self._is_head else None
        address: Any = {"hook": self.site.hook, "layer": self.site.layer, "units": units}
        tokens = None if baseline.roles == tuple(Role) else TokenSelector(roles=baseline.roles)
        if baseline.kind == "zero":
            return [Scale(0.0, tokens=tokens, **address)]
        value = self._replacement[:, units or 0]
        if baseline.kind == "mean":
            return [Replace(value[0], tokens=tokens, **address)]
        positions = baseline.get_role_mask(baseline.roles).nonzero()[:, 0].tolist()
        return [Replace(value[positions], tokens=TokenSelector(positions=positions), **address)]

    def _split(self, activation: Float[Tensor, "pos ..."]) -> Float[Tensor, "pos component width"]:
        return activation.float() if self._is_head else activation.float()[:, None]


class SAEComponents:
    """The latents of an SAE that are active in the input or in its baseline, then the error."""

    def __init__(
        self,
        site: ComponentSite,
        baseline: Baseline,
        activations: Activations,
        paired_activations: Activations | None,
    ) -> None:
        self.site, self._baseline = site, baseline
        self._site_shape = activations[site.name].shape
        runs = [_decompose(site, run) for run in (activations, paired_activations) if run]
        # A latent of the prompt also changes at other positions when it is set to its mean.
        roles = (*baseline.roles, *_MEAN_ROLES) if baseline.kind == "mean" else baseline.roles
        rows, columns = torch.cat([latents.indices() for latents, _ in runs], dim=1)
        self._indices = columns[baseline.get_role_mask(roles)[rows]].unique()
        (self._latents, self._error), *paired = (
            (latents.index_select(1, self._indices).to_dense().to(error.device), error)
            for latents, error in runs
        )
        paired_latents, paired_error = paired[0] if paired else (None, None)
        self._latent_replacement = baseline.compute_value(self._latents, paired_latents)
        self._error_change = baseline.compute_change(
            self._error, baseline.compute_value(self._error, paired_error)
        )
        self.keys = [*(("latent", index) for index in self._indices.tolist()), ("sae_error", 0)]
        """The kind and the index of each component."""

    def compute_site_change(self, activation: Float[Tensor, "pos ..."]) -> Float[Tensor, "pos ..."]:
        """Return the change in `activation` when all of the components are ablated."""
        return self._compute_change(range(len(self.keys))).to(activation.device)

    def compute_effects(
        self, activation: Float[Tensor, "pos ..."], gradient: Float[Tensor, "pos ..."]
    ) -> Float[Tensor, "pos component"]:
        """Return each component's change times `gradient`."""
        gradient = gradient.flatten(1).to(self._error)
        latent_gradient = gradient @ get_latent_directions(self.site.sae, self._indices).T
        latent_change = self._baseline.compute_change(self._latents, self._latent_replacement)
        error_effect = (self._error_change * gradient).sum(-1, keepdim=True)
        return torch.cat([latent_change * latent_gradient, error_effect], dim=1)

    def get_activation(self, column: int) -> Float[Tensor, "pos"]:
        """Return one latent's value, or the norm of the error."""
        is_error = column == len(self._indices)
        return self._error.norm(dim=-1) if is_error else self._latents[:, column]

    def build_ablation(self, columns: Sequence[int]) -> list[Intervention]:
        """Return the edits that ablate the components at `columns` of `keys` jointly."""
        site, kind, roles = self.site, self._baseline.kind, self._baseline.roles
        has_error = len(self._indices) in columns
        if site.is_editable:  # These edits also apply to other inputs.
            if kind == "zero" and not has_error:
                return [Ablate(site.sae, self._indices[list(columns)].tolist(), roles=roles)]
            if kind == "zero" and len(columns) == 1:
                return [Splice(site.sae, roles=roles)]
            if kind == "mean" and not has_error and len(columns) == 1:
                value = float(self._latent_replacement[0, columns[0]])
                return [Clamp(site.sae, self.keys[columns[0]][1], value, roles=roles)]
        return [build_offset(site, self._compute_change(columns))]

    def _compute_change(self, columns: Sequence[int]) -> Float[Tensor, "pos ..."]:
        selected = [column for column in columns if column < len(self._indices)]
        latent_change = self._baseline.compute_change(
            self._latents[:, selected], self._latent_replacement[:, selected]
        )
        change = latent_change @ get_latent_directions(self.site.sae, self._indices[selected])
        if len(selected) < len(columns):
            change += self._error_change
        return change.view(self._site_shape)


Components = ModuleComponents | SAEComponents


def build_offset(site: ComponentSite, change: Float[Tensor, "pos ..."]) -> Offset:
    """Return the edit that adds `change` at the first positions of a sequence."""
    tokens = TokenSelector(positions=range(len(change)))
    return Offset(change, hook=site.hook, layer=site.layer, tokens=tokens)


@torch.no_grad()
def _decompose(
    site: ComponentSite, activations: Activations
) -> tuple[Float[Tensor, "pos d_sae"], Float[Tensor, "pos width"]]:
    """Return the latents as a sparse tensor on the CPU, and the error on the SAE's device."""
    latents, reconstructions = [], []
    for chunk in iter_sae_chunks(site.sae, activations[site.input_name].flatten(1)):
        encoded = encode_flat(site.sae, chunk)
        latents.append((encoded.cpu() if encoded.is_mps else encoded).float().to_sparse().cpu())
        reconstructions.append(decode_flat(site.sae, encoded, chunk).float())
    reconstruction = torch.cat(reconstructions)
    error = activations[site.name].flatten(1).to(reconstruction) - reconstruction
    return torch.cat(latents).coalesce(), error
