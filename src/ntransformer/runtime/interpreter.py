"""Carries out schedules: binds the tasks to addresses once, and calls them at each step."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Protocol

from ntransformer.devices.base import Executor, Link, Subgraph
from ntransformer.planning.corrections import Pass
from ntransformer.planning.misses import Dealing
from ntransformer.planning.placement import Tier
from ntransformer.planning.plan import Plan
from ntransformer.planning.rates import MANY_ROWS
from ntransformer.planning.schedule import (
    Call,
    MarkDeal,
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
from ntransformer.program.ops import Experts, Group
from ntransformer.runtime.experts.cache import ExpertCache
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
    actions: tuple[tuple[int | None, int, Callable[[], None]], ...]
    """Of each task, after the op by which it can be left out and the jobs that it posts."""
    subgraphs: tuple[Subgraph, ...]
    streamed_bytes: int
    offloaded_bytes: int
    is_served: bool
    dealing: Dealing | None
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
        hook: Hook | None,
    ) -> None:
        self.plan, self._executor, self._link, self._reader = plan, executor, link, reader
        self._weights, self.hook = weights, hook
        self.hand_off: HandOff | None = None
        self.cache: ExpertCache | None = None
        self._bound: dict[tuple[bool, tuple[Group, ...], Dealing | None], BoundSchedule] = {}
        self._by_rows: dict[tuple[bool, int], BoundSchedule] = {}
        self._stream: Stream | None = None
        self._flowing: Schedule | None = None
        self._left_out: Collection[int] = ()
        self._in_pass = False
        self.last_pass: Pass | None = None
        self.through_ring = 0
        """A running count of bytes."""

    def step(self, batch: Batch, drafting: bool, meanwhile: Callable[[], None]) -> StepResult:
        """`meanwhile` is called once the pass has been submitted."""
        began, rows = perf_counter(), batch.rows
        bound = self._by_rows.get((drafting, rows)) or self._choose(drafting, batch)
        cache = self.cache if bound.cached_layers else None
        hand_off = self.hand_off if bound.is_served else None
        try:
            if self._in_pass:
                self._recover()
            self._in_pass, self._left_out = True, ()
            stream = None if drafting else self._begin_lap(bound.schedule)
            if cache is not None:
                cache.begin(batch, bound.cached_layers, bound.dealing, may_swap=not drafting)
            if hand_off is not None:
                hand_off.begin(rows, cache.supply_on_cpu if cache else None)
            self._executor.begin(batch, self._weights.embeddings(batch.spans, drafting))
            posted = 0
            for op, jobs, action in bound.actions:
                if op not in self._left_out:
                    action()
                    posted += jobs
            if hand_off is not None:
                hand_off.expect(posted)
            if stream is not None:
                self.through_ring += bound.streamed_bytes - stream.spared_bytes
            if cache is not None:
                cache.end()
            meanwhile()
            if hand_off is not None:
                hand_off.finish()
            if cache is not None:
                cache.count()
            result = self._executor.finish()
            fetched = hand_off.count_fetched() if hand_off else 0
            self._in_pass = False
        except BaseException:
            # The rings stand in mid-pass; the next step starts them afresh.
            self.drain()
            raise
        if not drafting:
            # A pass that stays in VRAM tells nothing about any rate that is corrected.
            tells = self._link is None or bound.streamed_bytes or bound.is_served or cache
            self.last_pass = self._measured(batch, bound, began, fetched) if tells else None
        return result

    def drain(self) -> None:
        """Stops streaming and forgets what was fetched ahead."""
        self._flowing = None
        # First, since the stream's threads may be waiting for a GPU that waits for the CPU.
        if self.hand_off is not None:
            self.hand_off.halt()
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
            program = self.plan.placement.program
            # Kept before it starts, so that Ctrl-C cannot leave a thread that nobody stops.
            self._stream = Stream(
                program, order, self._weights, self._reader, self._link, self._executor
            )
            self._stream.start()
        self._flowing = order
        self._stream.begin_pass()
        return self._stream

    def replan(self, plan: Plan) -> None:
        """Between two passes. Any weights that the plan has moved are in their places."""
        moved = plan.placement is not self.plan.placement
        self._by_rows.clear()
        for key, bound in list(self._bound.items()):
            # A deal's terms follow every rate, so the old ones would never be asked for again.
            if moved or (bound.dealing and bound.dealing.waves):
                for subgraph in self._bound.pop(key).subgraphs:
                    subgraph.close()
        self.plan = plan

    @contextmanager
    def moving_weights(self) -> Iterator[None]:
        """If that is cut short, the next step first mends the cache, as after a failed pass."""
        if self._in_pass:
            self._recover()
        self.drain()
        self._in_pass = True
        yield
        self._in_pass = False

    def _measured(self, batch: Batch, bound: BoundSchedule, began: float, fetched: int) -> Pass:
        placement, ended, cache = self.plan.placement, perf_counter(), self.cache
        cpu_bytes, cpu_seconds = float(bound.offloaded_bytes), 0.0
        if self.hand_off and bound.is_served:
            cpu_bytes += cache.missed_bytes - fetched if cache and bound.dealing else 0
            cpu_seconds = self.hand_off.busy_seconds
        elif not (placement.on_gpu or placement.experts):
            cpu_bytes, cpu_seconds = placement.work.matrix_bytes, ended - began
        # With no outputs the head is skipped, and a cache does not count a wider pass's misses.
        cpu_bytes *= bool(batch.outputs) and batch.rows <= MANY_ROWS
        hits, uses = (
            cache.last_hits if cache and bound.cached_layers and not batch.routing else (0, 0)
        )
        link, disk = bound.streamed_bytes * placement.on_gpu, placement.tier_bytes[Tier.DISK]
        return Pass(batch.rows, began, ended, link, disk, cpu_bytes, cpu_seconds, hits, uses)

    def _choose(self, drafting: bool, batch: Batch) -> BoundSchedule:
        rows, depth = batch.rows, sum(span.start * len(span.tokens) for span in batch.spans)
        offloaded = self.plan.offloaded_at(rows) if self.hand_off and not drafting else ()
        dealing = None
        if self.cache and self.hand_off:
            dealing = self.plan.dealing(
                rows, depth // max(1, rows), fetches=self.cache.is_fetchable
            )
        key = drafting, offloaded, dealing
        if key not in self._bound:
            self._bound[key] = self._bind(*key)
        if not self.plan.placement.capacity.borrows(rows):
            self._by_rows[drafting, rows] = self._bound[key]
        return self._bound[key]

    def _bind(
        self, drafting: bool, offloaded: tuple[Group, ...], dealing: Dealing | None
    ) -> BoundSchedule:
        placement, cuts = self.plan.placement, self.hook.cuts if self.hook else ()
        if drafting:
            order = draft_schedule(placement, dealing)
        else:
            order = schedule(placement, offloaded, cuts, dealing)
        slots = order.disk if self._link is None else order.link
        addresses = dict(self._weights.on_device)
        # By op, since a matrix that streams twice in a pass has two slots.
        streamed = {slot.op: self._weights.in_slot(slot) for slot in slots}
        is_cached = self.cache is not None and placement.caches_experts
        if self.cache and is_cached:
            addresses |= self.cache.addresses(dealing)
        is_dealt = dealing is not None
        runs = {
            id(task): self._subgraph(task, addresses | streamed.get(task.at, {}), is_dealt)
            for task in order.tasks
            if isinstance(task, Run)
        }
        actions = tuple(
            (t.at, t.jobs, runs[id(t)].run) if isinstance(t, Run) else (None, 0, self._action(t))
            for t in order.tasks
        )
        program = (drafting and placement.program.draft) or placement.program
        layers = [op.layer for op in program.ops if is_cached and isinstance(op, Experts)]
        return BoundSchedule(
            order,
            actions,
            tuple(runs.values()),
            placement.matrix_bytes([slot.op for slot in slots]),
            placement.matrix_bytes(op for group in offloaded for op in group.ops),
            any(jobs for _, jobs, _ in actions),
            dealing if layers else None,
            range(layers[0], layers[-1] + 1) if layers else range(0),
        )

    def _subgraph(self, task: Run, addresses: Mapping[str, int], dealt: bool) -> Subgraph:
        if self.hand_off and (dealt or task.jobs):
            addresses = {**addresses, **self.hand_off.addresses}
        return self._executor.bind(task.ops, addresses)

    def _action(self, task: Task) -> Callable[[], None]:
        match task:
            case Wait():
                return lambda: self._running().wait_for_slot()
            case Release():
                return lambda: self._running().release_slot()
            case MarkDeal() if self.cache:
                return self.cache.mark_deal
            case Supply(layer=layer) if self.cache:
                return partial(self.cache.supply, layer)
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
