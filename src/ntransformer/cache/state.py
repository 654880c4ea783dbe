"""One sequence's share of a model's state, and the memory in which all of it lies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ntransformer.cache.checkpoints import Checkpoint, Occasion
from ntransformer.program.batch import LOOKBACK, Capacity, Replay


class StateMemory(Protocol):
    """As `Executor` and `Pager` have these. A page gets memory when it is first written."""

    @property
    def capacity(self) -> Capacity: ...

    def move_kv(self, moves: Sequence[tuple[int, int]]) -> None: ...

    def read_page(self, page: int) -> bytes: ...

    def write_page(self, page: int, data: bytes, *, window: bool) -> None:
        """Without `window`, the windowed layers' KV is left out."""

    def discard(self, page: int) -> None: ...

    def discard_window(self, page: int) -> None: ...

    def hand_over_window(self, source: int, target: int) -> None: ...

    def forget_pages(self, shed: Callable[[bool], bool]) -> None:
        """Discards them all. From now on `shed`, a method, is asked to discard an idle one when
        room is short, and with True anything that it can. It says whether it has."""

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

    window: range = range(0)
    """The numbers of the pages whose windowed KV it holds."""
    shared: int = 0
    """The pages that it was matched to."""
    anchors: tuple[int, int, int] = (0, 0, 0)
    """Where it resumed, where it parted from all known text, and where its prompt ended."""

    tree: tuple[int, ...] = ()
    """The parents of the guesses that have run after the computed tokens."""
    guessed: tuple[int, ...] = ()
    """Their tokens."""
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

    @property
    def earlier(self) -> tuple[int, ...]:
        """For its next `Span`."""
        return (*self.tokens[max(0, self.computed - LOOKBACK) : self.computed], *self.guessed)

    def clear(self) -> None:
        self.computed = self.most_nodes = self.shared = 0
        self.window, self.anchors = range(0), (0, 0, 0)
        self.pages = self.tree = self.guessed = ()
        self.slot = self.checkpoint = None
        self.due, self.unfiled = {}, []
