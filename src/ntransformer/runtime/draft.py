"""Runs a draft: a program whose weights are all resident, so it never touches a ring."""

from collections.abc import Sequence
from contextlib import ExitStack

from ntransformer.devices.base import Device, Executor
from ntransformer.errors import closed_model
from ntransformer.planning.drafts import ModelDraft
from ntransformer.program.batch import Batch, Capacity, StepResult
from ntransformer.program.ops import Program
from ntransformer.progress import Progress
from ntransformer.runtime.weights import Weights
from ntransformer.storage.reader import Reader


class Draft:
    """Has the target's context and pages, so a sequence's page table serves both.

    If it `shares_kv` it reads the target's keys and values, and writes rough ones for its own rows,
    which the target must then write again.
    """

    def __init__(
        self,
        program: Program,
        executor: Executor,
        weights: Weights,
        capacity: Capacity,
        *,
        shares_kv: bool,
    ) -> None:
        self.capacity, self.shares_kv = capacity, shares_kv
        self._executor, self._weights = executor, weights
        self._subgraph = executor.bind(program.ops, weights.on_device)
        self._open = True

    @classmethod
    def load(
        cls,
        plan: ModelDraft,
        device: Device,
        reader: Reader,
        cleanup: ExitStack,
        progress: Progress,
    ) -> "Draft":
        program, capacity = plan.placement.program, plan.placement.capacity
        executor = device.executor(program, capacity, progress)
        cleanup.callback(executor.close)
        weights = Weights(plan.placement, device, reader, cleanup, progress)
        return cls(program, executor, weights, capacity, shares_kv=False)

    def step(self, batch: Batch) -> StepResult:
        self._check_open()
        tokens = [token for span in batch.spans for token in span.tokens]
        self._executor.begin(batch, self._weights.embeddings(tokens))
        self._subgraph.run()
        return self._executor.finish()

    def move_kv(self, moves: Sequence[tuple[int, int]]) -> None:
        """With a shared KV this is the target's `move_kv`, so call only one of the two."""
        self._check_open()
        self._executor.move_kv(moves)

    def close(self) -> None:
        """Its memory is the runner's, which calls this before freeing it."""
        self._open = False

    def _check_open(self) -> None:
        if not self._open:
            raise closed_model()
