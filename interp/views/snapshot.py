"""Keep a static copy of a widget's state in the notebook, for readers who have no kernel."""

import uuid
from collections.abc import Callable
from typing import Any

from IPython.display import DisplayHandle, display

from interp.views.page import View


class Snapshot:
    """An HTML output that follows a widget's output, and is hidden while the widget is live.

    A notebook stores only a widget's id. It does store the updates of an HTML output.

    Args:
        render_html: Returns the widget's current state as static HTML.

    Attributes:
        live_marker: The HTML that the widget must contain to hide the snapshot.
    """

    def __init__(self, render_html: Callable[[], str]) -> None:
        self._render_html = render_html
        self._class_name = f"interp-snapshot-{uuid.uuid4().hex}"
        self._handle = DisplayHandle()
        self._html: str | None = None
        self.live_marker = View.render("live_marker.html", "", class_name=self._class_name).html

    @property
    def is_displayed(self) -> bool:
        return self._html is not None

    def display_with_widget(self, widget: Any) -> None:
        """Display `widget`, then its snapshot."""
        bundle = widget._repr_mimebundle_()
        data, metadata = bundle if isinstance(bundle, tuple) else (bundle, {})
        display({**data, "text/plain": type(widget).__name__}, metadata=metadata, raw=True)
        self._html = self._render_output()
        self._handle.display({"text/html": self._html}, raw=True)

    def update_output(self) -> None:
        """Replace the snapshot, if it is displayed and the state has changed."""
        if self.is_displayed and self._html != (html := self._render_output()):
            self._html = html
            self._handle.update({"text/html": html}, raw=True)

    def _render_output(self) -> str:
        html = self._render_html()
        return View.render("snapshot.html", "", class_name=self._class_name, html=html).html
