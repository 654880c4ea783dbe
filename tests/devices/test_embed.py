from dataclasses import replace

import numpy as np
import pytest

from ntransformer.formats import quant
from ntransformer.formats.synth.random_blocks import random_rows
from tests.devices.tolerance import F32_ROUNDING, assert_within, block_peaks
from tests.support import reference
from tests.support.devices import Sketch, capacity_for, chain


@pytest.mark.parametrize("type", quant.SUPPORTED, ids=lambda type: type.name)
def test_rows_decode_as_gguf_does(rig, rng, type):
    width = 2304 + max(32, type.block_size) % 256
    sketch = Sketch(width, type)
    executor = rig.executor(sketch.program(), capacity_for(33))
    subgraph = executor.bind(sketch.ops[:1], {})
    for rows in (1, 33, 2):
        data = random_rows(type, rows, width, rng)
        executor.begin(chain(rows), data)
        subgraph.run()
        expected = reference.decode(type, data)
        tolerance = 0 if type.is_float else 4 * F32_ROUNDING * block_peaks(expected, 32)
        assert_within(executor.read(sketch.embedded), expected, tolerance, f"{rows} rows")
        executor.finish()


def test_a_scale(rig, rng):
    sketch, x = Sketch(64), rng.standard_normal((3, 64), np.float32)
    sketch.ops[0] = replace(sketch.ops[0], scale=12.0)
    executor = rig.executor(sketch.program(), capacity_for(3))
    executor.begin(chain(3), x.view(np.uint8))
    executor.bind(sketch.ops[:1], {}).run()
    np.testing.assert_array_equal(executor.read(sketch.embedded), 12 * x)
    executor.finish()


def test_every_finite_half_decodes_exactly(rig):
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(31, 2048)
    sketch = Sketch(2048, quant.F16)
    executor = rig.executor(sketch.program(), capacity_for(31))
    executor.begin(chain(31), halves.view(np.uint8))
    executor.bind(sketch.ops[:1], {}).run()
    assert_within(executor.read(sketch.embedded), halves.astype(np.float64), 0)
    executor.finish()
