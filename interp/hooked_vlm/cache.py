"""TransformerLens's `ActivationCache`, extended with the role of each position."""

import re
from collections.abc import Collection, Iterable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice, SliceInput

from interp.backbones.prompts import Box, Prompt
from interp.core.hook_sites import get_site_name, is_attention_matrix, is_decoder_site
from interp.core.tokens import Role, normalize_roles
from interp.engine.requests import Generation
from interp.hooked_vlm.scaled_stream import ScaledStreamCache


class _PositionInfo(NamedTuple):
    """A value for each position of one sequence, with None where it is padded."""

    roles: list[Role | None]
    token_ids: list[int | None]
    boxes: list[Box | None]


class VLMActivationCache(ScaledStreamCache):
    """The activations of a sequence, or of a batch that is padded with zeros on the left.

    For a batch, `roles`, `token_ids` and `boxes` hold a list per sequence. A pickled cache leaves
    out the model: set `cache.model` after loading to use the methods that need weights.

    Args:
        activations: The tensors by hook name.
        model: The model that computed them.
        sequences: The prompt or generation of each batch row.
        edited_names: The hook names whose activations an edit or a hook may have changed.
        positions: The cached positions. None means all.

    Attributes:
        vision_boxes: If a vision block is cached, the box of each of its patches, in the order of
            the flattened image, tile and patch axes. A class token has None.
    """

    vision_boxes: list[Box | None] | None = None

    def __init__(
        self,
        activations: dict[str, Tensor],
        model: Any,
        sequences: Sequence[Prompt | Generation],
        edited_names: Collection[str],
        positions: Sequence[int] | None = None,
    ) -> None:
        super().__init__(activations, model)
        length = max(len(sequence.roles) for sequence in sequences)
        self.positions = list(range(length) if positions is None else positions)
        self._sequences = [_describe_positions(sequence, length) for sequence in sequences]
        self._edited_names = set(edited_names)
        self._expanded_hooks: tuple[str, ...] = ()

    @property
    def roles(self) -> list[Any]:
        """The role of each cached position."""
        return self._get_column("roles")

    @property
    def token_ids(self) -> list[Any]:
        """The token at each cached position."""
        return self._get_column("token_ids")

    @property
    def boxes(self) -> list[Any]:
        """Each position's box in its image, or None."""
        return self._get_column("boxes")

    def at(self, roles: str | Iterable[str]) -> Self:
        """Select the decoder's activations by role. Attention matrices keep all of their keys.

        Args:
            roles: One role or several.

        Returns:
            A cache of the positions that have `roles`.

        Raises:
            ValueError: No position has `roles`, or the positions differ between the sequences of a
                batch.
        """
        selected_roles = normalize_roles(roles)
        selections = {
            tuple(
                i
                for i, position in enumerate(self.positions)
                if info.roles[position] in selected_roles
            )
            for info in self._sequences
        }
        if len(selections) > 1:
            raise ValueError(
                f"The {' and '.join(selected_roles)} positions differ between the sequences of "
                "this batch. Build a mask from cache.roles, or run the sequences separately."
            )
        if not (indices := selections.pop()):
            raise ValueError(f"This cache has no {' or '.join(selected_roles)} position.")
        selected = self.__copy__()
        selected.positions = [self.positions[index] for index in indices]
        selected.cache_dict = {
            name: x.index_select(
                self.has_batch_dim + is_attention_matrix(name),
                torch.tensor(indices, device=x.device),
            )
            for name, x in self.items()
            if is_decoder_site(name)
        }
        return selected

    def get_full_resid_decomposition(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        expand_neurons: bool = True,
        apply_ln: bool = False,
        pos_slice: Slice | SliceInput = None,
        return_labels: bool = False,
        project_output_onto: Tensor | None = None,
    ) -> Any:
        """Decompose the residual stream into heads, neurons and other terms, as TransformerLens
        does.

        An edit of `attn_out` or `mlp_out` is included in its block's edit term.

        Args:
            layer: The layer whose input is decomposed. None means the final residual stream.
            mlp_input: Decompose the input of that layer's MLP instead.
            expand_neurons: Return one term per neuron instead of one per MLP. A mixture of
                experts always has one per MLP.
            apply_ln: Scale the terms by the norm that follows them.
            pos_slice: The positions to decompose.
            return_labels: Also return the label of each term.
            project_output_onto: Directions, `[d_model]` or `[d_model, n]`, to project the terms on.

        Returns:
            The stacked terms, and their labels if `return_labels` is set.
        """
        expand_neurons = expand_neurons and not self.model.backbone.has_experts
        expanded = self._rescale_terms(layer).__copy__()
        expanded._expanded_hooks = ("attn_out", "mlp_out") if expand_neurons else ("attn_out",)
        return ActivationCache.get_full_resid_decomposition(
            expanded,
            layer,
            mlp_input,
            expand_neurons,
            apply_ln,
            pos_slice,
            return_labels,
            project_output_onto,
        )

    def __getitem__(self, key: Any) -> Tensor:
        """As in TransformerLens. A `hook_result` that is not cached is computed from `hook_z`."""
        try:
            return super().__getitem__(key)
        except KeyError as error:
            match = re.fullmatch(r"blocks\.(\d+)\.attn\.hook_result", str(error.args[0]))
            if not match or match[0] in self._edited_names:
                raise
        heads, block = self["z", int(match[1])], self.model.blocks[int(match[1])]
        weight = block.attn.W_O.detach().to(heads)
        return torch.einsum("...hd,hdm->...hm", heads * block.residual_contribution_scale, weight)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "model": None}

    def __copy__(self) -> Self:
        duplicate: Any = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate: Any = self.__copy__()
        vars(duplicate).update(deepcopy(self.__getstate__(), memo), model=self.model)
        return duplicate

    def _get_column(self, name: str) -> list[Any]:
        rows = [[getattr(info, name)[x] for x in self.positions] for info in self._sequences]
        return rows[0] if len(rows) == 1 else rows

    def _check_neurons_expandable(self, layer: int, alternative: str = "") -> None:
        if not hasattr(self.model.blocks[layer].mlp, "hook_post"):
            raise ValueError(
                f"The MLP of block {layer} is a mixture of experts, so it has no single set of "
                "neurons. Use decompose_resid, which has one term per MLP."
            )

    def _between_block_feature_terms(self, layer: int) -> list[tuple[str, Tensor]]:
        """Return the DeepStack and edit terms of block `layer - 1`, for every decomposition."""
        block, terms = layer - 1, []
        if block in self.model.backbone.behavior.deepstack_layers:
            terms.append((f"{block}_deepstack", self[get_site_name("deepstack", block)]))
        hooks = ("resid_pre", "resid_mid", "resid_post", *self._expanded_hooks)
        edited_hooks = [hook for hook in hooks if get_site_name(hook, block) in self._edited_names]
        if not edited_hooks:
            return terms
        unedited_resid = self["resid_pre", block]
        if "resid_pre" in edited_hooks:
            unedited_resid = self["resid_post", block - 1] if block else self["hook_embed"]
        unedited_resid = sum((term for _, term in terms), unedited_resid)
        for hook, input_hook, module_name, norm_name in (
            ("attn_out", "z", "attn", "ln1_post"),
            ("mlp_out", "post", "mlp", "ln2_post"),
        ):
            output = self[hook, block]
            if hook in edited_hooks:  # The heads or neurons sum to the output before its edit.
                projection = getattr(self.model.blocks[block], module_name).module
                inputs = self[input_hook, block].flatten(output.ndim - 1)
                post_norm = getattr(self.model.blocks[block], norm_name, torch.nn.Identity())
                output = post_norm(projection(inputs.to(self.model.cfg.device))).to(output).detach()
                output = output * self.model.blocks[block].residual_contribution_scale
                output = output * self._term_scales[block] if self._term_scales else output
            unedited_resid = unedited_resid + output
        return [*terms, (f"{block}_edit", self["resid_post", block] - unedited_resid)]


def _describe_positions(sequence: Prompt | Generation, length: int) -> _PositionInfo:
    token_ids = (*getattr(sequence, "prompt_ids", ()), *sequence.token_ids)
    padding = [None] * (length - len(token_ids))
    boxes = sequence.boxes + [None] * (len(token_ids) - len(sequence.boxes))
    return _PositionInfo([*padding, *sequence.roles], [*padding, *token_ids], [*padding, *boxes])
