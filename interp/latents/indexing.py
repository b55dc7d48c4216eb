"""Create a `LatentIndex`, from images or from a file."""

from typing import Any, Unpack

from interp.core.hook_sites import is_decoder_site
from interp.core.sae_encoding import (
    validate_sae_model,
)
from interp.core.tokens import CAPTION_PROMPT, NON_SYSTEM_ROLES
from interp.data.images import split_images
from interp.hooked_vlm.model import HookedVLM
from interp.latents.examples import Examples
from interp.latents.index import LatentIndex
from interp.latents.index_files import read_index_file
from interp.latents.store import (
    RecordingInputs,
    prepare_recorded_generations,
)
from interp.runs.options import DecodingRunKwargs, RunOptions
from interp.utils.storage import PathLike
from interp.utils.validation import validate_integer


def index_latents(
    model: HookedVLM,
    sae: Any,
    images: RecordingInputs,
    *,
    examples: int = 10,
    prompt: str = CAPTION_PROMPT,
    **options: Unpack[DecodingRunKwargs],
) -> LatentIndex:
    """Caption images, and accumulate every latent's statistics and top examples in one pass.

    Args:
        model: The model to run.
        sae: An SAE of any hook point, or a transcoder.
        images: The images, one per prompt; their generations; or an `ActivationStore` of the SAE's
            input.
        examples: The number of text examples, and of image examples, per latent. One image
            contributes at most one of each kind.
        prompt: The prompt for every image.
        **options: The fields of `interp.RunOptions`. A run is resumable only with `store=True`.

    Returns:
        The index.

    Raises:
        ValueError: `sae` does not match the model, `examples` is not from 1 to 100, a prompt has
            several images, or `prompt` or a decoding option is passed with generated texts.
    """
    layer = validate_sae_model(sae, model)
    # The activations of the vision tower and the projector do not depend on the text.
    token_count = RunOptions.max_new_tokens if is_decoder_site(str(layer)) else 1
    accumulator = Examples.empty(
        sae.cfg.d_sae, validate_integer("examples", examples, low=1, high=100)
    )
    requests, generations = prepare_recorded_generations(
        model, images, layer, NON_SYSTEM_ROLES, prompt, options, False, token_count
    )
    if any(len(split_images(request.image)) > 1 for request in requests):
        raise ValueError(
            "index_latents supports one image per prompt, but an item of images has several. Pass "
            "a flat list of images."
        )
    for index, generation in generations:
        accumulator.add(sae, layer, index, generation)
    return LatentIndex(model, sae, accumulator, [request.image for request in requests])


def load_index(
    path: PathLike, model: HookedVLM, sae: Any, *, image_directory: PathLike | None = None
) -> LatentIndex:
    """Read a file that `LatentIndex.save` wrote.

    Args:
        path: The file.
        model: The model that was indexed.
        sae: The SAE that was indexed.
        image_directory: The directory that now contains the images, if they have moved.

    Returns:
        The index, with each image as a path.

    Raises:
        ValueError: The file is corrupt or of another kind, or it indexes another SAE.
        NotADirectoryError: `image_directory` is not a directory.
    """
    validate_sae_model(sae, model)
    return LatentIndex(model, sae, *read_index_file(path, sae, image_directory))
