"""Build the sequences and conditions of a forward pass from its arguments."""

from functools import cache
from typing import Any

from interp.backbones.base import Backbone
from interp.backbones.chat import Messages, PromptText
from interp.backbones.prompts import Prompt
from interp.data.coco import Coco
from interp.data.examples import Example, name_example_errors
from interp.data.images import (
    ImageInput,
    get_image_keys,
    load_images,
    name_image_errors,
    split_images,
)
from interp.engine.requests import Generation
from interp.hooked_vlm.arguments import (
    BatchInterventions,
    Prompts,
    build_conditions,
    build_examples,
    parse_examples,
    validate_single_input,
)
from interp.hooked_vlm.continuations import Continuation, Continuations
from interp.hooked_vlm.hooks import HookRoot
from interp.interventions.condition import Condition
from interp.interventions.positions import validate_prompt_tokens
from interp.utils.validation import validate_integer

Input = ImageInput | Example | Generation | Prompt


def prepare_sequence(
    backbone: Backbone,
    image: Input,
    prompt: PromptText | Messages | None,
    continuation: Continuation,
) -> Prompt:
    """Return the sequence of one input, as `HookedVLM.prepare` documents."""
    validate_single_input(image)
    examples = _build_examples([image], prompt, continuation)
    return _build_sequences(backbone, [image], examples)[0]


def prepare_batch(
    model: HookRoot,
    inputs: Input | list[Input],
    prompt: Prompts | None,
    continuation: Continuations,
    interventions: BatchInterventions,
) -> tuple[list[Prompt], list[Condition]]:
    """Return the sequence and the condition of each input."""
    items: list[Any] = list(inputs) if isinstance(inputs, list | Coco) else [inputs]
    items = [tuple(item) if isinstance(item, list) else item for item in items]
    if inputs is None:  # There is one text-only input per prompt.
        items, prompt = build_examples(None, prompt), None
    if not items:
        raise ValueError("The list of images is empty. For a prompt with no image, pass None.")
    examples = _build_examples(items, prompt, continuation)
    if interventions is None:
        interventions = [getattr(item, "interventions", ()) for item in items]
    conditions = build_conditions(model, examples, interventions)
    sequences = _build_sequences(model.backbone, items, examples)
    # A generation was validated together with the other prompts of its call.
    if not any(isinstance(item, Generation) for item in items):
        token_ids = {id_ for sequence in sequences for id_ in sequence.token_ids}
        for condition in dict.fromkeys(conditions):
            validate_prompt_tokens(condition, token_ids)
    return sequences, conditions


def _build_examples(
    items: list[Any], prompt: Prompts | None, continuation: Continuations
) -> list[Example]:
    """Return each item's example. That of a `Prompt` has no image."""
    complete_items = [item for item in items if isinstance(item, Generation | Prompt)]
    images = [None if isinstance(item, Generation | Prompt) else item for item in items]
    examples = build_examples(images, prompt, continuation)
    if complete_items and (prompt is not None or any(x.continuation is not None for x in examples)):
        raise ValueError(
            f"A {type(complete_items[0]).__name__} includes its prompt and tokens. "
            "Omit prompt and continuation."
        )
    return [
        Example(item.image, item.prompt, example.metadata, (*item.continuation, *item.token_ids))
        if isinstance(item, Generation)
        else example
        for item, example in zip(items, examples, strict=True)
    ]


def _build_sequences(backbone: Backbone, items: list[Any], examples: list[Example]) -> list[Prompt]:
    """Return each item's sequence. Those with the same images share their `ProcessedImage`s."""
    inputs = parse_examples(backbone, examples)
    tokenize, questions = cache(backbone.tokenize), []
    for index, (image, prompt, _) in enumerate(inputs):
        with name_example_errors(index, len(inputs)):
            questions.append(tokenize(prompt, len(split_images(image))))
    sequences, processed_images = [], {}
    for item, question, (image, _, continuation) in zip(items, questions, inputs, strict=True):
        if isinstance(item, Prompt):
            sequences.append(item)
            continue
        if (keys := get_image_keys(image)) not in processed_images:
            pixels = load_images(image)
            with name_image_errors(image):
                processed_images[keys] = backbone.process(pixels)
        sequence = backbone.prompt(processed_images[keys], question).append_tokens(continuation)
        validate_integer("the sequence's length", len(sequence), high=backbone.n_ctx)
        sequences.append(sequence)
    return sequences
