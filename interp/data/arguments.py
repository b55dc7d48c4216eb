"""Convert the `images` and `prompt` arguments of a call to validated examples."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from interp.core.tokens import CAPTION_PROMPT
from interp.data.examples import Example, format_indices, is_chat, is_valid_prompt
from interp.data.images import ImageInput, ImageLike, list_inputs, validate_images
from interp.data.loading import load_examples
from interp.data.sources import is_table

ExampleInputs = ImageLike | Example | Iterable[ImageInput | Example] | None
"""An image or example, a batch of them, an image directory, or a table for `load_examples`."""


def normalize_examples(images: ExampleInputs, prompt: Any = None) -> list[Example]:
    """Return one example per prompt, each with a prompt and with images that can be decoded.

    An `Example` that has a prompt is returned as it is. Any other image gets the metadata
    `{"index": ...}`. A file that has not changed is decoded for validation only once.

    Args:
        images: The inputs. With None, there is one text-only example per prompt.
        prompt: The prompt of each input that has none, or a list with one prompt per input. None
            means `CAPTION_PROMPT`.

    Raises:
        FileNotFoundError: An image does not exist.
        TypeError: An image or a prompt has the wrong type.
        ValueError: An image is corrupt, an example's prompt is empty, the number of prompts is
            wrong, or `prompt` applies to no example.
    """
    examples = list_examples(images, prompt)
    validate_images([example.image for example in examples])
    return examples


def list_examples(images: ExampleInputs, prompt: Any = None) -> list[Example]:
    """Return the examples of `normalize_examples`, without opening their images."""
    items = load_examples(images) if is_table(images) else list_inputs(images)
    if prompt is None:
        prompt = CAPTION_PROMPT
    if isinstance(prompt, str) or is_chat(prompt) or is_valid_prompt(prompt):
        prompts = [prompt] * len(items)
    elif isinstance(prompt, Iterable):
        prompts = list(prompt)
        items = items * len(prompts) if images is None else items
    else:
        raise TypeError(f"prompt must be text, got {prompt!r}. Pass edits as interventions=.")
    if len(prompts) != len(items):
        raise ValueError(
            f"Got {len(prompts)} prompts for {len(items)} images. Pass one for all, or one for "
            "each. A repeated image is encoded only once."
        )
    examples = list(map(_build_example, items, prompts, range(len(items))))
    _validate_prompts(examples, prompt)
    is_unused = all(x.prompt != default for x, default in zip(examples, prompts, strict=True))
    if examples and is_unused and prompts[0] != CAPTION_PROMPT:
        raise ValueError(
            f"prompt={prompts[0]!r:.100} would be ignored, because every example has a prompt. "
            "Omit it, or build the examples without prompts (prompt_column=None)."
        )
    return examples


def _build_example(item: Any, prompt: Any, index: int) -> Example:
    if not isinstance(item, Example):
        return Example(item, prompt, {"index": index})
    return replace(item, prompt=prompt) if item.prompt is None else item


def _validate_prompts(examples: list[Example], shared_prompt: Any) -> None:
    """A blank prompt is valid only as the prompt of the whole call, where it is deliberate."""
    indices = [
        index
        for index, example in enumerate(examples)
        if example.prompt is not shared_prompt and not is_valid_prompt(example.prompt)
    ]
    if indices:
        prompt = examples[indices[0]].prompt
        error_type = ValueError if isinstance(prompt, str | float) else TypeError
        raise error_type(
            f"A prompt must be a string that is not blank, or a list of chat messages, but got "
            f"{prompt!r:.100} in {format_indices('example', indices)}. Fill in or remove such "
            "examples."
        )
