"""At each door: the request, then a flag, then the model's file, then our default."""

import json

import numpy as np
import pytest

import ntransformer
from ntransformer.engine.file_sampling import read_file_sampling
from ntransformer.formats.convert.converter import convert
from ntransformer.formats.gguf.model_file import open_model
from tests.capi.test_python_host import Engine
from tests.cli.conftest import cli  # noqa: F401 - a fixture
from tests.models.checkpoints import copy_checkpoint, edit_json
from tests.server.live import serving
from tests.support.tiny import write_tiny

# ruff: noqa: F811 - the fixture's name is an argument too

G = "general.sampling."
KEYS = {"temp": 1.7, "top_k": 25, "top_p": 0.95, "min_p": 0.4, "penalty_repeat": 1.6}
FILE = {"temperature": 1.7, "top_k": 25, "top_p": 0.95, "min_p": 0.4, "repeat_penalty": 1.6}
ASKED = {"prompt": "Hi", "max_tokens": 24, "seed": 42}
SIZE = {"layers": 1, "width": 64, "ffn": 64, "heads": 2}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    metadata = {G + key: value for key, value in KEYS.items()}
    return write_tiny(tmp_path_factory.mktemp("sampling") / "m.gguf", metadata=metadata, **SIZE)


@pytest.fixture(scope="module")
def expected(path, cache_home):
    """From the same weights in a file that recommends nothing, with every setting spelt out."""
    plain = write_tiny(path.with_name("plain.gguf"), **SIZE)
    with ntransformer.load(plain, device="cpu", threads=1) as model:
        assert model.generate(**ASKED).text != model.generate(**ASKED, **FILE).text
        yield lambda **given: model.generate(**ASKED, **FILE | given).text


def test_python(path, expected):
    with ntransformer.load(path, device="cpu", threads=1) as model:
        assert model.generate(**ASKED).text == expected()
        assert model.generate(**ASKED, min_p=0).text == expected(min_p=0) != expected()


def test_http(path, expected):
    with serving(path) as live:
        for given in {}, {"min_p": 0}:
            answer = json.loads(live.fetch("/v1/completions", ASKED | given).text)
            assert answer["choices"][0]["text"] == expected(**given)


@pytest.mark.slow
def test_the_command_line_and_a_batch(cli, path, expected, tmp_path):
    flags = "-m", path, "--device", "cpu", "--threads", 1, "--top-k", 5
    assert json.loads(cli(*flags, "-p", "Hi", "-n", 24, "--json")[0])["text"] == expected(top_k=5)
    rows, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    rows.write_text(json.dumps(ASKED | {"min_p": 0}))
    cli("batch", *flags, rows, "-o", output)
    choice = json.loads(output.read_text())["response"]["body"]["choices"][0]
    assert choice["text"] == expected(top_k=5, min_p=0)


@pytest.mark.slow
def test_c(path, expected):
    engine = Engine()
    try:
        assert engine.set_option(b"device", b"cpu") == engine.load(bytes(path)) == 0
        text = engine.text(b"Hi", 24, temperature=0.7, top_k=40, top_p=0.9)
    finally:
        engine.destroy()
    assert text == expected(temperature=0.7, top_k=40, top_p=0.9).partition("\0")[0]


def test_a_bad_value_is_left_out_with_a_warning(caplog):
    given = {"temp": "hot", "top_k": -1, "top_p": 7.0, "min_p": np.float32(0.05)}
    given |= {"penalty_repeat": 1.2, "penalty_last_n": 0}
    assert read_file_sampling({G + k: v for k, v in given.items()}) == {"top_k": 0, "min_p": 0.05}
    assert "sampling.temp" in caplog.text and "sampling.top_p" in caplog.text


def test_convert_carries_the_generation_config(tmp_path):
    folder = copy_checkpoint(tmp_path / "checkpoint")
    config = {"temperature": 1, "top_k": 20, "top_p": None, "repetition_penalty": 1.05}
    edit_json(folder / "generation_config.json", **config)
    metadata = open_model(convert(folder, tmp_path / "m.gguf", "f32")).metadata
    assert read_file_sampling(metadata) == {"temperature": 1, "top_k": 20, "repeat_penalty": 1.05}
