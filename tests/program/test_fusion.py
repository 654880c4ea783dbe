"""Whatever a model's function writes is computed, folded into a neighbour or not."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

from ntransformer.formats.gguf.model_file import open_model
from ntransformer.formats.quant import F32
from ntransformer.formats.tensor import Tensor
from ntransformer.models import FAMILIES
from ntransformer.program import ops
from ntransformer.program.batch import Batch, Span
from ntransformer.program.fusion import fuse
from ntransformer.program.rewrites import residual_stream
from ntransformer.program.tracer import Tracer
from tests.models.programs import exact_logits, program_of
from tests.support import reference
from tests.support.tiny import write_tiny

WIDTH, TOKENS, EPSILON = 32, (3, 1, 4, 1, 5), 1e-5
GELU = ops.Activation.GELU


def unfused():
    return mock.patch("ntransformer.program.tracer.fuse", lambda program: program)


class Plain:
    """Computes a function's steps at once. Each weight is drawn from its name."""

    def __init__(self):
        self.stored = {}

    def weight(self, name, *shape):
        rng = np.random.default_rng(list(name.encode()))
        return self.stored.setdefault(name, rng.normal(0, 0.3, shape).astype(np.float32))

    def embed(self):
        return self.weight("table", 8, WIDTH)[list(TOKENS)].astype(np.float64)

    def norm(self, x, name):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + EPSILON) * self.weight(name, WIDTH)

    def linear(self, x, *names):
        return np.hstack([x @ self.weight(name, WIDTH, x.shape[1]).T for name in names])

    def gelu(self, x):
        g, u = np.split(x, 2, axis=1)
        return g * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))) / 2 * u

    def gate(self, x, gates):
        return x / (1 + np.exp(-gates[:, WIDTH:]))

    def join(self, left, right):
        return np.hstack([left, right])

    def end(self, x):
        return x

    def gather(self, x):
        return x


class Traced:
    """The same steps, as ops."""

    def __init__(self, stored):
        self.tracer = Tracer({name: Tensor(name, F32, w.shape) for name, w in stored.items()})
        self.join, self.gather = self.tracer.concatenate, self.tracer.gather

    def embed(self):
        return self.tracer.embed(self.tracer.tensor("table", None, WIDTH))

    def norm(self, x, name):
        return self.tracer.norm(x, ops.Norm(self.tracer.vector(name, WIDTH), EPSILON))

    def linear(self, x, *names):
        return self.tracer.linear(x, *(self.tracer.tensor(n, WIDTH, x.width) for n in names))

    def gelu(self, x):
        return self.tracer.activate(x, GELU)

    def gate(self, x, gates):
        return self.tracer.gate(x, gates, WIDTH)

    def end(self, x):
        self.tracer.end_group("ffn", 0)
        return x


def ffn(t, x):
    return t.end(t.linear(t.gelu(t.linear(x, "gate", "up")), "down"))


CASES = {
    "pre-norm": (lambda t, x: x + ffn(t, t.norm(x, "a")) * 0.5, "Linear Linear"),
    "norm of a norm": (lambda t, x: t.linear(t.norm(t.norm(x, "a"), "b"), "w"), "RmsNorm Linear"),
    "gate of a norm": (
        lambda t, x: t.gate(t.norm(x, "a"), t.linear(x, "v", "w")),
        "RmsNorm Linear Gate",
    ),
    "norms around a branch": (
        lambda t, x: x + t.norm(ffn(t, t.norm(x, "a")), "b"),
        "Linear Linear RmsNorm Add",
    ),
    "norm of a sum": (lambda t, x: t.linear(t.norm(x + ffn(t, x), "a"), "w"), "Linear " * 3),
    "normed residual": (lambda t, x: (n := t.norm(x, "a")) + t.linear(n, "w"), "RmsNorm Linear"),
    "scaled sum": (lambda t, x: (x + t.linear(x, "w")) * 3.0, "Linear Scale"),
    "scaled norm": (lambda t, x: t.linear(t.norm(x, "a") * 3.0, "w"), "RmsNorm Scale Linear"),
    "scaled activation": (lambda t, x: t.gelu(t.linear(x, "v", "w")) * 3.0, "Linear Scale"),
    "activated scale": (lambda t, x: t.gelu(t.linear(x, "v", "w") * 3.0), "Linear Activate"),
    "activated streams": (lambda t, x: t.gelu(t.join(x, x * 2.0)), "Scale Concatenate Activate"),
    "branch read twice": (lambda t, x: x + (y := t.linear(x, "w")) + y, "Linear Add Add"),
    "value doubled": (lambda t, x: (y := t.linear(x, "w")) + y, "Linear Add"),
    "branch before its residual": (
        lambda t, x: (y := t.linear(x, "v"), t.linear(x, "w") + y)[1],
        "Linear Linear Add",
    ),
    "parallel branches": (lambda t, x: x + t.linear(x, "v") + t.linear(x, "w"), "Linear Linear"),
}


def traced(function):
    """The program, its weights, and the logits that it should give."""

    def model(t):
        return t.linear(t.gather(t.norm(function(t, t.embed()), "last")), "head")

    plain = Plain()
    expected, t = model(plain), Traced(plain.stored)
    return t.tracer.finish(model(t)), plain.stored, expected


def logits(program, stored):
    batch = Batch((Span(TOKENS, 0, (0,)),), tuple(range(len(TOKENS))))
    return reference.Model(program, stored).step(batch)


@pytest.mark.parametrize("case", CASES)
def test_a_function_is_computed_as_written(case):
    function, kinds = CASES[case]
    for context in (unfused(), nullcontext()):
        with context:
            program, stored, expected = traced(function)
        np.testing.assert_allclose(logits(program, stored), expected, atol=1e-9)
        assert {vector.name for vector in program.vectors} == {*stored} & {"a", "b", "last"}
    assert [type(op).__name__ for op in program.ops[1:-2]] == kinds.split()


def test_a_norm_after_a_branch_stays_in_its_group():
    def function(t, x):
        return t.end(t.linear(CASES["norms around a branch"][0](t, x), "w"))

    program = traced(function)[0]
    assert program.groups[0].ops == range(5)
    assert residual_stream(program, program.groups[0]) == (program.ops[0].dst, program.ops[4].dst)


def test_values_of_two_shapes_cannot_be_added():
    t = Traced({"table": np.zeros((8, WIDTH))})
    x = t.embed()
    for other in (t.join(x, x), t.gather(x)):
        with pytest.raises(TypeError, match="one shape"):
            x + other


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_the_same_fused_and_unfused(tmp_path, family):
    sizes = {"width": 64, "ffn": 64, "expert_ffn": 32, "heads": 2, "kv_heads": 1}
    file = open_model(write_tiny(tmp_path / "m.gguf", family=family, **sizes))
    with unfused():
        plain = program_of(file)
    fused = program_of(file)
    assert fuse(plain) == fused == fuse(fused)
    # No matmul takes in a sum that follows a norm, or one into several streams.
    assert len(plain.ops) >= len(fused.ops) + {"muse-glimmer": 8, "qwen4exp": 7}.get(family, 9)
    np.testing.assert_allclose(*(exact_logits(file, TOKENS, p) for p in (plain, fused)), atol=1e-9)
