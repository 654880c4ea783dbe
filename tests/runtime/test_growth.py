"""Wherever KV lies, and however often it and the weights have moved, the logits keep their bits."""

import random
import sys
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from ntransformer.cache import recurrent, windows
from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sampling import Sampling
from ntransformer.decoding.sequence import Request, Sequence
from ntransformer.devices.cpu import workspace as cpu
from ntransformer.devices.cpu.device import CpuDevice
from ntransformer.devices.cuda import workspace as cuda
from ntransformer.engine.speculation import speculation_for
from ntransformer.errors import BudgetError, StorageError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.options.loading import Options
from ntransformer.planning import capacity, layout, lending, levels, planner
from ntransformer.planning.account import total
from ntransformer.planning.placement import Budget, Tier
from ntransformer.planning.planner import Hardware, plan
from ntransformer.planning.rates import Rates
from ntransformer.program.batch import Batch, SamplingParams, Span
from ntransformer.runtime import pager
from ntransformer.runtime.experts.loan import Loan
from ntransformer.runtime.runner import Runner
from tests.engine.test_crossing import allocated  # noqa: F401 - a fixture
from tests.planning.models import needed, programs_of
from tests.runtime.test_exactness import assert_same_bits, cuda_targets, open_device
from tests.runtime.test_expert_cache import FlakyReader
from tests.support.devices import REAL_GPU
from tests.support.linked import LinkedCpu
from tests.support.tiny import write_tiny

CONTEXT, BASE = 640, 64
SHAPE = {"layers": 6, "width": 64, "heads": 2, "kv_heads": 2, "head_size": 64, "ffn": 2048}
FAMILIES = {
    "dense": {},
    "windowed": {"family": "gpt-oss", "expert_ffn": 256},
    "mostly windowed": {
        "metadata": {
            "llama.attention.sliding_window": 40,
            "llama.attention.sliding_window_pattern": 3,
        }
    },
    "all windowed": {"metadata": {"llama.attention.sliding_window": 150}},
    "MoE": {"family": "qwen3moe", "experts": 16, "expert_ffn": 128},
    "hybrid": {"family": "qwen35", "head": True},
}
OTHERS = {
    "indexed": {"family": "qwen4exp", "head": True, "expert_ffn": 128, "index_budget": 40},
    "latent": {"family": "deepseek2", "experts": 16, "expert_ffn": 32},
    "looped": {"family": "inkling2_loop", "experts": 16, "expert_ffn": 32},
    "borrowing": {"family": "gemma4", "ffn": 256},
}
MANY_EXPERTS = {"family": "qwen3moe", "experts": 64, "expert_ffn": 64}
RATES = Rates(vram=1e10, link=1e8, disk=5e7, ram=1e9, cpu=5e8, cpu_many=1e8)
PLENTY = 1 << 30


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    """So that a few hundred tokens meet what takes many thousands otherwise."""
    for module in (capacity, layout, planner):
        monkeypatch.setattr(module, "BASE_TOKENS", BASE)
    for name in ("CPU_ROWS", "GPU_ROWS", "CPU_OUTPUTS", "GPU_OUTPUTS"):
        monkeypatch.setattr(capacity, name, 32)
    monkeypatch.setattr(levels, "CHANGE_SECONDS", 0)
    monkeypatch.setattr(recurrent, "INTERVAL", 128)
    monkeypatch.setattr(windows, "INTERVAL", 128)
    monkeypatch.setattr(windows, "_FEWEST_SPARE", 4)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("growth")

    @cache
    def write(family):
        shape = SHAPE | (FAMILIES | OTHERS).get(family, MANY_EXPERTS)
        return open_model(write_tiny(folder / f"{family}.gguf", context=CONTEXT, **shape))

    return write


def planned(file, budget, options, workspace=partial(cpu.workspace_bytes, threads=1)):  # noqa: B008
    hardware = Hardware(budget, workspace, lambda _: RATES)
    return plan(programs_of(file.metadata, file.tensors), hardware, options)


def squeezed(file, options, resident, spare, *, on_gpu, **how):
    """Room on the device for that share of the weights, and `spare` contexts of KV beside it."""
    roomy = Budget(PLENTY, PLENTY if on_gpu else None)
    whole = planned(file, roomy, options, **how)
    short = planned(file, roomy, replace(options, ctx_size=BASE, parallel=1), **how)
    near = Tier.VRAM if on_gpu else Tier.RAM
    weights = sum(share.nbytes for share in short.shares())
    size, more = (
        needed(short, near, ("states", "checkpoints")) - int((1 - resident) * weights),
        int(spare * whole.kv_bytes),
    )
    while True:
        rest = needed(short, Tier.RAM) + max(0, int((1.3 - resident) * weights)) + more
        with suppress(BudgetError):
            return planned(file, Budget(rest, size) if on_gpu else Budget(size), options, **how)
        size += weights // 16


@contextmanager
def ctrl_c(lines):
    """After so many lines of the code that moves pages and weights."""
    left, before = iter(range(lines)), sys.gettrace()
    names = ("pager.py", "state_room.py", "tiers.py", "resizing.py", "windows.py", "paged.py")

    def on_line(frame, event, _):
        if event == "line" and next(left, None) is None:
            raise KeyboardInterrupt
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.endswith(names) else None)
    try:
        yield
    finally:
        sys.settrace(before)


class Chats:
    """Conversations that go on, fork, are edited and are given up, some of them at once."""

    def __init__(self, runner, options, seed):
        self.runner, self.rng = runner, random.Random(seed)
        self.loop = Loop(runner, speculation_for(runner, options), runner.seconds)
        self.texts, self.results, self.levels, self.cached = [], [], set(), 0

    def request(self):
        rng, start = self.rng, []
        if self.texts and rng.random() < 0.75:
            start = rng.choice(self.texts[-4:])
            start = start[: rng.choice([None, None, rng.randrange(len(start))])]
        prompt = start + rng.choices(b"ABC", k=rng.choice([3, 40, 150, 400]))
        del prompt[self.loop.context - 20 :]
        sampling = Sampling(temperature=rng.choice([0, 1]), seed=rng.randrange(99))
        limit = rng.choice([1, 5, 19])
        return Request(
            prompt=prompt, max_tokens=limit, sampling=sampling, logits_from=len(prompt) - 1
        )

    def turn(self):
        count = self.rng.choice([1, 1, 3])
        logits = {Sequence(self.request(), self.loop.context): [] for _ in range(count)}
        for updates in self.loop.run(list(logits)):
            self.levels.add(self.runner.plan.placement.level)
            for sequence, _, rows, reason in updates:
                logits[sequence] += [] if rows is None else [rows]
                if reason:
                    self.texts.append(sequence.tokens)
                    self.cached += sequence.stats.cached_tokens
                    self.results.append((sequence, np.concatenate(logits[sequence])))
                elif self.rng.random() < 0.02:
                    sequence.cancel()

    def faulty_turn(self, reader):
        def copy():
            if self.rng.random() < 0.1:
                raise StorageError("the link failed")

        link = self.runner.device.link
        reader.reads_left = self.rng.randint(1, 30)
        if link:
            link.before_copy = copy
        with suppress(StorageError):
            self.turn()
        reader.reads_left = -1
        if link:
            link.before_copy = lambda: None
        # What was fetched ahead may have failed too, unknown to any step yet.
        self.runner.drain()

    def check(self, file):
        options = Options(ctx_size=CONTEXT, spec="off", kv_type=self.runner.capacity.kv_type)
        plain = planned(file, Budget(PLENTY), options)
        with closing(Runner(plain, CpuDevice(1), FlakyReader(file.paths, direct=False))) as runner:
            loop = Loop(runner)
            for sequence, logits in self.results:
                again = Sequence(replace(sequence.request, reuse_prefix=False), CONTEXT)
                rows = [u.logits for us in loop.run([again]) for u in us if u.logits is not None]
                assert again.tokens == sequence.tokens
                assert_same_bits(logits, np.concatenate(rows))


def chat(file, seed, on_gpu, allocated, turns=14):  # noqa: F811
    draw = random.Random(f"{file.paths[0].name} {seed}")
    options = Options(
        ctx_size=CONTEXT,
        parallel=draw.choice([1, 2]),
        cpu_assist="off",
        kv_type=draw.choice(["f16", "q8_0"]),
        ram=PLENTY,
        **draw.choice([{"spec": "off"}, {"draft_nodes": 5}]),
    )
    sizes = (0.6, 1.05)[seed % 2], (3, 0.6, 0)[seed % 3]
    chosen = squeezed(file, options, *sizes, on_gpu=on_gpu)
    device, reader = LinkedCpu() if on_gpu else CpuDevice(1), FlakyReader(file.paths, direct=False)
    with closing(Runner(chosen, device, reader)) as runner:
        chats, budget = Chats(runner, options, seed), chosen.placement.budget
        for _ in range(turns):
            if (luck := draw.random()) < 0.2:
                chats.faulty_turn(reader)
            elif luck < 0.35:
                with suppress(KeyboardInterrupt), ctrl_c(draw.randrange(10 ** draw.randint(2, 4))):
                    chats.turn()
            else:
                chats.turn()
            assert allocated()[Tier.RAM] <= budget.ram + (budget.vram or 0)
            assert all(total(runner.plan.account, t) <= most for t, most in budget.limits.items())
        if on_gpu:
            assert device.allocated + chosen.placement.workspace <= budget.vram
        assert chats.loop.stats().held_pages == 0
        chats.check(file)
    return chats


@pytest.mark.parametrize("on_gpu", [False, True], ids=["cpu", "linked"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(3, 6), marks=pytest.mark.slow)])
def test_chats_with_faults_and_cancelling(files, allocated, family, on_gpu, seeds):  # noqa: F811
    runs = [chat(files(family), seed, on_gpu, allocated) for seed in seeds]
    assert any(each.cached for each in runs)
    assert any(len(each.levels) > 1 for each in runs)
    assert any(each.runner.room.pager.moved_bytes for each in runs) == on_gpu


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHERS)
def test_chats_with_other_kinds_of_kv(files, allocated, family):  # noqa: F811
    assert any(len(chat(files(family), seed, True, allocated).levels) > 1 for seed in range(2))


ENDING = ((32, 1), (31, 2), (29, 1), (28, 20))
"""Tokens before the end, and rows. Each reads what those before it have stored."""


def take_turns(chosen, file, device, length, cpu=None):
    """Two sequences, one long and one short, through the runner alone."""
    tokens = tuple(np.random.default_rng(0).integers(0, 297, length).tolist())
    pages = [tuple(range(1, length // 16 + 1)), (0,)]
    steps = [(0, n, 32) for n in range(0, length - 32, 32)]
    steps += [(1, n, 1) for n in range(12)] + [(0, length - n, rows) for n, rows in ENDING]
    found, seen = [], []
    with closing(Runner(chosen, device, FlakyReader(file.paths, direct=False), cpu)) as runner:
        for sequence, start, rows in steps:
            span = Span(tokens[start : start + rows], start, pages[sequence], recurrent=sequence)
            span = replace(span, earlier=tokens[:start])
            runner.step(Batch((span,), (rows - 1,), (SamplingParams(),)))
            found.append(runner.logits(range(1)))
            seen.append((runner.plan.placement.level, runner.executor.pages.staged is not None))
    return np.concatenate(found), seen


def on_cuda(file, target, resident, tmp_path, length=CONTEXT - 32, **given):
    options = Options(**{"ctx_size": CONTEXT, "spec": "off", "cpu_assist": "off", "ram": 1} | given)
    opened = partial(open_device, target, tmp_path.parent / "kernels")
    how = {"workspace": cuda.workspace_bytes}
    roomy = planned(file, Budget(PLENTY, PLENTY), options, **how)
    tight = squeezed(file, options, resident, 40, on_gpu=True, **how)
    helper = CpuDevice(2) if options.cpu_assist == "on" else None
    expected, _ = take_turns(roomy, file, opened(), length)
    return expected, *take_turns(tight, file, opened(), length, helper)


@cuda_targets
@pytest.mark.slow
@pytest.mark.parametrize("family", ["dense", "indexed"])
def test_kernels_read_pages_in_ram_and_through_stages(files, target, family, tmp_path):
    expected, found, seen = on_cuda(files(family), target, 0.3, tmp_path, 288)
    assert_same_bits(found, expected)
    assert all(is_staged for _, is_staged in seen[-len(ENDING) :])


@pytest.mark.parametrize("target", [REAL_GPU])
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("resident", [0.6, 1.0])
@pytest.mark.parametrize("family", ["dense", "MoE", "hybrid", *OTHERS])
def test_on_a_gpu(files, target, family, resident, kv_type, tmp_path):
    expected, found, seen = on_cuda(files(family), target, resident, tmp_path, kv_type=kv_type)
    assert_same_bits(found, expected)
    assert max(seen) > (0, False)


@cuda_targets
@pytest.mark.slow
def test_kv_takes_experts_slots_while_others_are_lent(files, target, tmp_path, monkeypatch):
    monkeypatch.setattr(lending, "OWN_ROWS", 16)
    monkeypatch.setattr(capacity, "GPU_OUTPUTS", 16)
    monkeypatch.setattr(lending, "WIDE_ROWS", (64,))
    lent, take = [], Loan.take
    monkeypatch.setattr(Loan, "take", lambda self: (lent.append(self), take(self)))
    expected, found, seen = on_cuda(files("many experts"), target, 0.7, tmp_path, 224)
    assert lent and seen[0][0] < seen[5][0]
    assert np.abs(found - expected).mean() < 0.05 * expected.std()


def test_a_chat_comes_back_through_the_frames_that_it_leaves(files, monkeypatch):
    file, options = files("dense"), Options(ctx_size=CONTEXT, spec="off", cpu_assist="off", ram=1)
    chosen = planned(file, Budget(PLENTY, PLENTY), options)
    monkeypatch.setattr(pager, "PINNED_PIECE", 4 * chosen.placement.work.frames.nbytes)
    with closing(Runner(chosen, LinkedCpu(), FlakyReader(file.paths, direct=False))) as runner:
        loop, pinned = Loop(runner), []
        for turn in range(2):
            for chat in range(3):
                sequence = Sequence(Request(prompt=[chat] * (600 + turn), max_tokens=1), CONTEXT)
                list(loop.run([sequence]))
                assert sequence.stats.cached_tokens == 592 * turn
            pinned.append(len(runner.device.link.pinned))
    assert pinned[1] <= pinned[0] + 2


def test_with_no_pinning_idle_pages_still_wait_in_ram(files):
    file, options = files("dense"), Options(ctx_size=CONTEXT, spec="off", cpu_assist="off", ram=1)
    device, chosen = LinkedCpu(), squeezed(file, options, 1.05, 3, on_gpu=True)
    device.link.may_pin = False
    with closing(Runner(chosen, device, FlakyReader(file.paths, direct=False))) as runner:
        chats = Chats(runner, options, 0)
        for _ in range(8):
            chats.turn()
        assert runner.room.pager.moved_bytes and chats.cached
        chats.check(file)


@cuda_targets
@pytest.mark.slow
@pytest.mark.parametrize("family", ["dense", "MoE"])
def test_the_cpu_takes_what_has_stepped_down(files, target, family, tmp_path):
    expected, found, seen = on_cuda(files(family), target, 1.0, tmp_path, 224, cpu_assist="on")
    assert seen[0][0] == 0 < seen[-2][0]
    assert np.abs(found - expected).mean() < 0.05 * expected.std()


def pins_waited_for(runner, monkeypatch):
    """A count for each step from now on."""
    pinned, waited, before_step = runner.device.link.pinned, [], runner.room.before_step

    def watched(batch):
        count = len(pinned)
        before_step(batch)
        waited.append(len(pinned) - count)

    monkeypatch.setattr(runner.room, "before_step", watched)
    return waited


@pytest.mark.parametrize("family", ["dense", "MoE"])
def test_ram_for_weights_is_pinned_during_the_pass_before_they_step_down(
    files, family, monkeypatch
):
    file, options = files(family), Options(ctx_size=CONTEXT, spec="off", cpu_assist="off", ram=1)
    chosen = squeezed(file, options, 0.9, 40, on_gpu=True)
    with closing(Runner(chosen, LinkedCpu(), FlakyReader(file.paths, direct=False))) as runner:
        loop, pinned = Loop(runner), runner.device.link.pinned
        waited, at_load = pins_waited_for(runner, monkeypatch), len(pinned)
        list(loop.run([Sequence(Request(prompt=[1] * 20, max_tokens=2), CONTEXT)]))
        assert len(pinned) == at_load
        list(loop.run([Sequence(Request(prompt=[2] * 608, max_tokens=1), CONTEXT)]))
        assert runner.plan.placement.level > 1 and not any(waited)


def test_ram_for_idle_pages_is_pinned_while_the_pass_before_runs(files, monkeypatch):
    file, options = files("dense"), Options(ctx_size=CONTEXT, spec="off", cpu_assist="off", ram=1)
    chosen = planned(file, Budget(PLENTY, PLENTY), options)
    monkeypatch.setattr(pager, "PINNED_PIECE", 4 * chosen.placement.work.frames.nbytes)
    with closing(Runner(chosen, LinkedCpu(), FlakyReader(file.paths, direct=False))) as runner:
        loop, pinned = Loop(runner), runner.device.link.pinned
        waited, at_load = pins_waited_for(runner, monkeypatch), len(pinned)
        for chat, length in enumerate((64, 608, 608)):
            assert (len(pinned) > at_load) == (chat == 2)
            list(loop.run([Sequence(Request(prompt=[chat] * length, max_tokens=1), CONTEXT)]))
        assert runner.room.pager.moved_bytes and not any(waited)


def test_a_pin_that_is_refused_before_it_is_needed_fails_nothing(files, monkeypatch):
    file, options = files("dense"), Options(ctx_size=CONTEXT, spec="off", cpu_assist="off", ram=1)
    chosen, device = squeezed(file, options, 0.3, 40, on_gpu=True), LinkedCpu()
    monkeypatch.setattr(pager, "PINNED_PIECE", 4 * chosen.placement.work.frames.nbytes)
    with closing(Runner(chosen, device, FlakyReader(file.paths, direct=False))) as runner:
        far, pin, refused = runner.executor.pages.far, device.link.pin, []

        def first_piece_only(address, nbytes):
            refused.extend([address] * (address in far[1:]))
            return address not in refused and pin(address, nbytes)

        monkeypatch.setattr(device.link, "pin", first_piece_only)
        sequence = Sequence(Request(prompt=[1] * 128, max_tokens=4), CONTEXT)
        list(Loop(runner).run([sequence]))
        assert refused and len(sequence.tokens) == 132
        assert any(address in far for address in runner.executor.pages.frames.ravel().tolist())
