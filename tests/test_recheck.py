"""Recheck: noun extraction, rollback on a scripted model, and equivalence with a reference loop."""

from dataclasses import dataclass
from functools import cache, partial
from unittest import mock

import pytest
import torch
from oracle import SiteEdit, run_oracle, select_roles
from reference import get_token_ids
from tiny_models import build_ssl, get_kv_bytes

import interp
from interp.data.images import load_image
from interp.decoding import nouns, object_words, recheck
from interp.decoding.base import DecodingStep, SequenceState, StoppingCriteria


@pytest.mark.parametrize(
    ("sentence", "words"),
    [
        ("A man wearing glasses holds a red kite.", "man glasses kite"),
        ("There are two ladders in the background, which is bright.", "ladders"),
        ("The shed is made of wood, and its roof is rusty.", "shed"),
        ("1. **Lamp:** next to a building", "lamp building"),
        ('A sign reads "Dogs and cats" on a 5" post', "sign post"),
        ("", ""),
    ],
)
def test_find_nouns_returns_object_candidates(sentence, words):
    candidates = list(nouns.find_nouns(sentence))
    assert " ".join(noun.word for noun in candidates) == words
    assert all(sentence.lower().startswith(noun.word, noun.start) for noun in candidates)


def test_recheck_contains_no_chair_vocabulary():
    word_sets = [value for value in vars(nouns).values() if isinstance(value, frozenset)]
    words = [
        *object_words.OBJECT_PROMPTS,
        *object_words.NON_OBJECT_PROMPTS,
        interp.Recheck().question,
        *set().union(*word_sets),
    ]
    assert len(words) > 300
    assert not interp.find_mentions(". ".join(words))


def run_recheck(
    model, image, compute_logits, compute_answer_logits, max_new_tokens, is_object_word
):
    """Run Recheck on one sequence, without the engine or a KV cache."""
    sequence = SequenceState(
        prompt=model.prepare(image), condition=model.condition(None), identity=""
    )
    stopping = StoppingCriteria(model.vocabulary.eos_token_ids, max_new_tokens)

    def answer_questions(_, questions):
        return torch.stack([compute_answer_logits(question) for question in questions])

    while not sequence.done:
        logits = compute_logits(sequence.tokens)[None]
        step = DecodingStep(
            logits,
            stopping,
            model.vocabulary,
            None,
            None,
            {},
            None,
            answer_questions,
            is_object_word,
        )
        interp.Recheck().advance(step, [sequence])
    return sequence.tokens


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["A hat. A box and a pen.", "A hat. A box and a lamp."], "A hat. A box and a lamp."),
        (["A hat. There is no pen.", "A hat. A lamp."], "A hat. A lamp."),
        (["There is no pen."], "There is no pen."),
        (["A hat. The pen."], "A hat."),
        (["A pen."], "A pen."),
        (["A pen. A pen.", "A hat. A pen.", "A hat. A box."], "A hat. A box."),
    ],
    ids=["replace", "negation", "negative answer", "early stop", "first sentence", "no repeat"],
)
def test_a_rejected_object_is_rolled_back(smolvlm, images, texts, expected):
    eos_token_id, (yes_ids, no_ids) = (
        min(smolvlm.vocabulary.eos_token_ids),
        smolvlm.vocabulary.yes_and_no_ids,
    )
    scripts = [[*smolvlm.tokenizer.encode(text), eos_token_id] for text in texts]

    def compute_logits(tokens):
        logits = torch.full([smolvlm.cfg.d_vocab], -torch.inf)
        for rank, ids in reversed(list(enumerate(scripts))):
            if ids[: len(tokens)] == tokens:
                logits[ids[len(tokens)]] = -rank
        return logits

    def compute_answer_logits(question):
        logits = torch.zeros(smolvlm.cfg.d_vocab)
        logits[no_ids if " pen " in question else yes_ids] = 9
        return logits

    tokens = run_recheck(
        smolvlm, images[0], compute_logits, compute_answer_logits, 30, lambda word: True
    )
    assert (smolvlm.vocabulary.text(tokens[:-1]), tokens[-1]) == (expected, eos_token_id)


def test_a_text_that_cannot_be_repaired_ends_even_if_the_eos_token_is_a_rejected_noun(
    smolvlm, images, monkeypatch
):
    vocabulary = smolvlm.vocabulary
    monkeypatch.setattr(vocabulary, "eos_token_ids", frozenset([vocabulary.get_token_id(" pen")]))
    script, questions = smolvlm.tokenizer.encode("It is. A box."), []

    def compute_logits(tokens):
        logits = torch.full([smolvlm.cfg.d_vocab], -torch.inf)
        logits[script[len(tokens) % len(script)]] = 0
        return logits

    def compute_answer_logits(question):
        questions.append(question)
        return torch.zeros(smolvlm.cfg.d_vocab).index_fill(
            0, torch.tensor(vocabulary.yes_and_no_ids[1]), 9
        )

    tokens = run_recheck(
        smolvlm, images[0], compute_logits, compute_answer_logits, 30, lambda word: True
    )
    assert vocabulary.text(tokens) == "It is. pen"
    assert not any(" pen " in question for question in questions)


WORDS = [" hat", " box", " pen", " ship", " tree", " door", " wall", " gun", " key", " rock"]


@dataclass(frozen=True, eq=False)
class ForceSentences(interp.LogitEdit):
    """Forces a random model to repeat the pattern "a NOUN."."""

    def apply(self, logits, histories, vocabulary):
        logits = logits.clone()
        for row_logits, history in zip(logits, histories, strict=True):
            for word in ([" a"], WORDS, ["."])[len(history) % 3]:
                row_logits[vocabulary.get_token_id(word)] += 99
        return logits


def generate_reference(model, image, ssl, max_new_tokens):
    """Run Recheck under `ForceSentences` and `ssl`, with a transformers pass for every query."""
    edits = [
        SiteEdit("resid_post", [edit.layer], edit.apply, select_roles(role))
        for edit, role in zip(ssl.get_edits() if ssl else (), ("image", "generated"), strict=False)
    ]

    @cache
    def compute_logits(prompt, tokens=()):
        logits = run_oracle(model, image, prompt, tokens, edits).logits[-1:]
        return ForceSentences().apply(logits, [tokens], model.vocabulary)[0]

    return run_recheck(
        model,
        image,
        lambda tokens: compute_logits(interp.CAPTION_PROMPT, tuple(tokens)),
        compute_logits,
        max_new_tokens,
        object_words.build_object_word_filter(model.backbone),
    )


@pytest.mark.slow
def test_every_family_matches_the_reference_loop(family, images, monkeypatch):
    monkeypatch.setattr(recheck, "THRESHOLD_WARMUP_OFFSET", 0)
    monkeypatch.setattr(object_words, "OBJECT_TOKEN_COUNT", 30_000)
    small_images = [load_image(image).resize((160, 120)) for image in images[:2]]
    edits = [[ForceSentences()], [ForceSentences(), build_ssl()]]
    generate = partial(family.generate, small_images, interventions=edits, max_new_tokens=9)
    actual = get_token_ids(generate(decoding=interp.Recheck()))
    assert actual == [
        generate_reference(family, image, ssl, 9)
        for image, ssl in zip(small_images, [None, build_ssl()], strict=True)
    ]
    assert actual != get_token_ids(generate())


def generate_with_recheck(model, images, **options):
    with mock.patch.object(object_words, "OBJECT_TOKEN_COUNT", 30_000):
        outputs = model.generate(
            images[:3],
            interventions=[ForceSentences(), build_ssl()],
            decoding=interp.Recheck(4.0),
            max_new_tokens=40,
            **options,
        )
    return get_token_ids(outputs)


@pytest.fixture(scope="module")
def expected_ids(smolvlm, images):
    return generate_with_recheck(smolvlm, images)


@pytest.mark.slow
def test_output_is_independent_of_the_batch_size(smolvlm, images, expected_ids):
    assert generate_with_recheck(smolvlm, images, batch_size=2) == expected_ids


@pytest.mark.slow
def test_output_is_independent_of_the_kv_cache_size(smolvlm, images, expected_ids):
    kv_bytes = get_kv_bytes(smolvlm, 4 * 6)
    assert generate_with_recheck(smolvlm, images, kv_bytes=kv_bytes) == expected_ids


@pytest.mark.slow
def test_output_is_unchanged_by_an_identity_hook(smolvlm, images, expected_ids):
    with smolvlm.hooks([("blocks.1.hook_mlp_out", lambda x, hook: x + 0)]):
        assert generate_with_recheck(smolvlm, images) == expected_ids


@pytest.mark.slow
def test_output_is_independent_of_the_verification_delay(
    smolvlm, images, expected_ids, monkeypatch
):
    monkeypatch.setattr(recheck, "MAX_VERIFICATION_DELAY", 15)
    assert generate_with_recheck(smolvlm, images) == expected_ids


def test_the_object_word_filter_classifies_words_with_real_weights(pretrained_model):
    is_object_word = object_words.build_object_word_filter(pretrained_model.backbone)
    assert all(map(is_object_word, ["basket", "horse", "bottles", "umbrella"]))
    assert not any(map(is_object_word, ["ventilation", "slender", "remains", "economy"]))
