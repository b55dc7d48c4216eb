"""Compute the log-probabilities of reference answers, and store them like generated texts."""

from collections.abc import Sequence
from dataclasses import replace

from interp.engine.requests import Generation, Request
from interp.hooked_vlm.continuations import Continuation, build_scoring_requests
from interp.runs.keys import CacheKeyBuilder
from interp.runs.options import RunOptions
from interp.runs.resume import generate_with_result_cache


def score_with_result_cache(
    key_builder: CacheKeyBuilder,
    requests: Sequence[Request],
    references: Sequence[Continuation],
    options: RunOptions,
) -> list[Generation]:
    """Score each request's reference answer in one prefill, which shares its images and prompt.

    Args:
        key_builder: Holds the model.
        requests: The inputs and conditions. A request's continuation precedes its reference.
        references: One answer per request, as text or token ids.
        options: The options of the run. Those that select or record tokens do not apply.

    Returns:
        For each request, a generation with the reference's `token_ids` and their `logprobs`.

    Raises:
        TypeError: A reference is neither text nor token ids.
        ValueError: A reference is empty, has an unknown token id, or exceeds the context length.
    """
    scoring_requests = build_scoring_requests(key_builder.model.backbone, requests, references)
    default_settings = RunOptions(logprobs=True).get_output_settings()
    return generate_with_result_cache(
        key_builder, scoring_requests, replace(options, **default_settings)
    )
