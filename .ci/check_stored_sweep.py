"""Store a small sweep of a real model, then extend it in a new process, which must reuse it.

Usage: python check_stored_sweep.py [COCO_DIRECTORY]. By default it uses the demo's images.
"""

import multiprocessing
import platform
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_COUNT = 4


def run_sweep(
    layers: list[int], cache_directory: str, coco_directory: str | None
) -> tuple[dict[str, list[str]], int]:
    """Return the texts of each condition, and how many requests reached the model."""
    for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=category, module=r"interp(\.|$)")
    import torch

    import interp
    from interp.demo import assets
    from interp.hooked_vlm.request_runner import iter_request_steps

    images = interp.load_coco(coco_directory) if coco_directory else assets.photos()
    model = interp.HookedVLM.from_pretrained(MODEL, processor_kwargs={"do_image_splitting": False})
    directions = torch.randn(2, model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    request_counts = []

    # sys.monitoring observes the calls without a patch, which could change the cache keys.
    def record_request_count(*_: object) -> None:
        request_counts.append(len(sys._getframe(1).f_locals["requests"]))

    tool_id, event = sys.monitoring.PROFILER_ID, sys.monitoring.events.PY_START
    sys.monitoring.use_tool_id(tool_id, "check_stored_sweep")
    sys.monitoring.register_callback(tool_id, event, record_request_count)
    sys.monitoring.set_local_events(tool_id, iter_request_steps.__code__, event)
    result = interp.sweep_layers(
        model,
        images[:IMAGE_COUNT],
        interp.SSL(*directions, layer=0, gamma=0.5),
        layers,
        controls=False,
        max_new_tokens=8,
        cache_dir=cache_directory,
    )
    texts = {name: [x.text for x in outputs] for name, outputs in result.generations.items()}
    return texts, sum(request_counts)


def main() -> None:
    coco_directory = sys.argv[1] if len(sys.argv) > 1 else None
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor,
    ):
        (stored_texts, stored_count), (resumed_texts, resumed_count) = (
            executor.submit(run_sweep, layers, cache_directory, coco_directory).result()
            for layers in ([8], [8, 16])
        )
    assert stored_count >= 2 * IMAGE_COUNT, stored_count
    assert all(stored_texts["baseline"]), stored_texts
    assert {name: resumed_texts[name] for name in stored_texts} == stored_texts
    # The new layer costs IMAGE_COUNT requests. A few stored ones may be rerun as a check.
    assert IMAGE_COUNT <= resumed_count < stored_count, (resumed_count, stored_count)
    print(
        f"Python {platform.python_version()}: stored {2 * IMAGE_COUNT} texts, then generated "
        f"{resumed_count} for a sweep of {3 * IMAGE_COUNT}."
    )


if __name__ == "__main__":
    main()
