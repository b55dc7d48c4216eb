"""Average component effects over the object mentions of a data set."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import sparse, special
from tqdm import tqdm

from interp.attribution.component_effects import KEY_COLUMNS
from interp.attribution.components import Estimator, find_mention_starts
from interp.data.coco import CocoSample
from interp.data.images import ImageInput, get_image_keys
from interp.engine.requests import Generation
from interp.hooked_vlm.model import HookedVLM
from interp.latents.labels import Label

_COMPONENT_CHUNK_SIZE = 4096


def aggregate_component_effects(
    model: HookedVLM,
    generations: Iterable[Generation],
    *,
    label: Label | None = None,
    components: Any = ("head", "mlp"),
    baseline: str | ImageInput = "zero",
    roles: str | Iterable[str] | None = None,
    method: str = "gradient",
    steps: int = 10,
    progress: bool = True,
) -> pd.DataFrame:
    """Average each component's estimated effect on hallucinated and on faithful object mentions.

    A text contributes the first mention of each class. The metric is its log-probability.

    Args:
        model: The model that produced `generations`.
        generations: Texts about images from `load_coco`. With `label`, about any images.
        label: Maps a generation and its token texts to True (hallucinated), False (faithful) or
            None (skipped) per token, as in `collect_mentions`.
        components: As in `attribute_components`.
        baseline: As in `attribute_components`.
        roles: As in `attribute_components`.
        method: As in `attribute_components`.
        steps: As in `attribute_components`.
        progress: Show a progress bar after two seconds.

    Returns:
        A row per component, with the mean effects `hallucinated` and `faithful`, and their
        `difference`. Each has a 95% interval, `<name>_low` and `<name>_high`, which is clustered by
        image and holds for one component at a time. The rows are in increasing order of
        `difference`, so those that favor hallucinations come first. `attrs` has the counts.

    Raises:
        TypeError: An item is not a `Generation`, or `label` is None and an image has no annotation.
        ValueError: No token is labelled, or an argument is invalid.
    """
    estimator = Estimator.build(model, components, baseline, roles, method, steps)
    labelled = [(x, labels) for x in generations if (labels := label_tokens(model, x, label))]
    if not labelled:
        raise ValueError(
            "The generations have no object mention or labelled token. Pass longer texts or label=."
        )
    image_indices: dict[Hashable, int] = {}
    columns: dict[tuple[Any, ...], int] = {}
    observations = defaultdict(list)
    for generation, labels in tqdm(labelled, "Attributing", delay=2, disable=not progress):
        keys = get_image_keys(generation.image) or id(generation)
        image_index = image_indices.setdefault(keys, len(image_indices))
        replays = estimator.build_replays(model, generation)
        for token_index, is_hallucinated in labels.items():
            table = estimator.estimate(generation, replays, token_index).table
            rows = zip(*(table[name].tolist() for name in KEY_COLUMNS), strict=True)
            indices = np.array([columns.setdefault(row, len(columns)) for row in rows], np.int32)
            effects = table["estimated_effect"].to_numpy(np.float32)
            observations[is_hallucinated].append((image_index, indices, effects))
    shape = len(image_indices), len(columns)
    groups = [_sum_by_image(observations[x], shape) for x in (True, False)]
    result = pd.DataFrame(list(columns), columns=KEY_COLUMNS).astype(table[KEY_COLUMNS].dtypes)
    chunks = [
        _estimate_means([(x[:, start : start + _COMPONENT_CHUNK_SIZE], n) for x, n in groups])
        for start in range(0, len(columns), _COMPONENT_CHUNK_SIZE)
    ]
    result = result.join(pd.concat(chunks, ignore_index=True))
    result = result.sort_values(["difference", "hallucinated", "faithful"], ignore_index=True)
    result.attrs = {
        "image_count": len(image_indices),
        "hallucinated_count": len(observations[True]),
        "faithful_count": len(observations[False]),
    }
    return result


def label_tokens(model: HookedVLM, generation: Generation, label: Label | None) -> dict[int, bool]:
    """Map the index of each token to explain to whether it is hallucinated."""
    if not isinstance(generation, Generation):
        raise TypeError(f"generations must come from generate, got a {type(generation).__name__}.")
    token_texts = model.vocabulary.decode_incrementally(generation.token_ids)
    if label is not None:
        if len(labels := list(label(generation, token_texts))) != len(token_texts):
            raise ValueError(
                f"label returned {len(labels)} values for {len(token_texts)} tokens. Return one "
                "per token, with None to skip a token."
            )
        return {index: bool(value) for index, value in enumerate(labels) if value is not None}
    if not isinstance(image := generation.image, CocoSample):
        raise TypeError(
            f"generation.image is a {type(image).__name__}, which has no annotation. Use images "
            "from load_coco, or pass label=."
        )
    first_indices = {x.category: index for x, index in reversed(find_mention_starts(token_texts))}
    return {index: category not in image.objects for category, index in first_indices.items()}


def _sum_by_image(
    observations: list[tuple[int, np.ndarray, np.ndarray]], shape: tuple[int, int]
) -> tuple[sparse.csc_array, Float[np.ndarray, "image"]]:
    """Return the sum of the effects for each image and component, and each image's token count."""
    if not observations:
        return sparse.csc_array(shape), np.zeros(shape[0])
    image_indices, columns, effects = zip(*observations, strict=True)
    coordinates = np.repeat(image_indices, list(map(len, columns))), np.concatenate(columns)
    sums = sparse.csc_array((np.concatenate(effects, dtype=float), coordinates), shape)
    return sums, np.bincount(image_indices, minlength=shape[0])


def _estimate_means(groups: list[tuple[sparse.csc_array, np.ndarray]]) -> pd.DataFrame:
    """Return both groups' means and their difference, with cluster-robust t intervals.

    The degrees of freedom come from the images that hold a group's tokens, and for the difference
    from the group with fewer.
    """
    estimates = {}
    for name, (sparse_sums, counts) in zip(("hallucinated", "faithful"), groups, strict=True):
        sums, total = sparse_sums.toarray(), counts.sum() or np.nan
        means = sums.sum(0) / total
        estimates[name] = means, (sums - means * counts[:, None]) / total, np.count_nonzero(counts)
    first, second = estimates.values()
    estimates["difference"] = first[0] - second[0], first[1] - second[1], min(first[2], second[2])
    columns: dict[str, np.ndarray] = {}
    for name, (means, influences, image_count) in estimates.items():
        degrees = image_count - 1 if image_count > 1 else np.nan
        standard_errors = np.sqrt(image_count / degrees * np.square(influences).sum(0))
        margins = special.stdtrit(degrees, 0.975) * standard_errors
        columns |= {name: means, f"{name}_low": means - margins, f"{name}_high": means + margins}
    return pd.DataFrame(columns)
