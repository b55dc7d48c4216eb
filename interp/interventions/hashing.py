"""Digests of values, and of the user's code in them, which are the same in every process.

A library's class or function is identified by its name and the library's version. A user's is
identified by its bytecode and, recursively, by every value that the bytecode refers to.
"""

import dataclasses
import json
import logging
import re
import sys
from collections import Counter, OrderedDict, defaultdict
from enum import Enum
from functools import cached_property, partial
from types import FunctionType, GenericAlias, MethodType, ModuleType, UnionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from interp.interventions.bytecode import (
    get_attribute_names,
    get_closure_values,
    get_referenced_values,
    list_imported_modules,
    normalize_code,
)
from interp.interventions.serialization import get_instance_state, get_sae_config, is_sae, to_record
from interp.utils.storage import hash_values
from interp.utils.tensor_files import compute_tensor_checksum
from interp.utils.threads import create_torch_thread_pool
from interp.utils.user_code import (
    get_defining_module,
    get_package_version,
    has_torch_hooks,
    is_builtin_class,
    is_dense,
    is_library_module,
    is_user_function,
)

_PURE_STANDARD_MODULES = frozenset(
    [
        "abc",
        "bisect",
        "builtins",
        "cmath",
        "collections",
        "contextlib",
        "copy",
        "dataclasses",
        "enum",
        "fractions",
        "functools",
        "hashlib",
        "heapq",
        "itertools",
        "json",
        "logging",
        "math",
        "numbers",
        "operator",
        "re",
        "statistics",
        "string",
        "textwrap",
        "types",
        "typing",
        "unicodedata",
        "warnings",
    ]
)
"""The rest of the standard library can read files, clocks, the environment or a random state."""
_IMPURE_BUILTINS = (open, input, eval, exec, globals, __import__)
_FILE_READER = re.compile(
    r"load(txt|_file|_from_disk|_sae)?|from_?(file|pretrained)"
    r"|read_(bytes|csv|excel|json|parquet|pickle|table|text)"
)
_RANDOM_SAMPLER = re.compile(
    r"(randn?|randint)(_like)?|randperm|multinomial|dropout|gumbel_softmax|r?sample"
    r"|(bernoulli|normal|uniform|exponential|poisson)_?"
)
_SEEDING_NAMES = frozenset(("manual_seed", "default_rng", "RandomState", "Random"))
_IGNORED_METHODS = ("__repr__", "__annotate__", "__annotate_func__")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_CONSTANT_TYPES = (
    *(bytes, complex, slice, type(...), type(NotImplemented), GenericAlias, UnionType),
    *(torch.dtype, torch.device, torch.Size, np.dtype),
)


class UncacheableError(Exception):
    """A result depends on state that no key can cover. The message names that state."""


class ContentHasher:
    """Computes digests. It reads each tensor and class once, so use one instance for one call.

    Args:
        strict: Whether to raise `UncacheableError` for state that cannot be hashed. If False, that
            state is identified by its `id`, and the digest is valid only in this process.
    """

    def __init__(self, strict: bool = True) -> None:
        self.has_user_code = False
        """Whether any digest so far covers a function that the user wrote."""
        self._strict = strict
        # Both caches hold the object, so that its id or address cannot be reused.
        self._object_digests: dict[int, tuple[Any, str]] = {}
        self._tensor_checksums: dict[object, tuple[Tensor, str]] = {}
        self._aliases: dict[int, tuple[Any, str]] = {}
        self._visited: dict[int, tuple[Any, int]] = {}

    def compute_digest(self, value: Any) -> str:
        """Return a SHA-256 of the fields, tensors and code of `value`.

        Raises:
            UncacheableError: `value` holds, or its code reads, state that cannot be hashed.
        """
        return hash_values(json.dumps(to_record(value, self._get_object_digest)))

    def add_alias(self, value: Any, name: str) -> None:
        """Identify `value` by `name`, because another part of the cache key covers its content."""
        self._aliases[id(value)] = value, name

    def _get_object_digest(self, value: Any) -> str:
        """Only complete traversals are cached: within a cycle, a record depends on the start."""
        if id(value) not in self._object_digests:
            self._visited = {}
            try:
                record = self._encode_object(value)
            except RecursionError:
                record = self._reject(value, f"{_get_name(value)} refers to a cyclic container")
            self._object_digests[id(value)] = value, hash_values(json.dumps(record))
        return self._object_digests[id(value)][1]

    def _encode_value(self, value: Any) -> Any:
        return to_record(value, self._encode_object)

    def _encode_object(self, value: Any) -> Any:
        if id(value) in self._aliases:
            return self._aliases[id(value)][1]
        if isinstance(value, Tensor):
            return self._encode_tensor(value)
        if isinstance(value, _CONSTANT_TYPES):
            return repr(value)
        if id(value) in self._visited:
            return {"reference": self._visited[id(value)][1]}
        self._visited[id(value)] = value, len(self._visited)
        match value:
            case type():
                return self._encode_class(value)
            case FunctionType() if is_user_function(value):
                return self._encode_user_function(value)
            case nn.Module():
                return self._encode_torch_module(value)
            case ModuleType():
                return self._encode_library_name(value, value.__name__, "")
            case MethodType():
                return self._encode_value((value.__func__, value.__self__))
            case property():
                return self._encode_value(value.fget)
            case cached_property():
                return self._encode_value(value.func)
            case partial():
                return self._encode_value((value.func, value.args, value.keywords))
            case staticmethod() | classmethod():
                return [type(value).__name__, self._encode_value(value.__func__)]
            case logging.Logger():
                return value.name
            case re.Pattern():
                return self._encode_value((value.pattern, value.flags))
            case np.ndarray() if not value.dtype.hasobject:
                return hash_values(str(value.dtype), value.shape, value.tobytes())
            case Counter() | OrderedDict() | defaultdict():
                return self._encode_value((dict(value), getattr(value, "default_factory", None)))
        if callable(value) and hasattr(value, "__name__"):
            return self._encode_library_function(value)
        return self._encode_instance(value)

    def _encode_tensor(self, tensor: Tensor) -> str:
        if tensor.is_meta:
            return self._reject(tensor, "some weights are offloaded")
        if not is_dense(tensor):
            return self._reject(tensor, "some weights are quantised or sparse")
        key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if key not in self._tensor_checksums:
            self._tensor_checksums[key] = tensor, compute_tensor_checksum(tensor)
        return self._tensor_checksums[key][1]

    def _encode_torch_module(self, root: nn.Module) -> list[Any]:
        if has_torch_hooks(root):
            return [self._reject(root, f"the {type(root).__name__} has hooks")]
        records = []
        for name, module in root.named_modules():
            attributes = {
                key: value
                for key, value in get_instance_state(module).items()
                if key not in _MODULE_INTERNALS and _is_module_setting(module, key, value)
            }
            if is_sae(module):
                attributes["cfg"] = json.dumps(get_sae_config(module), default=str, sort_keys=True)
            if is_sae(root):  # Loading resets the first, and `encode` overwrites the second.
                attributes.pop("training", None)
                attributes.pop("d_head", None)
            records.append([name, self._encode_value((type(module), attributes))])
        weights = {**root.state_dict(), **dict(root.named_buffers())}
        with create_torch_thread_pool(4) as executor:
            return [records, list(executor.map(self._encode_tensor, weights.values()))]

    def _encode_class(self, cls: type) -> Any:
        # Code that `exec` runs without a `__name__` defines its classes in "builtins".
        is_from_exec = cls.__module__ == "builtins" and "__module__" in vars(cls)
        if is_library_module(cls.__module__) and not is_from_exec:
            # A method that the user has assigned to a library's class is the user's code.
            patches = {
                name: member
                for base in reversed(cls.__mro__)
                for name, member in vars(base).items()
                if is_user_function(member)
            }
            name = self._encode_library_name(cls, cls.__module__, cls.__qualname__)
            return [name, self._encode_value(patches)]
        members = {
            name: member
            for name, member in sorted(vars(cls).items())
            if _is_class_behavior(name, member)
        }
        if issubclass(cls, Enum):
            members["__members__"] = {key: item.value for key, item in cls.__members__.items()}
        if dataclasses.is_dataclass(cls):
            members["__dataclass_fields__"] = [
                (field.name, callable(field.default_factory) and field.default_factory)
                for field in dataclasses.fields(cls)
            ]
        return [cls.__name__, self._encode_value((cls.__bases__, members))]

    def _encode_user_function(self, function: FunctionType) -> Any:
        code, self.has_user_code = function.__code__, True
        referenced_values = get_referenced_values(function)
        names = get_attribute_names(code) | {
            getattr(value, "__name__", "")
            for value in referenced_values.values()
            if callable(value) and not is_user_function(value)
        }
        is_seeded = not names.isdisjoint(_SEEDING_NAMES)
        for name in sorted(names):
            if _FILE_READER.fullmatch(name) or (_RANDOM_SAMPLER.fullmatch(name) and not is_seeded):
                return self._reject(function, f"{function.__qualname__} calls {name}")
        try:
            records = [
                self._encode_library_name(function, name, "")
                for name in list_imported_modules(code)
            ]
            defaults = function.__defaults__, function.__kwdefaults__
            values = referenced_values, vars(function), defaults
            return [normalize_code(code), records, self._encode_value(values)]
        except UncacheableError as error:
            raise UncacheableError(f"in {function.__qualname__}, {error}") from None

    def _encode_library_function(self, function: Any) -> Any:
        owner = getattr(function, "__self__", None)
        if owner is not None and not isinstance(owner, ModuleType):  # A method written in C.
            return [function.__name__, self._encode_value(owner)]
        if hasattr(function, "__wrapped__"):  # A decorator's result, as from torch.no_grad().
            wrapper_name = getattr(function, "__code__", None) and function.__code__.co_qualname
            return [wrapper_name, self._encode_value(function.__wrapped__)]
        if any(function is builtin for builtin in _IMPURE_BUILTINS):
            return self._reject(function, f"{function.__name__}() reads external state")
        module_name = get_defining_module(function)
        if not is_library_module(module_name):
            return self._encode_instance(function)
        name = self._encode_library_name(function, module_name, _get_name(function))
        if isinstance(function, FunctionType) and "<locals>" in function.__qualname__:
            return [name, self._encode_value(get_closure_values(function))]
        return name

    def _encode_library_name(self, value: Any, module_name: str, name: str) -> str:
        package = module_name.partition(".")[0]
        full_name = f"{module_name}.{name}".rstrip(".")
        if package in sys.stdlib_module_names:
            if package.lstrip("_") in _PURE_STANDARD_MODULES or full_name == "random.Random":
                return full_name
            return self._reject(value, f"{full_name} can read external state")
        if not is_library_module(module_name):
            return self._reject(value, f"the module {module_name} is imported or used as a value")
        return f"{full_name} {get_package_version(package)}"

    def _encode_instance(self, instance: Any) -> Any:
        cls = type(instance)
        # Only if every base is a Python class without slots does `vars` hold all the state.
        if hasattr(instance, "__dict__") and all(
            not vars(base).get("__slots__")
            and (
                is_builtin_class(base)
                or not is_library_module(base.__module__)
                or base.__qualname__ in ("object", "ABC", "Generic", "SimpleNamespace")
            )
            for base in cls.__mro__
        ):
            return self._encode_value((cls, get_instance_state(instance)))
        return self._reject(instance, f"the state of a {cls.__name__} cannot be hashed")

    def _reject(self, value: Any, reason: str) -> str:
        if self._strict:
            raise UncacheableError(reason)
        return f"{type(value).__name__} at {id(value)}"


def compute_digest(value: Any) -> str:
    """Return the digest of `value` as it is now. For many values, share one `ContentHasher`."""
    return ContentHasher(strict=False).compute_digest(value)


def _get_name(value: Any) -> str:
    return getattr(value, "__qualname__", None) or getattr(value, "__name__", type(value).__name__)


def _is_module_setting(module: nn.Module, name: str, value: Any) -> bool:
    """A library's module also holds caches and handles, which do not determine its output."""
    if is_user_function(value):
        return True
    if not is_library_module(type(module).__module__):
        return not (is_sae(module) and name in ("cfg", "hook_dict", "mod_dict"))
    if type(module).__module__.startswith("peft."):  # Its scales and active adapters are private.
        # DoRA's variant object has no state.
        return name != "lora_variant" or not all(vars(module)["use_dora"].values())
    if name.startswith("_") or name == "name_or_path":
        return False
    items = value if isinstance(value, tuple) else (value,)
    return all(isinstance(item, int | float | str) for item in items)


def _is_class_behavior(name: str, member: Any) -> bool:
    """Whether a class attribute is the user's, as opposed to one that Python generated."""
    function = getattr(member, "__func__", member)
    if name in _IGNORED_METHODS or name in ("_abc_impl", "_field_defaults"):
        return False
    if type(member).__name__ in ("member_descriptor", "_tuplegetter") or isinstance(member, Enum):
        return isinstance(member, Enum)
    if not (name.startswith("_") and name.endswith("_")) and not isinstance(function, FunctionType):
        return True
    if not isinstance(function, FunctionType):
        return False
    if name.startswith("_") and not is_user_function(function):
        return is_user_function(getattr(function, "__wrapped__", None))
    is_generated = function.__code__.co_qualname.startswith("__create_fn__")
    return not (is_generated or get_defining_module(function).startswith("namedtuple_"))
