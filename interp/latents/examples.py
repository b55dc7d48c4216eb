"""Accumulate each latent's firing counts and top-activating examples in constant memory."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp.backbones.prompts import Box
from interp.core.hook_sites import RecordKey
from interp.core.sae_encoding import iter_active_latents
from interp.core.tokens import Role
from interp.engine.requests import Generation
from interp.latents.store import get_position_boxes, get_token_states

TOKENS_BEFORE, TOKENS_AFTER = 9, 2
"""The number of context tokens stored on each side of a text example."""
TEXT, IMAGE = 0, 1
HISTOGRAM_EDGES = 2 ** torch.arange(-10, 14.5, 0.5)
"""The bin edges. The first and last bins also count values outside this range."""


class Examples(NamedTuple):
    """Per-latent statistics and top examples. The field names are part of the index file format.

    Each latent has a fixed number of slots for text positions and for image positions. One
    generation fills at most one slot of each kind. An empty slot has value 0.
    """

    tokens: Int[Tensor, "role"]
    fired: Int[Tensor, "role latent"]
    histogram: Int[Tensor, "latent bin"]
    values: Float[Tensor, "2 latent slot"]
    items: Int[Tensor, "2 latent slot"]
    positions: Int[Tensor, "2 latent slot"]
    windows: Int[Tensor, "latent slot token"]
    """The token ids around each text example, with -1 for padding and image positions."""
    boxes: Float[Tensor, "latent slot 4"]

    @classmethod
    def empty(cls, d_sae: int, slot_count: int) -> "Examples":
        """Return zeroed statistics with `slot_count` slots per latent and kind."""
        return cls(
            torch.zeros(len(Role), dtype=torch.long),
            torch.zeros(len(Role), d_sae, dtype=torch.long),
            torch.zeros(d_sae, len(HISTOGRAM_EDGES) - 1, dtype=torch.long),
            torch.zeros(2, d_sae, slot_count),
            torch.zeros(2, d_sae, slot_count, dtype=torch.int32),
            torch.zeros(2, d_sae, slot_count, dtype=torch.int32),
            torch.full(
                (d_sae, slot_count, TOKENS_BEFORE + 1 + TOKENS_AFTER), -1, dtype=torch.int32
            ),
            torch.zeros(d_sae, slot_count, 4),
        )

    def add(
        self, sae: Any, layer: RecordKey, generation_index: int, generation: Generation
    ) -> None:
        """Accumulate the activations of `generation`, recording its index in `items`."""
        selected_positions, states = get_token_states(generation, layer, generation.recorded_roles)
        boxes, roles = get_position_boxes(generation, layer), generation.roles
        token_ids = [*generation.prompt_ids, *generation.token_ids]
        if layer in generation.patch_boxes:
            roles, token_ids = (Role.IMAGE,) * len(boxes), [-1] * len(boxes)
        role_codes = torch.tensor([role.code for role in roles])
        positions, d_sae = torch.tensor(selected_positions, dtype=torch.long), self.fired.shape[1]
        self.tokens.add_(role_codes[positions].bincount(minlength=len(Role)))
        peaks, peak_positions = torch.zeros(2 * d_sae), torch.zeros(2 * d_sae, dtype=torch.long)
        for token_indices, latents, values in iter_active_latents(sae, states):
            active_positions = positions[token_indices]
            self.fired.view(-1).index_add_(
                0, role_codes[active_positions] * d_sae + latents, torch.ones_like(active_positions)
            )
            bin_indices = latents * (len(HISTOGRAM_EDGES) - 1) + torch.bucketize(
                values, HISTOGRAM_EDGES[1:-1]
            )
            self.histogram.view(-1).index_add_(0, bin_indices, torch.ones_like(active_positions))
            flat_indices = (role_codes[active_positions] == Role.IMAGE.code) * d_sae + latents
            peaks.scatter_reduce_(0, flat_indices, values, "amax")
            is_peak = values == peaks[flat_indices]
            peak_positions.scatter_reduce_(
                0, flat_indices[is_peak], active_positions[is_peak], "amax"
            )
        self._update_top_examples(
            generation_index,
            token_ids,
            boxes,
            role_codes,
            peaks.view(2, -1),
            peak_positions.view(2, -1),
        )

    def _update_top_examples(
        self,
        generation_index: int,
        token_ids: list[int],
        position_boxes: list[Box | None],
        role_codes: Tensor,
        peaks: Tensor,
        peak_positions: Tensor,
    ) -> None:
        padded_token_ids = F.pad(
            torch.tensor(token_ids, dtype=torch.int32).masked_fill(
                role_codes == Role.IMAGE.code, -1
            ),
            (TOKENS_BEFORE, TOKENS_AFTER),
            value=-1,
        )
        boxes = torch.tensor(
            [box or [torch.nan] * 4 for box in position_boxes], dtype=torch.float32
        )
        contexts: Iterable[tuple[int, Tensor, Tensor]] = (
            (TEXT, self.windows, padded_token_ids.unfold(0, TOKENS_BEFORE + 1 + TOKENS_AFTER, 1)),
            (IMAGE, self.boxes, boxes),
        )
        for kind, stored_contexts, contexts_by_position in contexts:
            latents = peaks[kind].nonzero()[:, 0]
            min_values, slots = self.values[kind, latents].min(-1)
            is_larger = peaks[kind, latents] > min_values
            latents, slots = latents[is_larger], slots[is_larger]
            self.values[kind, latents, slots] = peaks[kind, latents]
            self.items[kind, latents, slots] = generation_index
            self.positions[kind, latents, slots] = peak_positions[kind, latents].int()
            stored_contexts[latents, slots] = contexts_by_position[peak_positions[kind, latents]]
