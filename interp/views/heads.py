"""View of one layer's attention patterns."""

import io
from itertools import groupby

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from interp.backbones.chat import Messages, PromptText
from interp.backbones.prompts import Prompt
from interp.data.images import ImageInput
from interp.engine.requests import Generation
from interp.hooked_vlm.arguments import build_examples, parse_examples
from interp.hooked_vlm.continuations import Continuation
from interp.hooked_vlm.forward_inputs import Input
from interp.hooked_vlm.model import HookedVLM
from interp.utils.validation import validate_integer
from interp.views.heatmap import Series, build_shading, render_heatmap
from interp.views.page import View, encode_data_url
from interp.views.sequence import build_sequence_layout

_MAX_VALUE_COUNT = 1_500_000
"""The limit on the pixels of all thumbnails."""
_MAX_SCORE_COUNT = 80_000
"""Above this many weights, each head and token keeps only its top-k patches and tokens."""
_PATTERN_COLOR = (230, 140, 0)


@torch.no_grad()
def view_heads(
    model: HookedVLM,
    image: Input,
    layer: int,
    prompt: PromptText | Messages | None = None,
    *,
    continuation: Continuation = None,
    last: int = 96,
) -> View:
    """Render the attention pattern of each head in one layer.

    Selecting a head and a token shades the patches and tokens that it attends to. In a head's
    thumbnail, the positions of each image are merged into one group, as is the text before the
    `last` tokens. Attention is summed over a group's keys and averaged over its queries.

    Args:
        model: The model to run.
        image: The input, as in `HookedVLM.forward`. A generation runs with its interventions.
        layer: The index of the decoder block.
        prompt: The prompt, as in `HookedVLM.forward`.
        continuation: The start of the answer, as in `HookedVLM.forward`.
        last: The number of trailing text tokens that can be selected.

    Returns:
        The view.

    Raises:
        ValueError: If `layer` or `last` is out of range.
    """
    hook_name = (
        f"blocks.{validate_integer('layer', layer, high=model.cfg.n_layers - 1)}.attn.hook_pattern"
    )
    validate_integer("last", last, low=1, high=int((_MAX_VALUE_COUNT / model.cfg.n_heads) ** 0.5))
    sequence = model.prepare(image, prompt, continuation)
    _, cache = model.run_with_cache(
        sequence, interventions=getattr(image, "interventions", None), names_filter=hook_name
    )
    patterns = cache[hook_name][0].float().cpu()
    token_texts = model.vocabulary.decode_incrementally(sequence.token_ids)
    layout = build_sequence_layout(_get_images(model, image, prompt), sequence, token_texts, 0)
    queries = layout.text_positions[-last:] or [len(sequence) - 1]
    top_k = max(4, _MAX_SCORE_COUNT // (2 * len(queries) * len(patterns)))
    group_indices = torch.tensor(_group_positions(sequence.image_numbers, last))
    membership = torch.nn.functional.one_hot(group_indices).float()
    is_image = torch.tensor([index is not None for index in sequence.image_numbers])
    series = [
        Series(
            f"Head {head}",
            f"Attention of head {head} in layer {layer}, from the outlined token to each position.",
            {
                query: build_shading(
                    layout,
                    pattern[query, : query + 1],
                    top_k=top_k,
                    note=f"The image receives {pattern[query, is_image].sum():.0%}.",
                )
                for query in queries
            },
            _encode_pattern((membership / membership.sum(0)).T @ pattern @ membership),
        )
        for head, pattern in enumerate(patterns)
    ]
    title = f"Attention heads of layer {layer}"
    return render_heatmap(title, layout, series, {x: x for x in queries}, queries[-1])


def _get_images(model: HookedVLM, image: Input, prompt: PromptText | Messages | None) -> ImageInput:
    """Return the images of an input. A `Prompt` has no pixels, so its images are blank."""
    if isinstance(image, Prompt):
        return tuple(Image.new("RGB", processed.size, "gray") for processed in image.images)
    if isinstance(image, Generation):
        return image.image
    [(images, *_)] = parse_examples(model.backbone, build_examples([image], prompt))
    return images


def _encode_pattern(pattern: Float[Tensor, "query key"]) -> str:
    """Return a PNG data URL whose opacity is the square root of the attention."""
    image, buffer = Image.new("RGB", (len(pattern), len(pattern)), _PATTERN_COLOR), io.BytesIO()
    image.putalpha(Image.fromarray((255 * pattern.clamp(0, 1).sqrt()).nan_to_num().byte().numpy()))
    image.save(buffer, "PNG")
    return encode_data_url("image/png", buffer.getvalue())


def _group_positions(image_indices: list[int | None], last: int) -> list[int]:
    """Return the group index of each position."""
    position_images = list(image_indices)
    for image_index in set(image_indices) - {None}:  # Separator tokens belong to their image.
        start = image_indices.index(image_index)
        stop = len(image_indices) - image_indices[::-1].index(image_index)
        position_images[start:stop] = [image_index] * (stop - start)
    text_positions = [position for position, index in enumerate(position_images) if index is None]
    ungrouped_positions = set(text_positions[-last:])
    keys = [
        (image_index, position if position in ungrouped_positions else None)
        for position, image_index in enumerate(position_images)
    ]
    return [index for index, (_, group) in enumerate(groupby(keys)) for _ in group]
