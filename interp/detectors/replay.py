"""Prefill generations under their interventions, and ask questions that share their prefix."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from interp.attention.metadata import KV_BLOCK_SIZE
from interp.backbones.prompts import ProcessedImage, Prompt
from interp.core.hook_sites import LOGITS, get_site_name, is_attention_matrix
from interp.core.tokens import Role
from interp.engine.capacity import KVCapacity
from interp.engine.captures import Capture, join_captures
from interp.engine.child_requests import ChildRequestRunner
from interp.engine.engine import CPU_DEFAULTS, GPU_DEFAULTS
from interp.engine.input_processor import InputProcessor
from interp.engine.logprobs import MAX_LOGIT_ROWS, compute_log_probs
from interp.engine.model_runner import ModelRunner
from interp.engine.options import Options
from interp.engine.requests import Request
from interp.engine.sequence import EngineSequence
from interp.forward.batch import HostBatch
from interp.forward.context import ForwardContext
from interp.forward.decoder import build_inference_decoder
from interp.forward.observer import HookView, SiteObserver
from interp.forward.plan import InterventionPlan
from interp.forward.vision import ImageEncoder
from interp.hooked_vlm.hooks import MODEL_LOCK, HookRoot
from interp.hooked_vlm.request_runner import iter_resolved_requests
from interp.interventions.condition import Condition

MAX_BATCH_TOKENS = 2048
"""Bounds the KV cache and the captured activations of one prefill. A longer sequence runs alone."""
MAX_BATCH_QUESTIONS = 64
"""The number of questions for which KV blocks are reserved. Further ones run in later passes."""


class ReplayQuery(NamedTuple):
    """What to compute for one request, beside the captures."""

    entropy_indices: Sequence[int]
    """Indices into the request's tokens, at each of which the entropy is computed."""
    questions: Sequence[str]
    """Yes/no questions about the request's images."""


@dataclass(frozen=True, eq=False)
class Replay:
    """The results for one request."""

    index: int
    """The request's index."""
    sequence: Prompt
    """The prompt, followed by the request's tokens."""
    activations: dict[str, Tensor]
    """By site, at every position. An attention pattern is [head, pos, 1]: its sum over images."""
    entropies: Float[Tensor, "token"]
    """The entropy in nats of the distribution from which each queried token was drawn."""
    margins: dict[str, float]
    """The log-odds of "yes" to "no" for each question."""


def iter_replays(
    model: HookRoot,
    requests: Sequence[Request],
    queries: Sequence[ReplayQuery],
    names: Iterable[str],
) -> Iterator[Replay]:
    """Yield the replay of each request, grouped by image, with the activations at `names`."""
    backbone, options = model.backbone, Options(progress=False)
    defaults = CPU_DEFAULTS if backbone.device.type == "cpu" else GPU_DEFAULTS
    for chunk in iter_resolved_requests(model, requests, options):
        inputs = InputProcessor(backbone, chunk, options, KVCapacity(backbone, None))
        with MODEL_LOCK:
            runner = _ReplayRunner(model, chunk, names)
        groups = inputs.iter_groups(runner.encode_images, defaults.image_batch_size)
        with closing(groups):  # type: ignore[type-var]
            for batch in _iter_batches(chain.from_iterable(groups)):
                yield from runner.run(batch, [queries[x.request_index] for x in batch])


class _ImageAttentionObserver(SiteObserver):
    """Captures an attention pattern as its sum over image keys, so that no matrix is retained."""

    def observe(
        self, name: str, activation: Tensor, conditions: Sequence[Condition], view: HookView | None
    ) -> Tensor:
        activation = super().observe(name, activation, conditions, view)
        if view and is_attention_matrix(name) and name in self.capture_names:
            [span] = view.spans  # A prefill observes one span at a time.
            is_image = span.prompt.get_role_codes(0, activation.shape[-1]) == Role.IMAGE.code
            image_pattern = activation[..., torch.from_numpy(is_image)]
            self.captures[name][-1] = image_pattern.sum(-1, keepdim=True, dtype=torch.float32)
        return activation


class _ReplayRunner:
    """Runs batches of the sequences of `requests`, whose conditions are resolved."""

    def __init__(
        self, model: HookRoot, requests: Mapping[int, Request], names: Iterable[str]
    ) -> None:
        backbone = self._backbone = model.backbone
        self._decoder = build_inference_decoder(backbone)
        self._last_name = get_site_name("resid_post", self._decoder.layer_count - 1)
        self._names = list(dict.fromkeys([*names, self._last_name]))
        conditions = dict.fromkeys(request.condition for request in requests.values())
        self._plan = InterventionPlan(conditions, backbone.device)
        self._observer = _ImageAttentionObserver(model.hook_dict)
        self._encoder = ImageEncoder(backbone, self._plan, self._observer)
        self._runner = ModelRunner(
            self._decoder, self._plan, self._observer, [Capture(self._names)]
        )

    @torch.no_grad()
    def encode_images(self, images: Iterable[ProcessedImage]) -> None:
        with MODEL_LOCK:
            self._encoder.encode(images)

    @torch.no_grad()
    def run(self, sequences: list[EngineSequence], queries: list[ReplayQuery]) -> list[Replay]:
        device = self._backbone.device
        with MODEL_LOCK, torch.cuda.device(device if device.type == "cuda" else -1):
            self._encoder.encode(image for x in sequences for image in x.prompt.images)
            self._runner.allocate(self._count_blocks(sequences, queries))
            self._observer.capture_names = set(self._names)
            self._runner.run_prefill(sequences)
            self._observer.capture_names = set()
            margin_lists = self._ask_questions(sequences, queries)
            self._runner.release()
            replays = []
            for sequence, query, margins in zip(sequences, queries, margin_lists, strict=True):
                activations = join_captures(sequence, 0)
                sequence.captures.clear()
                entropies = self._compute_entropies(sequence, query, activations[self._last_name])
                replays.append(
                    Replay(sequence.request_index, sequence.prompt, activations, entropies, margins)
                )
        return replays

    def _count_blocks(self, sequences: list[EngineSequence], queries: list[ReplayQuery]) -> int:
        """A question takes about 2 blocks per layer, or a whole sequence's if it shares none."""
        counts = [sequence.length // KV_BLOCK_SIZE + 4 for sequence in sequences]
        questions = [question for query in queries for question in query.questions]
        longest_question = max((len(x.encode()) for x in questions), default=0) // KV_BLOCK_SIZE
        question_count = 2 * min(len(questions), MAX_BATCH_QUESTIONS) + longest_question
        return self._decoder.layer_count * (sum(counts) + max(counts) + question_count)

    def _ask_questions(
        self, sequences: list[EngineSequence], queries: list[ReplayQuery]
    ) -> list[dict[str, float]]:
        pairs = [
            (x, y) for x, query in zip(sequences, queries, strict=True) for y in query.questions
        ]
        margins = {}
        if pairs:
            ask = ChildRequestRunner(self._backbone, self._runner, self._encoder)
            logits = ask([sequence for sequence, _ in pairs], [question for _, question in pairs])
            yes_logits, no_logits = (
                logits[:, ids].logsumexp(-1) for ids in self._backbone.vocabulary.yes_and_no_ids
            )
            margins = dict(zip(pairs, (yes_logits - no_logits).tolist(), strict=True))
        return [
            {question: margins[sequence, question] for question in query.questions}
            for sequence, query in zip(sequences, queries, strict=True)
        ]

    def _compute_entropies(
        self, sequence: EngineSequence, query: ReplayQuery, states: Float[Tensor, "pos d_model"]
    ) -> Float[Tensor, "token"]:
        """Run the final norm and the head at the predicting positions, with their edits."""
        decoder, parts = self._decoder, [torch.empty(0)]
        norm_stage, device = decoder.stages[-1], self._backbone.device
        for start in range(0, len(query.entropy_indices), MAX_LOGIT_ROWS):
            positions = [
                sequence.prompt.prompt_length + index - 1
                for index in query.entropy_indices[start : start + MAX_LOGIT_ROWS]
            ]
            spans = [sequence.get_span(position, position + 1) for position in positions]
            rows = self._plan.select_rows(spans, range(norm_stage, norm_stage + 2))
            batch = HostBatch(spans, self._plan, rows)
            context = ForwardContext(batch.build(batch.upload(device)), self._plan, self._observer)
            normed = decoder.run(states[positions], context, range(norm_stage, norm_stage + 1))
            logits = context.visit(LOGITS, decoder.apply_lm_head(normed))
            probs = compute_log_probs(logits, spans, self._backbone.vocabulary).exp()
            parts.append(torch.special.entr(probs).sum(-1).cpu())
        return torch.cat(parts)


def _iter_batches(sequences: Iterable[EngineSequence]) -> Iterator[list[EngineSequence]]:
    batch: list[EngineSequence] = []
    token_count = 0
    for sequence in sequences:
        if batch and token_count + sequence.length > MAX_BATCH_TOKENS:
            yield batch
            batch, token_count = [], 0
        batch.append(sequence)
        token_count += sequence.length
    if batch:
        yield batch
