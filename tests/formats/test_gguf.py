import os
import struct
import subprocess

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ntransformer.errors import ModelError
from ntransformer.formats.gguf import writer
from ntransformer.formats.gguf.model_file import open_model, read_metadata
from ntransformer.formats.quant import SUPPORTED
from ntransformer.formats.tensor import Tensor
from tests.formats import raw
from tests.formats.calls import calls
from tests.models.forward import tensor_bytes
from tests.support.tiny import write_tiny

NUMBERS = st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8", "?"])
VALUES = st.one_of(
    st.text(),
    st.lists(st.text(), min_size=1),
    arrays(NUMBERS, st.integers(1, 5)),
    arrays(NUMBERS, 1).map(lambda array: array[0]),
)
FORMS = st.tuples(st.sampled_from(SUPPORTED), st.lists(st.integers(1, 3), min_size=1, max_size=4))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("parser") / "model.gguf"


def assert_same_weights(model, other):
    assert model.tensors.keys() == other.tensors.keys()
    for name in model.tensors:
        np.testing.assert_array_equal(tensor_bytes(model, name), tensor_bytes(other, name))


def write_shards(folder, count=3):
    paths = []
    for number in range(count):
        keys = [raw.key("split.no", number), raw.key("split.count", count)]
        keys += [raw.key("split.tensors.count", count)]
        keys += [] if number else [raw.key("general.name", "first")]
        paths.append(folder / f"m-{number + 1:05}-of-{count:05}.gguf")
        paths[-1].write_bytes(raw.build(keys, [raw.tensor(f"w{number}")], bytes([number] * 32)))
    return paths


@settings(max_examples=60, deadline=None)
@given(
    values=st.dictionaries(st.text(max_size=8), VALUES, max_size=5),
    forms=st.lists(FORMS, min_size=1, max_size=4),
    alignment=st.sampled_from([8, 16, 32, 64, 4096]),
)
def test_what_the_gguf_package_writes_is_read_back(scratch, values, forms, alignment):
    metadata = values | {"general.alignment": alignment}
    tensors = writer.lay_out(
        metadata,
        (
            Tensor(f"t{index}", type, (*sizes[:-1], sizes[-1] * type.block_size))
            for index, (type, sizes) in enumerate(forms)
        ),
    )
    with writer.create(scratch, metadata, tensors, overwrite=True):
        pass
    model = open_model(scratch)
    assert model.tensors == tensors
    assert model.metadata.keys() == metadata.keys()
    for key, value in metadata.items():
        expected = value.item() if isinstance(value, np.generic) else value
        assert type(model.metadata[key]) is type(expected)
        np.testing.assert_equal(model.metadata[key], expected)


SOUND = raw.build(
    [
        raw.key("general.architecture", "llama"),
        raw.key("general.alignment", 32),
        raw.key("split.count", 1),
        raw.key("tokens", raw.array(raw.STRING, 2, raw.string("a") + raw.string("bc"))),
        raw.key("kinds", raw.array(raw.UINT32, 2, bytes(8))),
    ],
    [raw.tensor("a", (32, 2), code=8), raw.tensor("b", (8,), offset=96)],
    bytes(128),
)


@settings(max_examples=400, deadline=None)
@given(st.lists(st.tuples(st.integers(0, len(SOUND) - 128), st.binary(min_size=1, max_size=8))))
def test_a_corrupt_header_is_refused_or_describes_bytes_inside_the_file(scratch, edits):
    data = bytearray(SOUND)
    for at, patch in edits:
        data[at : at + len(patch)] = patch
    scratch.unlink(missing_ok=True)
    scratch.write_bytes(data)
    try:
        model = open_model(scratch)
    except ModelError as error:
        assert str(scratch) in str(error)
    else:
        assert all(t.offset + t.nbytes <= len(data) for t in model.tensors.values())


def test_a_file_cut_at_any_byte_is_refused(scratch):
    scratch.write_bytes(SOUND)
    for size in reversed(range(4, len(SOUND))):
        os.truncate(scratch, size)
        with pytest.raises(ModelError, match=f"cut short.* {size}"):
            open_model(scratch)


@pytest.mark.parametrize("alignment", [16, 32, 64])
def test_the_table_agrees_with_the_gguf_package(tmp_path, alignment):
    model = open_model(write_tiny(tmp_path / "m.gguf", alignment=alignment, vocabulary=301))
    assert [(t.name, t.offset, t.nbytes, t.type.code) for t in model.tensors.values()] == [
        (t.name, t.data_offset, t.n_bytes, t.tensor_type)
        for t in gguf.GGUFReader(model.paths[0]).tensors
    ]
    assert_same_weights(model, open_model(write_tiny(tmp_path / "usual.gguf", vocabulary=301)))


def test_version_2_reads_as_version_3(tmp_path):
    (tmp_path / "2").write_bytes(raw.build(version=2))
    (tmp_path / "3").write_bytes(raw.build(version=3))
    assert open_model(tmp_path / "2").tensors == open_model(tmp_path / "3").tensors


def test_odd_paths_load(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "私の モデル"
    folder.mkdir()
    (folder / "sha256-0123").write_bytes(SOUND)
    (tmp_path / "link.gguf").symlink_to(folder / "sha256-0123")
    folder.chmod(0o555)
    for path in ("~/私の モデル/sha256-0123", tmp_path / "link.gguf"):
        assert list(open_model(path).tensors) == ["a", "b"]


def test_metadata_is_read_whatever_the_tensors_are(tmp_path):
    for tensors in ([], [raw.tensor(code=34)], [raw.tensor(sizes=(1 << 30,))]):
        (tmp_path / "m").write_bytes(raw.build([raw.key("k", "v")], tensors))
        assert read_metadata(tmp_path / "m") == {"k": "v"}


def test_empty_arrays_and_broken_utf8_are_tolerated(tmp_path):
    keys = [raw.key("a", raw.array(raw.STRING, 1, raw.string(b"x\xff")))]
    keys += [raw.key("b", raw.array(raw.STRING, 0)), raw.key("c", raw.array(raw.UINT32, 0))]
    (tmp_path / "m").write_bytes(raw.build(keys))
    metadata = read_metadata(tmp_path / "m")
    assert [list(metadata[key]) for key in "abc"] == [["x\ufffd"], [], []]


PIECES = st.sampled_from([b"a", b"\xe6\x97", b"\xa5", b"\0\1\2\3", b"\4\5\6\7", bytes(range(8))])


@given(st.lists(st.lists(PIECES, max_size=3).map(b"".join), max_size=4))
@settings(deadline=None)
def test_each_string_of_an_array_is_decoded_as_if_alone(scratch, strings):
    packed = b"".join(struct.pack("<Q", len(each)) + each for each in strings)
    scratch.write_bytes(raw.build([raw.key("k", raw.array(raw.STRING, len(strings), packed))]))
    assert read_metadata(scratch)["k"] == [each.decode(errors="replace") for each in strings]


def test_a_llama_3_sized_vocabulary_is_read_and_decoded_in_bulk(tmp_path):
    keys = [
        raw.key(name, raw.array(raw.STRING, count, raw.string(text) * count))
        for name, count, text in (("tokens", 128_256, "Ġtokens"), ("merges", 280_147, "Ġtok ens"))
    ]
    (tmp_path / "m").write_bytes(raw.build(keys))
    assert len(open_model(tmp_path / "m").metadata["merges"]) == 280_147
    # All that is done for each string is to unpack its length and to note its end.
    assert calls(lambda: open_model(tmp_path / "m")).total() < 2 * (128_256 + 280_147) + 2000


@pytest.mark.parametrize("given", range(3))
def test_any_shard_opens_the_set(tmp_path, given):
    paths = write_shards(tmp_path)
    model = open_model(paths[given])
    assert model.paths == tuple(paths)
    assert model.metadata["general.name"] == read_metadata(paths[given])["general.name"] == "first"
    assert [tensor_bytes(model, f"w{number}")[0] for number in range(3)] == [0, 1, 2]


def test_shards_are_found_through_a_link_to_one(tmp_path):
    paths = write_shards(tmp_path)
    (tmp_path / "current.gguf").symlink_to(paths[1])
    assert open_model(tmp_path / "current.gguf").paths == tuple(paths)


def test_missing_shards_are_named(tmp_path):
    first, second, third = write_shards(tmp_path)
    first.unlink()
    third.unlink()
    with pytest.raises(ModelError, match=f"missing: {first.name}, {third.name}"):
        open_model(second)


@pytest.mark.parametrize("name", ["joined.gguf", "m-00001-of-00003.gguf"])
def test_shards_must_not_be_joined(tmp_path, name):
    (tmp_path / name).write_bytes(b"".join(path.read_bytes() for path in write_shards(tmp_path)))
    with pytest.raises(ModelError, match="must not be joined"):
        open_model(tmp_path / name)


def test_a_renamed_shard_is_told_its_name(tmp_path):
    renamed = write_shards(tmp_path)[1].rename(tmp_path / "model.gguf")
    with pytest.raises(ModelError, match=r"shard 2 of 3.*NAME-00002-of-00003\.gguf"):
        open_model(renamed)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-1], "00003-of-00003.gguf is cut short"),
        (lambda data: data.replace(b"w2", b"w0"), "'w0' appears twice"),
        (lambda data: raw.build(), "is not shard 3 of 3"),
        (lambda data: data[:8] + struct.pack("<Q", 0) + data[16:], "2 tensors where 3"),
    ],
)
def test_a_wrong_shard_spoils_the_set(tmp_path, spoil, message):
    paths = write_shards(tmp_path)
    paths[2].write_bytes(spoil(paths[2].read_bytes()))
    with pytest.raises(ModelError, match=message):
        open_model(paths[0])


@pytest.mark.oracle
@pytest.mark.parametrize("options", [[], ["--no-tensor-first-split"]])
def test_shards_made_by_llama_cpp(tmp_path, llama_tool, options):
    whole = write_tiny(tmp_path / "whole.gguf")
    split = [llama_tool("llama-gguf-split"), "--split-max-tensors", "8", *options]
    subprocess.run([*split, whole, tmp_path / "m"], check=True, capture_output=True)
    shards = sorted(tmp_path.glob("m-*.gguf"))
    assert len(shards) >= 3
    assert_same_weights(open_model(shards[-1]), open_model(whole))
    (tmp_path / "joined.gguf").write_bytes(b"".join(shard.read_bytes() for shard in shards))
    with pytest.raises(ModelError, match="must not be joined"):
        open_model(tmp_path / "joined.gguf")
