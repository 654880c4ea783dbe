"""Each family, converted from a tiny checkpoint, against the logits that transformers gave it."""

from dataclasses import replace

import numpy as np
import pytest

import ntransformer
from ntransformer.models import FAMILIES
from ntransformer.program import ops
from tests.models.programs import exact_logits, program_of
from tests.models.seeded import MERGED, recipes
from tests.support.devices import slow_if_emulated

NAMES = (*recipes(), *MERGED)
MOST_OPS = ("qwen2", "glm4moe", "gpt-oss", "qwen35moe")
OTHERS = [name for name in NAMES if name not in MOST_OPS]

# The logits have a spread of 2. The devices round Q, K and V to F16.
TOLERANCE = 0.04
# For MXFP4 they also round the experts' inputs to 8 bits.
MXFP4_TOLERANCE = 0.15

FEATURES = {
    "biases": (ops.Linear, lambda op: replace(op, biases=())),
    "scales": (
        ops.Embed | ops.Linear | ops.Route | ops.CombineExperts,
        lambda op: replace(op, scale=1.0),
    ),
    "ramp": (ops.RopeTable, lambda op: replace(op, rope=replace(op.rope, ramp=None))),
    "magnitude": (ops.RopeTable, lambda op: replace(op, rope=replace(op.rope, magnitude=1.0))),
    "halves": (ops.QkNorm, lambda op: replace(op, halves=0)),
    "query norm": (ops.QkNorm, lambda op: replace(op, query_norm=None)),
    "key norm": (ops.QkNorm, lambda op: replace(op, key_norm=None)),
    "window": (ops.Attention, lambda op: replace(op, kv=replace(op.kv, window=None))),
    "sinks": (ops.Attention, lambda op: replace(op, sinks=None)),
    "sigmoid": (ops.Route, lambda op: replace(op, sigmoid=False)),
    "choice bias": (ops.Route, lambda op: replace(op, bias=None)),
    "normalizing": (ops.Route, lambda op: replace(op, normalized=False)),
    "activation": (ops.Experts, lambda op: replace(op, activation=ops.Activation.SILU)),
    "expert bias": (ops.Experts, lambda op: replace(op, up=replace(op.up, bias=None))),
    "shared gate": (ops.CombineExperts, lambda op: replace(op, shared_gate=None)),
}


def test_every_architecture_is_covered(converted):
    assert {converted(name).file.metadata["general.architecture"] for name in NAMES} == {*FAMILIES}


@pytest.mark.parametrize("name", NAMES)
def test_the_traced_program_matches_transformers(converted, name):
    model = converted(name)
    np.testing.assert_allclose(exact_logits(model.file, model.tokens), model.logits, atol=5e-4)


@pytest.mark.parametrize("name", [*MOST_OPS, *slow_if_emulated(*OTHERS)])
def test_the_engine_matches_transformers(converted, name, any_device):
    model = converted(name)
    with ntransformer.load(model.path, device=any_device, ctx_size=48, threads=1) as engine:
        logits = engine.logits(model.tokens)
    tolerance = MXFP4_TOLERANCE if name.endswith("mxfp4") else TOLERANCE
    np.testing.assert_allclose(logits, model.logits, rtol=0, atol=tolerance)


@pytest.mark.parametrize("feature", FEATURES)
def test_a_device_that_skipped_a_feature_would_fail(converted, feature):
    kind, drop = FEATURES[feature]
    errors = {}
    for name in ("qwen2", "granitemoe-shared", "glm4moe", "gpt-oss", "qwen35moe"):
        model = converted(name)
        program = program_of(model.file)
        changed = tuple(drop(op) if isinstance(op, kind) else op for op in program.ops)
        if changed != program.ops:
            logits = exact_logits(model.file, model.tokens, replace(program, ops=changed))
            errors[name] = np.abs(logits - model.logits).max()
    assert min(errors.values()) > 3 * TOLERANCE, errors
