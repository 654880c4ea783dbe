"""Which copies of recurrent states are kept, when there is room for only a few."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

INTERVAL = 1024
"""Tokens between regular checkpoints, and so the most that an edit costs beyond what follows it."""

GENERATION_PROMPT = 32
"""The end of a prompt that the next turn may not share, as when its template drops reasoning."""

_LIKELY = 4
"""How much more a checkpoint is worth if the next request is expected to start from it."""


class Occasion(Enum):
    PASSING = auto()
    """On the way to somewhere else."""
    FORK = auto()
    """Where two prompts have parted, as after a system prompt."""
    PROMPT = auto()
    """Near the end of a chat's latest prompt, in case its template rewrites the reply."""
    REPLY = auto()
    """Where a chat's latest reply ended, or was paused."""


@dataclass(slots=True, eq=False)
class Checkpoint:
    """The recurrent states after `length` tokens, the last of which has its KV in `page`."""

    length: int
    occasion: Occasion
    parent: "Checkpoint | None"
    """The one before it on its path, which may have been dropped since."""
    slot: int = -1
    page: int = -1
    used: int = 0
    dropped: bool = False


def latest(checkpoint: Checkpoint | None) -> Checkpoint | None:
    """Itself or its nearest ancestor, whichever is still there."""
    while checkpoint is not None and checkpoint.dropped:
        checkpoint = checkpoint.parent
    return checkpoint


def mark(checkpoint: Checkpoint, occasion: Occasion) -> None:
    """A chat needs only its latest prompt's and its latest reply's, so each supersedes its like."""
    checkpoint.occasion = occasion
    if occasion in (Occasion.PROMPT, Occasion.REPLY):
        older = latest(checkpoint.parent)
        while older is not None:
            if older.occasion is occasion:
                older.occasion = Occasion.PASSING
            older = latest(older.parent)


class Checkpoints:
    """The one that goes is the one that saves the fewest tokens for its age, in requests.

    So a long text keeps evenly spaced ones, and each recent chat those of its last turn.
    """

    def __init__(self, slots: range, on_eviction: Callable[[Checkpoint], None]) -> None:
        self._free = list(reversed(slots))
        self._by_page: dict[int, Checkpoint] = {}
        self._on_eviction = on_eviction
        self._requests = 0
        self.pinned: Checkpoint | None = None
        """A sequence is about to start from it."""

    def __iter__(self) -> Iterator[Checkpoint]:
        return iter(self._by_page.values())

    def count_request(self, passed: list[Checkpoint]) -> None:
        self._requests += 1
        for checkpoint in passed:
            checkpoint.used = self._requests

    def allocate(self, new: Checkpoint) -> bool:
        """Gives it a slot, unless all that are there are worth more. `file` or `drop` follows."""
        new.used = self._requests
        mark(new, new.occasion)
        if not self._free:
            others = (each for each in self if each is not self.pinned)
            victim = min(others, key=self._worth, default=None)
            if victim is None or self._worth(victim) > self._worth(new):
                return False
            self._on_eviction(victim)
            self.forget(victim.page)
        new.slot = self._free.pop()
        return True

    def file(self, new: Checkpoint, page: int) -> Checkpoint:
        """Returns the one now known for that page: an earlier one wins."""
        new.page = page
        if (known := self._by_page.setdefault(page, new)) is not new:
            self.drop(new)
        return known

    def forget(self, page: int) -> None:
        if (checkpoint := self._by_page.pop(page, None)) is not None:
            self.drop(checkpoint)

    def drop(self, checkpoint: Checkpoint) -> None:
        checkpoint.dropped = True
        self._free.append(checkpoint.slot)

    def _worth(self, checkpoint: Checkpoint) -> float:
        parent = checkpoint.parent = latest(checkpoint.parent)
        saved = checkpoint.length - (parent.length if parent else 0)
        if checkpoint.length % INTERVAL == 0:
            saved = max(saved, INTERVAL)
        if checkpoint.occasion is Occasion.PASSING:
            # Only an edit starts from it, so no gap makes it worth another chat's last turn.
            worth = math.sqrt(saved * min(saved, INTERVAL))
        else:
            # A short text counts for less, so an agent's side requests spare its conversation.
            worth = _LIKELY * (saved + min(checkpoint.length, INTERVAL))
        return worth / (1 + self._requests - checkpoint.used)
