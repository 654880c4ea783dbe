"""Resident weights against KV, for the 70B on a 24 GB card."""

from dataclasses import replace
from functools import partial

import pytest

from ntransformer.devices.cuda.workspace import workspace_bytes
from ntransformer.planning.batching import Workload, choose_contexts, choose_parallel
from ntransformer.planning.cost import Rates
from ntransformer.planning.placement import Budget, place
from ntransformer.planning.plan import make_plan
from ntransformer.program.batch import PAGE_SIZE, Capacity
from tests.planning.models import llama_70b

GIB = 1 << 30
SHORT = Workload(10_000, 128, 32)


def plan(vram=23, ram=42, context=4096, kv_tokens=4096):
    program = llama_70b("q4_k_m")
    wanted = Capacity(2048, 256, 256, context, kv_tokens // PAGE_SIZE)
    budget = Budget(ram * GIB, vram * GIB, 700 << 20)
    placement = place(program, budget, wanted, partial(workspace_bytes, program))
    return make_plan(placement, Rates(vram=850e9, link=47.6e9, disk=3e9), "off")


def test_256_short_sequences_stream_little_enough_for_350_tok_s():
    assert SHORT.kv_tokens(256) == 256 * 160
    planned = plan(context=161, kv_tokens=SHORT.kv_tokens(256))
    assert planned.decode.link_bytes < 34.5e9 and planned.disk_bytes == 0
    assert planned.placement.capacity.sequences == 256


def test_the_batch_is_as_large_as_pays():
    choose = partial(choose_parallel, plan())
    assert choose(Workload(10_000, 32, 96)) == 256
    assert choose(replace(SHORT, sequences=10)) == 10
    long = Workload(10_000, 1000, 500)
    assert 16 <= choose(long) <= 32
    assert choose(replace(long, shared_tokens=960)) >= 2 * choose(long)
    # Prompts alone fill these passes.
    assert choose(Workload(10_000, 1000, 2)) <= 4


def test_kv_does_not_make_the_disk_the_bottleneck():
    assert choose_parallel(plan(ram=21), SHORT) <= 128 < choose_parallel(plan(), SHORT)


@pytest.mark.parametrize(("vram", "contexts"), [(23, 1), (46, 5), (80, 8)])
def test_a_server_takes_only_memory_that_costs_no_speed(vram, contexts):
    assert choose_contexts(plan(vram)) == contexts
