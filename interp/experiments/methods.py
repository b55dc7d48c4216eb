"""Define the conditions of an experiment, and run several in shared batches."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from interp.backbones.chat import PromptText, describe_prompt, normalize_prompt
from interp.data.examples import Example
from interp.decoding.base import Decoding
from interp.engine.requests import Generation, Request
from interp.experiments.provenance import get_environment_metadata
from interp.experiments.result import BASELINE
from interp.forward.feature_cache import share_image_features
from interp.hooked_vlm.arguments import build_requests
from interp.hooked_vlm.model import HookedVLM
from interp.hooked_vlm.request_runner import validate_requests
from interp.interventions.base import Hook, Intervention, Interventions, normalize_interventions
from interp.interventions.hashing import ContentHasher
from interp.interventions.per_example import PerExample
from interp.runs.keys import CacheKeyBuilder
from interp.runs.options import RunOptions
from interp.runs.resume import describe_run, generate_with_result_cache
from interp.runs.scoring import score_with_result_cache
from interp.utils.grouping import group_by


@dataclass(frozen=True)
class Method:
    """A condition that combines interventions, a decoding method and a prompt.

    Args:
        interventions: The interventions to apply.
        decoding: The decoding method. By default, the experiment's.
        prompt: Text or chat messages. By default, the experiment's prompt.

    Raises:
        TypeError: `decoding` is not a `Decoding`, or an item of `interventions` is not an
            intervention.
    """

    interventions: tuple[Intervention, ...] = ()
    decoding: Decoding | None = None
    prompt: PromptText | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "interventions", normalize_interventions(self.interventions))
        if self.prompt is not None:
            object.__setattr__(self, "prompt", normalize_prompt(self.prompt))
        if not isinstance(self.decoding, Decoding | None):
            raise TypeError(
                f"decoding must be a Decoding, such as Beam() or VCD(), got {self.decoding!r}."
            )


Conditions = Mapping[str, Interventions | Decoding | Method]


def normalize_conditions(conditions: Conditions) -> dict[str, Method]:
    """Return the baseline and then each of `conditions` as a `Method`, by name."""
    if not isinstance(conditions, Mapping):
        raise TypeError('conditions must map names to interventions, as in {"ssl": [ssl]}.')
    methods = {BASELINE: Method()}
    for name, condition in conditions.items():
        if isinstance(condition, Decoding):
            condition = Method(decoding=condition)
        methods[name] = (
            condition
            if isinstance(condition, Method)
            else Method(normalize_interventions(condition))
        )
    if methods[BASELINE] != Method():
        raise ValueError(
            f"The name {BASELINE!r} is reserved for the unmodified model. Give that condition "
            "another name."
        )
    return methods


def run_methods(
    model: HookedVLM,
    examples: Sequence[Example],
    methods: Mapping[str, Method],
    options: RunOptions,
) -> dict[str, list[Generation]]:
    """Generate each method's output for each example. Methods with equal decoding share a run."""
    runs: list[tuple[list[str], list[Request], RunOptions]] = []
    for names in group_by(methods, lambda name: methods[name].decoding or options.decoding):
        requests = [
            request
            for name in names
            for request in build_method_requests(model, examples, methods[name])
        ]
        group_options = replace(options, decoding=methods[names[0]].decoding or options.decoding)
        if runs:  # Validate later runs before the first one starts.
            validate_requests(model, requests, group_options)
        runs.append((names, requests, group_options))
    generations: dict[str, list[Generation]] = {}
    key_builder = CacheKeyBuilder(model)
    with share_image_features(model.backbone) if len(runs) > 1 else nullcontext():
        for names, requests, group_options in runs:
            outputs = generate_with_result_cache(key_builder, requests, group_options)
            generations |= _split_outputs(outputs, names)
    return {name: generations[name] for name in methods}


def time_method(
    model: HookedVLM, examples: Sequence[Example], method: Method, options: RunOptions
) -> tuple[float, int]:
    """Return the seconds that `method` takes without the result cache, and its token count."""
    options, methods = replace(options, store=False), {"": method}
    # A warm-up call keeps one-time initialization out of the timing.
    run_methods(model, examples[:1], methods, replace(options, max_new_tokens=2, progress=False))
    start = time.perf_counter()
    [outputs] = run_methods(model, examples, methods, options).values()
    return time.perf_counter() - start, sum(len(output.token_ids) for output in outputs)


def score_references(
    model: HookedVLM,
    examples: Sequence[Example],
    methods: Mapping[str, Method],
    answers: Sequence[str],
    options: RunOptions,
) -> dict[str, list[Generation]]:
    """Compute the log-probabilities of each example's answer under each method."""
    requests = [
        x for method in methods.values() for x in build_method_requests(model, examples, method)
    ]
    references = [*answers] * len(methods)
    outputs = score_with_result_cache(CacheKeyBuilder(model), requests, references, options)
    return _split_outputs(outputs, list(methods))


def build_run_metadata(
    model: HookedVLM, methods: Mapping[str, Method], options: RunOptions
) -> dict[str, Any]:
    """Return the model, options, conditions and environment that a result records."""
    processor, hasher = model.processor.to_dict(), ContentHasher(strict=False)
    return {
        **describe_run(model, options),
        "revision": model.revision,
        "device": str(model.cfg.device),
        "template": model.backbone.tokenize("{prompt}", 1).text,
        "processor": json.loads(json.dumps(processor, default=str)),
        "conditions": {name: _describe_method(method, hasher) for name, method in methods.items()},
        **get_environment_metadata(),
    }


def _describe_method(method: Method, hasher: ContentHasher) -> dict[str, Any]:
    edits = method.interventions
    fields = {
        "interventions": list(map(repr, edits)),
        "digests": [
            hasher.compute_digest(edit) for edit in edits if not isinstance(edit, Hook | PerExample)
        ],
        "decoding": method.decoding and repr(method.decoding),
        "prompt": method.prompt and describe_prompt(method.prompt),
    }
    return {name: value for name, value in fields.items() if value}


def build_method_requests(
    model: HookedVLM, examples: Sequence[Example], method: Method
) -> list[Request]:
    """Return a request for each example, with the interventions and any prompt of `method`."""
    if method.prompt is not None:
        examples = [replace(example, prompt=method.prompt) for example in examples]
    return build_requests(model, examples, method.interventions)


def _split_outputs(outputs: list[Generation], names: Sequence[str]) -> dict[str, list[Generation]]:
    count = len(outputs) // len(names)
    return {name: outputs[index * count : (index + 1) * count] for index, name in enumerate(names)}


def validate_no_prompt_override(methods: Mapping[str, Method]) -> None:
    """Raise ValueError if a method's prompt would replace the questions of a benchmark."""
    if names := [name for name, method in methods.items() if method.prompt is not None]:
        raise ValueError(
            f"The condition {names[0]!r} has its own prompt, which would replace each question. "
            "Remove its prompt."
        )
