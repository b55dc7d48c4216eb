"""The GPU's code paths without a GPU: the kernels in Triton's interpreter, the padded decode step
that a CUDA graph captures, and the overlapped scheduling. With a GPU, the kernels run on it."""

import os
import subprocess
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
from reference import get_token_ids
from tiny_models import (
    build_direction,
    build_random_sae,
    build_ssl,
    build_tiny_smolvlm,
    get_kv_bytes,
)
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import interp
from interp.attention.cpu_paged import CPUKVCache
from interp.attention.metadata import KV_BLOCK_SIZE, AttentionMetadata, ScoreEdits
from interp.attention.paged import KVCache
from interp.engine import engine
from interp.engine.cuda_graphs import CUDAGraphRunner
from interp.engine.model_runner import ModelRunner
from interp.operators.base import Operators
from interp.utils import kernel_checks
from interp.utils.devices import has_triton

triton_paged = pytest.importorskip("interp.attention.triton_paged")
triton_operators = pytest.importorskip("interp.operators.triton_operators")
pytestmark = pytest.mark.slow
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CONDITIONS = [
    [],
    [build_ssl(), interp.Steer(build_direction(0), 1, 0.5)],
    [interp.Scale(0, hook="z", layer=2, units=[1]), interp.SkipNewline()],
    [interp.Knockout(heads=0), interp.AttentionEdit(keys="generated", layer=1, gain=0.5)],
    [
        interp.Clamp(build_random_sae(), [3, 5], 2.0),
        interp.Scale(0.5, hook="logits", units=[13, 198]),
    ],
    [interp.Gated(build_ssl(), probe=build_direction(1)), interp.ParagraphBreak(1)],
    [interp.Scale(3, layer=0, tokens=interp.TokenSelector(positions=range(74, 90, 2)))],
]


def generate_all(model, images, **options):
    batch_images = [images[index % 2] for index in range(len(CONDITIONS))]
    return model.generate(batch_images, "Hi", CONDITIONS, **{"max_new_tokens": 20, **options})


@pytest.fixture
def overlapped(monkeypatch):
    monkeypatch.setattr(engine, "CPU_DEFAULTS", engine.GPU_DEFAULTS)


@pytest.mark.parametrize("small_group_size", [1, 32])
def test_padded_steps_equal_eager_steps(smolvlm, images, small_group_size, monkeypatch):
    sizes, run = [], CUDAGraphRunner.run
    monkeypatch.setattr("interp.engine.cuda_graphs.SMALL_GROUP_SIZE", small_group_size)
    monkeypatch.setattr(CUDAGraphRunner, "run", lambda *x: sizes.append(len(x[2])) or run(*x))
    actual, expected = (generate_all(smolvlm, images, record=3, compile=x) for x in (True, False))
    assert max(sizes) == len(CONDITIONS)
    assert get_token_ids(actual) == get_token_ids(expected)
    assert_close(
        [x.activations for x in actual], [x.activations for x in expected], atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("decoding", [interp.OPERA(2, 2), interp.DoLa((0, 2))], ids=str)
def test_padded_steps_give_the_outputs_that_a_decoding_method_requires(smolvlm, images, decoding):
    generate = partial(generate_all, smolvlm, images, decoding=decoding, max_new_tokens=6)
    assert get_token_ids(generate(compile=True)) == get_token_ids(generate(compile=False))


def test_a_padded_step_reads_no_value_on_the_host_and_creates_no_tensor_from_one(
    smolvlm, images, monkeypatch
):
    """Either would synchronize with a GPU, which a CUDA graph cannot capture."""
    names, decode = set(), ModelRunner._decode

    class RecordOperators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    def record_decode(*args):
        with RecordOperators():
            return decode(*args)

    # A GPU has other backends for attention and products, so the CPU's are left out.
    monkeypatch.setattr(
        "interp.forward.decoder.build_operators", lambda _, dtype, __: Operators(dtype)
    )
    monkeypatch.setattr(CPUKVCache, "compute_output", lambda self, attention: attention.queries)
    monkeypatch.setattr(ModelRunner, "_decode", record_decode)
    generate_all(smolvlm, images, max_new_tokens=3, compile=True)
    assert "index_copy" in names
    assert names.isdisjoint(
        {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "equal"}
    )


def test_a_run_with_a_python_hook_stays_eager(smolvlm, images):
    hook = interp.Hook("blocks.1.hook_mlp_out", lambda x, hook: -x)
    with pytest.warns(UserWarning, match="runs eagerly"):
        actual = smolvlm.generate(images[0], "Hi", hook, max_new_tokens=6, compile=True)
    assert get_token_ids(actual) == get_token_ids(
        smolvlm.generate(images[0], "Hi", hook, max_new_tokens=6)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"compile": True, "first_logits": [5, 6]},
        {"decoding": interp.Sample(), "batch_size": 3},
        {"decoding": interp.VCD(), "max_new_tokens": 8},
        {"max_new_tokens": 1},
        {"max_new_tokens": 125, "decoding": interp.Sample(), "kv_bytes": 28},
    ],
    ids=["padded", "sampled", "contrastive", "one token", "preempted"],
)
def test_overlapped_steps_equal_sequential_steps(images, options, monkeypatch, request):
    model = interp.HookedVLM(*build_tiny_smolvlm())
    if "kv_bytes" in options:
        options = {**options, "kv_bytes": get_kv_bytes(model, options["kv_bytes"])}
        monkeypatch.setattr(model.vocabulary, "eos_token_ids", frozenset(range(2000, 30000, 170)))
    else:  # Sequences then end at different steps.
        model.hf_model.lm_head.weight.data[:, 0] = 0
    expected = generate_all(model, images, **options)
    request.getfixturevalue("overlapped")
    actual = generate_all(model, images, **options)
    assert get_token_ids(actual) == get_token_ids(expected)
    assert_close(
        [x.first_logits for x in actual], [x.first_logits for x in expected], atol=1e-3, rtol=1e-3
    )


def test_the_next_step_is_launched_before_a_token_is_read(smolvlm, images, overlapped, monkeypatch):
    monkeypatch.setattr(smolvlm.vocabulary, "eos_token_ids", frozenset())
    known_counts, run_decode = [], ModelRunner.run_decode
    monkeypatch.setattr(
        ModelRunner,
        "run_decode",
        lambda *x: known_counts.append(len(x[1][0].tokens)) or run_decode(*x),
    )
    assert len(smolvlm.generate(images[0], max_new_tokens=4)[0].token_ids) == 4
    assert known_counts == [0, 1, 2]


@pytest.mark.parametrize(
    ("head_count", "kv_head_count", "d_head", "length"),
    [(2, 2, 16, 1), (6, 2, 8, 1), (4, 1, 24, 5)],
)
def test_the_attention_kernels_equal_the_reference(
    head_count, kv_head_count, d_head, length, monkeypatch
):
    monkeypatch.setattr(triton_paged, "SPLIT_COUNT", 2)
    monkeypatch.setattr(triton_paged, "MIN_PROGRAM_COUNT", 4)
    torch.manual_seed(0)
    span_count, randn = 19, partial(torch.randn, device=DEVICE)
    token_count = span_count * length
    tables = torch.tensor([[[1 + x // 7, 4 + x % 3, 8 + x, 0]] for x in range(span_count)]).int()
    starts = torch.randint(3 * KV_BLOCK_SIZE - length, (span_count, 1))
    starts[:3, 0] = torch.tensor([1, KV_BLOCK_SIZE - 1, KV_BLOCK_SIZE])
    positions = (starts + torch.arange(length)).flatten().to(DEVICE)
    span_indices = torch.arange(span_count, device=DEVICE).repeat_interleave(length)
    layout = (
        span_indices,
        tables.to(DEVICE),
        [length] * span_count,
        (starts[:, 0] + length).tolist(),
    )
    metadata = AttentionMetadata(positions, *layout, is_generated=length == 1)
    rules = randn(token_count, head_count, 2, 3)
    rules[..., 2], rules[::3, 0, 0, 0] = torch.tensor([0, 2]), -torch.inf
    flags = torch.randint(8, (span_count, 4 * KV_BLOCK_SIZE), device=DEVICE).int()
    qkv = randn(token_count, head_count + 2 * kv_head_count, d_head)
    queries, keys, values = qkv.split([head_count, kv_head_count, kv_head_count], dim=1)
    contents, results = randn(2, 30, kv_head_count, KV_BLOCK_SIZE, d_head), []
    for cache_class in (KVCache, triton_paged.TritonKVCache):
        kv_cache = cache_class(30, kv_head_count, d_head, torch.float32, DEVICE)
        kv_cache.keys[:], kv_cache.values[:] = contents
        # Writes go to each span's unshared block.
        write_positions = positions % KV_BLOCK_SIZE + 2 * KV_BLOCK_SIZE
        kv_cache.write(0, keys, values, AttentionMetadata(write_positions, *layout, False))
        kv_cache.copy_blocks(positions.new_tensor([8, 9]), positions.new_tensor([4, 29]))
        monkeypatch.setattr(kv_cache, "write", lambda *args: None)
        outputs = [
            kv_cache.build_attention(
                0, queries, keys, values, 0.3, metadata, edits
            ).compute_output()
            for edits in (None, ScoreEdits(rules, flags))
        ]
        results.append((kv_cache.keys, kv_cache.values, *outputs))
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("row_count", "d_in"), [(1, 256), (20, 40), (70, 128), (1100, 64)])
@torch.no_grad()
def test_the_operator_kernels_equal_torch(row_count, d_in):
    torch.manual_seed(0)
    options = {"device": DEVICE, "dtype": torch.float16}
    layers = [nn.Linear(d_in, width, **options) for width in (48, 8, 8)]
    gate, up = (nn.Linear(d_in, 72, bias=False, **options) for _ in range(2))
    norm = nn.RMSNorm(d_in, **options)
    norm.weight.normal_()
    norm.variance_epsilon = 0.3
    inputs, residual = (torch.randn(row_count, width, **options) for width in (d_in, 64))
    cos, sin = torch.randn(2, min(row_count, 5), 8, **options)
    results = [
        (
            operators.build_product(*layers)(inputs, residual),
            operators.build_gated_product(gate, up)(inputs),
            operators.build_lm_head(gate)(inputs),
            operators.multiply(inputs, gate.weight, layers[0].bias.repeat(2)[:72]),
            operators.normalize(inputs[:5], norm),
            operators.build_rotary(cos, sin)(residual[:5].view(-1, 8, 8)[:, :6]),
        )
        for operators in (triton_operators.TritonOperators(torch.float16), Operators(torch.float16))
    ]
    assert_close(*results, atol=4e-3, rtol=4e-3)


def test_generation_on_the_kernels_equals_generation_on_torch(overlapped, monkeypatch):
    hf_model, processor = build_tiny_smolvlm()
    model = interp.HookedVLM(hf_model.half(), processor)
    edits = [
        [],
        [interp.Knockout("generated", "prompt", layer=1), interp.Scale(2, hook="k", layer=2)],
    ]
    generate = partial(model.generate, [None] * 2, "Hi", edits, max_new_tokens=2, record=3)
    expected = generate()
    if DEVICE.type == "cuda":
        hf_model.cuda()
    else:  # The vocabulary would take the interpreter minutes.
        operators = triton_operators.TritonOperators(torch.float16)
        monkeypatch.setattr(operators, "build_lm_head", Operators(torch.float32).build_lm_head)
        monkeypatch.setattr(triton_paged, "SPLIT_COUNT", 2)
        monkeypatch.setattr("interp.forward.decoder.build_operators", lambda *args: operators)
        monkeypatch.setattr(
            "interp.engine.model_runner.get_kv_cache_class", lambda _: triton_paged.TritonKVCache
        )
    actual = generate(compile=True)
    assert get_token_ids(actual) == get_token_ids(expected)
    for first, second in zip(actual, expected, strict=True):
        states = first.activations[3].float(), second.activations[3].float()
        assert torch.dist(*states) < 0.02 * states[1].norm()


def test_a_kernel_that_differs_from_torch_raises_on_first_use():
    expected = torch.ones(4)
    with pytest.raises(RuntimeError, match=r"relative error of 0\.5"):
        kernel_checks.verify_once("faulty", expected * 1.5, lambda: expected)
    kernel_checks.verify_once("correct", expected, lambda: expected)
    kernel_checks.verify_once("correct", expected, lambda: pytest.fail("it was checked again"))


def test_the_kernels_compile_for_a_gpu():
    """The interpreter accepts code that the compiler does not, and excludes it from a process."""
    script, environment = Path(__file__).with_name("compile_kernels.py"), dict(os.environ)
    environment.pop("TRITON_INTERPRET", None)
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_padded_encoder_batches_equal_single_images(family, images, monkeypatch):
    model = interp.HookedVLM(deepcopy(family.hf_model).half(), family.processor)
    hook = interp.Hook("projector.hook_out", lambda x, hook: x - x.mean())
    edits = [[], [interp.Scale(2, hook="projector.out")], [hook], []]
    batch_images = [images[0], images[0], images[1], images[1]]
    generate = partial(model.generate, batch_images, "Hi", edits, max_new_tokens=1, record=0)
    expected = generate()
    monkeypatch.setattr(engine, "CPU_DEFAULTS", engine.GPU_DEFAULTS)
    monkeypatch.setattr(type(model.backbone), "_get_encoder_batch_size", lambda *args: 3)
    for first, second in zip(generate(), expected, strict=True):
        states = first.at(0, "image").float(), second.at(0, "image").float()
        assert torch.dist(*states) < 0.01 * states[1].norm()


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True)])
def test_triton_is_used_from_compute_capability_8(capability, expected, monkeypatch):
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert has_triton.__wrapped__(torch.device("cuda", 0)) is expected


def test_triton_is_not_used_without_a_c_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with pytest.warns(UserWarning, match="C compiler"):
        assert not has_triton.__wrapped__(torch.device("cuda", 0))
