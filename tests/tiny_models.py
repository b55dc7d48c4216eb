"""Small random SmolVLM and LLaVA models, and interventions and SAEs of their width."""

import torch
from llama_tokenizer import FIRST_EOS_TOKEN_ID, build_llava_processor
from transformers import AutoModelForImageTextToText, AutoProcessor, Idefics3Config, LlavaConfig

import interp
from interp.backbones.decoders import find_decoder
from interp.engine.capacity import get_block_bytes

SMOLVLM_ID = "HuggingFaceTB/SmolVLM-256M-Instruct"
D_MODEL = 32
N_LAYERS = 4
TEXT_CONFIG = {
    "model_type": "llama",
    "hidden_size": D_MODEL,
    "intermediate_size": 80,
    "num_hidden_layers": N_LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
}
VISION_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def build_tiny_smolvlm(**options):
    sizes = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}}
    processor = AutoProcessor.from_pretrained(
        SMOLVLM_ID, **{"do_image_splitting": False, **sizes, **options}
    )
    config = Idefics3Config(
        text_config={**TEXT_CONFIG, "vocab_size": 49280, "num_key_value_heads": 2},
        vision_config={**VISION_CONFIG, "image_size": 128, "patch_size": 8},
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=2,
    )
    return build_random_model(config, processor), processor


def build_tiny_llava(processor_directory=None, **text_config):
    processor = (
        AutoProcessor.from_pretrained(processor_directory)
        if processor_directory
        else build_llava_processor()
    )
    config = LlavaConfig(
        text_config={**TEXT_CONFIG, "vocab_size": 32064, **text_config},
        vision_config={
            **VISION_CONFIG,
            "model_type": "clip_vision_model",
            "image_size": 336,
            "patch_size": 14,
        },
    )
    return build_random_model(config, processor), processor


@torch.no_grad()
def build_random_model(config, processor):
    """Build a model whose logits depend on every input, and are biased toward COCO words."""
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=1.5 / weight[0].numel() ** 0.5)
        elif config.model_type in ("fuyu", "qwen2_5_vl") and "vis" not in name:
            weight.add_(torch.randn_like(weight) / 10)  # Biases and gains are constant by default.
    biased_token_ids = processor.tokenizer.encode(
        "A dog and a cat and a cup.\n\nThe car", add_special_tokens=False
    )
    # Channel 0 is held constant, and serves as a bias on the logits.
    decoder = find_decoder(model)
    decoder.embed_tokens.weight[:, 0] = 2
    for name, weight in decoder.named_parameters():
        if name.split(".")[-2] in ("o_proj", "down_proj", "dense", "dense_4h_to_h"):
            weight[0] = 0
    head = model.get_output_embeddings().weight
    head[:, 0] = 0
    head[biased_token_ids, 0] = 14
    # With many EOS tokens, sequences finish at different steps.
    generation_config = getattr(model, "language_model", model).generation_config
    generation_config.eos_token_id, generation_config.pad_token_id = (
        list(range(FIRST_EOS_TOKEN_ID, 30000, 17)),
        2,
    )
    return model


def get_kv_bytes(model, kv_block_count):
    return kv_block_count * get_block_bytes(model.backbone)


def build_direction(seed, width=D_MODEL):
    return torch.randn(width, generator=torch.Generator().manual_seed(seed))


def build_ssl(layer=1, gamma=0.6, width=D_MODEL, **options):
    return interp.SSL(build_direction(1, width), build_direction(2, width), layer, gamma, **options)


def build_random_sae(hook_name="blocks.1.hook_resid_post", width=D_MODEL, d_sae=64):
    from sae_lens import TopKSAE, TopKSAEConfig
    from sae_lens.saes.sae import SAEMetadata

    torch.manual_seed(0)
    return TopKSAE(
        TopKSAEConfig(d_in=width, d_sae=d_sae, k=16, metadata=SAEMetadata(hook_name=hook_name))
    )


class FakeQuantizedTensor(torch.Tensor):
    """A weight whose stored values are scaled, and which `linear` dequantizes."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            return function(args[0], args[1].as_subclass(torch.Tensor) / 8)
        return super().__torch_function__(function, types, args, kwargs)


def quantize_layer(layer):
    layer.weight = torch.nn.Parameter(layer.weight.detach().as_subclass(FakeQuantizedTensor))
