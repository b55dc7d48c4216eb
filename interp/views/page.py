"""Render templates, with autoescaping, to self-contained HTML."""

import base64
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from interp.utils.storage import PathLike, validate_file_extension, write_atomically

TEMPLATES = Environment(
    loader=PackageLoader("interp.views"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


@dataclass(frozen=True)
class View:
    """Self-contained HTML that Jupyter displays. It needs no network access and no kernel.

    Attributes:
        title: The title of the saved page.
        html: The HTML fragment.
    """

    title: str
    html: str = field(repr=False)

    @classmethod
    def render(cls, template: str, title: str, **values: object) -> "View":
        """Render a template.

        Args:
            template: The name of a file in `interp/views/templates`.
            title: The title of the view, which is also a template variable.
            **values: The other template variables.

        Returns:
            The view.
        """
        return cls(title, TEMPLATES.get_template(template).render(title=title, **values))

    def save(self, path: PathLike) -> Path:
        """Write the view as a standalone HTML file that works offline.

        Args:
            path: The output file. An existing file is replaced atomically.

        Returns:
            The path of the file.

        Raises:
            ValueError: If `path` has the extension of another format.
        """
        return write_atomically(validate_file_extension(path, ".html"), self.render_page().encode())

    def render_page(self) -> str:
        """Wrap the view in a complete HTML document.

        Returns:
            The text that `save` writes.
        """
        return View.render("page.html", self.title, view=self).html

    def _repr_html_(self) -> str:
        return self.html


def round_significant(value: float, digits: int = 4) -> float:
    """Round to `digits` significant digits to reduce page size."""
    return float(f"{value:.{digits}g}")


def encode_image_url(image: Image.Image, longest_side: int = 640) -> str:
    """Return a JPEG data URL of an RGB image, downscaled and without its metadata."""
    thumbnail, buffer = image.copy(), io.BytesIO()
    thumbnail.info.clear()
    thumbnail.thumbnail((longest_side, longest_side))
    thumbnail.save(buffer, "JPEG", quality=85)
    return encode_data_url("image/jpeg", buffer.getvalue())


def encode_figure_url(figure: Any) -> str:
    """Return a PNG data URL of a matplotlib figure."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return encode_data_url("image/png", buffer.getvalue())


def encode_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
