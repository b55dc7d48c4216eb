"""A benchmark as one HTML page, built from the report's components."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from interp.benchmark.tuning import SCORE_COLUMNS, TUNING_RULE
from interp.experiments.pope_result import PopeResult
from interp.experiments.report import encode_figure, flatten_settings, summarize_settings
from interp.experiments.report_examples import build_example_section
from interp.experiments.report_finding import SELECTION_NOTE, Finding, describe_finding
from interp.experiments.report_table import build_table_section, build_text_column
from interp.experiments.result import BASELINE, Result
from interp.metrics.base import Score, define_percentage
from interp.metrics.chair_metric import CHAIR_SCORES
from interp.metrics.pope import POPE_SCORES
from interp.metrics.text_scores import TEXT_SCORES
from interp.plots.results import plot_table
from interp.plots.tradeoff import plot_tradeoff
from interp.views.page import View

FAILED_FLAG = "failed"
_SELECTION_NOTE = "It is the best of these rows. The settings were selected on other images."
_SCORES = {
    **CHAIR_SCORES,
    **TEXT_SCORES,
    **{f"pope_{name}": replace(x, label=f"POPE {x.label}") for name, x in POPE_SCORES.items()},
    "baseline_cut_chair_s": define_percentage(
        "Truncated baseline", "The baseline's CHAIR_S at this row's caption lengths.", None
    ),
    "break_rate": define_percentage("Paragraph breaks", "Captions with a line break.", None),
    "seconds": Score("Time", "Wall-clock time per caption.", False, unit="s"),
    "times_baseline": Score("Relative time", "The time divided by the baseline's.", False),
    "loss": Score("Loss", "The loss of the tuning rule.", False, unit="points"),
}


def render_page(
    table: pd.DataFrame,
    tuning: pd.DataFrame,
    captions: Result,
    pope: PopeResult | None,
    max_examples: int,
) -> View:
    """Render the fields of a `BenchmarkResult`."""
    scored, methods = table[table["flag"] != FAILED_FLAG], table[table["control"] == ""]
    finding = _describe_benchmark(table)
    curve = pd.DataFrame(captions.chair[BASELINE].compute_truncation_curve())
    figures = {
        "CHAIR_S against recall": plot_tradeoff(
            scored,
            curve,
            CHAIR_SCORES,
            named_conditions=methods["condition"].tolist(),
            intervals=False,
        ),
        "CHAIR_S by method": plot_table(scored, {}, {"chair_s": CHAIR_SCORES["chair_s"]}),
    }
    hallucination = _build_section(
        table,
        chair_s=True,
        recall=True,
        failure_rate=True,
        chair_i=False,
        baseline_cut_chair_s=False,
        keep_flags=True,
    )
    scored_methods = scored[scored["control"] == ""]
    return View.render(
        "benchmark.html",
        f"Benchmark on {len(captions.examples):,} test images",
        summary=summarize_settings(captions.settings),
        finding=finding,
        plots=[encode_figure(figure, description) for description, figure in figures.items()],
        methods=methods[1:].to_dict("records"),
        hallucination=hallucination,
        controls=_build_control_section(scored),
        text=_build_section(
            scored, length=True, loop_rate=True, break_rate=True, degenerate_rate=False
        ),
        pope=pope
        and _build_section(scored_methods, pope_accuracy=True, pope_f1=True, pope_yes_ratio=False),
        pope_image_count=pope and pope.answers["image_id"].nunique(),
        time="seconds" in table
        and _build_section(scored_methods, seconds=False, times_baseline=False),
        tuning=len(tuning) and _build_tuning_section(tuning),
        tuning_rule=TUNING_RULE,
        benchmark=captions.settings.get("benchmark", {}),
        examples=build_example_section(captions, "chair_s", finding.conditions, max_examples),
        settings=list(flatten_settings(captions.settings)),
    )


def _describe_benchmark(table: pd.DataFrame) -> Finding:
    is_failed = table["flag"] == FAILED_FLAG
    names = ("chair_s", "failure_rate", "recall", "length", "loop_rate")
    finding = describe_finding(table[~is_failed], "chair_s", {x: _SCORES[x] for x in names})
    notes = [_SELECTION_NOTE if note == SELECTION_NOTE else note for note in finding.notes]
    if is_failed.any():
        notes.append(f"Could not be run: {', '.join(table['condition'][is_failed])}.")
    # Methods come first, since the page has examples for only the first few conditions.
    controls = set(table["condition"][table["control"] != ""])
    return Finding(finding.headline, notes, sorted(finding.conditions, key=controls.__contains__))


def _build_section(
    table: pd.DataFrame, *, keep_flags: bool = False, **has_change: bool
) -> dict[str, Any]:
    """Return a table of the named scores, some with their change, in the order of `table`."""
    order, columns = table["condition"].tolist(), []
    for name, includes_change in has_change.items():
        section = build_table_section(table.assign(flag=""), {name: _SCORES[name]}, order)
        level, *changes = section["columns"]
        # The page explains the changes once.
        columns += [level, *(x | {"description": ""} for x in changes if includes_change)]
    section = build_table_section(table if keep_flags else table.assign(flag=""), {}, order)
    return section | {"columns": section["columns"] + columns}


def _build_control_section(table: pd.DataFrame) -> Mapping[str, Any] | None:
    rows = table[table["control_change"].notna()]
    if rows.empty:
        return None
    section = _build_section(rows, chair_s=False)
    rows = rows.assign(control=rows["chair_s"] - rows["control_change"])
    score = define_percentage("Control", "The mean CHAIR_S of the method's controls.", None)
    level, change = build_table_section(
        rows.assign(flag=""), {"control": score}, section["conditions"]
    )["columns"]
    description = (
        "The method's CHAIR_S minus the control's. Its interval is corrected for the number of "
        "methods here, and the difference is bold if the interval excludes 0."
    )
    section["columns"] += [level, change | {"label": "Difference", "description": description}]
    return section


def _build_tuning_section(tuning: pd.DataFrame) -> Mapping[str, Any]:
    names = [
        f"{row.method}: {row.setting}" if row.setting else row.method for row in tuning.itertuples()
    ]
    section = _build_section(
        tuning.assign(condition=names), **dict.fromkeys(["loss", *SCORE_COLUMNS], False)
    )
    outcomes = [
        "; ".join(filter(None, ["selected" * row.selected, row.ineligible]))
        for row in tuning.itertuples()
    ]
    description = "Whether the setting was selected, and why it is not eligible."
    section["columns"].insert(0, build_text_column("Outcome", description, outcomes))
    return section
