"""Whole programs, step after step."""

import numpy as np
import pytest

from ntransformer.formats.quant import F16, Q4_K, Q8_0
from ntransformer.program.batch import Batch, Capacity, SamplingParams, Span
from ntransformer.program.ops import Attention, Linear
from tests.devices import tolerance
from tests.devices.programs import VOCABULARY, transformer
from tests.support import reference
from tests.support.devices import run_step, slow_if_emulated

CAPACITY = Capacity(rows=40, outputs=8, sequences=2, context=64, pages=8)
PAGES = ((5, 0, 7, 2), (1, 6, 3, 4))


def conversation(rng):
    """Prefill, decoding, two sequences and a tree. Shapes recur, so that graphs are replayed."""

    def span(sequence, start, count, parents=None):
        tokens = tuple(rng.integers(0, VOCABULARY, count).tolist())
        return Span(tokens, start, PAGES[sequence], parents)

    def batch(outputs, *spans):
        draws = [
            SamplingParams(rng.choice([0, 0.8]), 40, key=int(rng.integers(1 << 62)))
            for _ in outputs
        ]
        return Batch(spans, tuple(outputs), tuple(draws))

    return [
        batch((), span(0, 0, 7)),
        batch((), span(0, 7, 7)),
        *(batch((0,), span(0, index, 1)) for index in range(14, 19)),
        batch((0, 33), span(0, 19, 1), span(1, 0, 33)),
        *(batch((0, 1), span(1, 33 + i, 1), span(0, 20 + i, 1)) for i in range(3)),
        *(batch(range(4), span(0, 23, 4, tree)) for tree in [(-1, 0, 0, 1), (-1, 0, 1, 1)]),
        batch((3,), span(1, 36, 4)),
        batch((), span(0, 23, 1)),
        batch((0,), span(0, 24, 1)),
    ]


def run(rig, program, stored, batches, ops_in_a_subgraph):
    executor, ops = rig.executor(program, CAPACITY), program.ops
    subgraphs = [
        rig.bind(executor, ops[first : first + ops_in_a_subgraph], stored)
        for first in range(0, len(ops), ops_in_a_subgraph)
    ]
    return [run_step(executor, program, stored, subgraphs, batch) for batch in batches]


@pytest.mark.parametrize("type", [Q8_0, *slow_if_emulated(F16, Q4_K)], ids=lambda type: type.name)
def test_a_conversation_matches_the_reference(rig, rng, type):
    program, stored = transformer(rng, type)
    batches, model = conversation(rng), reference.Model(program, stored)
    # Each op adds an independent relative error: that of tf32, or of int8 in a block whose peak is
    # 4 deviations. The gate and the softmax each multiply two inexact factors, hence the 2.
    each_op = tolerance.TF32_TRUNCATION if type.is_float else 4 / 127 / np.sqrt(12)
    allowed = 2 * each_op * np.sqrt(sum(isinstance(op, Linear | Attention) for op in program.ops))
    results = run(rig, program, stored, batches, len(program.ops))
    for step, (batch, (tokens, logits)) in enumerate(zip(batches, results, strict=True)):
        expected = model.step(batch)
        if not batch.outputs:
            assert tokens == []
            continue
        errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert errors.max() < allowed, f"step {step}"
        assert tokens == list(map(reference.choose, logits, batch.draws))


@pytest.mark.slow_if_emulated
def test_neither_subgraphs_nor_addresses_change_a_bit(rig, rng):
    program, stored = transformer(rng, Q8_0)
    batches = conversation(rng)
    whole = run(rig, program, stored, batches, len(program.ops))
    for ops_in_a_subgraph in (1, 3):
        pieces = run(rig, program, stored, batches, ops_in_a_subgraph)
        for one, other in zip(whole, pieces, strict=True):
            assert one[0] == other[0]
            np.testing.assert_array_equal(one[1], other[1])
