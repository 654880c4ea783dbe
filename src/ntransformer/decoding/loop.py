"""The one generation loop, for any number of requests and callers."""

import threading
from collections.abc import Callable, Generator, Iterable
from collections.abc import Sequence as Listing
from functools import partial
from itertools import islice
from time import perf_counter
from typing import NamedTuple, Protocol, TypeVar

from ntransformer.decoding.scheduler import Scheduler
from ntransformer.decoding.sequence import Sequence, Update
from ntransformer.errors import closed_model
from ntransformer.program.batch import PAGE_SIZE, Batch, Capacity, ExpertUses, StepResult
from ntransformer.speculation.speculator import Speculation, Speculator

T = TypeVar("T")


class Stepper(Protocol):
    """What decoding needs of a loaded model."""

    @property
    def capacity(self) -> Capacity: ...

    @property
    def streamed_bytes(self) -> int:
        """A running count."""

    @property
    def expert_uses(self) -> ExpertUses:
        """A running count."""

    def step(self, batch: Batch) -> StepResult: ...

    def move_kv(self, moves: Listing[tuple[int, int]]) -> None: ...

    def close(self) -> None: ...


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

    def __init__(self, stepper: Stepper, speculation: Speculation | None = None) -> None:
        self.capacity = stepper.capacity
        self.context = min(self.capacity.context, self.capacity.pages * PAGE_SIZE)
        self.scheduler = Scheduler(self.capacity)
        self._stepper = stepper
        self._closed = False
        self._passes = 0
        if self.capacity.states > 0:
            # A wrong guess could not be taken out of the states again.
            speculation = None
        self._speculator = speculation and Speculator(speculation, self.scheduler, stepper.move_kv)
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
        again after it has run dry. Closing the generator, or an exception in it, cancels those
        that are left.
        """
        waiting = iter(sequences)
        active: list[Sequence] = []
        inbox: list[Update] = []
        try:
            while True:
                arrivals = list(islice(waiting, self.capacity.sequences - len(active)))
                active += arrivals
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

    def census(self) -> SchedulerStats:
        """First takes back the pages of sequences that are over."""

        def count() -> SchedulerStats:
            scheduler = self.scheduler
            scheduler.books_open = True
            scheduler.reap()
            scheduler.books_open = False
            return SchedulerStats(
                sum(bool(sequence.pages) for sequence in scheduler.sequences),
                self.capacity.pages - scheduler.pool.available,
                self._passes,
                self._stepper.streamed_bytes,
                scheduler.preemptions,
                _hits(self._stepper.expert_uses),
            )

        return self._alone(count)

    def restore(self, sequence: Sequence, pages: int, fill: Callable[[int, int], bool]) -> None:
        """`Scheduler.restore`, between two steps."""
        self._alone(partial(self.scheduler.restore, sequence, pages, fill))

    def export(self, tokens: list[int], read: Callable[[list[int]], T]) -> T:
        """Gives `read` the pages that hold the start of the tokens, and keeps them still for it."""
        return self._alone(lambda: read(self.scheduler.cached(tokens)))

    def _alone(self, action: Callable[[], T]) -> T:
        try:
            with self._turnstile:
                self._lock.acquire()
            self.check_open()
            if self.scheduler.books_open:
                self.scheduler.reset()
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
        scheduler = self.scheduler
        scheduler.books_open = True
        chosen, batch = scheduler.schedule()
        # A step changes recurrent states in place, so one that fails spoils them.
        scheduler.books_open = self.capacity.states > 0 and bool(chosen)
        if not chosen:
            return

        # A tree's rows are drawn on the device, where nothing processors them.
        speculator = (
            None
            if any(s.request.processors or s.request.logits_from is not None for s in chosen)
            else self._speculator
        )
        began, streamed = perf_counter(), self._stepper.streamed_bytes
        uses = self._stepper.expert_uses
        if speculator:
            batch = speculator.propose(chosen, batch)
        result = self._stepper.step(batch)
        now, streamed = perf_counter(), self._stepper.streamed_bytes - streamed

        scheduler.books_open = True
        self._passes += 1
        hits = _hits(self._stepper.expert_uses.since(uses))
        for sequence in chosen:
            sequence.count_pass(began, now, streamed, hits)
        if speculator and speculator.forest:
            updates = speculator.commit(speculator.forest, batch, result)
        else:
            updates = scheduler.commit(chosen, batch, result, self._stepper.logits)
        for update in updates:
            update.sequence.deliver(update)
        scheduler.books_open = False
        if speculator:
            speculator.account(batch, updates)


def _hits(uses: ExpertUses) -> dict[str, int]:
    return {"vram": uses.vram, "ram": uses.ram, "disk": uses.disk} if any(uses) else {}
