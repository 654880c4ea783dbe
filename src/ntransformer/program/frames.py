"""How a page's KV is divided into frames: equal pieces of memory that can lie anywhere.

One frame has a page of all the full layers. The windowed layers fill further frames of that size,
so that those can go once the window has passed, and any frame can take another's place.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ntransformer.program.batch import PAGE_SIZE, Capacity, pages_for
from ntransformer.program.memory import align
from ntransformer.program.ops import Program
from ntransformer.program.states import KvState


class Place(NamedTuple):
    """Of one layer's KV, in any page."""

    part: int
    """Which of the page's frames."""
    offset: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class FrameLayout:
    places: tuple[Place, ...]
    """For each of `Program.states`."""
    nbytes: int
    full: int
    """The first parts, which are one or none."""
    windowed: int
    window: int
    """The widest, or 0."""

    @classmethod
    def of(cls, program: Program, kv_type: str) -> "FrameLayout":
        return _lay_out(program.states, kv_type)

    @property
    def parts(self) -> int:
        return self.full + self.windowed

    @property
    def page_bytes(self) -> int:
        return sum(place.nbytes for place in self.places)

    @property
    def layer_bytes(self) -> int:
        """The most that one layer has of a frame."""
        return max((place.nbytes for place in self.places), default=0)

    def frames_read(self, length: int, rows: int = 1) -> int:
        """By the last `rows` tokens of a sequence."""
        recent = min(length, self.window + rows)
        return self.full * pages_for(length) + self.windowed * pages_for(recent)

    def own_frames(self, capacity: Capacity) -> int:
        """Those in an executor's workspace."""
        return self.parts * capacity.pages if capacity.frames is None else capacity.frames


def kv_bytes(program: Program, capacity: Capacity) -> int:
    """Of an executor's workspace."""
    layout = FrameLayout.of(program, capacity.kv_type)
    return layout.own_frames(capacity) * layout.nbytes


@lru_cache(16)
def _lay_out(states: tuple[KvState, ...], kv_type: str) -> FrameLayout:
    sizes = [PAGE_SIZE * state.token_bytes(kv_type) for state in states]
    whole = sum(size for state, size in zip(states, sizes, strict=True) if not state.window)
    full, room = int(whole > 0), max(whole, *sizes) if whole else sum(sizes)
    filled, places = [0] * full, []
    for state, size in zip(states, sizes, strict=True):
        if state.window and (len(filled) == full or filled[-1] + size > room):
            filled.append(0)
        part = len(filled) - 1 if state.window else 0
        places.append(Place(part, filled[part], size))
        filled[part] += size
    window = max((state.window or 0 for state in states), default=0)
    return FrameLayout(tuple(places), align(room), full, len(filled) - full, window)
