"""Load an SAE saved by sae_lens or by sparsify, or one of Gemma Scope 2."""

import re
import tempfile
from pathlib import Path, PurePosixPath

from huggingface_hub import snapshot_download
from sae_lens import SAE, TrainingSAE
from sae_lens.constants import ACTIVATION_SCALER_CFG_FILENAME, ACTIVATION_WHITENING_FILENAME
from sae_lens.loading.pretrained_sae_loaders import sparsify_disk_loader
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
from sae_lens.registry import SAE_CLASS_REGISTRY, SAE_TRAINING_CLASS_REGISTRY
from sae_lens.training.activation_scaler import ActivationScaler

from interp.data.json_files import read_object
from interp.sae.gemma_scope import GEMMA_SCOPE_WEIGHTS, load_gemma_scope, validate_single_layer
from interp.utils.storage import PathLike

_SAE_LENS_WEIGHTS, _SPARSIFY_WEIGHTS = "sae_weights.safetensors", "sae.safetensors"
_WEIGHT_FILES = (_SAE_LENS_WEIGHTS, _SPARSIFY_WEIGHTS, GEMMA_SCOPE_WEIGHTS)
_CONFIG_FILES = ("cfg.json", ACTIVATION_SCALER_CFG_FILENAME, ACTIVATION_WHITENING_FILENAME)
_EXTERNAL_NORMALIZATIONS = ("expected_average_only_in", "covariance_whitening")
"""Values of `normalize_activations` that sae_lens's trainer applies, and the SAE does not."""

# sparsify names each directory after the module whose output the SAE was trained on.
_VISION_BLOCK = re.compile(r"(?:^|\.)(?:vision_\w+|visual|vit)\.(?:.*\.)?layers\.(\d+)$")
_NON_DECODER_MODULE = re.compile(
    r"(?:^|\.)(?:vision_\w+|visual|vit|audio_\w+|encoder|qformer|connector|\w*resampler)\."
)


def load_sae(source: PathLike, subfolder: str | None = None, *, device: str = "cpu") -> SAE:
    """Load an SAE in float32, since 16 bits would change which latents are active.

    A sae_lens training checkpoint is converted to an inference SAE that takes raw activations.

    Args:
        source: A directory, a hub repository or the name of a sae_lens release.
        subfolder: The subdirectory or the release's SAE id, where `source` has several SAEs.
        device: The device to load the weights on.

    Returns:
        The SAE, with its hook point in `cfg.metadata.hook_name`.

    Raises:
        FileNotFoundError: `source` contains no SAE.
        ValueError: `source` contains several SAEs, or the architecture, the input scale or a
            sparsify SAE's hook point is unknown.
    """
    root = Path(source).expanduser()
    if not root.is_dir() and source in get_pretrained_saes_directory():
        validate_single_layer(str(source), subfolder or "")
        sae = SAE.from_pretrained(source, subfolder, device, "float32")
        _validate_normalization(sae, source)
        return sae
    if not root.is_dir():
        root = _download_repository(source, subfolder)
    directory = root / (subfolder or "")
    weight_paths = [path for name in _WEIGHT_FILES for path in sorted(directory.rglob(name))]
    if not weight_paths:
        raise FileNotFoundError(
            f"{Path(source, subfolder or '')} contains no SAE. Pass a directory with cfg.json and "
            f"{' or '.join(_WEIGHT_FILES)}."
        )
    if len(weight_paths) > 1:
        choices = ", ".join(str(path.parent.relative_to(root)) for path in weight_paths)
        raise ValueError(f"{source} has several SAEs. Pass one of these as subfolder: {choices}.")
    [weight_path] = weight_paths
    loaders = dict(
        zip(_WEIGHT_FILES, (_load_sae_lens, _load_sparsify, load_gemma_scope), strict=True)
    )
    return loaders[weight_path.name](weight_path.parent, device)


def convert_to_inference(training_sae: TrainingSAE, device: str) -> SAE:
    """Return the inference SAE of `training_sae`, such as a JumpReLU SAE for BatchTopK."""
    with tempfile.TemporaryDirectory() as directory:
        # sae_lens folds the decoder norms and converts thresholds only when it saves.
        training_sae.save_inference_model(directory)
        return SAE.load_from_disk(directory, device)


def _load_sae_lens(directory: Path, device: str) -> SAE:
    architecture = read_object(directory / "cfg.json").get("architecture", "standard")
    if architecture in SAE_CLASS_REGISTRY:
        sae = SAE.load_from_disk(directory, device, "float32")
    elif architecture in SAE_TRAINING_CLASS_REGISTRY:
        sae = convert_to_inference(TrainingSAE.load_from_disk(directory, "cpu", "float32"), device)
    else:
        raise ValueError(
            f"{directory} has architecture {architecture!r}, which is not one of "
            f"{', '.join(SAE_CLASS_REGISTRY)}. Import the package that registers it with sae_lens."
        )
    scaler_path = directory / ACTIVATION_SCALER_CFG_FILENAME
    if sae.cfg.normalize_activations in _EXTERNAL_NORMALIZATIONS and scaler_path.exists():
        _fold_scaler(sae, scaler_path)
    _validate_normalization(sae, directory)
    return sae


def _fold_scaler(sae: SAE, scaler_path: Path) -> None:
    """Fold the trainer's input normalization into the weights, leaving the latents unchanged."""
    scaler = ActivationScaler()
    scaler.load(scaler_path)
    if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False):
        # The latents depend on the decoder norms, which the folds below change.
        sae.fold_W_dec_norm()
        sae.cfg.rescale_acts_by_decoder_norm = False
    if whitening := scaler.whitening:
        sae.fold_activation_whitening(whitening.mean, whitening.matrix, whitening.inverse_matrix)
    if scaler.scaling_factor is not None:
        sae.fold_activation_norm_scaling_factor(scaler.scaling_factor)


def _validate_normalization(sae: SAE, source: PathLike) -> None:
    if sae.cfg.normalize_activations in _EXTERNAL_NORMALIZATIONS:
        raise ValueError(
            f"{source} has normalize_activations={sae.cfg.normalize_activations!r}, but not the "
            "input scale, so its latents would be wrong. Load a directory that also has the "
            f"trainer's {ACTIVATION_SCALER_CFG_FILENAME}. If the scale is already folded into the "
            'weights, set normalize_activations to "none" in cfg.json.'
        )


def _load_sparsify(directory: Path, device: str) -> SAE:
    if "layers" not in directory.name:
        directory = directory.resolve()  # A path such as "." has no name.
    vision_block = _VISION_BLOCK.search(directory.name)
    is_decoder_module = not _NON_DECODER_MODULE.search(directory.name) and re.search(
        r"layers[._]\d|^embed_tokens$", directory.name
    )
    if not (vision_block or is_decoder_module):
        raise ValueError(
            f"The directory name {directory.name!r} is not that of a hook point, and a sparsify "
            "SAE has no other record of it. Name the directory after the module, as in "
            "model.layers.24, model.layers.24.mlp or vision_model.encoder.layers.3."
        )
    sae = SAE.load_from_disk(directory, device, "float32", sparsify_disk_loader)
    if vision_block:
        sae.cfg.metadata.hook_name = f"vision_blocks.{vision_block[1]}.hook_resid_post"
    elif sae.cfg.metadata.hook_name.endswith(("hook_attn_out", "hook_mlp_out")):
        # In Gemma 3, for example, these hook points follow a norm that the module excludes.
        sae.cfg.metadata.hf_hook_name = directory.name
        sae.cfg.metadata.precedes_output_norm = True
    return sae


def _download_repository(source: PathLike, subfolder: str | None) -> Path:
    if not isinstance(source, str) or source.count("/") != 1 or source[0] in "./~":
        raise FileNotFoundError(
            f"{source} is not a directory. Pass a directory, a hub id or a sae_lens release."
        )
    names = [f"*{name}" for name in (*_CONFIG_FILES, _SAE_LENS_WEIGHTS, _SPARSIFY_WEIGHTS)]
    # A Gemma Scope repository has hundreds of SAEs, so only `subfolder`'s own files match.
    names += ["config.json", GEMMA_SCOPE_WEIGHTS]
    patterns = [str(PurePosixPath(subfolder or "", name)) for name in names]
    try:
        return Path(snapshot_download(source, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{source} is not a directory, and downloading it from the hub failed: {error}"
        ) from error
