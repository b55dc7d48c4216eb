"""The benchmarked models: pretrained SmolVLM, and LLaVA's shapes with random weights."""

import random
from dataclasses import dataclass
from functools import lru_cache

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, LlavaConfig

import interp
from interp.utils.devices import upload

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
UNSPLIT_IMAGES = {"do_image_splitting": False}
SMALL_IMAGES = {**UNSPLIT_IMAGES, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
MEAN_LENGTH = 110
SHAPES = {
    "llava-1.5": ({"vocab_size": 32064}, 336),
    # LLaVA-NeXT-8B's decoder, and its 2,300 image positions as one large tile.
    "llava-next": (
        {"vocab_size": 128320, "num_key_value_heads": 8, "intermediate_size": 14336},
        672,
    ),
}


def load_smolvlm(dtype, options=UNSPLIT_IMAGES):
    return interp.HookedVLM.from_pretrained(SMOLVLM, dtype=dtype, processor_kwargs=options)


def build_random_llava(shape, processor_source, dtype):
    text_config, image_size = SHAPES[shape]
    config = LlavaConfig(
        text_config={"model_type": "llama", "max_position_embeddings": 4096, **text_config}
    )
    config.vision_config.image_size = image_size
    processor = AutoProcessor.from_pretrained(
        processor_source,
        size={"shortest_edge": image_size},
        crop_size={"height": image_size, "width": image_size},
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        hf_model = AutoModelForImageTextToText.from_config(config, dtype=dtype or "bfloat16")
    return interp.HookedVLM(hf_model, processor)


@lru_cache(1 << 16)
def draw_length(seed):
    """Random weights rarely generate EOS, so each sequence gets a length from N(110, 25)."""
    return random.Random(seed).gauss(MEAN_LENGTH, 25)


def force_eos_at_drawn_lengths(logits, step, eos_token_id):
    """Edit the logits of generation step `step`, seeding each length with the row's index."""
    is_last = [step + 1 >= draw_length(row) for row in range(len(logits))]
    return _force_eos(logits, is_last, eos_token_id)


def _force_eos(logits, is_last, eos_token_id):
    logits[:, eos_token_id] = torch.where(upload(is_last, logits.device), 1e9, -1e9)
    return logits


@dataclass(frozen=True)
class GreedyToDrawnLength(interp.Sampler):
    """The engine learns a sequence's length only when the EOS token is generated."""

    eos_token_id: int

    def sample(self, scores, sequences):
        is_last = [len(x.tokens) + 1 >= draw_length(x.identity) for x in sequences]
        return _force_eos(scores, is_last, self.eos_token_id).argmax(-1)


@dataclass(frozen=True)
class GreedyWithoutEos(interp.Sampler):
    """Every text has `max_new_tokens` tokens, whatever its condition."""

    eos_token_ids: tuple[int, ...]

    def sample(self, scores, sequences):
        token_ids = upload(self.eos_token_ids, scores.device)
        return scores.index_fill(1, token_ids, -torch.inf).argmax(-1)
