import json
import os
import re
import struct
import subprocess

import numpy as np
import pytest

from ntransformer.errors import InputError, ModelError
from ntransformer.formats.convert.checkpoint import read_tensors
from ntransformer.formats.convert.converter import convert
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.models import trace
from ntransformer.sources.checkpoints import fetch_checkpoint
from ntransformer.text.tokenizer import Tokenizer
from tests.models.checkpoints import LLAMA31, copy_checkpoint, edit_json
from tests.models.forward import tensor_bytes, tensor_values
from tests.models.seeded import save

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"


@pytest.fixture
def folder(tmp_path):
    return copy_checkpoint(tmp_path / "checkpoint")


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return open_model(convert(LLAMA31, tmp_path_factory.mktemp("exact") / "m.gguf", "f32"))


def converted(folder, type="f32"):
    return open_model(convert(folder, folder.parent / "out.gguf", type, overwrite=True))


def weights():
    return {
        name: stored.read(range(np.prod(stored.shape[:-1], dtype=int))).reshape(stored.shape)
        for name, stored in read_tensors(LLAMA31).items()
    }


@pytest.mark.parametrize(
    ("type", "error"),
    {"f16": 1e-6, "bf16": 0, "q8_0": 0.01, "q5_0": 0.05, "q5_1": 0.05, "q4_0": 0.1, "q4_1": 0.1}
    .items(),
)  # fmt: skip
def test_each_type_holds_the_weights_to_its_precision(tmp_path, exact, type, error):
    reports = []
    model = open_model(convert(LLAMA31, tmp_path / "m", type, lambda *r: reports.append(r)))
    trace(model.metadata, model.tensors)
    assert model.tensors["blk.1.attn_q.weight"].type.name == type.upper()
    assert reports[-1] == ("convert", *[sum(t.nbytes for t in model.tensors.values())] * 2)
    for name in exact.tensors:
        wanted = tensor_values(exact, name)
        assert np.linalg.norm(tensor_values(model, name) - wanted) <= error * np.linalg.norm(wanted)


def test_shards_and_small_pieces_give_the_same_tensors(folder, exact, monkeypatch):
    monkeypatch.setattr("ntransformer.formats.convert.converter._PIECE_VALUES", 1)
    tensors = weights() | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, "f2")}
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save(folder / file, {name: tensors[name] for name in tensors if files[name] == file})
    edit_json(folder / "model.safetensors.index.json", weight_map=files)
    (folder / "model.safetensors").unlink()
    model = converted(folder)
    for name in exact.tensors:
        np.testing.assert_array_equal(tensor_bytes(model, name), tensor_bytes(exact, name))
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(ModelError, match=r"lacks part-1\.safetensors"):
        converted(folder)


def test_a_tied_head_is_stored_once(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    tensors = converted(folder, "q4_0").tensors
    assert "output.weight" not in tensors
    assert tensors["token_embd.weight"].type.name == "Q8_0"


def test_the_rope_settings_of_transformers_5(folder, exact):
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] = config.pop("rope_scaling") | {
        "rope_theta": config.pop("rope_theta")
    }
    (folder / "config.json").write_text(json.dumps(config))
    model = converted(folder)
    assert model.metadata["llama.rope.freq_base"] == 500_000
    factors = tensor_values(model, "rope_freqs.weight")
    assert np.array_equal(factors, tensor_values(exact, "rope_freqs.weight"))
    assert (factors[0], factors[-1]) == (1, 8)


def test_the_byte_level_vocabulary(folder):
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<|eot_id|>"})
    metadata = converted(folder).metadata
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    assert (keys["model"], keys["pre"], keys["add_bos_token"]) == ("gpt2", "llama-bpe", True)
    assert [keys[f"{name}_token_id"] for name in ("bos", "eos", "eot")] == [260, 262, 261]
    assert keys["merges"] == ["Ġ t", "h e", "Ġt he", "i n"]
    assert keys["token_type"][259:].tolist() == [1, 3, 3, 3, 5]
    assert Tokenizer(metadata).encode(" thein")[-2:] == [258, 259]


def test_chat_templates_in_each_of_their_places(folder):
    named = [{"name": "tools", "template": "T"}, {"name": "default", "template": "D"}]
    for template, expected in (("plain", "plain"), (named, "D")):
        edit_json(folder / "tokenizer_config.json", chat_template=template)
        assert converted(folder).metadata["tokenizer.chat_template"] == expected
    (folder / "chat_template.jinja").write_text("own file")
    assert converted(folder).metadata["tokenizer.chat_template"] == "own file"


PIECES = [("<unk>", 2), ("<s>", 3), ("</s>", 3), *((f"<0x{byte:02X}>", 6) for byte in range(256))]
PIECES += [(text, 1) for text in ("ab", "▁a", "▁", "a", "b")]


def write_sentencepiece_model(folder):
    def message(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    (folder / "tokenizer.json").unlink()
    pieces = (
        message(1, text.encode()) + struct.pack("<BfBB", 0x15, -id, 0x18, kind)
        for id, (text, kind) in enumerate(PIECES)
    )
    content = b"".join(message(1, piece) for piece in pieces) + message(2, b"\x18\x02")
    (folder / "tokenizer.model").write_bytes(content)


def write_sentencepiece_json(folder):
    vocabulary = {text: id for id, (text, _) in enumerate(PIECES)}
    model = {"vocab": vocabulary, "merges": ["a b", "▁ a"], "byte_fallback": True}
    tokenizer = {
        "model": model | {"unk_token": "<unk>"},
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}]},
        "added_tokens": [{"id": id, "content": PIECES[id][0], "special": True} for id in range(3)],
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize("write", [write_sentencepiece_model, write_sentencepiece_json])
def test_sentencepiece_vocabularies(folder, write):
    write(folder)
    edit_json(folder / "config.json", bos_token_id=1, eos_token_id=2)
    metadata = converted(folder).metadata
    assert metadata["tokenizer.ggml.token_type"].tolist() == [kind for _, kind in PIECES]
    tokenizer = Tokenizer(metadata)
    assert (tokenizer.adds_bos, tokenizer.bos, tokenizer.eos) == (True, 1, 2)
    pieces = [PIECES[id][0] for id in tokenizer.encode("ab a!") if id != 1]
    assert pieces == ["▁", "ab", "▁a", "<0x21>"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'; supported: llama"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_type is 'dynamic'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 3}, r"no tensor model\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"does not have \(model\.layers\.1\."),
        ({"intermediate_size": 96}, r"is \(128, 64\), but config.json implies \(96, 64\)"),
    ],
)
def test_an_unsupported_configuration_is_named(folder, config, message):
    edit_json(folder / "config.json", **config)
    with pytest.raises(ModelError, match=message):
        converted(folder)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("model.safetensors", lambda data: data[:9000], "should have .* bytes but has 9,000"),
        ("model.safetensors", lambda data: LFS_POINTER, "Git LFS pointer"),
        ("model.safetensors", lambda data: b"\xff" * 64, "limit"),
        ("model.safetensors", lambda data: data.replace(b"[64]", b"[-4]"), "makes no sense"),
        ("model.safetensors", lambda data: data.replace(b'"BF16"', b'"I16" '), "as I16"),
        ("model.safetensors", lambda data: data[:-2] + b"\xc0\x7f", "not finite"),
        ("config.json", lambda data: data[:50], "JSON is not valid"),
        ("tokenizer.json", lambda data: LFS_POINTER, "Git LFS pointer"),
        ("tokenizer.json", lambda data: b"{}", "no byte-level BPE or SentencePiece"),
        ("tokenizer.json", lambda data: b'{"pre_tokenizer": 1}', "malformed"),
        ("tokenizer.json", lambda data: data.replace(b"{1,3}", b"+"), "splits text in a way"),
        ("tokenizer.json", lambda data: data.replace(b'"in": 259', b'"in": 999'), "only 264"),
    ],
)
def test_a_damaged_file_is_named_and_nothing_is_left(folder, name, spoil, message):
    (folder / name).write_bytes(spoil((folder / name).read_bytes()))
    with pytest.raises(ModelError, match=message):
        converted(folder)
    assert list(folder.parent.iterdir()) == [folder]


def test_a_cut_sentencepiece_model_is_refused(folder):
    write_sentencepiece_model(folder)
    os.truncate(folder / "tokenizer.model", 1000)
    with pytest.raises(ModelError, match="not a SentencePiece model"):
        converted(folder)


def test_weights_beyond_f16_are_sent_to_bf16(folder):
    tensors = weights()
    tensors["lm_head.weight"][3, 4] = 2.0**20
    save(folder / "model.safetensors", tensors)
    with pytest.raises(ModelError, match="Convert to bf16"):
        converted(folder, "f16")
    assert tensor_values(converted(folder, "bf16"), "output.weight")[3, 4] == 2**20


def test_bad_arguments(folder, tmp_path):
    with pytest.raises(InputError, match=r"q4_k_m.*llama-quantize"):
        convert(folder, tmp_path / "m", "q4_k_m")
    with pytest.raises(InputError, match="already exists"):
        convert(folder, folder / "config.json")
    with pytest.raises(InputError, match="a file of the checkpoint"):
        convert(folder, folder / "model.safetensors", overwrite=True)
    with pytest.raises(ModelError, match=r"no config\.json"):
        convert(tmp_path, tmp_path / "m")


@pytest.mark.oracle
def test_a_real_model_is_quantized_as_llama_cpp_does_and_speaks_english(tmp_path, llama_tool):
    folder = fetch_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    whole, theirs = convert(folder, tmp_path / "f32.gguf", "f32"), tmp_path / "theirs.gguf"
    for type in ("q8_0", "q4_0"):
        quantize = [llama_tool("llama-quantize"), whole, theirs, type, "2"]
        subprocess.run(quantize, check=True, capture_output=True)
        ours, other = open_model(convert(folder, tmp_path / type, type)), open_model(theirs)
        assert ours.tensors.keys() == other.tensors.keys()
        for name in ours.tensors:
            assert np.array_equal(tensor_bytes(ours, name), tensor_bytes(other, name)), (type, name)
    assert ours.metadata["tokenizer.ggml.pre"] == "smollm"

    (tmp_path / "text").write_text(" ".join(f"{n} plus one is {n + 1}." for n in range(30)))
    score = [llama_tool("llama-perplexity"), "-m", tmp_path / "q8_0", "-f", tmp_path / "text"]
    score += ["-c", "96", "-b", "96", "--chunks", "1", "-t", "1"]
    done = subprocess.run(score, check=True, capture_output=True, text=True, errors="replace")
    assert float(re.search(r"PPL = (\S+)", done.stdout + done.stderr)[1]) < 2
