"""What a decoder's own forward pass does around its blocks, which the layer loop repeats."""

from typing import Literal, NamedTuple

from interp.core.attention_rule import AttentionRule

BidirectionalScope = Literal["images", "prompt"] | None


class DecoderBehavior(NamedTuple):
    """`calibrate_backbone` reads these from a pass through the transformers model."""

    attention_rules: tuple[AttentionRule, ...]
    """One for each block."""
    bidirectional_scope: BidirectionalScope = None
    """What attends in both directions: each image (Gemma 3), or the prompt (PaliGemma)."""
    deepstack_layers: tuple[int, ...] = ()
    """The blocks that are each followed by an addition of image features, in ascending order."""
    position_axis_count: int = 0
    """The number of axes of a multimodal rotary embedding, or 0 for a plain one."""
    first_position_id: int = 0
    needs_whole_prompt: bool = False
    """Whether the processor rewrites the text around an image, as that of Idefics2 does."""
    logit_scale: float = 1.0
    """The factor on the output of the language model head, before any cap."""
    logit_softcap: float | None = None
