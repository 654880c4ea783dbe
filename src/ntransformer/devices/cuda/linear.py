"""Picks and sizes the kernels of a Linear op. The sizes mirror matvec.cu and matmul.cu."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from types import MappingProxyType

from ntransformer.devices.cuda.gpu import Kernel, Launch, Traits
from ntransformer.devices.cuda.workspace import TOKEN_TILE
from ntransformer.formats import quant
from ntransformer.formats.quant import QuantType
from ntransformer.formats.tensor import Tensor
from ntransformer.program.memory import align
from ntransformer.program.ops import Linear

MATVEC_TOKENS = 8
MATVEC_PIPELINES = ((16, 4), (16, 2), (12, 2), (8, 2))
"""Warps and stages, from the deepest to the smallest."""

FLOAT_MATVEC_PAIRS = 4
FLOAT_MATMUL_ROWS, FLOAT_MATMUL_TOKENS = 128, 64

TABLE_WORDS: Mapping[QuantType, int] = MappingProxyType(
    {
        quant.IQ1_S: 2048,
        quant.IQ1_M: 2048,
        quant.IQ2_XXS: 256 + 128,
        quant.IQ2_XS: 512 + 128,
        quant.IQ2_S: 1024 + 256,
        quant.IQ3_XXS: 256,
        quant.IQ3_S: 512,
    }
)
OFFSETS: Mapping[QuantType, int] = MappingProxyType(
    {quant.Q4_1: 1, quant.Q5_1: 1, quant.Q4_K: 1, quant.Q5_K: 1, quant.Q2_K: 2}
)

_PART = struct.Struct("<2Q6i")
_NO_PART = _PART.pack(0, 0, 0, 0, 2**31 - 1, 0, 0, 0)


@dataclass(frozen=True, slots=True)
class Tiling:
    row_warps: int
    token_warps: int
    row_tiles: int
    token_tiles: int
    stages: int
    blocks_per_sm: int
    teams: int = 1

    @property
    def rows(self) -> int:
        return 16 * self.row_warps * self.row_tiles

    @property
    def tokens(self) -> int:
        return 16 * self.token_warps * self.token_tiles

    @property
    def warps(self) -> int:
        return self.row_warps * self.token_warps * self.teams


TILINGS = (
    Tiling(4, 1, 1, 8, stages=2, blocks_per_sm=3),
    Tiling(4, 1, 1, 4, stages=2, blocks_per_sm=4),
    Tiling(2, 1, 1, 2, stages=2, blocks_per_sm=2, teams=4),
    Tiling(2, 1, 1, 1, stages=3, blocks_per_sm=2, teams=4),
)
"""From the most efficient to the one that makes the most warps."""

BUSY_WARPS = 7
"""On each SM. With fewer, a less efficient tiling is the quicker."""


@dataclass(frozen=True, slots=True)
class Buffers:
    """Addresses; 0 where the op has none."""

    src: int
    norm: int
    residual: int
    dst: int
    staged: int


@dataclass(frozen=True, slots=True)
class _Part:
    weight: Tensor
    up: Tensor | None
    column: int

    @property
    def rows(self) -> int:
        """Of weights, so twice the outputs if it is gated."""
        return self.weight.rows * (2 if self.up else 1)


@dataclass(frozen=True, slots=True)
class _Job:
    """The parts that share a launch."""

    parts: tuple[_Part, ...]
    dst_holds_gate: bool = False

    @property
    def types(self) -> list[QuantType]:
        return list(dict.fromkeys(part.weight.type for part in self.parts))

    @property
    def columns(self) -> int:
        return self.parts[0].weight.columns

    def kernel(self, name: str, *defines: tuple[str, int]) -> Kernel:
        names = (type.name for type in self.types)
        return Kernel(name, (*zip(("TYPE", "SECOND_TYPE"), names, strict=False), *defines))


@dataclass(frozen=True, slots=True)
class _Choice:
    kernel: Kernel
    blocks: Sequence[int]
    """For each part."""
    threads: int
    shared_bytes: int = 0
    token_blocks: int | None = None


STAGE = Kernel("stage")


def launches(
    op: Linear, tokens: int, buffers: Buffers, addresses: Mapping[str, int], traits: Traits
) -> Iterator[Launch]:
    staged = False
    for job in _jobs(op):
        choice = _choose(job, tokens, traits)
        arguments = _arguments(op, job, choice.blocks, tokens, buffers, addresses)
        if choice.kernel.name == "matmul" and not staged:
            staged = True
            yield Launch(STAGE, (tokens, 1, 1), 256, 32, arguments)
        blocks = sum(choice.blocks)
        grid = (blocks, 1, 1) if choice.token_blocks is None else (choice.token_blocks, blocks, 1)
        shared = choice.shared_bytes and max(
            choice.shared_bytes, _spreading(math.prod(grid), traits)
        )
        yield Launch(choice.kernel, grid, choice.threads, shared, arguments)


def kernels(op: Linear, most_tokens: int, traits: Traits) -> set[Kernel]:
    counts = {min(1 << power, most_tokens) for power in range(most_tokens.bit_length() + 1)}
    found = {_choose(job, count, traits).kernel for job in _jobs(op) for count in counts}
    return found | {STAGE} if any(kernel.name == "matmul" for kernel in found) else found


def _jobs(op: Linear) -> list[_Job]:
    if op.gated:
        gate, up = op.weights
        if gate.type == up.type:
            return [_Job((_Part(gate, up, 0),))]
        return [_Job((_Part(gate, None, 0),)), _Job((_Part(up, None, 0),), dst_holds_gate=True)]
    jobs: list[_Job] = []
    columns = accumulate((weight.rows for weight in op.weights), initial=0)
    for weight, column in zip(op.weights, columns, strict=False):
        part = _Part(weight, None, column)
        joined = _Job((*jobs[-1].parts, part)) if jobs else None
        most_types = 1 if joined and any(type.is_float for type in joined.types) else 2
        if joined and len(joined.parts) <= 3 and len(joined.types) <= most_types:
            jobs[-1] = joined
        else:
            jobs.append(_Job((part,)))
    return jobs


def _choose(job: _Job, tokens: int, traits: Traits) -> _Choice:
    unrolled = ("TOKENS", 1 if tokens == 1 else MATVEC_TOKENS)
    if job.types[0].is_float:
        if tokens <= MATVEC_TOKENS:
            blocks = _blocks(job, 2 * FLOAT_MATVEC_PAIRS)
            return _Choice(job.kernel("matvec_float", unrolled), blocks, 32 * FLOAT_MATVEC_PAIRS)
        blocks, token_blocks = _blocks(job, FLOAT_MATMUL_ROWS), -(-tokens // FLOAT_MATMUL_TOKENS)
        return _Choice(job.kernel("matmul_float"), blocks, 128, 0, token_blocks)
    matvec = _matvec(job, tokens, traits) if tokens <= MATVEC_TOKENS else None
    return matvec or _matmul(job, tokens, traits)


def _matvec(job: _Job, tokens: int, traits: Traits) -> _Choice | None:
    """None if the input leaves too little shared memory."""
    for warps, stages in MATVEC_PIPELINES:
        shared = max(_matvec_shared(t, job.columns, tokens, warps, stages) for t in job.types)
        if shared <= traits.shared_bytes:
            sizes = (("COLUMNS", job.columns), ("WARPS", warps), ("STAGES", stages))
            kernel = job.kernel("matvec", ("TOKENS", 1 if tokens == 1 else MATVEC_TOKENS), *sizes)
            return _Choice(kernel, _share_out(job, traits.multiprocessors), 32 * warps, shared)
    return None


def _spreading(blocks: int, traits: Traits) -> int:
    """Shared memory that keeps an SM from taking more than its share of the blocks.

    A kernel that starts early would crowd onto the SMs that fall free first.
    """
    share = -(-blocks // traits.multiprocessors)
    return traits.shared_bytes // (share + 1) + 1024 if traits.dependent_launch else 0


def _blocks(job: _Job, rows_per_block: int) -> list[int]:
    return [-(-part.rows // rows_per_block) for part in job.parts]


def _share_out(job: _Job, blocks: int) -> list[int]:
    """In proportion to bytes, so that all blocks end together."""
    sizes = [part.rows * part.weight.row_bytes for part in job.parts]
    shares = [max(1, round(blocks * size / sum(sizes))) for size in sizes]
    shares[0] = max(1, blocks - sum(shares[1:]))
    return [min(share, most) for share, most in zip(shares, _blocks(job, 2), strict=True)]


def _matvec_shared(type: QuantType, columns: int, tokens: int, warps: int, stages: int) -> int:
    warp_bytes = type.row_bytes(32 * 32)
    chunk = min(4, max(1, 1280 // warp_bytes)) * warp_bytes
    room = align(chunk + 16 - math.gcd(chunk, type.row_bytes(columns), 16), 16)
    squares = 4 * 32 * (1 if tokens == 1 else MATVEC_TOKENS)
    inputs = tokens * align(40 * columns // 32, 16)
    return 4 * TABLE_WORDS.get(type, 0) + squares + warps * stages * 2 * room + inputs


def _matmul(job: _Job, tokens: int, traits: Traits) -> _Choice:
    word_aligned = all(part.weight.row_bytes % 4 == 0 for part in job.parts)
    for tiling in TILINGS:
        blocks, token_blocks = _blocks(job, tiling.rows), -(-tokens // tiling.tokens)
        shared = max(_matmul_shared(type, tiling, word_aligned) for type in job.types)
        busy = sum(blocks) * token_blocks * tiling.warps >= BUSY_WARPS * traits.multiprocessors
        if busy and 2 * tokens > tiling.tokens and shared <= traits.shared_bytes:
            break
    kernel = job.kernel(
        "matmul",
        ("WORD_ALIGNED", int(word_aligned)),
        *((name.upper(), getattr(tiling, name)) for name in Tiling.__dataclass_fields__),
    )
    return _Choice(
        kernel,
        blocks,
        32 * tiling.warps,
        shared,
        token_blocks,
    )


def _matmul_shared(type: QuantType, tiling: Tiling, word_aligned: bool) -> int:
    slice_bytes = type.row_bytes(max(128, type.block_size))
    slices = tiling.stages if type.block_size == 32 else tiling.stages // 2 + 1
    alignment = max(
        4 if word_aligned and slice_bytes % 4 == 0 else 1, math.gcd(type.block_bytes, 16)
    )
    stride = 16 * (-(-(slice_bytes + 16 - alignment) // 16) | 1)
    inputs = tiling.stages * tiling.tokens * (144 + 16 * OFFSETS.get(type, 0))
    return (
        4 * TABLE_WORDS.get(type, 0) + 128 + tiling.teams * (slices * tiling.rows * stride + inputs)
    )


def _arguments(
    op: Linear,
    job: _Job,
    blocks: Sequence[int],
    tokens: int,
    buffers: Buffers,
    addresses: Mapping[str, int],
) -> bytes:
    """`Linear` of linear.cuh."""
    parts = [
        _PART.pack(
            addresses[part.weight.name],
            addresses[part.up.name] if part.up else 0,
            part.weight.rows,
            part.column,
            first_block,
            count,
            part.weight.type != job.types[0],
            0,
        )
        for part, count, first_block in zip(
            job.parts, blocks, accumulate(blocks, initial=0), strict=False
        )
    ]
    return b"".join(
        (
            struct.pack(
                "<5Q", buffers.src, buffers.norm, buffers.residual, buffers.dst, buffers.staged
            ),
            *parts,
            *[_NO_PART] * (3 - len(parts)),
            struct.pack(
                "<4ifi",
                job.columns,
                tokens,
                op.dst.width,
                job.dst_holds_gate,
                op.norm.epsilon if op.norm else 0,
                align(tokens, TOKEN_TILE),
            ),
        )
    )
