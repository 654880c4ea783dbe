import numpy as np
import pytest

from ntransformer.program.batch import Batch, Capacity, Span
from ntransformer.program.ops import Rope, RopeTable
from tests.devices.tolerance import F32_ROUNDING, assert_within
from tests.support import reference
from tests.support.devices import Sketch, begin, pages_for

CONTEXT = 131072


@pytest.mark.parametrize(
    ("dims", "base", "scale", "has_factors", "yarn"),
    [
        (64, 1e4, 1.0, False, ()),
        (128, 5e5, 1.0, True, ()),
        (20, 1e6, 0.25, False, ()),
        (256, 1e4, 0.3, True, ()),
        (64, 1.5e5, 1 / 32, False, ((8.1, 17.4), 1.35)),
    ],
)
def test_rotations(rig, rng, dims, base, scale, has_factors, yarn):
    sketch = Sketch(32)
    factors = rng.uniform(1, 8, dims // 2).astype(np.float32) if has_factors else None
    rope = Rope(dims, base, scale, sketch.vector(factors) if has_factors else None, *yarn)
    op = sketch.add(RopeTable(rope, sketch.value(dims)))
    program, pages = sketch.program(), pages_for(CONTEXT)
    executor = rig.executor(program, Capacity(64, 1, 4, CONTEXT, 4 * pages))
    subgraph = rig.bind(executor, [op], sketch.stored)

    def span(index, start, count, parents=None):
        own = range(index * pages, index * pages + pages_for(start + count))
        return Span((0,) * count, start, tuple(own), parents)

    tree = span(3, 8190, 5, (-1, 0, 0, -1, 2))
    for spans in [
        (span(0, 0, 1),),
        (span(0, 0, 35), span(1, 100_003, 1), span(2, CONTEXT - 3, 3), tree),
    ]:
        batch = Batch(spans)
        begin(executor, program, batch)
        subgraph.run()
        positions = reference.positions(batch)
        # The angle may be formed in F32: a power, a quotient and two products. Then its sine.
        radians = reference.turns(rope, positions, factors).repeat(2, axis=1)
        allowed = 4 * F32_ROUNDING * (radians + 1) * rope.magnitude
        assert_within(executor.read(op.dst), reference.angles(rope, positions, factors), allowed)
        executor.finish()
