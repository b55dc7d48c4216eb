"""Measure the explorer's opening time and click latency in JupyterLab, in headless Chromium.

The explorer has 1,000 image files and the index of a random SAE with 131,072 latents. A time runs
from the command or the click to the first frame that shows its result.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import jupyter_lab

SETUP_CELL = """
import shutil, interp
from interp.demo import assets
from sae_lens import TopKSAE, TopKSAEConfig

model = interp.HookedVLM.from_pretrained(
    "HuggingFaceTB/SmolVLM-256M-Instruct", processor_kwargs={"do_image_splitting": False}
)
sae = TopKSAE(TopKSAEConfig(d_in=model.cfg.d_model, d_sae=131_072, k=32))
sae.cfg.metadata.hook_name = "blocks.24.hook_resid_post"
images = [shutil.copy(assets.photos()[index % 5].path, f"{index}.jpg") for index in range(1000)]
index = interp.index_latents(model, sae, images[:2], max_new_tokens=16)
interp.Explorer
"""
EXPLORER_CELL = "interp.Explorer(model, images, index=index, max_new_tokens=64)"
CLICK_SCRIPT = """async (cell) => {
    const startTime = performance.now();
    cell.click();
    do await new Promise(requestAnimationFrame); while (cell.ariaPressed !== "true");
    return performance.now() - startTime;
}"""
CLICK_COUNT = 20
jupyter_lab.TIMEOUT_SECONDS = 600


def wait_until_idle(explorer):
    explorer.locator("progress").first.wait_for(state="detached")


with (
    sync_playwright() as playwright,
    tempfile.TemporaryDirectory() as directory,
    jupyter_lab.JupyterLab(
        playwright.chromium.launch(executable_path=shutil.which("chromium")), Path(directory)
    ) as lab,
):
    lab.run_notebook([SETUP_CELL])
    lab.run_command("notebook:insert-cell-below")
    lab.run_command("notebook:replace-selection", text=EXPLORER_CELL)
    explorer = lab.page.locator(".explorer:not(.static)")
    start_time = time.perf_counter()
    lab.run_command("notebook:run-cell")
    explorer.locator(".gallery img").nth(5).wait_for()
    print(f"Opening, up to the first page of images: {time.perf_counter() - start_time:.2f} s")
    words = [explorer.locator(".text [data-query]").nth(index) for index in (0, 1)]
    words[0].wait_for()
    wait_until_idle(explorer)
    explorer.get_by_label("Search latents").fill("100000")
    start_time = time.perf_counter()
    explorer.get_by_label("Search latents").press("Enter")
    explorer.get_by_text("Nearest latents").wait_for()
    print(f"The first latent's card: {time.perf_counter() - start_time:.2f} s")
    for word in words:
        word.evaluate(CLICK_SCRIPT)
        wait_until_idle(explorer)
    times = [words[index % 2].evaluate(CLICK_SCRIPT) for index in range(CLICK_COUNT)]
    print(f"A computed word: median {statistics.median(times):.0f} ms, max {max(times):.0f} ms")
    print(f"Load average: {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores")
