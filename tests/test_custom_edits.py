"""User-defined interventions."""

import dataclasses

import pytest
import torch
from reference import get_token_ids
from tiny_models import build_direction

import interp

SHORT_RUN_OPTIONS = {"max_new_tokens": 6, "store": False}


@dataclasses.dataclass(frozen=True)
class Scale(interp.ResidualEdit):
    factor: object
    layer: int
    roles: tuple = ("image",)

    def apply(self, resid):
        return self.factor * resid


def test_a_custom_edit_composes_in_order(smolvlm, images):
    steer = interp.Steer(build_direction(0), 1, roles="image")
    interventions = [[], [Scale(2, 1), steer], [steer, Scale(2, 1)], [Scale(3, 1)]]
    outputs = smolvlm.generate([images[0]] * 4, "Hi", interventions, max_new_tokens=1, record=1)
    x, *edited = (output.at(1, "image") for output in outputs)
    torch.testing.assert_close(
        edited, [2 * x + build_direction(0), 2 * (x + build_direction(0)), 3 * x]
    )


class ScaleInPlace(Scale):
    def apply(self, resid):
        return resid.mul_(self.factor)


def test_an_in_place_edit_respects_its_roles_and_gate(smolvlm, images):
    def record_activations(edit_class):
        edit = edit_class(3, 1, roles="image")
        interventions = [[edit], [interp.Gated(edit, probe=build_direction(0))]]
        outputs = smolvlm.generate([images[0]] * 2, "Hi", interventions, max_new_tokens=2, record=1)
        return [output.activations[1] for output in outputs]

    torch.testing.assert_close(record_activations(ScaleInPlace), record_activations(Scale))


def test_an_edit_with_no_reliable_digest_is_rejected(smolvlm, images, forbid_preprocessing):
    with pytest.raises(TypeError, match="not ndarray"):
        smolvlm.generate(images, interventions=Scale(build_direction(0).numpy(), 1))


@dataclasses.dataclass(frozen=True)
class Add(interp.ResidualEdit):
    direction: torch.Tensor
    layer: int
    strength: float = 1.0
    roles: tuple = ("generated",)

    def apply(self, resid):
        return resid + self.strength * self.direction


def test_a_custom_edit_sweep_with_controls_matches_steer(smolvlm, images):
    direction = build_direction(0).requires_grad_()
    custom, built_in = (
        interp.sweep_layers(
            smolvlm,
            images[:1],
            edit_class(direction, 1),
            [0, 2],
            strengths=[1, 50],
            controls=True,
            **SHORT_RUN_OPTIONS,
        )
        for edit_class in (Add, interp.Steer)
    )
    assert custom.captions.equals(built_in.captions)
    assert custom.captions["caption"].nunique() > 3


def test_the_repr_of_a_custom_edit_abbreviates_tensors():
    assert len(repr(Add(build_direction(0).requires_grad_(), 1))) < 100


def test_a_redefined_class_is_a_distinct_edit(smolvlm, images):
    def define_edit(sign):
        class Flip(Scale):
            def apply(self, resid):
                return sign * resid

        return [Flip(1, 0)]

    outputs = smolvlm.generate(
        [images[0]] * 2, "Hi", [define_edit(1), define_edit(-9)], max_new_tokens=6
    )
    assert get_token_ids(outputs)[0] != get_token_ids(outputs)[1]


def test_a_class_whose_settings_are_not_fields_is_rejected():
    class NotADataclass(interp.ResidualEdit):
        def __init__(self, layer):
            self.layer = layer

    class MissingDecorator(Scale):
        extra_field: int

    for edit_class in (NotADataclass, MissingDecorator):
        with pytest.raises(TypeError, match="dataclass"):
            edit_class(1)


def test_a_residual_edit_without_roles_is_rejected():
    with pytest.raises(TypeError, match="roles"):
        dataclasses.make_dataclass(
            "WithoutRoles", ["layer"], bases=(interp.ResidualEdit,), frozen=True
        )(1)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, r"needs apply\(self, logits, histories, vocabulary\)"),
        ({"apply": lambda self, logits: logits}, "needs apply"),
        ({"apply": lambda self, *_: None}, "must return a tensor"),
        ({"apply": lambda self, logits, *_: logits[0]}, "of the shape"),
    ],
)
def test_an_invalid_apply_method_raises(smolvlm, members, message):
    with pytest.raises(TypeError, match=message):
        smolvlm.generate(
            None, "Hi", type("CustomEdit", (interp.LogitEdit,), members)(), max_new_tokens=2
        )
