"""Loading SAEs from each supported format, and fitting them."""

import json
from pathlib import Path

import pytest
import sae_lens
import torch
from huggingface_hub.errors import EntryNotFoundError
from sae_lens import SAE, TopKSAE
from sae_lens.training.activation_scaler import ActivationScaler
from safetensors.torch import load_file, save_file
from tiny_models import build_random_sae
from torch.testing import assert_close

import interp
from interp.demo import assets


def write_sparsify_sae(directory):
    torch.manual_seed(0)
    shapes = {"encoder.weight": (64, 16), "encoder.bias": (64,), "W_dec": (64, 16), "b_dec": (16,)}
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    directory.mkdir()
    save_file(weights, directory / "sae.safetensors")
    (directory / "cfg.json").write_text(
        json.dumps({"d_in": 16, "num_latents": 64, "k": 4, "expansion_factor": 4})
    )
    return weights


def test_sparsify_sae_matches_its_formula_in_float32(tmp_path):
    weights = write_sparsify_sae(tmp_path / "model.layers.24")
    sae, activations = interp.load_sae(tmp_path), torch.randn(50, 16)
    pre_activations = (
        (activations - weights["b_dec"]) @ weights["encoder.weight"].T + weights["encoder.bias"]
    ).relu()
    latents = pre_activations * (pre_activations >= pre_activations.topk(4).values[:, -1:])
    assert_close(sae.encode(activations), latents)
    assert_close(sae.decode(latents), latents @ weights["W_dec"] + weights["b_dec"])
    assert sae.cfg.metadata.hook_name == "blocks.24.hook_resid_post"


def test_topk_sae_round_trips(tmp_path):
    saved, activations = build_random_sae(), torch.randn(9, 32)
    saved.save_model(tmp_path)
    loaded = interp.load_sae(str(tmp_path))
    assert isinstance(loaded, TopKSAE)
    assert torch.equal(loaded.encode(activations), saved.encode(activations))


@pytest.mark.parametrize(
    ("name", "message"), [("missing", "is not a directory"), (".", "contains no SAE")]
)
def test_a_missing_sae_raises(tmp_path, name, message):
    with pytest.raises(FileNotFoundError, match=message):
        interp.load_sae(tmp_path / name)


@pytest.fixture
def two_sae_directory(tmp_path):
    for layer in (3, 4):
        write_sparsify_sae(tmp_path / f"layers.{layer}")
    return tmp_path


def test_an_ambiguous_directory_lists_its_saes(two_sae_directory):
    with pytest.raises(ValueError, match=r"layers\.3, layers\.4"):
        interp.load_sae(two_sae_directory)


def test_an_id_selects_one_sae_of_a_directory(two_sae_directory):
    sae = interp.load_sae(two_sae_directory, "layers.4")
    assert sae.cfg.metadata.hook_name == "blocks.4.hook_resid_post"


def test_hub_download_fetches_only_the_selected_config_and_safetensors(tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    def fake_download(repo, allow_patterns):
        files = [
            "layers.2/cfg.json",
            "layers.2/sae.safetensors",
            "layers.2/activation_scaler.json",
            "layers.2/state.pt",
            "layers.24/sae.safetensors",
        ]
        assert list(filter_repo_objects(files, allow_patterns=allow_patterns)) == files[:3]
        return tmp_path

    write_sparsify_sae(tmp_path / "layers.2")
    monkeypatch.setattr("interp.sae.load.snapshot_download", fake_download)
    assert interp.load_sae("someone/saes", "layers.2").cfg.d_sae == 64


@pytest.mark.slow
def test_fitting_recovers_a_sparse_code_in_the_original_units():
    torch.manual_seed(0)
    activations = (
        40 * (torch.rand(8192, 12) * (torch.rand(8192, 12) < 0.15)) @ torch.randn(12, 16) + 300
    )
    sae = interp.fit_sae(
        activations[:-512], layer=2, hook_name="resid_post", d_sae=48, k=5, epochs=40
    )
    held_out = activations[-512:]
    assert (sae(held_out) - held_out).square().sum() < 0.1 * (
        held_out - activations.mean(0)
    ).square().sum()


def test_fitting_normalizes_the_decoder_rows():
    sae = fit_small_sae(torch.randn(16, 4), 2, hook_name="resid_post")
    assert_close(sae.W_dec.norm(dim=1), torch.ones(sae.cfg.d_sae))


def test_fitting_preserves_the_global_random_state():
    activations = torch.randn(16, 4)
    random_state = torch.get_rng_state()
    fit_small_sae(activations, 2, hook_name="resid_post")
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_seed_determines_the_trained_weights(smolvlm, images):
    first, repeated, other = (
        interp.train_sae(smolvlm, images, layer=2, k=4, epochs=3, seed=seed, max_new_tokens=8)
        for seed in (0, 0, 1)
    )
    assert torch.equal(first.W_dec, repeated.W_dec)
    assert not torch.equal(first.W_dec, other.W_dec)


def test_a_trained_sae_loads_in_sae_lens(smolvlm, images, tmp_path):
    interp.train_sae(smolvlm, images[:2], 2, k=4, epochs=1, max_new_tokens=2).save_model(tmp_path)
    assert SAE.load_from_disk(tmp_path).cfg.metadata.hook_name == "blocks.2.hook_resid_post"


def test_bundled_saes_are_under_20_megabytes_together():
    files = [*assets.SAE_FOLDER.iterdir(), *assets.GROUNDING_SAE_DIRECTORY.iterdir()]
    assert sum(file.stat().st_size for file in files) < 20e6


@pytest.mark.parametrize(
    ("directory", "layer"),
    [(assets.SAE_FOLDER, assets.LAYER), (assets.GROUNDING_SAE_DIRECTORY, assets.GROUNDING_LAYER)],
)
def test_bundled_sae_matches_its_metadata(directory, layer):
    sae, record = interp.load_sae(directory), assets.mining_record(directory)
    assert sae.cfg.metadata.hook_name == f"blocks.{layer}.hook_resid_post"
    assert {record["hallucinated"], record["faithful"]} < set(range(sae.cfg.d_sae))


def test_default_mining_record_is_that_of_sae_folder():
    assert assets.mining_record() == assets.mining_record(assets.SAE_FOLDER)


def test_grounding_latents_separate_an_absent_object_from_a_present_one():
    """The fixture is SmolVLM-500M's activation at X in "The image shows a X", for cat.jpg."""
    activations = load_file(Path(__file__).parent / "fixtures/grounding_activations.safetensors")
    directory = assets.GROUNDING_SAE_DIRECTORY
    sae, record = interp.load_sae(directory), assets.mining_record(directory)
    present, absent = sae.encode(activations["cat"]), sae.encode(activations["bicycle"])
    assert absent[record["hallucinated"]] > present[record["hallucinated"]]
    assert absent[record["faithful"]] < present[record["faithful"]]


def test_sae_lens_release_loads_in_float32(tmp_path, monkeypatch):
    build_random_sae().to(torch.bfloat16).save_model(tmp_path)

    def fake_download(repo_id, filename, **options):
        if not (file := tmp_path / filename.rpartition("/")[2]).exists():
            raise EntryNotFoundError(filename)
        return str(file)

    monkeypatch.setattr("sae_lens.loading.pretrained_sae_loaders.hf_hub_download", fake_download)
    sae = interp.load_sae("gpt2-small-res-jb", "blocks.8.hook_resid_pre")
    assert torch.equal(sae.W_dec, build_random_sae().W_dec.bfloat16().float())


def test_a_sae_lens_release_without_an_id_lists_its_ids():
    with pytest.raises(ValueError, match="Valid IDs"):
        interp.load_sae("gpt2-small-res-jb")


TRAINING_CONFIGS = {
    "standard": (sae_lens.StandardTrainingSAEConfig, {}),
    "gated": (sae_lens.GatedTrainingSAEConfig, {}),
    "jumprelu": (sae_lens.JumpReLUTrainingSAEConfig, {}),
    "topk": (sae_lens.TopKTrainingSAEConfig, {"k": 4, "rescale_acts_by_decoder_norm": True}),
    "batchtopk": (sae_lens.BatchTopKTrainingSAEConfig, {"k": 4}),
}


def build_training_sae(architecture, normalization):
    config_class, options = TRAINING_CONFIGS[architecture]
    config = config_class(d_in=16, d_sae=32, normalize_activations=normalization, **options)
    torch.manual_seed(0)
    sae = sae_lens.TrainingSAE.from_dict(config.to_dict())
    for parameter in sae.parameters():
        parameter.data += 0.2 * torch.rand_like(parameter)
    return sae.requires_grad_(False)


@pytest.mark.parametrize("normalization", ["expected_average_only_in", "covariance_whitening"])
@pytest.mark.parametrize("architecture", TRAINING_CONFIGS)
def test_checkpoint_takes_raw_activations(tmp_path, architecture, normalization):
    training_sae, scaler = build_training_sae(architecture, normalization), ActivationScaler()
    activations = 50 * torch.randn(64, 16) + 10
    if normalization == "covariance_whitening":
        scaler.estimate_whitening(16, iter([activations]), 1)
    else:
        scaler.scaling_factor = 0.02
    expected = training_sae.encode(scaler.scale(activations))
    if architecture == "batchtopk":  # Its running threshold replaces top-k at inference.
        training_sae.topk_threshold.fill_(expected[expected > 0].min() - 1e-5)
    training_sae.save_model(tmp_path)
    scaler.save(str(tmp_path / "activation_scaler.json"))
    sae = interp.load_sae(tmp_path)
    assert expected.count_nonzero() > 0
    assert_close(sae.encode(activations), expected, atol=1e-4, rtol=1e-4)
    reconstruction = scaler.unscale(training_sae.decode(expected))
    assert_close(sae(activations), reconstruction, atol=1e-2, rtol=1e-4)


def test_checkpoint_without_its_scaler_is_rejected(tmp_path):
    build_training_sae("standard", "expected_average_only_in").save_model(tmp_path)
    with pytest.raises(ValueError, match=r"input scale.*activation_scaler\.json"):
        interp.load_sae(tmp_path)


def test_unknown_architecture_raises(tmp_path):
    build_random_sae().save_model(tmp_path)
    (tmp_path / "cfg.json").write_text('{"architecture": "custom"}')
    with pytest.raises(ValueError, match="architecture 'custom'"):
        interp.load_sae(tmp_path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vision_tower.vision_model.encoder.layers.1", "vision_blocks.1.hook_resid_post"),
        ("language_model.model.layers.3.mlp", "blocks.3.hook_mlp_out"),
        ("llava-onevision_layers.2", "blocks.2.hook_resid_post"),
    ],
)
def test_sparsify_hook_point_follows_the_directory_name(tmp_path, monkeypatch, name, expected):
    write_sparsify_sae(tmp_path / name)
    monkeypatch.chdir(tmp_path / name)
    assert interp.load_sae(".").cfg.metadata.hook_name == expected


@pytest.mark.parametrize(
    "name", ["my-sae", "vision_model.encoder.layers.1.mlp", "encoder.layers.1", "visual.blocks.2"]
)
def test_sparsify_directory_without_a_hook_point_is_rejected(tmp_path, name):
    write_sparsify_sae(tmp_path / name)
    with pytest.raises(ValueError, match="Name the directory after the module"):
        interp.load_sae(tmp_path)


def fit_small_sae(activations, *args, **options):
    return interp.fit_sae(activations, *args, k=2, epochs=1, progress=False, **options)


@pytest.mark.parametrize(
    ("layer", "hook_name", "expected"),
    [
        (2, "mlp_out", "blocks.2.hook_mlp_out"),
        (2, "mlp.post", "blocks.2.mlp.hook_post"),
        (None, "blocks.3.hook_attn_out", "blocks.3.hook_attn_out"),
        (None, "projector.hook_in", "projector.hook_in"),
    ],
)
def test_fit_records_the_hook_name(smolvlm, layer, hook_name, expected):
    sae = fit_small_sae(torch.randn(16, 4), layer, hook_name=hook_name)
    assert sae.cfg.metadata.hook_name == expected
    assert expected in smolvlm.hook_dict


def test_fit_keeps_the_hook_name_of_the_config():
    config = sae_lens.TopKTrainingSAEConfig(d_in=4, d_sae=8, k=2)
    config.metadata.hook_name = "blocks.2.hook_mlp_out"
    sae = interp.fit_sae(torch.randn(16, 4), 2, config=config, epochs=1)
    assert sae.cfg.metadata.hook_name == "blocks.2.hook_mlp_out"


def test_fit_takes_the_hook_name_from_a_cache(smolvlm, images):
    names = ["blocks.1.hook_mlp_out", "blocks.2.hook_mlp_out"]
    _, cache = smolvlm.run_with_cache(images[0], "Hi", names_filter=names)
    sae = fit_small_sae(cache, 2)
    assert sae.cfg.metadata.hook_name == names[1]
    assert_close(sae.W_dec, fit_small_sae(cache[names[1]][0, 1:], hook_name=names[1]).W_dec)


def test_fit_rejects_a_cache_with_several_matching_hook_points(smolvlm, images):
    names = ["blocks.1.hook_mlp_out", "blocks.2.hook_mlp_out"]
    _, cache = smolvlm.run_with_cache(images[0], "Hi", names_filter=names)
    with pytest.raises(ValueError, match="match 2 of the cache's hook points"):
        fit_small_sae(cache)


def test_fit_rejects_a_tensor_without_a_hook_name():
    with pytest.raises(ValueError, match="records no hook point"):
        fit_small_sae(torch.randn(16, 4), 2)


@pytest.mark.parametrize(
    ("layer", "hook_name", "message"),
    [(1, "blocks.11.hook_mlp_out", "not in layer=1"), (1, "mlp", "one of"), (None, "z", "layer")],
)
def test_fit_rejects_an_invalid_hook_name(layer, hook_name, message):
    with pytest.raises(ValueError, match=message):
        fit_small_sae(torch.randn(16, 4), layer, hook_name=hook_name)


@pytest.mark.parametrize("progress", [True, False])
def test_progress_option_controls_the_trainers_bar(smolvlm, images, capsys, progress):
    interp.train_sae(smolvlm, images[:2], 1, k=4, epochs=1, max_new_tokens=2, progress=progress)
    assert ("Training SAE" in capsys.readouterr().err) == progress
