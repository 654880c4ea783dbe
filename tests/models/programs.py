"""Runs a GGUF's traced program in float64, and writes variants of a GGUF."""

import numpy as np

from ntransformer.formats.gguf import writer
from ntransformer.formats.tensor import Tensor
from ntransformer.models import trace
from ntransformer.program.batch import Batch, Span
from tests.models.forward import tensor_bytes
from tests.support import reference
from tests.support.devices import pages_for


def program_of(model):
    return trace(model.metadata, model.tensors)[1]


def exact_logits(model, tokens, program=None):
    stored = {name: tensor_bytes(model, name) for name in model.tensors}
    span = Span(tuple(tokens), 0, tuple(range(pages_for(len(tokens)))))
    batch = Batch((span,), tuple(range(len(tokens))))
    return reference.Model(program or program_of(model), stored).step(batch)


def merge_tensors(model, path, merged, *parts):
    """Writes the model with the rows of each layer's `parts` joined into one tensor."""
    data = {name: tensor_bytes(model, name) for name in model.tensors}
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
