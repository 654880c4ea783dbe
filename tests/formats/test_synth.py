import os
import re
import shutil
import string
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from ntransformer.errors import InputError, StorageError
from ntransformer.formats import quant
from ntransformer.formats.architectures.mixes import MIXES, matrix_types
from ntransformer.formats.architectures.shape import DeltaNet, Mixture
from ntransformer.formats.gguf import parallel_write
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.formats.synth.random_model import random_model, write_random
from ntransformer.formats.synth.shapes import SHAPES, TYPES, describe, synthesize
from ntransformer.formats.synth.vocabulary import CHATML
from ntransformer.text.tokenizer import Tokenizer
from tests.models.forward import forward, tensor_bytes, tensor_values
from tests.models.programs import exact_logits, with_head
from tests.support import reference
from tests.support.tiny import write_tiny


def small(out, **options):
    return synthesize("smollm2-135m", "q4_k_m", out, layers=1, **options)


@pytest.mark.parametrize(
    ("shape", "type", "gigabytes", "parameters"),
    [
        ("llama-70b", "q4_k_m", 42.5, 70_553_706_560),
        ("llama-70b", "q6_k", 57.9, 70_553_706_560),
        ("llama-8b", "q4_k_m", 4.9, 8_030_261_312),
        ("llama-8b", "Q8_0", 8.5, 8_030_261_312),
        ("smollm2-135m", "f16", 0.3, 134_515_008),
        ("qwen3-30b-a3b", "q8_0", 32.5, 30_532_122_624),
        ("qwen3-30b-a3b", "q4_k_m", 18.6, 30_532_122_624),
        ("gpt-oss-120b", "mxfp4", 63.4, 116_829_156_672),
    ],
)
def test_sizes_are_those_of_the_real_files(shape, type, gigabytes, parameters):
    model = describe(shape, type)
    assert round(model.file_bytes / 1e9, 1) == gigabytes
    assert sum(t.rows * t.columns for t in model.tensors.values()) == parameters


def test_a_shortened_70b_keeps_its_mix():
    tensors = describe("llama-70b", "q4_k_m", layers=8).tensors
    assert {t.type.name for name, t in tensors.items() if "attn_v" in name} == {"Q5_K", "Q6_K"}


@pytest.mark.parametrize(
    ("shape", "billions", "merged"), [("qwen35-27b", 27.3, True), ("qwen35-35b-a3b", 35.5, False)]
)
def test_the_qwen35_shapes_have_heads_at_any_depth(shape, billions, merged):
    tensors = describe(shape, "q4_k_m").tensors
    assert round(sum(t.rows * t.columns for t in tensors.values()) / 1e9, 1) == billions
    assert ("blk.0.attn_qkv_gate.weight" in tensors) == merged
    for layers, attending in ((None, SHAPES[shape].layers // 4), (5, 1)):
        assert len(with_head(describe(shape, "q4_k_m", layers)).states) == attending + 1


def test_the_mixes_cover_every_supported_type():
    used = {t for mix in MIXES.values() for t in matrix_types(mix, SHAPES["llama-8b"]).values()}
    assert used == set(quant.SUPPORTED)


def test_the_file_is_as_described_and_fully_written(tmp_path):
    reports = []
    path = small(tmp_path / "m.gguf", progress=lambda *report: reports.append(report))
    model, described = open_model(path), describe("smollm2-135m", "q4_k_m", layers=1)
    assert model.tensors == described.tensors
    assert "random weights" in model.metadata["general.name"]
    assert path.stat().st_blocks * 512 >= path.stat().st_size == described.file_bytes
    assert reports == sorted(reports)
    assert reports[-1] == ("write", *[sum(t.nbytes for t in model.tensors.values())] * 2)
    assert len({row.tobytes() for row in tensor_bytes(model, "token_embd.weight")}) == 49_152
    assert list(tmp_path.iterdir()) == [path]


def test_pooled_matrices_differ_and_follow_the_seed(tmp_path):
    def weights(seed):
        path = write_tiny(tmp_path / "m.gguf", width=1024, ffn=4096, heads=8, layers=1, seed=seed)
        return [tensor_values(open_model(path), f"blk.0.ffn_{n}.weight") for n in ("gate", "up")]

    gate, up = weights(1)
    assert gate.std(axis=1) == pytest.approx(1 / 32, rel=0.3)
    assert (gate != up).mean() > 0.9
    assert np.array_equal(weights(1)[0], gate)
    assert not np.array_equal(weights(2)[0], gate)


@pytest.mark.parametrize(
    ("layers", "tied"), [pytest.param(80, False, marks=pytest.mark.slow), (16, True)]
)
def test_activations_stay_moderate_at_depth(tmp_path, layers, tied):
    path = write_tiny(tmp_path / "m.gguf", type=quant.Q4_K, layers=layers, ffn=256, tied=tied)
    logits, stream = forward(path, range(60, 76), range(16))
    assert 1 < stream.min() <= stream.max() < 10
    assert logits.std() == pytest.approx(2, rel=0.25)
    assert logits.argmax(axis=1).max() < 300 - len(CHATML.controls)


def narrowed(path, name, skewed=False, **more):
    """All the layers and experts of a shape, but little width."""
    experts = replace(SHAPES[name].experts, ffn=32, type=None)
    sizes = {"width": 64, "heads": 2, "kv_heads": 1, "head_size": 32, "vocabulary": 2000}
    shape = replace(SHAPES[name], experts=experts, **sizes | more)
    model = random_model(shape, CHATML, lambda name: quant.F16, {})
    write_random(replace(model, skewed=skewed), path)
    return path


def test_a_prompt_reaches_nearly_all_experts_even_in_the_last_layer(tmp_path, monkeypatch):
    reached, experts = [], reference.experts

    def counted(op, x, choices, weight):
        reached.append(len(np.unique(choices[:, : op.used])))
        return experts(op, x, choices, weight)

    monkeypatch.setattr(reference, "experts", counted)
    exact_logits(open_model(narrowed(tmp_path / "m.gguf", "qwen3-30b-a3b")), range(300, 428))
    assert len(reached) == 48
    assert min(reached) >= 0.9 * 128


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "gpt-oss-120b"])
def test_a_third_of_the_experts_take_most_picks(tmp_path, monkeypatch, name):
    uses, experts = [], reference.experts

    def counted(op, x, choices, weight):
        uses.append(np.bincount(choices[:, : op.used].astype(int).ravel(), minlength=op.count))
        return experts(op, x, choices, weight)

    monkeypatch.setattr(reference, "experts", counted)
    path = narrowed(tmp_path / "m.gguf", name, skewed=True, layers=2, width=256)
    exact_logits(open_model(path), range(300, 556))
    first, second = (np.argsort(each)[-43:] for each in uses)
    assert uses[0][first].sum() / uses[0].sum() == pytest.approx(0.85, abs=0.05)
    assert uses[1][second].sum() / uses[1].sum() == pytest.approx(0.85, abs=0.05)
    assert len(set(first) & set(second)) < 30


def test_routers_are_skewed_unless_asked_to_be_uniform():
    assert describe("qwen3-30b-a3b", "q8_0", 1).skewed
    assert not describe("qwen3-30b-a3b", "q8_0", 1, "uniform").skewed


def test_the_vocabulary_tokenizes_any_text():
    tokenizer = Tokenizer(describe("llama-8b", "q8_0").metadata)
    assert (tokenizer.size, tokenizer.bos, tokenizer.eos) == (128_256, 128_000, 128_009)
    text = "the quick fox, 日本語 🙂\n"
    tokens = tokenizer.encode(text)
    assert tokenizer.decode(tokens) == text
    assert len(tokens) < len(text.encode())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": "llama-9b"}, "llama-9b.*llama-70b"),
        ({"type": "q9"}, "q9.*q4_k_m"),
        ({"layers": 0}, "1 to 32 layers"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        synthesize(**{"shape": "llama-8b", "type": "q8_0", "out": tmp_path / "m"} | options)


def test_an_existing_file_is_replaced_only_on_request(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(b"mine")
    with pytest.raises(InputError, match="already exists"):
        small(path)
    with pytest.raises(InputError, match="folder"):
        small(tmp_path, overwrite=True)
    assert path.read_bytes() == b"mine"
    assert open_model(small(path, overwrite=True)).tensors


def test_too_little_space_is_refused_first(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    with pytest.raises(StorageError, match=r"needs 42\.52 GB.* 1\.00 GB free"):
        synthesize("llama-70b", "q4_k_m", tmp_path / "m.gguf")


def test_an_interruption_leaves_nothing(tmp_path):
    def interrupt(stage, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        small(tmp_path / "m.gguf", progress=interrupt)
    assert not list(tmp_path.iterdir())


def test_a_disk_that_fills_leaves_nothing(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(StorageError, match=r"No space left.*Free some space"):
        small(tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())


def test_threads_fill_a_file_in_memory_at_odd_offsets():
    data = np.random.default_rng(0).integers(0, 256, (300, 100_003), np.uint8)
    pieces = [SimpleNamespace(offset=index * len(row), row=row) for index, row in enumerate(data)]
    with os.fdopen(os.memfd_create("model"), "rb") as file:
        os.ftruncate(file.fileno(), data.size)
        parallel_write.write_pieces(file.fileno(), pieces, lambda p: p.row, lambda done: None)
        assert file.read() == data.tobytes()


def run(*command):
    done = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    return done.stdout + done.stderr


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("llama-70b", {"width": 256, "heads": 8, "kv_heads": 1}),
        ("llama-8b", {"width": 256, "heads": 8, "kv_heads": 2}),
        ("smollm2-135m", {"width": 288}),
        ("qwen3-30b-a3b", {"width": 256, "heads": 8, "kv_heads": 1, "experts": Mixture(4, 4, 256)}),
    ],
)
def test_the_mixes_are_those_of_llama_quantize(tmp_path, llama_tool, name, sizes):
    shape = replace(SHAPES[name], ffn=256, head_size=32, vocabulary=300, **sizes)
    path, text, matrix = (tmp_path / name for name in ("m.gguf", "text", "imatrix.gguf"))
    write_random(random_model(shape, CHATML, lambda name: quant.F16, {}), path)
    text.write_text("Any text will do. " * 5)
    run(llama_tool("llama-imatrix"), "-m", path, "-f", text, "-o", matrix, "-c", "32", "-t", "1")
    # The build that CI installs lacks Q2_0, and none has a stand-in for Q1_0 in odd rows.
    lacking = {"q2_0": not os.environ.get("LLAMA_CPP_IS_1_0"), "q1_0": shape.width % 128}
    for type in (type for type in TYPES if "q" in type and not lacking.get(type)):
        options = ["--imatrix", matrix] if type.startswith("iq") else []
        report = run(llama_tool("llama-quantize"), "--dry-run", *options, path, type)
        theirs = {n: t.upper() for n, t in re.findall(r"\] (\S+) .*MiB \((\w+)\)", report)}
        assert {n: t.name for n, t in matrix_types(MIXES[type], shape).items()} == theirs, type


@pytest.mark.oracle
def test_a_hybrid_with_a_head_has_the_mix_of_llama_quantize(tmp_path, llama_tool):
    sizes = {"width": 256, "heads": 8, "kv_heads": 1, "head_size": 64, "vocabulary": 300}
    parts = {"delta_net": DeltaNet(2, 8, 32), "experts": Mixture(4, 2, 256, 256)}
    shape, path = replace(SHAPES["qwen35-35b-a3b"], layers=16, **sizes, **parts), tmp_path / "m"
    write_random(random_model(shape, CHATML, lambda name: quant.F16, {}), path)
    for type in ("q4_k_m", "q3_k_m"):
        report = run(llama_tool("llama-quantize"), "--dry-run", path, type)
        theirs = {n: t.upper() for n, t in re.findall(r"\] (\S+) .*MiB \((\w+)\)", report)}
        assert {n: t.name for n, t in matrix_types(MIXES[type], shape).items()} == theirs, type


@pytest.mark.oracle
def test_llama_cpp_runs_the_llama_3_vocabulary_with_finite_logits(tmp_path, llama_tool):
    path = synthesize("llama-1b", "q4_k_m", tmp_path / "m.gguf", layers=1)
    (tmp_path / "text").write_text("Any text will do. " * 8)
    options = ["-f", tmp_path / "text", "-c", "16", "-b", "16", "--chunks", "1", "-t", "1"]
    report = run(llama_tool("llama-perplexity"), "-m", path, *options)
    assert 1e4 < float(re.search(r"PPL = (\S+)", report)[1]) < 1e8


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "gpt-oss-120b"])
@pytest.mark.parametrize("skewed", [False, True])
def test_llama_cpp_meets_the_same_routing(tmp_path, llama_tool, name, skewed):
    path = narrowed(tmp_path / "m.gguf", name, skewed)
    text, counts = tmp_path / "text", tmp_path / "c.gguf"
    letters = np.random.default_rng(0).choice([*string.ascii_lowercase, " "], 3000)
    text.write_text("".join(letters))
    options = ["-c", "512", "--chunks", "1", "-t", "1", "--no-ppl"]
    run(llama_tool("llama-imatrix"), "-m", path, "-f", text, "-o", counts, *options)
    uses = [t.data for t in gguf.GGUFReader(counts).tensors if "down_exps.weight.counts" in t.name]
    assert len(uses) == SHAPES[name].layers
    if skewed:
        assert np.sort(np.reshape(uses, (-1, 128)))[:, -43:].sum() / np.sum(uses) == pytest.approx(
            0.85, abs=0.06
        )
    else:
        assert min(map(np.count_nonzero, uses)) >= 0.9 * 128
