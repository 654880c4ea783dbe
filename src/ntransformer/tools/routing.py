"""Routing for benchmarks, where random weights or prompts would choose experts unrealistically."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ntransformer.planning.demand import SKEW
from ntransformer.program.batch import Batch, Routing, StepResult
from ntransformer.runtime.runner import Runner

FORESEEN = 0.89
"""The share of a layer's experts that its router names when run a layer early, in Granite 3.1."""

STOCK_ROWS = 4096
"""Choices are drawn ahead and then reused in a cycle, so that drawing them is not timed."""


def draw_routing(layers: int, count: int, used: int, rows: int, *, local: bool) -> Routing:
    """With `local` each layer has favourites, but no quarter serves more than half of the uses."""
    random = np.random.default_rng(0)
    favour = np.linspace(0, -SKEW * local, count, dtype=np.float32)
    chosen, others = np.empty((2, layers, rows, used), np.int32)
    for layer in range(layers):
        waits = random.standard_exponential((rows, count), np.float32)
        waits /= np.exp(random.permutation(favour))
        order: NDArray[np.intp] = np.argsort(waits, kind="stable")
        chosen[layer], others[layer] = order[:, :used], order[:, : 2 * used][:, -used:]
    return Routing(chosen, np.where(random.random(chosen.shape) < FORESEEN, chosen, others))


class RoutedRunner:
    """A runner whose every batch has its experts imposed."""

    def __init__(self, runner: Runner, *, local: bool) -> None:
        ops, self._runner, self._next = runner.plan.placement.program.experts, runner, 0
        rows = max(STOCK_ROWS, runner.capacity.rows)
        self._stock = draw_routing(len(ops), ops[0].count, ops[0].used, rows, local=local)
        if runner.draft is not None and runner.draft.shares_state:
            # A head's experts are one more layer of the model's.
            self.draft = RoutedRunner(runner.draft, local=local)

    def step(self, batch: Batch) -> StepResult:
        stock = self._stock
        first = self._next if self._next + batch.rows <= stock.chosen.shape[1] else 0
        self._next = first + batch.rows
        rows = slice(first, self._next)
        routing = Routing(np.ascontiguousarray(stock.chosen[:, rows]), stock.foreseen[:, rows])
        return self._runner.step(replace(batch, routing=routing))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)
