"""The token distribution and the settings of `Sample`."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import interp
from interp.decoding.base import SequenceState


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, None, 1.0), (0.5, 3, 1.0), (2.0, 5, 0.7)]
)
def test_samples_follow_the_distribution_that_transformers_defines(temperature, top_k, top_p):
    logits = torch.tensor([[0.0, 2.0, -torch.inf, 1.0, 0.5, -1.0, 1.5]])
    warped = logits
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or 7),
        TopPLogitsWarper(top_p),
    ):
        warped = warper(None, warped)
    expected, sample_count = warped.softmax(-1)[0], 8000
    sampled_ids = interp.Sample(0, temperature, top_k, top_p).sample(
        logits.expand(sample_count, -1),
        [
            SequenceState(
                prompt=None, condition=None, identity=str(index // 40), tokens=[0] * (index % 40)
            )
            for index in range(sample_count)
        ],
    )
    frequencies = sampled_ids.bincount(minlength=7) / sample_count
    assert torch.equal(frequencies == 0, expected == 0)
    torch.testing.assert_close(frequencies, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 0}, {"top_p": 0}, {"seed": -1}])
def test_invalid_sampling_settings_are_rejected(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        interp.Sample(**settings)
