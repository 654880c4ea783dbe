"""`Route`, `Experts` and `CombineExperts`."""

from dataclasses import replace

import numpy as np
import pytest

from ntransformer.formats.quant import F16, MXFP4, Q4_K, Q6_K, Q8_0
from ntransformer.formats.synth.random_blocks import random_rows
from ntransformer.formats.tensor import Tensor
from ntransformer.program.batch import Routing
from ntransformer.program.ops import (
    Activation,
    CombineExperts,
    Experts,
    Norm,
    Route,
    Stack,
    pointer_table,
    vectors,
)
from tests.devices import tolerance
from tests.devices.tolerance import F32_ROUNDING, assert_within
from tests.support import reference
from tests.support.devices import (
    REAL_GPU,
    Sketch,
    begin,
    capacity_for,
    chain,
    run_alone,
    slow_if_emulated,
)


def router(experts, used, bias=None, **settings):
    sketch = Sketch(32)
    logits = sketch.input(experts)
    held = None if bias is None else sketch.vector(bias)
    op = Route(logits, sketch.embedded, sketch.value(2 * used), 0, bias=held, **settings)
    return sketch, sketch.add(op)


@pytest.mark.parametrize(
    ("experts", "used", "biased", "settings"),
    [
        (8, 2, False, {}),
        (60, 4, False, {"normalized": False}),
        (160, 8, True, {"sigmoid": True, "scale": 2.5}),
        (512, 10, True, {}),
        (256, 8, True, {"sigmoid": True, "groups": 8, "groups_used": 4}),
        (12, 3, False, {"groups": 6, "groups_used": 2}),
        (16, 16, False, {"sigmoid": True, "normalized": False}),
    ],
)
def test_routes(rig, rng, experts, used, biased, settings):
    bias = rng.normal(0, 0.05, experts).astype(np.float32) if biased else None
    sketch, op = router(experts, used, bias, **settings)
    logits = rng.normal(0, 2, (7, experts)).astype(np.float32)
    logits[0] = 1
    expected = reference.route(op, logits.astype(np.float64), bias)
    actual = run_alone(rig, sketch, op, {op.logits: logits})
    np.testing.assert_array_equal(actual[:, :used], expected[:, :used])
    assert_within(actual, expected, 64 * F32_ROUNDING * expected)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_broken_router_gives_real_experts_and_weights_that_show_it(rig, sigmoid):
    sketch, op = router(40, 4, sigmoid=sigmoid)
    choices = run_alone(rig, sketch, op, {op.logits: np.full((2, 40), np.nan, np.float32)})
    assert all(len(set(row) & set(range(40))) == 4 for row in choices[:, :4])
    assert np.isnan(choices[:, 4:]).all()


def test_imposed_routing(rig, rng):
    sketch, op = router(24, 3)
    op = sketch.ops[-1] = replace(op, layer=1)
    for layer in range(2):
        stack = Stack(Tensor("unused", F16, (24, 32, 32)), 32)
        sketch.add(Experts(op.src, op.dst, sketch.value(96), stack, stack, stack, layer))
    logits = rng.standard_normal((5, 24), np.float32)
    chosen = rng.random((2, 5, 24)).argsort(-1)[..., :3].astype(np.int32)
    batch = replace(chain(5), routing=Routing(chosen, chosen))
    expected = reference.route(op, logits.astype(np.float64), imposed=chosen[1])
    actual = run_alone(rig, sketch, op, {op.logits: logits}, batch)
    assert_within(actual, expected, 64 * F32_ROUNDING * expected)


@pytest.mark.parametrize("present", [(), ("residual",), ("shared", "shared_gate"), ("shared",)])
def test_combining(rig, rng, present):
    sketch, width, used = Sketch(32), 288, 3
    widths = {"results": used * width, "choices": 2 * used}
    widths |= {name: 1 if name == "shared_gate" else width for name in present}
    values = {name: sketch.input(size) for name, size in widths.items()}
    op = sketch.add(CombineExperts(dst=sketch.value(width), layer=0, scale=0.22, **values))
    given = {name: rng.standard_normal((6, size), np.float32) for name, size in widths.items()}
    expected = reference.combine_experts(
        op, **{name: x.astype(np.float64) for name, x in given.items()}
    )
    actual = run_alone(rig, sketch, op, {values[name]: x for name, x in given.items()})
    assert_within(actual, expected, 64 * F32_ROUNDING)


class Mixture:
    def __init__(
        self, rig, rng, types, width, hidden, count, used, rows, activation=Activation.SILU
    ):
        biased = activation == Activation.CLAMPED
        self._rig, self._rng, sketch = rig, rng, Sketch(width)
        # Large enough for many a value to be clamped.
        self._gains = rng.uniform(0.5, 1.5, width).astype(np.float32) * (5 if biased else 1)
        shapes, self._matrices, self._biases, stacks = ((hidden, width),) * 2, [], [], []
        self._entries = np.empty((count, 3), np.uint64)
        for column, (type, shape) in enumerate(zip(types, (*shapes, (width, hidden)), strict=True)):
            data = random_rows(type, count * shape[0], shape[1], rng, shape[1] ** -0.5)
            self._entries[:, column] = rig.place(data) + np.arange(count) * (data.nbytes // count)
            self._matrices.append(reference.decode(type, data).reshape(count, *shape))
            self._biases.append(rng.standard_normal((count, shape[0]), np.float32) * biased)
            bias = sketch.vector(self._biases[-1]) if biased else None
            stacks.append(Stack(Tensor(f"{column}", type, (count, *shape)), shape[0], bias=bias))
        choices, norm = sketch.input(2 * used), Norm(sketch.vector(self._gains), 1e-5)
        dst = sketch.value(used * width)
        self.op = sketch.add(Experts(sketch.embedded, choices, dst, *stacks, 0, norm, activation))
        self._program = sketch.program()
        self._executor = rig.executor(self._program, capacity_for(rows))
        self._vectors = {t.name: rig.place(sketch.stored[t.name]) for t in vectors(self.op)}

    def inputs(self, rows):
        """The first experts are chosen far more often than the last."""
        op = self.op
        keys = self._rng.gumbel(size=(rows, op.count)) - np.linspace(0, 4, op.count)
        choices = np.hstack([np.argsort(-keys)[:, : op.used], np.ones((rows, op.used))])
        return self._rng.standard_normal((rows, op.src.width), np.float32), choices

    def run(self, x, choices, *waves):
        """Each wave is the experts at hand."""
        op, executor = self.op, self._executor
        begin(executor, self._program, chain(len(x)))
        executor.write(op.src, x)
        executor.write(op.choices, choices.astype(np.float32))
        executor.write(op.dst, np.full((len(x), op.dst.width), -7, np.float32))
        for wave in waves or [range(op.count)]:
            entries = self._entries * np.isin(np.arange(op.count), wave)[:, None]
            table = {pointer_table(0): self._rig.place(entries, aligned=True)}
            executor.bind([op], self._vectors | table).run()
        results = executor.read(op.dst)
        executor.finish()
        return results.reshape(len(x), op.used, -1)

    def check(self, rows):
        op, (x, choices) = self.op, self.inputs(rows)
        actual = self.run(x, choices)
        x = reference.rms_norm(x.astype(np.float64), self._gains, 1e-5)
        for expert in np.unique(choices[:, : op.used]).astype(int):
            where = np.nonzero(choices[:, : op.used] == expert)
            (gate, gate_error), (up, up_error) = (
                self._times(i, expert, x[where[0]]) for i in (0, 1)
            )
            expected, error = self._times(2, expert, reference.activate(op.activation, gate, up))
            hidden_error = tolerance.activated(op.activation, (gate, up), (gate_error, up_error))
            error += np.sqrt(hidden_error**2 @ (self._matrices[2][expert] ** 2).T)
            assert_within(actual[where], expected, error, f"{rows} rows, expert {expert}")

    def _times(self, matrix, expert, x):
        w, type = self._matrices[matrix][expert], self.op.stacks[matrix].tensor.type
        error = tolerance.product(self._rig.target, type, np.vstack([x, x]), w)[: len(x)]
        return x @ w.T + self._biases[matrix][expert], error


@pytest.mark.parametrize(
    ("types", "width", "hidden", "activation"),
    [
        ((Q8_0, Q8_0, Q8_0), 256, 96, Activation.SILU),
        ((MXFP4, MXFP4, MXFP4), 160, 160, Activation.CLAMPED),
        ((F16, F16, F16), 96, 64, Activation.SILU),
        ((F16, F16, F16), 96, 64, Activation.GELU),
        *slow_if_emulated(
            ((Q4_K, Q4_K, Q6_K), 256, 256, Activation.SILU),
            ((MXFP4, Q8_0, MXFP4), 160, 160, Activation.CLAMPED),
            ((Q8_0, Q8_0, Q8_0), 256, 96, Activation.GELU),
        ),
    ],
    ids=["Q8_0", "gpt-oss", "F16", "F16-gelu", "Q4_K_M", "mixed", "Q8_0-gelu"],
)
def test_experts(rig, rng, types, width, hidden, activation):
    mixture = Mixture(rig, rng, types, width, hidden, 7, 3, 45, activation)
    for rows in (1, 3, 45):
        mixture.check(rows)


@pytest.mark.parametrize("rows", [2, 130])
def test_experts_that_are_not_at_hand_are_left_for_later(rig, rng, rows):
    mixture = Mixture(rig, rng, (Q8_0,) * 3, 256, 96, 4, 2, rows)
    x, choices = mixture.inputs(rows)
    whole, some = mixture.run(x, choices), mixture.run(x, choices, [0, 3])
    at_hand = np.isin(choices[:, :2], [0, 3])[..., None]
    np.testing.assert_array_equal(some, np.where(at_hand, whole, -7))
    np.testing.assert_array_equal(mixture.run(x, choices, [2], [], [0, 3], [1]), whole)
    mixture.check(rows)


@pytest.mark.parametrize("target", [REAL_GPU])
def test_real_sizes(rig, rng):
    mixture = Mixture(rig, rng, (Q8_0,) * 3, 2048, 768, 12, 8, 200)
    for rows in (1, 200):
        mixture.check(rows)
