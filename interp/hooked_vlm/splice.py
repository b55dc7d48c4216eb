"""An SAE or a transcoder in the forward pass, with hook points under sae_lens's names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.hook_sites import is_attention_matrix, is_decoder_site
from interp.core.sae_encoding import (
    decode_flat,
    encode_flat,
    get_sae_output_name,
    validate_sae,
    validate_sae_dimensions,
    validate_sae_model,
)
from interp.core.tokens import Role
from interp.hooked_vlm.hooks import HookRoot
from interp.hooked_vlm.points import VLMHookPoint


@contextmanager
def attach_sae(
    model: HookRoot, sae: Any, name: str | None, use_error_term: bool, roles: Sequence[Role]
) -> Iterator[None]:
    """Within the context, the SAE reads hook point `name` and writes its own output point."""
    trained_name, output_name = validate_sae(sae).cfg.metadata.hook_name, get_sae_output_name(sae)
    if not (name := name or trained_name):
        raise ValueError("The SAE does not record where it was trained. Pass hook_name=.")
    if output_name == trained_name:
        output_name = name
    elif name != trained_name:
        raise ValueError(
            f"The transcoder maps {trained_name} to {output_name}, so it cannot take "
            f"hook_name={name!r}. Set hook_name and hook_name_out in its cfg.metadata."
        )
    for site_name in model.hook_names([name, output_name]):
        if not is_decoder_site(site_name) or is_attention_matrix(site_name):
            raise ValueError(f"{site_name} does not support an SAE. Use a decoder hook point.")
    if name == trained_name:
        validate_sae_model(sae, model)
    if f"{name}.hook_sae_recons" in model.hook_dict:
        raise ValueError(f"{name} has an SAE already. Use another hook point.")
    splice = _Splice(sae, name, use_error_term, roles)
    points = {point_name: VLMHookPoint() for point_name in splice.point_names}
    for point_name, point in points.items():
        point.name = point_name
    model.hook_dict.update(points)
    model.mod_dict.update(points)
    try:
        with model.hooks([(name, splice.read), (output_name, splice.write)]):
            yield
    finally:
        for point_name in points:
            del model.hook_dict[point_name], model.mod_dict[point_name]


class _Splice:
    def __init__(self, sae: Any, name: str, use_error_term: bool, roles: Sequence[Role]) -> None:
        self._sae, self._roles = sae, roles
        suffixes = ("acts_post", "recons", "error")[: 2 + use_error_term]
        self.point_names = [f"{name}.hook_sae_{suffix}" for suffix in suffixes]
        self._inputs: dict[tuple[int, ...], Tensor] = {}

    def read(self, activation: Tensor, hook: VLMHookPoint) -> None:
        validate_sae_dimensions(self._sae, activation[0, 0].numel(), layer=None)
        self._inputs[_get_span_key(hook)] = activation.flatten(2).to(self._sae.W_dec).clone()

    def write(self, activation: Tensor, hook: VLMHookPoint) -> Tensor:
        inputs, view, observer = (
            self._inputs.pop(_get_span_key(hook)),
            hook.get_view(),
            hook.observer,
        )
        latents_name, output_name, *error_names = self.point_names
        conditions = [span.condition for span in view.spans]
        assert observer is not None
        latents = encode_flat(self._sae, inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
        outputs = self._decode(observer.observe(latents_name, latents, conditions, view), inputs)
        outputs = observer.observe(
            output_name, self._reshape(outputs, activation), conditions, view
        )
        for name in error_names:
            with torch.no_grad():
                unedited = encode_flat(self._sae, inputs.flatten(0, 1)).view(latents.shape)
                unedited = self._reshape(self._decode(unedited, inputs), activation)
                error = activation.to(outputs).view_as(outputs) - unedited
            error.requires_grad_(torch.is_grad_enabled())
            outputs = outputs + observer.observe(name, error, conditions, view)
        is_selected = hook.at(self._roles).view(*activation.shape[:2], *[1] * (activation.ndim - 2))
        return torch.where(is_selected, outputs.to(activation).view_as(activation), activation)

    def _decode(self, latents: Float[Tensor, "batch pos d_sae"], inputs: Tensor) -> Tensor:
        outputs = decode_flat(self._sae, latents.flatten(0, 1), inputs.flatten(0, 1))
        return outputs.unflatten(0, latents.shape[:2])

    def _reshape(self, outputs: Float[Tensor, "batch pos d_out"], activation: Tensor) -> Tensor:
        """An SAE of `hook_z` has a head axis in its output, as in sae_lens."""
        return outputs.view(activation.shape) if self._sae.hook_z_reshaping_mode else outputs


def _get_span_key(hook: VLMHookPoint) -> tuple[int, ...]:
    """Identify the tokens of a call, which may be one of several between the two points."""
    span = hook.get_view().spans[0]
    return span.request_index, id(span.prompt), id(span.generated_ids), span.start
