"""Files as other programs write them, and files that are refused from their headers."""

from dataclasses import replace

import numpy as np
import pytest

import ntransformer
from ntransformer.engine.loading import Source
from ntransformer.errors import ModelError
from ntransformer.formats.gguf import writer
from ntransformer.formats.gguf.model_file import open_model, read_metadata
from ntransformer.formats.quant import F8_E4M3, F16, F32, QuantType
from ntransformer.formats.tensor import Tensor
from ntransformer.models import trace
from ntransformer.text.tokenizer import Tokenizer
from tests.models.programs import exact_logits, stored_bytes
from tests.support.tiny import write_tiny

TOWERS = [
    Tensor("v.blk.0.attn_q.weight", F16, (16, 16)),
    Tensor("model.vision_tower.std_bias", F32, (16,)),
    Tensor("mm.linear_1.weight", QuantType("TQ1_0", 34, 256, 54), (2, 256)),
    Tensor("mtp.layers.0.mlp.experts.0.up_proj.weight", F16, (4, 32)),
]


def rewrite(
    model, path, keys=(), names=(), more=(), change=lambda tensor: tensor, data=None, **settings
):
    """`keys` and `names` are pairs of spellings. A setting of None is left out."""

    def respell(text, pairs):
        for ours, theirs in pairs:
            text = text.replace(ours, theirs)
        return text

    metadata = {respell(key, keys): value for key, value in model.metadata.items()} | settings
    metadata = {key: value for key, value in metadata.items() if value is not None}
    data = {respell(name, names): each for name, each in (data or stored_bytes(model)).items()}
    tensors = [change(replace(t, name=respell(t.name, names))) for t in model.tensors.values()]
    placed = writer.lay_out(metadata, [*more, *tensors])
    with (
        writer.create(path, metadata, placed) as descriptor,
        open(descriptor, "wb", closefd=False) as file,
    ):
        for tensor in placed.values():
            file.seek(tensor.offset)
            file.write(bytes(data.get(tensor.name, b""))[: tensor.nbytes].ljust(tensor.nbytes))
    return path


OLLAMA = {
    "gpt-oss": {
        "keys": [("gpt-oss.", "gptoss.")],
        "names": [
            ("attn_output", "attn_out"),
            ("attn_sinks.weight", "attn_sinks"),
            ("post_attention_norm", "ffn_norm"),
        ],
        "general.architecture": "gptoss",
        "gptoss.rope.scaling.type": None,
        "gptoss.expert_feed_forward_length": None,
    },
    "mistral3": {
        "keys": [
            ("scaling.yarn_log_multiplier", "scaling.mscale_all_dim"),
            ("attention.temperature_scale", "rope.scaling_beta"),
        ],
        "mistral3.rope.scaling.beta_fast": 32.0,
    },
    "deepseek2": {
        "keys": [("deepseek2.", "glm4moelite.")],
        "general.architecture": "glm4moelite",
        "glm4moelite.attention.key_length": 48,
        "glm4moelite.attention.key_length_mla": 80,
        "glm4moelite.expert_gating_func": None,
    },
    "gemma4-moe": {"names": [("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")]},
    **{
        name: {
            "names": [("ssm_dt.bias", "ssm_dt")],
            f"{name}.attention.head_count_kv": np.array([0, 0, 2, 2], np.uint32),
            f"{name}.full_attention_interval": None,
            f"{name}.ssm.v_head_reordered": True,
        }
        for name in ("qwen35", "qwen35moe", "qwen3next")
    },
}


@pytest.mark.parametrize("name", OLLAMA)
def test_ollamas_own_files_give_the_same_logits(converted, name, tmp_path, cache_home):
    model = converted(name)
    path = rewrite(model.file, tmp_path / "sha256-0", more=TOWERS, **OLLAMA[name])
    np.testing.assert_allclose(
        exact_logits(open_model(path), model.tokens), model.logits, atol=5e-4
    )
    with ntransformer.load(path, device="cpu", ctx_size=48, threads=1) as engine:
        np.testing.assert_allclose(engine.logits(model.tokens), model.logits, atol=0.04)
        assert engine.plan.ram_bytes <= sum(t.nbytes for t in model.file.tensors.values())


@pytest.mark.parametrize(
    ("name", "split"), [("gpt-oss", "gpt-4o"), ("mistral3", "tekken"), ("deepseek2", "glm4")]
)
def test_ollamas_default_split_is_the_familys_own(converted, name, split, tmp_path):
    changes = OLLAMA[name] | {"tokenizer.ggml.pre": "default"}
    path = rewrite(converted(name).file, tmp_path / "m.gguf", **changes)
    assert read_metadata(path)["tokenizer.ggml.pre"] == split


def test_every_token_that_ollama_lists_ends_a_turn(converted, tmp_path):
    file, listed = converted("deepseek2").file, np.int32([70, 71, -1, 10**6])
    path = rewrite(file, tmp_path / "m.gguf", **{"tokenizer.ggml.eos_token_ids": listed})
    ends = Tokenizer(read_metadata(path)).end_tokens
    assert ends - Tokenizer(file.metadata).end_tokens == {70, 71}


BERT, ROTATED = {"tokenizer.ggml.model": "bert"}, {"prism.hadamard.block_size": 64}
WIDE = [Tensor(name, QuantType("", 42, 128, 34), (64, 256)) for name in "ab"]


def as_ternary(tensor):
    is_query = tensor.name.endswith("attn_q.weight")
    return replace(tensor, type=QuantType("", 34, 32, 4)) if is_query else tensor


@pytest.mark.parametrize(
    ("name", "changes", "lacks"),
    [
        ("qwen3", {"more": WIDE, **ROTATED}, ["blocks of 128", "rotated"]),
        ("qwen3", ROTATED | BERT, ["rotated", "'bert'"]),
        ("qwen3", {"change": as_ternary, **BERT}, ["TQ1_0", "'bert'"]),
        ("qwen3", {"general.architecture": "t5", **BERT}, ["'t5'", "'bert'"]),
        (
            "deepseek2",
            {"names": [("attn_k_b", "attn_kv_b")], "deepseek2.expert_gating_func": 4},
            ["attn_kv_b", "gating function 4"],
        ),
        (
            "qwen3moe",
            {"names": [("ffn_down_exps", "ffn_down.0")], "qwen3moe.rope.scaling.type": "longrope"},
            ["a tensor for each expert", "longrope"],
        ),
    ],
)
def test_one_lack_does_not_hide_another(converted, tmp_path, name, changes, lacks):
    with pytest.raises(ModelError) as refusal:
        Source(rewrite(converted(name).file, tmp_path / "m.gguf", **changes))
    assert [str(refusal.value).count(lack) for lack in lacks] == [1, 1]
    assert "another quantization" not in str(refusal.value)


def test_a_draft_that_is_not_supported_is_the_one_named(converted, tmp_path, cache_home):
    model = converted("gemma4")
    assistant = {"general.architecture": "gemma4-assistant"}
    draft = rewrite(model.file, tmp_path / "mtp-m.gguf", **assistant)
    with pytest.raises(ModelError, match=r"The draft mtp-m\.gguf is not supported.*assistant"):
        ntransformer.load(model.path, device="cpu", draft_model=draft)


def test_all_that_a_file_lacks_is_named_at_once(converted, tmp_path):
    types = {"attn_q": QuantType("", 34, 32, 4), "attn_k": QuantType("", 35, 32, 4)}
    path = rewrite(
        converted("glm4moe").file,
        tmp_path / "m.gguf",
        more=[Tensor(f"blk.{n}.ffn_down.lora", F16, (1,)) for n in range(2)],
        change=lambda t: (
            replace(t, type=types.get(t.name.split(".")[-2], t.type)) if len(t.shape) > 1 else t
        ),
        **{
            "glm4moe.expert_group_count": 3,
            "glm4moe.rope.scaling.type": "longrope",
            "prism.hadamard.block_size": 64,
        },
    )
    with pytest.raises(ModelError) as refusal:
        Source(path)
    for lack in ("TQ1_0", "TQ2_0", "of 3 groups", "longrope", "rotated", "blk.0.ffn_down.lora"):
        assert str(refusal.value).count(lack) == 1
    assert "blk.1" not in str(refusal.value) and "another quantization" not in str(refusal.value)


def test_an_unknown_architecture_is_named_with_its_types(converted, tmp_path):
    unknown = Tensor("table.weight", QuantType("", 24, 1, 1), (2, 32))
    changes = {"general.architecture": "deepseek41", "more": [unknown]}
    with pytest.raises(ModelError, match=r"architecture 'deepseek41'; .*type I8.*qwen3next"):
        Source(rewrite(converted("qwen3").file, tmp_path / "m.gguf", **changes))


def test_q2_0_in_bonsais_wider_blocks_is_refused(converted, tmp_path):
    with pytest.raises(ModelError, match="Q2_0 in blocks of 128"):
        Source(rewrite(converted("qwen3").file, tmp_path / "m.gguf", more=WIDE))


@pytest.mark.parametrize("name", ["qwen35", "glm4moe"])
def test_a_scale_beside_a_matrix_multiplies_it(converted, name, any_device, tmp_path):
    """The file has each matrix divided by its scale, a power of two."""
    model, rng = converted(name), np.random.default_rng(0)
    data, more = stored_bytes(model.file), []
    for tensor in model.file.tensors.values():
        role = tensor.name.split(".")[-2]
        if tensor.name.endswith("weight") and role.startswith(("attn", "ffn")) and tensor.rows > 1:
            scales = np.float32(2.0 ** rng.integers(-2, 3, tensor.shape[:-2] or 1))
            values = np.frombuffer(data[tensor.name], np.float32).reshape(len(scales), -1)
            stem = tensor.name.removesuffix("weight")
            data |= {
                tensor.name: (values / scales[:, None]).tobytes(),
                f"{stem}scale": scales.tobytes(),
            }
            more += (Tensor(stem + end, F32, scales.shape) for end in ("scale", "input_scale"))
    path = rewrite(model.file, tmp_path / "m.gguf", more=more, data=data)
    np.testing.assert_allclose(
        exact_logits(open_model(path), model.tokens), model.logits, atol=5e-4
    )
    with ntransformer.load(path, device=any_device, ctx_size=48, threads=1) as engine:
        np.testing.assert_allclose(engine.logits(model.tokens), model.logits, atol=0.04)


def test_a_model_with_no_attention_runs(tmp_path, any_device):
    path = write_tiny(tmp_path / "m.gguf", family="qwen35", type=F32, layers=1)
    assert not trace(open_model(path).metadata, open_model(path).tensors)[1].states
    tokens = list(range(60, 80))
    with ntransformer.load(path, device=any_device, threads=1) as engine:
        expected = exact_logits(open_model(path), tokens)
        np.testing.assert_allclose(engine.logits(tokens), expected, atol=0.04)


def test_heads_that_were_not_reordered_are_refused(converted, tmp_path):
    changes = {"qwen35.ssm.v_head_reordered": False}
    with pytest.raises(ModelError, match="did not reorder"):
        Source(rewrite(converted("qwen35").file, tmp_path / "m.gguf", **changes))


def test_residual_streams_around_a_dense_ffn_are_refused(tmp_path):
    path = write_tiny(tmp_path / "m.gguf", family="qwen4exp", experts=0)
    with pytest.raises(ModelError, match="around a dense FFN") as refusal:
        Source(path)
    assert str(refusal.value).count("dense FFN") == 1


def test_an_ngram_table_in_f8(converted, tmp_path):
    model, name = converted("qwen4exp"), "per_layer_token_embd.weight"
    shape, scale = model.file.tensors[name].shape, np.float32([1 / 256])
    codes = np.random.default_rng(0).choice(np.setdiff1d(range(256), [127, 255]), shape)
    exponents, mantissas = codes >> 3 & 15, codes & 7
    values = (mantissas + 8 * (exponents > 0)) * 2.0 ** (np.maximum(exponents, 1) - 10)
    values = np.float32(np.where(codes & 128, -values, values)) * scale
    stored = stored_bytes(model.file)
    plain = rewrite(model.file, tmp_path / "plain.gguf", data=stored | {name: values.tobytes()})
    narrow = rewrite(
        model.file,
        tmp_path / "f8.gguf",
        more=[Tensor("per_layer_token_embd.scale", F32, (1,))],
        change=lambda tensor: replace(tensor, type=F8_E4M3) if tensor.name == name else tensor,
        data=stored | {name: np.uint8(codes), "per_layer_token_embd.scale": scale},
    )

    def logits(path):
        with ntransformer.load(path, device="cpu", ctx_size=48, threads=1, spec="off") as engine:
            return engine.logits(model.tokens)

    np.testing.assert_array_equal(logits(narrow), logits(plain))
    assert np.abs(logits(plain) - model.logits).max() > 0.1


@pytest.mark.parametrize(
    ("family", "name"), [("gemma4", "per_layer_token"), ("qwen3", "token_embd")]
)
def test_f8_is_refused_anywhere_else(converted, tmp_path, family, name):
    def change(tensor):
        return replace(tensor, type=F8_E4M3) if tensor.name.startswith(name) else tensor

    with pytest.raises(ModelError, match="F8_E4M3"):
        ntransformer.load(rewrite(converted(family).file, tmp_path / "m.gguf", change=change))
