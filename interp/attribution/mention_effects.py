"""The effect of each component on each object mention of a data set."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
from tqdm import tqdm

from interp.attribution.component_effects import KEY_COLUMNS
from interp.attribution.component_means import label_tokens
from interp.attribution.components import Estimator
from interp.engine.requests import Generation
from interp.hooked_vlm.model import HookedVLM


def attribute_mentions(
    model: HookedVLM,
    generations: Iterable[Generation],
    components: Any,
    *,
    roles: str | Iterable[str] | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Estimate how zero ablation of each component changes each mention's log-probability.

    A text contributes the first mention of each class, at one forward and one backward pass each.

    Args:
        model: The model that produced `generations`.
        generations: Texts about images from `load_coco`.
        components: As in `attribute_components`, such as one SAE or a list of them.
        roles: As in `attribute_components`.
        progress: Show a progress bar after two seconds.

    Returns:
        The rows of each mention's `ComponentEffects.table`, with its `generation_index`,
        `image_id`, `token_index` and `hallucinated`, for `effects=` of `score_latents` and
        `cross_validate_latents`.

    Raises:
        TypeError: An item is not a `Generation`, or its image has no annotation.
        ValueError: No text has a mention, or an argument is invalid.
    """
    estimator = Estimator.build(model, components, "zero", roles, "gradient", 1)
    labelled: list[tuple[int, Any, dict[int, bool]]] = [
        (index, generation, labels)
        for index, generation in enumerate(generations)
        if (labels := label_tokens(model, generation, None))
    ]
    if not labelled:
        raise ValueError("The generations have no object mention. Pass longer texts.")
    tables = []
    for index, generation, labels in tqdm(labelled, "Attributing", delay=2, disable=not progress):
        replays = estimator.build_replays(model, generation)
        for token_index, is_hallucinated in sorted(labels.items()):
            table = estimator.estimate(generation, replays, token_index).table
            tables.append(
                table[[*KEY_COLUMNS, "estimated_effect"]].assign(
                    generation_index=index,
                    image_id=generation.image.image_id,
                    token_index=token_index,
                    hallucinated=is_hallucinated,
                )
            )
    return pd.concat(tables, ignore_index=True)
