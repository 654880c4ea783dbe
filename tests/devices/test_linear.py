"""Each case binds one Linear and runs it at several row counts, which pick different kernels."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from ntransformer.devices.cuda import head_linear, linear, tilings
from ntransformer.devices.cuda.gpu import Traits
from ntransformer.formats import quant
from ntransformer.formats.quant import BF16, F16, F32, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0
from ntransformer.formats.synth.random_blocks import random_rows
from ntransformer.formats.tensor import Tensor
from ntransformer.program.ops import Activation, HeadLinear, Linear, Norm, Value
from tests.devices import tolerance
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

ALL_ROWS = (1, 2, 3, 4, 5, 8, 9, 17, 33, 65, 130)
SOME_ROWS = (1, 4, 33)
EPSILON = 1e-5
DISTINCT_ROWS = 149
"""A taller matrix repeats its rows in a random order, which keeps the reference cheap."""


def names(value):
    if isinstance(value, tuple):
        return "+".join(str(names(item)) for item in value)
    return getattr(value, "name", value)


def exact(rng, rows, columns, block):
    """Integers up to 127 times a power of two a block, which int8 holds without loss.

    With nothing lost to quantization the tolerance is far below one step of any weight.
    """
    x = rng.integers(-127, 128, (rows, columns // 32, 32))
    np.put_along_axis(x, rng.integers(0, 32, (*x.shape[:2], 1)), rng.choice([-127, 127]), axis=2)
    exponents = rng.integers(0, 3, (rows, columns // block)).repeat(block, axis=1)
    # In the smallest rows, the norm's epsilon outweighs the mean square.
    return x.reshape(rows, columns) * 2.0 ** (exponents + rng.integers(-18, -5, (rows, 1)))


def gaussian(rng, rows, columns, block):
    return rng.standard_normal((rows, columns)) * rng.uniform(0.5, 2, (rows, 1))


def outliers(rng, rows, columns, block):
    """A few channels far above the rest, as in real models, and a block of zeros."""
    x = gaussian(rng, rows, columns, block)
    x[:, rng.integers(0, columns, 3)] *= 300
    x[::2, :block] = 0
    return x


def beyond_f16(rng, rows, columns, block):
    """Values, scales and sums that would all overflow F16. A last row of zeros has no scale."""
    x = (gaussian(rng, rows, columns, block) + 0.5) * 1e7
    x[1:][-1:] = 0
    return x


def check(
    rig, rng, types, outputs, columns, row_counts, inputs=exact,
    *, norm=False, activation=None, residual=False, per_output=False, biased=(), scale=1.0,
):  # fmt: skip
    sketch, decoded, weights = Sketch(columns), [], []
    for type, count in zip(types, outputs, strict=True):
        data = random_rows(type, min(count, DISTINCT_ROWS), columns, rng, columns**-0.5)
        order = rng.permutation(count) % DISTINCT_ROWS
        decoded.append((type, reference.decode(type, data), order))
        weights.append(sketch.matrix(type, data[order]))
    block = max(tolerance.activation_block(rig.target, type) for type in types)
    gains = rng.choice([-1.0, 1.0], columns)
    if inputs is exact:
        gains *= 2.0 ** rng.integers(-1, 2, columns // block).repeat(block)
    else:
        gains *= rng.uniform(0.5, 1.5, columns).astype(np.float32)

    width = outputs[0] if activation else sum(outputs)
    src = sketch.gather().dst if per_output else sketch.embedded
    added = sketch.input(width, src) if residual else None
    normed = Norm(sketch.vector(gains), EPSILON) if norm else None
    dst = sketch.value(width, per_output)
    biases = [
        rng.standard_normal(n, np.float32) * (i in biased) for i, n in enumerate(outputs) if biased
    ]
    held = tuple(sketch.vector(bias) if bias.any() else None for bias in biases)
    op = sketch.add(Linear(src, tuple(weights), dst, normed, activation, added, held, scale))
    program, most = sketch.program(), max(row_counts)
    capacity = capacity_for(most + 3, most) if per_output else capacity_for(most)
    executor = rig.executor(program, capacity)
    subgraph = rig.bind(executor, [op], sketch.stored)

    for rows in row_counts:
        x = inputs(rng, rows, columns, block).astype(np.float32)
        base = rng.standard_normal((rows, width), np.float32) if residual else None
        begin(executor, program, chain(rows + 3, range(rows)) if per_output else chain(rows))
        executor.write(src, x)
        if residual:
            executor.write(added, base)
        subgraph.run()
        actual = executor.read(dst)
        np.testing.assert_array_equal(executor.read(src), x, "the input was overwritten")

        x = x.astype(np.float64)
        x = reference.rms_norm(x, gains, EPSILON) if norm else x
        products = [(x @ w.T)[:, order] for _, w, order in decoded]
        errors = [
            tolerance.product(rig.target, type, x, w, inputs is exact)[:, order]
            for type, w, order in decoded
        ]
        for product, error, bias in zip(products, errors, biases, strict=False):
            product += bias
            error += 2 * tolerance.F32_ROUNDING * np.abs(product)
        expected = reference.combine(op, products, base)
        allowed = tolerance.combined(op, products, errors, expected)
        tolerance.assert_within(actual, expected, allowed, f"{rows} rows")
        executor.finish()


LAYOUTS = (F16, Q8_0, Q4_K, Q6_K, quant.IQ2_XS)
"""Floats, small blocks, large ones with offsets and with two scales, and a codebook."""
OTHER_TYPES = [type for type in quant.SUPPORTED if type not in LAYOUTS]


@pytest.mark.parametrize("type", [*LAYOUTS, *slow_if_emulated(*OTHER_TYPES)], ids=names)
def test_every_type(rig, rng, type):
    columns = {256: 768, 128: 640, 64: 576}.get(type.block_size, 608)
    check(rig, rng, (type,), (75,), columns, (1, 3, 33))
    check(rig, rng, (type,), (75,), columns, (1, 33), gaussian)


@pytest.mark.parametrize("type", [F16, Q8_0], ids=names)
def test_biases_and_a_scale(rig, rng, type):
    settings = {"norm": True, "residual": True, "biased": (0, 2, 3), "scale": 0.22}
    check(rig, rng, (type,) * 4, (37, 16, 21, 1), 512, SOME_ROWS, **settings)


@pytest.mark.parametrize("type", [F16, Q8_0, *slow_if_emulated(Q4_K, Q6_K)], ids=names)
def test_every_row_count(rig, rng, type):
    check(rig, rng, (type,), (141,), 512, ALL_ROWS, norm=True, residual=True)


@pytest.mark.parametrize("inputs", [outliers, beyond_f16], ids=lambda inputs: inputs.__name__)
@pytest.mark.parametrize("type", [F16, Q8_0, *slow_if_emulated(Q4_K)], ids=names)
def test_large_activations(rig, rng, type, inputs):
    check(rig, rng, (type,), (37,), 512, ALL_ROWS, inputs)
    check(rig, rng, (type,), (37,), 512, SOME_ROWS, inputs, norm=True, residual=True)


@pytest.mark.parametrize(
    ("type", "columns", "outputs"),
    [
        (F16, 32, 1), (F32, 96, 33), (F32, 96, 515), (BF16, 2304, 7), (F16, 576, 259),
        (Q8_0, 96, 1031), (Q8_0, 576, 259), (Q4_K, 2304, 67),
        *slow_if_emulated(
            (Q8_0, 32, 1), (Q8_0, 2304, 17),
            (Q4_0, 32, 3), (Q5_0, 96, 15), (Q5_0, 576, 129), (quant.MXFP4, 96, 31),
            (quant.Q1_0, 128, 3), (quant.Q1_0, 2432, 17), (quant.Q2_0, 64, 5),
            (quant.Q2_0, 2368, 33), (quant.NVFP4, 64, 31), (quant.NVFP4, 1216, 17),
            (Q4_K, 256, 1), (Q6_K, 256, 515), (Q6_K, 2304, 9), (Q4_K, 14336, 5),
        ),
    ],
    ids=names,
)  # fmt: skip
def test_awkward_sizes(rig, rng, type, columns, outputs):
    check(rig, rng, (type,), (outputs,), columns, (1, 3, 33))


@pytest.mark.parametrize(
    ("types", "outputs", "columns"),
    [
        ((Q8_0, Q8_0, Q8_0), (192, 64, 64), 576),
        *slow_if_emulated(
            ((Q4_K, Q4_K, Q6_K), (144, 48, 48), 512),
            ((Q5_0, Q8_0, Q5_0), (67, 19, 21), 96),
            ((Q4_K, F16, Q8_0), (80, 16, 16), 256),
        ),
    ],
    ids=names,
)
def test_weights_side_by_side(rig, rng, types, outputs, columns):
    check(rig, rng, types, outputs, columns, SOME_ROWS, norm=True)
    check(rig, rng, types, outputs, columns, SOME_ROWS, gaussian, norm=True)


@pytest.mark.parametrize(
    "types",
    [(F16, F16), (Q8_0, Q8_0), (F16, Q8_0), *slow_if_emulated(((Q4_K, Q4_K),), ((Q4_K, Q6_K),))],
    ids=names,
)
def test_gated(rig, rng, types):
    row_counts = ALL_ROWS if types == (Q8_0, Q8_0) else SOME_ROWS
    check(rig, rng, types, (139, 139), 512, row_counts, norm=True, activation=Activation.SILU)
    check(rig, rng, types, (64, 64), 512, SOME_ROWS, beyond_f16, activation=Activation.SILU)


@pytest.mark.parametrize("activation", [Activation.GELU, Activation.CLAMPED], ids=names)
@pytest.mark.parametrize(
    "types", [(Q8_0, Q8_0), *slow_if_emulated(((F16, F16),), ((F16, Q8_0),))], ids=names
)
def test_other_activations(rig, rng, types, activation):
    """The outliers take both gates and values past the clamp."""
    check(rig, rng, types, (43, 43), 512, SOME_ROWS, gaussian, norm=True, activation=activation)
    check(rig, rng, types, (43, 43), 512, SOME_ROWS, outliers, activation=activation)


@pytest.mark.parametrize(
    ("type", "columns", "rows"),
    [(Q4_K, 4352, 4), *slow_if_emulated((Q6_K, 1280, 2), (Q5_0, 1120, 7))],
    ids=names,
)
def test_few_rows_through_many_groups_and_steps(rig, rng, type, columns, rows):
    """On the emulated card, a block's share is a whole group and two smaller ones."""
    check(rig, rng, (type,), (407,), columns, (rows,), norm=True, residual=True)


def test_few_rows_of_a_tall_float_matrix(rig, rng):
    """It has blocks enough for any card, so all tokens share each one."""
    check(rig, rng, (F16,), (1501,), 64, (2, 7), norm=True, residual=True)


@pytest.mark.parametrize("type", [t for t in quant.SUPPORTED if not t.is_float], ids=names)
def test_a_gaming_card_has_room_for_few_rows_of_any_width(type):
    card = Traits("RTX 3090", 82, 99 << 10, dependent_launch=False)
    for columns, rows in itertools.product((256, 5120, 17408, 65536), (2, 4, 8)):
        op = Linear(Value(0, columns), (Tensor("w", type, (4096, columns)),), Value(1, 4096))
        stage, product = linear.launches(op, rows, linear.Buffers(*[0] * 5), {"w": 0}, card)
        assert (stage.kernel.name, product.kernel.name) == ("stage_narrow", "matmul_narrow")
        assert product.shared_bytes <= card.shared_bytes
        assert {stage.kernel, product.kernel} <= linear.kernels(op, 8, card)


def test_residual_after_several_weights(rig, rng):
    check(rig, rng, (Q4_K, Q6_K), (48, 21), 256, SOME_ROWS, residual=True)


@pytest.mark.parametrize("type", [F16, Q8_0, *slow_if_emulated(Q6_K)], ids=names)
def test_a_row_for_each_output(rig, rng, type):
    check(rig, rng, (type,), (301,), 256, SOME_ROWS, norm=True, per_output=True)


COMMON_TYPES = [(Q8_0,), (Q4_K,), (Q5_K,), (Q6_K,), (Q4_K, Q6_K)]


@pytest.mark.parametrize("target", [REAL_GPU])
@pytest.mark.parametrize("tiling", range(len(tilings.TILINGS)))
@pytest.mark.parametrize("types", COMMON_TYPES, ids=names)
def test_every_tiling(rig, rng, monkeypatch, types, tiling):
    """A large card picks some only for matrices that take racecheck many minutes."""
    monkeypatch.setattr(tilings, "TILINGS", tilings.TILINGS[tiling:][:1])
    check(rig, rng, types, (141,) * len(types), 2048, (130,), norm=True)


@pytest.mark.parametrize("target", [REAL_GPU])
@pytest.mark.parametrize("pipeline", range(len(tilings.MATVEC_PIPELINES)))
@pytest.mark.parametrize("types", COMMON_TYPES, ids=names)
def test_every_pipeline(rig, rng, monkeypatch, types, pipeline):
    monkeypatch.setattr(tilings, "MATVEC_PIPELINES", tilings.MATVEC_PIPELINES[pipeline:])
    check(rig, rng, types, (141,) * len(types), 8192, (1,), norm=True)


@pytest.mark.parametrize("target", [REAL_GPU])
@pytest.mark.parametrize("pipeline", range(len(tilings.NARROW_PIPELINES)))
@pytest.mark.parametrize("types", COMMON_TYPES, ids=names)
def test_every_narrow_pipeline(rig, rng, monkeypatch, types, pipeline):
    monkeypatch.setattr(tilings, "NARROW_PIPELINES", tilings.NARROW_PIPELINES[pipeline:])
    check(rig, rng, types, (2501,) * len(types), 4352, (2, 4, 8), norm=True)


@pytest.mark.parametrize("target", [REAL_GPU])
@pytest.mark.parametrize(
    ("types", "outputs", "columns", "option"),
    [
        ((Q8_0, Q8_0, Q8_0), (4096, 1024, 1024), 4096, "norm"),
        ((Q4_K, Q4_K, Q6_K), (8192, 1024, 1024), 8192, "norm"),
        ((Q8_0, Q8_0), (14336, 14336), 4096, "activation"),
        ((Q4_K, Q4_K), (14336, 14336), 4096, "activation"),
        ((Q8_0,), (4096,), 14336, "residual"),
        ((F16,), (4096,), 14336, "residual"),
        ((Q5_K,), (4096,), 14336, "residual"),
        ((Q6_K,), (8192,), 28672, "residual"),
        ((Q6_K, Q4_K), (16384, 96), 5120, "norm"),
        ((Q6_K,), (128256,), 4096, "per_output"),
    ],
    ids=names,
)
def test_real_sizes(rig, rng, types, outputs, columns, option):
    row_counts = (1, 4, 17) if option == "per_output" else (1, 2, 4, 8, 33, 512)
    options = {"norm": option != "residual"}
    options[option] = Activation.SILU if option == "activation" else True
    check(rig, rng, types, outputs, columns, row_counts, **options)


@pytest.mark.parametrize(
    ("type", "columns", "passed"),
    [(F16, 32, 0), (Q5_0, 192, 16), *slow_if_emulated((Q4_K, 512, 0), (quant.IQ2_XS, 256, 64))],
    ids=names,
)
def test_a_matrix_for_each_head(rig, rng, type, columns, passed):
    heads, outputs, sketch = 3, 70, Sketch(32)
    data = random_rows(type, heads * outputs, columns, rng, columns**-0.5)
    weight = replace(sketch.matrix(type, data), shape=(heads, outputs, columns))
    src = sketch.input(heads * (columns + passed))
    op = sketch.add(HeadLinear(src, weight, sketch.value(heads * (passed + outputs))))
    block, matrices = tolerance.activation_block(rig.target, type), reference.decode(type, data)
    for rows in (1, 11, 75):
        x = exact(rng, rows * heads, columns, block)
        x = np.hstack([x, rng.integers(-9, 9, (len(x), passed))]).reshape(rows, -1)
        actual = run_alone(rig, sketch, op, {src: x.astype(np.float32)})
        expected = reference.head_linear(x, matrices.reshape(weight.shape))
        allowed = 1e-5 * reference.head_linear(np.abs(x), np.abs(matrices).reshape(weight.shape))
        if rig.target.is_cuda and rows >= head_linear.MANY_TOKENS:
            squares = reference.head_linear(x * x, (matrices**2).reshape(weight.shape))
            squares.reshape(rows, heads, -1)[..., :passed] = 0
            allowed += tolerance.SIGMAS * tolerance.TF32_TRUNCATION * np.sqrt(2 * squares / 3)
        tolerance.assert_within(actual, expected, allowed, f"{rows} rows")
