"""A differentiable forward pass over complete sequences, without a KV cache."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import batched
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.backbones.base import Backbone
from interp.backbones.prompts import Prompt
from interp.core.hook_sites import EMBED, LOGITS, is_decoder_site
from interp.core.tokens import Role
from interp.forward.batch import HostBatch
from interp.forward.context import ForwardContext
from interp.forward.decoder import Decoder
from interp.forward.observer import SiteObserver
from interp.forward.plan import InterventionPlan
from interp.forward.span import Span
from interp.forward.vision import ImageEncoder
from interp.hooked_vlm.calibration import calibrate_conditions
from interp.hooked_vlm.hooks import MODEL_LOCK, HookRoot
from interp.interventions.condition import Condition
from interp.interventions.logits import apply_logit_edits
from interp.interventions.positions import validate_positions
from interp.utils.memory import validate_memory_capacity
from interp.utils.validation import validate_integer

MAX_CHUNK_TOKENS = 8192
"""A larger batch runs in chunks, which bounds the memory of its intermediate activations."""


class OutputSelection(NamedTuple):
    """The arguments of `HookedVLM.forward` that select what it returns."""

    stop_at_layer: int | None = None
    logits_to_keep: int = 0

    def validate(self, layer_count: int) -> Self:
        """Return the selection, or raise if a field is out of range."""
        validate_integer("logits_to_keep", self.logits_to_keep)
        if self.stop_at_layer is not None:
            validate_integer("stop_at_layer", self.stop_at_layer, -layer_count, layer_count)
        return self


class ForwardPass:
    """Runs `prompts`, each under its condition, through transformers' own modules.

    The constructor encodes the images.

    Args:
        model: The model.
        prompts: The sequences, which are left unchanged.
        conditions: The condition of each.
        observer: The hooks and captures.
    """

    def __init__(
        self,
        model: HookRoot,
        prompts: Sequence[Prompt],
        conditions: Sequence[Condition],
        observer: SiteObserver,
    ) -> None:
        backbone, self._observer = model.backbone, observer
        self._decoder = Decoder(backbone)
        self.spans = []
        for index, (prompt, condition) in enumerate(zip(prompts, conditions, strict=True)):
            condition.validate_roles(set(prompt.roles))
            if condition.calibrated_edits:
                condition = _calibrate_condition(model, prompt, condition)
            validate_positions(condition, prompt, 0)
            if names := condition.mean_site_names:
                condition = condition.resolve_means(compute_site_means(model, prompt, names))
            self.spans.append(
                Span(prompt.copy_for(condition), (), 0, len(prompt), condition, index)
            )
        self._plan = InterventionPlan([span.condition for span in self.spans], backbone.device)
        with MODEL_LOCK:
            self._encode_images(model)

    def compute_output(self, selection: OutputSelection) -> Float[Tensor, "batch pos width"]:
        """Return the float32 logits or the residual stream, padded with zeros on the left."""
        backbone, length = self._decoder.backbone, max(span.length for span in self.spans)
        length = min(length, selection.logits_to_keep or length)
        if selection.stop_at_layer is None and len(self.spans) > 1:
            validate_memory_capacity(
                4 * len(self.spans) * length * backbone.config.vocab_size,
                backbone.device,
                f"The logits of {len(self.spans)} sequences at {length} positions",
                "Pass logits_to_keep=1 for the last position alone, or a smaller batch.",
            )
        # A hook may expect the whole batch.
        has_hooks = self._observer.get_hook_names({span.condition for span in self.spans})
        chunks = [self.spans] if has_hooks else _split_spans(self.spans)
        with MODEL_LOCK:
            first = self._compute_chunk(chunks[0], selection, length)
            if len(chunks) == 1:
                return first
            output = first.new_empty(len(self.spans), *first.shape[1:])
            for index, chunk in enumerate(chunks):
                rows = slice(index * len(first), (index + 1) * len(first))
                output[rows] = self._compute_chunk(chunk, selection, length) if index else first
        return output

    def compute_final_states(
        self, embeddings: Float[Tensor, "batch pos d_model"], observer: SiteObserver | None = None
    ) -> Float[Tensor, "batch pos d_model"]:
        """Return the final norm's output for rows that replace the first prompt's embeddings.

        The rows may be shorter than the prompt. `observer` replaces the pass's own.
        """
        spans = [self.spans[0]._replace(stop=embeddings.shape[1])] * len(embeddings)
        context = self._build_context(spans, observer or self._observer)
        with MODEL_LOCK:
            normed = self._decoder.run(embeddings.flatten(0, 1), context, self._decoder.stages)
        return normed.unflatten(0, embeddings.shape[:2])

    def _encode_images(self, model: HookRoot) -> None:
        observer, backbone = self._observer, model.backbone
        encoder = ImageEncoder(backbone, self._plan, observer)
        images = [image for span in self.spans for image in span.prompt.images]
        # The vision encoder's graph is large, so it is kept only for a site that needs it.
        needs_graph = not all(map(is_decoder_site, observer.gradient_names))
        with torch.set_grad_enabled(needs_graph and torch.is_grad_enabled()):
            if encoder.can_reuse_features:
                unedited = (image for image in images if not image.condition.vision_key)
                model.feature_cache.encode(unedited, encoder.encode)
            encoder.encode(images)

    def _compute_chunk(
        self, spans: Sequence[Span], selection: OutputSelection, length: int
    ) -> Float[Tensor, "span length width"]:
        decoder, context = self._decoder, self._build_context(spans, self._observer)
        hidden, lengths = decoder.embed(spans), [span.length for span in spans]
        if selection.stop_at_layer is not None:
            stages = decoder.stages[:-1][: 2 * selection.stop_at_layer]
            output = decoder.run(hidden, context, stages)
            if not stages:  # The embedding's site belongs to the first stage.
                output = context.visit(EMBED, output)
        else:
            normed = decoder.run(hidden, context, decoder.stages)
            has_logit_edits = any(span.condition.logit_edits for span in spans)
            if length < max(lengths) and not has_logit_edits and LOGITS not in context.active_names:
                normed = torch.cat([row[-length:] for row in normed.split(lengths)])
                lengths = [min(length, x) for x in lengths]
            output = context.visit(LOGITS, decoder.apply_lm_head(normed))
            if has_logit_edits:
                pairs = zip(output.split(lengths), spans, strict=True)
                output = torch.cat([_edit_logits(*pair, decoder.backbone) for pair in pairs])
        if set(lengths) == {length}:
            return output.unflatten(0, (len(spans), length))
        return torch.stack([F.pad(x, (0, 0, length - len(x), 0)) for x in output.split(lengths)])

    def _build_context(self, spans: Sequence[Span], observer: SiteObserver) -> ForwardContext:
        rows = self._plan.select_rows(spans, range(self._decoder.stages.stop + 1))
        batch = HostBatch(spans, self._plan, rows)
        return ForwardContext(
            batch.build(batch.upload(self._decoder.backbone.device)), self._plan, observer
        )


@torch.no_grad()
def compute_site_means(
    model: HookRoot, prompt: Prompt, names: Collection[str]
) -> dict[str, Tensor]:
    """Return each site's mean over the image and prompt positions, with no edit or hook."""
    is_included = torch.tensor([role in (Role.IMAGE, Role.PROMPT) for role in prompt.roles])
    is_included = is_included[: prompt.prompt_length]
    observer = SiteObserver({}, names, lambda _, x: x[0].cpu()[is_included].float().mean(0))
    forward_pass = ForwardPass(
        model, [prompt], [Condition(None, model.backbone, model.hook_names)], observer
    )
    embeddings = model.backbone.embed(forward_pass.spans[0].prompt, 0, prompt.prompt_length)
    forward_pass.compute_final_states(embeddings[None])
    return {name: mean for name, [mean] in observer.pop_captures().items()}


def _split_spans(spans: Sequence[Span]) -> list[Sequence[Span]]:
    chunk_size = max(1, MAX_CHUNK_TOKENS // max(span.length for span in spans))
    return list(batched(spans, chunk_size))


def _calibrate_condition(model: HookRoot, prompt: Prompt, condition: Condition) -> Condition:
    """Calibrate on the positions before any generated token, as generation does."""
    length, unedited = prompt.prompt_length, Condition(None, model.backbone, model.hook_names)
    prompt = replace(prompt, token_ids=prompt.token_ids[:length], roles=prompt.roles[:length])
    return calibrate_conditions(model, [(prompt.copy_for(unedited), condition)])[0]


def _edit_logits(logits: Float[Tensor, "pos vocab"], span: Span, backbone: Backbone) -> Tensor:
    """Apply the `LogitEdit`s at the positions that predict a generated token."""
    if not span.condition.logit_edits:
        return logits
    start, token_ids = span.prompt.prompt_length, span.token_ids
    histories = [token_ids[start:stop] for stop in range(start, len(token_ids) + 1)]
    edits = [span.condition.logit_edits] * len(histories)
    edited = apply_logit_edits(logits[start - 1 :], histories, edits, backbone.vocabulary)
    return torch.cat([logits[: start - 1], edited])
