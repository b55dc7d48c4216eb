"""Validate and convert the fields of a standard dataclass with pydantic.

A field is validated if its type uses `Annotated` or `Literal`. Any other annotation is only a hint,
as in every dataclass, so a user's subclass may declare `layer: int` and receive a range.
"""

import dataclasses
import reprlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, TypedDict, get_args, get_origin
from weakref import WeakKeyDictionary

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    with_config,
)

_UNWRAP_SCALAR = BeforeValidator(lambda x: x.item() if getattr(x, "ndim", None) == 0 else x)
Integer = Annotated[int, Field(strict=True, description="an integer"), _UNWRAP_SCALAR]
NonNegativeInt = Annotated[Integer, Field(ge=0, description="an integer, 0 or more")]
PositiveInt = Annotated[Integer, Field(ge=1, description="an integer, 1 or more")]
Number = Annotated[float, Field(strict=True), _UNWRAP_SCALAR]
FiniteFloat = Annotated[Number, Field(allow_inf_nan=False, description="a finite number")]
PositiveFloat = Annotated[FiniteFloat, Field(gt=0, description="a finite number above 0")]
Ratio = Annotated[Number, Field(ge=0, le=1, description="a number from 0 to 1")]
PositiveRatio = Annotated[Number, Field(gt=0, le=1, description="above 0 and at most 1")]

_validators: WeakKeyDictionary[type, tuple[list[str], TypeAdapter]] = WeakKeyDictionary()


class ValidatedFields:
    """The base class of dataclasses whose constructor validates and converts their fields.

    The `description` of a `pydantic.Field` completes the error message "<name> must be ...".

    Raises:
        TypeError: A field has the wrong type.
        ValueError: A field violates a constraint.
    """

    def __post_init__(self) -> None:
        if (cls := type(self)) not in _validators:
            _validators[cls] = _build_validator(cls)
        names, adapter = _validators[cls]
        try:
            values = adapter.validate_python({name: getattr(self, name) for name in names})
        except ValidationError as error:
            raise _convert_error(self, error.errors()[0]) from None
        self._set_fields(**values)

    def _set_fields(self, **values: object) -> None:
        """Set fields of the frozen instance, during construction."""
        for name, value in values.items():
            object.__setattr__(self, name, value)


def convert_with(function: Callable[[str, Any], Any]) -> PlainValidator:
    """Return the `Annotated` metadata that replaces a field by `function(name, value)`."""
    return PlainValidator(lambda value, info: function(info.field_name, value))


def _build_validator(cls: type) -> tuple[list[str], TypeAdapter]:
    types = {
        field.name: field.type
        for field in dataclasses.fields(cls)
        if field.init and any(get_origin(x) in (Annotated, Literal) for x in _walk_type(field.type))
    }
    schema = TypedDict("Fields", types)  # type: ignore[misc]
    return list(types), TypeAdapter(with_config(ConfigDict(arbitrary_types_allowed=True))(schema))


def _walk_type(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _walk_type(argument)


def _convert_error(instance: Any, error: Any) -> Exception:
    """Return a one-line error that names the field, its value and the expected value."""
    if error["type"] == "value_error":
        return error["ctx"]["error"]
    name = error["loc"][0]
    expected = error["msg"].removeprefix("Input should be ")
    for item in _walk_type(instance.__dataclass_fields__[name].type):
        expected = getattr(item, "description", None) or expected
    error_class = TypeError if error["type"].endswith(("_type", "is_instance_of")) else ValueError
    return error_class(f"{name} must be {expected}, got {reprlib.repr(getattr(instance, name))}.")
