"""Whichever tier an expert is in, and however it gets there, the logits keep their bits."""

from contextlib import closing, suppress
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from ntransformer.devices.cpu.device import CpuDevice
from ntransformer.errors import StorageError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.formats.quant import Q4_0, Q8_0
from ntransformer.models import trace
from ntransformer.planning.cost import Rates
from ntransformer.planning.experts import pools_of
from ntransformer.planning.plan import Plan, make_plan
from ntransformer.program.batch import Batch, Capacity, Routing, SamplingParams, Span
from ntransformer.runtime.experts.workers import InPlace, OverLink, Split
from ntransformer.runtime.runner import Runner
from ntransformer.storage.files import FileReader
from tests.planning.models import by_hand
from tests.runtime.test_exactness import CPU, assert_same_bits, cuda_targets, open_device
from tests.runtime.test_streaming import movers
from tests.support.tiny import write_tiny

CAPACITY = Capacity(rows=32, outputs=32, sequences=1, context=48, pages=3)
TOKENS = tuple(np.random.default_rng(0).integers(0, 297, 48).tolist())
CHUNKS = (18, 1, 1, 1, 1, 3, 1)
LAYERS, EXPERTS, USED = 3, 8, 2


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """The last layer's experts are smaller, which makes two pools."""

    def type_of(name):
        return Q4_0 if name.startswith("blk.2.ffn_down") else Q8_0

    folder = tmp_path_factory.mktemp("experts")
    shape = {"layers": LAYERS, "experts": EXPERTS, "used": USED, "expert_ffn": 96}
    return write_tiny(folder / "m.gguf", family="qwen3moe", type=type_of, alignment=8, **shape)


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
    for shares in ((0.25, 0.75), (0.25, 0.25)):
        assert_close(logits(*shares, spares=8, offload="on"), expected)


@cuda_targets
def test_the_cpu_and_the_link_share_the_misses(path, target, monkeypatch):
    """Two spare slots make each expert a wave of its own."""
    rows, turns = 18, []
    picks = np.random.default_rng(2).random((LAYERS, rows, EXPERTS)).argsort(-1)[..., :USED]
    routing = Routing(picks.astype(np.int32), picks.astype(np.int32))
    with closing(start(path, target, 1)) as runner:
        expected = step(runner, 0, rows, routing)

    def watch(worker):
        def run(self, layer, numbers, slots, real=worker.run):
            turns.extend((layer, worker, number) for number in numbers)
            return real(self, layer, numbers, slots)

        monkeypatch.setattr(worker, "run", run)

    watch(InPlace), watch(OverLink)
    monkeypatch.setattr(Plan, "cpu_share", lambda plan, rows: 1 / 3)
    with closing(start(path, target, 0.25, 0.75, spares=2, offload="on")) as runner:
        assert_close(step(runner, 0, rows, routing), expected)
    workers = [worker for layer, worker, _ in turns if layer == 0]
    assert workers == [OverLink, OverLink, InPlace, OverLink, InPlace, OverLink]
    uses = np.bincount(picks[0].ravel())
    cpu, link = ([uses[t[2]] for t in turns if t[:2] == (0, w)] for w in (InPlace, OverLink))
    assert max(cpu) <= min(link)

    with closing(start(path, target, 0.25, 0.25, offload="on")) as runner:
        assert_close(step(runner, 0, rows, routing), expected)
        assert runner.expert_uses.disk


def test_a_wave_that_the_cpu_takes_whole_still_waits_for_earlier_copies():
    """Its experts may replace, in RAM, one that the link is still reading."""
    store = Mock(ops=[], count=4, gpu_table=np.zeros((12, 3), np.int64), on_device=8)
    store.row_offset.return_value = 0
    cpu, link = Mock(**{"run.return_value": None}), Mock(**{"wave_size.return_value": 2})
    link.run.side_effect = lambda layer, numbers, slots: "copied" if numbers else None
    split = Split(store, Mock(), Mock(), cpu, link)
    split.divide(np.array([1, 2]), np.array([5, 1]), 0.5)
    assert store.gpu_table[8:, 0].tolist() == [8, 8, 0, 8]
    assert split.run(0, [1], [100]) == split.run(0, [2], [200]) == "copied"
    cpu.run.assert_called_with(0, [2], [200])


@cuda_targets
@pytest.mark.parametrize("offload", ["off", "on"])
def test_experts_in_demand_move_to_vram(path, target, offload):
    with closing(start(path, target, 0.25, 0.25, offload=offload)) as runner:
        for position in range(9):
            before = runner.expert_uses
            step(runner, position, 1, always(6, 7))
        assert runner.expert_uses.since(before) == (LAYERS * USED, 0, 0, 0)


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
        cache._foresee = lambda layer: named.append(foresee(layer)) or named[-1]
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
