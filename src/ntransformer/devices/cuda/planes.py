"""The launches that copy KV from slot to slot. A plane is a layer's values, or their scales."""

from collections.abc import Iterator, Sequence
from ctypes import sizeof
from typing import Any

from ntransformer.devices.cuda.gpu import STRUCTS, Kernel, Launch
from ntransformer.devices.pages import Addresses
from ntransformer.program.batch import PAGE_SIZE
from ntransformer.program.frames import FrameLayout
from ntransformer.program.ops import Program

MOVE_KV, MOST_MOVES = Kernel("move_kv"), STRUCTS.constants["MOST_MOVES"]


class KvPlanes:
    def __init__(self, program: Program, layout: FrameLayout, kv_type: str) -> None:
        self._by_part: list[list[Any]] = [[] for _ in range(layout.parts)]
        for kv, (part, offset, _) in zip(program.states, layout.places, strict=True):
            values = kv.sides * kv.heads * kv.head_size
            scales = (offset + PAGE_SIZE * values, values // 16)
            planes = [(offset, 2 * values)] if kv_type == "f16" else [(offset, values), scales]
            self._by_part[part] += (
                STRUCTS.KvPlane(in_frame=start, slot_bytes=size) for start, size in planes
            )
        self.table = b"".join(plane for planes in self._by_part for plane in planes)
        """What the kernel must be able to read."""

    def moves(self, table: int, slots: Sequence[Addresses]) -> Iterator[Launch]:
        """`slots` are those of `PageTable.slots`."""
        for planes, pairs in zip(self._by_part, slots, strict=True):
            for first in range(0, len(pairs), MOST_MOVES):
                some = pairs[first : first + MOST_MOVES].tolist()
                moves = tuple(STRUCTS.KvMove(source=old, target=new) for old, new in some)
                arguments = STRUCTS.MoveKv(planes=table, count=len(some), moves=moves)
                yield Launch(MOVE_KV, (len(planes), 1, 1), 256, 0, bytes(arguments))
            table += len(planes) * sizeof(STRUCTS.KvPlane)
