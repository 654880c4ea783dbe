"""Makes `Requantized` matrices from their sources in the file, a window at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import READ_PAST_END
from ntransformer.formats.quant import QuantType
from ntransformer.formats.tensor import Tensor
from ntransformer.planning.packing import BLOCK, lead
from ntransformer.program.rewrites import Requantized
from ntransformer.storage.memory import HostBuffer, view
from ntransformer.storage.reader import Extent, Reader, Reading

WINDOW = 8 << 20
"""Bytes of the source. One window is read while the one before it is quantized."""


class Quantizer(Protocol):
    def quantize(
        self, source: Tensor, address: int, type: QuantType, importance: NDArray[np.float32] | None
    ) -> NDArray[np.uint8]: ...


@dataclass(frozen=True, slots=True)
class _Deferred:
    """A `Reading` whose work is done by whoever waits."""

    work: Callable[[], None]

    def wait(self) -> None:
        self.work()


class Requantizer:
    """`importance` has a weight for each column, by the name of the source matrix."""

    def __init__(self, quantizer: Quantizer, importance: Mapping[str, NDArray[np.float32]]) -> None:
        self._quantizer, self._importance = quantizer, importance
        self._windows: list[HostBuffer] = []

    def read(
        self, reader: Reader, matrix: Requantized, skip: int, nbytes: int, address: int
    ) -> Reading:
        """As if the matrix were in a file: `nbytes` of it, from byte `skip` on."""

        def fill() -> None:
            first, end = skip // matrix.row_bytes, -(-(skip + nbytes) // matrix.row_bytes)
            target, before = view(address, nbytes), skip % matrix.row_bytes
            for rows in self.rows(reader, matrix, range(first, end)):
                piece = rows.reshape(-1)[before : before + len(target)]
                target[: len(piece)] = piece.data
                target, before = target[len(piece) :], 0

        return _Deferred(fill)

    def rows(self, reader: Reader, matrix: Requantized, rows: range) -> Iterator[NDArray[np.uint8]]:
        source = matrix.source
        count = max(1, WINDOW // source.row_bytes)
        room = count * source.row_bytes + 2 * BLOCK + READ_PAST_END
        if not self._windows or self._windows[0].nbytes < room:
            self._windows = [HostBuffer(max(room, WINDOW + 3 * BLOCK)) for _ in range(2)]

        def fetch(first: int) -> tuple[Tensor, int, Reading]:
            shape = (min(count, rows.stop - first), source.columns)
            part = replace(source, shape=shape, offset=source.offset + first * source.row_bytes)
            address = self._windows[first // count % 2].address + lead(part)
            extent = Extent(part.shard, part.offset, part.nbytes, address)
            return part, address, reader.read([extent])

        try:
            ahead = fetch(rows.start)
            for following in range(rows.start + count, rows.stop + count, count):
                part, address, reading = ahead
                if following < rows.stop:
                    ahead = fetch(following)
                reading.wait()
                importance = self._importance.get(source.name)
                yield self._quantizer.quantize(part, address, matrix.type, importance)
        except BaseException:
            reader.cancel()
            raise

    def close(self) -> None:
        """Gives back the windows' memory."""
        self._windows = []
