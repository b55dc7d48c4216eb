"""Fields of interventions, decoding methods and options are validated and converted."""

import dataclasses
import math
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
import torch

import interp


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: interp.Beam(0), ValueError, "width must be an integer, 1 or more, got 0."),
        (lambda: interp.Beam("3"), TypeError, "width must be an integer, 1 or more, got '3'."),
        (lambda: interp.Beam(True), TypeError, "width must be an integer, 1 or more, got True."),
        (
            lambda: interp.Sample(top_k=2.5),
            TypeError,
            "top_k must be an integer, 1 or more, got 2.5.",
        ),
        (lambda: interp.Scale(math.nan), ValueError, "factor must be a finite number, got nan."),
        (
            lambda: interp.VCD(beta=math.nan),
            ValueError,
            "beta must be a number from 0 to 1, got nan.",
        ),
        (
            lambda: interp.AttentionEdit(bias=math.nan),
            ValueError,
            "bias must be a finite number or -math.inf, got nan.",
        ),
        (
            lambda: interp.SkipNewline(math.nan),
            ValueError,
            "penalty must be a finite number or math.inf, got nan.",
        ),
        (
            lambda: interp.TokenSelector(after=[]),
            ValueError,
            "after must be one or more token ids or texts, got [].",
        ),
        (
            lambda: interp.SSL([1.0], [1.0], 0, visual_span="half"),
            ValueError,
            "visual_span must be 'all' or 'released', got 'half'.",
        ),
        (
            lambda: interp.RunOptions(ray=2),
            TypeError,
            "ray must be True or a cluster's address, got 2.",
        ),
        (
            lambda: interp.Recipe(epochs=0),
            ValueError,
            "epochs must be an integer, 1 or more, got 0.",
        ),
    ],
)
def test_an_invalid_field_raises_one_line_with_its_name_and_value(build, error, message):
    with pytest.raises(error) as raised:
        build()
    assert (type(raised.value), str(raised.value)) == (error, message)


def test_array_scalars_become_python_numbers():
    converted = interp.Sample(np.int64(3), torch.tensor(2), np.uint8(4), np.float32(0.5))
    assert repr(converted) == repr(interp.Sample(3, 2.0, 4, 0.5))


def test_arrays_of_indices_become_tuples():
    selector = interp.TokenSelector(positions=torch.tensor([3, -1, 3]), token_ids=np.array([5]))
    assert (selector.positions, selector.token_ids) == ((3, -1), (5,))


def test_replace_validates_the_new_value():
    with pytest.raises(ValueError, match="max_new_tokens"):
        dataclasses.replace(interp.Options(), max_new_tokens=0)


@dataclasses.dataclass(frozen=True)
class Clip(interp.ActivationEdit):
    limit: Annotated[float, pydantic.Field(gt=0)]
    mode: Literal["hard", "soft"] = "hard"
    hint: int = 0


def test_a_custom_field_with_a_constraint_is_validated():
    with pytest.raises(ValueError, match="limit must be greater than 0, got -1"):
        Clip(-1)


def test_a_custom_field_with_a_plain_annotation_is_not_validated():
    assert Clip(1, hint="text").hint == "text"
