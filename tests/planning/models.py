"""Programs to plan, described without any file."""

import functools
from dataclasses import replace

from ntransformer.devices.cpu import workspace as cpu
from ntransformer.devices.cuda import workspace as cuda
from ntransformer.formats.architectures.shape import Shape
from ntransformer.formats.gguf import writer
from ntransformer.formats.quant import F32, Q8_0
from ntransformer.formats.synth import shapes as synth
from ntransformer.formats.tensor import Tensor
from ntransformer.models import add_draft_head, draft_head_tensors, trace
from ntransformer.planning.account import total
from ntransformer.planning.layout import Modes, lay_out
from ntransformer.planning.placement import Budget, Placement, Tier, op_sizes, with_repeats
from ntransformer.planning.planner import Hardware, Programs
from ntransformer.planning.rates import Rates
from ntransformer.program.ops import matrices

GIB = 1 << 30
GAMING_PC = Rates(vram=850e9, link=12e9, disk=3e9, ram=45e9, cpu=40e9, cpu_many=8e9)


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


@functools.cache
def described(shape, mix="q4_k_m", layers=None):
    model = synth.describe(shape, mix, layers)
    return programs_of(model.metadata, model.tensors)


def programs_of(metadata, tensors):
    spec, program = trace(metadata, tensors)
    add_head = functools.partial(add_draft_head, metadata=metadata, tensors=tensors)
    return Programs(
        program, spec.context, add_head=add_head if draft_head_tensors(spec, tensors) else None
    )


def with_draft_model(programs, shape="llama-8b"):
    return replace(programs, draft_model=described(shape).model)


def hardware(vram=23, ram=42, rates=GAMING_PC):
    """In GiB. With no `vram`, the CPU computes."""
    if vram is None:
        workspace = functools.partial(cpu.workspace_bytes, threads=2)
        return Hardware(Budget(int(ram * GIB)), workspace, lambda _: rates)
    budget = Budget(int(ram * GIB), int(vram * GIB), 700 << 20)
    return Hardware(budget, cuda.workspace_bytes, lambda _: rates)


def needed(plan, memory, beside=()):
    """Without what it takes only because nothing else wants it."""
    return total((line for line in plan.account if line.item not in (*beside, "idle KV")), memory)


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
    tiers = with_repeats(program, tiers)
    return Placement(program, budget, capacity, 0, tiers, table_tier, *rings, (), mailbox_rows)


def place(program, budget, wanted, workspace, **modes):
    """`workspace` takes a capacity alone."""
    return lay_out(program, budget, wanted, lambda _, each: workspace(each), Modes(**modes))[0]
