"""Load a checkpoint's processor, and complete one that an older transformers saved."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import AutoImageProcessor, AutoProcessor


def load_processor(
    sources: Sequence[tuple[str, str | None]], config: Any, options: Mapping[str, Any]
) -> Any:
    """Return the processor of the first source that has one.

    Args:
        sources: Hub ids or directories, each with its revision.
        config: The model's transformers config.
        options: The user's `processor_kwargs`.

    Raises:
        ValueError: No source has a processor, or an option is unknown.
    """
    cause = None
    for name, revision in sources:
        load_kwargs = {"revision": revision, "trust_remote_code": False, **options}
        backend = load_kwargs.pop("backend", None)  # A video processor has no PIL backend.
        try:
            processor = AutoProcessor.from_pretrained(name, **load_kwargs)
        except (OSError, ValueError) as error:
            cause = error
            continue
        if not hasattr(processor, "image_processor"):  # It fell back to the tokenizer alone.
            continue
        if backend:
            processor.image_processor = AutoImageProcessor.from_pretrained(
                name, backend=backend, **load_kwargs
            )
        _validate_processor_kwargs(processor, options)
        _complete_processor(processor, config)
        return processor
    raise ValueError(
        f"No processor loads from {sources[0][0]}{f' ({cause})' if cause else ''}. If it is a "
        "fine-tune saved without one, copy its base model's: "
        "AutoProcessor.from_pretrained(base).save_pretrained(directory)."
    ) from cause


def _complete_processor(processor: Any, config: Any) -> None:
    """Fill in the settings that transformers began to save in versions 4.43 to 4.47."""
    if getattr(processor, "patch_size", 0) is None:
        processor.patch_size = config.vision_config.patch_size
        processor.vision_feature_select_strategy = config.vision_feature_select_strategy
    if hasattr(processor, "num_additional_image_tokens"):
        has_class_token = config.vision_config.model_type == "clip_vision_model"
        processor.num_additional_image_tokens = processor.num_additional_image_tokens or int(
            has_class_token
        )
    tokenizer_template = processor.tokenizer.chat_template
    if not processor.chat_template and "image" in str(tokenizer_template):
        processor.chat_template = tokenizer_template


def _validate_processor_kwargs(processor: Any, options: Mapping[str, Any]) -> None:
    """Raise for an unknown option, which transformers would silently ignore."""
    valid_names = {
        *processor.image_processor.valid_kwargs.__annotations__,
        *processor.image_processor.to_dict(),
        *vars(processor),
        *("backend", "use_fast", "padding_side"),
    }
    if unknown := sorted(set(options) - valid_names):
        raise ValueError(
            f"{type(processor).__name__} has no option {unknown[0]!r}. Choose from: "
            f"{', '.join(sorted(name for name in valid_names if not name.startswith('_')))}."
        )
