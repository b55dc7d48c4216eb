"""Windows, bidirectional ranges and soft caps in every attention backend."""

import pytest
import torch
from torch.testing import assert_close

from interp.attention import triton_paged
from interp.attention.cpu_paged import CPUKVCache
from interp.attention.metadata import KV_BLOCK_SIZE, AttentionMetadata
from interp.attention.paged import KVCache
from interp.attention.reference import LayerAttention
from interp.core.attention_rule import AttentionRule, KeyRange

LENGTH, SCALE, RANGE = 200, 0.3, range(20, 90)
RULES = {
    "window": AttentionRule(window=40),
    "chunks": AttentionRule(window=48, is_chunked=True),
    "range": AttentionRule(is_bidirectional=True),
    "range_or_window": AttentionRule(window=40, is_bidirectional=True),
    "range_in_window": AttentionRule(window=40, is_bidirectional=True, window_limits_ranges=True),
    "softcap": AttentionRule(softcap=0.5),
}


def is_visible(rule, query, key):
    is_in_range = rule.is_bidirectional and query in RANGE and key in RANGE
    window = rule.window or LENGTH
    is_near = query // window == key // window if rule.is_chunked else query - key < window
    if rule.window_limits_ranges:
        return (key <= query or is_in_range) and is_near
    return (key <= query and is_near) or is_in_range


def build_case(rule, device="cpu"):
    """Return one sequence's queries, keys and values, and the expected output."""
    heads = torch.randn(LENGTH, 4, 16, generator=torch.Generator().manual_seed(0)).to(device)
    queries, keys, values = heads.split([2, 1, 1], dim=1)
    scores = queries.transpose(0, 1) @ keys[:, 0].T * SCALE
    if rule.softcap:
        scores = rule.softcap * torch.tanh(scores / rule.softcap)
    mask = [[is_visible(rule, query, key) for key in range(LENGTH)] for query in range(LENGTH)]
    pattern = scores.masked_fill(~torch.tensor(mask, device=device), -torch.inf).softmax(-1)
    return (queries, keys, values), (pattern @ values[:, 0]).transpose(0, 1)


def build_metadata(spans, device="cpu", is_cached=True, is_generated=False):
    """Every span belongs to the one sequence."""
    positions = torch.tensor([position for span in spans for position in span], device=device)
    lengths = [len(span) for span in spans]
    span_indices = torch.arange(len(spans)).repeat_interleave(torch.tensor(lengths)).to(device)
    tables = torch.tensor([[[3, 1, 4, 2]]] * len(spans), dtype=torch.int32, device=device)
    is_in_range = (positions >= RANGE[0]) & (positions <= RANGE[-1])
    bidirectional = KeyRange(*(torch.where(is_in_range, RANGE[x], positions) for x in (0, -1)))
    return AttentionMetadata(
        *(positions, span_indices, tables if is_cached else None, lengths),
        *([span.stop for span in spans], is_generated, None if is_generated else bidirectional),
    )


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_attention_without_a_cache_follows_the_rule(rule):
    heads, expected = build_case(rule)
    metadata = build_metadata([range(LENGTH)], is_cached=False)
    assert_close(LayerAttention(*heads, SCALE, metadata, None, rule).compute_output(), expected)


@pytest.mark.parametrize("cache_class", [KVCache, CPUKVCache, triton_paged.TritonKVCache])
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_prefill_and_decode_follow_the_rule(rule, cache_class, monkeypatch):
    monkeypatch.setattr(triton_paged, "SPLIT_COUNT", 2)
    is_on_gpu = torch.cuda.is_available() and cache_class is not CPUKVCache
    device = torch.device("cuda" if is_on_gpu else "cpu")
    heads, expected = build_case(rule, device)
    kv_cache = cache_class(5, 1, 16, torch.float32, device)
    kv_cache.write(0, *heads[1:], build_metadata([range(LENGTH)], device))
    kv_cache.keys[2, :, LENGTH % KV_BLOCK_SIZE :] = 0
    kv_cache.values[2, :, LENGTH % KV_BLOCK_SIZE :] = 0
    decode_spans = [range(position, position + 1) for position in (102, 103, 167, 199)]
    for spans in ([range(10, 100)], decode_spans, decode_spans[-1:]):
        metadata = build_metadata(spans, device, is_generated=len(spans[0]) == 1)
        inputs = (tensor[metadata.positions] for tensor in heads)
        attention = kv_cache.build_attention(0, *inputs, SCALE, metadata, None, rule)
        assert_close(attention.compute_output(), expected[metadata.positions])
