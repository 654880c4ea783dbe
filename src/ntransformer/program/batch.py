"""What one step is given, and what it gives back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 16
"""Tokens in a page of KV. `Span.slot` finds a token's slot in the pool."""

MAX_PENALIZED = 64
"""The most tokens that one draw may penalize."""

MAX_RANKED = 16

LOOKBACK = 7
"""The most tokens before a new one that its embedding may depend on."""

MOST_TREE_NODES, MOST_LISTED_PAGES = 1 << 14, 1 << 18
"""Of all spans of a batch together. The second gives way to a pool that is larger still."""

SPARE_WINDOWS = 0.15
"""Beside the state that sequences need, the share that windows may take for prefixes' sake."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class WindowRoom(NamedTuple):
    """For the layers that see only the latest tokens."""

    tokens: int
    pages: int
    """Whose windowed KV all sequences may hold between two steps."""
    ratio: float
    """Of a page's bytes in the full layers to those in these."""
    beyond: int = 0
    """More that they may hold, in the room of idle pages."""

    @property
    def lease(self) -> int:
        """The most pages that one sequence holds between two steps."""
        return pages_for(self.tokens) + 2

    def first_page(self, computed: int) -> int:
        """That a token sees if it follows so many."""
        return max(0, computed + 1 - self.tokens) // PAGE_SIZE


@dataclass(frozen=True, slots=True)
class Capacity:
    """The largest batch an executor accepts. All memory for it is set aside at load."""

    rows: int
    outputs: int
    sequences: int
    context: int
    """Tokens in one sequence."""
    pages: int
    """That all sequences may hold at once."""
    kv_type: str = "f16"
    states: int = 0
    """Slots for the recurrent states of running sequences, if the model has any."""
    checkpoints: int = 0
    """Further slots, numbered on from those. They lie in host memory, and are never run from."""
    journal: int = 0
    """Guesses that can wait for their verdict, outside the recurrent states."""
    states_only_guess: bool = False
    """Only a draft head reads the recurrent states, so a prefix can resume without them."""
    own_rows: int = 0
    """If given, scratch is reserved for only so many, and a larger batch borrows the expert
    cache's memory."""
    frames: int | None = None
    """Of KV, in the workspace. If given, they belong to no page until the page table says so."""
    idle_pages: int = 0
    """Further pages, for what no sequence holds but a later one may start from."""
    windows: WindowRoom | None = None

    @property
    def tree_nodes(self) -> int:
        return min(self.sequences * self.context, MOST_TREE_NODES)

    @property
    def listed_pages(self) -> int:
        """The most that a batch's chains may have, counting one that they share for each."""
        each = pages_for(self.context)
        return min(self.sequences * each, max(MOST_LISTED_PAGES, self.pages, each))

    def borrows(self, rows: int) -> bool:
        return 0 < self.own_rows < rows


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's new tokens, from index `start` on.

    By default the tokens form a chain: each sees all before it, and its position is its index.
    With `parents`, the last len(parents) tokens, all new ones included, form a tree below that
    chain. parents[i] is an earlier index into the tree, or -1 for the chain's end. A node sees the
    chain, its ancestors and itself, and its position is the chain's length plus its depth.

    A chain changes the recurrent states in place. A tree leaves them at the chain's end, and node i
    writes row `journal` + i of the journal, where later steps of the same tree find it.
    """

    tokens: tuple[int, ...]
    start: int
    pages: tuple[int, ...]
    parents: tuple[int, ...] | None = None
    recurrent: int = 0
    """The slot of its recurrent states. A chain from index 0 takes them for zero. A tree always
    reads them, so one below an empty chain needs them zeroed first."""
    journal: int = 0
    checkpoints: tuple[tuple[int, int], ...] = ()
    """Of a chain: (length, slot), rising, with start < length <= end. Each slot is given the
    recurrent states as they are after that many of the sequence's tokens."""
    earlier: tuple[int, ...] = ()
    """The chain's last `LOOKBACK` tokens before the new ones, and then the tree's earlier nodes."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def chain_length(self) -> int:
        return self.end - len(self.parents or ())

    def slot(self, index: int) -> int:
        return self.pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE

    def positions(self) -> list[int]:
        """Of the new tokens."""
        if self.parents is None:
            return list(range(self.start, self.end))
        root = self.chain_length
        return [root + depth for depth in self.depths()[-len(self.tokens) :]]

    def depths(self) -> list[int]:
        """Of each tree node, from 0."""
        depths: list[int] = []
        for parent in self.parents or ():
            depths.append(0 if parent < 0 else depths[parent] + 1)
        return depths

    def intervals(self) -> list[tuple[int, int]]:
        """Each tree node's (enter, leave) in a depth-first walk.

        Node i sees node j exactly when enter[j] <= enter[i] < leave[j], which lets a kernel mask a
        tree of any size with two integers a node.
        """
        parents = self.parents or ()
        sizes = [1] * len(parents)
        for node in reversed(range(len(parents))):
            if parents[node] >= 0:
                sizes[parents[node]] += sizes[node]
        next_free = {-1: 0}
        intervals = []
        for node, parent in enumerate(parents):
            enter = next_free[parent]
            next_free[parent] += sizes[node]
            next_free[node] = enter + 1
            intervals.append((enter, enter + sizes[node]))
        return intervals


class Replay(NamedTuple):
    """An accepted path: the journal's rows to apply, in order, to a slot's recurrent states."""

    slot: int
    rows: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How to choose a token from a row of logits. The default is greedy.

    1. The logit of each `penalized` token is divided by `penalty` if positive, else multiplied.
    2. If `temperature` is 0, the largest logit wins, the lowest id among equals.
    3. Otherwise let z = (logit - largest) / temperature. `top_k` (0: off) keeps every token at
       least as large as the k-th. Of those, `top_p` keeps every token at least as large as the one
       that brings their share of exp(z) to p. `min_p` keeps those with exp(z) >= min_p.
    4. The kept token with the largest z - log(-log(u)) wins, where u = ((h >> 41) + 0.5) / 2^23 and
       h is SplitMix64's finalizer of key + (token + 1) · 0x9E3779B97F4A7C15.

    Noise that depends only on key and token makes the draw the same in any batch, on any device.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0
    penalty: float = 1.0
    penalized: tuple[int, ...] = ()
    """Distinct ids."""


@dataclass(frozen=True, slots=True, eq=False)
class Routing:
    """Stands in for the routers of a model with random weights. Both are [layers, rows, used]."""

    chosen: NDArray[np.int32]
    """Replaces the experts that `Route` would choose. Their weights are still the router's."""
    foreseen: NDArray[np.int32]
    """Replaces what running a router early would predict."""


@dataclass(frozen=True, slots=True)
class Batch:
    """Prefill, decoding and verification are all this. Rows are the spans' tokens, in order."""

    spans: tuple[Span, ...]
    outputs: tuple[int, ...] = ()
    """The rows whose next token is wanted."""
    draws: tuple[SamplingParams, ...] = ()
    """One for each output."""
    ranked: int = 0
    """How many of each draw's best tokens to report, at most `MAX_RANKED`. Drafts use them."""
    routing: Routing | None = None
    rows: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", sum([len(span.tokens) for span in self.spans]))


class ExpertUses(NamedTuple):
    """How often a chosen expert was found in each tier. One that was read early is on the disk."""

    vram: int = 0
    ram: int = 0
    disk: int = 0
    disk_bytes: int = 0
    """Read for them, wrong predictions included."""

    def since(self, earlier: "ExpertUses") -> "ExpertUses":
        return ExpertUses(*(now - then for now, then in zip(self, earlier, strict=True)))


@dataclass(frozen=True, slots=True)
class StepResult:
    tokens: list[int]
    """One for each output."""
    ranked: list[list[tuple[int, float]]] | None = None
    """For each output, (token, score) from the winner down, if the batch asked for them.

    The score is what the draw maximizes, on the scale of logits: logit - largest when greedy, else
    temperature · (z + noise). Tokens that the filters drop are left out, so a list may be short.
    """
