"""Forward passes, hook points and the activation cache."""

import pytest
import torch
from reference import build_hf_inputs
from tiny_models import N_LAYERS, build_direction, build_ssl
from torch.testing import assert_close

import interp

QUESTION = "What is on the table?"
HOOK_POINTS = [
    "hook_resid_pre",
    "attn.hook_z",
    "hook_attn_out",
    "hook_resid_mid",
    "mlp.hook_post",
    "hook_mlp_out",
    "hook_resid_post",
]


@pytest.mark.parametrize("with_image", [True, False])
def test_logits_and_residuals_equal_transformers(model, images, with_image):
    image = images[0] if with_image else None
    expected = model.hf_model(**build_hf_inputs(model, image, QUESTION), output_hidden_states=True)
    logits, cache = model.run_with_cache(image, QUESTION, names_filter=lambda name: "resid" in name)
    assert_close(logits, expected.logits)
    assert_close(model(image, QUESTION), expected.logits)
    for layer in range(N_LAYERS):
        assert_close(cache["resid_pre", layer], expected.hidden_states[layer])


def test_cached_components_sum_to_the_residual_stream(model, images):
    _, cache = model.run_with_cache(images[0], QUESTION)
    assert_close(cache["resid_mid", 1], cache["resid_pre", 1] + cache["attn_out", 1])
    assert_close(cache.decompose_resid().sum(0), cache["resid_post", -1], atol=1e-4, rtol=1e-4)


def test_cached_activations_have_the_configured_dimensions(model, images):
    _, cache = model.run_with_cache(images[0], QUESTION)
    assert cache["z", 0].shape[2:] == (model.cfg.n_heads, model.cfg.d_head)
    assert cache["post", 0].shape[-1] == model.cfg.d_mlp


@pytest.mark.parametrize("point", HOOK_POINTS)
def test_every_hook_point_can_edit_in_place_or_by_returning(model, images, point):
    def double_in_place(x, hook):
        x.mul_(2)

    name = f"blocks.1.{point}"
    with torch.no_grad():
        returned = model.run_with_hooks(images[0], fwd_hooks=[(name, lambda x, hook: 2 * x)])
        assert torch.equal(
            model.run_with_hooks(images[0], fwd_hooks=[(name, double_in_place)]), returned
        )
        assert not torch.allclose(returned, model(images[0]), atol=1e-2)


def test_an_edit_at_resid_mid_reaches_the_stream(model, images):
    hook = interp.Hook("blocks.1.hook_resid_mid", lambda x, hook: x + 5)
    _, cache = model.run_with_cache(images[0], interventions=[hook])
    assert_close(cache["resid_mid", 1], cache["resid_pre", 1] + cache["attn_out", 1] + 5)
    assert_close(cache["resid_post", 1], cache["resid_mid", 1] + cache["mlp_out", 1])


@pytest.mark.parametrize("role", list(interp.Role))
def test_steer_edits_only_its_role(model, images, role):
    steer = interp.Steer(build_direction(0), layer=1, strength=2, roles=role)
    _, baseline = model.run_with_cache(images[0], continuation=[500, 600])
    _, steered = model.run_with_cache(images[0], continuation=[500, 600], interventions=steer)
    roles = model.prepare(images[0], continuation=[500, 600]).roles
    expected = (
        torch.tensor([position_role == role for position_role in roles])[:, None]
        * 2
        * build_direction(0)
    )
    assert expected.any()
    assert_close((steered["resid_post", 1] - baseline["resid_post", 1])[0], expected)
    assert torch.equal(steered["resid_post", 1], steered["resid_pre", 2])


def test_zero_strength_gives_identical_logits(model, images):
    assert torch.equal(model(images[0], interventions=build_ssl(gamma=0)), model(images[0]))


def test_backward_hooks_get_gradients(smolvlm, images):
    gradients = []
    with smolvlm.hooks(
        bwd_hooks=[("blocks.1.hook_resid_mid", lambda gradient, hook: gradients.append(gradient))]
    ):
        smolvlm(images[0])[0, -1, 0].backward()
    smolvlm.zero_grad()
    assert len(gradients) == 1
    assert gradients[0].abs().sum() > 0


def test_the_transformers_model_is_restored_after_a_hook_raises(model, images):
    def get_hook_state():
        modules = model.hf_model.modules()
        hooks = [
            (len(module._forward_hooks), len(module._forward_pre_hooks), "forward" in vars(module))
            for module in modules
        ]
        return hooks, model.hf_model.get_decoder().config._attn_implementation

    before = get_hook_state()
    hook = interp.Hook("blocks.2.hook_mlp_out", lambda x, hook: 1 / 0)
    for call in (model.forward, model.generate):
        with pytest.raises(ZeroDivisionError):
            call(images[0], interventions=[hook])
    assert get_hook_state() == before
    assert not any(point.has_hooks() for point in model.hook_points())
