"""The command that manages the cache directory."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from interp.cli.options import CacheDirectory, Command
from interp.cli.output import print_rows
from interp.runs import inventory
from interp.utils.storage import get_cache_directory

_DEFAULT_KINDS = {"clear": inventory.RECOMPUTABLE_KINDS, "export": inventory.EXPORTABLE_KINDS}
_HEADINGS = {"clear": "Cleared from", "export": "Exported from"}
_KINDS_HELP = (
    f"Any of {', '.join(inventory.KINDS)}. By default, clear takes "
    f"{', '.join(inventory.RECOMPUTABLE_KINDS)}."
)


@dataclass(kw_only=True)
class Cache(Command):
    """List, measure, export or clear cache entries."""

    action: Literal["list", "size", "export", "clear"]
    kinds: Annotated[list[str] | None, Argument(help=_KINDS_HELP)] = None
    out: Annotated[str | None, Option(metavar="DIR", help="The directory to export to.")] = None
    run_key: Annotated[
        str | None, Option("--run", metavar="KEY", help="The run to export: its key, or a prefix.")
    ] = None
    cache_dir: CacheDirectory = None

    def run(self) -> None:
        directory = get_cache_directory(self.cache_dir)
        kinds = list(dict.fromkeys(self.kinds or _DEFAULT_KINDS.get(self.action, inventory.KINDS)))
        self._validate_arguments(kinds)
        if self.action == "list":
            rows = [row for kind in kinds for row in inventory.list_entries(directory, kind)]
        elif self.action == "export":
            output_directory = Path(self.out or "").expanduser()
            rows = inventory.export_runs(directory, kinds, self.run_key or "", output_directory)
        else:
            rows = [
                {"kind": kind, "bytes": inventory.measure_size(directory, kind)} for kind in kinds
            ]
        if self.action == "clear":
            for kind in kinds:
                inventory.clear_entries(directory, kind)
        if self.as_json:
            print(json.dumps(rows))
            return
        print(f"{_HEADINGS.get(self.action, 'In')} {directory.absolute()}:")
        if self.action in ("size", "clear"):
            rows = [{"kind": row["kind"], "size": f"{row['bytes'] / 1e6:.1f} MB"} for row in rows]
        print_rows(rows)

    def _validate_arguments(self, kinds: list[str]) -> None:
        is_export = self.action == "export"
        valid_kinds = inventory.EXPORTABLE_KINDS if is_export else inventory.KINDS
        if unknown_kinds := set(kinds) - set(valid_kinds):
            raise ValueError(
                f"There is no kind {min(unknown_kinds)!r} to {self.action}. Choose from: "
                f"{', '.join(valid_kinds)}."
            )
        if is_export and not self.out:
            raise ValueError("export needs an output directory. Pass --out DIR.")
        if not is_export and (self.out or self.run_key):
            raise ValueError(f"--out and --run apply only to export, not to {self.action}.")
