"""A whole transformer with random weights, built op by op."""

from ntransformer.formats.synth.random_blocks import random_rows
from ntransformer.program.ops import Activation, Attention, Linear, Norm, Rope, RopeTable
from ntransformer.program.states import KvState
from tests.support.devices import Sketch

WIDTH, HIDDEN, VOCABULARY = 256, 512, 1000


def transformer(rng, type, layers=2, head_size=64):
    """Returns the program and each tensor's bytes by name."""
    sketch, heads = Sketch(WIDTH, type), WIDTH // head_size
    sketch.stored["table"] = random_rows(type, VOCABULARY, WIDTH, rng)

    def linear(src, *outputs, normed=False, gated=False, residual=None):
        weights = tuple(
            sketch.matrix(type, random_rows(type, count, src.width, rng, src.width**-0.5))
            for count in outputs
        )
        norm = Norm(sketch.vector(rng.uniform(0.5, 1.5, src.width)), 1e-5) if normed else None
        dst = sketch.value(outputs[0] if gated else sum(outputs), src.per_output)
        activation = Activation.SILU if gated else None
        return sketch.add(Linear(src, weights, dst, norm, activation, residual)).dst

    rope = Rope(head_size, 1e4, factors=sketch.vector(rng.uniform(1, 8, head_size // 2)))
    angles = sketch.add(RopeTable(rope, sketch.value(head_size))).dst
    x, kv = sketch.embedded, KvState(heads // 2, head_size)
    for layer in range(layers):
        qkv = linear(x, WIDTH, WIDTH // 2, WIDTH // 2, normed=True)
        attention = Attention(qkv, angles, sketch.value(WIDTH), heads, kv, layer, head_size**-0.5)
        x = linear(sketch.add(attention).dst, WIDTH, residual=x)
        x = linear(linear(x, HIDDEN, HIDDEN, normed=True, gated=True), WIDTH, residual=x)
    linear(sketch.pick(x).dst, VOCABULARY, normed=True)
    return sketch.program(), sketch.stored
