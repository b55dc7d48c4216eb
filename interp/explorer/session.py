"""The explorer's state and actions, with no dependency on a browser."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from interp.explorer.analysis import Analysis
from interp.explorer.panels import Panels
from interp.explorer.state import State
from interp.latents.index import LatentIndex
from interp.latents.words import find_word_starts
from interp.utils.validation import validate_finite_float, validate_integer
from interp.views.tasks import TaskRunner

DEFAULT_STRENGTH = -0.2
ACTIONS: set[str] = set()
"""The names of the methods that the browser may call."""


def _register_action[Method: Callable[..., None]](method: Method) -> Method:
    ACTIONS.add(method.__name__)
    return method


class ExplorerSession:
    """Each action replaces `state` and starts the tasks that the new state needs.

    Args:
        analysis: The model, the examples and the SAE.
        index: The SAE's index. With None, one is built when it is first needed.

    Attributes:
        state: The current selections.
        panels: The results and the tasks for `state`.
        on_change: Is called after `panels` changes, possibly on a task's thread.
        lock: Held while `state` and `panels` change.
    """

    def __init__(self, analysis: Analysis, index: LatentIndex | None = None) -> None:
        self.analysis, self.state = analysis, State()
        self.lock = threading.RLock()
        self.on_change: Callable[[], None] = lambda: None
        self._is_closed = False
        self._runner = TaskRunner(self.refresh)
        with self.lock:
            self.panels = Panels(analysis, self._runner, self.state, index, needs_index=False)

    def refresh(self) -> None:
        """Rebuild `panels`, and cancel the tasks that `state` no longer needs."""
        with self.lock:
            if self._is_closed:
                return
            previous = self.panels
            self.panels = Panels(
                self.analysis, self._runner, self.state, previous.index, previous.needs_index
            )
            self._runner.retain_tasks(self.panels.task_keys)
            self.on_change()

    def wait_until_idle(self, timeout: float | None = None) -> None:
        """Wait until every task has ended, or raise TimeoutError after `timeout` seconds."""
        self._runner.wait_until_idle(timeout)

    def close(self) -> None:
        """Cancel every task, and start no more."""
        with self.lock:
            self._is_closed = True
            self._runner.retain_tasks(())

    @_register_action
    def select_example(self, example_index: int) -> None:
        """Display an example. The latent and the edit stay selected."""
        high = len(self.analysis.examples) - 1
        self._update_state(
            example_index=validate_integer("example_index", example_index, high=high),
            token_index=None,
            search=self.state.search if isinstance(self.state.search, str) else None,
            shading="word" if self.state.latent is None else "latent",
        )

    @_register_action
    def select_word(self, token_index: int) -> None:
        """Explain the word that contains the generated token `token_index`."""
        if (generation := self.panels.generation) is None:
            raise ValueError("The caption is not ready. Call wait_until_idle() first.")
        texts = self.analysis.model.vocabulary.decode_incrementally(generation.token_ids)
        token_index = validate_integer("token_index", token_index, high=len(texts) - 1)
        self._update_state(token_index=find_word_starts(texts)[token_index], shading="word")

    @_register_action
    def select_latent(self, latent: int) -> None:
        """Display a latent's top examples, and its activations on the selected example."""
        self._update_state(latent=self._validate_latent(latent), shading="latent")

    @_register_action
    def select_shading(self, shading: str) -> None:
        """Shade the example by the selected "word" or "latent"."""
        if shading not in ("word", "latent"):
            raise ValueError(f"shading must be 'word' or 'latent', got {shading!r}.")
        self._update_state(shading=shading)

    @_register_action
    def search_text(self, query: str) -> None:
        """Search latents by label and by token. A latent's id selects it."""
        self._validate_latent(0)
        if query.strip().isdecimal():
            self.select_latent(int(query))
        else:
            self._update_state(search=query.strip() or None)

    @_register_action
    def search_region(self, left: float, top: float, right: float, bottom: float) -> None:
        """Search for the latents that fire inside a box, given in the image's pixels."""
        self._validate_latent(0)
        edges = (left, top, right, bottom)
        self._update_state(search=tuple(round(validate_finite_float("box", x)) for x in edges))

    @_register_action
    def toggle_latent(self, latent: int) -> None:
        """Add the ablation of a latent to the edit, or remove it."""
        latents = set(self.state.edit.latents) ^ {self._validate_latent(latent)}
        self._update_edit(latents=tuple(sorted(latents)))

    @_register_action
    def ablate_latents(self, latents: Iterable[int]) -> None:
        """Add the ablations of several latents to the edit."""
        ablated = {*self.state.edit.latents, *map(self._validate_latent, latents)}
        self._update_edit(latents=tuple(sorted(ablated)))

    @_register_action
    def toggle_head(self, layer: int, head: int) -> None:
        """Add the ablation of a head to the edit, or remove it."""
        config = self.analysis.model.cfg
        layer = validate_integer("layer", layer, high=config.n_layers - 1)
        head = validate_integer("head", head, high=config.n_heads - 1)
        self._update_edit(heads=tuple(sorted(set(self.state.edit.heads) ^ {(layer, head)})))

    @_register_action
    def steer_latent(self, latent: int, strength: float | None = DEFAULT_STRENGTH) -> None:
        """Steer along a latent by a fraction of the activation's norm. None removes the steer."""
        steers = dict(self.state.edit.steers)
        steers.pop(latent := self._validate_latent(latent), None)
        if strength is not None:
            steers[latent] = validate_finite_float("strength", strength)
        self._update_edit(steers=tuple(sorted(steers.items())))

    @_register_action
    def start_sweep(self, example_count: int | None = None) -> None:
        """Compare the edit with the baseline and a random control on the first examples.

        If the selected word is marked as hallucinated or suspected, and the explorer has no
        `metrics`, the main score is the `MentionRate` of its class.
        """
        if not self.state.edit:
            raise ValueError("There is no edit to sweep. Ablate or steer a latent or a head first.")
        high = len(self.analysis.examples)
        example_count = high if example_count is None else example_count
        self._update_state(
            sweep_count=validate_integer("example_count", example_count, low=1, high=high),
            sweep_category=self.panels.target_category,
        )

    @_register_action
    def label_latent(self) -> None:
        """Have the model label the selected latent."""
        self._update_state(latent_to_label=self.state.latent)

    @_register_action
    def set_label(self, latent: int, label: str) -> None:
        """Set a latent's label in the index. Blank text removes it."""
        if self.panels.index is None:
            raise ValueError("There is no index to store the label in. Select a latent first.")
        self.panels.index.set_label(latent, label.strip() or None)
        self.refresh()

    @_register_action
    def cancel_task(self, name: str) -> None:
        """Cancel the task `panels.tasks[name]`."""
        if task := self.panels.tasks.get(name):
            self._runner.cancel_task(task)
        self.refresh()

    @_register_action
    def retry_task(self, name: str) -> None:
        """Start the task `panels.tasks[name]` again."""
        if task := self.panels.tasks.get(name):
            self._runner.remove_task(task)
        self.refresh()

    @_register_action
    def recompute_results(self) -> None:
        """Discard every result but the index, as is necessary after the model changes."""
        with self.lock:
            self._runner.remove_all_tasks()
            self._update_state(token_index=None, sweep_count=None, latent_to_label=None)

    def _update_state(self, **changes: Any) -> None:
        with self.lock:
            self.state = replace(self.state, **changes)
            self.refresh()

    def _update_edit(self, **changes: Any) -> None:
        self._update_state(edit=replace(self.state.edit, **changes), sweep_count=None)

    def _validate_latent(self, latent: int) -> int:
        if self.analysis.sae is None:
            raise ValueError("This explorer has no SAE. Pass sae= to Explorer.")
        return validate_integer("latent", latent, high=self.analysis.sae.cfg.d_sae - 1)
