"""Loads a plan, and runs it a step at a time."""

import copy
import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import cast

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Device, Executor, HostDevice
from ntransformer.errors import closed_model
from ntransformer.planning.corrections import Corrections
from ntransformer.planning.drafts import ModelDraft
from ntransformer.planning.plan import Plan, make_plan
from ntransformer.planning.rates import Rates
from ntransformer.program.batch import Batch, ExpertUses, Replay, StepResult
from ntransformer.progress import Progress, silent
from ntransformer.runtime.interpreter import Hook
from ntransformer.runtime.loader import Requantizer
from ntransformer.runtime.pager import Pager
from ntransformer.runtime.state_room import StateRoom
from ntransformer.runtime.tenant import Tenant
from ntransformer.runtime.tiers import Tiers
from ntransformer.runtime.weights import Weights
from ntransformer.storage.memory import THREAD_PREFIX
from ntransformer.storage.reader import Reader

__all__ = ["Hook", "Runner"]

log = logging.getLogger(__name__)

NO_USES = ExpertUses()


class Runner:
    """Takes over the devices and the readers, and closes them. One thread at a time may step.

    Its `draft` is a runner too, and closes with it. One that `shares_state` is this same runner,
    stepping `Program.draft`: it has the same pages, slots, logits and counts.
    """

    def __init__(
        self,
        plan: Plan,
        device: Device,
        reader: Reader,
        cpu: HostDevice | None = None,
        progress: Progress = silent,
        *,
        draft_reader: Reader | None = None,
        requantizer: Requantizer | None = None,
        hook: Hook | None = None,
    ) -> None:
        self.losses, self.device, self.hook = plan.losses, device, hook
        self.on_correction: Callable[[Rates], None] | None = None
        """If this is set, passes correct the plan's rates, and it is told of the new ones."""
        self._corrections = Corrections()
        self.draft: Runner | None = None
        self.shares_state = False
        placement = plan.placement

        with ExitStack() as cleanup:
            for resource in (device, cpu, reader, draft_reader):
                if resource is not None:
                    cleanup.callback(resource.close)
            # First, while the RAM that it passes through on its way to a GPU is still free.
            if isinstance(plan.draft, ModelDraft) and draft_reader is not None:
                resident = make_plan(plan.draft.placement, plan.rates, "off")
                self.draft = Runner(
                    resident, cast("Device", Tenant(device)), draft_reader, None, progress
                )
                cleanup.callback(self.draft.close)
            self._executor = executor = device.executor(
                placement.program, placement.capacity, progress
            )
            cleanup.callback(executor.close)
            self.capacity = executor.capacity
            pager = Pager(executor, device.link, placement.growth.far_frames)
            cleanup.callback(pager.close)
            self.weights = weights = Weights(
                placement, device, reader, cleanup, progress, requantizer
            )
            self._tiers = Tiers(plan, weights, device, executor, reader, cpu, hook, cleanup)
            self.interpreter = self._tiers.interpreter
            self.room = StateRoom(pager, self._tiers)
            # A runner that is dropped unclosed must still stop its threads before its memory goes.
            self._close = weakref.finalize(self, _release, cleanup.pop_all(), os.getpid())
        if placement.program.draft:
            self.draft = copy.copy(self)
            self.draft.shares_state = True

    @property
    def plan(self) -> Plan:
        """As it stands now."""
        return self.interpreter.plan

    @property
    def executor(self) -> Executor:
        if not self._close.alive:
            raise closed_model()
        return self._executor

    @property
    def streamed_bytes(self) -> int:
        """Weights that have come into the device's memory since the load."""
        cache = self.interpreter.cache
        return self.interpreter.through_ring + (cache.streamed_bytes if cache else 0)

    @property
    def expert_uses(self) -> ExpertUses:
        """A running count. With every expert resident there is no cache, and it stays at 0."""
        cache = self.interpreter.cache
        return cache.uses if cache else NO_USES

    def step(self, batch: Batch) -> StepResult:
        if not self._close.alive:
            raise closed_model()
        interpreter = self.interpreter
        self.room.before_step(batch)
        result = interpreter.step(batch, self.shares_state, self.room.while_busy)
        done = interpreter.last_pass
        if self.on_correction and done and (rates := self._corrections.after(self.plan, done)):
            log.debug("Passes have corrected the plan's rates: %s.", rates)
            interpreter.replan(self.plan.at(rates))
            self.on_correction(rates)
        return result

    def seconds(self, rows: int, depth: int = 0, sequences: int = 1) -> float:
        return self.plan.seconds(rows, depth, sequences)

    def dismiss_draft(self) -> None:
        """Closes a draft model, and moves streamed weights into the memory that it had."""
        assert self.draft is not None and not self.shares_state
        self.draft.close()
        self.draft = None
        self._tiers.take_drafts_memory()

    def logits(self, rows: range) -> NDArray[np.float32]:
        """Of these outputs of the last step."""
        return self.executor.read(self.plan.placement.program.logits, rows)

    def move_kv(self, moves: Sequence[tuple[int, int]]) -> None:
        executor = self.executor
        if moves:
            self.room.before_moves(moves)
            executor.move_kv(moves)

    def read_page(self, page: int) -> bytes:
        return self.executor.read_page(page)

    def write_page(self, page: int, data: bytes, *, window: bool = True) -> None:
        executor = self.executor
        self.room.before_writing(page, window=window)
        executor.write_page(page, data)

    def discard(self, page: int) -> None:
        self.room.discard(page)

    def discard_window(self, page: int) -> None:
        self.room.discard(page, only_window=True)

    def hand_over_window(self, source: int, target: int) -> None:
        self.room.hand_over_window(source, target)

    def forget_pages(self, shed: Callable[[bool], bool]) -> None:
        self.room.forget(shed)

    def replay(self, paths: Sequence[Replay]) -> None:
        self.executor.replay(paths)

    def copy_state(self, target: int, source: int | None) -> None:
        self.executor.copy_state(target, source)

    def read_state(self, slot: int) -> bytes:
        return self.executor.read_state(slot)

    def write_state(self, slot: int, data: bytes) -> None:
        self.executor.write_state(slot, data)

    def drain(self) -> None:
        self.interpreter.drain()

    def close(self) -> None:
        self._close()


def _release(cleanup: ExitStack, owner: int) -> None:
    # A forked child would wait for threads that it lacks, and stop a drive that its parent reads.
    if os.getpid() != owner:
        return
    # The garbage collector may run on one of the very threads that closing waits for.
    if threading.current_thread().name.startswith(THREAD_PREFIX):
        threading.Thread(target=cleanup.close).start()
    else:
        cleanup.close()
