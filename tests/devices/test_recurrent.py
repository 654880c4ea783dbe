"""`Convolve` and `DeltaRule`, over sequences that come and go."""

from dataclasses import replace

import numpy as np
import pytest

from ntransformer.program.batch import Batch, Capacity, Span
from ntransformer.program.ops import Convolve, DeltaRule, Norm
from tests.devices.tolerance import assert_within
from tests.support import reference
from tests.support.devices import Sketch, begin

STEPS = (
    ((0, 0, 1),),
    ((0, 1, 2), (2, 0, 67)),
    ((2, 67, 1), (1, 0, 3), (0, 3, 1)),
    ((2, 0, 5), (1, 3, 1)),
)
"""Each span's state, start and length. The last step gives a used state to a new sequence."""


class Layer:
    def __init__(self, rig, rng, head_size, key_heads, heads, taps):
        sketch, channels = Sketch(32), (2 * key_heads + heads) * head_size
        self.src = sketch.input(channels + heads * (head_size + 2))
        self.weights = [
            rng.normal(0, 0.7, (channels, taps)).astype(np.float32),
            -rng.uniform(0.02, 1, heads).astype(np.float32),
            rng.normal(-1, 1, heads).astype(np.float32),
            rng.uniform(0.5, 1.5, head_size).astype(np.float32),
        ]
        weight, decay, bias, gain = map(sketch.vector, self.weights)
        self.convolve = sketch.add(Convolve(self.src, weight, sketch.value(channels), 0))
        held = (key_heads, heads, decay, bias, Norm(gain, 1e-6), 1)
        dst = sketch.value(heads * head_size)
        self.rule = sketch.add(DeltaRule(self.convolve.dst, self.src, dst, *held))
        states = (channels * (taps - 1), heads * head_size**2)
        self._program = replace(sketch.program(), recurrents=states)
        self._executor = rig.executor(self._program, Capacity(80, 1, 3, 80, 5))
        self._subgraph = rig.bind(self._executor, [self.convolve, self.rule], sketch.stored)

    def step(self, spans, x):
        batch = Batch(tuple(Span((0,) * n, start, (), recurrent=s) for s, start, n in spans))
        begin(self._executor, self._program, batch)
        self._executor.write(self.src, x)
        self._subgraph.run()
        results = [self._executor.read(op.dst) for op in (self.convolve, self.rule)]
        self._executor.finish()
        return results


@pytest.mark.parametrize("shape", [(16, 2, 4, 4), (32, 1, 3, 2), (128, 1, 2, 4)], ids=str)
def test_states_follow_their_sequences(rig, rng, shape):
    layer, states = Layer(rig, rng, *shape), {}
    taps, *held = layer.weights
    for spans in STEPS:
        x = rng.standard_normal((sum(n for *_, n in spans), layer.src.width), np.float32)
        convolved, out = layer.step(spans, x)
        first = 0
        for slot, start, count in spans:
            rows, (earlier, state) = (
                slice(first, first + count),
                states[slot] if start else (None,) * 2,
            )
            given = x[rows].astype(np.float64)
            qkv, earlier = reference.convolve(given[:, : len(taps)], taps, earlier)
            expected, state = reference.delta_rule(layer.rule, qkv, given, *held, state)
            states[slot], first = (earlier, state), rows.stop
            assert_within(convolved[rows], qkv, 1e-5)
            # The norm magnifies the roundings of a head whose result nearly cancels.
            assert_within(out[rows], expected, 1e-3)


def test_chunks_give_the_same_bits(rig, rng):
    layer = Layer(rig, rng, 16, 2, 4, 4)
    x = rng.standard_normal((21, layer.src.width), np.float32)
    whole = layer.step([(0, 0, 21)], x)[1]
    pieces = [layer.step([(1, a, b - a)], x[a:b])[1] for a, b in ((0, 1), (1, 3), (3, 21))]
    np.testing.assert_array_equal(np.vstack(pieces), whole)
