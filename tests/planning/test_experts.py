import functools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntransformer.devices.cuda.workspace import workspace_bytes
from ntransformer.errors import BudgetError
from ntransformer.formats.synth import shapes as synth
from ntransformer.models import trace
from ntransformer.planning import experts
from ntransformer.planning.cost import Rates
from ntransformer.planning.packing import footprint
from ntransformer.planning.placement import Budget, Tier, op_sizes
from ntransformer.planning.plan import make_plan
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
    assert not make_plan(placement, Rates(3.7e12, 47e9, cpu=9e9)).cpu_takes_experts
    assert make_plan(placed(qwen("q8_0")[0], 12 * GIB, 11 * GIB), RATES).bottleneck == "disk"


def test_misses_are_split_by_cost_so_more_rows_bring_no_cliff():
    plan = make_plan(placed(qwen("q8_0")[0], 42 * GIB, 11 * GIB), GAMING_PC)
    seconds = np.array([plan.seconds(rows) for rows in range(12, plan.mailbox_rows + 1)])
    steps = seconds[1:] / seconds[:-1]
    assert plan.mailbox_rows == 256 and 1 <= steps.min() <= steps.max() < 1.1
    shares = [plan.cpu_share(rows) for rows in (1, 17, 64, 256, 257)]
    assert 1 == shares[0] > shares[1] > shares[2] > shares[3] > shares[4] == 0
    split = plan.cost(64)
    assert split.cpu_bytes / (split.cpu_bytes + split.link_bytes) == pytest.approx(shares[2])
    assert split.seconds < 0.7 * make_plan(plan.placement, GAMING_PC, "off").seconds(64)


def test_a_prompt_wants_nearly_every_expert_and_a_token_few():
    pools = placed(qwen("q8_0")[0], 42 * GIB, 11 * GIB).experts
    size = pools[0].expert_bytes
    assert sum(experts.traffic(pools, range(48), 1)[:3]) == pytest.approx(48 * 8 * size)
    assert experts.traffic(pools, range(48), 512).ram == pytest.approx(pools[0].ram * size)


@pytest.mark.parametrize(("local", "low", "high"), [(False, 0.25, 0.28), (True, 0.47, 0.5)])
def test_imposed_routing_is_no_kinder_to_a_cache_than_a_real_model(local, low, high):
    routing = draw_routing(2, 128, 8, 4096, local=local)
    for layer in routing.chosen:
        uses = np.sort(np.bincount(layer.ravel(), minlength=128))
        assert low < uses[-32:].sum() / uses.sum() <= high
        assert all(len(set(row)) == 8 for row in layer[:50])
    assert (routing.chosen == routing.foreseen).mean() == pytest.approx(0.89, abs=0.01)
