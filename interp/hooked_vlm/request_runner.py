"""Run requests on the engine, after computing any image descriptions and activation means."""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from interp.core.hook_sites import is_decoder_site
from interp.data.images import get_image_keys, load_images, split_images
from interp.decoding.base import Sampler
from interp.decoding.greedy import Greedy
from interp.engine.captures import Capture
from interp.engine.engine import Engine, RequestOutput
from interp.engine.options import Options
from interp.engine.requests import Generation, Request
from interp.forward.feature_cache import iter_with_shared_features
from interp.hooked_vlm.calibration import encode_unedited_images, iter_calibrated_chunks
from interp.hooked_vlm.forward_pass import compute_site_means
from interp.hooked_vlm.hooks import MODEL_LOCK, HookRoot
from interp.hooked_vlm.progress import PROGRESS_LISTENER, Steps, track_progress
from interp.interventions.condition import Condition
from interp.utils.grouping import group_by

MAX_REQUESTS_WITH_MEANS = 8192
"""Each such request has its own values in the edit tables, so they run in chunks of this size."""
EngineSteps = Generator[tuple[list[RequestOutput], float]]


def validate_requests(model: HookRoot, requests: Sequence[Request], options: Options) -> None:
    """Raise any error that a run would raise before it opens an image."""
    with MODEL_LOCK:
        for group, group_options in _group_by_decoding(dict(enumerate(requests)), options):
            Engine(model.backbone, model.hook_dict, group, group_options)


def iter_engine_steps(
    model: HookRoot, requests: Sequence[Request], options: Options, capture: Capture | None = None
) -> EngineSteps:
    """Yield, for each step, the requests that finished and the progress of the running ones."""
    if not requests:
        return
    steps = _iter_steps(model, requests, options, capture)
    if _needs_several_passes({request.condition for request in requests}, options):
        # A later engine would otherwise validate its requests after the earlier passes.
        validate_requests(model, requests, options)
        steps = iter_with_shared_features(model.backbone, steps)
    yield from steps


def iter_resolved_requests(
    model: HookRoot, requests: Sequence[Request], options: Options
) -> Iterator[Mapping[int, Request]]:
    """Yield chunks of the requests by index, with their calibrated edits and means computed."""
    for chunk in _iter_calibrated_requests(model, requests, options):
        yield from _resolve_means(model, chunk)


def iter_request_steps(model: HookRoot, requests: Sequence[Request], options: Options) -> Steps:
    """Yield the steps of `iter_engine_steps`, with each output as an index and a generation."""
    with closing(iter_engine_steps(model, requests, options)) as steps:
        for outputs, progress in steps:
            yield [(output.index, output.generation) for output in outputs], progress


def run_requests(
    model: HookRoot, requests: Sequence[Request], options: Options
) -> list[Generation]:
    """Return the generation of each request, in order."""
    steps = iter_engine_steps(model, requests, options)
    return [output.generation for output in collect_outputs(steps, len(requests), options.progress)]


def collect_outputs(steps: EngineSteps, request_count: int, progress: bool) -> list[RequestOutput]:
    """Run `steps` to the end, and return the outputs in the order of the requests."""
    outputs = [
        x for finished, _ in track_progress(steps, request_count, progress) for x in finished
    ]
    return sorted(outputs, key=lambda output: output.index)


def _needs_several_passes(conditions: Collection[Condition], options: Options) -> bool:
    rescores = {condition.rescore for condition in conditions}
    return (
        len(rescores) > 1
        or any((x.decoding if x else options.decoding).description_request for x in rescores)
        or any(x.calibrated_edits or x.mean_site_names for x in conditions)
    )


def _iter_steps(
    model: HookRoot, requests: Sequence[Request], options: Options, capture: Capture | None
) -> EngineSteps:
    for chunk in _iter_calibrated_requests(model, requests, options):
        for group, group_options in _group_by_decoding(chunk, options):
            with closing(_iter_group_steps(model, group, group_options, capture)) as steps:
                for outputs, progress in steps:
                    yield [_set_decoding(output, options) for output in outputs], progress


def _iter_calibrated_requests(
    model: HookRoot, requests: Sequence[Request], options: Options
) -> Iterable[Mapping[int, Request]]:
    if any(condition.calibrated_edits for condition in {x.condition for x in requests}):
        return iter_calibrated_chunks(model, requests, partial(_run_greedily, model, options))
    return [dict(enumerate(requests))]


def _group_by_decoding(
    requests: Mapping[int, Request], options: Options
) -> Iterator[tuple[Mapping[int, Request], Options]]:
    """Yield the requests of each `Rescore`, and the options that have its decoding method."""

    def get_rescore(pair: tuple[int, Request]) -> Any:
        return pair[1].condition.rescore if pair[1].tokens is None else None

    for group in group_by(requests.items(), get_rescore):
        if not (rescore := get_rescore(group[0])):
            yield dict(group), options
        elif isinstance(options.decoding, Sampler):
            decoding = replace(rescore.decoding, base=options.decoding)
            yield dict(group), replace(options, decoding=decoding)
        else:
            raise ValueError(
                f"{list(group[0][1].condition.interventions)} rescores tokens with "
                f"{type(rescore.decoding).__name__}, so decoding must be Greedy(), Sample() or a "
                f"Sampler, got {options.decoding!r}. Change decoding, or turn the rescoring off, "
                "as with PAI(gamma=1) or VISTA(logit_weight=0)."
            )


def _set_decoding(output: RequestOutput, options: Options) -> RequestOutput:
    """A generation records the run's decoding method, since its interventions hold any other."""
    return output._replace(generation=replace(output.generation, decoding=options.decoding))


def _iter_group_steps(
    model: HookRoot, requests: Mapping[int, Request], options: Options, capture: Capture | None
) -> EngineSteps:
    if description_request := options.decoding.description_request:
        requests = _add_descriptions(model, requests, options, *description_request)
    for chunk in _resolve_means(model, requests):
        with MODEL_LOCK:
            engine = Engine(model.backbone, model.hook_dict, chunk, options, capture)
        with closing(engine):
            remaining_count = len(chunk)
            while remaining_count:
                with MODEL_LOCK:
                    outputs = engine.step()
                remaining_count -= len(outputs)
                if listener := PROGRESS_LISTENER.get():
                    listener.report_tokens(engine.partial_token_ids)
                yield outputs, engine.partial_progress


def _run_greedily(
    model: HookRoot, options: Options, requests: Sequence[Request], max_new_tokens: int
) -> list[Generation]:
    options = replace(
        options,
        decoding=Greedy(),
        max_new_tokens=max_new_tokens,
        stop_ids=(),
        record=(),
        logprobs=False,
    )
    return run_requests(model, requests, options)


def _add_descriptions(
    model: HookRoot,
    requests: Mapping[int, Request],
    options: Options,
    prompt: str,
    max_new_tokens: int,
) -> dict[int, Request]:
    """Have the unedited model answer `prompt` once for each image."""
    images = {get_image_keys(request.image): request.image for request in requests.values()}
    condition = Condition(None, model.backbone, model.hook_names)
    unedited = [Request(image, prompt, condition) for image in images.values()]
    outputs = _run_greedily(model, options, unedited, max_new_tokens)
    texts = {key: output.text for key, output in zip(images, outputs, strict=True)}
    return {
        index: replace(request, image_description=texts[get_image_keys(request.image)])
        for index, request in requests.items()
    }


def _resolve_means(
    model: HookRoot, requests: Mapping[int, Request]
) -> Iterator[Mapping[int, Request]]:
    """Yield the requests by index, with each `Replace("mean")` given its example's mean."""
    if not any(condition.mean_site_names for condition in {x.condition for x in requests.values()}):
        yield requests
        return
    backbone = model.backbone
    chunk: dict[int, Request] = {}
    for group in group_by(requests.items(), lambda x: (get_image_keys(x[1].image), x[1].question)):
        first, resolved = group[0][1], {x.condition: x.condition for _, x in group}
        if names := {name for condition in resolved for name in condition.mean_site_names}:
            question = backbone.tokenize(first.question, len(split_images(first.image)))
            prompt = backbone.prompt(backbone.process(load_images(first.image)), question)
            if all(map(is_decoder_site, names)):  # The engine then reuses these features.
                prompt = prompt.copy_for(Condition(None, backbone, model.hook_names))
                encode_unedited_images(model, prompt.images)
            means = compute_site_means(model, prompt, names)
            resolved = {condition: condition.resolve_means(means) for condition in resolved}
        chunk |= {index: replace(x, condition=resolved[x.condition]) for index, x in group}
        if len(chunk) >= MAX_REQUESTS_WITH_MEANS:
            yield chunk
            chunk = {}
    if chunk:
        yield chunk
