"""`Convolve`, `DeltaRule`, `Recall` and `Remember`: chains, trees, replays and checkpoints."""

from dataclasses import replace

import numpy as np
import pytest

from ntransformer.devices.cuda import recurrent
from ntransformer.program.batch import Batch, Capacity, Replay, Span
from ntransformer.program.memory import RecurrentLayout
from ntransformer.program.ops import Convolve, DeltaRule, Norm, Recall, Remember
from ntransformer.program.states import DeltaState, History
from tests.devices.tolerance import assert_within
from tests.support import reference
from tests.support.devices import REAL_GPU, Sketch, begin, cpus

CAPACITY = Capacity(80, 1, 3, 80, 5, states=3, checkpoints=5, journal=48)
CHECKPOINTS = range(3, 8)
SMALL = (16, 2, 4, 4)
"""The head size, key heads, heads and taps."""

shapes = pytest.mark.parametrize("shape", [SMALL, (32, 1, 3, 2), (128, 1, 2, 4)], ids=str)

TREES = {
    "one": (-1,),
    "chain": (-1, 0, 1, 2, 3, 4),
    "fan": (-1, -1, -1, 1, 1),
    "by_levels": (-1, 0, 0, 1, 1, 2, 3, 5, 6, 7, 8, 4),
    "depth_first": (-1, 0, 1, 2, 3, 2, 5, 0, 7, -1),
}


def chain(slot, start, count, checkpoints=()):
    return Span((0,) * count, start, (), recurrent=slot, checkpoints=tuple(checkpoints))


def tree(slot, length, parents, journal=0, known=0):
    """Below a chain of that length. The first `known` nodes are of earlier steps."""
    return Span((0,) * (len(parents) - known), length + known, (), parents, slot, journal)


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


class Layer:
    """All four ops on a device, with the reference kept in step."""

    def __init__(self, rig, rng, head_size, key_heads, heads, taps):
        sketch, channels = Sketch(32), (2 * key_heads + heads) * head_size
        self._rng = rng
        self._src, self._hidden = (
            sketch.input(channels + heads * (head_size + 2)),
            sketch.input(288),
        )
        self._weights = [
            rng.normal(0, 0.7, (channels, taps)).astype(np.float32),
            -rng.uniform(0.02, 1, heads).astype(np.float32),
            rng.normal(-1, 1, heads).astype(np.float32),
            rng.uniform(0.5, 1.5, head_size).astype(np.float32),
        ]
        weight, decay, bias, gain = map(sketch.vector, self._weights)
        states = History(channels, taps - 1), DeltaState(heads, head_size), History(288, 1)
        history, delta, last = map(sketch.recurrent, states)
        convolve = sketch.add(Convolve(self._src, weight, sketch.value(channels), history))
        held = (key_heads, heads, decay, bias, Norm(gain, 1e-6), delta)
        dst = sketch.value(heads * head_size)
        self._rule = sketch.add(DeltaRule(convolve.dst, self._src, dst, *held))
        recall = sketch.add(Recall(self._hidden, sketch.value(288), last))
        remember = sketch.add(Remember(self._hidden, sketch.value(0), last))
        self._results = convolve.dst, dst, recall.dst
        # Later readers keep these values from sharing their memory.
        for value in (self._src, self._hidden, *self._results):
            sketch.gather(value)
        self._program, self._reference = sketch.program(), reference.RecurrentStates()
        self.executor = rig.executor(self._program, CAPACITY)
        self._subgraphs = [
            rig.bind(self.executor, [convolve, self._rule, each, remember], sketch.stored)
            for each in (recall, replace(recall, src=None))
        ]

    def inputs(self, rows):
        return self._rng.standard_normal((rows, self._src.width + self._hidden.width), np.float32)

    def step(self, *spans, x=None, drafting=False):
        """Checks the results, and returns them. When `drafting`, `Recall` has no source."""
        batch = Batch(spans)
        x = self.inputs(batch.rows) if x is None else x
        src, hidden = (part.copy() for part in np.hsplit(x, [self._src.width]))
        begin(self.executor, self._program, batch)
        self.executor.write(self._src, src)
        self.executor.write(self._hidden, hidden)
        self._subgraphs[drafting].run()
        results = [self.executor.read(value) for value in self._results]
        self.executor.finish()
        expected = self._expected(batch, src.astype(np.float64), hidden)
        # The norm magnifies the roundings of a head whose result nearly cancels.
        for *pair, allowed in zip(results, expected, (1e-5, 1e-3, 0), strict=True):
            assert_within(*pair, allowed, str(spans))
        return np.hstack(results)

    def replay(self, *paths):
        self.executor.replay(paths)
        self._reference.replay(paths)

    def copy(self, target, source):
        self.executor.copy_state(target, source)
        self._reference.copy(target, source)

    def state(self, slot):
        """The bits of a slot's states, checked against the reference."""
        if slot not in CHECKPOINTS:
            self.copy(CHECKPOINTS[-1], slot)
            slot = CHECKPOINTS[-1]
        layout, data = RecurrentLayout.of(self._program), self.executor.read_state(slot)
        assert len(data) == layout.slot_bytes
        parts = [
            np.frombuffer(data, np.float32, state.values, offset)
            for state, offset in zip(self._program.recurrents, layout.in_slot, strict=True)
        ]
        for number, part in enumerate(parts):
            expected = self._reference.slots[slot].get(number, np.zeros_like(part))
            assert_within(part[None], expected.reshape(1, -1), 1e-5, f"state {number}")
        return np.concatenate(parts).view(np.uint32)

    def _expected(self, batch, src, hidden):
        states, (taps, *held) = self._reference, self._weights
        qkv = states.run(0, batch, lambda at, s: reference.convolve(src[at, : len(taps)], taps, s))
        out = states.run(
            1, batch, lambda at, s: reference.delta_rule(self._rule, qkv[at], src[at], *held, s)
        )
        recalled = states.recall(2, batch, hidden)
        states.remember(2, batch, hidden)
        return qkv, out, recalled


@shapes
def test_states_follow_their_sequences(rig, rng, shape):
    layer = Layer(rig, rng, *shape)
    layer.step(chain(0, 0, 1))
    layer.step(chain(0, 1, 2), chain(2, 0, 67))
    layer.step(chain(2, 67, 1), chain(1, 0, 3), chain(0, 3, 1))
    layer.step(chain(2, 0, 5), chain(1, 3, 1))  # A used slot goes to a new sequence.
    for slot in range(3):
        layer.state(slot)


def test_chunks_give_the_same_bits(rig, rng):
    layer = Layer(rig, rng, *SMALL)
    x = layer.inputs(21)
    whole = layer.step(chain(0, 0, 21), x=x)
    pieces = [layer.step(chain(1, a, b - a), x=x[a:b]) for a, b in ((0, 1), (1, 3), (3, 21))]
    np.testing.assert_array_equal(np.vstack(pieces), whole)
    np.testing.assert_array_equal(layer.state(1), layer.state(0))


@pytest.mark.parametrize("shares", [2, 4])
def test_a_walk_that_is_divided_gives_the_same_bits(rig, shares, monkeypatch):
    """Beside a tree, with checkpoints in the first segment, in a later one, and close together."""
    monkeypatch.setattr(recurrent, "_shares", lambda op, traits: shares)
    parents, found = TREES["by_levels"], []
    for long_walk in (CAPACITY.rows, 2):
        monkeypatch.setattr(recurrent, "LONG_WALK", long_walk)
        layer = Layer(rig, np.random.default_rng(3), *SMALL)
        layer.step(chain(0, 0, 3), chain(1, 0, 1))
        layer.step(tree(1, 1, parents[:5], 20))
        prompt = chain(0, 3, 61, [(5, 3), (40, 4), (41, 5)])
        results = layer.step(prompt, tree(1, 1, parents, 20, known=5))
        layer.replay(Replay(1, (20, 21, 23, 26, 28, 30)))
        found.append([results, *map(layer.state, (0, 1, 3, 4, 5))])
    for whole, divided in zip(*found, strict=True):
        np.testing.assert_array_equal(divided, whole)


def check_paths(rig, layer, length, parents, journal, x, results, nodes):
    """From slot 0, at the tree's root, replays the path to each node and runs it as a chain."""
    for node in nodes:
        path = path_to(node, parents)
        layer.copy(1, 0)
        layer.copy(2, 0)
        layer.replay(Replay(1, tuple(journal + each for each in path)))
        as_chain = layer.step(chain(2, length, len(path)), x=x[path])
        np.testing.assert_array_equal(layer.state(1), layer.state(2), f"node {node}")
        if not rig.target.is_cuda:
            np.testing.assert_array_equal(results[path], as_chain)


@pytest.mark.parametrize("name", TREES)
def test_a_tree_changes_no_state_until_a_path_is_replayed(rig, rng, name):
    layer, parents = Layer(rig, rng, *SMALL), TREES[name]
    layer.step(chain(0, 0, 5))
    before, x = layer.state(0), layer.inputs(len(parents))
    results = layer.step(tree(0, 5, parents, journal=7), x=x)
    np.testing.assert_array_equal(layer.state(0), before)
    check_paths(rig, layer, 5, parents, 7, x, results, range(len(parents)))


@shapes
def test_a_tree_grows_over_several_steps(rig, rng, shape):
    layer, nodes = Layer(rig, rng, *shape), 24
    parents = tuple(int(rng.integers(max(-1, node - 4), node)) for node in range(nodes))
    layer.step(chain(0, 0, 2))
    x, journal = layer.inputs(nodes), CAPACITY.journal - nodes
    steps = [
        layer.step(tree(0, 2, parents[:end], journal, known), x=x[known:end])
        for known, end in ((0, 1), (1, 4), (4, 5), (5, 17), (17, nodes))
    ]
    check_paths(rig, layer, 2, parents, journal, x, np.vstack(steps), (3, 16, nodes - 1))


def test_a_tree_below_an_empty_chain_reads_its_slot(rig, rng):
    layer, parents = Layer(rig, rng, *SMALL), TREES["fan"]
    layer.step(chain(0, 0, 4))
    layer.step(tree(0, 0, parents))
    layer.copy(0, None)
    assert not layer.state(0).any()
    x = layer.inputs(len(parents))
    check_paths(rig, layer, 0, parents, 0, x, layer.step(tree(0, 0, parents), x=x), [0, 4])


@shapes
def test_chains_and_trees_share_a_batch(rig, rng, shape):
    layer, one, other = Layer(rig, rng, *shape), TREES["by_levels"], TREES["chain"]
    layer.step(chain(0, 0, 3), chain(2, 0, 1))
    layer.step(tree(2, 1, one[:5], 20), chain(1, 0, 9, [(4, 3)]), tree(0, 3, other, 2))
    layer.step(chain(1, 9, 1), tree(2, 1, one, 20, known=5))
    layer.replay(Replay(0, (2, 3)), Replay(1, ()), Replay(2, (20, 21, 23, 26, 28, 30)))
    layer.replay()
    layer.step(chain(0, 5, 2), tree(1, 10, other, 2), chain(2, 7, 1))
    for slot in range(4):
        layer.state(slot)


def test_a_draft_recalls_what_its_earlier_steps_remembered(rig, rng):
    layer, parents = Layer(rig, rng, *SMALL), (-1, -1, 0, 0, 1, 3)
    layer.step(chain(0, 0, 3), chain(1, 0, 2))
    for known, end in ((0, 2), (2, 5), (5, 6)):
        spans = tree(1, 2, parents[:end], 9, known), tree(0, 3, parents[:end], 0, known)
        layer.step(*spans, drafting=True)


@shapes
def test_a_checkpoint_is_the_state_of_a_chain_that_ends_there(rig, rng, shape):
    layer, lengths = Layer(rig, rng, *shape), (1, 4, 37, 40)
    x, marks = layer.inputs(40), list(zip(lengths, (5, 3, 6, 4), strict=True))
    layer.step(chain(1, 0, 3, marks[:1]), x=x[:3])
    layer.step(chain(2, 0, 2), chain(1, 3, 37, marks[1:]), x=x[1:])
    for start, (length, slot) in zip((0, *lengths), marks, strict=False):
        last = layer.step(chain(0, start, length - start), x=x[start:length])
        np.testing.assert_array_equal(layer.state(slot), layer.state(0), f"after {length}")
    layer.copy(2, 6)
    np.testing.assert_array_equal(layer.step(chain(2, 37, 3), x=x[37:]), last)


def test_a_checkpoint_moves_to_another_executor(rig, rng):
    one, other = (Layer(rig, np.random.default_rng(5), *SMALL) for _ in range(2))
    one.step(chain(0, 0, 6, [(6, 4)]))
    one.copy(3, 4)
    data = one.executor.read_state(3)
    other.executor.write_state(6, data)
    assert other.executor.read_state(6) == data
    other.executor.copy_state(1, 6)
    other.executor.copy_state(6, None)
    assert not other.state(6).any()
    other.executor.copy_state(5, 1)
    assert other.executor.read_state(5) == data


@pytest.mark.parametrize("target", cpus())
def test_the_largest_head_and_the_most_taps(rig, rng):
    layer, parents = Layer(rig, rng, 256, 1, 3, 8), TREES["depth_first"]
    layer.step(chain(0, 0, 5))
    x = layer.inputs(len(parents))
    check_paths(rig, layer, 5, parents, 0, x, layer.step(tree(0, 5, parents), x=x), [4, 8])


@pytest.mark.parametrize("target", [REAL_GPU])
def test_real_sizes(rig, rng):
    layer, parents = Layer(rig, rng, 128, 16, 48, 4), TREES["depth_first"]
    layer.step(chain(0, 0, 70, [(33, 3)]))
    layer.state(3)
    x = layer.inputs(len(parents))
    check_paths(rig, layer, 70, parents, 0, x, layer.step(tree(0, 70, parents), x=x), [4, 8])
