"""Hybrids from llama.cpp 1.0's converter, run as a user would, against what it made of them."""

import json

import numpy as np
import pytest

from tests.models.recorded import GREEDY

ON_CPU = ("--device", "cpu", "--threads", "1", "--json")


def text_of(model):
    return "".join(model.file.metadata["tokenizer.ggml.tokens"][token] for token in model.tokens)


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_the_perplexity_is_that_of_its_logits(cli, by_llama_cpp, name, tmp_path):
    model = by_llama_cpp(name)
    (tmp_path / "text").write_text(text_of(model) * 2)
    size = len(model.tokens)
    flags = ("-m", model.path, "-f", tmp_path / "text", "-c", size, "--chunks", 1)
    ours = json.loads(cli("perplexity", *flags, *ON_CPU)[0])["perplexity"]
    rows = np.arange(size // 2, size - 1)
    surprise = np.logaddexp.reduce(model.logits[rows], axis=1)
    surprise -= model.logits[rows, np.array(model.tokens)[rows + 1]]
    assert ours == pytest.approx(np.exp(surprise.mean()), rel=0.002)


@pytest.mark.parametrize(
    ("name", "form"), [("qwen35", "whole"), ("qwen35moe", "whole"), ("qwen35", "headless")]
)
def test_the_greedy_text_is_the_same_with_the_head_guessing(cli, by_llama_cpp, name, form):
    model = by_llama_cpp(name, form)
    flags = ["-m", model.path, "-p", text_of(model), "-n", GREEDY, "-t", 0, "--repeat-penalty", 1]
    if form == "headless":
        flags += "--draft-model", by_llama_cpp(name, "side").path
    reply = json.loads(cli(*flags, "--spec", "mtp", "--draft-nodes", 3, *ON_CPU)[0])
    assert reply["tokens"] == model.greedy.tolist()
    assert reply["stats"]["drafted_tokens"] > 0
