"""Weight an SAE's reconstruction error by direction, through a linear map of its inputs.

With `C = directions.T @ directions`, scaled to a largest eigenvalue of 1, the loss of an error `e`
is `e @ (I + weight * C) @ e`. That is the squared error after multiplying by the square root of the
matrix, so any sae_lens trainer minimizes it on transformed inputs.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float
from sae_lens import SAE, TrainingSAE
from torch import Tensor

from interp.utils.validation import validate_finite_float


class InputTransform(NamedTuple):
    """The matrix by which training inputs are multiplied, and its inverse."""

    matrix: Float[Tensor, "d_model d_model"]
    inverse: Float[Tensor, "d_model d_model"]

    def fold_into_weights(self, sae: SAE | TrainingSAE) -> None:
        """Convert an SAE of transformed inputs, in place, to one of the original inputs."""
        try:
            sae.fold_activation_whitening(torch.zeros(len(self.matrix)), self.matrix, self.inverse)
        except NotImplementedError as error:
            raise ValueError(
                f"loss_directions is not supported with this config: {error}. Omit one of them."
            ) from None


def build_input_transform(
    directions: Float[Tensor, "direction d_model"], weight: float, d_model: int
) -> InputTransform:
    """Return the transform for `fit_sae`'s `loss_directions` and `loss_direction_weight`."""
    if (weight := validate_finite_float("loss_direction_weight", weight)) < 0:
        raise ValueError(f"loss_direction_weight must be 0 or more, got {weight}.")
    rows = torch.atleast_2d(torch.as_tensor(directions)).detach().cpu().double()
    if rows.shape[1:] != (d_model,):
        raise ValueError(f"loss_directions must be [direction, {d_model}], got {list(rows.shape)}.")
    if not (rows.isfinite().all() and rows.any()):
        raise ValueError("loss_directions must be finite, and have at least one nonzero row.")
    eigenvalues, eigenvectors = torch.linalg.eigh(rows.T @ rows)
    scales = (1 + weight * eigenvalues.clamp_min(0) / eigenvalues[-1]).sqrt()
    return InputTransform(
        (eigenvectors * scales @ eigenvectors.T).float(),
        (eigenvectors / scales @ eigenvectors.T).float(),
    )
