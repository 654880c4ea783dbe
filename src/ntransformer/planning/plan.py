"""A placement, with where each row count is computed and how quickly."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ntransformer.planning.cost import Cost, Rates, choose_offloaded, cost, cpu_beats_link
from ntransformer.planning.drafts import ModelDraft, SelfDraft
from ntransformer.planning.experts import ExpertPool
from ntransformer.planning.placement import Placement, Tier
from ntransformer.program.memory import kv_bytes
from ntransformer.program.ops import Experts, Group, matrices

OFFLOAD_ROWS = (1, 2, 4, 8, 16, 32)
"""A batch uses the CPU's share for the first of these that holds it. Past them, there is none."""

SWAP_SHARE = 1 / 4
"""Of a pass, the time that the link may spend on trading experts. It takes RAM from the CPU."""


@dataclass(frozen=True, slots=True)
class Share:
    """The part of one group that lies in one tier."""

    kind: str
    layer: int | None
    tier: Tier
    nbytes: int
    assisted: bool


@dataclass(frozen=True, slots=True)
class Plan:
    """The three byte counts are weights only, and add up to the model."""

    vram_bytes: int
    ram_bytes: int
    disk_bytes: int
    predicted_decode_tok_s: float
    bottleneck: str
    placement: Placement = field(repr=False)
    rates: Rates = field(repr=False)
    assisted: Mapping[int, tuple[Group, ...]] = field(repr=False)
    """The groups that the CPU computes, for each of `OFFLOAD_ROWS`."""
    decode: Cost = field(repr=False)
    """Of a pass of one row."""
    assumed: tuple[str, ...] = field(default=(), repr=False)
    """The rates that were given or guessed instead of measured, which makes this a projection."""
    draft: ModelDraft | SelfDraft | None = field(default=None, repr=False)
    why_no_draft: str | None = field(default=None, repr=False)
    """If one was asked for and left out."""
    losses: tuple[str, ...] = field(default=(), repr=False)
    """What each lossy mode drops, a sentence or two for each."""
    cpu_takes_experts: bool = field(default=False, repr=False)
    """In a pass of few rows, those that the GPU lacks."""

    def most_swaps(self, pool: ExpertPool) -> int:
        """Between RAM and VRAM during one pass. Reads from the disk keep half of the spare RAM."""
        share = SWAP_SHARE * len(pool.ops) / len(self.placement.program.experts)
        affordable = share * self.decode.seconds * self.rates.link / (2 * pool.expert_bytes)
        spare_ram = pool.spare_ram // 2 if pool.disk else pool.spare_ram
        return int(min(max(1, affordable), pool.spare_vram, spare_ram))

    @property
    def draft_bytes(self) -> int:
        """Device memory that only drafting uses: a model with its KV and scratch, or stand-ins."""
        return self.draft.nbytes if self.draft else 0

    @property
    def kv_bytes(self) -> int:
        return kv_bytes(self.placement.program, self.placement.capacity)

    def offloaded_at(self, rows: int) -> tuple[Group, ...]:
        return next((groups for most, groups in self.assisted.items() if rows <= most), ())

    def shares(self) -> list[Share]:
        """The map of the tiers. Cached experts are shown as if spread evenly over the layers."""
        placement = self.placement
        dense = [
            Share(g.kind, g.layer, tier, placement.matrix_bytes(ops), g in self.offloaded_at(1))
            for g in placement.program.groups
            for tier in Tier
            if (ops := [op for op in g.ops if placement.tiers.get(op) == tier])
        ]
        layers = {op: g.layer for g in placement.program.groups for op in g.ops}
        numbers = {
            op.layer: layers[i]
            for i, op in enumerate(placement.program.ops)
            if isinstance(op, Experts)
        }
        experts = [
            Share(
                "experts",
                numbers[op.layer],
                tier,
                count * pool.expert_bytes // len(pool.ops),
                tier == Tier.RAM and self.cpu_takes_experts,
            )
            for pool in placement.experts
            for op in pool.ops
            for tier, count in zip(Tier, (pool.vram, pool.ram, pool.disk), strict=True)
            if count
        ]
        return dense + experts


def make_plan(
    placement: Placement, rates: Rates, cpu_assist: str = "auto", assumed: tuple[str, ...] = ()
) -> Plan:
    assisted = {
        rows: choose_offloaded(placement, rates, rows, forced=cpu_assist == "on" and rows == 1)
        for rows in (() if cpu_assist == "off" else OFFLOAD_ROWS)
    }
    decode = cost(placement, rates, assisted.get(1, ()))
    program = placement.program
    held = dict.fromkeys(program.vectors, placement.home) | {program.table: placement.table_tier}
    for op, tier in placement.tiers.items():
        held |= dict.fromkeys(matrices(program.ops[op]), tier)
    vram, ram, disk = (sum(t.nbytes for t in held if held[t] == tier) for tier in Tier)
    for pool in placement.experts:
        vram += pool.vram * pool.expert_bytes
        ram += pool.ram * pool.expert_bytes
        disk += pool.disk * pool.expert_bytes
    may_hand_off = placement.on_gpu and placement.caches_experts and cpu_assist != "off"
    return Plan(
        vram_bytes=vram,
        ram_bytes=ram,
        disk_bytes=disk,
        predicted_decode_tok_s=1 / decode.seconds,
        bottleneck=decode.bottleneck,
        placement=placement,
        rates=rates,
        assisted=assisted,
        decode=decode,
        assumed=assumed,
        cpu_takes_experts=may_hand_off and (cpu_assist == "on" or cpu_beats_link(rates)),
    )
