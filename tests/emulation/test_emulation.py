"""The emulation computes what the instructions do, and catches the bugs it is there to catch."""

import re
from pathlib import Path

import numpy as np
import pytest

from ntransformer.devices.cuda.gpu import KERNEL_FOLDER, Kernel, Launch
from ntransformer.devices.structs import Structs
from tests.emulation import EmulatedGpu, KernelFault, find_compiler
from tests.emulation.build import HERE

pytestmark = pytest.mark.skipif(not find_compiler(), reason="needs g++")

POISON = 0xFFFFFFFF
WORDS = 1 << 16
ARGUMENTS = Structs([Path(__file__).with_name("probe.cu")]).Arguments


class Bench:
    def __init__(self):
        self.gpu = EmulatedGpu(folders=())
        self.src, self.dst = self.gpu.allocate(4 * WORDS), self.gpu.allocate(4 * WORDS)

    def launch(self, probe, threads=32, blocks=1, shared=1024, src=None, dst=None):
        arguments = bytes(ARGUMENTS(out=dst or self.dst, probe=probe, **{"in": src or self.src}))
        return Launch(Kernel("probe"), (blocks, 1, 1), threads, shared, arguments)

    def run(self, data, *launches):
        self.gpu.upload(self.src, data.ctypes.data, data.nbytes)
        self.gpu.launch(launches)
        out = np.empty(WORDS, np.uint32)
        self.gpu.download(out.ctypes.data, self.dst, out.nbytes)
        return out


@pytest.fixture
def bench():
    bench = Bench()
    yield bench
    bench.gpu.close()


def test_both_headers_define_the_same_functions():
    def names(folder):
        return set(re.findall(r"^DEVICE [^(]*?(\w+)\(", (folder / "ptx.cuh").read_text(), re.M))

    assert names(HERE) == names(KERNEL_FOLDER)


@pytest.mark.parametrize(
    ("probe", "dtype", "depth"),
    [(0, "i1", 32), (1, "i1", 16), (2, "f2", 16), (3, "f4", 8), (4, "f4", 4), (5, "f2", 16)],
)
def test_ldmatrix_and_mma_multiply_matrices(bench, probe, dtype, depth):
    values = np.random.default_rng(0).integers(-128, 128, (24, 32 // np.dtype(dtype).itemsize))
    data = values.astype(dtype)
    if dtype == "f4":
        data.view(np.uint32)[data != 0] |= 0x1FFF
    if probe == 5:
        data[16:] = data[16:].T.reshape(8, 16)
    product = bench.run(data, bench.launch(probe))[:128].view(np.float32).reshape(16, 8)
    np.testing.assert_array_equal(product, values[:16, :depth] @ values[16:, :depth].T + 1)


def test_bit_operations(bench):
    rng, index = np.random.default_rng(0), np.arange(8192)
    floats = (rng.standard_normal(8192) * 2.0 ** rng.integers(-28, 18, 8192)).astype(np.float32)
    x = floats.view(np.uint32)
    x[::3] &= 0xFFFFF000  # Ties.
    y, z = x[index ^ 1], x[index ^ 2]
    out = bench.run(x, bench.launch(6, threads=256, blocks=32)).reshape(-1, 8).T.copy()

    np.testing.assert_array_equal(out[0].view(np.float32), x.astype(np.uint16).view(np.float16))
    with np.errstate(over="ignore"):
        halves = np.stack([floats, floats[index ^ 1]], 1).astype(np.float16)
    np.testing.assert_array_equal(out[1], halves.view(np.uint32).ravel())
    both = np.stack([x, y], 1).view(np.int8)
    nibbles = z[:, None] >> np.arange(0, 16, 4) & 15
    picked = np.take_along_axis(both, nibbles & 7, 1)
    np.testing.assert_array_equal(
        out[2].view(np.int8).reshape(-1, 4), np.where(nibbles & 8, picked >> 7, picked)
    )
    dots = (both[:, :4].astype(int) * both[:, 4:]).sum(1)
    np.testing.assert_array_equal(out[3].view(np.int32), dots + 7)
    np.testing.assert_array_equal(out[4], x & y ^ z)
    np.testing.assert_array_equal(out[5], x[index ^ 5])
    np.testing.assert_array_equal(out[6], (x & 1).reshape(32, 256).sum(1).repeat(256))
    assert not (out[7] & 0x1FFF).any()
    np.testing.assert_allclose(out[7].view(np.float32), floats, rtol=2.0**-11)


def test_a_missing_barrier_reads_poison(bench):
    data = np.arange(256, dtype=np.uint32)
    np.testing.assert_array_equal(bench.run(data, bench.launch(7, 256))[:256], data[::-1])
    assert POISON in bench.run(data, bench.launch(8, 256))[:256]


def test_a_copy_lands_only_when_its_group_is_awaited(bench):
    out = bench.run(np.arange(10, 18, dtype=np.uint32), bench.launch(9, threads=1))
    assert out[:3].tolist() == [10, POISON, 14]


def test_a_read_before_the_await_misses_the_previous_kernel(bench):
    between = bench.gpu.allocate(256)
    launches = bench.launch(7, threads=1, dst=between), bench.launch(10, threads=1, src=between)
    assert bench.run(np.array([5], np.uint32), *launches)[:2].tolist() == [POISON, 5]


def test_a_copy_without_a_fence_arrives_late(bench):
    data, out = np.array([5], np.uint32), np.zeros(1, np.uint32)
    bench.gpu.link.copy(bench.dst, data.ctypes.data, 4)
    bench.gpu.download(out.ctypes.data, bench.dst, 4)
    assert out[0] == POISON
    bench.gpu.wait_for(bench.gpu.link.fence())
    bench.gpu.download(out.ctypes.data, bench.dst, 4)
    assert out[0] == 5


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        (20, "never calls await_previous_kernel"),
        (21, r"deadlock.*probe\.cu:\d+"),
        (22, "divergence"),
        (23, r"misaligned access.*probe\.cu:\d+"),
        (24, "misaligned shared offset 8"),
        (25, "from misaligned address"),
        (26, "ldmatrix at offset .* outside"),
        (27, "outside the 1024 bytes of shared memory"),
        (28, "outside any allocation"),
        (29, "shift by"),
    ],
)
def test_a_broken_kernel_fails_with_its_cause(bench, probe, message):
    data = np.arange(64, dtype=np.uint32)
    with pytest.raises(KernelFault, match=message):
        bench.run(data, bench.launch(probe, threads=64))
    assert bench.run(data, bench.launch(7, threads=64))[0] == 63


def test_launch_limits(bench):
    for launch, message in [
        (bench.launch(7, threads=288), "bound is 256"),
        (bench.launch(7, blocks=0), "grid"),
        (bench.launch(7, shared=100 << 10), "shared bytes"),
        (Launch(Kernel("probe"), (1, 1, 1), 32, 0, bytes(20)), "struct of 24"),
    ]:
        with pytest.raises(KernelFault, match=message):
            bench.gpu.launch([launch])
