"""Grids of one kind of edit, each timed beside a `Steer` grid of the same size.

Both grids edit the same layers and token roles, and every text has the same number of tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from models import MEAN_LENGTH, GreedyWithoutEos

import interp

ROLES = ("prompt", "generated")


@dataclass(frozen=True)
class SoftClip(interp.ActivationEdit):
    """A user's edit. It declares no `batched_fields`, so each condition is a separate call."""

    limit: float

    def apply(self, activation):
        return self.limit * torch.tanh(activation / self.limit)


# Each factory takes the model, and returns a `build_condition` for `sweep_grid`.


def create_steer_builder(model):
    def build_steer(layer, index):
        direction = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(index))
        return interp.Steer(direction, layer, 0.2, ROLES, norm_scaled=True)

    return build_steer


def create_head_builder(model):
    return lambda layer, index: interp.Scale(0, hook="z", layer=layer, units=index, tokens=ROLES)


def create_neuron_builder(model):
    return lambda layer, index: interp.Scale(
        0, hook="mlp.post", layer=layer, units=index, tokens=ROLES
    )


def create_attention_builder(model):
    return lambda layer, index: interp.AttentionEdit(
        queries=ROLES, keys="image", layer=layer, gain=0.1 * (index + 1)
    )


def create_custom_builder(model):
    return lambda layer, index: SoftClip(4.0 * (index + 1), layer=layer, tokens=ROLES)


def create_clamp_builder(model):
    """The SAE has random weights in the model's dtype. At width 4,096 it has the size of SSL's."""
    from sae_lens import TopKSAE, TopKSAEConfig

    cfg = model.cfg
    sae = TopKSAE(
        TopKSAEConfig(
            d_in=cfg.d_model,
            d_sae=32 * cfg.d_model,
            k=cfg.d_model // 16,
            device=str(cfg.device),
            dtype=str(cfg.dtype).removeprefix("torch."),
        )
    )
    return lambda layer, index: interp.Clamp(sae, index, 8.0, layer, ROLES)


@dataclass(frozen=True)
class EditJob:
    """A grid of `n_layers` evenly spaced layers by `n_variants` edits."""

    create_builder: Callable
    n_images: int
    max_new_tokens: int
    n_layers: int
    n_variants: int

    def run(self, model, images, build_condition):
        """Return every generation of the grid, including its unedited baseline."""
        spacing = model.cfg.n_layers / self.n_layers
        layers = [int((index + 0.5) * spacing) for index in range(self.n_layers)]
        result = interp.sweep_grid(
            model,
            images[: self.n_images],
            build_condition,
            {"layer": layers, "index": range(self.n_variants)},
            decoding=GreedyWithoutEos(tuple(sorted(model.vocabulary.eos_token_ids))),
            max_new_tokens=self.max_new_tokens,
            store=False,
            progress=False,
        )
        return [output for outputs in result.generations.values() for output in outputs]


def _build_jobs(image_count, max_new_tokens, variant_count):
    factories = {
        "heads": create_head_builder,
        "neurons": create_neuron_builder,
        "attention": create_attention_builder,
        "custom": create_custom_builder,
    }
    sizes = image_count, max_new_tokens
    jobs = {name: EditJob(factory, *sizes, 4, variant_count) for name, factory in factories.items()}
    # An SAE belongs to one layer.
    return jobs | {"clamp": EditJob(create_clamp_builder, *sizes, 1, 4 * variant_count)}


CPU_EDIT_JOBS = _build_jobs(4, 48, 4)
GPU_EDIT_JOBS = _build_jobs(6, MEAN_LENGTH, 8)
