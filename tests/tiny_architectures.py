"""Small random models of architectures for which interp has no code of their own."""

import transformers as tf
from tiny_families import (
    GROUPED_TEXT_CONFIG,
    MROPE,
    PIXTRAL_CONFIG,
    QWEN_VISION_CONFIG,
    SIGLIP_CONFIG,
    UNTYPED_TEXT_CONFIG,
    build_chat_template,
    build_mistral3,
    build_model_with_random_gains,
    build_paligemma,
    build_pixtral_processor,
    build_qwen_processor,
    build_tokenizer,
)
from tiny_models import D_MODEL, VISION_CONFIG

SQUARE = {"height": 64, "width": 64}
WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"] * 2}
LATENT_ATTENTION_CONFIG = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
GRANITE_CONFIG = {
    "model_type": "granite",
    "embedding_multiplier": 2.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "attention_bias": True,
    "mlp_bias": True,
}


def build_template(image_token):
    return build_chat_template("<|im_start|>user\n", image_token, "<|im_end|>\n")


def build_siglip_llava(**text_config):
    processor = tf.LlavaProcessor(
        tf.SiglipImageProcessorPil(size=SQUARE),
        build_tokenizer(),
        8,
        "full",
        build_template("<image>"),
    )
    config = tf.LlavaConfig(
        text_config={**GROUPED_TEXT_CONFIG, "pad_token_id": 2, **text_config},
        vision_config=dict(SIGLIP_CONFIG),
        image_token_index=processor.image_token_id,
        vision_feature_select_strategy="full",
    )
    return build_model_with_random_gains(config, processor)


def build_pixtral():
    processor = build_pixtral_processor(spatial_merge_size=1)
    config = tf.LlavaConfig(
        text_config={**GROUPED_TEXT_CONFIG, "model_type": "mistral", "sliding_window": 20},
        vision_config=dict(PIXTRAL_CONFIG),
        image_token_index=processor.image_token_id,
        vision_feature_select_strategy="full",
    )
    return build_model_with_random_gains(config, processor)


def build_ministral3():
    """Its queries are scaled by their position, here from position 16 on."""
    rope = {
        **tf.Ministral3Config().rope_parameters,
        "original_max_position_embeddings": 16,
        "factor": 128.0,
        "llama_4_scaling_beta": 0.5,
    }
    return build_mistral3(model_type="ministral3", rope_parameters=rope)


def build_qwen2_vl():
    processor, token_ids = build_qwen_processor(tf.Qwen2VLProcessor, tf.Qwen2VLVideoProcessor())
    config = tf.Qwen2VLConfig(
        text_config={
            **UNTYPED_TEXT_CONFIG,
            **WINDOWS,
            "use_sliding_window": True,
            "rope_parameters": dict(MROPE),
        },
        vision_config={"depth": 2, "embed_dim": 16, "num_heads": 2, "hidden_size": D_MODEL},
        **token_ids,
    )
    return build_model_with_random_gains(config, processor)


def build_glm4v():
    """It has post-norms, a fused MLP input and a partial, three-axis rotary embedding."""
    tokens = "<|image|>", "<|video|>", "<|begin_of_video|>", "<|end_of_video|>"
    processor = tf.Glm4vProcessor(
        tf.Glm4vImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 280**2}),
        build_tokenizer(*tokens),
        tf.Glm4vVideoProcessor(),
        build_template("(<|image|>)"),
    )
    rope = {**MROPE, "mrope_section": [1, 1, 0], "partial_rotary_factor": 0.5}
    config = tf.Glm4vConfig(
        text_config={**UNTYPED_TEXT_CONFIG, "rope_parameters": rope},
        vision_config=dict(QWEN_VISION_CONFIG),
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
    )
    return build_model_with_random_gains(config, processor)


def build_aya_vision():
    """Its Cohere 2 blocks run attention and MLP in parallel, after one LayerNorm."""
    tokens = "<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>", "<|IMG_LINE_BREAK|>"
    processor = tf.AyaVisionProcessor(
        tf.GotOcr2ImageProcessorPil(size=SQUARE, max_patches=2),
        build_tokenizer(*tokens, pad_token="<|im_end|>"),
        patch_size=16,
        img_size=64,
        chat_template=build_template("<image>"),
    )
    config = tf.AyaVisionConfig(
        text_config={**GROUPED_TEXT_CONFIG, **WINDOWS, "model_type": "cohere2", "logit_scale": 1.0},
        vision_config=dict(SIGLIP_CONFIG),
        image_token_index=processor.image_token_id,
    )
    return build_model_with_random_gains(config, processor)


def build_llama4():
    """It has chunked attention, experts, and blocks with no rotary embedding."""
    names = "image", "image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator"
    tokenizer = build_tokenizer(*(f"<|{name}|>" for name in names))
    processor = tf.Llama4Processor(
        tf.Llama4ImageProcessor(size=SQUARE, max_patches=2),
        tokenizer,
        patch_size=8,
        chat_template=build_template("<|image|>"),
    )
    config = tf.Llama4Config(
        text_config={
            **UNTYPED_TEXT_CONFIG,
            "head_dim": 8,
            "intermediate_size_mlp": 48,
            "num_local_experts": 2,
            "interleave_moe_layer_step": 2,
            "no_rope_layer_interval": 2,
            "attention_chunk_size": 24,
            "floor_scale": 200,
        },
        vision_config={
            **VISION_CONFIG,
            "intermediate_size": 64,
            "image_size": 64,
            "patch_size": 8,
            **dict.fromkeys(
                ["vision_output_dim", "projector_input_dim", "projector_output_dim"], 24
            ),
        },
        image_token_index=tokenizer.convert_tokens_to_ids("<|patch|>"),
    )
    return build_model_with_random_gains(config, processor)


def build_deepseek_vl():
    processor = tf.DeepseekVLProcessor(
        tf.DeepseekVLImageProcessorPil(size=SQUARE, image_mean=[0.5] * 3),
        build_tokenizer(extra_special_tokens={"image_token": "<image>"}),
        build_template("<image>"),
        num_image_tokens=64,
    )
    config = tf.DeepseekVLConfig(
        text_config=dict(GROUPED_TEXT_CONFIG),
        vision_config=dict(SIGLIP_CONFIG),
        image_token_id=processor.image_token_id,
    )
    return build_model_with_random_gains(config, processor)


def build_idefics2():
    processor = tf.Idefics2Processor(
        tf.Idefics2ImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64}),
        build_tokenizer(),
        image_seq_len=6,
        chat_template=build_template("<image>"),
    )
    config = tf.Idefics2Config(
        text_config={**GROUPED_TEXT_CONFIG, "model_type": "mistral", "pad_token_id": 2},
        vision_config={**VISION_CONFIG, "image_size": 64, "patch_size": 8},
        perceiver_config={"hidden_size": D_MODEL, "resampler_n_latents": 6, "resampler_depth": 1},
        image_token_id=processor.image_token_id,
    )
    return build_model_with_random_gains(config, processor)


def build_ovis2():
    """Its placeholder is not a token, and a visual table embeds the indicators around its tiles."""
    tokens = [f"<IMG_{name}>" for name in ("ATOM", "START", "GRID", "COL", "ROW", "END")]
    tokenizer = build_tokenizer(*tokens)
    processor = tf.Ovis2Processor(
        tf.Ovis2ImageProcessorPil(size=SQUARE, crop_to_patches=True, max_patches=2),
        tokenizer,
        build_template("<placeholder>\n"),
        image_seq_length=4,
    )
    processor.image_token = "<placeholder>"  # The tests' tokenizer has a token for "<image>".
    feature_token_id, *indicator_ids = tokenizer.convert_tokens_to_ids(tokens)
    vision_config = {"image_size": 64, "patch_size": 16, "hidden_stride": 2, "vocab_size": 24}
    config = tf.Ovis2Config(
        text_config=dict(UNTYPED_TEXT_CONFIG),
        vision_config={**VISION_CONFIG, **vision_config},
        image_token_id=feature_token_id,
        visual_indicator_token_ids=indicator_ids,
        vocab_size=UNTYPED_TEXT_CONFIG["vocab_size"],
        hidden_size=D_MODEL,
    )
    return build_model_with_random_gains(config, processor)


def build_gemma4():
    """Its blocks scale the stream. The global ones have wider heads, whose keys are the values."""
    tokens = {f"{name}_token": f"<|{name}|>" for name in ("image", "boi", "eoi", "boa", "eoa")}
    processor = tf.Gemma4Processor(
        tf.Gemma4AudioFeatureExtractor(),
        tf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2),
        build_tokenizer(extra_special_tokens=tokens, pad_token="<|im_end|>"),
        tf.Gemma4VideoProcessor(),
        build_template("<|image|>"),
    )
    config = tf.Gemma4Config(
        text_config={
            **UNTYPED_TEXT_CONFIG,
            **WINDOWS,
            "head_dim": 8,
            "global_head_dim": 16,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "use_bidirectional_attention": "vision",
            "final_logit_softcapping": 30.0,
        },
        vision_config={
            **VISION_CONFIG,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "position_embedding_size": 160,
        },
        image_token_id=processor.image_token_id,
    )
    hf_model, processor = build_model_with_random_gains(config, processor)
    for block, scalar in zip(hf_model.get_decoder().layers, (0.5, 0.9, 1.2, 0.7), strict=True):
        block.layer_scalar.fill_(scalar)
    return hf_model, processor


def build_granite4_vision():
    """It adds image features before selected blocks, and divides its logits."""
    shared_settings = {"vision_feature_select_strategy": "full", "downsample_rate": "2/4"}
    pinpoints = [[64, 128], [128, 64]]
    processor = tf.Granite4VisionProcessor(
        tf.LlavaNextImageProcessorPil(
            size={"shortest_edge": 64}, crop_size=SQUARE, image_grid_pinpoints=pinpoints
        ),
        build_tokenizer(),
        patch_size=8,
        chat_template=build_template("<image>"),
        **shared_settings,
    )
    text_config = {**GRANITE_CONFIG, "model_type": "granite4_vision_text", "logits_scaling": 4.0}
    config = tf.Granite4VisionConfig(
        text_config={**GROUPED_TEXT_CONFIG, **text_config},
        vision_config={**SIGLIP_CONFIG, "hidden_size": 64},
        qformer_config={
            "num_hidden_layers": 1,
            "intermediate_size": 16,
            "use_qformer_text_input": False,
        },
        image_token_index=processor.image_token_id,
        image_grid_pinpoints=pinpoints,
        deepstack_layer_map=[(-2, 0)],
        spatial_target_layers=[2, 3],
        **shared_settings,
    )
    return build_model_with_random_gains(config, processor)


SUPPORTED_BUILDERS = {
    "aya_vision": build_aya_vision,
    "deepseek_vl": build_deepseek_vl,
    "gemma4": build_gemma4,
    "glm4v": build_glm4v,
    "granite4_vision": build_granite4_vision,
    "idefics2": build_idefics2,
    "llama4": build_llama4,
    "llava_deepseek_v3": lambda: build_siglip_llava(**LATENT_ATTENTION_CONFIG),
    "llava_exaone4": lambda: build_siglip_llava(model_type="exaone4", **WINDOWS),
    "llava_gpt_oss": lambda: build_siglip_llava(
        model_type="gpt_oss", head_dim=8, num_local_experts=4, num_experts_per_tok=2, **WINDOWS
    ),
    "llava_granite": lambda: build_siglip_llava(**GRANITE_CONFIG),
    "llava_phi3": lambda: build_siglip_llava(model_type="phi3", sliding_window=20),
    "llava_qwen3": lambda: build_siglip_llava(model_type="qwen3", head_dim=8),
    "ministral3": build_ministral3,
    "ovis2": build_ovis2,
    "paligemma1": lambda: build_paligemma(model_type="gemma"),
    "pixtral": build_pixtral,
    "qwen2_vl": build_qwen2_vl,
}
