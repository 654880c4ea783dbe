"""Whatever the family, the draft and the budget, the account is whole and within the budget."""

import random
import re
from collections import Counter
from dataclasses import replace

import pytest

from ntransformer.errors import BudgetError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.options.loading import Options
from ntransformer.planning.account import total
from ntransformer.planning.capacity import frames_needed
from ntransformer.planning.drafts import ModelDraft
from ntransformer.planning.growth import room
from ntransformer.planning.placement import Budget, Tier
from ntransformer.planning.planner import plan
from ntransformer.planning.schedule import schedule
from ntransformer.program.memory import RecurrentLayout
from ntransformer.program.ops import matrices
from tests.planning.models import GIB, described, hardware, needed, programs_of, with_draft_model
from tests.support.tiny import WITH_HEADS, write_tiny

FAMILIES = ("llama", "gpt-oss", "qwen3moe", "qwen35", "qwen35moe", "glm4moe", "inkling2_loop")
DRAFTS = ("none", "self", "head", "llama", "qwen35", "qwen3moe")
MIB = 1 << 20


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("account")
    files = {
        family: open_model(
            write_tiny(
                folder / f"{family}.gguf", family=family, context=20_000, head=family in WITH_HEADS
            )
        )
        for family in FAMILIES
    }
    return {family: programs_of(file.metadata, file.tensors) for family, file in files.items()}


def check(planned, machine):
    for level in range(planned.placement.top.level + 1):
        check_level(planned.at_level(level), machine)
    top = planned.placement.top
    assert room(top) >= frames_needed(top.work.frames, top.capacity)


def check_level(planned, machine):
    budget, lines = machine.budget, planned.account
    assert {line.memory for line in lines} <= budget.limits.keys()
    assert all(line.nbytes > 0 for line in lines)
    for memory, limit in budget.limits.items():
        assert total(lines, memory) <= limit

    # Counted again, from what the runtime is told to hold.
    second = [planned.draft.placement] if isinstance(planned.draft, ModelDraft) else []
    held = Counter({Tier.VRAM: budget.vram_overhead})
    for each in (planned.placement, *second):
        program, device = each.program, each.device_tier
        tensors = dict.fromkeys((*program.vectors, *each.draft_matrices), device)
        tensors |= dict.fromkeys(each.tables_in_ram, Tier.RAM)
        tensors |= {m: tier for op, tier in each.tiers.items() for m in matrices(program.ops[op])}
        for tensor, tier in tensors.items():
            held[tier] += tensor.nbytes
        held[device] += machine.workspace(program, each.capacity)
        held[device] += (each.frames - each.capacity.frames) * each.work.frames.nbytes
        held[Tier.RAM] += each.growth.far_frames * each.work.frames.nbytes
        held[Tier.VRAM] += each.link_ring
        held[Tier.RAM] += each.disk_ring
        held[Tier.RAM] += RecurrentLayout.of(program).checkpoint_bytes(each.capacity)
        for pool in each.experts:
            held[Tier.VRAM] += (pool.vram + pool.spare_vram) * pool.slot_bytes
            held[Tier.RAM] += (pool.ram + pool.spare_ram) * pool.slot_bytes
        drafting = {m for op in program.draft.ops for m in matrices(op)} if program.draft else ()
        assert all(tensors[matrix] == device for matrix in drafting)
    assert all(held[memory] <= total(lines, memory) for memory in budget.limits)
    assert planned.mailbox_rows <= planned.placement.mailbox_rows
    schedule(planned.placement, planned.offloaded_at(1))


@pytest.mark.parametrize(
    ("family", "draft"),
    [(f, d) for f in FAMILIES for d in DRAFTS if d != "head" or f in WITH_HEADS],
)
def test_every_plan_keeps_to_its_budget_or_names_one_that_works(tiny, family, draft):
    programs, draw = tiny[family], random.Random(f"{family} {draft}")
    if draft in FAMILIES:
        programs = replace(programs, draft_model=tiny[draft].model)
    for on_gpu in (False, True) * 3:
        options = Options(
            ctx_size=draw.choice([32, 256, None]),
            parallel=draw.choice([1, 3]),
            spec={"none": draw.choice(["off", "lookup"]), "head": "mtp"}.get(draft, "auto"),
            self_spec=draft == "self",
            draft_nodes=draw.choice([None, 5]) if draft != "self" else None,
            requant_q4k=not programs.model.experts and draw.random() < 0.3,
            max_vram_layers=draw.choice([None, None, 1]) if draft != "self" else None,
        )
        machine = hardware(1 if on_gpu else None, 1)
        roomy = plan(programs, machine, options)
        whole = needed(roomy, Tier.RAM) + needed(roomy, Tier.VRAM) - machine.budget.vram_overhead
        sizes = {"ram": int(whole * draw.uniform(0, 0.5 if on_gpu else 1.1))}
        if on_gpu:
            sizes |= {"vram": int(whole * draw.uniform(0.3, 1.1)) + MIB, "vram_overhead": MIB}
        refused = set()
        while True:
            machine = replace(machine, budget=Budget(**sizes))
            try:
                check(plan(programs, machine, options), machine)
                break
            except BudgetError as error:
                flag, least = re.search(r"works is --(v?ram) (\d+)MiB", str(error)).groups()
                assert flag not in refused or (flag == "ram" and "vram" in refused)
                assert int(least) * MIB > sizes[flag]
                sizes[flag] = int(least) * MIB
                refused.add(flag)


@pytest.mark.parametrize("ram", [8, 17, 30])
def test_a_drafts_table_takes_no_ram_from_the_experts(ram):
    machine = hardware(16, ram)
    programs = with_draft_model(described("qwen3-30b-a3b", "q8_0"))
    planned = plan(programs, machine, Options(draft_nodes=8))
    check(planned, machine)
    assert (planned.draft.placement.table_tier == Tier.RAM) == (ram == 30)
    assert ram == 30 or total(planned.account, Tier.RAM) > 0.99 * ram * GIB
