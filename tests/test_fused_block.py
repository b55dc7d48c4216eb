"""The fused block computes what transformers' does, and is not used for any other block."""

from functools import wraps

import pytest
import torch
from reference import get_token_ids, run_hf_generate
from tiny_models import (
    build_direction,
    build_ssl,
    build_tiny_llava,
    build_tiny_smolvlm,
    quantize_layer,
)
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close

import interp
from interp.core.hook_sites import BLOCK_HOOKS, EDITABLE_HOOKS
from interp.forward.fused_block import is_plain_llama


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
        {"model_type": "mistral", "num_key_value_heads": 1, "head_dim": 12, "rms_norm_eps": 0.3},
        {"model_type": "qwen2", "num_key_value_heads": 2},
        {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 16},
    ],
    ids=lambda config: config["model_type"],
)
def test_the_fused_block_equals_transformers_block_at_every_site(
    config, dtype, images, monkeypatch
):
    hf_model, processor = build_tiny_llava(**config)
    for name, parameter in hf_model.get_decoder().named_parameters():
        if parameter.ndim == 1:
            parameter.data += build_direction(len(name), len(parameter)) / 4
    hf_model.get_decoder().layers[1].self_attn.scaling *= 3
    model = interp.HookedVLM(hf_model.to(dtype), processor)
    hooks = [hook for hook in BLOCK_HOOKS if hook in EDITABLE_HOOKS and hook != "deepstack"]
    edits = [
        [],
        [build_ssl()],
        [interp.Scale(1.5, hook=hook, layer=2, units=[0]) for hook in hooks],
    ]

    def generate_batch():
        return model.generate([images[0], images[0], None], "Hi", edits, max_new_tokens=5, record=3)

    assert is_plain_llama(model.backbone.decoder)
    actual = generate_batch()
    monkeypatch.setattr("interp.forward.decoder.is_plain_llama", lambda decoder: False)
    expected = generate_batch()
    assert get_token_ids(actual) == get_token_ids(expected)
    tolerance = 1e-3 if dtype == torch.float32 else 0  # In 16 bits they agree bit for bit.
    activations = [[output.activations for output in outputs] for outputs in (actual, expected)]
    assert_close(*activations, atol=tolerance, rtol=tolerance)


def test_each_run_uses_the_current_weights(images):
    model = interp.HookedVLM(*build_tiny_smolvlm())
    original_ids = model.generate(images[0], "Hi", max_new_tokens=20)[0].token_ids
    model.backbone.decoder.layers[1].mlp.down_proj.weight.data *= -3
    modified_ids = model.generate(images[0], "Hi", max_new_tokens=20)[0].token_ids
    assert original_ids != modified_ids == run_hf_generate(model, images[0], "Hi", 20)


@pytest.mark.parametrize("has_capture_hooks", [False, True])
def test_generation_uses_the_fused_block_by_default(has_capture_hooks, images, monkeypatch):
    model = interp.HookedVLM(*build_tiny_smolvlm())
    model.hf_model(torch.tensor([[1, 2]]), output_hidden_states=has_capture_hooks)
    block = model.backbone.decoder.layers[0]
    assert bool(block._forward_hooks) == has_capture_hooks
    monkeypatch.setattr(type(block), "__call__", None)
    assert len(model.generate(images[0], "Hi", max_new_tokens=3)[0].token_ids) == 3


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def replace_activation(mlp, monkeypatch, request):
    mlp.act_fn = nn.Tanh()


def add_adapter(mlp, monkeypatch, request):
    mlp.down_proj.__class__ = DoubledLinear


def quantize_projection(mlp, monkeypatch, request):
    quantize_layer(mlp.down_proj)


def prune_neurons(mlp, monkeypatch, request):
    for layer in (mlp.gate_proj, mlp.up_proj):
        layer.weight.data = layer.weight[:8]
    mlp.down_proj.weight.data = mlp.down_proj.weight[:, :8]


def patch_class(mlp, monkeypatch, request):
    forward = type(mlp).forward
    monkeypatch.setattr(type(mlp), "forward", wraps(forward)(lambda self, x: -forward(self, x)))


def patch_rotary_embedding(mlp, monkeypatch, request):
    monkeypatch.setattr(f"{mlp.__module__}.apply_rotary_pos_emb", lambda q, k, *_: (q, -k))


def add_global_hook(mlp, monkeypatch, request):
    hook = register_module_forward_hook(
        lambda module, args, output: -output if module is mlp else None
    )
    request.addfinalizer(hook.remove)


@pytest.mark.slow
@pytest.mark.parametrize(
    "modify_mlp",
    [
        replace_activation,
        add_adapter,
        quantize_projection,
        prune_neurons,
        patch_class,
        patch_rotary_embedding,
        add_global_hook,
    ],
)
def test_a_modified_decoder_equals_transformers(modify_mlp, images, monkeypatch, request):
    model = interp.HookedVLM(*build_tiny_smolvlm())
    original_ids = model.generate(images[0], "Hi", max_new_tokens=20)[0].token_ids
    modify_mlp(model.backbone.decoder.layers[1].mlp, monkeypatch, request)
    modified_ids = model.generate(images[0], "Hi", max_new_tokens=20)[0].token_ids
    assert original_ids != modified_ids == run_hf_generate(model, images[0], "Hi", 20)
