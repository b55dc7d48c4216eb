"""Activations from `model.capture`, and the accessors of recorded activations."""

import pytest
import torch
from tiny_models import build_ssl
from torch.testing import assert_close

import interp


@pytest.mark.parametrize("roles", ["image", ("prompt", "generated")])
def test_capture_equals_recording_while_generating(model, images, roles):
    outputs = model.generate(
        [images[0], images[0], images[1]],
        "Hi",
        [[], [build_ssl()], [build_ssl(0)]],
        max_new_tokens=9,
        record=[1, 2],
    )
    for output, captured in zip(outputs, model.capture(outputs, [1, 2], roles), strict=True):
        assert captured.token_ids == output.token_ids
        assert_close(
            captured.activations,
            {layer: output.at(layer, roles) for layer in (1, 2)},
            atol=1e-3,
            rtol=1e-3,
        )


def test_capture_of_a_prompt_stops_after_the_last_requested_layer(smolvlm, images):
    _, cache = smolvlm.run_with_cache(images[0], "Hi", interventions=build_ssl())
    with smolvlm.backbone.decoder.layers[2].register_forward_hook(
        lambda *_: pytest.fail("block 2 ran")
    ):
        [captured] = smolvlm.capture(images[0], 1, prompt="Hi", interventions=build_ssl())
    assert_close(captured.activations[1], cache["resid_post", 1][0], atol=1e-3, rtol=1e-3)


def test_capture_of_a_prompt_has_no_generated_positions(smolvlm, images):
    [captured] = smolvlm.capture(images[0], 1, prompt="Hi")
    assert captured.token_ids == []
    assert len(captured.predicting(1)) == len(captured.holding(1)) == 0


def test_reading_an_unrecorded_layer_or_role_raises(smolvlm, images):
    [output] = smolvlm.generate(
        images[0], max_new_tokens=3, record=1, record_roles=interp.Role.GENERATED
    )
    assert torch.equal(output.holding(1), output.activations[1])
    with pytest.raises(ValueError, match="No prompt position"):
        output.predicting(1)
    with pytest.raises(ValueError, match="record=2"):
        output.holding(2)
