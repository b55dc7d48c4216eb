"""Validate SAEs, and encode activations in chunks so that memory use is bounded."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.core.hook_sites import (
    HookSite,
    RecordKey,
    get_record_key,
    get_recorded_name,
    parse_site_name,
)

_MAX_CHUNK_ELEMENTS = 1 << 24


def validate_sae(sae: Any) -> Any:
    """Return `sae`, or raise TypeError if it is not an SAE, as when arguments are swapped."""
    if not hasattr(sae, "W_dec"):
        raise TypeError(
            f"sae must be an SAE, as from load_sae, not a {type(sae).__name__}. "
            "Check the order of the arguments."
        )
    return sae


def is_transcoder(sae: Any) -> bool:
    """Whether the SAE predicts another hook point than the one that it reads."""
    metadata = validate_sae(sae).cfg.metadata
    return hasattr(sae.cfg, "d_out") or metadata.hook_name_out not in (None, metadata.hook_name)


def get_sae_layer(sae: Any) -> int | None:
    """Return the block whose output the SAE reconstructs, or None for another hook point."""
    key = None if is_transcoder(sae) else get_record_key(sae.cfg.metadata.hook_name or "")
    return key if isinstance(key, int) else None


def validate_sae_layer(sae: Any) -> int:
    """Return `get_sae_layer(sae)`, or raise ValueError if the input is not a block's output."""
    if (layer := get_sae_layer(sae)) is None:
        raise ValueError(
            f"sae must be trained on a block's output, not on {sae.cfg.metadata.hook_name}. "
            'If that is wrong, set sae.cfg.metadata.hook_name, as in "blocks.24.hook_resid_post".'
        )
    return layer


def get_sae_input_key(sae: Any) -> RecordKey:
    """Return the value of `record=` for the activations that the SAE reads."""
    if not (hook_name := validate_sae(sae).cfg.metadata.hook_name):
        raise ValueError(
            "The SAE does not record where it was trained. Set sae.cfg.metadata.hook_name, as in "
            '"blocks.24.hook_resid_post".'
        )
    return get_record_key(hook_name)


def get_sae_output_name(sae: Any) -> Any:
    """Return the hook point that the SAE writes. Only a transcoder's differs from its input."""
    metadata = sae.cfg.metadata
    if is_transcoder(sae) and not (metadata.hook_name and metadata.hook_name_out):
        raise ValueError(
            f"A transcoder needs both hook points, but its cfg.metadata has hook_name="
            f"{metadata.hook_name!r} and hook_name_out={metadata.hook_name_out!r}. Set them, as in "
            '"blocks.5.mlp.hook_in" and "blocks.5.hook_mlp_out".'
        )
    return metadata.hook_name_out or metadata.hook_name


def get_sae_site(sae: Any) -> tuple[str, int | None] | None:
    """Return the short name and the layer of the site that the SAE writes, if it records one."""
    if not (name := get_sae_output_name(validate_sae(sae))):
        return None
    return parse_site_name(get_recorded_name(get_record_key(name)))


def validate_sae_dimensions(sae: Any, width: int, layer: RecordKey | None) -> None:
    """Raise ValueError if the SAE's input has another width, or is recorded as another site."""
    hook_name = validate_sae(sae).cfg.metadata.hook_name
    name = None if layer is None else get_recorded_name(layer)
    if name and hook_name and get_record_key(name) != get_record_key(hook_name):
        source = f"the output of block {layer}" if isinstance(layer, int) else f"those of {name}"
        raise ValueError(
            f"The SAE was trained on {hook_name}, but the activations are {source}. Use the SAE's "
            "layer and hook, or steer along sae.W_dec[latent] at another hook point."
        )
    if sae.cfg.d_in != width:
        raise ValueError(
            f"The SAE has input width {sae.cfg.d_in}, but the activations have width {width}. "
            "Use an SAE trained on this model."
        )


def validate_sae_input(sae: Any, site: HookSite) -> None:
    """Raise ValueError unless the SAE was trained to read `site`."""
    validate_sae_dimensions(sae, math.prod(site.shape), layer=None)
    _validate_same_site(sae.cfg.metadata.hook_name, site)
    if site.follows_norm and sae.cfg.metadata.precedes_output_norm:
        raise ValueError(
            f"The SAE was trained on the output of the module {sae.cfg.metadata.hf_hook_name}, but "
            f"this model normalizes that output before {site.name}, and has no hook point there. "
            "Train an SAE on this hook point with train_sae."
        )


def validate_sae_output(sae: Any, site: HookSite) -> None:
    """Raise ValueError unless the SAE was trained to write `site`."""
    if not is_transcoder(sae):
        return validate_sae_input(sae, site)
    _validate_same_site(get_sae_output_name(sae), site)
    if sae.W_dec.shape[1] != math.prod(site.shape):
        raise ValueError(
            f"The transcoder has output width {sae.W_dec.shape[1]}, but {site.name} has shape "
            f"{list(site.shape)}. Use a transcoder trained on this model."
        )


def validate_sae_model(sae: Any, model: Any) -> RecordKey:
    """Return `get_sae_input_key(sae)`, or raise ValueError if the SAE does not fit `model`."""
    key, sites = get_sae_input_key(sae), model.backbone.hook_sites
    for name, validate_site in (
        (sae.cfg.metadata.hook_name, validate_sae_input),
        (get_sae_output_name(sae), validate_sae_output),
    ):
        if name not in sites:
            raise ValueError(
                f"The SAE was trained on {name}, and the model has no such hook point or layer. "
                "Use an SAE trained on this model."
            )
        validate_site(sae, sites[name])
    return key


def _validate_same_site(trained_name: str | None, site: HookSite) -> None:
    if trained_name and get_record_key(trained_name) != get_record_key(site.name):
        raise ValueError(
            f"The SAE was trained on {trained_name}, not on {site.name}. "
            "Omit layer and hook, or steer along sae.W_dec[latent] at another hook point."
        )


def encode_flat(sae: Any, vectors: Float[Tensor, "token d_in"]) -> Float[Tensor, "token d_sae"]:
    """Encode flat vectors, including for a `hook_z` SAE, which expects a head axis."""
    return sae.encode(_add_head_axis(sae, vectors))


def _add_head_axis(sae: Any, vectors: Float[Tensor, "token d_in"]) -> Tensor:
    return vectors[:, None] if sae.hook_z_reshaping_mode else vectors


def decode_flat(
    sae: Any, latents: Float[Tensor, "token d_sae"], inputs: Float[Tensor, "token d_in"]
) -> Float[Tensor, "token d_out"]:
    """Decode to flat vectors. A transcoder's skip connection reads `inputs`."""
    outputs = sae.decode(latents).reshape(len(latents), -1)
    return outputs + inputs @ sae.W_skip.T if hasattr(sae, "W_skip") else outputs


def validate_fixed_directions(sae: Any) -> None:
    """Raise ValueError if what a latent adds to the SAE's output depends on the input's norm."""
    if sae.cfg.normalize_activations in ("layer_norm", "constant_norm_rescale"):
        raise ValueError(
            "This SAE rescales each input, so a latent has no fixed direction. "
            "Hook its latents within model.saes(sae, use_error_term=True) instead."
        )


def get_latent_directions(
    sae: Any, latents: Int[Tensor, "latent"]
) -> Float[Tensor, "latent d_out"]:
    """Return what one unit of each latent adds to the SAE's output, in float32."""
    directions = sae.W_dec.detach()[latents].float()
    if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False):
        return directions / directions.norm(dim=-1, keepdim=True)
    return directions


def iter_sae_chunks(
    sae: Any, activations: Float[Tensor, "... d_model"]
) -> Iterator[Float[Tensor, "chunk d_model"]]:
    """Yield chunks in the SAE's dtype and device, with at most `_MAX_CHUNK_ELEMENTS` latents."""
    for chunk in activations.flatten(0, -2).split(max(1, _MAX_CHUNK_ELEMENTS // sae.cfg.d_sae)):
        yield chunk.to(sae.W_dec)


@torch.no_grad()
def iter_active_latents(
    sae: Any, activations: Float[Tensor, "token d_model"], indices: Sequence[int] | None = None
) -> Iterator[tuple[Int[Tensor, "firing"], Int[Tensor, "firing"], Float[Tensor, "firing"]]]:
    """Yield the token indices, latents and values of the positive activations, by chunk.

    If `indices` is given, only those rows are encoded, and the token indices refer to `indices`.
    """
    token_count = len(activations if indices is None else indices)
    is_dense = type(sae).__name__ != "TopKSAE" or any(
        hook_point.fwd_hooks for hook_point in sae.hook_points()
    )
    # `sae.encode` allocates several dense tensors, and `_SparseTopKEncoder` only one.
    chunk_size = max(1, _MAX_CHUNK_ELEMENTS * (1 if is_dense else 4) // sae.cfg.d_sae)
    encode = (
        partial(_encode_sparse, sae)
        if is_dense
        else _SparseTopKEncoder(sae, min(token_count, chunk_size))
    )
    for start in range(0, token_count, chunk_size):
        chunk_slice = slice(start, start + chunk_size)
        token_indices, latents, values = encode(
            activations[chunk_slice if indices is None else indices[chunk_slice]].to(sae.W_dec)
        )
        yield token_indices.cpu() + start, latents.cpu(), values.float().cpu()


def _encode_sparse(sae: Any, chunk: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    encoded = encode_flat(sae, chunk)
    token_indices, latents = (encoded > 0).nonzero().T
    return token_indices, latents, encoded[token_indices, latents]


class _SparseTopKEncoder:
    """`_encode_sparse` for a TopK SAE, which reuses one buffer and builds no dense output."""

    def __init__(self, sae: Any, chunk_size: int) -> None:
        self._sae = sae
        self._buffer = sae.W_enc.new_empty(chunk_size, sae.cfg.d_sae)
        self._norms = sae.W_dec.norm(dim=-1) if sae.cfg.rescale_acts_by_decoder_norm else None

    def __call__(self, chunk: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sae, pre_activations = self._sae, self._buffer[: len(chunk)]
        chunk = _add_head_axis(sae, chunk)
        torch.mm(sae.process_sae_in(chunk), sae.W_enc, out=pre_activations).add_(sae.b_enc)
        if self._norms is not None:
            pre_activations.mul_(self._norms)
        values, latents = pre_activations.topk(sae.cfg.k, sorted=False)
        token_indices, ranks = (values > 0).nonzero().T
        return token_indices, latents[token_indices, ranks], values[token_indices, ranks]


def compute_latent_values(
    sae: Any, activations: Float[Tensor, "... d_model"], latent: int | list[int]
) -> Float[Tensor, "..."]:
    """Return the float32 value of `latent` at each token. A list of latents adds an axis."""
    values = torch.cat(
        [encode_flat(sae, chunk)[:, latent].clone() for chunk in iter_sae_chunks(sae, activations)]
    )
    return values.to(activations.device, torch.float32).unflatten(0, activations.shape[:-1])
