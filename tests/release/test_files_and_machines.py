"""What people bring, from the file to the text. Each part has closer tests in its own folder."""

import json
import os
import re
import struct

import numpy as np
import pytest

import ntransformer
from ntransformer.engine.wiring import plan_model
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.hardware import probes
from ntransformer.hardware.other_work import OtherWork
from ntransformer.options.loading import Options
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


@pytest.mark.parametrize("family", ["llama", "qwen3moe"])
def test_a_model_that_streams_says_so_before_it_loads(tmp_path, cache_home, caplog, family):
    path = write_tiny(tmp_path / "m.gguf", family=family, layers=LAYERS)
    before_load = []

    def note(stage, done, total):
        if stage == "load":
            before_load.append(list(caplog.messages))

    with ntransformer.load(path, **EXACT, ram="6MiB", progress=note) as model:
        speed = f"{model.plan.predicted_decode_tok_s:.3g}"
    (line,) = before_load[0]
    told = re.fullmatch(r"[\d.]+ MB of the .* disk.* about (\S+) tok/s. --ram (\S+) would.*", line)
    assert told[1] == speed
    with ntransformer.load(path, **EXACT, ram=told[2]) as model:
        assert not model.plan.placement.uses_disk and caplog.messages == [line]


def test_a_rate_measured_beside_other_work_serves_only_while_that_lasts(tmp_path, monkeypatch):
    file = open_model(write_tiny(tmp_path / "m.gguf"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def planned(is_busy, rate):
        monkeypatch.setattr(OtherWork, "is_busy", lambda *_: is_busy)
        monkeypatch.setattr(probes.CpuProbe, "rate", lambda *_: rate)
        return plan_model(file, Options(**EXACT)).rates.cpu

    moments = [(True, 1e6), (True, 2e6), (False, 9e6), (False, 8e6), (True, 1e6)]
    assert [planned(*moment) for moment in moments] == [1e6, 1e6, 9e6, 9e6, 9e6]


@pytest.mark.parametrize(
    ("user", "idle", "stolen", "ours", "is_busy"),
    [
        (100, 0, 0, 97, False),
        (0, 100, 0, 0, False),
        (100, 0, 0, 50, True),
        (60, 0, 40, 60, True),
        (2, 0, 0, 0, None),
        (0, 0, 0, 50, False),
    ],
)
def test_other_work_is_what_the_cpus_did_less_our_own(
    tmp_path, monkeypatch, user, idle, stolen, ours, is_busy
):
    """In ticks. The last is a sandbox that counts none. We may not run on the second CPU."""
    (stat := tmp_path / "proc/stat").parent.mkdir()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    monkeypatch.setattr("time.process_time", lambda: 0)
    stat.write_text("cpu0 7 0 0 0 0 0 0 0 0 0\ncpu1 0 0 0 0 0 0 0 0 0 0\n")
    others = OtherWork(tmp_path)
    monkeypatch.setattr("time.process_time", lambda: ours / os.sysconf("SC_CLK_TCK"))
    stat.write_text(f"cpu0 {7 + user} 0 0 {idle} 0 0 0 {stolen} 0 0\ncpu1 99 0 0 0 0 0 0 0 0 0\n")
    assert others.is_busy(0) is is_busy


def test_an_interrupted_write_leaves_the_earlier_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "file") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
