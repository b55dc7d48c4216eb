"""Load a Gemma Scope 2 SAE or transcoder from a directory. sae_lens needs the hub."""

import re
from pathlib import Path

from sae_lens import SAE
from safetensors.torch import load_file

from interp.core.hook_sites import get_site_name
from interp.data.json_files import read_object

GEMMA_SCOPE_WEIGHTS = "params.safetensors"
_HOOKS_BY_MODULE = {
    "output": "resid_post",
    "self_attn.o_proj.input": "z",
    "pre_feedforward_layernorm.output": "mlp.in",
    "post_feedforward_layernorm.output": "mlp_out",
}
_HOOKS_BY_DIRECTORY = {
    "resid_post": ["resid_post"],
    "attn_out": ["z"],
    "mlp_out": ["mlp_out"],
    "transcoder": ["mlp.in", "mlp_out"],
}
_PARAMETER_NAMES = {"w_enc": "W_enc", "w_dec": "W_dec", "affine_skip_connection": "W_skip"}


def load_gemma_scope(directory: Path, device: str) -> SAE:
    """Load the JumpReLU SAE or transcoder in `directory`, in float32.

    Raises:
        ValueError: The files have another layout or architecture, or name no known hook point.
    """
    config_path = directory / "config.json"
    config = read_object(config_path) if config_path.exists() else {}
    hook_names = _get_hook_names(directory.absolute(), config)
    tensors = load_file(directory / GEMMA_SCOPE_WEIGHTS)
    weights = {_PARAMETER_NAMES.get(name, name): tensor.float() for name, tensor in tensors.items()}
    if (
        config.get("architecture", "jump_relu") != "jump_relu"
        or weights.keys() - {"W_skip"} != {"W_enc", "W_dec", "b_enc", "b_dec", "threshold"}
        or weights["W_dec"].ndim != 2
    ):
        shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
        raise ValueError(
            f"{directory} is not a single-layer JumpReLU SAE of Gemma Scope 2: it has architecture "
            f"{config.get('architecture')!r} and the tensors {shapes}. Pass another directory."
        )
    d_in, d_sae = weights["W_enc"].shape
    metadata = {"hook_name": hook_names[0], "model_name": config.get("model_name")}
    settings = {"architecture": "jumprelu", "d_in": d_in, "d_sae": d_sae, "metadata": metadata}
    if len(hook_names) == 2:
        metadata["hook_name_out"] = hook_names[1]
        skip = "skip_" * ("W_skip" in weights)
        settings |= {"architecture": f"jumprelu_{skip}transcoder", "d_out": len(weights["b_dec"])}
    if "W_skip" in weights:  # The file has [d_in, d_out].
        weights["W_skip"] = weights["W_skip"].T.contiguous()
    sae = SAE.from_dict({**settings, "apply_b_dec_to_input": False, "device": "meta"})
    sae.load_state_dict(weights, assign=True)
    return sae.to(device)


def validate_single_layer(release: str, sae_id: str) -> None:
    """Raise ValueError for a cross-layer transcoder, whose decoders sae_lens adds together."""
    if re.search(r"\bclt\b", f"{release} {sae_id}".replace("_", " ")):
        raise ValueError(
            f"{release} {sae_id} is a cross-layer transcoder, which writes to several layers. It "
            "would be applied at one. Load a per-layer transcoder."
        )


def _get_hook_names(directory: Path, config: dict[str, str]) -> list[str]:
    """Return the input's name, and a transcoder's output's: from `config`, or else the path."""
    if modules := [config[x] for x in ("hf_hook_point_in", "hf_hook_point_out") if config.get(x)]:
        matches = [re.search(r"layers\.(\d+)\.(.+)", module) for module in dict.fromkeys(modules)]
        sites = [(_HOOKS_BY_MODULE.get(x[2]), x[1]) if x else (None, "") for x in matches]
    else:
        match = re.match(r"layer_(\d+)_", directory.name)
        hooks = _HOOKS_BY_DIRECTORY.get(directory.parent.name.removesuffix("_all"), [])
        sites = [(hook, match[1]) for hook in hooks if match]
    names = [get_site_name(hook, int(layer)) for hook, layer in sites if hook]
    if not names or len(names) != len(sites):
        raise ValueError(
            f"The hook point of {directory} is unknown: its config.json names {modules}. Keep the "
            "release's config.json, or its layout, as in resid_post/layer_17_width_16k_l0_medium."
        )
    return names
