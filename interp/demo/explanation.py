"""Select one object word, find the latents that support it, and ablate them beside controls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from interp.attribution.component_effects import ComponentEffects
from interp.attribution.components import attribute_components
from interp.data.coco import CocoSample
from interp.engine.requests import Generation
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.base import Intervention
from interp.interventions.latents import Ablate
from interp.metrics.objects import COLOR_CLASS, Mention, find_mentions

LATENT_COUNT = 5
"""The number of latents that are named, and ablated for the finding."""
SWEPT_LATENT_COUNTS = (1, 2, LATENT_COUNT, 10)
CONTROL_COUNT = 5
"""The number of random draws for each latent count."""


class Target(NamedTuple):
    """The mention to explain, and the caption that contains it."""

    caption: Generation
    mention: Mention
    objects: frozenset[str]
    """The image's labelled classes."""

    @property
    def is_hallucinated(self) -> bool:
        return self.mention.category not in self.objects

    @property
    def word(self) -> str:
        return self.caption.text[self.mention.start : self.mention.end]

    def is_mentioned_in(self, text: str) -> bool:
        return any(x.category == self.mention.category for x in find_mentions(text))


class Ablation(NamedTuple):
    """The outcome of ablating `latents` at every non-system position."""

    latents: list[int]
    probability: float
    """The probability of the target's first token."""
    output: Generation
    """The text from that token on."""
    has_mention: bool
    """Whether that text mentions the target's class."""


class SweepRow(NamedTuple):
    """The ablation of the top latents, and those of as many random ones."""

    top: Ablation
    controls: list[Ablation]

    @property
    def control_removal_count(self) -> int:
        return sum(not control.has_mention for control in self.controls)


@dataclass(frozen=True)
class Explanation:
    """The causal evidence about one mention.

    Attributes:
        target: The mention.
        effects: The estimated effect of each latent on the mention's first token.
        top_rows: The rows of `effects.table` for the latents that most support that token.
        sweep: A row for each of `SWEPT_LATENT_COUNTS`.
    """

    target: Target
    effects: ComponentEffects
    top_rows: pd.DataFrame
    sweep: dict[int, SweepRow]

    @property
    def probability(self) -> float:
        """The probability of the mention's first token with no ablation."""
        return math.exp(self.effects.metric)

    @property
    def main_row(self) -> SweepRow:
        return self.sweep[LATENT_COUNT]


def select_target(captions: Sequence[Generation]) -> Target | None:
    """Return the first hallucinated mention, or else the first faithful one, or else None."""
    targets = [
        Target(caption, mention, cast(CocoSample, caption.image).objects)
        for caption in captions
        for mention in find_mentions(caption.text)
        if mention.category != COLOR_CLASS
    ]
    return max(targets, key=lambda target: target.is_hallucinated, default=None)


def explain_target(model: HookedVLM, sae: Any, target: Target, max_new_tokens: int) -> Explanation:
    """Rank the latents of `sae` by their support for `target`, and sweep the number ablated.

    A control draws from all latents that are active at the position that predicts the word, the
    top ones included. Each text continues up to `max_new_tokens` in all, as the caption did.
    """
    effects = attribute_components(
        model, target.caption, mention=target.mention, components=sae, verify_top=0
    )
    rows = effects.table.query("component == 'latent'").sort_values("estimated_effect")
    is_active = [effects.get_position_effects(x)["activation"].iloc[-1] > 0 for x in rows.index]
    ranking, active = rows["index"].tolist(), rows["index"][is_active].to_numpy()
    rng = np.random.default_rng(0)
    selections = [
        latents
        for count in SWEPT_LATENT_COUNTS
        for latents in (
            ranking[:count],
            *(rng.permutation(active)[:count].tolist() for _ in range(CONTROL_COUNT)),
        )
    ]
    ablations = iter(_run_ablations(model, sae, target, effects, selections, max_new_tokens))
    sweep = {
        count: SweepRow(next(ablations), [next(ablations) for _ in range(CONTROL_COUNT)])
        for count in SWEPT_LATENT_COUNTS
    }
    return Explanation(target, effects, rows.head(LATENT_COUNT), sweep)


def describe_finding(explanation: Explanation | None) -> list[str]:
    """Return the outcome as sentences, for the page and the terminal."""
    if explanation is None:
        return ["No caption mentions a COCO object, so there is no word to explain."]
    target, row = explanation.target, explanation.main_row
    word, count = f'"{target.word}"', len(row.top.latents)
    sentences = [
        f"The model wrote {word}, which is not among the image's labelled objects."
        if target.is_hallucinated
        else f"No hallucination was found, so this run explains {word}, which is in the image.",
        f"Ablating the {count} latents that most support it changes its probability from "
        f"{explanation.probability:.0%} to {row.top.probability:.0%}, "
        + (
            "but the text still has it." if row.top.has_mention else "and removes it from the text."
        ),
        f"Ablating {count} random active latents removes it in {row.control_removal_count} of "
        f"{len(row.controls)} draws.",
    ]
    known_classes = {*target.objects, target.mention.category, COLOR_CLASS}
    if others := {x.category for x in find_mentions(row.top.output.text)} - known_classes:
        sentences.append(f"The new text names other absent objects: {', '.join(sorted(others))}.")
    return sentences


def _run_ablations(
    model: HookedVLM,
    sae: Any,
    target: Target,
    effects: ComponentEffects,
    selections: Sequence[list[int]],
    max_new_tokens: int,
) -> list[Ablation]:
    caption, token_index = target.caption, effects.token_index
    images = [caption.image] * len(selections)
    edits: list[list[Intervention]] = [[Ablate(sae, latents)] for latents in selections]
    scored = model.score_continuations(
        images, caption.prompt, edits, continuation=caption.token_ids[: token_index + 1]
    )
    outputs = model.generate(
        images,
        caption.prompt,
        edits,
        continuation=caption.token_ids[:token_index],
        max_new_tokens=max_new_tokens - token_index,
        batch_size=len(selections),
    )
    probabilities = [math.exp(cast(list[float], x.logprobs)[-1]) for x in scored]
    return [
        Ablation(latents, probability, output, target.is_mentioned_in(output.text))
        for latents, probability, output in zip(selections, probabilities, outputs, strict=True)
    ]
