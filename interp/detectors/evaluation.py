"""The AUROC of each detector, with intervals that are clustered by image."""

from collections.abc import Iterable

import pandas as pd

from interp.detectors.detect import DETECTOR_NAMES
from interp.metrics.auroc import estimate_auroc, summarize_auroc


def evaluate_detectors(
    scores: pd.DataFrame, detectors: str | Iterable[str] | None = None
) -> pd.DataFrame:
    """Compute how well each detector separates hallucinated from faithful mentions.

    Args:
        scores: The result of `detect_hallucinations`, or some of its rows. Rows without a label
            are ignored.
        detectors: The columns to evaluate, which may include your own. A higher value must mean a
            likelier hallucination. The default is every built-in detector in `scores`.

    Returns:
        A row per detector. `auroc` is from 0 to 1, with chance at 0.5, and `auroc_low` and
        `auroc_high` are its 95% interval. `within_class_auroc` compares only mentions of one
        class, so knowing which classes are often hallucinated does not raise it. A column with a
        missing score gives NaN. `attrs` has the counts.

    Raises:
        ValueError: A column is missing, or `scores` lacks one of the two labels.
    """
    if "hallucinated" not in scores:
        raise ValueError("scores has no hallucinated column. Use images from load_coco, or add it.")
    if detectors is None:
        detectors = [name for name in DETECTOR_NAMES if name in scores]
    names = [detectors] if isinstance(detectors, str) else list(detectors)
    if missing := [name for name in (*names, "image_digest", "category") if name not in scores]:
        raise ValueError(f"scores has no column {missing[0]!r}. It has {list(scores.columns)}.")
    scores = scores[scores["hallucinated"].notna()]
    labels, digests = scores["hallucinated"].to_numpy(bool), scores["image_digest"].to_numpy()
    counts = {"hallucinated_count": int(labels.sum()), "faithful_count": int((~labels).sum())}
    if not all(counts.values()):
        raise ValueError(f"An AUROC needs mentions of both labels, got {counts}. Use more images.")
    strata_by_name = {"auroc": None, "within_class_auroc": pd.factorize(scores["category"])[0]}
    rows: dict[str, dict[str, float]] = {name: {} for name in names}
    for name, row in rows.items():
        for column, strata in strata_by_name.items():
            estimate = estimate_auroc(labels, scores[name].to_numpy(float), digests, strata)
            row |= summarize_auroc(estimate, column)
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("detector")
    table.attrs = {"image_count": len(set(digests)), **counts}
    return table
