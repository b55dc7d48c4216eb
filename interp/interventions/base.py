"""The base class of interventions, and Python hooks as interventions."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from interp.core.tokens import Role
from interp.interventions.hashing import compute_digest
from interp.interventions.serialization import compute_hash, have_equal_content, register_class
from interp.utils.fields import ValidatedFields

UnitSampler = Callable[[Sequence[int], int], Sequence[int]]


@dataclass(frozen=True, eq=False)
class Intervention(ValidatedFields):
    """The base class of changes to the model's computation. Equal content compares equal.

    A subclass is a frozen dataclass whose fields are its settings.

    Raises:
        TypeError: A subclass declares fields or `__init__` without being a dataclass.
    """

    direction_fields: ClassVar[tuple[str, ...]] = ("direction",)
    """The fields that a control replaces."""

    def __init_subclass__(cls) -> None:
        # `dataclass` overwrites these methods unless they are in the class's `__dict__`.
        for name in ("__eq__", "__hash__", "__repr__"):
            setattr(cls, name, getattr(cls, name))
        register_class(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        class_attributes = vars(cls)
        if "__dataclass_fields__" not in class_attributes and (
            "__init__" in class_attributes or cls.__annotations__
        ):
            raise TypeError(
                f"Put @dataclasses.dataclass(frozen=True) on {cls.__name__}, with its settings as "
                "fields and no __init__. Sweeps work by replacing fields."
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self._set_fields(
            **{name: _freeze_value(value) for name, value in self.get_settings().items()}
        )
        super().__post_init__()

    @property
    def strength_name(self) -> str | None:
        """The setting that a sweep over strength varies."""
        return "strength" if "strength" in self.get_settings() else None

    @property
    def has_layer(self) -> bool:
        """Whether it has a `layer` setting for a sweep to vary."""
        return "layer" in self.get_settings()

    def get_edits(self) -> tuple["Intervention", ...]:
        """Return the individual edits that this intervention consists of.

        Returns:
            The edits in order of application. By default, only this intervention.
        """
        return (self,)

    def affects_roles(self, roles: Collection[Role]) -> bool:
        """Test whether the intervention can affect a sequence.

        Args:
            roles: The roles that occur in the sequence.

        Returns:
            True if any of its edits applies to one of `roles`.
        """
        return any(edit is self or edit.affects_roles(roles) for edit in self.get_edits())

    def replace_layer(self, layer: int) -> Self:
        """Copy the intervention with another layer.

        Args:
            layer: The new layer.

        Returns:
            The copy, or the intervention itself if it has no layer.
        """
        return dataclasses.replace(self, layer=layer) if self.has_layer else self  # type: ignore[call-arg]

    def replace_strength(self, strength: float) -> Self:
        """Copy the intervention with another strength.

        Args:
            strength: The new value of the field named by `strength_name`.

        Returns:
            The copy, or the intervention itself if it has no strength.
        """
        name = self.strength_name
        return dataclasses.replace(self, **{name: strength}) if name else self

    def replace_directions(self, get_direction: Callable[[str, Tensor], Tensor]) -> Self:
        """Copy the intervention with other values for `direction_fields`.

        Args:
            get_direction: Takes a field's name and value, and returns its new value.

        Returns:
            The copy, or the intervention itself if it has no direction.
        """
        directions = {
            name: get_direction(name, value)
            for name, value in self.get_settings().items()
            if name in self.direction_fields
        }
        return dataclasses.replace(self, **directions) if directions else self

    def replace_units(
        self, sample_units: UnitSampler, get_unit_count: Callable[[str], int]
    ) -> Self:
        """Copy the intervention with other heads, neurons or latents.

        Args:
            sample_units: Takes the selected indices and the number available, and returns others.
            get_unit_count: Returns the number of units at the site with a given short name.

        Returns:
            The copy, or the intervention itself if it selects no units.
        """
        return self

    def get_settings(self) -> dict[str, Any]:
        """Return the constructor arguments, by field name.

        Returns:
            The value of each dataclass field.
        """
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def digest(self) -> str:
        """A hash of the fields and of any user's code, computed on each access."""
        return compute_digest(self)

    def __eq__(self, other: object) -> bool:
        # Compare classes by identity: a notebook may redefine one with another `apply`.
        return other is self or (type(other) is type(self) and have_equal_content(self, other))

    def __hash__(self) -> int:
        return self._content_hash

    @cached_property
    def _content_hash(self) -> int:
        """If a tensor is later edited in place, this can only prevent sharing: `==` is current."""
        return compute_hash(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_content_hash"}

    def __repr__(self) -> str:
        arguments = (
            f"{name}={_format_value(value)}"
            for name, value in self.get_settings().items()
            if value is not None and (name != "hook" or value != "resid_post")
        )
        return f"{type(self).__name__}({', '.join(arguments)})"


class Wrapper(Intervention):
    """An intervention that contains others, and passes sweeps and controls on to them."""

    def transform(self, function: Callable[[Intervention], Intervention]) -> Self:
        """Return the same wrapper around `function(inner)` for each inner intervention.

        Args:
            function: Maps an inner intervention to its replacement.

        Returns:
            The new wrapper.
        """
        raise NotImplementedError

    def replace_layer(self, layer: int) -> Self:
        return self.transform(lambda inner: inner.replace_layer(layer))

    def replace_strength(self, strength: float) -> Self:
        return self.transform(lambda inner: inner.replace_strength(strength))

    def replace_directions(self, get_direction: Callable[[str, Tensor], Tensor]) -> Self:
        return self.transform(lambda inner: inner.replace_directions(get_direction))

    def replace_units(
        self, sample_units: UnitSampler, get_unit_count: Callable[[str], int]
    ) -> Self:
        return self.transform(lambda inner: inner.replace_units(sample_units, get_unit_count))


@dataclass(frozen=True)
class Hook(Intervention):
    """A TransformerLens hook as an intervention.

    During generation, it is called once for the prompt and then once per step. Its sequences share
    no computation after the hook point, and it cannot be saved.

    Args:
        name: A hook point's name, or a predicate on names.
        function: Called as `function(activation, hook)`. It returns a new activation or None.
    """

    name: str | Callable[[str], bool]
    function: Callable[..., Tensor | None]

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def digest(self) -> str:
        raise TypeError("A Python hook has no digest, because its behavior cannot be hashed.")


Interventions = Intervention | Iterable[Intervention] | None


def normalize_interventions(interventions: Interventions) -> tuple[Intervention, ...]:
    """Normalize None, one intervention or several to a tuple."""
    if interventions is None:
        return ()
    items = tuple(interventions) if isinstance(interventions, Iterable) else (interventions,)
    for item in items:
        if not isinstance(item, Intervention):
            raise TypeError(
                f"Expected an intervention, such as SkipNewline(), got {item!r}. "
                "Wrap a Python hook in Hook(name, function)."
            )
    return items


def call_apply(edit: Any, inputs: Tensor, *context: Any) -> Tensor:
    """Return `edit.apply(inputs, *context)`, validated to have the shape of `inputs`."""
    outputs = edit.apply(inputs, *context)
    if not isinstance(outputs, Tensor) or outputs.shape != inputs.shape:
        raise TypeError(
            f"{type(edit).__name__}.apply must return a tensor of the shape of its input, "
            f"{list(inputs.shape)}; got {_format_value(outputs)}."
        )
    return outputs


def _freeze_value(value: object) -> object:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return tuple(map(_freeze_value, value)) if isinstance(value, list) else value


def _format_value(value: object) -> str:
    if isinstance(value, nn.Module):
        return f"<{type(value).__name__}>"
    if isinstance(value, Tensor):
        return f"<{' x '.join(map(str, value.shape))} values>"
    if isinstance(value, tuple):
        return repr(tuple(str(item) if isinstance(item, Role) else item for item in value))
    return repr(value)
