"""Query an index of an SAE's latents: firing rates, top examples, logit effects and search."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backbones.prompts import Box
from interp.core.sae_encoding import (
    get_sae_input_key,
    iter_active_latents,
)
from interp.core.tokens import Role
from interp.data.images import ImageLike
from interp.hooked_vlm.model import HookedVLM
from interp.latents.examples import HISTOGRAM_EDGES, IMAGE, TEXT, TOKENS_BEFORE, Examples
from interp.latents.index_files import write_index_file
from interp.latents.label_search import DEFAULT_EMBEDDER, load_embedder
from interp.latents.latent_label import LatentLabel, build_label_table
from interp.latents.logit_directions import (
    compute_direct_path_scale,
    get_centered_logit_directions,
    get_residual_projection,
    writes_residual_stream,
)
from interp.latents.store import (
    get_position_boxes,
    get_token_states,
)
from interp.utils.storage import PathLike
from interp.utils.validation import validate_integer


class LatentIndex:
    """The firing statistics and top examples of an SAE's latents.

    Create one with `index_latents` or `load_index`.

    Args:
        model: The model that was indexed.
        sae: The SAE that was indexed.
        examples: The accumulated statistics and examples.
        images: The image of each indexed generation.
        labels: The label of each latent that has one.
    """

    def __init__(
        self,
        model: HookedVLM,
        sae: Any,
        examples: Examples,
        images: Sequence[Any],
        labels: Mapping[int, LatentLabel] | None = None,
    ) -> None:
        self.model = model
        self.sae = sae
        self.images = list(images)
        self._examples = examples
        self._labels = dict(labels or {})

    def __repr__(self) -> str:
        token_count = int(self._examples.tokens.sum())
        return f"LatentIndex({self.sae.cfg.d_sae} latents over {token_count} positions)"

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per latent: its `peak` value, and its firing rate in percent for each role."""
        examples = self._examples
        rates = {
            f"{role}_rate": (
                100 * examples.fired[role.code].double() / examples.tokens[role.code]
            ).numpy()
            for role in Role
            if examples.tokens[role.code]
        }
        return pd.DataFrame({**rates, "peak": examples.values.amax((0, 2)).numpy()}).rename_axis(
            "latent"
        )

    @property
    def has_logit_effects(self) -> bool:
        """Whether `promoted` and `promoting` apply. In the vision tower they do not."""
        return writes_residual_stream(self.sae)

    @property
    def labels(self) -> pd.DataFrame:
        """One row per labelled latent: `latent` and the fields of `LatentLabel`. It is a copy."""
        return build_label_table(dict(sorted(self._labels.items())))

    def get_label(self, latent: int) -> LatentLabel | None:
        """Return the label of a latent.

        Args:
            latent: The latent's index.

        Returns:
            The label with its source and scores, or None if the latent has no label.

        Raises:
            ValueError: `latent` is out of range.
        """
        return self._labels.get(self._validate_latent(latent))

    def set_label(self, latent: int, label: str | LatentLabel | None) -> None:
        """Set or remove the label of a latent. `save` writes it with the index.

        Args:
            latent: The latent's index.
            label: The text, which is marked as edited and has no scores; a `LatentLabel`; or None
                to remove the label.

        Raises:
            ValueError: `latent` is out of range, or `label` is blank or of another type.
        """
        latent = self._validate_latent(latent)
        if label is None:
            self._labels.pop(latent, None)
        elif isinstance(label, LatentLabel):
            self._labels[latent] = label
        elif isinstance(label, str) and label.strip():
            self._labels[latent] = LatentLabel(label.strip())
        else:
            raise ValueError(
                f"label must be a non-empty string, or None to remove it; got {label!r}."
            )

    def tokens(self, latent: int) -> pd.DataFrame:
        """Return the top-activating text tokens of a latent, with their context.

        Args:
            latent: The latent's index.

        Returns:
            The columns `value`, `image`, `position`, `before`, `token` and `after`, by descending
            value.

        Raises:
            ValueError: `latent` is out of range.
        """
        table, slots = self._get_top_examples(TEXT, latent)
        windows = [
            [
                "" if token_id < 0 else self.model.vocabulary.decode_tokens([token_id])[0]
                for token_id in window
            ]
            for window in self._examples.windows[latent, slots].tolist()
        ]
        return table.assign(
            before=["".join(window[:TOKENS_BEFORE]) for window in windows],
            token=[window[TOKENS_BEFORE] for window in windows],
            after=["".join(window[TOKENS_BEFORE + 1 :]) for window in windows],
        )

    def patches(self, latent: int) -> pd.DataFrame:
        """Return the top-activating image positions of a latent.

        Args:
            latent: The latent's index.

        Returns:
            The columns `value`, `image`, `position` and `box`, by descending value. `box` is None
            for a position that has no patch.

        Raises:
            ValueError: `latent` is out of range.
        """
        table, slots = self._get_top_examples(IMAGE, latent)
        boxes = self._examples.boxes[latent, slots]
        return table.assign(
            box=[None if box.isnan().any() else tuple(box.tolist()) for box in boxes]
        )

    def histogram(self, latent: int) -> pd.DataFrame:
        """Return the histogram of a latent's positive values, in bins of half an octave.

        Args:
            latent: The latent's index.

        Returns:
            The columns `low`, `high` and `count`, from the first to the last nonempty bin.

        Raises:
            ValueError: `latent` is out of range.
        """
        counts = self._examples.histogram[self._validate_latent(latent)]
        table = pd.DataFrame(
            {
                "low": HISTOGRAM_EDGES[:-1].numpy(),
                "high": HISTOGRAM_EDGES[1:].numpy(),
                "count": counts.numpy(),
            }
        )
        nonempty_bins = counts.nonzero()[:, 0].tolist() or [0, -1]
        return table[nonempty_bins[0] : nonempty_bins[-1] + 1].reset_index(drop=True)

    @torch.no_grad()
    def promoted(self, latent: int, n: int = 10) -> pd.DataFrame:
        """Return the tokens whose logits a latent's decoder direction increases most.

        Args:
            latent: The latent's index.
            n: The number of tokens.

        Returns:
            The columns `token`, `token_id` and `logit`: the direct effect, minus its mean over the
            vocabulary.

        Raises:
            ValueError: `latent` is out of range, `n` is less than 1, or `has_logit_effects` is
                False.
        """
        model = self.model
        direction = self.sae.W_dec[self._validate_latent(latent)]
        if (projection := get_residual_projection(model, self.sae)) is not None:
            direction = direction @ projection
        direction = model.backbone.center_vectors(direction.to(model.W_U.device))
        logits = (direction * model.ln_final.weight).to(model.cfg.dtype) @ model.W_U
        logits = logits.float() - logits.float().mean()
        logits = logits * compute_direct_path_scale(model, self.sae)
        logits = logits * model.backbone.behavior.logit_scale
        values, token_ids = logits.topk(min(validate_integer("n", n, low=1), len(logits)))
        return pd.DataFrame(
            {
                "token": model.vocabulary.decode_tokens(token_ids.tolist()),
                "token_id": token_ids.tolist(),
                "logit": values.tolist(),
            }
        )

    @torch.no_grad()
    def promoting(self, token: str | int, n: int = 10) -> pd.DataFrame:
        """Return the latents whose decoder directions increase a token's logit most.

        Args:
            token: The text or id of one token.
            n: The maximum number of latents.

        Returns:
            The columns `latent` and `logit`: the direct effect, minus its mean over the vocabulary.
            Only positive effects are listed.

        Raises:
            ValueError: `token` is not a single token, `n` is less than 1, or
                `has_logit_effects` is False.
        """
        direction = get_centered_logit_directions(self.model, token).to(self.sae.W_dec)
        if (projection := get_residual_projection(self.model, self.sae)) is not None:
            direction = projection @ direction
        logits = self.sae.W_dec @ direction * compute_direct_path_scale(self.model, self.sae)
        return _rank_latents(n, {"logit": logits}, logits.cpu() > 0)

    @torch.no_grad()
    def neighbours(self, latent: int, n: int = 10) -> pd.DataFrame:
        """Return the other latents with the highest decoder cosine similarity to a latent.

        Args:
            latent: The latent's index.
            n: The number of latents.

        Returns:
            The columns `latent` and `cosine`.

        Raises:
            ValueError: `latent` is out of range, or `n` is less than 1.
        """
        cosines = (
            self.sae.W_dec
            @ self.sae.W_dec[self._validate_latent(latent)]
            / (self._decoder_norms * self._decoder_norms[latent])
        )
        return _rank_latents(n, {"cosine": cosines}, torch.arange(len(cosines)) != latent)

    def search(self, word: str, n: int = 10) -> pd.DataFrame:
        """Return the latents with the most top examples at the last token of a word.

        Args:
            word: The text to match as given, in lower case and capitalized.
            n: The maximum number of latents.

        Returns:
            The columns `latent`, `examples` (the number of matches) and `peak` (their maximum
            value).

        Raises:
            ValueError: `word` is not a non-empty string, or `n` is less than 1.
        """
        tokenizer, examples = self.model.tokenizer, self._examples
        if not isinstance(word, str) or not word.strip():
            raise ValueError(f"word must be a non-empty string, got {word!r}.")
        matches = torch.zeros_like(examples.values[TEXT], dtype=torch.bool)
        for variant in {word.strip(), word.strip().lower(), word.strip().capitalize()}:
            # Tokenization differs within a sentence and at the start of a line.
            for prefix, separator in (("a", " "), ("a\n", "")):
                prefix_length = len(tokenizer.encode(prefix, add_special_tokens=False))
                token_ids = tokenizer.encode(prefix + separator + variant, add_special_tokens=False)
                token_ids = token_ids[prefix_length:][-TOKENS_BEFORE - 1 :]
                suffixes = examples.windows[
                    ..., TOKENS_BEFORE + 1 - len(token_ids) : TOKENS_BEFORE + 1
                ]
                matches |= (suffixes == torch.tensor(token_ids)).all(-1)
        columns = {"examples": matches.sum(-1), "peak": (examples.values[TEXT] * matches).amax(-1)}
        return _rank_latents(n, columns, matches.any(-1))

    def search_labels(
        self, query: str, n: int = 10, *, embedder: PathLike = DEFAULT_EMBEDDER
    ) -> pd.DataFrame:
        """Return the labelled latents whose labels are closest in meaning to a query.

        Args:
            query: Any text.
            n: The maximum number of latents.
            embedder: The hub id or the directory of a sentence encoder that is trained for mean
                pooling. The default is a download of 90 MB.

        Returns:
            The columns of `labels` and `similarity`, a cosine, by descending similarity.

        Raises:
            ValueError: `query` is not a non-empty string, or `n` is less than 1.
            OSError: `embedder` cannot be loaded.
        """
        if not isinstance(query, str) or not query.strip():
            raise ValueError(f"query must be a non-empty string, got {query!r}.")
        table, n = self.labels, validate_integer("n", n, low=1)
        if table.empty:
            return table.assign(similarity=0.0)
        vectors = load_embedder(str(Path(embedder).expanduser())).embed_texts(
            [query, *table["label"]]
        )
        table.insert(2, "similarity", (vectors[1:] @ vectors[0]).numpy())
        return table.nlargest(n, "similarity").reset_index(drop=True)

    def search_region(self, image: ImageLike, box: Box, n: int = 10) -> pd.DataFrame:
        """Return the latents with a higher mean value inside a box of an image than outside it.

        Each position is weighted by the fraction of its patch that the box covers.

        Args:
            image: The image to run.
            box: `(left, top, right, bottom)` in pixels.
            n: The maximum number of latents.

        Returns:
            The columns `latent`, `contrast`, `inside` and `outside`, by descending contrast.

        Raises:
            ValueError: `box` is malformed or overlaps no patch, or `n` is less than 1.
        """
        if len(box) != 4 or not (box[0] < box[2] and box[1] < box[3]):
            raise ValueError(f"box must be (left, top, right, bottom) in pixels, got {box}.")
        layer = get_sae_input_key(self.sae)
        [capture] = self.model.capture(image, layer, Role.IMAGE, progress=False)
        positions, states = get_token_states(capture, layer, [Role.IMAGE])
        patches = get_position_boxes(capture, layer)
        overlaps = torch.tensor(
            [_compute_overlap_fractions(patches[position], box) for position in positions]
        ).view(-1, 2)
        if not overlaps[:, 0].any():
            raise ValueError(
                f"The model has no patch within box={box}. Its processor may crop the image, or "
                "its image tokens may not correspond to patches."
            )
        weights = overlaps / overlaps.sum(0).clamp(min=1e-9)
        means = torch.zeros(self.sae.cfg.d_sae, 2)
        for token_indices, latents, values in iter_active_latents(self.sae, states):
            means.index_add_(0, latents, weights[token_indices] * values[:, None])
        inside, outside = means.T
        return _rank_latents(
            n,
            {"contrast": inside - outside, "inside": inside, "outside": outside},
            inside > outside,
        )

    def save(self, path: PathLike) -> Path:
        """Write the index and its labels for `load_index`. Images are saved as relative paths.

        Args:
            path: The safetensors file to write.

        Returns:
            The path of the file.
        """
        return write_index_file(path, self._examples, self.sae, self.images, self._labels)

    @cached_property
    def _decoder_norms(self) -> Float[Tensor, "latent"]:
        return self.sae.W_dec.detach().norm(dim=1).clamp(min=1e-12)

    def _validate_latent(self, latent: int) -> int:
        return validate_integer("latent", latent, high=self.sae.cfg.d_sae - 1)

    def _get_top_examples(self, kind: int, latent: int) -> tuple[pd.DataFrame, Tensor]:
        examples = self._examples
        values, slots = examples.values[kind, self._validate_latent(latent)].sort(descending=True)
        values, slots = values[values > 0], slots[values > 0]
        images = [self.images[index] for index in examples.items[kind, latent, slots].tolist()]
        columns = {
            "value": values.tolist(),
            "image": pd.Series(images, dtype=object),
            "position": examples.positions[kind, latent, slots].tolist(),
        }
        return pd.DataFrame(columns), slots


def _rank_latents(n: int, columns: dict[str, Tensor], mask: Tensor) -> pd.DataFrame:
    table = pd.DataFrame({name: values.cpu().numpy() for name, values in columns.items()})
    top_rows = table[mask.numpy()].nlargest(validate_integer("n", n, low=1), list(columns))
    return top_rows.rename_axis("latent").reset_index()


def _compute_overlap_fractions(patch: Box | None, box: Box) -> tuple[float, float]:
    """Return the fractions of the area of `patch` that are inside and outside `box`."""
    if patch is None:
        return 0.0, 0.0
    width, height = (
        max(0, min(patch[axis + 2], box[axis + 2]) - max(patch[axis], box[axis])) for axis in (0, 1)
    )
    inside = width * height / ((patch[2] - patch[0]) * (patch[3] - patch[1]))
    return inside, max(0.0, 1 - inside)
