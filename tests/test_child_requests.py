"""`DecodingStep.query_model` computes the positions that questions share once."""

from copy import deepcopy
from dataclasses import dataclass, field

import pytest
import torch
from conftest import build_family_parameters
from tiny_models import N_LAYERS, build_ssl, get_kv_bytes

import interp
from interp.core.tokens import get_common_prefix_length
from interp.engine.block_manager import BlockManager
from interp.engine.engine import Engine
from interp.forward.decoder import Decoder
from interp.forward.fused_block import _FusedBlock

PARENT_PROMPT = "Describe this image in a few words."
TEMPLATE = "Answer yes or no. Is there a {}?"
QUESTIONS = [TEMPLATE.format(word) for word in ("cat", "garden shed", "dog", "lamp")]


@dataclass(frozen=True, eq=False)
class AskQuestions(interp.Greedy):
    """Asks each sequence the questions of `calls[i]` at step i, and stores the logits."""

    calls: tuple
    answers: list = field(default_factory=list)
    queries_model = True

    def select_tokens(self, step, sequences):
        if pairs := [
            (sequence, question)
            for sequence in sequences
            for questions in self.calls[len(sequence.tokens) :][:1]
            for question in questions
        ]:
            logits = step.query_model(*zip(*pairs, strict=True))
            self.answers.extend(zip(pairs, logits, strict=True))
        return torch.full([len(sequences)], 100)


def ask_questions(model, images, calls, interventions=(), **options):
    decoding = AskQuestions(calls)
    options = {"max_new_tokens": len(calls), **options}
    model.generate(images, PARENT_PROMPT, interventions, decoding=decoding, **options)
    return {(x.request_index, question): logits for (x, question), logits in decoding.answers}


def assert_equal_to_forward_passes(model, images, answers, interventions=()):
    for (index, question), logits in answers.items():
        with torch.no_grad():
            expected = model(images[index], question, interventions=interventions, logits_to_keep=1)
        torch.testing.assert_close(logits, expected[0, -1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("calls", [(QUESTIONS,), (QUESTIONS[:1], QUESTIONS[1:3], QUESTIONS[3:])])
def test_the_common_tokens_of_questions_are_computed_once(smolvlm, images, calls, monkeypatch):
    lengths, embed = [], Decoder.embed
    monkeypatch.setattr(
        Decoder,
        "embed",
        lambda self, spans: lengths.extend(x.length for x in spans) or embed(self, spans),
    )
    answers = ask_questions(smolvlm, images[:1], calls, build_ssl())
    parent, *prompts = (
        smolvlm.prepare(images[0], text).token_ids for text in [PARENT_PROMPT, *QUESTIONS]
    )
    starts = [get_common_prefix_length([parent, *prompts])] + [
        get_common_prefix_length(prompts)
    ] * 3
    assert starts[1] > starts[0] + 5
    assert lengths[1:] == [len(x) - start for x, start in zip(prompts, starts, strict=True)]
    assert_equal_to_forward_passes(smolvlm, images, answers, build_ssl())


@pytest.mark.parametrize("name", build_family_parameters(["smolvlm", "instructblip", "gemma3"]))
def test_questions_of_several_templates_equal_forward_passes(get_tiny_model, name, images):
    model = get_tiny_model(name)
    calls = [*QUESTIONS[:2], "Do you see any cat?", "Do you see any dog?"], QUESTIONS[2:3]
    answers = ask_questions(model, images[:2], calls)
    assert len(answers) == 10
    assert_equal_to_forward_passes(model, images, answers)


def test_an_edit_at_a_position_from_the_end_is_not_shared(smolvlm, images):
    edit = interp.Scale(-1, layer=0, tokens=interp.TokenSelector(roles="prompt", positions=[-9]))
    answers = ask_questions(smolvlm, images[:1], (QUESTIONS,), edit)
    assert_equal_to_forward_passes(smolvlm, images, answers, edit)


@pytest.mark.parametrize("blocks_per_layer", [3, 4, 6])
def test_cached_questions_are_evicted_when_blocks_run_out(smolvlm, images, blocks_per_layer):
    kv_bytes = get_kv_bytes(smolvlm, N_LAYERS * blocks_per_layer)
    answers = ask_questions(smolvlm, images[:2], (QUESTIONS[:2], QUESTIONS[2:]), kv_bytes=kv_bytes)
    assert len(answers) == 8
    assert_equal_to_forward_passes(smolvlm, images, answers)


def test_every_kv_block_is_free_after_the_run(smolvlm, images, monkeypatch):
    managers: list[BlockManager] = []
    monkeypatch.setattr(Engine, "close", lambda self: managers.append(self._runner.block_manager))
    ask_questions(smolvlm, images[:2], (QUESTIONS,))
    assert managers[0].free_count == managers[0].block_count


@pytest.mark.slow
def test_sharing_changes_no_bit_in_bfloat16(smolvlm, images):
    model = interp.HookedVLM(deepcopy(smolvlm.hf_model).bfloat16(), smolvlm.processor)
    answers = ask_questions(model, images[:1], (QUESTIONS,))
    [expected] = ask_questions(model, images[:1], (QUESTIONS[-1:],)).values()
    assert torch.equal(answers[0, QUESTIONS[-1]], expected)


def test_the_last_mlp_and_the_lm_head_compute_one_row_per_question(smolvlm, images, monkeypatch):
    row_counts, add_outputs, apply_lm_head = (
        [],
        _FusedBlock._add_sublayer_outputs,
        Decoder.apply_lm_head,
    )

    def count_block_rows(self, hidden, *arguments):
        row_counts.extend([len(hidden)] * (self._layer == N_LAYERS - 1))
        return add_outputs(self, hidden, *arguments)

    monkeypatch.setattr(_FusedBlock, "_add_sublayer_outputs", count_block_rows)
    monkeypatch.setattr(
        Decoder,
        "apply_lm_head",
        lambda self, x: row_counts.append(len(x)) or apply_lm_head(self, x),
    )
    ask_questions(smolvlm, images[:1], (QUESTIONS[:3],))
    assert row_counts == [1, 1, 1, 1, 2, 2]
