"""Replace each `CalibratedIntervention` by the edits that it builds for an example."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.attention.metadata import KV_BLOCK_SIZE
from interp.backbones.prompts import ProcessedImage, Prompt
from interp.core.tokens import normalize_roles
from interp.data.images import get_image_keys, load_images, name_image_errors
from interp.engine.captures import Capture, join_captures
from interp.engine.model_runner import ModelRunner, StepOutputs
from interp.engine.requests import Generation, Request
from interp.engine.sequence import EngineSequence
from interp.forward.decoder import Decoder, build_inference_decoder
from interp.forward.feature_cache import get_shared_cache
from interp.forward.observer import SiteObserver
from interp.forward.plan import InterventionPlan
from interp.forward.vision import ImageEncoder
from interp.hooked_vlm.hooks import MODEL_LOCK, HookRoot
from interp.interventions.base import Interventions, normalize_interventions
from interp.interventions.calibrated import CalibratedIntervention, CalibrationBatch
from interp.interventions.condition import Condition
from interp.interventions.randomization import randomize_edits
from interp.utils.grouping import group_by
from interp.utils.threads import create_torch_thread_pool

MAX_PREFILL_TOKENS = 4096
"""Bounds the KV cache and the activations of one calibration pass."""
MAX_CHUNK_REQUESTS = 2048
"""Each calibrated request has its own rows in the edit tables, so requests run in chunks."""
MAX_CHUNK_FEATURE_BYTES = 1 << 30
"""Bounds the image features that one chunk's prompts hold."""
MAX_CPU_CHUNK_IMAGES = 64
"""No result is stored until its chunk is calibrated, which is slow on the CPU."""
IMAGE_BATCH_SIZE = 8
Generate = Callable[[Sequence[Prompt], int], list[str]]
IndexedRequests = list[tuple[int, Request]]


@dataclass
class _PrefillBatch(CalibrationBatch):
    """Runs the engine's prefill, without the hooks that are attached to the model."""

    model: HookRoot
    decoder: Decoder
    generate_texts: Generate | None

    def capture_last(
        self,
        names: Sequence[str],
        prompts: Sequence[Prompt],
        interventions: Sequence[Interventions] | None = None,
    ) -> Float[Tensor, "prompt name ..."]:
        if interventions is not None:
            return self._compute_last(names, prompts, interventions)
        captured = self.cache.setdefault((_PrefillBatch, *names), {})
        if missing := [prompt for prompt in dict.fromkeys(prompts) if prompt not in captured]:
            values = self._compute_last(names, missing, [None] * len(missing))
            captured.update(zip(missing, values, strict=True))
        return torch.stack([captured[prompt] for prompt in prompts])

    def iter_captures(
        self, names: Sequence[str], prompts: Sequence[Prompt], roles: str | Sequence[str]
    ) -> Iterator[dict[str, Float[Tensor, "pos ..."]]]:
        captures = [Capture(names, normalize_roles(roles))]
        for sequences, _ in self._iter_prefills(names, prompts, [None] * len(prompts), captures):
            yield from (join_captures(sequence, 0) for sequence in sequences)

    def generate(self, max_new_tokens: int) -> list[str]:
        if self.generate_texts is None:
            raise ValueError(
                "This intervention generates a text to choose its edits, which a forward pass "
                "cannot do. Use generate or capture."
            )
        texts = self.cache.setdefault((_PrefillBatch, max_new_tokens), {})
        if missing := [prompt for prompt in self.prompts if prompt not in texts]:
            texts.update(zip(missing, self.generate_texts(missing, max_new_tokens), strict=True))
        return [texts[prompt] for prompt in self.prompts]

    def _compute_last(
        self, names: Sequence[str], prompts: Sequence[Prompt], edits: Sequence[Interventions]
    ) -> Float[Tensor, "prompt name ..."]:
        parts = [
            torch.stack([outputs.activations[name] for name in names], dim=1).float().cpu()
            for _, outputs in self._iter_prefills(names, prompts, edits)
        ]
        return torch.cat(parts)

    def _iter_prefills(
        self,
        names: Sequence[str],
        prompts: Sequence[Prompt],
        edits: Sequence[Interventions],
        captures: Sequence[Capture] = (),
    ) -> Iterator[tuple[list[EngineSequence], StepOutputs]]:
        model, device = self.model, self.backbone.device
        observer = SiteObserver(model.hook_dict, model.hook_names(names))
        observer.model_hook_names.clear()
        max_length = max(map(len, prompts), default=1)
        pairs = zip(prompts, edits, strict=True)
        for chunk in batched(pairs, max(1, MAX_PREFILL_TOKENS // max_length)):
            sequences = [
                EngineSequence(
                    index,
                    prompt=prompt,
                    condition=Condition(interventions, self.backbone, model.hook_names),
                    identity="",
                )
                for index, (prompt, interventions) in enumerate(chunk)
            ]
            plan = InterventionPlan([sequence.condition for sequence in sequences], device)
            runner = ModelRunner(self.decoder, plan, observer, captures, () if captures else names)
            block_count = len(chunk) * self.decoder.layer_count * (max_length // KV_BLOCK_SIZE + 2)
            with torch.cuda.device(device if device.type == "cuda" else -1):
                runner.allocate(block_count)
                outputs = runner.run_prefill(sequences)
                runner.release()
            yield sequences, outputs


@torch.no_grad()
def calibrate_conditions(
    model: HookRoot,
    examples: Sequence[tuple[Prompt, Condition]],
    generate: Generate | None = None,
) -> list[Condition]:
    """Return each example's condition with its calibrated edits. The images get encoded."""
    prompts_by_edit: dict[CalibratedIntervention, dict[Prompt, Any]] = defaultdict(dict)
    for prompt, condition in examples:
        for edit in condition.calibrated_edits:
            prompts_by_edit[edit][prompt] = None
    cache: dict[Hashable, Any] = {}
    with MODEL_LOCK:
        decoder = build_inference_decoder(model.backbone)
        for edit, results in prompts_by_edit.items():
            encode_unedited_images(model, [image for prompt in results for image in prompt.images])
            batch = _PrefillBatch(model.backbone, list(results), cache, model, decoder, generate)
            interventions = edit.calibrate(batch)
            if not isinstance(interventions, Sequence) or len(interventions) != len(results):
                raise TypeError(
                    f"{type(edit).__name__}.calibrate must return a list with the interventions "
                    f"for each of its {len(results)} prompts."
                )
            if (seed := edit.control_seed) is not None:
                interventions = [
                    randomize_edits(model.backbone, seed, normalize_interventions(edits), prompt)
                    for edits, prompt in zip(interventions, batch.prompts, strict=True)
                ]
            results.update(zip(batch.prompts, interventions, strict=True))
    calibrated = {
        (prompt, condition): condition.substitute_edits(
            {edit: prompts_by_edit[edit][prompt] for edit in condition.calibrated_edits},
            model.backbone,
            model.hook_names,
        )
        for prompt, condition in dict.fromkeys(examples)
        if condition.calibrated_edits
    }
    return [calibrated.get(example, example[1]) for example in examples]


def iter_calibrated_chunks(
    model: HookRoot,
    requests: Sequence[Request],
    run: Callable[[Sequence[Request], int], list[Generation]],
) -> Iterator[Mapping[int, Request]]:
    """Yield the calibrated requests by index. `run` generates greedily, up to a token limit."""
    backbone, unedited = model.backbone, Condition(None, model.backbone, model.hook_names)
    for chunk in _iter_encoded_chunks(model, requests):
        indexed: IndexedRequests = []
        examples, plain_requests = [], {}
        for images, image_requests in chunk:
            for group in group_by(image_requests, lambda pair: pair[1].question):
                first = group[0][1]
                prompt = backbone.prompt(images, backbone.tokenize(first.question, len(images)))
                plain_requests[prompt] = Request(first.image, first.question, unedited)
                indexed += group
                examples += [(prompt, request.condition) for _, request in group]

        def generate(prompts: Sequence[Prompt], limit: int, plain: Any = plain_requests) -> Any:
            return [output.text for output in run([plain[x] for x in prompts], limit)]

        conditions = calibrate_conditions(model, examples, generate)
        yield {
            index: replace(request, condition=condition)
            for (index, request), condition in zip(indexed, conditions, strict=True)
        }


def _iter_encoded_chunks(
    model: HookRoot, requests: Sequence[Request]
) -> Iterator[list[tuple[tuple[ProcessedImage, ...], IndexedRequests]]]:
    """Yield chunks of encoded images, each with the requests that have them."""
    backbone, chunk = model.backbone, []
    unedited = Condition(None, backbone, model.hook_names)

    def process_images(group: IndexedRequests) -> tuple[ProcessedImage, ...]:
        pixels = load_images(group[0][1].image)
        with name_image_errors(group[0][1].image):
            return tuple(image.copy_for(unedited) for image in backbone.process(pixels))

    groups = group_by(enumerate(requests), lambda pair: get_image_keys(pair[1].image))
    request_count = feature_bytes = 0
    with create_torch_thread_pool(4) as executor:
        for batch in batched(groups, IMAGE_BATCH_SIZE):
            loaded = list(executor.map(process_images, batch))
            encode_unedited_images(model, [image for images in loaded for image in images])
            for images, group in zip(loaded, batch, strict=True):
                chunk.append((images, group))
                request_count += len(group)
                feature_bytes += sum(x.features.nbytes for x in images if x.features is not None)
                if (
                    request_count >= MAX_CHUNK_REQUESTS
                    or feature_bytes >= MAX_CHUNK_FEATURE_BYTES
                    or (backbone.device.type == "cpu" and len(chunk) >= MAX_CPU_CHUNK_IMAGES)
                ):
                    yield chunk
                    chunk, request_count, feature_bytes = [], 0, 0
    if chunk:
        yield chunk


def encode_unedited_images(model: HookRoot, images: Sequence[ProcessedImage]) -> None:
    """Set the features of `images`, which have no vision edit, without the model's hooks."""
    backbone = model.backbone
    plan, cache = InterventionPlan([], backbone.device), get_shared_cache(backbone)
    with MODEL_LOCK, torch.no_grad():
        ImageEncoder(backbone, plan, SiteObserver({}), cache).encode(images)
