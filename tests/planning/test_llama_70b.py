"""The model and the machine that the project is for."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest

from ntransformer.devices.cuda.workspace import workspace_bytes
from ntransformer.planning.cost import cost, offloadable
from ntransformer.planning.placement import Budget, Tier
from ntransformer.planning.plan import make_plan
from ntransformer.planning.rates import Rates
from ntransformer.planning.schedule import schedule
from ntransformer.program.batch import Capacity
from tests.planning.models import llama_70b, place

GIB = 1 << 30
WANTED = Capacity(rows=2048, outputs=256, sequences=64, context=4096, pages=256)


def placed(mix="q4_k_m", vram=23, ram=42):
    program = llama_70b(mix)
    budget = Budget(ram * GIB, vram * GIB, 700 << 20)
    return place(program, budget, WANTED, partial(workspace_bytes, program))


def rates(link):
    return Rates(vram=850e9, link=link, disk=3e9, ram=45e9, cpu=40e9, cpu_many=6e9)


def test_a_24_gb_card_holds_half_of_it():
    plan = make_plan(placed(), rates(12e9))
    assert plan.vram_bytes >= 21e9 and plan.disk_bytes == 0
    assert {share.kind for share in plan.shares() if share.tier == Tier.RAM} == {"ffn"}


@pytest.mark.parametrize(
    ("mix", "vram", "ram", "on_disk"),
    [
        ("q4_k_m", 23, 8, True),
        ("q4_k_m", 6, 42, False),
        ("q6_k", 23, 42, False),
        ("q6_k", 6, 8, True),
    ],
)
def test_a_pipe_stalls_only_at_the_seam_of_its_ring(mix, vram, ram, on_disk):
    plan = make_plan(placed(mix, vram, ram), rates(12e9))
    assert plan.vram_bytes > 0 and plan.ram_bytes > 0 and bool(plan.disk_bytes) == on_disk
    assert (plan.bottleneck == "disk") == on_disk
    for offloaded in {(), plan.offloaded_at(1)}:
        order = schedule(plan.placement, offloaded)
        for ring in (order.link, order.disk):
            assert sum(slot.lag == 1 for slot in ring) <= 1


def test_beside_a_slow_link_the_cpu_takes_nearly_all():
    plan = make_plan(placed(), rates(6.5e9))
    assert plan.decode.cpu_bytes > 4 * plan.decode.link_bytes > 0
    assert plan.decode.seconds < cost(plan.placement, plan.rates).seconds / 5


def test_beside_a_fast_link_both_finish_together():
    decode = make_plan(placed(), rates(50e9)).decode
    assert decode.link_bytes / 50e9 == pytest.approx(decode.seconds, rel=0.1)
    assert 0.3 < decode.cpu_bytes / (decode.cpu_bytes + decode.link_bytes) < 0.5


def test_the_share_falls_to_nothing_as_rows_grow():
    plan = make_plan(placed(), rates(12e9))
    shares = [len(plan.offloaded_at(rows)) for rows in (1, 3, 16, 32, 64, 512)]
    assert shares == sorted(shares, reverse=True) and shares[0] > shares[2] > shares[-1] == 0
    assert set(plan.offloaded_at(1)) <= set(offloadable(plan.placement))


@pytest.mark.parametrize("link", [3e9, 6.5e9, 12e9, 26e9])
@pytest.mark.parametrize("cpu_many", [6e9, 20e9])
def test_one_more_row_is_never_a_cliff(link, cpu_many):
    """No row costs more than it would with the CPU doing all, or than giving the CPU up does.

    The GPU is made too quick to matter, since its own kernels do change at the ninth row.
    """
    plan = make_plan(placed(), replace(rates(link), cpu_many=cpu_many, vram=1e15, arithmetic=1e17))
    seconds = [plan.seconds(rows) for rows in range(1, plan.placement.mailbox_rows + 1)]
    dearest_row = plan.ram_bytes * (1 / plan.rates.cpu_at(2) - 1 / plan.rates.cpu)
    for fewer, more in pairwise(seconds):
        assert 0.97 * fewer < more < max(1.06 * fewer, fewer + 1.1 * dearest_row)
    assert len(seconds) == 256 and len(set(plan.offloaded.values())) <= 32


def test_the_cpu_takes_no_group_that_would_leave_the_link_idle():
    """At 16 rows a group keeps it for 66 ms, and the ring is full after 16."""
    assert not make_plan(placed(), rates(50e9)).offloaded_at(16)


def test_offloading_can_be_refused_and_forced():
    assert not make_plan(placed(), rates(6.5e9), "off").offloaded_at(1)
    assert not make_plan(placed(), rates(800e9), "auto").offloaded_at(1)
    assert make_plan(placed(), rates(800e9), "on").offloaded_at(1)


@pytest.mark.parametrize("vram", [23, 6])
def test_planning_lays_out_a_workspace_only_a_few_times(vram):
    """That is most of its work, since it visits every value of the program."""
    program, asked = llama_70b("q4_k_m"), []

    def workspace(capacity):
        asked.append(capacity)
        return workspace_bytes(program, capacity)

    place(program, Budget(42 * GIB, vram * GIB, 700 << 20), WANTED, workspace)
    assert len(asked) == len(set(asked)) <= 3
