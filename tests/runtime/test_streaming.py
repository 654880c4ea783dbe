"""The real runner, stream and rings, on the simulated device."""

import gc
import threading
import time
import weakref
from contextlib import closing
from dataclasses import replace

import pytest

from ntransformer.errors import InputError, StorageError
from ntransformer.planning import schedule as scheduling
from ntransformer.planning.cost import offloadable
from ntransformer.planning.plan import make_plan
from ntransformer.planning.rates import Rates
from ntransformer.program.batch import Batch, Capacity, Span
from ntransformer.program.ops import matrices
from ntransformer.runtime import hand_off, loader
from ntransformer.runtime.ring import Ring
from ntransformer.runtime.runner import Runner
from ntransformer.runtime.stream import Stream
from ntransformer.storage.memory import HostBuffer
from tests.planning.models import by_hand, llama
from tests.runtime import simulation

pytestmark = pytest.mark.timeout(120)

CAPACITY = Capacity(rows=64, outputs=1, sequences=1, context=64, pages=4)
GPU_MIXES = ["V", "R", "D", "VR", "VVD", "RD", "VRD", "VDRRRVRR", "V" * 16 + "D"]
CPU_MIXES = ["R", "D", "RD", "RRRDD", "R" * 16 + "D"]
MIXES = [(True, mix) for mix in GPU_MIXES] + [(False, mix) for mix in CPU_MIXES]
DEPTHS = [1, pytest.param(2, marks=pytest.mark.slow), 3]
STREAMED = [(True, "R"), (True, "D"), (True, "VRD"), (False, "D")]


class Rig:
    def __init__(
        self, on_gpu, mix, *, depth=2, seed=0, offload=False, most_pins=1000, lands=None, **more
    ):
        self.program = llama(layers=4, width=64, ffn=160, vocabulary=300, tied=seed % 2 == 1)
        placement = by_hand(self.program, CAPACITY, mix, on_gpu=on_gpu, depth=depth)
        self.plan = make_plan(placement, Rates(1e9, 1e9, 1e9, 1e9, 1e9, 1e9), "off")
        self.world = world = simulation.World(placement, seed)
        self.device = simulation.Device(world, linked=on_gpu, most_pins=most_pins)
        self.reader, self.cpu = simulation.Reader(world), None
        if lands is not None:
            self.reader = simulation.RingReader(world, lands)
        if offload:
            groups = tuple(offloadable(placement))
            self.plan = replace(self.plan, offloaded={1: groups, 4: groups[::2], 8: ()})
            self.cpu = simulation.Device(world, linked=False, beside_gpu=True)
        self.runner = Runner(self.plan, self.device, self.reader, self.cpu, **more)

    def step(self, rows=1):
        self.world.ran.clear()
        self.runner.step(Batch((Span(tuple(range(7, 7 + rows)), 0, (0, 1, 2, 3)),)))
        assert self.world.ran == list(self.program.ops)

    def close(self):
        self.runner.close()


def movers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("ntransformer-")]


def eventually(condition):
    """The test's time limit ends a wait in vain."""
    while not condition():
        time.sleep(0.002)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(movers())
    yield
    assert set(movers()) <= before


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize(("on_gpu", "mix"), MIXES)
def test_every_op_finds_its_own_bytes(on_gpu, mix, depth):
    for seed in range(3 * depth, 3 * depth + 3):
        with closing(Rig(on_gpu, mix, depth=depth, seed=seed)) as rig:
            for _ in range(6):
                rig.step()
        assert rig.world.faults == []
        placement = rig.plan.placement
        away = [op for op, tier in placement.tiers.items() if tier != placement.device_tier]
        assert rig.runner.streamed_bytes == 6 * placement.matrix_bytes(away)


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("mix", ["R", "VVRR", "VDRR", "DRRRVVDV"])
def test_the_cpu_takes_a_share_that_changes_with_the_rows(mix, depth):
    for seed in range(3):
        with closing(Rig(True, mix, depth=depth, seed=seed, offload=True)) as rig:
            for rows in (1, 1, 3, 4, 1, 40, 8, 2, 1):
                before = rig.cpu.made.computed
                rig.step(rows)
                assert rig.cpu.made.computed - before == 2 * len(rig.plan.offloaded_at(rows))
        assert rig.cpu.made.computed and rig.world.faults == []


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize(
    ("on_gpu", "mix", "lands"),
    [(True, "D", True), (True, "VDRRD", True), (True, "VRD", False), (False, "RD", True)],
)
def test_a_reader_with_its_own_path_fills_the_ring_it_took(on_gpu, mix, lands, depth):
    for seed in range(3):
        rig = Rig(on_gpu, mix, depth=depth, seed=seed, lands=lands, offload=on_gpu and "R" in mix)
        with closing(rig):
            for rows in (1, 1, 40, 1):
                rig.step(rows)
            held, landed = rig.runner.weights, on_gpu and lands
            assert rig.reader.ring.start == (held.link_ring if landed else held.disk_ring)
            assert bool(held.landing) == landed
        on_disk = list(rig.plan.placement.tiers.values()).count("disk")
        assert rig.reader.ring_reads >= 4 * on_disk
        assert rig.world.faults == [] and not rig.reader.ring


def test_an_error_on_the_way_into_vram_ends_the_step_and_not_the_runner():
    with closing(Rig(True, "RD", lands=True)) as rig:
        rig.reader.error = StorageError("The drive failed.")
        with pytest.raises(StorageError, match="drive failed"):
            rig.step()
        rig.reader.error = None
        rig.world.faults.clear()
        rig.step()
    assert rig.world.faults == []


class Reached:
    def wait(self):
        pass


def _skip(owner, method):
    return lambda patch: patch.setattr(owner, method, lambda *_: None)


def _forget_fence(method, fence):
    """Only the disk's ring hands out fences that the host waits for."""
    real = getattr(Ring, method)

    def mutant(ring):
        slot, given = real(ring)
        on_host = (
            threading.current_thread().name.endswith("read")
            if method == "claim"
            else (isinstance(given, simulation.Reading))
        )
        return slot, fence if on_host else given

    return lambda patch: patch.setattr(Ring, method, mutant)


def _claim_early(patch):
    real = scheduling._lag
    patch.setattr(scheduling, "_lag", lambda *arguments: real(*arguments) + 1)


@pytest.mark.parametrize(
    ("on_gpu", "mix", "mutate"),
    [
        pytest.param(True, "R", _skip(simulation.Executor, "wait_for"), id="compute before copy"),
        pytest.param(True, "R", _skip(simulation.Link, "wait_for"), id="copy before compute"),
        pytest.param(True, "D", _forget_fence("take", Reached()), id="copy before read"),
        pytest.param(True, "D", _forget_fence("claim", None), id="read before copy"),
        pytest.param(False, "D", _forget_fence("take", Reached()), id="compute before read"),
        pytest.param(False, "D", _forget_fence("claim", None), id="read before compute"),
        pytest.param(True, "R", _claim_early, id="one slot too early"),
    ],
)
def test_the_simulation_catches_a_removed_wait(monkeypatch, on_gpu, mix, mutate):
    mutate(monkeypatch)

    def is_caught(seed):
        with closing(Rig(on_gpu, mix, seed=seed)) as rig:
            for _ in range(4):
                rig.step()
            return bool(rig.world.faults)

    assert any(map(is_caught, range(12)))


def test_the_simulation_catches_a_mailbox_read_too_soon(monkeypatch):
    monkeypatch.setattr(simulation.Executor, "_await_host", lambda *_: None)
    monkeypatch.setattr(hand_off.HandOff, "finish", hand_off.HandOff.halt)

    def is_caught(seed):
        with closing(Rig(True, "VVRR", seed=seed, offload=True)) as rig:
            rig.runner.step(Batch((Span((7,), 0, (0,)),)))
            rig.world.settle()
            return any("mailbox" in fault for fault in rig.world.faults)

    assert any(map(is_caught, range(12)))


def test_row_counts_that_stream_alike_share_a_stream():
    with closing(Rig(True, "VDRR", offload=True)) as rig:
        rig.step(8)
        threads = movers()
        rig.step(40)
        assert movers() == threads
        rig.step(1)
        assert movers() != threads


@pytest.mark.parametrize(("on_gpu", "mix"), [(True, "R"), (True, "D"), (False, "D")])
def test_the_next_pass_is_fetched_while_idle(on_gpu, mix):
    with closing(Rig(on_gpu, mix, depth=3)) as rig:
        ops = [matrices(op) for op in rig.program.ops if matrices(op)]
        if on_gpu:
            count, wanted = lambda: rig.device.link.copies, sum(map(len, ops + ops[:2]))
        else:
            count, wanted = lambda: rig.reader.reads, len(ops) + 2
        loaded = count()
        rig.step()
        eventually(lambda: count() - loaded >= wanted)
        rig.world.settle()
        rig.step()
    assert rig.world.faults == []


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("on_gpu", "mix"), STREAMED[1:])
def test_a_read_error_wakes_everyone_and_is_not_the_end(on_gpu, mix, seed):
    before = movers()
    with closing(Rig(on_gpu, mix, seed=seed)) as rig:
        rig.step()
        rig.reader.error = StorageError("the drive is gone")
        with pytest.raises(StorageError, match="the drive is gone"):
            rig.step()
            rig.step()
        assert movers() == before
        rig.reader.error = None
        rig.step()
    assert rig.world.faults == []


def interrupt_at(call, real=lambda: None):
    """`real`, except that one call ends in Ctrl-C."""
    calls = iter(range(10**6))

    def interrupted(*arguments):
        result = real(*arguments)
        if next(calls) == call:
            raise KeyboardInterrupt
        return result

    return interrupted


@pytest.mark.parametrize(("on_gpu", "mix"), STREAMED)
def test_ctrl_c_at_any_op_leaves_the_runner_usable(on_gpu, mix):
    with closing(Rig(on_gpu, mix, seed=1)) as rig:
        for op in range(len(rig.program.ops)):
            rig.device.made.before_op = interrupt_at(op)
            with pytest.raises(KeyboardInterrupt):
                rig.step()
            rig.step()
    assert rig.world.faults == []


def test_a_failure_on_either_side_of_the_mailbox_leaves_the_other_waiting_for_nothing():
    with closing(Rig(True, "VVRR", offload=True)) as rig:
        for executor, calls in ((rig.device.made, 20), (rig.cpu.made, 8)):
            for call in range(calls):
                executor.before_op = interrupt_at(call)
                with pytest.raises(KeyboardInterrupt):
                    rig.step()
                rig.world.settle()
                rig.step()
    assert rig.world.faults == []


@pytest.mark.parametrize(("owner", "method"), [(threading.Thread, "start"), (Stream, "_fail")])
def test_ctrl_c_while_a_stream_starts_or_stops(monkeypatch, owner, method):
    with closing(Rig(True, "VDRR", offload=True)) as rig:
        rig.step(1)
        real, main = getattr(owner, method), threading.current_thread()
        once = interrupt_at(0, real)
        monkeypatch.setattr(
            owner, method, lambda *a: (once if threading.current_thread() is main else real)(*a)
        )
        with pytest.raises(KeyboardInterrupt):
            rig.step(8)
        assert not rig.world.queues
        rig.step(8)
        rig.step(1)
    assert rig.world.faults == []


@pytest.fixture
def host_buffers(monkeypatch):
    alive = weakref.WeakSet()

    def tracked(nbytes):
        alive.add(buffer := HostBuffer(nbytes))
        return buffer

    monkeypatch.setattr(loader, "HostBuffer", tracked)
    return alive


@pytest.mark.parametrize("how", ["close", "drop", "collect on the stream's thread"])
def test_the_end_of_a_runner_frees_everything(host_buffers, how):
    before = movers()
    rig = Rig(True, "VDRR", offload=True)
    rig.step()
    assert len(movers()) == len(before) + 3 and rig.device.link.pinned and host_buffers
    if how == "close":
        rig.close()
        rig.close()
        with pytest.raises(InputError, match="closed"):
            rig.step()
    elif how == "drop":
        del rig.runner
    else:
        dropped, read, main = threading.Event(), rig.reader.read, threading.current_thread()

        def collect_and_read(extents):
            assert threading.current_thread() is not main
            dropped.wait()
            gc.collect()
            return read(extents)

        rig.runner.drain()
        rig.reader.read = collect_and_read
        rig.runner.interpreter._begin_lap(scheduling.schedule(rig.plan.placement))
        rig.runner.cycle = rig.runner
        del rig.runner
        dropped.set()
        eventually(lambda: rig.device.closed)
    assert movers() == before
    assert all(part.closed for part in (rig.device, rig.device.made, rig.cpu, rig.reader))
    assert not rig.device.link.pinned and not host_buffers and rig.world.faults == []


@pytest.mark.parametrize("call", [0, 3, 30])
def test_ctrl_c_while_loading_frees_everything(monkeypatch, call):
    closed = []
    monkeypatch.setattr(simulation.Device, "close", lambda device: closed.append(device))
    with pytest.raises(KeyboardInterrupt):
        Rig(True, "VR", progress=interrupt_at(call, lambda *_: None))
    (device,) = closed
    assert device.made.closed and not device.link.pinned and not device.link.world.queues


def test_loading_reports_every_byte():
    reports = []
    with closing(Rig(False, "RD", progress=lambda *report: reports.append(report))) as rig:
        assert reports == sorted(reports)
        assert reports[-1] == ("load", rig.plan.ram_bytes, rig.plan.ram_bytes)


def test_large_weights_are_uploaded_in_pieces(monkeypatch):
    monkeypatch.setattr(loader, "PIECE", 4096)
    monkeypatch.setattr(loader, "PIECES_IN_FLIGHT", loader.FEWEST_PIECES)
    for seed in range(6):
        with closing(Rig(True, "V", seed=seed)) as rig:
            rig.step()
        assert rig.world.faults == []


@pytest.mark.parametrize(("most_pins", "warnings"), [(0, 1), (3, 1), (1000, 0)])
def test_a_refusal_to_pin_costs_one_warning(caplog, most_pins, warnings):
    with closing(Rig(True, "VRD", most_pins=most_pins)) as rig:
        rig.step()
        rig.step()
    assert ["refused to pin" in message for message in caplog.messages] == [True] * warnings
    assert bool(rig.device.link.unpinned_copies) == bool(warnings)
    assert rig.world.faults == []
