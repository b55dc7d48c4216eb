"""Find the vision tower, the projector, and the attention and MLP of a vision block."""

from typing import Any, NamedTuple

from torch import nn

_PROJECTOR_NAMES = {
    *("multi_modal_projector", "mm_projector", "projector", "vision_projection"),
    *("connector", "aligner", "merger"),
}


class VisionModules(NamedTuple):
    """The submodules of a vision block that have hook sites."""

    attention: Any
    qkv: tuple[Any, ...]
    """Three projections, or one whose output is laid out as [3, head, d_head]."""
    attention_output: Any
    mlp: Any
    mlp_input: Any
    """The projection whose output the activation function receives."""
    mlp_output: Any

    def get_site_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape per patch for the short name of each attention and MLP site."""
        head_count, output = self.attention.num_heads, self.attention_output
        head_shape = head_count, output.in_features // head_count
        shapes = {
            **dict.fromkeys(["q", "k", "v", "z"], head_shape),
            **dict.fromkeys(["attn_scores", "pattern"], head_shape[:1]),
            **dict.fromkeys(["attn_out", "mlp_out"], (output.out_features,)),
            **dict.fromkeys(["mlp.pre", "mlp.post"], (self.mlp_output.in_features,)),
        }
        return {f"vision.{hook}": shape for hook, shape in shapes.items()}


def find_vision_modules(block: nn.Module) -> VisionModules | None:
    """Return the block's submodules, or None if transformers uses other names for them."""
    attention = _get_child(block, "self_attn", "attn", "attention")
    mlp = _get_child(block, "mlp", "feed_forward")
    names = ["qkv"] if hasattr(attention, "qkv") else ["q_proj", "k_proj", "v_proj"]
    modules = VisionModules(
        attention,
        tuple(_get_child(attention, name) for name in names),
        _get_child(attention, "out_proj", "o_proj", "proj", "projection", "projection_layer"),
        mlp,
        _get_child(mlp, "fc1", "linear_fc1", "gate_proj"),
        _get_child(mlp, "fc2", "linear_fc2", "down_proj"),
    )
    is_complete = None not in (*modules, *modules.qkv) and hasattr(attention, "num_heads")
    return modules if is_complete else None


def _get_child(module: nn.Module | None, *names: str) -> Any:
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def find_vision_blocks_path(hf_model: nn.Module, decoder: nn.Module) -> str | None:
    """Return the path of the vision tower's largest list of blocks, if there is one."""
    sizes = {
        path: sum(weight.numel() for weight in module.parameters())
        for path, module in hf_model.named_modules(memo={decoder})
        if isinstance(module, nn.ModuleList)
        and path.endswith((".layers", ".layer", ".blocks"))
        and ("vision" in path or "visual" in path)
    }
    return max(sizes, key=sizes.__getitem__, default=None)


def find_projector_path(hf_model: nn.Module, decoder: nn.Module) -> str | None:
    """Return the path of the module that maps the tower's output to the decoder's width."""
    paths = [
        path
        for path, _ in hf_model.named_modules(memo={decoder})
        if path.rpartition(".")[2] in _PROJECTOR_NAMES
    ]
    return min(paths, key=lambda path: path.count("."), default=None)


def get_block_width(block: nn.Module) -> int:
    """Return the width of a vision block's residual stream, or 0 if it has no norm to tell it."""
    norms = (module for name, module in block.named_children() if "norm" in name)
    return next((len(weight) for norm in norms for weight in norm.parameters()), 0)
