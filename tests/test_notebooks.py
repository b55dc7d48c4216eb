"""Every notebook runs in a kernel, with a tiny random model in place of the demo's."""

import base64
import io
import re
from pathlib import Path

import build_docs
import nbformat
import pytest
import run_notebooks
from jupyter_client import KernelManager
from nbclient import NotebookClient
from nbformat.v4 import new_output
from PIL import Image

from interp.views.page import encode_image_url

TEST_DIRECTORY = Path(__file__).parent
NOTEBOOKS = sorted(TEST_DIRECTORY.parent.glob("notebooks/*.ipynb"))
# The final reset leaves the notebook an empty namespace.
SETUP_CELL = """
import os, pathlib, sys
os.chdir({working_directory!r})
os.environ["INTERP_CACHE"] = "cache"
sys.path.insert(0, {test_directory!r})
import interp, test_docs, tiny_models
from interp.demo import assets
model = interp.HookedVLM(*tiny_models.build_tiny_smolvlm())
interp.HookedVLM.from_pretrained = lambda *_, model=model, **__: model
interp.download_coco = test_docs.write_coco
interp.Coco.sample = lambda coco, *_: coco[:2]
assets.mining_record = lambda: dict(hallucinated=1, faithful=2)
assets.SAE_FOLDER, assets.LAYER = pathlib.Path("sae"), 1
tiny_models.build_random_sae().save_model("sae")
%reset -f
"""


@pytest.fixture(scope="module")
def kernel_manager():
    """One kernel for all notebooks, because importing torch takes longer than running one."""
    manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
    manager.start_kernel()
    yield manager
    manager.shutdown_kernel(now=True)


def execute_notebook(notebook, kernel_manager, working_directory):
    """Return the MIME bundle of each output."""
    setup = SETUP_CELL.format(
        working_directory=str(working_directory), test_directory=str(TEST_DIRECTORY)
    )
    notebook.cells.insert(0, nbformat.v4.new_code_cell(setup))
    client = NotebookClient(notebook, km=kernel_manager, timeout=300)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    return [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.fixture(scope="module", params=NOTEBOOKS, ids=lambda path: path.stem)
def mime_bundles(request, kernel_manager, tmp_path_factory):
    notebook = nbformat.read(request.param, as_version=4)
    return execute_notebook(notebook, kernel_manager, tmp_path_factory.mktemp("notebook"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_executed_in_order_and_listed_on_the_site(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any(cell.outputs for cell in cells)
    assert f"{path.stem}.md" in (TEST_DIRECTORY.parent / "docs/site.yml").read_text("utf-8")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_small_and_has_no_absolute_path_or_progress_bar(path):
    text = path.read_text("utf-8")
    assert len(text) < 400_000
    assert not re.search(r"""["'\s]/(home|root|tmp|Users|work)/|\d%\|""", text)


def test_cleaning_keeps_only_static_outputs_with_small_images():
    html = f'<img src="{encode_image_url(Image.new("RGB", (640, 320)))}">'
    outputs = [
        new_output("stream", name="stderr", text="Loading weights"),
        new_output("display_data", {run_notebooks.WIDGET_MIME_TYPE: {"model_id": "0"}}),
        new_output("display_data", {"text/html": html}),
        new_output("stream", name="stdout", text="baseline"),
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=outputs)])
    run_notebooks.clean_outputs(notebook)
    view, stream = notebook.cells[0].outputs
    content = base64.b64decode(run_notebooks.JPEG_URL_PATTERN.search(view.data["text/html"])[1])
    assert Image.open(io.BytesIO(content)).size == (336, 168)
    assert stream.text == "baseline"


def test_site_displays_a_figure_as_an_image():
    output = new_output("display_data", {"image/png": "AAAA\n", "text/plain": "<Figure>"})
    assert build_docs.render_output(output).startswith('<img src="data:image/png;base64,AAAA"')


@pytest.mark.slow
def test_counting_notebook_reads_the_annotations_of_coco(kernel_manager, tmp_path):
    notebook = nbformat.read(TEST_DIRECTORY.parent / "notebooks/7_your_own_task.ipynb", 4)
    cell = notebook.cells[1]
    cell.source = re.sub(r"None  # Or (interp.*\)).*", r"\1", cell.source)
    [bundle] = filter(None, execute_notebook(notebook, kernel_manager, tmp_path))
    assert "6 examples of 2 images" in bundle["text/html"]


@pytest.mark.slow
def test_notebook_displays_a_view(mime_bundles):
    assert any('class="interp ' in bundle.get("text/html", "") for bundle in mime_bundles)


@pytest.mark.slow
def test_figures_are_displayed_as_images(mime_bundles):
    figures = [bundle for bundle in mime_bundles if "<Figure" in bundle.get("text/plain", "")]
    assert all("image/png" in bundle for bundle in figures)
