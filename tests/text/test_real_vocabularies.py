"""The ids of real vocabularies, against those that their publishers' tokenizers give."""

import contextlib
import functools
import importlib.metadata
import json
import subprocess

import pytest

from ntransformer.errors import InputError
from ntransformer.formats.gguf.model_file import read_metadata
from ntransformer.text.template import ChatTemplate
from ntransformer.text.tokenizer import Tokenizer
from tests.support.tiny import write_tiny
from tests.text.published import FETCHED
from tests.text.vocabularies import G, llama3


@pytest.fixture(scope="module")
def llama3_metadata():
    try:
        package = importlib.metadata.distribution("llama-models")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs Llama 3's vocabulary: pip install --no-deps llama-models==0.3.0")
    return llama3(package.locate_file("llama_models/llama3/tokenizer.model").read_bytes())


@pytest.fixture(scope="module")
def llama3_tokenizer(llama3_metadata):
    return Tokenizer(llama3_metadata)


@pytest.fixture(scope="module")
def vocabulary(shared):
    return functools.cache(
        lambda name: read_metadata(shared / f"data/vocab/ggml-vocab-{name}.gguf")
    )


def assert_expected_ids(tokenizer, shared, name, folder="data/vocab"):
    stem = shared / folder / f"ggml-vocab-{name}.gguf"
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = stem.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts if texts[-1] else texts[:-1], lines, strict=True):
        expected = [int(token) for token in line.split()]
        assert tokenizer.encode(text, add_bos=False) == expected, text
        assert tokenizer.decode(expected) == text


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "deepseek-coder"])
def test_expected_ids(shared, vocabulary, name):
    assert_expected_ids(Tokenizer(vocabulary(name)), shared, name)


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["gemma-4", "qwen2", "qwen35"])
def test_expected_ids_of_newer_vocabularies(name):
    if not (path := FETCHED.parent / f"vocab/ggml-vocab-{name}.gguf").exists():
        pytest.skip("needs llama.cpp's vocabularies: run tests/text/fetch.sh")
    assert_expected_ids(Tokenizer(read_metadata(path)), FETCHED.parent, name, "vocab")


def test_expected_ids_of_llama3(shared, llama3_metadata, llama3_tokenizer):
    assert len(llama3_metadata[G + "merges"]) == 280147
    assert_expected_ids(llama3_tokenizer, shared, "llama-bpe")


@pytest.mark.parametrize("name", ["gpt-2", "deepseek-coder"])
def test_a_known_vocabulary_needs_no_pre(shared, vocabulary, name, caplog):
    assert_expected_ids(Tokenizer({**vocabulary(name), G + "pre": "default"}), shared, name)
    assert not caplog.records


@pytest.mark.parametrize("pre", [None, pytest.param("smaug-bpe", marks=pytest.mark.slow)])
def test_llama3_with_no_pre_or_an_alias(shared, llama3_metadata, pre, caplog):
    metadata = {key: value for key, value in llama3_metadata.items() if key != G + "pre"}
    tokenizer = Tokenizer(metadata | ({G + "pre": pre} if pre else {}))
    assert_expected_ids(tokenizer, shared, "llama-bpe")
    assert tokenizer.encode("") == ([] if pre else [128000])  # SmolLM3's files rely on this.
    assert not caplog.records


def test_llama3_stops_on_every_end_token(llama3_tokenizer):
    assert llama3_tokenizer.eos == 128001
    assert llama3_tokenizer.end_tokens == {128001, 128008, 128009}


def test_a_llama3_chat(llama3_tokenizer):
    template = ChatTemplate(llama3_tokenizer, {}, "llama3")
    user = [128006, 882, 128007, 271, 9906, 128009]
    reply = [128006, 78191, 128007, 271]
    assert template.encode([{"role": "user", "content": "Hello"}]) == [128000, *user, *reply]


@pytest.mark.parametrize("run", [" ", "\n", "a", "1", "語"])
def test_a_very_long_run_of_one_character(vocabulary, llama3_tokenizer, run):
    text = run * 20_000 + "x"
    for tokenizer in (llama3_tokenizer, Tokenizer(vocabulary("llama-spm"))):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_run_past_the_limit_of_the_regex_engine_is_encoded_or_refused(llama3_tokenizer):
    text = " " * 1_200_000 + "x"
    with contextlib.suppress(InputError):
        assert llama3_tokenizer.decode(llama3_tokenizer.encode(text)) == text


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "deepseek-coder", "tiny"])
def test_llama_cpp_agrees_on_a_long_text(shared, llama_tool, tmp_path, name):
    model = shared / f"data/vocab/ggml-vocab-{name}.gguf"
    if name == "tiny":
        write_tiny(model := tmp_path / "tiny.gguf")
    sources = [*sorted(shared.glob("data/templates/*")), *sorted(shared.glob("data/vocab/*.inp"))]
    text = "<s>a</s> b<|endoftext|>".join(path.read_bytes().decode() for path in sources)
    (tmp_path / "text").write_bytes(text.encode() + b".")
    command = [llama_tool("llama-tokenize"), "-m", model, "-f", tmp_path / "text"]
    output = subprocess.run(
        [*command, "--ids", "--no-escape", "--no-bos"], capture_output=True, check=True
    )
    tokens = Tokenizer(read_metadata(model)).encode(text + ".", add_bos=False, special=True)
    assert tokens == json.loads(output.stdout.splitlines()[-1])
