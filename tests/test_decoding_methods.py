"""DoLa, VCD, CODE and OPERA match their reference implementations, with any batch and edits."""

import pytest
import reference_decoding
import torch
from reference import get_token_ids
from tiny_models import N_LAYERS, build_ssl, get_kv_bytes

import interp

METHODS = [
    interp.DoLa(layers=(0, 1, 3)),
    interp.DoLa("high", base=interp.Sample(1)),
    interp.VCD(),
    interp.VCD(base=interp.Sample()),
    interp.CODE(description_tokens=7),
    interp.OPERA(2, 3),
]


pytestmark = pytest.mark.usefixtures("disable_gradients")


@pytest.mark.slow
@pytest.mark.parametrize(("edits", "penalty"), [([], 1.0), ([build_ssl()], 1.2)])
def test_dola_matches_the_reference(smolvlm, images, edits, penalty):
    method = interp.DoLa((0, 1, 2, 3), repetition_penalty=penalty)
    actual = get_token_ids(
        smolvlm.generate(images[:2], "Hi", edits, decoding=method, max_new_tokens=14)
    )
    assert actual == [
        reference_decoding.decode_dola(smolvlm, image, "Hi", edits, 14, range(4), penalty)
        for image in images[:2]
    ]
    assert actual != get_token_ids(smolvlm.generate(images[:2], "Hi", edits, max_new_tokens=14))


@pytest.mark.parametrize(
    ("n_layers", "low", "high"),
    [(32, range(0, 16, 2), range(16, 32, 2)), (60, range(0, 20, 2), range(40, 60, 2))],
)
def test_dola_resolves_low_and_high_layers(smolvlm, monkeypatch, n_layers, low, high):
    monkeypatch.setattr(smolvlm.backbone.config, "num_hidden_layers", n_layers)
    for name, counts in {"low": low, "high": high}.items():
        assert [
            layer + 1 for layer in interp.DoLa(name).get_required_outputs(smolvlm.backbone).layers
        ] == list(counts)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llava", "llava_next", "qwen", "instructblip", "fuyu"])
def test_vcd_matches_the_reference(get_tiny_model, images, name):
    model = get_tiny_model(name)
    actual = get_token_ids(
        model.generate(images[:2], "Hi", decoding=interp.VCD(), max_new_tokens=10)
    )
    assert actual == [reference_decoding.decode_vcd(model, image, "Hi", 10) for image in images[:2]]
    assert actual != get_token_ids(model.generate(images[:2], "Hi", max_new_tokens=10))


def test_vcd_noise_schedule_has_the_published_values():
    assert interp.VCD().weights == pytest.approx((0.8630, 0.5052), abs=1e-4)
    assert interp.VCD(noise_step=999).weights == pytest.approx((0.2850, 0.9585), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llava_next", "qwen", "instructblip"])
def test_code_matches_the_reference(get_tiny_model, images, name):
    model, method = get_tiny_model(name), interp.CODE(description_tokens=6)
    actual = get_token_ids(model.generate(images[:2], "Hi", decoding=method, max_new_tokens=10))
    assert actual == [
        reference_decoding.decode_code(model, image, "Hi", 10, 6) for image in images[:2]
    ]
    assert actual != get_token_ids(model.generate(images[:2], "Hi", max_new_tokens=10))


@pytest.mark.slow
def test_opera_rollback_matches_the_reference(smolvlm, images):
    sink_position = len(smolvlm.prepare(images[0], "Hi")) + 11

    def boost_sink_attention(scores, hook):
        scores[..., sink_position : sink_position + 1] += 6

    edits = [build_ssl(), interp.Hook("blocks.3.attn.hook_attn_scores", boost_sink_attention)]
    method = interp.OPERA(2, 2, scale=20, threshold=2)
    actual = smolvlm.generate(images[:2], "Hi", edits, decoding=method, max_new_tokens=24)
    expected, rollbacks = zip(
        *(
            reference_decoding.decode_opera(smolvlm, image, "Hi", edits, 24, method)
            for image in images[:2]
        ),
        strict=True,
    )
    assert get_token_ids(actual) == list(expected)
    assert sum(rollbacks) > 2


@pytest.mark.slow
def test_opera_penalty_changes_the_tokens_at_a_high_scale(smolvlm, images):
    sequences = []
    for weight in (1, 0):
        method = interp.OPERA(2, 3, scale=1000, penalty_weight=weight)
        sequences += get_token_ids(
            smolvlm.generate(images[0], "Hi", decoding=method, max_new_tokens=15)
        )
        assert (
            sequences[-1]
            == reference_decoding.decode_opera(smolvlm, images[0], "Hi", [], 15, method)[0]
        )
    assert sequences[0] != sequences[1]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_batched_output_matches_unbatched_under_memory_limits(smolvlm, images, method):
    requests = [
        (images[0], "Hi", []),
        (images[0], "Hi", [build_ssl(0)]),
        (images[0], "Why?", [interp.SkipNewline()]),
        (images[1], "Hi", [interp.ParagraphBreak(1), build_ssl()]),
    ]
    options = {"decoding": method, "max_new_tokens": 62}
    unbatched = [smolvlm.generate(*request, **options)[0] for request in requests]
    min_kv_bytes = get_kv_bytes(smolvlm, N_LAYERS * (3 + 4 * method.sequences_per_request))
    for extra_options in ({}, {"kv_bytes": min_kv_bytes}, {"compile": True}):
        batched = smolvlm.generate(*zip(*requests, strict=True), **options, **extra_options)
        assert get_token_ids(batched) == get_token_ids(unbatched)
    # The comparison is only meaningful if the logit edits took effect.
    assert "\n" not in unbatched[2].text
    assert unbatched[3].text.partition(".")[2][:2] in ("\n\n", "")


def test_every_method_runs_on_every_family(family, images):
    for method in METHODS[::2] + METHODS[-1:]:
        options = {"decoding": method, "max_new_tokens": 3, "interventions": build_ssl()}
        outputs = family.generate([images[0], (images[1], images[2])], "Hi", **options)
        assert get_token_ids(outputs[:1]) == get_token_ids(
            family.generate(images[0], "Hi", **options)
        )


def test_contrastive_decoding_records_the_positive_sequence(smolvlm, images):
    [output] = smolvlm.generate(images[0], decoding=interp.VCD(), max_new_tokens=5, record=2)
    torch.testing.assert_close(
        output.activations, smolvlm.capture(output, 2)[0].activations, atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("build_decoding", "error", "message"),
    [
        (lambda: interp.VCD(base=interp.Beam()), TypeError, "base must be"),
        (lambda: interp.VCD(noise_step=1000), ValueError, "0 to 999"),
        (lambda: interp.DoLa("middle"), ValueError, "'low', 'high'"),
        (lambda: interp.DoLa([4]), ValueError, "from 0 to 3"),
        (lambda: interp.DoLa(beta=2), ValueError, "from 0 to 1"),
        (lambda: interp.OPERA(candidates=0), ValueError, "1 or more"),
        (interp.CODE, ValueError, "needs an image"),
    ],
)
def test_invalid_decoding_settings_raise_before_processing(
    smolvlm, images, forbid_preprocessing, build_decoding, error, message
):
    with pytest.raises(error, match=message):
        smolvlm.generate([images[0], None], decoding=build_decoding())
