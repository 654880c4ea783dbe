import os
import struct
import subprocess
import tracemalloc

import pytest

from ntransformer.errors import ModelError
from ntransformer.formats.gguf import header
from ntransformer.formats.gguf.model_file import open_model
from tests.formats import raw
from tests.formats.calls import calls
from tests.models.checkpoints import LLAMA31
from tests.support.tiny import write_tiny

WRONG_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML.*/resolve/": b"\n<!DOCTYPE html>\n<html>",
    "old GGML": b"tjgg\x03\x00\x00\x00",
    "safetensors.*ntransformer convert": (LLAMA31 / "model.safetensors").read_bytes()[:4096],
    "PyTorch": b"PK\x03\x04" + bytes(30),
    "compressed": b"\x1f\x8b\x08\x00",
    "is JSON": b'{"error": "Invalid username or password."}',
    "zeros": bytes(4096),
    "starts with b'Entry not found'": b"Entry not found",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 1, 1),
    "version 1; versions 2 and 3": raw.build(version=1),
    "version 4": raw.build(version=4),
    "LoRA adapter": raw.build([raw.key("general.type", "adapter")]),
    "vision projector": raw.build([raw.key("general.architecture", "clip")]),
    "importance matrix": raw.build([raw.key("general.type", "imatrix")]),
    "no tensors": raw.build(tensors=[]),
    "of type TQ1_0.*supported: F32, .*Q4_K": raw.build(tensors=[raw.tensor(code=34)]),
    "type number 999": raw.build(tensors=[raw.tensor(code=999)]),
    "'a' and 'b' overlap": raw.build(tensors=[raw.tensor("a", (9,)), raw.tensor("b", offset=32)]),
    "'w' appears twice": raw.build(tensors=[raw.tensor(), raw.tensor(offset=32)]),
    "key 'k' appears twice": raw.build([raw.key("k", 1), raw.key("k", 2)]),
    "not aligned": raw.build(tensors=[raw.tensor(offset=4)]),
    "rows of 8 values, but Q8_0 packs 32": raw.build(tensors=[raw.tensor(code=8)]),
    "alignment is 0": raw.build([raw.key("general.alignment", 0)]),
    "alignment is 'wide'": raw.build([raw.key("general.alignment", "wide")]),
    "unknown type 13": raw.build([raw.key("k", struct.pack("<I", 13))]),
    "shard 8 of 2": raw.build([raw.key("split.count", 2), raw.key("split.no", 7)]),
}

HUGE = 1 << 60
HOSTILE_HEADERS = {
    "tensors": raw.start(tensors=HUGE),
    "keys": raw.start(keys=HUGE),
    "key": raw.start(keys=1) + struct.pack("<Q", HUGE),
    "string": raw.start(keys=1) + raw.key("k", struct.pack("<IQ", raw.STRING, 1 << 29)),
    "strings": raw.start(keys=1) + raw.key("k", raw.array(raw.STRING, 1 << 26)),
    "token": raw.start(keys=1) + raw.key("k", raw.array(raw.STRING, 1, struct.pack("<Q", 1 << 29))),
    "numbers": raw.start(keys=1) + raw.key("k", raw.array(raw.UINT32, 1 << 27)),
    "depth": raw.start(keys=1) + raw.key("k", raw.array(raw.ARRAY, 1, raw.array(9, 1)[4:] * 9999)),
    "dimensions": raw.start(tensors=1) + raw.string("w") + struct.pack("<I", 1 << 31),
    "values": raw.build(tensors=[raw.tensor(sizes=(HUGE,) * 4)]),
    "shards": raw.build([raw.key("split.count", 1 << 31)]),
}


def refusal(path):
    with pytest.raises(ModelError) as caught:
        open_model(path)
    assert "\n" not in str(caught.value)
    return caught


@pytest.mark.parametrize("message", WRONG_FILES)
def test_a_wrong_file_is_told_for_what_it_is(tmp_path, message):
    (tmp_path / "m.gguf").write_bytes(WRONG_FILES[message])
    assert refusal(tmp_path / "m.gguf").match(f"m.gguf .*{message}")


@pytest.mark.parametrize("claim", HOSTILE_HEADERS)
def test_a_hostile_claim_is_refused_before_it_is_allocated(tmp_path, claim):
    path = tmp_path / "m.gguf"
    path.write_bytes(HOSTILE_HEADERS[claim])
    os.truncate(path, 1 << 30)
    tracemalloc.start()
    try:
        assert refusal(path).match(r"limit (is|of) \d")
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_a_header_that_fills_every_limit_is_refused_in_linear_work(tmp_path):
    text = raw.string("\N{GRINNING FACE}" + "x" * 16)
    strings = raw.key("k", raw.array(raw.STRING, header.MAX_STRINGS, text * header.MAX_STRINGS))
    tensors = [raw.tensor(f"t{index}") for index in range(header.MAX_TENSORS)]
    (tmp_path / "m.gguf").write_bytes(raw.build([strings], tensors))
    counts = calls(lambda: refusal(tmp_path / "m.gguf").match("overlap"))
    assert counts.total() < 2 * header.MAX_STRINGS + 100 * header.MAX_TENSORS
    assert counts["_Parser._string_array"] == 1 and not counts["_Undecoded.decode"]


def test_a_cut_download_gives_both_sizes(tmp_path):
    path = write_tiny(tmp_path / "m.gguf")
    size = path.stat().st_size
    os.truncate(path, 500_000)
    assert refusal(path).match(f"should have {size:,} bytes but has 500,000")


@pytest.mark.parametrize("digits", [1, 2])
def test_the_command_that_joins_many_pieces_keeps_their_order(tmp_path, digits):
    for number in range(1, 13):
        (tmp_path / f"m.gguf.part{number:0{digits}}of12").write_text(f"{number} ")
    command = str(refusal(tmp_path / "m.gguf.part11of12").value).partition("first: ")[2]
    subprocess.run(["bash", "-c", command], cwd=tmp_path, check=True)
    assert (tmp_path / "m.gguf").read_text().split() == [str(n) for n in range(1, 13)]


@pytest.mark.parametrize("given", ["m.gguf", "m.gguf.part1of2", "m.gguf.part2of2"])
def test_pieces_must_be_joined(tmp_path, given):
    data = write_tiny(tmp_path / "whole").read_bytes()
    (tmp_path / "m.gguf.part1of2").write_bytes(data[:500_000])
    (tmp_path / "m.gguf.part2of2").write_bytes(data[500_000:])
    assert refusal(tmp_path / given).match(r"must be joined.*cat 'm\.gguf\.part'\* > 'm\.gguf'")


def test_things_that_are_not_files(tmp_path):
    assert refusal(tmp_path).match("folder with no model")
    assert refusal(LLAMA31).match("Hugging Face folder")
    assert refusal(tmp_path / "absent.gguf").match("absent.gguf does not exist")
    assert refusal(tmp_path / ("long" * 100)).match("name too long")
    (tmp_path / "link.gguf").symlink_to("gone")
    assert refusal(tmp_path / "link.gguf").match("link to gone")
    assert refusal(tmp_path).match("Pass a GGUF file in it: link.gguf")
    os.mkfifo(tmp_path / "pipe")
    assert refusal(tmp_path / "pipe").match("pipe or a device")
