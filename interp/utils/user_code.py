"""Distinguish the user's code from that of libraries, in a model or an intervention."""

import importlib.metadata
import importlib.util
import sys
from functools import cache
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from transformers.utils import output_capturing

from interp.utils.storage import hash_files

VERSIONED_PACKAGES = frozenset(
    ("PIL", "kernels", "numpy", "sae_lens", "scipy", "torch", "transformer_lens", "transformers")
)
"""Libraries whose version identifies their code."""
_DOWNSTREAM_PACKAGES = (
    "attribution",
    "benchmark",
    "cli",
    "demo",
    "detectors",
    "experiments",
    "papers",
    "plots",
    "views",
)
"""These build requests or read results, so their code cannot change the text of a request."""


def hash_source(package_directory: Path) -> str:
    """Return a digest of the source and data files of interp that can determine a text."""
    return hash_files(
        path
        for path in sorted(package_directory.rglob("*"))
        if path.suffix in (".py", ".txt", ".json")
        and path.relative_to(package_directory).parts[0] not in _DOWNSTREAM_PACKAGES
        and not any(part.startswith(".") for part in path.relative_to(package_directory).parts)
    )


SOURCE_DIGEST = hash_source(Path(__file__).parents[1])
"""Computed on import, so that it describes the running code even if the files change later."""


def get_defining_packages(code: Any) -> set[str]:
    """Return the top-level packages that define a class or function.

    A wrapper has two: it copies `__module__` from the wrapped function, and keeps the globals of
    its own file. Those of `kernels` do not count: once it is installed, transformers applies them
    to every attention class, and they only dispatch to the wrapped function.
    """
    modules = getattr(code, "__module__", None), getattr(code, "__globals__", {}).get("__name__")
    return {module.partition(".")[0] for module in modules if module} - {"kernels"} or {""}


def get_defining_module(function: Any) -> str:
    """Return the name of the module whose source contains `function`, ignoring `wraps`."""
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__") or ""
    owner = getattr(function, "__objclass__", function)
    return getattr(owner, "__module__", None) or type(function).__module__


def is_builtin_class(cls: type) -> bool:
    """Whether interp defines `cls`."""
    return cls.__module__.partition(".")[0] == "interp"


def is_user_function(value: Any) -> bool:
    """Whether `value` is a Python function or method that no library defines."""
    if isinstance(value, property):
        value = value.fget
    is_method = isinstance(value, MethodType | staticmethod | classmethod)
    function = value.__func__ if is_method else value
    return isinstance(function, FunctionType) and not is_library_module(
        get_defining_module(function)
    )


def is_library_module(module_name: str) -> bool:
    """Whether the module belongs to interp, the standard library or an installed package."""
    return module_name.partition(".")[0] == "interp" or is_installed_module(module_name)


def is_installed_module(module_name: str) -> bool:
    """Whether the module belongs to the standard library or an installed package."""
    package = module_name.partition(".")[0]
    if package == "__main__":
        return False
    if package in sys.stdlib_module_names or package in VERSIONED_PACKAGES:
        return True
    return any(
        not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        for path in _get_package_paths(package)
    )


@cache
def get_package_version(package: str) -> str:
    """Return a string that changes with the code of an installed package.

    A user may reinstall their own package without raising its version, so its source is hashed.
    The source of interp is covered by `SOURCE_DIGEST`.
    """
    if package == "interp":
        return ""
    if package in VERSIONED_PACKAGES:
        module = importlib.import_module(package)
        return str(getattr(module, "__version__", None) or importlib.metadata.version(package))
    paths = _get_package_paths(package)
    return hash_files(
        file
        for path in paths
        for file in ([path] if path.is_file() else sorted(path.rglob("*.py")))
    )


def _get_package_paths(package: str) -> list[Path]:
    if package in sys.modules:
        spec = getattr(sys.modules[package], "__spec__", None)
    else:
        spec = importlib.util.find_spec(package) if package.isidentifier() else None
    locations = spec and (spec.submodule_search_locations or [spec.origin])
    return [Path(location) for location in locations or () if location]


def has_torch_hooks(root: nn.Module) -> bool:
    """Whether a forward hook can act here.

    Those that transformers leaves for good after one `output_hidden_states=True` do not count:
    they only read, and only within such a call.
    """
    hooks = [*_global_forward_hooks.values(), *_global_forward_pre_hooks.values()]
    for module in root.modules():
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(getattr(hook, "__module__", None) != output_capturing.__name__ for hook in hooks)


def is_dense(weight: Tensor) -> bool:
    """Whether its memory holds its values. A quantised weight is a subclass with a float dtype."""
    return type(weight) in (Tensor, nn.Parameter) and not weight.is_sparse


def is_plain_linear(module: Any) -> bool:
    """Whether calling `module` is exactly a product with its `weight`, plus its `bias`."""
    return (
        type(module) is nn.Linear
        and is_dense(module.weight)
        and "forward" not in vars(module)
        and get_defining_packages(nn.Linear.forward) == {"torch"}
        and not has_torch_hooks(module)
    )
