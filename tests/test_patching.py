"""Compare batched activation patching with one hooked forward pass per cell."""

import pytest
import torch
from PIL import Image

import interp

ANSWERS = (" dog", " cat")


def compute_reference_metric(model, source, target, name, by, column, roles):
    source_activation = model.run_with_cache(source, names_filter=name)[1][name]

    def apply_patch(x, hook):
        positions = hook.at(column if by == "role" else roles)[0].nonzero()[:, 0]
        positions = [column] if by == "position" else positions
        x, source_values = (
            tensor.transpose(1, 2) if name.endswith("pattern") else tensor
            for tensor in (x, source_activation)
        )
        index = (0, positions, column) if by == "head" else (0, positions)
        x[index] = source_values[index]

    logits = model.run_with_hooks(target, fwd_hooks=[(name, apply_patch)])[0, -1]
    return float(logits[model.to_single_token(" dog")] - logits[model.to_single_token(" cat")])


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "point", "by", "roles"),
    [
        ("smolvlm", "hook_resid_pre", "role", list(interp.Role)),
        ("smolvlm", "hook_resid_mid", "position", "prompt"),
        ("smolvlm", "hook_resid_post", "role", ["image", "prompt"]),
        ("smolvlm", "attn.hook_pattern", "head", "prompt"),
        ("smolvlm", "attn.hook_k", "head", "image"),
        ("qwen", "attn.hook_z", "head", list(interp.Role)),
        ("fuyu", "hook_mlp_out", "role", list(interp.Role)),
    ],
)
def test_each_cell_equals_a_hooked_pass(get_tiny_model, images, name, point, by, roles):
    model = get_tiny_model(name)
    source_image, target_image = (Image.open(image.path).resize((300, 200)) for image in images[:2])
    source = model.prepare(source_image, "Is it a dog?")
    target = model.prepare(target_image, "Is it a cat?")
    short_name = point.rpartition("hook_")[2]
    result = interp.patch_activations(
        model, source, target, ANSWERS, point=short_name, by=by, roles=roles, layers=[0, 2, 3]
    )
    assert (result.table - result.target).abs().to_numpy().max() > 1e-2
    for (layer, column), value in result.table.stack().items():
        expected = compute_reference_metric(
            model, source, target, f"blocks.{layer}.{point}", by, column, roles
        )
        assert value == pytest.approx(expected, abs=1e-3)


def test_patching_every_differing_position_recovers_the_source(smolvlm, images):
    source, target = (smolvlm.prepare(image, "What is it?") for image in images[:2])
    result = interp.patch_activations(smolvlm, source, target, lambda logits: logits[:, 500])
    assert result.recovered.loc[0].to_dict() == pytest.approx(
        {"system": 0, "image": 1, "prompt": 0}, abs=1e-3
    )


@pytest.mark.parametrize(
    ("question", "options", "message"),
    [
        ("A much longer one", {"point": "pattern"}, "the same keys"),
        ("Ho", {"by": "head"}, "has no heads"),
        ("Ho", {"point": "residual"}, "point must be"),
        ("Ho", {"roles": "generated"}, "no generated position"),
        ("Ho", {"metric": lambda logits: logits[0, -1]}, "one value per row"),
    ],
)
def test_invalid_arguments_raise(smolvlm, question, options, message):
    source, target = smolvlm.prepare(None, "Hi"), smolvlm.prepare(None, question)
    with pytest.raises(ValueError, match=message):
        interp.patch_activations(smolvlm, source, target, **{"metric": ANSWERS, **options})
