"""`Index`, and `Attention` over the tokens that it chooses."""

import functools

import numpy as np
import pytest

from ntransformer.program.batch import Batch, Capacity, Span
from ntransformer.program.ops import Attention, Index, Rope, RopeTable, StoreKv
from ntransformer.program.states import KvState
from tests.devices import tolerance
from tests.devices.test_attention import both_kv_types, random_tree
from tests.support import reference
from tests.support.devices import REAL_GPU, Sketch, begin, pages_for, slow_if_emulated


class Layer:
    """The indexer's inputs are integers, and do not turn, so that its scores and ties are exact."""

    def __init__(
        self, rig, rng, kv_type="f16", *, budget=8, block=4, index_heads=4, heads=6, kv_heads=2,
        index_size=32, head_size=64, sequences=1, context=160, rows=40,
    ):  # fmt: skip
        sketch, self._rng, self._kv_type = Sketch(32), rng, kv_type
        self._rope, keys = Rope(16, 1e4), KvState(1, index_size, latent=index_size)
        angles, still = (sketch.add(RopeTable(self._rope, sketch.value(16))).dst for _ in "ab")
        own = sketch.input((index_heads + 1) * index_size)
        store = sketch.add(StoreKv(own, still, sketch.value(0), index_heads, keys, 0))
        dst = sketch.value(budget + block)
        self._index = sketch.add(Index(own, still, dst, index_heads, keys, 0, block))
        qkv, kv = sketch.input((heads + 2 * kv_heads) * head_size), KvState(kv_heads, head_size)
        mixed = sketch.value(heads * head_size)
        op = Attention(qkv, angles, mixed, heads, kv, 1, head_size**-0.5, chosen=dst)
        self._attention = sketch.add(op)
        self._store = StoreKv(qkv, angles, store.dst, heads, kv, 1)
        self._program = sketch.program()
        self._pages = rng.permutation(sequences * pages_for(context)).reshape(sequences, -1)
        capacity = Capacity(rows, 1, sequences, context, self._pages.size, kv_type)
        self._executor = executor = rig.executor(self._program, capacity)
        self._runs = [rig.bind(executor, [each], {}) for each in (store, self._index, op)]
        self._only_stores = rig.bind(executor, [self._store], {})
        self._caches = reference.KvCache(), reference.KvCache()

    def span(self, start, count, sequence=0, parents=None):
        pages = self._pages[sequence, : pages_for(start + count)]
        return Span((0,) * count, start, tuple(pages.tolist()), parents)

    def step(self, *spans, verify=True):
        batch, executor, index, op = Batch(spans), self._executor, self._index, self._attention
        own = self._rng.integers(-1, 2, (batch.rows, index.qkv.width)).astype(np.float32)
        queries = index.heads * index.kv.head_size
        own[:, queries::32] = 127  # So that Q8_0 holds the keys as they are.
        own[:, :queries:32] = 0
        still = reference.angles(self._rope, np.zeros(batch.rows))
        begin(executor, self._program, batch)
        executor.write(index.angles, still.astype(np.float32))
        executor.write(index.qkv, own)
        self._caches[0].store(index, batch, own, still)
        self._runs[0].run()
        if verify:
            self._runs[1].run()
            chosen = self._caches[0].index(index, batch, own, still)
            np.testing.assert_array_equal(executor.read(index.dst), chosen)

        rotation = reference.angles(self._rope, reference.positions(batch)).astype(np.float32)
        qkv = self._rng.standard_normal((batch.rows, op.qkv.width), np.float32)
        executor.write(op.angles, rotation)
        executor.write(op.qkv, qkv)
        (self._runs[2] if verify else self._only_stores).run()
        queries = self._caches[1].store(op, batch, qkv.astype(np.float64), rotation)
        if verify:
            each = functools.partial(self._caches[1].each_head, op, batch, queries, chosen=chosen)
            error = each(functools.partial(tolerance.attention, self._kv_type))
            tolerance.assert_within(executor.read(op.dst), each(), error, f"{batch.rows} rows")
        executor.finish()

    def fill(self, length, rows):
        for start in range(0, length, rows):
            self.step(self.span(start, min(rows, length - start)), verify=False)


@both_kv_types
@pytest.mark.parametrize("index_size", [32, *slow_if_emulated(128)])
def test_chains_within_the_budget_and_past_it(rig, rng, kv_type, index_size):
    layer, start = Layer(rig, rng, kv_type, index_size=index_size), 0
    for count in (1, 2, 7, 1, 1, 1, 22, 1, 3):
        layer.step(layer.span(start, count))
        start += count


def test_a_tree_has_blocks_along_each_path(rig, rng):
    layer, parents = Layer(rig, rng, sequences=2), (-1, 0, 0, 2, 1, 3, 5, 4, 6, 8, 7, 9)
    layer.step(layer.span(0, 9), layer.span(0, 21, 1), verify=False)
    layer.step(layer.span(9, 5, 0, parents[:5]), layer.span(21, 1, 1))
    layer.step(layer.span(22, 9, 1, random_tree(rng, 9)), layer.span(14, 7, 0, parents))


@pytest.mark.parametrize(
    ("shape", "depth"),
    [
        ({"budget": 600, "heads": 12, "kv_heads": 1}, 1000),
        *slow_if_emulated(
            ({"budget": 64, "block": 2, "index_heads": 7, "heads": 2, "head_size": 32}, 8300),
            ({"budget": 32, "block": 16, "index_heads": 1, "heads": 20, "kv_heads": 1}, 100),
        ),
    ],
    ids=["several ranges", "more blocks than one round holds", "odd sizes"],
)
def test_at_depth(rig, rng, shape, depth):
    layer = Layer(rig, rng, context=depth + 16, rows=512, **shape)
    layer.fill(depth, 512)
    layer.step(layer.span(depth, 1))
    layer.step(layer.span(depth + 1, 3))


@both_kv_types
def test_few_rows_share_out_the_scoring(rig, rng, kv_type):
    """Even the emulated card has more multiprocessors than two rows need."""
    layer = Layer(rig, rng, kv_type, block=2, heads=2, head_size=32, sequences=2, context=1200)
    layer.fill(1100, 40)
    layer.step(layer.span(0, 30, 1), verify=False)
    layer.step(layer.span(1100, 1))
    layer.step(layer.span(30, 1, 1), layer.span(1101, 1))
    layer.step(layer.span(1102, 2))
    layer.step(layer.span(1104, 2, 0, (-1, -1)))


@pytest.mark.parametrize("target", [REAL_GPU])
@both_kv_types
@pytest.mark.parametrize("index_size", [128, 256])
def test_real_sizes(rig, rng, kv_type, index_size):
    sizes = {"budget": 2048, "index_size": index_size, "heads": 24, "head_size": 256}
    layer = Layer(rig, rng, kv_type, **sizes, context=20_100, rows=4096)
    layer.fill(20_000, 4096)
    layer.step(layer.span(20_000, 1))
    layer.step(layer.span(20_001, 70))
