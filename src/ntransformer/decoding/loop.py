"""The one generation loop, for any number of requests and callers."""

import threading
from collections.abc import Callable, Generator, Iterable
from functools import partial
from time import perf_counter
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ntransformer.cache.sequence_cache import SequenceCache
from ntransformer.cache.state import StateMemory
from ntransformer.decoding.scheduler import Scheduler
from ntransformer.decoding.sequence import Sequence, Update
from ntransformer.decoding.shares import Predict, flat
from ntransformer.decoding.step import Part, assemble, commit
from ntransformer.errors import closed_model
from ntransformer.program.batch import PAGE_SIZE, Batch, ExpertUses, StepResult

T = TypeVar("T")


class Stepper(StateMemory, Protocol):
    """What decoding needs of a loaded model."""

    @property
    def streamed_bytes(self) -> int:
        """A running count."""

    @property
    def expert_uses(self) -> ExpertUses:
        """A running count."""

    def step(self, batch: Batch) -> StepResult: ...

    def logits(self, rows: range) -> NDArray[np.float32]:
        """Of these outputs of the last step."""

    def close(self) -> None: ...


class Guesser(Protocol):
    def propose(self, parts: list[Part]) -> None:
        """Gives some of the parts a tree."""

    def accept(self, updates: list[Update]) -> None:
        """Learns what came of each part."""


class SchedulerStats(NamedTuple):
    running: int
    """Sequences that hold pages."""
    held_pages: int
    passes: int
    streamed_bytes: int
    preemptions: int
    expert_hits: dict[str, int]


class Loop:
    """Has no thread of its own: a caller who wants news takes a step for everyone."""

    def __init__(
        self,
        stepper: Stepper,
        speculation: Callable[[SequenceCache], Guesser] | None = None,
        predict: Predict = flat,
    ) -> None:
        self.capacity = stepper.capacity
        self.context = min(self.capacity.context, self.capacity.pages * PAGE_SIZE)
        self.cache = SequenceCache(stepper)
        self.scheduler = Scheduler(self.cache, predict)
        self._stepper = stepper
        self._closed = False
        self._passes = 0
        self._guesser = None if speculation is None else speculation(self.cache)
        self._lock = threading.RLock()
        # Locks are not fair. Whoever waits for `_lock` holds this, so the last owner cannot barge.
        self._turnstile = threading.Lock()

    def check_open(self) -> None:
        if self._closed:
            raise closed_model()

    def close(self) -> None:
        """Waits for the step under way, if any. Unfinished runs fail when next they are read."""
        was_closed, self._closed = self._closed, True
        with self._lock:
            if not was_closed:
                self._stepper.close()

    def run(self, sequences: Iterable[Sequence]) -> Generator[list[Update], None, None]:
        """Yields the updates of these sequences, a step's worth at a time, until all are over.

        The list is empty after a step that served only other callers.
        Sequences are drawn from the iterable only as a batch has room for them, and it is asked
        again after it has run dry. Those that come with an owner are not counted, since the
        scheduler must see every owner to be fair. Closing the generator, or an exception in it,
        cancels those that are left.
        """
        waiting, caller = iter(sequences), object()
        active: list[Sequence] = []
        inbox: list[Update] = []
        try:
            while True:
                known = len(active)
                room = self.capacity.sequences - [each.owner for each in active].count(caller)
                while room and (sequence := next(waiting, None)) is not None:
                    active.append(sequence)
                    if sequence.owner is None:
                        sequence.owner, room = caller, room - 1
                arrivals = active[known:]
                if not active:
                    return
                updates = self._alone(partial(self._fetch, arrivals, inbox))
                for update in updates:
                    update.sequence.resume()
                    if update.finish_reason:
                        update.sequence.cancel()
                yield updates
                active = [sequence for sequence in active if not sequence.cancelled]
        finally:
            for sequence in active:
                sequence.cancel()

    def stats(self) -> SchedulerStats:
        def count(cache: SequenceCache) -> SchedulerStats:
            return SchedulerStats(
                sum(sequence.state.is_held for sequence in self.scheduler.sequences),
                cache.held_pages,
                self._passes,
                self._stepper.streamed_bytes,
                self.scheduler.preemptions,
                _hits(self._stepper.expert_uses),
            )

        return self.between_steps(count)

    def between_steps(self, action: Callable[[SequenceCache], T]) -> T:
        """Lends out the cache, once the sequences that are over have been freed."""

        def lend() -> T:
            self.cache.dirty = True
            self.scheduler.reap()
            self.cache.dirty = False
            return action(self.cache)

        return self._alone(lend)

    def _alone(self, action: Callable[[], T]) -> T:
        try:
            with self._turnstile:
                self._lock.acquire()
            self.check_open()
            if self.cache.dirty:
                for sequence in self.scheduler.sequences:
                    sequence.rewind()
                self.cache.reset()
            return action()
        finally:
            # Ctrl-C can land on either side of `acquire`; only the lock knows who owns it.
            try:  # noqa: SIM105 - `suppress` is Python code, which Ctrl-C could interrupt
                self._lock.release()
            except RuntimeError:
                pass

    def _fetch(self, arrivals: list[Sequence], inbox: list[Update]) -> list[Update]:
        for sequence in arrivals:
            self._admit(sequence, inbox)
        if not inbox:
            self._step()
        updates = [update for update in inbox if not update.sequence.cancelled]
        inbox.clear()
        return updates

    def _admit(self, sequence: Sequence, inbox: list[Update]) -> None:
        sequence.inbox = inbox
        if sequence.request.max_tokens == 0 and sequence.request.logits_from is None:
            inbox.append(Update(sequence, finish_reason="length"))
        else:
            self.scheduler.sequences.append(sequence)

    def _step(self) -> None:
        cache, stepper = self.cache, self._stepper
        cache.dirty = True
        parts = self.scheduler.schedule()
        cache.dirty = False
        if not parts:
            return

        began, streamed, uses = perf_counter(), stepper.streamed_bytes, stepper.expert_uses
        if self._guesser:
            self._guesser.propose(parts)
        cache.dirty = True
        batch = assemble(parts, cache)
        cache.dirty = False
        result = stepper.step(batch)
        now, streamed = perf_counter(), stepper.streamed_bytes - streamed

        cache.dirty = True
        self._passes += 1
        hits = {} if (later := stepper.expert_uses) == uses else _hits(later.since(uses))
        for part in parts:
            part.sequence.count_pass(began, now, streamed, hits)
        updates = commit(parts, cache, batch, result.tokens, stepper.logits)
        for update in updates:
            update.sequence.deliver(update)
        cache.dirty = False
        if self._guesser:
            self._guesser.accept(updates)


def _hits(uses: ExpertUses) -> dict[str, int]:
    return {"vram": uses.vram, "ram": uses.ram, "disk": uses.disk} if any(uses) else {}
