"""One face for every kind of state, so that no caller needs to know which kinds a model has."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial

from ntransformer.cache.paged import PagedStates
from ntransformer.cache.recurrent import SLACK, RecurrentStates
from ntransformer.cache.snapshots import Snapshot
from ntransformer.cache.state import SequenceState, StateMemory
from ntransformer.program.batch import PAGE_SIZE, Span, pages_for


class SequenceCache:
    """A sequence is matched, reserved, run as chains and trees, and freed.

    Nothing that a step writes counts until `commit` or `keep`, so `roll_back` undoes a step that
    has failed just as it does guesses that were wrong.
    """

    def __init__(self, memory: StateMemory) -> None:
        self._memory = memory
        self.capacity = capacity = memory.capacity
        self._needs_checkpoint = capacity.states > 0 and not capacity.states_only_guess
        self._can_reuse = capacity.checkpoints > 0 or not self._needs_checkpoint
        self.tree_rows = capacity.journal if capacity.states else capacity.tree_nodes
        """The nodes of all trees that are open at once, with their roots."""
        self._held: dict[SequenceState, None] = {}
        self.on_eviction: Callable[[SequenceCache, list[int]], None] | None = None
        """Is given each text that a sequence has left, before the first of its pages goes."""
        self.reset()

    def reset(self) -> None:
        """Forgets everything. Unfinished sequences will compute their states again."""
        self.dirty = True
        """Set during bookkeeping. If Ctrl-C leaves it set, only `reset` can be trusted."""
        for state in self._held:
            state.clear()
        self._held = {}
        self._running: dict[SequenceState, None] = {}
        self._guessing: list[SequenceState] = []
        self._memory.forget_pages(self._shed)
        self._paged = PagedStates(self._memory)
        self._texts: dict[int, list[int]] = {}
        # Weakly, since a model that is dropped unclosed should go at once.
        self._paged.on_eviction.append(partial(SequenceCache._evict_text, weakref.proxy(self)))
        self._recurrent = (
            RecurrentStates(self._memory, self._paged) if self.capacity.states else None
        )
        self.dirty = False

    @property
    def held_pages(self) -> int:
        return self.capacity.pages - self._paged.pool.available

    def cached(self, tokens: list[int], limit: int) -> int:
        """How many tokens `match` would find."""
        pages = self._paged.index.match(tokens, limit)
        if self._recurrent is None or not self._needs_checkpoint:
            return self._paged.resumable(pages)
        return max((each.length for each in self._recurrent.along(tokens, pages, limit)), default=0)

    def match(self, state: SequenceState, limit: int) -> None:
        """Forks it from the longest known prefix, up to `limit`, that every kind can resume.

        `reserve` or `free` must follow before another sequence is matched or given pages.
        """
        self._held[state] = None
        state.reusable &= self._can_reuse
        if not state.reusable:
            return
        pages = self._paged.index.match(state.tokens, limit)
        if self._recurrent is not None and self._needs_checkpoint:
            state.computed = self._recurrent.match(state, pages, limit)
        else:
            state.computed = self._paged.resumable(pages)
        self._paged.share(state, pages)

    def reserve(self, state: SequenceState, spare: int = 0) -> bool:
        """Room for all of its tokens, so that no prefill stalls halfway, or else nothing.

        It takes no pages unless `spare` more would be left.
        """
        if pages_for(len(state.tokens)) <= len(state.pages):
            return True
        recurrent = self._recurrent
        if not self._paged.has_room(state, len(state.tokens), self._held, spare):
            return False
        if recurrent is not None and state.slot is None:
            if recurrent.is_full:
                return False
            recurrent.allocate(state)
        self._paged.extend(state, len(state.tokens))
        return True

    def catch_up(self, state: SequenceState, source: SequenceState, limit: int) -> None:
        """Copies the tokens of a page that `source` has begun, which `match` cannot share.

        The two have the same tokens up to `limit`, and `state` has just been reserved.
        """
        start = state.computed
        end = min(limit, source.computed)
        if self._needs_checkpoint or not state.reusable or not 0 < end - start < PAGE_SIZE:
            return
        theirs = source.pages[start // PAGE_SIZE]
        if self._paged.windows is not None and theirs not in self._paged.windows:
            return
        state.computed = end
        self._paged.fork(state, theirs, end - start)
        if state.slot is not None and not start:
            self._memory.copy_state(state.slot, None)

    def chain(self, state: SequenceState, end: int) -> Span:
        """Its next tokens, up to index `end`."""
        start = state.computed
        tokens = tuple(state.tokens[start:end])
        self._paged.will_write(state, end)
        if self._recurrent is None:
            return Span(tokens, start, state.pages, earlier=state.earlier)
        self._running[state] = None
        checkpoints = self._recurrent.expect(state, end)
        return Span(
            tokens, start, state.pages, None, state.slot or 0, 0, checkpoints, state.earlier
        )

    def commit(self, state: SequenceState, end: int) -> None:
        """Records that its chain has run."""
        start, state.computed = state.computed, end
        self._paged.commit(state, start)
        if self._recurrent is not None:
            self._recurrent.commit(state)
            self._running.pop(state, None)

    def open_trees(self, trees: Sequence[tuple[SequenceState, int]]) -> None:
        """Lets each have up to so many nodes after its computed tokens: `tree_rows` in all."""
        self.roll_back()
        self._guessing = [state for state, _ in trees]
        first = 0
        for state, nodes in trees:
            state.journal, state.most_nodes = first, min(nodes, self.tree_rows - first)
            first += state.most_nodes

    def reserve_lookahead(self, state: SequenceState, nodes: int) -> int:
        """How many of these more nodes its tree has room for. No other sequence gives way."""
        used = state.computed + len(state.tree)
        end = min(used + nodes, state.computed + state.most_nodes, self.capacity.context)
        windows = self._paged.windows
        if end > len(state.pages) * PAGE_SIZE and (
            windows is None or windows.has_room(state, pages_for(end), self._held)
        ):
            was_dirty, self.dirty = self.dirty, True
            self._paged.extend(state, end)
            self.dirty = was_dirty
        return min(end, len(state.pages) * PAGE_SIZE) - used

    def branch(self, state: SequenceState, tokens: Sequence[int], parents: Sequence[int]) -> Span:
        """More nodes for its tree. A parent is an earlier node's number, or -1."""
        start, tree = state.computed + len(state.tree), (*state.tree, *parents)
        if self._paged.windows is not None:
            was_dirty, self.dirty = self.dirty, True
            self._paged.will_write(state, start + len(tokens))
            self.dirty = was_dirty
        # Where nothing changes in place, a tree without forks can run as a chain, with no mask.
        is_chain = self._recurrent is None and tree == tuple(range(-1, len(tokens) - 1))
        shape, earlier = None if is_chain else tree, state.earlier
        state.tree, state.guessed = tree, (*state.guessed, *tokens)
        return Span(
            tuple(tokens), start, state.pages, shape, state.slot or 0, state.journal, (), earlier
        )

    def keep(self, paths: Sequence[tuple[SequenceState, Sequence[int]]]) -> None:
        """Commits these nodes, whose tokens the sequences now have, and forgets the others."""
        moves = [
            (_kv_slot(state, node), _kv_slot(state, depth))
            for state, nodes in paths
            for depth, node in enumerate(nodes)
            if node != depth
        ]
        if moves:
            self._memory.move_kv(moves)
        if self._recurrent is not None:
            self._recurrent.replay(paths)
        for state, nodes in paths:
            self.commit(state, state.computed + len(nodes))
        self._close_trees()

    def roll_back(self) -> None:
        """A chain changes recurrent states in place, so a failed one loses its sequence's."""
        if self._guessing or self._running:
            was_dirty, self.dirty = self.dirty, True
            self._close_trees()
            for state in list(self._running):
                self.free(state)
            self.dirty = was_dirty

    def free(self, state: SequenceState, *, will_resume: bool = False) -> None:
        """What it has computed stays to be matched, until the room is needed."""
        if self._recurrent is not None:
            if state.reusable and self._needs_checkpoint and state not in self._running:
                self._recurrent.leave_checkpoint(state, 0 if will_resume else SLACK - PAGE_SIZE)
            self._recurrent.free(state)
        if self.on_eviction is not None and state.reusable:
            self._remember_text(state)
        self._paged.trim(state, 0)
        state.clear()
        self._running.pop(state, None)
        self._held.pop(state, None)

    def snapshot(self, tokens: list[int]) -> Snapshot:
        """Of as much of these tokens as is cached. It holds only until the cache next changes."""
        pages, windows = self._paged.index.match(tokens, len(tokens)), self._paged.windows
        slots: dict[int, int | None] | None = None
        if self._recurrent is not None and self._needs_checkpoint:
            found = self._recurrent.along(tokens, pages, len(tokens))
            slots = {each.length: each.slot for each in found if each.length % PAGE_SIZE == 0}
        elif windows is not None:
            slots = dict.fromkeys(windows.lengths(pages))
        if slots is not None:
            del pages[max(slots, default=0) // PAGE_SIZE :]

        def read_checkpoint(length: int) -> bytes:
            return (
                b""
                if not slots or (at := slots.get(length)) is None
                else self._memory.read_state(at)
            )

        return Snapshot(
            len(pages),
            list(slots or ()),
            lambda number: self._memory.read_page(pages[number]),
            read_checkpoint,
            None if windows is None else lambda number: pages[number] in windows,
        )

    def restore(self, tokens: list[int], snapshot: Snapshot) -> None:
        """Caches a snapshot of the start of these tokens, as far as no sequence must give way.

        If a part cannot be read, those before it stay.
        """
        end, room = snapshot.pages * PAGE_SIZE, self.capacity.windows
        if (self._needs_checkpoint or snapshot.checkpoints) and end not in snapshot.checkpoints:
            return
        if not self._can_reuse or self.cached(tokens, end) == end:
            return
        state, paged = SequenceState(tokens[:end]), self._paged
        was_dirty, self.dirty = self.dirty, True
        pages = paged.index.match(tokens, end)
        state.computed = paged.resumable(pages)
        paged.share(state, pages)
        if room is not None and (first := room.first_page(end)) > len(state.pages):
            assert paged.windows is not None
            paged.windows.trim(state, 0)
            state.window = range(first, first)

        def read(part: Callable[[int], bytes], name: int) -> bytes:
            try:
                return part(name)
            except Exception:
                paged.trim(state, 0)
                self.dirty = was_dirty
                raise

        held = (*self._held, state)
        while state.computed < end and paged.has_room(state, state.computed + PAGE_SIZE, held):
            data = read(snapshot.read_page, number := len(state.pages))
            paged.extend(state, state.computed + PAGE_SIZE)
            paged.will_write(state, state.computed + PAGE_SIZE)
            self._memory.write_page(state.pages[-1], data, window=number in state.window)
            self.commit(state, state.computed + PAGE_SIZE)
        if self._recurrent is not None and self._needs_checkpoint and state.computed == end:
            self._recurrent.restore(state, read(snapshot.read_checkpoint, end))
        paged.trim(state, 0)
        self.dirty = was_dirty

    def _shed(self, anything: bool) -> bool:
        was_dirty, self.dirty, windows = self.dirty, True, self._paged.windows
        found = self._paged.shed() or (anything and windows is not None and windows.shed())
        self.dirty = was_dirty
        return found

    def _remember_text(self, state: SequenceState) -> None:
        """By the last page that it can resume from, in place of its earlier turns."""
        if pages := state.pages[: self.snapshot(state.tokens[: state.computed]).pages]:
            for page in self._texts.keys() & pages:
                del self._texts[page]
            self._texts[pages[-1]] = state.tokens[: len(pages) * PAGE_SIZE]

    def _evict_text(self, page: int) -> None:
        if (text := self._texts.pop(page, None)) and self.on_eviction is not None:
            self.on_eviction(self, text)

    def _close_trees(self) -> None:
        for state in self._guessing:
            state.tree, state.guessed, state.most_nodes = (), (), 0
            self._paged.trim(state, len(state.tokens))
        self._guessing = []


def _kv_slot(state: SequenceState, node: int) -> int:
    number, offset = divmod(state.computed + node, PAGE_SIZE)
    return state.pages[number] * PAGE_SIZE + offset
