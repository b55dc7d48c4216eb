"""A vision-language model with hook points, roles and interventions."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypedDict, Unpack

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.utilities import Slice, SliceInput

from interp.backbones.chat import Messages, PromptText
from interp.backbones.families import get_backbone_class
from interp.backbones.prompts import Prompt
from interp.core.tokens import NON_SYSTEM_ROLES, normalize_roles
from interp.forward.load_check import calibrate_backbone
from interp.forward.observer import SiteObserver
from interp.hooked_vlm.arguments import (
    BatchInterventions,
    Prompts,
)
from interp.hooked_vlm.cache import VLMActivationCache
from interp.hooked_vlm.cached_pass import Metric, resolve_metric, run_cached_pass
from interp.hooked_vlm.config import HookedVLMConfig
from interp.hooked_vlm.continuations import Continuation, Continuations
from interp.hooked_vlm.forward_inputs import Input, prepare_batch, prepare_sequence
from interp.hooked_vlm.forward_pass import ForwardPass, OutputSelection
from interp.hooked_vlm.generation import GenerationMixin
from interp.hooked_vlm.hooks import MODEL_LOCK, HookList, NameFilter
from interp.hooked_vlm.loading import (
    get_commit_hash,
    load_checkpoint,
    resolve_device_map,
    unwrap_peft_model,
)
from interp.hooked_vlm.splice import attach_sae
from interp.hooked_vlm.weights import WeightAccessors
from interp.utils.storage import PathLike


class PlacementKwargs(TypedDict, total=False):
    """The options of transformers' `from_pretrained` that refine `device_map`."""

    max_memory: Mapping[int | str, int | str]
    offload_folder: PathLike


class ForwardKwargs(TypedDict, total=False):
    """The keyword-only arguments of `HookedVLM.forward`."""

    continuation: Continuations
    interventions: BatchInterventions
    stop_at_layer: int | None
    logits_to_keep: int


class HookedVLM(GenerationMixin, WeightAccessors):
    r"""A vision-language model with hook points, position roles and interventions.

    An image argument is a path, a PIL image, a COCO sample, a tuple of those, None, or an
    `Example`.

    Args:
        hf_model: A transformers or PEFT model. It is set to eval mode, and otherwise unchanged.
        processor: The processor from the same checkpoint.
        template: Replaces the chat template, as in `"USER: <image>\n{prompt} ASSISTANT:"`.

    Raises:
        ValueError: The architecture is unsupported or fails the comparison with transformers,
            `processor` does not match the model, or `template` is malformed or missing.
    """

    def __init__(self, hf_model: Any, processor: Any, template: str | None = None) -> None:
        hf_model = unwrap_peft_model(hf_model)
        backbone = get_backbone_class(hf_model.config)(hf_model.eval(), processor, template)
        with MODEL_LOCK:
            calibrate_backbone(backbone)
        super().__init__(backbone)
        self.hf_model = hf_model
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.vocabulary = backbone.vocabulary
        self.revision: str | None = None
        """The hub commit, if `from_pretrained` loaded one."""

    @classmethod
    def from_pretrained(
        cls,
        name: PathLike,
        *,
        device: str | torch.device | None = None,
        device_map: str | Mapping[str, Any] | None = None,
        dtype: str | torch.dtype | None = None,
        revision: str | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        template: str | None = None,
        **placement: Unpack[PlacementKwargs],
    ) -> "HookedVLM":
        """Load a checkpoint. No code from the checkpoint is run.

        Args:
            name: A hub id or a local directory.
            device: The default is a GPU if one is available, and otherwise the CPU.
            device_map: As in transformers. "auto" fills the GPUs and then the CPU.
            dtype: "float32", "bfloat16" or "float16". The default is the fastest for the device.
            revision: A hub branch, tag or commit.
            processor_kwargs: Options for the processor, such as `{"do_image_splitting": False}`.
            template: Replaces the chat template. It contains `<image>` and `{prompt}`, once each.
            **placement: `max_memory` or `offload_folder`, as in transformers. Both require
                `device_map`.

        Returns:
            The wrapped model.

        Raises:
            TypeError: A keyword argument is unknown.
            ValueError: The checkpoint is unsupported, `dtype` or a processor option is unknown, or
                the device arguments are invalid.
        """
        loader_kwargs = resolve_device_map(device, device_map, placement)
        model_and_processor = load_checkpoint(
            name, loader_kwargs, dtype, revision, processor_kwargs or {}
        )
        model = cls(*model_and_processor, template)
        model.revision = get_commit_hash(model.cfg.model_name, revision)
        return model

    def __repr__(self) -> str:
        return f"HookedVLM({self.cfg})"

    @property
    def cfg(self) -> HookedVLMConfig:
        """The language model's configuration, including `n_layers` and `d_model`."""
        return HookedVLMConfig.from_backbone(self.backbone)

    def prepare(
        self,
        image: Input,
        prompt: PromptText | Messages | None = None,
        continuation: Continuation = None,
    ) -> Prompt:
        """Build the input sequence of a forward pass.

        Args:
            image: An image, a tuple of images, None, an `Example`, a `Generation` or a `Prompt`.
            prompt: Text or chat messages. The default is `CAPTION_PROMPT`.
            continuation: Text or token ids to append as generated tokens.

        Returns:
            The sequence, with its `token_ids`, `roles` and `boxes`.

        Raises:
            TypeError: `image` is a list.
            ValueError: The sequence exceeds the context length, a token id is out of range, or
                `prompt` or `continuation` accompanies a `Generation` or `Prompt`.
        """
        return prepare_sequence(self.backbone, image, prompt, continuation)

    def forward(
        self,
        image: Input | list[Input],
        prompt: Prompts | None = None,
        *,
        continuation: Continuations = None,
        interventions: BatchInterventions = None,
        stop_at_layer: int | None = None,
        logits_to_keep: int = 0,
    ) -> Float[Tensor, "batch pos vocab"]:
        """Compute the logits at every position.

        Args:
            image: One input as in `prepare`, or a list of them for a batch. A tuple is several
                images in one prompt.
            prompt: Text or chat messages, for all inputs or for each. The default is
                `CAPTION_PROMPT`.
            continuation: Text or token ids to append as generated tokens, for all inputs or for
                each.
            interventions: One list for all inputs, or a list for each. The default for a
                `Generation` is its own interventions.
            stop_at_layer: Return the residual stream that enters this block, as `[batch, pos,
                d_model]`, and run nothing after it. A negative value counts from the last block.
            logits_to_keep: Return only this many of the last positions. 0 means all.

        Returns:
            The float32 logits. Shorter sequences are padded with zeros on the left.

        Raises:
            ValueError: `image` is an empty list, the argument lengths differ, or an intervention is
                invalid for the model or the input.
            MemoryError: The logits of the batch exceed free memory.
        """
        selection = OutputSelection(stop_at_layer, logits_to_keep).validate(len(self.blocks))
        sequences, conditions = prepare_batch(self, image, prompt, continuation, interventions)
        with MODEL_LOCK:
            observer = SiteObserver(self.hook_dict)
            return ForwardPass(self, sequences, conditions, observer).compute_output(selection)

    def run_with_hooks(
        self,
        image: Input | list[Input],
        prompt: Prompts | None = None,
        *,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        **options: Unpack[ForwardKwargs],
    ) -> Float[Tensor, "batch pos vocab"]:
        """Run `forward` with temporary hooks.

        Args:
            image: As in `forward`.
            prompt: As in `forward`.
            fwd_hooks: `(name, function)` pairs. A function takes `(activation, hook)`.
            bwd_hooks: Must be empty. Use the `hooks` context manager for backward hooks.
            **options: The keyword arguments of `forward`.

        Returns:
            The logits.

        Raises:
            ValueError: A name matches no hook point, or `bwd_hooks` is not empty.
        """
        if list(bwd_hooks):
            raise ValueError(
                "bwd_hooks would be removed before .backward() runs. Put both calls in "
                "`with model.hooks(bwd_hooks=...):`."
            )
        with MODEL_LOCK, self.hooks(fwd_hooks):
            return self(image, prompt, **options)

    def run_with_cache(
        self,
        image: Input | list[Input],
        prompt: Prompts | None = None,
        *,
        continuation: Continuations = None,
        interventions: BatchInterventions = None,
        names_filter: NameFilter | Iterable[str] | None = None,
        device: str | torch.device | None = None,
        remove_batch_dim: bool = False,
        pos_slice: Slice | SliceInput = None,
        stop_at_layer: int | None = None,
        logits_to_keep: int = 0,
        incl_bwd: bool = False,
        metric: Metric | None = None,
    ) -> tuple[Float[Tensor, "batch pos vocab"], VLMActivationCache]:
        """Run `forward`, and cache activations.

        Args:
            image: As in `forward`.
            prompt: As in `forward`.
            continuation: As in `forward`.
            interventions: As in `forward`.
            names_filter: A hook name, a list of names, or a predicate on names. None selects all
                but the vision tower's attention and MLP points.
            device: The device of the cached tensors. None leaves them where they were computed.
            remove_batch_dim: Remove the batch axis from the cache of a single sequence.
            pos_slice: The positions to cache, as in TransformerLens.
            stop_at_layer: As in `forward`.
            logits_to_keep: As in `forward`.
            incl_bwd: Also cache the gradient of `metric` at each point, as `"<name>_grad"`. The
                weights may be frozen, and receive no gradient.
            metric: Maps the logits to a scalar. The default is the mean next-token loss of the
                generated tokens, or of the prompt's tokens if there are none.

        Returns:
            The logits and the cache.

        Raises:
            ValueError: `names_filter` matches no hook point, or `metric` returns no scalar.
            MemoryError: The logits or the selected attention matrices exceed free memory.
        """
        names = self.hook_names((lambda name: True) if names_filter is None else names_filter)
        selection = OutputSelection(stop_at_layer, logits_to_keep).validate(len(self.blocks))
        sequences, conditions = prepare_batch(self, image, prompt, continuation, interventions)
        edited_names = self._get_edited_names(conditions)
        if names_filter is None and not incl_bwd:  # The cache computes these from `hook_z`.
            names = [x for x in names if x in edited_names or not x.endswith("hook_result")]
        logits, cache = run_cached_pass(
            self,
            sequences,
            conditions,
            names,
            selection,
            edited_names=edited_names,
            device=device,
            pos_slice=pos_slice,
            metric=resolve_metric(incl_bwd, metric, sequences, selection),
        )
        return logits, cache.remove_batch_dim(len(sequences)) if remove_batch_dim else cache

    @contextmanager
    def saes(
        self,
        *saes: Any,
        use_error_term: bool = False,
        roles: str | Iterable[str] = NON_SYSTEM_ROLES,
        hook_name: str | None = None,
    ) -> Iterator[Self]:
        """Splice SAEs or transcoders into every call within the context.

        An SAE's latents are at `"<hook name>.hook_sae_acts_post"`. A transcoder writes to its
        `hook_name_out`.

        Args:
            *saes: The SAEs or transcoders.
            use_error_term: Add the reconstruction error back, so that only a hook on the latents
                changes the output.
            roles: The roles of the positions to replace.
            hook_name: The hook point to attach to. The default is the one each SAE was trained on.

        Yields:
            The model.

        Raises:
            ValueError: The hook point is unknown, does not support an SAE, or already has one.
        """
        with ExitStack() as stack:
            for sae in saes:
                stack.enter_context(
                    attach_sae(self, sae, hook_name, use_error_term, normalize_roles(roles))
                )
            yield self
