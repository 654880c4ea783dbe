import functools
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntransformer.decoding.shares import most_rows
from ntransformer.devices.cuda.workspace import lay_out_rows, workspace_bytes
from ntransformer.errors import BudgetError
from ntransformer.formats.synth import shapes as synth
from ntransformer.models import trace
from ntransformer.planning import experts
from ntransformer.planning.cost import Step
from ntransformer.planning.demand import SKEW, demand, skew_from
from ntransformer.planning.packing import footprint
from ntransformer.planning.placement import Budget, Tier, op_sizes
from ntransformer.planning.plan import make_plan
from ntransformer.planning.rates import Rates
from ntransformer.program.batch import Capacity
from ntransformer.tools.routing import draw_routing
from tests.planning.models import GAMING_PC, place

GIB = 1 << 30
CAPACITY = Capacity(rows=2048, outputs=256, sequences=64, context=4096, pages=256)
RATES = Rates(vram=3.7e12, link=47e9, disk=1.75e9, ram=110e9, cpu=100e9, cpu_many=30e9)


@functools.cache
def qwen(mix, layers=None):
    model = synth.describe("qwen3-30b-a3b", mix, layers)
    return trace(model.metadata, model.tensors)[1], sum(t.nbytes for t in model.tensors.values())


def placed(program, ram, vram=None):
    budget = Budget(ram, vram, 600 << 20 if vram else 0)
    return place(program, budget, CAPACITY, functools.partial(workspace_bytes, program))


@settings(max_examples=60, deadline=None)
@given(st.integers(1 << 20, 3 * GIB), st.none() | st.integers(1 << 20, 3 * GIB))
def test_every_expert_is_held_once_and_within_the_budget(ram, vram):
    program, size = qwen("q4_k_m", 4)
    for _ in range(3):
        try:
            placement = placed(program, ram, vram)
            break
        except BudgetError as error:
            flag, least = re.search(r"--(v?ram) (\d+)MiB", str(error)).groups()
            ram, vram = (int(least) << 20, vram) if flag == "ram" else (ram, int(least) << 20)
    pools, sizes = placement.experts, op_sizes(program)
    assert len(pools) == 2
    assert all(min(pool.vram, pool.ram, pool.disk) >= 0 for pool in pools)
    plan = make_plan(placement, RATES)
    assert plan.vram_bytes + plan.ram_bytes + plan.disk_bytes == size

    held = {tier: sum(sizes[op] for op in placement.ops_in(tier)) for tier in Tier}
    held[placement.device_tier] += placement.workspace + footprint(program.vectors)
    held[Tier.RAM] += placement.disk_ring + footprint([program.table]) * (
        placement.table_tier == Tier.RAM
    )
    assert held[Tier.RAM] + experts.ram_taken(program, pools) <= ram
    slots = sum(pool.vram * pool.slot_bytes for pool in pools) + placement.passing_vram
    assert held[Tier.VRAM] + slots + placement.budget.vram_overhead <= (vram or 0)
    if placement.caches_experts:
        assert all(s.spare_ram >= 2 and (s.spare_vram >= 2) == bool(vram) for s in pools)


def test_what_every_token_needs_comes_before_any_expert():
    placement = placed(qwen("q8_0")[0], 42 * GIB, 11 * GIB)
    (pool,) = placement.experts
    assert set(placement.tiers.values()) == {Tier.VRAM}
    assert pool.vram > pool.count / 4
    assert not placement.uses_disk


def test_the_cpu_takes_the_misses_where_it_is_the_quicker():
    placement = placed(qwen("q8_0")[0], 42 * GIB, 11 * GIB)
    offloaded, alone = make_plan(placement, RATES), make_plan(placement, Rates(3.7e12, 47e9), "off")
    assert (offloaded.cpu_takes_experts, offloaded.bottleneck) == (True, "cpu")
    assert (alone.cpu_takes_experts, alone.bottleneck) == (False, "link")
    slow = make_plan(placement, Rates(3.7e12, 47e9, cpu=9e9)).decode
    assert slow.cpu_bytes < 0.1 * slow.link_bytes
    assert make_plan(placed(qwen("q8_0")[0], 12 * GIB, 11 * GIB), RATES).bottleneck == "disk"


def test_misses_are_split_by_cost_so_more_rows_bring_no_cliff():
    plan = make_plan(placed(qwen("q8_0")[0], 42 * GIB, 11 * GIB), GAMING_PC)
    seconds = np.array([plan.seconds(rows) for rows in range(12, 300)])
    steps = seconds[1:] / seconds[:-1]
    assert plan.mailbox_rows >= 1024 and 0.99 <= steps.min() <= steps.max() < 1.1
    costs = [plan.cost(rows) for rows in (1, 64, 256, 1024)]
    shares = [cost.cpu_bytes / (cost.cpu_bytes + cost.link_bytes) for cost in costs]
    assert shares[0] > shares[1] > shares[2] > shares[3] > 0
    assert plan.seconds(64) < 0.7 * make_plan(plan.placement, GAMING_PC, "off").seconds(64)
    assert plan.dealing(17) == plan.dealing(32) and not plan.dealing(32, fetches=False).waves


@pytest.mark.parametrize("rows", [1, 4, 64, 512])
@pytest.mark.parametrize("local", [False, True])
def test_the_expected_demand_is_that_of_drawn_choices(rows, local):
    (pool,) = placed(qwen("q8_0")[0], 42 * GIB, 11 * GIB).experts
    chosen = draw_routing(1, 128, 8, 16384, local=local).chosen[0]
    held = np.argsort(-np.bincount(chosen.ravel()))[: round(128 * pool.vram / pool.count)]
    missed = [len(np.setdiff1d(each, held)) for each in chosen.reshape(-1, rows * 8)[:2000]]
    expected = demand(pool, rows, SKEW * local)
    assert expected.missed == pytest.approx(np.mean(missed), rel=0.04)
    assert expected.deviation == pytest.approx(np.std(missed), rel=0.25, abs=0.1)


def test_a_skew_is_found_again_from_its_hits():
    (pool,) = placed(qwen("q8_0")[0], 42 * GIB, 11 * GIB).experts
    for skew in (0.5, 3, 5):
        hits = demand(pool, 1, skew).vram / 8
        assert skew_from(128, 8, pool.vram / pool.count, hits) == pytest.approx(skew, abs=0.01)


def wide(ram, mix="q8_0"):
    program, capacity = qwen(mix)[0], replace(CAPACITY, context=16384, pages=1024)
    budget = Budget(ram, 11 * GIB, 600 << 20)
    return place(program, budget, capacity, functools.partial(workspace_bytes, program))


@pytest.mark.parametrize("mix", ["q8_0", "q4_k_m"])
def test_a_long_prompt_moves_each_expert_once_in_memory_that_it_borrows(mix):
    placement = wide(42 * GIB, mix)
    capacity, pools = placement.capacity, placement.experts
    assert (capacity.rows, capacity.own_rows) == (8192, 1024)
    (lender,) = (pool for pool in pools if pool.lent)
    stages = 128 * max(pool.slot_bytes for pool in pools)
    scratch = lay_out_rows(placement.program, capacity).nbytes
    assert stages + scratch <= lender.lent * lender.slot_bytes < 1.1 * (stages + scratch)
    deep = make_plan(placement, GAMING_PC, "off").for_step(Step(8192))
    moved = sum((pool.ram + pool.lent) * pool.expert_bytes for pool in deep.placement.experts)
    assert deep.cost(8192).link_bytes == pytest.approx(moved)


def test_the_cpu_takes_the_rare_experts_of_a_wide_pass_unless_their_copies_are_hidden():
    placement = wide(64 * GIB)
    plan, alone = (make_plan(placement, GAMING_PC, mode) for mode in ("auto", "off"))
    assert placement.mailbox_rows == 8192 and plan.dealing(4096).waves == 1
    assert plan.dealing(4096).borrows and not plan.dealing(1024).borrows
    assert plan.cost(4096).cpu_bytes and plan.seconds(4096) < 0.8 * alone.seconds(4096)
    quick = make_plan(placement, replace(GAMING_PC, link=20e9))
    assert quick.dealing(2048) and not quick.dealing(2048, 14_000)


def test_a_wide_mailbox_takes_little_of_the_ram_that_is_left():
    assert [wide(gib * GIB).mailbox_rows for gib in (28, 34, 64)] == [2048, 4096, 8192]


def test_nothing_is_lent_if_that_would_push_an_expert_to_the_disk():
    ample = wide(42 * GIB)
    needed = sum((pool.ram + pool.spare_ram) * pool.slot_bytes for pool in ample.top.experts)
    tight = wide(needed + (600 << 20))
    assert not tight.uses_disk and not tight.capacity.own_rows and not tight.experts[0].lent


def test_a_step_borrows_only_if_smaller_ones_would_be_slower():
    plan = make_plan(wide(42 * GIB), GAMING_PC)
    most = [most_rows(rows, plan.placement.capacity, plan.seconds) for rows in (9, 1100, 20000)]
    assert most == [1024, 8192, 8192]
    copying = make_plan(plan.placement, GAMING_PC, "off")
    assert most_rows(1030, plan.placement.capacity, copying.seconds) == 1024
    cramped = make_plan(wide(34 * GIB), GAMING_PC)
    assert most_rows(4160, cramped.placement.capacity, cramped.seconds) == 4096


@pytest.mark.parametrize(("local", "low", "high"), [(False, 0.25, 0.28), (True, 0.47, 0.5)])
def test_imposed_routing_is_no_kinder_to_a_cache_than_a_real_model(local, low, high):
    routing = draw_routing(2, 128, 8, 4096, local=local)
    for layer in routing.chosen:
        uses = np.sort(np.bincount(layer.ravel(), minlength=128))
        assert low < uses[-32:].sum() / uses.sum() <= high
        assert all(len(set(row)) == 8 for row in layer[:50])
    assert (routing.chosen == routing.foreseen).mean() == pytest.approx(0.89, abs=0.01)
