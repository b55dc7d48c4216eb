"""The weights that TransformerLens's API and its `ActivationCache` require."""

from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backbones.weights import get_parameter
from interp.hooked_vlm.stacked_weights import StackedWeights
from interp.hooked_vlm.tokenization import TokenizationMixin


class WeightAccessors(TokenizationMixin):
    """Exposes the transformers model's tensors, without norm folding or centering."""

    @property
    def W_E(self) -> Float[Tensor, "vocab d_model"]:
        """The token embeddings."""
        return get_parameter(self.backbone.decoder.get_input_embeddings(), "weight")

    @property
    def W_U(self) -> Float[Tensor, "d_model vocab"]:
        """The unembedding, with no norm folded in."""
        return get_parameter(self.backbone.hf_model.get_output_embeddings(), "weight").T

    @property
    def W_Q(self) -> Float[Tensor, "layer head d_model d_head"]:
        """The query weights of all layers."""
        return self._stack_weights("attn.W_Q")

    @property
    def W_K(self) -> Float[Tensor, "layer kv_head d_model d_head"]:
        """The key weights of all layers."""
        return self._stack_weights("attn.W_K")

    @property
    def W_V(self) -> Float[Tensor, "layer kv_head d_model d_head"]:
        """The value weights of all layers."""
        return self._stack_weights("attn.W_V")

    @property
    def W_O(self) -> Float[Tensor, "layer head d_head d_model"]:
        """The attention output weights of all layers."""
        return self._stack_weights("attn.W_O")

    @property
    def W_in(self) -> Float[Tensor, "layer d_model d_mlp"]:
        """The MLP input weights of all layers."""
        return self._stack_weights("mlp.W_in")

    @property
    def W_gate(self) -> Float[Tensor, "layer d_model d_mlp"] | None:
        """The MLP gate weights of all layers, or None if the MLP is not gated."""
        is_gated = self.blocks[0].mlp.W_gate is not None
        return self._stack_weights("mlp.W_gate") if is_gated else None

    @property
    def W_out(self) -> Float[Tensor, "layer d_mlp d_model"]:
        """The MLP output weights of all layers."""
        return self._stack_weights("mlp.W_out")

    @property
    def b_U(self) -> Float[Tensor, "vocab"]:
        """The final norm's bias in logit space. It is zero for every family except Fuyu."""
        bias = get_parameter(self.backbone.final_norm, "bias")
        if bias is None:
            return self.W_U.new_zeros(self.W_U.shape[1])
        return bias @ self.W_U * self.backbone.behavior.logit_scale

    def tokens_to_residual_directions(self, tokens: Any) -> Float[Tensor, "... d_model"]:
        """Compute the directions whose dot product with a normalized residual gives the logits.

        Args:
            tokens: One token as text or id, or a tensor of ids.

        Returns:
            Each token's column of `W_U`, multiplied by the final norm's gain and by any factor
            on the logits.
        """
        ids = self.to_single_token(tokens) if isinstance(tokens, str | int) else tokens
        return self.W_U.T[ids] * self.ln_final.weight * self.backbone.behavior.logit_scale

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, "d_model"]:
        """Sum the attention and MLP output biases that precede a layer.

        Args:
            layer: The biases of all earlier blocks are included.
            mlp_input: Also include the attention bias of `layer`.
            include_mlp_biases: Whether to include MLP biases.

        Returns:
            The sum, in float32.
        """
        sublayers = [(x, x.attn) for x in self.blocks[: layer + mlp_input]]
        sublayers += [(x, x.mlp) for x in self.blocks[:layer] if include_mlp_biases]
        total = torch.zeros(self.backbone.config.hidden_size, device=self.backbone.device)
        for block, sublayer in sublayers:
            if (bias := get_parameter(sublayer.module, "bias")) is not None:
                total = total + bias.to(total) * block.residual_contribution_scale
        return total

    def _stack_weights(self, path: str) -> Tensor:
        if path.startswith("attn.") and len({x.head_sizes for x in self.backbone.block_paths}) > 1:
            raise ValueError(
                "This model's blocks have different head sizes, so their weights cannot be "
                f"stacked. Use model.blocks[layer].{path}."
            )
        return StackedWeights(lambda layer: attrgetter(path)(self.blocks[layer]), len(self.blocks))

    def _get_block_variant_bias(self, block: Any) -> Float[Tensor, "d_model"] | None:
        """Return the attention's output bias, which `ActivationCache` maps through a post-norm."""
        return get_parameter(block.attn.module, "bias")
