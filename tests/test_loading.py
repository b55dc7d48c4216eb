"""The default dtype, and checkpoints that transformers cannot load."""

import json

import pytest
import torch
from reference import get_token_ids
from transformers import AutoConfig, InstructBlipConfig

import interp
from interp.hooked_vlm.loading import select_default_dtype

GPU_DEVICE_MAPS = [torch.device("cuda:1"), "auto", {"": 0}, {"a": "cuda:0", "b": "cpu"}]


@pytest.fixture
def fake_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_: True)


@pytest.mark.parametrize("device_map", GPU_DEVICE_MAPS, ids=str)
@pytest.mark.parametrize(
    ("checkpoint_dtype", "text_dtype", "expected"),
    [
        ("float32", "float16", torch.float16),
        ("bfloat16", "float16", torch.bfloat16),
        ("float16", None, torch.float16),
        ("float32", "float32", torch.bfloat16),
        (None, None, torch.bfloat16),
    ],
)
def test_a_gpu_gets_a_16_bit_dtype(fake_gpu, device_map, checkpoint_dtype, text_dtype, expected):
    text_config = {"model_type": "llama", "dtype": text_dtype}
    config = InstructBlipConfig(text_config=text_config, dtype=checkpoint_dtype)
    assert select_default_dtype(config, device_map) == expected


def test_the_published_instructblip_gets_float16_on_a_gpu(fake_gpu, data):
    config = AutoConfig.from_pretrained(data / "model_configs/instructblip-vicuna-7b")
    assert select_default_dtype(config, torch.device("cuda")) == torch.float16


@pytest.mark.parametrize("device_map", [torch.device("cpu"), "cpu", {"a": "cpu", "b": "disk"}])
def test_a_cpu_without_bfloat16_gets_float32_when_a_gpu_is_available(
    fake_gpu, monkeypatch, device_map
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert select_default_dtype(InstructBlipConfig(dtype="float16"), device_map) == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llava", "instructblip"])
def test_a_float32_checkpoint_generates_in_float16(get_tiny_model, images, tmp_path, name):
    reference = get_tiny_model(name)
    reference.hf_model.save_pretrained(tmp_path)
    reference.processor.save_pretrained(tmp_path)
    model = interp.HookedVLM.from_pretrained(tmp_path, device="cpu", dtype="float16")
    assert model.cfg.dtype == torch.float16
    actual, expected = (m.generate(images[0], max_new_tokens=1) for m in (model, reference))
    assert get_token_ids(actual) == get_token_ids(expected)


@pytest.mark.parametrize("model_type", ["llava", "llava_llama", "llava_mistral"])
def test_an_original_llava_checkpoint_names_the_conversion(tmp_path, model_type):
    config = {"model_type": model_type, "mm_vision_tower": "example/vision-encoder"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"mm_vision_tower.*llava-hf/llava-1\.5-7b-hf"):
        interp.HookedVLM.from_pretrained(tmp_path)
