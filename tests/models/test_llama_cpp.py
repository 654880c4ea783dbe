"""llama.cpp loads each converted family and agrees, so the files have GGUF's real layout."""

import math
import os
from dataclasses import replace

import numpy as np
import pytest

from ntransformer.program.ops import Activation, Attention, RopeTable
from tests.models.programs import exact_logits, program_of
from tests.models.scores import SCORED, SCORES, their_log_probabilities
from tests.models.seeded import MERGED, recipes
from tests.support import reference

WINDOWED = ("gpt-oss", "muse-glimmer", "gemma4", "inkling2")

SAVED_RANGE = 16
"""llama-perplexity cuts off log-probabilities this far below the largest."""


def as_llama_cpp_runs(program, architecture):
    """It rounds gpt-oss's YaRN ramp to whole pairs, and ignores the windows of Mistral and Qwen."""

    def change(op):
        if isinstance(op, RopeTable) and op.rope.ramp:
            first, last = op.rope.ramp
            return replace(op, rope=replace(op.rope, ramp=(math.floor(first), math.ceil(last))))
        if isinstance(op, Attention) and not architecture.startswith(WINDOWED):
            return replace(op, kv=replace(op.kv, window=None))
        return op

    return replace(program, ops=tuple(map(change, program.ops)))


def gelu_from_a_table(activation, gate, up, exact=reference.activate):
    """On the CPU, its GELU is a table from F16 to F16."""
    if activation != Activation.GELU:
        return exact(activation, gate, up)
    return np.float16(exact(activation, np.float16(gate).astype(np.float64), 1)) * up


def known_to_the_oracle():
    """The build that CI installs is from before 1.0, and lacks these families or their heads."""
    newer = ("muse-glimmer", "qwen4exp", "qwen3next", "deepseek2", "inkling2", "inkling2-loop")
    newer = () if os.environ.get("LLAMA_CPP_IS_1_0") else newer
    return [name for name in (*recipes(), *MERGED) if name not in newer]


@pytest.mark.oracle
@pytest.mark.parametrize("name", known_to_the_oracle())
def test_llama_cpp_agrees(converted, name, llama_tool, tmp_path, monkeypatch):
    model = converted(name)
    theirs = their_log_probabilities(llama_tool("llama-perplexity"), model, tmp_path)
    assert_agrees(name, model, theirs, monkeypatch)


@pytest.mark.parametrize("name", SCORED)
def test_the_recorded_scores_of_llama_cpp_1_0_agree(converted, name, monkeypatch):
    assert_agrees(name, converted(name), np.load(SCORES)[name], monkeypatch)


def assert_agrees(name, model, theirs, monkeypatch):
    monkeypatch.setattr(reference, "activate", gelu_from_a_table)
    program = as_llama_cpp_runs(program_of(model.file), model.file.metadata["general.architecture"])
    ours = exact_logits(model.file, model.tokens, program)[len(model.tokens) // 2 : -1]
    ours -= np.logaddexp.reduce(ours, axis=1, keepdims=True)
    ours = np.maximum(ours, ours.max(axis=1, keepdims=True) - SAVED_RANGE)
    # For MXFP4 it rounds the experts' inputs to 8 bits.
    np.testing.assert_allclose(theirs, ours, rtol=0, atol=0.1 if name.endswith("mxfp4") else 0.002)
