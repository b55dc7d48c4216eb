"""The one walk over the fields of an intervention or a decoding method.

`to_record` converts a value to JSON data, and delegates classes, tensors and SAEs to a callback.
`==` and `hash` (here), digests and cache keys (`hashing.py`) and saved files (`files.py`) differ
only in that callback.
"""

import dataclasses
import json
import math
import sys
import weakref
from collections.abc import Callable
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from interp.utils.tensor_files import view_as_bytes
from interp.utils.user_code import is_builtin_class, is_installed_module

_CONTAINERS = {container.__name__: container for container in (tuple, list, set, frozenset)}
_HASH_SAMPLE_SIZE = 1 << 14
"""`hash` reads about this many elements of a tensor."""
_registered_classes: list[weakref.ref[type]] = []


def register_class[ClassType: type](cls: ClassType) -> ClassType:
    """Let `load_interventions` construct `cls`. It can be used as a class decorator.

    Subclasses of `Intervention` register themselves. A frozen dataclass, named tuple or enum at
    the top level of an imported module of interp, or of the user's own code, needs no registration.

    Args:
        cls: A frozen dataclass, named tuple or enum.

    Returns:
        `cls`, unchanged.
    """
    _registered_classes[:] = [entry for entry in _registered_classes if entry() not in (None, cls)]
    _registered_classes.append(weakref.ref(cls))
    return cls


def find_class(module_name: str, qualified_name: str) -> type:
    """Look up a class that is already defined, without importing anything.

    The latest definition wins. A registered class may have moved to another module, as from a
    notebook to a file, but a built-in class and a user's class never substitute for each other.

    Raises:
        ValueError: No such class is defined, or several modules define one.
    """
    is_builtin = module_name.partition(".")[0] == "interp"
    classes_by_module = {
        cls.__module__: cls
        for entry in _registered_classes
        if (cls := entry())
        and cls.__qualname__ == qualified_name
        and is_builtin_class(cls) == is_builtin
    }
    if module_name in classes_by_module:
        return classes_by_module[module_name]
    module_names = [module_name]
    if is_builtin:
        module_names += [name for name in sys.modules if name.startswith("interp.")]
    for name in module_names:
        candidate: Any = getattr(sys.modules.get(name), "__dict__", {}).get(qualified_name)
        if is_value_class(candidate) and (
            is_builtin_class(candidate)
            or not (is_builtin or is_installed_module(candidate.__module__))
        ):
            return candidate
    if len(classes_by_module) == 1:
        return classes_by_module.popitem()[1]
    if classes_by_module:
        raise ValueError(
            f"The class {module_name}.{qualified_name} is not defined, and each of "
            f"{sorted(classes_by_module)} has a class of that name. Import only one of them."
        )
    remedy = "Upgrade interp" if is_builtin else "Define or import it before loading"
    raise ValueError(f"The class {module_name}.{qualified_name} is not defined. {remedy}.")


def is_value_class(cls: Any) -> bool:
    """Whether `cls` is a frozen dataclass, a named tuple or an enum."""
    return isinstance(cls, type) and (
        issubclass(cls, Enum)
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
        or (dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen)  # type: ignore[attr-defined]
    )


def is_sae(value: object) -> bool:
    """Whether `value` is an SAE or a transcoder. This avoids the slow import of sae_lens."""
    return isinstance(value, nn.Module) and hasattr(value, "W_dec") and hasattr(value, "cfg")


def get_sae_config(sae: Any) -> dict[str, Any]:
    """Return the entries of the SAE's config that determine what it computes, and where."""
    config = sae.cfg.to_dict()
    metadata = config.get("metadata") or {}
    hook_entries = {key: metadata[key] for key in sorted(metadata) if key.startswith("hook_")}
    return {**config, "device": None, "metadata": hook_entries}


def to_record(value: Any, encode_object: Callable[[Any], Any], derived_state: bool = True) -> Any:
    """Convert `value` to JSON data, recursing through containers and dataclass fields.

    Args:
        value: The value to convert.
        encode_object: Converts each class, tensor, SAE or other object that has no fields.
        derived_state: Whether to include the attributes of a user's dataclass that are not
            arguments of its constructor, such as those that `__post_init__` sets.

    Returns:
        A JSON scalar, or a dict whose first key names the type of `value`.
    """

    def convert(item: Any) -> Any:
        item_type = type(item)
        if item is None or item_type in (bool, int, str):
            return item
        if item_type is float:
            return item if math.isfinite(item) else {"float": repr(item)}
        if item_type in (tuple, list):
            return {item_type.__name__: [convert(element) for element in item]}
        if item_type in (set, frozenset):
            return {item_type.__name__: [convert(element) for element in sorted(item, key=repr)]}
        if item_type is dict:
            return {"dict": [[convert(key), convert(element)] for key, element in item.items()]}
        if item_type is range:
            return {"range": [item.start, item.stop, item.step]}
        if isinstance(item, Enum):
            return {"enum": encode_object(item_type), "value": convert(item.value)}
        if isinstance(item, np.number | np.bool_ | np.str_):
            return convert(item.item())
        if isinstance(item, tuple) and hasattr(item, "_asdict"):
            fields = item._asdict()
        elif dataclasses.is_dataclass(item_type):
            fields = _get_fields(item, derived_state)
        else:
            return {"object": encode_object(item)}
        return {
            "class": encode_object(item_type),
            "fields": {name: convert(field) for name, field in fields.items()},
        }

    return convert(value)


def from_record(record: Any, decode_object: Callable[[Any], Any]) -> Any:
    """Invert `to_record`. A field that `record` lacks takes its default."""

    def convert(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        match item:
            case {"float": text}:
                return float(text)
            case {"dict": pairs}:
                return {convert(key): convert(element) for key, element in pairs}
            case {"range": arguments}:
                return range(*arguments)
            case {"enum": reference, "value": value}:
                return decode_object(reference)(convert(value))
            case {"class": reference, "fields": fields}:
                cls = decode_object(reference)
                return cls(**{name: convert(field) for name, field in fields.items()})
            case {"object": reference}:
                return decode_object(reference)
        [(container_name, elements)] = item.items()
        return _CONTAINERS[container_name](map(convert, elements))

    return convert(record)


def flatten_value(value: Any) -> tuple[Any, list[Any]]:
    """Return the record of `value`, and the classes, tensors and SAEs that it refers to, in order.

    Raises:
        TypeError: `value` holds any other object.
    """
    objects: list[Any] = []

    def collect_object(item: Any) -> None:
        if not (isinstance(item, type | Tensor) or is_sae(item)):
            raise TypeError(
                "An intervention may hold tensors, SAEs, numbers, strings, tuples and frozen "
                f"dataclasses, not {type(item).__name__}. Store the tensors that it needs, or use "
                "a Hook."
            )
        objects.append(item)

    return to_record(value, collect_object), objects


def have_equal_content(first: Any, second: Any) -> bool:
    """Compare two values as they are now. A tensor or SAE that both hold is not read."""
    first_record, first_objects = flatten_value(first)
    second_record, second_objects = flatten_value(second)
    # The JSON text distinguishes 1, 1.0 and True, as a digest does.
    return json.dumps(first_record) == json.dumps(second_record) and all(
        map(_are_objects_equal, first_objects, second_objects)
    )


def compute_hash(value: Any) -> int:
    """Return a hash that agrees with `have_equal_content`, from a sample of each large tensor."""
    record, objects = flatten_value(value)
    return hash((json.dumps(record), *map(_sample_object, objects)))


def get_instance_state(instance: Any) -> dict[str, Any]:
    """Return the attributes of `instance`, without the values of its cached properties."""
    return {
        name: value
        for name, value in sorted(vars(instance).items())
        if not isinstance(getattr(type(instance), name, None), cached_property)
    }


def _get_fields(instance: Any, derived_state: bool) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(instance) if field.init]
    fields = {name: getattr(instance, name) for name in names}
    if derived_state and hasattr(instance, "__dict__") and not is_builtin_class(type(instance)):
        fields |= get_instance_state(instance)
    return fields


def _are_objects_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(
            view_as_bytes(first), view_as_bytes(second).to(first.device)
        )
    return (
        is_sae(first)
        and type(first) is type(second)
        and get_sae_config(first) == get_sae_config(second)
        and have_equal_content(dict(first.state_dict()), dict(second.state_dict()))
    )


def _sample_object(item: Any) -> object:
    if isinstance(item, type):
        return item
    if is_sae(item):
        return _sample_object(item.W_dec[0])
    sample = item.detach().reshape(-1)[:: 1 + item.numel() // _HASH_SAMPLE_SIZE]
    return view_as_bytes(sample).cpu().numpy().tobytes()
