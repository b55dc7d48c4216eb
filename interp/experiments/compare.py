"""Run and score the same examples under several conditions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import pandas as pd

from interp.backbones.chat import describe_prompt
from interp.core.tokens import CAPTION_PROMPT
from interp.data.coco import Coco, CocoSample
from interp.data.examples import Example, format_indices
from interp.experiments.controls import Controls, iter_control_methods
from interp.experiments.methods import (
    Conditions,
    build_run_metadata,
    normalize_conditions,
    run_methods,
    time_method,
    validate_no_prompt_override,
)
from interp.experiments.metric_runs import prepare_metrics, run_for_metrics
from interp.experiments.redaction import redact_paths
from interp.experiments.result import BASELINE, Result
from interp.experiments.scoring import evaluate_metrics
from interp.hooked_vlm.arguments import Images, Prompts, build_examples, parse_examples
from interp.hooked_vlm.continuations import Continuations
from interp.hooked_vlm.model import HookedVLM
from interp.metrics.base import Metrics
from interp.runs.options import RunKwargs, RunOptions

_SEED_SCORES = [
    "chair_s",
    "chair_i",
    "recall",
    "length",
    "words",
    "loop_rate",
    "degenerate_rate",
    "baseline_cut_chair_s",
]


class CompareKwargs(RunKwargs, total=False):
    """The optional arguments that `compare_over_seeds` passes to `compare`."""

    prompt: Prompts
    controls: Controls


def compare(
    model: HookedVLM,
    images: Images,
    conditions: Conditions,
    prompt: Prompts = CAPTION_PROMPT,
    *,
    metrics: Metrics | None = None,
    controls: Controls = False,
    continuation: Continuations = None,
    **options: Unpack[RunKwargs],
) -> Result:
    """Generate and score under each condition and under the unmodified model, named "baseline".

    Each text is stored when it finishes, so an interrupted call resumes.

    Args:
        model: The model to run.
        images: The images, or examples that have their own prompts and metadata.
        conditions: The conditions by name. Each is a list of interventions, a decoding method, or a
            `Method` with both or with its own prompt.
        prompt: Text or chat messages, for all images or for each.
        metrics: The metrics by name: built-in ones such as `ExactMatch()`, or functions from a
            generation and its `Example` to a number, or to NaN to skip it. Before generation, a
            function is tried on a placeholder text, to find examples that lack what it reads.
            Images from `load_coco` also get CHAIR, unless there are metrics and several prompts.
        controls: True repeats each condition on random directions, heads, neurons or latents, and
            an integer gives that many repetitions. `Mentions` gives one, and a repetition on their
            difference of means.
        continuation: The start of every answer or of each, as text or token ids.
        **options: The fields of `interp.RunOptions`, such as `max_new_tokens`, `cache_dir` and
            `ray`.

    Returns:
        The texts and scores of every condition.

    Raises:
        MetricError: A metric fails on a generation. The exception's `result` has the texts.
        TypeError: `conditions` is not a mapping, an option is unknown, or there are no metrics
            and only some images have labels.
        ValueError: `images` is empty, an example lacks a metric's ground truth, a condition is
            invalid for the model or has a reserved name, or none supports the requested controls.
    """
    examples = build_examples(images, prompt, continuation)
    return run_conditions(model, examples, conditions, {}, metrics, controls, RunOptions(**options))


def run_conditions(
    model: HookedVLM,
    examples: Sequence[Example],
    conditions: Conditions,
    columns: Mapping[str, Mapping[str, Any]],
    metrics: Metrics | None,
    controls: Controls,
    options: RunOptions,
) -> Result:
    """Run `compare`, with additional `columns` of the table for the conditions named there."""
    methods, columns = normalize_conditions(conditions), dict(columns)
    for name, method, control_columns in list(iter_control_methods(model, methods, controls)):
        if name in methods:
            raise ValueError(f"{name!r} is also the name of a control. Rename that condition.")
        methods[name] = method
        columns[name] = {**columns.get(control_columns["of"], {}), **control_columns}
    _validate_examples(examples, bool(metrics))
    images, prompts, _ = zip(*parse_examples(model.backbone, examples), strict=True)
    has_one_prompt = len(set(prompts)) == 1
    if metrics and not has_one_prompt:
        validate_no_prompt_override(methods)
    # Chat messages may hold the images, which the result needs for its intervals and reports.
    bound_examples = [
        example if example.image is image else replace(example, image=image)
        for example, image in zip(examples, images, strict=True)
    ]
    axis_names = {name for row in columns.values() for name in row}
    named_metrics = prepare_metrics(metrics, bound_examples, methods, axis_names, has_one_prompt)
    descriptions = (
        describe_prompt(prompts[0]) if has_one_prompt else list(map(describe_prompt, prompts))
    )
    settings = redact_paths({"prompt": descriptions, **build_run_metadata(model, methods, options)})
    generations, references = run_for_metrics(model, examples, methods, options, named_metrics)
    create_result = partial(
        Result,
        bound_examples,
        generations or next(iter(references.values())),
        columns,
        settings,
        generated=bool(generations),
    )
    texts = create_result(evaluations={})
    evaluations = evaluate_metrics(named_metrics, texts, references)
    return create_result(evaluations=evaluations, image_ids=texts.image_ids)


def _validate_examples(examples: Sequence[Example], has_metrics: bool) -> None:
    if not examples:
        raise ValueError("No images were given. Pass at least one.")
    if not has_metrics and len({isinstance(x.image, CocoSample) for x in examples}) > 1:
        raise TypeError(
            "Only some of the images have labels. Pass labelled and unlabelled images in separate "
            "calls."
        )
    if indices := [index for index, x in enumerate(examples) if not hasattr(x.metadata, "items")]:
        raise TypeError(
            f"metadata must be a mapping, but is a {type(examples[indices[0]].metadata).__name__} "
            f"in {format_indices('example', indices)}. Convert it to a dict."
        )


def compare_over_seeds(
    model: HookedVLM,
    coco: Coco,
    conditions: Conditions,
    n: int = 500,
    seeds: Iterable[int] = range(5),
    **options: Unpack[CompareKwargs],
) -> pd.DataFrame:
    """Run SSL's protocol: score the conditions on one sample of `n` images per seed.

    Args:
        model: The model to run.
        coco: The images to sample from. One that several seeds draw is captioned once.
        conditions: As in `compare`.
        n: The size of each sample.
        seeds: The seed of each sample.
        **options: As in `compare`.

    Returns:
        A row per condition, with each score's mean over the samples. `<score>_std` is the score's
        standard deviation over independent samples of `n` images. It is estimated from the
        variance between images, because samples from one `coco` overlap and so vary too little.

    Raises:
        ValueError: `seeds` is empty, or `n` exceeds the number of images.
    """
    samples = [coco.sample(n, seed, in_file_order=True) for seed in seeds]
    if not samples:
        raise ValueError("seeds is empty. Pass at least one.")
    images = dict.fromkeys(image for sample in samples for image in sample)
    result = compare(model, images, conditions, **options)
    means = pd.concat(result.on(x).table[_SEED_SCORES] for x in samples).groupby(level=0).mean()
    table = result.table[["condition"]].copy()
    for name in _SEED_SCORES:
        estimates = [
            result.chair[BASELINE].truncate_to(scored).estimate_score("chair_s")
            if name == "baseline_cut_chair_s"
            else scored.estimate_score(name)
            for scored in result.chair.values()
        ]
        table[name] = means[name]
        table[f"{name}_std"] = [x.standard_error * math.sqrt(len(images) / n) for x in estimates]
    return table.assign(n=n, flag=result.table["flag"])


def time_conditions(
    model: HookedVLM,
    images: Images,
    conditions: Conditions,
    prompt: Prompts = CAPTION_PROMPT,
    *,
    continuation: Continuations = None,
    **options: Unpack[RunKwargs],
) -> pd.DataFrame:
    """Time the baseline and each condition separately, without the result cache.

    Args:
        model: The model to run.
        images: The images, as in `compare`.
        conditions: As in `compare`.
        prompt: As in `compare`.
        continuation: As in `compare`.
        **options: The fields of `interp.RunOptions`.

    Returns:
        One row per condition, with the `seconds` and `tokens` per image, `tokens_per_second`, and
        `times_baseline`, the ratio of its time to the baseline's.

    Raises:
        ValueError: `images` is empty, or a condition is invalid for the model.
    """
    inputs, methods = build_examples(images, prompt, continuation), normalize_conditions(conditions)
    _validate_examples(inputs, has_metrics=False)
    run_options, records = RunOptions(**options), []
    # Every condition is validated before the first one is timed.
    validation_options = replace(run_options, store=False, max_new_tokens=1, progress=False)
    run_methods(model, inputs[:1], methods, validation_options)
    for name, method in methods.items():
        seconds, token_count = time_method(model, inputs, method, run_options)
        records.append(
            (name, seconds / len(inputs), token_count / len(inputs), token_count / seconds)
        )
    table = pd.DataFrame(records, columns=["condition", "seconds", "tokens", "tokens_per_second"])
    return table.assign(
        times_baseline=table["seconds"] / table.set_index("condition")["seconds"][BASELINE]
    )
