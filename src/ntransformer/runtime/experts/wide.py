"""Copies a wide pass's share of the experts that a GPU lacks, while that runs its other kernels."""

import numpy as np
from numpy.typing import NDArray

from ntransformer.devices.base import Executor, Fence
from ntransformer.planning.frequencies import DECAY, Frequencies, Numbers
from ntransformer.planning.misses import Dealing
from ntransformer.runtime.experts.store import Store
from ntransformer.runtime.experts.workers import OverLink

SAMPLED_ROWS = 512
"""Of a wide pass, those whose choices are counted. The scores remember too few for a guess."""


class WideSupply:
    """With no dealing the link takes them all. With one it takes what the CPU was not dealt, and
    starts a layer early on a guess at that, since it would stand idle until the router has run."""

    def __init__(
        self, store: Store, copier: OverLink, gpu: Executor, frequencies: Frequencies
    ) -> None:
        self._store, self._copier, self._gpu, self._frequencies = store, copier, gpu, frequencies
        self._uses = np.zeros(len(store.vram))
        """For a row of the last wide pass."""
        self._layers, self._most_guessed = range(0), 0
        self._guessed: Numbers = np.zeros(0, np.intp)
        self._dealt: Fence | None = None

    def begin(self, layers: range, dealing: Dealing | None) -> None:
        self._layers, self._most_guessed = layers, dealing.guessed if dealing else 0
        self._guess(layers.start)

    def sweep(self, layer: int) -> None:
        """Nearly all are chosen, and the copies need not wait to learn which."""
        self._run(layer, self._lacking(layer))

    def mark_deal(self) -> None:
        self._dealt = self._gpu.fence()

    def supply(self, layer: int, chosen: NDArray[np.int32], posted: NDArray[np.float32]) -> None:
        """The GPU may still be writing both arrays."""
        assert self._dealt is not None
        if len(self._guessed):
            self._copier.multiply(layer)
        self._dealt.wait()
        store, lacking = self._store, self._lacking(layer)
        uses = np.bincount(chosen[posted < 0], minlength=store.count)
        self._run(layer, np.setdiff1d(lacking[uses[lacking % store.count] > 0], self._guessed))
        self._guess(layer + 1)

    def count(self, numbers: Numbers) -> None:
        """Of a pass's choices, as [layers, rows, used]."""
        some = numbers[:, :: max(1, numbers.shape[1] // SAMPLED_ROWS)]
        uses, count = np.bincount(some.ravel(), minlength=len(self._uses)), self._store.count
        # A draft head's pass leaves the model's counts alone, and the other way round.
        ran = np.repeat(uses.reshape(-1, count).any(axis=1), count)
        self._uses[ran] = uses[ran] / some.shape[1]

    def _lacking(self, layer: int) -> Numbers:
        store = self._store
        return store.only_in_ram(store.first(layer) + np.arange(store.count))

    def _run(self, layer: int, numbers: Numbers) -> None:
        self._copier.run(layer, numbers.tolist(), self._store.ram[numbers].tolist())

    def _guess(self, layer: int) -> None:
        lacking = self._lacking(layer) if layer in self._layers else self._guessed[:0]
        uses = self._uses[lacking] + (1 - DECAY) * self._frequencies.scores[lacking]
        self._guessed = guessed = lacking[np.argsort(-uses, kind="stable")[: self._most_guessed]]
        if len(guessed):
            self._copier.copy(layer, guessed.tolist(), self._store.ram[guessed].tolist())
