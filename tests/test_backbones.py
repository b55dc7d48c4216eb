"""Prompts, roles, boxes and loading."""

import copy
import json
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from reference import build_hf_inputs, run_hf_generate
from safetensors.torch import save_file
from tiny_families import save_minigpt_parts
from tiny_models import build_ssl, build_tiny_llava, build_tiny_smolvlm
from tokenizers import Tokenizer
from tokenizers.models import Unigram
from tokenizers.pre_tokenizers import Metaspace
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Blip2ForConditionalGeneration,
    FuyuImageProcessor,
    FuyuProcessor,
    LlavaNextConfig,
    LlavaNextImageProcessorPil,
    LlavaNextProcessor,
    PreTrainedTokenizerFast,
)

import interp


def test_a_template_replaces_the_chat_template(llava, images):
    model = interp.HookedVLM(llava.hf_model, llava.processor, "USER: <image>\n{prompt}\nASSISTANT:")
    expected_inputs = llava.processor(
        images=Image.open(images[0].path), text="USER: <image>\nHi {x}\nASSISTANT:"
    )
    assert list(model.prepare(images[0], "Hi {x}").token_ids) == list(
        expected_inputs["input_ids"][0]
    )


def test_a_template_without_an_image_placeholder_is_rejected(llava):
    with pytest.raises(ValueError, match="template must contain"):
        interp.HookedVLM(llava.hf_model, llava.processor, "{prompt}")


def test_a_processor_with_another_feature_count_is_rejected():
    with pytest.raises(ValueError, match=r"emits 16 image tokens, but the model produces 64"):
        interp.HookedVLM(*build_tiny_smolvlm(image_seq_len=16))


def test_a_processor_from_another_family_is_rejected(smolvlm, llava):
    with pytest.raises(ValueError, match="same checkpoint"):
        interp.HookedVLM(smolvlm.hf_model, llava.processor)


def test_a_mistyped_processor_option_is_rejected(model, tmp_path):
    model.hf_model.config.save_pretrained(tmp_path)
    model.processor.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no option 'do_image_spliting'"):
        interp.HookedVLM.from_pretrained(tmp_path, processor_kwargs={"do_image_spliting": False})


def test_llava_loads_the_published_weight_names(llava, data, tmp_path):
    def normalize_names(names):
        return {re.sub(r"\.\d+\.", ".N.", name) for name in names}

    config_directory = data / "model_configs/llava-1.5-7b-hf"
    published = json.loads((config_directory / "model.safetensors.index.json").read_text())[
        "weight_map"
    ]
    state_dict = {name: weight.clone() for name, weight in llava.hf_model.state_dict().items()}
    renamed = {}
    for name, weight in state_dict.items():
        name = re.sub(r"^model\.", "", name).replace("language_model.", "language_model.model.")
        name = re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)
        renamed[name.replace("lm_head", "language_model.lm_head")] = weight
    assert normalize_names(renamed) == normalize_names(published)
    save_file(renamed, tmp_path / "model.safetensors", {"format": "pt"})
    llava.hf_model.config.save_pretrained(tmp_path)
    llava.processor.save_pretrained(tmp_path)
    loaded = interp.HookedVLM.from_pretrained(tmp_path, device="cpu", dtype="float32")
    assert_close(loaded.hf_model.state_dict(), state_dict)


def test_llava_next_has_the_published_number_of_positions(llava):
    tokenizer = llava.tokenizer
    image_processor = LlavaNextImageProcessorPil(
        size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336}
    )
    processor = LlavaNextProcessor(
        image_processor, tokenizer, 14, "default", num_additional_image_tokens=1
    )
    with torch.device("meta"):
        hf_model = AutoModelForImageTextToText.from_config(
            LlavaNextConfig(text_config={"model_type": "llama", "max_position_embeddings": 4096})
        )
    model = interp.HookedVLM(hf_model, processor, "<image>\n{prompt}")
    for size, position_count, row_count in [
        ((640, 480), 2340, 36),
        ((480, 640), 2352, 48),
        ((640, 427), 2144, 32),
    ]:
        prompt = model.prepare(Image.new("RGB", size))
        assert prompt.roles.count("image") == position_count
        assert sum(box is not None for box in prompt.boxes) == position_count - row_count


@pytest.mark.slow
def test_minigpt_assembly_matches_the_published_code(images, tmp_path):
    paths = save_minigpt_parts(tmp_path)
    model = interp.HookedVLM.from_pretrained(
        interp.assemble_minigpt_v2(*paths), device="cpu", dtype="float32"
    )
    trained, llama = torch.load(paths[0])["model"], AutoModelForCausalLM.from_pretrained(paths[2])
    down, up = (
        trained[f"llama_model.base_model.model.model.layers.1.self_attn.v_proj.lora_{x}.weight"]
        for x in "AB"
    )
    merged, base_weight = (
        decoder.layers[1].self_attn.v_proj.weight
        for decoder in (model.backbone.decoder, llama.model)
    )
    assert_close(merged, base_weight + 0.25 * up @ down)

    tower = Blip2ForConditionalGeneration.from_pretrained(paths[3]).vision_model
    pixels = model.processor.image_processor(
        Image.open(images[0].path), return_tensors="pt"
    ).pixel_values
    patches = tower.encoder(tower.embeddings(pixels, interpolate_pos_encoding=True))[0]
    grouped_patches = F.layer_norm(patches, [16], eps=1e-5)[:, 1:].reshape(1, 256, 64)
    cache = model.run_with_cache(images[0])[1]
    expected = F.linear(grouped_patches, trained["llama_proj.weight"], trained["llama_proj.bias"])
    assert_close(cache.at("image")["embed"], expected, atol=1e-4, rtol=1e-4)
    assert cache.token_ids[:2] == [1, 1]


def test_a_checkpoint_that_could_run_code_is_not_opened(tmp_path):
    torch.save({"model": Image.new("RGB", (1, 1))}, tmp_path / "pickled_object.pth")
    with pytest.raises(pickle.UnpicklingError):
        interp.assemble_minigpt_v2(tmp_path / "pickled_object.pth", tmp_path / "out")


def test_fuyu_ids_and_patches_match_the_full_processor(get_tiny_model, images):
    # As in Fuyu's own tokenizer, these are regular tokens, and a text begins with a metaspace.
    token_texts = ["<unk>", "\u2581", "|SPEAKER|", "|NEWLINE|", "<s>", "<0x04>", "\u2581Hi", "\n"]
    unigram = Tokenizer(Unigram([(text, -1.0) for text in token_texts], unk_id=0))
    unigram.pre_tokenizer = Metaspace(split=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=unigram, pad_token="<unk>")
    processor = FuyuProcessor(FuyuImageProcessor(), tokenizer)
    hf_model = copy.deepcopy(get_tiny_model("fuyu").hf_model)
    hf_model.config.image_token_id = processor.image_token_id
    prompt = interp.HookedVLM(hf_model, processor).prepare(images[0], "Hi")
    expected_inputs = processor(images=Image.open(images[0].path), text="Hi\n", return_tensors="pt")
    assert list(prompt.token_ids) == expected_inputs["input_ids"][0].tolist()
    patches = expected_inputs.get("pixel_values", expected_inputs.get("image_patches"))
    assert torch.equal(prompt.images[0].inputs["pixel_values"].flatten(), patches.flatten())


@pytest.fixture(scope="module")
def published_llava(data):
    return interp.HookedVLM(*build_tiny_llava(data / "model_configs/llava-1.5-7b-hf"))


@pytest.mark.parametrize("question", ["Is there a dog?", " ", "\n two\nlines é "])
def test_llava_with_the_published_processor_equals_transformers(published_llava, images, question):
    expected_ids = build_hf_inputs(published_llava, images[0], question)["input_ids"][0].tolist()
    [output] = published_llava.generate(images[0], question, build_ssl(), max_new_tokens=8)
    assert list(output.prompt_ids) == expected_ids
    assert output.token_ids == run_hf_generate(published_llava, images[0], question, 8, build_ssl())


def test_the_built_llava_processor_matches_the_published_one(llava, published_llava, images):
    def decode_words(model, inputs):
        return model.tokenizer.decode(inputs["input_ids"][0]).split()

    actual, expected = (build_hf_inputs(m, images[0], "Un café?") for m in (llava, published_llava))
    assert_close(actual["pixel_values"], expected["pixel_values"])
    assert decode_words(llava, actual) == decode_words(published_llava, expected)
