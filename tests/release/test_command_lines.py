"""The command lines of the C++ NTransformer, word for word."""

import shlex

import pytest

from ntransformer.formats.quant import Q4_K, Q6_K, Q8_0
from tests.cli.test_generate import STATISTICS
from tests.support.tiny import write_tiny


@pytest.mark.parametrize(
    ("line", "type", "tokens"),
    [
        ('-m llama-8b-q8_0.gguf -p "Hello" -n 128', Q8_0, 128),
        ('-m llama-70b-q6_k.gguf -p "Hello" -n 32 --streaming', Q6_K, 32),
        ('-m llama-70b-q4_k_m.gguf -p "Hello" -n 32 --streaming --skip-threshold 0.98', Q4_K, 32),
        ('-m llama-70b-q6_k.gguf -p "Hello" -n 32 --self-spec --draft-k 3', Q6_K, 32),
        ("-m model.gguf --chat", Q8_0, None),
        ("-m model.gguf --benchmark -n 64", Q8_0, 64),
    ],
)
def test_it_generates(cli, tmp_path, monkeypatch, line, type, tokens):
    words = shlex.split(line)
    monkeypatch.chdir(tmp_path)
    write_tiny(words[1], type=type, context=160)
    out, err = cli(*words, stdin="Hello\n")
    prompt, new = map(int, STATISTICS.fullmatch("\n".join(err[-2:])).groups())
    assert out.strip() and new == (tokens or 160 - prompt)


def test_generating_imports_nothing_that_only_other_commands_need(cli, tiny):
    _, err = cli("-m", tiny, "-p", "Hello", "-n", 1, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in err}
    assert "numpy" in imported
    assert not imported & {"fastapi", "huggingface_hub", "llguidance", "prompt_toolkit", "pydantic"}
