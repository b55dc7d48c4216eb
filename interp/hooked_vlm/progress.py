"""Report the progress of engine steps to a progress bar and to a listener.

Bars are text, also in a notebook: a saved notebook does not keep the final state of a widget.
"""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from contextvars import ContextVar
from typing import Protocol

from tqdm import tqdm

from interp.engine.requests import Generation

Steps = Generator[tuple[list[tuple[int, Generation]], float], None, None]
"""Per step: the finished requests by index, and the fractional progress of the running ones."""

_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class ProgressListener(Protocol):
    """Is called between engine steps. An exception that it raises stops the run."""

    def report_fraction(self, fraction: float) -> None:
        """Receive the completed fraction of the current run."""

    def report_tokens(self, token_ids: Mapping[int, Sequence[int]]) -> None:
        """Receive the tokens generated so far for each running request, by its index."""


PROGRESS_LISTENER: ContextVar[ProgressListener | None] = ContextVar("listener", default=None)


def track_progress[Output](
    steps: Generator[tuple[list[Output], float]], total: int, show_progress: bool
) -> Generator[tuple[list[Output], float]]:
    """Yield `steps`, and show a progress bar after two seconds if `show_progress` is set."""
    bar = tqdm(
        desc="Generating",
        total=total,
        bar_format=_BAR_FORMAT,
        delay=2,
        smoothing=0,
        disable=not show_progress,
    )
    with bar, closing(steps):
        finished_count = 0
        for finished, partial_progress in steps:
            finished_count += len(finished)
            bar.set_postfix_str(f"{finished_count}/{total} done", refresh=False)
            completed_count = min(finished_count + partial_progress, total)
            bar.update(max(0, completed_count - bar.n))
            if listener := PROGRESS_LISTENER.get():
                listener.report_fraction(completed_count / max(1, total))
            yield finished, partial_progress
