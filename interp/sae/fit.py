"""Fit an SAE to activations with sae_lens's trainer, from its last checkpoint if it has one."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack
from unittest import mock

import torch
from jaxtyping import Float
from pydantic import Field
from sae_lens import SAE, SAETrainer, TopKTrainingSAEConfig, TrainingSAE, TrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training import sae_trainer
from torch import Tensor
from tqdm import tqdm
from transformer_lens import ActivationCache

from interp.core.hook_sites import has_head_axis, is_decoder_site, resolve_hook_name
from interp.sae.batches import BatchLoader
from interp.sae.load import convert_to_inference
from interp.sae.weighted_loss import build_input_transform
from interp.utils.fields import Integer, NonNegativeInt, PositiveFloat, PositiveInt, ValidatedFields
from interp.utils.storage import write_atomically
from interp.utils.validation import validate_integer

_CHECKPOINT_COUNT = 19


@dataclass(frozen=True)
class Recipe(ValidatedFields):
    """The architecture and training hyperparameters that `train_sae` and `fit_sae` accept.

    Raises:
        ValueError: `epochs`, `learning_rate`, `tokens_per_step` or `seed` is out of range.
    """

    d_sae: int | None = None
    """The number of latents. By default, 4 times the width of the activations."""
    k: int | None = None
    """The number of active latents per position. By default, 32."""
    config: Any = None
    """A sae_lens training config, for an architecture other than TopK. Excludes `d_sae` and `k`."""
    epochs: PositiveInt = 10
    """The number of passes over the activations."""
    learning_rate: PositiveFloat = 1e-3
    """The peak learning rate."""
    tokens_per_step: Annotated[Integer, Field(ge=2, description="an integer, 2 or more")] = 512
    """The batch size."""
    seed: NonNegativeInt = 0
    """The seed of the initial weights and of the batch order."""

    def build_architecture(self, d_model: int, hook_name: str) -> dict[str, Any]:
        """Build the sae_lens training config.

        Args:
            d_model: The width of the activations.
            hook_name: The hook point to record in the config's metadata.

        Returns:
            The config as a dictionary.

        Raises:
            TypeError: `config` is not a sae_lens training config, or is combined with `d_sae` or
                `k`.
            ValueError: `d_sae` or `k` is out of range, or `config` has another `d_in` or normalizes
                its input.
        """
        config = self.config
        if config is None:
            d_sae = validate_integer(
                "d_sae", 4 * d_model if self.d_sae is None else self.d_sae, low=1
            )
            k = validate_integer("k", 32 if self.k is None else self.k, low=1, high=d_sae)
            config = TopKTrainingSAEConfig(d_in=d_model, d_sae=d_sae, k=k)
        elif not isinstance(config, TrainingSAEConfig) or (self.d_sae, self.k) != (None, None):
            raise TypeError(
                "config must be a sae_lens training config, such as "
                "JumpReLUTrainingSAEConfig(...), and be passed without d_sae or k."
            )
        if (config.d_in, config.normalize_activations) != (d_model, "none"):
            raise ValueError(
                f"config needs d_in={d_model} and normalize_activations='none': inputs are "
                "normalised for training anyway, and that is folded into the weights."
            )
        settings = config.to_dict()
        metadata = {**settings["metadata"], "hook_name": hook_name}
        return {**settings, "metadata": metadata, "device": "cpu"}


class RecipeKwargs(TypedDict, total=False):
    """The fields of `Recipe`."""

    d_sae: int | None
    k: int | None
    config: Any
    epochs: int
    learning_rate: float
    tokens_per_step: int
    seed: int


def fit_sae(
    activations: Float[Tensor, "token d_model"] | ActivationCache,
    layer: int | None = None,
    *,
    hook_name: str | None = None,
    loss_directions: Float[Tensor, "direction d_model"] | None = None,
    loss_direction_weight: float = 50.0,
    device: str = "cpu",
    progress: bool = True,
    **recipe: Unpack[RecipeKwargs],
) -> SAE:
    """Fit an SAE to activations in memory, and record their hook point in its metadata.

    Args:
        activations: A `[token, d_model]` tensor, or one prompt's cache from `run_with_cache`.
            A cache's position 0 is excluded, as in `train_sae`.
        layer: The layer, for a short `hook_name`.
        hook_name: The hook point, in full ("blocks.5.hook_mlp_out") or short ("mlp_out"). By
            default that of `config.metadata`, or a cache's only one at `layer`. A tensor records
            no hook point, so it needs `hook_name` or `config.metadata`.
        loss_directions: Vectors along which the reconstruction error costs more, such as the
            differences between the activations of paired inputs. A TopK SAE's decoder rows then
            do not have unit norm.
        loss_direction_weight: The squared error along the top singular vector of `loss_directions`
            is multiplied by 1 plus this. For the others, it scales with the squared singular value.
        device: The device to train on.
        progress: Whether to show a progress bar.
        **recipe: The fields of `interp.Recipe`, such as `d_sae`, `k` and `epochs`.

    Returns:
        The inference SAE, with the hook point in `cfg.metadata.hook_name`.

    Raises:
        ValueError: The hook point is missing, ambiguous or not in `layer`, the activations do not
            have one vector per token, or `loss_directions` does not match them or `config`.
    """
    parameters = Recipe(**recipe)
    if hook_name is None and isinstance(parameters.config, TrainingSAEConfig):
        hook_name = parameters.config.metadata.hook_name
    if isinstance(activations, ActivationCache):
        hook_name = _select_cached_hook(activations, hook_name, layer)
        tensor = _get_cached_tokens(activations, hook_name)
    else:
        tensor = activations
    if tensor.ndim != 2:
        raise ValueError(f"activations must be [token, d_model], got {list(tensor.shape)}.")
    if hook_name is None:
        raise ValueError(
            "A tensor records no hook point, and interventions need one to apply the SAE. "
            'Pass hook_name, such as hook_name="resid_post" or hook_name="mlp_out".'
        )
    full_hook_name = resolve_hook_name(hook_name, layer)
    architecture = parameters.build_architecture(tensor.shape[1], full_hook_name)
    inputs, transform = tensor.detach().cpu(), None
    if loss_directions is not None:
        transform = build_input_transform(loss_directions, loss_direction_weight, inputs.shape[1])
        with torch.random.fork_rng(devices=[]):  # Rejects an unsupported config before training.
            transform.fold_into_weights(TrainingSAE.from_dict(architecture))
        inputs = inputs.float() @ transform.matrix
    batches = BatchLoader(lambda _: inputs, 1, parameters.tokens_per_step)
    sae = run_trainer(batches, architecture, parameters, device, None, progress)
    if transform is not None:
        transform.fold_into_weights(sae)
    return sae


def _select_cached_hook(cache: ActivationCache, hook_name: str | None, layer: int | None) -> str:
    if hook_name is None:
        names = [name for name in cache if layer is None or f"blocks.{layer}." in name]
    else:
        names = [name for name in [resolve_hook_name(hook_name, layer)] if name in cache.cache_dict]
    if len(names) != 1:
        raise ValueError(
            f"hook_name={hook_name!r} and layer={layer} match {len(names)} of the cache's hook "
            f"points. Pass one of them as hook_name: {', '.join(names or cache)[:400]}."
        )
    return names[0]


def _get_cached_tokens(cache: ActivationCache, hook_name: str) -> Float[Tensor, "token d_model"]:
    """Return the activations without position 0, whose norm is an outlier in every prompt."""
    tensor = cache[hook_name] if cache.has_batch_dim else cache[hook_name][None]
    tensor = tensor.flatten(-2) if has_head_axis(hook_name) else tensor
    if not is_decoder_site(hook_name):
        return tensor.flatten(0, 1)
    if len(tensor) > 1:
        raise ValueError(
            f"The cache has {len(tensor)} prompts, which may be padded. Pass their tokens as a "
            f"[token, d_model] tensor, with hook_name={hook_name!r}."
        )
    first_position = getattr(cache, "positions", [0])[0]
    return tensor[0, 1:] if first_position == 0 else tensor[0]


def run_trainer(
    batches: BatchLoader,
    architecture: dict[str, Any],
    recipe: Recipe,
    device: str,
    checkpoint_directory: Path | None,
    progress: bool,
) -> SAE:
    """Train on centred inputs of unit variance, so that one learning rate suits every layer."""
    step_count = recipe.epochs * (batches.token_count // batches.batch_size)
    trainer_config = SAETrainerConfig(
        total_training_samples=step_count * batches.batch_size,
        train_batch_size_samples=batches.batch_size,
        lr=recipe.learning_rate,
        lr_end=recipe.learning_rate,
        lr_warm_up_steps=step_count // 20,
        lr_decay_steps=step_count // 3,
        dead_feature_window=50,
        device=device,
        n_checkpoints=_CHECKPOINT_COUNT if checkpoint_directory else 0,
        checkpoint_path=checkpoint_directory and str(checkpoint_directory),
    )
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(recipe.seed)
        sae = TrainingSAE.from_dict(architecture).to(device)
        trainer = SAETrainer(trainer_config, sae, None, save_checkpoint_fn=_commit_checkpoint)
        if checkpoint_directory and (checkpoint_directory / "latest").exists():
            latest = checkpoint_directory / (checkpoint_directory / "latest").read_text()
            sae.load_weights_from_checkpoint(latest)
            trainer.load_trainer_state(latest)
        # The mean can be folded into b_dec only if the SAE subtracts b_dec from its input.
        mean = batches.mean * sae.cfg.apply_b_dec_to_input
        stream = batches.iter_batches(recipe.seed, skip=trainer.n_training_steps)
        trainer.data_provider = ((batch - mean) / batches.std for batch in stream)
        # SAETrainer has no option that disables its progress bar.
        with mock.patch.object(sae_trainer, "tqdm", partial(tqdm, disable=not progress)):
            trainer.fit()
    sae.fold_activation_norm_scaling_factor(1 / batches.std)
    sae.b_dec.data += mean.to(device)
    return convert_to_inference(sae, device)


def _commit_checkpoint(checkpoint_path: Path) -> None:
    """Record a completely written checkpoint as the latest, and delete the earlier ones."""
    write_atomically(checkpoint_path.parent / "latest", checkpoint_path.name.encode())
    for path in checkpoint_path.parent.iterdir():
        if path.is_dir() and path != checkpoint_path:
            shutil.rmtree(path)
