"""Train an SAE on one of a model's hook points."""

import dataclasses
import math
import shutil
from collections.abc import Iterable
from typing import Any, Unpack

from filelock import FileLock
from sae_lens import SAE

from interp.core.hook_sites import get_recorded_name, is_decoder_site, parse_site_name
from interp.data.arguments import ExampleInputs, normalize_examples
from interp.hooked_vlm.arguments import Prompts
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.base import Interventions
from interp.latents.store import (
    ActivationStore,
    get_token_states,
    resolve_record_key,
    store_activations,
)
from interp.runs.options import DecodingRunKwargs
from interp.sae.batches import BatchLoader
from interp.sae.evaluate import DEFAULT_ROLES, evaluate_sae
from interp.sae.fit import Recipe, RecipeKwargs, run_trainer
from interp.utils.storage import hash_values
from interp.utils.validation import validate_integer

_MAX_HELD_OUT_IMAGES = 100


class TrainKwargs(RecipeKwargs, DecodingRunKwargs, total=False):
    """The fields of `Recipe`, and the options of `store_activations`."""

    prompt: Prompts
    interventions: Interventions


def train_sae(
    model: HookedVLM,
    images: ExampleInputs,
    layer: int | None = None,
    *,
    hook: str = "resid_post",
    roles: str | Iterable[str] = DEFAULT_ROLES,
    held_out: int | None = None,
    **options: Unpack[TrainKwargs],
) -> SAE:
    """Caption images, and fit an SAE to the activations of one hook point.

    Activations and checkpoints are written to the cache directory, so an interrupted call resumes.

    Args:
        model: The model to run.
        images: The images or examples, as in `generate`.
        layer: The block, unless `hook` is a full name or has no layers.
        hook: The hook point: a short name, such as "mlp_out", "z", "vision.resid_post" or
            "projector.out", or a full name.
        roles: The roles of the positions to train on.
        held_out: The number of images at the end of `images` to reserve for `evaluate_sae`. By
            default 10%, and at most 100.
        **options: The fields of `interp.Recipe`, such as `d_sae`, `k`, `config` and `epochs`, and
            the options of `store_activations`.

    Returns:
        The SAE, which `sae.save_model(directory)` saves. The held-out evaluation is in
        `sae.cfg.metadata.report`, and is printed unless `progress=False`.

    Raises:
        TypeError: An option is unknown, or `config` is combined with `d_sae` or `k`.
        ValueError: `images` is empty, the model has no such `layer` or `hook`, or `held_out` or a
            hyperparameter is out of range.
        OSError: The activations do not fit on the disk.
    """
    store_options: dict[str, Any] = dict(options)
    recipe_fields = RecipeKwargs.__optional_keys__ & set(options)
    recipe = Recipe(**{name: store_options.pop(name) for name in recipe_fields})
    examples = normalize_examples(images, options.get("prompt"))
    site = model.backbone.hook_sites[get_recorded_name(resolve_record_key(model, hook, layer))]
    parse_site_name(site.name)  # The evaluation edits the site.
    architecture = recipe.build_architecture(math.prod(site.shape), site.name)
    if held_out is None:
        held_out = min(-(-len(examples) // 10), _MAX_HELD_OUT_IMAGES) if len(examples) > 1 else 0
    train_count = len(examples) - validate_integer(
        "held_out", held_out, high=max(0, len(examples) - 1)
    )
    store_options |= {"hook": site.name, "roles": roles}
    if is_decoder_site(site.name):
        store = store_activations(model, examples, **store_options)
        held_out_store = store[train_count:]
    else:  # These activations do not depend on the text, which only the evaluation needs.
        train_options: dict[str, Any] = {**store_options, "max_new_tokens": 1}
        store = store_activations(model, examples[:train_count], **train_options)
        held_out_store = (
            store_activations(model, examples[train_count:], **store_options)
            if held_out
            else store[:0]
        )
    batches = BatchLoader(
        lambda index: get_token_states(store[index], store.layer, store.roles)[1],
        train_count,
        recipe.tokens_per_step,
        store.read_rows,
    )
    run_key = hash_values(
        store.keys[:train_count], architecture, dataclasses.replace(recipe, config=None)
    )
    checkpoint_directory = store.directory / f"training-{run_key[:32]}"
    # The lock serializes identical calls from different processes.
    with FileLock(f"{checkpoint_directory}.lock"):
        progress = options.get("progress", True)
        sae = run_trainer(
            batches, architecture, recipe, str(model.cfg.device), checkpoint_directory, progress
        )
        sae = _attach_report(model, sae, held_out_store, progress)
        shutil.rmtree(checkpoint_directory, ignore_errors=True)
    return sae


def _attach_report(model: HookedVLM, sae: SAE, held_out: ActivationStore, progress: bool) -> SAE:
    sae.cfg.metadata.model_name = model.cfg.model_name
    if held_out:
        report = evaluate_sae(model, sae, held_out)
        sae.cfg.metadata.report = report.to_dict("index")
        if progress:
            print(report.round(1).to_string(na_rep=""))
    return sae
