"""A small random model of each family, with the family's own processor class.

SmolVLM's processor is the published one. The others are built around SmolVLM's byte-level
tokenizer or the one of `llama_tokenizer.py`, with the family's special tokens added.
"""

import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers as tf
from llama_tokenizer import build_llama_tokenizer, build_llava_tokenizer
from tiny_models import (
    SMOLVLM_ID,
    TEXT_CONFIG,
    VISION_CONFIG,
    build_random_model,
    build_tiny_llava,
    build_tiny_smolvlm,
)

import interp

GROUPED_TEXT_CONFIG = {**TEXT_CONFIG, "vocab_size": 49344, "num_key_value_heads": 2}
UNTYPED_TEXT_CONFIG = {k: v for k, v in GROUPED_TEXT_CONFIG.items() if k != "model_type"}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 2, 1]}
SIGLIP_CONFIG = {
    **VISION_CONFIG,
    "model_type": "siglip_vision_model",
    "image_size": 64,
    "patch_size": 8,
    "vision_use_head": False,
}
PIXTRAL_CONFIG = {
    **VISION_CONFIG,
    "model_type": "pixtral",
    "image_size": 96,
    "patch_size": 8,
    "head_dim": 8,
}
QWEN_VISION_CONFIG = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": TEXT_CONFIG["hidden_size"],
}
_GRID_PINPOINTS = [[64, 128], [128, 64], [128, 128], [192, 64], [64, 192]]


def build_tokenizer(*special_tokens, **options):
    """Its periods merge with a paragraph break, as in Llama 3 and Qwen."""
    backend = tf.AutoTokenizer.from_pretrained(SMOLVLM_ID).backend_tokenizer
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", **options
    )
    tokenizer.add_tokens([".\n\n", ".\n"])
    tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    return tokenizer


def build_chat_template(prefix, image, suffix):
    parts = (
        "{% for part in messages[0].content %}{{ part.text if part.text is defined else image }}"
    )
    start = f"{{% set image = {image!r} %}}{{{{ {prefix!r} }}}}"
    return f"{start}{parts}{{% endfor %}}{{{{ {suffix!r} }}}}"


@torch.no_grad()
def build_model_with_random_gains(config, processor):
    """Return a random model in which the norms' gains and the experts matter too."""
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    hf_model = build_random_model(config, processor)
    for name, weight in hf_model.get_decoder().named_parameters():
        if weight.ndim == 1:
            weight.add_(torch.randn_like(weight) / 10)
        elif ".experts." in name:
            weight.normal_(std=1.5 / weight.shape[-1] ** 0.5)
    return hf_model, processor


def build_bakllava():
    return build_tiny_llava(model_type="mistral", num_key_value_heads=1)


def build_llava_next():
    tokenizer = build_tokenizer("<|eot_id|>", bos_token="<|im_start|>")
    image_processor = tf.LlavaNextImageProcessorPil(
        size={"shortest_edge": 64},
        crop_size={"height": 64, "width": 64},
        image_grid_pinpoints=_GRID_PINPOINTS,
    )
    chat_template = build_chat_template(
        "<|im_start|>user\n\n", "<image>\n", "<|eot_id|>assistant\n\n"
    )
    processor = tf.LlavaNextProcessor(
        image_processor, tokenizer, 8, "default", chat_template, num_additional_image_tokens=1
    )
    config = tf.LlavaNextConfig(
        text_config=dict(GROUPED_TEXT_CONFIG),
        vision_config={
            **VISION_CONFIG,
            "model_type": "clip_vision_model",
            "image_size": 64,
            "patch_size": 8,
        },
        image_token_index=processor.image_token_id,
        image_grid_pinpoints=_GRID_PINPOINTS,
    )
    return build_random_model(config, processor), processor


def build_onevision():
    shape = {"image_grid_pinpoints": _GRID_PINPOINTS}
    processor = tf.LlavaOnevisionProcessor(
        tf.LlavaOnevisionImageProcessorPil(size={"height": 64, "width": 64}, **shape),
        build_tokenizer("<video>"),
        tf.LlavaOnevisionVideoProcessor(),
        num_image_tokens=64,
        vision_feature_select_strategy="full",
        chat_template=build_chat_template(
            "<|im_start|>user ", "<image>\n", "<|im_end|><|im_start|>assistant\n"
        ),
        vision_aspect_ratio="anyres_max_2",
    )
    config = tf.LlavaOnevisionConfig(
        text_config={**GROUPED_TEXT_CONFIG, "model_type": "qwen2"},
        vision_config={
            **VISION_CONFIG,
            "model_type": "siglip_vision_model",
            "image_size": 64,
            "patch_size": 8,
        },
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        vision_aspect_ratio="anyres_max_2",
        **shape,
    )
    return build_random_model(config, processor), processor


def build_qwen_processor(processor_class, video_processor, patch_size=14):
    """Return the processor, and the config's token ids."""
    tokens = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    size = {"shortest_edge": 56**2, "longest_edge": 280**2}
    processor = processor_class(
        tf.Qwen2VLImageProcessorPil(size=size, patch_size=patch_size),
        build_tokenizer(*tokens),
        video_processor,
        chat_template=build_chat_template(
            "<|im_start|>user\n", "".join(tokens[:3]), "<|im_end|>\n<|im_start|>assistant\n"
        ),
    )
    names = [f"{name}_token_id" for name in ("vision_start", "image", "vision_end", "video")]
    token_ids = processor.tokenizer.convert_tokens_to_ids(tokens)
    return processor, dict(zip(names, token_ids, strict=True))


def build_qwen():
    processor, token_ids = build_qwen_processor(tf.Qwen2_5_VLProcessor, tf.Qwen2VLVideoProcessor())
    config = tf.Qwen2_5_VLConfig(
        text_config={
            **GROUPED_TEXT_CONFIG,
            "model_type": "qwen2_5_vl_text",
            "rope_parameters": dict(MROPE),
        },
        vision_config={**QWEN_VISION_CONFIG, "fullatt_block_indexes": [1]},
        **token_ids,
    )
    return build_random_model(config, processor), processor


def build_qwen3(config_class=tf.Qwen3VLConfig, **text_config):
    processor, token_ids = build_qwen_processor(tf.Qwen3VLProcessor, tf.Qwen3VLVideoProcessor(), 16)
    config = config_class(
        text_config={
            **UNTYPED_TEXT_CONFIG,
            "head_dim": 16,
            "rope_parameters": {**MROPE, "mrope_section": [4, 2, 2]},
            **text_config,
        },
        vision_config={
            **QWEN_VISION_CONFIG,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0, 1],
        },
        **token_ids,
    )
    return build_model_with_random_gains(config, processor)


def build_qwen3_moe():
    """Block 0 has a dense MLP, and the others have experts."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return build_qwen3(tf.Qwen3VLMoeConfig, mlp_only_layers=[0], **experts)


def build_gemma3(**text_config):
    """The window is shorter than an image, and each layer type has its own rotary table."""
    tokens = {"boi_token": "<boi>", "image_token": "<soft>", "eoi_token": "<eoi>"}
    tokenizer = build_tokenizer(bos_token="<|im_start|>", extra_special_tokens=tokens)
    processor = tf.Gemma3Processor(
        tf.Gemma3ImageProcessorPil(size={"height": 64, "width": 64}),
        tokenizer,
        build_chat_template("<|im_start|>user\n", "<boi>", "<|im_end|>\nmodel\n"),
        image_seq_length=16,
    )
    config = tf.Gemma3Config(
        text_config={
            **UNTYPED_TEXT_CONFIG,
            "head_dim": 16,
            "query_pre_attn_scalar": 12,
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            **text_config,
        },
        vision_config=dict(SIGLIP_CONFIG),
        mm_tokens_per_image=16,
        image_token_index=tokenizer.image_token_id,
    )
    return build_model_with_random_gains(config, processor)


def build_paligemma(**text_config):
    """PaliGemma 2 by default: its Gemma 2 decoder has a window, and caps scores and logits."""
    image_processor = tf.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    image_processor.image_seq_length = 16
    processor = tf.PaliGemmaProcessor(image_processor, build_tokenizer(bos_token="<|im_start|>"))
    gemma2 = {
        "model_type": "gemma2",
        "sliding_window": 12,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 12,
    }
    config = tf.PaliGemmaConfig(
        text_config={
            **GROUPED_TEXT_CONFIG,
            "vocab_size": 50432,
            "head_dim": 8,
            **(text_config or gemma2),
        },
        vision_config={**SIGLIP_CONFIG, "image_size": 32},
        image_token_index=processor.image_token_id,
        projection_dim=TEXT_CONFIG["hidden_size"],
        attn_implementation="eager",
    )
    return build_model_with_random_gains(config, processor)


def build_internvl():
    tokens = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessorPil(size={"height": 64, "width": 64}, max_patches=3),
        build_tokenizer(extra_special_tokens=tokens),
        tf.InternVLVideoProcessor(),
        image_seq_length=16,
        chat_template=build_chat_template(
            "<|im_start|>user\n", "<IMG_CONTEXT>\n", "<|im_end|>\n<|im_start|>assistant\n"
        ),
    )
    config = tf.InternVLConfig(
        text_config={**GROUPED_TEXT_CONFIG, "model_type": "qwen2"},
        vision_config={**VISION_CONFIG, "image_size": 64, "patch_size": 8},
        image_token_id=processor.image_token_id,
    )
    return build_model_with_random_gains(config, processor)


def build_pixtral_processor(spatial_merge_size):
    return tf.PixtralProcessor(
        tf.PixtralImageProcessorPil(size={"longest_edge": 96}, patch_size=8),
        build_tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]", bos_token="<|im_start|>"),
        patch_size=8,
        spatial_merge_size=spatial_merge_size,
        chat_template=build_chat_template("<|im_start|>[INST]", "[IMG]", "[/INST]"),
    )


def build_mistral3(**text_config):
    processor = build_pixtral_processor(spatial_merge_size=2)
    config = tf.Mistral3Config(
        text_config={
            **GROUPED_TEXT_CONFIG,
            "model_type": "mistral",
            "head_dim": 16,
            "sliding_window": None,
            **text_config,
        },
        vision_config=dict(PIXTRAL_CONFIG),
        image_token_index=processor.image_token_id,
    )
    return build_model_with_random_gains(config, processor)


def build_instructblip():
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=build_llava_tokenizer().backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        add_bos_token=True,
    )
    image_processor = tf.BlipImageProcessorPil(size={"height": 32, "width": 32})
    processor = tf.InstructBlipProcessor(
        image_processor, tokenizer, build_tokenizer(), num_query_tokens=32
    )
    config = tf.InstructBlipConfig(
        vision_config={**VISION_CONFIG, "image_size": 32, "patch_size": 8},
        qformer_config={**VISION_CONFIG, "vocab_size": 49344, "encoder_hidden_size": 16},
        text_config={**TEXT_CONFIG, "vocab_size": 32064},
        image_token_index=32000,
    )
    return build_random_model(config, processor), processor


def build_fuyu():
    tokenizer = build_tokenizer("|SPEAKER|", "|NEWLINE|", "<s>", "<0x04>", bos_token="<s>")
    image_processor = tf.FuyuImageProcessorPil(size={"height": 240, "width": 360})
    processor = tf.FuyuProcessor(image_processor, tokenizer)
    text = {**TEXT_CONFIG, "model_type": "persimmon", "vocab_size": 49344}
    config = tf.FuyuConfig(
        text_config=text,
        hidden_size=TEXT_CONFIG["hidden_size"],
        vocab_size=49344,
        image_token_id=processor.image_token_id,
    )
    return build_random_model(config, processor), processor


def save_minigpt_parts(directory):
    """Save random versions of Llama-2-chat_template, BLIP-2 and the published `.pth` file."""
    torch.manual_seed(0)
    text, width = {**TEXT_CONFIG, "vocab_size": 32000}, TEXT_CONFIG["hidden_size"]
    tf.LlamaForCausalLM(tf.LlamaConfig(**text)).save_pretrained(directory / "llama")
    build_llama_tokenizer().save_pretrained(directory / "llama")
    vision = {**VISION_CONFIG, "image_size": 224, "patch_size": 14, "initializer_range": 0.2}
    blip2 = tf.Blip2ForConditionalGeneration(
        tf.Blip2Config(vision_config=vision, qformer_config=dict(VISION_CONFIG), text_config=text)
    )
    blip2.vision_model.post_layernorm.weight.data.normal_()
    blip2.save_pretrained(directory / "blip2")
    trained = {"llama_proj.weight": torch.randn(width, 64), "llama_proj.bias": torch.randn(width)}
    for layer in range(TEXT_CONFIG["num_hidden_layers"]):
        for name in ("q_proj", "v_proj"):
            key = f"llama_model.base_model.model.model.layers.{layer}.self_attn.{name}"
            trained[f"{key}.lora_A.weight"] = torch.randn(64, width) / 8
            trained[f"{key}.lora_B.weight"] = torch.randn(width, 64) / 8
    torch.save({"model": trained}, directory / "minigpt.pth")
    return (
        directory / "minigpt.pth",
        directory / "assembled",
        directory / "llama",
        directory / "blip2",
    )


def build_minigpt():
    with tempfile.TemporaryDirectory() as directory:
        assembled = interp.assemble_minigpt_v2(*save_minigpt_parts(Path(directory)))
        config, processor = (
            tf.AutoConfig.from_pretrained(assembled),
            tf.AutoProcessor.from_pretrained(assembled),
        )
    return build_random_model(config, processor), processor


BUILDERS = {
    "smolvlm": build_tiny_smolvlm,
    "tiled": partial(build_tiny_smolvlm, do_image_splitting=True),
    "llava": build_tiny_llava,
    "bakllava": build_bakllava,
    "llava_next": build_llava_next,
    "onevision": build_onevision,
    "qwen": build_qwen,
    "instructblip": build_instructblip,
    "fuyu": build_fuyu,
    "minigpt": build_minigpt,
    "qwen3": build_qwen3,
    "qwen3_moe": build_qwen3_moe,
    "gemma3": build_gemma3,
    "paligemma": build_paligemma,
    "internvl": build_internvl,
    "mistral3": build_mistral3,
}
