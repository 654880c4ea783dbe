"""Runs a GGUF's traced program, in float64 or on a device, and writes variants of a GGUF."""

import numpy as np

from ntransformer.formats.gguf import writer
from ntransformer.formats.tensor import Tensor
from ntransformer.models import add_draft_head, trace
from ntransformer.program.batch import Batch, Span
from ntransformer.program.ops import matrices, pointer_table
from tests.models.forward import tensor_bytes
from tests.support import reference
from tests.support.devices import pages_for, run_step


def program_of(model):
    return trace(model.metadata, model.tensors)[1]


def with_head(model):
    return add_draft_head(program_of(model), model.metadata, model.tensors)


def stored_bytes(model):
    return {name: tensor_bytes(model, name) for name in model.tensors}


def exact_logits(model, tokens, program=None):
    span = Span(tuple(tokens), 0, tuple(range(pages_for(len(tokens)))))
    batch = Batch((span,), tuple(range(len(tokens))))
    return reference.Model(program or program_of(model), stored_bytes(model)).step(batch)


def on_device(rig, model, capacity):
    """The executor of the model with its head, and a `step` like that of `reference.Model`."""
    program, stored = with_head(model), stored_bytes(model)
    weights = {*program.vectors, *(matrix for op in program.every_op for matrix in matrices(op))}
    addresses = {tensor.name: rig.place(stored[tensor.name]) for tensor in weights}
    for op in program.experts:
        stacks = [stored[stack.tensor.name] for stack in op.stacks]
        table = [[rig.place(stack[expert]) for stack in stacks] for expert in range(op.count)]
        addresses[pointer_table(op.layer)] = rig.place(np.array(table, np.uint64), aligned=True)
    executor = rig.executor(program, capacity)
    bound = [executor.bind(each.ops, addresses) for each in (program, program.draft)]

    def step(batch, draft=False):
        return run_step(executor, program, stored, [bound[draft]], batch)[1]

    return executor, step


def merge_tensors(model, path, merged, *parts):
    """Writes the model with the rows of each layer's `parts` joined into one tensor."""
    data = stored_bytes(model)
    tensors = dict(model.tensors)
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        names = [name.replace(parts[0], part) for part in parts]
        axis, new = -1 if name.endswith("bias") else -2, name.replace(parts[0], merged)
        shape = list(tensors[name].shape)
        shape[axis] = sum(tensors.pop(each).shape[axis] for each in names)
        data[new] = np.concatenate([data[each] for each in names], axis)
        tensors[new] = Tensor(new, model.tensors[name].type, tuple(shape))
    placed = writer.lay_out(model.metadata, tensors.values())
    with (
        writer.create(path, model.metadata, placed) as descriptor,
        open(descriptor, "wb", closefd=False) as file,
    ):
        for tensor in placed.values():
            file.seek(tensor.offset)
            file.write(data[tensor.name].tobytes())
    return path
