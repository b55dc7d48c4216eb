"""Resolve the `components` argument to hook sites."""

from typing import Any, NamedTuple

from interp.core.hook_sites import get_site_name, is_decoder_site
from interp.core.sae_encoding import (
    get_sae_site,
    is_transcoder,
    validate_fixed_directions,
    validate_sae_model,
)
from interp.hooked_vlm.model import HookedVLM

_HOOKS_BY_COMPONENT = {"head": "z", "mlp": "mlp_out"}


class ComponentSite(NamedTuple):
    """Where the heads of a layer, its MLP, or an SAE's latents and error write."""

    hook: str
    layer: int | None
    input_name: str
    """The site that an SAE reads. Only a transcoder's differs from `name`."""
    sae: Any = None
    sae_index: int | None = None
    is_editable: bool = True
    """Whether `Ablate` takes the SAE. A transcoder must read and write within one stage."""

    @property
    def name(self) -> str:
        return get_site_name(self.hook, self.layer)


def resolve_sites(model: HookedVLM, components: Any) -> list[ComponentSite]:
    """Return the sites of `components`, which holds "head", "mlp" and SAEs."""
    items = [components] if not isinstance(components, list | tuple | set) else components
    sites: list[ComponentSite] = []
    for item in dict.fromkeys(items):
        if hasattr(item, "W_dec"):
            sae_index = sum(site.sae is not None for site in sites)
            sites.append(_resolve_sae_site(model, item, sae_index))
        elif hook := _HOOKS_BY_COMPONENT.get(item):
            layers = range(len(model.blocks))
            sites += [ComponentSite(hook, layer, get_site_name(hook, layer)) for layer in layers]
        else:
            raise ValueError(f"components may hold 'head', 'mlp' and SAEs; got {item!r}.")
    if not sites:
        raise ValueError("components is empty. Pass 'head', 'mlp' or an SAE.")
    return sites


def _resolve_sae_site(model: HookedVLM, sae: Any, sae_index: int) -> ComponentSite:
    input_name, site = sae.cfg.metadata.hook_name, get_sae_site(sae)
    if not (site and is_decoder_site(input_name) and is_decoder_site(get_site_name(*site))):
        raise ValueError(
            "An SAE in components needs a hook point of the decoder, but its hook_name is "
            f"{input_name!r}. If that is wrong, set sae.cfg.metadata.hook_name."
        )
    validate_sae_model(sae, model)
    validate_fixed_directions(sae)
    output_name, sites = get_site_name(*site), model.backbone.hook_sites
    input_name = input_name if is_transcoder(sae) else output_name
    is_editable = sites[input_name].stage == sites[output_name].stage
    return ComponentSite(*site, input_name, sae, sae_index, is_editable)
