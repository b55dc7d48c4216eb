"""The generation loop."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp.backbones.base import Backbone
from interp.core.hook_sites import EMBED, get_site_name, is_decoder_site, resolve_recorded_sites
from interp.core.tokens import normalize_roles
from interp.decoding.base import EMBEDDINGS, DecodingStep, StoppingCriteria, TokenDecoding
from interp.engine.capacity import KVCapacity
from interp.engine.captures import Capture, join_captures
from interp.engine.child_requests import ChildRequestRunner
from interp.engine.cuda_graphs import can_capture_edits
from interp.engine.input_processor import InputProcessor
from interp.engine.logprobs import build_scoring_sequences, compute_log_probs
from interp.engine.model_runner import ModelRunner, StepOutputs
from interp.engine.options import Options
from interp.engine.pending_tokens import PendingTokens, validate_finite
from interp.engine.requests import Generation, Request
from interp.engine.scheduler import Scheduler, SchedulerConfig
from interp.engine.sequence import EngineSequence
from interp.engine.vision_recorder import RecordingImageEncoder
from interp.forward.decoder import build_inference_decoder
from interp.forward.feature_cache import get_shared_cache
from interp.forward.observer import SiteObserver
from interp.forward.plan import InterventionPlan
from interp.forward.vision import ImageEncoder
from interp.utils.devices import download, has_triton, upload
from interp.utils.user_code import has_torch_hooks
from interp.utils.validation import validate_integer


class _DeviceDefaults(NamedTuple):
    """Throughput saturates at these batch limits; higher values only increase memory use."""

    max_sequences: int
    max_joint_tokens: int
    image_batch_size: int
    overlaps_host: bool
    """Whether a step is launched before the previous step's tokens are read."""


CPU_DEFAULTS = _DeviceDefaults(160, 1024, 1, overlaps_host=False)
GPU_DEFAULTS = _DeviceDefaults(512, 16_384, 16, overlaps_host=True)
CHILD_REQUEST_FRACTION = 1 / 16
"""The share of the KV cache that stays free for a decoding method's questions."""
PREFILL_PROGRESS = 0.3
"""The share of a request's work that the progress bar credits once its prompt is computed."""


class RequestOutput(NamedTuple):
    index: int  # type: ignore[assignment]
    generation: Generation
    activations: dict[str, Tensor]
    """Those of the engine's `capture`."""


class Engine:
    """One run over indexed requests. Building it validates them, and the first `step` allocates.

    Args:
        backbone: The model.
        hook_points: The model's hook points by name.
        requests: The requests by index.
        options: The options of the run.
        capture: Activations to return for each request, beside those that `options` records.
    """

    def __init__(
        self,
        backbone: Backbone,
        hook_points: Mapping[str, Any],
        requests: Mapping[int, Request],
        options: Options,
        capture: Capture | None = None,
    ) -> None:
        self._backbone, self._requests, self._options = backbone, requests, options
        self._decoding, self._width = options.decoding, options.decoding.sequences_per_request
        self._defaults = CPU_DEFAULTS if backbone.device.type == "cpu" else GPU_DEFAULTS
        stop_ids, self._first_logit_ids = (
            [validate_integer("token id", id_, high=backbone.config.vocab_size - 1) for id_ in ids]
            for ids in (options.stop_ids, options.first_logits)
        )
        eos_token_ids = backbone.vocabulary.eos_token_ids.union(stop_ids)
        self._stopping = StoppingCriteria(eos_token_ids, options.max_new_tokens)
        layer_count = backbone.config.num_hidden_layers
        record_keys = resolve_recorded_sites(options.record, backbone.hook_sites, layer_count)
        self._record_keys = {
            key: name for key, name in record_keys.items() if is_decoder_site(name)
        }
        self._vision_names = [name for name in record_keys.values() if not is_decoder_site(name)]
        self._vision_observer = SiteObserver(hook_points, self._vision_names)
        recording = Capture(
            list({*self._record_keys.values()}), normalize_roles(options.record_roles), "cpu"
        )
        self._captures = [recording, capture or Capture(())]
        self._capture_names = [name for item in self._captures for name in item.names]
        if self._capture_names and self._decoding.removes_tokens:
            raise ValueError(
                f"decoding={self._decoding!r} discards tokens, so it cannot record activations. "
                "Generate first, then pass the generations to model.capture."
            )
        required = self._decoding.get_required_outputs(backbone)
        self._layer_names = {
            layer: EMBED if layer == EMBEDDINGS else get_site_name("resid_post", layer)
            for layer in required.layers
        }
        self._pattern_names = [get_site_name("pattern", layer_count - 1)] * required.attention
        self._output_names = [*self._layer_names.values(), *self._pattern_names]
        self._observer = SiteObserver(hook_points, [*self._capture_names, *self._output_names])
        self._prepared = self._decoding.prepare(backbone)
        self._capacity = KVCapacity(backbone, options.kv_bytes)
        self._inputs = InputProcessor(backbone, requests, options, self._capacity)
        self._block_count = 0
        self._pending: PendingTokens | None = None
        self._outputs: list[RequestOutput] = []

    @property
    def partial_progress(self) -> float:
        """The progress of the running requests, counted in requests."""
        running = self._scheduler.running[:: self._width]
        generated = sum(len(x.tokens) for x in running) / self._stopping.max_new_tokens
        return PREFILL_PROGRESS * len(running) + (1 - PREFILL_PROGRESS) * generated

    @property
    def partial_token_ids(self) -> dict[int, list[int]]:
        """The tokens generated so far for each running request, by its index."""
        return {x.request_index: list(x.tokens) for x in self._scheduler.running[:: self._width]}

    def step(self) -> list[RequestOutput]:
        """Prefill some sequences, or else advance all by a token. Return what has finished."""
        device = self._backbone.device
        with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
            if not self._block_count:
                self._start()
            self._scheduler.fill_queue()
            block_count = self._capacity.count_blocks(self._max_sequences)
            if block_count > self._block_count:
                self._block_count = block_count
                self._resolve_pending()  # No step may be in flight when its graph is released.
                if not self._runner.grow(block_count):
                    self._allocate()
            try:
                self._advance()
                is_out_of_memory = False
            except torch.OutOfMemoryError:
                if not self._scheduler.reduce_batch_size():
                    raise
                is_out_of_memory = True
            if is_out_of_memory:  # Only now is the failed step's memory free.
                self._allocate()
        outputs, self._outputs = self._outputs, []
        return outputs

    def close(self) -> None:
        """Return the KV cache to the system."""
        if self._block_count:
            self._runner.release()

    def _start(self) -> None:
        backbone, defaults, options = self._backbone, self._defaults, self._options
        conditions = dict.fromkeys(request.condition for request in self._requests.values())
        plan = InterventionPlan(conditions, backbone.device)
        self._decoder = build_inference_decoder(backbone)
        self._capacity.refresh()  # The plan may have copied an SAE to the device.
        stages = None
        needs_all_stages = options.logprobs or self._captures[1].names
        if not needs_all_stages and all(x.tokens is not None for x in self._requests.values()):
            sites = [backbone.hook_sites[name] for name in self._record_keys.values()]
            stages = range(1 + max([1, *(site.stage for site in sites)]))
        captures = self._captures if self._capture_names else ()
        runner = self._runner = ModelRunner(
            self._decoder, plan, self._observer, captures, self._output_names, stages
        )
        self._recorder = RecordingImageEncoder(backbone, plan, self._vision_observer)
        encoder = ImageEncoder(backbone, plan, self._observer, get_shared_cache(backbone))
        self._encoder = self._recorder if self._vision_names else encoder
        self._child_request_runner = ChildRequestRunner(backbone, runner, self._encoder)
        limit = min(self._width * len(self._requests), options.batch_size or defaults.max_sequences)
        self._max_sequences = max(self._width, limit)
        reserved_fraction = CHILD_REQUEST_FRACTION if self._decoding.queries_model else 0.0
        config = SchedulerConfig(limit, self._width, defaults.max_joint_tokens, reserved_fraction)
        groups = self._inputs.iter_groups(self._encoder.encode, defaults.image_batch_size)
        self._scheduler = Scheduler(groups, config, runner.compute_prefill_cost)
        has_hooks = bool(self._observer.get_decoder_hook_names(conditions))
        has_hooks = has_hooks or has_torch_hooks(backbone.decoder)
        self._uses_graphs = self._should_use_graphs(plan, has_hooks)
        needs_host_tokens = has_hooks or plan.reads_token_ids or self._capture_names
        self._overlaps_host = defaults.overlaps_host and not needs_host_tokens

    def _should_use_graphs(self, plan: InterventionPlan, has_hooks: bool) -> bool:
        backbone, option = self._backbone, self._options.compile
        if has_hooks or any("forward" in vars(module) for module in backbone.decoder.modules()):
            if option:
                cause = "has hooks" if has_hooks else "is wrapped, as by a device_map"
                warnings.warn(
                    f"Despite compile=True, this runs eagerly: the decoder {cause}.", stacklevel=1
                )
            return False
        return (
            (has_triton(backbone.device) if option is None else option)
            and backbone.supports_cuda_graphs
            and can_capture_edits(plan, backbone.dtype, backbone.device)
        )

    def _allocate(self) -> None:
        """Replace the KV cache by an empty one, which restarts the running sequences."""
        self._resolve_pending()
        self._child_request_runner.release_questions()
        self._runner.allocate(self._block_count, self._uses_graphs)
        self._scheduler.reset(self._runner.block_manager)

    def _advance(self) -> None:
        if sequences := self._scheduler.schedule_prefill():
            self._encoder.encode(
                image for sequence in sequences for image in sequence.prompt.images
            )
            outputs = self._runner.run_prefill(sequences)
            # A cached prefix has no activations, and could hold blocks that a question needs.
            if not (self._capture_names or self._decoding.queries_model):
                self._runner.prefix_cache.add_prefixes(sequences)
        elif sequences := self._schedule_decode():
            token_ids = (
                self._pending.gather_inputs(sequences)
                if self._pending
                else upload([sequence.tokens[-1] for sequence in sequences], self._backbone.device)
            )
            outputs = self._runner.run_decode(sequences, token_ids)
        # A sequence that had ended with the previous token ran one surplus step, which is dropped.
        self._retire([sequence for sequence in sequences if sequence.done])
        self._resolve_pending()
        if indices := [index for index, sequence in enumerate(sequences) if not sequence.done]:
            self._select_tokens([sequences[index] for index in indices], outputs.select(indices))

    def _schedule_decode(self) -> list[EngineSequence]:
        if not self._scheduler.can_decode():
            self._resolve_pending()
            self._runner.prefix_cache.clear()
            self._child_request_runner.release_questions()
            self._scheduler.preempt_sequences()
        pending = self._pending.indices if self._pending else ()
        final_index = self._stopping.max_new_tokens - 1  # A pending token there ends its sequence.
        running = self._scheduler.running
        return [x for x in running if not (x in pending and len(x.tokens) == final_index)]

    def _select_tokens(self, sequences: list[EngineSequence], outputs: StepOutputs) -> None:
        logits, activations = outputs
        assert logits is not None
        self._keep_first_logits(sequences, logits)
        step = DecodingStep(
            logits=logits,
            stopping=self._stopping,
            vocabulary=self._backbone.vocabulary,
            final_norm=self._decoder.apply_final_norm,
            lm_head=self._decoder.apply_lm_head,
            hidden_states={layer: activations[name] for layer, name in self._layer_names.items()},
            attention=next((activations[name] for name in self._pattern_names), None),
            query_model=self._child_request_runner,
            prepared=self._prepared,
        )
        step.check_finite(logits, sequences)
        if isinstance(self._decoding, TokenDecoding):
            log_probs = None
            if self._options.logprobs:
                spans = [x.get_span(x.length - 1, x.length) for x in sequences]
                log_probs = compute_log_probs(logits, spans, step.vocabulary)
            token_ids = self._decoding.select_tokens(step, sequences)
            self._pending = PendingTokens(step, sequences, token_ids, log_probs)
            if not self._overlaps_host:
                self._resolve_pending()
            return
        validate_finite(step.finite_checks)
        try:
            parents = self._decoding.advance(step, sequences)
        finally:  # Scores that a logit edit made invalid explain any error in the search.
            validate_finite(step.finite_checks[1:])
        _validate_search_step(self._decoding, sequences, parents, self._stopping)
        self._runner.reorder_tables(sequences, parents)
        self._retire(sequences)

    def _keep_first_logits(self, sequences: Sequence[EngineSequence], logits: Tensor) -> None:
        if not self._first_logit_ids:
            return
        is_blank = self._backbone.vocabulary.whitespace_ids.issuperset
        if indices := [index for index, x in enumerate(sequences) if is_blank(x.tokens)]:
            to_device = partial(upload, device=logits.device)
            values = download(logits[:, to_device(self._first_logit_ids)][to_device(indices)])
            for index, sequence_values in zip(indices, values, strict=True):
                sequences[index].first_logits = sequence_values

    def _resolve_pending(self) -> None:
        if pending := self._pending:
            self._pending = None
            self._retire(pending.resolve())

    def _retire(self, sequences: Sequence[EngineSequence]) -> None:
        """Output and remove the sequences that have finished, and requeue those to restart."""
        # With captures, a sequence runs one more step, for the activations at its last token.
        finished = [
            x
            for x in sequences
            if x.done and (not self._capture_names or x.block_table.length == x.length)
        ]
        restarted = [sequence for sequence in sequences if sequence.restart]
        if removed := finished + restarted:
            self._scheduler.remove(removed)
            self._child_request_runner.release_questions(set(removed))
        if restarted:
            self._scheduler.requeue(restarted)
        for sequence in finished[:: self._width]:
            # A search reorders and removes tokens, so its result is scored by one more prefill.
            if self._options.logprobs and len(sequence.logprobs) < len(sequence.tokens):
                self._scheduler.requeue(build_scoring_sequences(sequence, self._width))
            else:
                self._outputs.append(self._build_output(sequence))

    def _build_output(self, sequence: EngineSequence) -> RequestOutput:
        request = self._requests[sequence.request_index]
        prompt = sequence.prompt.append_tokens(sequence.generated_ids)
        prompt_length = sequence.prompt.prompt_length + len(request.continuation)
        token_ids = list(prompt.token_ids[prompt_length:])
        captures = join_captures(sequence, 0)
        recorded = {key: captures[name].flatten(1) for key, name in self._record_keys.items()}
        patches = {x: self._recorder.get_activations(prompt.images, x) for x in self._vision_names}
        recorded |= {name: record.states for name, record in patches.items()}
        generation = Generation(
            text=self._backbone.vocabulary.text(token_ids),
            token_ids=token_ids,
            ended=not self._stopping.eos_token_ids.isdisjoint(
                (token_ids or request.continuation)[-1:]
            ),
            image=request.image,
            prompt=request.question,
            interventions=request.condition.interventions,
            decoding=self._decoding,
            first_logits=[] if sequence.first_logits is None else sequence.first_logits.tolist(),
            prompt_ids=prompt.token_ids[:prompt_length],
            roles=prompt.roles,
            activations=recorded,
            recorded_roles=tuple(self._captures[0].roles),
            boxes=prompt.boxes[:prompt_length] if sequence.captures else [],
            logprobs=sequence.logprobs if self._options.logprobs else None,
            patch_boxes={name: record.boxes for name, record in patches.items()},
        )
        output = RequestOutput(sequence.request_index, generation, join_captures(sequence, 1))
        sequence.captures.clear()  # Its image's group refers to it until all have finished.
        return output


def _validate_search_step(
    decoding: object, sequences: Sequence[EngineSequence], parents: Any, stopping: StoppingCriteria
) -> None:
    name = f"{type(decoding).__name__}.advance"
    if not isinstance(parents, Sequence) or len(parents) != len(sequences):
        raise TypeError(
            f"{name} must return the index of each sequence's parent, such as "
            f"range(len(sequences)); got {parents!r}."
        )
    if any(len(sequence.tokens) > stopping.max_new_tokens for sequence in sequences):
        raise ValueError(
            f"{name} exceeded max_new_tokens={stopping.max_new_tokens}. Set "
            "sequence.done = step.stopping.is_finished(sequence.tokens)."
        )
