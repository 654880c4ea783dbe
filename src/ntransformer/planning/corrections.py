"""Corrects a plan's rates from the passes that run by it.

A machine that is busy during a probe looks slow, and one that is busy during a pass does too. So a
rate is only ever raised: to what its pipe has been seen to carry.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ntransformer.planning.demand import demand, skew_from, skew_of
from ntransformer.planning.plan import Plan
from ntransformer.planning.rates import MANY_ROWS, Rates

WINDOW = 8
"""Passes that are judged together."""

NOTICEABLE = 1.15
"""A smaller change is not worth new graphs and a restart of the stream."""

ROUTING_WINDOW, NOTICEABLE_HITS = 128, 0.04
"""Passes over which hits are counted, and the change in their share that matters. The first such
window is not judged, since the cache is still warming."""


class Pass(NamedTuple):
    rows: int
    began: float
    ended: float
    link_bytes: int
    disk_bytes: int
    """Both are of what passed through the rings."""
    cpu_bytes: float
    cpu_seconds: float
    hits: int
    uses: int
    """Of experts that the model chose itself."""


class Corrections:
    def __init__(self) -> None:
        self._passes: list[Pass] = []
        self._routed = self._hits = self._uses = 0

    def after(self, plan: Plan, done: Pass) -> Rates | None:
        """The rates to plan with from now on, if they have changed."""
        self._passes.append(done)
        found = dict(self._skew(plan, done))
        if len(self._passes) == WINDOW:
            found |= _raised(plan, self._passes)
            self._passes = []
        return replace(plan.rates, **found) if found else None

    def _skew(self, plan: Plan, done: Pass) -> Iterator[tuple[str, float]]:
        if not done.uses or done.rows > MANY_ROWS:
            return
        self._routed += 1
        self._hits, self._uses = self._hits + done.hits, self._uses + done.uses
        if self._routed % ROUTING_WINDOW:
            return
        hits, self._hits, self._uses = self._hits / self._uses, 0, 0
        pool = max(plan.placement.experts, key=lambda pool: pool.count)
        op, on_gpu = pool.ops[0], plan.placement.on_gpu
        held, expected = (
            pool.vram if on_gpu else pool.ram,
            demand(pool, 1, skew_of(pool, plan.rates)),
        )
        surprise = abs(hits - (expected.vram if on_gpu else expected.ram) / op.used)
        if self._routed > ROUTING_WINDOW and held and surprise > NOTICEABLE_HITS:
            yield "skew", skew_from(op.count, op.used, pool.share(held), hits)


def _raised(plan: Plan, passes: list[Pass]) -> dict[str, float]:
    placement, rates, seconds = plan.placement, plan.rates, passes[-1].ended - passes[0].began
    # What the rings held when the window opened came before it.
    rings = placement.link_ring + placement.disk_ring
    seen = {
        "link": (sum(each.link_bytes for each in passes) - placement.link_ring) / seconds,
        "disk": (sum(each.disk_bytes for each in passes) - rings) / seconds,
    }
    found = {
        name: rate
        for name, rate in seen.items()
        if name not in plan.assumed and rate > NOTICEABLE * getattr(rates, name)
    }
    # More rows only take longer, so every pass gives a lower bound. One alone might be a fluke.
    speeds = sorted(each.cpu_bytes / each.cpu_seconds for each in passes if each.cpu_seconds)
    if len(speeds) > 1 and (cpu := speeds[-2]) > NOTICEABLE * rates.cpu:
        many = rates.cpu_many * cpu / rates.cpu
        found |= {"cpu": cpu, "cpu_many": many, "ram": max(cpu, rates.ram)}
    return found
