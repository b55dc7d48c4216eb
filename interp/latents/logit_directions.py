"""Residual-stream directions that measure a latent's direct effect on a token's logit."""

from typing import Any

from jaxtyping import Float
from torch import Tensor

from interp.backbones.norms import get_norm_gain
from interp.backbones.weights import get_parameter
from interp.core.sae_encoding import get_sae_output_name, get_sae_site
from interp.hooked_vlm.model import HookedVLM

_RESIDUAL_HOOKS = ("projector.out", "embed", "resid_pre", "resid_mid", "resid_post", "deepstack")
_SUBLAYER_HOOKS = ("z", "attn_out", "mlp.post", "mlp_out")


def writes_residual_stream(sae: Any) -> bool:
    """Whether the SAE's output reaches the residual stream by a linear map, up to a scale."""
    hook, _ = get_sae_site(sae) or ("resid_post", None)
    return hook in (*_RESIDUAL_HOOKS, *_SUBLAYER_HOOKS)


def get_residual_projection(model: HookedVLM, sae: Any) -> Float[Tensor, "d_out d_model"] | None:
    """Return the matrix from the SAE's output to the residual stream, or None for the identity.

    A norm after the attention or the MLP contributes its gain, but not its input-dependent scale.

    Raises:
        ValueError: The SAE's output has no direct path to the logits.
    """
    if not writes_residual_stream(sae):
        raise ValueError(
            f"A latent at {get_sae_output_name(sae)} has no direct effect on the logits. Measure "
            "its total effect with Ablate."
        )
    hook, layer = get_sae_site(sae) or ("resid_post", None)
    if layer is None or hook not in ("z", "mlp.post"):
        return None
    block, paths = model.backbone.decoder.layers[layer], model.backbone.block_paths[layer]
    path, norm_path = (
        (paths.attn_out, paths.ln1_post) if hook == "z" else (paths.mlp_out, paths.ln2_post)
    )
    weight = get_parameter(block.get_submodule(path), "weight").T.float()
    gain = get_norm_gain(block.get_submodule(norm_path)) if norm_path else paths.residual_multiplier
    return (weight * gain).to(sae.W_dec)


def compute_direct_path_scale(model: HookedVLM, sae: Any) -> float:
    """Return the constant factor on the SAE's output, on its direct path to the final norm."""
    hook, layer = get_sae_site(sae) or ("resid_post", None)
    start = 0 if layer is None else layer + (hook in ("resid_post", "deepstack"))
    multiplier = model.backbone.embedding_multiplier if hook == "projector.out" else 1
    return multiplier * model.backbone.compute_stream_scale(start)


def get_centered_logit_directions(model: HookedVLM, tokens: Any) -> Float[Tensor, "... d_model"]:
    """Return the directions that give each token's logit minus the mean logit of the vocabulary.

    Softmax is invariant to a constant added to every logit, so that component is not an effect.

    Args:
        model: The model whose final norm and unembedding define the logits.
        tokens: A token's text, a token id or a tensor of token ids.

    Returns:
        Float32 vectors to multiply with a residual vector divided by the final norm's scale.
    """
    directions = model.tokens_to_residual_directions(tokens).float()
    mean_direction = model.W_U.mean(-1).to(directions) * model.ln_final.weight
    mean_direction = mean_direction * model.backbone.behavior.logit_scale
    return model.backbone.center_vectors(directions - mean_direction)
