"""Brings an NVMe controller up and down.

The only commands that this package can issue are the four below and Read. None changes what the
drive holds.
"""

import contextlib
import struct
import threading
import time
from collections.abc import Callable

from ntransformer.errors import StorageError
from ntransformer.storage.memory import HostBuffer
from ntransformer.storage.nvme.bus import PAGE, Bus
from ntransformer.storage.nvme.queue import FIRST_DOORBELL, MOST_ENTRIES, MOST_PAGES, Queue
from ntransformer.storage.nvme.raw_copy import Drive

CREATE_SUBMISSIONS, CREATE_COMPLETIONS, IDENTIFY, SET_FEATURES = 0x01, 0x05, 0x06, 0x09
OF_NAMESPACE, OF_CONTROLLER, OF_ACTIVE_NAMESPACES = 0, 1, 2
NUMBER_OF_QUEUES, CONTIGUOUS = 7, 1

# Registers, as indices of 32-bit words.
CAP, CC, CSTS, AQA, ASQ, ACQ = 0, 5, 7, 9, 10, 12
ENABLE, ENTRY_SIZES, SHUT_DOWN = 1, 6 << 16 | 4 << 20, 1 << 14
READY, FATAL, SHUTDOWN_STATE, SHUT = 1, 2, 3 << 2, 2 << 2
ABSENT = 0xFFFFFFFF

IO_QUEUES = 2
"""One to compare the raw copy through, and one to stream through."""

ADMIN_SECONDS, SHUTDOWN_SECONDS = 30.0, 5.0
STATUS_NAMES = (
    (0x002, "invalid field"),
    (0x004, "data transfer error"),
    (0x006, "internal error"),
    (0x080, "block out of range"),
    (0x281, "unrecovered read error"),
)


class Controller:
    """Takes over the bus."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self._lock = threading.Lock()
        self._running = self._closed = False
        self._queues: list[Queue] = []
        try:
            self._enable()
            self._identify()
            self._ask(SET_FEATURES, NUMBER_OF_QUEUES, (IO_QUEUES - 1) * 0x10001)
        except BaseException:
            self.close()
            raise

    def new_queue(self) -> Queue:
        queue = self._add_queue()
        size = (queue.entries - 1) << 16 | queue.number
        self._ask(CREATE_COMPLETIONS, size, CONTIGUOUS, page=int(queue.pages[1]))
        self._ask(
            CREATE_SUBMISSIONS, size, queue.number << 16 | CONTIGUOUS, page=int(queue.pages[0])
        )
        return queue

    def read_error(self, block: int, status: int) -> StorageError:
        return StorageError(
            f"The drive {self.bus.name} failed to read at block {block:,} ({_describe(status)}). "
            "Check its health, and write the model again."
        )

    def abandon(self, what: str) -> StorageError:
        """For when commands are unaccounted for, and could write to memory at any time."""
        self._halt()
        return StorageError(
            f"The drive {self.bus.name} {what}, and has been stopped. Load the model again; if "
            "it recurs, see the kernel's log (dmesg) and use --io direct."
        )

    def close(self) -> None:
        if self._closed:
            return
        try:
            if self._running:
                # Or the drive would count a loss of power, if that is what comes next.
                self.bus.registers[CC] = ENTRY_SIZES | ENABLE | SHUT_DOWN
                with contextlib.suppress(StorageError):
                    self._await(lambda status: status & SHUTDOWN_STATE == SHUT, SHUTDOWN_SECONDS)
        finally:
            self._closed = True
            self._halt()
            self.bus.close()

    def _halt(self) -> None:
        with self._lock:
            if self._running:
                try:
                    with contextlib.suppress(StorageError):
                        self._disable()
                finally:
                    self.bus.allow_dma(False)
                    self._running = False

    def _disable(self) -> None:
        self.bus.registers[CC] = 0
        self._await(lambda status: not status & READY, self._reset_seconds)

    def _enable(self) -> None:
        registers = self.bus.registers
        self._status()
        low, high = registers[CAP], registers[CAP + 1]
        self._entries = min(MOST_ENTRIES, (low & 0xFFFF) + 1)
        self._reset_seconds = 1 + (low >> 24) / 2
        self._stride = 4 << (high & 0xF)
        bells_end = FIRST_DOORBELL + 2 * (1 + IO_QUEUES) * self._stride
        if high >> 16 & 0xF or not high >> 5 & 1 or bells_end > registers.nbytes:
            raise self._unsupported("lacks 4 KiB pages, the NVM command set or usable doorbells")
        # DMA is still off, so whatever queues the last user left behind cannot be written to.
        self._disable()
        admin = self._add_queue()
        registers[AQA] = (admin.entries - 1) * 0x10001
        for register, page in ((ASQ, int(admin.pages[0])), (ACQ, int(admin.pages[1]))):
            registers[register] = page & 0xFFFFFFFF
            registers[register + 1] = page >> 32
        self._running = True
        self.bus.allow_dma(True)
        registers[CC] = ENTRY_SIZES | ENABLE
        self._await(lambda status: status & (READY | FATAL) == READY, self._reset_seconds)

    def _add_queue(self) -> Queue:
        self._queues.append(Queue(self.bus, len(self._queues), self._entries, self._stride))
        return self._queues[-1]

    def _identify(self) -> None:
        self._answer = HostBuffer(PAGE)
        page = int(self.bus.map(self._answer.address, PAGE)[0])

        def identify(subject: int, namespace: int = 0) -> bytes:
            self._ask(IDENTIFY, subject, page=page, namespace=namespace)
            return self._answer.array.tobytes()

        controller = identify(OF_CONTROLLER)
        mdts = controller[77]
        self.most_pages = min(MOST_PAGES, 1 << mdts) if mdts else MOST_PAGES
        self.namespace = int.from_bytes(identify(OF_ACTIVE_NAMESPACES)[:4], "little")
        if not self.namespace:
            raise self._unsupported("has no namespace")
        namespace = identify(OF_NAMESPACE, self.namespace)
        layout = namespace[26] & 0xF | namespace[26] >> 1 & 0x30
        metadata, shift = struct.unpack_from("<HB", namespace, 128 + 4 * layout)
        if metadata or not 512 <= 1 << shift <= PAGE:
            raise self._unsupported(f"has blocks of {1 << shift} + {metadata} bytes")
        serial = controller[4:24].decode(errors="replace").strip(" \0")
        self.drive = Drive(serial, 1 << shift, int.from_bytes(namespace[:8], "little"))

    def _ask(
        self, opcode: int, word10: int, word11: int = 0, *, page: int = 0, namespace: int = 0
    ) -> None:
        admin = self._queues[0]
        admin.put(opcode, 0, namespace, (page, 0), word10, word11, 0)
        admin.ring()
        deadline = time.monotonic() + ADMIN_SECONDS
        while not (answers := list(admin.reap())):
            if time.monotonic() > deadline or self._status() & FATAL:
                raise self.abandon("does not answer")
            time.sleep(0.0005)
        if status := answers[0][1]:
            raise self._unsupported(f"refused admin command {opcode:#04x} ({_describe(status)})")

    def _await(self, reached: Callable[[int], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not reached(self._status()):
            if time.monotonic() > deadline:
                raise StorageError(
                    f"The drive {self.bus.name} did not come out of reset. Power the machine off "
                    "and on, or use --io direct."
                )
            time.sleep(0.001)

    def _status(self) -> int:
        status = self.bus.registers[CSTS]
        if status == ABSENT:
            raise StorageError(
                f"The drive {self.bus.name} reads as all ones: it is asleep (D3) or off the bus. "
                "Run 'ntransformer nvme restore' and 'setup' again, or power off and on."
            )
        return status

    def _unsupported(self, what: str) -> StorageError:
        return StorageError(f"The drive {self.bus.name} {what}. Use another, or --io direct.")


def _describe(status: int) -> str:
    return dict(STATUS_NAMES).get(status, f"status {status:#05x}")
