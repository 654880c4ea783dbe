"""Whichever tier an expert is in, and however it gets there, the logits keep their bits."""

import time
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest

from ntransformer.devices.cpu.device import CpuDevice
from ntransformer.devices.cuda.workspace import lay_out_rows
from ntransformer.errors import StorageError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.formats.quant import Q4_0, Q8_0
from ntransformer.models import trace
from ntransformer.planning.experts import pools_of
from ntransformer.planning.lending import with_loan, with_wide_mailbox
from ntransformer.planning.misses import Dealing
from ntransformer.planning.placement import Budget
from ntransformer.planning.plan import Plan, make_plan
from ntransformer.planning.rates import Rates
from ntransformer.program.batch import Batch, Capacity, Routing, SamplingParams, Span
from ntransformer.runtime.experts.cache import ExpertCache
from ntransformer.runtime.experts.prefetcher import ExpertPrefetcher
from ntransformer.runtime.hand_off import HandOff
from ntransformer.runtime.loader import Loader
from ntransformer.runtime.runner import Runner
from ntransformer.storage.files import FileReader
from tests.planning.models import by_hand
from tests.runtime.test_exactness import CPU, assert_same_bits, cuda_targets, open_device
from tests.runtime.test_streaming import interrupt_at, movers
from tests.support.devices import slow_if_emulated
from tests.support.tiny import write_tiny

CAPACITY = Capacity(rows=32, outputs=32, sequences=1, context=48, pages=3, states=1)
TOKENS = tuple(np.random.default_rng(0).integers(0, 297, 48).tolist())
CHUNKS = (18, 1, 1, 1, 1, 3, 1)
LAYERS, EXPERTS, USED = 3, 8, 2


def type_of(name):
    return Q4_0 if name.startswith("blk.2.ffn_down") else Q8_0


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """The last layer's experts are smaller, which makes two pools."""
    folder = tmp_path_factory.mktemp("experts")
    shape = {"layers": LAYERS, "experts": EXPERTS, "used": USED, "expert_ffn": 96}
    return write_tiny(folder / "m.gguf", family="qwen3moe", type=type_of, alignment=8, **shape)


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    shape = {"layers": LAYERS, "experts": EXPERTS, "used": USED, "expert_ffn": 96}
    return write_tiny(tmp_path_factory.mktemp("aligned") / "m.gguf", family="qwen3moe", **shape)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Two pools again. The one that lends has the larger slots."""
    shape = {"layers": LAYERS, "experts": 64, "used": USED, "expert_ffn": 96, "type": type_of}
    return write_tiny(tmp_path_factory.mktemp("many") / "m.gguf", family="qwen3moe", **shape)


@pytest.fixture(scope="module")
def looped(tmp_path_factory):
    """The middle layer runs three times."""
    shape = {"layers": LAYERS, "experts": 64, "used": USED, "expert_ffn": 96, "width": 128}
    return write_tiny(tmp_path_factory.mktemp("loop") / "m.gguf", family="inkling2_loop", **shape)


class FlakyReader(FileReader):
    reads_left = -1

    def read(self, extents, early=False):
        self.reads_left -= 1
        if self.reads_left == 0:
            raise StorageError("the drive failed")
        return super().read(extents, early=early)


def with_experts(placement, vram, ram, spares=4):
    """`vram` and `ram` are shares of the experts."""
    spares *= (vram if placement.on_gpu else ram) < 1
    pools = tuple(
        replace(
            pool,
            vram=int(vram * pool.count),
            ram=int(ram * pool.count),
            spare_vram=spares * placement.on_gpu,
            spare_ram=spares,
        )
        for pool in pools_of(placement.program)
    )
    return replace(placement, experts=pools)


def start(path, target, vram=0.0, ram=0.0, *, spares=4, offload="off", dense=None, reader=None):
    file, on_gpu = open_model(path), target.is_cuda
    program = trace(file.metadata, file.tensors)[1]
    placement = by_hand(program, CAPACITY, dense or "RV"[on_gpu], on_gpu=on_gpu, depth=2)
    plan = make_plan(with_experts(placement, vram, ram, spares), Rates(*[1e9] * 6), offload)
    device = open_device(target, path.parents[1] / "kernels")
    cpu = CpuDevice(2) if plan.mailbox_rows else None
    return Runner(plan, device, reader or FileReader(file.paths, direct=True), cpu)


def step(runner, first, rows, routing=None):
    span = Span(TOKENS[first : first + rows], first, (2, 0, 1))
    runner.step(Batch((span,), tuple(range(rows)), (SamplingParams(),) * rows, routing=routing))
    return runner.logits(range(rows))


def assert_close(found, expected):
    """As the two devices are, which round differently."""
    assert not np.array_equal(found, expected), "the CPU took no part"
    p, q = (x - np.logaddexp.reduce(x.astype(float), axis=1)[:, None] for x in (expected, found))
    assert (np.exp(p) * (p - q)).sum(axis=1).mean() < 0.005


def run(path, target, *shares, **how):
    with closing(start(path, target, *shares, **how)) as runner:
        steps = [step(runner, sum(CHUNKS[:i]), n) for i, n in enumerate(CHUNKS)]
        return np.concatenate(steps), runner.expert_uses


def always(*experts, foreseen=None):
    chosen = np.tile(np.int32(experts), (LAYERS, 1, 1))
    return Routing(
        chosen, chosen if foreseen is None else np.tile(np.int32(foreseen), (LAYERS, 1, 1))
    )


def test_on_the_cpu(path):
    expected, _ = run(path, CPU, 0, 1)
    for share, spares, dense in ((0.5, 4, "R"), (0.125, 8, "RD"), (0, 2, "R")):
        found, uses = run(path, CPU, 0, share, spares=spares, dense=dense)
        assert_same_bits(found, expected)
        assert uses.ram + uses.disk == sum(CHUNKS) * LAYERS * USED
        assert uses.disk and bool(uses.ram) == bool(share)


@cuda_targets
def test_on_a_gpu(path, target):
    expected, _ = run(path, target, 1)
    for vram, ram, spares, dense in ((0.5, 0.5, 4, "V"), (0.25, 0.25, 2, "VRD")):
        found, uses = run(path, target, vram, ram, spares=spares, dense=dense)
        assert_same_bits(found, expected)
        assert uses.vram and uses.ram and bool(uses.disk) == (vram + ram < 1)


@cuda_targets
@pytest.mark.slow_if_emulated
def test_the_cpu_takes_the_misses(path, target):
    """The two devices round differently, and so might route differently: the routes are fixed."""
    picks = np.random.default_rng(1).random((12, LAYERS, 2, EXPERTS)).argsort(-1)[..., :USED]
    routings = [Routing(pick, pick[::-1]) for pick in picks.astype(np.int32)]

    def logits(*shares, **how):
        with closing(start(path, target, *shares, **how)) as runner:
            steps = [step(runner, 2 * i, 2, routing) for i, routing in enumerate(routings)]
            return np.concatenate(steps)

    expected = logits(1)
    for shares, dense in (((0.25, 0.75), "V"), ((0.25, 0.25), "V"), ((0.25, 0.25), "VRD")):
        assert_close(logits(*shares, spares=8, offload="on", dense=dense), expected)


def drawn(rows, seed):
    picks = np.random.default_rng(seed).random((LAYERS, rows, EXPERTS)).argsort(-1)[..., :USED]
    return Routing(picks.astype(np.int32), picks.astype(np.int32))


@cuda_targets
def test_the_cpu_and_the_link_share_the_misses_with_no_python_between(aligned, target, monkeypatch):
    """Two spare slots make each expert a wave of its own."""
    routing = drawn(18, 2)
    with closing(start(aligned, target, 1)) as runner:
        expected = step(runner, 0, 18, routing)
    monkeypatch.delattr(ExpertCache, "supply")
    monkeypatch.setattr(Plan, "dealing", lambda *_, **__: Dealing(waves=3, cpu_first=9))
    with closing(start(aligned, target, 0.25, 0.75, spares=2, offload="on")) as runner:
        assert_close(step(runner, 0, 18, routing), expected)
        pools = runner.plan.placement.experts
        assert runner.streamed_bytes == sum(3 * len(p.ops) * p.slot_bytes for p in pools)


@cuda_targets
def test_python_comes_between_only_for_an_expert_on_the_disk(path, target, monkeypatch):
    """VRAM holds none, so the CPU has them all. Those that are read push others out of RAM."""
    picks = [(0, 1), (6, 7), (6, 7), (4, 5), (4, 5), (2, 3), (2, 3), (0, 7)]
    monkeypatch.delattr(ExpertCache, "supply")
    called, supply = [], ExpertCache.supply_on_cpu
    monkeypatch.setattr(ExpertCache, "supply_on_cpu", lambda *a: (called.append(n), supply(*a)))
    with (
        closing(start(path, target, 0, 1, offload="on")) as in_ram,
        closing(start(path, target, 0, 0.5, offload="on")) as on_disk,
    ):
        for n, pick in enumerate(picks):
            assert_same_bits(*(step(each, n, 1, always(*pick)) for each in (on_disk, in_ram)))
    assert called.count(1) == LAYERS and 7 in called and not {0, 2} & set(called)


@cuda_targets
def test_the_cpu_reads_early_what_the_gpu_has_foreseen(path, target, monkeypatch):
    def once_named(hand_off, layer):
        deadline = time.monotonic() + 60
        while (likely := foreseen(hand_off, layer)) is None and time.monotonic() < deadline:
            time.sleep(1e-3)
        return likely

    def read(routing):
        with closing(start(path, target, 0, 0.25, spares=8, offload="on")) as runner:
            step(runner, 0, 1, routing)
            return runner.expert_uses.disk_bytes

    foreseen = HandOff.foreseen
    monkeypatch.setattr(HandOff, "foreseen", once_named)
    monkeypatch.delattr(ExpertPrefetcher, "predict")
    assert read(always(6, 7, foreseen=(4, 5))) > 1.5 * read(always(6, 7))


def test_an_expert_from_the_disk_finds_a_place_among_a_few_rivals(path, monkeypatch):
    monkeypatch.setattr("ntransformer.runtime.experts.on_demand.RIVALS", 3)
    with closing(start(path, CPU, 0, 0.5)) as runner:
        for position in range(8):
            before = runner.expert_uses
            step(runner, position, 1, always(6, 7))
        assert runner.expert_uses.since(before).disk == 0


@cuda_targets
@pytest.mark.parametrize("failing", [1, *slow_if_emulated(4, 7)])
def test_a_read_that_fails_on_the_cpus_thread_spoils_only_its_pass(path, target, failing):
    with closing(start(path, target, 0, 1, offload="on")) as runner:
        expected = [step(runner, n, 1) for n in range(4)]
    reader = FlakyReader([path], direct=True)
    with closing(start(path, target, 0, 0.25, offload="on", reader=reader)) as runner:
        reader.reads_left, steps = failing, []
        while len(steps) < len(expected):
            with suppress(StorageError):
                steps.append(step(runner, len(steps), 1))
    assert reader.reads_left < 0
    assert_same_bits(np.concatenate(steps), np.concatenate(expected))


@cuda_targets
def test_an_expert_that_a_kernel_fetches_keeps_its_bits(aligned, target, monkeypatch):
    expected, _ = run(aligned, target, 1)
    monkeypatch.setattr(Plan, "dealing", lambda *_, **__: Dealing(waves=2, cpu_first=1e9))
    assert_same_bits(run(aligned, target, 0.25, 0.75, spares=8, offload="on")[0], expected)


@cuda_targets
def test_kernels_fetch_only_what_is_aligned_and_pinned(path, aligned, target, monkeypatch):
    def is_fetchable(file):
        with closing(start(file, target, 0.25, 0.75, offload="on")) as runner:
            return runner.interpreter.cache.is_fetchable

    assert is_fetchable(aligned) and not is_fetchable(path)
    monkeypatch.setattr(Loader, "pin", lambda *_: False)
    assert not is_fetchable(aligned)


def lending(path, target, offload="off"):
    """Rows beyond 8 borrow."""
    file = open_model(path)
    program, capacity = trace(file.metadata, file.tensors)[1], replace(CAPACITY, own_rows=8)
    placement = with_experts(by_hand(program, capacity, "V", on_gpu=True, depth=2), 0.75, 0.25)
    placement = replace(placement, budget=Budget(1 << 30, 1 << 30), mailbox_rows=8)
    placement = with_loan(placement, lay_out_rows(program, capacity).nbytes)
    device = open_device(target, path.parents[1] / "kernels")
    plan = make_plan(with_wide_mailbox(placement), Rates(*[1e9] * 6), offload)
    cpu = CpuDevice(2) if plan.mailbox_rows else None
    return Runner(plan, device, FileReader(file.paths, direct=True), cpu)


@cuda_targets
@pytest.mark.parametrize(("cpu_first", "check"), [(1e9, assert_same_bits), (1, assert_close)])
@pytest.mark.parametrize("guessed", [0, 5])
def test_a_wide_pass_is_dealt_through_its_stages(
    many, target, monkeypatch, cpu_first, check, guessed
):
    """Between passes that copy every expert, and small ones that start swaps."""

    def dealing(plan, rows, depth=0, **_):
        terms = Dealing(waves=1, cpu_first=cpu_first, borrows=True, guessed=guessed)
        return terms if rows > 8 and depth != 22 else None

    def routing(rows):
        picks = np.random.default_rng(rows).random((LAYERS, rows, 64)).argsort(-1)[..., :USED]
        return Routing(*[picks.astype(np.int32)] * 2)

    passes = [(0, 20), (20, 1), (21, 1), (22, 12), (34, 12), (46, 1)]
    with closing(start(many, target, 1)) as runner:
        expected = [step(runner, first, rows, routing(rows)) for first, rows in passes]
    monkeypatch.setattr(Plan, "dealing", dealing)
    with closing(lending(many, target, "auto")) as runner:
        found, copied = [], []
        for first, rows in passes:
            before = runner.streamed_bytes
            found.append(step(runner, first, rows, routing(rows)))
            copied.append(runner.streamed_bytes - before)
    assert 0 < copied[4] < copied[3] / 2
    check(np.concatenate(found), np.concatenate(expected))


@cuda_targets
def test_a_wide_pass_guesses_from_the_last_and_copies_no_expert_twice(many, target, monkeypatch):
    terms = Dealing(waves=1, cpu_first=1e9, borrows=True, guessed=USED)
    favourites = Routing(*[np.tile(np.int32([62, 63]), (LAYERS, 12, 1))] * 2)
    with closing(start(many, target, 1)) as runner:
        expected = [step(runner, first, 12, favourites) for first in (0, 12)]
    monkeypatch.setattr(Plan, "dealing", lambda plan, rows, *_, **__: terms if rows > 8 else None)
    with closing(lending(many, target, "auto")) as runner:
        needed = sum(USED * len(p.ops) * p.expert_bytes for p in runner.plan.placement.experts)
        assert_same_bits(step(runner, 0, 12, favourites), expected[0])
        assert runner.streamed_bytes == 2 * needed
        assert_same_bits(step(runner, 12, 12, favourites), expected[1])
        assert runner.streamed_bytes == 3 * needed


@cuda_targets
@pytest.mark.slow_if_emulated
@pytest.mark.parametrize("copies", [2, 9, 40])
def test_ctrl_c_in_a_wide_pass_that_is_dealt(many, target, monkeypatch, copies):
    terms = Dealing(waves=1, cpu_first=1e9, borrows=True, guessed=3)
    with closing(start(many, target, 1)) as runner:
        expected = [step(runner, 0, 1), step(runner, 1, 20)]
    monkeypatch.setattr(Plan, "dealing", lambda plan, rows, *_, **__: terms if rows > 8 else None)
    with closing(lending(many, target, "auto")) as runner:
        link = runner.device.link
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(link, "copy", interrupt_at(copies, link.copy))
            step(runner, 0, 20)
        assert_same_bits(step(runner, 0, 1), expected[0])
        assert_same_bits(step(runner, 1, 20), expected[1])


@cuda_targets
def test_a_wide_pass_borrows_the_cache_for_nothing_and_it_fills_again(many, target, monkeypatch):
    """Swaps in between move experts into the lent slots and out of them."""
    monkeypatch.setattr(Plan, "most_refills", lambda plan, pool: -(-pool.lent // 3))
    favourites = Routing(*[np.tile(np.int32([62, 63]), (LAYERS, 20, 1))] * 2)
    passes = [(0, 20, favourites), *((n, 1, always(62, 63)) for n in range(20, 24))]
    passes += [(n, 1, always(60, 61)) for n in range(24, 30)] + [(30, 12, None), (42, 2, None)]
    with closing(start(many, target, 1)) as runner:
        expected = [step(runner, *each) for each in passes]
    with closing(lending(many, target)) as runner:
        store, link, hits, empty, evicted = runner.weights.experts, runner.device.link, [], [], []
        lender, copy_back = store.slots[0], link.copy_back
        monkeypatch.setattr(link, "copy_back", lambda *a: (evicted.append(rows), copy_back(*a)))
        for (first, rows, routing), logits in zip(passes, expected, strict=True):
            before = runner.expert_uses
            assert_same_bits(step(runner, first, rows, routing), logits)
            hits.append(runner.expert_uses.since(before).vram)
            empty.append(store.vacancies(lender))
            twice = np.flatnonzero((store.vram != 0) & (store.ram != 0))
            assert (store.vram | store.ram).all()
            assert set(twice) == set(store.held_twice(lender))
    assert hits[0] == 0 and hits[3] >= USED * len(lender.pool.ops) <= hits[10]
    assert empty[0] == lender.pool.lent > empty[2] > empty[3] > empty[4] == 0 < empty[-2]
    assert set(evicted) <= {1, 2}


@cuda_targets
@pytest.mark.slow_if_emulated
@pytest.mark.parametrize("interrupted", range(4))
def test_ctrl_c_while_a_loan_is_taken_or_refilled(many, target, monkeypatch, interrupted):
    passes = [(0, 12), (12, 1), (13, 1), (14, 12), (26, 1)]
    with closing(start(many, target, 1)) as runner:
        expected = [step(runner, *each) for each in passes]
    with closing(lending(many, target)) as runner:
        store, found = runner.weights.experts, []
        for number, each in enumerate(passes):
            # A pass copies experts in, enters them at its end, and a wide one takes them out.
            owner, method = (runner.device.link, "copy") if number < 2 else (store, "set_vram")
            if number == interrupted:
                with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                    patch.setattr(owner, method, interrupt_at(2, getattr(owner, method)))
                    step(runner, *each)
            found.append(step(runner, *each))
    assert_same_bits(np.concatenate(found), np.concatenate(expected))


@cuda_targets
def test_ctrl_c_in_the_middle_of_a_swap_costs_no_spare_slot(path, target, monkeypatch):
    with closing(start(path, target, 0.25, 0.75)) as runner:
        store = runner.weights.experts
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(store, "set_vram", interrupt_at(2, store.set_vram))
            for position in range(9):
                step(runner, position, 1, always(6, 7))
        step(runner, 0, 1)
        assert np.count_nonzero(store.vram) == sum(each.pool.vram for each in store.slots)


@cuda_targets
@pytest.mark.parametrize("offload", ["off", "on"])
def test_experts_in_demand_move_to_vram(path, target, offload):
    with closing(start(path, target, 0.25, 0.25, offload=offload)) as runner:
        for position in range(9):
            before = runner.expert_uses
            step(runner, position, 1, always(6, 7))
        assert runner.expert_uses.since(before) == (LAYERS * USED, 0, 0, 0)


def test_a_loop_finds_its_weights_in_any_tier(looped):
    expected, _ = run(looped, CPU, 0, 1)
    found, uses = run(looped, CPU, 0, 0.25, spares=8, dense="RD")
    assert_same_bits(found, expected)
    assert uses.disk and uses.ram + uses.disk == sum(CHUNKS) * (LAYERS + 2) * USED


@cuda_targets
@pytest.mark.slow_if_emulated
def test_a_loop_finds_its_weights_in_any_tier_beside_a_gpu(looped, target, monkeypatch):
    expected, _ = run(looped, target, 1)
    assert_same_bits(run(looped, target, 0.25, 0.25, dense="VRD")[0], expected)
    with closing(start(looped, target, 1)) as whole, closing(lending(looped, target)) as lender:
        for first, rows in ((0, 20), (20, 1)):
            assert_same_bits(step(lender, first, rows), step(whole, first, rows))
    picks = np.random.default_rng(3).random((LAYERS + 2, 4, 64)).argsort(-1)[..., :USED]
    routing = Routing(*[picks.astype(np.int32)] * 2)
    with closing(start(looped, target, 1)) as runner:
        expected = step(runner, 0, 4, routing)
    for cpu_first, check in ((1e9, assert_same_bits), (0, assert_close)):
        dealing = Dealing(waves=9, cpu_first=cpu_first, foresees=True)
        monkeypatch.setattr(Plan, "dealing", lambda *_, dealing=dealing, **__: dealing)
        with closing(start(looped, target, 0.25, 0.75, spares=8, offload="on")) as runner:
            check(step(runner, 0, 4, routing), expected)


def test_a_prediction_is_read_early_and_counts_as_a_miss(path):
    def uses(routing):
        with closing(start(path, CPU, 0, 0.25, spares=8)) as runner:
            step(runner, 0, 1, routing)
            return runner.expert_uses

    right, wrong = uses(always(6, 7)), uses(always(6, 7, foreseen=(4, 5)))
    assert right.disk == wrong.disk == LAYERS * USED
    assert wrong.disk_bytes > 1.5 * right.disk_bytes


def test_the_next_router_is_run_early(path):
    with closing(start(path, CPU, 0, 0, spares=8)) as runner:
        cache, named = runner.interpreter.cache, []
        foresee = cache._foresee
        cache._on_demand._foresee = lambda layer: named.append(foresee(layer)) or named[-1]
        right = 0
        for position in range(30):
            step(runner, position, 1)
            chosen = cache._chosen[:, 0] + EXPERTS * np.arange(LAYERS)[:, None]
            right += sum(len({*named[-LAYERS + i]} & {*chosen[i + 1]}) for i in range(LAYERS - 1))
    assert right / (30 * (LAYERS - 1) * USED) > 1.6 * USED / EXPERTS


@pytest.mark.parametrize("failing", [1, 2, 5, 9])
def test_a_failed_read_spoils_only_its_own_pass(path, failing):
    expected, _ = run(path, CPU, 0, 1)
    reader = FlakyReader([path], direct=True)
    with closing(start(path, CPU, 0, 0.25, reader=reader)) as runner:
        reader.reads_left, steps = failing, []
        while len(steps) < len(CHUNKS):
            with suppress(StorageError):
                steps.append(step(runner, sum(CHUNKS[: len(steps)]), CHUNKS[len(steps)]))
    assert reader.reads_left < 0
    assert_same_bits(np.concatenate(steps), expected)


def test_mending_the_cache_cancels_no_read_of_the_next_pass(path, monkeypatch):
    with closing(start(path, CPU, 0, 0.25, dense="RD")) as runner:
        expected, cache, beside = step(runner, 0, 2), runner.interpreter.cache, []
        before, recover = movers(), cache.recover
        monkeypatch.setattr(cache, "recover", lambda: beside.append(movers()) or recover())
        with pytest.raises(ValueError, match="routing"):
            step(runner, 0, 2, always(6, 7))
        assert_same_bits(step(runner, 0, 2), expected)
    assert [thread.name for thread in before if thread not in beside[0]] == ["ntransformer-read"]
