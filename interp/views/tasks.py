"""Run a widget's computations on background threads, with progress, cancellation and errors."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from interp.hooked_vlm.progress import PROGRESS_LISTENER

_MAX_FINISHED_TASK_COUNT = 512
_NOTIFY_INTERVAL_SECONDS = 0.1


class _TaskCancelled(BaseException):
    """Stops a task between engine steps. Handlers of `Exception` do not intercept it."""


@dataclass(eq=False)
class Task:
    """One computation. It is also the `ProgressListener` of its thread.

    Attributes:
        description: What it does, as in "Captioning".
        result: The return value, once `status` is "done".
        error: The message, once `status` is "failed". The exception is dropped, because its
            traceback would keep the tensors of a failed pass in memory.
        fraction: The completed fraction, if it is known.
        token_ids: The tokens generated so far for each running request.
    """

    description: str
    notify: Callable[[], None] = field(repr=False)
    status: Literal["running", "done", "failed", "cancelled"] = "running"
    result: Any = field(default=None, repr=False)
    error: str = ""
    fraction: float | None = None
    token_ids: Mapping[int, Sequence[int]] = field(default_factory=dict)
    _next_notify_time: float = 0.0

    def report_fraction(self, fraction: float) -> None:
        if self.status != "running":
            raise _TaskCancelled
        self.fraction = fraction
        if time.monotonic() >= self._next_notify_time:
            self.notify()
            self._next_notify_time = time.monotonic() + _NOTIFY_INTERVAL_SECONDS

    def report_tokens(self, token_ids: Mapping[int, Sequence[int]]) -> None:
        if self.status != "running":
            raise _TaskCancelled
        self.token_ids = {**self.token_ids, **token_ids}


class TaskRunner:
    """Tasks by key. A key holds every setting that the result depends on.

    A widget displays only the tasks of its current settings, so it cannot display a stale result.

    Args:
        on_change: Is called on a task's thread when the task progresses or ends.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._tasks: OrderedDict[Hashable, Task] = OrderedDict()
        self._executors: dict[str, ThreadPoolExecutor] = {}
        self._condition = threading.Condition()
        self._pending_count = 0

    def get_task(self, key: Hashable) -> Task | None:
        return self._tasks.get(key)

    def ensure_task(
        self, key: Hashable, description: str, function: Callable[[], Any], queue: str = "model"
    ) -> Task:
        """Return the task of `key`, starting it if there is none. A queue runs one at a time."""
        with self._condition:
            if key not in self._tasks:
                task = self._tasks[key] = Task(description, self._on_change)
                if queue not in self._executors:
                    self._executors[queue] = ThreadPoolExecutor(1, f"interp-{queue}")
                self._executors[queue].submit(self._run_task, task, function)
                self._pending_count += 1
            self._tasks.move_to_end(key)
            return self._tasks[key]

    def retain_tasks(self, keys: Collection[Hashable]) -> None:
        """Cancel and remove the other tasks, except the most recently used results."""
        with self._condition:
            for key, task in list(self._tasks.items()):
                is_surplus = len(self._tasks) > _MAX_FINISHED_TASK_COUNT
                if key not in keys and (task.status != "done" or is_surplus):
                    self.cancel_task(task)
                    del self._tasks[key]

    def cancel_task(self, task: Task) -> None:
        """Stop `task` at its next engine step, and discard its result."""
        with self._condition:
            if task.status == "running":
                task.status = "cancelled"

    def remove_task(self, task: Task) -> None:
        """Remove `task`, so that `ensure_task` starts it again."""
        with self._condition:
            self.cancel_task(task)
            self._tasks = OrderedDict(x for x in self._tasks.items() if x[1] is not task)

    def remove_all_tasks(self) -> None:
        for task in list(self._tasks.values()):
            self.remove_task(task)

    def wait_until_idle(self, timeout: float | None = None) -> None:
        """Wait for every task. An interrupt cancels the running ones.

        Raises:
            TimeoutError: Tasks are still running after `timeout` seconds.
        """
        try:
            with self._condition:
                is_idle = self._condition.wait_for(lambda: not self._pending_count, timeout)
        except KeyboardInterrupt:
            for task in list(self._tasks.values()):
                self.cancel_task(task)
            self._on_change()
            raise
        if not is_idle:
            raise TimeoutError(f"Tasks are still running after timeout={timeout} seconds.")

    def _run_task(self, task: Task, function: Callable[[], Any]) -> None:
        PROGRESS_LISTENER.set(task)
        result, message = None, ""
        try:
            if task.status == "running":
                result = function()
        except BaseException as error:  # Jupyter does not display the exceptions of a callback.
            message = describe_error(error)
        try:
            with self._condition:
                if task.status == "running":
                    task.result, task.error = result, message
                    task.status = "failed" if message else "done"
            self._on_change()
        finally:
            with self._condition:
                self._pending_count -= 1
                self._condition.notify_all()


def describe_error(error: BaseException) -> str:
    """Return the type, the message and the notes of `error`."""
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    parts = [
        f"{type(error).__name__}: {error}".removesuffix(": "),
        *getattr(error, "__notes__", ()),
    ]
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        parts.append("The device is out of memory. Free some, or lower max_new_tokens, and retry.")
    return "\n".join(parts)
