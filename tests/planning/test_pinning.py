"""Plans for a system that pins only some of its RAM."""

import math
from dataclasses import replace

import pytest

from ntransformer.errors import BudgetError
from ntransformer.options.loading import Options
from ntransformer.planning.account import checkpoint_bytes
from ntransformer.planning.capacity import frames_needed
from ntransformer.planning.pinning import FREE, HEADROOM, Pinning, reads_far_pages
from ntransformer.planning.planner import plan
from tests.planning.models import GAMING_PC, GIB, described, hardware

RATES = replace(GAMING_PC, unpinned=5e9)


def planned(shape, vram, pinning, rates=RATES, **options):
    machine = replace(hardware(vram, 42, rates), pinning=pinning)
    return plan(described(shape), machine, Options(spec="off", **options))


@pytest.mark.parametrize("gib", [0.125, 8, 100])
def test_each_byte_is_costed_at_the_rate_of_its_ram(gib):
    found = planned("llama-70b", 23, Pinning(gib * GIB), cpu_assist="off", ctx_size=4096)
    moved = found.decode.link_bytes
    pinned = min(moved, gib * GIB - HEADROOM)
    assert found.decode.seconds == pytest.approx(pinned / 12e9 + (moved - pinned) / 5e9)
    assert ["5 GB/s instead of 12" in text for text in found.notices] == [True] * (pinned < moved)


def test_a_limit_that_is_never_reached_changes_nothing():
    free, ample = (planned("llama-70b", 23, each) for each in (FREE, Pinning(100 * GIB)))
    assert free.rates == RATES and ample.placement == free.placement
    assert ample.decode == free.decode and not ample.notices


def test_the_cpu_takes_more_of_what_is_copied_slowly():
    free, capped = (planned("llama-70b", 23, each, ctx_size=4096) for each in (FREE, Pinning(GIB)))
    assert capped.decode.cpu_bytes > free.decode.cpu_bytes
    assert capped.decode.seconds > free.decode.seconds


@pytest.mark.parametrize("pinning", [Pinning(GIB), Pinning(math.inf, reaches=False)])
def test_no_pass_needs_pages_that_kernels_could_not_read(pinning):
    free, found = (planned("llama-8b", 8, each) for each in (FREE, pinning))
    placement = found.placement
    assert 32768 < placement.capacity.context < free.placement.capacity.context
    assert frames_needed(placement.work.frames, placement.capacity) <= placement.top.frames
    for level in placement.growth.levels[:-1]:
        assert placement.at(found.level_for(level.frames + 1)).frames > level.frames
    with pytest.raises(BudgetError, match=r"cannot pin.*up to -c (\d+)") as refusal:
        planned("llama-8b", 8, pinning, ctx_size=131072)
    longest = int(str(refusal.value).split()[-1].rstrip("."))
    assert planned("llama-8b", 8, pinning, ctx_size=longest).placement.capacity.context == longest


def test_kernels_are_dealt_only_experts_that_they_can_read():
    def fetches(pinning):
        rates = replace(RATES, link=25e9, unpinned=20e9, cpu=10e9, cpu_many=2e9)
        dealing = planned("qwen3-30b-a3b", 10, pinning, rates, ctx_size=4096).dealing(1)
        return bool(dealing and dealing.waves)

    assert fetches(FREE) and fetches(Pinning(20 * GIB))
    assert not fetches(Pinning(GIB)) and not fetches(Pinning(math.inf, reaches=False))


def test_checkpoints_and_the_mailbox_come_before_weights():
    found = planned("qwen35-27b", 12, Pinning(GIB), ctx_size=32768)
    held = found.placement.capacity.checkpoints * checkpoint_bytes(found.placement.program)
    assert found.mailbox_rows and 0 < held <= GIB / 2
    assert 0 < found.rates.pinned < GIB - HEADROOM - held


@pytest.mark.parametrize("maps", [False, True])
def test_with_no_room_for_a_mailbox_the_cpu_is_left_out(maps):
    found = planned("llama-70b", 23, Pinning(0, reaches=False, maps=maps), ctx_size=4096)
    assert bool(found.top.mailbox_rows) == maps != ("--cpu-assist is off" in found.notices[0])


def test_spare_ram_is_no_reason_to_refuse_a_context():
    """The KV beyond VRAM can be pinned, though not the idle conversations that RAM has room for."""
    found = planned("llama-8b", 4, Pinning(6 * GIB), ctx_size=32768)
    assert found.placement.capacity.context == 32768
    assert reads_far_pages(found.placement, found.rates)
