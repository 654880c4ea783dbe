"""What only the CPU device has: its library, its pool, and programs of a few matmuls."""

import ctypes
import gc
import mmap
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ntransformer.devices.base import READ_PAST_END
from ntransformer.devices.cpu import library
from ntransformer.devices.cpu.device import CpuDevice, supported_isas, workspace_bytes
from ntransformer.errors import DeviceError, InputError, ModelError
from ntransformer.formats.quant import F16, F32, Q4_K, Q6_K, Q8_0, SUPPORTED
from ntransformer.formats.synth.random_blocks import random_rows
from ntransformer.formats.tensor import Tensor
from ntransformer.program.batch import Batch, Capacity, Replay, Span
from ntransformer.program.frames import kv_bytes
from ntransformer.program.memory import lay_out_scratch
from ntransformer.program.ops import Linear, Program, Value
from ntransformer.program.states import History, KvState
from tests.devices.programs import hybrid_with_head, transformer
from tests.support import reference
from tests.support.devices import begin, capacity_for, chain

NO_EMBEDDINGS = np.empty((0, 0), np.uint8)


@pytest.fixture
def device():
    device = CpuDevice(2)
    yield device
    device.close()


class Matmul:
    """A program of one Linear whose source no op writes, as when the GPU hands over work."""

    def __init__(self, device, type, data, address=None):
        columns = data.shape[1] // type.block_bytes * type.block_size
        weight = Tensor("w", type, (len(data), columns))
        self.op = Linear(Value(0, columns), (weight,), Value(1, len(data)))
        self.executor = device.executor(
            Program((self.op,), (), (), self.op.dst), Capacity(8, 1, 1, 8, pages=0)
        )
        address = address or device.allocate(data.nbytes)
        ctypes.memmove(address, data.tobytes(), data.nbytes)
        self.subgraph = self.executor.bind([self.op], {"w": address})

    def __call__(self, x):
        self.executor.begin(Batch((Span((0,) * len(x), 0, ()),)), NO_EMBEDDINGS)
        self.executor.write(self.op.src, x)
        self.subgraph.run()
        return self.executor.read(self.op.dst)


def whole_numbers(rng, *shape):
    """Their products are exact in F32, whatever the order of the sum."""
    return rng.integers(-9, 10, shape).astype(np.float32)


def test_a_program_of_matmuls_alone(device, rng):
    w = whole_numbers(rng, 50, 64)
    matmul = Matmul(device, F32, w.view(np.uint8))
    for rows in (1, 8, 3):
        x = whole_numbers(rng, rows, 64)
        np.testing.assert_array_equal(matmul(x), x @ w.T)


def test_an_executor_outlives_a_device_that_was_not_closed(rng):
    w, x = whole_numbers(rng, 50, 64), whole_numbers(rng, 2, 64)
    matmul = Matmul(CpuDevice(2), F32, w.view(np.uint8))
    gc.collect()
    np.testing.assert_array_equal(matmul(x), x @ w.T)


def test_callers_share_a_pool_with_far_more_threads_than_cores(rng):
    device, w = CpuDevice(24), whole_numbers(rng, 700, 32)
    inputs = whole_numbers(rng, 3, 60, 2, 32)

    def multiply(rows):
        matmul = Matmul(device, F32, w.view(np.uint8))
        return [matmul(x) for x in rows]

    with ThreadPoolExecutor(len(inputs)) as callers:
        np.testing.assert_array_equal(list(callers.map(multiply, inputs)), inputs @ w.T)
    device.close()


def test_an_idle_pool_sleeps():
    """A worker that spins or yields is always runnable, so this would never end."""
    script = """
import time
from pathlib import Path
from ntransformer.devices.cpu.device import CpuDevice
tasks = Path("/proc/self/task")
others = set(tasks.iterdir())
device = CpuDevice(4)
device.read_rate(device.allocate(1 << 20), 1 << 20)
workers = [task / "status" for task in set(tasks.iterdir()) - others]
def look():
    time.sleep(0.02)
    lines = [line for worker in workers for line in worker.read_text().splitlines()]
    return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]
while (seen := look()) != look() or "running" in str(seen):
    pass
print(str(seen).count("sleeping"))
"""
    assert run_python(script).strip() == "3"


def test_ctrl_c_ends_a_long_op_and_leaves_the_pool_usable(rng):
    """The op has 69 billion products, which take the plain kernels many seconds."""
    device, rows, size = CpuDevice(2, "plain"), 1024, 8192
    op = Linear(Value(0, size), (Tensor("w", F16, (size, size)),), Value(1, size))
    executor = device.executor(Program((op,), (), (), op.dst), Capacity(rows, 1, 1, rows, pages=0))
    subgraph = executor.bind([op], {"w": device.allocate(2 * size * size)})
    executor.begin(Batch((Span((0,) * rows, 0, ()),)), NO_EMBEDDINGS)
    executor.write(op.dst, np.float32(1))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    key = threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            key.start()
            subgraph.run()
    finally:
        key.join()
        signal.signal(signal.SIGINT, previous)
    assert executor.read(op.dst).mean() > 0.5, "most of the op was still to do"
    w, x = whole_numbers(rng, 50, 64), whole_numbers(rng, 2, 64)
    np.testing.assert_array_equal(Matmul(device, F32, w.view(np.uint8))(x), x @ w.T)
    device.close()


def run_python(script):
    source = str(library.PATH.parents[3])
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {source!r})\n{script}"]
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout


@pytest.mark.parametrize("isa", supported_isas())
def test_no_kernel_reads_outside_a_weight_and_its_margin(isa, rng):
    """The weights lie between two pages whose touch ends the process."""
    page, device = mmap.PAGESIZE, CpuDevice(2, isa)
    room = device.allocate(8 * page + 2 * page)
    first, last = room + page, room + 9 * page
    mprotect = ctypes.CDLL(None).mprotect
    for guard in (room, last):
        assert mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    x = rng.standard_normal((5, 256), np.float32)
    for type in SUPPORTED:
        data = random_rows(type, 3, 256, rng)
        low = Matmul(device, type, data, first)
        high = Matmul(device, type, data, last - READ_PAST_END - data.nbytes)
        for rows in (1, 5):
            np.testing.assert_array_equal(low(x[:rows]), high(x[:rows]))
    device.close()


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_codes_overflow_no_integer_sum(isa, byte, rng):
    """Constant blocks times constant activations are the worst case of the 16-bit runs."""
    device, x = CpuDevice(1, isa), np.float32([[1], [-1]] * 2).repeat(256, axis=1)
    for type in (type for type in SUPPORTED if not type.is_float):
        data = np.full((1, type.row_bytes(256)), byte, np.uint8)
        for offset, scale in SCALE_BYTES.get(type.name, {0: 0, 1: 0x3C}).items():
            data[0, offset :: type.block_bytes] = scale
        weights = reference.decode(type, data)
        matmul, bound = Matmul(device, type, data), 1e-6 * np.abs(weights).sum()
        for rows in (1, 4):
            actual, expected = matmul(x[:rows]), x[:rows] @ weights.T
            np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=type.name)
    device.close()


_D_AND_SMALL_MIN = {0: 0, 1: 0x3C, 2: 0, 3: 0x20}
SCALE_BYTES = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), _D_AND_SMALL_MIN),
    "Q2_K": {80: 0, 81: 0x3C, 82: 0, 83: 0x20},
    "Q3_K": {108: 0, 109: 0x3C},
    "Q6_K": {208: 0, 209: 0x3C},
    "IQ1_M": {55: 0x3F},
    "MXFP4": {0: 128},
    "NVFP4": {},
}
"""By offset, bytes that keep a block's float scales finite, where those are not its first two."""


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("type", [F16, Q8_0, Q4_K, Q6_K], ids=lambda type: type.name)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_quantizing_hides_no_broken_activation(isa, type, value, rng):
    device, x = CpuDevice(1, isa), rng.standard_normal((2, 256), np.float32)
    x[0, 77] = value
    broken, sound = Matmul(device, type, random_rows(type, 8, 256, rng))(x)
    assert not np.isfinite(broken).any()
    assert np.isfinite(sound).all()
    device.close()


def test_the_workspace_is_sized_without_the_library():
    script = """
from ntransformer.devices.cpu import device, library
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import Program, Value
device.workspace_bytes(Program((), (), (), Value(0, 1)), Capacity(1, 1, 1, 1, 0), 4)
print(library.load.cache_info().currsize)
"""
    assert run_python(script).strip() == "0"


def test_the_workspace_is_mostly_kv_and_activations(rng):
    program, capacity = transformer(rng, Q4_K)[0], Capacity(64, 4, 1, 4096, 256)
    needed = kv_bytes(program, capacity) + lay_out_scratch(program, capacity).nbytes
    assert needed < workspace_bytes(program, capacity, 16) < 1.05 * needed


def test_a_missing_library_says_how_to_build_it(tmp_path):
    with pytest.raises(DeviceError, match="build_ext"):
        library.load(tmp_path / "libkernels.so")


def test_bad_settings_are_refused():
    with pytest.raises(InputError, match="--threads"):
        CpuDevice(0)
    with pytest.raises(DeviceError, match="plain"):
        CpuDevice(1, "sve")


@pytest.mark.parametrize(("size", "kv_type"), [(24, "f16"), (592, "f16"), (48, "q8_0")])
def test_unsupported_head_sizes_are_refused(device, size, kv_type):
    program = Program((), (), (KvState(1, size),), Value(0, 1))
    with pytest.raises(ModelError, match=str(size)):
        device.executor(program, Capacity(1, 1, 1, 16, 1, kv_type))


def test_a_batch_beyond_the_capacity_is_refused(device, rng):
    program = transformer(rng, Q8_0)[0]
    executor = device.executor(program, capacity_for(4))
    beyond_the_pool = [Batch((Span((0,), 0, (page,)),)) for page in (1, -1)]
    for batch in (chain(5), chain(4, [0, 1]), chain(2, [2]), *beyond_the_pool):
        with pytest.raises(ValueError, match=r"batch|pool"):
            begin(executor, program, batch)
    with pytest.raises(ValueError, match="pool"):
        executor.move_kv([(0, 16)])


STATES = Capacity(8, 1, 2, 16, 1, states=2, checkpoints=2, journal=4)
"""Slots 0 and 1 are live, and 2 and 3 are checkpoints."""


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recurrent": 2}, "span's slot"),
        ({"recurrent": -1}, "span's slot"),
        ({"parents": (-1, 0), "journal": 3}, "journal row"),
        ({"parents": (-1, 0), "journal": -1}, "journal row"),
        ({"parents": (-1,)}, "all of its span's tokens"),
        ({"parents": (-1, 1)}, "after its parent"),
        ({"parents": (-1,) * 6}, "a tree must"),
        ({"parents": (-1, 0), "checkpoints": ((4, 2),)}, "of a chain"),
        ({"checkpoints": ((3, 2),)}, "within the new tokens"),
        ({"checkpoints": ((6, 2),)}, "within the new tokens"),
        ({"checkpoints": ((5, 2), (4, 3))}, "must rise"),
        ({"checkpoints": ((4, 1),)}, "a checkpoint, 1"),
        ({"checkpoints": ((4, 4),)}, "a checkpoint, 4"),
        ({"tokens": ()}, "no tokens"),
    ],
)
def test_a_span_beyond_the_recurrent_states_is_refused(device, rng, changes, message):
    program = hybrid_with_head(rng, Q8_0)[0]
    executor, span = device.executor(program, STATES), Span((0, 0), 3, (0,))
    begin(executor, program, Batch((span,)))
    with pytest.raises(ValueError, match=message):
        begin(executor, program, Batch((replace(span, **changes),)))


def test_a_slot_or_row_beyond_the_recurrent_states_is_refused(device, rng):
    program = hybrid_with_head(rng, Q8_0)[0]
    executor = device.executor(program, STATES)
    data = executor.read_state(2)
    for method, *arguments in [
        (executor.replay, [Replay(2, (0,))]),
        (executor.replay, [Replay(0, (0, 4))]),
        (executor.replay, [Replay(0, (-1,))]),
        (executor.copy_state, 4, 0),
        (executor.copy_state, 0, -1),
        (executor.read_state, 1),
        (executor.write_state, 4, data),
        (executor.read_page, 1),
    ]:
        with pytest.raises(ValueError, match="outside the pool"):
            method(*arguments)
    with pytest.raises(ValueError, match=f"has {len(data)} bytes"):
        executor.write_state(2, data[:-4])
    with pytest.raises(ValueError, match="each table"):
        executor.begin(chain(1), np.zeros((1, program.table.row_bytes), np.uint8))


def test_checkpoints_take_up_memory_only_once_written(device):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    slot_bytes = 16 << 20
    program = Program((), (), (), Value(0, 1), (History(slot_bytes // 4, 1),))
    capacity = Capacity(1, 1, 1, 1, 0, states=1, checkpoints=16)
    assert workspace_bytes(program, capacity, 2) < 1.01 * slot_bytes
    gc.collect()
    before = resident()
    executor = device.executor(program, capacity)
    executor.copy_state(9, None)
    assert slot_bytes / 2 < resident() - before < 2 * slot_bytes


@pytest.mark.parametrize("closed", ["device", "executor"])
def test_running_after_close_is_an_error(device, rng, closed):
    matmul = Matmul(device, Q8_0, random_rows(Q8_0, 4, 32, rng))
    matmul(np.ones((1, 32), np.float32))
    (device if closed == "device" else matmul.executor).close()
    with pytest.raises(DeviceError, match="closed"):
        matmul.subgraph.run()


def test_the_read_rate_accounts_for_the_time_taken(device, monkeypatch):
    nbytes, clock = (1 << 20) + 77, SimpleNamespace(perf_counter=iter([5.0, 5.25]).__next__)
    monkeypatch.setattr("ntransformer.devices.cpu.device.time", clock)
    assert device.read_rate(device.allocate(nbytes), nbytes) == 4 * nbytes
