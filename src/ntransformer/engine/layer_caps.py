"""Holds a tier to so many layers' worth of weights, whatever room it has."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ntransformer.planning.placement import (
    RING_DEPTH,
    DeviceMemory,
    Placement,
    Tier,
    op_sizes,
    settle,
    spread,
)


def cap_layers(placement: Placement, in_vram: int | None, in_ram: int | None) -> Placement:
    """What is over a cap moves a tier down, and the room that it leaves pays for its ring."""
    program, sizes = placement.program, op_sizes(placement.program)
    if in_vram is not None and placement.on_gpu:
        moved = _excess(placement, sizes, Tier.VRAM, in_vram)
        kept = frozenset(placement.ops_in(Tier.VRAM)) - moved
        home = DeviceMemory(
            placement.capacity, kept, _ring(placement.link_ring, sizes, moved), room=0
        )
        placement = settle(program, placement.budget, home, placement.workspace)
    if in_ram is not None:
        moved = _excess(placement, sizes, Tier.RAM, in_ram)
        placement = replace(
            placement,
            tiers={op: Tier.DISK if op in moved else tier for op, tier in placement.tiers.items()},
            disk_ring=_ring(placement.disk_ring, sizes, moved),
        )
    return placement


def _excess(placement: Placement, sizes: Mapping[int, int], tier: Tier, layers: int) -> set[int]:
    groups = [group for group in placement.program.groups if group.layer is not None]
    body = [op for group in groups for op in group.ops if op in sizes]
    room = layers * sum(sizes[op] for op in body) // max(1, len({g.layer for g in groups}))
    held = [op for op in body if placement.tiers[op] == tier]
    return set(held) - {held[index] for index in spread([sizes[op] for op in held], room)}


def _ring(ring: int, sizes: Mapping[int, int], moved: Collection[int]) -> int:
    largest = max((sizes[op] for op in moved), default=0)
    return max(ring, min(RING_DEPTH * largest, ring + sum(sizes[op] for op in moved)))
