"""Properties of the block manager, the prefix tree and the scheduler, with no model."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from interp.backbones.prompts import Prompt
from interp.core.tokens import Role
from interp.engine.block_manager import BlockManager
from interp.engine.prefix_tree import PrefixTreeBuilder, compute_prefill_cost, fork_tables
from interp.engine.scheduler import Scheduler, SchedulerConfig
from interp.engine.sequence import EngineSequence

LAYER_COUNT, BLOCK_SIZE = 3, 4


def build_kv_cache(block_count):
    slots = np.zeros((block_count + 1, BLOCK_SIZE), int)
    return SimpleNamespace(
        slots=slots,
        manager=BlockManager(
            block_count,
            LAYER_COUNT,
            BLOCK_SIZE,
            lambda src, dst: slots.__setitem__(dst, slots[src]),
        ),
    )


def write_values(kv, table, values, first_layer=0):
    kv.manager.allocate_slots([table], [len(values)], first_layer)
    for position, value in enumerate(values, table.length):
        kv.slots[table.blocks[first_layer:, position // BLOCK_SIZE], position % BLOCK_SIZE] = value


def read_values(kv, table):
    return kv.slots[table.blocks].reshape(LAYER_COUNT, -1)[:, : table.length].tolist()


ACTIONS = st.sampled_from(["append", "fork", "split", "truncate"])


@given(st.lists(st.tuples(ACTIONS, st.integers(0, 99), st.integers(1, 9)), max_size=40))
def test_sequences_keep_their_contents_through_forks_and_truncation(steps):
    kv = build_kv_cache(3000)
    expected = {kv.manager.create_table(): [[] for _ in range(LAYER_COUNT)]}
    for value, (action, choice, token_count) in enumerate(steps, 1):
        table = list(expected)[choice % len(expected)]
        old_values = expected[table]
        if action == "fork":
            expected[kv.manager.fork_table(table)] = old_values
        elif action == "truncate":
            kv.manager.truncate_table(table, min(token_count - 1, table.length))
            expected[table] = [layer[: token_count - 1] for layer in old_values]
        else:
            cost, free_count = (
                kv.manager.count_required_blocks(table, token_count),
                kv.manager.free_count,
            )
            write_values(kv, table, [value] * token_count)
            assert free_count - kv.manager.free_count == cost
            if action == "split":  # The fork shares these positions in the lower layers only.
                fork, first_layer = kv.manager.fork_table(table), choice % LAYER_COUNT
                write_values(kv, fork, [-value] * token_count, first_layer)
                assert np.array_equal(fork.blocks[:first_layer], table.blocks[:first_layer])
                fork.length += token_count
                expected[fork] = [
                    values + [value if layer < first_layer else -value] * token_count
                    for layer, values in enumerate(old_values)
                ]
            table.length += token_count
            expected[table] = [layer + [value] * token_count for layer in old_values]
        assert {table: read_values(kv, table) for table in expected} == expected
    for table in expected:
        kv.manager.free_table(table)
    assert kv.manager.free_count == kv.manager.block_count
    assert not kv.slots[0].any()


STAGES = range(2 * LAYER_COUNT + 1)
# A condition is a mapping from stage to edit, and selects every position.
TREE_BUILDER = PrefixTreeBuilder(STAGES, lambda span: dict(span.condition), lambda sequence: None)
CONDITIONS = st.dictionaries(st.sampled_from(STAGES), st.integers(0, 1), max_size=2)
PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=9).map(tuple)


def build_sequences(inputs):
    """Return the sequences of one image, from pairs of token ids and a condition."""
    images = (object(),)
    prompts = {ids: Prompt(ids, (Role.PROMPT,) * len(ids), images) for ids, _ in inputs}
    return [
        EngineSequence(0, prompt=prompts[ids], condition=condition, identity="")
        for ids, condition in inputs
    ]


def compute_slot_value(sequence, layer, position):
    """Return a hash of all that the keys and values at a layer and position may depend on."""
    edits = sorted(item for item in sequence.condition.items() if item[0] <= 2 * layer)
    return hash(((*sequence.prompt.token_ids, *sequence.tokens)[: position + 1], *edits))


def run_prefill(kv, sequences):
    levels, tables = TREE_BUILDER.build(sequences), [kv.manager.create_table()]
    for level in levels:
        tables = fork_tables(level, tables, kv.manager)
        for branch, table in zip(level.branches, tables, strict=True):
            for layer in (
                stage // 2 for stage in level.stages if stage in range(0, 2 * LAYER_COUNT, 2)
            ):
                for position in range(branch.start, branch.stop):
                    slot = table.blocks[layer, position // BLOCK_SIZE], position % BLOCK_SIZE
                    kv.slots[slot] = compute_slot_value(branch.sequences[0], layer, position)
            if level.stages.stop == STAGES.stop:
                table.length = branch.stop
    for branch, table in zip(levels[-1].branches, tables, strict=True):
        for sequence in branch.sequences:
            sequence.block_table = kv.manager.fork_table(table)
        kv.manager.free_table(table)


@given(
    st.lists(
        st.tuples(PROMPTS, CONDITIONS, st.lists(st.integers(0, 1), max_size=5)),
        min_size=1,
        max_size=8,
    )
)
def test_a_prefill_gives_each_sequence_its_own_contents_within_the_predicted_cost(inputs):
    kv, sequences = build_kv_cache(3000), build_sequences([item[:2] for item in inputs])
    for sequence, (_, _, tokens) in zip(sequences, inputs, strict=True):
        sequence.tokens = tokens
    block_count, _ = compute_prefill_cost(TREE_BUILDER.build(sequences), kv.manager)
    run_prefill(kv, sequences)
    assert kv.manager.block_count - kv.manager.free_count <= block_count
    for x in sequences:
        expected = [
            [compute_slot_value(x, layer, i) for i in range(x.length)]
            for layer in range(LAYER_COUNT)
        ]
        assert read_values(kv, x.block_table) == expected


@given(
    groups=st.lists(
        st.lists(st.tuples(PROMPTS, CONDITIONS, st.integers(1, 15)), min_size=1, max_size=6),
        max_size=6,
    ),
    block_count=st.integers(LAYER_COUNT * 7, 150),
    config=st.builds(
        SchedulerConfig, st.integers(1, 8), st.just(1), st.integers(0, 30), st.just(0)
    ),
)
def test_every_sequence_finishes_once_within_the_limits(groups, block_count, config):
    kv, source, lengths = build_kv_cache(block_count), [], {}
    for group in groups:
        source.append(build_sequences([item[:2] for item in group]))
        lengths |= zip(source[-1], (item[2] for item in group), strict=True)
    scheduler = Scheduler(
        iter(source), config, lambda x: compute_prefill_cost(TREE_BUILDER.build(x), kv.manager)
    )
    scheduler.reset(kv.manager)
    finished = []
    for _ in range(sum(lengths.values())):
        if len(finished) == len(lengths):
            break
        if sequences := scheduler.schedule_prefill():
            run_prefill(kv, sequences)
        else:
            scheduler.preempt_sequences()
            sequences = list(scheduler.running)
            for sequence in sequences:
                kv.manager.allocate_slots([sequence.block_table], [1])
                sequence.block_table.length += 1
        assert 0 < len(scheduler.running) <= config.max_sequences
        for sequence in sequences:
            assert sequence.block_table.length == sequence.length
            sequence.tokens.append(0)
            if len(sequence.tokens) == lengths[sequence]:
                scheduler.remove([sequence])
                finished.append(sequence)
    assert sorted(map(id, finished)) == sorted(map(id, lengths))
    assert kv.manager.free_count == block_count
