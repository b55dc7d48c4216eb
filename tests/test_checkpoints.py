"""Checkpoints that are old, incomplete, or need something that is not installed."""

import json

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import interp


def save_checkpoint(model, directory):
    model.hf_model.save_pretrained(directory)
    model.processor.save_pretrained(directory)


def load_checkpoint(directory):
    return interp.HookedVLM.from_pretrained(directory, device="cpu", dtype="float32")


def convert_to_transformers_4_36(model, directory):
    """That version saved no processor config or chat template, and pickled the weights."""
    for name in ("processor_config.json", "chat_template.jinja"):
        (directory / name).unlink()
    model.processor.image_processor.save_pretrained(directory)
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    config = json.loads((directory / "config.json").read_text())
    config["torch_dtype"] = config.pop("dtype")
    config["text_config"]["rope_theta"] = config["text_config"].pop("rope_parameters")["rope_theta"]
    del config["image_seq_length"]
    (directory / "config.json").write_text(json.dumps(config))


@torch.no_grad()
def test_a_llava_fine_tune_from_an_older_transformers_gives_the_same_logits(
    llava, images, tmp_path
):
    save_checkpoint(llava, tmp_path)
    convert_to_transformers_4_36(llava, tmp_path)
    models = load_checkpoint(tmp_path), llava
    assert_close(*(model(images[0], "Hi", logits_to_keep=1) for model in models))


def test_a_chat_template_is_taken_from_the_tokenizer(smolvlm, images, tmp_path):
    save_checkpoint(smolvlm, tmp_path)
    path, template_path = tmp_path / "tokenizer_config.json", tmp_path / "chat_template.jinja"
    config = {**json.loads(path.read_text()), "chat_template": template_path.read_text()}
    path.write_text(json.dumps(config))
    template_path.unlink()
    assert (
        load_checkpoint(tmp_path).prepare(images[0]).token_ids
        == smolvlm.prepare(images[0]).token_ids
    )


def test_a_model_with_no_chat_template_asks_for_one(smolvlm, monkeypatch):
    monkeypatch.setattr(smolvlm.processor, "chat_template", None)
    with pytest.raises(ValueError, match=r"has no chat template.*template="):
        interp.HookedVLM(smolvlm.hf_model, smolvlm.processor)


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_a_checkpoint_without_a_processor_is_rejected(smolvlm, tmp_path, has_tokenizer):
    smolvlm.hf_model.save_pretrained(tmp_path)
    if has_tokenizer:
        smolvlm.tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"No processor loads from(.|\n)*base model"):
        load_checkpoint(tmp_path)


def test_a_checkpoint_with_a_missing_weight_is_rejected(smolvlm, tmp_path):
    save_checkpoint(smolvlm, tmp_path)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file(
        {k: v.clone() for k, v in weights.items() if "connector" not in k}, path, {"format": "pt"}
    )
    with pytest.raises(ValueError, match=r"lacks 1 of the model's weights, such as .*connector"):
        load_checkpoint(tmp_path)


def test_a_checkpoint_that_needs_its_own_code_is_rejected(tmp_path):
    config = {"model_type": "internvl_chat", "auto_map": {"AutoConfig": "configuration.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"'internvl_chat'.*own code.*-hf"):
        load_checkpoint(tmp_path)


def test_a_package_that_the_processor_needs_is_named(smolvlm, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", None)
    for component in (tf.SmolVLMConfig(), tf.SmolVLMImageProcessor(), tf.SmolVLMVideoProcessor()):
        component.save_pretrained(tmp_path)
    smolvlm.tokenizer.save_pretrained(tmp_path)
    (tmp_path / "processor_config.json").write_text('{"processor_class": "SmolVLMProcessor"}')
    with pytest.raises(ImportError, match="pip install num2words"):
        load_checkpoint(tmp_path)
