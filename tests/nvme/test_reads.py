"""Both submitters, the CPU's thread and the GPU's kernel, against the software controller."""

import time
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest

from ntransformer.errors import StorageError
from ntransformer.hardware import gpu_nvme
from ntransformer.storage.memory import HostBuffer
from ntransformer.storage.nvme import pump
from ntransformer.storage.nvme.controller import Controller
from ntransformer.storage.nvme.queue import FIRST_DOORBELL
from ntransformer.storage.reader import Extent
from tests.nvme.drive import NEVER, PAGE, SoftDrive, open_reader

pytestmark = pytest.mark.timeout(60)

RING = 10 << 20
UNTOUCHED = 0xEE
REAL = pytest.param("gpu", marks=pytest.mark.gpu)


class Bench:
    def __init__(self, drive, reader, ring, gpu):
        self.drive, self.state, self.reader, self.ring = drive, drive.state, reader, ring
        self.gpu = gpu
        self.files = [np.fromfile(path, np.uint8) for path in drive.paths]

    def extent(self, offset, nbytes, page=0, shard=0):
        return Extent(shard, offset, nbytes, self.ring.address + page * PAGE + offset % PAGE)

    def check(self, *extents):
        """The bytes arrive, and nothing outside their pages is written."""
        ring = self.ring.array
        ring.fill(UNTOUCHED)
        self.reader.read(extents).wait()
        for extent in extents:
            at, expected = extent.address - self.ring.address, self.files[extent.shard]
            end = at + extent.nbytes
            assert np.array_equal(ring[at:end], expected[extent.offset :][: extent.nbytes])
            ring[at - at % PAGE : end + -end % PAGE] = UNTOUCHED
        assert ring.min() == ring.max() == UNTOUCHED


@pytest.fixture(params=["cpu", "emulated", REAL])
def bench(request, noise, open_gpu):
    @contextmanager
    def start(**drive_settings):
        with ExitStack() as cleanup:
            gpu = None
            if request.param != "cpu":
                gpu = cleanup.enter_context(closing(open_gpu(request.param)))
            ring = HostBuffer(RING)
            drive = cleanup.enter_context(SoftDrive(noise, **drive_settings))
            reader = cleanup.enter_context(closing(open_reader(drive, gpu)))
            reader.attach_host(ring.address, RING)
            yield Bench(drive, reader, ring, gpu)

    return start


@pytest.mark.parametrize(
    "settings",
    [
        {"block": 512, "mdts": 5, "lba": 2049},
        {"block": 4096, "mdts": 0, "lba": 2**32 + 7, "stride_shift": 2},
        {"block": 512, "mdts": 1, "lba": 2**32 - 9, "entries": 2, "stride_shift": 9},
    ],
    ids=["512", "4096-chained", "tiny-queue"],
)
def test_reads_are_exact(bench, settings):
    with bench(**settings) as b:
        for pages in (1, 2, 3, 33):
            b.check(b.extent(5 * PAGE + 96, pages * PAGE - 96, page=3))
        b.check(b.extent(69_000, 1001, page=RING // PAGE - 2, shard=1))
        # More runs than one launch holds.
        b.check(*(b.extent(7001 * n, 5000, page=4 * n, shard=n % 2) for n in range(9)))
        if "entries" not in settings:
            # Around the longest list that needs no second page, and the longest of all.
            for pages in (513, 514, 1024, 1025):
                b.check(b.extent(PAGE, pages * PAGE, page=1))
            b.check(b.extent(0, len(b.files[0])))
        assert (b.state.chains > 0) == (settings["mdts"] == 0)
        assert b.state.wraps or settings["mdts"] == 0
    assert b.state.shutdowns == 1


def test_many_commands_are_in_flight_and_complete_in_any_order(bench):
    with bench(mdts=1) as b:
        b.check(b.extent(0, 4 << 20))
        assert b.state.reads == 512 and b.state.wraps == 8
        assert b.state.most_in_flight == 32 and b.state.reordered > 100


def test_a_read_error_names_its_block_and_reading_can_go_on(bench):
    with bench(mdts=3, lba=2**33) as b:
        b.state.bad_block = 2**33 + 64 * 50 + 5
        good, bad = (b.reader.read([b.extent(0, n)]) for n in (1 << 20, 4 << 20))
        with pytest.raises(StorageError, match=f"block {2**33 + 64 * 50:,} .unrecovered read"):
            bad.wait()
        b.reader.cancel()
        good.wait()
        b.state.bad_block = NEVER
        b.check(b.extent(0, 4 << 20))


@pytest.mark.parametrize(
    ("fault", "message"), [("silent_after", "silent for 0.2 s"), ("stray_after", "never given")]
)
def test_a_drive_that_loses_commands_is_stopped(bench, monkeypatch, fault, message):
    for module in (pump, gpu_nvme):
        monkeypatch.setattr(module, "SILENT_SECONDS", 0.2)
    with bench(mdts=1) as b:
        setattr(b.state, fault, 40)
        readings = [b.reader.read([b.extent(0, 1 << 20)]) for _ in range(50)]
        for reading in readings:
            with pytest.raises(StorageError, match=message):
                reading.wait()
        # The first failure resets the drive and its doorbell. No later read has rung it again, so
        # none had a time-out of its own to wait for.
        assert b.drive.registers[FIRST_DOORBELL // 4 + 2] == 0
        assert b.drive.is_stopped
        b.reader.cancel()
        with pytest.raises(StorageError, match=message):
            b.reader.read([b.extent(0, 1)]).wait()


def test_nothing_is_written_after_a_cancel(bench):
    with bench(mdts=1) as b:
        readings = [b.reader.read([b.extent(0, 8 << 20)]) for _ in range(100)]
        readings[0].wait()
        b.reader.cancel()
        reads = b.state.reads
        b.ring.array.fill(UNTOUCHED)
        time.sleep(0.02)
        assert b.state.reads == reads and (b.ring.array == UNTOUCHED).all()
        b.check(b.extent(123, 456_789))
        readings[0].wait()
        with pytest.raises(CancelledError):
            readings[-1].wait()


@pytest.mark.parametrize("bench", ["emulated", REAL], indirect=True)
def test_calls_that_wait_for_the_whole_gpu_get_past_a_polling_kernel(bench):
    with bench(mdts=1) as b:
        readings = [b.reader.read([b.extent(0, 1 << 20)]) for _ in range(20)]
        other = HostBuffer(1 << 20)
        assert b.gpu.link.pin(other.address, other.nbytes)
        b.gpu.link.unpin(other.address)
        with b.gpu.borrow(1 << 16) as address:
            b.gpu.read(address, 1 << 16, 1)
        for reading in readings:
            reading.wait()
        assert np.array_equal(b.ring.array[: 1 << 20], b.files[0][: 1 << 20])


@pytest.mark.parametrize("bench", ["emulated", REAL], indirect=True)
def test_compute_goes_on_while_the_kernel_polls(bench):
    with bench() as b, b.gpu.borrow(1 << 16) as address:
        b.gpu.read(address, 1 << 16, 1)
        b.state.silent_after = 0
        reading = b.reader.read([b.extent(0, 1 << 20)])
        # Were this to wait for the kernel, the kernel would time out first.
        b.gpu.read(address, 1 << 16, 3)
        b.gpu.upload(address, b.ring.address + RING - PAGE, PAGE)
        assert b.state.reads == 0
        b.state.silent_after = NEVER
        reading.wait()
        assert np.array_equal(b.ring.array[: 1 << 20], b.files[0][: 1 << 20])


@pytest.mark.parametrize("bench", ["cpu"], indirect=True)
def test_only_the_ring_is_read_from_the_drive(bench):
    with bench() as b:
        elsewhere = HostBuffer(2 * PAGE)
        b.reader.read([Extent(1, 100, 5000, elsewhere.address + 100)]).wait()
        assert np.array_equal(elsewhere.array[100:5100], b.files[1][100:5100])
        for stray in (b.extent(0, PAGE + 1, RING // PAGE - 1), Extent(0, 1, 1, b.ring.address)):
            with pytest.raises(ValueError, match="ring's pages"):
                b.reader.read([stray])
        assert b.state.reads == 0


@pytest.mark.parametrize(
    ("register", "value", "message"), [(7, 0xFFFFFFFF, "asleep"), (1, 1 << 16 | 1 << 5, "4 KiB")]
)
def test_a_controller_that_cannot_be_used_is_refused(noise, register, value, message):
    drive = SoftDrive(noise)
    drive.freeze()
    drive.registers[register] = value
    with pytest.raises(StorageError, match=message):
        Controller(drive)
    assert drive.closed and not drive.state.dma_allowed
