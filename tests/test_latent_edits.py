"""SAE edits and gated edits match their formulas, and have value semantics."""

import pytest
import torch
from tiny_models import D_MODEL, build_direction, build_random_sae, build_ssl
from torch.testing import assert_close

import interp

RESID = torch.randn(2, 20, D_MODEL, generator=torch.Generator().manual_seed(0))


def apply_edit(intervention):
    [edit] = intervention.get_edits()
    return edit.apply(RESID)


@pytest.mark.parametrize("rescaled", [False, True])
@pytest.mark.parametrize("value", [0.0, 4.0])
def test_a_clamp_sets_one_latent_and_keeps_the_error(rescaled, value):
    sae = build_random_sae()
    sae.cfg.rescale_acts_by_decoder_norm = rescaled
    latents = sae.encode(RESID)
    assert latents[..., 3].any()
    expected = (
        RESID + sae.decode(latents.index_fill(-1, torch.tensor([3]), value)) - sae.decode(latents)
    )
    edit = interp.Clamp(sae, 3, value) if value else interp.Ablate(sae, 3)
    assert_close(apply_edit(edit), expected, atol=1e-4, rtol=1e-4)


def test_project_out_removes_only_its_direction():
    projected = apply_edit(interp.ProjectOut(build_direction(0), 1))
    assert (projected @ build_direction(0)).abs().max() < 1e-4
    assert torch.linalg.matrix_rank((RESID - projected).flatten(0, 1), atol=1e-3) == 1


def test_a_gate_selects_the_steered_positions():
    steer, sae = interp.Steer(build_direction(0), 1), build_random_sae()
    gates = {
        interp.Gated(steer, probe=build_direction(1), threshold=2): RESID @ build_direction(1) > 2,
        interp.Gated(steer, sae=sae, latent=3): sae.encode(RESID)[..., 3] > 0,
    }
    for gated, is_open in gates.items():
        assert 0 < is_open.sum() < is_open.numel()
        assert_close(apply_edit(gated), RESID + is_open[..., None] * build_direction(0))


def test_replace_layer_applies_to_every_gated_edit():
    gated = interp.Gated(build_ssl(), probe=build_direction(1)).replace_layer(2)
    assert [edit.layer for edit in gated.get_edits()] == [2, 2]


def test_equality_depends_on_the_sae_weights():
    sae = build_random_sae()
    before = interp.Ablate(sae, 3)
    assert before == interp.Ablate(build_random_sae(), 3) != interp.Ablate(sae, 4)
    with torch.no_grad():
        sae.W_enc[0, 0] += 1
    assert before != interp.Ablate(build_random_sae(), 3)


def test_latent_edits_round_trip_through_a_file(tmp_path):
    sae = build_random_sae()
    values = [
        interp.Ablate(sae, 3),
        interp.Clamp(sae, 3, 2.0, roles="image"),
        interp.Splice(sae),
        interp.ProjectOut(build_direction(0), 1),
        interp.Gated(build_ssl(), sae=sae, latent=2, threshold=0.5),
        interp.Gated(interp.Ablate(sae, 1), probe=build_direction(1)),
        interp.Knockout("generated", layer=2, heads=[0, 1]),
    ]
    assert interp.load_interventions(interp.save_interventions(values, tmp_path / "v")) == values


@pytest.mark.parametrize(
    ("build_edit", "message"),
    [
        (lambda: interp.Ablate(build_random_sae(), 64), "from 0 to 63"),
        (lambda: interp.Ablate(build_random_sae(), 0, layer=2), "trained on blocks.1"),
        (
            lambda: interp.Splice(build_random_sae("blocks.1.hook_mlp_out"), hook="z", layer=1),
            "trained on",
        ),
        (lambda: interp.Splice(build_random_sae(width=8)), "width 8"),
        (lambda: interp.Gated(build_ssl()), "either probe="),
        (lambda: interp.Gated(build_ssl(), probe=build_direction(0, 5)), "width 5"),
        (lambda: interp.ProjectOut(torch.zeros(D_MODEL), 0), "all zeros"),
        (lambda: interp.Knockout("image", "generated"), "Swap"),
        (lambda: interp.Knockout(layer=9), "from 0 to 3"),
        (lambda: interp.Knockout(), "selects no position"),
    ],
)
def test_invalid_latent_edits_raise(smolvlm, build_edit, message):
    with pytest.raises(ValueError, match=message):
        smolvlm.generate(None, "Hi", build_edit())
