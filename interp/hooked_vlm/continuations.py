"""Broadcast and encode the `continuation` argument: the start of an answer."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from interp.backbones.base import Backbone
from interp.data.examples import Example, name_example_errors
from interp.engine.requests import Request
from interp.utils.validation import validate_integer

Continuation = str | Iterable[int] | None
"""Text or token ids."""
Continuations = Continuation | Iterable[Continuation]
"""One continuation for all the inputs, or one for each."""


def add_continuations(examples: list[Example], continuation: Continuations) -> list[Example]:
    """Return `examples`, each with its item of `continuation`.

    Raises:
        TypeError: `continuation` is neither text nor iterable.
        ValueError: The number of continuations is wrong, or an example already has one.
    """
    values: Any = _convert_to_list(continuation)
    if not values:
        return examples
    if isinstance(values, str) or not any(x is None or _is_sequence(x) for x in values):
        values = [values] * len(examples)
    elif len(values) != len(examples):
        raise ValueError(
            f"Got {len(values)} continuations for {len(examples)} inputs. Pass one for all, or one "
            "for each. A repeated image is encoded only once."
        )
    if any(example.continuation is not None for example in examples):
        raise ValueError(
            "An example already has a continuation. Omit continuation=, or remove it there."
        )
    return [replace(x, continuation=value) for x, value in zip(examples, values, strict=True)]


def encode_continuation(backbone: Backbone, continuation: Continuation) -> tuple[int, ...]:
    """Return the token ids of one continuation.

    Raises:
        TypeError: `continuation` is neither text nor integers.
        ValueError: A token id is out of range, or the text cannot fit the context.
    """
    if not (values := _convert_to_list(continuation)):
        return ()
    if isinstance(values, str):
        return tuple(backbone.encode_answer(values))
    max_id = backbone.config.vocab_size - 1
    return tuple(validate_integer("token id", id_, high=max_id) for id_ in values)


def build_scoring_requests(
    backbone: Backbone, requests: Sequence[Request], answers: Sequence[Continuation]
) -> list[Request]:
    """Return requests that read `answers`, of which none may be empty, and generate nothing."""
    scoring_requests = []
    for request, answer in zip(requests, answers, strict=True):
        with name_example_errors(request.example_index, len(requests)):
            if not (token_ids := encode_continuation(backbone, answer)):
                raise ValueError("The answer to score is empty. Pass its text or token ids.")
        scoring_requests.append(replace(request, tokens=token_ids))
    return scoring_requests


def _convert_to_list(continuation: Any) -> str | list[Any] | None:
    if continuation is None or isinstance(continuation, str):
        return continuation
    if not _is_sequence(continuation) or isinstance(continuation, bytes):
        raise TypeError(
            f"continuation must be text or a list of token ids, got {continuation!r:.100}."
        )
    return continuation.tolist() if hasattr(continuation, "tolist") else list(continuation)


def _is_sequence(value: Any) -> bool:
    """A tensor without axes is a token id, although it has `__iter__`."""
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
