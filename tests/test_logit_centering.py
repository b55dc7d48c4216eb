"""A vector added to every token's unembedding changes no probability, and so no latent's effect."""

import pandas as pd
import pytest
import torch
from tiny_models import build_direction, build_random_sae, build_tiny_smolvlm

import interp


@pytest.fixture(scope="module")
def shifted_model():
    model = interp.HookedVLM(*build_tiny_smolvlm())
    head = model.hf_model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight + build_direction(3), requires_grad=False)
    return model


def test_index_effects_are_relative_to_the_mean_logit(smolvlm, shifted_model, images):
    expected, actual = (
        interp.index_latents(model, build_random_sae(), images[:1], max_new_tokens=1, store=False)
        for model in (smolvlm, shifted_model)
    )
    pd.testing.assert_frame_equal(actual.promoting(" dog"), expected.promoting(" dog"), atol=1e-3)
    pd.testing.assert_frame_equal(actual.promoted(4), expected.promoted(4), atol=1e-3)


def test_attributed_latents_are_relative_to_the_mean_logit(smolvlm, shifted_model, images):
    [generation] = smolvlm.generate(images[:1], max_new_tokens=2)
    expected, actual = (
        interp.attribute(model, generation, "attention", sae=build_random_sae()).latents
        for model in (smolvlm, shifted_model)
    )
    pd.testing.assert_frame_equal(actual, expected, atol=1e-3)
