"""Parse the command line, run the command, and print user errors on one line."""

import re
import sys
import warnings
from collections.abc import Sequence

from typer import Typer

from interp.cli.benchmark import Benchmark
from interp.cli.cache import Cache
from interp.cli.caption import Caption
from interp.cli.demo import Demo
from interp.cli.download import Download
from interp.cli.experiments import Compare, Report, Sweep
from interp.cli.latents import Mine, TrainSae
from interp.cli.reproduce import Reproduce
from interp.cli.scoring import Chair, Pope

_COMMANDS = {
    "demo": Demo,
    "caption": Caption,
    "chair": Chair,
    "pope": Pope,
    "compare": Compare,
    "sweep": Sweep,
    "benchmark": Benchmark,
    "mine": Mine,
    "train-sae": TrainSae,
    "reproduce": Reproduce,
    "report": Report,
    "cache": Cache,
    "download": Download,
}
_NUMBER_LIST_FLAGS = ("--layers", "--strengths")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.I)
_USER_ERRORS = (ValueError, TypeError, OSError, MemoryError, ImportError, FloatingPointError)
_LIBRARY_ERROR_NAMES = ("OutOfMemoryError", "AuthenticationError")
"""Exceptions of torch and Ray, matched by class name to avoid importing either library."""

app = Typer(
    help="Look inside vision-language models and steer them.",
    result_callback=lambda command: command.run(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Usage errors quote the user's text, which may contain brackets.
)
for name, command_class in _COMMANDS.items():
    app.command(name, short_help=command_class.__doc__)(command_class)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`), and return its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"interp: warning: {message}", file=sys.stderr
            )
            app(_repeat_list_flags(sys.argv[1:] if argv is None else argv), prog_name="interp")
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except Exception as error:
        if not isinstance(error, _USER_ERRORS) and type(error).__name__ not in _LIBRARY_ERROR_NAMES:
            raise
        print(f"interp: error: {' '.join(str(error).split())}", file=sys.stderr)
    return 1


def _repeat_list_flags(words: Sequence[str]) -> list[str]:
    """Rewrite `--layers 8 16` as `--layers 8 --layers 16`, since typer takes one value per flag."""
    rewritten: list[str] = []
    for word in words:
        if len(rewritten) > 1 and rewritten[-2] in _NUMBER_LIST_FLAGS and _NUMBER.fullmatch(word):
            rewritten.append(rewritten[-2])
        rewritten.append(word)
    return rewritten
