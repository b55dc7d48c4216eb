"""Classify words as names of visible objects, using the model's next-token distribution.

The model continues a few word lists. A token is ranked by its log-probability after lists of
objects, relative to lists of parts and abstractions. No example is a COCO class or a synonym.
"""

from collections.abc import Callable
from functools import lru_cache

import torch

from interp.backbones.base import Backbone

OBJECT_PROMPTS = (
    "In the photo there is a ladder, a rabbit, a tractor, an onion, a nurse, a lamp, a",
    "In the photo there are ladders, rabbits, tractors, onions, nurses, lamps,",
    "Picture cards. Point to the drum. Point to the frog. Point to the king. Point to the lemon. "
    "Point to the wagon. Point to the",
    "Count the things in each picture: two drums, three frogs, four kings, five lemons, six "
    "wagons, seven",
)
NON_OBJECT_PROMPTS = (
    "Words that name no object: variety, healthy, altitude, narrow, provide, texture, ambiance,",
    "Parts and materials: brim, neck, fur, steel, facade, hair, concrete, lip,",
)
OBJECT_TOKEN_COUNT = 2500


@torch.no_grad()
def build_object_word_filter(backbone: Backbone) -> Callable[[str], bool]:
    """Return a predicate that classifies a lowercase word by its first token."""
    tokenizer, head = backbone.processor.tokenizer, backbone.hf_model.get_output_embeddings()

    def compute_log_probs(prompts: tuple[str, ...]) -> torch.Tensor:
        ids = (torch.tensor([tokenizer.encode(text)], device=backbone.device) for text in prompts)
        last_states = [backbone.decoder(input_ids=x, use_cache=False)[0][0, -1] for x in ids]
        logits = head(torch.stack(last_states)).float() * backbone.behavior.logit_scale
        return logits.log_softmax(-1).logsumexp(0)

    # Without the factor of 1/2, rare tokens that are unlikely after any list would rank first.
    object_token_ids = set(
        (compute_log_probs(OBJECT_PROMPTS) - compute_log_probs(NON_OBJECT_PROMPTS) / 2)
        .topk(OBJECT_TOKEN_COUNT)
        .indices.tolist()
    )

    @lru_cache(1 << 16)
    def is_object_word(word: str) -> bool:
        return tokenizer.encode(f"a {word}", add_special_tokens=False)[1] in object_token_ids

    return is_object_word
