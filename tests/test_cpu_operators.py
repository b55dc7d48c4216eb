"""The CPU's matrix products and its vision encoder, against plain torch."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from reference import run_hf_generate
from tiny_models import build_tiny_smolvlm
from torch import nn

import interp
from interp.operators import cpu, cpu_float32, cpu_vision, onednn
from interp.operators.duplicate_rows import share_duplicate_rows

ROW_COUNTS = [1, 2, 7, 16, 17, 64, 65, 300]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_products_equal_torch_for_any_row_count(dtype):
    torch.manual_seed(0)
    layers = [nn.Linear(24, width, dtype=dtype) for width in (16, 100)]
    product = cpu.CPUOperators(dtype, weight_bytes=0).build_product(*layers)
    for row_count in ROW_COUNTS * cpu_float32.MIN_PACKED_CALLS:
        inputs = torch.randn(row_count, 48, dtype=dtype)[:, ::2]
        expected = torch.cat([layer(inputs) for layer in layers], dim=1)
        torch.testing.assert_close(product(inputs), expected, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("threads", [1, 2])
@torch.no_grad()
def test_a_rows_product_is_the_same_in_any_batch(threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    layer, operators = nn.Linear(1536, 576).bfloat16(), cpu.CPUOperators(torch.bfloat16, 0)
    inputs = torch.randn(max(ROW_COUNTS), 1536).bfloat16()
    for product in (operators.build_product(layer), operators.build_lm_head(layer)):
        expected = product(inputs)
        for row_count in ROW_COUNTS:
            assert product(inputs[-row_count:]).equal(expected[-row_count:])


@torch.no_grad()
def test_a_library_that_orders_its_sums_by_row_count_is_called_on_fixed_tiles(monkeypatch):
    def multiply(inputs, weight, bias):
        weight = weight.to_dense()
        part_size = 64 if len(inputs) == cpu.ROW_TILE_SIZE else 8 + len(inputs) % 5
        terms = (inputs[:, None].double() * weight.double()).split(part_size, dim=-1)
        return sum(part.sum(-1).float() for part in terms).to(inputs.dtype)

    monkeypatch.setattr(onednn, "multiply", multiply)
    monkeypatch.setattr(cpu, "_matches_tile_by_shape", {})
    torch.manual_seed(0)
    layer, inputs = nn.Linear(256, 32, bias=False).bfloat16(), torch.randn(70, 256).bfloat16()
    weight = layer.weight.float()
    assert not multiply(inputs.float(), weight, None)[:16].equal(
        multiply(inputs[:16].float(), weight, None)
    )
    product = cpu.CPUOperators(torch.bfloat16, 0).build_lm_head(layer)
    assert all(product(inputs[:count]).equal(product(inputs)[:count]) for count in (1, 16, 33))


@pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="FBGEMM is not available")
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("magnitude", [1e-9, 1.0, 1e7])
def test_a_weight_from_a_16_bit_checkpoint_keeps_every_bit(magnitude, has_bias):
    torch.manual_seed(0)
    weight = (torch.randn(37, 50) * magnitude).bfloat16().float()
    bias = torch.randn(37) * magnitude if has_bias else None
    product = cpu_float32.build_float16_product(weight, bias)
    assert product(torch.eye(50)).equal(weight.T + bias if has_bias else weight.T)


@pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="FBGEMM is not available")
@pytest.mark.parametrize(
    ("weight_bytes", "is_edited", "expected_count"),
    [(0, False, 1), (0, True, 2), (cpu.MAX_RETAINED_WEIGHT_BYTES + 1, False, 2)],
    ids=["unchanged", "edited", "large"],
)
@torch.no_grad()
def test_a_later_run_reuses_the_packed_copy_of_an_unchanged_weight(
    weight_bytes, is_edited, expected_count, monkeypatch
):
    build_product = Mock(wraps=cpu_float32.build_float16_product)
    monkeypatch.setattr(cpu_float32, "build_float16_product", build_product)
    monkeypatch.setattr(cpu_float32, "MIN_PACKED_CALLS", 0)
    monkeypatch.setattr(cpu, "get_available_memory", lambda device: 1 << 40)
    layer = nn.Linear(16, 8, bias=False).bfloat16().float()
    inputs, residual = torch.randn(2, 16), torch.randn(2, 8)
    for _ in range(2):
        product = cpu.CPUOperators(torch.float32, weight_bytes).build_product(layer)
        torch.testing.assert_close(product(inputs, residual), layer(inputs) + residual)
        if is_edited:
            layer.weight.data.neg_()  # This leaves the tensor's version as it is.
    assert build_product.call_count == expected_count


@pytest.mark.parametrize("value", [1 + 2**-12, 2**-45, torch.nan, torch.inf])
def test_a_weight_that_float16_would_change_is_not_converted(value):
    assert cpu_float32.build_float16_product(torch.tensor([[1.0, value]]), None) is None


def test_only_the_lm_head_is_copied_when_memory_is_short(smolvlm, images, monkeypatch):
    packed_shapes, pack_weight = [], onednn.pack_weight
    monkeypatch.setattr(cpu, "get_available_memory", lambda device: 1000)
    monkeypatch.setattr(cpu_float32, "MIN_PACKED_CALLS", 0)
    monkeypatch.setattr(
        onednn,
        "pack_weight",
        lambda weight: packed_shapes.append(weight.shape) or pack_weight(weight),
    )
    output, _ = smolvlm.generate(images[:2], "Hi", max_new_tokens=8)
    assert output.token_ids == run_hf_generate(smolvlm, images[0], "Hi", 8)
    assert packed_shapes == [smolvlm.W_U.T.shape]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_duplicate_rows_are_multiplied_once(dtype):
    torch.manual_seed(0)
    inputs, residual = (
        torch.randn(3, 10, dtype=dtype).repeat(4, 1),
        torch.randn(12, 10, dtype=dtype),
    )
    row_counts = []
    product = share_duplicate_rows(lambda rows: row_counts.append(len(rows)) or 2 * rows)
    assert product(inputs, residual).equal(2 * inputs + residual)
    assert row_counts == [3]


def test_different_rows_with_one_checksum_are_not_shared():
    permutations = torch.eye(8)
    product = share_duplicate_rows(lambda rows, residual=None: 2 * rows)
    assert product(permutations).equal(2 * permutations)


def test_conditions_share_the_layers_below_their_edits_while_their_tokens_agree(
    smolvlm, images, monkeypatch
):
    row_counts, multiply = [], cpu_float32.Float32Product.__call__
    monkeypatch.setattr(
        cpu_float32.Float32Product,
        "__call__",
        lambda self, rows, *args: row_counts.append(len(rows)) or multiply(self, rows, *args),
    )
    last_layer = smolvlm.cfg.n_layers - 1
    conditions = [
        [interp.Scale(1 + index / 1000, layer=last_layer, tokens="generated")] for index in range(8)
    ]
    smolvlm.generate([images[0]] * 8, "Hi", conditions, max_new_tokens=2)
    *block_row_counts, lm_head_row_count = row_counts[-5 * smolvlm.cfg.n_layers - 1 :]
    assert set(block_row_counts) == {1}
    assert lm_head_row_count > 1


def test_a_tensor_saved_by_a_torch_hook_is_not_overwritten(images):
    model, saved_tensors = interp.HookedVLM(*build_tiny_smolvlm()), []
    layer = model.hf_model.model.vision_model.encoder.layers[0].mlp.fc1
    layer.register_forward_hook(lambda module, args, out: saved_tensors.extend([out, out.clone()]))
    model.generate(images[0], "Hi", max_new_tokens=1)
    assert saved_tensors[0].equal(saved_tensors[1])


@pytest.mark.parametrize(
    ("options", "is_by_head"),
    [
        ({}, True),
        ({"scale": 0.7, "attn_mask": None, "dropout_p": 0.0, "is_causal": False}, True),
        ({"is_causal": True}, False),
        ({"attn_mask": torch.arange(300)[None] < 200}, False),
    ],
)
def test_only_unmasked_attention_is_computed_by_head(options, is_by_head):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 300, 4, 8).transpose(2, 3)

    def attend():
        return F.scaled_dot_product_attention(*inputs, **options)

    routed = cpu_vision.AttentionByHead.wrap(attend)()
    torch.testing.assert_close(routed, attend())
    assert routed.equal(cpu_vision.attend_by_head(*inputs, options.get("scale"))) == is_by_head


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="no oneDNN bfloat16")
@torch.no_grad()
def test_a_vision_encoder_in_bfloat16_rounds_about_as_transformers_does(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    hf_model, _ = build_tiny_smolvlm()
    monkeypatch.setattr(cpu_vision, "has_native_bfloat16", lambda: True)
    hf_model.bfloat16()
    encoder, pixels = hf_model.model.vision_model, torch.randn(2, 3, 128, 128).bfloat16()
    for name, bias in encoder.named_parameters():
        if name.endswith("bias"):
            bias.normal_()
    with pytest.MonkeyPatch.context() as patch:
        for block in encoder.encoder.layers:
            for module, forward in cpu_vision.build_cpu_forwards(block).items():
                patch.setitem(vars(module), "forward", forward)
        actual = encoder(pixels).last_hidden_state
    hf_output = encoder(pixels).last_hidden_state
    float32_output = encoder.float()(pixels.float()).last_hidden_state
    assert not actual.equal(hf_output)
    assert (actual - float32_output).norm() < 1.2 * (hf_output - float32_output).norm()
