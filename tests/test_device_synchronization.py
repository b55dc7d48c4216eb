"""Logit edits and token selection read no value from the device, and batch their launches.

They run on meta tensors, which raise where a GPU would synchronize with the host.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import interp
from interp.decoding.base import DecodingStep, SequenceState, StoppingCriteria

DECODINGS = [
    interp.Greedy(),
    interp.Sample(top_p=0.9),
    interp.VCD(base=interp.Sample()),
    interp.CODE(),
    interp.DoLa(),
    interp.DeCo(),
    interp.FirstLogitBoosting(),
]
LOGIT_EDITS = [[], [interp.SkipNewline()], [interp.ParagraphBreak(1)]]


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def count_operators(model, decoding, repeat_count):
    """Select tokens for `repeat_count` requests under each of `LOGIT_EDITS`."""
    sequences = [
        SequenceState(prompt=None, condition=model.condition(edits), identity="", tokens=[5, 30])
        for edits in LOGIT_EDITS * repeat_count
        for _ in range(decoding.sequences_per_request)
    ]
    hidden = torch.empty(len(sequences), model.cfg.d_model, device="meta")
    unembedding = hidden.new_empty(model.cfg.d_model, model.cfg.d_vocab)
    step = DecodingStep(
        logits=hidden @ unembedding,
        stopping=StoppingCriteria(frozenset(), 8),
        vocabulary=model.vocabulary,
        final_norm=torch.clone,
        lm_head=lambda states: states @ unembedding,
        hidden_states={0: hidden, 1: hidden},
        attention=None,
        query_model=None,
        prepared=None,
    )
    decoding.select_tokens(step, sequences)  # A first step may initialize each `state`.
    with OperatorCounter() as counter:
        token_ids = decoding.select_tokens(step, sequences)
    assert token_ids.is_meta and token_ids.shape == (len(sequences),)
    return counter.count


@pytest.mark.parametrize("decoding", DECODINGS, ids=lambda x: type(x).__name__)
def test_selection_reads_no_value_and_launches_no_operator_per_sequence(smolvlm, decoding):
    assert count_operators(smolvlm, decoding, 1) == count_operators(smolvlm, decoding, 8)
