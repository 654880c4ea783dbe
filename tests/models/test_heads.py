"""Files with a draft head from llama.cpp 1.0's converter, against the logits that it gave them."""

from dataclasses import replace

import numpy as np
import pytest

from ntransformer.models import add_draft_head, draft_head_tensors, trace
from ntransformer.program import ops
from ntransformer.program.batch import Batch, Capacity, Replay, SamplingParams, Span
from tests.models.forward import tensor_bytes
from tests.models.programs import exact_logits, on_device, stored_bytes, with_head
from tests.models.recorded import FAMILIES, FORMS, GUESSES, STARTS, digest
from tests.support import reference
from tests.support.devices import Target

# The logits have a spread of 2. The devices round Q, K and V to F16.
EXACT, TOLERANCE = 5e-4, 0.04
PAGES, CHUNK = (1, 0), 6


def batch_of(tokens, earlier, parents=None):
    span = Span(tuple(tokens), len(earlier), PAGES, parents, earlier=tuple(earlier))
    return Batch((span,), (len(tokens) - 1,), (SamplingParams(),))


def head_logits(step, replay, tokens):
    """After each of `STARTS`. The prompt comes in chunks, and its last token through a verdict."""
    results, done = [], 0
    for start in STARTS:
        for at in range(done, max(start - 1, 1), CHUNK):
            step(batch_of(tokens[: max(start - 1, 1)][at : at + CHUNK], tokens[:at]), False)
        if start > 1:
            step(batch_of([tokens[start - 1], 7, 8], tokens[: start - 1], (-1, 0, 1)), False)
            replay([Replay(0, (0,))])
        for guess in range(GUESSES):
            at, parents = start + guess, tuple(range(-1, guess))
            results.append(step(batch_of([tokens[at]], tokens[:at], parents), True)[0])
        done = start
    return np.reshape(results, (len(STARTS), GUESSES, -1))


def exact_head_logits(program, stored, tokens):
    model = reference.Model(program, stored)
    return head_logits(model.step, model.replay, tokens)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", FAMILIES)
def test_our_converter_gives_the_same_tensors(by_llama_cpp, name, form):
    model = by_llama_cpp(name, form)
    assert digest(model.path) == model.digest


def test_only_the_dense_model_has_merged_tensors(by_llama_cpp):
    merged = {"blk.0.attn_qkv_gate.weight", "blk.0.ssm_beta_alpha.weight"}
    assert merged <= by_llama_cpp("qwen35").file.tensors.keys()
    assert not merged & by_llama_cpp("qwen35moe").file.tensors.keys()


@pytest.mark.parametrize("form", ["whole", "headless"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_traced_model_matches(by_llama_cpp, name, form):
    model = by_llama_cpp(name, form)
    logits = exact_logits(model.file, model.tokens)
    np.testing.assert_allclose(logits, model.logits, rtol=0, atol=EXACT)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_traced_head_matches_in_their_file_and_in_ours(by_llama_cpp, converted, name):
    model = by_llama_cpp(name)
    for file in (model.file, converted(name).file):
        logits = exact_head_logits(with_head(file), stored_bytes(file), model.tokens)
        np.testing.assert_allclose(logits, model.head, rtol=0, atol=EXACT)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_head_of_a_side_file_matches(by_llama_cpp, name):
    model, side = by_llama_cpp(name, "headless"), by_llama_cpp(name, "side").file
    spec, program = trace(model.file.metadata, model.file.tensors)
    assert not draft_head_tensors(spec, model.file.tensors)
    head = draft_head_tensors(spec, side.tensors)
    program = add_draft_head(program, model.file.metadata, model.file.tensors | head)
    stored = stored_bytes(model.file) | {name: tensor_bytes(side, name) for name in head}
    logits = exact_head_logits(program, stored, model.tokens)
    np.testing.assert_allclose(logits, model.head, rtol=0, atol=EXACT)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(pytest.param(name, Target("cpu"), id=f"{name}-cpu") for name in FAMILIES),
        pytest.param("qwen35moe", Target("emulated"), id="qwen35moe-emulated"),
        pytest.param("qwen4exp", Target("emulated"), id="qwen4-emulated", marks=pytest.mark.slow),
        *(pytest.param(n, Target("gpu"), id=f"{n}-gpu", marks=pytest.mark.gpu) for n in FAMILIES),
    ],
)
def test_the_head_matches_on_a_device(by_llama_cpp, name, rig):
    model = by_llama_cpp(name)
    capacity = Capacity(CHUNK, 1, 1, 32, len(PAGES), states=1, journal=GUESSES)
    executor, step = on_device(rig, model.file, capacity)
    logits = head_logits(step, executor.replay, model.tokens)
    np.testing.assert_allclose(logits, model.head, rtol=0, atol=TOLERANCE)


def test_a_head_given_the_hidden_state_before_its_norm_would_fail(by_llama_cpp):
    model = by_llama_cpp("qwen35")
    program = with_head(model.file)
    changed = list(program.ops)
    norm = changed[first := program.groups[-1].ops.start]
    changed[first] = ops.Scale(norm.src, norm.dst, 1.0)
    program = replace(program, ops=tuple(changed))
    logits = exact_head_logits(program, stored_bytes(model.file), model.tokens)
    assert np.abs(logits - model.head).max(axis=2).min() > 3 * TOLERANCE
