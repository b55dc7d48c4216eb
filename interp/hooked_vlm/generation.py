"""The methods of `HookedVLM` that run on the batching engine."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Unpack

import torch

from interp.core.hook_sites import RecordKey, is_decoder_site
from interp.core.tokens import CAPTION_PROMPT, Role, normalize_roles
from interp.data.arguments import ExampleInputs
from interp.engine.captures import Capture
from interp.engine.options import EngineKwargs, GenerateKwargs, Options
from interp.engine.requests import Generation, Request
from interp.forward.observer import SiteObserver
from interp.hooked_vlm.arguments import (
    BatchInterventions,
    Prompts,
    build_examples,
    build_prefill_requests,
    build_requests,
)
from interp.hooked_vlm.cache import VLMActivationCache
from interp.hooked_vlm.continuations import Continuations, build_scoring_requests
from interp.hooked_vlm.hooks import HookRoot, NameFilter
from interp.hooked_vlm.progress import track_progress
from interp.hooked_vlm.request_runner import (
    collect_outputs,
    iter_engine_steps,
    iter_request_steps,
    run_requests,
)
from interp.interventions.condition import Condition


class GenerationMixin(HookRoot):
    """Generates text and captures activations, without gradients."""

    def generate(
        self,
        images: ExampleInputs,
        prompt: Prompts = CAPTION_PROMPT,
        interventions: BatchInterventions = None,
        *,
        continuation: Continuations = None,
        **options: Unpack[GenerateKwargs],
    ) -> list[Generation]:
        """Generate text for each image.

        Args:
            images: One image or an iterable. An item may be an `Example`, a tuple of images, or
                None. With None alone, each prompt has only the images in its messages.
            prompt: Text or chat messages, for all images or for each.
            interventions: One list for all images, or a list for each.
            continuation: The start of the answer as text or token ids, for all images or for each.
                Its positions have the role `generated`, and the outputs hold only what follows.
            **options: The fields of `Options`, such as `decoding`, `max_new_tokens` and `record`.

        Returns:
            One generation per image, in order.

        Raises:
            TypeError: An option is unknown, or an argument has the wrong type.
            ValueError: The argument lengths differ, an image is unreadable, a sequence exceeds the
                context length, or an intervention is invalid.
            FileNotFoundError: An image file does not exist.
            MemoryError: One request does not fit in the KV cache.
            FloatingPointError: The logits contain NaN.
        """
        return run_requests(
            self,
            self.requests(images, prompt, interventions, continuation=continuation),
            Options(**options),
        )

    def generate_with_cache(
        self,
        images: ExampleInputs,
        prompt: Prompts = CAPTION_PROMPT,
        interventions: BatchInterventions = None,
        *,
        continuation: Continuations = None,
        names_filter: NameFilter | Iterable[str] = lambda name: name.endswith("hook_resid_post"),
        roles: str | Iterable[str] = tuple(Role),
        device: str | torch.device | None = None,
        **options: Unpack[GenerateKwargs],
    ) -> tuple[list[Generation], list[VLMActivationCache]]:
        """Run `generate`, and cache activations over the prompt and every decode step.

        Args:
            images: As in `generate`.
            prompt: As in `generate`.
            interventions: As in `generate`.
            continuation: As in `generate`.
            names_filter: The decoder hook points to cache. The default is every `hook_resid_post`.
            roles: The roles of the positions to cache.
            device: The device of the cached tensors.
            **options: The fields of `Options`.

        Returns:
            The generations, and a cache for each.

        Raises:
            ValueError: `names_filter` names a hook point outside the decoder, or the decoding
                method runs several sequences per request.
        """
        names, roles = self.hook_names(names_filter), normalize_roles(roles)
        if not callable(names_filter) and not all(map(is_decoder_site, names)):
            raise ValueError(
                f"generate_with_cache supports only decoder hook points, got {names}. "
                "Use run_with_cache for vision and projector hook points."
            )
        run_options = Options(**options)
        if run_options.decoding.sequences_per_request > 1:
            raise ValueError(
                f"{run_options.decoding} runs several sequences per request. Generate first, "
                "then pass each generation to run_with_cache."
            )
        requests = self.requests(images, prompt, interventions, continuation=continuation)
        capture = Capture(list(filter(is_decoder_site, names)), roles, device)
        steps = iter_engine_steps(self, requests, run_options, capture)
        outputs, caches = collect_outputs(steps, len(requests), run_options.progress), []
        for request, (_, generation, activations) in zip(requests, outputs, strict=True):
            positions = [index for index, role in enumerate(generation.roles) if role in roles]
            activations = {name: activation[None] for name, activation in activations.items()}
            edited_names = self._get_edited_names([request.condition])
            caches.append(
                VLMActivationCache(activations, self, [generation], edited_names, positions)
            )
        return [output.generation for output in outputs], caches

    def capture(
        self,
        inputs: ExampleInputs | Generation | Iterable[Generation],
        layers: RecordKey | Iterable[RecordKey],
        roles: str | Iterable[str] = tuple(Role),
        *,
        prompt: Prompts | None = None,
        continuation: Continuations = None,
        interventions: BatchInterventions = None,
        **options: Unpack[EngineKwargs],
    ) -> list[Generation]:
        """Record activations without generating. Blocks after the last recorded one are skipped.

        Args:
            inputs: ExampleInputs, or generations, which supply their own prompts and tokens.
            layers: Layers, for their `hook_resid_post`, or full names of hook points.
            roles: The roles of the positions to record.
            prompt: The prompt for images, as in `generate`.
            continuation: Answers to read after the prompts. They become the outputs' `token_ids`.
            interventions: As in `generate`. The default for a generation is its own interventions.
            **options: `batch_size`, `kv_bytes`, `compile` and `progress`, as in `Options`.

        Returns:
            One generation per input, with its `activations`.

        Raises:
            ValueError: A layer is out of range, or generations are mixed with images or `prompt`.
        """
        requests = build_prefill_requests(self, inputs, prompt, continuation, interventions)
        return run_requests(self, requests, Options(record=layers, record_roles=roles, **options))

    def score_continuations(
        self,
        inputs: ExampleInputs | Generation | Iterable[Generation],
        prompt: Prompts | None = None,
        interventions: BatchInterventions = None,
        *,
        continuation: Continuations = None,
        **options: Unpack[EngineKwargs],
    ) -> list[Generation]:
        """Compute the log-probability of each token of given answers, without generating.

        Each answer takes one prefill, and inputs share their images and common prefixes.

        Args:
            inputs: ExampleInputs, or generations, which supply their own prompts and tokens.
            prompt: The prompt for images, as in `generate`.
            interventions: As in `generate`. The default for a generation is its own interventions.
            continuation: The answer as text or token ids, for all images or for each. No EOS token
                is added.
            **options: `batch_size`, `kv_bytes`, `compile` and `progress`, as in `Options`.

        Returns:
            One generation per input, with the answer's `token_ids` and their `logprobs`.

        Raises:
            ValueError: An answer is empty, the argument lengths differ, or generations are mixed
                with images, `prompt` or `continuation`.
        """
        requests = build_prefill_requests(self, inputs, prompt, continuation, interventions)
        requests = build_scoring_requests(self.backbone, requests, [x.tokens for x in requests])
        return run_requests(self, requests, Options(logprobs=True, **options))

    def requests(
        self,
        images: ExampleInputs,
        prompt: Prompts = CAPTION_PROMPT,
        interventions: BatchInterventions = None,
        *,
        continuation: Continuations = None,
    ) -> list[Request]:
        """Validate and broadcast the arguments of `generate`, for `stream`.

        Args:
            images: As in `generate`.
            prompt: As in `generate`.
            interventions: As in `generate`.
            continuation: As in `generate`.

        Returns:
            One request per image.

        Raises:
            ValueError: The argument lengths differ, or an intervention is invalid.
        """
        return build_requests(self, build_examples(images, prompt, continuation), interventions)

    def stream(
        self, requests: Sequence[Request], options: Options
    ) -> Iterator[tuple[int, Generation]]:
        """Run requests lazily, without retaining their generations.

        Args:
            requests: The result of `requests`.
            options: The generation options.

        Returns:
            An iterator of `(request index, generation)` pairs, in order of completion.
        """
        steps = track_progress(
            iter_request_steps(self, requests, options), len(requests), options.progress
        )
        return (pair for finished, _ in steps for pair in finished)

    def _get_edited_names(self, conditions: Sequence[Condition]) -> set[str]:
        """Return the sites whose activation an edit or a hook may have changed."""
        names = {item.site.name for condition in conditions for item in condition.site_edits}
        return names | SiteObserver(self.hook_dict).get_hook_names(conditions)
