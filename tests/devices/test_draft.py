"""A hybrid and its draft head, taking turns on one executor."""

import numpy as np
import pytest

from ntransformer.formats.quant import F16, Q4_K
from ntransformer.program.batch import Batch, Capacity, Replay, SamplingParams, Span
from ntransformer.program.ops import Attention, Linear
from tests.devices import tolerance
from tests.devices.programs import VOCABULARY, hybrid_with_head
from tests.support import reference
from tests.support.devices import cpus, run_step

CAPACITY = Capacity(32, 32, 2, 48, 6, states=2, checkpoints=1, journal=12)
PAGES = ((5, 0, 2), (1, 4, 3))
PARENTS = (-1, 0, 0, 1, 2)
ACCEPTED = (0, 2, 4)


class Runner:
    def __init__(self, rig, program, stored):
        self._program, self._stored = program, stored
        self.executor = rig.executor(program, CAPACITY)
        self._passes = [rig.bind(self.executor, p.ops, stored) for p in (program, program.draft)]

    def step(self, batch, draft=False):
        subgraphs = [self._passes[draft]]
        return run_step(self.executor, self._program, self._stored, subgraphs, batch)[1]


def batch_of(*spans):
    rows = sum(len(span.tokens) for span in spans)
    return Batch(spans, tuple(range(rows)), (SamplingParams(),) * rows)


def speculate(step, states, tokens):
    """Yields the logits of a prompt and of two rounds of guesses, beside a plain sequence."""
    yield step(batch_of(Span(tokens[:14], 0, PAGES[0])))
    for turn, length in enumerate((14, 17)):
        nodes = tuple(tokens[length + ACCEPTED.index(i)] if i in ACCEPTED else i for i in range(5))
        for known, end in ((0, 1), (1, 3), (3, 5)):
            guesses = Span(nodes[known:end], length + known, PAGES[0], PARENTS[:end], journal=6)
            yield step(batch_of(guesses), draft=True)
        tree = Span(nodes, length, PAGES[0], PARENTS, journal=6)
        yield step(batch_of(Span(tokens[:2], 2 * turn, PAGES[1], recurrent=1), tree))
        states.move_kv(
            [(tree.slot(length + n), tree.slot(length + i)) for i, n in enumerate(ACCEPTED)]
        )
        states.replay([Replay(0, tuple(6 + node for node in ACCEPTED))])
    yield step(batch_of(Span(tokens[20:], 20, PAGES[0], (-1,))), draft=True)
    yield step(batch_of(Span(tokens[20:], 20, PAGES[0])))


@pytest.fixture
def tokens(rng):
    return tuple(rng.integers(0, VOCABULARY, 21).tolist())


def test_guesses_and_their_verdicts_match_the_reference(rig, rng, tokens):
    program, stored = hybrid_with_head(rng, F16)
    runner, model = Runner(rig, program, stored), reference.Model(program, stored)
    # As in test_steps.py. A guess depends on the ops of both programs.
    count = sum(isinstance(op, Linear | Attention) for op in program.every_op)
    allowed = 2 * tolerance.TF32_TRUNCATION * np.sqrt(count)
    steps = speculate(runner.step, runner.executor, tokens), speculate(model.step, model, tokens)
    for step, (logits, expected) in enumerate(zip(*steps, strict=True)):
        errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert errors.max() < allowed, f"step {step}"


@pytest.mark.parametrize("target", cpus())
@pytest.mark.parametrize("type", [F16, Q4_K], ids=lambda type: type.name)
def test_on_the_cpu_speculation_changes_no_bit(rig, rng, tokens, type):
    program, stored = hybrid_with_head(rng, type)
    runner, plain = Runner(rig, program, stored), Runner(rig, program, stored)
    logits = list(speculate(runner.step, runner.executor, tokens))
    expected = [plain.step(batch_of(Span(tokens[i : i + 1], i, PAGES[1]))) for i in range(20)]
    guess = plain.step(batch_of(Span(tokens[20:], 20, PAGES[1], (-1,))), draft=True)
    expected += guess, plain.step(batch_of(Span(tokens[20:], 20, PAGES[1])))
    verified = [logits[step][2:][list(ACCEPTED)] for step in (4, 8)]
    np.testing.assert_array_equal(
        np.vstack([logits[0], *verified, *logits[9:]]), np.vstack(expected)
    )
