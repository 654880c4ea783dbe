"""Whole models with random weights, built op by op. Each comes with its tensors' bytes by name."""

from dataclasses import replace

from ntransformer.formats.quant import Q8_0
from ntransformer.formats.synth.random_blocks import random_rows
from ntransformer.program import ops
from ntransformer.program.ops import Activation
from ntransformer.program.rewrites import with_head
from ntransformer.program.states import DeltaState, History, KvState
from tests.support.devices import Sketch

WIDTH, HIDDEN, VOCABULARY = 256, 512, 1000


class Net(Sketch):
    def __init__(self, rng, type, head_size=64, table="table", table_type=None):
        super().__init__(WIDTH, table_type or type, table)
        self._rng, self._type, self._head_size = rng, type, head_size
        self.stored[table] = random_rows(table_type or type, VOCABULARY, WIDTH, rng)

    def emit(self, kind, *sources, width=WIDTH, **settings):
        return self.add(kind(*sources, dst=self.value(width), **settings)).dst

    def norm(self, width=WIDTH):
        return ops.Norm(self.vector(self._rng.uniform(0.5, 1.5, width)), 1e-5)

    def linear(self, src, *outputs, normed=False, activation=None, residual=None):
        type, deviation = self._type, src.width**-0.5
        weights = tuple(
            self.matrix(type, random_rows(type, count, src.width, self._rng, deviation))
            for count in outputs
        )
        norm = self.norm(src.width) if normed else None
        dst = self.value(outputs[0] if activation else sum(outputs), src.per_output)
        return self.add(ops.Linear(src, weights, dst, norm, activation, residual)).dst

    def rope_table(self):
        size = self._head_size
        rope = ops.Rope(size, 1e4, factors=self.vector(self._rng.uniform(1, 8, size // 2)))
        return self.emit(ops.RopeTable, rope, width=size)

    def attention(self, x, angles, state):
        size, heads = self._head_size, WIDTH // self._head_size
        qkv = self.linear(x, WIDTH, WIDTH // 2, WIDTH // 2, normed=True)
        held = {"heads": heads, "kv": KvState(heads // 2, size), "state": state}
        mixed = self.emit(ops.Attention, qkv, angles, scale=size**-0.5, **held)
        return self.linear(mixed, WIDTH, residual=x)

    def delta_net(self, x):
        rng, heads, size = self._rng, 8, WIDTH // 8
        gates = self.linear(x, 2 * WIDTH, WIDTH, heads, heads, normed=True)
        taps = self.vector(rng.normal(0, 0.7, (2 * WIDTH, 4)))
        history = self.recurrent(History(2 * WIDTH, 3))
        qkv = self.emit(ops.Convolve, gates, taps, width=2 * WIDTH, state=history)
        decay, bias = map(self.vector, (-rng.uniform(0.02, 1, heads), rng.normal(-1, 1, heads)))
        held = (decay, bias, self.norm(size), self.recurrent(DeltaState(heads, size)))
        rule = self.add(ops.DeltaRule(qkv, gates, self.value(WIDTH), heads // 2, heads, *held))
        return self.linear(rule.dst, WIDTH, residual=x)

    def ffn(self, x):
        hidden = self.linear(x, HIDDEN, HIDDEN, normed=True, activation=Activation.SILU)
        return self.linear(hidden, WIDTH, residual=x)

    def finish(self, x, normed=True):
        self.linear(self.gather(x).dst, VOCABULARY, normed=normed)
        return self.program()


def transformer(rng, type, layers=2, head_size=64):
    net = Net(rng, type, head_size)
    x, angles = net.embedded, net.rope_table()
    for layer in range(layers):
        x = net.ffn(net.attention(x, angles, layer))
    return net.finish(x), net.stored


def hybrid_with_head(rng, type):
    """The draft head has an embedding table of its own, and an FFN that is not fused."""
    net = Net(rng, type)
    x = net.ffn(net.delta_net(net.embedded))
    model = net.finish(net.attention(x, net.rope_table(), 0))

    head = Net(rng, type, table="head's table", table_type=Q8_0)
    head.stored |= net.stored
    *_, last = map(head.recurrent, (*model.recurrents, History(WIDTH, 1)))
    before = head.emit(ops.Recall, None, state=last)
    parts = [head.emit(ops.RmsNorm, part, norm=head.norm()) for part in (head.embedded, before)]
    x = head.linear(head.emit(ops.Concatenate, *parts, width=2 * WIDTH), WIDTH)
    x = head.attention(x, head.rope_table(), 1)
    both = head.linear(x, WIDTH, WIDTH, normed=True)
    hidden = head.emit(ops.Activate, both, activation=Activation.GELU)
    x = head.emit(ops.Add, x, head.emit(ops.Scale, hidden, factor=0.5))
    x = head.emit(ops.RmsNorm, x, norm=head.norm())
    head.emit(ops.Remember, x, width=0, state=last)
    draft = head.finish(x, normed=False)
    return with_head(model, replace(draft, states=model.states + draft.states)), head.stored
