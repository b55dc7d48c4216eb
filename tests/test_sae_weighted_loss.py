"""`fit_sae(loss_directions=)` weights the reconstruction error by direction."""

import pytest
import sae_lens
import torch
from torch.testing import assert_close

import interp
from interp.sae import fit
from interp.sae.weighted_loss import build_input_transform

D_MODEL = 8


@pytest.fixture
def activations():
    """Rows whose last coordinate has the lowest variance."""
    scales = torch.tensor([1.0] * (D_MODEL - 1) + [0.3])
    return torch.randn(256, D_MODEL, generator=torch.Generator().manual_seed(0)) * scales + 5


def fit_small_sae(activations, **options):
    return interp.fit_sae(activations, 2, hook_name="resid_post", progress=False, **options)


def test_transformed_squared_error_equals_the_weighted_loss(activations):
    directions, errors = activations[:3], activations[3:9]
    matrix = build_input_transform(directions, 7, D_MODEL).matrix
    projections = errors @ directions.T / torch.linalg.matrix_norm(directions, 2)
    expected = errors.square().sum(1) + 7 * projections.square().sum(1)
    assert_close((errors @ matrix).square().sum(1), expected)


def test_weighting_lowers_the_error_along_a_low_variance_direction(activations):
    recipe = {"d_sae": 4, "k": 2, "epochs": 100, "learning_rate": 0.03}
    unweighted_error, weighted_error = (
        (sae(activations) - activations)[:, -1].square().mean()
        for sae in (
            fit_small_sae(activations, **recipe),
            fit_small_sae(activations, loss_directions=torch.eye(D_MODEL)[-1], **recipe),
        )
    )
    assert weighted_error < 0.2 * unweighted_error


@pytest.mark.parametrize(
    "config_class", [sae_lens.TopKTrainingSAEConfig, sae_lens.BatchTopKTrainingSAEConfig]
)
def test_saved_sae_matches_one_fitted_to_transformed_inputs(activations, config_class, tmp_path):
    recipe = {"config": config_class(d_in=D_MODEL, d_sae=16, k=4), "epochs": 2}
    fit_small_sae(activations, loss_directions=activations[:3], **recipe).save_model(tmp_path)
    sae = interp.load_sae(tmp_path)
    matrix, inverse = build_input_transform(activations[:3], 50, D_MODEL)
    reference = fit_small_sae(activations @ matrix, **recipe)
    tolerances = {"atol": 1e-3, "rtol": 1e-3}
    assert_close(sae.encode(activations), reference.encode(activations @ matrix), **tolerances)
    assert_close(sae(activations), reference(activations @ matrix) @ inverse, **tolerances)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_directions": torch.ones(2, 3)}, r"must be \[direction, 8\], got \[2, 3\]"),
        ({"loss_directions": torch.zeros(2, D_MODEL)}, "nonzero row"),
        ({"loss_directions": torch.full((2, D_MODEL), torch.nan)}, "must be finite"),
        ({"loss_direction_weight": -1}, "must be 0 or more, got -1"),
        (
            {"config": sae_lens.MatchingPursuitTrainingSAEConfig(D_MODEL, 16, decoder_init_norm=1)},
            "not supported with this config",
        ),
    ],
)
def test_invalid_arguments_raise_before_training(activations, monkeypatch, options, message):
    monkeypatch.setattr(fit, "run_trainer", lambda *_: pytest.fail("Training started."))
    with pytest.raises(ValueError, match=message):
        fit_small_sae(activations, **{"loss_directions": activations, **options})
