"""`Deal`, `Foresee` and `AwaitHost`, which only a GPU has."""

import ctypes
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from ntransformer.planning.packing import BLOCK
from ntransformer.program import mailbox
from ntransformer.program.batch import Routing
from ntransformer.program.mailbox import Mailbox
from ntransformer.program.ops import (
    AT_HAND,
    FOR_CPU,
    AwaitHost,
    Deal,
    Foresee,
    Value,
    foreseen_places,
    passing_slots,
    pointer_table,
    ram_table,
)
from ntransformer.storage.memory import view
from tests.runtime.test_exactness import cuda_targets
from tests.support.devices import Sketch, begin, capacity_for, chain

NOTHING, JOB, SLOT = Value(-1, 0), 77, 3 * BLOCK
word = ctypes.c_uint32.from_address


pytestmark = cuda_targets


def mapped(rig, shape, dtype):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, view(rig.device.allocate_mapped(nbytes), nbytes))


def quickest_split(uses, op):
    """How many of the misses, which come from the least used on, the CPU should have."""

    def ends(taken):
        cpu = taken * op.cpu_first + (sum(uses[:taken]) - taken) * op.cpu_more
        return max(cpu, op.lead + len(uses) - taken)

    allowed = range(max(0, len(uses) - op.waves * op.slots), len(uses) + 1)
    return ends, min(map(ends, allowed))


@pytest.mark.parametrize(
    ("rows", "count", "used", "terms"),
    [
        (1, 64, 8, {}),
        (1, 256, 8, {"waves": 1, "cpu_first": 0.8, "lead": 0.3, "foreseen": True}),
        (5, 60, 4, {"waves": 2, "cpu_first": 0.5, "cpu_more": 0.4}),
        (70, 512, 10, {"waves": 3, "cpu_first": 9.0, "cpu_more": 1.0}),
    ],
)
def test_each_chosen_expert_goes_to_one_side(rig, rng, rows, count, used, terms):
    sketch, slots = Sketch(32), 3
    op = Deal(sketch.input(2 * used), NOTHING, 0, JOB, count, slots, SLOT, **terms)
    program, layout = sketch.program(), Mailbox.of(rows, 32, used)
    addresses = layout.addresses(rig.device.allocate_mapped(layout.nbytes))
    posted = np.ndarray((rows, 2 * used), "f", view(addresses[mailbox.CHOICES], 8 * rows * used))
    resident, in_ram, at_hand = mapped(rig, (3, count, 3), np.int64)
    for_cpu, passing = mapped(rig, count, np.int32), mapped(rig, slots * SLOT, np.uint8)
    ram = mapped(rig, (count + 1) * SLOT, np.uint8)
    ram[:] = rng.integers(0, 256, len(ram), np.uint8)
    starts = ram.ctypes.data + -ram.ctypes.data % BLOCK + SLOT * rng.permutation(count)
    in_ram[:] = starts[:, None] + BLOCK * np.arange(3) + 16 * rng.integers(0, 250, (count, 3))
    resident[:] = (rng.random((count, 1)) < 0.3) * rng.integers(1, 1 << 40, (count, 3))
    places = mapped(rig, count, np.int32)
    places[:] = rng.integers(0, 32, count) * op.foreseen
    names = pointer_table(0), ram_table(0), AT_HAND, FOR_CPU, passing_slots(0), foreseen_places(0)
    arrays = resident, in_ram, at_hand, for_cpu, passing, places
    addresses |= {name: each.ctypes.data for name, each in zip(names, arrays, strict=True)}
    chosen = rng.random((rows, count)).argsort()[:, :used]
    uses = np.bincount(chosen.ravel(), minlength=count)

    executor = rig.executor(program, capacity_for(rows))
    begin(executor, program, chain(rows))
    executor.write(op.choices, np.hstack([chosen, chosen * 0.0]))
    fetched = []
    for wave in range(max(1, op.waves)):
        word(addresses[mailbox.POSTED]).value = 0
        executor.bind([replace(op, wave=wave)], addresses).run()
        executor.fence().wait()
        assert word(addresses[mailbox.POSTED]).value == (0 if wave else JOB)
        held = resident[:, 0] != 0
        np.testing.assert_array_equal(at_hand[held], resident[held] * (wave == 0))
        for expert in np.flatnonzero(~held & (at_hand[:, 0] != 0)):
            fetched.append(expert)
            for here, there in zip(in_ram[expert].tolist(), at_hand[expert].tolist(), strict=True):
                assert 0 <= there - passing.ctypes.data < len(passing)
                assert ctypes.string_at(there, 96) == ctypes.string_at(here, 96)
    executor.finish()

    missed, taken = np.flatnonzero((uses > 0) & ~held), np.flatnonzero(for_cpu)
    assert sorted([*fetched, *taken]) == missed.tolist() and bool(fetched) == bool(op.waves)
    order = 32 * uses + places
    assert order[taken].max() <= order[fetched].min(initial=order.max())
    np.testing.assert_array_equal(posted[:, :used], np.where(for_cpu[chosen], chosen, -1))
    if op.waves:
        ends, soonest = quickest_split(sorted(uses[missed]), op)
        assert ends(len(taken)) == pytest.approx(soonest)
        assert word(addresses[mailbox.FETCHED]).value == len(fetched) * SLOT // BLOCK


@pytest.mark.parametrize("answer", [JOB, mailbox.GIVEN_UP])
def test_the_gpu_waits_for_the_answer_to_its_own_job(rig, answer):
    program, layout = Sketch(32).program(), Mailbox.of(1, 32)
    addresses = layout.addresses(rig.device.allocate_mapped(layout.nbytes))
    posted, answered = word(addresses[mailbox.POSTED]), word(addresses[mailbox.ANSWERED])
    posted.value, answered.value = 0, JOB - 1

    def serve():
        while posted.value != JOB:
            time.sleep(0.001)
        time.sleep(0.02)
        answered.value = answer

    executor, thread = rig.executor(program, capacity_for(1)), threading.Thread(target=serve)
    begin(executor, program, chain(1))
    executor.bind([AwaitHost(NOTHING, JOB, posts=True)], addresses).run()
    thread.start()
    executor.finish()
    assert answered.value == answer
    thread.join()


@pytest.mark.parametrize("imposed", [False, True])
@pytest.mark.parametrize(("count", "used", "biased"), [(60, 4, False), (512, 10, True)])
def test_the_likely_experts_that_are_lacking_are_named(rig, rng, count, used, biased, imposed):
    sketch, bias = Sketch(32), rng.normal(0, 0.2, count).astype(np.float32)
    op = Foresee(
        sketch.input(count), NOTHING, 1, JOB, used, sketch.vector(bias) if biased else None
    )
    program, layout = sketch.program(), Mailbox.of(2, 32, used)
    addresses = layout.addresses(rig.device.allocate_mapped(layout.nbytes))
    resident = mapped(rig, (count, 3), np.int64)
    resident[:] = rng.random((count, 1)) < 0.4
    places = mapped(rig, count, np.int32)
    addresses |= {pointer_table(1): resident.ctypes.data, foreseen_places(1): places.ctypes.data}
    addresses |= {name: rig.place(data) for name, data in sketch.stored.items()}
    logits = rng.standard_normal((2, count), np.float32)
    executor = rig.executor(program, capacity_for(2))
    routing = Routing(*rng.random((2, 2, 2, count)).argsort()[..., :used].astype(np.int32))
    begin(executor, program, replace(chain(2), routing=routing if imposed else None))
    executor.write(op.logits, logits)
    executor.bind([op], addresses).run()
    executor.finish()
    likely = np.argsort(-(1 / (1 + np.exp(-logits[0])) + bias * biased))[:used]
    likely = routing.foreseen[1, 0] if imposed else likely
    named = np.frombuffer(view(addresses[mailbox.FORESEEN], 4 + 4 * used), np.int32)
    assert named.tolist() == [JOB, *np.where(resident[likely, 0], -1, likely)]
    assert places[likely].tolist() == list(range(used)) and np.sum(places < used) == used
