"""Read the answers of models that write a <think> block first."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from interp.core.tokens import Vocabulary
from interp.data.examples import Example
from interp.engine.requests import Generation
from interp.experiments.methods import Method, run_methods
from interp.hooked_vlm.model import HookedVLM
from interp.metrics.answers import REASONING_END, REASONING_START
from interp.runs.options import RunOptions

_PROMPT_SUFFIX_LENGTH = 8
"""A chat template may open the block within this many tokens of the prompt's end."""
_MAX_LEADING_TOKENS = 4
"""The tokens to generate after the block, to reach the first that is not whitespace."""


def is_reasoning(vocabulary: Vocabulary, generation: Generation) -> bool:
    """Return whether the generation has a <think> block, which its prompt may have opened."""
    prompt_suffix, text = map(
        vocabulary.tokenizer.decode,
        (list(generation.prompt_ids[-_PROMPT_SUFFIX_LENGTH:]), generation.token_ids),
    )
    return REASONING_START in prompt_suffix.rpartition(REASONING_END)[2] + text


def remove_reasoning(
    model: HookedVLM,
    examples: Sequence[Example],
    method: Method,
    generations: Sequence[Generation],
    options: RunOptions,
) -> list[Generation]:
    """Return `generations` with the `text` and `first_logits` that follow their <think> blocks.

    Both are empty if the block is not closed.
    """
    outputs, continued_examples = list(generations), {}
    for index, generation in enumerate(generations):
        if not is_reasoning(model.vocabulary, generation):
            continue
        token_ids = generation.token_ids
        prefixes = enumerate(accumulate(model.vocabulary.decode_incrementally(token_ids)), 1)
        length = next((count for count, text in prefixes if REASONING_END in text), None)
        text = model.vocabulary.text(token_ids[length:]) if length else ""
        outputs[index] = replace(generation, text=text, first_logits=[])
        if length:
            continued_examples[index] = replace(examples[index], continuation=token_ids[:length])
    if continued_examples:
        options = replace(options, max_new_tokens=_MAX_LEADING_TOKENS)
        [answers] = run_methods(
            model, [*continued_examples.values()], {"": method}, options
        ).values()
        for index, answer in zip(continued_examples, answers, strict=True):
            outputs[index] = replace(outputs[index], first_logits=answer.first_logits)
    return outputs
