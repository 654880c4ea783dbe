import numpy as np
import pytest

from tests.support.devices import Sketch, begin, capacity_for, chain


@pytest.mark.parametrize("width", [32, 576, 2336])
def test_the_wanted_rows_are_kept_in_order(rig, rng, width):
    sketch = Sketch(width)
    op = sketch.gather()
    sketch.input(32, op.dst)
    program = sketch.program()
    executor = rig.executor(program, capacity_for(40, 40))
    subgraph = executor.bind([op], {})
    for rows, outputs in [(1, [0]), (40, [39]), (40, [7]), (33, [0, 5, 6, 32]), (40, range(40))]:
        x = rng.standard_normal((rows, width), np.float32)
        begin(executor, program, chain(rows, outputs))
        executor.write(op.src, x)
        subgraph.run()
        np.testing.assert_array_equal(executor.read(op.dst), x[list(outputs)])
        executor.write(program.logits, np.zeros((len(outputs), 32), np.float32))
        executor.finish()
