"""SAEs of every kind of hook point, through storing, training, evaluating, mining and indexing."""

import math
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from conftest import FAMILIES, build_family_parameters
from oracle import assert_close
from tiny_models import build_random_sae

import interp
from interp.cli.main import main
from interp.cli.options import ModelCommand
from interp.engine.engine import Engine
from interp.latents.store import get_token_states
from interp.sae.batches import BatchLoader

MLP_OUT, Z = "blocks.1.hook_mlp_out", "blocks.2.attn.hook_z"
VISION, PROJECTOR = "vision_blocks.0.hook_resid_post", "projector.hook_out"
NAMES = [MLP_OUT, "blocks.1.hook_attn_out", Z, VISION, "vision_blocks.1.attn.hook_z", PROJECTOR]
OPTIONS = {"max_new_tokens": 4, "progress": False}

pytestmark = pytest.mark.usefixtures("disable_gradients")


def build_sae(model, name):
    sae = build_random_sae(name, math.prod(model.backbone.hook_sites[name].shape))
    if name == Z:
        sae.turn_on_forward_pass_hook_z_reshaping()
    return sae


def compute_states(model, inputs, name):
    """Return a forward pass's activations as [row, width], and the cache."""
    _, cache = model.run_with_cache(inputs, names_filter=name)
    return cache[name].reshape(-1, math.prod(model.backbone.hook_sites[name].shape)), cache


def label_by_parity(generation, token_texts):
    return [index % 2 == 0 for index in range(len(token_texts))]


@pytest.mark.parametrize("name", NAMES)
def test_a_store_holds_the_activations_of_a_forward_pass(smolvlm, images, name):
    store = interp.store_activations(smolvlm, images[:2], hook=name, **OPTIONS)
    positions, states = get_token_states(store[1], name, store.roles)
    assert store.hook_name == name
    assert_close(states, compute_states(smolvlm, store[1], name)[0][positions])


def test_stores_of_different_hook_points_resume_separately(smolvlm, images, count_computed):
    for hook in ("mlp_out", "attn_out", "vision.resid_post"):
        for expected_count in (2, 0):
            interp.store_activations(smolvlm, images[:2], 1, hook=hook, **OPTIONS)
            assert count_computed() == expected_count


@pytest.mark.parametrize("name", build_family_parameters(FAMILIES))
def test_each_family_records_the_projector_with_a_box_per_row(get_tiny_model, images, name):
    model = get_tiny_model(name)
    [_, generation] = model.capture(images[:2], PROJECTOR)
    states, boxes = generation.activations[PROJECTOR], generation.patch_boxes[PROJECTOR]
    assert_close(states, compute_states(model, images[1], PROJECTOR)[0])
    assert len(boxes) == len(states)
    if name in ("smolvlm", "tiled", "llava", "qwen"):  # Each row becomes one image position.
        [embedded] = model.capture(images[1], "hook_embed", "image")
        rows = torch.cdist(embedded.activations["hook_embed"], states).argmin(1).tolist()
        expected = [box for box in embedded.boxes if box]
        assert_close(torch.tensor([boxes[row] for row in rows]), torch.tensor(expected))


@pytest.mark.parametrize("name", [MLP_OUT, Z, VISION, PROJECTOR])
def test_an_index_finds_the_peak_of_each_image_and_its_box(smolvlm, images, name, tmp_path):
    sae = build_sae(smolvlm, name)
    index = interp.index_latents(smolvlm, sae, images[:1], **OPTIONS)
    states, cache = compute_states(smolvlm, images[0], name)
    boxes = smolvlm.prepare(images[0]).boxes
    boxes = {VISION: cache.vision_boxes, PROJECTOR: [x for x in boxes if x]}.get(name, boxes)
    values = sae.encode(states[:, None] if name == Z else states)
    values[[box is None for box in boxes]] = 0
    position, latent = divmod(int(values.argmax()), values.shape[1])
    loaded = interp.load_index(index.save(tmp_path / "index"), smolvlm, sae)
    [row] = loaded.patches(latent).itertuples()
    assert (row.value, *row.box) == pytest.approx((values.max().item(), *boxes[position]), 1e-4)
    assert latent in index.search_region(images[0], row.box, n=64)["latent"].tolist()


def test_logit_effects_of_z_pass_through_the_output_projection(smolvlm, images):
    sae, residual_sae = build_sae(smolvlm, Z), build_random_sae()
    residual_sae.W_dec.copy_(sae.W_dec @ smolvlm.W_O[2].flatten(0, 1))
    actual, expected = (
        interp.index_latents(smolvlm, x, images[:1], **OPTIONS) for x in (sae, residual_sae)
    )
    for method in ("promoted", "promoting"):
        assert_close(*(getattr(x, method)(7)["logit"].tolist() for x in (actual, expected)))


def test_a_vision_latent_has_no_logit_effects(smolvlm, images):
    index = interp.index_latents(smolvlm, build_sae(smolvlm, VISION), images[:1])
    assert not index.has_logit_effects
    with pytest.raises(ValueError, match="no direct effect"):
        index.promoted(0)


@pytest.mark.parametrize(
    ("hook", "layer", "name"),
    [("z", 2, Z), ("vision.resid_post", 0, VISION), ("projector.out", None, PROJECTOR)],
)
def test_a_trained_sae_records_its_hook_point_and_fits_it(smolvlm, images, hook, layer, name):
    recipe = {"d_sae": 32, "k": 8, "epochs": 20, "learning_rate": 1e-2}
    sae = interp.train_sae(smolvlm, images[:3], layer, hook=hook, **recipe, **OPTIONS)
    assert sae.cfg.metadata.hook_name == name
    assert "loss_recovered" in sae.cfg.metadata.report["all"]
    report = interp.evaluate_sae(smolvlm, sae, images[:2], **OPTIONS)
    assert report.loc["all", "explained_variance"] > 30


@pytest.mark.parametrize("name", ["blocks.1.hook_resid_mid", PROJECTOR])
def test_loss_recovered_equals_that_of_python_hooks(smolvlm, images, name):
    sae, roles = build_sae(smolvlm, name), ["image", "prompt", "generated"]
    [generation] = smolvlm.generate(images[0], record=name, **OPTIONS)

    def compute_loss(function):
        def apply_edit(x, hook):
            is_selected = True if name == PROJECTOR else hook.at(roles)[..., None]
            return torch.where(torch.as_tensor(is_selected), function(x), x)

        logits = smolvlm(generation, interventions=interp.Hook(name, apply_edit))
        logits = logits[0, -len(generation.token_ids) - 1 : -1]
        return float(F.cross_entropy(logits, torch.tensor(generation.token_ids)))

    clean, spliced, zeroed = map(compute_loss, (torch.clone, sae, torch.zeros_like))
    report = interp.evaluate_sae(smolvlm, sae, [generation], roles=roles)
    expected = 100 * (zeroed - spliced) / (zeroed - clean)
    assert report.loc["all", "loss_recovered"] == pytest.approx(expected, abs=0.5)


def test_mentions_are_scored_only_by_an_sae_of_their_hook_point(smolvlm, images):
    mentions = interp.collect_mentions(
        smolvlm, images, 2, hook="z", label=label_by_parity, **OPTIONS
    )
    assert len(interp.score_latents(build_sae(smolvlm, Z), mentions).table) == 64
    with pytest.raises(ValueError, match=f"activations are those of {Z}"):
        interp.score_latents(build_random_sae("blocks.2.hook_resid_post"), mentions)


def test_the_vision_tower_has_no_mentions(smolvlm, images, forbid_preprocessing):
    with pytest.raises(ValueError, match="no mentions"):
        interp.collect_mentions(smolvlm, images, hook=VISION, label=label_by_parity)


@pytest.mark.parametrize("function", [interp.index_latents, interp.evaluate_sae])
def test_a_store_of_another_hook_point_of_equal_width_is_rejected(smolvlm, images, function):
    store = interp.store_activations(smolvlm, images[:1], 1, **OPTIONS)
    with pytest.raises(ValueError, match=f"{MLP_OUT} was not recorded"):
        function(smolvlm, build_sae(smolvlm, MLP_OUT), store)


def test_an_index_rejects_its_sae_at_another_hook_point(smolvlm, images, tmp_path):
    index = interp.index_latents(smolvlm, build_random_sae(), images[:1], **OPTIONS)
    with pytest.raises(ValueError, match="indexes the SAE at"):
        interp.load_index(index.save(tmp_path / "index"), smolvlm, build_random_sae(MLP_OUT))


@pytest.mark.parametrize("arguments", [{"hook": "pattern"}, {"hook": "vision.z", "layer": 9}, {}])
def test_an_invalid_hook_point_fails_early(smolvlm, images, arguments, forbid_preprocessing):
    with pytest.raises(ValueError, match=r"must be a full name|has no vision_blocks|Pass layer"):
        interp.store_activations(smolvlm, images, **arguments)


def test_the_commands_train_and_steer_at_the_same_hook_point(
    smolvlm, images, tmp_path, monkeypatch
):
    def collect_mentions(*arguments, **options):
        return collect(*arguments, **options, label=label_by_parity)

    collect = interp.collect_mentions
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(interp, "collect_mentions", collect_mentions)
    monkeypatch.setattr(ModelCommand, "load_model", lambda _: smolvlm)
    monkeypatch.setattr("interp.cli.inputs.DataCommand.load_inputs", lambda _: images)
    for command in ("train-sae . --hook z --layer 2 --out sae", "mine . --sae sae --out ssl"):
        assert main([*command.split(), "--model", "tiny", "--max-new-tokens", "4"]) == 0
    [ssl] = interp.load_interventions("ssl")
    assert (ssl.hook, ssl.layer) == ("z", 2)


def test_training_reads_one_buffer_of_blocks_from_many_shards(monkeypatch):
    monkeypatch.setattr("interp.sae.batches._BUFFER_BYTES", 4 * 160)
    shards, row_counts = torch.arange(4000.0)[:, None].split(100), []

    def read_rows(index, row_slices):
        parts = [shards[index][rows] for rows in row_slices]
        row_counts.append(sum(map(len, parts)))
        return parts

    batches = BatchLoader(shards.__getitem__, 40, 4, read_rows).iter_batches(seed=0, skip=0)
    first_batch = next(batches)
    assert sum(row_counts) < 160 + 16
    assert len(row_counts) >= 8
    values = torch.cat([first_batch, *islice(batches, 959)])
    assert len(values.unique()) == len(values)


def test_a_finished_request_releases_its_activations(smolvlm, monkeypatch):
    sequences, build_output = [], Engine._build_output
    monkeypatch.setattr(
        Engine, "_build_output", lambda *x: sequences.append(x[1]) or build_output(*x)
    )
    smolvlm.generate(None, ["Hi", "A dog"], record=1, **OPTIONS)
    assert [sequence.captures for sequence in sequences] == [{}, {}]


@pytest.mark.slow
def test_instructblip_records_its_tower_once_for_several_questions(get_tiny_model, images):
    model = get_tiny_model("instructblip")
    states, cache = compute_states(model, images[0], VISION)
    for generation in model.capture([images[0]] * 2, VISION, prompt=["Hi", "A dog"]):
        assert_close(generation.activations[VISION], states)
        assert generation.patch_boxes[VISION] == cache.vision_boxes


def test_a_store_reads_rows_from_the_end_of_a_file(smolvlm, images):
    store = interp.store_activations(smolvlm, images[:1], 1, **OPTIONS)
    actual = torch.cat(store.read_rows(0, [slice(-9, -4), slice(-4, None)]))
    assert torch.equal(actual, store[0].activations[1][-9:])
