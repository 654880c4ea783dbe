"""Chooses the level to run at, step by step, from what sequences have and the cost model."""

from collections.abc import Callable

from ntransformer.planning.cost import FAR_LINK
from ntransformer.planning.growth import room
from ntransformer.planning.plan import Plan
from ntransformer.program.batch import PAGE_SIZE

CHANGE_SECONDS = 0.1
"""Beside the copies: starting the rings again, and recording graphs."""

IDLE_PASSES = 128
"""Weights give way to idle pages only if so many slower passes cost less than computing those."""

SAVING_RATE = 5e8
"""Bytes a second of writing pages to a file and reading them back."""


class LevelChooser:
    """It goes up at once, and comes down when staying has cost as much as moving would."""

    def __init__(self) -> None:
        self._lost = 0.0
        self.is_idle_saved = False
        """Pages that are shed go to the disk."""

    def choose(self, plan: Plan, read: int, in_use: int, shed: Callable[[int], int]) -> int:
        """For a pass that reads so many of the frames that are `in_use`.

        `shed` drops idle pages down to a number of frames, if it can, and says how many are left.
        """
        now, best = plan.placement.level, plan.level_for(read)
        self._lost = self._lost + _slower(plan, now, best) if best < now else 0.0
        level = max(now, best)
        for lower in (best, max(best, holding(plan, in_use))) if best < now else ():
            dropped = max(0, in_use - _room(plan, lower))
            if lower < now and self._lost >= _moving(plan, now, lower) + self._shedding(
                plan, dropped
            ):
                self._lost = 0.0
                return max(lower, holding(plan, shed(_room(plan, lower))))
        while in_use > _room(plan, level) and level < plan.placement.top.level:
            kept = _room(plan, level + 1) - _room(plan, level)
            if IDLE_PASSES * _slower(plan, level + 1, level) > self._shedding(plan, kept):
                return max(level, holding(plan, shed(_room(plan, level))))
            level += 1
        return level

    def _shedding(self, plan: Plan, frames: int) -> float:
        capacity, size = plan.placement.capacity, plan.placement.work.frames.nbytes
        rows = capacity.own_rows or capacity.rows
        computing = frames * PAGE_SIZE * plan.seconds(rows) / rows
        return min(computing, frames * size / SAVING_RATE) if self.is_idle_saved else computing


def holding(plan: Plan, frames: int) -> int:
    """The lowest level that has room for so many, or else the top."""
    top = plan.placement.top.level
    return next((level for level in range(top) if frames <= _room(plan, level)), top)


def _room(plan: Plan, level: int) -> int:
    return room(plan.placement.at(level))


def _slower(plan: Plan, high: int, low: int) -> float:
    return max(0.0, plan.at_level(high).decode.seconds - plan.at_level(low).decode.seconds)


def _moving(plan: Plan, high: int, low: int) -> float:
    """Down and, most likely, up again."""
    placement, rates = plan.placement, plan.rates
    nbytes = (placement.at(high).frames - placement.at(low).frames) * placement.work.frames.nbytes
    rate = rates.disk if placement.at(high).uses_disk else min(rates.link, FAR_LINK)
    return 2 * (CHANGE_SECONDS + nbytes / rate)
