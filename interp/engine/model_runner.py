"""Run prefills and decode steps against the KV cache."""

import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.attention.metadata import KV_BLOCK_SIZE
from interp.attention.paged import KVCache
from interp.core.hook_sites import LOGITS, is_attention_matrix
from interp.engine.block_manager import (
    NULL_BLOCK,
    BlockIds,
    BlockManager,
    BlockTable,
    stack_block_tables,
)
from interp.engine.captures import Capture, distribute_captures
from interp.engine.cuda_graphs import CUDAGraphRunner
from interp.engine.logprobs import score_prefilled_tokens
from interp.engine.prefill_passes import PrefillPass, iter_prefill_passes
from interp.engine.prefix_cache import PrefixCache
from interp.engine.prefix_tree import Level, PrefixTreeBuilder, compute_prefill_cost, fork_tables
from interp.engine.sequence import EngineSequence
from interp.forward.batch import ForwardBatch, HostBatch
from interp.forward.context import ForwardContext
from interp.forward.decoder import Decoder
from interp.forward.observer import SiteObserver
from interp.forward.plan import InterventionPlan
from interp.forward.span import Span
from interp.forward.transformers_block import Hidden
from interp.operators.base import concatenate_tensors
from interp.operators.selection import get_kv_cache_class
from interp.utils.devices import upload

_FINAL_STATE = "final_state"


class StepOutputs(NamedTuple):
    """The results at the last position of each sequence."""

    logits: Float[Tensor, "batch vocab"] | None
    activations: dict[str, Tensor]
    """By site. An attention pattern is [batch, key], at its maximum over the heads."""

    def select(self, indices: list[int]) -> "StepOutputs":
        """Return the outputs of the sequences at `indices`, which are increasing."""
        if self.logits is None or len(indices) == len(self.logits):
            return self
        rows = upload(indices, self.logits.device)
        activations = {name: x.to(rows.device)[rows] for name, x in self.activations.items()}
        return StepOutputs(self.logits[rows], activations)


class ModelRunner:
    """Owns the KV cache, and runs sequences through the decoder.

    Args:
        decoder: The model.
        plan: The edits.
        observer: The hooks. It must capture the sites of `captures` and `output_names`.
        captures: What is gathered into each sequence.
        output_names: The sites that `StepOutputs` holds.
        stages: The decoder stages to run. There are logits only if that is all of them.
    """

    block_manager: BlockManager
    prefix_cache: PrefixCache

    def __init__(
        self,
        decoder: Decoder,
        plan: InterventionPlan,
        observer: SiteObserver,
        captures: Sequence[Capture] = (),
        output_names: Collection[str] = (),
        stages: range | None = None,
    ) -> None:
        self._decoder, self._plan, self._observer = decoder, plan, observer
        self._captures, self._output_names = captures, output_names
        self._stages = stages or decoder.stages
        self._device = decoder.backbone.device
        self._logit_stages = range(decoder.stages.stop, decoder.stages.stop + 1)
        self._kv_cache: KVCache | None = None
        self._graphs: CUDAGraphRunner | None = None
        get_hook_stage = partial(_get_hook_stage, observer, decoder.backbone.hook_sites)
        self.tree_builder = PrefixTreeBuilder(self._stages, plan.compute_signature, get_hook_stage)

    def allocate(self, block_count: int, uses_graphs: bool = False) -> None:
        """Replace the KV cache by an empty one. With `uses_graphs`, decode steps are replayed."""
        self.release()
        self._observer.pop_captures()  # A failed pass may have left some.
        copy_blocks = self._replace_kv_cache(block_count, uses_graphs)
        self.block_manager = BlockManager(
            block_count, self._decoder.layer_count, KV_BLOCK_SIZE, copy_blocks
        )
        self.prefix_cache = PrefixCache(self.tree_builder, self.block_manager)

    def grow(self, block_count: int) -> bool:
        """Move the contents to a larger KV cache. Return False if there is none, or no room."""
        if (previous := self._kv_cache) is None:
            return False
        try:
            copy_blocks = self._replace_kv_cache(block_count, self._graphs is not None)
        except torch.OutOfMemoryError:
            return False
        used = slice(self.block_manager.last_used_block + 1)
        assert self._kv_cache is not None
        self._kv_cache.keys[used], self._kv_cache.values[used] = (
            previous.keys[used],
            previous.values[used],
        )
        self.block_manager.grow(block_count, copy_blocks)
        del previous
        torch.cuda.empty_cache()
        return True

    def release(self) -> None:
        """Free the KV cache and the graphs."""
        self._kv_cache = self._graphs = None
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def compute_prefill_cost(self, sequences: Sequence[EngineSequence]) -> tuple[int, int]:
        """Return upper bounds on the KV blocks and the packed tokens that `run_prefill` takes."""
        return compute_prefill_cost(self.tree_builder.build(sequences), self.block_manager)

    def run_prefill(self, sequences: Sequence[EngineSequence]) -> StepOutputs:
        """Compute the uncached positions of `sequences`, and give each its block table."""
        return self.run_levels(*self.prefix_cache.build_prefill(sequences), sequences)

    def run_levels(
        self, levels: Sequence[Level], tables: list[BlockTable], sequences: Sequence[EngineSequence]
    ) -> StepOutputs:
        """Execute a prefix tree whose first level continues `tables`, which it takes over."""
        last_values: dict[EngineSequence, dict[str, Tensor]] = {x: {} for x in sequences}
        scored_states: dict[EngineSequence, list[Hidden]] = {
            x: [] for x in sequences if x.scored_count
        }
        hidden, previous_lengths = torch.empty(0), [0]
        for level in levels:
            tables = fork_tables(level, tables, self.block_manager)
            lengths = [branch.stop - branch.start for branch in level.branches]
            if any(lengths):
                if level.stages.start:
                    hidden = _select_parent_tokens(hidden, level, previous_lengths)
                hidden = self._run_level(level, tables, hidden, last_values, bool(scored_states))
                if scored_states and level.stages.stop == self._stages.stop:
                    _collect_scored_states(scored_states, level, hidden.split(lengths))
            if level.stages.stop == self._stages.stop:
                for table, branch in zip(tables, level.branches, strict=True):
                    table.length = branch.stop
            previous_lengths = lengths
        for table, branch in zip(tables, levels[-1].branches, strict=True):
            branch.sequences[0].block_table = table
            for sequence in branch.sequences[1:]:
                sequence.block_table = self.block_manager.fork_table(table)
        if self._stages != self._decoder.stages:
            return StepOutputs(None, {})
        outputs = {
            name: pad_sequence([last_values[x][name] for x in sequences], batch_first=True)
            for name in last_values[sequences[0]]
        }
        if scored_states:
            vocabulary = self._decoder.backbone.vocabulary
            score_prefilled_tokens(scored_states, self._compute_span_logits, vocabulary)
        spans = [x.get_span(x.length - 1, x.length) for x in sequences]
        return StepOutputs(self._compute_span_logits(spans, outputs.pop(_FINAL_STATE)), outputs)

    def run_decode(
        self, sequences: Sequence[EngineSequence], token_ids: Int[Tensor, "batch"]
    ) -> StepOutputs:
        """Compute the next position of each sequence, whose input is in `token_ids`."""
        tables = [sequence.block_table for sequence in sequences]
        self.block_manager.allocate_slots(tables, [1] * len(tables))
        spans = [x.get_span(x.block_table.length, x.block_table.length + 1) for x in sequences]
        rows = self._plan.select_decode_rows(spans)
        if self._graphs:
            logits, activations = self._graphs.run(self._decode, spans, rows, tables, token_ids)
        else:
            batch = HostBatch(
                spans, self._plan, rows, stack_block_tables(tables), is_generated=True
            )
            logits, activations = self._decode(batch.build(batch.upload(self._device)), token_ids)
        for table in tables:
            table.length += 1
        if self._captures:
            distribute_captures(self._captures, activations, spans, [[x] for x in sequences])
        outputs = {
            name: _get_last_position(name, activations[name][0][: len(spans)])
            for name in self._output_names
        }
        return StepOutputs(logits[: len(spans)], outputs)

    def reorder_tables(self, sequences: Sequence[EngineSequence], parents: Sequence[int]) -> None:
        """Replace the block table of `sequences[i]` with a fork of that of `sequences[parents[i]]`,
        then truncate it to the sequence's length minus 1."""
        manager = self.block_manager
        forks = [
            (sequence, manager.fork_table(sequences[parent].block_table))
            for sequence, parent in zip(sequences, parents, strict=True)
            if sequences[parent] is not sequence and not sequence.done
        ]
        for sequence, table in forks:
            manager.free_table(sequence.block_table)
            sequence.block_table = table
        for sequence in sequences:
            is_running = not (sequence.done or sequence.restart)
            if is_running and sequence.length <= sequence.block_table.length:
                manager.truncate_table(sequence.block_table, sequence.length - 1)

    def _replace_kv_cache(
        self, block_count: int, uses_graphs: bool
    ) -> Callable[[BlockIds, BlockIds], None]:
        """Return the function that copies the new cache's blocks."""
        backbone, scratch_block = self._decoder.backbone, block_count + 1
        kv_cache = self._kv_cache = get_kv_cache_class(self._device)(
            block_count + 2, *backbone.kv_cache_shape, backbone.dtype, self._device
        )
        kv_cache.clear_block(NULL_BLOCK)
        kv_cache.clear_block(scratch_block)
        self._graphs = (
            CUDAGraphRunner(self._plan, self._device, scratch_block) if uses_graphs else None
        )
        return partial(_copy_blocks, weakref.proxy(kv_cache))  # `release` must free the cache.

    def _decode(
        self, batch: ForwardBatch, token_ids: Int[Tensor, "token"]
    ) -> tuple[Float[Tensor, "token vocab"], dict[str, list[Tensor]]]:
        """Tensors in and out, with no wait for the device. A CUDA graph captures this."""
        context = self._build_context(batch)
        hidden = self._decoder.backbone.embed_tokens(token_ids)
        logits = self._compute_logits(self._decoder.run(hidden, context, self._stages), context)
        return logits, self._observer.pop_captures()

    def _compute_span_logits(self, spans: Sequence[Span], normed: Hidden) -> Tensor:
        batch = HostBatch(spans, self._plan, self._plan.select_rows(spans, self._logit_stages))
        context = self._build_context(batch.build(batch.upload(self._device)))
        return self._compute_logits(normed, context)

    def _compute_logits(self, normed: Hidden, context: ForwardContext) -> Tensor:
        return context.visit(LOGITS, self._decoder.apply_lm_head(normed))

    def _build_context(self, batch: ForwardBatch) -> ForwardContext:
        return ForwardContext(
            batch, self._plan, self._observer, self._kv_cache, self._decoder.enter_invariant_mode
        )

    def _run_level(
        self,
        level: Level,
        tables: list[BlockTable],
        hidden: Hidden,
        last_values: dict[EngineSequence, dict[str, Tensor]],
        needs_all_outputs: bool,
    ) -> Hidden:
        """Unless `needs_all_outputs`, only each branch's last row of the final norm is valid."""
        outputs, offset = [], 0
        for pairs in iter_prefill_passes(level.branches, tables, self.tree_builder.has_hook):
            outputs.append(
                self._run_pass(level, pairs, hidden[offset:], last_values, needs_all_outputs)
            )
            offset += len(outputs[-1])
        return concatenate_tensors(outputs, 0)

    def _run_pass(
        self,
        level: Level,
        pairs: PrefillPass,
        hidden: Hidden,
        last_values: dict[EngineSequence, dict[str, Tensor]],
        needs_all_outputs: bool,
    ) -> Hidden:
        """`hidden` starts with the pass's inputs, unless the level starts at the embeddings."""
        spans: list[Span] = [branch.span for branch, _ in pairs]
        readers = [branch.sequences for branch, _ in pairs]
        rows = self._plan.select_rows(spans, level.stages)
        block_tables = stack_block_tables([table for _, table in pairs])
        batch = HostBatch(spans, self._plan, rows, block_tables, level.is_generated)
        context = self._build_context(batch.build(batch.upload(self._device)))
        stops = np.cumsum([span.length for span in spans])
        inputs = hidden[: stops[-1]] if level.stages.start else self._decoder.embed(spans)
        last_indices = upload(stops - 1, self._device)
        hidden = self._decoder.run(
            inputs, context, level.stages, None if needs_all_outputs else last_indices
        )
        activations = self._observer.pop_captures()
        distribute_captures(self._captures, activations, spans, readers)
        outputs = {
            name: list(chain.from_iterable(_get_last_position(name, x) for x in activations[name]))
            for name in self._output_names
            if name in activations
        }
        if level.stages.stop == self._decoder.stages.stop:
            outputs[_FINAL_STATE] = list(hidden[last_indices.to(hidden.device)])
        for name, values in outputs.items():
            for value, sequences in zip(values, readers, strict=True):
                for sequence in sequences:
                    last_values[sequence][name] = value
        return hidden


def _collect_scored_states(
    scored_states: dict[EngineSequence, list[Hidden]], level: Level, states: Sequence[Hidden]
) -> None:
    for branch, branch_states in zip(level.branches, states, strict=True):
        for sequence in filter(scored_states.__contains__, branch.sequences):
            offset = sequence.length - sequence.scored_count - 1 - branch.start
            scored_states[sequence].append(branch_states[max(0, offset) :])


def _select_parent_tokens(hidden: Hidden, level: Level, parent_lengths: list[int]) -> Hidden:
    offsets = [0, *accumulate(parent_lengths)]
    ranges = [np.arange(offsets[x.parent], offsets[x.parent + 1]) for x in level.branches]
    return hidden.index_select(0, upload(np.concatenate(ranges), hidden.device))


def _get_last_position(name: str, activation: Float[Tensor, "span ..."]) -> Tensor:
    if is_attention_matrix(name):
        return activation[:, :, -1].amax(1).float()
    return activation[:, -1].clone()


def _get_hook_stage(observer: SiteObserver, sites: dict, sequence: EngineSequence) -> int | None:
    names = observer.get_decoder_hook_names([sequence.condition])
    # An attached SAE's points are named after the site at which it runs.
    return min((sites[name.partition(".hook_sae_")[0]].stage for name in names), default=None)


def _copy_blocks(kv_cache: KVCache, sources: BlockIds, targets: BlockIds) -> None:
    device = kv_cache.values.device
    kv_cache.copy_blocks(upload(sources, device), upload(targets, device))
