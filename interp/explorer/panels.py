"""Derive the contents of the explorer's panels from its state.

A task's key holds every part of the state that its result depends on, and a panel holds only the
tasks of the current state.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from interp.data.coco import CocoSample
from interp.engine.requests import Generation
from interp.experiments.image_records import get_image_names
from interp.explorer.analysis import INDEXED_EXAMPLE_COUNT, Analysis, SearchResult, ShadedLayout
from interp.explorer.state import State, is_decoder_sae
from interp.latents.index import LatentIndex
from interp.latents.labelling.label import label_latents
from interp.latents.words import find_mention_tokens, find_word_starts
from interp.views.conditions import build_comparison
from interp.views.latents import build_latent_card
from interp.views.sequence import SequenceLayout, Token, annotate_tokens, build_generation_layout
from interp.views.tasks import Task, TaskRunner

PAGE_SIZE = 6


class Card(NamedTuple):
    """One example of the gallery. Until `generation` is set, `tokens` is the text so far."""

    example_index: int
    name: str
    image_urls: list[str]
    tokens: list[Token]
    generation: Generation | None

    @property
    def hallucinated_objects(self) -> list[str]:
        mentions = find_mention_tokens([token.text for token in self.tokens])
        categories = (
            mention.category
            for mention, indices in mentions
            if self.tokens[indices[0]].annotation == "hallucinated"
        )
        return list(dict.fromkeys(categories))


class Panels:
    """The results that are ready for one state. Building it starts the missing tasks.

    Attributes:
        tasks: The tasks of `state`, by the name that the templates use.
        task_keys: Their keys in the runner.
        index: The given index, or the one that was built.
        needs_index: Whether any state so far has needed the index.
    """

    def __init__(
        self,
        analysis: Analysis,
        runner: TaskRunner,
        state: State,
        index: LatentIndex | None,
        needs_index: bool,
    ) -> None:
        self.analysis, self.state, self._runner = analysis, state, runner
        self.tasks: dict[str, Task] = {}
        self.task_keys: set[Hashable] = set()
        self.page_start = state.example_index - state.example_index % PAGE_SIZE
        self.cards = self._build_cards()
        self.card = self.cards[state.example_index - self.page_start]
        self.generation = self.card.generation
        self.layout = self._build_layout()
        self.shaded = self._build_shading()
        if self.layout and self.shaded:  # A vision SAE has its own patches.
            self.layout = replace(self.layout, grids=self.shaded.layout.grids)
        self.comparison = self._build_comparison()
        self.latent_effects, self.head_effects = self._rank_components()
        self.needs_index = needs_index or state.latent is not None or isinstance(state.search, str)
        self.index = index or self._build_index()
        self.latent_card = self._build_latent_card()
        self.search_results = self._search_latents()
        self.result, self.report = self._run_sweep()

    @property
    def queries(self) -> dict[int, int]:
        """The position of the first token of its word, for each generated position."""
        start = self.layout.prompt_length if self.layout else 0
        texts = [token.text for token in self.card.tokens]
        return {start + i: start + first for i, first in enumerate(find_word_starts(texts))}

    @property
    def word_tokens(self) -> list[str]:
        """The text of each token of the selected word."""
        texts = [token.text for token in self.card.tokens]
        pairs = zip(texts, find_word_starts(texts), strict=True)
        return [text for text, start in pairs if start == self.state.token_index]

    @property
    def target_category(self) -> str | None:
        """The class that a new sweep would count: that of the selected word, if it is absent."""
        if self.layout is None or self.analysis.metrics is not None:
            return None
        tokens = [x for x in self.layout.tokens if x.position >= self.layout.prompt_length]
        for mention, indices in find_mention_tokens([token.text for token in tokens]):
            is_absent = tokens[indices[0]].annotation in ("hallucinated", "suspected")
            if is_absent and self.state.token_index in indices:
                return mention.category
        return None

    def _get_result(
        self,
        name: str,
        key: Hashable,
        description: str,
        function: Callable[[], Any],
        queue: str = "model",
    ) -> Any:
        """Return the task's result, or None until it is done."""
        self.task_keys.add(key := (name, key))
        task = self.tasks[name] = self._runner.ensure_task(key, description, function, queue)
        return task.result

    def _build_cards(self) -> list[Card]:
        analysis, vocabulary = self.analysis, self.analysis.model.vocabulary
        indices = range(len(analysis.examples))[self.page_start : self.page_start + PAGE_SIZE]
        image_urls = {
            index: self._get_result(
                f"image {index}",
                None,
                "Reading",
                partial(analysis.encode_thumbnails, index),
                "data",
            )
            for index in indices
        }
        generations: dict[int, Generation] = {}
        token_ids: dict[int, Any] = {}
        # The first caption does not wait for the prefill of the others.
        for name, batch in (("first caption", indices[:1]), ("captions", indices[1:])):
            valid = tuple(index for index in batch if image_urls[index] is not None)
            if valid and all(self.tasks[f"image {index}"].status != "running" for index in batch):
                generate = partial(analysis.generate_captions, valid)
                generations |= (
                    self._get_result(name, valid, "Captioning", generate, "captions") or {}
                )
                if self.tasks[name].status == "running":
                    token_ids |= {valid[i]: ids for i, ids in self.tasks[name].token_ids.items()}
        token_ids |= {index: output.token_ids for index, output in generations.items()}
        images = [analysis.examples[index].image for index in indices]
        return [
            Card(
                index,
                "" if image_urls[index] is None else get_image_names([image])[0],
                image_urls[index] or [],
                annotate_tokens(image, vocabulary.decode_incrementally(token_ids.get(index, ()))),
                generations.get(index),
            )
            for index, image in zip(indices, images, strict=True)
        ]

    def _build_layout(self) -> SequenceLayout | None:
        if (generation := self.generation) is None:
            return None
        build = partial(build_generation_layout, self.analysis.model, generation)
        layout = self._get_result("layout", generation, "Reading the image", build, "data")
        if layout is None or not layout.images or isinstance(generation.image, CocoSample):
            return layout
        mark = partial(self.analysis.mark_suspected_words, generation, layout)
        return self._get_result("detection", generation, "Checking the objects", mark) or layout

    def _build_shading(self) -> ShadedLayout | None:
        analysis, state, generation, layout = (
            self.analysis,
            self.state,
            self.generation,
            self.layout,
        )
        if generation is None or layout is None:
            return None
        if state.shading == "latent" and state.latent is not None:
            record = partial(analysis.record_sae_inputs, generation)
            if capture := self._get_result("capture", generation, "Reading activations", record):
                shade = partial(analysis.shade_latent, capture, layout, state.latent)
                return self._get_result(
                    "shading", (capture, state.latent), "Encoding", shade, "data"
                )
        elif state.token_index is not None:
            key = generation, state.token_index
            shade = partial(analysis.attribute_positions, generation, layout, state.token_index)
            return self._get_result("shading", key, "Attributing to patches and tokens", shade)
        return None

    def _rank_components(self) -> tuple[Any, Any]:
        sae, token_index = self.analysis.sae, self.state.token_index
        if self.generation is None or token_index is None:
            return None, None
        key = self.generation, token_index
        rank = partial(self.analysis.rank_components, *key)
        latents = None
        if is_decoder_sae(sae):
            latents = self._get_result("latents", key, "Ablating latents", partial(rank, sae))
        return latents, self._get_result("heads", key, "Ablating heads", partial(rank, "head"))

    def _build_comparison(self) -> dict[str, Any] | None:
        generation, edit, start = self.generation, self.state.edit, self.state.token_index or 0
        if generation is None or not edit:
            return None
        key = generation, start, edit
        generate = partial(self.analysis.continue_text, *key)
        output = self._get_result("edit", key, "Generating", generate, "edit")
        if output and self.state.token_index is not None:  # A failure is then displayed only once.
            score = partial(self.analysis.compute_probabilities, *key)
            self._get_result("probability", key, "Scoring", score, "edit")
        texts = {"Baseline": generation.token_ids}
        if (task := self.tasks["edit"]).status in ("running", "done"):
            token_ids = output.token_ids if output else task.token_ids.get(0, ())
            texts["Edited"] = [*generation.token_ids[:start], *token_ids]
        return build_comparison(self.analysis.model, generation.image, texts, start)

    def _build_index(self) -> LatentIndex | None:
        if not self.needs_index:
            return None
        count = min(len(self.analysis.examples), INDEXED_EXAMPLE_COUNT)
        description = f"Indexing the latents on {count} examples"
        return self._get_result("index", None, description, self.analysis.build_index, "index")

    def _build_latent_card(self) -> dict[str, Any] | None:
        latent, index, analysis = self.state.latent, self.index, self.analysis
        if latent is None:
            return None
        if index and self.state.latent_to_label == latent:
            label = partial(label_latents, analysis.model, index, latent, progress=False)
            self._get_result("label", latent, "Labelling", label, "index")
        return self._get_result(
            "card",
            (latent, index),
            "Reading the top examples",
            lambda: build_latent_card(index or analysis.empty_index, latent),
            "data",
        )

    def _search_latents(self) -> list[SearchResult]:
        search, index, analysis = self.state.search, self.index, self.analysis
        if isinstance(search, tuple) and self.generation is not None:
            find = partial(analysis.search_region, self.generation, search)
            return self._get_result("search", (self.generation, search), "Searching", find) or []
        if not isinstance(search, str):
            return []
        results = self._get_result(
            "search",
            (search, index),
            "Searching",
            lambda: analysis.search_tokens(index or analysis.empty_index, search),
            "data",
        )
        label_results = None
        if index and (labels := tuple(index.labels[["latent", "label"]].itertuples(index=False))):
            key, find = (search, labels), partial(analysis.search_labels, index, search)
            label_results = self._get_result(
                "label search", key, "Searching labels", find, "labels"
            )
        return [*(label_results or ()), *(results or ())]

    def _run_sweep(self) -> tuple[Any, Any]:
        edit, count = self.state.edit, self.state.sweep_count
        if count is None:
            return None, None
        key = edit, count, self.state.sweep_category
        run = partial(self.analysis.run_sweep, *key)
        description = f"Running the edit and its control on {count:,} examples"
        return self._get_result("sweep", key, description, run, "sweep") or (None, None)
