"""Against a stand-in for the library, which fills in the real bindings' statistics."""

import ctypes
import os
import sys
from contextlib import closing

import numpy as np
import pytest

from ntransformer.errors import StorageError
from ntransformer.storage import cufile
from ntransformer.storage.cufile import CufileReader
from ntransformer.storage.memory import HostBuffer, view
from ntransformer.storage.reader import Extent

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cuFile is for Linux only")


class Library:
    def __init__(self, counter, failing=None):
        from cuda.bindings import cufile as real

        self._real, self.StatsLevel3 = real, real.StatsLevel3
        self._counter, self.failing, self.calls, self._reads = counter, failing, [], 0

    def __getattr__(self, name):
        def call(*arguments):
            getattr(self._real, name)
            if name == self.failing:
                raise RuntimeError(f"{name} says no.\nAt length.")
            self.calls.append(name)
            own = getattr(type(self), f"_{name}", None)
            return own and own(self, *arguments)

        return call

    def _handle_register(self, address):
        description = self._real.Descr.from_ptr(address)
        assert description.type == self._real.FileHandleType.OPAQUE_FD and not description.fs_ops
        return ctypes.c_int.from_address(address + self._real.descr_dtype.fields["handle"][1]).value

    def _read(self, descriptor, base, nbytes, offset, skip):
        self._reads += 1
        return os.preadv(descriptor, [view(base + skip, nbytes)], offset)

    def _get_stats_l3(self, address):
        layout = self._real.stats_level3_dtype
        assert 4 * layout.itemsize < cufile.STATISTICS_BYTES
        statistics = np.frombuffer(view(address, layout.itemsize), layout)
        statistics["num_gpus"] = 2
        statistics["per_gpu_stats"][self._counter][0, 1] = self._reads

    def is_balanced(self):
        pairs = [("driver_open", "driver_close")]
        pairs += [(f"{what}_register", f"{what}_deregister") for what in ("handle", "buf")]
        return all(self.calls.count(do) == self.calls.count(undo) for do, undo in pairs)


@pytest.fixture
def attach(noise, monkeypatch):
    def start(library):
        monkeypatch.setattr(cufile, "BINDINGS", "stand_in")
        monkeypatch.setitem(sys.modules, "stand_in", library)
        reader, ring = CufileReader(noise, lambda: None), HostBuffer(10 << 20)
        return reader, ring, reader.attach_device(ring.address, ring.nbytes)

    return start


def check_read(reader, ring, path):
    expected = np.fromfile(path, np.uint8)[4100:]
    reader.read([Extent(0, 4100, len(expected), ring.address + 8196)]).wait()
    assert np.array_equal(ring.array[8196:][: len(expected)], expected)


@pytest.mark.parametrize("counter", ["n_p2p_reads", "n_nvfs_reads"])
def test_true_peer_to_peer_is_used(attach, noise, counter):
    reader, ring, taken = attach(library := Library(counter))
    with closing(reader):
        assert taken and reader.refusal is None
        check_read(reader, ring, noise[0])
        assert library.calls.count("read") == len(noise) + 3
        library.failing = "read"
        with pytest.raises(StorageError, match=r"through cuFile failed: read says no\. Check"):
            check_read(reader, ring, noise[0])
    assert library.is_balanced()


@pytest.mark.parametrize(
    ("counter", "failing", "reason"),
    [
        ("n_posix_reads", None, "compatibility mode"),
        ("n_total_reads", None, "compatibility mode"),
        ("n_p2p_reads", "get_version", "pip install nvidia-cufile"),
        ("n_p2p_reads", "driver_open", "did not start: driver_open says no"),
        ("n_p2p_reads", "handle_register", "refuses the drive or file system"),
        ("n_p2p_reads", "buf_register", "this GPU's memory"),
        ("n_p2p_reads", "get_stats_l3", "no statistics"),
    ],
)
def test_anything_less_falls_back_with_its_reason(attach, noise, caplog, counter, failing, reason):
    reader, ring, taken = attach(library := Library(counter, failing))
    with closing(reader):
        assert not taken and library.is_balanced()
        assert reason in reader.refusal and reader.refusal in caplog.text
        library.calls.clear()
        check_read(reader, ring, noise[0])
        assert not library.calls
