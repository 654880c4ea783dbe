"""Finds room for the KV of each step: it sheds idle pages, moves weights, and moves pages."""

import logging
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from ntransformer.devices.pages import Listed
from ntransformer.errors import BudgetError
from ntransformer.planning.growth import room
from ntransformer.planning.levels import LevelChooser, holding
from ntransformer.program.batch import PAGE_SIZE, Batch, Span
from ntransformer.runtime.pager import Keys, Pager
from ntransformer.runtime.tiers import Tiers

log = logging.getLogger(__name__)


class StateRoom:
    def __init__(self, pager: Pager, tiers: Tiers) -> None:
        self.pager, self._tiers, self.chooser = pager, tiers, LevelChooser()
        self._layout, self._table = pager.table.layout, pager.table
        self._parts = np.arange(self._layout.parts) * self._table.frames.shape[1]
        self._shed_one: Callable[[], Callable[[bool], bool] | None] = lambda: None
        self._level = self._pager_level = 0
        """The one that is wanted, and the one whose frames the pager has."""
        self._last: tuple[Listed, list[int]] | None = None
        self._keys: Keys = self._parts[:0]
        self._added = 0
        """The frames that the pass under way has added, and a little for a fuller one."""

    def before_step(self, batch: Batch) -> None:
        listed, spans = self._table.listed(batch.spans), batch.spans
        firsts = list(map(self._first_page, spans)) if self._layout.windowed else []
        last, self._last = self._last, None
        is_ready = last is not None and last[0] is listed and last[1] == firsts
        if not is_ready:
            self._keys = self._keys_of(listed, firsts)
        if not is_ready or self._level:
            keys, before = self._keys, self._level
            self._settle()
            lacking = 0 if is_ready else self.pager.lacking(keys)
            level = self.chooser.choose(
                self._tiers.plan,
                len(keys),
                self.pager.in_use + lacking,
                lambda frames: self._shed(frames - lacking) + lacking,
            )
            if not self.pager.is_reachable:
                level = max(level, self._tiers.plan.placement.level_with(len(keys)))
            if not is_ready or level != before:
                self._place(keys, level)
                self._added = lacking + lacking // 4
        self._last = listed, firsts

    def while_busy(self) -> None:
        """Pinning takes a third as long as a quick GPU takes to fill the frames, so the RAM that
        the next such pass would push pages or weights into is pinned during this one."""
        if added := self._added:
            self._added, plan = 0, self._tiers.plan
            read, held = len(self._keys) + added, self.pager.in_use + added
            level = max(self._level, plan.level_for(read), holding(plan, held))
            if level > self._level:
                self._tiers.pin_for(level)
            self.pager.pin_ahead(added - plan.placement.at(level).frames + plan.placement.frames)

    def before_moves(self, moves: Sequence[tuple[int, int]]) -> None:
        """A target gets the frames that its source has."""
        pages = np.unique(np.array(moves) // PAGE_SIZE, axis=0)
        sources, targets = (np.add.outer(self._parts, each).ravel() for each in pages.T)
        found = self._table.frames.take(sources) != 0
        keys = np.union1d(sources[found], targets[found])
        if self.pager.lacking(keys) or not self.pager.is_reachable:
            self._fit(keys)

    def before_writing(self, page: int, *, window: bool) -> None:
        self._fit(page + self._parts[: None if window else self._layout.full])

    def discard(self, page: int, *, only_window: bool = False) -> None:
        self._last = None
        self.pager.discard(page + self._parts[self._layout.full * only_window :])

    def hand_over_window(self, source: int, target: int) -> None:
        self._last, parts = None, self._parts[self._layout.full :]
        self.pager.hand_over(source + parts, target + parts)

    def forget(self, shed: Callable[[bool], bool]) -> None:
        # The cache refers to the runner, which should go as soon as nothing else does.
        self._last, self._shed_one = None, weakref.WeakMethod(shed)
        self.pager.discard(np.flatnonzero(self._table.frames))

    def _fit(self, keys: Keys) -> None:
        """Outside a step, which alone tells what is quickest."""
        self._last = None
        self._settle()
        frames = self.pager.in_use + self.pager.lacking(keys)
        self._place(keys, max(self._level, holding(self._tiers.plan, frames)))

    def _place(self, keys: Keys, level: int) -> None:
        most = room(self._tiers.plan.placement.at(level)) - self.pager.lacking(keys)
        self._shed(most, anything=True)
        self._level = level
        self._settle()
        if stages := self.pager.stages_for(keys):
            self._shed(most - stages)
        if not self.pager.bring(keys, stages):
            if (higher := self._tiers.plan.placement.level_with(len(keys))) <= level:
                raise BudgetError(
                    "This much context needs KV in RAM, which the system refused to pin. "
                    "Pass a lower -c, or --kv-type q8_0."
                )
            self._place(keys, higher)

    def _settle(self) -> None:
        """Completes a change of level, even one that an error has cut short. Weights leave their
        memory before pages get it, and pages leave it before weights come back."""
        level, tiers = self._level, self._tiers
        if level < self._pager_level:
            self.pager.resize(tiers.regions(level))
            self._pager_level = level
        if level != tiers.plan.placement.level or tiers.is_moving:
            tiers.move_to(level)
            log.debug("KV now has %d frames on the device.", tiers.plan.placement.frames)
        if level > self._pager_level:
            self.pager.resize(tiers.regions(level))
            self._pager_level = level

    def _shed(self, frames: int, *, anything: bool = False) -> int:
        while self.pager.in_use > frames and (shed := self._shed_one()) and shed(anything):
            pass
        return self.pager.in_use

    def _first_page(self, span: Span) -> int:
        return max(0, min(span.start, span.chain_length) + 1 - self._layout.window) // PAGE_SIZE

    def _keys_of(self, listed: Listed, firsts: list[int]) -> Keys:
        full, pages, starts = self._layout.full, listed.pages, listed.starts
        keys = [pages] * full
        if firsts:
            spans = zip(firsts, starts, starts[1:], strict=False)
            recent = np.concatenate([pages[start + first : stop] for first, start, stop in spans])
            keys += (recent + part for part in self._parts[full:])
        every = np.concatenate(keys) if keys else pages
        return np.unique(every) if len(starts) > 2 else every
