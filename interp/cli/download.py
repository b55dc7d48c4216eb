"""The command that downloads datasets."""

import json
from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Argument, Option

import interp
from interp.cli.options import Command


@dataclass(kw_only=True)
class Download(Command):
    """Download COCO or POPE's questions, with resumption and checksum verification."""

    dataset: Literal["coco", "pope"]
    directory: Annotated[str, Argument(help="The output directory.")]
    split: Annotated[str, Option(help="COCO's val2014 (6.9 GB) or val2017 (1.1 GB).")] = "val2014"
    url: Annotated[str | None, Option(help="The base URL of a mirror with the same files.")] = None

    def run(self) -> None:
        options = {"url": self.url} if self.url else {}
        if self.dataset == "coco":
            directory = interp.download_coco(self.directory, self.split, **options)
        else:
            directory = interp.download_pope(self.directory, **options)
        print(json.dumps({"folder": str(directory)}) if self.as_json else f"Ready in {directory}")
