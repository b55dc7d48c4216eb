"""Check stored results against the running code, which can be patched in ways that no key covers.

Each record has an `origin`: an id that it shares with the records that are known to come from
equivalent code. One request is regenerated per origin and combination of intervention classes.
If it differs, no record of that origin is used.
"""

import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from interp.engine.requests import Generation, Request
from interp.hooked_vlm.model import HookedVLM
from interp.runs.execution import iter_generations
from interp.runs.options import RunOptions
from interp.utils.user_code import is_builtin_class

VERIFIED_TOKEN_COUNT = 8
_FLOAT32_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 5e-2


class VerificationResult(NamedTuple):
    """The requests whose records can be reused, and the origin for the records of this call."""

    valid_indices: list[int]
    origin: str


def verify_stored_results(
    model: HookedVLM,
    requests: Sequence[Request],
    options: RunOptions,
    origins: Mapping[int, str],
    load_generation: Callable[[int], Generation],
) -> VerificationResult:
    """Regenerate a sample of the stored requests, and warn if any differs from its record.

    Args:
        model: The model to run.
        requests: All the requests of the call.
        options: The options of the call.
        origins: The origin of each stored request, by its index in `requests`.
        load_generation: Returns the stored generation at an index.
    """
    # The last request of a sweep usually has the strongest edit, and the same image as the others.
    samples = {
        (origin, *map(type, requests[index].condition.interventions)): index
        for index, origin in origins.items()
    }
    sample_indices = list(samples.values())
    token_count = options.max_new_tokens
    # A prefix is comparable only if no token depends on later ones or on `max_new_tokens`.
    needs_length = any(requests[index].condition.needs_full_length for index in sample_indices)
    if is_builtin_class(type(options.decoding)) and not (
        options.decoding.removes_tokens or needs_length
    ):
        token_count = min(token_count, VERIFIED_TOKEN_COUNT)
    tolerance = _FLOAT32_TOLERANCE if model.cfg.dtype.itemsize > 2 else _HALF_PRECISION_TOLERANCE
    outputs = iter_generations(
        model,
        [requests[index] for index in sample_indices],
        replace(options, max_new_tokens=token_count, progress=False),
    )
    stale_origins = set()
    for sample_index, actual in outputs:
        index = sample_indices[sample_index]
        expected_count = token_count if requests[index].tokens is None else None
        if not _is_prefix(actual, load_generation(index), expected_count, tolerance):
            stale_origins.add(origins[index])
    valid_indices = [index for index, origin in origins.items() if origin not in stale_origins]
    if stale_origins:
        warnings.warn(
            f"{len(origins) - len(valid_indices)} stored texts will be recomputed, because a "
            "sample of them differs from what the model generates now, as after a runtime patch.",
            stacklevel=1,
        )
    origin = origins[valid_indices[0]] if valid_indices else uuid.uuid4().hex[:16]
    return VerificationResult(valid_indices, origin)


def _is_prefix(
    actual: Generation, stored: Generation, token_count: int | None, tolerance: float
) -> bool:
    tensor_pairs = [
        (torch.tensor(actual.first_logits), torch.tensor(stored.first_logits)),
        (_get_finite_logprobs(actual, None), _get_finite_logprobs(stored, token_count)),
        *(
            (states, stored.activations[layer][: len(states)])
            for layer, states in actual.activations.items()
        ),
    ]
    return (
        actual.prompt_ids == stored.prompt_ids
        and actual.token_ids == stored.token_ids[:token_count]
        and all(_are_vectors_close(*pair, tolerance=tolerance) for pair in tensor_pairs)
    )


def _get_finite_logprobs(generation: Generation, token_count: int | None) -> Tensor:
    """Subtracting 1 keeps a relative tolerance above the rounding error of values near 0."""
    return torch.tensor(generation.logprobs or [])[:token_count].nan_to_num(neginf=0) - 1


def _are_vectors_close(actual: Tensor, stored: Tensor, tolerance: float) -> bool:
    """Whether the error of each vector is at most `tolerance` times its norm."""
    if actual.shape != stored.shape:
        return False
    errors = (actual.cpu().float() - stored.float()).norm(dim=-1)
    return not (errors > tolerance * stored.float().norm(dim=-1)).any()
