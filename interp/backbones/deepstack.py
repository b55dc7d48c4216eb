"""Read the image features that a decoder adds to the stream between its blocks (DeepStack)."""

from typing import Any

from jaxtyping import Float
from torch import Tensor


def get_deepstack_additions(decoder_arguments: dict[str, Any]) -> dict[int, Float[Tensor, "pos d"]]:
    """Return each addition by the block that it follows. Index -1 precedes the first block."""
    if by_next_block := decoder_arguments.get("deepstack_features"):  # Granite 4 Vision
        return {layer - 1: by_next_block[layer] for layer in sorted(by_next_block)}
    return dict(enumerate(decoder_arguments.get("deepstack_visual_embeds") or ()))
