"""Define and validate a benchmark without a model, and run it on one."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Unpack

from xxhash import xxh3_128_digest

from interp.benchmark import vti_fitting
from interp.benchmark.builtin_methods import CONTROLLED_METHODS, build_builtin_grids
from interp.benchmark.grid import AnyCondition, MethodGrid
from interp.benchmark.result import BenchmarkResult
from interp.benchmark.runner import BenchmarkRunner
from interp.benchmark.timing import describe_hardware
from interp.core.tokens import CAPTION_PROMPT
from interp.data.coco import Coco, CocoSample
from interp.data.images import load_image
from interp.data.pope import SUBSETS, PopeQuestion, pope_questions
from interp.experiments.redaction import redact_names
from interp.experiments.result import BASELINE
from interp.forward.feature_cache import share_image_features
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.steer import SSL
from interp.mitigations.vti import VTI
from interp.runs.execution import keep_connected
from interp.runs.options import DecodingRunKwargs, RunOptions
from interp.utils.validation import validate_integer

_CONTROL_NAME = re.compile(r".*, random( \d+)?", re.S)


class Benchmark:
    """Tune each method on `tuning_images`, and score its selected setting on `test_images`.

    The constructor validates every argument, and needs no model.

    Args:
        tuning_images: Labelled images, on which the settings are selected.
        test_images: Other labelled images, on which they are scored.
        methods: Names of built-in methods. "default" stands for PAI, Devils, VISTA, VTI, DeCo,
            VHR, ProjectAway, FirstLogitBoosting, Recheck and SkipNewline, and "decoding" for VCD,
            DoLa, OPERA and Beam.
        custom_methods: More rows by name. Each is a `MethodGrid`, or a condition as in `compare`.
        ssl: If given, SSL along its two directions is one more row.
        training_images: The images on which VTI is fitted. By default, `tuning_images`.
        prompt: The prompt for the captions.
        controls: The number of random controls for each method that has directions or units.
        pope_image_count: The maximum number of test images for POPE's questions. 0 omits POPE.
        timing_image_count: The maximum number of tuning images for the timings. 0 omits them.
        **options: The fields of `interp.RunOptions`, such as `max_new_tokens`, `cache_dir` and
            `ray`.

    Raises:
        TypeError: An image has no labels, or an option is unknown.
        ValueError: A set of images is empty, a test image is also a tuning or training image, there
            is no method, a name is unknown or used twice, or a grid is invalid.
    """

    def __init__(
        self,
        tuning_images: Iterable[CocoSample],
        test_images: Iterable[CocoSample],
        methods: Iterable[str] | str = "default",
        *,
        custom_methods: Mapping[str, MethodGrid | AnyCondition] | None = None,
        ssl: SSL | None = None,
        training_images: Iterable[CocoSample] | None = None,
        prompt: str = CAPTION_PROMPT,
        controls: int = 1,
        pope_image_count: int = 100,
        timing_image_count: int = 16,
        **options: Unpack[DecodingRunKwargs],
    ) -> None:
        self._option_values, self._options = options, RunOptions(**options)
        if not isinstance(prompt, str):
            raise TypeError(f"prompt must be a string, got {prompt!r:.80}.")
        self._prompt, self._ssl = prompt, ssl
        self._control_count = validate_integer(
            "controls", int(controls) if isinstance(controls, bool) else controls
        )
        if isinstance(methods, Mapping):
            raise TypeError("methods takes built-in names. Pass a mapping as custom_methods.")
        self._method_names = [methods] if isinstance(methods, str) else list(methods)
        self._custom_grids = _build_custom_grids({} if custom_methods is None else custom_methods)
        self._grid_sizes = {name: len(grid) for name, grid in self._build_grids().items()}
        self._tuning_images = _validate_images("tuning_images", tuning_images)
        self._test_images = _validate_images("test_images", test_images)
        self._training_images = self._tuning_images
        if training_images is not None:
            self._training_images = _validate_images("training_images", training_images)
        timing_count = validate_integer("timing_image_count", timing_image_count)
        self._timing_images = self._tuning_images[:timing_count]
        self._questions = _build_questions(
            self._test_images, validate_integer("pope_image_count", pope_image_count)
        )
        _validate_disjoint(self._test_images, {*self._tuning_images, *self._training_images})

    def count_texts(self) -> dict[str, int]:
        """Count the texts that `run` generates if none is stored and no method fails.

        Returns:
            The count for each stage. Those of "controls" and "POPE" are upper bounds.
        """
        setting_count = sum(size for size in self._grid_sizes.values() if size > 1)
        method_count, test_count = len(self._grid_sizes), len(self._test_images)
        fits_vti = "VTI" in self._grid_sizes.keys() - self._custom_grids.keys()
        question_count = len({(x.image_id, x.text) for y in self._questions.values() for x in y})
        return {
            "fitting": fits_vti * len(self._training_images[: vti_fitting.MAX_IMAGE_COUNT]),
            "tuning": (setting_count and setting_count + 1) * len(self._tuning_images),
            "scoring": (method_count + 1) * test_count,
            "controls": self._count_controls() * test_count,
            # The baseline is asked again beside the methods that remove tokens, such as Recheck.
            "POPE": (method_count + min(method_count, 2)) * question_count,
            "timing": (method_count + 1) * len(self._timing_images),
        }

    def run(self, model: HookedVLM) -> BenchmarkResult:
        """Run every stage. Texts, timings and fitted directions are stored, so a call resumes.

        A method that fails or that the model does not support gets a row with the reason.

        Args:
            model: The model to run.

        Returns:
            The scores of each method, and of each setting that was tried.
        """
        runner = BenchmarkRunner(model, self._prompt, self._option_values)
        arguments = model, self._training_images, self._prompt, self._options
        grids = self._build_grids(cache(partial(vti_fitting.load_or_fit_vti, *arguments)))
        with keep_connected(self._options):
            tuning = runner.tune(grids, self._tuning_images)
            images, questions = self._test_images, self._questions
            with share_image_features(model.backbone):
                captions = runner.caption(images, self._control_count)
                pope = runner.ask_pope(images, questions) if questions else None
        seconds = runner.measure_seconds(self._timing_images) if self._timing_images else {}
        captions.settings["benchmark"] = {
            "tuning images": len(self._tuning_images),
            "timing images": len(self._timing_images),
            "timing device": describe_hardware(model),
        }
        return BenchmarkResult(
            captions,
            tuning,
            {name: runner.setting_labels.get(name, "") for name in grids},
            {name: " ".join(notes) for name, notes in runner.notes.items()},
            pope,
            seconds,
        )

    def _build_grids(self, get_vti: Callable[[], VTI] | None = None) -> dict[str, MethodGrid]:
        """Without `get_vti`, VTI's grid has only a size."""
        grids = build_builtin_grids(
            self._method_names,
            self._ssl,
            get_vti,  # type: ignore[arg-type]
            self._options.max_new_tokens,
        )
        if repeated_names := grids.keys() & self._custom_grids.keys():
            raise ValueError(
                f"{min(repeated_names)!r} is both a built-in and a custom method. Rename the "
                "custom one, or leave the built-in one out of methods."
            )
        if not grids and not self._custom_grids:
            raise ValueError("There is no method to run. Pass methods or custom_methods.")
        return grids | self._custom_grids

    def _count_controls(self) -> int:
        """Whether a custom method has a control is known only with the model."""
        names = self._grid_sizes.keys() & {*CONTROLLED_METHODS, *self._custom_grids}
        return self._control_count * len(names)


def _build_custom_grids(methods: Mapping[str, MethodGrid | AnyCondition]) -> dict[str, MethodGrid]:
    if not isinstance(methods, Mapping) or not all(isinstance(x, str) and x for x in methods):
        raise TypeError(
            'custom_methods must map names to methods, as in {"mine": MethodGrid(...)}.'
        )
    grids = {}
    for original_name, name in redact_names(methods).items():
        if name == BASELINE or _CONTROL_NAME.fullmatch(name):
            raise ValueError(f"The name {name!r} is reserved for the baseline or a control.")
        method = methods[original_name]
        grids[name] = method if isinstance(method, MethodGrid) else MethodGrid(method)
        try:
            grids[name].build_settings()
        except Exception as error:
            error.add_note(f"Raised while building the settings of {name!r}.")
            raise
    return grids


def _validate_images(name: str, images: Iterable[CocoSample]) -> Coco:
    samples = Coco(images)
    if not samples:
        raise ValueError(f"{name} is empty. Pass at least one image.")
    if not all(isinstance(sample, CocoSample) for sample in samples):
        raise TypeError(f"{name} needs labels. Pass images from load_coco, or CocoSample objects.")
    return samples


def _validate_disjoint(test_images: Coco, other_images: Iterable[CocoSample]) -> None:
    """Compare pixels, so that a copy under another name or id is also found."""

    def hash_pixels(image: CocoSample) -> bytes:
        return xxh3_128_digest(load_image(image).tobytes())

    digests = set(map(hash_pixels, other_images))
    if shared_ids := [image.image_id for image in test_images if hash_pixels(image) in digests]:
        raise ValueError(
            f"{len(shared_ids)} of the test images, such as image {shared_ids[0]}, are also tuning "
            "or training images. Pass disjoint sets, as from coco.split(300, 100)."
        )


def _build_questions(images: Coco, image_count: int) -> dict[str, list[PopeQuestion]]:
    if not image_count:
        return {}
    try:
        return {subset: pope_questions(images, subset, image_count) for subset in SUBSETS}
    except ValueError as error:
        raise ValueError(f"{error} Pass pope_image_count=0 (--pope-images 0).") from None
