"""Holds a model's weights in their tiers, with what runs them there, and moves them between."""

import logging
from contextlib import ExitStack

from ntransformer.devices.base import Device, Executor, HostDevice
from ntransformer.errors import BudgetError, StorageError
from ntransformer.planning.plan import Plan
from ntransformer.planning.promotion import without_draft
from ntransformer.runtime.experts.cache import ExpertCache
from ntransformer.runtime.hand_off import HandOff
from ntransformer.runtime.interpreter import Hook, Interpreter
from ntransformer.runtime.weights import Weights
from ntransformer.storage.reader import Reader

log = logging.getLogger(__name__)


class Tiers:
    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        device: Device,
        executor: Executor,
        reader: Reader,
        cpu: HostDevice | None,
        hook: Hook | None,
        cleanup: ExitStack,
    ) -> None:
        self._weights, self._device, self._executor = weights, device, executor
        self._reader, self._cpu = reader, cpu
        self._helpers = cleanup.enter_context(ExitStack())
        self.interpreter = Interpreter(plan, executor, device.link, reader, weights, hook)
        cleanup.callback(self.interpreter.drain)
        self._equip(plan)
        self.is_moving = False
        """A move has been cut short, and must be done again before the next pass."""

    @property
    def plan(self) -> Plan:
        return self.interpreter.plan

    def regions(self, level: int) -> list[range]:
        """The frames that the weights have left at that level."""
        placement = self.plan.placement.at(level)
        return [] if not level else self._weights.regions(placement)

    def pin_for(self, level: int) -> None:
        self._weights.pin_for(self.plan.placement.at(level))

    def move_to(self, level: int) -> None:
        old, new, interpreter = self.plan.placement, self.plan.at_level(level), self.interpreter
        self.is_moving = True
        with interpreter.moving_weights():
            self._weights.move(old, new.placement)
            self._equip(new)
            if interpreter.cache is not None:
                interpreter.cache.resize(new.placement.experts)
        interpreter.replan(new)
        self.is_moving = False

    def take_drafts_memory(self) -> None:
        """Once that has been freed."""
        old, new = self.plan.placement, without_draft(self.plan)
        moved = [op for op, tier in new.placement.tiers.items() if tier != old.tiers[op]]
        try:
            with self.interpreter.moving_weights():
                self._weights.promote(moved, self._device)
                if cache := self.interpreter.cache:
                    cache.grow(new.placement.experts, self._device)
        except (BudgetError, StorageError) as error:
            log.warning("The draft model did not pay, but its memory stays unused. %s", error)
        else:
            self.interpreter.replan(new)
            log.info("%s", new.why_no_draft)

    def _equip(self, plan: Plan) -> None:
        """A model that starts out resident needs neither of these until its weights step down."""
        interpreter, weights, placement = self.interpreter, self._weights, plan.placement
        parts = weights, self._device, self._executor
        if interpreter.hand_off is None and self._cpu is not None and _hands_off(plan):
            interpreter.hand_off = HandOff(placement.top, *parts, self._cpu)
            self._helpers.callback(interpreter.hand_off.close)
        if interpreter.cache is None and (store := weights.experts) and placement.caches_experts:
            interpreter.cache = ExpertCache(plan, store, *parts, self._reader, interpreter.hand_off)
            self._helpers.callback(interpreter.cache.halt)


def _hands_off(plan: Plan) -> bool:
    return bool(plan.mailbox_rows or (plan.placement.caches_experts and plan.top.mailbox_rows))
