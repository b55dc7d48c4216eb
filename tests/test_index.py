"""Compare the streaming latent index with the dense token-by-latent matrix."""

import shutil

import pytest
import torch
from PIL import Image
from sae_lens import StandardSAE, StandardSAEConfig
from tiny_models import D_MODEL, build_random_sae
from torch.testing import assert_close

import interp
from interp.core.sae_encoding import iter_active_latents

ROLES = ["image", "prompt", "generated"]
SMALL_CHUNKS = "interp.core.sae_encoding._MAX_CHUNK_ELEMENTS", 64 * 7


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(*SMALL_CHUNKS)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def shared_index(smolvlm, images):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(*SMALL_CHUNKS)
        return interp.index_latents(
            smolvlm, build_random_sae(), images, examples=3, max_new_tokens=20, store=False
        )


@pytest.fixture
def index(shared_index):
    """The shared index, whose SAE weights are restored after the test."""
    yield shared_index
    shared_index.sae.load_state_dict(build_random_sae().state_dict())


@pytest.mark.parametrize("kind", ["topk", "rescaled", "relu"])
def test_active_latents_equal_the_positive_encoder_outputs(kind):
    torch.manual_seed(0)
    sae = (
        StandardSAE(StandardSAEConfig(d_in=D_MODEL, d_sae=64))
        if kind == "relu"
        else build_random_sae()
    )
    sae.cfg.rescale_acts_by_decoder_norm = kind == "rescaled"
    sae.b_enc.normal_(-2)
    activations = torch.randn(40, D_MODEL)
    token_indices = list(range(39, 5, -2))
    dense_latents = torch.zeros(17, 64)
    for rows, latents, values in iter_active_latents(sae, activations, token_indices):
        assert (values > 0).all()
        dense_latents[rows, latents] = values
    assert_close(dense_latents, sae.encode(activations[token_indices]))


@pytest.fixture(scope="module")
def generations(smolvlm, images):
    return smolvlm.generate(images, record=1, max_new_tokens=20)


def encode_roles(sae, generations, roles):
    return sae.encode(torch.cat([generation.at(1, roles) for generation in generations]))


def test_rates_match_dense_encoding(index, generations):
    for role in ROLES:
        rates = 100 * (encode_roles(index.sae, generations, role) > 0).double().mean(0)
        assert index.table[f"{role}_rate"].tolist() == pytest.approx(rates.tolist())


def test_histograms_match_dense_encoding(index, generations):
    latents = encode_roles(index.sae, generations, ROLES)
    for latent in range(0, 64, 5):
        values, histogram = latents[:, latent], index.histogram(latent)
        for low, high, count in histogram[1:].itertuples(index=False):
            assert count == ((low < values) & (values <= high)).sum()
        assert histogram["count"].sum() == (values > 0).sum()


@pytest.mark.parametrize(("method", "roles"), [("patches", "image"), ("tokens", ROLES[1:])])
def test_examples_are_the_highest_peaks_of_distinct_images(index, generations, method, roles):
    peaks = torch.stack([index.sae.encode(x.at(1, roles)).amax(0) for x in generations])
    for latent in range(0, 64, 5):
        expected = sorted(filter(None, peaks[:, latent].tolist()), reverse=True)[:3]
        assert getattr(index, method)(latent)["value"].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("method", ["patches", "tokens"])
def test_each_example_describes_its_position(smolvlm, images, index, generations, method):
    for latent in range(0, 64, 5):
        for row in getattr(index, method)(latent).itertuples():
            generation = generations[images.index(row.image)]
            value = index.sae.encode(generation.activations[1][row.position])[latent]
            assert float(value) == pytest.approx(row.value, abs=1e-3)
            if method == "patches":
                assert row.box == pytest.approx(generation.boxes[row.position])
            else:
                token_id = [*generation.prompt_ids, *generation.token_ids][row.position]
                assert [row.token] == smolvlm.vocabulary.decode_tokens([token_id])


@pytest.fixture
def zebra_index(smolvlm, index):
    """Latents 4 and 9 both promote " zebra", and 9 has five times the norm."""
    index.sae.W_dec[4] = smolvlm.tokens_to_residual_directions(" zebra")
    index.sae.W_dec[9] = 5 * index.sae.W_dec[4] + 0.01
    return index


def test_promoted_ranks_tokens_by_logit(zebra_index):
    assert zebra_index.promoted(4)["token"][0] == " zebra"


def test_promoting_ranks_latents_by_logit(zebra_index):
    assert zebra_index.promoting(" zebra")["latent"][:2].tolist() == [9, 4]


def test_view_latents_accepts_a_table_of_latents(zebra_index):
    assert "Latent 9" in interp.view_latents(zebra_index, zebra_index.promoting(" zebra", 1)).html


def test_neighbours_are_ranked_by_cosine_similarity(zebra_index):
    assert zebra_index.neighbours(4, 3).iloc[0].tolist() == pytest.approx([9, 1], abs=0.01)


def test_search_counts_the_examples_that_match_a_word(index):
    counts = {
        latent: (index.tokens(latent)["token"].str.lower() == " describe").sum()
        for latent in range(64)
    }
    matches = index.search("Describe", n=64)
    assert (
        dict(zip(matches["latent"], matches["examples"], strict=True))
        == {k: v for k, v in counts.items() if v}
        != {}
    )
    assert matches["examples"].is_monotonic_decreasing


def test_search_for_an_absent_word_is_empty(index):
    assert index.search("xylophones").empty


def test_search_region_finds_a_region_selective_latent(smolvlm, index):
    image = Image.new("RGB", (400, 200), "grey")
    image.paste("red", (300, 0, 400, 50))
    states = smolvlm.capture(image, 1, "image")[0].activations[1]
    inside = states[[6, 7, 14, 15]].mean(0) - states.mean(0)
    index.sae.W_enc[:, 11] = 20 * inside / inside.norm()
    index.sae.b_enc[11] = -states.mean(0) @ index.sae.W_enc[:, 11]
    assert index.search_region(image, (300, 0, 400, 50))["latent"][0] == 11


def test_search_region_rejects_a_box_outside_the_image(index):
    with pytest.raises(ValueError, match="no patch within"):
        index.search_region(Image.new("RGB", (400, 200)), (500, 0, 600, 50))


def test_index_round_trips_through_a_file(smolvlm, index, tmp_path):
    loaded = interp.load_index(index.save(tmp_path / "index"), smolvlm, build_random_sae())
    assert loaded.table.equals(index.table)
    assert loaded.tokens(0)["image"].tolist() == [image.path for image in index.tokens(0)["image"]]


def test_an_index_of_a_store_equals_an_index_of_its_images(smolvlm, images, index):
    store = interp.store_activations(smolvlm, images, 1, max_new_tokens=20)
    table = interp.index_latents(smolvlm, index.sae, store, examples=3).table
    assert table.round(3).equals(index.table.round(3))


def test_loading_an_index_with_another_sae_raises(smolvlm, index, tmp_path):
    path = index.save(tmp_path / "index")
    index.sae.b_enc += 1
    with pytest.raises(ValueError, match="another SAE"):
        interp.load_index(path, smolvlm, index.sae)


def test_position_zero_is_excluded_for_image_tokens(get_tiny_model, images):
    index = interp.index_latents(
        get_tiny_model("instructblip"), build_random_sae(), images[:1], max_new_tokens=2
    )
    patches = [index.patches(latent) for latent in range(64)]
    assert min(table["position"].min() for table in patches if len(table)) > 0
    assert all(box is None for table in patches for box in table["box"])


@pytest.fixture(params=["alice/project", "alice", "elsewhere"])
def index_path(request, smolvlm, images, tmp_path, monkeypatch):
    """A saved index of one image in the home directory `alice`."""
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    (tmp_path / "alice/images").mkdir(parents=True)
    image = shutil.copy(images[0].path, tmp_path / "alice/images/a.jpg")
    index = interp.index_latents(smolvlm, build_random_sae(), image, max_new_tokens=2)
    return index.save(tmp_path / request.param / "index")


def test_a_saved_index_omits_the_user_name(index_path):
    assert b"alice" not in index_path.read_bytes()


def test_a_saved_index_loads_in_another_home(smolvlm, index_path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str((tmp_path / "alice").rename(tmp_path / "bob")))
    path = tmp_path / str(index_path.relative_to(tmp_path)).replace("alice", "bob")
    index = interp.load_index(path, smolvlm, build_random_sae())
    assert index.images == [tmp_path / "bob/images/a.jpg"]


def test_image_directory_overrides_the_saved_location(smolvlm, index_path, tmp_path):
    index = interp.load_index(index_path, smolvlm, build_random_sae(), image_directory=tmp_path)
    assert index.images == [tmp_path / "a.jpg"]


def test_moved_index_resolves_images_through_the_cache(smolvlm, images, index, tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    path = index.save(tmp_path / "index").rename(tmp_path / "a/b/index")
    assert interp.load_index(path, smolvlm, index.sae).images == [x.path for x in images]
