"""What people bring, from the file to the text. Each part has closer tests in its own folder."""

import json
import os
import struct

import numpy as np
import pytest

import ntransformer
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.stored import atomic_write
from tests.runtime.test_exactness import split
from tests.support.tiny import write_tiny

LAYERS = 12
EXACT = {"device": "cpu", "threads": 1, "ctx_size": 64}


def logits(path, **options):
    with ntransformer.load(path, **EXACT, **options) as model:
        assert bool(model.plan.disk_bytes) == bool(options)
        return model.logits(model.tokenize("Hello"))


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)
    return path


@pytest.fixture(scope="module")
def expected(tmp_path_factory, cache_home):
    return logits(write_tiny(tmp_path_factory.mktemp("model") / "m.gguf", layers=LAYERS))


WIDTHS = {
    "llama.block_count": np.uint64(LAYERS),
    "llama.embedding_length": np.int64(256),
    "llama.attention.head_count": np.uint8(4),
    "tokenizer.ggml.eos_token_id": np.int16(299),
}
FORMS = {
    "alignment 64": ({"alignment": 64}, lambda path: path),
    "version 2": ({"alignment": 16}, lambda path: overwrite(path, 4, struct.pack("<I", 2))),
    "other widths": ({"metadata": WIDTHS}, lambda path: path),
    "the last shard": ({}, split),
    "a blob": ({}, lambda path: f"~/{path.rename(path.with_name('私の sha256-01')).name}"),
    "a name in Latin-1": ({}, lambda path: path.rename(path.with_name(os.fsdecode(b"caf\xe9")))),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_logits(tmp_path, monkeypatch, expected, form):
    monkeypatch.setenv("HOME", str(tmp_path))
    keywords, change = FORMS[form]
    path = change(write_tiny(tmp_path / "m.gguf", layers=LAYERS, **keywords))
    tmp_path.chmod(0o555)
    for options in ({}, {"ram": "6MiB"}):
        np.testing.assert_array_equal(logits(path, **options), expected)


def test_a_turn_stops_on_an_end_token_that_is_not_the_end_of_text(tmp_path, cache_home):
    def generate(**metadata):
        path = write_tiny(tmp_path / "m.gguf", metadata=metadata)
        with ntransformer.load(path, **EXACT) as model:
            return model.generate("Hello", max_tokens=9, temperature=0)

    tokens = generate().tokens
    result = generate(**{"tokenizer.ggml.eot_token_id": tokens[5]})
    assert (result.tokens, result.finish_reason) == (tokens[: tokens.index(tokens[5])], "stop")


def test_a_weight_that_is_not_a_number_gives_an_error_and_no_text(cli, tmp_path):
    path = write_tiny(tmp_path / "m.gguf")
    overwrite(path, open_model(path).tensors["blk.1.ffn_down.weight"].offset, b"\x00\x7e")
    out, err = cli("-m", path, "--device", "cpu", "-p", "Hi", status=1)
    assert out == "" and len(err) == 1 and "finite" in err[0]


def test_two_first_runs_at_once_agree_and_leave_a_whole_cache(cli, tmp_path):
    path = write_tiny(tmp_path / "m.gguf", layers=LAYERS, context=64)
    flags = ("-m", path, "--device", "cpu", "--threads", 1, "--ram", "6MiB", "--requant-q4k")
    flags += ("-p", "Hi", "-n", 4, "--json")
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    with cli.start(*flags, env=env) as other:
        outputs = [cli(*flags, env=env)[0], other.communicate(timeout=120)[0]]
    outputs.append(cli(*flags, env=env)[0])
    first, second, later = (json.loads(out)["tokens"] for out in outputs)
    assert first == second == later
    kept = [file.suffix for file in (tmp_path / "cache").rglob("*.*")]
    assert sorted(kept) == [".blocks", ".json", ".npz"]


def test_an_interrupted_write_leaves_the_earlier_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "file") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
