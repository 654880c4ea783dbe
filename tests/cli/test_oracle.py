"""A real model from download to answer, and its perplexity against llama.cpp's."""

import json
import re
import subprocess
from pydoc_data.topics import topics

import pytest

pytestmark = pytest.mark.oracle


@pytest.fixture(scope="module")
def f16(cli, tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm2") / "f16.gguf"
    cli("convert", "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", path, "--type", "f16", timeout=600)
    return path


@pytest.mark.parametrize(("mix", "chunks", "tolerance"), [("Q8_0", 8, 0.01), ("Q4_K_M", 4, 0.02)])
def test_perplexity_is_llama_cpps(cli, f16, llama_tool, tmp_path, mix, chunks, tolerance):
    """Both sides round their activations, so a tighter tolerance needs more tokens."""
    model, text = tmp_path / "model.gguf", tmp_path / "text"
    text.write_text(" ".join(topics["objects"].split() + topics["naming"].split()) + "\n")
    subprocess.run([llama_tool("llama-quantize"), f16, model, mix], check=True, capture_output=True)
    flags = ["-m", model, "-f", text, "-c", "256", "--chunks", str(chunks)]
    theirs = subprocess.run(
        [llama_tool("llama-perplexity"), *flags], check=True, capture_output=True
    )
    expected = float(re.search(rb"PPL = ([\d.]+)", theirs.stdout + theirs.stderr)[1])
    ours = json.loads(cli("perplexity", *flags, "--json")[0])
    assert ours["perplexity"] == pytest.approx(expected, rel=tolerance)


def test_the_model_answers_and_ends_its_turn(cli, f16):
    question = "What is the capital of France?\n"
    reply = json.loads(cli("-m", f16, "--chat", "-t", 0, "--json", stdin=question)[0])
    assert "Paris" in reply["text"] and reply["finish_reason"] == "stop"
