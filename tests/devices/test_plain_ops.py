"""The ops that run as they are where they cannot be folded, and those of the mailbox."""

import numpy as np
import pytest

from ntransformer.program.mailbox import Mailbox
from ntransformer.program.ops import (
    Activate,
    Activation,
    Add,
    Concatenate,
    Norm,
    Receive,
    RmsNorm,
    Scale,
    Send,
    inputs,
)
from ntransformer.storage.memory import view
from tests.devices import tolerance
from tests.devices.tolerance import F32_ROUNDING, assert_within
from tests.support import reference
from tests.support.devices import Sketch, begin, capacity_for, chain

both_kinds_of_rows = pytest.mark.parametrize("per_output", [False, True], ids=["tokens", "outputs"])


def sources(per_output, *widths):
    sketch = Sketch(32)
    first = sketch.gather().dst if per_output else None
    return sketch, *(sketch.input(width, first) for width in widths)


def cases(rig, rng, sketch, op, deviation=1):
    """Yields the op's result and its inputs, for one row and for several."""
    sketch.add(op)
    sketch.input(32, sketch.gather().dst)
    program = sketch.program()
    executor = rig.executor(program, capacity_for(19, 5))
    subgraph = rig.bind(executor, [op], sketch.stored)
    for rows, outputs in ((1, [0]), (19, [0, 3, 4, 9, 18])):
        begin(executor, program, chain(rows, outputs))
        count = len(outputs) if op.dst.per_output else rows
        given = [rng.normal(0, deviation, (count, v.width)).astype(np.float32) for v in inputs(op)]
        for value, x in zip(inputs(op), given, strict=True):
            executor.write(value, x)
        subgraph.run()
        yield executor.read(op.dst), *given
        executor.write(program.logits, np.zeros((len(outputs), 32), np.float32))
        executor.finish()


@both_kinds_of_rows
@pytest.mark.parametrize("width", [32, 2336])
def test_rms_norm(rig, rng, per_output, width):
    sketch, src = sources(per_output, width)
    gains = rng.uniform(0.5, 1.5, width).astype(np.float32)
    op = RmsNorm(src, sketch.value(width, per_output), Norm(sketch.vector(gains), 1e-2))
    for actual, x in cases(rig, rng, sketch, op, 0.3):
        expected = reference.rms_norm(x.astype(np.float64), gains, 1e-2)
        assert_within(actual, expected, 32 * F32_ROUNDING * np.abs(expected))


@both_kinds_of_rows
def test_add(rig, rng, per_output):
    sketch, *terms = sources(per_output, 1184, 1184)
    for actual, x, y in cases(rig, rng, sketch, Add(*terms, sketch.value(1184, per_output))):
        np.testing.assert_array_equal(actual, x + y)


@both_kinds_of_rows
@pytest.mark.parametrize("width", [1, 1184])
def test_scale(rig, rng, per_output, width):
    sketch, src = sources(per_output, width)
    for actual, x in cases(rig, rng, sketch, Scale(src, sketch.value(width, per_output), 0.22)):
        np.testing.assert_array_equal(actual, x * np.float32(0.22))


@pytest.mark.parametrize("activation", Activation, ids=lambda activation: activation.name)
@pytest.mark.parametrize(("per_output", "width", "deviation"), [(False, 1184, 4), (True, 37, 60)])
def test_activate(rig, rng, activation, per_output, width, deviation):
    sketch, src = sources(per_output, 2 * width)
    op = Activate(src, sketch.value(width, per_output), activation)
    for actual, x in cases(rig, rng, sketch, op, deviation):
        halves = np.hsplit(x.astype(np.float64), 2)
        allowed = tolerance.activated(activation, halves, 8 * F32_ROUNDING * (np.abs(halves) + 1))
        assert_within(actual, reference.activate(activation, *halves), allowed)


@both_kinds_of_rows
def test_concatenate(rig, rng, per_output):
    sketch, *parts = sources(per_output, 96, 1184)
    op = Concatenate(*parts, sketch.value(96 + 1184, per_output))
    for actual, left, right in cases(rig, rng, sketch, op):
        np.testing.assert_array_equal(actual, np.hstack([left, right]))


def test_rows_pass_through_the_mailbox(rig, rng):
    width, most = 1184, 6
    sketch, src = sources(False, width)
    send = sketch.add(Send(src, sketch.value(0)))
    receive = sketch.add(Receive(sketch.value(width)))
    program, layout = sketch.program(), Mailbox.of(most, width)
    address = rig.device.allocate_mapped(layout.nbytes)
    box = view(address, layout.nbytes)
    parts = (
        (layout.inputs, layout.results) if rig.target.is_cuda else (layout.results, layout.inputs)
    )
    outgoing, incoming = (np.ndarray((most, width), np.float32, box, at) for at in parts)
    executor = rig.executor(program, capacity_for(most))
    sending, receiving = (executor.bind([op], layout.addresses(address)) for op in (send, receive))
    for rows in (most, 1, 4):
        sent, answer = rng.standard_normal((2, rows, width), np.float32)
        outgoing[:] = -7
        begin(executor, program, chain(rows))
        executor.write(src, sent)
        sending.run()
        executor.fence().wait()
        np.testing.assert_array_equal(outgoing[:rows], sent)
        assert (outgoing[rows:] == -7).all()
        incoming[:rows] = answer
        receiving.run()
        np.testing.assert_array_equal(executor.read(receive.dst), answer)
        executor.finish()
