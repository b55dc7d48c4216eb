"""Save interventions as one safetensors file. Loading it imports and runs no code that it names."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from interp.interventions.base import Hook, Intervention, Interventions, normalize_interventions
from interp.interventions.per_example import PerExample
from interp.interventions.serialization import (
    find_class,
    from_record,
    is_sae,
    is_value_class,
    register_class,
    to_record,
)
from interp.utils.storage import PathLike
from interp.utils.tensor_files import InvalidFileError, read_tensor_file, write_tensor_file

_HEADER_KEY = "interp"


def save_interventions(interventions: Interventions, path: PathLike) -> Path:
    """Write interventions to a file, for `load_interventions`.

    The file holds each class's name and fields, not its code. Each SAE is written whole, once.

    Args:
        interventions: One or several, of built-in classes or your own.
        path: The safetensors file to write.

    Returns:
        The path of the file.

    Raises:
        TypeError: An intervention is a `Hook` or a `PerExample`, or has an unsupported value.
    """
    tensors: dict[str, Tensor] = {}
    sae_configs: list[dict[str, Any]] = []
    sae_indices: dict[int, int] = {}

    def encode_object(value: Any) -> dict[str, Any]:
        if value is PerExample:
            raise TypeError(
                "A PerExample holds a function, so it cannot be saved. Save what it built for one "
                "example, which is generation.interventions."
            )
        if is_value_class(value) and not issubclass(value, Hook):
            register_class(value)
            return {"module": value.__module__, "name": value.__qualname__}
        if isinstance(value, Tensor):
            tensors[name := f"tensor.{len(tensors)}"] = value
            return {"tensor": name}
        if not (is_sae(value) and type(value) is _get_sae_class(value.cfg.architecture())):
            raise TypeError(
                "Only frozen dataclasses of tensors, sae_lens's inference SAEs, numbers, strings "
                f"and tuples can be saved, not {getattr(value, '__name__', type(value).__name__)}."
            )
        if id(value) not in sae_indices:
            sae: Any = value
            index = sae_indices[id(value)] = len(sae_configs)
            sae_configs.append({**sae.cfg.to_dict(), "device": "cpu"})
            tensors.update(sae.state_dict(prefix=f"sae.{index}."))
        return {"sae": sae_indices[id(value)]}

    records = [
        to_record(intervention, encode_object, derived_state=False)
        for intervention in normalize_interventions(interventions)
    ]
    header = {"interventions": records, "saes": sae_configs}
    return write_tensor_file(path, _HEADER_KEY, header, tensors)


def load_interventions(path: PathLike) -> list[Intervention]:
    """Read a file that `save_interventions` wrote.

    Args:
        path: The file. Each class of your own that it names must already be defined.

    Returns:
        The interventions in order, with their tensors and SAEs on the CPU.

    Raises:
        ValueError: The file is corrupt or of another kind, or it names a class that is not
            defined or whose fields have changed.
    """
    _import_builtin_interventions()
    try:
        header, tensors = read_tensor_file(path, _HEADER_KEY)
        records = header["interventions"]
    except (InvalidFileError, KeyError) as error:
        raise ValueError(
            f"{path} is corrupt, or was not written by save_interventions: {error}."
        ) from None

    @cache
    def load_sae(index: int) -> Any:
        return _build_sae(header["saes"][index], tensors, f"sae.{index}.")

    def decode_object(reference: dict[str, Any]) -> Any:
        if "tensor" in reference:
            return tensors[reference["tensor"]]
        if "sae" in reference:
            return load_sae(reference["sae"])
        return find_class(reference["module"], reference["name"])

    try:
        if header["format"] == 1:
            return [
                _load_format_1_record(record, tensors, f"{index}.")
                for index, record in enumerate(records)
            ]
        return [from_record(record, decode_object) for record in records]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot load the interventions in {path}: {error}") from None


def _import_builtin_interventions() -> None:
    """`interp` imports lazily, so a built-in class may not be defined yet."""
    for name in ("interp.interventions", "interp.decoding", "interp.mitigations"):
        for module in pkgutil.iter_modules(importlib.import_module(name).__path__, f"{name}."):
            importlib.import_module(module.name)


def _get_sae_class(architecture: str) -> type | None:
    from sae_lens.registry import SAE_CLASS_REGISTRY  # Slow to import.

    return SAE_CLASS_REGISTRY.get(architecture, (None,))[0]


def _select_tensors(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def _build_sae(config: dict[str, Any], tensors: dict[str, Tensor], prefix: str) -> Any:
    from sae_lens import SAE  # Slow to import.

    sae = SAE.from_dict(config)
    # `assign` keeps each weight's saved dtype. The copy detaches it from the memory-mapped file.
    weights = {name: weight.clone() for name, weight in _select_tensors(tensors, prefix).items()}
    sae.load_state_dict(weights, assign=True)
    return sae


def _load_format_1_record(record: dict[str, Any], tensors: dict[str, Tensor], prefix: str) -> Any:
    """Format 1 names the class in `kind`, and each tensor by the path of its field."""
    class_name = record.pop("kind")
    if class_name == "SAE":
        return _build_sae(record["cfg"], tensors, prefix)
    fields: dict[str, Any] = {
        name: tensor for name, tensor in _select_tensors(tensors, prefix).items() if "." not in name
    }
    for name, value in record.items():
        is_nested = isinstance(value, dict)
        fields[name] = (
            _load_format_1_record(value, tensors, f"{prefix}{name}.") if is_nested else value
        )
    return find_class("interp", class_name)(**fields)
