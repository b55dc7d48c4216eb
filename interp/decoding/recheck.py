"""Recheck: verify each object that the model mentions, and roll back those that it rejects.

Text is generated greedily and verified one sentence at a time. A rejected word is replaced by the
next most likely token, and is not generated again. A sentence is restarted if it fails repeatedly,
or if it contains a negated object, since no other word can safely replace that.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from interp.backbones.base import Backbone
from interp.decoding.base import Decoding, DecodingStep, SequenceState
from interp.decoding.nouns import find_nouns
from interp.decoding.object_words import build_object_word_filter
from interp.utils.fields import FiniteFloat

CANDIDATE_COUNT = 8
"""The number of candidate tokens stored per position for rollback."""
MAX_RETRIES = 3
"""The number of failures after which a sentence is restarted."""
MAX_SENTENCE_ATTEMPTS = 4
"""The number of attempts at a sentence before the output ends without it."""
THRESHOLD_WARMUP_OFFSET = 4.0
"""Early mentions are rarely hallucinated, so the threshold starts lower by this amount."""
THRESHOLD_WARMUP_TOKENS = 200
"""The number of tokens over which that offset decays linearly to 0."""
HEDGE_PENALTY = 3.0
"""Added to the threshold for a hedged mention, as in "possibly a lamp"."""
MAX_VERIFICATION_DELAY = 4
"""The number of tokens for which verification may be deferred, to batch more questions. It does not
affect the output."""


class _ObjectMention(NamedTuple):
    word: str
    phrases: tuple[str, ...]
    """The phrases to verify. The mention is accepted if the model confirms any of them."""
    token_index: int
    """The index of the token to replace."""
    negated: bool
    hedged: bool


@dataclass
class _RecheckState:
    candidate_ids: list[list[int]] = field(default_factory=list)
    """For each position, the untried token ids in descending order of score."""
    verified_length: int = 0
    pending_sentence_ends: list[int] = field(default_factory=list)
    """The end index of each sentence that awaits verification."""
    failure_count: int = 0
    """The number of failures of the first pending sentence."""
    margins: dict[str, float] = field(default_factory=dict)
    """The log-odds of "yes" to "no" for each phrase that was verified."""
    accepted_words: set[str] = field(default_factory=set)
    rejected_words: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Recheck(Decoding):
    """Verify object mentions during generation, and roll back hallucinated ones. English only.

    It uses no object list and no labels. The output ends early if no next sentence passes
    verification.

    Args:
        threshold: A mention is accepted if the log-odds of "yes" to "no" exceed this. Higher is
            stricter.
        question: The verification prompt, with `{}` for the object.

    Raises:
        ValueError: `threshold` is not finite, or `question` does not contain `{}` exactly once.
    """

    threshold: FiniteFloat = 2.5
    question: str = "Is there a {} in the image? Answer yes or no."
    removes_tokens = True
    needs_image = True
    queries_model = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.question, str) or self.question.count("{}") != 1:
            raise ValueError(f"question must contain {{}} exactly once, got {self.question!r}.")

    def prepare(self, backbone: Backbone) -> Callable[[str], bool]:
        backbone.tokenize(self.question, 1)  # Raises if the question is invalid for the model.
        return build_object_word_filter(backbone)

    def advance(self, step: DecodingStep, sequences: Sequence[SequenceState]) -> Sequence[int]:
        scores, ids = step.apply_logit_edits(step.logits, sequences).topk(CANDIDATE_COUNT)
        counts = scores.isfinite().sum(-1).tolist()
        for sequence, token_ids, count in zip(sequences, ids.tolist(), counts, strict=True):
            sequence.state = sequence.state or _RecheckState()
            if not _is_finished(sequence, step):  # A retried step may have finished it.
                _append_token(sequence, token_ids[:count], step)
        while any(_is_verification_due(sequence, step) for sequence in sequences):
            self._query_model(step, sequences)
            for sequence in sequences:
                self._verify_sentences(sequence, step)
        for sequence in sequences:
            sequence.done = _is_finished(sequence, step)
        return range(len(sequences))

    def _query_model(self, step: DecodingStep, sequences: Sequence[SequenceState]) -> None:
        queries = dict.fromkeys(
            (sequence, phrase)
            for sequence in sequences
            for start, stop in pairwise(
                [sequence.state.verified_length, *sequence.state.pending_sentence_ends]
            )
            for mention in _iter_new_mentions(sequence, start, stop, step)
            for phrase in mention.phrases
            if not mention.negated and phrase not in sequence.state.margins
        )
        if queries:
            questions = [self.question.replace("{}", phrase) for _, phrase in queries]
            logits = step.query_model([sequence for sequence, _ in queries], questions)
            yes_logits, no_logits = (
                logits[:, ids].logsumexp(-1) for ids in step.vocabulary.yes_and_no_ids
            )
            for (sequence, phrase), margin in zip(
                queries, (yes_logits - no_logits).tolist(), strict=True
            ):
                sequence.state.margins[phrase] = margin

    def _verify_sentences(self, sequence: SequenceState, step: DecodingStep) -> None:
        """Accept the pending sentences in order, up to the first that fails verification."""
        state = sequence.state
        while state.pending_sentence_ends:
            mentions = list(
                _iter_new_mentions(
                    sequence, state.verified_length, state.pending_sentence_ends[0], step
                )
            )
            rejected_mentions = [
                mention
                for mention in mentions
                if mention.negated or self._is_rejected(mention, sequence)
            ]
            state.rejected_words.update(
                mention.word for mention in rejected_mentions if not mention.negated
            )
            if rejected_mentions and _roll_back(sequence, rejected_mentions[0], step):
                return
            state.accepted_words.update(mention.word for mention in mentions)
            state.verified_length, state.failure_count = state.pending_sentence_ends.pop(0), 0

    def _is_rejected(self, mention: _ObjectMention, sequence: SequenceState) -> bool:
        token_index = len(sequence.continuation) + mention.token_index
        warmup_offset = THRESHOLD_WARMUP_OFFSET * max(0, 1 - token_index / THRESHOLD_WARMUP_TOKENS)
        margin = max(sequence.state.margins[phrase] for phrase in mention.phrases)
        return margin <= self.threshold - warmup_offset + HEDGE_PENALTY * mention.hedged


def _roll_back(sequence: SequenceState, mention: _ObjectMention, step: DecodingStep) -> bool:
    """Roll back to `mention` or earlier. Return False if the sentence cannot be replaced."""
    state, token_index = sequence.state, mention.token_index
    state.failure_count += 1
    if mention.negated or not state.candidate_ids[token_index]:
        state.failure_count += -state.failure_count % MAX_RETRIES
    if not state.failure_count % MAX_RETRIES:  # Restart after any indent or bullet.
        token_texts = enumerate(
            step.vocabulary.decode_tokens(sequence.tokens[state.verified_length :]),
            state.verified_length,
        )
        token_index = next(index for index, text in token_texts if any(map(str.isalpha, text)))
    candidate_ids = state.candidate_ids[token_index]
    if not candidate_ids or state.failure_count == MAX_RETRIES * MAX_SENTENCE_ATTEMPTS:
        if not state.verified_length or mention.negated:
            return False
        token_index, candidate_ids = state.verified_length, [min(step.vocabulary.eos_token_ids)]
    del sequence.tokens[token_index:], state.candidate_ids[token_index:]
    state.pending_sentence_ends.clear()
    _append_token(sequence, candidate_ids, step)
    return True


def _append_token(sequence: SequenceState, candidate_ids: list[int], step: DecodingStep) -> None:
    """Append the first of `candidate_ids` that is not a rejected word."""
    state = sequence.state
    token_texts = dict(
        zip(candidate_ids, step.vocabulary.decode_tokens(candidate_ids), strict=True)
    )
    allowed_ids = [
        id_
        for id_ in candidate_ids
        if token_texts[id_].lower().removeprefix(" ") not in state.rejected_words
    ]
    token, *untried_ids = allowed_ids or candidate_ids
    sequence.tokens.append(token)
    state.candidate_ids.append(untried_ids)
    if _is_finished(sequence, step) or not set(".!?\n").isdisjoint(token_texts[token]):
        state.pending_sentence_ends.append(len(sequence.tokens))


def _is_finished(sequence: SequenceState, step: DecodingStep) -> bool:
    return bool(sequence.tokens) and step.stopping.is_finished(sequence.tokens)


def _is_verification_due(sequence: SequenceState, step: DecodingStep) -> bool:
    pending_sentence_ends = sequence.state.pending_sentence_ends
    return bool(pending_sentence_ends) and (
        _is_finished(sequence, step)
        or len(sequence.tokens) - pending_sentence_ends[0] >= MAX_VERIFICATION_DELAY
    )


def _iter_new_mentions(
    sequence: SequenceState, start: int, stop: int, step: DecodingStep
) -> Iterator[_ObjectMention]:
    """Yield the object mentions in `tokens[start:stop]` that no earlier sentence contains."""
    # This EOS token replaces a sentence that cannot be repaired, so exclude it from verification.
    stop -= sequence.tokens[stop - 1] == min(step.vocabulary.eos_token_ids)
    token_texts, is_object_word = (
        step.vocabulary.decode_tokens(sequence.tokens[start:stop]),
        step.prepared,
    )
    end_offsets = list(accumulate(map(len, token_texts)))
    for noun in find_nouns("".join(token_texts)):
        phrase_nouns = [noun.qualifier, noun] if noun.qualifier else [noun]
        first_object = next(
            (phrase_noun for phrase_noun in phrase_nouns if is_object_word(phrase_noun.word)), None
        )
        is_answer = noun.negated and not start  # As in "No, there is no ladder."
        if first_object and not is_answer and noun.word not in sequence.state.accepted_words:
            # "Garden shed" is verified as one phrase; "wooden shed" also as "shed".
            phrases = (
                " ".join(phrase_noun.word for phrase_noun in phrase_nouns),
                *[noun.word] * (first_object is noun),
            )
            token_index = start + bisect_right(end_offsets, first_object.start)
            yield _ObjectMention(noun.word, phrases, token_index, noun.negated, noun.hedged)
