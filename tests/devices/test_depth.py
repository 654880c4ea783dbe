"""The ops of Inkling: mixes over the depth, clipped heads, a bias by distance, and convolutions."""

import numpy as np
import pytest

from ntransformer.program import ops
from ntransformer.program.batch import Batch, Capacity, Span
from ntransformer.program.states import History
from tests.devices.test_plain_ops import cases, sources
from tests.devices.test_recurrent import TREES, chain, tree
from tests.devices.tolerance import F32_ROUNDING, assert_within
from tests.support import reference
from tests.support.devices import Sketch, begin


def floats(rng, *shape, deviation=1.0):
    return rng.normal(0, deviation, shape).astype(np.float32)


@pytest.mark.parametrize(("width", "count"), [(32, 0), (2336, 4), (96, 15)])
def test_mix_blocks(rig, rng, width, count):
    sketch, src, *blocks = sources(False, width, *[count * width] * bool(count))
    queries, blocks = floats(rng, 3, width, deviation=2), blocks[0] if count else None
    op = ops.MixBlocks(src, blocks, sketch.vector(queries), sketch.value(width), 2, 1e-2)
    for actual, x, *earlier in cases(rig, rng, sketch, op, 0.7):
        expected = reference.mix_blocks(op, np.float64(x), earlier[0] if count else None, queries)
        assert_within(actual, expected, 256 * F32_ROUNDING)


def test_blend(rig, rng):
    sketch, src, gates = sources(False, 2 * 1184, 2 * 1184)
    for actual, x, g in cases(rig, rng, sketch, ops.Blend(src, gates, sketch.value(1184)), 2):
        sizes = sum(np.hsplit(np.abs(x), 2))
        assert_within(actual, reference.blend(x, np.float64(g)), 8 * F32_ROUNDING * sizes)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(6, 2, 128), (3, 3, 48)])
def test_clip_heads(rig, rng, heads, kv_heads, size):
    sketch, *parts = sources(False, heads * size + 19, kv_heads * size, kv_heads * size)
    gains, dst = floats(rng, heads, size), sketch.value((heads + 2 * kv_heads) * size)
    # About half of the heads are longer than this.
    op = ops.ClipHeads(*parts, sketch.vector(gains), dst, size**0.5, 1e-2, 0.3, 5)
    for actual, *given in cases(rig, rng, sketch, op):
        expected = reference.clip_heads(op, *map(np.float64, given), gains, range(len(actual)))
        assert_within(actual, expected, 32 * F32_ROUNDING * np.abs(expected))


@pytest.mark.parametrize(("heads", "rank", "extent"), [(24, 16, 300), (3, 5, 7)])
def test_distance_bias(rig, rng, heads, rank, extent):
    sketch, src = sources(False, 37 + heads * (rank + 1))
    held, dst = (floats(rng, heads, rank), floats(rng, extent, rank)), heads * (extent + 1)
    op = ops.DistanceBias(src, *map(sketch.vector, held), sketch.value(dst), rank**0.5, 0.3, 5)
    for actual, x in cases(rig, rng, sketch, op):
        expected = reference.distance_bias(op, np.float64(x), *held, range(len(x)))
        assert_within(actual, expected, 32 * rank * F32_ROUNDING)


@pytest.mark.parametrize(("heads", "adds"), [(0, True), (9, False)])
def test_a_convolution_that_joins_its_input(rig, rng, heads, adds):
    sketch, width = Sketch(32), 288
    src, residual, taps = (
        sketch.input(width + 4 * heads),
        sketch.input(width),
        floats(rng, width, 4),
    )
    held = sketch.vector(taps), sketch.value(width), sketch.recurrent(History(width, 3))
    op = sketch.add(ops.Convolve(src, *held, 1, 0.4, heads, residual if adds else None))
    for value in (src, residual, op.dst):
        sketch.gather(value)
    program, states = sketch.program(), reference.RecurrentStates()
    executor = rig.executor(program, Capacity(48, 1, 2, 64, 0, states=2, journal=16))
    subgraph = rig.bind(executor, [op], sketch.stored)
    steps: list[tuple[Span, ...]] = [(chain(0, 0, 1),), (chain(0, 1, 21), chain(1, 0, 2))]
    steps += [(tree(0, 22, TREES["depth_first"]), chain(1, 2, 1))]
    for batch in map(Batch, steps):
        x, beside = floats(rng, batch.rows, src.width), floats(rng, batch.rows, width)
        begin(executor, program, batch)
        executor.write(src, x)
        executor.write(residual, beside)
        subgraph.run()
        sums = states.run(0, batch, lambda at, s, x=x: reference.convolution(op, x[at], taps, s))
        assert_within(executor.read(op.dst), sums + beside * adds, 1e-5)
        executor.finish()
