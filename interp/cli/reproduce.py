"""The command that runs the papers' experiments."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

import interp
from interp.cli.conditions import load_ssl
from interp.cli.options import ModelCommand, ModelName, Split, Truth
from interp.cli.output import print_result
from interp.cli.paths import reserve_output_path
from interp.data.tables import write_rows


@dataclass(kw_only=True)
class Reproduce(ModelCommand):
    """Reproduce a table or figure of either paper, with the published values for comparison."""

    name: Annotated[str | None, Argument(help="The experiment. Omit it to list them.")] = None
    model: ModelName = None
    data: Annotated[str | None, Option(metavar="COCO_DIR")] = None
    split: Split = None
    truth: Truth = None
    limit: Annotated[int | None, Option(help="The maximum number of images per sample.")] = None
    sae: Annotated[
        str | None, Option(help="A directory or hub id: the published SAE, or another to mine.")
    ] = None
    ssl: Annotated[
        str | None, Option(metavar="FILE", help="A saved SSL, to replace the paper's.")
    ] = None
    questions: Annotated[
        str | None, Option(metavar="DIR", help="POPE's official files, or LLaVA-Bench.")
    ] = None
    judge: Annotated[str | None, Option(metavar="MODEL", help="Required for ssl-judge.")] = None
    judge_url: Annotated[
        str | None, Option(help="The judge's endpoint. The key is read from OPENAI_API_KEY.")
    ] = None
    out: Annotated[
        str | None,
        Option(metavar="CSV", help="The table; other outputs get its stem. Default: in the cache."),
    ] = None

    def run(self) -> None:
        # Deferred: imports torch.
        from interp.papers.reproduce import EXPERIMENTS, validate_experiment_name

        if self.name is None:
            descriptions = {name: experiment.__doc__ for name, experiment in EXPERIMENTS.items()}
            lines = [f"{name:<20}{description}" for name, description in descriptions.items()]
            print(json.dumps(descriptions) if self.as_json else "\n".join(lines))
            return
        validate_experiment_name(self.name)
        if self.out and not self.out.endswith(".csv"):
            raise ValueError(f"--out must end in .csv, such as {self.name}.csv, got {self.out!r}.")
        if not self.model or not (self.data or self.name == "ssl-judge"):
            raise ValueError(f"{self.name} needs --model and, except for ssl-judge, --data.")
        if self.name == "ssl-judge" and not (self.judge and self.questions):
            raise ValueError(
                "ssl-judge needs --judge, the name of a model at the endpoint that accepts images, "
                "and --questions, LLaVA-Bench's directory."
            )
        with reserve_output_path(self.out, self.cache_dir, f"{self.name}.csv") as path:
            inputs = self._load_inputs()
            reproduction = interp.reproduce(
                self.name, self.load_model(), limit=self.limit, questions=self.questions, **inputs
            )
            print_result(reproduction, self.as_json)
            output_paths = [write_rows(reproduction.table.to_dict("records"), path)]
        if figure := reproduction.plot():
            output_paths.append(path.with_suffix(".pdf"))
            figure.savefig(output_paths[-1])
        if hasattr(reproduction.result, "save"):
            output_paths.append(reproduction.result.save(path.with_suffix(".json")))
        if not self.as_json:
            print(f"\nSaved as {', '.join(map(str, output_paths))}")

    def _load_inputs(self) -> dict[str, Any]:
        inputs = self.build_run_options()
        if self.data:
            inputs["data"] = interp.load_coco(self.data, self.split, truth=self.truth)
        if self.ssl:
            inputs["ssl"] = load_ssl(self.ssl)
        if self.sae:
            from interp.papers.settings import is_published_sae  # Deferred: imports torch.

            # The presets need only two rows of the published SAE, which is 4.3 GB.
            inputs["sae"] = self.sae if is_published_sae(self.sae) else interp.load_sae(self.sae)
        if self.name == "ssl-judge" and self.judge:
            inputs["judge"] = interp.OpenAIJudge(self.judge, self.judge_url)
            inputs["judge"].validate_endpoint()
        return inputs
