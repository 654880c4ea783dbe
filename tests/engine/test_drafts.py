"""A draft model and self-speculation, from the options to the logits."""

import logging
from contextlib import closing

import numpy as np
import pytest

from ntransformer.devices.cuda import presence
from ntransformer.devices.cuda.gpu import Memory
from ntransformer.engine.wiring import plan_model, start
from ntransformer.errors import BudgetError, InputError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.formats.quant import F16
from ntransformer.options.loading import Options
from ntransformer.planning.placement import Tier
from ntransformer.program.batch import Batch, SamplingParams, Span
from tests.emulation import EmulatedGpu
from tests.engine.test_wiring import small_machine, warnings  # noqa: F401 - a fixture
from tests.runtime.test_exactness import assert_same_bits
from tests.support.devices import Target
from tests.support.tiny import write_tiny

TOKENS = tuple(np.random.default_rng(0).integers(0, 297, 40).tolist())
CONTEXT = 48


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return open_model(write_tiny(tmp_path_factory.mktemp("target") / "m.gguf", layers=8))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("draft") / "m.gguf"
    return open_model(write_tiny(path, layers=1, seed=1, tied=True))


@pytest.fixture(params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """The value for `Options.device`."""
    if request.param == "cpu":
        return "cpu"
    Target(request.param).open().close()
    monkeypatch.setattr(presence, "check_driver", lambda: None)
    if request.param == "emulated":

        class Card(EmulatedGpu):
            def memory(self):
                return Memory(free=1 << 30, total=2 << 30, context=0)

        monkeypatch.setattr("ntransformer.devices.cuda.driver.Driver", lambda *_: Card())
    return "cuda"


def streaming(file, share, device="cpu", draft_file=None, **given):
    """Options with memory for that share of the weights, beside all else."""
    given |= {"device": device, "ctx_size": CONTEXT, "cpu_assist": "off", "threads": 2}
    roomy = {**given, "skip_threshold": None}
    whole = plan_model(file, Options(**roomy), draft_file=draft_file)
    placement = whole.placement
    room = placement.budget.vram_overhead + placement.workspace + whole.draft_bytes
    room += int(share * (whole.vram_bytes + whole.ram_bytes))
    return Options(**given, **{"ram" if device == "cpu" else "vram": room})


def step(stepper, first, rows):
    span = Span(TOKENS[first : first + rows], first, (2, 0, 1))
    stepper.step(Batch((span,), tuple(range(rows)), (SamplingParams(),) * rows))
    return stepper.logits(range(rows))


def plain_logits(file, chunks, device="cpu"):
    with closing(start(file, Options(device=device, ctx_size=CONTEXT, threads=2))) as runner:
        return [step(runner, *chunk) for chunk in chunks]


def error(found, expected):
    return np.square(found - expected).sum() / np.square(expected).sum()


def test_a_draft_model_and_a_streamed_target_each_give_their_own_logits(file, small, device):
    chunks = [(0, 6), (6, 1), (7, 2)]
    options = streaming(file, 0.6, device, small)
    with closing(start(file, options, draft_file=small)) as runner:
        draft, target = runner.draft, runner.capacity
        assert min(target.rows, target.outputs) > CONTEXT and not draft.shares_state
        assert (draft.capacity.context, draft.capacity.pages) == (target.context, target.pages)
        found = [(step(draft, *chunk), step(runner, *chunk)) for chunk in chunks]
        assert runner.streamed_bytes > 0 and runner.losses == ()
    expected = zip(*(plain_logits(model, chunks, device) for model in (small, file)), strict=True)
    for ours, theirs in zip(found, expected, strict=True):
        assert_same_bits(np.stack(ours), np.stack(theirs))


def test_a_draft_model_moves_its_own_kv(file, small):
    with closing(start(file, streaming(file, 0.6, "cpu", small), draft_file=small)) as runner:
        step(runner.draft, 0, 3)
        tree = Span((5, TOKENS[3]), 3, (2, 0, 1), parents=(-1, -1))
        runner.draft.step(Batch((tree,)))
        runner.draft.move_kv([(tree.slot(4), tree.slot(3))])
        assert_same_bits(step(runner.draft, 4, 1), plain_logits(small, [(0, 4), (4, 1)])[1])
    with pytest.raises(InputError, match="closed"):
        step(runner.draft, 0, 1)


@pytest.mark.parametrize("spec", ["off", "lookup"])
def test_no_draft_is_loaded_unless_it_will_be_used(file, small, spec):
    plain = plan_model(file, Options(ram="4MiB"))
    for given in ({"draft_model": "small"}, {"self_spec": True}):
        with closing(start(file, Options(ram="4MiB", spec=spec, **given), draft_file=small)) as run:
            assert run.draft is None and run.plan.placement == plain.placement


def test_the_error_for_a_small_budget_counts_the_draft(file, small):
    with pytest.raises(BudgetError, match=r"and its draft, which takes 1 MiB.*--ram 2MiB"):
        plan_model(file, Options(ram="1MiB", ctx_size=CONTEXT), draft_file=small)
    assert plan_model(file, Options(ram="2MiB", ctx_size=CONTEXT), draft_file=small).draft_bytes


@pytest.mark.slow_if_emulated
def test_drafting_with_itself_leaves_verification_exact(tmp_path, device):
    file = open_model(write_tiny(tmp_path / "m.gguf", layers=4 if device == "cuda" else 8))
    chunks = [(0, 6), (6, 3), (9, 1)]
    expected = plain_logits(file, chunks, device)
    with closing(start(file, streaming(file, 0.9, device, self_spec=True))) as runner:
        draft = runner.draft
        assert draft.shares_state and draft.capacity == runner.capacity
        assert runner.plan.draft.low_bit_copies and runner.plan.draft_bytes
        assert_same_bits(step(runner, *chunks[0]), expected[0])
        for chunk, exact in zip(chunks[1:], expected[1:], strict=True):
            streamed = runner.streamed_bytes
            assert 0 < error(step(draft, *chunk), exact) < 0.15
            assert runner.streamed_bytes == streamed
            assert_same_bits(step(runner, *chunk), exact)


def test_low_bit_copies_draft_better_than_dropping_and_more_memory_better_still(file):
    exact = plain_logits(file, [(0, 20), (20, 8)])[1]

    def draft_error(share, low_bit_copies):
        options = streaming(file, share, self_spec=True, low_bit_copies=low_bit_copies)
        with closing(start(file, options)) as runner:
            assert bool(runner.plan.draft.low_bit_copies) == low_bit_copies
            assert bool(runner.plan.draft.dropped) == (share < 0.45 or not low_bit_copies)
            step(runner, 0, 20)
            found = step(runner.draft, 20, 8)
            assert_same_bits(step(runner, 20, 8), exact)
            return error(found, exact)

    errors = [draft_error(*case) for case in ((0.9, True), (0.7, True), (0.7, False))]
    assert errors == sorted(errors) and errors[0] < draft_error(0.35, True)


def test_low_bit_copies_for_rows_that_do_not_divide_into_k_blocks(tmp_path):
    file = open_model(write_tiny(tmp_path / "m.gguf", type=F16, layers=6, width=192, heads=6))
    exact = plain_logits(file, [(0, 8)])[0]
    with closing(start(file, streaming(file, 0.7, self_spec=True))) as runner:
        assert "Q4_0" in {matrix.type.name for matrix in runner.plan.draft.low_bit_copies}
        assert 0 < error(step(runner.draft, 0, 8), exact) < 0.05


def test_a_resident_model_does_not_draft_for_itself(file, caplog):
    stages = set()
    with closing(start(file, Options(self_spec=True), lambda s, *_: stages.add(s))) as runner:
        assert runner.draft is None and not runner.plan.placement.ops_in(Tier.DISK)
    assert "calibrate" not in stages
    assert ["--self-spec" in text for text in warnings(caplog)] == [True]


def test_a_plan_for_self_speculation_loads_nothing(file, caplog):
    caplog.set_level(logging.INFO)
    assert plan_model(file, streaming(file, 0.7, self_spec=True)).draft_bytes
    assert "Calibrating" not in caplog.text
