"""The one cost model: the time of a step, and the share of it that the CPU should take."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ntransformer.planning.capacity import frames_needed
from ntransformer.planning.growth import stage_frames
from ntransformer.planning.misses import Dealing, expert_cost
from ntransformer.planning.pinning import as_copied
from ntransformer.planning.placement import Placement, Tier
from ntransformer.planning.rates import KERNEL_SECONDS, Rates
from ntransformer.planning.tiering import spread
from ntransformer.planning.work import Attending, Work
from ntransformer.program.batch import PAGE_SIZE
from ntransformer.program.ops import Group

STEP_SECONDS, SERVING_SECONDS = 2e-4, 3e-4
"""The host's own work for a GPU's step, and what starting the CPU on its misses adds to that."""

FFN_HAND_OFF_SECONDS = 2.5e-4
"""Passing activations to the CPU and back, and starting both again from cold caches."""

ATTENTION_QUERIES, RECURRENT_ROWS = 90, 4
"""So many more queries of a key take a GPU as long as reading it again, and so many more rows of
a sequence as long as reading its states. Attention never multiplies faster than a matmul."""

DELTA_ROW_SECONDS, DIVIDED_ROW_SECONDS, DIVIDED_ROWS = 7e-7, 3e-7, 32
"""A sequence's rows go through a recurrent layer one after the other, however idle the card is.
From so many on, more of the card takes part."""

MERGE_SECONDS, MERGED_DEPTH = 1e-7, 16_384
"""For each value of a head, what a layer takes to merge the ranges of keys that a few rows are
split into. At that depth they fill the card."""

WIDENING = 1.22
"""What many queries take with Q8_0 KV. One takes as long as with F16."""

FAR_LINK = 25e9
"""The link's rate if the weights gave no cause to measure it."""

WORTHWHILE = 0.96
"""Unless asked for, offloading must cut the time to this share: it occupies every core."""

NEARLY = 1.02
"""Row counts share one choice of groups while it costs no more than this. Each other choice has
graphs of its own, and changing to it restarts the stream."""


class Step(NamedTuple):
    rows: int = 1
    depth: int = 0
    """The tokens that each sequence has already, on average."""
    sequences: int = 1


@dataclass(frozen=True, slots=True)
class Cost:
    seconds: float
    floor_seconds: float
    """If moving weights were all there is to do: the ceiling that a benchmark is held against."""
    bottleneck: str
    """The busiest pipe: "vram", "link", "cpu" or "disk"."""
    link_bytes: int
    cpu_bytes: int
    disk_bytes: int
    slack: float = 0.0
    """What may come before the pass and not delay its end, as a ring is filled meanwhile."""


def cost(
    placement: Placement,
    rates: Rates,
    offloaded: Collection[Group] = (),
    rows: int = 1,
    *,
    depth: int = 0,
    sequences: int = 1,
    dealing: Dealing | None = None,
) -> Cost:
    """Of a pass. With no `dealing`, every expert that a GPU lacks crosses the link."""
    work, step, rates = placement.work, Step(rows, depth, sequences), as_copied(placement, rates)
    shares = [placement.matrix_bytes(group.ops) for group in offloaded]
    dense = _dense(placement, rates, step, shares, far_bytes(placement, step))
    return _with_experts(dense, placement, work, rates, step, dealing)


def frames_read(placement: Placement, step: Step) -> int:
    """By a pass whose sequences share no page."""
    layout, sequences = placement.work.frames, min(step.sequences, step.rows)
    rows = -(-step.rows // sequences)
    most, windows = frames_needed(layout, placement.capacity), placement.capacity.windows
    most += layout.windowed * windows.beyond if windows else 0
    return min(most, sequences * layout.frames_read(step.depth + rows, rows))


def far_bytes(placement: Placement, step: Step) -> int:
    """Of the KV that a pass reads, what lies in RAM beside a GPU."""
    far = max(0, frames_read(placement, step) - placement.frames) if placement.on_gpu else 0
    layout = placement.work.frames
    return (far + stage_frames(layout, far)) * layout.nbytes


def far_rate(rates: Rates) -> float:
    return rates.link if rates.link < math.inf else FAR_LINK


def draft_cost(
    placement: Placement, work: Work, rates: Rates, step: Step, dealing: Dealing | None
) -> Cost:
    """Of a step of the `work` of `placement.program.draft`, whose matrices are all resident."""
    on_gpu, rates = placement.on_gpu, as_copied(placement, rates)
    rate = rates.gpu_at(step.rows, work.weights_per_byte) if on_gpu else rates.cpu_at(step.rows)
    seconds = work.matrix_bytes / rate + _beside_weights(work, rates, step, on_gpu)
    layers = sum(each.token_bytes for each in work.attending) * PAGE_SIZE
    seconds += (
        far_bytes(placement, step) * layers / max(1, work.frames.page_bytes) / far_rate(rates)
    )
    dense = Cost(seconds, seconds, "vram" if on_gpu else "cpu", 0, 0, 0)
    return _with_experts(dense, placement, work, rates, step, dealing)


def offloadable(placement: Placement) -> list[Group]:
    """The FFN groups that lie wholly in RAM, beside a GPU."""
    return [
        group
        for group in placement.program.groups
        if placement.on_gpu
        and group.kind == "ffn"
        and all(placement.tiers.get(op, Tier.RAM) == Tier.RAM for op in group.ops)
    ]


def choose_offloaded(
    placement: Placement,
    rates: Rates,
    rows: int,
    *,
    forced: bool = False,
    known: Sequence[tuple[Group, ...]] = (),
) -> tuple[Group, ...]:
    """The evenly spaced groups whose going to the CPU makes a pass of `rows` quickest.

    One of the `known` choices is taken if it is nearly as quick.
    None if the CPU's rate is unknown, as it is to a plan that borrows a resident one's rates.
    """
    groups, rates = offloadable(placement), as_copied(placement, rates)
    if not groups or rates.cpu == math.inf:
        return ()
    sizes = [placement.matrix_bytes(group.ops) for group in groups]

    def seconds(choice: Sequence[int]) -> float:
        return _dense(placement, rates, Step(rows), [sizes[index] for index in choice]).seconds

    best = min(_even_choices(len(groups)), key=seconds)
    worthwhile = forced or seconds(best) < WORTHWHILE * seconds(())
    best = best if worthwhile else ()
    for choice in known:
        if seconds([groups.index(group) for group in choice]) <= NEARLY * seconds(best):
            return choice
    return tuple(groups[index] for index in best)


@cache
def _even_choices(groups: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(spread([1] * groups, count)) for count in range(1, groups + 1))


def _beside_weights(work: Work, rates: Rates, step: Step, on_gpu: bool) -> float:
    """Launches, and going through each sequence's KV and recurrent states."""
    sequences = min(step.sequences, step.rows)
    rows = step.rows / sequences
    seconds = sum(_attending(each, rates, step, on_gpu) for each in work.attending)
    if not on_gpu:
        return seconds + sequences * work.state_bytes * (1 + rows) / rates.cpu
    states = sequences * work.state_bytes / rates.vram
    if rows < DIVIDED_ROWS:
        further_row = max(states / RECURRENT_ROWS, work.delta_rules * DELTA_ROW_SECONDS)
    else:
        further_row = sequences * work.delta_rules * DIVIDED_ROW_SECONDS
    seconds += 2 * states + (rows - 1) * further_row
    return seconds + work.kernels * KERNEL_SECONDS + STEP_SECONDS


def _attending(layers: Attending, rates: Rates, step: Step, on_gpu: bool) -> float:
    sequences = min(step.sequences, step.rows)
    rows = step.rows / sequences
    if on_gpu:
        # Two bytes of a key or a value are one product for each query.
        query = max(1 / (ATTENTION_QUERIES * rates.vram), 1 / (2 * rates.arithmetic))
        query *= WIDENING if layers.token_bytes < layers.widened_bytes else 1
        token = layers.widened_bytes * (1 / rates.vram + (rows - 1) * layers.queries * query)
    else:
        token = layers.token_bytes / rates.cpu_at(rows * layers.queries)
    seen = layers.kv.visible(step.depth + int(rows - 1) // 2)
    merging = layers.layers * layers.kv.value_size * MERGE_SECONDS * min(1, seen / MERGED_DEPTH)
    return sequences * seen * token + merging * on_gpu


def _dense(
    placement: Placement, rates: Rates, step: Step, offloaded: Sequence[int], far: int = 0
) -> Cost:
    """`offloaded` has the bytes of each group that the CPU takes."""
    held, on_gpu, cpu_rate = placement.tier_bytes, placement.on_gpu, rates.cpu_at(step.rows)
    total, disk_bytes = sum(held.values()), held[Tier.DISK]
    cpu_bytes = sum(offloaded) if on_gpu else total
    link_bytes = held[Tier.RAM] + disk_bytes - cpu_bytes if on_gpu else 0
    gpu = (total - cpu_bytes) / rates.gpu_at(step.rows, placement.work.weights_per_byte)
    cpu = cpu_bytes / cpu_rate
    link, disk = link_bytes / rates.link, disk_bytes / rates.disk
    floor = max((total - cpu_bytes) / rates.vram + cpu_bytes / rates.ram, link, disk)
    # Both go slower for as long as both run.
    together = min(link / rates.link_share, cpu / rates.cpu_share)
    link += together * (1 - rates.link_share)
    cpu += together * (1 - rates.cpu_share)
    if link_bytes:
        # While the CPU has a group the GPU frees no slot, so the link stops once its ring is full.
        filling = placement.link_ring / rates.link
        link += sum(max(0.0, size / cpu_rate - filling) for size in offloaded)
    # The GPU and the CPU take turns, since each needs the other's result.
    compute = gpu + cpu + len(offloaded) * FFN_HAND_OFF_SECONDS
    compute += _beside_weights(placement.work, rates, step, on_gpu)
    # Attention waits for its far pages, and the ring for the link meanwhile.
    compute, link = compute + far / far_rate(rates), link + far / far_rate(rates)
    pipes = {"cpu" if cpu > gpu else "vram": compute, "link": link, "disk": disk}
    bottleneck = max(pipes, key=pipes.__getitem__)
    # With no GPU the cores serve the reads too, so only about half of the shorter job is hidden.
    seconds = pipes[bottleneck] + (0 if on_gpu else min(cpu, disk) / 2)
    ahead = {"link": placement.link_ring / rates.link, "disk": placement.disk_ring / rates.disk}
    slack = min(ahead.get(bottleneck, 0.0), pipes[bottleneck] - compute)
    return Cost(seconds, floor, bottleneck, link_bytes + far, cpu_bytes, disk_bytes, slack)


def _with_experts(
    dense: Cost, placement: Placement, work: Work, rates: Rates, step: Step, dealing: Dealing | None
) -> Cost:
    """They are chosen too late to be copied ahead, so their time adds to that of the rest."""
    if not work.expert_layers:
        return dense
    own = expert_cost(placement, work.expert_layers, rates, step.rows, dealing)
    hits, disk = own.vram / rates.vram, (dense.disk_bytes + own.disk) / rates.disk
    floor = max(hits, own.cpu / rates.ram, own.link / rates.link)
    floor = max(dense.floor_seconds, floor) if own.overlapped else dense.floor_seconds + floor
    pipe = "cpu" if own.cpu > own.link else "link" if own.link else "vram"
    seconds = dense.seconds + own.seconds + (SERVING_SECONDS if dealing else 0)
    bottleneck = pipe if own.seconds > max(dense.seconds, hits) else dense.bottleneck
    if own.overlapped:
        bottleneck = "link" if own.overlapped > seconds else dense.bottleneck
        seconds = _beside_copies(seconds, own.overlapped, work, rates, step)
    return Cost(
        # Reads start a layer early at best, so only about half of the shorter job is hidden.
        max(seconds, disk) + min(seconds, own.disk / rates.disk) / 2,
        max(floor, disk),
        "disk" if disk > seconds else bottleneck,
        dense.link_bytes + round(own.link),
        dense.cpu_bytes + round(own.cpu),
        dense.disk_bytes + round(own.disk),
    )


def _beside_copies(seconds: float, copies: float, work: Work, rates: Rates, step: Step) -> float:
    """The link runs only a layer ahead, so a long attention hides no other layer's copies."""
    full = [each for each in work.attending if not each.kv.window]
    attending = sum(_attending(each, rates, step, True) for each in full)
    share = min(1, sum(each.layers for each in full) / len(work.expert_layers))
    rest = seconds - attending
    return max(share * rest + attending, share * copies) + (1 - share) * max(rest, copies)
