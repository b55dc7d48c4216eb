"""A Llama-style decoder block in a third of the operations that transformers takes.

It has every hook site, so whether it runs depends on the model alone and never on the conditions.
"""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor, nn

from interp.core.attention_rule import AttentionRule
from interp.core.hook_sites import get_block_site_names
from interp.forward.context import ForwardContext
from interp.forward.transformers_block import Hidden, RunBlock
from interp.operators.base import Operators, Product
from interp.utils.user_code import get_defining_packages, has_torch_hooks, is_dense

_EXPECTED_CLASSES = {
    "": "DecoderLayer",
    "self_attn": "Attention",
    **{f"self_attn.{name}_proj": "Linear" for name in "qkvo"},
    "mlp": "MLP",
    **{f"mlp.{name}_proj": "Linear" for name in ("gate", "up", "down")},
    "mlp.act_fn": "SiLU",
    "input_layernorm": "RMSNorm",
    "post_attention_layernorm": "RMSNorm",
}
_HEAD_NORM_CLASSES = {"self_attn.q_norm": "RMSNorm", "self_attn.k_norm": "RMSNorm"}
_FAMILY_PREFIX = r"^(Llama|Mistral|Qwen2_5_VL|Qwen2VL|Qwen2|Qwen3VLText|Qwen3)"


def is_plain_llama(decoder: Any) -> bool:
    """Whether the blocks are Llama's, Mistral's or Qwen's, with no adapter, patch or hook."""
    blocks, first = decoder.layers, next(decoder.layers.parameters())
    source_module = inspect.getmodule(blocks[0])
    return (
        all(
            is_dense(x) and (x.device, x.dtype) == (first.device, first.dtype)
            for x in blocks.parameters()
        )
        and all(
            {name: _get_class_name(module) for name, module in block.named_modules()}
            in (_EXPECTED_CLASSES, _EXPECTED_CLASSES | _HEAD_NORM_CLASSES)
            for block in blocks
        )
        and _get_class_name(decoder.norm) == "RMSNorm"
        and not has_torch_hooks(decoder)
        and all(
            get_defining_packages(getattr(source_module, name, None)) == {"transformers"}
            for name in ("apply_rotary_pos_emb", "rotate_half")
        )
    )


def _get_class_name(module: nn.Module) -> str | None:
    """Return the name without the family, or None if no library wrote the module's `forward`."""
    forward = type(module).forward
    if "forward" in vars(module) or not get_defining_packages(forward) <= {"torch", "transformers"}:
        return None
    return re.sub(_FAMILY_PREFIX + r"|(Activation)?\.forward$", "", forward.__qualname__)


class FusedBlocks:
    """The blocks of a decoder that `is_plain_llama`, for use without gradients."""

    def __init__(self, decoder: Any, rules: Sequence[AttentionRule], operators: Operators) -> None:
        self._operators = operators
        self._blocks = [
            _FusedBlock(x, layer, rules[layer], operators) for layer, x in enumerate(decoder.layers)
        ]

    def normalize(self, inputs: Hidden, norm: nn.Module) -> Hidden:
        return self._operators.normalize(inputs, norm)

    @contextmanager
    def bind(self, context: ForwardContext, rotaries: Sequence[Any]) -> Iterator[RunBlock]:
        """Yield the function that runs one layer's block on `context`'s batch."""
        cos, sin = rotaries[0]
        apply_rotary = self._operators.build_rotary(cos[0], sin[0])
        yield lambda layer, *inputs: self._blocks[layer].run(context, apply_rotary, *inputs)


class _FusedBlock:
    def __init__(self, block: Any, layer: int, rule: AttentionRule, operators: Operators) -> None:
        attention, mlp = block.self_attn, block.mlp
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        self._layer, self._names = layer, get_block_site_names(layer)
        self._operators, self._block = operators, block
        self._d_head, self._scale, self._rule = attention.head_dim, attention.scaling, rule
        self._head_counts = [len(projection.weight) // self._d_head for projection in projections]
        self._qkv_names = [self._names[hook] for hook in "qkv"]
        self._attention_norm = block.input_layernorm, self._get_norm_names("ln1")
        self._mlp_norm = block.post_attention_layernorm, self._get_norm_names("ln2")
        self._head_norms = (
            (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        )
        self._project_qkv = operators.build_product(*projections)
        self._project_heads = operators.build_product(attention.o_proj)
        self._compute_neurons = operators.build_gated_product(mlp.gate_proj, mlp.up_proj)
        self._project_neurons = operators.build_product(mlp.down_proj)

    def run(
        self,
        context: ForwardContext,
        apply_rotary: Any,
        hidden: Hidden,
        output_indices: Int[Tensor, "output"] | None,
    ) -> Hidden:
        """With `output_indices`, only those rows of `hidden` are updated."""
        query_heads, kv_heads, _ = self._head_counts
        qkv = self._project_qkv(self._normalize(hidden, context, *self._attention_norm))
        qkv = qkv.view(len(hidden), -1, self._d_head)
        if not context.active_names.isdisjoint(self._qkv_names):
            parts = map(context.visit, self._qkv_names, qkv.split(self._head_counts, dim=1))
            qkv = torch.cat(list(parts), dim=1)
        queries_and_keys, values = qkv.split_with_sizes([query_heads + kv_heads, kv_heads], dim=1)
        if self._head_norms:
            queries_and_keys = self._normalize_heads(queries_and_keys)
        queries, keys = apply_rotary(queries_and_keys).split_with_sizes([query_heads, kv_heads], 1)
        heads = context.attend(self._layer, queries, keys, values, self._scale, self._rule)
        if output_indices is None:
            return self._add_sublayer_outputs(hidden, heads, context)
        outputs = self._add_sublayer_outputs(hidden[output_indices], heads[output_indices], context)
        return hidden.index_copy(0, output_indices, outputs)

    def _add_sublayer_outputs(
        self, hidden: Hidden, heads: Tensor, context: ForwardContext
    ) -> Hidden:
        names = self._names
        hidden = self._add_heads(hidden, context.visit(names["z"], heads), context)
        hidden = context.visit(names["resid_mid"], hidden)
        inputs = context.visit(names["mlp.in"], self._normalize(hidden, context, *self._mlp_norm))
        neurons = self._visit_pre_activations(inputs, self._compute_neurons(inputs), context)
        neurons = context.visit(names["mlp.post"], neurons)
        return _add_product(hidden, self._project_neurons, neurons, context, names["mlp_out"])

    def _normalize_heads(self, queries_and_keys: Tensor) -> Tensor:
        parts = zip(queries_and_keys.split(self._head_counts[:2], 1), self._head_norms, strict=True)
        outputs = [
            self._operators.normalize(x.flatten(0, 1), norm).view(x.shape) for x, norm in parts
        ]
        return torch.cat(outputs, dim=1)

    def _add_heads(self, hidden: Hidden, heads: Tensor, context: ForwardContext) -> Hidden:
        name, output_name = self._names["result"], self._names["attn_out"]
        if name not in context.active_names:
            return _add_product(hidden, self._project_heads, heads.flatten(1), context, output_name)
        outputs = self._project_heads(heads.flatten(1))
        outputs = context.visit_head_results(name, self._block.self_attn.o_proj, heads, outputs)
        return hidden + context.visit(output_name, outputs)

    def _visit_pre_activations(
        self, inputs: Hidden, neurons: Tensor, context: ForwardContext
    ) -> Tensor:
        """Recompute the fused product's factors, and replace the `neurons` whose factors change."""
        names = self._names["mlp.pre"], self._names["mlp.pre_linear"]
        if context.active_names.isdisjoint(names):
            return neurons
        projections = self._block.mlp.gate_proj, self._block.mlp.up_proj
        factors = [self._operators.multiply(inputs, x.weight, x.bias) for x in projections]
        gate, linear = map(context.visit, names, factors)
        is_unchanged = (gate == factors[0]) & (linear == factors[1])
        return torch.where(is_unchanged, neurons, F.silu(gate) * linear)

    def _get_norm_names(self, prefix: str) -> tuple[str, str]:
        return self._names[f"{prefix}.scale"], self._names[f"{prefix}.normalized"]

    def _normalize(
        self, hidden: Hidden, context: ForwardContext, norm: nn.Module, names: tuple[str, str]
    ) -> Hidden:
        return context.visit_norm(names, norm, hidden, self._operators.normalize(hidden, norm))


def _add_product(
    hidden: Hidden, product: Product, inputs: Tensor, context: ForwardContext, site_name: str
) -> Hidden:
    """Return `hidden + product(inputs)`. Both routes round the product before they add it."""
    if site_name in context.active_names:
        return hidden + context.visit(site_name, product(inputs))
    return product(inputs, hidden)
