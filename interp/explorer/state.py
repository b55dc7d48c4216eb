"""The explorer's selections, as immutable values."""

from dataclasses import dataclass, field
from typing import Any, Literal

from interp.backbones.prompts import Box
from interp.core.hook_sites import get_site_name, is_decoder_site
from interp.core.sae_encoding import get_sae_site
from interp.interventions.base import Intervention
from interp.interventions.latents import Ablate
from interp.interventions.scale import Scale
from interp.interventions.steer import Steer


@dataclass(frozen=True)
class Edit:
    """Ablations and steering vectors that apply jointly.

    Attributes:
        latents: The ablated latents.
        heads: The layer and the index of each ablated head.
        steers: The latent and the strength of each steering vector.
    """

    latents: tuple[int, ...] = ()
    heads: tuple[tuple[int, int], ...] = ()
    steers: tuple[tuple[int, float], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.latents or self.heads or self.steers)

    def __str__(self) -> str:
        latents = f"latent{'s' * (len(self.latents) > 1)} {', '.join(map(str, self.latents))}"
        return "; ".join(
            [
                *([f"ablate {latents}"] if self.latents else []),
                *(f"ablate head {layer}.{head}" for layer, head in self.heads),
                *(f"steer latent {latent} by {strength:+g}" for latent, strength in self.steers),
            ]
        )

    def build_interventions(self, sae: Any) -> list[Intervention]:
        return [
            *([Ablate(sae, list(self.latents))] if self.latents else []),
            *(Scale(0.0, hook="z", layer=layer, units=[head]) for layer, head in self.heads),
            *(
                Steer(sae.W_dec[latent], **_get_steer_arguments(sae, strength))
                for latent, strength in self.steers
            ),
        ]

    def format_interventions(self, sae: Any, sae_name: str) -> list[str]:
        """Return a Python expression for each item of `build_interventions`."""
        expressions = [f"interp.Ablate({sae_name}, {list(self.latents)})"] if self.latents else []
        for layer, head in self.heads:
            expressions.append(f'interp.Scale(0.0, hook="z", layer={layer}, units=[{head}])')
        for latent, strength in self.steers:
            arguments = _get_steer_arguments(sae, strength).items()
            keywords = ", ".join(f"{name}={value!r}" for name, value in arguments)
            expressions.append(f"interp.Steer({sae_name}.W_dec[{latent}], {keywords})")
        return expressions


@dataclass(frozen=True)
class State:
    """Everything that determines what the explorer displays.

    Attributes:
        example_index: The selected example.
        token_index: The first token of the selected word.
        latent: The selected latent.
        shading: Whether the word's attribution or the latent's activation shades the example.
        search: The text or the image box that latents are searched by.
        edit: The edit whose text is compared with the baseline.
        sweep_count: The number of examples to run `edit` on, if that was requested.
        sweep_category: The object class whose mentions the sweep counts, if any.
        latent_to_label: The latent that the model was asked to label.
    """

    example_index: int = 0
    token_index: int | None = None
    latent: int | None = None
    shading: Literal["word", "latent"] = "word"
    search: str | Box | None = None
    edit: Edit = field(default_factory=Edit)
    sweep_count: int | None = None
    sweep_category: str | None = None
    latent_to_label: int | None = None


def is_decoder_sae(sae: Any) -> bool:
    """Return whether `sae` writes to the decoder, and not to the vision tower or the projector."""
    site = None if sae is None else get_sae_site(sae)
    return site is not None and is_decoder_site(get_site_name(*site))


def _get_steer_arguments(sae: Any, strength: float) -> dict[str, Any]:
    hook, layer = get_sae_site(sae) or ("resid_post", None)
    arguments: dict[str, Any] = {"layer": layer, "strength": strength, "norm_scaled": True}
    if hook != "resid_post":
        arguments["hook"] = hook
    return arguments if is_decoder_sae(sae) else {**arguments, "roles": "image"}
