"""The command that tunes and scores methods against hallucination."""

import json
import re
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import interp
from interp.cli.conditions import load_ssl, parse_condition
from interp.cli.inputs import DataCommand
from interp.cli.output import print_result
from interp.cli.paths import reserve_output_path
from interp.data.tables import write_rows
from interp.utils.validation import validate_integer

_METHODS_HELP = (
    "Built-in methods, separated by commas. default is PAI, Devils, VISTA, VTI, DeCo, VHR, "
    "ProjectAway, FirstLogitBoosting, Recheck and SkipNewline; decoding is VCD, DoLa, OPERA and "
    "Beam; none leaves only those of --add."
)
_ADD_HELP = (
    "One more row: a condition as in compare, optionally followed by @ and a JSON grid of its "
    "fields, as in 'steer.safetensors @ {\"strength\": [1, 2]}'; or FILE.py:NAME, which runs that "
    "file and takes its MethodGrid or condition NAME. Repeat the flag for several."
)


@dataclass(kw_only=True)
class Benchmark(DataCommand):
    """Tune methods against hallucination on one split, score them on another, and write a page."""

    model: Annotated[str, Argument(help="A hub id or a directory.")]
    images: Annotated[
        str, Argument(metavar="DATA", help="A COCO directory, or a table with --objects-column.")
    ]
    methods: Annotated[str, Option(metavar="NAMES", help=_METHODS_HELP)] = "default"
    add: Annotated[list[str] | None, Option(metavar="METHOD", help=_ADD_HELP)] = None
    ssl: Annotated[str | None, Option(metavar="FILE", help="Add SSL, from mine's file.")] = None
    sae: Annotated[str | None, Option(help="Add SSL, from this SAE and --latents.")] = None
    latents: Annotated[
        tuple[int, int] | None, Option(metavar="HALLUCINATED FAITHFUL", help="The SAE's latents.")
    ] = None
    training_images: Annotated[
        int, Option(metavar="N", help="The first split's size. VTI is fitted on up to 70 of them.")
    ] = 300
    tuning_images: Annotated[int, Option(metavar="N", help="The second split's size.")] = 100
    test_images: Annotated[
        int, Option(metavar="N", help="Score at most N of the remaining images.")
    ] = 500
    pope_images: Annotated[int, Option(metavar="N", help="Test images for POPE, or 0.")] = 100
    timing_images: Annotated[int, Option(metavar="N", help="Tuning images to time, or 0.")] = 16
    controls: Annotated[int, Option(help="The number of random controls per method.")] = 1
    dry_run: Annotated[
        bool, Option("--dry-run", help="Validate the arguments, print the text counts, and stop.")
    ] = False
    out: Annotated[
        str | None,
        Option(metavar="HTML", help="The page; other outputs get its stem. Default: in the cache."),
    ] = None

    def run(self) -> None:
        if self.out and not self.out.endswith(".html"):
            raise ValueError(f"--out must end in .html, such as benchmark.html, got {self.out!r}.")
        benchmark = self._build_benchmark()
        counts = benchmark.count_texts()
        if self.dry_run and self.as_json:
            print(json.dumps(counts))
            return
        log = sys.stderr if self.as_json else sys.stdout
        stages = ", ".join(f"{stage} {count:,}" for stage, count in counts.items() if count)
        total = sum(counts.values())
        print(f"Up to {total:,} texts, less those that are stored: {stages}.", file=log, flush=True)
        if self.dry_run:
            return
        with reserve_output_path(self.out, self.cache_dir, "benchmark.html") as path:
            result = benchmark.run(self.load_model())
            print_result(result, self.as_json)
            paths = [
                result.render_page().save(path),
                write_rows(result.table.to_dict("records"), path.with_suffix(".csv")),
                result.captions.save(path.with_suffix(".json")),
            ]
        print(f"\nSaved as {', '.join(map(str, paths))}", file=log)

    def _build_benchmark(self) -> Any:
        for name in ("training", "tuning", "test", "pope", "timing"):
            count = getattr(self, f"{name}_images")
            validate_integer(f"--{name}-images", count, low=int(name in ("tuning", "test")))
        options, coco = self.build_run_options(), self._load_labelled_images()
        if len(coco) <= self.training_images + self.tuning_images:
            raise ValueError(
                f"{self.images} gives {len(coco)} images, which leaves no test image after "
                f"--training-images {self.training_images} and --tuning-images "
                f"{self.tuning_images}. Lower them."
            )
        training, tuning, test = coco.split(self.training_images, self.tuning_images)
        custom_methods = dict(map(_parse_custom_method, self.add or ()))
        if len(custom_methods) < len(self.add or ()):
            raise ValueError("Two values of --add have the same name. Merge their grids.")
        return interp.Benchmark(
            tuning,
            test[: self.test_images],
            [] if self.methods == "none" else self.methods.split(","),
            custom_methods=custom_methods,
            ssl=self._load_ssl(),
            training_images=training or None,
            prompt=self.prompt,
            controls=self.controls,
            pope_image_count=self.pope_images,
            timing_image_count=self.timing_images,
            **options,
        )

    def _load_labelled_images(self) -> Any:
        inputs = self.load_inputs()
        if any(getattr(item, "prompt", None) for item in inputs):
            raise ValueError(
                f"{self.images} has a prompt per row, and the benchmark uses one for all images. "
                "Pass --prompt-column none."
            )
        images: list[Any] = [
            item.image if isinstance(item, interp.Example) else item for item in inputs
        ]
        if not all(isinstance(image, interp.CocoSample) for image in images):
            raise ValueError(
                f"{self.images} has no labels. Pass a COCO directory, or a table with "
                "--objects-column."
            )
        return interp.Coco({image.image_id: image for image in images}.values())

    def _load_ssl(self) -> Any:
        from interp.core.sae_encoding import get_sae_layer  # Deferred: imports torch.

        if bool(self.sae) != bool(self.latents) or (self.sae and self.ssl):
            raise ValueError("SSL needs either --ssl, or both --sae and --latents.")
        if not (self.sae and self.latents):
            return self.ssl and load_ssl(self.ssl)
        sae = interp.load_sae(self.sae)
        if (layer := get_sae_layer(sae)) is None:
            raise ValueError(f"--sae {self.sae} does not encode the residual stream. Pass --ssl.")
        latents = [validate_integer("--latents", x, high=sae.cfg.d_sae - 1) for x in self.latents]
        hallucinated, faithful = sae.W_dec.detach()[latents]
        return interp.SSL(hallucinated, faithful, layer)


def _parse_custom_method(text: str) -> tuple[str, Any]:
    """Return the row's name and its method, for one value of --add."""
    path, _, name = text.rpartition(":")
    if path.endswith(".py"):
        variables = runpy.run_path(str(Path(path).expanduser()))
        if name not in variables:
            raise ValueError(f"{path} does not define {name!r}. Assign a MethodGrid to that name.")
        return name, variables[name]
    condition, *grid = (part.strip() for part in re.split(r"@(?=\s*\{)", text, maxsplit=1))
    try:
        axes = json.loads(grid[0]) if grid else None
    except ValueError as error:
        raise ValueError(f"The grid of --add {text!r} is not valid JSON: {error}.") from None
    return condition, interp.MethodGrid(parse_condition(condition), axes)
