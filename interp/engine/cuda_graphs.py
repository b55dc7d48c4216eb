"""Replay decode steps as CUDA graphs.

A step's inputs lie in fixed buffers, with each token's edits among them as indices. One graph
therefore serves every mix of conditions of one padded size.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.engine.block_manager import BlockTable, stack_block_tables
from interp.forward.batch import BatchPadding, ForwardBatch, HostBatch
from interp.forward.plan import InterventionPlan, RowsByGroup
from interp.forward.span import Span

MAX_GRAPH_GROUPS = 256
"""A graph runs every edit group of the run. With more, an eager step that skips most is faster."""
SMALL_GROUP_SIZE = 32
"""While no edit group has more tokens, as in a sweep, each is padded only to this many."""
MIN_TABLE_WIDTH = 16
Outputs = tuple[Float[Tensor, "token vocab"], dict[str, list[Tensor]]]
Decode = Callable[[ForwardBatch, Int[Tensor, "token"]], Outputs]


@dataclass
class _GraphEntry:
    """The buffers of one padded size, and its graph once that size has occurred twice."""

    buffers: dict[str, Tensor]
    token_ids: Int[Tensor, "token"]
    graph: torch.cuda.CUDAGraph | None = None
    outputs: Outputs | None = None


class CUDAGraphRunner:
    """Pads decode steps to a few sizes. On a device other than CUDA it calls the step directly.

    Args:
        plan: The edits.
        device: The model's device.
        scratch_block: A KV block outside the block manager, to which padding tokens write.
    """

    def __init__(self, plan: InterventionPlan, device: torch.device, scratch_block: int) -> None:
        self._plan, self._device, self._scratch_block = plan, device, scratch_block
        self._entries: dict[tuple[BatchPadding, int], _GraphEntry] = {}
        self._memory_pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._is_verified = False

    def run(
        self,
        decode: Decode,
        spans: Sequence[Span],
        rows: RowsByGroup,
        tables: Sequence[BlockTable],
        token_ids: Int[Tensor, "batch"],
    ) -> Outputs:
        """Return `decode`'s padded outputs, which are valid until the next call."""
        token_count = _round_up(len(spans))
        group_size = max((np.count_nonzero(group_rows) for group_rows in rows.values()), default=0)
        padded_group_size = SMALL_GROUP_SIZE if group_size <= SMALL_GROUP_SIZE else token_count
        padding = BatchPadding(token_count, min(token_count, padded_group_size))
        width = _round_up(max(MIN_TABLE_WIDTH, *(table.blocks.shape[1] for table in tables)))
        block_tables = stack_block_tables(tables, token_count, width)
        block_tables[len(spans) :, :, 0] = self._scratch_block
        batch = HostBatch(spans, self._plan, rows, block_tables, True, padding)
        entry, is_new = self._entries.get((padding, width)), (padding, width) not in self._entries
        if entry is None:
            entry = _GraphEntry(batch.upload(self._device), token_ids.new_zeros(token_count))
            self._entries[padding, width] = entry
        else:
            for name, array in batch.arrays.items():
                source = torch.from_numpy(array)
                source = source.pin_memory() if self._memory_pool else source
                entry.buffers[name].copy_(source, non_blocking=True)
        entry.token_ids[: len(spans)] = token_ids

        def run_step() -> Outputs:
            return decode(batch.build(entry.buffers), entry.token_ids)

        # Kernels must be compiled outside a graph, and a size may never occur again.
        if is_new or self._memory_pool is None:
            return run_step()
        if entry.graph is None or entry.outputs is None:
            entry.graph, entry.outputs = self._capture(run_step)
        entry.graph.replay()
        if not self._is_verified:
            self._verify(entry.outputs[0][: len(spans)], run_step()[0][: len(spans)])
        return entry.outputs

    def _capture(self, run_step: Callable[[], Outputs]) -> tuple[torch.cuda.CUDAGraph, Outputs]:
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also synchronize and empty the allocator's cache, for every size.
        with torch.cuda.stream(_get_capture_stream(self._device)):
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                outputs = run_step()
            finally:
                graph.capture_end()
        return graph, outputs

    def _verify(self, replayed: Tensor, expected: Tensor) -> None:
        """Compare a run's first replay with the same step run eagerly, which is idempotent."""
        self._is_verified = True
        if not torch.allclose(replayed, expected, rtol=1e-3, atol=1e-3, equal_nan=True):
            raise RuntimeError(
                "A CUDA graph gave other logits than the same step run eagerly, by up to "
                f"{float((replayed - expected).abs().nan_to_num().max()):.3g}. An edit's apply "
                "must depend only on its input and its fields. Pass compile=False to run eagerly."
            )


def can_capture_edits(plan: InterventionPlan, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a graph can hold the plan's edits. Warns of an edit that waits for the device."""
    if len(plan.generated_group_indices) > MAX_GRAPH_GROUPS:
        return False
    for group in (plan.groups[index] for index in plan.generated_group_indices):
        if device.type == "cuda" and not group.is_attention:
            inputs = torch.ones(1, *group.site.shape, dtype=dtype, device=device)
            sources = [inputs.new_ones(1, *group.source.shape)] if group.source else []
            if _synchronizes(group.compute, inputs, inputs.new_ones(1, dtype=torch.long), *sources):
                warnings.warn(
                    f"{type(group.edit).__name__}.apply waits for the GPU, as .item(), an `if` on "
                    "a tensor or a new tensor from a list does, so this run uses no CUDA graph.",
                    stacklevel=1,
                )
                return False
    return True


def _synchronizes(function: Callable[..., object], *arguments: Tensor) -> bool:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _round_up(count: int) -> int:
    """Round up to a power of two, or above 64 to a multiple of 64."""
    return 1 << (count - 1).bit_length() if count <= 64 else -(-count // 64) * 64


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):  # cuBLAS keeps its workspace, so that must not be a graph's.
        square = torch.ones(8, 8, device=device)
        torch.addmm(square[0], square, square @ square)
    return stream
