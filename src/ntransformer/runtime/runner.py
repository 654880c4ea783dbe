"""Runs a plan, a step at a time."""

import copy
import threading
import weakref
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Device, Executor, Subgraph
from ntransformer.errors import closed_model
from ntransformer.planning.drafts import ModelDraft, SelfDraft
from ntransformer.planning.plan import Plan, make_plan
from ntransformer.planning.schedule import Schedule, schedule
from ntransformer.program.batch import Batch, ExpertUses, Replay, StepResult
from ntransformer.program.ops import Experts, Group
from ntransformer.progress import Progress, silent
from ntransformer.runtime.assist import Assistant
from ntransformer.runtime.experts.cache import ExpertCache
from ntransformer.runtime.loader import Requantizer
from ntransformer.runtime.stream import Stream
from ntransformer.runtime.weights import Weights
from ntransformer.storage.reader import THREAD_PREFIX, Reader


class Hook(Protocol):
    """Looks at the activations in mid-pass, and may change them or cut the pass short."""

    @property
    def cuts(self) -> Collection[int]:
        """The ops that it is called before."""

    def before(self, op: int, executor: Executor) -> Collection[int]:
        """Once a pass it may return ops to leave out: whole runs from one cut to another."""


@dataclass(frozen=True, slots=True)
class _Route:
    """A schedule, bound to addresses."""

    schedule: Schedule
    subgraphs: tuple[Subgraph, ...]
    supplied: tuple[int | None, ...]
    """After each subgraph, the layer whose missing experts must be run."""
    streamed_bytes: int
    assisted: bool


class Runner:
    """Takes over the devices and the readers, and closes them. One thread at a time may step."""

    def __init__(
        self,
        plan: Plan,
        device: Device,
        reader: Reader,
        cpu: Device | None = None,
        progress: Progress = silent,
        *,
        draft_reader: Reader | None = None,
        requantizer: Requantizer | None = None,
        hook: Hook | None = None,
        owns_device: bool = True,
    ) -> None:
        self.plan = plan
        self.losses = plan.losses
        self.hook = hook
        self.draft: Runner | None = None
        self.shares_state = False
        self.device = device
        self._through_ring = 0
        self._cache: ExpertCache | None = None
        self._program, self._reader = plan.placement.program, reader
        self._routes: dict[tuple[tuple[Group, ...], int], _Route] = {}
        self._routes_by_rows: dict[int, _Route] = {}
        self._flowing: _Route | None = None
        self._streams: list[Stream] = []
        self._assistant: Assistant | None = None

        with ExitStack() as cleanup:
            for resource in (device if owns_device else None, cpu, reader, draft_reader):
                if resource is not None:
                    cleanup.callback(resource.close)
            # First, while the RAM that it passes through on its way to a GPU is still free.
            if isinstance(plan.draft, ModelDraft) and draft_reader is not None:
                resident = make_plan(plan.draft.placement, plan.rates, "off")
                self.draft = Runner(
                    resident, device, draft_reader, None, progress, owns_device=False
                )
                cleanup.callback(self.draft.close)
            own = plan.draft if isinstance(plan.draft, SelfDraft) else None
            runnable = replace(self._program, draft=own.program) if own else self._program
            self.executor = device.executor(runnable, plan.placement.capacity, progress)
            self.capacity = self.executor.capacity
            cleanup.callback(self.executor.close)
            low_bit_copies = own.low_bit_copies if own else ()
            self.weights = Weights(
                plan.placement, device, reader, cleanup, progress, low_bit_copies, requantizer
            )
            if cpu is not None and (groups := set().union(*plan.offloaded.values())):
                self._assistant = Assistant(cpu, self._program, groups, max(plan.offloaded))
                cleanup.callback(self._assistant.close)
            if (store := self.weights.experts) and not store.resident:
                self._cache = ExpertCache(
                    plan, store, self.weights, device, self.executor, reader, cpu
                )
                cleanup.callback(self._cache.close)
            cleanup.callback(_stop_all, self._streams)
            # A runner that is dropped unclosed must still stop its threads before its memory goes.
            self._close = weakref.finalize(self, _release, cleanup.pop_all())
        if runnable.draft:
            self.draft = copy.copy(self)
            self.draft.shares_state = True
            self.draft._drafting = self.executor.bind(runnable.draft.ops, self.weights.on_device)

    @property
    def streamed_bytes(self) -> int:
        """Weights that have come into the device's memory since the load."""
        return self._through_ring + (self._cache.streamed_bytes if self._cache else 0)

    @property
    def expert_uses(self) -> ExpertUses:
        """A running count. With every expert resident there is no cache, and it stays at 0."""
        return self._cache.uses if self._cache else ExpertUses()

    def step(self, batch: Batch) -> StepResult:
        if not self._close.alive:
            raise closed_model()
        tokens = [token for span in batch.spans for token in span.tokens]
        if self.shares_state:
            self.executor.begin(batch, self.weights.embeddings(tokens))
            self._drafting.run()
            return self.executor.finish()
        route = self._routes_by_rows.get(len(tokens)) or self._route(len(tokens))
        try:
            stream = self._stream(route)
            if self._cache is not None:
                self._cache.begin(batch)
            self.executor.begin(batch, self.weights.embeddings(tokens))
            if route.assisted and self._assistant is not None:
                self._assistant.begin(len(tokens))
            self._run(route, stream)
            self._through_ring += route.streamed_bytes - stream.spared_bytes
            if self._cache is not None:
                self._cache.end()
            return self.executor.finish()
        except BaseException:
            # The rings stand in mid-pass; the next step starts them afresh.
            self.drain()
            raise

    def logits(self, rows: range) -> NDArray[np.float32]:
        """Of these outputs of the last step."""
        return self.executor.read(self._program.logits, rows)

    def move_kv(self, moves: Sequence[tuple[int, int]]) -> None:
        self.executor.move_kv(moves)

    def read_page(self, page: int) -> bytes:
        return self.executor.read_page(page)

    def write_page(self, page: int, data: bytes) -> None:
        self.executor.write_page(page, data)

    def replay(self, paths: Sequence[Replay]) -> None:
        self.executor.replay(paths)

    def copy_state(self, target: int, source: int | None) -> None:
        self.executor.copy_state(target, source)

    def read_state(self, slot: int) -> bytes:
        return self.executor.read_state(slot)

    def write_state(self, slot: int, data: bytes) -> None:
        self.executor.write_state(slot, data)

    def drain(self) -> None:
        """Stops streaming and forgets what was fetched ahead."""
        self._flowing = None
        _stop_all(self._streams)

    def close(self) -> None:
        self._close()

    def _run(self, route: _Route, stream: Stream) -> None:
        hook = self.hook
        left_out: Collection[int] = ()
        stream.begin_pass()
        parts = zip(route.schedule.segments, route.subgraphs, route.supplied, strict=True)
        for segment, subgraph, layer in parts:
            op = segment.ops.start
            if hook and op in hook.cuts and (unwanted := hook.before(op, self.executor)):
                left_out = unwanted
                stream.leave_out(unwanted)
            if segment.streamed:
                with stream.next_slot():
                    if op not in left_out:
                        subgraph.run()
            elif op not in left_out:
                subgraph.run()
            if layer is not None and self._cache is not None:
                self._cache.supply(layer)

    def _stream(self, route: _Route) -> Stream:
        if self._flowing is not route:
            self.drain()
            stream = Stream(
                self._program,
                route.schedule,
                self.weights,
                self._reader,
                self.device.link,
                self.executor,
            )
            # Listed before it starts, so that Ctrl-C cannot leave a thread that nobody stops.
            self._streams.append(stream)
            stream.start()
            self._flowing = route
        return self._streams[-1]

    def _route(self, rows: int) -> _Route:
        assisted = self.plan.offloaded_at(rows) if self._assistant else ()
        hand_off = self._cache.mailbox_for(rows) if self._cache else None
        key = assisted, hand_off.address if hand_off else 0
        if key not in self._routes:
            self._routes[key] = self._bind(*key)
        self._routes_by_rows[rows] = self._routes[key]
        return self._routes[key]

    def _bind(self, assisted: tuple[Group, ...], mailbox: int) -> _Route:
        weights, ops = self.weights, self._program.ops
        cached = {
            i + 1: op.layer for i, op in enumerate(ops) if self._cache and isinstance(op, Experts)
        }
        cuts = {*(self.hook.cuts if self.hook else ()), *cached}
        order = schedule(self.plan.placement, assisted, cuts)
        slots = order.disk if self.device.link is None else order.link
        addresses = weights.on_device | (self._cache.hand_off.addresses if mailbox else {})
        for slot in slots:
            addresses |= weights.in_slot(slot)
        subgraphs = []
        for segment in order.segments:
            run = ops[segment.ops.start : segment.ops.stop]
            if segment.assisted and self._assistant is not None:
                subgraphs.append(self._assistant.bind(run, weights.on_host, self.executor))
            else:
                subgraphs.append(self.executor.bind(run, addresses))
        streamed = self.plan.placement.matrix_bytes([slot.op for slot in slots])
        supplied = tuple(cached.get(segment.ops.stop) for segment in order.segments)
        return _Route(order, tuple(subgraphs), supplied, streamed, bool(assisted))


def _stop_all(streams: list[Stream]) -> None:
    """A stream stays listed until it has stopped, since stopping can be interrupted too."""
    while streams:
        streams[-1].stop()
        streams.pop()


def _release(cleanup: ExitStack) -> None:
    # The garbage collector may run on one of the very threads that closing waits for.
    if threading.current_thread().name.startswith(THREAD_PREFIX):
        threading.Thread(target=cleanup.close).start()
    else:
        cleanup.close()
