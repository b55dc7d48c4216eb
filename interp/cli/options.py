"""The options that several commands share.

A command is a dataclass that inherits groups of options. Typer builds a flag from each field.
"""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

import interp

TABLE_HELP = "A JSON, JSON Lines, CSV, TSV or XLSX file."
CacheDirectory = Annotated[
    str | None, Option(metavar="DIR", help="The cache. Default: $INTERP_CACHE, else ./cache.")
]
Split = Annotated[str | None, Option(help="The split of a COCO directory, such as val2014.")]
Truth = Annotated[
    str | None,
    Option(metavar="FILE", help="A JSON map of image id to classes, to replace COCO's labels."),
]
ModelName = Annotated[str | None, Option(help="A hub id or a directory.")]
OutputField = Annotated[str | None, Option(help="The field that contains the model's output.")]


@dataclass(kw_only=True)
class Command:
    as_json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False

    def run(self) -> None:
        raise NotImplementedError


@dataclass(kw_only=True)
class ModelCommand(Command):
    """A command that loads a model and generates."""

    model: ModelName
    dtype: Annotated[str | None, Option(help="Default: the fastest on this machine.")] = None
    device: Annotated[str | None, Option(help="Default: a GPU if there is one.")] = None
    device_map: Annotated[str | None, Option(help="Such as auto, to shard a model.")] = None
    processor: Annotated[
        Any,
        Option(
            parser=json.loads, metavar="JSON", help="Such as '{\"do_image_splitting\": false}'."
        ),
    ] = None
    max_new_tokens: int | None = None
    batch_size: Annotated[int | None, Option(help="Default: set by throughput and memory.")] = None
    ray: Annotated[bool, Option("--ray", help="Use all of this machine's GPUs.")] = False
    ray_address: Annotated[str | None, Option(help="Use this Ray cluster, such as auto.")] = None
    cache_dir: CacheDirectory = None

    def load_model(self) -> Any:
        return interp.HookedVLM.from_pretrained(
            str(self.model),
            dtype=self.dtype,
            device=self.device,
            device_map=self.device_map,
            processor_kwargs=self.processor,
        )

    def build_run_options(self) -> dict[str, Any]:
        """Return the validated `RunOptions` fields that the command line sets."""
        options = self.get_set_options("max_new_tokens", "batch_size", "cache_dir")
        options["ray"] = self.ray_address or self.ray
        interp.RunOptions(**options)
        return options

    def get_set_options(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}
