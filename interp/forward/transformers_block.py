"""Run transformers' own decoder block, with its hook sites attached as torch hooks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from interp.attention.transformers_interface import use_attention_argument
from interp.backbones.base import Backbone
from interp.backbones.decoders import Projection
from interp.core.hook_sites import get_block_site_names
from interp.forward.batch import ForwardBatch
from interp.forward.context import ForwardContext
from interp.utils.attributes import override_attribute

Hidden = Float[Tensor, "token d_model"]
RunBlock = Callable[[int, Hidden, Tensor | None], Hidden]
"""Takes the layer, its input, and the indices of the tokens whose outputs are read, if not all."""
Transform = Callable[[Tensor], Tensor]


class TransformersBlocks:
    """The blocks as the model defines them. They support gradients, adapters and any patch."""

    def __init__(
        self, backbone: Backbone, enter_invariant_mode: Callable[[], AbstractContextManager]
    ) -> None:
        self._backbone = backbone
        self._enter_invariant_mode = enter_invariant_mode

    def normalize(self, inputs: Hidden, norm: nn.Module) -> Hidden:
        with self._enter_invariant_mode():
            return norm(inputs)

    @contextmanager
    def bind(self, context: ForwardContext, rotaries: Sequence[Any]) -> Iterator[RunBlock]:
        """Yield the function that runs one layer's block on `context`'s batch."""
        backbone, row_count = self._backbone, self._count_rows(context.batch)
        position_ids = None
        if not backbone.behavior.position_axis_count:
            position_ids = backbone.position_ids(context.batch.position_ids[:, None])
            position_ids = position_ids.reshape(row_count, -1)

        def split_rows(table: Float[Tensor, "1 token width"]) -> Tensor:
            return table.squeeze(-3).unflatten(-2, (row_count, -1))

        def run_block(layer: int, hidden: Hidden, output_indices: Tensor | None) -> Hidden:
            block, rule = backbone.decoder.layers[layer], backbone.behavior.attention_rules[layer]
            with ExitStack() as stack, self._enter_invariant_mode():
                for handle in self._attach_sites(context, layer, block):
                    stack.enter_context(handle)
                return block(
                    hidden.unflatten(0, (row_count, -1)),
                    position_embeddings=tree_map_only(Tensor, split_rows, rotaries[layer]),
                    position_ids=position_ids,
                    attention_mask=None,
                    attend=partial(context.attend, layer, rule=rule),
                ).flatten(0, 1)

        with use_attention_argument(backbone.config), ExitStack() as stack:
            if self._enter_invariant_mode is not nullcontext and backbone.has_experts:
                # The grouped product rounds an expert's rows by their number.
                stack.enter_context(
                    override_attribute(backbone.config, "_experts_implementation", "eager")
                )
            yield run_block

    def _count_rows(self, batch: ForwardBatch) -> int:
        """Where the spans allow it, a user's torch hooks see transformers' [batch, pos, ...]."""
        if self._backbone.max_row_length:  # A row of packed sequences could exceed it.
            return batch.position_ids.shape[1]
        groups = batch.attention.groups
        return groups[0].span_count if len(groups) == 1 else 1

    def _attach_sites(
        self, context: ForwardContext, layer: int, block: Any
    ) -> Iterator[AbstractContextManager]:
        """Register a torch hook for each active site inside the block."""
        names, paths = get_block_site_names(layer), self._backbone.block_paths[layer]
        hooks = {hook for hook, name in names.items() if name in context.active_names}

        def build_visitor(hook: str) -> Transform:
            shape = self._backbone.hook_sites[names[hook]].shape
            return lambda x: context.visit(names[hook], x.reshape(-1, *shape)).reshape(x.shape)

        mlp_projections = zip(("mlp.pre", "mlp.pre_linear"), paths.mlp_in, strict=False)
        # Each torch hook is prepended, so the parts of a fused projection are visited in order.
        for hook, projection in reversed([*paths.qkv.items(), *mlp_projections]):
            if hook in hooks and projection.consumer:
                consumer = block.get_submodule(projection.consumer)
                yield register_input_hook(consumer, build_visitor(hook))
            elif hook in hooks:
                visit = partial(_visit_projection, projection, build_visitor(hook))
                yield register_output_hook(block.get_submodule(projection.path), visit)
        if "result" in hooks:
            visit_results = partial(
                _visit_results,
                context,
                names["result"],
                paths.residual_multiplier,
                paths.head_sizes.d_value,
            )
            yield block.get_submodule(paths.attn_out).register_forward_hook(visit_results)
        sites: list[tuple[str, Any, Any]] = [
            ("z", register_input_hook, paths.attn_out),
            ("attn_out", register_output_hook, paths.ln1_post or "self_attn"),
            ("resid_mid", _register_in_place_hook, paths.resid_mid),
            ("mlp.in", register_input_hook, paths.mlp),
            ("mlp.post", register_input_hook, paths.mlp_out),
            ("mlp_out", register_output_hook, paths.ln2_post or paths.mlp),
        ]
        for hook, register, path in sites:
            if hook in hooks:
                yield register(block.get_submodule(path), build_visitor(hook))
        if paths.residual_multiplier != 1 and not hooks.isdisjoint(("attn_out", "mlp_out")):
            # These sites hold what is added to the stream, so the multiplication precedes them.
            yield override_attribute(block, "residual_multiplier", 1.0)
            for path in ("self_attn", paths.mlp):
                scale = partial(torch.mul, other=paths.residual_multiplier)
                yield register_output_hook(block.get_submodule(path), scale)
        for prefix, path in paths.norms.items():  # Last, so that they precede a post-norm's output.
            norm_names = names[f"{prefix}.scale"], names[f"{prefix}.normalized"]
            if not context.active_names.isdisjoint(norm_names):
                visit_norm = partial(_visit_norm, context, norm_names)
                yield block.get_submodule(path).register_forward_hook(visit_norm, prepend=True)


def register_input_hook(module: nn.Module, transform: Transform) -> RemovableHandle:
    return module.register_forward_pre_hook(lambda _, args: (transform(args[0]), *args[1:]))


def register_output_hook(module: nn.Module, transform: Transform) -> RemovableHandle:
    def hook(_: object, args: object, output: Any) -> Any:
        return (
            (transform(output[0]), *output[1:]) if isinstance(output, tuple) else transform(output)
        )

    # First, so that the hidden states which transformers collects include the edit.
    return module.register_forward_hook(hook, prepend=True)


def _register_in_place_hook(module: nn.Module, transform: Transform) -> RemovableHandle:
    # The block keeps its own reference to the stream, so a new tensor would reach only the MLP.
    return module.register_forward_pre_hook(
        lambda _, args: args[0].copy_(transform(args[0].clone()))
    )


def _visit_norm(
    context: ForwardContext, names: tuple[str, str], norm: nn.Module, args: Any, output: Tensor
) -> Tensor:
    visited = context.visit_norm(names, norm, args[0].flatten(0, 1), output.flatten(0, 1))
    return visited.view(output.shape)


def _visit_results(
    context: ForwardContext,
    name: str,
    multiplier: float,
    d_head: int,
    projection: nn.Module,
    args: Any,
    output: Tensor,
) -> Tensor:
    heads = args[0].flatten(0, 1).unflatten(1, (-1, d_head))
    visited = context.visit_head_results(name, projection, heads, output.flatten(0, 1), multiplier)
    return visited.view_as(output)


def _visit_projection(projection: Projection, visit: Transform, outputs: Tensor) -> Tensor:
    if projection.channels is None:
        return visit(outputs)
    visited = outputs.clone()
    projection.select_channels(visited).copy_(visit(projection.select_channels(outputs)))
    return visited
