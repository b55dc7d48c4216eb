"""Choose the adapter for a model: `Backbone` itself, or one of the few subclasses."""

from typing import Any

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from interp.backbones.base import Backbone
from interp.backbones.decoders import UnsupportedModelError, validate_decoder_config
from interp.backbones.fuyu import Fuyu
from interp.backbones.instructblip import InstructBlip
from interp.backbones.llava import Llava
from interp.backbones.llava_onevision import LlavaOnevision
from interp.backbones.minigpt import MiniGPT
from interp.backbones.smolvlm import SmolVLM

_SUBCLASSES: dict[str, type[Backbone]] = {
    "fuyu": Fuyu,
    "idefics3": SmolVLM,
    "instructblip": InstructBlip,
    "llava": Llava,
    "llava_onevision": LlavaOnevision,
    "minigpt_v2": MiniGPT,
    "smolvlm": SmolVLM,
}


def get_backbone_class(config: Any) -> type[Backbone]:
    """Return the backbone class for a transformers config.

    Raises:
        UnsupportedModelError: The config shows that the model cannot run.
    """
    is_known = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not (is_known or hasattr(config, "vision_config")):
        raise UnsupportedModelError(config, "takes no images")
    validate_decoder_config(config)
    return _SUBCLASSES.get(config.model_type, Backbone)
