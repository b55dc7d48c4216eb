"""The loop over decoder layers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from interp.backbones.base import Backbone
from interp.core.hook_sites import EMBED, FINAL_NORM, get_block_site_names
from interp.forward.batch import ForwardBatch
from interp.forward.context import ForwardContext
from interp.forward.fused_block import FusedBlocks, is_plain_llama
from interp.forward.span import Span
from interp.forward.transformers_block import Hidden, TransformersBlocks
from interp.operators.base import Operators, Product
from interp.operators.invariant_mode import BatchInvariantMode
from interp.operators.selection import build_operators
from interp.utils.user_code import is_plain_linear

# cuDNN's is left out: it builds a plan for each new shape, and a run has many.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Decoder:
    """The language model, from embeddings to logits.

    Args:
        backbone: The model.
        operators: The arithmetic for a run without gradients. With None, transformers' modules run
            as they are.
    """

    def __init__(self, backbone: Backbone, operators: Operators | None = None) -> None:
        self.backbone = backbone
        self.layer_count = len(backbone.decoder.layers)
        self.stages = range(2 * self.layer_count + 1)
        """Every stage up to the final norm. See `HookSite.stage`."""
        self._operators = operators
        self.enter_invariant_mode: Callable[[], AbstractContextManager] = nullcontext
        if operators and operators.is_invariant:
            self.enter_invariant_mode = partial(BatchInvariantMode, operators)
        self._blocks: FusedBlocks | TransformersBlocks
        if operators and is_plain_llama(backbone.decoder):
            self._blocks = FusedBlocks(
                backbone.decoder, backbone.behavior.attention_rules, operators
            )
        else:
            self._blocks = TransformersBlocks(backbone, self.enter_invariant_mode)

    def embed(self, spans: Sequence[Span]) -> Hidden:
        """Return the packed `Backbone.embed` of `spans`, whose images must be encoded."""
        return torch.cat(
            [
                self.backbone.embed(
                    span.prompt.append_tokens(span.generated_ids), span.start, span.stop
                )
                for span in spans
            ]
        )

    def run(
        self,
        hidden: Hidden,
        context: ForwardContext,
        stages: range,
        output_indices: Int[Tensor, "output"] | None = None,
    ) -> Hidden:
        """Return `hidden` after `stages`, visiting each hook site on the way.

        With DeepStack, `hidden` may be followed by the later additions, as `embed` returns it.
        With `output_indices`, the last block may leave the outputs of all other tokens invalid.
        """
        hidden, deepstack = self._split_deepstack(hidden, context.batch, stages)
        if output_indices is not None and self._reads_last_block(context, stages):
            output_indices = None
        rotaries = self.backbone.compute_rotaries(hidden, context.batch.position_ids)
        with self._blocks.bind(context, rotaries) as run_block, sdpa_kernel(_SDPA_BACKENDS):
            for stage in stages:
                layer, is_after_block = divmod(stage, 2)
                if layer == self.layer_count:
                    norm = self.backbone.final_norm
                    normed = self._blocks.normalize(hidden, norm)
                    hidden = context.visit_norm(FINAL_NORM, norm, hidden, normed)
                elif is_after_block:
                    names = get_block_site_names(layer)
                    if layer in deepstack:
                        addition = context.visit(names["deepstack"], deepstack[layer])
                        hidden = hidden + addition.to(hidden.device)
                    hidden = context.visit(names["resid_post"], hidden)
                else:
                    hidden = context.visit(EMBED, hidden) if stage == 0 else hidden
                    hidden = context.visit(get_block_site_names(layer)["resid_pre"], hidden)
                    is_last = layer == self.layer_count - 1
                    hidden = run_block(layer, hidden, output_indices if is_last else None)
        return hidden

    def apply_final_norm(self, hidden: Hidden) -> Hidden:
        """Return the final norm's output, without visiting its hook sites."""
        return self._blocks.normalize(hidden, self.backbone.final_norm)

    def apply_lm_head(self, normed: Hidden) -> Float[Tensor, "token vocab"]:
        """Return the float32 logits for the final norm's output."""
        return self._lm_head(normed).to(self.backbone.device)

    def _reads_last_block(self, context: ForwardContext, stages: range) -> bool:
        """Whether a hook site or a later call of `run` can read any token of the last block."""
        names = *get_block_site_names(self.layer_count - 1).values(), *FINAL_NORM
        return stages.stop < self.stages.stop or not context.active_names.isdisjoint(names)

    def _split_deepstack(
        self, hidden: Hidden, batch: ForwardBatch, stages: range
    ) -> tuple[Hidden, dict[int, Hidden]]:
        """Return the residual stream, and each addition to it by the block that it follows."""
        layers, d_model = self.backbone.behavior.deepstack_layers, self.backbone.config.hidden_size
        additions: Sequence[Hidden]
        if hidden.shape[1] > d_model:
            hidden, additions = hidden[:, :d_model].contiguous(), hidden.split(d_model, dim=1)[1:]
        elif not layers or stages.start > 2 * layers[-1] + 1:
            return hidden, {}
        elif batch.attention.is_generated:
            additions = [torch.zeros_like(hidden)] * len(layers)
        else:
            additions = self.embed(batch.spans).split(d_model, dim=1)[1:]
        return hidden, dict(zip(layers, additions, strict=True))

    @cached_property
    def _lm_head(self) -> Product:
        head = self.backbone.hf_model.get_output_embeddings()
        if self._operators and is_plain_linear(head) and head.weight.device == self.backbone.device:
            multiply, scale_logits = self._operators.build_lm_head(head), self.backbone.scale_logits
            return lambda normed: scale_logits(multiply(normed))
        return self.backbone.apply_lm_head


def build_inference_decoder(backbone: Backbone) -> Decoder:
    """Return the decoder with the fastest operators for its device, for use without gradients."""
    weight_bytes = sum(weight.nbytes for weight in backbone.decoder.layers.parameters())
    return Decoder(backbone, build_operators(backbone.device, backbone.dtype, weight_bytes))
