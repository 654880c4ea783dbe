"""Picks the kernels of a Linear op, and packs their arguments."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from typing import NamedTuple

from ntransformer.devices.cuda import tilings
from ntransformer.devices.cuda.gpu import STRUCTS, Kernel, Launch, Traits
from ntransformer.devices.cuda.tilings import MATVEC_TOKENS, Tiling
from ntransformer.devices.cuda.workspace import TOKEN_TILE
from ntransformer.formats.quant import QuantType
from ntransformer.formats.tensor import Tensor
from ntransformer.program.memory import align
from ntransformer.program.ops import Linear

STAGE = Kernel("stage")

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
    up: "Part | None" = None
    column: int = 0

    @property
    def rows(self) -> int:
        """Of weights, so twice the outputs if it is gated."""
        return self.weight.rows * (2 if self.up else 1)


@dataclass(frozen=True, slots=True)
class Job:
    """The parts that share a launch."""

    parts: tuple[Part, ...]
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

    def blocks(self, rows_per_block: int) -> list[int]:
        return [-(-part.rows // rows_per_block) for part in self.parts]


@dataclass(frozen=True, slots=True)
class Split:
    kernel: Kernel
    blocks: Sequence[int]
    """For each part."""
    threads: int
    shared_bytes: int = 0
    token_blocks: int | None = None


def launches(
    op: Linear, tokens: int, buffers: Buffers, addresses: Mapping[str, int], traits: Traits
) -> Iterator[Launch]:
    staged = False
    for job in _jobs(op):
        split = _split(job, tokens, traits)
        packed = arguments(
            job,
            split,
            addresses,
            **buffers._asdict(),
            tokens=tokens,
            padded_tokens=align(tokens, TOKEN_TILE),
            dst_width=op.dst.width,
            epsilon=op.norm.epsilon if op.norm else 0,
            scale=op.scale,
            activation=op.activation or 0,
        )
        if split.kernel.name == "matmul" and not staged:
            staged = True
            yield stage(tokens, packed)
        blocks = sum(split.blocks)
        grid = (blocks, 1, 1) if split.token_blocks is None else (split.token_blocks, blocks, 1)
        shared = split.shared_bytes and max(split.shared_bytes, _spreading(math.prod(grid), traits))
        yield Launch(split.kernel, grid, split.threads, shared, packed)


def kernels(op: Linear, most_tokens: int, traits: Traits) -> set[Kernel]:
    counts = {min(1 << power, most_tokens) for power in range(most_tokens.bit_length() + 1)}
    found = {_split(job, count, traits).kernel for job in _jobs(op) for count in counts}
    return found | {STAGE} if any(kernel.name == "matmul" for kernel in found) else found


def stage(tokens: int, packed: bytes) -> Launch:
    return Launch(STAGE, (tokens, 1, 1), 256, 32, packed)


def gated_jobs(gate: Part, up: Part) -> list[Job]:
    if gate.weight.type == up.weight.type:
        return [Job((Part(gate.weight, gate.bias, up),))]
    return [Job((gate,)), Job((up,), dst_holds_gate=True)]


def matvec(job: Job, tokens: int, blocks: int, traits: Traits) -> Split | None:
    """None if the input leaves too little shared memory."""
    unrolled = ("TOKENS", 1 if tokens == 1 else MATVEC_TOKENS)
    if job.types[0].is_float:
        pairs = tilings.FLOAT_MATVEC_PAIRS
        return Split(job.kernel("matvec_float", unrolled), job.blocks(2 * pairs), 32 * pairs)
    for warps, stages, copies in tilings.matvec_pipelines(job.types):
        shared = max(
            tilings.matvec_shared(type, job.columns, tokens, warps, stages, copies)
            for type in job.types
        )
        if shared <= traits.shared_bytes:
            sizes = (("COLUMNS", job.columns), ("WARPS", warps), ("STAGES", stages))
            memory = (("TABLE_COPIES", copies), ("CHUNK_BYTES", tilings.CHUNK_BYTES))
            kernel = job.kernel("matvec", unrolled, *sizes, *memory)
            return Split(kernel, _share_out(job, blocks), 32 * warps, shared)
    return None


def matmul(job: Job, tiling: Tiling, tokens: int) -> Split:
    word_aligned = all(part.weight.row_bytes % 4 == 0 for part in job.parts)
    kernel = job.kernel(
        "matmul",
        ("WORD_ALIGNED", int(word_aligned)),
        *((name.upper(), getattr(tiling, name)) for name in Tiling.__dataclass_fields__),
    )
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
    if op.gated:
        return gated_jobs(*map(Part, op.weights))
    jobs: list[Job] = []
    columns = accumulate((weight.rows for weight in op.weights), initial=0)
    for (weight, bias), column in zip(zip_longest(op.weights, op.biases), columns, strict=False):
        part = Part(weight, bias, column=column)
        joined = Job((*jobs[-1].parts, part)) if jobs else None
        most_types = 1 if joined and any(type.is_float for type in joined.types) else 2
        if joined and len(joined.parts) <= 3 and len(joined.types) <= most_types:
            jobs[-1] = joined
        else:
            jobs.append(Job((part,)))
    return jobs


def _split(job: Job, tokens: int, traits: Traits) -> Split:
    if tokens <= MATVEC_TOKENS and (few := matvec(job, tokens, traits.multiprocessors, traits)):
        return few
    if job.types[0].is_float:
        blocks = job.blocks(tilings.FLOAT_MATMUL_ROWS)
        token_blocks = -(-tokens // tilings.FLOAT_MATMUL_TOKENS)
        return Split(job.kernel("matmul_float"), blocks, 128, 0, token_blocks)
    for tiling in tilings.TILINGS:
        split = matmul(job, tiling, tokens)
        warps = sum(split.blocks) * (split.token_blocks or 1) * tiling.warps
        busy = warps >= tilings.BUSY_WARPS * traits.multiprocessors
        if busy and 2 * tokens > tiling.tokens and split.shared_bytes <= traits.shared_bytes:
            break
    return split


def _spreading(blocks: int, traits: Traits) -> int:
    """Shared memory that keeps an SM from taking more than its share of the blocks.

    A kernel that starts early would crowd onto the SMs that fall free first.
    """
    share = -(-blocks // traits.multiprocessors)
    return traits.shared_bytes // (share + 1) + 1024 if traits.dependent_launch else 0


def _share_out(job: Job, blocks: int) -> list[int]:
    """In proportion to bytes, so that all blocks end together."""
    sizes = [part.rows * part.weight.row_bytes for part in job.parts]
    shares = [max(1, round(blocks * size / sum(sizes))) for size in sizes]
    shares[0] = max(1, blocks - sum(shares[1:]))
    return [min(share, most) for share, most in zip(shares, job.blocks(2), strict=True)]
