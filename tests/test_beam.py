"""Beam search equals that of transformers."""

import pytest
from reference import get_token_ids, run_hf_generate
from tiny_models import N_LAYERS, build_ssl, get_kv_bytes

import interp


@pytest.mark.slow
@pytest.mark.parametrize(("width", "length_penalty"), [(2, 1.0), (5, 1.0), (3, 0.0), (3, 2.0)])
def test_beams_equal_transformers(smolvlm, images, width, length_penalty):
    prompts = ["Describe it.", "Hi", "Is there a dog?"]
    outputs = smolvlm.generate(
        images[:3],
        prompts,
        build_ssl(),
        decoding=interp.Beam(width, length_penalty),
        max_new_tokens=25,
    )
    options = {"num_beams": width, "length_penalty": length_penalty}
    assert get_token_ids(outputs) == [
        run_hf_generate(smolvlm, output.image, output.prompt, 25, build_ssl(), **options)
        for output in outputs
    ]


@pytest.mark.slow
def test_token_suppression_applies_to_log_probabilities_as_in_transformers(model, images):
    outputs = model.generate(
        images[:3], "Hi", interp.SkipNewline(), decoding=interp.Beam(3), max_new_tokens=25
    )
    options = {"num_beams": 3, "suppress_tokens": list(model.vocabulary.newline_ids)}
    assert get_token_ids(outputs) == [
        run_hf_generate(model, output.image, "Hi", 25, **options) for output in outputs
    ]


@pytest.mark.slow
def test_beams_are_independent_of_kv_bytes_and_batch_size(smolvlm, images, monkeypatch):
    monkeypatch.setattr(smolvlm.vocabulary, "eos_token_ids", frozenset())
    options = {
        "interventions": [build_ssl(), interp.ParagraphBreak(1)],
        "decoding": interp.Beam(2),
        "max_new_tokens": 130,
    }
    expected = get_token_ids(smolvlm.generate(images[:3], **options))
    for limit in ({"kv_bytes": get_kv_bytes(smolvlm, 10 * N_LAYERS)}, {"batch_size": 1}):
        assert get_token_ids(smolvlm.generate(images[:3], **options, **limit)) == expected


def test_recording_with_beams_raises_and_suggests_capture(smolvlm, images, forbid_preprocessing):
    with pytest.raises(ValueError, match=r"model\.capture"):
        smolvlm.generate(images, decoding=interp.Beam(), record=1)
