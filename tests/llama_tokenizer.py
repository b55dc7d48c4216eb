"""A tokenizer and a LLaVA-1.5 processor that need no files from Llama 2 or LLaVA.

The tokenizer has Llama 2's class and structure: 32,000 tokens, the same special and byte token
ids, "▁" for a space, and byte fallback for newlines and non-ASCII text. Its merges are SmolVLM's.
"""

import json
from functools import cache

from transformers import AutoTokenizer, CLIPImageProcessor, LlamaTokenizer, LlavaProcessor

MERGES_CHECKPOINT = "HuggingFaceTB/SmolVLM-256M-Instruct"
VOCABULARY_SIZE = 32_000
FIRST_EOS_TOKEN_ID = 2000
LLAVA_CHAT_TEMPLATE = (
    "USER: {% for item in messages[0].content %}"
    "{{ '<image>\\n' if item.type == 'image' else item.text ~ ' ' }}"
    "{% endfor %}ASSISTANT:"
)


@cache
def build_vocabulary_and_merges():
    characters = ["▁", *map(chr, range(33, 127))]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = dict.fromkeys(["<unk>", "<s>", "</s>", *byte_tokens, *characters])
    source = AutoTokenizer.from_pretrained(MERGES_CHECKPOINT).backend_tokenizer
    merges = []
    for pair in json.loads(source.to_str())["model"]["merges"]:
        left, right = (token.replace("Ġ", "▁") for token in pair)
        if left in tokens and right in tokens and len(tokens) < VOCABULARY_SIZE:
            tokens[left + right] = None
            merges.append((left, right))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    # The tiny models' first EOS id must not decode to a word, like the EOS of a real model.
    word = list(tokens)[FIRST_EOS_TOKEN_ID]
    vocabulary[word], vocabulary["~"] = vocabulary["~"], vocabulary[word]
    return vocabulary, merges


def build_llama_tokenizer():
    vocabulary, merges = build_vocabulary_and_merges()
    return LlamaTokenizer(vocab=dict(vocabulary), merges=list(merges), add_bos_token=True)


def build_llava_tokenizer():
    """The Llama tokenizer with LLaVA's `<image>` (id 32000) and `<pad>` (id 32001)."""
    tokenizer = build_llama_tokenizer()
    tokenizer.add_tokens(["<image>", "<pad>"], special_tokens=True)
    tokenizer.pad_token = "<pad>"
    return tokenizer


def build_llava_processor():
    image_processor = CLIPImageProcessor(
        size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336}
    )
    return LlavaProcessor(
        image_processor,
        build_llava_tokenizer(),
        patch_size=14,
        vision_feature_select_strategy="default",
        chat_template=LLAVA_CHAT_TEMPLATE,
        num_additional_image_tokens=1,
    )
