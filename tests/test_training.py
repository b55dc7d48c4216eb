"""The activation store, and SAE training from it."""

import copy
import dataclasses
import os
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import sae_lens
import torch
import torch.nn.functional as F
from PIL import Image
from tiny_models import D_MODEL, build_random_sae, build_ssl, build_tiny_smolvlm
from torch.testing import assert_close

import interp
from interp.backbones.base import Backbone
from interp.sae.batches import BatchLoader

FAST_OPTIONS = {"max_new_tokens": 6, "progress": False}


@pytest.fixture
def processed_images(monkeypatch):
    """The images that reach the processor, with the verification of stored results disabled."""
    monkeypatch.setattr("interp.runs.verification.iter_generations", lambda *_: [])
    recorded_images, process = [], Backbone.process
    monkeypatch.setattr(
        Backbone,
        "process",
        lambda self, images: recorded_images.extend(images) or process(self, images),
    )
    return recorded_images


def test_store_returns_generations_and_runs_only_missing_requests(
    smolvlm, images, processed_images
):
    expected_generations = smolvlm.generate(
        images, record=2, record_roles=["image", "prompt", "generated"], **FAST_OPTIONS
    )
    processed_images.clear()
    interp.store_activations(smolvlm, images[1:3], 2, **FAST_OPTIONS)
    store = interp.store_activations(smolvlm, images, 2, **FAST_OPTIONS, batch_size=2)
    assert len(processed_images) == len(images)
    for stored, generation in zip(store, expected_generations, strict=True):
        assert_close(stored.activations, generation.activations, atol=1e-3, rtol=1e-3)
        assert {**vars(stored), "activations": None} == {**vars(generation), "activations": None}


@pytest.mark.slow
def test_store_is_invalidated_by_any_input_change(smolvlm, processed_images, tmp_path):
    model = interp.HookedVLM(*copy.deepcopy((smolvlm.hf_model, smolvlm.processor)))
    processed_images.clear()  # Loading checks the model on two images.
    path = tmp_path / "a.png"
    Image.new("RGB", (50, 50), "red").save(path)
    changes = [
        lambda: {},
        lambda: {"prompt": "Why?"},
        lambda: {"interventions": build_ssl()},
        lambda: {"decoding": interp.Sample(1)},
        lambda: {"roles": "image"},
        lambda: Image.new("RGB", (50, 50), "blue").save(path),
        lambda: model.W_U.data[3].add_(1e-3).numel() and None,
        lambda: setattr(model.processor.image_processor, "image_mean", [0.4] * 3),
        lambda: setattr(model.backbone, "template", "<image> {prompt}"),
    ]
    for expected_count, apply_change in enumerate(changes, 1):
        options = apply_change() or {}
        for _ in range(2):
            interp.store_activations(model, path, 2, **FAST_OPTIONS, **options)
            assert len(processed_images) == expected_count


def test_a_model_with_hooks_gets_a_temporary_store(smolvlm, images, processed_images):
    interp.store_activations(smolvlm, images[0], 2, **FAST_OPTIONS)
    with (
        smolvlm.hooks([("hook_embed", lambda x, hook: x)]),
        pytest.warns(UserWarning, match="cannot be resumed"),
    ):
        store_slice = interp.store_activations(smolvlm, images[0], 2, **FAST_OPTIONS)[:1]
    directory = store_slice.directory
    assert len(processed_images) == 2
    assert store_slice[0].token_ids
    del store_slice
    assert not directory.exists()


@dataclasses.dataclass(frozen=True, eq=False)
class DoubleResidual(interp.ResidualEdit):
    layer: int = 0
    roles: tuple = ("image",)

    def apply(self, resid):
        return float(os.environ.get("GAIN", 2)) * resid


@pytest.mark.parametrize(
    "edit", [DoubleResidual(), interp.Gated(DoubleResidual(1), sae=build_random_sae(), latent=0)]
)
def test_uncacheable_edit_is_recomputed_on_every_call(smolvlm, images, processed_images, edit):
    for _ in range(2):
        with pytest.warns(UserWarning, match="cannot be resumed"):
            interp.store_activations(smolvlm, images[0], 2, interventions=edit, **FAST_OPTIONS)
    assert len(processed_images) == 2


@pytest.fixture
def loaded_indices():
    return []


@pytest.fixture
def batch_loader(monkeypatch, loaded_indices):
    """Batches of 8 from the values 0 to 199, in 20 shards of which 4 fit in the buffer."""
    monkeypatch.setattr("interp.sae.batches._BUFFER_BYTES", 4 * 40)
    shards = torch.arange(200.0)[:, None].split(10)
    loader = BatchLoader(
        lambda index: loaded_indices.append(index) or shards[index], len(shards), batch_size=8
    )
    loaded_indices.clear()
    return loader


def test_batch_loader_loads_only_the_shards_that_fit_its_buffer(batch_loader, loaded_indices):
    next(batch_loader.iter_batches(seed=0, skip=0))
    assert len(loaded_indices) == 4


def test_each_epoch_is_a_different_permutation(batch_loader):
    batches = list(islice(batch_loader.iter_batches(seed=0, skip=0), 50))
    first_epoch, second_epoch = torch.cat(batches).view(2, -1).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(200))
    assert first_epoch != second_epoch


def test_skipping_batches_continues_the_same_stream(batch_loader):
    expected = next(islice(batch_loader.iter_batches(seed=0, skip=0), 37, None))
    assert torch.equal(next(batch_loader.iter_batches(seed=0, skip=37)), expected)


KILLED_TRAINING_SCRIPT = """
import os, signal, sys, interp, sae_lens, tiny_models
from interp.demo.assets import photos
step = sae_lens.SAETrainer.step
def step_or_kill(self, batch):
    if self.n_training_steps == 23:
        os.kill(os.getpid(), signal.SIGKILL)
    return step(self, batch)
sae_lens.SAETrainer.step = step_or_kill
model = interp.HookedVLM(*tiny_models.build_tiny_smolvlm())
interp.train_sae(model, photos(), 2, k=4, tokens_per_step=64, max_new_tokens=6)
"""


@pytest.mark.slow
def test_killed_training_resumes_to_identical_weights(
    images, processed_images, tmp_path, monkeypatch
):
    smolvlm = interp.HookedVLM(*build_tiny_smolvlm())  # Saving has modified the fixture's config.
    processed_images.clear()  # Loading checks the model on two images.
    command = [sys.executable, "-c", KILLED_TRAINING_SCRIPT]
    assert subprocess.run(command, cwd=Path(__file__).parent).returncode == -signal.SIGKILL
    steps, step = [], sae_lens.SAETrainer.step
    monkeypatch.setattr(sae_lens.SAETrainer, "step", lambda *args: steps.append(1) or step(*args))
    resumed = interp.train_sae(smolvlm, images, 2, k=4, tokens_per_step=64, **FAST_OPTIONS)
    assert (len(steps), len(processed_images)) == (17, 1)  # The loss reloads the held-out image.
    uninterrupted = interp.train_sae(
        smolvlm, images, 2, k=4, tokens_per_step=64, cache_dir=tmp_path / "other", **FAST_OPTIONS
    )
    assert_close(resumed.state_dict(), uninterrupted.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        sae_lens.StandardTrainingSAEConfig(
            d_in=16, d_sae=64, l1_coefficient=0.1, apply_b_dec_to_input=False
        ),
        sae_lens.GatedTrainingSAEConfig(d_in=16, d_sae=64, l1_coefficient=0.1),
        sae_lens.JumpReLUTrainingSAEConfig(d_in=16, d_sae=64, l0_coefficient=0.1),
        sae_lens.BatchTopKTrainingSAEConfig(d_in=16, d_sae=64, k=8),
    ],
    ids=lambda config: config.architecture(),
)
def test_other_architectures_reconstruct_in_the_original_units(config):
    torch.manual_seed(0)
    activations = (
        40 * (torch.rand(4096, 12) * (torch.rand(4096, 12) < 0.15)) @ torch.randn(12, 16) + 30
    )
    sae = interp.fit_sae(
        activations, 2, hook_name="resid_post", config=config, epochs=40, learning_rate=5e-3
    )
    assert (sae(activations) - activations).square().sum() < 0.15 * (
        activations - activations.mean(0)
    ).square().sum()


def test_every_family_trains_and_reports(family, images, tmp_path):
    sae = interp.train_sae(family, images[:2], 1, k=8, epochs=1, **FAST_OPTIONS)
    sae.save_model(tmp_path)
    report = sae_lens.SAE.load_from_disk(tmp_path).cfg.metadata.report
    assert list(report) == ["image", "generated", "all"]
    assert 0 < report["image"]["l0"] <= 8


@torch.no_grad()
def test_evaluation_metrics_match_their_definitions(smolvlm, images):
    sae, roles = build_random_sae(), ["image", "generated"]
    generations = smolvlm.generate(images[:3], record=1, record_roles=roles, **FAST_OPTIONS)
    report = interp.evaluate_sae(smolvlm, sae, generations)
    for name, selected_roles in {"image": "image", "all": roles}.items():
        x = torch.cat([generation.at(1, selected_roles) for generation in generations])
        is_active = sae.encode(x) > 0
        explained = 1 - (sae(x) - x).square().sum() / (x - x.mean(0)).square().sum()
        expected = [
            len(x),
            100 * explained,
            is_active.sum() / len(x),
            100 * (~is_active.any(0)).float().mean(),
        ]
        assert report.loc[name].tolist()[:4] == pytest.approx(list(map(float, expected)), abs=1e-2)

    def compute_loss(edit):
        pairs = (
            (smolvlm(generation, interventions=edit)[0], torch.tensor(generation.token_ids))
            for generation in generations
        )
        return sum(F.cross_entropy(x[-len(ids) - 1 : -1], ids, reduction="sum") for x, ids in pairs)

    zero_ablation = interp.Hook(
        "blocks.1.hook_resid_post", lambda x, hook: x * ~hook.at(roles)[..., None]
    )
    recovered = (compute_loss(zero_ablation) - compute_loss(interp.Splice(sae, roles=roles))) / (
        compute_loss(zero_ablation) - compute_loss([])
    )
    assert report["loss_recovered"]["all"] == pytest.approx(100 * float(recovered), abs=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": sae_lens.GatedTrainingSAEConfig(d_in=8, d_sae=64)}, f"d_in={D_MODEL}"),
        (
            {"config": sae_lens.GatedTrainingSAEConfig(d_in=D_MODEL, d_sae=64), "k": 3},
            "without d_sae or k",
        ),
        ({"held_out": 5}, "from 0 to 4"),
        ({"epoch": 5}, "epoch"),
    ],
)
def test_invalid_training_options_raise_before_generation(
    smolvlm, images, forbid_preprocessing, options, message
):
    with pytest.raises((TypeError, ValueError), match=message):
        interp.train_sae(smolvlm, images, 1, **options)
