"""What the runtime asks of anything that brings a model's bytes into memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable


@dataclass(frozen=True, slots=True)
class Extent:
    """Bytes of one of the model's files, and the address that the first of them goes to.

    `address` and `offset` are equal modulo 4,096, and a reader may overwrite the rest of the first
    and last 4,096-byte blocks.
    """

    shard: int
    offset: int
    nbytes: int
    address: int


class Reading(Protocol):
    def wait(self) -> None:
        """Returns once every byte is in place, or raises a `StorageError`."""


class Reader(Protocol):
    def read(self, extents: Sequence[Extent], *, early: bool = False) -> Reading:
        """Starts reading and returns at once. Reads are served in about the order asked.

        `early` ones are not needed yet. They keep closely to their order, and hold up no other.
        """

    def read_small(self, shard: int, offsets: Sequence[int], nbytes: int) -> bytes:
        """So many bytes from each offset, for rows that are needed now, ahead of queued reads."""

    def cancel(self) -> None:
        """Drops queued reads, and returns once nothing more will be written to memory."""

    def close(self) -> None: ...


@runtime_checkable
class RingReader(Reader, Protocol):
    """Has a path of its own into one ring. Reads to any other address are ordinary ones."""

    def attach_device(self, address: int, nbytes: int) -> bool:
        """Offers the ring in VRAM. If it is taken, extents may have addresses in it."""

    def attach_host(self, address: int, nbytes: int) -> None:
        """Gives the ring in RAM, if the one in VRAM was not taken."""

    def detach(self) -> None:
        """Lets go of the ring, which is about to be freed."""
