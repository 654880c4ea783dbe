"""Gives the memory of a draft model to the weights that it has kept off the device."""

from dataclasses import replace

from ntransformer.planning.experts import ExpertPool
from ntransformer.planning.placement import Tier, op_sizes, with_repeats
from ntransformer.planning.plan import Plan, make_plan
from ntransformer.planning.tiering import fill_groups
from ntransformer.program.ops import matrices
from ntransformer.program.rewrites import Requantized


def without_draft(plan: Plan) -> Plan:
    """Nothing moves but toward the device. What dense ops leave goes to a GPU's expert cache."""
    placement, room = plan.placement.at(0), plan.draft_bytes
    program, tiers = placement.program, dict(placement.tiers)
    sizes = {
        op: size
        for op, size in op_sizes(program).items()
        if not any(isinstance(matrix, Requantized) for matrix in matrices(program.ops[op]))
    }
    for tier in (Tier.DISK, Tier.RAM) if placement.on_gpu else (Tier.DISK,):
        there = {op: size for op, size in sizes.items() if tiers[op] == tier}
        for op in fill_groups(program.groups, there, room):
            tiers[op], room = placement.device_tier, room - sizes[op]
    gains = []
    for pool in placement.experts:
        more = min(pool.ram, room // pool.slot_bytes) if pool.spare_vram else 0
        room -= more * pool.slot_bytes
        gains.append(more)
    levels = tuple(
        level._replace(experts=tuple(map(_gaining, level.experts, gains)))
        for level in placement.growth.levels
    )
    pools = map(_gaining, placement.experts, gains)
    growth = replace(placement.growth, levels=levels)
    tiers = with_repeats(program, tiers)
    placement = replace(placement, tiers=tiers, experts=tuple(pools), growth=growth)
    placement = placement.at(plan.placement.level)
    plain = make_plan(placement, plan.rates, plan.cpu_assist, plan.assumed)
    why = "The draft model did not pay, and has given its memory to the weights."
    return replace(plain, why_no_draft=why, losses=plan.losses)


def _gaining(pool: ExpertPool, more: int) -> ExpertPool:
    return replace(
        pool, vram=pool.vram + more, ram=pool.ram - more, spare_ram=pool.spare_ram + more
    )
