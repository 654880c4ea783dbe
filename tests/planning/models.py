"""Programs to plan, described without any file."""

import functools

from ntransformer.formats.architectures.shape import Shape
from ntransformer.formats.gguf import writer
from ntransformer.formats.quant import F32, Q8_0
from ntransformer.formats.synth import shapes as synth
from ntransformer.formats.tensor import Tensor
from ntransformer.models import trace
from ntransformer.planning.layout import Modes, lay_out
from ntransformer.planning.packing import footprint
from ntransformer.planning.placement import Budget, Placement, Tier
from ntransformer.program.ops import matrices


def program_of(shape, type_of=lambda name: Q8_0):
    tensors = (
        Tensor(name, type_of(name) if len(sizes) > 1 else F32, sizes)
        for name, sizes in shape.tensor_shapes().items()
    )
    return trace(shape.metadata(), writer.lay_out(shape.metadata(), tensors))[1]


def llama(layers, width, ffn, vocabulary, tied=False):
    return program_of(Shape(layers, width, ffn, width // 32, 1, 32, vocabulary, 4096, tied))


@functools.cache
def llama_70b(mix):
    shape = synth.SHAPES["llama-70b"]
    return program_of(shape, synth.matrix_types(synth.MIXES[mix], shape, shape.layers).__getitem__)


def op_sizes(program):
    return {i: footprint(matrices(op)) for i, op in enumerate(program.ops) if matrices(op)}


def by_hand(program, capacity, pattern, *, on_gpu, depth=2):
    """Gives the ops the tiers of `pattern` in turn: V for VRAM, R for RAM, D for disk."""
    letters = {"V": Tier.VRAM, "R": Tier.RAM, "D": Tier.DISK}
    sizes = op_sizes(program)
    tiers = {op: letters[pattern[index % len(pattern)]] for index, op in enumerate(sizes)}

    def ring(*held):
        return depth * max((sizes[op] for op in sizes if tiers[op] in held), default=0)

    head = max(sizes)
    table_tier = Tier.DISK if "D" in pattern else Tier.RAM
    if program.table in matrices(program.ops[head]):
        table_tier = tiers[head]
    budget = Budget(1 << 30, 1 << 30 if on_gpu else None)
    link_ring = ring(Tier.RAM, Tier.DISK) if on_gpu else 0
    rings, mailbox_rows = (link_ring, ring(Tier.DISK)), min(32, capacity.rows) if on_gpu else 0
    return Placement(program, budget, capacity, 0, tiers, table_tier, *rings, (), mailbox_rows)


def place(program, budget, wanted, workspace, **modes):
    """`workspace` takes a capacity alone."""
    return lay_out(program, budget, wanted, lambda _, each: workspace(each), Modes(**modes))[0]
