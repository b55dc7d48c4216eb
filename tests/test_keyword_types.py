"""Editors see every keyword argument of the public API, with the type that the code accepts."""

import dataclasses
import inspect
import types
import typing

import pytest

import interp
from interp.engine.options import GenerateKwargs
from interp.hooked_vlm.model import ForwardKwargs
from interp.runs.options import RunKwargs
from interp.sae.fit import RecipeKwargs

FUNCTION_TYPES = types.FunctionType | classmethod | staticmethod


def iter_public_functions():
    for name in interp.__all__:
        value = getattr(interp, name)
        if inspect.isclass(value):
            members = inspect.getmembers_static(value, lambda x: isinstance(x, FUNCTION_TYPES))
            names = [name for name, _ in members if name == "__init__" or name[0] != "_"]
            yield from (getattr(value, name) for name in names)
        elif inspect.isfunction(value):
            yield value


@pytest.mark.parametrize(
    ("typed_dict", "options_class"),
    [
        (GenerateKwargs, interp.Options),
        (RunKwargs, interp.RunOptions),
        (RecipeKwargs, interp.Recipe),
    ],
)
def test_typed_dict_has_the_fields_of_its_dataclass(typed_dict, options_class):
    field_types = typing.get_type_hints(options_class)
    expected = {field.name: field_types[field.name] for field in dataclasses.fields(options_class)}
    assert typing.get_type_hints(typed_dict) == expected
    assert not typed_dict.__required_keys__


def test_run_with_hooks_declares_the_keyword_arguments_of_forward():
    parameters = inspect.signature(interp.HookedVLM.forward).parameters.values()
    expected = {x.name: x.annotation for x in parameters if x.kind is x.KEYWORD_ONLY}
    assert typing.get_type_hints(ForwardKwargs) == expected


def test_no_public_function_takes_untyped_keyword_arguments():
    annotations = {
        function.__qualname__: parameter.annotation
        for function in iter_public_functions()
        if (getattr(function, "__module__", None) or "").startswith("interp.")
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind is parameter.VAR_KEYWORD
    }
    assert "Unpack[" in str(annotations["compare"])
    assert [name for name, x in annotations.items() if x in (typing.Any, "Any")] == []
