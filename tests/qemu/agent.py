"""The guest's first process. It imports everything once, which takes long under emulation, and
forks for each command. Requests and replies are lines of JSON on the second serial port.
"""

import contextlib
import fcntl
import hashlib
import importlib
import json
import os
import signal
import struct
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np

from ntransformer.cli.main import run
from ntransformer.storage.files import FileReader
from ntransformer.storage.memory import HostBuffer
from ntransformer.storage.nvme.controller import Controller
from ntransformer.storage.nvme.guards import inspect
from ntransformer.storage.nvme.pci import Host
from ntransformer.storage.nvme.raw_copy import RawCopy
from ntransformer.storage.nvme.reader import RawReader
from ntransformer.storage.nvme.vfio import open_bus
from ntransformer.storage.reader import Extent

PRELOADED = (
    *("tokenizers", "jinja2.sandbox", "ntransformer.engine.loading", "ntransformer.engine.wiring"),
    *("ntransformer.hardware.gpu_nvme", "ntransformer.tools.reader_bench"),
    *("ntransformer.tools.bench", "ntransformer.storage.nvme.survey"),
)
DM_DEV_CREATE, DM_TABLE_LOAD = 0xC138FD03, 0xC138FD09


def _spawn(arguments, stdin="", environment=None):
    streams = [tempfile.TemporaryFile("w+") for _ in range(3)]  # noqa: SIM115
    streams[0].write(stdin)
    streams[0].seek(0)
    if pid := os.fork():
        return pid, streams
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream.fileno(), number)
        os.environ.update(environment or {})
        status = run(list(arguments))
    except BaseException:
        traceback.print_exc()
        status = 99
    sys.stdout.flush()
    os._exit(status)


def _collect(pid, streams):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    for stream in streams:
        stream.seek(0)
    return {"status": status, "out": streams[1].read(), "err": streams[2].read()}


def ntransformer(*arguments, **how):
    return _collect(*_spawn(arguments, **how))


def kill_in_mid_run(arguments, meanwhile, environment):
    """Waits for the first text, runs another command, then kills. Returns what both did."""
    pid, streams = _spawn(arguments, environment=environment)
    exited = os.WEXITED | os.WNOHANG | os.WNOWAIT
    while not os.fstat(streams[1].fileno()).st_size and not os.waitid(os.P_PID, pid, exited):
        time.sleep(0.05)
    other = ntransformer(*meanwhile)
    mastering = state(environment["GPUNVME_PCI_BDF"])["bus_master"]
    os.kill(pid, signal.SIGKILL)
    return _collect(pid, streams), other, mastering


def shell(script):
    command = ["/run/bin/busybox", "sh", "-ec", script]
    result = subprocess.run(command, capture_output=True, text=True)
    assert not result.returncode, result.stderr
    return result.stdout


def node(address):
    return str(inspect(Host().device(address)).volumes[0].node)


def state(address):
    device = Host().device(address)
    return {
        "driver": device.driver,
        "bus_master": bool((device.path / "config").read_bytes()[4] & 4),
        **{n: (device.path / n).read_text() for n in ("driver_override", "power/control")},
    }


def digest(path, offset, nbytes):
    with open(path, "rb") as file:  # noqa: PTH123
        file.seek(offset)
        return hashlib.sha256(file.read(nbytes)).hexdigest()


def hold_with_device_mapper(path):
    def request(targets):
        return struct.pack("8I16x128s129s7x", 4, 0, 0, 1024, 312, targets, 0, 0, b"held", b"")

    table = struct.pack("2Q2I16s", 0, 2048, 0, 0, b"linear") + f"{path} 0".encode()
    with open("/dev/mapper/control", "rb") as control:  # noqa: PTH123
        fcntl.ioctl(control, DM_DEV_CREATE, request(0).ljust(1024, b"\0"))
        fcntl.ioctl(control, DM_TABLE_LOAD, (request(1) + table).ljust(1024, b"\0"))


def read_ranges(address, path, lba, ranges):
    """For each, whether it arrived exactly with nothing around it touched, or else the error."""
    expected, ring, outcomes = np.fromfile(path, np.uint8), HostBuffer(10 << 20), []
    controller = Controller(open_bus(Host().device(address)))
    copy = RawCopy([Path(path)], lba, controller.drive)
    with contextlib.closing(RawReader(FileReader([], direct=False), controller, copy)) as reader:
        reader.attach_host(ring.address, ring.nbytes)
        for offset, nbytes in ranges:
            at = 4096 + offset % 4096
            end = at + nbytes + -(at + nbytes) % 4096
            ring.array[: end + 4096] = 0xEE
            try:
                reader.read([Extent(0, offset, nbytes, ring.address + at)]).wait()
            except Exception as error:
                outcomes.append(str(error))
                continue
            around = np.concatenate([ring.array[:4096], ring.array[end : end + 4096]])
            same = ring.array[at : at + nbytes].tobytes() == expected[offset:][:nbytes].tobytes()
            outcomes.append(same and bool((around == 0xEE).all()))
    return {
        "outcomes": outcomes,
        "block": controller.drive.block_bytes,
        "most_pages": controller.most_pages,
        "iommu": controller.bus.is_translated,
    }


def _serve():
    assert os.getpid() == 1 and "QEMU" in Path("/sys/class/dmi/id/sys_vendor").read_text()
    for module in PRELOADED:
        importlib.import_module(module)
    port = Path("/dev/ttyS1")
    with port.open() as requests, port.open("w") as replies:
        reply = [None, None]
        while True:
            print(json.dumps(reply), file=replies, flush=True)
            function, arguments, keywords = json.loads(requests.readline())
            try:
                reply = [globals()[function](*arguments, **keywords), None]
            except Exception:
                reply = [None, traceback.format_exc()]


if __name__ == "__main__":
    _serve()
