"""Embed labels and queries with a sentence encoder, to search labels by meaning."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import batched

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_BATCH_SIZE = 256


class SentenceEmbedder:
    """Mean-pools an encoder's last hidden states on the CPU, and embeds each text only once."""

    def __init__(self, source: str) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            self._encoder = AutoModel.from_pretrained(
                source, use_safetensors=True, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise OSError(
                f"Cannot load embedder={source!r}: {error} Pass the hub id or the directory of a "
                "sentence encoder with safetensors weights."
            ) from error
        self._embeddings: dict[str, Tensor] = {}

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Float[Tensor, "text width"]:
        """Return a unit vector for each text."""
        for batch in batched(sorted(set(texts) - self._embeddings.keys(), key=len), _BATCH_SIZE):
            inputs = self._tokenizer(
                list(batch), padding=True, truncation=True, return_tensors="pt"
            )
            states = self._encoder(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
            self._embeddings |= zip(batch, F.normalize(states.float().sum(1)), strict=True)
        return torch.stack([self._embeddings[text] for text in texts])


load_embedder = lru_cache(maxsize=1)(SentenceEmbedder)
