"""Log-probabilities of tokens, under a condition's activation and logit edits."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.tokens import Vocabulary
from interp.decoding.base import Scores
from interp.engine.pending_tokens import validate_finite
from interp.engine.sequence import EngineSequence
from interp.forward.span import Span
from interp.interventions.logits import apply_logit_edits
from interp.utils.devices import upload

MAX_LOGIT_ROWS = 256
"""The number of positions whose logits are in memory at once."""
States = Float[Tensor, "token d_model"]


def compute_log_probs(logits: Scores, spans: Sequence[Span], vocabulary: Vocabulary) -> Scores:
    """Return the distribution of the next token at each position of `spans`, without a sync."""
    if any(span.condition.logit_edits for span in spans):
        histories, edits = [], []
        for span in spans:
            token_ids, start = span._replace(start=0).token_ids, span.prompt.prompt_length
            histories += [token_ids[start : x + 1] for x in range(span.start, span.stop)]
            edits += [span.condition.logit_edits] * span.length
        logits = apply_logit_edits(logits, histories, edits, vocabulary)
    return logits.log_softmax(-1)


def score_prefilled_tokens(
    states: Mapping[EngineSequence, list[States]],
    compute_logits: Callable[[Sequence[Span], States], Scores],
    vocabulary: Vocabulary,
) -> None:
    """Set each sequence's `logprobs` to those of its last `scored_count` tokens.

    Args:
        states: Each sequence's final states in consecutive parts, from the position that predicts
            the first of those tokens to its end.
        compute_logits: Returns the logits for spans and their packed states.
        vocabulary: The model's vocabulary.
    """
    packed = torch.cat([torch.cat(parts)[:-1] for parts in states.values()])
    spans = [x.get_span(x.length - x.scored_count - 1, x.length - 1) for x in states]
    values, finite_flags = [], []
    for chunk, chunk_states in zip(_iter_chunks(spans), packed.split(MAX_LOGIT_ROWS), strict=True):
        log_probs = compute_log_probs(compute_logits(chunk, chunk_states), chunk, vocabulary)
        next_ids = [id_ for x in chunk for id_ in x.prompt.token_ids[x.start + 1 : x.stop + 1]]
        values.append(log_probs.gather(1, upload(next_ids, log_probs.device)[:, None]))
        finite_flags.append(log_probs.amax(-1).isfinite())
    validate_finite([(torch.cat(finite_flags), [x for x in states for _ in range(x.scored_count)])])
    parts = torch.cat(values).flatten().cpu().split([x.scored_count for x in states])
    for sequence, part in zip(states, parts, strict=True):
        sequence.logprobs = part.tolist()


def build_scoring_sequences(sequence: EngineSequence, count: int) -> list[EngineSequence]:
    """Return a request's `count` sequences for a prefill that scores the tokens of `sequence`."""
    prompt = sequence.prompt.append_tokens(sequence.generated_ids)
    return [
        EngineSequence(
            sequence.request_index,
            sequence.example_index,
            prompt=prompt,
            condition=sequence.condition,
            identity=sequence.identity,
            done=True,
            first_logits=sequence.first_logits,
            scored_count=0 if index else len(sequence.tokens),
        )
        for index in range(count)
    ]


def _iter_chunks(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """Split `spans` into chunks of `MAX_LOGIT_ROWS` positions, and a shorter last one."""
    chunk: list[Span] = []
    free_count = MAX_LOGIT_ROWS
    for span in spans:
        while span.length:
            stop = min(span.stop, span.start + free_count)
            chunk.append(span._replace(stop=stop))
            span, free_count = span._replace(start=stop), free_count - chunk[-1].length
            if not free_count:
                yield chunk
                chunk, free_count = [], MAX_LOGIT_ROWS
    if chunk:
        yield chunk
