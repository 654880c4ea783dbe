"""Hybrids, draft heads and trees, in every tier."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from ntransformer.compression.calibration import Calibrator
from ntransformer.compression.early_exit import EarlyExit
from ntransformer.devices.cpu.device import CpuDevice
from ntransformer.engine import wiring
from ntransformer.errors import InputError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.models import add_draft_head, draft_head_tensors, trace
from ntransformer.options.loading import Options
from ntransformer.planning.drafts import ModelDraft
from ntransformer.planning.placement import ops_shared_with_draft
from ntransformer.planning.plan import make_plan
from ntransformer.planning.rates import Rates
from ntransformer.program.batch import Batch, Capacity, Replay, Routing, SamplingParams, Span
from ntransformer.progress import silent
from ntransformer.runtime.runner import Runner
from ntransformer.storage.files import FileReader
from tests.engine.conftest import cache_home  # noqa: F401 - a fixture
from tests.planning.models import by_hand
from tests.runtime import simulation
from tests.runtime.test_exactness import CPU, TOKENS, assert_same_bits, cuda_targets, open_device
from tests.runtime.test_expert_cache import assert_close, with_experts
from tests.runtime.test_streaming import interrupt_at, movers
from tests.support.devices import slow_if_emulated
from tests.support.tiny import write_tiny

CAPACITY = Capacity(32, 8, 1, context=48, pages=3, states=1, checkpoints=1, journal=4)
PAGES, RATES = (2, 0, 1), Rates(*[1e9] * 6)
SMALL = {"width": 128, "ffn": 128, "expert_ffn": 64, "heads": 2, "kv_heads": 1}
PROMPT = 6


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafting")

    def write(family, head=True, layers=2):
        path = folder / f"{family}-{head}-{layers}.gguf"
        if not path.exists():
            write_tiny(path, family=family, head=head, layers=layers, **SMALL)
        return open_model(path)

    return write


def program_in(file):
    spec, program = trace(file.metadata, file.tensors)
    has_head = draft_head_tensors(spec, file.tensors)
    return add_draft_head(program, file.metadata, file.tensors) if has_head else program


def placed(file, on_gpu, mix, *shares):
    """`shares` are those of the experts in VRAM and in RAM."""
    placement = by_hand(program_in(file), CAPACITY, mix, on_gpu=on_gpu)
    kept = dict.fromkeys(ops_shared_with_draft(placement.program), placement.device_tier)
    placement = replace(placement, tiers=placement.tiers | kept)
    return with_experts(placement, *shares) if shares else placement


def start(file, target, mix, *shares, offload="off", **more):
    plan = make_plan(placed(file, target.is_cuda, mix, *shares), RATES, offload)
    device = open_device(target, file.paths[0].parents[1] / "kernels")
    cpu = CpuDevice(2) if plan.mailbox_rows else None
    return Runner(plan, device, FileReader(file.paths, direct=True), cpu, **more)


def step(runner, tokens, first, parents=None, routing=None, **more):
    rows, span = len(tokens), Span(tuple(tokens), first, PAGES, parents, **more)
    runner.step(Batch((span,), tuple(range(rows)), (SamplingParams(),) * rows, routing=routing))
    return runner.logits(range(rows))


def speculate(runner, routing=lambda rows: None):
    """A prompt, a round of guesses of which one branch is kept, and a token after it."""
    t, drafter, slot = TOKENS, runner.draft, Span((), 0, PAGES).slot
    found = [step(runner, t[:PROMPT], 0, None, routing(PROMPT))]
    if drafter:
        found.append(step(drafter, t[6:7], PROMPT, (-1,), routing(1)))
        found.append(step(drafter, (5, t[7]), PROMPT + 1, (-1, 0, 0), routing(2)))
    found.append(step(runner, (t[6], 5, t[7], t[8]), PROMPT, (-1, 0, 0, 2), routing(4)))
    runner.move_kv([(slot(8), slot(7)), (slot(9), slot(8))])
    runner.replay([Replay(0, (0, 2, 3))])
    found.append(step(runner, t[9:10], 9, None, routing(1)))
    return np.concatenate(found)


def outcome(*how, **more):
    with closing(start(*how, **more)) as runner:
        logits = speculate(runner)
        runner.copy_state(1, 0)
        return logits, runner.read_state(1)


def assert_same(found, expected):
    assert_same_bits(found[0], expected[0])
    assert found[1] == expected[1] and any(found[1])


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe", "glm4moe"])
def test_on_the_cpu(tiny, family):
    file, moe = tiny(family), family != "qwen35"
    expected = outcome(file, CPU, "R", *(0, 1) * moe)
    for mix, share in (("RD", 0.5), ("D", 0)):
        assert_same(outcome(file, CPU, mix, *(0, share) * moe), expected)


@cuda_targets
@pytest.mark.parametrize("family", [*slow_if_emulated("qwen35"), "qwen35moe"])
def test_on_a_gpu(tiny, family, target):
    file, moe = tiny(family), family != "qwen35"
    expected = outcome(file, target, "V", *(1, 0) * moe)
    assert_same(outcome(file, target, "VRD", *(0.25, 0.25) * moe), expected)


@cuda_targets
def test_the_cpu_takes_the_heads_misses_too(tiny, target):
    file = tiny("qwen35moe")
    layers = len(program_in(file).experts)

    def routing(rows):
        picks = np.random.default_rng(rows).random((layers, rows, 8)).argsort(-1)[..., :2]
        return Routing(picks.astype(np.int32), picks[::-1].astype(np.int32))

    def logits(*shares, **how):
        with closing(start(file, target, "V", *shares, **how)) as runner:
            return speculate(runner, routing)

    assert_close(logits(0.25, 0.75, offload="on"), logits(1, 0))


def test_each_pass_counts_the_uses_of_its_own_layers(tiny):
    """Experts 0 and 1 start in RAM. Only the head is made to choose others."""
    chosen = np.int32([[[0, 1]], [[0, 1]], [[6, 7]]])
    routing = Routing(chosen, chosen)
    with closing(start(tiny("qwen35moe"), CPU, "R", 0, 0.25)) as runner:
        step(runner, TOKENS[:1], 0, None, routing)
        assert runner.expert_uses == (0, 4, 0, 0)
        step(runner.draft, TOKENS[1:2], 1, (-1,), routing)
        assert runner.expert_uses[:3] == (0, 4, 2)
        step(runner.draft, TOKENS[1:2], 1, (-1,), routing)
        assert runner.draft.expert_uses[:3] == (0, 6, 2)


@pytest.mark.parametrize(("on_gpu", "mix"), [(True, "VRD"), (False, "D")])
def test_a_heads_steps_leave_the_rings_alone(tiny, on_gpu, mix):
    placement, batch = placed(tiny("qwen35"), on_gpu, mix), Batch((Span((7,), 0, PAGES),))
    program = placement.program
    for seed in range(3):
        world = simulation.World(placement, seed)
        device, plan = simulation.Device(world, linked=on_gpu), make_plan(placement, RATES, "off")
        with closing(Runner(plan, device, simulation.Reader(world))) as runner:
            runner.step(batch)
            threads, once = movers(), runner.streamed_bytes
            world.ran.clear()
            for each in (runner.draft, runner.draft, runner):
                each.step(batch)
            assert world.ran == [*program.draft.ops * 2, *program.ops]
            assert threads and movers() == threads and runner.streamed_bytes == 2 * once > 0

            device.made.before_op = interrupt_at(2)
            with pytest.raises(KeyboardInterrupt):
                runner.draft.step(batch)
            runner.step(batch)
        assert world.faults == []
        with pytest.raises(InputError, match="closed"):
            runner.draft.step(batch)


def test_a_draft_model_is_a_runner_with_states_of_its_own(tiny):
    file, small = tiny("qwen35", False, 4), tiny("qwen35", False)
    plan = make_plan(placed(file, False, "RD"), RATES, "off")
    plan = replace(plan, draft=ModelDraft(placed(small, False, "R")))
    reader, draft_reader = (FileReader(each.paths, direct=True) for each in (file, small))
    with closing(Runner(plan, CpuDevice(2), reader, draft_reader=draft_reader)) as runner:
        draft = runner.draft
        assert not draft.shares_state and draft.draft is None
        expected = outcome(small, CPU, "R")[0]
        first = step(runner, TOKENS[:PROMPT], 0)
        assert_same_bits(speculate(draft), expected)
        second = step(runner, TOKENS[PROMPT:7], PROMPT)
    assert_same_bits(np.concatenate([first, second]), outcome(file, CPU, "R")[0][:7])
    with pytest.raises(InputError, match="closed"):
        draft.copy_state(0, None)


def test_early_exit_leaves_every_state_right(tiny):
    """Every row settles at once. Then the layers' tails are left out, or run and thrown away."""
    file = tiny("qwen35", True, 8)

    class Thorough(EarlyExit):
        def before(self, op, executor):
            super().before(op, executor)
            return ()

    hook = EarlyExit(program_in(file), -1)
    found = outcome(file, CPU, "RD", hook=hook)
    assert hook.layers_passed_over == 2 * hook.rows > 0
    assert_same(found, outcome(file, CPU, "R", hook=Thorough(program_in(file), -1)))
    with closing(start(file, CPU, "R", hook=hook)) as runner:
        step(runner, TOKENS[:8], 0)
        assert_same_bits(step(runner, TOKENS[8:10], 8)[1:], found[0][-1:])


def test_one_calibration_serves_a_hybrid_with_its_head_and_without(tiny, tmp_path):
    file = tiny("qwen35")
    bare = trace(file.metadata, file.tensors)[1]
    measured = Calibrator(file, program_in(file), 48, tmp_path).measure(
        lambda hook: start(file, CPU, "RD", hook=hook), silent
    )
    assert len(measured.cosines) == 2 and all(0 < c < 1 for c in measured.cosines.values())
    for program in (bare, program_in(file)):
        recalled = Calibrator(file, program, 48, tmp_path).recall()
        assert recalled.importance == measured.importance
        assert recalled.columns.keys() == measured.columns.keys()
    assert {name.split(".")[1] for name in measured.columns} == {"0", "1"}


@pytest.mark.usefixtures("cache_home")
@pytest.mark.parametrize("mode", ["requant_q4k", "skip_threshold", "early_exit"])
def test_a_lossy_hybrid_verifies_its_heads_guesses_as_it_decodes(tiny, mode):
    file = tiny("qwen35", True, 8)
    options = Options(device="cpu", ctx_size=48, spec="mtp", threads=2)
    whole = wiring.plan_model(file, options)
    room = whole.placement.workspace + whole.ram_bytes // 3
    options = replace(options, ram=room, **{mode: True if mode == "requant_q4k" else 0.01})
    with closing(wiring.start(file, options)) as runner:
        assert runner.draft.shares_state and "changes the output" in runner.losses[0]
        found = speculate(runner)
        assert_same_bits(found[-1:], step(runner, TOKENS[:10], 0)[-1:])
