"""Render the explorer's panels to HTML."""

from jinja2 import ChoiceLoader, PackageLoader

from interp.explorer.panels import PAGE_SIZE, Panels
from interp.explorer.state import is_decoder_sae
from interp.views.heatmap import Shading
from interp.views.page import TEMPLATES, View

REGIONS = ("gallery", "example", "word", "edit", "continuation", "latent", "sweep", "code")
"""The parts of the widget that are updated independently, each with a template of its name."""
_TEMPLATES = TEMPLATES.overlay(
    loader=ChoiceLoader([PackageLoader("interp.explorer"), PackageLoader("interp.views")])
)


def read_asset(name: str) -> str:
    """Return a script or a style sheet, with its includes."""
    return _TEMPLATES.get_template(name).render()


def render_regions(panels: Panels, code: str, is_live: bool) -> dict[str, str]:
    """Return the HTML of each region. Only a live region has controls and partial results."""
    values = {
        "panels": panels,
        "state": panels.state,
        "tasks": panels.tasks,
        "example_count": len(panels.analysis.examples),
        "page_size": PAGE_SIZE,
        "has_sae": panels.analysis.sae is not None,
        "has_decoder_sae": is_decoder_sae(panels.analysis.sae),
        "no_shading": Shading({}, (0, 0)),
        "code": code,
        "is_live": is_live,
    }
    return {name: _TEMPLATES.get_template(f"{name}.html").render(values) for name in REGIONS}


def render_static_view(panels: Panels, code: str) -> View:
    """Return the state as HTML that needs no kernel."""
    regions = render_regions(panels, code, is_live=False)
    return View("Explorer", _TEMPLATES.get_template("static.html").render(regions=regions))
