"""Picks the kernels of a Linear op, and packs their arguments."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, zip_longest
from types import MappingProxyType
from typing import NamedTuple

from ntransformer.devices.cuda import tilings
from ntransformer.devices.cuda.gpu import STRUCTS, Kernel, Launch, Traits
from ntransformer.devices.cuda.tilings import (
    NARROW_STEP_COLUMNS,
    NARROW_TOKENS,
    NarrowTiling,
    Tiling,
)
from ntransformer.devices.cuda.workspace import TOKEN_TILE
from ntransformer.formats.quant import F32, QuantType
from ntransformer.formats.tensor import Tensor
from ntransformer.program.memory import align
from ntransformer.program.ops import Activation, Linear

STAGE, STAGE_NARROW = Kernel("stage"), Kernel("stage_narrow")

_STAGE_FOR = MappingProxyType({"matmul": STAGE, "matmul_narrow": STAGE_NARROW})
_STAGE_NARROW_THREADS = STRUCTS.constants["STAGE_NARROW_THREADS"]
_STAGE_NARROW_ROOM = 2048
"""Shared memory that a narrow matmul leaves for the next op's staging to wait beside it."""

_NO_PART = STRUCTS.Part(first_block=2**31 - 1)


class Buffers(NamedTuple):
    """Addresses; 0 where the op has none."""

    src: int
    norm: int
    residual: int
    dst: int
    staged: int


@dataclass(frozen=True, slots=True)
class Part:
    weight: Tensor
    bias: Tensor | None = None
    multiplier: Tensor | None = None
    up: "Part | None" = None
    column: int = 0

    @property
    def rows(self) -> int:
        """Of weights, so twice the outputs if it is gated."""
        return self.weight.rows * (2 if self.up else 1)


@dataclass(frozen=True, slots=True)
class Job:
    """The parts that share a launch. Jobs that split alike are equal, whatever the weights."""

    parts: tuple[Part, ...] = field(compare=False)
    activation: Activation = Activation.SILU
    dst_holds_gate: bool = False
    sizes: tuple[tuple[int, int, int, bool], ...] = field(init=False)
    multiplied: bool = field(init=False)

    def __post_init__(self) -> None:
        sizes = [(p.weight.type.code, p.rows, self.columns, bool(p.up)) for p in self.parts]
        object.__setattr__(self, "sizes", tuple(sizes))
        multiplied = any(p.multiplier or (p.up and p.up.multiplier) for p in self.parts)
        object.__setattr__(self, "multiplied", multiplied)

    @property
    def types(self) -> list[QuantType]:
        return list(dict.fromkeys(part.weight.type for part in self.parts))

    @property
    def columns(self) -> int:
        return self.parts[0].weight.columns

    def kernel(self, name: str, *defines: tuple[str, int | str]) -> Kernel:
        names = (type.name for type in self.types)
        if self.activation != Activation.SILU:
            defines += (("ACTIVATION", self.activation.name),)
        if self.multiplied:
            defines += (("MULTIPLIED", 1),)
        return Kernel(name, (*zip(("TYPE", "SECOND_TYPE"), names, strict=False), *defines))

    def blocks(self, rows_per_block: int) -> list[int]:
        return [-(-part.rows // rows_per_block) for part in self.parts]


@dataclass(frozen=True, slots=True)
class Split:
    kernel: Kernel
    blocks: Sequence[int]
    """For each part."""
    threads: int
    shared_bytes: int = 0
    token_blocks: int = 1

    @property
    def grid(self) -> tuple[int, int, int]:
        """With many rows the tokens go first, so that blocks of the same weights run together."""
        sizes = (sum(self.blocks), self.token_blocks)
        x, y = reversed(sizes) if self.kernel.name in ("matmul", "matmul_float") else sizes
        return x, y, 1


def launches(
    op: Linear, tokens: int, buffers: Buffers, addresses: Mapping[str, int], traits: Traits
) -> Iterator[Launch]:
    staged = None
    for job in _jobs(op):
        split = _split(job, tokens, traits)
        staging = _STAGE_FOR.get(split.kernel.name)
        narrowed = staging == STAGE_NARROW
        padded = tilings.narrow_padding(tokens) if narrowed else align(tokens, TOKEN_TILE)
        packed = arguments(
            job,
            split,
            addresses,
            **buffers._asdict(),
            tokens=tokens,
            padded_tokens=padded,
            dst_width=op.dst.width,
            epsilon=op.norm.epsilon if op.norm else 0,
            scale=op.scale,
        )
        if staging and staging != staged:
            staged = staging
            yield _stage_narrow(job, padded, packed) if narrowed else stage(tokens, packed)
        spreading = traits.spreading(math.prod(split.grid))
        shared = split.shared_bytes and max(split.shared_bytes, spreading)
        yield Launch(split.kernel, split.grid, split.threads, shared, packed)


def kernels(op: Linear, most_tokens: int, traits: Traits) -> set[Kernel]:
    counts = {min(1 << power, most_tokens) for power in range(most_tokens.bit_length() + 1)}
    found = {_split(job, count, traits).kernel for job in _jobs(op) for count in counts}
    return found | {_STAGE_FOR[kernel.name] for kernel in found if kernel.name in _STAGE_FOR}


def stage(tokens: int, packed: bytes) -> Launch:
    return Launch(STAGE, (tokens, 1, 1), 256, 32, packed)


def gated_jobs(gate: Part, up: Part, activation: Activation) -> list[Job]:
    if gate.weight.type == up.weight.type:
        return [Job((replace(gate, up=up),), activation)]
    return [Job((gate,)), Job((up,), activation, dst_holds_gate=True)]


def matvec(job: Job, blocks: int, traits: Traits) -> Split | None:
    """For one row. None if the input leaves too little shared memory."""
    if job.types[0].is_float:
        return _matvec_float(job, 1)
    for warps, stages, copies in tilings.matvec_pipelines(job.types):
        shared = max(
            tilings.matvec_shared(type, job.columns, warps, stages, copies) for type in job.types
        )
        if shared <= traits.shared_bytes:
            sizes = (("COLUMNS", job.columns), ("WARPS", warps), ("STAGES", stages))
            memory = (("TABLE_COPIES", copies), ("CHUNK_BYTES", tilings.CHUNK_BYTES))
            kernel = job.kernel("matvec", *sizes, *memory)
            return Split(kernel, _share_out(job, blocks), 32 * warps, shared)
    return None


def matmul(job: Job, tiling: Tiling, tokens: int) -> Split:
    word_aligned = all(part.weight.row_bytes % 4 == 0 for part in job.parts)
    kernel = job.kernel("matmul", ("WORD_ALIGNED", int(word_aligned)), *_macros(tiling))
    shared = max(tilings.matmul_shared(type, tiling, word_aligned) for type in job.types)
    token_blocks = -(-tokens // tiling.tokens)
    return Split(kernel, job.blocks(tiling.rows), 32 * tiling.warps, shared, token_blocks)


def arguments(job: Job, split: Split, addresses: Mapping[str, int], **members: float) -> bytes:
    """`Linear` of linear.cuh, given the members that the job does not settle."""

    def address(tensor: Tensor | None) -> int:
        return addresses[tensor.name] if tensor else 0

    parts = [
        STRUCTS.Part(
            weights=address(part.weight),
            up=address(part.up.weight if part.up else None),
            bias=address(part.bias),
            up_bias=address(part.up.bias if part.up else None),
            multiplier=address(part.multiplier),
            up_multiplier=address(part.up.multiplier if part.up else None),
            rows=part.weight.rows,
            dst_column=part.column,
            first_block=first_block,
            blocks=count,
            is_second_type=part.weight.type != job.types[0],
        )
        for part, count, first_block in zip(
            job.parts, split.blocks, accumulate(split.blocks, initial=0), strict=False
        )
    ]
    return bytes(
        STRUCTS.Linear(
            parts=(*parts, _NO_PART, _NO_PART)[:3],
            columns=job.columns,
            dst_holds_gate=job.dst_holds_gate,
            **members,
        )
    )


def _jobs(op: Linear) -> list[Job]:
    parts = [Part(*each) for each in zip_longest(op.weights, op.biases, op.multipliers)]
    if op.activation:
        gate, up = parts
        return gated_jobs(gate, up, op.activation)
    jobs: list[Job] = []
    columns = accumulate((weight.rows for weight in op.weights), initial=0)
    for part in (replace(each, column=at) for each, at in zip(parts, columns, strict=False)):
        joined = Job((*jobs[-1].parts, part)) if jobs else None
        most_types = 1 if joined and any(type.is_float for type in joined.types) else 2
        if joined and len(joined.parts) <= 3 and len(joined.types) <= most_types:
            jobs[-1] = joined
        else:
            jobs.append(Job((part,)))
    return jobs


@lru_cache(1024)
def _split(job: Job, tokens: int, traits: Traits) -> Split:
    if tokens == 1 and (one := matvec(job, traits.multiprocessors, traits)):
        return one
    if tokens <= NARROW_TOKENS:
        return (_narrow_float if job.types[0].is_float else _narrow)(job, tokens, traits)
    if job.types[0].is_float:
        blocks = job.blocks(tilings.FLOAT_MATMUL_ROWS)
        token_blocks = -(-tokens // tilings.FLOAT_MATMUL_TOKENS)
        is_router = job.types == [F32] and sum(blocks) <= tilings.ROUTER_BLOCKS
        if is_router and 3 * sum(blocks) * token_blocks <= traits.multiprocessors:
            # So few blocks would each go through a whole row alone, while most SMs stand idle.
            narrow = _matvec_float(job, NARROW_TOKENS)
            return replace(narrow, token_blocks=-(-tokens // NARROW_TOKENS))
        return Split(job.kernel("matmul_float"), blocks, 128, 0, token_blocks)
    for tiling in tilings.TILINGS:
        split = matmul(job, tiling, tokens)
        warps = math.prod(split.grid) * tiling.warps
        busy = warps >= tilings.BUSY_WARPS * traits.multiprocessors
        if busy and 2 * tokens > tiling.tokens and split.shared_bytes <= traits.shared_bytes:
            break
    return split


def _narrow(job: Job, tokens: int, traits: Traits) -> Split:
    for tiling in tilings.narrow_tilings(job.types, tokens):
        shared = max(tilings.narrow_shared(type, job.columns, tiling) for type in job.types)
        if shared + _STAGE_NARROW_ROOM <= traits.shared_bytes:
            break
    kernel = job.kernel("matmul_narrow", ("COLUMNS", job.columns), *_macros(tiling))
    return Split(kernel, _share_out(job, traits.multiprocessors), 32 * tiling.warps, shared)


def _stage_narrow(job: Job, padded_tokens: int, packed: bytes) -> Launch:
    grid = (-(-job.columns // NARROW_STEP_COLUMNS), padded_tokens, 1)
    # It uses no shared memory, but must ask for some to run beside kernels that do.
    return Launch(STAGE_NARROW, grid, _STAGE_NARROW_THREADS, 16, packed)


def _narrow_float(job: Job, tokens: int, traits: Traits) -> Split:
    """A matrix that leaves SMs idle, as a router does, is better read once for each token."""
    apart = replace(_matvec_float(job, 1), token_blocks=tokens)
    return (
        apart if sum(apart.blocks) < traits.multiprocessors else _matvec_float(job, NARROW_TOKENS)
    )


def _matvec_float(job: Job, tokens: int) -> Split:
    pairs = tilings.FLOAT_MATVEC_PAIRS
    return Split(job.kernel("matvec_float", ("TOKENS", tokens)), job.blocks(2 * pairs), 32 * pairs)


def _macros(tiling: Tiling | NarrowTiling) -> list[tuple[str, int]]:
    return [(name.upper(), value) for name, value in asdict(tiling).items()]


def _share_out(job: Job, blocks: int) -> list[int]:
    """In proportion to bytes, so that all blocks end together."""
    sizes = [part.rows * part.weight.row_bytes for part in job.parts]
    shares = [max(1, round(blocks * size / sum(sizes))) for size in sizes]
    shares[0] = max(1, blocks - sum(shares[1:]))
    return [min(share, most) for share, most in zip(shares, job.blocks(2), strict=True)]
