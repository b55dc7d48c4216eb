"""Hook point modules with TransformerLens's names, and the weights that it reads."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from interp.backbones.decoders import BlockPaths, Projection
from interp.backbones.norms import get_norm_formula, get_norm_gain
from interp.backbones.vision_modules import find_vision_modules
from interp.backbones.weights import get_parameter
from interp.core.tokens import Role, normalize_roles
from interp.forward.observer import HookView, SiteObserver


class VLMHookPoint(HookPoint):
    """The `hook` argument of a hook function. It describes the rows of the activation."""

    view: HookView | None = None
    observer: SiteObserver | None = None

    @property
    def request_indices(self) -> list[int]:
        """For each row, the index of its image in the list that the call was given."""
        return [span.request_index for span in self.get_view().spans]

    @property
    def roles(self) -> list[tuple[Role, ...]]:
        """For each row, the role of each position."""
        return [span.roles for span in self.get_view().spans]

    @property
    def token_ids(self) -> Int[Tensor, "batch pos"]:
        """For each row, the token id at each position."""
        view = self.get_view()
        return torch.tensor([span.token_ids for span in view.spans], device=view.device)

    @property
    def positions(self) -> Int[Tensor, "batch pos"]:
        """For each row, each position's index from the start of its sequence."""
        view = self.get_view()
        return torch.tensor(
            [range(span.start, span.stop) for span in view.spans], device=view.device
        )

    def at(self, roles: str | Iterable[str]) -> Bool[Tensor, "batch pos"]:
        """Build a mask of positions, as in `activation[hook.at("image")] = 0`.

        Args:
            roles: One role or several.

        Returns:
            True at the positions that have `roles`.

        Raises:
            ValueError: The hook point is outside the decoder.
        """
        rows = self.roles
        return self._build_mask(rows, roles, len(rows[0]))

    def keys_at(self, roles: str | Iterable[str]) -> Bool[Tensor, "batch key"]:
        """Build a mask for the key axis of attention scores and patterns.

        Args:
            roles: One role or several.

        Returns:
            True at the key positions that have `roles`.

        Raises:
            ValueError: The hook point is outside the decoder.
        """
        view = self.get_view()
        rows = [span._replace(start=0).roles for span in view.spans]
        return self._build_mask(rows, roles, view.key_count)

    def get_view(self) -> HookView:
        if self.view is None:
            raise ValueError(
                f"{self.name} has no token positions. Roles exist in the decoder only."
            )
        return self.view

    def _build_mask(
        self, rows: Sequence[Sequence[Role]], roles: str | Iterable[str], width: int
    ) -> Bool[Tensor, "batch width"]:
        selected = set(normalize_roles(roles))
        flags = [[role in selected for role in row] + [False] * (width - len(row)) for row in rows]
        return torch.tensor(flags, device=self.get_view().device)


class HookPointGroup(nn.Module):
    """A group of hook points. `module` is their transformers module, and is not a submodule."""

    module: Any

    def __init__(self, module: nn.Module, *names: str) -> None:
        super().__init__()
        vars(self)["module"] = module
        for name in names:
            self.add_module(f"hook_{name}", VLMHookPoint())


class Norm(HookPointGroup):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__(norm, "scale", "normalized")
        self.uses_rms_norm = not get_norm_formula(norm).is_centered

    @property
    def weight(self) -> Float[Tensor, "d_model"]:
        """The gain. In Gemma that is 1 plus the weight of transformers' module."""
        return get_norm_gain(self.module)

    @property
    def bias(self) -> Float[Tensor, "d_model"] | None:
        """The bias, if there is one."""
        return get_parameter(self.module, "bias")

    def forward(self, resid: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        return self.module(resid)


class Attention(HookPointGroup):
    """The attention points of a decoder block. Its weights are views of transformers' own."""

    _block: Any

    def __init__(self, block: Any, paths: BlockPaths) -> None:
        output = block.get_submodule(paths.attn_out)
        super().__init__(output, *paths.qkv, "attn_scores", "pattern", "z", "result")
        _, self._d_key, self.d_head = paths.head_sizes
        self._result_contribution_scale = paths.residual_multiplier  # `ActivationCache` reads it.
        vars(self)["_block"], self._projections = block, paths.qkv

    @property
    def W_Q(self) -> Float[Tensor, "head d_model d_head"]:
        """The query weights."""
        return self._get_input_weight("q")

    @property
    def W_K(self) -> Float[Tensor, "kv_head d_model d_head"]:
        """The key weights."""
        return self._get_input_weight("k")

    @property
    def W_V(self) -> Float[Tensor, "kv_head d_model d_head"]:
        """The value weights."""
        return self._get_input_weight("v")

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        """The output weights."""
        return get_parameter(self.module, "weight").T.unflatten(0, (-1, self.d_head))

    def _get_input_weight(self, hook: str) -> Float[Tensor, "head d_model d_head"]:
        projection = self._projections.get(hook)
        if projection is None or projection.has_latent_input:
            raise ValueError(
                f"This block has no W_{hook.upper()}: its latent attention computes {hook} through "
                "a low-rank projection and a norm. Read their weights from model.hf_model."
            )
        d_head = self.d_head if hook == "v" else self._d_key
        weight = _get_projection_weight(self._block, projection)
        return weight.unflatten(2, (-1, d_head)).flatten(1, 2).transpose(0, 1)


class MLP(HookPointGroup):
    """The MLP points of a decoder block. Its weights are views of transformers' own."""

    _block: Any

    def __init__(self, block: Any, paths: BlockPaths) -> None:
        names = "in", *("pre", "pre_linear")[: len(paths.mlp_in)], *["post"] * bool(paths.mlp_out)
        super().__init__(block.get_submodule(paths.mlp_out or paths.mlp), *names)
        vars(self)["_block"], self._projections = block, paths.mlp_in

    @property
    def W_in(self) -> Float[Tensor, "d_model d_mlp"]:
        """The input weights. In a gated MLP they give `hook_pre_linear`, and else `hook_pre`."""
        if not self._projections:
            raise ValueError(
                "This MLP has no W_in: it has experts, or an unknown input projection."
            )
        return _get_projection_weight(self._block, self._projections[-1])[:, 0]

    @property
    def W_gate(self) -> Float[Tensor, "d_model d_mlp"] | None:
        """The weights that give `hook_pre` in a gated MLP. None in any other."""
        if len(self._projections) != 2:
            return None
        return _get_projection_weight(self._block, self._projections[0])[:, 0]

    @property
    def W_out(self) -> Float[Tensor, "d_mlp d_model"]:
        """The output weights."""
        if not hasattr(self, "hook_post"):
            raise ValueError("This MLP is a mixture of experts, so it has no single W_out.")
        return get_parameter(self.module, "weight").T

    @property
    def b_out(self) -> Float[Tensor, "d_model"] | None:
        """The output bias, if there is one."""
        return get_parameter(self.module, "bias")


class Block(HookPointGroup):
    """One decoder block's points, in the order in which they are called."""

    def __init__(self, block: Any, paths: BlockPaths, has_deepstack: bool) -> None:
        super().__init__(block, "resid_pre")
        self.residual_contribution_scale = paths.residual_multiplier

        def add_norm(name: str) -> None:
            if name in paths.norms:
                self.add_module(name, Norm(block.get_submodule(paths.norms[name])))

        add_norm("ln1")
        self.attn = Attention(block, paths)
        add_norm("ln1_post")
        self.hook_attn_out = VLMHookPoint()
        self.mlp_input_includes_attn = bool(paths.resid_mid)
        if paths.resid_mid:
            self.hook_resid_mid = VLMHookPoint()
        add_norm("ln2")
        self.mlp = MLP(block, paths)
        add_norm("ln2_post")
        self.hook_mlp_out = VLMHookPoint()
        if has_deepstack:
            self.hook_deepstack = VLMHookPoint()
        self.hook_resid_post = VLMHookPoint()


class VisionBlock(HookPointGroup):
    """One vision block's points. A block with unknown submodules has only `hook_resid_post`."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__(block)
        if modules := find_vision_modules(block):
            names = "q", "k", "v", "attn_scores", "pattern", "z"
            self.attn = HookPointGroup(modules.attention_output, *names)
            self.hook_attn_out = VLMHookPoint()
            self.mlp = HookPointGroup(modules.mlp_output, "pre", "post")
            self.hook_mlp_out = VLMHookPoint()
        self.hook_resid_post = VLMHookPoint()


def _get_projection_weight(
    block: nn.Module, projection: Projection
) -> Float[Tensor, "d_model group channel"]:
    weight = get_parameter(block.get_submodule(projection.path), "weight")
    return projection.select_channels(weight.T)
