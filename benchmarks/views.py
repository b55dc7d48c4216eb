"""Measure the size and Chromium load time of a view of 512 tokens and 576 image positions.

Neither depends on the weights, so SmolVLM-256M replaces LLaVA. It has 576 image positions for
eight tiles and a global image, at 64 each.
"""

import dataclasses
import shutil
import tempfile
import time
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright
from sae_lens import TopKSAE, TopKSAEConfig

import interp
from interp.demo import assets

model = interp.HookedVLM.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
[generation] = model.generate(
    Image.open(assets.photos()[0].path).resize((640, 320)), max_new_tokens=1
)
generation = dataclasses.replace(generation, token_ids=list(range(1000, 1512)))
sae = TopKSAE(TopKSAEConfig(d_in=model.cfg.d_model, d_sae=64, k=32))
views = {
    "8 latents": interp.view_tokens(model, generation, sae, range(8), layer=24),
    "attribution": interp.view_attribution(
        interp.attribute(model, generation, "relative_attention")
    ),
}
print(f"{generation.roles.count('image')} image positions")
with sync_playwright() as playwright, tempfile.TemporaryDirectory() as directory:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    for name, view in views.items():
        path, page = view.save(Path(directory, "view.html")), browser.new_page(offline=True)
        start_time = time.perf_counter()
        page.goto(path.as_uri())
        page.screenshot()
        seconds = time.perf_counter() - start_time
        print(f"{name}: {path.stat().st_size / 1e6:.2f} MB, {seconds:.2f} s")
