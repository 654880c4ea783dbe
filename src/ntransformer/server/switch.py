"""Keeps one model loaded at a time, and decides when it gives way to another."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ntransformer.engine.core import Engine
from ntransformer.engine.dispatch import Dispatcher, StoppedError
from ntransformer.errors import Error
from ntransformer.protocol.api_errors import LoadError
from ntransformer.server.leftovers import sweep
from ntransformer.server.metrics import Metrics
from ntransformer.server.roster import Served

log = logging.getLogger(__name__)

TURN = 1.0
"""For so many times as long as its load took, a model takes new requests ahead of those that wait
for another. So a busy server spends at most half its time on loads."""

LINGER = 0.1
"""For so much of its turn an idle model stays, since an agent's next request follows closely."""

REPORT_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Loaded:
    model: Served
    engine: Engine
    dispatcher: Dispatcher


@dataclass(slots=True, eq=False)
class Lease:
    """One request's claim on a model. Once it is granted, that model stays until its release."""

    model: Served
    refusal: Error | None = None


@dataclass(slots=True)
class Load:
    """One that is under way."""

    model: Served
    share: float = 0.0
    """Of its weights that have been read."""
    began: float = field(default_factory=time.monotonic)
    reports: int = 0


class _AbandonedError(Exception):
    pass


class Switch:
    """Loads and unloads on a thread of its own. All but `close` is quick, and for any thread.

    Models take turns in the order of their oldest waiting requests. A turn serves all that waited
    for it, and no request is ever cut short.
    """

    def __init__(self, metrics: Metrics, unload_after: float | None = None) -> None:
        self._metrics = metrics
        self._unload_after = math.inf if unload_after is None else unload_after
        self.loaded: Loaded | None = None
        self.loading: Load | None = None
        self._retired: Loaded | None = None
        self._waiting: dict[Lease, Callable[[], None]] = {}
        """Oldest first."""
        self._granted: set[Lease] = set()
        self._turn_ends = self._linger = self._idle_since = 0.0
        self._stopped = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="switch", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        """Requests whose model has yet to get its turn."""
        return len(self._waiting)

    def enter(self, lease: Lease) -> bool:
        """Grants the lease if that can be done at once."""
        with self._changed:
            if may := self._may_enter(lease.model, is_next=not self._waiting):
                self._granted.add(lease)
            return may

    def queue(self, lease: Lease, on_settled: Callable[[], None]) -> None:
        """`on_settled` is called, on any thread, when the lease is granted or refused."""
        with self._changed:
            self._waiting[lease] = on_settled
            self._settle()

    def release(self, lease: Lease) -> None:
        """Whether it is granted, waits, or has been released before."""
        with self._changed:
            if lease in self._granted:
                self._granted.remove(lease)
                self._idle_since = time.monotonic()
            self._waiting.pop(lease, None)
            self._settle()

    def install(self, model: Served, engine: Engine, seconds: float) -> None:
        """Takes over an engine that took so long to load, while there is no other."""
        engine.name = model.name
        self._metrics.count_load("ok", seconds)
        loaded = Loaded(model, engine, Dispatcher(engine, self._metrics.step_counter()))
        with self._changed:
            self.loaded, self.loading, self._idle_since = loaded, None, time.monotonic()
            self._turn_ends = self._idle_since + TURN * seconds
            self._linger = LINGER * TURN * seconds
            self._settle(everyone_for=model)

    def stop(self) -> None:
        """Fails whatever is unfinished, without waiting for the pass or the load under way."""
        with self._changed:
            self._stopped, loaded = True, self.loaded
            self._settle()
        if loaded:
            loaded.dispatcher.stop()

    def close(self) -> None:
        self.stop()
        self._thread.join()
        self._retire()
        self._unload()

    def _may_enter(self, model: Served, *, is_next: bool) -> bool:
        is_there = self.loaded is not None and self.loaded.model is model and not self.loading
        return is_there and (is_next or time.monotonic() < self._turn_ends)

    def _settle(self, everyone_for: Served | None = None) -> None:
        leases, self._waiting = self._waiting, {}
        for lease, on_settled in leases.items():
            if self._stopped:
                lease.refusal = StoppedError()
            elif lease.refusal is None:
                is_next = not self._waiting or lease.model is everyone_for
                if not self._may_enter(lease.model, is_next=is_next):
                    self._waiting[lease] = on_settled
                    continue
                self._granted.add(lease)
            on_settled()
        self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                while not self._stopped and (left := self._next_change() - time.monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
                if self._stopped:
                    return
                if self._waiting:
                    self.loading = Load(next(iter(self._waiting)).model)
                else:
                    self._retire()
            if self.loading:
                self._change(self.loading)
            else:
                log.info("Unloaded %s, after %g s idle.", self._unload(), self._unload_after)

    def _next_change(self) -> float:
        if self._granted or not (self.loaded or self._waiting):
            return math.inf
        if not self._waiting:
            return self._idle_since + self._unload_after
        return min(self._idle_since + self._linger, self._turn_ends) if self.loaded else 0.0

    def _change(self, load: Load) -> None:
        name, refusal = load.model.name, None
        log.info("Loading %s.", name)
        try:
            self._load(load)
            return
        except _AbandonedError:
            log.info("Gave up loading %s, for which no request waits any more.", name)
        except Exception as error:  # those who wait must hear of it, and other models may load
            known = isinstance(error, Error)
            refusal = f"{name} could not be loaded. {error if known else 'See the log.'}"
            log.error("%s could not be loaded. %s", name, error, exc_info=not known)
        sweep()
        self._metrics.count_load("error" if refusal else "cancelled", time.monotonic() - load.began)
        with self._changed:
            self.loading = None
            for lease in self._waiting:
                if refusal and lease.model is load.model:
                    lease.refusal = LoadError(refusal)
            self._settle()

    def _load(self, load: Load) -> None:
        # First, so that a file that has gone does not cost the loaded model its place.
        opened = load.model.open(partial(self._report, load))
        with self._changed:
            self._retire()
        self._unload()
        engine = opened.start()
        name, seconds = load.model.name, time.monotonic() - load.began
        log.info(
            "Loaded %s in %.1f s. Context: %s tokens.", name, seconds, f"{engine.loop.context:,}"
        )
        self.install(load.model, engine, seconds)

    def _report(self, load: Load, stage: str, done: int, total: int) -> None:
        """A load that nobody waits for goes on until another is wanted: its client may retry."""
        with self._changed:
            wanted = {lease.model for lease in self._waiting}
            if self._stopped or (wanted and load.model not in wanted):
                raise _AbandonedError
        share = done / max(1, total)
        if stage == "load":
            load.share = share
        if (due := int((time.monotonic() - load.began) / REPORT_SECONDS)) > load.reports:
            load.reports = due
            log.info("Still loading %s (%s: %.0f%%).", load.model.name, stage, 100 * share)

    def _retire(self) -> None:
        """From now on no lease is granted. What is slow is left to `_unload`, outside the lock."""
        self._retired, self.loaded = self.loaded, None

    def _unload(self) -> str | None:
        """Gives the model's name."""
        if self._retired is None:
            return None
        name = self._retired.model.name
        try:
            self._retired.dispatcher.close()
            self._retired.engine.close()
        except Exception as error:  # the next load may still succeed
            log.error("%s was not unloaded cleanly. %s", name, error)
        self._retired = None
        sweep()
        return name
