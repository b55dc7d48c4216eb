"""Locate the object mentions of generations, and replay the generations that have any."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from interp.attribution.components import find_mention_starts
from interp.core.hook_sites import get_site_name
from interp.detectors.methods import DETECTORS, MentionSpan, ReplayedMentions
from interp.detectors.replay import ReplayQuery, iter_replays
from interp.engine.requests import Generation
from interp.hooked_vlm.arguments import build_prefill_requests
from interp.hooked_vlm.model import HookedVLM
from interp.latents.words import find_mention_tokens


def find_mention_spans(
    model: HookedVLM, generation: Generation, question: str
) -> list[MentionSpan]:
    """Return the object mentions that start in `generation.token_ids`."""
    token_texts = model.vocabulary.decode_incrementally(
        [*generation.continuation, *generation.token_ids]
    )
    return [
        MentionSpan(
            mention.category,
            "".join(token_texts[start : tokens.stop]).strip(),
            range(start, tokens.stop),
            question.replace(
                "{}", f"{'an' if mention.category[0] in 'aeiou' else 'a'} {mention.category}"
            ),
        )
        for (mention, start), (_, tokens) in zip(
            find_mention_starts(token_texts), find_mention_tokens(token_texts), strict=True
        )
        if start >= len(generation.continuation)
    ]


def iter_replayed_mentions(
    model: HookedVLM,
    generations: Sequence[Generation],
    detectors: Sequence[str],
    layers: Iterable[int],
    question: str,
) -> Iterator[tuple[int, ReplayedMentions]]:
    """Yield the index and the replay of each generation that has a mention, grouped by image."""
    span_lists = {
        index: spans
        for index, generation in enumerate(generations)
        if (spans := find_mention_spans(model, generation, question))
    }
    if not span_lists:
        return
    indices, requests, queries = list(span_lists), [], []
    selected = [generations[index] for index in indices]
    for request, spans in zip(
        build_prefill_requests(model, selected, None, None, None), span_lists.values(), strict=True
    ):
        # No score depends on the tokens after the last mention.
        token_count = spans[-1].token_indices.stop - len(request.continuation)
        requests.append(replace(request, tokens=(request.tokens or ())[:token_count]))
        queries.append(
            ReplayQuery(
                [span.token_indices[0] for span in spans if "entropy" in detectors],
                list(dict.fromkeys(span.question for span in spans if "yes_no" in detectors)),
            )
        )
    names = [name for x in detectors for name in DETECTORS[x].get_site_names(model.backbone)]
    names += [get_site_name("resid_post", layer) for layer in layers]
    for replay in iter_replays(model, requests, queries, names):
        index = indices[replay.index]
        yield index, ReplayedMentions(model.backbone, replay, span_lists[index])
