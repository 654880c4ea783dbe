"""What the one cost model counts."""

from dataclasses import replace

import pytest

from ntransformer.options.loading import Options
from ntransformer.planning import plan as plans
from ntransformer.planning.cost import STEP_SECONDS
from ntransformer.planning.planner import plan
from ntransformer.program.memory import RecurrentLayout
from tests.planning.models import GAMING_PC, described, hardware, with_draft_model


def resident(shape, mix="q4_k_m", **options):
    return plan(described(shape, mix), hardware(100), Options(**options))


def extra_bytes(planned, more, less=(1, 0, 1)):
    return (planned.cost(*more).seconds - planned.cost(*less).seconds) * GAMING_PC.vram


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_each_sequence_reads_its_kv(kv_type):
    """Widening Q8_0 takes a GPU as long as the bytes that it saves would."""
    planned, token = resident("llama-8b", kv_type=kv_type), 128 << 10
    assert extra_bytes(planned, (1, 85_000, 1), (1, 20_000, 1)) == pytest.approx(65_000 * token)
    assert extra_bytes(planned, (4, 21_000, 4), (4, 20_000, 4)) == pytest.approx(4000 * token)
    # A tree's rows share their sequence's reads.
    assert extra_bytes(planned, (4, 21_000, 1), (4, 20_000, 1)) < 1.5 * 1000 * token
    # Early on, each key also makes for more ranges to merge.
    assert extra_bytes(planned, (1, 1000, 1)) > 1.1 * 1000 * token


def test_a_window_bounds_the_reads():
    planned = resident("gpt-oss-120b", "mxfp4")
    full = sum(s.token_bytes("f16") for s in planned.placement.program.states if not s.window)
    assert extra_bytes(planned, (1, 28_000, 1), (1, 20_000, 1)) == pytest.approx(8000 * full)


def test_each_sequence_reads_and_writes_its_recurrent_states():
    planned = resident("qwen35-27b", spec="off")
    slot = RecurrentLayout.of(planned.placement.program).slot_bytes
    assert extra_bytes(planned, (4, 0, 4), (4, 0, 1)) == pytest.approx(5.25 * slot, rel=0.02)


def test_rows_cost_arithmetic_on_a_gpu_unless_the_link_hides_it():
    fits = resident("llama-8b")
    seconds = [fits.seconds(rows) for rows in (1, 2, 4, 8, 16, 256, 2048)]
    assert seconds == sorted(set(seconds)) and seconds[-1] > 10 * seconds[0]
    streams = plan(described("llama-70b"), hardware(), Options(cpu_assist="off"))
    assert streams.seconds(256) == streams.seconds(1)


def test_a_drafts_step_costs_its_own_weights():
    head = resident("qwen35-27b")
    output = head.placement.matrix_bytes([max(g.ops) for g in head.placement.program.groups[-2:-1]])
    read = (output + head.draft.nbytes) / GAMING_PC.vram + STEP_SECONDS
    assert read < head.draft_seconds(1) < 1.1 * read < head.seconds(1) / 8

    both = plan(with_draft_model(described("llama-70b")), hardware(), Options())
    assert both.draft_seconds(4, 2048) == resident("llama-8b").seconds(4, 2048)
    assert resident("llama-8b").draft_seconds(1) == 0


def test_a_heads_experts_are_no_part_of_the_models_pass():
    programs, machine = described("qwen35-35b-a3b"), hardware(8)
    head, plain = (plan(programs, machine, Options(spec=spec)) for spec in ("mtp", "lookup"))
    everything = [replace(each, cpu_assist="off").cost(2048).link_bytes for each in (head, plain)]
    in_ram = sum((pool.ram + pool.lent) * pool.expert_bytes for pool in plain.placement.experts)
    assert everything[1] == pytest.approx(in_ram)
    assert everything[0] < sum((p.ram + p.lent) * p.expert_bytes for p in head.placement.experts)
    slow = replace(head, rates=replace(head.rates, cpu=13e9))
    assert slow.draft_seconds(1) > head.draft_seconds(1)


def test_a_growing_sequence_is_priced_only_now_and_then(monkeypatch):
    planned, priced, cost = resident("llama-8b"), [], plans.cost
    monkeypatch.setattr(plans, "cost", lambda *a, **k: priced.append(a) or cost(*a, **k))
    seconds = [planned.seconds(1, depth) for depth in range(0, 32_768, 7)]
    assert len(priced) <= 64 and seconds == sorted(seconds)
    assert seconds[-1] == pytest.approx(planned.cost(1, 32_768).seconds, rel=0.05)
