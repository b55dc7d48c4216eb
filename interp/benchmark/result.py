"""The scores of a benchmark, in one table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from interp.benchmark.page import FAILED_FLAG, render_page
from interp.experiments.pope_result import PopeResult
from interp.experiments.result import BASELINE, Result
from interp.metrics.evaluation import SCORE_SUFFIXES, estimate_fractions, summarize_rates
from interp.metrics.intervals import Estimate, average_estimates, compute_changes
from interp.utils.validation import validate_integer
from interp.views.page import View

_POPE_COLUMNS = ("accuracy", "f1", "yes_ratio")
_SUMMARY_COLUMNS = [
    *("setting", "chair_s", "chair_s_change_low", "chair_s_change_high", "recall", "length"),
    *("loop_rate", "break_rate", "pope_accuracy", "times_baseline", "flag"),
]


@dataclass(frozen=True, eq=False, repr=False)
class BenchmarkResult:
    """What `Benchmark.run` returns.

    Attributes:
        captions: The captions of the test images under the baseline, each method and each control.
        tuning: A row per setting that was tried: its scores on the tuning images, its `loss`, the
            reasons that it is `ineligible`, and whether it is `selected`.
        setting_labels: The selected setting of each method. It is empty if there is none.
        notes: For each method that has one, what failed or was omitted.
        pope: The answers to POPE's questions, if they were asked.
        seconds: The wall-clock time per image of the baseline and each method, if it was measured.
    """

    captions: Result
    tuning: pd.DataFrame
    setting_labels: Mapping[str, str]
    notes: Mapping[str, str] = field(default_factory=dict)
    pope: PopeResult | None = None
    seconds: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for the baseline, each method and each control. A failed method's scores are NaN.

        It has the columns of `captions.table`, and `setting`, `note`, `break_rate`,
        `pope_accuracy`, `pope_f1`, `pope_yes_ratio`, `seconds` and `times_baseline`.
        `control_change` is a method's CHAIR_S minus the mean of its controls'.
        """
        table = self.captions.table.set_index("condition")
        table = table.drop(columns="loop_rate").join(self._summarize_text_rates())
        for column in ("control", "of"):
            table[column] = table.get(column, "")
        table = table.join(self._compare_with_controls(table["of"]))
        if self.pope:
            columns = [name + suffix for name in _POPE_COLUMNS for suffix in SCORE_SUFFIXES]
            pope_table = self.pope.select_subset().set_index("condition")
            table = table.join(pope_table[columns].add_prefix("pope_"))
        if self.seconds:
            table["seconds"] = pd.Series(self.seconds)
            table["times_baseline"] = table["seconds"] / self.seconds[BASELINE]
        failed_names = [name for name in self.setting_labels if name not in table.index]
        table = table.reindex([*table.index, *failed_names])
        table.insert(0, "setting", [self.setting_labels.get(name, "") for name in table.index])
        table["note"] = [self.notes.get(name, "") for name in table.index]
        return table.fillna({"flag": FAILED_FLAG, "control": "", "of": ""}).reset_index()

    def render_page(self, max_examples: int = 12) -> View:
        """Render the finding, the plots, all scores, the tuning and sample captions.

        Args:
            max_examples: The number of test images to show with their captions.

        Returns:
            A page that works offline and has no absolute paths.
        """
        max_examples = validate_integer("max_examples", max_examples)
        return render_page(self.table, self.tuning, self.captions, self.pope, max_examples)

    def __repr__(self) -> str:
        notes = [f"{name}: {note}" for name, note in self.notes.items()]
        summary = self.table.set_index("condition").rename_axis(None).filter(_SUMMARY_COLUMNS)
        return "\n".join([summary.round(1).to_string(), *notes])

    def _repr_html_(self) -> str:
        return self.render_page().html

    def _summarize_text_rates(self) -> pd.DataFrame:
        """Return the loop rate and the paragraph-break rate, with their intervals and changes."""
        conditions = self.captions.chair
        image_indices = np.unique(self.captions.image_ids, return_inverse=True)[1]
        fractions = {
            "loop_rate": [[(100 * x.looping, 1) for x in y.captions] for y in conditions.values()],
            "break_rate": [
                [(100 * ("\n" in x.text.strip()), 1) for x in y.captions]
                for y in conditions.values()
            ],
        }
        tables = []
        for column, values in fractions.items():
            estimates = [estimate_fractions(x, image_indices) for x in np.array(values, float)]
            rows = summarize_rates(column, estimates, [x - estimates[0] for x in estimates[1:]])
            tables.append(pd.DataFrame(rows, index=list(conditions)))
        return pd.concat(tables, axis=1)

    def _compare_with_controls(self, method_names: pd.Series) -> pd.DataFrame:
        """`method_names` has, for each control, the name of its method."""

        def estimate_chair_s(names: Sequence[str]) -> Estimate:
            estimates = [self.captions.chair[name].estimate_score("chair_s") for name in names]
            return average_estimates(estimates)

        differences = {
            name: estimate_chair_s([name]) - estimate_chair_s(list(controls.index))
            for name, controls in method_names[method_names != ""].groupby(method_names)
        }
        rows = compute_changes("control", list(differences.values()))
        columns = [f"control{suffix}" for suffix in SCORE_SUFFIXES[3:]]
        return pd.DataFrame(rows, index=list(differences), columns=columns, dtype=float)
