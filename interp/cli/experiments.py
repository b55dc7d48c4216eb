"""The commands that produce a result or report one."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

import interp
from interp.cli.conditions import CONDITION_HELP, METRIC_HELP, parse_condition, parse_metric
from interp.cli.inputs import DataCommand
from interp.cli.options import Command
from interp.cli.output import print_result
from interp.cli.paths import reserve_output_path
from interp.utils.storage import validate_file_extension


@dataclass(kw_only=True)
class ExperimentCommand(DataCommand):
    metric: Annotated[list[str] | None, Option(metavar="METRIC", help=METRIC_HELP)] = None
    controls: Annotated[int, Option(help="The number of random-direction controls.")] = 0
    out: Annotated[
        str | None, Option(metavar="FILE", help="The result's JSON file. Default: in the cache.")
    ] = None

    def build_scoring_options(self, inputs: Any) -> dict[str, Any]:
        """Return options of `compare`, after validating that `inputs` has each ground truth."""
        from interp.data.arguments import normalize_examples
        from interp.experiments.scoring import validate_references
        from interp.metrics.base import normalize_metrics

        metrics = normalize_metrics(map(parse_metric, self.metric or ()))
        validate_references(metrics, normalize_examples(inputs, self.prompt))
        return {"prompt": self.prompt, "controls": self.controls, "metrics": metrics or None}

    def run_experiment(
        self, experiment: Callable[..., Any], inputs: Any, default_name: str
    ) -> None:
        """Call `experiment` with the model, `inputs` and the run options, and save its result."""
        options = self.build_run_options()
        with reserve_output_path(self.out, self.cache_dir, default_name) as path:
            validate_file_extension(path, ".json")
            result = experiment(self.load_model(), inputs, **options)
            print_result(result, self.as_json)
            result.save(path)
        print(f"\nSaved as {path}", file=sys.stderr if self.as_json else sys.stdout)


@dataclass(kw_only=True)
class Compare(ExperimentCommand):
    """Score conditions against the unmodified model."""

    conditions: Annotated[list[str] | None, Argument(help=CONDITION_HELP)] = None
    pope: Annotated[
        bool, Option("--pope", help="Evaluate POPE, with questions built from the images.")
    ] = False
    questions: Annotated[
        str | None, Option(metavar="DIR", help="Evaluate POPE, with the official questions in DIR.")
    ] = None

    def run(self) -> None:
        methods = {text: parse_condition(text) for text in self.conditions or ()}
        inputs = self.load_inputs()
        experiment: Any = interp.compare
        options = self.build_scoring_options(inputs)
        if self.pope or self.questions:
            if self.controls or self.metric or self.prompt != interp.CAPTION_PROMPT:
                raise ValueError(
                    "--prompt, --metric and --controls are not supported with POPE. Remove them."
                )
            if not isinstance(inputs, interp.Coco):
                raise ValueError(
                    f"POPE needs labels, and {self.images} has none. Pass a COCO directory."
                )
            experiment = interp.ask_pope
            options = {"questions": self.questions and interp.read_subsets(self.questions)}
        self.run_experiment(
            partial(experiment, conditions=methods, **options), inputs, "compare.json"
        )


@dataclass(kw_only=True)
class Sweep(ExperimentCommand):
    """Score one condition over a range of layers, strengths, or both."""

    condition: Annotated[str, Argument(help=CONDITION_HELP)]
    layers: Annotated[
        list[int] | None, Option(metavar="L ...", help="Default: all, unless --strengths is given.")
    ] = None
    strengths: Annotated[list[float] | None, Option(metavar="S ...")] = None

    def run(self) -> None:
        method, inputs = parse_condition(self.condition), self.load_inputs()
        options = self.build_scoring_options(inputs)
        options |= {"decoding": method.decoding or interp.Greedy(), "strengths": self.strengths}
        sweep: Any = interp.sweep_strengths
        if self.layers or not self.strengths:
            sweep = partial(interp.sweep_layers, layers=self.layers)
        experiment = partial(sweep, interventions=method.interventions, **options)
        self.run_experiment(experiment, inputs, "sweep.json")


@dataclass(kw_only=True)
class Report(Command):
    """Print a saved result, and export it as HTML or CSV. No model is loaded."""

    result: Annotated[str, Argument(help="A file from compare, sweep or Result.save.")]
    html: Annotated[
        str | None, Option(metavar="FILE", help="Write a report with plots and sample captions.")
    ] = None
    export: Annotated[
        str | None, Option(metavar="DIR", help="Write CSV files, and captions for CHAIR scripts.")
    ] = None

    def run(self) -> None:
        result = interp.load_result(self.result)
        print_result(result, self.as_json)
        if self.html:
            interp.report(result).save(self.html)
        if self.export:
            result.export(self.export)
