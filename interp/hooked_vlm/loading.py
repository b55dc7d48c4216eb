"""Load a checkpoint, and select its default device and dtype."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from tqdm import tqdm
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)
from transformers.utils import find_adapter_config_file, is_peft_available, logging

from interp.backbones.families import get_backbone_class
from interp.hooked_vlm.processor_loading import load_processor
from interp.utils.devices import has_native_bfloat16
from interp.utils.storage import PathLike

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def resolve_device_map(
    device: str | torch.device | None, device_map: Any, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Validate the placement arguments, and return them as transformers' keyword arguments."""
    if unknown := set(options) - {"max_memory", "offload_folder"}:
        raise TypeError(
            f"from_pretrained has no option {min(unknown)!r}. To use another of transformers' "
            "options, load the model there and wrap it in HookedVLM(hf_model, processor)."
        )
    if device_map is not None:
        if device is not None:
            raise ValueError(
                f"Pass device or device_map, not both; got {device=} and {device_map=}."
            )
        return {"device_map": device_map, **options}
    if options:
        raise ValueError(f"{min(options)} needs a device_map, such as 'auto'.")
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"torch finds no GPU for device={str(device)!r}. Use device='cpu'.")
    return {"device_map": device}


def load_checkpoint(
    name: PathLike,
    placement: Mapping[str, Any],
    dtype: str | torch.dtype | None,
    revision: str | None,
    processor_kwargs: Mapping[str, Any],
) -> tuple[Any, Any]:
    """Return the transformers model and its processor. No code from the checkpoint is run."""
    if dtype is not None and dtype not in (*_DTYPES, *_DTYPES.values()):
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}; got {dtype!r}.")
    name = str(Path(name).expanduser()) if str(name).startswith("~") else str(name)
    adapter_config = _read_adapter_config(name, revision)
    model_name, model_revision = name, revision
    if adapter_config:
        model_name = adapter_config["base_model_name_or_path"]
        model_revision = adapter_config.get("revision")
    load_kwargs: dict[str, Any] = {"revision": model_revision, "trust_remote_code": False}
    _reject_unloadable_config(
        model_name, PreTrainedConfig.get_config_dict(model_name, revision=model_revision)[0]
    )
    config = AutoConfig.from_pretrained(model_name, **load_kwargs)
    get_backbone_class(config)  # Before the weights download.
    sources = dict.fromkeys([(name, revision), (model_name, model_revision)])
    processor = load_processor(list(sources), config, processor_kwargs)
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        load_kwargs["attn_implementation"] = {"text_config": "eager"}  # SDPA would drop the cap.
    with _use_text_progress_bars():
        model, loading_info = AutoModelForImageTextToText.from_pretrained(
            model_name,
            dtype=dtype or select_default_dtype(config, placement["device_map"]),
            output_loading_info=True,
            **placement,
            **load_kwargs,
        )
    _validate_loaded_weights(model_name, loading_info)
    if adapter_config:
        adapter_info = model.load_adapter(name, adapter_kwargs={"revision": revision})
        _validate_loaded_weights(name, adapter_info.to_dict())
    return model, processor


def unwrap_peft_model(hf_model: Any) -> Any:
    """Return the transformers model inside a PEFT model, whose layers hold the adapters."""
    if not hasattr(hf_model, "get_base_model"):
        return hf_model
    if hf_model.active_peft_config.is_prompt_learning:
        raise ValueError(
            f"A PEFT model of type {hf_model.peft_type} adds virtual tokens, which are not "
            "supported. Use an adapter that changes layers, such as LoRA."
        )
    return hf_model.get_base_model()


def get_commit_hash(name: str, revision: str | None) -> str | None:
    """Return the commit of a cached hub checkpoint, or None for a local directory."""
    config = not Path(name).is_dir() and try_to_load_from_cache(name, "config.json", None, revision)
    return Path(config).parent.name if isinstance(config, str) else None


def select_default_dtype(config: Any, device_map: Any) -> torch.dtype:
    """Select the fastest dtype for the devices of `device_map`.

    Args:
        config: The checkpoint's transformers config.
        device_map: A device, or a `device_map` of transformers.

    Returns:
        On a GPU, always a 16-bit dtype: the checkpoint's, or else its language model's, as for
        InstructBLIP, which is published in float32 around a float16 Vicuna.
    """
    targets = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    device_types = {str(target).partition(":")[0] for target in targets}
    if not torch.cuda.is_available():
        device_types -= {"auto", "balanced", "balanced_low_0", "sequential"}
    if device_types <= {"cpu", "disk"}:
        return torch.bfloat16 if has_native_bfloat16() else torch.float32
    for dtype in (config.dtype, config.get_text_config().dtype):
        if dtype in (torch.float16, torch.bfloat16):
            return dtype
    # Weights trained in float32 may overflow float16, whereas bfloat16 has float32's range.
    lacks_bfloat16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(False)
    return torch.float16 if lacks_bfloat16 else torch.bfloat16


@contextmanager
def _use_text_progress_bars() -> Iterator[None]:
    """Replace transformers' widget bars, which a reopened notebook cannot display."""

    def create_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if logging.is_progress_bar_enabled():
            factory, kwargs = tqdm, {"delay": 2, **kwargs}
        return previous_hook(factory, args, kwargs) if previous_hook else factory(*args, **kwargs)

    previous_hook = logging.set_tqdm_hook(create_bar)
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous_hook)


def _read_adapter_config(name: str, revision: str | None) -> dict[str, Any] | None:
    """Return the config of a checkpoint that holds only a PEFT adapter, or else None."""
    path = find_adapter_config_file(name, revision=revision)
    if path is None or (Path(name) / "config.json").is_file():
        return None
    if not is_peft_available():
        raise ImportError(f"{name} is a PEFT adapter, which needs peft. Run `pip install peft`.")
    return json.loads(Path(path).read_bytes())


def _validate_loaded_weights(name: str, loading_info: Mapping[str, Any]) -> None:
    """Raise for a weight that transformers has initialized at random, as it only logs that."""
    # SigLIP's pooling head is never used, and many checkpoints omit it.
    missing = sorted(x for x in loading_info["missing_keys"] if ".head." not in x)
    if missing:
        unexpected = sorted(loading_info["unexpected_keys"])
        raise ValueError(
            f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}"
            + (f", and has unknown ones, such as {unexpected[0]}" if unexpected else "")
            + ". Load it with the code that trained it, merge any adapter, and call "
            "save_pretrained on the whole model."
        )


def _reject_unloadable_config(name: str, config: Mapping[str, Any]) -> None:
    """Raise for a checkpoint whose model class is not part of transformers."""
    if "mm_vision_tower" in config and "vision_config" not in config:
        raise ValueError(
            f"{name} has the original LLaVA layout (mm_vision_tower in config.json), which "
            "transformers cannot load. Use its llava-hf conversion, such as "
            "llava-hf/llava-1.5-7b-hf for liuhaotian/llava-v1.5-7b. Convert a fine-tuned "
            "checkpoint with convert_llava_weights_to_hf.py from the transformers repository."
        )
    if "auto_map" in config and config.get("model_type") not in CONFIG_MAPPING:
        raise ValueError(
            f"{name} has model_type={config.get('model_type')!r}, which needs the checkpoint's own "
            "code, and interp runs none. Use its transformers conversion, often named with -hf."
        )
