"""Compute a product once for each distinct row of its input.

While the tokens of two conditions agree, their rows are equal in every layer below the first edit
that differs. Finding such rows by value needs no knowledge of the edits, and cannot be wrong. The
number of rows then depends on the data, which rules out a CUDA graph, so only the CPU does it.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.operators.base import Product, add_residual

MIN_ROW_COUNT = 8
"""With fewer rows, reading the weights sets a product's time."""


def share_duplicate_rows(product: Product) -> Product:
    """Return a `Product` with the same results, which passes only distinct rows to `product`."""

    def multiply(
        inputs: Float[Tensor, "token d_in"], residual: Float[Tensor, "token d_out"] | None = None
    ) -> Float[Tensor, "token d_out"]:
        if inputs.shape[0] < MIN_ROW_COUNT:
            return product(inputs, residual)
        bits = inputs.contiguous().view(torch.int16 if inputs.itemsize == 2 else torch.int32)
        checksums = bits.sum(1, dtype=torch.int32).tolist()
        if len(set(checksums)) == len(checksums):
            return product(inputs, residual)
        _, first_rows, inverse = np.unique(checksums, return_index=True, return_inverse=True)
        distinct = inputs.index_select(0, torch.from_numpy(first_rows))
        row_indices = torch.from_numpy(inverse)
        if not np.array_equal(distinct.view(bits.dtype).numpy()[inverse], bits.numpy()):
            return product(inputs, residual)  # Two different rows have one checksum.
        return add_residual(product(distinct).index_select(0, row_indices), residual)

    return multiply
