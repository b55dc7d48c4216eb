"""The computations behind the explorer's panels. Each is a function of its arguments alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import pandas as pd

from interp.attribution.components import attribute_components
from interp.attribution.tokens import attribute
from interp.backbones.prompts import Box
from interp.core.sae_encoding import get_sae_input_key
from interp.data.examples import Example
from interp.data.images import load_images
from interp.detectors.detect import detect_hallucinations
from interp.engine.requests import Generation
from interp.experiments.compare import compare
from interp.experiments.report import report
from interp.experiments.result import Result
from interp.explorer.state import Edit
from interp.hooked_vlm.model import HookedVLM
from interp.latents.examples import Examples
from interp.latents.index import LatentIndex
from interp.latents.indexing import index_latents
from interp.latents.words import find_mention_tokens
from interp.metrics.base import Metrics
from interp.metrics.mention_rate import MentionRate
from interp.views.attribution import METHOD_DESCRIPTIONS
from interp.views.heatmap import NO_QUERY, Shading, build_shading
from interp.views.page import View, encode_image_url
from interp.views.sequence import SequenceLayout, is_color_name
from interp.views.tokens import build_latent_series, record_activations

COMPONENT_COUNT = 6
"""The number of heads, and of latents, that are listed and verified for a word."""
INDEXED_EXAMPLE_COUNT = 32
SEARCH_RESULT_COUNT = 6
_THUMBNAIL_SIZE = 200
_LISTED_TOKEN_COUNT = 3


class ShadedLayout(NamedTuple):
    layout: SequenceLayout
    shading: Shading
    description: str


class ComponentRows(NamedTuple):
    """A word's probability, and the rows of its `ComponentEffects.table` that most support it."""

    probability: float
    rows: list[dict[str, Any]]

    @property
    def latents(self) -> list[int]:
        return [row["index"] for row in self.rows if row["component"] == "latent"]


class SearchResult(NamedTuple):
    """Latents ranked by `description`, each with the keys `latent`, `value` and `promoted`."""

    description: str
    rows: list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Analysis:
    """The explorer's arguments, with one method per computation."""

    model: HookedVLM
    examples: Sequence[Example]
    sae: Any
    metrics: Metrics | None
    max_new_tokens: int

    @cached_property
    def empty_index(self) -> LatentIndex:
        """An index with no examples, for the queries that need only the weights."""
        return LatentIndex(self.model, self.sae, Examples.empty(self.sae.cfg.d_sae, 1), [])

    def encode_thumbnails(self, example_index: int) -> list[str]:
        images = load_images(self.examples[example_index].image)
        return [encode_image_url(image, _THUMBNAIL_SIZE) for image in images]

    def generate_captions(self, example_indices: Sequence[int]) -> dict[int, Generation]:
        examples = [self.examples[index] for index in example_indices]
        outputs = self.model.generate(examples, max_new_tokens=self.max_new_tokens, progress=False)
        return dict(zip(example_indices, outputs, strict=True))

    def mark_suspected_words(
        self, generation: Generation, layout: SequenceLayout
    ) -> SequenceLayout:
        """Annotate the object words for which the model, asked about the object, answers no."""
        scores = detect_hallucinations(self.model, generation, detectors="yes_no", progress=False)
        categories = set(scores["category"][scores["yes_no"] > 0])
        token_texts = self.model.vocabulary.decode_incrementally(generation.token_ids)
        positions = {
            layout.prompt_length + index
            for mention, indices in find_mention_tokens(token_texts)
            if mention.category in categories and not is_color_name(mention, token_texts)
            for index in indices
        }
        tokens = [
            token._replace(annotation="suspected") if token.position in positions else token
            for token in layout.tokens
        ]
        return replace(layout, tokens=tokens)

    def attribute_positions(
        self, generation: Generation, layout: SequenceLayout, token_index: int
    ) -> ShadedLayout:
        [scores] = attribute(self.model, generation, tokens=token_index).scores["gradient"]
        shading = build_shading(layout, scores[: layout.prompt_length + token_index])
        return ShadedLayout(layout, shading, METHOD_DESCRIPTIONS["gradient"])

    def rank_components(
        self, generation: Generation, token_index: int, components: Any
    ) -> ComponentRows:
        effects = attribute_components(
            self.model,
            generation,
            token_index,
            components=components,
            sort_by="support",
            verify_top=COMPONENT_COUNT,
        )
        table = effects.table.head(COMPONENT_COUNT).query("estimated_effect < 0")
        rows = table.sort_values("exact_effect").to_dict("records")
        for row in rows:
            if row["component"] == "latent":
                row["top_tokens"] = _list_top_tokens(effects.get_position_effects(row))
        return ComponentRows(math.exp(effects.metric), rows)

    def record_sae_inputs(self, generation: Generation) -> Generation:
        return record_activations(self.model, generation, get_sae_input_key(self.sae))

    def shade_latent(
        self, capture: Generation, layout: SequenceLayout, latent: int
    ) -> ShadedLayout:
        key = get_sae_input_key(self.sae)
        layout, [series] = build_latent_series(layout, capture, key, self.sae, [latent], "hold")
        return ShadedLayout(layout, series.shadings[NO_QUERY], series.description)

    def build_index(self) -> LatentIndex:
        examples = self.examples[:INDEXED_EXAMPLE_COUNT]
        return index_latents(
            self.model, self.sae, examples, max_new_tokens=self.max_new_tokens, progress=False
        )

    def search_region(self, generation: Generation, box: Box) -> list[SearchResult]:
        table = self.empty_index.search_region(generation.image, box, SEARCH_RESULT_COUNT)  # type: ignore[arg-type]
        description = "Mean activation inside the box, minus that outside"
        return [self._build_search_result(description, table, "contrast")]

    def search_labels(self, index: LatentIndex, query: str) -> list[SearchResult]:
        table = index.search_labels(query, SEARCH_RESULT_COUNT)
        return [self._build_search_result("Cosine similarity of the label", table, "similarity")]

    def search_tokens(self, index: LatentIndex, query: str) -> list[SearchResult]:
        table = index.search(query, SEARCH_RESULT_COUNT)
        results = [self._build_search_result("Top examples at this word", table, "examples")]
        if index.has_logit_effects:
            token_id = get_first_token_id(self.model, query)
            [token] = self.model.vocabulary.decode_tokens([token_id])
            table = index.promoting(token_id, SEARCH_RESULT_COUNT)
            description = f"Direct effect on the logit of “{token.strip()}”"
            results.append(self._build_search_result(description, table, "logit"))
        return results

    def compute_probabilities(
        self, generation: Generation, token_index: int, edit: Edit
    ) -> list[float]:
        """Return the probability of the token at `token_index`, without and with `edit`."""
        outputs = self.model.score_continuations(
            [generation.image] * 2,
            generation.prompt,
            [[], edit.build_interventions(self.sae)],
            continuation=[*generation.continuation, *generation.token_ids[: token_index + 1]],
            progress=False,
        )
        return [math.exp(cast(list[float], output.logprobs)[-1]) for output in outputs]

    def continue_text(self, generation: Generation, token_index: int, edit: Edit) -> Generation:
        """Generate under `edit` from `token_index`, up to the baseline's token limit."""
        [output] = self.model.generate(
            [generation.image],
            generation.prompt,
            edit.build_interventions(self.sae),
            continuation=[*generation.continuation, *generation.token_ids[:token_index]],
            max_new_tokens=self.max_new_tokens - token_index,
            progress=False,
        )
        return output

    def run_sweep(
        self, edit: Edit, example_count: int, category: str | None
    ) -> tuple[Result, View]:
        result = compare(
            self.model,
            self.examples[:example_count],  # type: ignore[arg-type]
            {str(edit): edit.build_interventions(self.sae)},
            metrics=self.metrics if category is None else MentionRate(category),
            controls=True,
            max_new_tokens=self.max_new_tokens,
            progress=False,
        )
        return result, report(result)

    def _build_search_result(
        self, description: str, table: pd.DataFrame, column: str
    ) -> SearchResult:
        rows = [
            {"latent": latent, "value": value, "promoted": self._list_promoted_tokens(latent)}
            for latent, value in zip(table["latent"].tolist(), table[column].tolist(), strict=True)
        ]
        return SearchResult(description, rows)

    def _list_promoted_tokens(self, latent: int) -> list[str]:
        if not self.empty_index.has_logit_effects:
            return []
        return self.empty_index.promoted(latent, _LISTED_TOKEN_COUNT)["token"].tolist()


def _list_top_tokens(positions: pd.DataFrame) -> list[str]:
    """List the distinct tokens with the highest activation. All patches count as one token."""
    positions = positions.query("role != 'system' and activation > 0")
    texts = positions["text"].mask(positions["role"] == "image", "[image]")
    order = positions["activation"].sort_values(ascending=False, kind="stable").index
    return texts[order].drop_duplicates().head(_LISTED_TOKEN_COUNT).tolist()


def get_first_token_id(model: HookedVLM, word: str) -> int:
    """Return the id of the first token of `word` inside a sentence."""
    prefix_ids, token_ids = (
        model.tokenizer.encode(text, add_special_tokens=False) for text in ("a", f"a {word}")
    )
    return token_ids[len(prefix_ids)]
