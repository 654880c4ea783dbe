"""One sequence's share of a model's state, and the memory in which all of it lies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ntransformer.cache.checkpoints import Checkpoint, Occasion
from ntransformer.program.batch import Capacity, Replay


class StateMemory(Protocol):
    """As `Executor` has these."""

    @property
    def capacity(self) -> Capacity: ...

    def move_kv(self, moves: Sequence[tuple[int, int]]) -> None: ...

    def read_page(self, page: int) -> bytes: ...

    def write_page(self, page: int, data: bytes) -> None: ...

    def replay(self, paths: Sequence[Replay]) -> None: ...

    def copy_state(self, target: int, source: int | None) -> None: ...

    def read_state(self, slot: int) -> bytes: ...

    def write_state(self, slot: int, data: bytes) -> None: ...


@dataclass(slots=True, eq=False)
class SequenceState:
    """The first `computed` of `tokens` are in the model's state. Only the cache changes it."""

    tokens: list[int]
    """The sequence's own list, which grows."""
    reusable: bool = True
    """It may take a prefix from others, and leave one for them."""
    computed: int = 0
    pages: tuple[int, ...] = ()

    tree: tuple[int, ...] = ()
    """The parents of the guesses that have run after the computed tokens."""
    most_nodes: int = 0
    journal: int = 0

    slot: int | None = None
    checkpoint: Checkpoint | None = None
    """The last one on its path."""
    due: dict[int, Occasion] = field(default_factory=dict)
    """The lengths, beside the regular ones, at which it should leave a checkpoint."""
    unfiled: list[Checkpoint] = field(default_factory=list)
    """Those that the step under way is writing."""

    @property
    def is_held(self) -> bool:
        return bool(self.pages)

    def clear(self) -> None:
        self.computed = self.most_nodes = 0
        self.pages = self.tree = ()
        self.slot = self.checkpoint = None
        self.due, self.unfiled = {}, []
