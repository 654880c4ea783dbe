"""Resident weights against KV, for the 70B on a 24 GB card."""

from dataclasses import replace

from ntransformer.options.loading import Options
from ntransformer.planning import batching
from ntransformer.planning.batching import Workload, choose_contexts, choose_parallel
from ntransformer.planning.planner import plan
from ntransformer.planning.rates import Rates
from tests.planning.models import described, hardware, with_draft_model

SHORT = Workload(10_000, 128, 32)
RATES = Rates(vram=3850e9, link=47.6e9, disk=3e9, arithmetic=1.2e14)


def choose(workload, programs=None, ram=42):
    programs = programs or described("llama-70b")
    return choose_parallel(programs, hardware(23, ram, RATES), Options(), workload)


def test_256_short_sequences_stream_little_enough_for_350_tok_s():
    assert SHORT.kv_tokens(256) == 256 * 160
    options = SHORT.sized(Options(ctx_size=161, cpu_assist="off"), 256)
    planned = plan(described("llama-70b"), hardware(rates=RATES), options)
    assert planned.cost(256, 144, 256).link_bytes < 34.5e9 and planned.disk_bytes == 0
    assert planned.placement.capacity.sequences == 256


def test_the_batch_is_as_large_as_pays():
    assert choose(Workload(10_000, 32, 96)) == 512
    assert choose(replace(SHORT, sequences=10)) == 10
    long = Workload(10_000, 1000, 500)
    assert 16 <= (parallel := choose(long)) <= 48
    assert choose(replace(long, shared_tokens=960)) >= 2 * parallel
    # Prompts alone fill these passes.
    assert choose(Workload(10_000, 1000, 2)) <= 4


def test_kv_does_not_make_the_disk_the_bottleneck():
    assert choose(SHORT, ram=21) <= 128 < choose(SHORT)


def test_a_draft_and_its_deeper_ring_leave_room_for_a_batch():
    assert choose(SHORT, with_draft_model(described("llama-70b"))) >= 128


def test_a_hybrids_states_limit_its_batch():
    programs = described("qwen35-27b")
    parallel = choose(SHORT, programs)
    capacity = plan(programs, hardware(), SHORT.sized(Options(), parallel)).placement.capacity
    assert 24 <= parallel <= 128 and capacity.states == parallel


def test_few_batch_sizes_are_planned_when_the_largest_is_best(monkeypatch):
    tried = []
    monkeypatch.setattr(batching, "plan", lambda *given: tried.append(given) or plan(*given))
    assert choose(SHORT, described("llama-8b")) >= 192 and len(tried) <= 8


def test_a_server_takes_only_memory_that_costs_no_speed():
    machine = hardware(rates=replace(RATES, vram=850e9))
    assert choose_contexts(described("llama-70b"), machine, Options()) == 8
    assert choose_contexts(described("llama-70b"), machine, Options(ctx_size=32_768)) == 2
    assert choose_contexts(described("qwen35-27b"), hardware(11), Options()) < 4


def test_a_server_with_a_draft_takes_the_contexts_that_are_free():
    programs = with_draft_model(described("llama-70b"))
    assert choose_contexts(programs, hardware(80, rates=RATES), Options()) == 8
