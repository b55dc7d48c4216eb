"""Turn requests into sequences, one image at a time."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from threading import Lock
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch

from interp.backbones.base import Backbone
from interp.backbones.chat import PromptText
from interp.backbones.prompt_builder import TokenizedPrompt
from interp.backbones.prompts import ProcessedImage, Prompt
from interp.core.tokens import Role
from interp.data.examples import name_example_errors
from interp.data.images import get_image_keys, load_images, name_image_errors, split_images
from interp.engine.capacity import KVCapacity
from interp.engine.options import Options
from interp.engine.requests import Request
from interp.engine.sequence import EngineSequence
from interp.interventions.positions import validate_positions
from interp.utils.grouping import group_by
from interp.utils.storage import hash_values
from interp.utils.threads import create_torch_thread_pool

THREAD_COUNT = 4
IndexedRequests = list[tuple[int, Request]]


class _PromptGroup(NamedTuple):
    """Requests with the same images, question and vision edits."""

    prompts: list[Prompt]
    """The prompt of each of a request's sequences."""
    content_digest: str
    requests: IndexedRequests
    extended_prompts: dict[tuple[int, ...], Prompt]
    """The first prompt with read tokens appended, which the conditions share."""


class InputProcessor:
    """Validates all that needs no pixels when built, and loads images shortly before their turn."""

    def __init__(
        self,
        backbone: Backbone,
        requests: Mapping[int, Request],
        options: Options,
        capacity: KVCapacity,
    ) -> None:
        self._backbone, self._requests, self._options = backbone, requests, options
        self._capacity = capacity
        self._repeat_counts: Counter[object] = Counter()
        self._leading_images: WeakValueDictionary[object, ProcessedImage] = WeakValueDictionary()
        self._leading_images_lock = Lock()
        self._questions: dict[tuple[PromptText, int], TokenizedPrompt] = {}
        inputs = {
            index: (x.question, len(split_images(x.image)), self._count_new_tokens(x), x.condition)
            for index, x in requests.items()
        }
        has_continuation = any(x.continuation and x.tokens is None for x in requests.values())
        if has_continuation and not options.decoding.supports_continuation:
            raise ValueError(
                f"{options.decoding} needs the step that selects an answer's first token, which "
                "continuation= skips. Generate the whole text, or use Greedy()."
            )
        self._first_indices: dict[tuple[PromptText, int, int], int] = {}
        for index, key in inputs.items():
            self._first_indices.setdefault(key[:3], index)
        for input_key, index in self._first_indices.items():
            with name_example_errors(requests[index].example_index, len(self._first_indices)):
                self._register_input(*input_key)
        for has_image, has_new_tokens, condition in {
            (x[1] > 0, x[2] > 0, x[3]) for x in inputs.values()
        }:
            is_present = {Role.IMAGE: has_image, Role.GENERATED: has_new_tokens}
            condition.validate_roles({role for role in Role if is_present.get(role, True)})

    def iter_groups(
        self,
        encode: Callable[[Iterable[ProcessedImage]], None],
        image_batch_size: int,
    ) -> Iterator[list[EngineSequence]]:
        """Yield the sequences of each image. `image_batch_size` images are encoded at a time."""
        groups = group_by(self._requests.items(), lambda pair: get_image_keys(pair[1].image))
        with create_torch_thread_pool(THREAD_COUNT) as executor:
            futures = (executor.submit(self._build_prompts, group) for group in groups)
            queue = deque(islice(futures, max(THREAD_COUNT, image_batch_size)))
            are_lengths_validated = False
            while queue:
                loaded = [
                    queue.popleft().result() for _ in range(min(len(queue), image_batch_size))
                ]
                sequences = [self._build_sequences(prompt_groups) for prompt_groups in loaded]
                images = [x for group in loaded for x in group[0].prompts[0].images]
                if images and not are_lengths_validated:
                    self._validate_lengths(len(images[0].token_ids))
                    are_lengths_validated = True
                with suppress(torch.OutOfMemoryError):  # The prefill then encodes what it needs.
                    encode(
                        image for x in loaded for prompt in x[0].prompts for image in prompt.images
                    )
                # Only now: each of the encoder's many launches would wait for the threads' GIL.
                queue.extend(islice(futures, len(loaded)))
                yield from sequences

    def _register_input(self, question: PromptText, image_count: int, new_token_count: int) -> None:
        decoding, key = self._options.decoding, (question, image_count)
        if key not in self._questions:
            self._questions[key] = self._backbone.tokenize(*key)
        length = len(self._questions[key].token_ids)
        self._capacity.register_request([length], decoding.sequences_per_request, new_token_count)
        if decoding.needs_image and not image_count:
            raise ValueError(f"{decoding} needs an image in every prompt. Use Greedy().")

    def _validate_lengths(self, image_length: int) -> None:
        """Load the requests that would exceed the context with images of `image_length` positions.

        One that does exceed it then raises before any generation, and not at its turn.
        """
        for (question, image_count, new_token_count), index in self._first_indices.items():
            length = len(self._questions[question, image_count].token_ids) + new_token_count
            if length + image_count * (image_length - 1) > self._backbone.n_ctx:
                request = self._requests[index]
                [group] = self._build_prompts([(index, request)])
                self._register_prompts(request, group.prompts)

    def _register_prompts(self, request: Request, prompts: list[Prompt]) -> None:
        lengths, new_token_count = [*map(len, set(prompts))], self._count_new_tokens(request)
        with name_example_errors(request.example_index, len(self._requests)):
            self._capacity.register_request(lengths, len(prompts), new_token_count)

    def _build_prompts(self, requests: IndexedRequests) -> list[_PromptGroup]:
        """Load and process the images that `requests` share. This runs on a thread."""
        first = requests[0][1]
        pixels = load_images(first.image)
        with name_image_errors(first.image):
            images = self._backbone.process(pixels)
        variants = group_by(requests, lambda pair: pair[1].condition.vision_key)
        if len(variants) > 1:
            images = tuple(replace(image, tower_cache={}) for image in images)
        prompt_groups = []
        for variant in variants:
            copies = tuple(image.copy_for(variant[0][1].condition) for image in images)
            groups = group_by(variant, lambda pair: pair[1].question)
            questions = [self._questions[group[0][1].question, len(images)] for group in groups]
            prompts = self._options.decoding.build_prompts(
                self._backbone, copies, questions, first.image_description
            )
            if len(copies) > 1:
                prompts = self._share_leading_images(copies[:-1], prompts)
            prompt_groups += [
                _PromptGroup(
                    x, hash_values(*(image.digest for image in images), x[0].token_ids), group, {}
                )
                for x, group in zip(prompts, groups, strict=True)
            ]
        return prompt_groups

    def _share_leading_images(
        self, images: Sequence[ProcessedImage], prompts: list[list[Prompt]]
    ) -> list[list[Prompt]]:
        """Replace `images` by equal ones that other prompts use, as in few-shot conversations."""
        with self._leading_images_lock:
            shared = {
                x: self._leading_images.setdefault((x.digest, x.index, x.condition.vision_key), x)
                for x in images
            }
        replacements = {
            prompt: replace(prompt, images=tuple(shared.get(x, x) for x in prompt.images))
            for prompt in set(chain.from_iterable(prompts))
        }
        return [[replacements[prompt] for prompt in group] for group in prompts]

    def _build_sequences(self, prompt_groups: list[_PromptGroup]) -> list[EngineSequence]:
        return [
            sequence
            for group in prompt_groups
            for index, request in group.requests
            for sequence in self._build_request_sequences(index, request, group)
        ]

    def _build_request_sequences(
        self, index: int, request: Request, group: _PromptGroup
    ) -> list[EngineSequence]:
        prompts, new_token_count = group.prompts, self._count_new_tokens(request)
        self._register_prompts(request, prompts)
        continuation = request.continuation
        if request.tokens:  # Tokens that are only read become part of the prompt.
            token_ids = (*continuation, *request.tokens)
            prompt = group.extended_prompts.setdefault(
                token_ids, prompts[0].append_tokens(token_ids)
            )
            prompts, continuation, new_token_count = [prompt] * len(prompts), (), 0
        with name_image_errors(request.image):
            validate_positions(request.condition, prompts[0], new_token_count)
        if (repeat := request.repeat) is None:
            content = group.content_digest, request.condition, request.continuation
            repeat = self._repeat_counts[content]
            self._repeat_counts[content] += 1
        return [
            EngineSequence(
                index,
                request.example_index,
                prompt=prompt,
                condition=request.condition,
                identity=f"{group.content_digest} {repeat}",
                continuation=continuation,
                done=request.tokens is not None,
                scored_count=len(request.tokens or ()) if self._options.logprobs else 0,
            )
            for prompt in prompts
        ]

    def _count_new_tokens(self, request: Request) -> int:
        """Return the maximum number of positions after the prompt."""
        count = self._options.max_new_tokens if request.tokens is None else len(request.tokens)
        return len(request.continuation) + count
