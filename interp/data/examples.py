"""One input to a model, and the validation of its prompt."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from interp.data.images import ImageInput

MAX_LISTED_INDICES = 20


@dataclass(frozen=True)
class Example:
    """One input to a model. Every function that takes `images` also takes a list of these.

    Args:
        image: A path, a PIL image or a `CocoSample`; a tuple for several images in one prompt; or
            None for a text-only prompt.
        prompt: A string, or a list of chat messages as in transformers. With None, the call's
            `prompt` argument applies.
        metadata: Any values for metrics and `PerExample` to read, such as a reference answer. For
            an image that is passed without an `Example`, it holds the image's `index`.
        continuation: The start of the answer, as text or token ids.
    """

    image: ImageInput = None
    prompt: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    continuation: str | Sequence[int] | None = None


def is_chat(prompt: object) -> bool:
    """Return whether `prompt` is a list of chat messages, and not a list of prompts."""
    return isinstance(prompt, list | tuple) and any(isinstance(x, Mapping) for x in prompt)


def is_valid_prompt(prompt: Any) -> bool:
    """Return whether `prompt` is non-blank text, chat messages or a parsed conversation."""
    if isinstance(prompt, str):
        return bool(prompt.strip())
    if is_chat(prompt):
        return all(isinstance(x, Mapping) and x.keys() >= {"role", "content"} for x in prompt)
    return hasattr(prompt, "to_messages")


def format_indices(noun: str, indices: Sequence[int]) -> str:
    """Return a phrase such as "rows 3, 17 (counted from 0)"."""
    listed = ", ".join(map(str, indices[:MAX_LISTED_INDICES]))
    if len(indices) > MAX_LISTED_INDICES:
        listed += f" and {len(indices) - MAX_LISTED_INDICES} more"
    return f"{noun}{'s' * (len(indices) > 1)} {listed} (counted from 0)"


@contextmanager
def name_example_errors(index: int | None, example_count: int) -> Iterator[None]:
    """Add `index` to an argument error that is raised within the context, if there are several."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if index is None or example_count == 1:
            raise
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"Example {index} (counted from 0): {error}") from error
