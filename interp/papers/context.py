"""The inputs of one experiment. The SAE and the latents are loaded or mined lazily."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from interp.core.sae_encoding import validate_sae_layer
from interp.data.coco import Coco
from interp.experiments.judge import Judge
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.steer import SSL
from interp.latents.mentions import Mentions, collect_mentions
from interp.latents.scores import LatentScores, score_latents
from interp.papers.settings import MODELS, is_published_sae, ssl_preset
from interp.runs.options import DecodingRunKwargs
from interp.sae.load import load_sae
from interp.utils.storage import PathLike

MINING_IMAGE_COUNT = 4000
MINING_IMAGE_COUNT_WITH_LIMIT = 100
DEFAULT_GAMMA = 0.2
"""For a model that the paper did not tune. It is the smallest gamma that the paper uses."""


@dataclass(frozen=True)
class ExperimentContext:
    """The arguments of `reproduce`, and the data that an experiment derives from them."""

    model: HookedVLM
    paper_model: str | None
    coco: Coco | None
    limit: int | None
    options: DecodingRunKwargs
    custom_ssl: SSL | None
    sae_source: Any
    """An SAE, a directory, a hub id or None."""
    questions: PathLike | None
    judge: Judge | None
    validates_latents: bool
    """Whether the experiment mines latents itself, and does not steer."""

    @cached_property
    def sae(self) -> Any:
        source = self.sae_source
        return load_sae(source) if isinstance(source, str | os.PathLike) else source

    @cached_property
    def has_published_sae(self) -> bool:
        # A copy under another name is recognized once it is loaded.
        source = self.sae_source
        return source is not None and (is_published_sae(source) or is_published_sae(self.sae))

    @property
    def uses_preset(self) -> bool:
        """Whether SSL gets the published latents, layer and gamma, so that nothing is mined."""
        if self.paper_model is None or MODELS[self.paper_model].layer is None:
            return False
        return not self.validates_latents and (self.sae_source is None or self.has_published_sae)

    def matches_published_latents(self) -> bool:
        """Whether the paper's figures that depend on its SAE describe this run."""
        if self.validates_latents:
            return self.has_published_sae
        if self.custom_ssl is None or not self.uses_preset:
            return self.uses_preset
        settings, custom_ssl = MODELS[str(self.paper_model)], self.custom_ssl
        if (custom_ssl.layer, custom_ssl.gamma) == (settings.layer, settings.gamma):
            with suppress(OSError):  # Without the published SAE, the directions cannot be compared.
                return custom_ssl == self._load_preset()
        return False

    def _load_preset(self) -> SSL:
        if self.sae_source is None:
            return ssl_preset(str(self.paper_model))
        sae = self.sae_source if is_published_sae(self.sae_source) else self.sae
        return ssl_preset(str(self.paper_model), sae)

    @cached_property
    def _image_splits(self) -> tuple[Coco, ...]:
        """The mining images and the evaluation images."""
        if self.coco is None:
            raise ValueError("This experiment needs COCO images, but data is None. Pass data=.")
        if self.sae_source is None or self.uses_preset:
            return Coco(()), self.coco
        return self.coco.split(
            min(
                MINING_IMAGE_COUNT_WITH_LIMIT if self.limit else MINING_IMAGE_COUNT,
                len(self.coco) // 2,
            )
        )

    @property
    def evaluation_images(self) -> Coco:
        """The images that may be scored. They are disjoint from the mining images."""
        return self._image_splits[1]

    def get_sample_size(self, published_size: int) -> int:
        return min(published_size, self.limit or published_size, len(self.evaluation_images))

    def sample_images(self, published_size: int, **sample_options: bool) -> Coco:
        return self.evaluation_images.sample(
            self.get_sample_size(published_size), seed=0, **sample_options
        )

    @cached_property
    def mining_result(self) -> tuple[Mentions, LatentScores]:
        if self.sae is None:
            raise ValueError("Mining latents needs an SAE, but sae is None. Pass sae=.")
        mentions = collect_mentions(
            self.model, self._image_splits[0], validate_sae_layer(self.sae), **self.options
        )
        return mentions, score_latents(self.sae, mentions)

    @cached_property
    def ssl(self) -> SSL:
        if self.custom_ssl:
            return self.custom_ssl
        if self.uses_preset:
            return self._load_preset()
        if self.sae is not None:
            mentions, scores = self.mining_result
            directions = self.sae.W_dec[[scores.hallucinated, scores.faithful]]
            return SSL(directions[0], directions[1], mentions.layer, DEFAULT_GAMMA)  # type: ignore[arg-type]
        raise ValueError(
            f"SSL has no published directions for {self.model.cfg.model_name or 'this model'}. "
            "Pass an SAE to mine as sae=, or an SSL intervention as ssl=."
        )
