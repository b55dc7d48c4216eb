"""Invalid inputs raise before any image is processed."""

import pytest
import torch
from tiny_models import N_LAYERS, build_direction, build_ssl

import interp


def return_activation(x, hook):
    return x


INVALID_CALLS = [
    (
        lambda model, images: model.generate([*images, "missing.jpg"]),
        FileNotFoundError,
        "missing.jpg does not exist",
    ),
    (
        lambda model, images: model.run_with_cache("missing.jpg"),
        FileNotFoundError,
        "missing.jpg does not exist",
    ),
    (
        lambda model, images: model.generate([*images, __file__]),
        ValueError,
        "Cannot read the image",
    ),
    (lambda model, images: model.generate([[images[0], None]]), TypeError, "An image must be"),
    (
        lambda model, images: model.generate(images, interventions=build_ssl(layer=4)),
        ValueError,
        "layer 4 .* from 0 to 3",
    ),
    (
        lambda model, images: interp.sweep_layers(model, images, build_ssl(), [0, 9]),
        ValueError,
        "layer 9 .* from 0 to 3",
    ),
    (
        lambda model, images: interp.collect_mentions(model, images, layer=4),
        ValueError,
        "layer 4 .* from 0 to 3",
    ),
    (
        lambda model, images: interp.train_sae(model, images, layer=4),
        ValueError,
        "layer 4 .* from 0 to 3",
    ),
    (
        lambda model, images: interp.train_sae(model, images, layer=1, d_sae=8, k=9),
        ValueError,
        "k 9 is out of range",
    ),
    (
        lambda model, images: interp.compare(model, images, {"x": [build_ssl(width=5)]}),
        ValueError,
        r"width 5.*has shape \[32\]",
    ),
    (
        lambda model, images: model(images[0], interventions=build_ssl(width=5)),
        ValueError,
        r"width 5.*has shape \[32\]",
    ),
    (
        lambda model, images: model.run_with_hooks(
            images[0], fwd_hooks=[("blocks.1.hook_resid_pots", return_activation)]
        ),
        ValueError,
        "nearest is 'blocks.1.hook_resid_post'",
    ),
    (
        lambda model, images: model.run_with_cache(images[0], names_filter="blocks.9.hook_mlp_out"),
        ValueError,
        "from 0 to 3",
    ),
    (
        lambda model, images: model.run_with_cache(images[0], names_filter=lambda name: False),
        ValueError,
        "matches no hook",
    ),
    (
        lambda model, images: model.add_hook("embed", return_activation),
        ValueError,
        "no hook point 'embed'",
    ),
    (
        lambda model, images: interp.compare(
            model, images, {"x": interp.Hook("embed", return_activation)}
        ),
        ValueError,
        "no hook point",
    ),
    (lambda model, images: model.generate(images, max_tokens=5), TypeError, "max_tokens"),
    (lambda model, images: model.generate(images, decoding="greedy"), TypeError, r"Greedy\(\)"),
    (lambda model, images: model.generate(images, max_new_tokens=0), ValueError, "1 or more"),
    (
        lambda model, images: model.generate(images, max_new_tokens=5000),
        ValueError,
        "context of 2048",
    ),
    (lambda model, images: model.generate(images, kv_bytes=1000), MemoryError, "raise kv_bytes"),
    (
        lambda model, images: model.generate(images, ["one", "two"]),
        ValueError,
        "2 prompts for 5 images",
    ),
    (
        lambda model, images: model.generate(images, interventions=[[], []]),
        ValueError,
        "2 lists of interventions",
    ),
    (
        lambda model, images: model.generate(images, "<image> What?"),
        ValueError,
        "Remove <image> from",
    ),
    (
        lambda model, images: model.generate(images, interventions=[return_activation]),
        TypeError,
        r"Hook\(name, function\)",
    ),
    (
        lambda model, images: model.generate(
            [*images, None], "Hi", interp.Steer(build_direction(0), 0, roles="image")
        ),
        ValueError,
        "selects no position",
    ),
    (
        lambda model, images: model(None, "Hi", interventions=interp.Steer(build_direction(0), 0)),
        ValueError,
        "selects no position",
    ),
    (
        lambda model, images: model.generate(
            images, "Hi", [interp.SkipNewline(), interp.ParagraphBreak(1)]
        ),
        ValueError,
        "separate conditions",
    ),
    (
        lambda model, images: interp.compare(model, [images[0].path, images[1]], {}),
        TypeError,
        "Only some",
    ),
    (lambda model, images: interp.compare(model, images[:0], {}), ValueError, "No images"),
    (lambda model, images: interp.compare(model, images, [build_ssl()]), TypeError, "map names"),
    (
        lambda model, images: interp.compare(model, images, {"baseline": [build_ssl()]}),
        ValueError,
        "another name",
    ),
    (
        lambda model, images: interp.sweep_layers(model, images, interp.SkipNewline()),
        ValueError,
        "has a layer",
    ),
    (
        lambda model, images: interp.collect_mentions(model, images, 1, position="at"),
        ValueError,
        "'predict' or 'hold'",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), INVALID_CALLS)
def test_an_invalid_call_raises_before_processing(
    smolvlm, images, forbid_preprocessing, call, error, message
):
    with pytest.raises(error, match=message):
        call(smolvlm, images)


def test_a_truncated_image_raises_before_processing(
    smolvlm, images, forbid_preprocessing, tmp_path
):
    (tmp_path / "truncated.jpg").write_bytes(images[0].path.read_bytes()[:-3000])
    with pytest.raises(ValueError, match=r"truncated\.jpg: .*truncated"):
        smolvlm.generate([*images, tmp_path / "truncated.jpg"])


def test_nan_logits_raise(smolvlm, images):
    hook = interp.Hook("blocks.1.hook_resid_post", lambda x, hook: x * torch.nan)
    with pytest.raises(FloatingPointError, match="NaN"):
        smolvlm.generate(images[0], interventions=hook)


def test_editing_the_image_at_the_last_layer_warns(smolvlm):
    with pytest.warns(UserWarning, match="cannot change any generated token"):
        smolvlm.condition(build_ssl(layer=N_LAYERS - 1))
