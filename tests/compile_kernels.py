"""Compile the Triton kernels with the arguments that their launchers pass, which needs no GPU.

It fails if a kernel needs more shared memory than the compute capability has. By default it covers
LLaVA-1.5-7B's shape in bfloat16 and two tile configs. `--all` adds every tile config, float32 and
other head shapes.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from interp.attention import triton_paged
from interp.attention.metadata import KV_BLOCK_SIZE, AttentionMetadata, ScoreEdits
from interp.core.attention_rule import CAUSAL, AttentionRule
from interp.operators import triton_operators
from interp.utils import kernel_checks

SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448}
"""The most shared memory of one thread block, by compute capability."""
create_tensor = partial(torch.empty, device="meta", dtype=torch.bfloat16)


def create_linear(d_out, d_in, has_bias=False):
    bias = create_tensor(d_out) if has_bias else None
    return SimpleNamespace(weight=create_tensor(d_out, d_in), bias=bias)


def launch_operators(is_exhaustive):
    operators = triton_operators.TritonOperators(torch.bfloat16)
    narrow, wide = create_linear(4096, 4096), create_linear(11008, 4096)
    for row_count in (16, 64, 256, 512, 1024) if is_exhaustive else (16, 1024):
        inputs = create_tensor(row_count, 4096)
        operators.build_product(narrow)(inputs, inputs)
        operators.build_gated_product(wide, wide)(inputs)
        if is_exhaustive:
            operators.build_lm_head(wide)(inputs)
    if is_exhaustive:  # Triton specializes a width of 1, and sizes that 16 does not divide.
        operators.build_product(create_linear(1, 4096))(create_tensor(16, 4096))
        operators.build_product(*[create_linear(72, 1000, True)] * 3)(create_tensor(16, 1000))
    operators.normalize(inputs, SimpleNamespace(weight=create_tensor(4096), variance_epsilon=1e-5))
    operators.build_rotary(*create_tensor(2, 16, 128))(create_tensor(16, 96, 128)[:, :64])


def launch_attention(dtype, head_count, kv_head_count, d_head, has_options):
    """`has_options` adds a window, a soft cap, and score edits with a mean gain."""
    kv_cache = triton_paged.TritonKVCache(8, kv_head_count, d_head, dtype, torch.device("meta"))
    indices, tables = create_tensor(2, dtype=torch.long), create_tensor(2, 1, 4, dtype=torch.int32)
    kv_cache.copy_blocks(indices.int(), indices.int())
    key_count, head_counts = 4 * KV_BLOCK_SIZE, (head_count, kv_head_count, kv_head_count)
    heads = create_tensor(2, sum(head_counts), d_head, dtype=dtype).split(head_counts, dim=1)
    options = None, CAUSAL
    if has_options:
        rules = create_tensor(2, head_count, 2, 4, dtype=torch.float32)
        edits = ScoreEdits(rules, create_tensor(2, key_count, dtype=torch.int32))
        options = edits, AttentionRule(window=KV_BLOCK_SIZE, softcap=50.0)
    for is_generated in (True, False):
        metadata = AttentionMetadata(
            indices, indices, tables, [1, 1], [key_count] * 2, is_generated
        )
        kv_cache.build_attention(0, *heads, 0.1, metadata, *options).compute_output()


def launch_kernels(is_exhaustive):
    launch_operators(is_exhaustive)
    for has_options in (False, True):
        launch_attention(torch.bfloat16, 32, 32, 128, has_options)
    if is_exhaustive:
        launch_attention(torch.bfloat16, 28, 4, 128, has_options=False)
        launch_attention(torch.bfloat16, 8, 4, 256, has_options=True)
        launch_attention(torch.float32, 15, 5, 64, has_options=False)
        launch_attention(torch.float32, 32, 32, 128, has_options=False)


def compile_kernels(capability, is_exhaustive):
    """Return the distinct kernels that `launch_kernels` would run on such a GPU."""
    kernels, run = {}, JITFunction.run

    def compile_kernel(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    with ExitStack() as stack:
        for target, name, replacement in (
            (JITFunction, "run", compile_kernel),
            (kernel_checks, "needs_verification", lambda *_: False),
            (triton_operators, "needs_verification", lambda *_: False),
            (triton_operators, "get_shared_memory_size", lambda _: SHARED_BYTES[capability]),
        ):
            stack.enter_context(mock.patch.object(target, name, replacement))
        launch_kernels(is_exhaustive)
    return list(kernels.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", nargs="?", type=int, default=90, choices=SHARED_BYTES)
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    sizes = []
    for compiled in compile_kernels(arguments.capability, arguments.all):
        sizes.append(compiled.metadata.shared)
        print(compiled.name, sizes[-1], "bytes of shared memory")
    assert max(sizes) <= SHARED_BYTES[arguments.capability], "A kernel exceeds the shared memory."
