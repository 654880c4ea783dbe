import re
from functools import partial
from itertools import accumulate, pairwise

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ntransformer.devices.cpu import workspace as cpu
from ntransformer.devices.cuda import workspace as cuda
from ntransformer.errors import BudgetError
from ntransformer.planning.account import account
from ntransformer.planning.cost import offloadable
from ntransformer.planning.packing import BLOCK, footprint, pack
from ntransformer.planning.placement import Budget, Tier, op_sizes
from ntransformer.planning.plan import make_plan
from ntransformer.planning.rates import Rates
from ntransformer.planning.schedule import Run, Wait, lay_out_ring, schedule
from ntransformer.planning.tiering import spread
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import matrices, vectors
from tests.planning.models import llama, place

MIB = 1 << 20
RATES = Rates(800e9, 12e9, 3e9, 50e9, 40e9, 8e9)
PROGRAMS = st.builds(
    llama,
    layers=st.integers(1, 12),
    width=st.sampled_from([512, 1024, 2048]),
    ffn=st.sampled_from([512, 2816, 8192]),
    vocabulary=st.sampled_from([300, 8000, 50_000]),
    tied=st.booleans(),
)
CAPACITIES = st.sampled_from([1, 20, 512, 700, 2048]).map(
    lambda rows: Capacity(rows, min(rows, 128), min(rows, 8), 2048, 128)
)
SHARES = st.integers(0, 130).map(lambda percent: percent / 100)
thorough = settings(max_examples=100, deadline=None)


def workspace_of(program, on_gpu):
    if on_gpu:
        return partial(cuda.workspace_bytes, program)
    return partial(cpu.workspace_bytes, program, threads=4)


@st.composite
def placements(draw):
    program, wanted, on_gpu = draw(PROGRAMS), draw(CAPACITIES), draw(st.booleans())
    workspace, sizes = workspace_of(program, on_gpu), op_sizes(program).values()
    weights = sum(sizes) + program.table.nbytes
    ram = max(sizes) + MIB + int(draw(SHARES) * weights)
    device = max(sizes) + int(draw(SHARES) * weights + draw(SHARES) * workspace(wanted))
    budget = Budget(ram, device + 50 * MIB, 50 * MIB) if on_gpu else Budget(device)
    try:
        return place(program, budget, wanted, workspace)
    except BudgetError:
        assume(False)


def held(placement, tier):
    program = placement.program
    tensors = {t for op in placement.ops_in(tier) for t in matrices(program.ops[op])}
    tensors |= {program.table} if placement.table_tier == tier else set()
    return tensors | set(program.vectors if tier == placement.device_tier else ())


def beside_weights(placement, memory):
    lines = (line for line in account(placement) if line.item in ("mailbox", "bookkeeping"))
    return sum(line.nbytes for line in lines if line.memory == memory)


def device_bytes(placement):
    ring = placement.link_ring if placement.on_gpu else placement.disk_ring
    fixed = placement.workspace + placement.budget.vram_overhead
    fixed += beside_weights(placement, placement.device_tier)
    return footprint(held(placement, placement.device_tier)) + ring + fixed


@thorough
@given(placements())
def test_budgets_are_filled_to_within_an_op_and_never_exceeded(placement):
    budget, program, sizes = placement.budget, placement.program, op_sizes(placement.program)
    assert placement.workspace == workspace_of(program, placement.on_gpu)(placement.capacity)
    spare = (budget.vram if placement.on_gpu else budget.ram) - device_bytes(placement)
    assert spare >= 0
    away = [op for op, tier in placement.tiers.items() if tier != placement.device_tier]
    assert all(spare < sizes[op] for op in away if op != max(sizes) or away == [op])
    if placement.on_gpu:
        norms = [v for op in placement.ops_in(Tier.RAM) for v in vectors(program.ops[op])]
        spare = budget.ram - footprint([*held(placement, Tier.RAM), *norms]) - placement.disk_ring
        spare -= beside_weights(placement, Tier.RAM)
        assert spare >= 0
        on_disk = [sizes[op] for op in placement.ops_in(Tier.DISK)]
        assert not on_disk or spare < max(on_disk) + footprint(program.vectors)
    else:
        assert not placement.ops_in(Tier.VRAM) and not placement.link_ring


@thorough
@given(placements())
def test_each_weight_is_held_once(placement):
    program, plan = placement.program, make_plan(placement, RATES)
    model = {t for op in program.ops for t in (*matrices(op), *vectors(op))} | {program.table}
    tiers = [held(placement, tier) for tier in Tier]
    assert sorted(t.name for tier in tiers for t in tier) == sorted(t.name for t in model)
    counted = [plan.vram_bytes, plan.ram_bytes, plan.disk_bytes]
    assert counted == [sum(t.nbytes for t in tier) for tier in tiers]
    assert sum(s.nbytes for s in plan.shares()) == placement.matrix_bytes(list(placement.tiers))
    assert 0 < plan.decode.floor_seconds <= plan.decode.seconds


def assert_live_slots_are_apart(slots, ring):
    for index, slot in enumerate(slots):
        assert slot.offset % BLOCK == 0 and 0 <= slot.offset <= ring - slot.nbytes
        assert 1 <= slot.lag <= len(slots)
        # All that came after transfer n - lag may still be in use when n starts.
        for other in (slots[index - back] for back in range(1, slot.lag)):
            assert (
                other.offset + other.nbytes <= slot.offset
                or slot.offset + slot.nbytes <= other.offset
            )


@thorough
@given(placements(), st.integers(1, 3))
def test_a_schedule_runs_each_op_once_from_a_slot_of_its_own(placement, stride):
    assisted = offloadable(placement)[1::stride]
    order, on_cpu = schedule(placement, assisted), {op for g in assisted for op in g.ops}
    ops, runs = placement.program.ops, [task for task in order.tasks if isinstance(task, Run)]
    kept = [op for index, op in enumerate(ops) if index not in on_cpu]
    assert [op for run in runs if not run.jobs for op in run.ops] == kept
    assert [run.at for run in runs if run.jobs] == [group.ops.start for group in assisted]
    streamed = [task.at for before, task in pairwise(order.tasks) if before == Wait()]
    assert {*streamed, *on_cpu, *placement.ops_in(placement.device_tier)} == placement.tiers.keys()
    assert [slot.op for slot in (order.link if placement.on_gpu else order.disk)] == streamed
    assert [slot.op for slot in order.disk] == placement.ops_in(Tier.DISK)
    assert_live_slots_are_apart(order.link, placement.link_ring)
    assert_live_slots_are_apart(order.disk, placement.disk_ring)
    for slot in order.disk:
        tensors = matrices(placement.program.ops[slot.op])
        addresses, end = pack(tensors, 0, on_host=True), 0
        for tensor in tensors:
            assert addresses[tensor.name] % BLOCK == tensor.offset % BLOCK
            assert addresses[tensor.name] // BLOCK * BLOCK >= end
            end = addresses[tensor.name] + tensor.nbytes
        assert end <= slot.nbytes


@thorough
@given(st.lists(st.integers(1, 20), min_size=1, max_size=40), st.integers(0, 60))
def test_any_ring_keeps_live_slots_apart(blocks, spare):
    ring = (max(blocks) + spare) * BLOCK
    sizes = {op: count * BLOCK for op, count in enumerate(blocks)}
    assert_live_slots_are_apart(lay_out_ring(sizes, ring), ring)


@thorough
@given(st.lists(st.integers(1, 100), min_size=1, max_size=60), SHARES)
def test_every_prefix_gets_its_share(sizes, share):
    room = min(sum(sizes), int(share * sum(sizes)))
    chosen = set(spread(sizes, room))
    taken = list(accumulate(size * (index in chosen) for index, size in enumerate(sizes)))
    assert taken[-1] <= room
    for seen, so_far in zip(accumulate(sizes), taken, strict=True):
        assert abs(so_far - seen * room / sum(sizes)) <= max(sizes)


@thorough
@given(placements())
def test_streamed_groups_are_evenly_spread(placement):
    sizes, groups = op_sizes(placement.program), placement.program.groups[:-1]
    for kinds in (["attention"], ["ffn"]) if placement.on_gpu else (["attention", "ffn"],):
        members = [[op for op in g.ops if op in sizes] for g in groups if g.kind in kinds]
        whole = [sum(sizes[op] for op in ops) for ops in members]
        away = [
            sum(sizes[o] for o in ops if placement.tiers[o] != placement.device_tier)
            for ops in members
        ]
        for seen, streamed in zip(accumulate(whole), accumulate(away), strict=True):
            assert abs(streamed - seen * sum(away) / sum(whole)) <= 2 * max(whole)


@settings(max_examples=40, deadline=None)
@given(PROGRAMS, CAPACITIES, st.sampled_from(["cpu", "--vram", "--ram beside a GPU"]))
def test_the_smallest_budget_works_and_a_mebibyte_less_does_not(program, wanted, case):
    workspace = workspace_of(program, case != "cpu")

    def attempt(budget):
        return place(program, budget, wanted, workspace)

    def smallest(budget_of, flag):
        with pytest.raises(BudgetError, match=f"works is {flag} ") as raised:
            attempt(budget_of(0))
        least = int(re.search(r"(\d+)MiB", str(raised.value))[1]) * MIB
        attempt(budget_of(least))
        with pytest.raises(BudgetError, match=f"{flag} {least // MIB}MiB"):
            attempt(budget_of(least - MIB))
        return least

    if case == "cpu":
        smallest(Budget, "--ram")
        return
    vram = smallest(lambda size: Budget(1 << 40, size, 50 * MIB), "--vram")
    if case != "--vram" and attempt(Budget(1 << 40, vram, 50 * MIB)).link_ring:
        smallest(lambda size: Budget(size, vram, 50 * MIB), "--ram")
