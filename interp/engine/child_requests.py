"""Questions about a running sequence's images, answered from the prefixes that are computed."""

from collections import deque
from collections.abc import Collection, Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from interp.backbones.base import Backbone
from interp.decoding.base import Scores
from interp.engine.common_prefixes import get_shared_length
from interp.engine.model_runner import ModelRunner
from interp.engine.prefix_tree import Branch
from interp.engine.scheduler import MAX_PREFILL_TOKENS
from interp.engine.sequence import EngineSequence
from interp.forward.vision import ImageEncoder

MIN_SHARED_TOKENS = 3
"""Questions share a prefix if this many tokens after their parent's prefix are equal."""


class _Question(NamedTuple):
    parent: EngineSequence
    child: EngineSequence
    parent_length: int
    """The number of leading positions that `child` can take from `parent`."""
    cache_key: Hashable | None
    """Equal for questions that share a longer prefix. None if nothing can be shared."""


class _ScheduledQuestion(NamedTuple):
    question: _Question
    source: EngineSequence
    """The sequence whose KV blocks hold the question's first `start` positions."""
    start: int


class ChildRequestRunner:
    """Implements `DecodingStep.query_model`. A question runs under its parent's edits.

    The first question with each `cache_key` keeps its KV blocks until its parent is released. Later
    questions, in the same call or another, compute only the positions from where they diverge.
    """

    def __init__(self, backbone: Backbone, runner: ModelRunner, encoder: ImageEncoder) -> None:
        self._backbone, self._runner, self._encoder = backbone, runner, encoder
        self._tokenize = lru_cache(4096)(backbone.tokenize)
        self._cached_questions: dict[Hashable, _Question] = {}

    def __call__(self, parents: Sequence[EngineSequence], questions: Sequence[str]) -> Scores:
        """Return the logits of each answer's first token."""
        pairs = zip(parents, questions, strict=True)
        queue = deque(self._build_question(parent, text) for parent, text in pairs)
        children = [question.child for question in queue]
        logits: dict[EngineSequence, Tensor] = {}
        while queue:
            logits |= self._run_batch(self._schedule_batch(queue))
        return torch.stack([logits[child] for child in children])

    def release_questions(self, parents: Collection[EngineSequence] | None = None) -> None:
        """Free the KV blocks of the cached questions of `parents`, or of all of them."""
        for key, question in list(self._cached_questions.items()):
            if parents is None or question.parent in parents:
                self._runner.block_manager.free_table(question.child.block_table)
                del self._cached_questions[key]

    def _build_question(self, parent: EngineSequence, text: str) -> _Question:
        images = tuple(image.source or image for image in parent.prompt.images)
        prompt = self._backbone.prompt(images, self._tokenize(text, len(images)))
        child = EngineSequence(
            parent.request_index,
            parent.example_index,
            prompt=prompt,
            condition=parent.condition,
            identity=parent.identity,
        )
        length = self._count_shared_positions(parent, child)
        cache_key = prompt.images, parent.condition, prompt.token_ids[: length + MIN_SHARED_TOKENS]
        return _Question(parent, child, length, cache_key if length else None)

    def _count_shared_positions(self, source: EngineSequence, child: EngineSequence) -> int:
        length = get_shared_length([source.prompt, child.prompt])
        return length if self._runner.tree_builder.can_share_prefix(source, child, length) else 0

    def _find_longest_prefix(self, question: _Question) -> _ScheduledQuestion:
        if cached := self._cached_questions.get(question.cache_key):
            length = self._count_shared_positions(cached.child, question.child)
            if length > question.parent_length:
                return _ScheduledQuestion(question, cached.child, length)
        return _ScheduledQuestion(question, question.parent, question.parent_length)

    def _schedule_batch(self, queue: deque[_Question]) -> list[_ScheduledQuestion]:
        """Remove a batch from `queue`, without the questions whose prefix it will compute."""
        manager = self._runner.block_manager
        batch: list[_ScheduledQuestion] = []
        deferred: list[_Question] = []
        new_keys: set[Hashable] = set()
        block_count = token_count = 0
        while queue:
            if queue[0].cache_key in new_keys:
                deferred.append(queue.popleft())
                continue
            scheduled = self._find_longest_prefix(queue[0])
            start, stop = scheduled.start, scheduled.question.child.length
            block_count += manager.layer_count * manager.count_blocks(start, stop)
            token_count += stop - start
            if batch and (block_count > manager.free_count or token_count > MAX_PREFILL_TOKENS):
                break
            if block_count > manager.free_count:
                if not self._cached_questions:
                    raise torch.OutOfMemoryError(
                        f"A question needs {block_count} KV cache blocks, but {manager.free_count} "
                        "are free. Raise kv_bytes, or free some memory."
                    )
                self.release_questions()
                return self._schedule_batch(queue)
            batch.append(scheduled)
            if self._should_cache(question := queue.popleft()):
                new_keys.add(question.cache_key)
        queue.extendleft(reversed(deferred))
        return batch

    def _run_batch(self, batch: Sequence[_ScheduledQuestion]) -> dict[EngineSequence, Tensor]:
        manager, children = self._runner.block_manager, [x.question.child for x in batch]
        self._encoder.encode(image for child in children for image in child.prompt.images)
        tables = [manager.fork_prefix(x.source.block_table, x.start) for x in batch]
        roots = [
            Branch([child], table.length, child.length, index)
            for index, (child, table) in enumerate(zip(children, tables, strict=True))
        ]
        levels = self._runner.tree_builder.split(roots)
        logits = self._runner.run_levels(levels, tables, children).logits
        assert logits is not None
        for question, *_ in batch:
            if self._should_cache(question):
                self._cached_questions[question.cache_key] = question
            else:
                manager.free_table(question.child.block_table)
        return dict(zip(children, logits, strict=True))

    def _should_cache(self, question: _Question) -> bool:
        return question.cache_key is not None and question.cache_key not in self._cached_questions
