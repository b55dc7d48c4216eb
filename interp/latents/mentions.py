"""Residual-stream activations at object words, labelled as hallucinated or faithful."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.core.hook_sites import RecordKey, is_decoder_site
from interp.core.tokens import CAPTION_PROMPT, Role, get_position_shift
from interp.data.arguments import ExampleInputs
from interp.data.coco import CocoSample
from interp.data.images import get_image_keys
from interp.engine.requests import Generation
from interp.hooked_vlm.arguments import Prompts
from interp.hooked_vlm.model import HookedVLM
from interp.latents.labels import Label
from interp.latents.store import ActivationStore, prepare_recorded_generations, resolve_record_key
from interp.latents.words import find_mention_tokens
from interp.runs.options import DecodingRunKwargs


class Mentions:
    """One activation vector per object word, with its label and image id.

    The two labels may also denote any other two groups of tokens.

    Args:
        activations: A `[mention, d_model]` tensor or array.
        hallucinated: For each mention, whether its object is absent from the image.
        image_ids: The image id of each mention.
        categories: The COCO class of each mention, if known.
        layer: The block whose output `activations` is, or the name of its hook point, if known.
        positions: The index of each mention among its caption's tokens, if known.
        read_position: The `position` argument of `collect_mentions`, if known.

    Raises:
        ValueError: The shapes are inconsistent, a label is not boolean, or an activation is not
            finite.
    """

    def __init__(
        self,
        activations: Any,
        hallucinated: Any,
        image_ids: Any,
        categories: Sequence[str] | None = None,
        layer: RecordKey | None = None,
        positions: Sequence[int] | None = None,
        read_position: str | None = None,
    ) -> None:
        self.activations: Float[Tensor, "mention d_model"] = (
            torch.as_tensor(activations).detach().cpu()
        )
        self.image_ids: Int[Tensor, "mention"] = torch.as_tensor(image_ids).cpu().long()
        labels = torch.as_tensor(hallucinated).cpu()
        self.hallucinated: Bool[Tensor, "mention"] = labels.bool()
        self.categories = None if categories is None else list(categories)
        self.layer = layer
        self.read_position = read_position
        self.positions = None if positions is None else list(map(int, positions))
        shapes = [list(tensor.shape) for tensor in (self.activations, labels, self.image_ids)]
        if len(shapes[0]) != 2 or not shapes[0][:1] == shapes[1] == shapes[2]:
            raise ValueError(
                "activations, hallucinated and image_ids must be [n, d_model], [n] and [n], "
                f"got {shapes}."
            )
        if any(
            values is not None and len(values) != len(self)
            for values in (self.categories, self.positions)
        ):
            raise ValueError(
                f"categories and positions must each have length {len(self)}, or be None."
            )
        if (labels != self.hallucinated).any():
            raise ValueError("hallucinated must contain only True and False, or 1 and 0.")
        if not all(chunk.isfinite().all() for chunk in self.activations.split(4096)):
            raise ValueError(
                "activations contains NaN or infinity. Check the run that produced it."
            )

    @classmethod
    def from_coco_caption(
        cls, model: HookedVLM, generation: Generation, layer: RecordKey, position: str = "predict"
    ) -> "Mentions":
        """Collect the single-token object mentions in the caption of a COCO image.

        Args:
            model: The model that produced `generation`.
            generation: A caption that was generated with `record=layer`.
            layer: The block whose output is read, or the name of another hook point.
            position: As in `collect_mentions`.

        Returns:
            The mentions, labelled by the image's ground truth.

        Raises:
            TypeError: `generation.image` is not a `CocoSample`.
        """
        image = generation.image
        if not isinstance(image, CocoSample):
            raise TypeError(
                f"generation.image must be a CocoSample from load_coco, got {type(image).__name__}."
            )
        mention_tokens = find_mention_tokens(
            model.vocabulary.decode_incrementally(generation.token_ids)
        )
        categories_by_position = {
            tokens[0]: mention.category for mention, tokens in mention_tokens if len(tokens) == 1
        }
        is_hallucinated = [
            category not in image.objects for category in categories_by_position.values()
        ]
        return cls(
            _get_generated_states(generation, layer, position)[list(categories_by_position)],
            is_hallucinated,
            [image.image_id] * len(categories_by_position),
            list(categories_by_position.values()),
            layer,
            list(categories_by_position),
            position,
        )

    @classmethod
    def from_label_function(
        cls,
        model: HookedVLM,
        generation: Generation,
        layer: RecordKey,
        label: Label,
        image_id: int,
        position: str = "predict",
    ) -> "Mentions":
        """Collect the generated tokens that `label` maps to True or False.

        Args:
            model: The model that produced `generation`.
            generation: A text that was generated with `record=layer`.
            layer: The block whose output is read, or the name of another hook point.
            label: Maps the generation and its token texts to True, False or None per token.
            image_id: The image id to assign to every mention.
            position: As in `collect_mentions`.

        Returns:
            The labelled tokens, without categories.

        Raises:
            ValueError: `label` does not return one value per token.
        """
        token_texts = model.vocabulary.decode_incrementally(generation.token_ids)
        labels = list(label(generation, token_texts))
        if len(labels) != len(token_texts):
            raise ValueError(
                f"label returned {len(labels)} values for {len(token_texts)} tokens. Return one "
                "per token, with None to exclude a token."
            )
        positions = [index for index, value in enumerate(labels) if value is not None]
        states = _get_generated_states(generation, layer, position)[positions]
        return cls(
            states,
            [labels[index] for index in positions],
            [image_id] * len(positions),
            None,
            layer,
            positions,
            position,
        )

    @classmethod
    def concatenate(cls, batches: Sequence["Mentions"]) -> "Mentions":
        """Concatenate sets of mentions from one layer.

        Args:
            batches: The sets, in order.

        Returns:
            All mentions. `categories` and `positions` are None unless every set has them.

        Raises:
            ValueError: `batches` is empty, or has several layers.
        """
        if len({batch.layer for batch in batches}) != 1:
            raise ValueError(
                "batches must be non-empty and from one layer, got layers "
                f"{[batch.layer for batch in batches]}."
            )
        read_positions = {batch.read_position for batch in batches}
        has_positions = all(batch.positions is not None for batch in batches)
        has_categories = all(batch.categories is not None for batch in batches)
        return cls(
            torch.cat([batch.activations for batch in batches]),
            torch.cat([batch.hallucinated for batch in batches]),
            torch.cat([batch.image_ids for batch in batches]),
            [name for batch in batches for name in batch.categories or ()]
            if has_categories
            else None,
            batches[0].layer,
            [index for batch in batches for index in batch.positions or ()]
            if has_positions
            else None,
            read_positions.pop() if len(read_positions) == 1 else None,
        )

    def __len__(self) -> int:
        return len(self.activations)

    def __repr__(self) -> str:
        hallucinated_count, image_count = int(self.hallucinated.sum()), len(self.image_ids.unique())
        return (
            f"Mentions({hallucinated_count} hallucinated and {len(self) - hallucinated_count} "
            f"faithful, in {image_count} images)"
        )


def collect_mentions(
    model: HookedVLM,
    images: ExampleInputs | ActivationStore,
    layer: int | None = None,
    *,
    hook: str = "resid_post",
    position: str = "predict",
    label: Label | None = None,
    prompt: Prompts = CAPTION_PROMPT,
    **options: Unpack[DecodingRunKwargs],
) -> Mentions:
    """Caption images, and collect a hook point's activation at each single-token object word.

    Activations are written to the cache directory, so an interrupted call resumes.

    Args:
        model: The model to run.
        images: Images from `load_coco`, examples with such images, or an `ActivationStore`. With
            `label`, any images or examples.
        layer: The block. It may be omitted for a store, or for a full name as `hook`.
        hook: A hook point of the decoder, by its short name, such as "mlp_out", or its full name.
        position: "predict" reads the preceding position, whose logits selected the word and which
            steering can affect. "hold" reads the position of the word itself.
        label: A function, such as `after_break`, that labels tokens instead of the ground truth.
        prompt: The prompt of each input that has none.
        **options: The fields of `interp.RunOptions`.

    Returns:
        The mentions, in the order of `images`.

    Raises:
        TypeError: `label` is None and an image is not a `CocoSample`.
        ValueError: `images` is empty, `layer` or `position` is invalid, or `prompt` or `options` is
            passed with a store.
    """
    get_position_shift(position)
    if isinstance(images, ActivationStore) and layer is None and hook == "resid_post":
        hook = images.hook_name
    if not is_decoder_site(str(key := resolve_record_key(model, hook, layer))):
        raise ValueError(
            f"{key} has a row per patch, and none for a word, so it has no mentions. Pass a hook "
            "point of the decoder, or find latents of this one with index_latents."
        )
    requests, generations = prepare_recorded_generations(
        model, images, key, (Role.PROMPT, Role.GENERATED), prompt, options, store=True
    )
    if label is None and not all(isinstance(request.image, CocoSample) for request in requests):
        raise TypeError(
            "Detecting hallucinations needs labels. Pass images from load_coco, or a label "
            "function."
        )
    # Each text-only example counts as an image of its own.
    keys = [get_image_keys(request.image) or index for index, request in enumerate(requests)]
    image_ids = {key: index for index, key in enumerate(keys)}
    batches = {
        index: Mentions.from_label_function(
            model, generation, key, label, image_ids[keys[index]], position
        )
        if label
        else Mentions.from_coco_caption(model, generation, key, position)
        for index, generation in generations
    }
    return Mentions.concatenate([batches[index] for index in sorted(batches)])


def _get_generated_states(
    generation: Generation, layer: RecordKey, position: str
) -> Float[Tensor, "token d_model"]:
    return (
        generation.predicting(layer) if get_position_shift(position) else generation.holding(layer)
    )
