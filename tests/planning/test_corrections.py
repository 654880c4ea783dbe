"""The passes here are made up."""

from dataclasses import replace

import pytest

from ntransformer.planning.corrections import ROUTING_WINDOW, WINDOW, Corrections, Pass
from ntransformer.planning.demand import demand
from ntransformer.planning.plan import make_plan
from tests.planning import test_experts, test_llama_70b
from tests.planning.models import GAMING_PC

NOTHING = Pass(1, 0, 0, 0, 0, 0, 0, 0, 0)


def corrected(plan, count, seconds=1.0, **carried):
    corrections = Corrections()
    for index in range(count):
        done = NOTHING._replace(began=index * seconds, ended=(index + 1) * seconds, **carried)
        plan = plan.at(rates) if (rates := corrections.after(plan, done)) else plan
    return plan


@pytest.fixture(scope="module")
def dense():
    return make_plan(test_llama_70b.placed(), GAMING_PC)


def test_cores_that_were_timed_while_busy_get_their_share_back(dense):
    busy = dense.at(replace(GAMING_PC, cpu=GAMING_PC.cpu / 3, cpu_many=GAMING_PC.cpu_many / 3))
    mended = corrected(busy, WINDOW, cpu_bytes=GAMING_PC.cpu / 2, cpu_seconds=0.5)
    assert busy.decode.cpu_bytes < mended.decode.cpu_bytes == dense.decode.cpu_bytes
    assert mended.seconds(8) == pytest.approx(dense.seconds(8))


def test_a_link_is_raised_to_what_it_has_carried_unless_it_was_given(dense):
    carried = {"link_bytes": int(2 * GAMING_PC.link)}
    assert 1.9 < corrected(dense, WINDOW, **carried).rates.link / GAMING_PC.link < 2
    assert corrected(replace(dense, assumed=("link",)), WINDOW, **carried).rates == GAMING_PC


def test_slow_passes_and_small_differences_change_nothing(dense):
    for factor in (0.2, 1.1):
        link, cpu = int(factor * GAMING_PC.link), factor * GAMING_PC.cpu
        assert corrected(dense, 40, link_bytes=link, cpu_bytes=cpu, cpu_seconds=1) is dense


def test_the_skew_follows_the_hits_of_a_warm_cache():
    program, gib = test_experts.qwen("q8_0")[0], 1 << 30
    plan = make_plan(test_experts.placed(program, 42 * gib, 11 * gib), GAMING_PC)
    assert corrected(plan, 2 * ROUTING_WINDOW - 1, hits=40, uses=100) is plan
    even = corrected(plan, 2 * ROUTING_WINDOW, hits=40, uses=100)
    (pool,) = plan.placement.experts
    assert demand(pool, 1, even.rates.skew).vram / 8 == pytest.approx(0.4, abs=0.005)
    assert even.seconds(1) > 1.3 * plan.seconds(1)
