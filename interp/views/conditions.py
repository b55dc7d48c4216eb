"""Side-by-side view of the generations of several conditions for one image."""

from collections.abc import Mapping, Sequence
from typing import Any

from interp.core.tokens import get_common_prefix_length
from interp.data.coco import CocoSample
from interp.data.images import ImageInput, get_image_keys, load_images
from interp.engine.requests import Generation
from interp.hooked_vlm.model import HookedVLM
from interp.utils.validation import validate_integer
from interp.views.page import View
from interp.views.sequence import EncodedImage, annotate_tokens, encode_image, validate_generation


def view_conditions(
    model: HookedVLM, conditions: Any | Mapping[str, Generation], photo: int = 0
) -> View:
    """Render each condition's text side by side, starting where the texts diverge.

    The prefix that a text has in common with the first text is dimmed.

    Args:
        model: The model whose vocabulary decodes the tokens.
        conditions: The result of `compare` or a sweep, or a mapping of names to generations.
        photo: The index of the image in the result. Ignored for a mapping.

    Returns:
        The view.

    Raises:
        TypeError: If `conditions` is neither a result nor a mapping of generations.
        ValueError: If `photo` is out of range, or the mapping is empty or has different images.
    """
    if isinstance(conditions, Mapping):
        for generation in conditions.values():
            validate_generation(generation)
        image_keys = {get_image_keys(generation.image) for generation in conditions.values()}
        if len(image_keys) != 1:
            raise ValueError(
                "conditions must contain one or more generations for the same image, got "
                f"{len(image_keys)} distinct images."
            )
        image = next(iter(conditions.values())).image
    elif hasattr(conditions, "generations"):
        image_index = validate_integer("photo", photo, high=len(conditions.photos) - 1)
        image = conditions.photos[image_index]
        conditions = {
            name: generations[image_index] for name, generations in conditions.generations.items()
        }
    else:
        raise TypeError(
            "conditions must be the result of compare or a sweep, or a mapping such as "
            f'{{"baseline": generation}}, got {type(conditions).__name__}.'
        )
    token_ids = {name: [*x.continuation, *x.token_ids] for name, x in conditions.items()}
    return render_comparison(model, image, list(map(encode_image, load_images(image))), token_ids)


def render_comparison(
    model: HookedVLM,
    image: ImageInput,
    encoded_images: Sequence[EncodedImage],
    token_ids: Mapping[str, Sequence[int]],
) -> View:
    """Render the images, and the texts that have `token_ids`."""
    return View.render(
        "conditions.html",
        "Conditions",
        images=encoded_images,
        is_labelled=isinstance(image, CocoSample),
        comparison=build_comparison(model, image, token_ids),
    )


def build_comparison(
    model: HookedVLM,
    image: ImageInput,
    token_ids: Mapping[str, Sequence[int]],
    start: int | None = None,
) -> dict[str, Any]:
    """Return the argument of the `render_comparison` macro.

    The columns begin at token `start`, or by default where the texts diverge.
    """
    sequences = list(map(list, token_ids.values()))
    columns = [
        {
            "name": name,
            "common_prefix_length": get_common_prefix_length([ids, sequences[0]]) if index else 0,
            "tokens": annotate_tokens(image, model.vocabulary.decode_incrementally(ids)),
        }
        for index, (name, ids) in enumerate(zip(token_ids, sequences, strict=True))
    ]
    if start is None:
        start = get_common_prefix_length(sequences) if len(sequences) > 1 else 0
    all_equal = len(sequences) > 1 and all(ids == sequences[0] for ids in sequences)
    return {"columns": columns, "start": start, "all_equal": all_equal}
