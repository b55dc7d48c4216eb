"""Execute notebooks on real weights, and store their outputs in place for the documentation site.

Each runs in a new kernel, in cache/notebooks. A notebook that fails is left unchanged. Afterwards,
check that its prose still agrees with its outputs.
"""

import argparse
import base64
import io
import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

from interp.utils.storage import write_atomically
from interp.views.page import encode_image_url

ROOT = Path(__file__).parents[1]
WORKING_DIRECTORY = ROOT / "cache" / "notebooks"
JPEG_URL_PATTERN = re.compile(r"data:image/jpeg;base64,([\w+/=]+)")
THUMBNAIL_SIZE = 336  # The width in pixels at which a view displays its image.
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


def downscale_jpeg_url(match: re.Match[str]) -> str:
    image = Image.open(io.BytesIO(base64.b64decode(match[1])))
    return encode_image_url(image, THUMBNAIL_SIZE) if max(image.size) > THUMBNAIL_SIZE else match[0]


def clean_outputs(notebook: nbformat.NotebookNode) -> None:
    """Downscale the images, and remove what needs a kernel or describes the machine.

    A widget is followed by an HTML output with its state, which stays. Standard error holds
    progress bars and warnings with paths, so it is printed and not stored.
    """
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        for output in list(cell.get("outputs", ())):
            data = output.get("data", {})
            if output.get("name") == "stderr":
                sys.stderr.write(output.text)
                cell.outputs.remove(output)
            elif WIDGET_MIME_TYPE in data:
                cell.outputs.remove(output)
            elif "text/html" in data:
                data["text/html"] = JPEG_URL_PATTERN.sub(downscale_jpeg_url, data["text/html"])


def run_notebook(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    WORKING_DIRECTORY.mkdir(parents=True, exist_ok=True)
    client = NotebookClient(notebook, record_timing=False, store_widget_state=False)
    client.execute(cwd=WORKING_DIRECTORY)
    clean_outputs(notebook)
    write_atomically(path, f"{nbformat.writes(notebook)}\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default, all of notebooks/")
    for path in parser.parse_args().notebooks or sorted(ROOT.glob("notebooks/*.ipynb")):
        print(f"Running {path.name}", flush=True)
        run_notebook(path)


if __name__ == "__main__":
    main()
