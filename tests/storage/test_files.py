import ctypes
import errno
import mmap
import os
import random
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest

from ntransformer.errors import BudgetError, StorageError
from ntransformer.storage import files
from ntransformer.storage.files import BLOCK, CHUNK, FileReader
from ntransformer.storage.memory import HostBuffer
from ntransformer.storage.reader import Extent

SIZE = 2 * CHUNK + 5 * BLOCK + 123
DATA = np.random.default_rng(0).bytes(SIZE)
both_ways = pytest.mark.parametrize("direct", [True, False], ids=["direct", "buffered"])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path / "data"


def fetch(reader, offset=0, nbytes=SIZE, shard=0):
    """Checks on the way that only the blocks of the extent are written."""
    start = BLOCK + offset % BLOCK
    end = -(-(start + nbytes) // BLOCK) * BLOCK
    buffer = HostBuffer(end + BLOCK)
    try:
        reader.read([Extent(shard, offset, nbytes, buffer.address + start)]).wait()
    finally:
        reader.cancel()
    assert not buffer.array[:BLOCK].any() and not buffer.array[end:].any()
    return buffer.array[start : start + nbytes].tobytes()


@both_ways
def test_any_range_is_read_up_to_the_end_of_the_file(path, direct):
    starts = (0, 16, BLOCK - 1, BLOCK, CHUNK - 1, SIZE - 124, SIZE - 1)
    with closing(FileReader([path], direct=direct)) as reader:
        for offset in starts:
            for nbytes in {min(n, SIZE - offset) for n in (1, BLOCK, CHUNK, CHUNK + 1, SIZE)}:
                assert fetch(reader, offset, nbytes) == DATA[offset : offset + nbytes]
        assert reader.read_small(0, [SIZE - 7, 3], 7) == DATA[-7:] + DATA[3:10]


def refuse(monkeypatch, name, code, is_refused):
    real = getattr(os, name)

    def call(*arguments):
        if is_refused(*arguments):
            raise OSError(code, os.strerror(code))
        return real(*arguments)

    monkeypatch.setattr(os, name, call)


def fail_direct_reads(monkeypatch, code):
    """They do not pass through Python, so they get a file that really fails in that way."""
    real, other = os.open, {errno.EINVAL: "/proc/self/ns/mnt", errno.EIO: "/proc/self/mem"}[code]

    def opened(path, flags):
        return real(other, os.O_RDONLY) if flags & os.O_DIRECT else real(path, flags)

    monkeypatch.setattr(os, "open", opened)


@pytest.mark.parametrize("quiet", [False, True])
@pytest.mark.parametrize("at", ["open", "read"])
def test_refused_direct_reads_fall_back_with_one_warning(path, monkeypatch, caplog, at, quiet):
    if at == "open":
        refuse(monkeypatch, "open", errno.EINVAL, lambda _, flags, *__: flags & os.O_DIRECT)
    else:
        fail_direct_reads(monkeypatch, errno.EINVAL)
    with closing(FileReader([path, path], direct=True, quiet=quiet)) as reader:
        assert fetch(reader) == fetch(reader, shard=1) == DATA
        assert not reader.direct
    assert ["using buffered reads" in text for text in caplog.messages] == [True] * (not quiet)


@both_ways
def test_a_failing_drive_is_named(path, monkeypatch, direct):
    if direct:
        fail_direct_reads(monkeypatch, errno.EIO)
    else:
        refuse(monkeypatch, "preadv", errno.EIO, lambda _, __, offset: offset == CHUNK)
    refuse(monkeypatch, "pread", errno.EIO, lambda *_: True)
    with closing(FileReader([path], direct=direct)) as reader:
        for read in (lambda: fetch(reader), lambda: reader.read_small(0, [0], 8)):
            with pytest.raises(StorageError, match="data failed: Input/output error"):
                read()


@both_ways
@pytest.mark.parametrize(
    "change",
    [lambda p: os.truncate(p, CHUNK + 77), lambda p: os.utime(p, (1, 1))],
    ids=["cut", "rewritten"],
)
def test_a_file_that_changes_is_noticed(path, direct, change):
    with closing(FileReader([path], direct=direct)) as reader:
        change(path)
        for read in (lambda: fetch(reader, CHUNK, CHUNK), lambda: reader.read_small(0, [0], 8)):
            with pytest.raises(StorageError, match="cut short or changed"):
                read()


def test_a_missing_shard_leaves_no_file_open(path):
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    with pytest.raises(StorageError, match=r"Cannot open .*absent"):
        FileReader([path, path.with_name("absent")], direct=True)
    assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208


def test_cancel_drops_queued_reads_and_waits_for_running_ones(path, monkeypatch):
    started, proceed, finished, real = threading.Event(), threading.Event(), [], os.preadv

    def slow(*arguments):
        started.set()
        proceed.wait()
        finished.append(real(*arguments))
        return finished[-1]

    monkeypatch.setattr(os, "preadv", slow)
    monkeypatch.setattr(files, "THREADS", 1)
    buffer = HostBuffer(SIZE + BLOCK)
    with closing(FileReader([path], direct=False)) as reader:
        reading = reader.read([Extent(0, 0, SIZE, buffer.address)])
        started.wait()
        threading.Timer(0.2, proceed.set).start()
        reader.cancel()
        assert finished == [CHUNK]
        with pytest.raises(CancelledError):
            reading.wait()
    assert finished == [CHUNK]


def test_a_closed_reader_has_no_threads_and_refuses_to_read(path):
    before = set(threading.enumerate())
    with closing(FileReader([path], direct=True)) as reader:
        assert fetch(reader) == DATA
    assert set(threading.enumerate()) <= before
    with pytest.raises(StorageError, match="closed"):
        reader.read([])


def test_a_direct_read_takes_no_python(path, monkeypatch):
    monkeypatch.delattr(FileReader, "_fill")
    with closing(FileReader([path], direct=True)) as reader:
        if not reader.direct:
            pytest.skip("the temporary folder's file system has no direct reads")
        assert fetch(reader) == DATA


@both_ways
def test_reads_from_several_threads_are_whole_unless_cancelled(path, direct):
    def read_at_random(seed):
        draw, buffer, whole = random.Random(seed), HostBuffer(64 * BLOCK), 0
        for _ in range(150):
            buffer.array.fill(0)
            starts = [draw.randrange(SIZE // BLOCK) * BLOCK for _ in range(draw.randrange(64))]
            extents = [
                Extent(0, at, BLOCK, buffer.address + n * BLOCK) for n, at in enumerate(starts)
            ]
            reading = reader.read(extents, early=draw.random() < 0.5)
            if draw.random() < 0.05:
                reader.cancel()
            with suppress(CancelledError):
                reading.wait()
                expected = b"".join(DATA[at : at + BLOCK] for at in starts)
                assert buffer.array[: len(expected)].tobytes() == expected
                whole += 1
        return whole

    with closing(FileReader([path], direct=direct)) as reader, ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(read_at_random, range(3))) > 300


def test_early_reads_go_a_few_at_a_time_and_hold_up_no_other(path, monkeypatch):
    started, proceed, real = threading.Semaphore(0), threading.Event(), os.preadv

    def slow(descriptor, buffers, offset):
        if offset:
            started.release()
            proceed.wait(10)
        return real(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", slow)
    buffer = HostBuffer(SIZE + BLOCK)
    blocks = [Extent(0, at, BLOCK, buffer.address + at) for at in range(0, 40 * BLOCK, BLOCK)]
    with closing(FileReader([path], direct=False)) as reader:
        early = reader.read(blocks[1:], early=True)
        assert all(started.acquire(timeout=10) for _ in range(files.EARLY_THREADS))
        reader.read(blocks[:1]).wait()
        assert not started.acquire(timeout=0.1) and not buffer.array[BLOCK:].any()
        proceed.set()
        early.wait()
    assert buffer.array[: 40 * BLOCK].tobytes() == DATA[: 40 * BLOCK]


def cached_bytes(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
        address = np.frombuffer(mapped, np.uint8).ctypes.data
        arguments = map(ctypes.c_size_t, (address, len(mapped), pages.ctypes.data))
        assert ctypes.CDLL(None).mincore(*arguments) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


@pytest.mark.parametrize(("direct", "keep_cached"), [(True, False), (False, False), (False, True)])
def test_streaming_leaves_no_page_cache_behind(path, direct, keep_cached):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(path):
        pytest.skip("the temporary folder's file system keeps its files in memory")
    with closing(FileReader([path], direct=direct, keep_cached=keep_cached)) as reader:
        assert fetch(reader, 0, 100_000) + fetch(reader, 100_000, SIZE - 100_000) == DATA
    assert cached_bytes(path) >= SIZE if keep_cached else cached_bytes(path) == 0


def test_memory_that_the_system_refuses_is_a_budget_error():
    with pytest.raises(BudgetError, match="lower --ram"):
        HostBuffer(1 << 60)
