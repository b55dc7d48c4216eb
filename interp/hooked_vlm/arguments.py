"""Broadcast the images, prompts, continuations and interventions of a call to requests."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from interp.backbones.base import Backbone
from interp.backbones.chat import Messages, PromptText, bind_images, normalize_prompt
from interp.data.arguments import ExampleInputs, normalize_examples
from interp.data.coco import Coco
from interp.data.examples import Example, is_chat, name_example_errors
from interp.data.images import ImageInput, ImageLike, split_images, validate_images
from interp.engine.requests import Generation, Request
from interp.hooked_vlm.continuations import Continuations, add_continuations, encode_continuation
from interp.hooked_vlm.hooks import HookRoot
from interp.interventions.base import Interventions, normalize_interventions
from interp.interventions.condition import Condition
from interp.interventions.per_example import PerExample, expand_interventions
from interp.interventions.positions import validate_prompt_tokens
from interp.utils.grouping import group_by

Images = ImageLike | Iterable[ImageInput] | None
Prompts = PromptText | Messages | Sequence[PromptText | Messages]
"""One prompt for all the images, or one for each. A prompt is text or a list of chat messages."""
BatchInterventions = Interventions | Sequence[Interventions]
"""One list of interventions for all the images, or a list for each."""


def build_examples(
    images: ExampleInputs, prompt: Prompts | None, continuation: Continuations = None
) -> list[Example]:
    """Return one example per input, with its prompt and any continuation."""
    if isinstance(images, list) and is_chat(images) and all("role" in x for x in images):  # type: ignore[operator]
        raise TypeError(
            "Got chat messages as the images. Pass them as the prompt, as in "
            "model.generate(None, messages)."
        )
    return add_continuations(normalize_examples(images, prompt), continuation)


def build_requests(
    model: HookRoot, examples: Sequence[Example], interventions: BatchInterventions
) -> list[Request]:
    """Return the request of each example, whose `prompt` must be set."""
    requests = _build_unvalidated_requests(model, examples, interventions)
    return validate_selected_tokens(model.backbone, requests)


def build_prefill_requests(
    model: HookRoot,
    inputs: Any,
    prompt: Prompts | None,
    continuation: Continuations,
    interventions: BatchInterventions,
) -> list[Request]:
    """Return requests that only read: continuations, or the tokens of generations."""
    items: Any = [inputs] if isinstance(inputs, Generation) else inputs
    if isinstance(items, Iterator | Sequence) and not isinstance(items, str):
        items = list(items)
    if not (isinstance(items, list) and any(isinstance(x, Generation) for x in items)):
        requests = build_requests(model, build_examples(items, prompt, continuation), interventions)
        return [replace(x, tokens=x.continuation, continuation=()) for x in requests]
    if (
        prompt is not None
        or continuation is not None
        or not all(isinstance(x, Generation) for x in items)
    ):
        raise ValueError(
            "A Generation includes its image, prompt and tokens. Pass only generations, without "
            "prompt= or continuation=."
        )
    if interventions is None:
        interventions = [item.interventions for item in items]
    validate_images([item.image for item in items])
    examples = [
        Example(x.image, x.prompt, {"index": index}, x.continuation)
        for index, x in enumerate(items)
    ]
    requests = _build_unvalidated_requests(model, examples, interventions)
    return [replace(x, tokens=item.token_ids) for x, item in zip(requests, items, strict=True)]


def build_conditions(
    model: HookRoot, examples: Sequence[Example], interventions: BatchInterventions
) -> list[Condition]:
    """Return the condition of each example. Equal interventions give the same object."""
    items: Any = list(interventions) if isinstance(interventions, Iterable) else interventions
    if isinstance(items, list) and any(isinstance(item, list | tuple) for item in items):
        if len(items) != len(examples):
            raise ValueError(
                f"Got {len(items)} lists of interventions for {len(examples)} images. Pass one for "
                "all, or one for each. A repeated image is encoded only once."
            )
        lists = list(map(normalize_interventions, items))
    elif any(isinstance(item, PerExample) for item in normalize_interventions(items)):
        lists = [normalize_interventions(items)] * len(examples)
    else:
        return [model.condition(items)] * len(examples)
    build_condition = cache(model.condition)
    return list(map(build_condition, map(expand_interventions, lists, examples)))


def parse_examples(
    backbone: Backbone, examples: Sequence[Example]
) -> list[tuple[ImageInput, PromptText, tuple[int, ...]]]:
    """Return each example's images, with those in its messages, its prompt and continuation ids."""
    inputs = []
    for index, example in enumerate(examples):
        with name_example_errors(index, len(examples)):
            image, prompt = bind_images(example.image, normalize_prompt(example.prompt))
            inputs.append((image, prompt, encode_continuation(backbone, example.continuation)))
    if any(x[0] is not example.image for x, example in zip(inputs, examples, strict=True)):
        validate_images([image for image, _, _ in inputs])
    return inputs


def validate_selected_tokens(backbone: Backbone, requests: list[Request]) -> list[Request]:
    """Return `requests`, or raise if a condition selects a token that none of its prompts has."""
    for group in group_by(requests, lambda request: request.condition):
        if any(selector.reads_token_ids for selector in group[0].condition.selectors):
            inputs = {(request.question, len(split_images(request.image))) for request in group}
            token_ids = {id_ for x in inputs for id_ in backbone.tokenize(*x).token_ids}
            validate_prompt_tokens(group[0].condition, token_ids)
    return requests


def validate_single_input(image: object) -> None:
    """Raise if `image` is a batch, for a function that takes one prompt."""
    if isinstance(image, list | Coco):
        raise TypeError(
            f"This takes one prompt, but a list of {len(image)} images is a batch. Pass one image, "
            "or a tuple for several images in one prompt."
        )


def _build_unvalidated_requests(
    model: HookRoot, examples: Sequence[Example], interventions: BatchInterventions
) -> list[Request]:
    inputs, eos_token_ids = (
        parse_examples(model.backbone, examples),
        model.backbone.vocabulary.eos_token_ids,
    )
    conditions = build_conditions(model, examples, interventions)
    return [
        Request(
            image,
            prompt,
            conditions[index],
            # An answer that has ended gets no more tokens.
            tokens=None if eos_token_ids.isdisjoint(continuation[-1:]) else (),
            continuation=continuation,
            example_index=index,
        )
        for index, (image, prompt, continuation) in enumerate(inputs)
    ]
