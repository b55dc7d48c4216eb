"""The explorer as an anywidget."""

import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from interp.backbones.chat import Messages, PromptText
from interp.core.sae_encoding import validate_sae_model
from interp.core.tokens import CAPTION_PROMPT
from interp.data.arguments import ExampleInputs, list_examples
from interp.data.sources import is_table
from interp.engine.requests import Generation
from interp.experiments.result import Result
from interp.explorer.analysis import Analysis
from interp.explorer.rendering import REGIONS, read_asset, render_regions, render_static_view
from interp.explorer.reproduction import VariableNames, format_python
from interp.explorer.session import ACTIONS, ExplorerSession
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.base import Intervention
from interp.latents.index import LatentIndex
from interp.metrics.base import Metrics
from interp.utils.storage import PathLike
from interp.utils.validation import validate_integer
from interp.views.page import View
from interp.views.snapshot import Snapshot
from interp.views.tasks import describe_error

_SNAPSHOT_INTERVAL_SECONDS = 1.0


class Explorer(anywidget.AnyWidget):
    """Browse captions, explain a word, edit the model and sweep the edit, in one widget.

    Captions are greedy. Work runs on background threads, and only for what is displayed.

    Args:
        model: The model to explore.
        examples: Images or examples, as in `compare`. Labels mark the hallucinated words. Without
            labels, an object is marked if the model denies it when asked.
        sae: An SAE or a transcoder. With None, the explorer has heads and patches only.
        index: The SAE's index, for top examples and labels. By default, the first 32 examples are
            indexed when a latent is first selected.
        prompt: The prompt of each example that has none.
        metrics: The metrics of a sweep, as in `compare`.
        max_new_tokens: The maximum length of a caption.

    Attributes:
        session: Has a method for each control, such as `select_word` and `toggle_latent`.
        model: As given.
        examples: One `Example` per input.
        sae: As given, or that of `index`.
        metrics: As given.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `examples` is empty, `sae` does not match `model`, or `index` is of another SAE.
    """

    _esm = read_asset("explorer.js")
    _css = read_asset("explorer.css")
    _region_names = traitlets.List(list(REGIONS)).tag(sync=True)
    _live_marker = traitlets.Unicode().tag(sync=True)
    _error = traitlets.Unicode().tag(sync=True)

    def __init__(
        self,
        model: HookedVLM,
        examples: ExampleInputs,
        sae: Any = None,
        *,
        index: LatentIndex | None = None,
        prompt: PromptText | Messages = CAPTION_PROMPT,
        metrics: Metrics | None = None,
        max_new_tokens: int = 128,
    ) -> None:
        if not isinstance(model, HookedVLM) or not isinstance(index, LatentIndex | None):
            raise TypeError(
                "model must be a HookedVLM and index a LatentIndex or None, got "
                f"{type(model).__name__} and {type(index).__name__}."
            )
        if index is not None and sae is not None and sae is not index.sae:
            raise ValueError("index is of another SAE object. Pass sae=index.sae, or omit sae.")
        self.model, self.sae, self.metrics = model, index.sae if index else sae, metrics
        if self.sae is not None:
            validate_sae_model(self.sae, model)
        max_new_tokens = validate_integer("max_new_tokens", max_new_tokens, low=1)
        self.examples = list_examples(examples, prompt)
        if not self.examples:
            raise ValueError("examples is empty. Pass at least one image.")
        is_indexable = isinstance(examples, Sequence) and not isinstance(examples, str)
        is_reusable = is_indexable and not is_table(examples) and prompt == CAPTION_PROMPT
        self._given_examples = examples if is_reusable else self.examples
        self._given_index = index
        self._namespace: Mapping[str, Any] = sys._getframe(1).f_globals
        self._snapshot = Snapshot(lambda: self._render_static_view().html)
        self._snapshot_timer: threading.Timer | None = None
        super().__init__(_live_marker=self._snapshot.live_marker)
        self.add_traits(**{f"_{x}_html": traitlets.Unicode().tag(sync=True) for x in REGIONS})
        self.on_msg(self._handle_message)
        analysis = Analysis(model, self.examples, self.sae, metrics, max_new_tokens)
        self.session = ExplorerSession(analysis, index)
        self.session.on_change = self._update_regions
        self.session.refresh()

    @property
    def generation(self) -> Generation | None:
        """The selected example's caption, once it is ready."""
        return self.session.panels.generation

    @property
    def interventions(self) -> list[Intervention]:
        """The current edit."""
        return self.session.state.edit.build_interventions(self.sae)

    @property
    def index(self) -> LatentIndex | None:
        """The given index, or the one that the explorer built, with any new labels."""
        return self.session.panels.index

    @property
    def result(self) -> Result | None:
        """The finished sweep of the current edit."""
        return self.session.panels.result

    def wait_until_idle(self, timeout: float | None = None) -> None:
        """Wait for the background work of the current state. An interrupt cancels it.

        Args:
            timeout: The limit in seconds.

        Raises:
            TimeoutError: Work is still running after `timeout`.
        """
        self.session.wait_until_idle(timeout)
        self._update_snapshot()

    def to_python(self) -> str:
        """Write the code that reproduces the current state.

        Returns:
            Code that refers to the model, the examples and the SAE by the caller's variable names.
        """
        namespace = {id(x): name for name, x in list(self._namespace.items()) if name[0] != "_"}
        explorer_name = namespace.get(id(self), "explorer")

        def get_name(attribute: str, value: object) -> str:
            return namespace.get(id(value), f"{explorer_name}.{attribute}")

        names = VariableNames(
            get_name("model", self.model),
            get_name("examples", self._given_examples),
            get_name("sae", self.sae),
            get_name("metrics", self.metrics),
            None if self._given_index is None else get_name("index", self._given_index),
        )
        return format_python(self.session.panels, names)

    def save(self, path: PathLike) -> Path:
        """Write the current state as one HTML file that works offline.

        Args:
            path: The output file.

        Returns:
            The path of the file.

        Raises:
            ValueError: `path` has the extension of another format.
        """
        return self._render_static_view().save(path)

    def close(self) -> None:
        """Cancel the background work, and disconnect the widget."""
        if hasattr(self, "session"):
            self.session.close()
        super().close()

    def _ipython_display_(self) -> None:
        with self.session.lock:
            self._update_regions()  # The explorer's own variable now exists.
            self._snapshot.display_with_widget(self)

    def _render_static_view(self) -> View:
        with self.session.lock:
            return render_static_view(self.session.panels, self.to_python())

    def _update_regions(self) -> None:
        try:
            regions = render_regions(self.session.panels, self.to_python(), is_live=True)
        except Exception as error:  # The previous HTML would be stale.
            regions, self._error = dict.fromkeys(REGIONS, ""), describe_error(error)
        with self.hold_sync():
            for name, html in regions.items():
                setattr(self, f"_{name}_html", html)
        if self._snapshot.is_displayed and self._snapshot_timer is None:
            self._snapshot_timer = threading.Timer(
                _SNAPSHOT_INTERVAL_SECONDS, self._update_snapshot
            )
            self._snapshot_timer.start()

    def _update_snapshot(self) -> None:
        with self.session.lock:
            self._snapshot_timer = None
            self._snapshot.update_output()

    def _handle_message(self, _: object, message: dict[str, Any], buffers: object) -> None:
        with self.session.lock:
            try:
                self._error = ""
                action = message["action"]
                if action in ACTIONS:
                    getattr(self.session, action)(*message["arguments"])
                elif action == "download_page":
                    self._send_file("explorer.html", self._render_static_view())
                elif action == "download_report" and self.session.panels.report:
                    self._send_file("report.html", self.session.panels.report)
            except Exception as error:  # Jupyter does not display the exceptions of a callback.
                self._error = describe_error(error)

    def _send_file(self, name: str, view: View) -> None:
        self.send({"file_name": name, "html": view.render_page()})
