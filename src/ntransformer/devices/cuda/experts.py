"""The launches of an Experts op: the kernels of Linear, finding their weights in a pointer table.

Which kernels run depends on the row count alone, never on which experts are at hand.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ntransformer.devices.cuda import linear
from ntransformer.devices.cuda.gpu import Kernel, Launch, Traits
from ntransformer.devices.cuda.tilings import EXPERT_TILINGS, NARROW_TOKENS, Tiling
from ntransformer.devices.cuda.workspace import expert_tiles
from ntransformer.program.ops import Experts

SORT = Kernel("sort_choices")
SORT_THREADS = 512
DOWN = 2


class Buffers(NamedTuple):
    src: int
    choices: int
    hidden: int
    dst: int
    staged: int
    sorted: int


def launches(
    op: Experts,
    rows: int,
    buffers: Buffers,
    table: int,
    addresses: Mapping[str, int],
    traits: Traits,
) -> Iterator[Launch]:
    choices, tiling = rows * op.used, _tiling(op, rows)
    tiles = expert_tiles(op, rows, tiling.tokens)
    # The kernels take the matrices from the pointer table, and only ask whether there is an `up`.
    known = {stack.matrix(0).name: 1 for stack in op.stacks}
    known |= {
        vector.name: addresses[vector.name]
        for s in op.stacks
        for vector in (s.bias, s.multiplier)
        if vector
    }
    is_sorted = False
    for matrix, job in _jobs(op):
        first = matrix != DOWN
        norm = op.norm if first else None
        split = _split(op, job, rows, traits)
        packed = linear.arguments(
            job,
            split,
            known,
            src=buffers.src if first else buffers.hidden,
            norm=addresses[norm.weight.name] if norm else 0,
            dst=buffers.hidden if first else buffers.dst,
            staged=buffers.staged,
            tokens=choices,
            padded_tokens=tiles * tiling.tokens,
            dst_width=job.parts[0].weight.rows,
            epsilon=norm.epsilon if norm else 0,
            scale=1,
            pointer_table=table,
            choices=buffers.choices,
            sorted=buffers.sorted,
            matrix=matrix,
            used=op.used,
            choices_per_row=op.used if first else 1,
            tiles=tiles,
        )
        grid = (split.blocks[0], choices, 1)
        if split.kernel.name == "matmul":
            if not is_sorted:
                is_sorted = True
                yield Launch(SORT, (1, 1, 1), SORT_THREADS, 8 * SORT_THREADS, packed)
            yield linear.stage(choices, packed)
            grid = (split.blocks[0], tiles, 1)
        yield Launch(split.kernel, grid, split.threads, split.shared_bytes, packed)


def kernels(op: Experts, most_rows: int, traits: Traits) -> set[Kernel]:
    counts = {min(1 << power, most_rows) for power in range(most_rows.bit_length() + 1)}
    found = {_split(op, job, rows, traits).kernel for _, job in _jobs(op) for rows in counts}
    sorts = any(kernel.name == "matmul" for kernel in found)
    return found | {SORT, linear.STAGE} if sorts else found


def _jobs(op: Experts) -> list[tuple[int, linear.Job]]:
    """Each with the number that its first matrix has in the pointer table."""
    gate, up, down = (linear.Part(s.matrix(0), s.bias, s.multiplier) for s in op.stacks)
    return [*enumerate(linear.gated_jobs(gate, up, op.activation)), (DOWN, linear.Job((down,)))]


def _tiling(op: Experts, rows: int) -> Tiling:
    large, small = EXPERT_TILINGS
    return large if rows * op.used >= op.count * large.tokens else small


def _split(op: Experts, job: linear.Job, rows: int, traits: Traits) -> linear.Split:
    choices, split = rows * op.used, None
    if rows <= NARROW_TOKENS or choices <= op.count or job.types[0].is_float:
        split = linear.matvec(job, max(1, traits.multiprocessors // choices), traits)
    split = split or linear.matmul(job, _tiling(op, rows), choices)
    kernel = replace(split.kernel, defines=(*split.kernel.defines, ("EXPERTS", 1)))
    return replace(split, kernel=kernel)
