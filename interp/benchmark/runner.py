"""The stages of a benchmark: tuning, captions with controls, POPE and timing."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from interp.benchmark.grid import MethodGrid
from interp.benchmark.isolation import describe_error, generate_isolated, run_isolated
from interp.benchmark.timing import load_or_measure_seconds
from interp.benchmark.tuning import SCORE_COLUMNS, score_settings, select_setting
from interp.data.coco import Coco
from interp.data.pope import PopeQuestion
from interp.experiments.controls import NoControlError, iter_control_methods
from interp.experiments.methods import Method, build_run_metadata
from interp.experiments.pope import ask_pope
from interp.experiments.pope_result import PopeResult
from interp.experiments.redaction import redact_paths
from interp.experiments.result import BASELINE, Result
from interp.hooked_vlm.arguments import build_examples
from interp.hooked_vlm.model import HookedVLM
from interp.runs.options import DecodingRunKwargs, RunOptions
from interp.utils.grouping import group_by

_TUNING_COLUMNS = ["method", "setting", "selected", *SCORE_COLUMNS, "loss", "ineligible"]


class BenchmarkRunner:
    """Call `tune` and then the other stages, each with the only images that it may read.

    Attributes:
        methods: The selected condition of each method that has not failed.
        setting_labels: The label of each method's selected setting.
        notes: For each method, what failed or was omitted.
    """

    def __init__(self, model: HookedVLM, prompt: str, options: DecodingRunKwargs) -> None:
        self._model, self._prompt, self._option_values = model, prompt, options
        self._options = RunOptions(**options)
        self.methods: dict[str, Method] = {}
        self.setting_labels: dict[str, str] = {}
        self.notes: dict[str, list[str]] = defaultdict(list)

    def tune(self, grids: Mapping[str, MethodGrid], images: Coco) -> pd.DataFrame:
        """Select each method's setting, and return a row for each setting that was tried."""
        candidates: dict[str, dict[str, Method]] = {}
        for name, grid in grids.items():
            try:
                settings = grid.build_settings()
            except Exception as error:
                self.notes[name].append(f"Failed: {describe_error(error)}")
                continue
            if len(settings) > 1:
                candidates[name] = settings
            else:
                [(self.setting_labels[name], self.methods[name])] = settings.items()
        rows = self._compare_settings(candidates, images) if candidates else []
        self.methods = {name: self.methods[name] for name in grids if name in self.methods}
        return pd.DataFrame(rows, columns=_TUNING_COLUMNS)

    def caption(self, images: Coco, control_count: int) -> Result:
        """Score the baseline, the selected settings and their random controls."""
        conditions, columns = {}, {}
        for name, method in self.methods.items():
            conditions[name] = method
            for control_name, control, row in self._list_controls(name, method, control_count):
                conditions[control_name], columns[control_name] = control, row
        self._print_stage("Scoring", len(conditions) + 1, len(images))
        examples = build_examples(images, self._prompt)
        generations, errors = generate_isolated(self._model, examples, conditions, self._options)
        for name, message in errors.items():
            if name not in columns:
                del self.methods[name]
                self.notes[name].append(f"Failed: {message}")
            elif (method_name := columns[name]["of"]) not in errors:
                self.notes[method_name].append(f"A control failed: {message}")
        scored = {BASELINE: Method()} | {
            name: condition
            for name, condition in conditions.items()
            if name in generations and columns.get(name, {}).get("of") not in errors
        }
        settings = {
            "prompt": self._prompt,
            **build_run_metadata(self._model, scored, self._options),
        }
        return Result(
            examples, {name: generations[name] for name in scored}, columns, redact_paths(settings)
        )

    def ask_pope(self, images: Coco, questions: Mapping[str, Sequence[PopeQuestion]]) -> PopeResult:
        """Score the baseline and the selected settings on POPE."""
        methods = {name: x for name, x in self.methods.items() if x.prompt is None}
        for name in self.methods.keys() - methods.keys():
            self.notes[name].append("No POPE: the method's prompt would replace the questions.")
        self._print_stage("POPE", len(methods) + 1, len({x.image_id for x in questions["random"]}))

        def run(group: Mapping[str, Method]) -> PopeResult:
            return ask_pope(self._model, images, group, questions, **self._option_values)

        def removes_tokens(name: str) -> bool:
            return (methods[name].decoding or self._options.decoding).removes_tokens

        results: list[PopeResult] = []
        # One such method would disable the stop after the first sentence for all the others.
        for names in group_by(methods, removes_tokens) or [[]]:
            outputs, errors = run_isolated(run, {name: methods[name] for name in names})
            results += outputs
            for name, message in errors.items():
                self.notes[name].append(f"POPE failed: {message}")
        answers = pd.concat(result.answers for result in results)
        answers = answers.drop_duplicates(["condition", "subset", "question_id"], ignore_index=True)
        conditions = {
            name: x for item in results for name, x in item.settings["conditions"].items()
        }
        settings = results[0].settings | {"conditions": conditions}
        return replace(results[0], answers=answers, settings=settings)

    def measure_seconds(self, images: Coco) -> dict[str, float]:
        """Return the seconds per image of the baseline and of each selected setting."""
        self._print_stage("Timing", len(self.methods) + 1, len(images))
        model, examples = self._model, build_examples(images, self._prompt)
        seconds = {BASELINE: load_or_measure_seconds(model, examples, Method(), self._options)}
        for name, method in self.methods.items():
            try:
                seconds[name] = load_or_measure_seconds(model, examples, method, self._options)
            except Exception as error:
                self.notes[name].append(f"Timing failed: {describe_error(error)}")
        return seconds

    def _compare_settings(
        self, candidates: Mapping[str, Mapping[str, Method]], images: Coco
    ) -> list[dict[str, Any]]:
        """Run all settings together, select one for each method, and return the table's rows."""
        conditions = {
            repr((name, label)): method
            for name, settings in candidates.items()
            for label, method in settings.items()
        }
        self._print_stage("Tuning", len(conditions) + 1, len(images))
        examples = build_examples(images, self._prompt)
        generations, errors = generate_isolated(self._model, examples, conditions, self._options)
        scores = score_settings(Result(examples, generations))
        records: dict[Any, dict[Any, Any]] = scores.to_dict("index")
        records |= {key: {"ineligible": message} for key, message in errors.items()}
        rows = [{"method": BASELINE, "setting": "", "selected": False, **records[BASELINE]}]
        for name, settings in candidates.items():
            labels = {repr((name, label)): label for label in settings}
            failed_keys, selected_key = [key for key in labels if key in errors], None
            if len(failed_keys) == len(labels):
                self.notes[name].append(f"Failed: {errors[failed_keys[0]]}")
            else:
                selected_key = select_setting(scores, [x for x in labels if x not in errors])
                self.setting_labels[name] = labels[selected_key]
                self.methods[name] = conditions[selected_key]
                if reasons := records[selected_key]["ineligible"]:
                    self.notes[name].append(f"No setting was eligible (this one: {reasons}).")
                if failed_keys:
                    self.notes[name].append(f"{len(failed_keys)} of {len(labels)} settings failed.")
            rows += [
                {"method": name, "setting": label, "selected": key == selected_key, **records[key]}
                for key, label in labels.items()
            ]
        return rows

    def _list_controls(
        self, name: str, method: Method, count: int
    ) -> list[tuple[str, Method, dict[str, Any]]]:
        try:
            return list(iter_control_methods(self._model, {name: method}, count))
        except NoControlError:
            return []
        except Exception as error:
            self.notes[name].append(f"A control failed: {describe_error(error)}")
            return []

    def _print_stage(self, stage: str, condition_count: int, image_count: int) -> None:
        if self._options.progress:
            print(f"{stage}: {condition_count} conditions, {image_count} images", file=sys.stderr)
