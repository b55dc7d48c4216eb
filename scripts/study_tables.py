"""Build the study's tables from its results."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from interp.metrics.chair import Chair
from interp.metrics.intervals import Estimate, compute_changes

_BIN_WIDTH = 40
_NEGATION = re.compile(r"\b(no|not|without|neither|nor)\b[^.\n]*$", re.I)
_AMBIGUOUS_TERM_TEXT = """adult, baby, ball, bow, cab, calf, camper, computer, container, driver,
    female, fork, jet, liner, male, monitor, notebook, orange, passenger, patient, pickup, pitcher,
    plane, player, remote, seat, street light, streetlight, sub, telephone, tie, trolley, turkey,
    vessel, walker"""
_AMBIGUOUS_TERMS = frozenset(map(str.strip, _AMBIGUOUS_TERM_TEXT.split(",")))
"""CHAIR terms that often name something other than their class, as in "an orange cone"."""


def format_markdown(table):
    cells = table.map(lambda cell: f"{cell:.3g}" if isinstance(cell, float) else str(cell))
    lines = [list(table), ["---"] * table.shape[1], *cells.to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def build_score_table(result):
    return [
        {
            "Condition": row["condition"],
            "CHAIR_S": f"{row['chair_s']:.1f}",
            "Change": _format_change(row, "chair_s") if index else "",
            "CHAIR_I": f"{row['chair_i']:.1f}",
            "Recall": f"{row['recall']:.1f}",
            "Its change": _format_change(row, "recall") if index else "",
            "Length": f"{row['length']:.0f}",
            "Loops": f"{row['loop_rate']:.1f}",
            "Flag": row["flag"],
        }
        for index, row in result.table.iterrows()
    ]


def build_equal_length_table(result):
    return [
        {
            "Condition": row["condition"],
            "Length": f"{row['length']:.0f}",
            "CHAIR_S, baseline": f"{row['baseline_chair_s']:.1f}",
            "Change": _format_change(row, "chair_s"),
            "Recall, baseline": f"{row['baseline_recall']:.1f}",
            "Its change": _format_change(row, "recall"),
        }
        for _, row in result.equal_length[:2].iterrows()
    ]


def build_break_table(baseline):
    """Return the scores before and after the first line break, or only n=0 if there is none."""
    segments = baseline.split_at_line_break()
    if "after" not in segments:
        return pd.DataFrame({"part": ["before", "after"], "n": 0})
    change = segments["after"].change_from(segments["before"])
    rows = [{"part": name, **segments[name].scores} for name in ("before", "after")]
    table = pd.DataFrame(rows)[["part", "n", "chair_s", "chair_i", "recall", "length", "loop_rate"]]
    return table.assign(
        **{
            f"{score} change": ["", _format_change(change, score)]
            for score in ("chair_s", "chair_i")
        }
    )


def build_position_table(baseline):
    """Return the hallucination rate before and after the first break, per position bin.

    The last row is the Mantel-Haenszel risk difference, with a jackknife over images. It is
    omitted if too few images have mentions on both sides of a break in the same bin.
    """
    bin_count = 1 + max(caption.length for caption in baseline.captions) // _BIN_WIDTH
    counts = np.zeros((len(baseline.captions), bin_count, 2, 2))
    for caption_counts, caption in zip(counts, baseline.captions, strict=True):
        first_break_offset = len(caption.text.partition("\n")[0])
        for mention in caption.mentions:
            is_hallucinated = mention.category not in caption.truth
            caption_counts[
                mention.position // _BIN_WIDTH, int(mention.start > first_break_offset)
            ] += is_hallucinated, 1
    rows = [
        {
            "Words": f"{bin_index * _BIN_WIDTH} to {bin_index * _BIN_WIDTH + _BIN_WIDTH - 1}",
            **{
                segment: f"{100 * hallucinated / total:.1f} ({total:.0f})" if total else ""
                for segment, (hallucinated, total) in zip(
                    ("Before", "After"), bin_counts, strict=True
                )
            },
        }
        for bin_index, bin_counts in enumerate(counts.sum(0))
        if bin_counts.any()
    ]
    leave_one_out = _compute_risk_difference(counts.sum(0) - counts)
    if np.isnan(leave_one_out).any():
        return rows
    influence = (leave_one_out.mean() - leave_one_out) * (1 - 1 / len(counts))
    difference = Estimate(
        _compute_risk_difference(counts.sum(0)), influence, counts[..., 1].sum((1, 2))
    )
    formatted_difference = _format_change(compute_changes("chair_i", [difference])[0], "chair_i")
    return [
        *rows,
        {"Words": "after minus before, matched", "Before": "", "After": formatted_difference},
    ]


def build_truncation_table(baseline):
    return pd.DataFrame(baseline.compute_truncation_curve()[5:])[["length", "recall", "chair_s"]]


def is_unambiguous(text, mention):
    """Whether a mention claims that an object is present, in a word that has no other sense."""
    word = text[mention.start : mention.end].lower()
    is_ambiguous = not _AMBIGUOUS_TERMS.isdisjoint([word, word.removesuffix("s")])
    return not is_ambiguous and not _NEGATION.search(text[: mention.start])


def build_mention_subset_table(result, name):
    """Return CHAIR_S and recall on all mentions, and on the unambiguous ones."""
    rows = []
    for description, predicate in {"all": lambda *_: True, "unambiguous": is_unambiguous}.items():
        baseline, treatment = (
            Chair(
                [
                    replace(x, mentions=tuple(y for y in x.mentions if predicate(x.text, y)))
                    for x in result.chair[condition].captions
                ]
            )
            for condition in ("baseline", name)
        )
        rows += [
            {
                "Mentions": description,
                "Score": score,
                "Baseline": baseline.estimates[score],
                name: treatment.estimates[score],
                "Change": _format_change(treatment.change_from(baseline), score),
            }
            for score in ("chair_s", "recall")
        ]
    return rows


def build_benchmark_table(result):
    table = pd.DataFrame(build_score_table(result.captions)).set_index("Condition")
    columns = ["setting", "break_rate", "pope_accuracy", "times_baseline"]
    return table.join(result.table.set_index("condition").filter(columns)).reset_index()


def build_pope_table(result):
    """Return the mean over the three subsets, with the paired change in accuracy."""
    table = result.table.query("subset == 'mean'")
    return table[["condition", "n", "accuracy", "f1", "yes_ratio", "auroc", "unparsed"]].assign(
        change=[_format_change(row, "accuracy") for _, row in table.iterrows()]
    )


def _compute_risk_difference(counts):
    hallucinated_count, mention_count = counts[..., 0], counts[..., 1]
    total = np.maximum(mention_count.sum(-1), 1)
    differences = (
        hallucinated_count[..., 1] * mention_count[..., 0]
        - hallucinated_count[..., 0] * mention_count[..., 1]
    ) / total
    with np.errstate(invalid="ignore"):  # NaN if no bin has mentions on both sides.
        return 100 * differences.sum(-1) / (mention_count.prod(-1) / total).sum(-1)


def _format_change(row, score):
    change, low, high = (row[f"{score}_change{suffix}"] for suffix in ("", "_low", "_high"))
    return f"{change:+.1f} ({low:+.1f} to {high:+.1f})"
