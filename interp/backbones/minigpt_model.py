"""MiniGPT-v2 as a transformers model, assembled from Llama-2-chat, BLIP-2's tower and its weights.

It follows the published code, and has not been checked against the published weights.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Blip2Config,
    Blip2PreTrainedModel,
    Blip2VisionModel,
    CLIPImageProcessorPil,
    LlavaProcessor,
)

from interp.utils.storage import PathLike

PATCHES_PER_POSITION = 4
"""The number of consecutive patches that are concatenated into one position."""
IMAGE_SIZE = 448
_LORA_ALPHA = 16
_LORA_KEY = re.compile(r"(layers\.\d+\.self_attn\.\w+)\.lora_A")


class MiniGPTv2Config(Blip2Config):
    model_type = "minigpt_v2"


class MiniGPTv2(Blip2PreTrainedModel):
    config_class = MiniGPTv2Config

    def __init__(self, config: MiniGPTv2Config) -> None:
        super().__init__(config)
        self.vision_model = Blip2VisionModel._from_config(config.vision_config)
        self.vision_model.post_layernorm.eps = 1e-5
        self.llama_proj = nn.Linear(
            PATCHES_PER_POSITION * config.vision_config.hidden_size, config.text_config.hidden_size
        )
        self.language_model = AutoModelForCausalLM.from_config(config.text_config)
        self.post_init()

    def get_decoder(self) -> nn.Module:
        return self.language_model.get_decoder()

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.language_model.get_output_embeddings()

    def forward(
        self,
        input_ids: Int[Tensor, "row pos"],
        pixel_values: Float[Tensor, "image 3 y x"] | None = None,
        **kwargs: Any,
    ) -> Any:
        is_image = input_ids == self.config.image_token_id
        embeds = self.get_input_embeddings()(input_ids.masked_fill(is_image, 0))
        if pixel_values is not None:
            patches = self.vision_model(pixel_values, interpolate_pos_encoding=True)[0][:, 1:]
            features = self.llama_proj(patches.unflatten(1, (-1, PATCHES_PER_POSITION)).flatten(2))
            embeds = embeds.masked_scatter(is_image[..., None], features.to(embeds))
        return self.language_model(inputs_embeds=embeds, **kwargs)


AutoConfig.register(MiniGPTv2Config.model_type, MiniGPTv2Config, exist_ok=True)
AutoModelForImageTextToText.register(MiniGPTv2Config, MiniGPTv2, exist_ok=True)


@torch.no_grad()
def assemble_minigpt_v2(
    checkpoint: PathLike,
    folder: PathLike,
    llama: PathLike = "meta-llama/Llama-2-7b-chat-hf",
    blip2: PathLike = "Salesforce/blip2-opt-2.7b",
) -> Path:
    """Merge MiniGPT-v2's `.pth` file with its frozen models into a transformers checkpoint.


    Args:
        checkpoint: The `.pth` file. It is loaded with `weights_only=True`, so it cannot run code.
        folder: The output directory.
        llama: The hub id or directory of the language model.
        blip2: The hub id or directory of a BLIP-2 model, which supplies the vision tower.

    Returns:
        The output directory, for `HookedVLM.from_pretrained`.

    Raises:
        ValueError: `checkpoint` lacks the projector or LoRA weights, or `blip2` has no vision
            tower.
    """
    state_dict = torch.load(Path(checkpoint).expanduser(), "cpu", weights_only=True).get(
        "model", {}
    )
    if "llama_proj.weight" not in state_dict or not any(map(_LORA_KEY.search, state_dict)):
        raise ValueError(
            f"{checkpoint} lacks llama_proj or LoRA weights. Pass MiniGPT-v2's .pth file."
        )
    load_kwargs = {"trust_remote_code": False}
    language_model = AutoModelForCausalLM.from_pretrained(llama, **load_kwargs)
    _merge_lora(language_model.get_decoder(), state_dict)
    tower, loading_info = Blip2VisionModel.from_pretrained(
        blip2,
        key_mapping={r"^vision_model\.": ""},
        dtype=language_model.dtype,
        output_loading_info=True,
    )
    if loading_info["missing_keys"]:
        raise ValueError(
            f"{blip2} contains no BLIP-2 vision tower. Pass a BLIP-2 checkpoint as blip2."
        )
    # MiniGPT-v2 never trained or loaded the norm after the tower.
    tower.post_layernorm.reset_parameters()
    tokenizer = AutoTokenizer.from_pretrained(llama, **load_kwargs)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    config = MiniGPTv2Config(
        vision_config=tower.config,
        text_config=language_model.config,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    with torch.device("meta"):
        model = MiniGPTv2(config)
    model.vision_model, model.language_model = tower, language_model
    projection = {
        name: state_dict[f"llama_proj.{name}"].to(tower.dtype) for name in ("weight", "bias")
    }
    model.llama_proj.load_state_dict(projection, assign=True)
    image_processor = CLIPImageProcessorPil(
        size={"height": IMAGE_SIZE, "width": IMAGE_SIZE}, do_center_crop=False
    )
    # The processor counts one position per square of this size, whose area is four patches.
    processor = LlavaProcessor(image_processor, tokenizer, 2 * tower.config.patch_size, "full")
    folder = Path(folder).expanduser()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _merge_lora(decoder: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    for key, lora_a in state_dict.items():
        if match := _LORA_KEY.search(key):
            lora_b = state_dict[key.replace("lora_A", "lora_B")]
            weight = decoder.get_parameter(f"{match[1]}.weight")
            weight.copy_(
                weight.float() + _LORA_ALPHA / len(lora_a) * lora_b.float() @ lora_a.float()
            )
