"""Models with unmerged PEFT adapters."""

import peft
import pytest
import torch
from oracle import (
    LAST_LAYER,
    PROMPT,
    SiteEdit,
    assert_close,
    assert_generation_matches,
    capture_site,
)
from safetensors.torch import load_file, save_file
from tiny_models import build_tiny_llava, build_tiny_smolvlm

import interp


def build_lora_config(**options):
    modules = ["q_proj", "o_proj", "down_proj"]
    return peft.LoraConfig(
        r=4, lora_alpha=4, target_modules=modules, init_lora_weights=False, **options
    )


def build_lora_model(**options):
    """Return the PEFT model and its wrapper."""
    hf_model, processor = build_tiny_smolvlm()
    peft_model = peft.get_peft_model(hf_model, build_lora_config(**options))
    return peft_model, interp.HookedVLM(peft_model, processor)


@pytest.fixture(scope="module")
def lora_model():
    return build_lora_model()[1]


def run_comparison(model, images):
    return interp.compare(model, images[:1], {}, max_new_tokens=2)


@torch.no_grad()
def test_head_results_include_the_adapter(lora_model, images):
    _, cache = lora_model.run_with_cache(images[0], PROMPT)
    expected = sum(capture_site(lora_model, images[0], PROMPT, "attn_out", x) for x in range(4))
    assert_close(cache.stack_head_results(pos_slice=-1).sum(0), expected[-1:])


def test_generation_includes_the_adapter(lora_model, images):
    edit = interp.Scale(0.0, hook="z", layer=1, units=[2])
    [generation] = lora_model.generate(images[0], PROMPT, edit, max_new_tokens=4, record=LAST_LAYER)
    expected = SiteEdit("z", [1], torch.zeros_like, units=[2])
    assert_generation_matches(lora_model, generation, [expected])


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_rebuilt_adapter_reuses_its_stored_runs(use_dora, images, count_computed):
    for expected_count in (1, 0):
        run_comparison(build_lora_model(use_dora=use_dora)[1], images)
        assert count_computed() == expected_count


@pytest.mark.parametrize(
    "change",
    [
        lambda model, layer: layer.lora_B["default"].weight.data.mul_(2),
        lambda model, layer: layer.scale_layer(0.5),
        lambda model, layer: model.base_model.disable_adapter_layers(),
        lambda model, layer: model.set_adapter("other"),
    ],
    ids=["weight", "scale", "disabled", "active_adapter"],
)
def test_a_changed_adapter_is_recomputed(change, images, count_computed):
    peft_model, model = build_lora_model()
    peft_model.add_adapter("other", build_lora_config())
    run_comparison(model, images)
    change(peft_model, model.blocks[0].attn.module)
    run_comparison(model, images)
    assert count_computed() == 2


@pytest.fixture
def adapter_directory(tmp_path):
    """It holds only the adapter, which names the directory of its base model."""
    hf_model, processor = build_tiny_smolvlm()
    for component in (hf_model, processor):
        component.save_pretrained(tmp_path / "base")
    hf_model.name_or_path = str(tmp_path / "base")
    peft.get_peft_model(hf_model, build_lora_config()).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@torch.no_grad()
def test_an_adapter_directory_loads_onto_its_base_model(adapter_directory, lora_model, images):
    loaded = interp.HookedVLM.from_pretrained(adapter_directory, device="cpu", dtype="float32")
    assert_close(*(model(images[0], logits_to_keep=1) for model in (loaded, lora_model)))


def test_an_adapter_directory_names_the_missing_package(adapter_directory, monkeypatch):
    monkeypatch.setattr("interp.hooked_vlm.loading.is_peft_available", lambda: False)
    with pytest.raises(ImportError, match="pip install peft"):
        interp.HookedVLM.from_pretrained(adapter_directory)


def rename_adapter_weights(directory, old, new):
    weights = load_file(path := directory / "adapter_model.safetensors")
    save_file({name.replace(old, new): x.clone() for name, x in weights.items()}, path)


def test_an_adapter_whose_weights_fit_no_layer_is_rejected(adapter_directory):
    rename_adapter_weights(adapter_directory, "text_model", "decoder")
    with pytest.raises(ValueError, match=r"lacks \d+ of the model's weights, such as .*lora_A"):
        interp.HookedVLM.from_pretrained(adapter_directory, device="cpu")


@torch.no_grad()
def test_a_llava_adapter_with_older_weight_names_loads(images, tmp_path):
    hf_model, processor = build_tiny_llava()
    for component in (hf_model, processor):
        component.save_pretrained(tmp_path / "base")
    hf_model.name_or_path = str(tmp_path / "base")
    peft.get_peft_model(hf_model, build_lora_config()).save_pretrained(tmp_path / "adapter")
    for names in (
        ("model.model.language_model.", "model.language_model.model."),
        ("model.model.vision_tower.", "model.vision_tower.vision_model."),
    ):
        rename_adapter_weights(tmp_path / "adapter", *names)
    loaded = interp.HookedVLM.from_pretrained(tmp_path / "adapter", device="cpu", dtype="float32")
    models = loaded, interp.HookedVLM(hf_model, processor)
    assert_close(*(model(images[0], logits_to_keep=1) for model in models))
