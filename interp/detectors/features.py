"""The scores and activations of each object mention, from one replay of each generation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm import tqdm

from interp.data.coco import CocoSample
from interp.data.images import split_images
from interp.detectors.mentions import iter_replayed_mentions
from interp.detectors.methods import DETECTORS, ReplayedMentions
from interp.engine.requests import Generation
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.layers import DepthRange, resolve_layers
from interp.utils.storage import PathLike, hash_values
from interp.utils.tensor_files import load_saved_file, write_tensor_file

QUESTION = "Is there {} in the image? Answer yes or no."
PROBE_LAYER = DepthRange(14 / 32, 15 / 32)
"""The probe reads the output of block 14 of 32."""
_DIGEST_LENGTH = 16
_HEADER_KEY = "interp_mention_features"
_MENTION_COLUMNS = {
    "generation_index": "int64",
    "image_id": "Int64",
    "image_digest": "str",
    "category": "str",
    "word": "str",
    "token_index": "int64",
    "is_first": "bool",
}


@dataclass(frozen=True, eq=False)
class MentionFeatures:
    """Everything that a probe reads, for each object mention.

    Attributes:
        table: The result of `detect_hallucinations`, without the `probe` column.
        activations: The residual stream that predicts each mention, in the order of `table`.
        settings: The model's name and the yes/no question, which a probe must match.
    """

    table: pd.DataFrame = field(repr=False)
    activations: Float[Tensor, "mention d_model"] = field(repr=False)
    settings: dict[str, str]

    def __len__(self) -> int:
        return len(self.table)

    def save(self, path: PathLike) -> Path:
        """Write the features as a safetensors file, for `load_mention_features`.

        Args:
            path: The file to write.

        Returns:
            The file's path.
        """
        columns = self.table.astype(object).where(self.table.notna(), None).to_dict("list")
        header = {"columns": columns, "settings": self.settings}
        return write_tensor_file(path, _HEADER_KEY, header, {"activations": self.activations})


def load_mention_features(path: PathLike) -> MentionFeatures:
    """Read a file that `MentionFeatures.save` wrote.

    Args:
        path: The file.

    Returns:
        The features.

    Raises:
        ValueError: The file is corrupt, or is of another kind.
    """
    header, tensors = load_saved_file(path, _HEADER_KEY, "MentionFeatures.save")
    table = _convert_columns(pd.DataFrame(header["columns"]))
    return MentionFeatures(table, tensors["activations"], header["settings"])


def collect_mention_features(
    model: HookedVLM,
    generations: Generation | Iterable[Generation],
    *,
    question: str = QUESTION,
    progress: bool = True,
) -> MentionFeatures:
    """Replay each generation once, for every detector's scores and the probe's activations.

    Args:
        model: The model that produced `generations`.
        generations: As in `detect_hallucinations`.
        question: As in `detect_hallucinations`.
        progress: Show a progress bar after two seconds.

    Returns:
        The features, for `fit_probe` and `HallucinationProbe.predict`.

    Raises:
        TypeError: An item is not a `Generation`.
        ValueError: A generation has no image, or `question` is invalid.
    """
    items = validate_generations(generations)
    return compute_features(model, items, list(DETECTORS), question, progress)


@torch.no_grad()
def compute_features(
    model: HookedVLM,
    generations: Sequence[Generation],
    detectors: Sequence[str],
    question: str,
    progress: bool,
) -> MentionFeatures:
    """Return the features, with a column for each of `detectors`."""
    if "yes_no" in detectors:
        _validate_question(model, question)
    [layer, *_] = resolve_layers(PROBE_LAYER, model.cfg.n_layers)
    records: list[dict[str, Any]] = []
    activations = [torch.empty(0, model.cfg.d_model)]
    replays = iter_replayed_mentions(model, generations, detectors, [layer], question)
    for index, mentions in tqdm(
        replays, "Detecting", len(generations), delay=2, disable=not progress
    ):
        records += _build_records(index, generations[index], mentions, detectors)
        activations.append(mentions.get_states(layer).float().cpu())
    columns = [*_MENTION_COLUMNS, *detectors, *["hallucinated"] * has_labels(generations)]
    table = _convert_columns(pd.DataFrame(records, columns=columns))
    table = table.sort_values("generation_index", kind="stable")
    return MentionFeatures(
        table.reset_index(drop=True),
        torch.cat(activations)[table.index.tolist()],
        build_settings(model, question),
    )


def build_settings(model: HookedVLM, question: str) -> dict[str, str]:
    """Return `MentionFeatures.settings`."""
    return {"model": model.cfg.model_name, "question": question}


def has_labels(generations: Sequence[Generation]) -> bool:
    """Whether the mentions of any generation can be labelled."""
    return any(_get_objects(generation) is not None for generation in generations)


def _build_records(
    index: int, generation: Generation, mentions: ReplayedMentions, detectors: Sequence[str]
) -> list[dict[str, Any]]:
    scores = {name: DETECTORS[name].compute_scores(mentions).tolist() for name in detectors}
    objects, [image, *other_images] = _get_objects(generation), split_images(generation.image)
    categories = [span.category for span in mentions.spans]
    digest = hash_values(*((x.source or x).digest for x in mentions.replay.sequence.images))
    return [
        {
            "generation_index": index,
            "image_id": None if other_images else getattr(image, "image_id", None),
            "image_digest": digest[:_DIGEST_LENGTH],
            "category": span.category,
            "word": span.word,
            "token_index": span.token_indices[0] - len(generation.continuation),
            "is_first": categories.index(span.category) == row,
            **{name: values[row] for name, values in scores.items()},
            "hallucinated": None if objects is None else span.category not in objects,
        }
        for row, span in enumerate(mentions.spans)
    ]


def _convert_columns(table: pd.DataFrame) -> pd.DataFrame:
    dtypes = _MENTION_COLUMNS | {name: "float64" for name in DETECTORS if name in table}
    if "hallucinated" in table:
        dtypes["hallucinated"] = "boolean" if table["hallucinated"].hasnans else "bool"
    return table.astype(dtypes)


def _get_objects(generation: Generation) -> frozenset[str] | None:
    """Return the classes in any of the generation's images, or None if one has no labels."""
    images = split_images(generation.image)
    labelled = [image.objects for image in images if isinstance(image, CocoSample)]
    return frozenset().union(*labelled) if len(labelled) == len(images) else None


def validate_generations(generations: Any) -> list[Generation]:
    """Return one generation or several as a list, or raise if one cannot be scored."""
    items = list(generations) if isinstance(generations, Iterable) else [generations]
    for index, item in enumerate(items):
        if not isinstance(item, Generation):
            raise TypeError(
                f"generations[{index}] is a {type(item).__name__}, not a Generation. Pass the "
                "result of model.generate, or for given texts that of model.score_continuations."
            )
        if not split_images(item.image):
            raise ValueError(
                f"generations[{index}] has no image, so its objects cannot be verified. Remove it."
            )
    return items


def _validate_question(model: HookedVLM, question: str) -> None:
    if not isinstance(question, str) or question.count("{}") != 1:
        raise ValueError(f"question must contain {{}} exactly once, got {question!r}.")
    model.backbone.tokenize(question, 1)  # Raises if the question is invalid for the model.
