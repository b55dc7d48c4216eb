"""`AttentionEdit.mean_gain` in the Triton kernels. Without a GPU, they run in the interpreter."""

from functools import partial

import pytest
import torch

from interp.attention.metadata import KV_BLOCK_SIZE, AttentionMetadata, ScoreEdits
from interp.attention.paged import KVCache
from interp.core.attention_rule import AttentionRule

triton_paged = pytest.importorskip("interp.attention.triton_paged")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("length", "rule"), [(1, AttentionRule()), (3, AttentionRule(window=70, softcap=2.0))]
)
def test_the_kernels_equal_the_reference(length, rule, monkeypatch):
    monkeypatch.setattr(triton_paged, "SPLIT_COUNT", 2)
    torch.manual_seed(0)
    randn, tensor = (partial(x, device=DEVICE) for x in (torch.randn, torch.tensor))
    starts, head_count, kv_head_count, d_head = [5, 100, 150], 6, 2, 12
    metadata = AttentionMetadata(
        tensor([start + offset for start in starts for offset in range(length)]),
        tensor([span for span in range(3) for _ in range(length)]),
        tensor([[[1, 0, 0]], [[2, 3, 0]], [[2, 4, 5]]]).int(),
        [length] * 3,
        [start + length for start in starts],
        is_generated=length == 1,
    )
    rules = randn(3 * length, head_count, 2, 4)
    rules[..., 2] = tensor([0, 1])
    rules[0, ..., 3] = rules[-1, 1:, :, :2] = 0  # No mean gain; and only a mean gain.
    flags = torch.randint(4, (3, 3 * KV_BLOCK_SIZE), device=DEVICE).int()
    flags[1, :KV_BLOCK_SIZE] = 0
    heads = randn(3 * length, head_count + 2 * kv_head_count, d_head).split([6, 2, 2], dim=1)
    contents, outputs = randn(2, 6, kv_head_count, KV_BLOCK_SIZE, d_head), []
    for cache_class in (KVCache, triton_paged.TritonKVCache):
        kv_cache = cache_class(6, kv_head_count, d_head, torch.float32, DEVICE)
        kv_cache.keys[:], kv_cache.values[:] = contents
        edits = ScoreEdits(rules, flags)
        outputs.append(
            kv_cache.build_attention(0, *heads, 0.3, metadata, edits, rule).compute_output()
        )
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
