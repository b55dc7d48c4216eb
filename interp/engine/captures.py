"""Gather the activations that a run captures into one tensor per sequence and site."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.core.hook_sites import is_attention_matrix
from interp.core.tokens import Role
from interp.engine.sequence import EngineSequence
from interp.forward.span import Span


class Capture(NamedTuple):
    """Keep the decoder's sites `names`, at the positions with `roles`, on `device`."""

    names: Sequence[str]
    roles: Sequence[Role] = tuple(Role)
    device: str | torch.device | None = None


def distribute_captures(
    captures: Sequence[Capture],
    activations: Mapping[str, list[Tensor]],
    spans: Sequence[Span],
    readers: Sequence[Iterable[EngineSequence]],
) -> None:
    """Append each span's part of `activations` to the sequences `readers`, which share the span."""
    for capture_index, capture in enumerate(captures):
        names = [name for name in capture.names if name in activations]
        roles = set(capture.roles)
        offsets = [
            [x for x, role in enumerate(span.roles) if role in roles] for span in spans if names
        ]
        for name in names:
            parts = chain.from_iterable(group.to(capture.device) for group in activations[name])
            for part, span, indices, sequences in zip(parts, spans, offsets, readers, strict=False):
                selected = (
                    part[:, indices, : span.stop] if is_attention_matrix(name) else part[indices]
                )
                for sequence in sequences:
                    sequence.captures.setdefault((capture_index, name), []).append(selected)


def join_captures(sequence: EngineSequence, capture_index: int) -> dict[str, Tensor]:
    """Return a capture's activations as a forward pass gives them, without the batch axis."""
    joined = {}
    for (index, name), parts in sequence.captures.items():
        if index == capture_index:
            if is_attention_matrix(name):
                padding, key_count = (
                    0.0 if name.endswith("pattern") else -torch.inf,
                    parts[-1].shape[-1],
                )
                parts = [F.pad(x, (0, key_count - x.shape[-1]), value=padding) for x in parts]
            joined[name] = torch.cat(parts, dim=int(is_attention_matrix(name)))
    return joined
