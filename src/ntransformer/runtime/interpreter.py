"""Carries out schedules: binds the tasks to addresses once, and calls them at each step."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from ntransformer.devices.base import Executor, Link
from ntransformer.planning.plan import Plan
from ntransformer.planning.schedule import (
    Call,
    HandOver,
    Release,
    Run,
    Schedule,
    Supply,
    Task,
    Wait,
    draft_schedule,
    schedule,
)
from ntransformer.program.batch import Batch, StepResult
from ntransformer.program.ops import Group, Receive, Send
from ntransformer.runtime.experts.cache import ExpertCache, Misses
from ntransformer.runtime.hand_off import HandOff
from ntransformer.runtime.stream import Stream
from ntransformer.runtime.weights import Weights
from ntransformer.storage.reader import Reader


class Hook(Protocol):
    """Looks at the activations in mid-pass, and may change them or cut the pass short."""

    @property
    def cuts(self) -> Collection[int]:
        """The ops that it is called before."""

    def before(self, op: int, executor: Executor) -> Collection[int]:
        """Once a pass it may return ops to leave out: whole runs from one cut to another."""


@dataclass(frozen=True, slots=True)
class BoundSchedule:
    schedule: Schedule
    actions: tuple[tuple[int | None, Callable[[], None]], ...]
    """Of each task, with the op by which it can be left out."""
    streamed_bytes: int
    uses_mailbox: bool
    misses: Misses
    cached_layers: range


class Interpreter:
    """Runs the passes of a program and of its draft, which leave the rings alone."""

    def __init__(
        self,
        plan: Plan,
        executor: Executor,
        link: Link | None,
        reader: Reader,
        weights: Weights,
        hand_off: HandOff | None,
        cache: ExpertCache | None,
        hook: Hook | None,
    ) -> None:
        self._plan, self._executor, self._link, self._reader = plan, executor, link, reader
        self._weights, self._hand_off, self.cache, self.hook = weights, hand_off, cache, hook
        self._bound: dict[tuple[bool, tuple[Group, ...], Misses], BoundSchedule] = {}
        self._by_rows: dict[tuple[bool, int], BoundSchedule] = {}
        self._stream: Stream | None = None
        self._flowing: Schedule | None = None
        self._left_out: Collection[int] = ()
        self._in_pass = False
        self.through_ring = 0
        """A running count of bytes."""

    def step(self, batch: Batch, drafting: bool) -> StepResult:
        tokens = [token for span in batch.spans for token in span.tokens]
        rows = len(tokens)
        bound = self._by_rows.get((drafting, rows)) or self._choose(drafting, rows)
        cache = self.cache if bound.cached_layers else None
        try:
            if self._in_pass:
                self._recover()
            self._in_pass, self._left_out = True, ()
            stream = None if drafting else self._begin_lap(bound.schedule)
            if bound.uses_mailbox and self._hand_off is not None:
                self._hand_off.begin(rows)
            if cache is not None:
                cache.begin(batch, bound.cached_layers, bound.misses)
            self._executor.begin(batch, self._weights.embeddings(tokens))
            for op, action in bound.actions:
                if op not in self._left_out:
                    action()
            if stream is not None:
                self.through_ring += bound.streamed_bytes - stream.spared_bytes
            if cache is not None:
                cache.end(may_swap=not drafting)
            result = self._executor.finish()
            self._in_pass = False
        except BaseException:
            # The rings stand in mid-pass; the next step starts them afresh.
            self.drain()
            raise
        return result

    def drain(self) -> None:
        """Stops streaming and forgets what was fetched ahead."""
        self._flowing = None
        # A stream is kept until it has stopped, since stopping can be interrupted too.
        if self._stream is not None:
            self._stream.stop()
            self._stream = None

    def _recover(self) -> None:
        """From a pass that failed. It comes before a new stream, whose reads it would cancel."""
        self.drain()
        self._executor.fence().wait()
        if self.cache is not None:
            self.cache.recover()

    def _begin_lap(self, order: Schedule) -> Stream:
        now = self._flowing
        if self._stream is None or now is None or (now.link, now.disk) != (order.link, order.disk):
            self.drain()
            program = self._plan.placement.program
            # Kept before it starts, so that Ctrl-C cannot leave a thread that nobody stops.
            self._stream = Stream(
                program, order, self._weights, self._reader, self._link, self._executor
            )
            self._stream.start()
        self._flowing = order
        self._stream.begin_pass()
        return self._stream

    def _choose(self, drafting: bool, rows: int) -> BoundSchedule:
        offloaded = self._plan.offloaded_at(rows) if self._hand_off and not drafting else ()
        key = drafting, offloaded, self.cache.misses_at(rows) if self.cache else Misses.DEVICE
        if key not in self._bound:
            self._bound[key] = self._bind(*key)
        self._by_rows[drafting, rows] = self._bound[key]
        return self._bound[key]

    def _bind(self, drafting: bool, offloaded: tuple[Group, ...], misses: Misses) -> BoundSchedule:
        placement, cuts = self._plan.placement, self.hook.cuts if self.hook else ()
        order = draft_schedule(placement) if drafting else schedule(placement, offloaded, cuts)
        slots = order.disk if self._link is None else order.link
        addresses = dict(self._weights.on_device)
        for slot in slots:
            addresses |= self._weights.in_slot(slot)
        actions = tuple(
            (t.at if isinstance(t, Run | HandOver) else None, self._action(t, addresses, misses))
            for t in order.tasks
        )
        layers = [task.layer for task in order.tasks if isinstance(task, Supply)]
        return BoundSchedule(
            order,
            actions,
            placement.matrix_bytes([slot.op for slot in slots]),
            bool(offloaded or (layers and misses != Misses.DEVICE)),
            misses,
            range(layers[0], layers[-1] + 1) if layers else range(0),
        )

    def _action(
        self, task: Task, addresses: Mapping[str, int], misses: Misses
    ) -> Callable[[], None]:
        hand_off, cache = self._hand_off, self.cache
        match task:
            case Run(ops=ops, on_cpu=True) if hand_off:
                return hand_off.cpu.bind(ops, self._weights.on_host | hand_off.addresses).run
            case Run(ops=(Send() | Receive(),) as ops) if hand_off:
                return self._executor.bind(ops, hand_off.addresses).run
            case Run(ops=ops):
                posted = cache.addresses(ops, misses) if cache else {}
                return self._executor.bind(
                    ops, {**addresses, **posted} if posted else addresses
                ).run
            case HandOver(to_cpu=to_cpu) if hand_off:
                return hand_off.wait_for_gpu if to_cpu else hand_off.wait_for_cpu
            case Wait():
                return lambda: self._running().wait_for_slot()
            case Release():
                return lambda: self._running().release_slot()
            case Supply(layer=layer) if cache:
                return partial(cache.supply, layer)
            case Call(before=op) if self.hook:
                return partial(self._call, self.hook, op)
        raise ValueError(f"nothing was loaded that could do {task}")

    def _call(self, hook: Hook, op: int) -> None:
        if unwanted := hook.before(op, self._executor):
            self._left_out = unwanted
            self._running().leave_out(unwanted)

    def _running(self) -> Stream:
        assert self._stream is not None
        return self._stream
