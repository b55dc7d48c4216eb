"""Choose the metrics of an experiment, and run the model for what they need."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext

from interp.data.coco import CocoSample
from interp.data.examples import Example
from interp.decoding.greedy import Greedy
from interp.engine.requests import Generation
from interp.experiments.methods import Method, run_methods, score_references
from interp.experiments.scoring import (
    find_column_conflict,
    validate_column_names,
    validate_functions,
    validate_references,
)
from interp.forward.feature_cache import share_image_features
from interp.hooked_vlm.model import HookedVLM
from interp.metrics.answers import AnswerLogProb
from interp.metrics.base import BaseMetric, Metrics, normalize_metrics
from interp.metrics.chair_metric import ChairMetric
from interp.runs.options import RunOptions

Outputs = dict[str, list[Generation]]
"""Each condition's output for each example."""


def prepare_metrics(
    metrics: Metrics | None,
    examples: Sequence[Example],
    methods: Mapping[str, Method],
    axis_names: Collection[str],
    has_one_prompt: bool,
) -> dict[str, BaseMetric]:
    """Return the metrics by name, with CHAIR where it applies, validated against `examples`."""
    named_metrics = normalize_metrics({} if metrics is None else metrics)
    validate_column_names(named_metrics, axis_names)
    validate_references(named_metrics, examples)
    validate_functions(named_metrics, examples, _build_placeholder)
    if any(isinstance(metric, AnswerLogProb) for metric in named_metrics.values()):
        _validate_no_decoding(methods)
    has_captions = not named_metrics or (has_one_prompt and _needs_generation(named_metrics))
    if has_captions and all(isinstance(example.image, CocoSample) for example in examples):
        extended = named_metrics | {"chair": named_metrics.get("chair", ChairMetric())}
        if not find_column_conflict(extended, axis_names):
            return extended
    return named_metrics


def run_for_metrics(
    model: HookedVLM,
    examples: Sequence[Example],
    methods: Mapping[str, Method],
    options: RunOptions,
    metrics: Mapping[str, BaseMetric],
) -> tuple[Outputs, dict[str, Outputs]]:
    """Return the generations, if a metric reads them, and each `AnswerLogProb`'s scored answers."""
    answers = {
        name: [metric.read_reference(example)[0] for example in examples]
        for name, metric in metrics.items()
        if isinstance(metric, AnswerLogProb)
    }
    needs_generation = _needs_generation(metrics)
    run_count = len(answers) + needs_generation
    with share_image_features(model.backbone) if run_count > 1 else nullcontext():
        references = {
            name: score_references(model, examples, methods, texts, options)
            for name, texts in answers.items()
        }
        generations = run_methods(model, examples, methods, options) if needs_generation else {}
    return generations, references


def _needs_generation(metrics: Mapping[str, BaseMetric]) -> bool:
    return not metrics or not all(isinstance(x, AnswerLogProb) for x in metrics.values())


def _validate_no_decoding(methods: Mapping[str, Method]) -> None:
    if names := [name for name, method in methods.items() if method.decoding]:
        raise ValueError(
            f"The condition {names[0]!r} has a decoding method, which AnswerLogProb does not run. "
            "Compare it by a metric of the generated text."
        )


def _build_placeholder(example: Example) -> Generation:
    """Return a generation whose text, a digit, is a valid answer for most parsers."""
    return Generation(
        text="1",
        token_ids=[0],
        ended=True,
        image=example.image,
        prompt=example.prompt,
        interventions=(),
        decoding=Greedy(),
        first_logits=[],
        prompt_ids=(),
        roles=(),
        activations={},
        recorded_roles=(),
        boxes=[],
        logprobs=[0.0],
    )
