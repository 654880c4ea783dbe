"""A thread that keeps the engine running, for callers who must not block."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress

from ntransformer.decoding.loop import SchedulerStats
from ntransformer.engine.core import Engine
from ntransformer.engine.generation import Delta, Generation
from ntransformer.errors import Error

log = logging.getLogger(__name__)

Listener = Callable[[Delta | Exception], None]
"""Called on the dispatcher's thread. An exception is the last that it hears of a generation."""

AfterStep = Callable[[list[Delta], SchedulerStats], None]


class StoppedError(Error):
    def __init__(self) -> None:
        super().__init__("The engine is shutting down. Send the request again later.")


class Dispatcher:
    """Its methods are quick, and for any thread. To withdraw a generation, call `cancel`."""

    def __init__(self, engine: Engine, after_step: AfterStep | None = None) -> None:
        self._engine, self._after_step = engine, after_step
        self._listeners: dict[Generation, Listener] = {}
        self._queue: deque[Generation] = deque()
        self._paused: set[Generation] = set()
        self._has_news = False
        self._changed = threading.Condition()
        self._stopped = False
        self.stats = engine.loop.stats()
        """As of the last step."""
        self.last_step_failed = False
        self._thread = threading.Thread(target=self._work, name="dispatcher", daemon=True)
        self._thread.start()

    @property
    def unfinished(self) -> int:
        return len(self._listeners)

    def submit(
        self, generations: Iterable[Generation], listener: Listener, *, owner: Hashable = None
    ) -> None:
        """Owners share each pass equally. Generations that have none run oldest first."""
        with self._changed:
            if self._stopped:
                raise StoppedError
            for generation in generations:
                generation.sequence.owner = owner
                self._listeners[generation] = listener
                self._queue.append(generation)
            self._wake()

    def cancel(self, generations: Iterable[Generation]) -> None:
        with self._changed:
            withdrawn = {each for each in generations if self._listeners.pop(each, None)}
            for generation in withdrawn:
                generation.sequence.cancel()
            if withdrawn:
                self._queue = deque(each for each in self._queue if each not in withdrawn)
                self._wake()

    def pause(self, generations: Iterable[Generation]) -> None:
        """From the next step on. They keep their state only until another needs the room."""
        with self._changed:
            self._paused.update(generations)

    def resume(self, generations: Iterable[Generation]) -> None:
        with self._changed:
            for generation in generations:
                self._paused.discard(generation)
                generation.sequence.resume()
            self._wake()

    def stop(self) -> None:
        """Fails whatever is unfinished, without waiting for the step under way."""
        with self._changed:
            self._stopped = True
            self._queue.clear()
            self._wake()
        self._fail(StoppedError())

    def close(self) -> None:
        self.stop()
        self._thread.join()
        # An answer that a client is slow to read refers to this, and must not keep the model.
        with suppress(AttributeError):
            del self._engine

    def __iter__(self) -> "Dispatcher":
        return self

    def __next__(self) -> Generation:
        """For the loop, which asks again before every step."""
        with self._changed:
            if not self._queue:
                raise StopIteration
            return self._queue.popleft()

    def _wake(self) -> None:
        self._has_news = True
        self._changed.notify()

    def _work(self) -> None:
        while self._wait_for_work():
            try:
                self._run()
            except Exception as error:  # those who wait must hear of it, and the next may succeed
                log.error("A pass failed. %s", error, exc_info=not isinstance(error, Error))
                self.last_step_failed = True
                self._fail(error)
            self._hold_paused()

    def _run(self) -> None:
        for deltas in self._engine.run(self):
            self.stats = self._engine.loop.stats()
            self.last_step_failed &= not deltas
            self._deliver(deltas)
            self._hold_paused()
        self.stats = self._engine.loop.stats()

    def _hold_paused(self) -> None:
        """The loop resumes whatever it has heard from. If all are paused, this waits for news."""
        with self._changed:
            self._paused = {each for each in self._paused if each in self._listeners}
            for generation in self._paused:
                generation.sequence.pause()
            if 0 < len(self._paused) == len(self._listeners) and not self._has_news:
                self._changed.wait()
            self._has_news = False

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._stopped)
            return not self._stopped

    def _deliver(self, deltas: list[Delta]) -> None:
        if self._after_step is not None:
            self._after_step(deltas, self.stats)
        for delta in deltas:
            with self._changed:
                find = self._listeners.pop if delta.finish_reason else self._listeners.get
                listener = find(delta.generation, None)
            if listener is not None:
                listener(delta)

    def _fail(self, error: Exception) -> None:
        """Spares those that are still queued."""
        with self._changed:
            queued = set(self._queue)
            failed = {g: self._listeners.pop(g) for g in list(self._listeners) if g not in queued}
        for generation in failed:
            generation.sequence.cancel()
        if not self._stopped:
            self.stats = self._engine.loop.stats()
        for listener in failed.values():
            listener(error)
