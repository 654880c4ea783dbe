"""The ops around attention: `QkNorm` before it and `Gate` after it."""

import numpy as np
import pytest

from ntransformer.program.ops import Gate, Norm, QkNorm
from ntransformer.program.states import KvState
from tests.devices.tolerance import F32_ROUNDING, assert_within
from tests.support import reference
from tests.support.devices import Sketch, run_alone


@pytest.mark.parametrize(
    ("head_size", "halves", "normed", "gated"),
    [(64, 64, False, False), (128, 128, True, False), (80, 20, True, True), (256, 0, True, True)],
)
def test_qk_norm(rig, rng, head_size, halves, normed, gated):
    sketch, heads, kv = Sketch(32), 3, KvState(1, head_size)
    gains = rng.uniform(0.5, 1.5, (2, head_size)).astype(np.float32)
    norms = [Norm(sketch.vector(gain), 1e-2) if normed else None for gain in gains]
    src = sketch.input((heads * (1 + gated) + 2) * head_size)
    op = sketch.add(QkNorm(src, sketch.value(5 * head_size), heads, kv, halves, *norms, gated))
    for rows in (1, 19):
        x = rng.standard_normal((rows, src.width), np.float32)
        expected = reference.qk_norm(op, x.astype(np.float64), *gains)
        allowed = 32 * F32_ROUNDING * np.abs(expected)
        assert_within(run_alone(rig, sketch, op, {src: x}), expected, allowed)


def test_gate(rig, rng):
    sketch, head_size = Sketch(32), 80
    gates, src = sketch.input(10 * head_size), sketch.input(4 * head_size)
    op = sketch.add(Gate(src, gates, sketch.value(src.width), head_size))
    given = {
        value: rng.normal(0, 40, (5, value.width)).astype(np.float32) for value in (src, gates)
    }
    expected = reference.gate(op, *(x.astype(np.float64) for x in given.values()))
    assert_within(
        run_alone(rig, sketch, op, given), expected, 4 * F32_ROUNDING * np.abs(given[src])
    )
