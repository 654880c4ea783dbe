"""Makes a pool of experts smaller as KV takes its slots, or larger as it gives them back."""

import numpy as np

from ntransformer.planning.experts import ExpertPool
from ntransformer.planning.frequencies import Frequencies, Numbers
from ntransformer.runtime.experts.store import Entries, Slots, Store
from ntransformer.runtime.experts.swaps import evict, fill


def resize(store: Store, slots: Slots, pool: ExpertPool, frequencies: Frequencies) -> None:
    """While nothing is under way. It may be done again."""

    def surplus(held: Entries, allowed: list[int], most: int) -> Numbers:
        """Those outside the slots, and then the least used."""
        there = slots.members[held[slots.members] != 0]
        inside = there[np.isin(held[there], allowed)]
        return np.setdiff1d(there, frequencies.best(inside, max(0, min(most, len(inside)))))

    store.reshape(slots, pool)
    going = slots.members[:0]
    if store.link is not None:
        going = surplus(store.vram, [*slots.in_vram, *slots.gained], pool.vram)
    if store.has_disk:
        store.ram[surplus(store.ram, list(slots.in_ram), pool.ram - len(going))] = 0
        staying = frequencies.best(going, min(pool.ram, len(going)))
        store.vram[np.setdiff1d(going, staying)], going = 0, staying
    store.rebuild()
    if store.link is not None:
        evict(store, store.link, slots, going.tolist())
        store.rebuild()
        fill(store, store.link, slots, frequencies)
