"""Fit VTI on caption pairs that are derived from the model's own captions of training images."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from interp.benchmark.storage import get_entry_path, suppress_write_errors
from interp.data.coco import Coco, CocoSample
from interp.experiments.methods import Method, run_methods
from interp.experiments.result import BASELINE
from interp.hooked_vlm.arguments import build_examples
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.files import load_interventions, save_interventions
from interp.metrics.objects import CLASSES, find_mentions
from interp.mitigations.vti import VTI
from interp.mitigations.vti_directions import fit_vti
from interp.runs.options import RunOptions

MAX_IMAGE_COUNT = 70
"""The number of demonstration images in the paper."""
MASK_COUNT = 4
"""The authors average 50 masked copies per image, and each costs a pass of the vision tower."""
_SENTENCE = re.compile(r".+?(?:[.!?](?=\s|\Z)|\Z)", re.S)


def build_caption_pair(
    caption: str, image: CocoSample, images: Sequence[CocoSample]
) -> tuple[str, str] | None:
    """Return a faithful and a hallucinated version of `caption`, which differ only in one noun.

    The faithful one omits the sentences that name an absent object. In the hallucinated one, the
    last class that it names is replaced by the absent class that most often occurs with that class
    in `images`. The result is None if the faithful one names no object.
    """
    faithful = "".join(
        sentence
        for sentence in _SENTENCE.findall(caption)
        if all(mention.category in image.objects for mention in find_mentions(sentence))
    ).strip()
    mentions, absent_classes = find_mentions(faithful), sorted(CLASSES - image.objects)
    if not mentions or not absent_classes:
        return None
    category = mentions[-1].category
    counts = Counter(name for x in images if category in x.objects for name in x.objects)
    replacement, hallucinated = max(absent_classes, key=counts.__getitem__), faithful
    for mention in reversed(mentions):
        if mention.category == category:
            hallucinated = hallucinated[: mention.start] + replacement + hallucinated[mention.end :]
    return faithful, hallucinated


def load_or_fit_vti(model: HookedVLM, images: Coco, prompt: str, options: RunOptions) -> VTI:
    """Return VTI for the first `MAX_IMAGE_COUNT` of `images`, from the cache if it is there.

    Raises:
        ValueError: No caption names a present object, or the tower has no fixed grid of patches.
    """
    examples = build_examples(images[:MAX_IMAGE_COUNT], prompt)
    outputs = run_methods(model, examples, {BASELINE: Method()}, options)[BASELINE]
    pairs = [
        (image, *pair)
        for image, output in zip(images, outputs, strict=False)
        if (pair := build_caption_pair(output.text, image, images))
    ]
    if not pairs:
        raise ValueError(
            f"None of the {len(outputs)} training captions has a sentence that names only present "
            "objects, so there are no caption pairs. Pass more training images."
        )
    paired_images, faithful, hallucinated = zip(*pairs, strict=True)
    path = get_entry_path(
        "vti-{}.safetensors",
        model,
        build_examples(paired_images, prompt),
        Method(),
        options,
        (faithful, hallucinated, MASK_COUNT),
    )
    if path:
        with suppress(OSError, ValueError):  # A missing or corrupt entry is computed again.
            [stored] = load_interventions(path)
            if isinstance(stored, VTI):
                return stored
    vti = fit_vti(model, paired_images, faithful, hallucinated, prompt, mask_count=MASK_COUNT)
    if path:
        with suppress_write_errors():
            save_interventions(vti, path)
    return vti
