"""`plan` on the real shapes: states, heads, caps and refusals."""

import re
from dataclasses import replace

import pytest

from ntransformer.errors import BudgetError
from ntransformer.options.loading import Options
from ntransformer.planning.account import total
from ntransformer.planning.capacity import frames_needed
from ntransformer.planning.drafts import HeadDraft, ModelDraft
from ntransformer.planning.placement import Budget, Tier, op_sizes
from ntransformer.planning.planner import fits, plan
from ntransformer.planning.schedule import schedule
from ntransformer.program.batch import Capacity
from ntransformer.program.memory import RecurrentLayout
from tests.planning.models import GIB, described, hardware, llama, place, with_draft_model


def hybrid(vram=23, ram=42, **options):
    return plan(described("qwen35-27b"), hardware(vram, ram), Options(**options))


def held(planned, item):
    return sum(line.nbytes for line in planned.account if line.item == item)


def test_a_hybrid_gets_states_by_its_budget():
    small, large = hybrid(11).placement.capacity, hybrid(80).placement.capacity
    assert (small.states, large.states, small.sequences) == (2, 8, 64)
    assert hybrid(23, parallel=5).placement.capacity.states == 5
    row = RecurrentLayout.of(hybrid().placement.program).journal_row_bytes
    assert small.journal == int(0.015 * 11 * GIB) // row and large.journal == large.outputs
    assert hybrid(11, draft_nodes=100).placement.capacity.journal == 101
    assert hybrid(spec="off").placement.capacity.journal == 0


def test_spare_states_do_not_make_a_model_stream():
    ample = hybrid(23, ctx_size=4096)
    vram = total(ample.account, Tier.VRAM) - held(ample, "scratch") * 3 // 4
    lean = hybrid((vram - held(ample, "journal") // 2) / GIB, ctx_size=4096)
    assert ample.placement.capacity.states > lean.placement.capacity.states == 2
    assert lean.draft and not lean.placement.link_ring


def test_spare_states_do_not_push_experts_into_the_cache():
    programs = described("qwen35-35b-a3b")
    ample = plan(programs, hardware(23), Options(ctx_size=4096))
    vram = total(ample.account, Tier.VRAM) - held(ample, "scratch") - held(ample, "journal") // 2
    lean = plan(programs, hardware(vram / GIB), Options(ctx_size=4096))
    assert lean.placement.capacity.states == 2 and not lean.placement.caches_experts


def test_a_hybrid_with_no_checkpoint_says_what_that_costs():
    assert "reads the whole of it again" in hybrid(ram=0.1).notices[0]
    assert not hybrid(ram=0.2).notices


def test_checkpoints_follow_the_pool_and_give_way_to_weights():
    def checkpoints(vram=23, ram=42, **options):
        planned = hybrid(vram, ram, **options)
        return planned.placement.capacity.checkpoints, planned.placement.uses_disk

    assert checkpoints(ctx_size=512, kv_tokens=512) == (6, False)
    assert checkpoints(ctx_size=4096, kv_tokens=4096) == (13, False)
    assert checkpoints(ctx_size=4096) == (28, False), "for idle chats too"
    assert checkpoints(ctx_size=32_768) == (32, False)
    assert checkpoints(11, 4) == (4, True)
    count, on_disk = checkpoints(11, 8.5, ctx_size=4096)
    assert 4 < count < 10 and not on_disk
    assert [checkpoints(ram=ram)[0] for ram in (0.4, 0.2, 0.1)] == [2, 1, 0]


@pytest.mark.parametrize("vram", [23, 11, None])
def test_a_head_is_resident_with_all_that_it_reads(vram):
    planned = hybrid(vram, 42 if vram else 8, spec="mtp")
    placement = planned.placement
    assert isinstance(planned.draft, HeadDraft) and placement.program.draft
    assert bool(placement.device_ring) == (vram != 23)
    for group in placement.program.groups[-2:]:
        assert {placement.tiers.get(op) for op in group.ops} == {placement.device_tier, None}
    plain = hybrid(vram, 42 if vram else 8, spec="off")
    sizes = [each.vram_bytes + each.ram_bytes + each.disk_bytes for each in (planned, plain)]
    assert sizes[0] - sizes[1] == pytest.approx(planned.draft_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("shape", "vram"), [("qwen35-27b", 23), ("qwen35-27b", 11), ("qwen35-35b-a3b", 23)]
)
def test_auto_uses_a_head_that_pays(shape, vram):
    assert isinstance(plan(described(shape), hardware(vram), Options()).draft, HeadDraft)


def test_auto_leaves_out_a_head_that_would_make_the_model_stream_or_not_fit():
    plain = hybrid(spec="off", ctx_size=512)
    vram = (total(plain.account, Tier.VRAM) - held(plain, "journal")) / GIB - 0.1
    planned = hybrid(vram, ctx_size=512, cpu_assist="off")
    assert planned.draft is None and not planned.placement.link_ring
    assert "insist with --spec mtp" in planned.why_no_draft
    assert hybrid(vram, ctx_size=512, spec="mtp").placement.link_ring

    with pytest.raises(BudgetError, match=r"and its draft.*--vram") as refusal:
        hybrid(1, spec="mtp", ctx_size=16)
    least = int(re.search(r"--vram (\d+)MiB", str(refusal.value))[1]) / 1024
    assert hybrid(least, spec="mtp", ctx_size=16).draft
    assert "no room" in hybrid(least - 0.01, ctx_size=16).why_no_draft


def test_a_draft_model_wins_over_the_head_and_has_states_of_its_own():
    small = described("qwen35-27b", layers=4).model
    programs = replace(described("qwen35-27b"), draft_model=small)
    planned = plan(programs, hardware(40), Options())
    assert isinstance(planned.draft, ModelDraft) and planned.placement.program.draft is None
    ours, theirs = planned.placement.capacity, planned.draft.placement.capacity
    assert theirs.states >= ours.states and theirs.checkpoints >= ours.checkpoints > 4
    assert theirs.journal == ours.outputs > theirs.outputs


def test_a_refusal_names_what_would_fit():
    programs, machine = described("llama-70b"), hardware(ram=8)
    with pytest.raises(BudgetError, match=r"--vram \d+MiB.*--kv-type q8_0") as refusal:
        plan(programs, machine, Options(ctx_size=131_072))
    least = int(re.search(r"--vram (\d+)", str(refusal.value))[1]) / 1024
    assert fits(programs, hardware(least, 8), Options(ctx_size=131_072))
    assert not fits(programs, hardware(least - 0.1, 8), Options(ctx_size=131_072))
    longest = int(re.search(r"-c (\d+)", str(refusal.value))[1])
    assert fits(programs, machine, Options(ctx_size=longest))
    assert not fits(programs, machine, Options(ctx_size=longest + 1024))
    assert fits(programs, machine, Options(ctx_size=131_072, kv_type="q8_0"))


def test_a_refusal_names_nothing_that_would_not():
    programs = described("llama-8b")
    with pytest.raises(BudgetError, match=r"works is --vram \d+MiB\.$"):
        plan(programs, hardware(0.7), Options())
    with pytest.raises(BudgetError, match="with --parallel 1, or a shorter context"):
        plan(programs, hardware(4, 8), Options(parallel=64))


@pytest.mark.parametrize("vram", [None, 1 << 30, 6 << 20])
@pytest.mark.parametrize(("in_vram", "in_ram"), [(0, 0), (2, 3), (7, None), (None, 7), (99, 99)])
def test_a_tier_holds_no_more_layers_than_its_cap(vram, in_vram, in_ram):
    program = llama(layers=8, width=256, ffn=512, vocabulary=300)
    given = (program, Budget(1 << 30, vram), Capacity(16, 1, 1, 16, 1), lambda _: 0)
    caps = {t: cap for t, cap in ((Tier.VRAM, in_vram), (Tier.RAM, in_ram)) if cap is not None}
    free, capped, sizes = place(*given), place(*given, layer_caps=caps), op_sizes(program)
    output = max(sizes)
    layer = (sum(sizes.values()) - sizes[output]) / 8

    def body(placement, tier):
        return sum(sizes[op] for op in placement.ops_in(tier) if op != output)

    assert all(body(capped, tier) <= cap * layer for tier, cap in caps.items())
    if in_vram is not None:
        assert body(capped, Tier.VRAM) >= min(body(free, Tier.VRAM), in_vram * layer) - layer
    assert body(capped, Tier.VRAM) + capped.link_ring <= body(free, Tier.VRAM) + free.link_ring
    order = schedule(capped)
    assert all(slot.offset + slot.nbytes <= capped.link_ring for slot in order.link)
    assert all(slot.offset + slot.nbytes <= capped.disk_ring for slot in order.disk)


def test_a_cap_holds_experts_to_the_same_share_of_the_layers():
    def pool(**caps):
        programs = described("qwen3-30b-a3b", "q8_0")
        return plan(programs, hardware(11), Options(**caps)).placement.experts[0]

    free = pool()
    assert pool(max_vram_layers=999, max_ram_layers=48) == free and free.vram > 12 * 128
    capped = pool(max_vram_layers=6, max_ram_layers=24)
    assert (capped.vram, capped.ram, capped.disk) == (6 * 128, 24 * 128, 18 * 128)


@pytest.mark.parametrize("shape", ["llama-8b", "qwen3-30b-a3b", "qwen35-27b"])
def test_a_resident_model_needs_no_ram(shape):
    assert not total(plan(described(shape), hardware(40, 0), Options()).account, Tier.RAM)


def test_a_draft_model_may_have_experts():
    programs = with_draft_model(described("llama-70b"), "qwen3-30b-a3b")
    placement = plan(programs, hardware(80), Options()).draft.placement
    assert all(pool.vram == pool.count for pool in placement.experts)
    assert placement.experts and not placement.caches_experts


def test_weights_that_stream_get_the_room_of_windows_that_have_passed():
    programs = described("gemma4-31b")
    streaming, resident = (plan(programs, hardware(v, 64), Options()).placement for v in (11, 80))
    layout = streaming.work.frames
    assert streaming.capacity.context == resident.capacity.context == programs.context
    assert layout.frames_read(4096) <= streaming.frames < 0.5 * layout.parts * 4096 / 16
    # With nothing to step down, the pass of a prompt must have its room from the start.
    fixed = plan(programs, hardware(11, 64), Options(ctx_size=4096, max_vram_layers=10)).placement
    assert fixed.frames >= frames_needed(layout, fixed.capacity)
