"""The command that runs the demo."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from interp.cli.options import Command, Split
from interp.cli.output import print_result
from interp.utils.storage import get_cache_directory


@dataclass(kw_only=True)
class Demo(Command):
    """Trace a hallucinated word to SAE latents, ablate them, and write an HTML page."""

    data: Annotated[
        str | None,
        Option(metavar="COCO_DIR", help="Use these images, and also mine latents for SSL."),
    ] = None
    split: Split = None
    mine: Annotated[int, Option(help="The number of images to mine.")] = 64
    out: Annotated[str | None, Option(help="The page. Default: demo.html in the cache.")] = None

    def run(self) -> None:
        from interp.demo.run import run_demo  # Deferred: imports torch.

        output_path = self.out or get_cache_directory() / "demo.html"
        output = run_demo(output_path, self.data, self.split, self.mine)
        if self.as_json:
            print_result(output.result, as_json=True)
        else:
            print(*output.finding, f"\nThe page is at {output.path}", sep="\n")
