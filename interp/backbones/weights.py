"""Read the weights that a module computes with."""

from typing import Any

from accelerate.utils import align_module_device
from torch import nn


def get_parameter(module: Any, name: str) -> Any:
    """Return the module's tensor `name`, such as "weight", or None if it has none.

    An offloaded weight is fetched, and the weight of a PEFT layer includes its active adapters.

    Raises:
        ValueError: An adapter's effect cannot be written as a change of the weight.
    """
    with align_module_device(module):
        parameter = getattr(module, name, None)
    if name == "weight" and hasattr(module, "get_delta_weight") and not module.disable_adapters:
        for adapter in set(module.active_adapters) - set(module.merged_adapters):
            parameter = parameter + _get_adapter_delta(module, adapter).to(parameter)
    return parameter


def _get_adapter_delta(module: nn.Module, adapter: str) -> Any:
    if not hasattr(module, "lora_A") or adapter in getattr(module, "lora_variant", ()):
        raise ValueError(
            f"The adapter {adapter!r} of {type(module).__module__} is not plain LoRA, so the "
            "layer has no single weight. Wrap peft_model.merge_and_unload() instead."
        )
    layer: Any = module
    return (
        layer.get_delta_weight(adapter) if adapter in layer.lora_A else layer.weight.new_zeros(())
    )
