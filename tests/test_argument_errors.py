"""Errors for common argument mistakes include the correct call."""

import pytest
from tiny_models import build_random_sae, build_ssl

import interp
from interp.cli.main import main


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, sae: interp.index_latents(sae, model, None), "order of the arguments"),
        (lambda model, sae: interp.Clamp(3, sae, 1.0, layer=1), "order of the arguments"),
        (lambda model, sae: interp.Steer(sae, 3), "W_dec"),
        (lambda model, sae: interp.view_latents(model, sae), "index_latents first"),
        (lambda model, sae: model.generate(None, build_ssl()), "interventions="),
        (lambda model, sae: interp.compare(model, None, {}, max_tokens=3), "max_new_tokens"),
    ],
)
def test_misplaced_arguments_raise_type_error(smolvlm, forbid_preprocessing, call, message):
    with pytest.raises(TypeError, match=message):
        call(smolvlm, build_random_sae())


@pytest.mark.parametrize(
    ("convert_result", "file_name"), [(lambda result: result, "r.CSV"), (interp.report, "r.png")]
)
def test_saving_rejects_only_a_mismatched_extension(
    smolvlm, images, tmp_path, convert_result, file_name
):
    result = interp.sweep_strengths(smolvlm, images[:1], build_ssl(), 0.5, max_new_tokens=1)
    with pytest.raises(ValueError, match="extension"):
        convert_result(result).save(tmp_path / file_name)
    assert convert_result(result).save(tmp_path / "gamma_0.5").exists()


def test_a_command_rejects_a_mismatched_extension_before_loading_the_model(
    images, tmp_path, capsys
):
    arguments = [images[0].path, "--model", tmp_path / "absent", "--out", tmp_path / "r.csv"]
    assert main(["compare", *map(str, arguments)]) == 1
    assert "writes .json" in capsys.readouterr().err


def test_an_edit_without_a_control_warns(smolvlm, images):
    conditions = {
        "a": build_ssl(),
        "b": interp.Splice(build_random_sae()),
        "c": interp.SkipNewline(),
    }
    with pytest.warns(UserWarning, match=r"no control for \['b'\]"):
        interp.compare(smolvlm, images[:1], conditions, controls=2, max_new_tokens=1)
